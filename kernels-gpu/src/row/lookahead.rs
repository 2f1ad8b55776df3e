//! Loads for a persistent team, one row ahead. Column sums leave a thread no registers for a second row, so the
//! next row's packs wait in shared memory, each thread's in cells of its own.

use super::access::Rows;
use super::fragment::{Expression, Fragment};
use super::mapping::Mapping;
use super::share::{Array, Share, Slot};
use super::team::{Row, Team};
use crate::element::{PACK_BYTES, Type};
use warpsmith_simt::{Global, Plain, Shared, async_copy, thread};

/// How many operands are loaded ahead, and how many vectors with an element for each row.
const OPERANDS: usize = 2;

/// The shared memory that a block of `threads` loads ahead into.
pub const fn lookahead_bytes(threads: u32, mapping: Mapping, element: Type) -> u32 {
    let packs = if mapping.packed { mapping.held_slots(element) } else { 0 };
    threads * (OPERANDS * (packs * PACK_BYTES + element.real().size())) as u32
}

/// Two operands and two vectors of statistics. Rows that are not packed and held are only prefetched into L2.
pub struct Lookahead<S: Share> {
    operands: [Rows; OPERANDS],
    vectors: [Global<S::Real>; OPERANDS],
    cells: Shared<u8>,
}

impl<S: Share> Lookahead<S> {
    const STAGED: bool = S::PACKED && S::HELD;

    /// Starts on the team's first row. A vector may be null.
    pub fn new(team: &Team<S>, operands: [Rows; OPERANDS], vectors: [Global<u8>; OPERANDS]) -> Self {
        let cells = super::column_sums::end_of_shared::<S>();
        let lookahead = Self { operands, vectors: vectors.map(Global::cast), cells };
        lookahead.request(team.row());
        lookahead
    }

    /// The operands' rows and the vectors' elements for the team's current `row`.
    pub fn take(
        &self,
        row: Row<S>,
    ) -> ([Fragment<S, impl Expression<S> + use<S>>; OPERANDS], [S::Real; OPERANDS]) {
        let mut scalars =
            [0, 1].map(|i| if Self::STAGED { Plain::ZEROED } else { row.load_scalar(self.vectors[i]) });
        async_copy::wait::<0>();
        let fragments = [0, 1].map(|i| {
            let direct = (!Self::STAGED).then(|| row.load(self.operands[i]));
            let staged: S::Held<S::Pack<S::Element>> =
                Array::from_fn(
                    |index| if Self::STAGED { self.pack_cell(i, index).load() } else { Plain::ZEROED },
                );
            Fragment::new(move |slot: Slot| {
                direct.map_or_else(|| S::widen(staged[slot.index]), |row| row.pack(slot))
            })
        });
        if Self::STAGED {
            scalars = [0, 1].map(|i| self.scalar_cell(i).load());
        }
        self.request(row.next());
        (fragments, scalars)
    }

    /// Waits for the copies past the last row, which must land before the block exits.
    pub fn finish(self) {
        async_copy::wait::<0>();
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
            let (start, vector) = (self.operands[i].at::<S::Element>(row.index), self.vectors[i]);
            row.for_all(|slot| {
                copy(self.pack_cell(i, slot.index), start.offset(slot.column).cast(), slot.has(0))
            });
            copy(self.scalar_cell(i), vector.offset(row.index), !vector.is_null() & row.exists());
        }
        async_copy::commit();
    }

    fn pack_cell(&self, operand: usize, slot: usize) -> Shared<S::Pack<S::Element>> {
        let own = self.cells.cast::<S::Pack<S::Element>>().offset(thread::thread_idx_x());
        own.offset((operand * S::SLOTS + slot) as u32 * thread::block_dim_x())
    }

    fn scalar_cell(&self, vector: usize) -> Shared<S::Real> {
        let threads = thread::block_dim_x();
        let scalars =
            self.cells.offset((OPERANDS * S::SLOTS * PACK_BYTES) as u32 * threads).cast::<S::Real>();
        scalars.offset(vector as u32 * threads + thread::thread_idx_x())
    }
}
