//! The kernels for any window.

use super::{in_partials, sets_of};
use crate::Result;
use crate::matmul::conv::layouts::in_packs;
use crate::matmul::conv::pass::{Ending, Windows};
use warpsmith_blocks::gemm::conv::depthwise::strips::{
    Args, GRADIENT_SHARED_BYTES, GRADIENT_STRIP, GradientArgs, Strips, TAPS, THREADS, lanes, strip_len,
};
use warpsmith_blocks::image::Sweep;
use warpsmith_kernels::matmul::conv::{DEPTHWISE, DEPTHWISE_GRADIENT};
use warpsmith_runtime::kit::{Call, Operand};
use warpsmith_simt::Geometry;

fn strips(call: &mut Call, Windows { images, axes }: Windows, channels: usize) -> Result<Strips> {
    Ok(Strips { images: in_packs(call, &images)?.images(), axes, channels: channels as u32 })
}

/// The taps from one window to the next, or [`TAPS`] if that is not one of the `kernels`.
fn spread(Strips { axes: [_, across], .. }: &Strips, kernels: &[u32]) -> u32 {
    kernels.iter().copied().find(|spread| spread * across.spacing == across.stride).unwrap_or(TAPS)
}

/// The `weight` is [`by_taps`](super::by_taps).
pub fn convolve(call: &mut Call, windows: Windows, weight: &Operand, ending: Ending) -> Result<()> {
    let (shape, element) = (ending.out.shape(), weight.dtype.on_device());
    let (strips, (sets, packs_together)) =
        (strips(call, windows, shape[3])?, sets_of(shape[3], lanes(element)));
    let (spread, mut epilogue) = (spread(&strips, &[1, 2]), ending.of(*weight, *weight).epilogue());
    let operands = [Some(ending.out), ending.bias, ending.residual];
    epilogue.packed = operands.iter().flatten().all(|operand| operand.has_whole_packs(lanes(element)));
    let inner = [packs_together as usize, shape[1], sets, shape[2].div_ceil(strip_len(element, spread))];
    let args = Args {
        strips,
        weight: weight.images(),
        sweep: Sweep::new(inner, shape[0]),
        packs_together,
        epilogue,
    };
    let geometry = Geometry::new(call.blocks(args.sweep.count().div_ceil(THREADS as usize))?, THREADS);
    // SAFETY: the kernel reads only pixels of the images and taps of the weight, and each element of the result is in one strip.
    unsafe { call.launch(DEPTHWISE.get(element, spread), geometry, &args) }
}

pub fn weight_gradient(call: &mut Call, dy: &Operand, windows: Windows, dweight: &Operand) -> Result<()> {
    let (shape, element) = (dy.shape(), dy.dtype.on_device());
    let (strips, dy) = (strips(call, windows, shape[3])?, in_packs(call, dy)?);
    let (sets, together) = sets_of(shape[3], lanes(element));
    let sweep = Sweep::new([shape[1], shape[2].div_ceil(GRADIENT_STRIP)], shape[0]);
    let squares: u32 = strips.axes.iter().map(|axis| axis.taps.divisor.div_ceil(TAPS)).product();
    let kernel = DEPTHWISE_GRADIENT.get(element, spread(&strips, &[1]));
    let room =
        (kernel.entry().bounds.blocks_per_sm * call.multiprocessors()) as usize / (sets * squares as usize);
    let splits = room.clamp(1, sweep.count().div_ceil((THREADS / together) as usize));
    in_partials(call, [&dy, dweight], (splits, together), |call, partials| {
        let geometry = Geometry::new((sets as u32, splits as u32, squares), THREADS)
            .with_shared_bytes(GRADIENT_SHARED_BYTES);
        // SAFETY: the kernel reads only pixels of the images, and each partial sum is one block's.
        unsafe { call.launch(kernel, geometry, &GradientArgs { strips, dy: dy.images(), sweep, partials }) }
    })
}
