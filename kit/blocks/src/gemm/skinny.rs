//! The product of a few rows, whose time is that of reading `B` once: a layer's projections in decoding.
//!
//! Its tiles have so few columns that all multiprocessors get some with k whole, which saves the fold's launch. `B` is the
//! tensor cores' left factor, so that 8 rows fill the right one. And a block asks L2 for the start of its lines before it
//! waits for the previous kernel, so that memory stays busy between launches.

use super::epilogue::staged::{Run, Scale, finish_groups};
use super::epilogue::{self, Epilogue};
use super::portable::Dense;
use super::{Schedule, Tiled, gated};
use crate::element::Float;
use crate::tile::{ROW_BYTES, Source, Tile, load_square};
use warpsmith_simt::async_copy::{self, LINE_BYTES};
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::mma::{self, Factor};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Arch, Bounds, Geometry, Global, Shared, thread};

/// A stage has a [`Tile`] for each warp, one after another along k.
const WARPS: u32 = 4;
const TILE_DEPTH: u32 = 64;
/// The columns of a tile: one left factor of the tensor cores.
pub const COLUMNS: u32 = 16;
/// The elements of k in a stage. A warp's copy is one line of it.
pub const DEPTH: u32 = WARPS * TILE_DEPTH;
/// The launch bounds.
pub const BOUNDS: Bounds = Bounds { waits_itself: true, ..Bounds::new(Arch::Sm80, WARPS * WARP_SIZE, 3) };
/// The numbers of stages that a block can have.
pub const STAGES: [u32; 4] = [3, 4, 6, 8];

/// A block's tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// 8 or 16. With more, copying `A` into each block costs more than the large tiles' fold.
    pub rows: u32,
    /// Whether one warp adds up all of k for each sum, as the large tiles do. Otherwise each has a quarter, which is sooner done.
    pub sums_in_order: bool,
}

impl Shape {
    /// Shared memory for a block with so many `stages`.
    pub const fn shared_bytes(self, stages: u32) -> u32 {
        stages * WARPS * (self.rows + COLUMNS) * ROW_BYTES
    }

    /// The geometry of a launch of so many `blocks`.
    pub fn geometry(self, blocks: u32, stages: u32) -> Geometry {
        Geometry::new(blocks, BOUNDS.threads).with_shared_bytes(self.shared_bytes(stages))
    }

    /// The right factors that its rows fill.
    pub const fn octets(self) -> usize {
        self.rows as usize / 8
    }
}

/// The kernel's arguments. Both factors are 16 bits wide, and contiguous along k.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// The first factor.
    pub a: Dense,
    /// The second and, if the product is [gated](mod@gated), the gate.
    pub b: [Dense; 2],
    /// The length of the sums: a multiple of 8.
    pub k: usize,
    /// A piece for each block, with k whole.
    pub schedule: Tiled,
    /// What becomes of the sums.
    pub epilogue: epilogue::Args,
    /// One of [`STAGES`].
    pub stages: u32,
    /// The first blocks, which may start while the previous kernel runs.
    pub early_blocks: u32,
    /// How much of each line those prefetch.
    pub early_bytes: u32,
}

/// The body of a kernel with tiles of this `shape`, which has `R` [`octets`](Shape::octets).
pub fn product<T: Factor + Float<Real = f32>, E: Epilogue, const R: usize>(args: &Args, shape: Shape) {
    multiply::<T, E, R>(args, shape, false);
}

/// The same, for a [gated](mod@gated) product. The first scalar is 1.
pub fn gated<T: Factor + Float<Real = f32>, const R: usize>(args: &Args, shape: Shape) {
    multiply::<T, Scale, R>(args, shape, true);
}

fn multiply<T: Factor + Float<Real = f32>, E: Epilogue, const R: usize>(
    args: &Args,
    shape: Shape,
    is_gated: bool,
) {
    let (factors, warp) = (1 + u32::from(is_gated), thread::thread_idx_x() / WARP_SIZE);
    let columns = COLUMNS / factors;
    let work = args.schedule.work(thread::block_idx_x(), [shape.rows, columns]);
    let a = args.a.source::<T>(false, work.origins[0], 0..args.k);
    let b: [_; 2] = from_fn(|factor| args.b[factor].source::<T>(false, work.origins[1], 0..args.k));
    let early_bytes = if thread::block_idx_x() < args.early_blocks { args.early_bytes } else { 0 };
    (0..factors as usize).for_each(|factor| prefetch(&b[factor], columns, early_bytes));
    thread::wait_for_previous_kernel();

    // The lines of `B` come first in each tile.
    let tile = |stage: u32, index: u32| {
        let start = (stage * WARPS + index) * (shape.rows + COLUMNS) * ROW_BYTES;
        Tile::<T, false>::new(Shared::<u8>::base().offset(start).cast())
    };
    let steps = args.k.div_ceil(DEPTH as usize) as u32;
    let (a, b) = (Lines::new(&a), [Lines::new(&b[0]), Lines::new(&b[1])]);
    let start_filling = |step: u32, stage| {
        if step < steps {
            let (tile, k) = (tile(stage, warp::lane_id_x() / 8), step * DEPTH + 8 * warp::lane_id_x());
            let pack = Pack { k, exists: k < args.k as u32, is_first_in_stage: step < args.stages };
            (0..factors)
                .for_each(|factor| b[factor as usize].copy(columns, pack, tile.skip(factor * columns)));
            a.copy(shape.rows, pack, tile.skip(COLUMNS));
        }
        async_copy::commit();
    };
    (0..args.stages - 1).for_each(|step| start_filling(thread::opaque(step), step));
    let (top, octets, slice) = if shape.sums_in_order { (8 * warp, 1, 0) } else { (0, R, warp) };
    let (mut sums, mut stage, mut spent) = ([[0.0; 4]; R], 0, args.stages - 1);
    for step in 0..steps {
        // A `match` would be a jump through a table in each step.
        async_copy::wait::<6>();
        (args.stages <= 6).then(async_copy::wait::<4>);
        (args.stages <= 4).then(async_copy::wait::<2>);
        (args.stages <= 3).then(async_copy::wait::<1>);
        thread::sync_threads();
        start_filling(step + args.stages - 1, spent);
        if top < shape.rows {
            for index in 0..if shape.sums_in_order { WARPS } else { 1 } {
                let tile = tile(stage, slice + index);
                accumulate(&mut sums[..octets], tile, tile.skip(COLUMNS + top));
            }
        }
        (stage, spent) = (if stage + 1 == args.stages { 0 } else { stage + 1 }, stage);
    }

    // The stages' memory now serves for the sums, by slice, row and column.
    thread::sync_threads();
    let at = |slice: u32, row: u32, column: u32| {
        Shared::<f32>::base().offset((slice * shape.rows + row) * COLUMNS + column)
    };
    if top < shape.rows {
        let own = at(slice, top + warp::lane_id_x() % 4 * 2, warp::lane_id_x() / 4);
        for (i, &sum) in sums[..octets].as_flattened().iter().enumerate() {
            let (row, column) = (i / 4 * 8 + i % 2, i / 2 % 2 * 8);
            own.offset(row as u32 * COLUMNS + column as u32).store(sum);
        }
    }
    thread::sync_threads();
    // A thread has `R` rows of one column, so that what the epilogue reads is in flight together.
    let (row, column, down) =
        (thread::thread_idx_x() / columns, thread::thread_idx_x() % columns, BOUNDS.threads / columns);
    let [outer, inner] = work.result.each(|index| index as usize);
    let first = [outer, inner, work.corner[0] + row as usize, work.corner[1] + column as usize];
    let rows = (args.epilogue.size[0] - work.corner[0]).min(shape.rows as usize) as u32;
    let count = if first[3] < args.epilogue.size[1] { rows.saturating_sub(row).div_ceil(down) } else { 0 };
    finish_groups::<T, E, 1, R, R>(&args.epilogue, Run { first, step: down as usize, count }, |group| {
        let (row, slices) =
            ((row + group as u32 * down) % shape.rows, if shape.sums_in_order { 1 } else { WARPS });
        let sum = |column| {
            (1..slices).fold(at(0, row, column).load(), |sum, slice| sum + at(slice, row, column).load())
        };
        match is_gated {
            true => [sum(column) * gated::activated(&args.epilogue, [sum(columns + column)])[0]],
            false => [sum(column)],
        }
    });
}

/// Asks L2 for the first `bytes` of so many `lines`.
fn prefetch<T: Factor>(source: &Source<T>, lines: u32, bytes: u32) {
    let (line, mut byte) = (thread::thread_idx_x() % lines, thread::thread_idx_x() / lines * LINE_BYTES);
    while byte < bytes {
        let start = source.start.offset(line as usize * source.stride).cast::<u8>();
        start.offset(byte as usize).prefetch_if((line as usize) < source.lines);
        byte += BOUNDS.threads / lines * LINE_BYTES;
    }
}

/// A lane's part of a line, in one step.
#[derive(Clone, Copy)]
struct Pack {
    k: u32,
    exists: bool,
    is_first_in_stage: bool,
}

/// The lines of a factor that one warp copies. The warps take them in turn.
struct Lines<T> {
    first: Global<T>,
    stride: usize,
    /// How many the factor has from `first` on.
    left: i32,
}

impl<T: Factor> Lines<T> {
    fn new(source: &Source<T>) -> Self {
        let warp = thread::thread_idx_x() / WARP_SIZE;
        Self {
            first: source.start.offset(warp as usize * source.stride).settled(),
            stride: WARPS as usize * source.stride,
            left: source.lines.min(COLUMNS as usize) as i32 - warp as i32,
        }
    }

    /// Starts copying this lane's `pack` of so many `lines` of the block. Eight lanes share a `tile`.
    fn copy(&self, lines: u32, pack: Pack, tile: Tile<T, false>) {
        let (own, mut from) = (
            [thread::thread_idx_x() / WARP_SIZE, warp::lane_id_x() % 8 * 8],
            self.first.offset(pack.k as usize),
        );
        for line in (0..lines / WARPS).map(|pass| pass * WARPS) {
            // A line past the last keeps its zeros, which take longer to write than data does.
            let (is_line, to) = ((line as i32) < self.left, tile.at(own, [line, 0]));
            async_copy::copy_or_zero_if::<[u32; 4]>(
                is_line | pack.is_first_in_stage,
                to,
                from.cast(),
                is_line & pack.exists,
                16,
            );
            from = from.offset(self.stride).settled();
        }
    }
}

/// Adds the product of one tile's depth.
fn accumulate<T: Factor>(sums: &mut [[f32; 4]], b: Tile<T, false>, a: Tile<T, false>) {
    for k in [0, TILE_DEPTH / 2] {
        let columns = [0, 16].each(|half| load_square(b, [0, k + half], |n| [n % 2, n / 2]));
        for (octet, sums) in sums.iter_mut().enumerate() {
            let rows = load_square(a, [8 * octet as u32, k], |n| [0, n]);
            (0..2).for_each(|half| mma::multiply::<T>(sums, columns[half], rows.as_chunks().0[half]));
        }
    }
}
