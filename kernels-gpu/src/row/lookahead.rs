//! Loads for a persistent team, one row ahead. Column sums leave a thread no registers for a second row, so the
//! next row's packs wait in shared memory: a packed row's in each thread's own cells, and a spread one's in a cache.

use super::access::Rows;
use super::cache::{Cached, cache_bytes};
use super::fragment::{Expression, Fragment};
use super::mapping::Mapping;
use super::share::{Share, Slot};
use super::team::{Row, Team};
use crate::element::{Element, PACK_BYTES, Type};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Global, Plain, Shared, async_copy, thread};

/// How many operands are loaded ahead, and how many vectors with an element for each row.
const OPERANDS: usize = 2;

/// The shared memory that a block of `threads` loads ahead into.
pub const fn lookahead_bytes(threads: u32, mapping: Mapping, element: Type) -> u32 {
    threads / WARP_SIZE * warp_bytes(mapping.held_slots(element), element)
}

/// Each warp has a part of its own, so that all cells are at constant offsets from one address.
const fn warp_bytes(slots: usize, element: Type) -> u32 {
    area_start(OPERANDS, slots, element) + WARP_SIZE * (OPERANDS * element.real().size()) as u32
}

/// Where an operand waits in a warp's part, which starts with the kept row. After the last, the vectors do.
const fn area_start(operand: usize, slots: usize, element: Type) -> u32 {
    kept_bytes(slots, element) + operand as u32 * cache_bytes(WARP_SIZE, slots as u32)
}

/// Wider types leave no room to keep a row, and have more time to read it again.
const fn kept_bytes(slots: usize, element: Type) -> u32 {
    if element.size() == 2 { WARP_SIZE * (slots * 2 * PACK_BYTES) as u32 } else { 0 }
}

/// Two operands and two vectors of statistics. Rows that are not staged are only prefetched into L2.
pub struct Lookahead<S: Share> {
    operands: [Rows; OPERANDS],
    vectors: [Global<S::Real>; OPERANDS],
    /// This warp's part of the shared memory.
    cells: Shared<u8>,
}

impl<S: Share> Lookahead<S> {
    const KEEPS: bool = kept_bytes(S::SLOTS, S::Element::TYPE) > 0;
    /// Spread rows of wider types have no registers for it.
    const STAGED: bool = S::HELD && (S::PACKED || Self::KEEPS);

    /// Starts on the team's first row. A vector may be null.
    pub fn new(team: &Team<S>, operands: [Rows; OPERANDS], vectors: [Global<u8>; OPERANDS]) -> Self {
        let before = thread::thread_idx_x() / WARP_SIZE * warp_bytes(S::SLOTS, S::Element::TYPE);
        let cells = super::column_sums::end_of_shared::<S>().offset(before);
        let lookahead = Self { operands, vectors: vectors.map(Global::cast), cells };
        lookahead.request(team.row());
        lookahead
    }

    /// Saves `values` that every row needs. Read from global memory, they would queue behind the next row.
    #[inline]
    pub fn keep(&self, team: &Team<S>, values: impl Expression<S>) {
        if Self::KEEPS {
            let packs = team.columns().held(|slot| values.pack(slot));
            team.columns().padded().for_all(|slot| {
                let halves = packs[slot.index].cast::<[[u32; 4]; 2]>();
                (0..2).for_each(|half| cell(self.cells, 2 * slot.index + half).store(halves[half]));
            });
        }
    }

    /// The same `values` that were [kept](Self::keep).
    #[inline]
    pub fn kept<E: Expression<S>>(&self, values: E) -> Fragment<S, impl Expression<S> + use<S, E>> {
        let cells = self.cells;
        Fragment::new(move |slot: Slot| match Self::KEEPS {
            true => [0, 1].map(|half| cell::<[u32; 4]>(cells, 2 * slot.index + half).load()).cast(),
            false => values.pack(slot),
        })
    }

    /// `row`, for work on the values from here alone. Where those are all in shared memory, the operands are 0
    /// outside the row, and so is their product with the kept values.
    pub fn unmasked<'a>(&self, row: Row<'a, S>) -> Row<'a, S> {
        if Self::KEEPS && !S::PACKED { row.padded() } else { row }
    }

    /// The operands' rows and the vectors' elements for the team's current `row`.
    #[inline]
    pub fn take(
        &self,
        row: Row<S>,
    ) -> ([Fragment<S, impl Expression<S> + use<S>>; OPERANDS], [S::Real; OPERANDS]) {
        async_copy::wait::<0>();
        Self::sync_if_lanes_share();
        let fragments = [0, 1].map(|i| {
            let direct = (!Self::STAGED).then(|| row.load(self.operands[i]));
            let staged = row.held(|slot| match S::PACKED {
                _ if !Self::STAGED => Plain::ZEROED,
                true => cell(self.area(i), slot.index).load(),
                false => Cached::new(self.area(i), row, self.operands[i]).pack(slot),
            });
            Fragment::new(move |slot: Slot| {
                direct.map_or_else(|| S::widen(staged[slot.index]), |row| row.pack(slot))
            })
        });
        let scalars = [0, 1].map(|i| match Self::STAGED {
            true => cell(self.area(OPERANDS), i).load(),
            false => row.load_scalar(self.vectors[i]),
        });
        Self::sync_if_lanes_share();
        self.request(row.next());
        (fragments, scalars)
    }

    /// Waits for the copies past the last row, which must land before the block exits.
    pub fn finish(self) {
        async_copy::wait::<0>();
    }

    fn sync_if_lanes_share() {
        if Self::STAGED && !S::PACKED {
            warp::sync_warp();
        }
    }

    /// What is outside the rows becomes zeros.
    fn request(&self, row: Row<S>) {
        if !Self::STAGED {
            return;
        }
        fn copy<X: Plain>(to: Shared<X>, from: Global<X>, inside: bool) {
            async_copy::copy(to, from, if inside { size_of::<X>() as u32 } else { 0 });
        }
        for i in 0..OPERANDS {
            let (area, rows, vector) = (self.area(i), self.operands[i], self.vectors[i]);
            if S::PACKED {
                let start = rows.at::<S::Element>(row.index);
                row.for_all(|slot| {
                    copy::<[u32; 4]>(cell(area, slot.index), start.offset(slot.column).cast(), slot.has(0))
                });
            } else {
                Cached::new(area, row, rows).request(row, rows);
            }
            copy(cell(self.area(OPERANDS), i), vector.offset(row.index), !vector.is_null() & row.exists());
        }
        async_copy::commit();
    }

    fn area(&self, operand: usize) -> Shared<u8> {
        self.cells.offset(area_start(operand, S::SLOTS, S::Element::TYPE))
    }
}

/// This thread's cell of this `index` in an `area`.
fn cell<X: Plain>(area: Shared<u8>, index: usize) -> Shared<X> {
    area.cast().offset(index as u32 * WARP_SIZE + warp::lane_id())
}
