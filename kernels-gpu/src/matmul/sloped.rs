//! Hopper's epilogue for a backward pass: `out = alpha sums * activation'(pre_activation)`, in 16 bits.
//!
//! Here the pre-activation is an input. While the product runs, each patch of it waits in the slot through which
//! its result will leave.

use super::epilogue::{Activation, Epilogue};
use crate::activation::{gelu_slope, gelu_tanh_slope, silu_slope};
use crate::element::Float;
use crate::tile::{Patch, TmaStaging, with_nth};
use warpsmith_simt::tma::TensorMap;
use warpsmith_simt::{Plain, async_copy, thread, warp};

/// Starts loading a warp's patches of the `result` with these batch indices. `corner` gives each one's first row and
/// column.
pub(super) fn fetch<T: Float<Real = f32>>(
    Epilogue { pre_activation: x, size, .. }: &Epilogue,
    result: [u32; 2],
    staging: &TmaStaging<T>,
    corner: impl Fn(u32) -> [u32; 2],
) {
    let matrix = x.start.cast().offset(result[0] as usize * x.strides[0] + result[1] as usize * x.strides[1]);
    staging.fill(matrix, x.strides[2], size.map(|size| size as u32), corner);
}

/// Finishes the warp's `sums`, and stores each patch at its `place` in `out`.
pub(super) fn finish<T: Float<Real = f32>>(
    epilogue: &Epilogue,
    sums: &[Patch<f32>],
    staging: &mut TmaStaging<T>,
    out: &TensorMap,
    place: impl Fn(u32) -> [u32; 4],
) {
    let alpha = epilogue.alpha as f32;
    async_copy::wait::<0>();
    warp::sync_warp();
    // With the choice inside the loop, what the activations have in common would be hoisted, and spill.
    macro_rules! each_patch {
        (|$dy:ident, $x:ident| $dx:expr) => {
            for index in 0..thread::opaque(sums.len() as u32) {
                // Rounded, so that the bits are those of a product and an elementwise pass, which other problems take.
                let mut rounded = Plain::ZEROED;
                with_nth(sums, index, |sums| rounded = T::round(sums.map(|sum| alpha * sum)));
                let dy = T::widen(rounded);
                staging.map_and_store(|i, $x| { let $dy = dy[i]; $dx }, out, place(index));
            }
        };
    }
    match epilogue.activation {
        Activation::Identity | Activation::Relu => each_patch!(|dy, x| if x <= 0.0 { 0.0 } else { dy }),
        Activation::Gelu => each_patch!(|dy, x| dy * gelu_slope(x)),
        Activation::GeluTanh => each_patch!(|dy, x| dy * gelu_tanh_slope(x)),
        Activation::Silu => each_patch!(|dy, x| dy * silu_slope(x)),
    }
}
