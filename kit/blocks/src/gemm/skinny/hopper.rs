//! With TMA: two persistent blocks share a multiprocessor, and a thread for each factor loads it.
//!
//! Memory is what limits a step of decoding, and it would idle during the small kernels between two products. So a block
//! starts as early as there is room for it, and fills its stages with a ready `B` before it waits for those kernels.

use super::{COLUMNS, Shape, Sums};
use crate::element::Float;
use crate::gemm::scaled::Scales;
use crate::gemm::{Epilogue, Origin, epilogue};
use crate::real::Real;
use crate::tile::{Arena, ROW_BYTES, Region, Release, Ring, Stages, TILE_ALIGNMENT, Tile};
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::float8::E4m3;
use warpsmith_simt::mbarrier;
use warpsmith_simt::mma::Factor;
use warpsmith_simt::tma::{self, Eviction, TensorMap};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Arch, Bounds, thread};

/// The warps that multiply, and the slices of k in a stage.
pub const WARPS: u32 = 8;
/// The lines of `B` in one load. A stage has two such, by slice and line, and then the rows of `A` likewise.
pub const LINES: u32 = COLUMNS / 2;
const HALF_BYTES: u32 = WARPS * LINES * ROW_BYTES;
/// The steps whose scales are loaded together, if there is one octet. Stages that were filled ahead take less time than such a load.
const SCALED_STEPS: usize = 4;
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

/// The arguments for FP8 factors, which are not gated, and not summed in order.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ScaledArgs {
    /// As for 16 bits.
    pub product: Args,
    /// Of `A` and of `B`.
    pub scales: [Scales; 2],
    /// The slices that k takes.
    pub slices: u32,
}

fn stages(shape: Shape, rows: u32, most: u32) -> Stages {
    let readers = if shape.sums_in_order { shape.octets() as u32 } else { WARPS };
    Stages {
        bytes: 2 * HALF_BYTES + WARPS * rows * ROW_BYTES,
        most,
        producers: 2,
        readers,
        release: Release::ByWarp,
    }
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
    product_by::<T, E, R>(args, shape, |ring, rows, _| {
        let mut sums = Sums::new(shape);
        for _ in 0..if sums.has_part() { args.steps } else { 0 } {
            add_stage::<T, R>(&mut sums, ring, rows);
        }
        sums
    });
}

/// The same for FP8 factors, and results of `T`. Each slice is a step of [their scales](crate::gemm::scaled).
pub fn scaled_product<T: Float<Real = f32>, E: Epilogue, const R: usize>(args: &ScaledArgs, shape: Shape) {
    product_by::<T, E, R>(&args.product, shape, |ring, rows, left| {
        let (mut sums, [of_a, of_b], lane) = (Sums::new(shape), &args.scales, warp::lane_id_x());
        let (first, own) = (Origin { batch: [0; 2], line: 0 }, thread::thread_idx_x());
        of_b.at(first, left, own).prefetch_if(own < args.slices);
        thread::wait_for_previous_kernel();
        let together = if R == 1 { SCALED_STEPS as u32 } else { 1 };
        for start in (0..args.product.steps.div_ceil(together)).map(|round| round * together) {
            let scales: [_; SCALED_STEPS] = from_fn(|step| {
                // A slice past k has only zeros.
                let slice = ((start + step as u32) * WARPS + sums.warp).min(args.slices - 1);
                let load = |scales: &Scales, line| scales.at(first, line, slice).load();
                let of_rows: [_; R] =
                    from_fn(|octet| [0, 1].each(|i| load(of_a, 8 * octet as u32 + lane % 4 * 2 + i)));
                (of_rows, [0, 8].each(|half| load(of_b, left + lane / 4 + half)))
            });
            for (step, (of_rows, of_columns)) in (start..).zip(&scales[..together as usize]) {
                if step < args.product.steps {
                    let mut product = Sums::<R, WARPS>::new(shape);
                    add_stage::<E4m3, R>(&mut product, ring, rows);
                    for (octet, sums) in sums.values.iter_mut().enumerate() {
                        *sums = from_fn(|i| {
                            product.values[octet][i].fma(of_rows[octet][i % 2] * of_columns[i / 2], sums[i])
                        });
                    }
                }
            }
        }
        sums
    });
}

/// `multiply` gives a warp's sums of a tile, from the ring, the product's rows and the tile's first column.
fn product_by<T: Float<Real = f32>, E: Epilogue, const R: usize>(
    args: &Args,
    shape: Shape,
    multiply: impl Fn(&mut Ring, u32, u32) -> Sums<R, WARPS>,
) {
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
            let sums = multiply(&mut ring, rows, left);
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

fn add_stage<T: Factor, const R: usize>(sums: &mut Sums<R, WARPS>, ring: &mut Ring, rows: u32) {
    let stage = ring.wait();
    // Worked out ahead, all slices' addresses would leave no registers to load into.
    let rows = if sums.shape.sums_in_order { thread::opaque(rows) } else { rows };
    let tile = Tile::<T, false>::new(stage.buffer().cast());
    sums.add(
        |slice, column| (tile.skip(slice * LINES), column / LINES * WARPS * LINES + column % LINES),
        // The last row stands in for those that are missing.
        |slice, row| (tile.skip(WARPS * COLUMNS), slice * rows + row.min(rows - 1)),
    );
    ring.release(stage);
}
