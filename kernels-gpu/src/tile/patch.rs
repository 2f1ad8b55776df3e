//! A warp's sums, and the shared memory through which they leave its registers in whole rows.

use super::swizzle::Tile;
use crate::element::Float;
use core::array::from_fn;
use warpsmith_simt::tma::{self, TensorMap};
use warpsmith_simt::{Plain, Shared, mma, thread, warp};

/// Rows in a [`Patch`].
pub const PATCH_ROWS: u32 = 16;
/// Columns in a [`Patch`].
pub const PATCH_COLUMNS: u32 = 64;

/// The patches of f32 that a warp has registers for.
pub const MOST_PATCHES: usize = 4;

/// A lane's share of a piece of a result. Tensor cores leave it as eight 16 x 8 [matrices](mma), side by side.
pub type Patch<R> = [R; 32];

/// Calls `visit` with `items[index]`, where the items are in registers, which have no run-time index.
pub fn with_nth<T>(items: &[T], index: u32, mut visit: impl FnMut(&T)) {
    for (i, item) in items.iter().enumerate() {
        // If it saw the constant, LLVM would make an index of it again.
        if thread::opaque(i as u32) == index {
            visit(item);
        }
    }
}

/// One warp's room for one unrounded patch.
#[derive(Clone, Copy)]
pub struct Staging<R> {
    start: Shared<R>,
}

impl<R: Plain> Staging<R> {
    /// Values in a patch.
    pub const LEN: u32 = PATCH_ROWS * PATCH_COLUMNS;

    /// The room at `start`.
    pub fn new(start: Shared<R>) -> Self {
        Self { start }
    }

    /// The place of up to 8 aligned neighbours in a row. Four rows at one column lie in different banks.
    pub fn at<U: Plain>(self, row: u32, column: u32) -> Shared<U> {
        self.start.offset(row * PATCH_COLUMNS + (column ^ (row % 4 * 8))).cast()
    }

    /// Stores the patch with this `index` among those that tensor cores left.
    pub fn put(self, patches: &[Patch<R>], index: u32) {
        let lane = warp::lane_id();
        with_nth(patches, index, |patch| {
            for (i, pair) in (0..).zip(patch.as_chunks::<2>().0) {
                let top = self.at::<R>(lane / 4, i / 2 % 4 * 8 + lane % 4 * 2);
                top.offset(i % 2 * 8 * PATCH_COLUMNS + i / 8 * 32).cast().store(*pair);
            }
        });
    }
}

/// One warp's ring of rounded 16-bit patches, which TMA stores while the warp goes on. Hopper only.
pub struct TmaStaging<T> {
    start: Shared<T>,
    slots: u32,
    next: u32,
}

impl<T: Float<Real = f32>> TmaStaging<T> {
    /// A ring of 2 or 4 `slots`, whose `start` is aligned as a tile's.
    pub fn new(start: Shared<T>, slots: u32) -> Self {
        Self { start, slots, next: 0 }
    }

    /// Rounds `patch`, and starts storing it `at` a place in a tensor whose tile is a patch.
    pub fn store(&mut self, patch: Patch<f32>, tensor: &TensorMap, at: [u32; 4]) {
        let lane = warp::lane_id();
        let slot = self.start.offset(self.next * PATCH_ROWS * PATCH_COLUMNS);
        self.next = (self.next + 1) % self.slots;
        let rounded = T::round(patch);
        if self.slots == 2 {
            tma::wait_for_reads::<1>()
        } else {
            tma::wait_for_reads::<3>()
        }

        for i in 0..4 {
            let row = Tile::<T, false>::new(slot).at([lane % 16, lane / 16 * 8], [0, 16 * i as u32]);
            mma::store_matrices(row, from_fn::<T, 8, _>(|j| rounded[8 * i + j]).cast());
        }
        tma::fence_writes();
        tensor.store(at, slot);
    }

    /// Waits until the ring has been read. Its block may not exit before.
    pub fn drain(self) {
        tma::wait_for_reads::<0>();
    }
}
