//! A warp's sums, and the shared memory through which they leave its registers in whole rows.

use super::swizzle::{ROW_BYTES, Tile};
use crate::element::Float;
use crate::real::Real;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::tma::{self, Eviction, TensorMap};
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Global, Plain, Shared, async_copy, mma, thread, warp};

/// Rows in a [`Patch`].
pub const PATCH_ROWS: u32 = 16;
/// Columns in a [`Patch`].
pub const PATCH_COLUMNS: u32 = 64;

/// The patches of f32 that a warp has registers for.
pub const MOST_PATCHES: usize = 4;

/// A lane's share of a piece of a result. Tensor cores leave it as eight 16 x 8 [matrices](mma), side by side.
pub type Patch<R> = [R; 32];

/// Calls `visit` with `items[index]`, where the items are in registers, which have no run-time index.
pub(crate) fn with_nth<T>(items: &[T], index: u32, mut visit: impl FnMut(&T)) {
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
        let lane = warp::lane_id_x();
        with_nth(patches, index, |patch| {
            for (i, pair) in (0..).zip(patch.as_chunks::<2>().0) {
                let top = self.at::<R>(lane / 4, i / 2 % 4 * 8 + lane % 4 * 2);
                top.offset(i % 2 * 8 * PATCH_COLUMNS + i / 8 * 32).cast().store(*pair);
            }
        });
    }
}

impl<R: Real> Staging<R> {
    /// Adds the patches of `others` to this one, in their order.
    pub fn add(self, others: impl Iterator<Item = Self> + Clone) {
        let at = |staging: Self, turn: usize| {
            staging.start.cast::<[R; 2]>().offset(turn as u32 * WARP_SIZE + warp::lane_id_x())
        };
        let add = |sums: [R; 2], terms: [R; 2]| [sums[0] + terms[0], sums[1] + terms[1]];
        let sums: [_; 16] = from_fn(|turn| {
            others.clone().map(|other| at(other, turn).load()).fold(at(self, turn).load(), add)
        });
        (0..16).for_each(|turn| at(self, turn).store(sums[turn]));
    }
}

/// One warp's ring of rounded 16-bit patches, which TMA stores while the warp goes on. Hopper only.
pub struct TmaStaging {
    start: Shared<u8>,
    slots: u32,
    next: u32,
    eviction: Option<Eviction>,
}

impl TmaStaging {
    pub(super) const SLOT_BYTES: u32 = PATCH_ROWS * ROW_BYTES;

    /// A ring of 2 or 4 `slots`, whose `start` is aligned as a tile's.
    pub(super) fn new(start: Shared<u8>, slots: u32, eviction: Option<Eviction>) -> Self {
        Self { start, slots, next: 0, eviction }
    }

    /// The patches that it has room for.
    pub fn slots(&self) -> u32 {
        self.slots
    }

    /// The same memory, for a warp that stores nothing by TMA.
    pub fn unrounded(&self) -> Staging<f32> {
        Staging::new(self.start.cast())
    }

    /// Rounds `patch`, and starts storing it `at` a place in a tensor whose tile is a patch.
    pub fn store<T: Float<Real = f32>>(&mut self, patch: Patch<f32>, tensor: &TensorMap, at: [u32; 4]) {
        tensor.store(at, self.put::<T>(patch), self.eviction);
    }

    /// The same, where `tensor` may be a map of windows. Then the patch goes to the `pixels` from that place on.
    pub(crate) fn store_or_scatter<T: Float<Real = f32>>(
        &mut self,
        patch: Patch<f32>,
        tensor: &TensorMap,
        at: [u32; 4],
        pixels: Option<[u32; 4]>,
    ) {
        let slot = self.put::<T>(patch);
        match pixels {
            Some(at) => tensor.store_pixels(at, slot),
            None => tensor.store(at, slot, self.eviction),
        }
    }

    /// Rounds `patch` into the next slot, where TMA can read it.
    fn put<T: Float<Real = f32>>(&mut self, patch: Patch<f32>) -> Shared<T> {
        let slot = self.take_slot::<T>();
        let rounded = T::round(patch);
        if self.slots == 2 {
            tma::wait_for_reads::<1>()
        } else {
            tma::wait_for_reads::<3>()
        }

        for i in 0..4 {
            mma::store_matrices(Self::row(slot, i), from_fn::<T, 8, _>(|j| rounded[8 * i + j]).cast());
        }
        tma::fence_writes();
        slot
    }

    /// Starts copying a patch of a `matrix` into each slot, up to `count`, by `cp.async`. The first slot is next.
    ///
    /// The matrix has this `size`, and rows of whole 16-byte packs, `stride` apart. What lies outside it becomes 0.
    pub fn fill<T: Plain>(
        &mut self,
        matrix: Global<T>,
        stride: usize,
        size: [u32; 2],
        count: u32,
        corner: impl Fn(u32) -> [u32; 2],
    ) {
        let lane = [warp::lane_id_x() / 8, warp::lane_id_x() % 8 * 8];
        tma::wait_for_reads::<0>();
        self.next = 0;
        // Unrolled, its addresses would hold registers all through the product.
        for index in 0..thread::opaque(self.slots.min(count)) {
            let (tile, [top, left]) = (Tile::<T, false>::new(self.slot(index)), corner(index));
            for down in (0..PATCH_ROWS / 4).map(|pass| 4 * pass) {
                let (row, column) = (top + lane[0] + down, left + lane[1]);
                let from = matrix.offset(row as usize * stride + column as usize).cast();
                let valid_bytes = if row < size[0] && column < size[1] { 16 } else { 0 };
                async_copy::copy::<[u32; 4]>(tile.at(lane, [down, 0]), from, valid_bytes);
            }
        }
        async_copy::commit();
    }

    /// Like [`store`](Self::store), for a `function` of each half of the patch that is in the slot, and its first index.
    pub(crate) fn map_and_store<T: Float<Real = f32>>(
        &mut self,
        mut function: impl FnMut(usize, [f32; 16]) -> [f32; 16],
        tensor: &TensorMap,
        at: [u32; 4],
    ) {
        let slot = self.take_slot::<T>();
        for half in 0..2 {
            let rows: [_; 2] = from_fn(|i| Self::row(slot, 2 * half + i));
            let values: [f32; 16] = T::widen(rows.each(mma::load_matrices::<false>).cast());
            let results: [[u32; 4]; 2] = T::round(function(16 * half, values)).cast();
            for i in 0..2 {
                mma::store_matrices(rows[i], results[i]);
            }
        }
        tma::fence_writes();
        tensor.store(at, slot, self.eviction);
    }

    /// Waits until the ring has been read. Its block may not exit before.
    pub(super) fn drain(self) {
        tma::wait_for_reads::<0>();
    }

    fn take_slot<T: Plain>(&mut self) -> Shared<T> {
        let slot = self.slot(self.next);
        self.next = (self.next + 1) % self.slots;
        slot
    }

    fn slot<T: Plain>(&self, index: u32) -> Shared<T> {
        self.start.offset(index * Self::SLOT_BYTES).cast()
    }

    /// The row that this lane names among the matrices of a `quarter` of the columns.
    fn row<T: Plain>(slot: Shared<T>, quarter: usize) -> Shared<[u32; 4]> {
        let lane = warp::lane_id_x();
        Tile::<T, false>::new(slot).at([lane % 16, lane / 16 * 8], [0, 16 * quarter as u32])
    }
}
