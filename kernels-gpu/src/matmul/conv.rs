//! [Convolutions](warpsmith_blocks::gemm::conv), and their weights' gradients.

use super::linear::Linear;
use warpsmith_blocks::element::Element;
use warpsmith_blocks::gemm::conv::depthwise::rolling::{self, Form};
use warpsmith_blocks::gemm::conv::depthwise::strips::{self, Spread, lanes, strip_len};
use warpsmith_blocks::gemm::conv::{hopper as mapped, portable as copied};
use warpsmith_blocks::gemm::hopper::{self, Direct, Shape, Staged};
use warpsmith_blocks::gemm::portable;
use warpsmith_blocks::kernels;
use warpsmith_blocks::tile::specialized;
use warpsmith_simt::{Arch, Bounds};

const SQUARE: portable::Shape = portable::Shape::SQUARE;
const SMALL: portable::Shape = portable::Shape::SMALL;

const fn form(taps: usize, stride: usize, spread: usize) -> Form {
    Form { taps, stride, spread }
}

kernels! {
    #![list(FAMILIES)]

    /// On Hopper, for aligned 16-bit results with no addend.
    DIRECT = "conv_direct": Family<mapped::Args, Shape> {
        types: [f16, bf16],
        variants: [
            wide = Shape::WIDE, medium = Shape::MEDIUM, square = Shape::SQUARE,
            small = Shape::SMALL, tall = Shape::TALL, tiny = Shape::TINY,
        ],
        bounds: specialized::BOUNDS,
        body: |args| hopper::product::<T, Direct<Linear<false>, true>>(args, VARIANT),
    }

    /// The same, with one.
    RESIDUAL = "conv_residual": Family<mapped::Args, Shape> {
        types: [f16, bf16],
        variants: [wide = Shape::WIDE, square = Shape::SQUARE, tall = Shape::TALL, tiny = Shape::TINY],
        bounds: specialized::BOUNDS,
        body: |args| hopper::product::<T, Direct<Linear<true>>>(args, VARIANT),
    }

    /// On Hopper, for any others. f32 is cut to TF32.
    STAGED = "conv_hopper": Family<mapped::Args, Shape> {
        types: [f16, bf16, f32],
        variants: [square = Shape::SQUARE, tall = Shape::TALL, tiny = Shape::TINY],
        bounds: specialized::BOUNDS,
        body: |args| hopper::product::<T, Staged<Linear<true>>>(args, VARIANT),
    }

    /// The weight's gradient on Hopper.
    HOPPER_GRADIENT = "conv_gradient_hopper": Family<mapped::GradientArgs, Shape> {
        types: [f16, bf16],
        variants: [wide = Shape::WIDE, medium = Shape::MEDIUM, square = Shape::SQUARE, small = Shape::SMALL],
        bounds: specialized::BOUNDS,
        body: |args| hopper::product::<T, Staged<Linear<true>>>(args, VARIANT),
    }

    /// On any GPU.
    PORTABLE = "conv": Family<copied::Args, portable::Shape> {
        types: [f16, bf16, f32],
        variants: [square = SQUARE, small = SMALL],
        bounds: VARIANT.bounds::<T>(Arch::Sm80),
        body: |args| portable::product::<T, Linear<true>, { VARIANT.patches::<T>() }, false, false>(args, VARIANT),
    }

    /// The weight's gradient on any GPU.
    GRADIENT = "conv_gradient": Family<copied::GradientArgs, portable::Shape> {
        types: [f16, bf16, f32],
        variants: [square = SQUARE, small = SMALL],
        bounds: VARIANT.bounds::<T>(Arch::Sm80),
        body: |args| portable::product::<T, Linear<true>, { VARIANT.patches::<T>() }, true, true>(args, VARIANT),
    }

    /// In f64.
    DOUBLE = "conv_double": Family<copied::Args, portable::Shape> {
        types: [f64],
        variants: [square = SQUARE],
        bounds: VARIANT.bounds::<T>(Arch::Sm80),
        body: |args| portable::product::<T, Linear<true>, { VARIANT.patches::<T>() }, false, false>(args, VARIANT),
    }

    /// The weight's gradient in f64.
    DOUBLE_GRADIENT = "conv_gradient_double": Family<copied::GradientArgs, portable::Shape> {
        types: [f64],
        variants: [square = SQUARE],
        bounds: VARIANT.bounds::<T>(Arch::Sm80),
        body: |args| portable::product::<T, Linear<true>, { VARIANT.patches::<T>() }, true, true>(args, VARIANT),
    }

    /// With one channel in each group.
    DEPTHWISE = "conv_depthwise": Family<strips::Args, Spread> {
        types: [f16, bf16, f32, f64],
        variants: [adjacent = 1, strided = 2, apart = strips::TAPS],
        bounds: strips::BOUNDS,
        body: |args| {
            const V: usize = lanes(T::TYPE);
            strips::convolve::<T, Linear<true>, V, { strip_len(T::TYPE, VARIANT) }, { 2 * V }>(args, VARIANT)
        },
    }

    /// Partial sums of its weight's gradient.
    DEPTHWISE_GRADIENT = "conv_gradient_depthwise": Family<strips::GradientArgs, Spread> {
        types: [f16, bf16, f32, f64],
        variants: [adjacent = 1, apart = strips::TAPS],
        bounds: Bounds { blocks_per_sm: if T::TYPE.size() == 2 && VARIANT == 1 { 2 } else { 1 }, ..strips::BOUNDS },
        body: |args| strips::weight_gradient::<T, { lanes(T::TYPE) }>(args, VARIANT),
    }

    /// With one channel in each group, and a small, square window.
    ROLLING = "conv_rolling": Family<rolling::Args, Form> {
        types: [f16, bf16],
        variants: [
            three = form(3, 1, 1), three_down = form(3, 2, 1), three_up = form(3, 1, 2),
            five = form(5, 1, 1), five_down = form(5, 2, 1), five_up = form(5, 1, 2), seven = form(7, 1, 1),
        ],
        bounds: VARIANT.bounds(),
        body: |args| {
            const V: usize = VARIANT.lanes();
            rolling::convolve::<T, V, { VARIANT.taps }, { rolling::STRIP * V }>(args, VARIANT)
        },
    }

    /// Partial sums of its weight's gradient.
    ROLLING_GRADIENT = "conv_gradient_rolling": Family<rolling::GradientArgs, Form> {
        types: [f16, bf16],
        variants: [
            three = form(3, 1, 1), three_down = form(3, 2, 1),
            five = form(5, 1, 1), five_down = form(5, 2, 1), seven = form(7, 1, 1),
        ],
        bounds: VARIANT.gradient_bounds(),
        body: |args| rolling::weight_gradient::<T, { VARIANT.lanes() }, { VARIANT.taps }>(args, VARIANT),
    }
}
