//! `y = softmax(scale Q K^T) V` and its gradients, with no matrix of scores in memory.
//!
//! In every pass a block keeps one tile of rows, and sweeps over the tiles of the other side that those see:
//!
//! | pass | keeps | sweeps over | gives |
//! |---|---|---|---|
//! | forward | `q` | `k`, `v` | `y` and the log-sum-exp |
//! | backward, first | `q`, `dy` | `k`, `v` | `dq`, and each query's [`Statistics`] |
//! | backward, second | `k`, `v` | `q`, `dy` | `dk`, `dv` |
//!
//! So the backward pass computes the weights twice. In return each gradient is summed in one warp's registers, in
//! a fixed order, with no atomics and no f32 copy in memory.
//!
//! [`hopper`] and [`portable`] move the tiles and multiply them. They share what happens between the products, in
//! `mask`, `softmax`, `dropout`, `gradients` and `headroom`.
//!
//! A *planned* kernel has the same body, but takes its tiles from a [`plan`] that is made on the device. Only those have
//! packed sequences, pages, windows, a [`Scoring`] and the widest heads. Among the portable kernels, only they have [`Dropout`].

pub mod combine;
mod dropout;
mod gradients;
mod headroom;
pub mod hopper;
mod mask;
mod operands;
pub mod order;
pub mod plan;
pub mod portable;
mod problem;
mod scoring;
mod softmax;

pub use combine::Partials;
pub use dropout::Dropout;
pub use gradients::Statistics;
pub use operands::{Backward, Forward, Heads, Target};
pub use order::Order;
pub use plan::Cut;
pub use problem::{Pages, Problem, Side};
pub use scoring::Scoring;

use hopper::Mapped;
use warpsmith_blocks::element::Float;
use warpsmith_blocks::kernels;
use warpsmith_blocks::tile::specialized;
use warpsmith_simt::Bounds;
use warpsmith_simt::float8::E4m3;
use warpsmith_simt::mma::Factor;

/// An element type that attention takes.
trait Half: Factor + Float<Real = f32> {}

impl<T: Factor + Float<Real = f32>> Half for T {}

/// The patches across a head of so many `slices` of 16 columns.
pub const fn patches(slices: usize) -> usize {
    slices.div_ceil(4)
}

// A variant is the slices that are multiplied. A narrower head is padded with zeros as it is loaded.
kernels! {
    #![list(FAMILIES)]

    /// The forward pass on any GPU, and for a few queries on Hopper too. A variant also says whether its tiles are tall.
    FORWARD = "attention": Family<Forward, (usize, bool)> {
        types: [f16, bf16],
        variants: [
            head32 = (2, false), head48 = (3, false), head64 = (4, false),
            head80 = (5, false), head96 = (6, false), head128 = (8, false),
            tall80 = (5, true), tall96 = (6, true), tall128 = (8, true),
        ],
        bounds: portable::bounds(match VARIANT.0 { ..=2 => 4, 3 | 4 => 3, _ => 2 }),
        body: match VARIANT.1 {
            false => portable::forward::forward::<T, { patches(VARIANT.0) }, { VARIANT.0 }>,
            true => portable::forward::tall_forward::<T, { patches(VARIANT.0) }, { VARIANT.0 }>,
        },
    }

    /// The end of a forward pass whose keys were split.
    COMBINE = "attention_combine": Family<Forward, ()> {
        types: [f16, bf16],
        variants: [splits = ()],
        bounds: combine::BOUNDS,
        body: combine::combine::<T>,
    }

    /// The first backward pass on any GPU.
    QUERY_GRADIENTS = "attention_dq": Family<Backward, usize> {
        types: [f16, bf16],
        variants: [head32 = 2, head48 = 3, head64 = 4, head80 = 5, head96 = 6, head128 = 8],
        bounds: portable::bounds(if VARIANT <= 2 { 3 } else { 2 }),
        body: portable::backward::query_gradients::<T, { patches(VARIANT) }, VARIANT, false>,
    }

    /// The second.
    KEY_GRADIENTS = "attention_dkv": Family<Backward, usize> {
        types: [f16, bf16],
        variants: [head32 = 2, head48 = 3, head64 = 4, head80 = 5, head96 = 6, head128 = 8],
        bounds: portable::bounds(if VARIANT <= 2 { 3 } else { 2 }),
        body: portable::backward::key_gradients::<T, { patches(VARIANT) }, VARIANT, false>,
    }

    /// The forward pass on Hopper. Its maps are of `q`, `k`, `v` and `y`.
    HOPPER_FORWARD = "attention_hopper": Family<Mapped<Forward, 4>, usize> {
        types: [f16, bf16],
        variants: [head32 = 2, head48 = 3, head64 = 4, head80 = 5, head96 = 6, head128 = 8],
        bounds: specialized::BOUNDS,
        body: hopper::forward::forward::<T, { patches(VARIANT) }, VARIANT, false>,
    }

    /// The first backward pass on Hopper. Its maps are of `q`, `dy`, `y`, `k`, `v` and `dq`.
    HOPPER_QUERY_GRADIENTS = "attention_hopper_dq": Family<Mapped<Backward, 6>, usize> {
        types: [f16, bf16],
        variants: [head32 = 2, head48 = 3, head64 = 4, head80 = 5, head96 = 6, head128 = 8],
        bounds: specialized::BOUNDS,
        body: hopper::queries::gradients::<T, { patches(VARIANT) }, VARIANT, { hopper::backward_patches(patches(VARIANT)) }, false>,
    }

    /// The second. Its maps are of `k`, `v`, `q`, `dy`, `dk` and `dv`.
    HOPPER_KEY_GRADIENTS = "attention_hopper_dkv": Family<Mapped<Backward, 6>, usize> {
        types: [f16, bf16],
        variants: [head32 = 2, head48 = 3, head64 = 4, head80 = 5, head96 = 6, head128 = 8],
        bounds: specialized::BOUNDS,
        body: hopper::keys::gradients::<T, { patches(VARIANT) }, VARIANT, { hopper::backward_patches(patches(VARIANT)) }, false>,
    }

    /// The forward pass on Hopper, with dropout. Philox takes longer than the products of a narrower head would save.
    DROPOUT_FORWARD = "attention_dropout": Family<Mapped<Forward, 4>, usize> {
        types: [f16, bf16],
        variants: [head64 = 4, head128 = 8],
        bounds: specialized::BOUNDS,
        body: hopper::forward::forward::<T, { patches(VARIANT) }, VARIANT, true>,
    }

    /// Its first backward pass.
    DROPOUT_QUERY_GRADIENTS = "attention_dropout_dq": Family<Mapped<Backward, 6>, usize> {
        types: [f16, bf16],
        variants: [head64 = 4, head128 = 8],
        bounds: specialized::BOUNDS,
        body: hopper::queries::gradients::<T, { patches(VARIANT) }, VARIANT, { hopper::backward_patches(patches(VARIANT)) }, true>,
    }

    /// Its second.
    DROPOUT_KEY_GRADIENTS = "attention_dropout_dkv": Family<Mapped<Backward, 6>, usize> {
        types: [f16, bf16],
        variants: [head64 = 4, head128 = 8],
        bounds: specialized::BOUNDS,
        body: hopper::keys::gradients::<T, { patches(VARIANT) }, VARIANT, { hopper::backward_patches(patches(VARIANT)) }, true>,
    }

    /// Lists the tasks of a planned launch. The variant says whether its tiles are of keys.
    PLAN = "attention_plan": Family<plan::Args, bool> {
        types: [u32],
        variants: [queries = false, keys = true],
        bounds: plan::BOUNDS,
        body: plan::list::<VARIANT>,
    }

    /// The planned forward pass on any GPU, and for sequences with a few queries on Hopper too.
    PLANNED_FORWARD = "attention_planned": Family<Forward, usize> {
        types: [f16, bf16],
        variants: [head64 = 4, head128 = 8, head256 = 16],
        bounds: Bounds { waits_itself: true, ..portable::bounds(if VARIANT <= 4 { 3 } else { 2 }) },
        body: portable::forward::planned_forward::<T, T, { patches(VARIANT) }, VARIANT>,
    }

    /// The same for keys and values of FP8, and any number of queries.
    FP8_FORWARD = "attention_planned_fp8": Family<Forward, usize> {
        types: [f16, bf16],
        variants: [head64 = 4, head128 = 8, head256 = 16],
        bounds: Bounds { waits_itself: true, ..portable::bounds(if VARIANT <= 4 { 3 } else { 2 }) },
        body: portable::forward::planned_forward::<T, E4m3, { patches(VARIANT) }, VARIANT>,
    }

    /// The first planned backward pass, on any GPU.
    PLANNED_QUERY_GRADIENTS = "attention_planned_dq": Family<Backward, usize> {
        types: [f16, bf16],
        variants: [head64 = 4, head128 = 8, head256 = 16],
        bounds: portable::bounds(2),
        body: portable::backward::query_gradients::<T, { patches(VARIANT) }, VARIANT, true>,
    }

    /// The second.
    PLANNED_KEY_GRADIENTS = "attention_planned_dkv": Family<Backward, usize> {
        types: [f16, bf16],
        variants: [head64 = 4, head128 = 8, head256 = 16],
        bounds: portable::bounds(2),
        body: portable::backward::key_gradients::<T, { patches(VARIANT) }, VARIANT, true>,
    }

    /// The planned forward pass on Hopper, which takes no bias.
    HOPPER_PLANNED_FORWARD = "attention_planned_hopper": Family<Mapped<hopper::planned::Args, 4>, usize> {
        types: [f16, bf16],
        variants: [head64 = 4, head128 = 8, head256 = 16],
        bounds: specialized::BOUNDS,
        body: hopper::planned::forward::<T, { patches(VARIANT) }, VARIANT, { hopper::planned::key_patches(patches(VARIANT)) }>,
    }
}
