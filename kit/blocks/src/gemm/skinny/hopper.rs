//! With TMA: two persistent blocks share a multiprocessor, and a thread for each factor loads it.
//!
//! Memory is what limits a step of decoding, and it would idle during the small kernels between two products. So a block
//! starts as early as there is room for it, and fills its stages with a ready `B` before it waits for those kernels.

use super::{COLUMNS, Shape, Sums, TILE_DEPTH};
use crate::element::Float;
use crate::gemm::{Epilogue, epilogue};
use crate::tile::{Arena, ROW_BYTES, Region, Ring, Stages, TILE_ALIGNMENT, Tile};
use warpsmith_simt::mbarrier;
use warpsmith_simt::mma::Factor;
use warpsmith_simt::tma::{self, Eviction, TensorMap};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Arch, Bounds, thread};

/// The warps that multiply, and the slices of k in a stage.
pub const WARPS: u32 = 8;
/// The elements of k in a stage.
pub const DEPTH: u32 = WARPS * TILE_DEPTH;
/// The lines of `B` in one load. A stage has two such, by slice and line, and then the rows of `A` likewise.
pub const LINES: u32 = COLUMNS / 2;
const HALF_BYTES: u32 = WARPS * LINES * ROW_BYTES;
/// The launch bounds.
pub const BOUNDS: Bounds =
    Bounds { waits_itself: true, ..Bounds::new(Arch::Sm90, (WARPS + 2) * WARP_SIZE, 2) };

/// The kernel's arguments, for one product whose k is whole slices.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// Of `A`, of `B`, and of the gate or else `B` again. Their axes are a slice, the lines and the slices. A tile has a
    /// stage's slices of all rows, or of [`LINES`].
    pub maps: [TensorMap; 3],
    /// What becomes of the sums.
    pub epilogue: epilogue::Args,
    /// The stages that k takes.
    pub steps: u32,
    /// Those that a block has.
    pub stages: u32,
    /// Whether `B` and the gate may be read before the wait for the previous kernel.
    pub is_ready: bool,
    /// Whether L2 should give them up first.
    pub streams: bool,
}

fn stages(shape: Shape, rows: u32, most: u32) -> Stages {
    let readers = if shape.sums_in_order { shape.octets() as u32 } else { WARPS };
    Stages { bytes: 2 * HALF_BYTES + WARPS * rows * ROW_BYTES, most, producers: 2, readers, multicast: false }
}

/// The ring's barriers, the room for the sums, and what is left for the stages.
fn lay_out(shape: Shape) -> (Region, Region, Arena) {
    let mut arena = Arena::EMPTY;
    let sums = WARPS * shape.rows * COLUMNS * size_of::<f32>() as u32;
    (arena.take(Ring::BARRIER_BYTES, 8), arena.take(sums, 16), arena)
}

/// Shared memory for a block with `count` stages, for a product of so many `rows`.
pub fn shared_bytes(shape: Shape, rows: u32, count: u32) -> u32 {
    lay_out(shape).2.used().next_multiple_of(TILE_ALIGNMENT) + count * stages(shape, rows, count).pitch()
}

/// The body of a kernel with tiles of this `shape`, which has `R` [`octets`](Shape::octets).
pub fn product<T: Factor + Float<Real = f32>, E: Epilogue, const R: usize>(args: &Args, shape: Shape) {
    thread::start_next_kernel_if(true);
    let ([a, b, gate], [rows, columns]) =
        (tma::in_arguments(&args.maps), args.epilogue.size.map(|size| size as u32));
    let ((barriers, room, mut arena), warp) =
        (lay_out(shape), warp::shuffle(thread::thread_idx_x() / WARP_SIZE, 0));
    let mut ring = Ring::new(stages(shape, rows, args.stages), barriers, &mut arena, u32::MAX);
    if warp == WARPS && warp::elect() {
        [a, b, gate].iter().for_each(|map| map.prefetch());
        ring.init();
        mbarrier::fence_init();
    }
    thread::sync_threads();
    if warp >= WARPS && !warp::elect() {
        return;
    }

    let mut left = thread::block_idx_x() * shape.columns();
    while left < columns {
        if warp < WARPS {
            let sums = multiply::<T, R>(&mut ring, shape, rows, args.steps);
            thread::wait_for_previous_kernel();
            let meet = || thread::sync_group(1, WARPS * WARP_SIZE);
            sums.finish::<T, E, 1>(&args.epilogue, [0, 0, 0, left as usize], room.at(0), meet);
            warp::sync_warp();
        } else if warp == WARPS {
            if !args.is_ready {
                thread::wait_for_previous_kernel();
            }
            for step in 0..args.steps {
                let ((stage, filled), once) =
                    (ring.fill_part(2 * HALF_BYTES), args.streams.then(Eviction::first));
                let second = left + shape.columns() - LINES;
                b.load([0, left, step * WARPS, 0], stage, filled, once);
                gate.load([0, second, step * WARPS, 0], stage.offset(HALF_BYTES), filled, once);
            }
        } else {
            thread::wait_for_previous_kernel();
            for step in 0..args.steps {
                let (stage, filled) = ring.fill_part(WARPS * rows * ROW_BYTES);
                a.load([0, 0, step * WARPS, 0], stage.offset(2 * HALF_BYTES), filled, None);
            }
        }
        left += thread::grid_dim_x() * shape.columns();
    }
}

fn multiply<T: Factor, const R: usize>(
    ring: &mut Ring,
    shape: Shape,
    rows: u32,
    steps: u32,
) -> Sums<R, WARPS> {
    let mut sums = Sums::new(shape);
    for _ in 0..if sums.has_part() { steps } else { 0 } {
        let stage = ring.wait();
        // Worked out ahead, all slices' addresses would leave no registers to load into.
        let rows = if shape.sums_in_order { thread::opaque(rows) } else { rows };
        let tile = Tile::<T, false>::new(stage.buffer().cast());
        sums.add(
            |slice, column| (tile.skip(slice * LINES), column / LINES * WARPS * LINES + column % LINES),
            // The last row stands in for those that are missing.
            |slice, row| (tile.skip(WARPS * COLUMNS), slice * rows + row.min(rows - 1)),
        );
        ring.release(stage);
    }
    sums
}
