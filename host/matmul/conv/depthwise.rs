//! The launches for one channel in each group.

use super::layouts::in_packs;
use super::pass::{Ending, Windows, imagined};
use crate::Result;
use crate::matmul::launch::in_splits;
use crate::matmul::problem::as_matrix;
use warpsmith_blocks::gemm::conv::depthwise::{
    self, Args, GRADIENT_SHARED_BYTES, GRADIENT_STRIP, GradientArgs, Strips, TAPS, THREADS,
};
use warpsmith_blocks::image::Sweep;
use warpsmith_kernels::matmul::conv::{DEPTHWISE, DEPTHWISE_GRADIENT};
use warpsmith_runtime::kit::{Call, Operand};
use warpsmith_simt::Geometry;

/// With more, a block would have too few rows to share them.
const MOST_PACKS_TOGETHER: usize = 32;

/// A `weight` as one image, in packs.
pub fn by_taps(call: &mut Call, weight: &Operand) -> Result<Operand> {
    in_packs(call, &weight.with(weight.layout.transpose(0, 3)?))
}

/// For so many `channels`, with the number of sets of packs.
fn strips(call: &mut Call, Windows { images, axes }: Windows, channels: usize) -> Result<(Strips, usize)> {
    let (images, packs) =
        (in_packs(call, &images)?, channels.div_ceil(depthwise::lanes(images.dtype.on_device())));
    let sets = packs.div_ceil(MOST_PACKS_TOGETHER);
    Ok((
        Strips {
            images: images.images(),
            axes,
            channels: channels as u32,
            packs_together: packs.div_ceil(sets) as u32,
        },
        sets,
    ))
}

/// The taps from one window to the next, or [`TAPS`] if that is not one of the `kernels`.
fn spread(Strips { axes: [_, across], .. }: &Strips, kernels: &[u32]) -> u32 {
    kernels.iter().copied().find(|spread| spread * across.spacing == across.stride).unwrap_or(TAPS)
}

/// The `weight` is [`by_taps`].
pub fn convolve(call: &mut Call, windows: Windows, weight: &Operand, ending: Ending) -> Result<()> {
    let (shape, element) = (ending.out.shape(), weight.dtype.on_device());
    let (strips, sets) = strips(call, windows, shape[3])?;
    let (spread, mut epilogue) = (spread(&strips, &[1, 2]), ending.of(*weight, *weight).epilogue());
    let operands = [Some(ending.out), ending.bias, ending.residual];
    epilogue.packed =
        operands.iter().flatten().all(|operand| operand.has_whole_packs(depthwise::lanes(element)));
    let inner = [
        strips.packs_together as usize,
        shape[1],
        sets,
        shape[2].div_ceil(depthwise::strip_len(element, spread)),
    ];
    let args = Args { strips, weight: weight.images(), sweep: Sweep::new(inner, shape[0]), epilogue };
    let geometry = Geometry::new(call.blocks(args.sweep.count().div_ceil(THREADS as usize))?, THREADS);
    // SAFETY: the kernel reads only pixels of the images and taps of the weight, and each element of the result is in one strip.
    unsafe { call.launch(DEPTHWISE.get(element, spread), geometry, &args) }
}

pub fn weight_gradient(call: &mut Call, dy: &Operand, windows: Windows, dweight: &Operand) -> Result<()> {
    let (shape, by_taps) = (dy.shape(), dweight.with(dweight.layout.transpose(0, 3)?));
    let ((strips, sets), dy) = (strips(call, windows, shape[3])?, in_packs(call, dy)?);
    let out = as_matrix(if by_taps.layout.merged_stride(0..3).is_some() {
        by_taps
    } else {
        call.staged(&by_taps, false)?
    });
    let (sweep, members) = (
        Sweep::new([shape[1], shape[2].div_ceil(GRADIENT_STRIP)], shape[0]),
        THREADS / strips.packs_together,
    );
    let squares: u32 = strips.axes.iter().map(|axis| axis.taps.divisor.div_ceil(TAPS)).product();
    let kernel = DEPTHWISE_GRADIENT.get(dy.dtype.on_device(), spread(&strips, &[1]));
    let room =
        (kernel.entry().bounds.blocks_per_sm * call.multiprocessors()) as usize / (sets * squares as usize);
    let (splits, unread) = (room.clamp(1, sweep.count().div_ceil(members as usize)), imagined(&dy, [1; 4]));
    in_splits(call, &Ending::bare(out).of(unread, unread), splits, |call, bare| {
        let args = GradientArgs { strips, dy: dy.images(), sweep, partials: bare.out.pointer() };
        let geometry = Geometry::new((sets as u32, splits as u32, squares), THREADS)
            .with_shared_bytes(GRADIENT_SHARED_BYTES);
        // SAFETY: the kernel reads only pixels of the images, and each partial sum is one block's.
        unsafe { call.launch(kernel, geometry, &args) }
    })
}
