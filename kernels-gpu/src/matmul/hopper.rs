//! The product on Hopper: one block on each multiprocessor, which works through its share of the tiles.
//!
//! For each factor one thread, its producer, loads tiles by TMA as far ahead as there is room. Two warpgroups, the
//! consumers, multiply them. They share a tile that is too large for one; otherwise they take turns, and the
//! epilogue of each runs during the other's products. The blocks of a cluster have tiles one below the other,
//! and each loads a part of their common `B` for all.

use super::direct::{self, Bias, Target};
use super::epilogue::Epilogue;
use super::sloped;
use crate::element::Float;
use crate::tile::warpgroup::{SLAB_ROWS, start_product};
use crate::tile::{Cursor, Pipeline, ROW_BYTES, Schedule, Staging, Tile, TmaStaging, Turns, Work};
use crate::tile::{MOST_PATCHES, PATCH_COLUMNS, PATCH_ROWS, Patch};
use core::marker::PhantomData;
use core::ops::Range;
use warpsmith_simt::mma::Factor;
use warpsmith_simt::tma::{self, Eviction, TensorMap};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::wgmma::{self, WARPGROUP_SIZE};
use warpsmith_simt::{Arch, Bounds, Plain, Shared, cluster, mbarrier, thread};

/// The launch bounds: the producers' warpgroup, and two consumers.
pub const BOUNDS: Bounds = Bounds { waits_itself: true, ..Bounds::new(Arch::Sm90a, 3 * WARPGROUP_SIZE, 1) };

const MOST_SHARED_BYTES: u32 = 227 * 1024;
const GROUP_WARPS: u32 = WARPGROUP_SIZE / WARP_SIZE;
const SLOT_BYTES: u32 = PATCH_ROWS * ROW_BYTES;

/// A block's tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// 16, 64 or 128.
    pub rows: u32,
    /// 64, 128, 192 or 256.
    pub columns: u32,
    /// The rounded patches that a warp can have on their way out: 2 or 4. They compete with the stages for room.
    pub slots: u32,
}

impl Shape {
    /// Loads the least for each product, but leaves the tensor cores idle during its epilogue.
    pub const WIDE: Self = Self { rows: 128, columns: 256, slots: 2 };
    /// For results whose wide tiles would leave much of the last wave empty.
    pub const MEDIUM: Self = Self { rows: 128, columns: 192, slots: 4 };
    /// The largest that hides its epilogue.
    pub const SQUARE: Self = Self { rows: 128, columns: 128, slots: 4 };
    /// For results with too few squares to go round.
    pub const SMALL: Self = Self { rows: 64, columns: 128, slots: 2 };
    /// For the smallest results.
    pub const TINY: Self = Self { rows: 64, columns: 64, slots: 2 };
    /// For a few rows, whose speed is that of reading `B`. TMA is slow to fill in rows that do not exist, so the
    /// rest of the slab is the start of `B`, and those sums are dropped.
    /// `A` cannot be transposed.
    pub const THIN: Self = Self { rows: 16, columns: 128, slots: 2 };

    /// Whether each consumer has tiles of its own.
    pub const fn takes_turns(self) -> bool {
        self.patches() <= MOST_PATCHES as u32
    }

    /// Shared memory for a block: the stages, the staging, and the barriers.
    pub const fn shared_bytes(self) -> u32 {
        self.stages() * (self.stage_bytes() + Pipeline::BYTES_A_STAGE) + self.staging_bytes() + Turns::BYTES
    }

    /// A warp's patches, if one consumer has the whole tile.
    const fn patches(self) -> u32 {
        self.rows.div_ceil(SLAB_ROWS) * (self.columns / PATCH_COLUMNS)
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
    /// The lines that one load moves.
    pub lines: u32,
    /// 1 for each batch axis that the factor has, and 0 where it is broadcast.
    pub batch_steps: [u32; 2],
}

/// The kernel's arguments.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// `A`, `B` and, for the direct epilogue, the output and the pre-activation.
    pub maps: [TensorMap; 4],
    /// For `A` and `B`.
    pub readings: [Reading; 2],
    /// Its tiles are those of whole clusters.
    pub schedule: Schedule,
    /// What becomes of the sums.
    pub epilogue: Epilogue,
    /// Whether L2 should give the factors up first.
    pub streams_factors: bool,
    /// The same, for the results of the direct epilogue.
    pub streams_results: bool,
}

/// The epilogues. An entry with several would take too long to compile.
pub(super) const GENERAL: u8 = 0;
pub(super) const DIRECT: u8 = 1;
pub(super) const SLOPED: u8 = 2;

/// The product, with one of the epilogues as its `ENDING`.
pub(super) fn matmul<
    T: Factor + Float<Real = f32>,
    const ROWS: u32,
    const COLUMNS: u32,
    const SLOTS: u32,
    const ENDING: u8,
>(
    args: &Args,
) {
    let block = Block::<T, ROWS, COLUMNS, SLOTS, ENDING> { args, element: PhantomData };
    // After a shuffle, ptxas knows that all lanes agree, and keeps descriptors in uniform registers.
    let warp = warp::shuffle(thread::thread_idx_x() / WARP_SIZE, 0);
    if warp == 0 && warp::elect() {
        block.init();
    }
    if cluster::size() == 1 {
        thread::sync_threads();
    } else {
        cluster::arrive_relaxed();
        cluster::wait();
    }
    if warp < GROUP_WARPS {
        thread::keep_registers::<24>();
        if warp == 0 && warp::elect() {
            block.produce(0, 0..ROWS, 1);
        } else if warp == 1 && warp::elect() {
            block.produce(1, ROWS..ROWS + COLUMNS, cluster::size());
        }
    } else {
        thread::claim_registers::<240>();
        block.consume(warp - GROUP_WARPS);
    }
}

struct Block<'a, T, const ROWS: u32, const COLUMNS: u32, const SLOTS: u32, const ENDING: u8> {
    args: &'a Args,
    element: PhantomData<T>,
}

impl<T: Factor + Float<Real = f32>, const ROWS: u32, const COLUMNS: u32, const SLOTS: u32, const ENDING: u8>
    Block<'_, T, ROWS, COLUMNS, SLOTS, ENDING>
{
    const SHAPE: Shape = Shape { rows: ROWS, columns: COLUMNS, slots: SLOTS };
    const TAKES_TURNS: bool = Self::SHAPE.takes_turns();
    const DEPTH: u32 = Tile::<T, false>::DEPTH;
    const HALF_WIDTH: bool = size_of::<T>() == 2;
    /// A warp's patches across the tile, and in all.
    const ACROSS: u32 = COLUMNS / PATCH_COLUMNS;
    const PATCHES: u32 = if Self::TAKES_TURNS { Self::SHAPE.patches() } else { Self::ACROSS };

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
        let maps = tma::in_arguments(&self.args.maps);
        maps[..if ENDING == GENERAL { 2 } else { 3 }].iter().for_each(TensorMap::prefetch);
        Self::pipeline().init(2, if Self::TAKES_TURNS { GROUP_WARPS } else { 2 * GROUP_WARPS });
        Turns::init(Self::shared(Self::TURNS));
        mbarrier::fence_init();
    }

    /// Loads `factor` 0 or 1 into its `lines` of each stage. So many `blocks` of the cluster have it in common.
    ///
    /// One thread for both factors could not keep up with the products of a small tile.
    fn produce(&self, factor: usize, lines: Range<u32>, blocks: u32) {
        let (tensor, reading) = (&tma::in_arguments(&self.args.maps)[factor], self.args.readings[factor]);
        let (pipeline, mut cursor) = (Self::pipeline(), Cursor::default());
        let (count, first) = (lines.len() as u32, cluster::block_rank() * (blocks - 1) * reading.lines);
        let eviction = self.args.streams_factors.then(Eviction::first);
        for (work, corner) in self.share() {
            let [outer, inner] = [0, 1].map(|axis| work.batch[axis] * reading.batch_steps[axis]);
            // Not before the first tile is found, so that this too overlaps the previous kernel.
            thread::wait_for_previous_kernel();
            for step in work.first_step..work.first_step + work.steps {
                let (filled, mut line) = (pipeline.fill(cursor, count * ROW_BYTES), first);
                while line < count {
                    let (from, k) = (corner[factor] + line, step * Self::DEPTH);
                    let at =
                        if reading.transposed { [from, k, inner, outer] } else { [k, from, inner, outer] };
                    let to = Self::line(cursor, lines.start + line);
                    if blocks == 1 {
                        tensor.load(at, to, filled, eviction)
                    } else {
                        tensor.multicast(at, to, filled, 0b11, eviction)
                    }
                    line += blocks * reading.lines;
                }
                cursor = pipeline.next(cursor);
            }
        }
        if blocks > 1 {
            pipeline.drain(cursor);
        }
    }

    /// The work of one of the eight warps that multiply.
    fn consume(&self, warp: u32) {
        let (Args { readings: [a, b], epilogue, .. }, consumer) = (self.args, warp / GROUP_WARPS);
        let first_line = if Self::TAKES_TURNS { 0 } else { consumer * SLAB_ROWS };
        let room = Self::shared::<f32>(Self::STAGING + warp * SLOTS * SLOT_BYTES);
        // The sloped epilogue has no registers left for a hint.
        let eviction = (ENDING == DIRECT && self.args.streams_results).then(Eviction::first);
        let (staging, mut outgoing) =
            (Staging::new(room), TmaStaging::<T>::new(room.cast(), SLOTS, eviction));
        let (pipeline, mut cursor) = (Self::pipeline(), Cursor::default());
        let mut turns = Turns::join(Self::shared(Self::TURNS), consumer);
        let sums = &mut [[0.0; _]; MOST_PATCHES][..Self::PATCHES as usize];
        let a_transposed = Self::HALF_WIDTH && ROWS >= SLAB_ROWS && a.transposed;
        thread::wait_for_previous_kernel();

        for (index, (work, [top, left])) in (0u32..).zip(self.share()) {
            if Self::TAKES_TURNS && index % 2 != consumer {
                cursor = pipeline.skip(cursor, work.steps);
                continue;
            }
            let corner = |patch| {
                let top = top + first_line + warp % GROUP_WARPS * PATCH_ROWS;
                [top + patch / Self::ACROSS * SLAB_ROWS, left + patch % Self::ACROSS * PATCH_COLUMNS]
            };
            if ENDING == SLOPED {
                const { assert!(ENDING != SLOPED || Self::PATCHES == SLOTS) };
                sloped::fetch(epilogue, work.result, &outgoing, corner);
            }
            if Self::TAKES_TURNS {
                turns.take();
            }
            // Transposing is part of the instruction. The loops are short, so one entry has all four.
            let last = match (a_transposed, Self::HALF_WIDTH && b.transposed) {
                (false, false) => Self::multiply::<false, false>(sums, first_line, cursor, work.steps),
                (false, true) => Self::multiply::<false, true>(sums, first_line, cursor, work.steps),
                (true, false) => Self::multiply::<true, false>(sums, first_line, cursor, work.steps),
                (true, true) => Self::multiply::<true, true>(sums, first_line, cursor, work.steps),
            };
            if Self::TAKES_TURNS {
                turns.pass();
            }
            // The last product hides the time that this takes.
            let bias = (ENDING == DIRECT).then(|| Bias::load::<T>(epilogue, left, Self::ACROSS));
            wgmma::finish(sums.as_flattened_mut());
            pipeline.release(last);
            cursor = pipeline.next(last);

            let [.., out, pre_activation] = tma::in_arguments(&self.args.maps);
            let place = |patch| {
                let [row, column] = corner(patch);
                [column, row, work.result[1], work.result[0]]
            };
            if ROWS < SLAB_ROWS && warp % GROUP_WARPS * PATCH_ROWS >= ROWS {
                // This warp's rows are not the tile's.
            } else if ENDING == SLOPED {
                sloped::finish(epilogue, sums, &mut outgoing, out, place);
            } else if let Some(bias) = bias {
                direct::finish(epilogue, sums, Self::ACROSS, bias, |target, patch, values| {
                    let tensor = match target {
                        Target::Out => out,
                        Target::PreActivation => pre_activation,
                    };
                    outgoing.store(values, tensor, place(patch));
                });
            } else {
                let corner = |patch| corner(patch).map(|index| index as usize);
                epilogue
                    .finish::<T, 4>(work.result, Self::PATCHES, staging, corner, |i| staging.put(sums, i));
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
