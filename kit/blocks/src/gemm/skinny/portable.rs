//! On any GPU: a block has one tile, and all its warps both copy and multiply.

use super::{COLUMNS, Shape, Sums};
use crate::element::{Float, Type};
use crate::gemm::portable::Dense;
use crate::gemm::{Epilogue, Schedule, Tiled, epilogue};
use crate::tile::{ROW_BYTES, Source, Tile, depth};
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::mma::Factor;
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Arch, Bounds, Geometry, Global, Shared, async_copy, thread};

const WARPS: u32 = 4;
/// The elements of k in a stage. A warp's copy is one line of it.
pub const DEPTH: u32 = WARPS * depth(Type::F16);
/// The launch bounds.
pub const BOUNDS: Bounds = Bounds { waits_itself: true, ..Bounds::new(Arch::Sm80, WARPS * WARP_SIZE, 3) };
/// The numbers of stages that a block can have.
pub const STAGES: [u32; 4] = [3, 4, 6, 8];

/// Shared memory for a block with so many `stages`.
pub const fn shared_bytes(shape: Shape, stages: u32) -> u32 {
    stages * WARPS * (shape.rows + COLUMNS) * ROW_BYTES
}

/// The geometry of a launch of so many `blocks`.
pub fn geometry(shape: Shape, blocks: u32, stages: u32) -> Geometry {
    Geometry::new(blocks, BOUNDS.threads).with_shared_bytes(shared_bytes(shape, stages))
}

/// The kernel's arguments. Both factors are 16 bits wide, and contiguous along k.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// The first factor.
    pub a: Dense,
    /// The second and, if the product is gated, the gate.
    pub b: [Dense; 2],
    /// The length of the sums: a multiple of 8.
    pub k: usize,
    /// A piece for each block, with k whole.
    pub schedule: Tiled,
    /// What becomes of the sums.
    pub epilogue: epilogue::Args,
    /// One of [`STAGES`].
    pub stages: u32,
}

/// The body of a kernel with tiles of this `shape`, which has `R` [`octets`](Shape::octets).
pub fn product<T: Factor + Float<Real = f32>, E: Epilogue, const R: usize>(args: &Args, shape: Shape) {
    let columns = shape.columns();
    let work = args.schedule.work(thread::block_idx_x(), [shape.rows, columns]);
    let a = Lines::new(&args.a.source::<T>(false, work.origins[0], 0..args.k));
    let b: [_; 2] =
        from_fn(|factor| Lines::new(&args.b[factor].source::<T>(false, work.origins[1], 0..args.k)));
    thread::wait_for_previous_kernel();

    // The lines of `B` come first in each tile.
    let tile = |stage: u32, index: u32| {
        let start = (stage * WARPS + index) * (shape.rows + COLUMNS) * ROW_BYTES;
        Tile::<T, false>::new(Shared::<u8>::base().offset(start).cast())
    };
    let steps = args.k.div_ceil(DEPTH as usize) as u32;
    let start_filling = |step: u32, stage| {
        if step < steps {
            let (tile, k) = (tile(stage, warp::lane_id_x() / 8), step * DEPTH + 8 * warp::lane_id_x());
            let pack = Pack { k, exists: k < args.k as u32, is_first_in_stage: step < args.stages };
            (0..COLUMNS / columns)
                .for_each(|factor| b[factor as usize].copy(columns, pack, tile.skip(factor * columns)));
            a.copy(shape.rows, pack, tile.skip(COLUMNS));
        }
        async_copy::commit();
    };
    (0..args.stages - 1).for_each(|step| start_filling(thread::opaque(step), step));
    let (mut sums, mut stage, mut spent) = (Sums::<R, WARPS>::new(shape), 0, args.stages - 1);
    for step in 0..steps {
        // A `match` would be a jump through a table in each step.
        async_copy::wait::<6>();
        (args.stages <= 6).then(async_copy::wait::<4>);
        (args.stages <= 4).then(async_copy::wait::<2>);
        (args.stages <= 3).then(async_copy::wait::<1>);
        thread::sync_threads();
        start_filling(step + args.stages - 1, spent);
        if sums.has_part() {
            sums.add(
                |slice, column| (tile(stage, slice), column),
                |slice, row| (tile(stage, slice).skip(COLUMNS), row),
            );
        }
        (stage, spent) = (if stage + 1 == args.stages { 0 } else { stage + 1 }, stage);
    }
    // The stages' memory now serves for the sums.
    let corner = [work.result[0] as usize, work.result[1] as usize, work.corner[0], work.corner[1]];
    sums.finish::<T, E, R>(&args.epilogue, corner, Shared::base(), thread::sync_threads);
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
