//! The product on Hopper: one block on each multiprocessor, which works through its share of the tiles.
//!
//! One thread, the producer, loads factors by TMA as far ahead as shared memory allows. Two warpgroups, the
//! consumers, multiply them. They share a tile that is too large for one; otherwise they take turns, and the
//! epilogue of each runs during the other's products. The blocks of a cluster have tiles one below the other,
//! and each loads a part of their common `B` for all.

use super::epilogue::Epilogue;
use crate::element::Float;
use crate::tile::warpgroup::{SLAB_ROWS, start_product};
use crate::tile::{Cursor, Pipeline, ROW_BYTES, Schedule, Staging, Tile, TmaStaging, Turns, Work};
use crate::tile::{PATCH_COLUMNS, PATCH_ROWS, Patch};
use core::marker::PhantomData;
use warpsmith_simt::mma::Factor;
use warpsmith_simt::tma::{self, TensorMap};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::wgmma::{self, WARPGROUP_SIZE};
use warpsmith_simt::{Arch, Bounds, Plain, Shared, cluster, mbarrier, thread};

/// The launch bounds: the producer's warpgroup, and two consumers.
pub const BOUNDS: Bounds = Bounds { arch: Arch::Sm90, threads: 3 * WARPGROUP_SIZE, blocks_per_sm: 1 };
/// The rows of 128 bytes that one load of a factor moves.
pub const LOAD_ROWS: u32 = 64;

const MOST_SHARED_BYTES: u32 = 227 * 1024;
/// The patches that a warp has registers for.
const MOST_PATCHES: usize = 4;
const GROUP_WARPS: u32 = WARPGROUP_SIZE / WARP_SIZE;
const SLOT_BYTES: u32 = PATCH_ROWS * ROW_BYTES;

/// A block's tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// 64 or 128.
    pub rows: u32,
    /// 64, 128 or 256.
    pub columns: u32,
    /// The rounded patches that a warp can have on their way out: 2 or 4. They compete with the stages for room.
    pub slots: u32,
}

impl Shape {
    /// Loads the least for each product, but leaves the tensor cores idle during its epilogue.
    pub const WIDE: Self = Self { rows: 128, columns: 256, slots: 2 };
    /// The largest that hides its epilogue.
    pub const SQUARE: Self = Self { rows: 128, columns: 128, slots: 4 };
    /// For results with too few squares to go round.
    pub const SMALL: Self = Self { rows: 64, columns: 128, slots: 2 };
    /// For the smallest results.
    pub const TINY: Self = Self { rows: 64, columns: 64, slots: 2 };

    /// Whether each consumer has tiles of its own.
    pub const fn takes_turns(self) -> bool {
        self.rows / SLAB_ROWS * (self.columns / PATCH_COLUMNS) <= MOST_PATCHES as u32
    }

    /// Shared memory for a block: the stages, the staging, and the barriers.
    pub const fn shared_bytes(self) -> u32 {
        self.stages() * (self.stage_bytes() + Pipeline::BYTES_A_STAGE) + self.staging_bytes() + Turns::BYTES
    }

    const fn stages(self) -> u32 {
        (MOST_SHARED_BYTES - self.staging_bytes() - Turns::BYTES)
            / (self.stage_bytes() + Pipeline::BYTES_A_STAGE)
    }

    const fn stage_bytes(self) -> u32 {
        (self.rows + self.columns) * ROW_BYTES
    }

    const fn staging_bytes(self) -> u32 {
        2 * GROUP_WARPS * self.slots * SLOT_BYTES
    }
}

/// How a factor's tensor map is read. Its axes are k and the lines, then the second and first batch axes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Reading {
    /// Whether the lines come before k.
    pub transposed: bool,
    /// 1 for each batch axis that the factor has, and 0 where it is broadcast.
    pub batch_steps: [u32; 2],
}

/// The kernel's arguments.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// `A`, `B` and, if the product is `plain`, the output.
    pub maps: [TensorMap; 3],
    /// For `A` and `B`.
    pub readings: [Reading; 2],
    /// Whether the epilogue comes to scaling the sums and rounding them to 16 bits.
    pub plain: bool,
    /// Its tiles are those of whole clusters.
    pub schedule: Schedule,
    /// What becomes of the sums.
    pub epilogue: Epilogue,
}

pub(super) fn matmul<T: Factor + Float<Real = f32>, const ROWS: u32, const COLUMNS: u32, const SLOTS: u32>(
    args: &Args,
) {
    let block = Block::<T, ROWS, COLUMNS, SLOTS> { args, element: PhantomData };
    // After a shuffle, ptxas knows that all lanes agree, and keeps descriptors in uniform registers.
    let warp = warp::shuffle(thread::thread_idx_x() / WARP_SIZE, 0);
    if warp == 0 {
        block.init();
    }
    cluster::arrive_relaxed();
    cluster::wait();
    if warp < GROUP_WARPS {
        thread::keep_registers::<24>();
        if thread::thread_idx_x() == 0 {
            block.produce();
        }
    } else {
        thread::claim_registers::<240>();
        block.consume(warp - GROUP_WARPS);
    }
}

struct Block<'a, T, const ROWS: u32, const COLUMNS: u32, const SLOTS: u32> {
    args: &'a Args,
    element: PhantomData<T>,
}

impl<T: Factor + Float<Real = f32>, const ROWS: u32, const COLUMNS: u32, const SLOTS: u32>
    Block<'_, T, ROWS, COLUMNS, SLOTS>
{
    const SHAPE: Shape = Shape { rows: ROWS, columns: COLUMNS, slots: SLOTS };
    const TAKES_TURNS: bool = Self::SHAPE.takes_turns();
    const DEPTH: u32 = Tile::<T, false>::DEPTH;
    const HALF_WIDTH: bool = size_of::<T>() == 2;
    /// A warp's patches across the tile, and in all.
    const ACROSS: u32 = COLUMNS / PATCH_COLUMNS;
    const PATCHES: u32 = if Self::TAKES_TURNS { ROWS / SLAB_ROWS * Self::ACROSS } else { Self::ACROSS };

    const STAGING: u32 = Self::SHAPE.stages() * Self::SHAPE.stage_bytes();
    const TURNS: u32 = Self::STAGING + Self::SHAPE.staging_bytes();

    fn shared<U: Plain>(bytes: u32) -> Shared<U> {
        Shared::<u8>::base().offset(bytes).cast()
    }

    fn pipeline() -> Pipeline {
        Pipeline::at(Self::shared(Self::TURNS + Turns::BYTES), const { Self::SHAPE.stages() })
    }

    /// A stage's lines of `A`, and after them those of `B`.
    fn line(cursor: Cursor, line: u32) -> Shared<T> {
        Self::shared(cursor.stage * const { Self::SHAPE.stage_bytes() } + line * ROW_BYTES)
    }

    /// The block's work, each piece with the first row and column of its tile.
    fn share(&self) -> impl Iterator<Item = (Work, [u32; 2])> {
        // A cluster has 1 or 2 blocks.
        let paired = cluster::size() - 1;
        let share = self.args.schedule.share(thread::block_idx_x() >> paired, thread::grid_dim_x() >> paired);
        share.map(move |work| {
            (work, [((work.tile[0] << paired) + cluster::block_rank()) * ROWS, work.tile[1] * COLUMNS])
        })
    }

    fn init(&self) {
        if thread::thread_idx_x() == 0 {
            let [a, b, out] = tma::in_arguments(&self.args.maps);
            a.prefetch();
            b.prefetch();
            if self.args.plain {
                out.prefetch();
            }
        }
        Self::pipeline().init(if Self::TAKES_TURNS { GROUP_WARPS } else { 2 * GROUP_WARPS });
        Turns::init(Self::shared(Self::TURNS));
        mbarrier::fence_init();
    }

    fn produce(&self) {
        let [a, b, _] = tma::in_arguments(&self.args.maps);
        let (pipeline, mut cursor) = (Self::pipeline(), Cursor::default());
        for (work, [top, left]) in self.share() {
            for step in work.first_step..work.first_step + work.steps {
                let at = |factor: usize, line: u32| {
                    let (Reading { transposed, batch_steps }, k) =
                        (self.args.readings[factor], step * Self::DEPTH);
                    let [outer, inner] = [0, 1].map(|axis| work.batch[axis] * batch_steps[axis]);
                    if transposed { [line, k, inner, outer] } else { [k, line, inner, outer] }
                };
                let filled = pipeline.fill(cursor, const { Self::SHAPE.stage_bytes() });
                for line in (0..ROWS / LOAD_ROWS).map(|load| load * LOAD_ROWS) {
                    a.load(at(0, top + line), Self::line(cursor, line), filled);
                }
                for load in 0..COLUMNS / LOAD_ROWS {
                    let (at, to) =
                        (at(1, left + load * LOAD_ROWS), Self::line(cursor, ROWS + load * LOAD_ROWS));
                    if cluster::size() == 1 {
                        b.load(at, to, filled);
                    } else if load % 2 == cluster::block_rank() {
                        b.multicast(at, to, filled, 0b11);
                    }
                }
                cursor = pipeline.next(cursor);
            }
        }
        pipeline.drain(cursor);
    }

    /// The work of one of the eight warps that multiply.
    fn consume(&self, warp: u32) {
        let (Args { readings: [a, b], epilogue, .. }, consumer) = (self.args, warp / GROUP_WARPS);
        let first_line = if Self::TAKES_TURNS { 0 } else { consumer * SLAB_ROWS };
        let room = Self::shared::<f32>(Self::STAGING + warp * SLOTS * SLOT_BYTES);
        let (staging, mut outgoing) = (Staging::new(room), TmaStaging::<T>::new(room.cast(), SLOTS));
        let (pipeline, mut cursor) = (Self::pipeline(), Cursor::default());
        let mut turns = Turns::join(Self::shared(Self::TURNS), consumer);
        let sums = &mut [[0.0; _]; MOST_PATCHES][..Self::PATCHES as usize];

        for (index, (work, [top, left])) in (0u32..).zip(self.share()) {
            if Self::TAKES_TURNS {
                if index % 2 != consumer {
                    cursor = pipeline.skip(cursor, work.steps);
                    continue;
                }
                turns.take();
            }
            // Transposing is part of the instruction. The loops are short, so one entry has all four.
            let last = match (Self::HALF_WIDTH && a.transposed, Self::HALF_WIDTH && b.transposed) {
                (false, false) => Self::multiply::<false, false>(sums, first_line, cursor, work.steps),
                (false, true) => Self::multiply::<false, true>(sums, first_line, cursor, work.steps),
                (true, false) => Self::multiply::<true, false>(sums, first_line, cursor, work.steps),
                (true, true) => Self::multiply::<true, true>(sums, first_line, cursor, work.steps),
            };
            if Self::TAKES_TURNS {
                turns.pass();
            }
            wgmma::finish(sums.as_flattened_mut());
            pipeline.release(last);
            cursor = pipeline.next(last);

            let top = top + first_line + warp % GROUP_WARPS * PATCH_ROWS;
            let corner =
                |patch| [top + patch / Self::ACROSS * SLAB_ROWS, left + patch % Self::ACROSS * PATCH_COLUMNS];
            if Self::HALF_WIDTH && self.args.plain {
                let (alpha, [.., out]) = (epilogue.alpha as f32, tma::in_arguments(&self.args.maps));
                for (patch, sums) in (0..).zip(&*sums) {
                    let [row, column] = corner(patch);
                    outgoing.store(
                        sums.map(|sum| alpha * sum),
                        out,
                        [column, row, work.result[1], work.result[0]],
                    );
                }
            } else {
                let corner = |patch| corner(patch).map(|index| index as usize);
                epilogue
                    .finish::<T, 8>(work.result, Self::PATCHES, staging, corner, |i| staging.put(sums, i));
            }
            // Unless the lanes meet here, ptxas takes the whole loop to diverge.
            warp::sync_warp();
        }
        outgoing.drain();
    }

    /// Multiplies `steps` stages into `sums`. It returns the last stage, whose product is still under way.
    fn multiply<const A: bool, const B: bool>(
        sums: &mut [Patch<f32>],
        first_line: u32,
        mut cursor: Cursor,
        steps: u32,
    ) -> Cursor {
        let (pipeline, mut last) = (Self::pipeline(), cursor);
        for step in 0..steps {
            pipeline.wait(cursor);
            let (a, b) = (Tile::new(Self::line(cursor, first_line)), Tile::new(Self::line(cursor, ROWS)));
            start_product::<T, A, B>(sums, Self::ACROSS as usize, a, b, step > 0);
            // This product is queued before the last is waited for, so the tensor cores never run dry.
            wgmma::wait::<1>();
            if step > 0 {
                pipeline.release(last);
            }
            (last, cursor) = (cursor, pipeline.next(cursor));
        }
        last
    }
}
