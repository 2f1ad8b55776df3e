//! Rows to FP8, each part divided by a scale that takes its largest magnitude to the largest e4m3.
//!
//! A block has a row or a part of one, which it reads again from the cache for each of its passes. Where rows share a scale, one launch
//! measures them and a second rounds them.

use warpsmith_blocks::activation::Activation;
use warpsmith_blocks::block::{self, REDUCTION_BYTES};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::element::Float;
use warpsmith_blocks::gemm::scaled::BLOCK;
use warpsmith_blocks::kernels;
use warpsmith_blocks::octets::{OCTET, Octets, for_own};
use warpsmith_blocks::real::Real;
use warpsmith_blocks::rms;
use warpsmith_simt::atomic::Ordering;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::float::neg_f32;
use warpsmith_simt::float8::E4m3;
use warpsmith_simt::{Arch, Bounds, thread, warp};

/// The most threads in a block.
pub const THREADS: u32 = 512;
/// Its shared memory.
pub const SHARED_BYTES: u32 = 3 * REDUCTION_BYTES;

/// The kernel's arguments.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// The input.
    pub x: Octets,
    /// In a gated kernel, the gate. In any other, the weight of an RMSNorm, if there is one.
    pub second: Octets,
    /// Whether that weight is f32.
    pub is_wide: bool,
    /// The norm's.
    pub eps: f64,
    /// The gate's.
    pub activation: Activation,
    /// Receives the e4m3s. It is absent in the launch that measures.
    pub values: Octets,
    /// Receives their scales.
    pub scales: Octets,
    /// If rows share scales, the bits of the largest magnitude for each. They start at 0.
    pub largest: Octets,
    /// The rows of a matrix.
    pub rows: Divisor,
    /// Those that share a scale.
    pub rows_a_scale: Divisor,
    /// Whether each [`BLOCK`] of a row has its own.
    pub by_blocks: bool,
    /// The columns that a block rounds: all, or whole turns of its threads.
    pub part: usize,
}

/// A NaN is left out, so it spoils only itself.
fn larger(so_far: f32, value: f32) -> f32 {
    if Real::abs(value) > so_far { Real::abs(value) } else { so_far }
}

/// Each of the `values` over `scale`, rounded to nearest.
fn divided(values: [f32; OCTET], scale: f32) -> [f32; OCTET] {
    // Between these there is no infinity, and no remainder that matters underflows.
    if !(1e-24..1e30).contains(&scale) {
        return values.each(|value| value / scale);
    }
    let reciprocal = 1.0 / scale;
    values.each(|value| {
        let estimate = value * reciprocal;
        neg_f32(estimate.fma(scale, neg_f32(value))).fma(reciprocal, estimate)
    })
}

fn quantize<T: Float<Real = f32>, const GATED: bool>(args: &Args) {
    block::make_way();
    let ((matrix, row), width) = (args.rows.div_rem(thread::block_idx_x() as usize), args.x.width);
    let given = |column| args.x.load::<T>([matrix, row, column]);
    // Only one of its loads at a time would be under way.
    let part = thread::block_idx_y() as usize * args.part
        ..((thread::block_idx_y() as usize + 1) * args.part).min(width);
    args.x.prefetch::<T>([matrix, row], part.clone());
    args.second.prefetch::<T>(if GATED { [matrix, row] } else { [0; 2] }, part.clone());
    let mut turn = 0;
    let norm = (!GATED && !args.second.start.is_null()).then(|| {
        rms::factors(args.eps, |scale: f32| {
            let mut sum = 0.0;
            for_own(width, |column| {
                sum = given(column).iter().fold(sum, |sum, x| (x * scale).fma(x * scale, sum))
            });
            turn += 1;
            block::reduce(turn, [sum], 0.0, |a, b| a + b) / width as f32
        })
    });
    let load = |column: usize| -> [f32; OCTET] {
        let x = given(column);
        if GATED {
            let gates = args.activation.apply(args.second.load::<T>([matrix, row, column]), false);
            return from_fn(|i| x[i] * gates[i]);
        }
        let Some([scale, rstd]) = norm else { return x };
        let at = [0, 0, column];
        let weights = if args.is_wide { args.second.load::<f32>(at) } else { args.second.load::<T>(at) };
        from_fn(|i| x[i] * scale * rstd * weights[i])
    };

    let (is_measuring, is_shared) = (args.values.start.is_null(), !args.largest.start.is_null());
    let (scale_row, among_rows) = args.rows_a_scale.div_rem(row);
    // The scale of a part of the row whose own magnitude is `largest`, and which one thread `leads`.
    let scale_of = |part: usize, largest: f32, exists: bool, leads: bool| {
        let (index, leads) = ([matrix, scale_row, part], leads && exists);
        let shared = args.largest.at::<u32>(index);
        if is_measuring {
            leads.then(|| shared.fetch_max(largest.to_bits(), Ordering::Relaxed));
            return 1.0;
        }
        let largest = f32::from_bits(shared.load_if(is_shared && exists, largest.to_bits()));
        let scale = Real::max(Real::min(largest, f32::MAX) / E4m3::MAX, f32::MIN_POSITIVE);
        args.scales.at(index).store_if(leads && among_rows == 0, scale);
        scale
    };
    let of_row = (!args.by_blocks).then(|| {
        let mut largest = 0.0;
        if is_measuring || !is_shared {
            for_own(width, |column| largest = load(column).iter().copied().fold(largest, larger));
            largest = block::reduce(0, [largest], 0.0, larger);
        }
        scale_of(0, largest, true, thread::thread_idx_x() == 0)
    });
    for_own(if is_measuring && !args.by_blocks { 0 } else { part.len() }, |column| {
        let column = part.start + column;
        let values = load(column);
        let scale = of_row.unwrap_or_else(|| {
            let with_lane = |largest, bit: u32| larger(largest, warp::shuffle_xor(largest, 1 << bit));
            let largest =
                (0..(BLOCK / OCTET as u32).ilog2()).fold(values.iter().copied().fold(0.0, larger), with_lane);
            scale_of(column / BLOCK as usize, largest, column < width, column.is_multiple_of(BLOCK as usize))
        });
        if !is_measuring {
            args.values.store::<E4m3>([matrix, row, column], divided(values, scale));
        }
    });
}

kernels! {
    #![list(FAMILIES)]

    /// A variant says whether it is gated.
    QUANTIZE = "quantize_fp8": Family<Args, bool> {
        types: [f16, bf16, f32],
        variants: [rows = false, gated = true],
        bounds: Bounds::new(Arch::Sm80, THREADS, 2),
        body: quantize::<T, VARIANT>,
    }
}
