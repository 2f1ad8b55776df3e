//! Loads for a persistent team, ahead of their use. Column sums leave a thread no registers for a second row, so
//! the next rows' packs wait in shared memory, each thread's in cells of its own.

use super::access::Rows;
use super::fragment::{Expression, Fragment};
use super::mapping::Mapping;
use super::share::{Array, Share, Slot};
use super::team::{Row, Team};
use crate::element::{Element, PACK_BYTES, Type};
use warpsmith_simt::{Global, Plain, Shared, async_copy, thread};

/// How many operands are loaded ahead, and how many vectors with an element for each row.
const OPERANDS: usize = 2;

/// The shared memory that a block of `threads` loads ahead into.
pub const fn lookahead_bytes(threads: u32, mapping: Mapping, element: Type) -> u32 {
    let packs = if mapping.packed { mapping.held_slots(element) } else { 0 };
    threads * depth(element) * stage_bytes(packs, element)
}

/// Rows on their way. A thread has half as many bytes of a 16-bit row as of another.
const fn depth(element: Type) -> u32 {
    if element.size() == 2 { 2 } else { 1 }
}

/// A thread's cells for one row.
const fn stage_bytes(packs: usize, element: Type) -> u32 {
    (OPERANDS * (packs * PACK_BYTES + element.real().size())) as u32
}

/// Two operands and two vectors of statistics. Rows that are not packed and held are only prefetched into L2.
pub struct Lookahead<S: Share> {
    operands: [Rows; OPERANDS],
    vectors: [Global<S::Real>; OPERANDS],
    /// The cells of the team's next row, and of the one after it, which are the same at a depth of 1.
    stages: [Shared<u8>; 2],
}

impl<S: Share> Lookahead<S> {
    const STAGED: bool = S::PACKED && S::HELD;
    const DEPTH: u32 = depth(S::Element::TYPE);

    /// Starts on the team's first rows. A vector may be null.
    pub fn new(team: &Team<S>, operands: [Rows; OPERANDS], vectors: [Global<u8>; OPERANDS]) -> Self {
        let cells = super::column_sums::end_of_shared::<S>();
        let apart = (Self::DEPTH - 1) * stage_bytes(S::SLOTS, S::Element::TYPE) * thread::block_dim_x();
        let stages = [cells, cells.offset(apart)];
        let mut lookahead = Self { operands, vectors: vectors.map(Global::cast), stages };
        (0..Self::DEPTH).for_each(|trips| lookahead.request(team.row().later(trips)));
        lookahead
    }

    /// The operands' rows and the vectors' elements for the team's current `row`.
    pub fn take(
        &mut self,
        row: Row<S>,
    ) -> ([Fragment<S, impl Expression<S> + use<S>>; OPERANDS], [S::Real; OPERANDS]) {
        let mut scalars =
            [0, 1].map(|i| if Self::STAGED { Plain::ZEROED } else { row.load_scalar(self.vectors[i]) });
        if Self::DEPTH == 1 {
            async_copy::wait::<0>()
        } else {
            async_copy::wait::<1>()
        }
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
        self.request(row.later(Self::DEPTH));
        (fragments, scalars)
    }

    /// Waits for the copies past the last row, which must land before the block exits.
    pub fn finish(self) {
        async_copy::wait::<0>();
    }

    /// Fills the first stage, which then becomes the last. What is outside the rows becomes zeros.
    fn request(&mut self, row: Row<S>) {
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
        if Self::DEPTH > 1 {
            self.stages = [self.stages[1], self.stages[0]];
        }
    }

    fn pack_cell(&self, operand: usize, slot: usize) -> Shared<S::Pack<S::Element>> {
        let own = self.stages[0].cast::<S::Pack<S::Element>>().offset(thread::thread_idx_x());
        own.offset((operand * S::SLOTS + slot) as u32 * thread::block_dim_x())
    }

    fn scalar_cell(&self, vector: usize) -> Shared<S::Real> {
        let threads = thread::block_dim_x();
        let scalars =
            self.stages[0].offset((OPERANDS * S::SLOTS * PACK_BYTES) as u32 * threads).cast::<S::Real>();
        scalars.offset(vector as u32 * threads + thread::thread_idx_x())
    }
}
