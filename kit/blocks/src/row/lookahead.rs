//! Loads for a persistent team, one row ahead. Column sums leave a thread no registers for a second row, so the
//! next row's packs wait in shared memory: a packed row's in each thread's own cells, and a spread one's in a cache.

use super::access::Rows;
use super::cache::{Cached, cache_bytes};
use super::fragment::{Expression, Fragment};
use super::mapping::Mapping;
use super::reduce::reduction_shared_bytes;
use super::share::{Share, Slot};
use super::team::{Row, Team};
use crate::chunk::{CHUNK_BYTES, Chunk};
use crate::element::{Element, PACK_BYTES, Type};
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Global, Plain, Shared, async_copy, thread};

/// How many operands are loaded ahead, and how many vectors with an element for each row.
const OPERANDS: usize = 2;

/// The shared memory that a block of `threads` loads ahead into.
pub const fn lookahead_bytes(threads: u32, mapping: Mapping, element: Type) -> u32 {
    let slots = if mapping.is_ragged() { 0 } else { mapping.held_slots(element) };
    threads / WARP_SIZE * Part::new(slots, mapping.packed, mapping.is_clustered(), element).bytes
}

/// Each warp has a part of its own, so that all cells are at constant offsets from one address. It has the kept row,
/// and then each operand's area.
struct Part {
    kept_bytes: u32,
    area_bytes: u32,
    bytes: u32,
}

impl Part {
    const fn new(slots: usize, packed: bool, clustered: bool, element: Type) -> Self {
        // Only a GPU with clusters may have room for a spread row of a wider type.
        let slots = if packed || clustered || element.size() == 2 { slots } else { 0 };
        let kept_bytes = WARP_SIZE * (slots * element.lanes() * element.real().size()) as u32;
        let area_bytes = cache_bytes(WARP_SIZE, slots as u32, packed);
        let bytes = kept_bytes + OPERANDS as u32 * area_bytes;
        Self { kept_bytes, area_bytes, bytes }
    }
}

/// Two operands and two vectors of statistics. Rows that are not staged are only prefetched into L2.
pub struct Lookahead<S: Share> {
    operands: [Rows; OPERANDS],
    vectors: [Global<S::Real>; OPERANDS],
    /// Their elements for the next row.
    scalars: [S::Real; OPERANDS],
    /// This warp's part of the shared memory.
    cells: Shared<u8>,
}

impl<S: Share> Lookahead<S> {
    /// A ragged row would take more instructions to stage than waiting for it takes.
    const PART: Part =
        Part::new(if S::RAGGED { 0 } else { S::SLOTS }, S::PACKED, S::CLUSTERED, S::Element::TYPE);
    const STAGED: bool = Self::PART.kept_bytes > 0;
    /// A spread row's request is long enough to fill the time in which a cluster would idle.
    const REQUESTS_LATE: bool = S::CLUSTERED && !S::PACKED;
    /// Cells that a widened pack fills.
    const KEPT_CELLS: usize = size_of::<S::Pack<S::Real>>() / PACK_BYTES;

    /// Starts on the team's first row. A vector may be null.
    pub fn new(team: &Team<S>, operands: [Rows; OPERANDS], vectors: [Global<u8>; OPERANDS]) -> Self {
        let before = thread::thread_idx_x() / WARP_SIZE * Self::PART.bytes;
        let cells = Shared::base().offset(reduction_shared_bytes(S::MOST_WARPS) + before);
        let mut lookahead =
            Self { operands, vectors: vectors.each(Global::cast), scalars: Plain::ZEROED, cells };
        lookahead.request(team.row());
        lookahead
    }

    /// Saves `values` that every row needs. Read from global memory, they would queue behind the next row.
    #[inline]
    pub fn keep(&self, team: &Team<S>, values: impl Expression<S>) {
        if Self::STAGED {
            let packs = team.columns().held(|slot| values.pack(slot));
            team.columns().padded().for_all(|slot| {
                let (pack, cell) =
                    (packs[slot.index], |part| cell(self.cells, Self::KEPT_CELLS * slot.index + part));
                match Self::KEPT_CELLS {
                    1 => cell(0).store(pack.cast::<[u32; 4]>()),
                    _ => (0..2).for_each(|half| cell(half).store(pack.cast::<[[u32; 4]; 2]>()[half])),
                }
            });
        }
    }

    /// The same `values` that were [kept](Self::keep).
    #[inline]
    pub fn kept<E: Expression<S>>(&self, values: E) -> Fragment<S, impl Expression<S> + use<S, E>> {
        let cells = self.cells;
        Fragment::new(move |slot: Slot| match Self::STAGED {
            true if Self::KEPT_CELLS == 1 => cell(cells, slot.index).load(),
            true => from_fn::<[u32; 4], 2, _>(|half| cell(cells, 2 * slot.index + half).load()).cast(),
            false => values.pack(slot),
        })
    }

    /// `row`, for work on the values from here alone. Where those are all in shared memory, the operands are 0
    /// outside the row, and so is their product with the kept values.
    pub fn unmasked<'a>(&self, row: Row<'a, S>) -> Row<'a, S> {
        if Self::STAGED && !S::PACKED { row.padded() } else { row }
    }

    /// The operands' rows and the vectors' elements for the team's current `row`.
    #[inline]
    pub fn take(
        &mut self,
        row: Row<S>,
    ) -> ([Fragment<S, impl Expression<S> + use<S>>; OPERANDS], [S::Real; OPERANDS]) {
        async_copy::wait::<0>();
        Self::sync_if_lanes_share();
        let fragments = from_fn(|i| {
            let direct = (!Self::STAGED).then(|| row.load(self.operands[i]));
            let staged = row.padded().held(|slot| match S::PACKED {
                _ if !Self::STAGED => Plain::ZEROED,
                true => cell(self.area(i), slot.index).load(),
                false => Cached::new(self.area(i), row, self.operands[i]).pack(slot),
            });
            Fragment::new(move |slot: Slot| {
                direct.map_or_else(|| S::widen(slot, staged[slot.index]), |row| row.pack(slot))
            })
        });
        let scalars = self.scalars;
        Self::sync_if_lanes_share();
        if Self::REQUESTS_LATE {
            self.operands.iter().for_each(|&rows| row.prefetch(rows, row.ahead()));
        } else {
            self.request(row.next());
        }
        (fragments, scalars)
    }

    /// Must follow each [`take`](Self::take), while the row's sums travel.
    pub fn while_reducing(&mut self, row: Row<S>) {
        if Self::REQUESTS_LATE {
            self.request(row.next());
        }
    }

    /// Starts moving the row after the next into the L2 cache, for a kernel whose trips are shorter than an access.
    pub fn prefetch(&self, row: Row<S>) {
        if Self::STAGED && !S::CLUSTERED && size_of::<S::Element>() == 2 {
            self.operands.iter().for_each(|&rows| row.prefetch(rows, row.next().ahead()));
        }
    }

    /// Waits for the copies past the last row, after which the block's shared memory is free.
    pub fn finish(self) {
        async_copy::wait::<0>();
        thread::sync_threads();
    }

    fn sync_if_lanes_share() {
        if Self::STAGED && !S::PACKED {
            warp::sync_warp();
        }
    }

    /// What is outside the rows becomes zeros.
    fn request(&mut self, row: Row<S>) {
        self.scalars = self.vectors.each(|vector| row.load_scalar(vector));
        if !Self::STAGED {
            return;
        }
        for i in 0..OPERANDS {
            let (area, rows) = (self.area(i), self.operands[i]);
            if S::PACKED {
                let start = rows.at::<S::Element>(row.index);
                row.for_all(|slot| {
                    let valid = if slot.has(0) { CHUNK_BYTES } else { 0 };
                    async_copy::copy::<Chunk>(
                        cell(area, slot.index),
                        start.offset(slot.column).cast(),
                        valid,
                    );
                });
            } else {
                Cached::new(area, row, rows).request(row);
            }
        }
        async_copy::commit();
    }

    fn area(&self, operand: usize) -> Shared<u8> {
        self.cells.offset(Self::PART.kept_bytes + operand as u32 * Self::PART.area_bytes)
    }
}

/// This thread's cell of this `index` in an `area`.
fn cell<X: Plain>(area: Shared<u8>, index: usize) -> Shared<X> {
    area.cast().offset(index as u32 * WARP_SIZE + warp::lane_id_x())
}
