//! The launches of a pool or an upsampling. Here images are `[N, H, W, C]`.

use super::axes::adaptive;
use crate::{DType, Result};
use warpsmith_blocks::image::Sweep;
use warpsmith_blocks::kernel::Family;
use warpsmith_blocks::walk::Width;
use warpsmith_kernels::resample::axis::{Axis, Rule};
use warpsmith_kernels::resample::{
    Args, BROAD, DEEP, MAX, MAX_BACKWARD, MAX_TAPS, MAXIMUM, MIDDLING, SLIM, SUM, SUM_BACKWARD, Share,
    THREADS, planes,
};
use warpsmith_runtime::kit::{Call, Operand};
use warpsmith_simt::Geometry;

/// From so many taps on, an average goes across and then down, which has more threads.
const MANY_TAPS: u64 = 256;

const MOST_BAND_ROWS: usize = 16;
const MOST_BANDS: usize = u16::MAX as usize;

type Kernels = Family<Args, (Width, Share)>;

pub fn channels_last(images: &Operand) -> Operand {
    images.with(images.layout.with_last(1))
}

fn is_planar(images: &Operand) -> bool {
    images.shape()[3] == 1 || images.layout.strides[3] != 1
}

/// Scratch of this `shape`, whose channels lie as in `like`.
fn scratch(
    call: &mut Call,
    dtype: DType,
    [n, height, width, channels]: [usize; 4],
    like: &Operand,
) -> Result<Operand> {
    match is_planar(like) {
        true => Ok(channels_last(&call.scratch(dtype, &[n, channels, height, width])?)),
        false => call.scratch(dtype, &[n, height, width, channels]),
    }
}

pub fn weighted_sum(call: &mut Call, axes: [Axis; 2], x: &Operand, y: &Operand) -> Result<()> {
    let taps =
        axes.map(|axis| if matches!(axis.rule, Rule::Window | Rule::Adaptive) { axis.kernel } else { 1 });
    let share =
        |taps: u32| [BROAD, MIDDLING].into_iter().find(|share| taps as usize <= share.1).unwrap_or(DEEP);
    if taps.contains(&1) || u64::from(taps[0]) * u64::from(taps[1]) < MANY_TAPS {
        return launch(call, (&SUM, share(taps[1])), axes, [x, y], None);
    }
    let (shape, unchanged) = (y.shape(), |len: u32| adaptive(len.into(), len.into()));
    let rows = scratch(call, x.dtype.real(), [shape[0], x.shape()[1], shape[2], shape[3]], x)?;
    launch(call, (&SUM, share(taps[1])), [unchanged(axes[0].pixels), axes[1]], [x, &rows], None)?;
    let (rows, y) = (rows.with(rows.layout.transpose(1, 2)?), y.with(y.layout.transpose(1, 2)?));
    launch(call, (&SUM, share(taps[0])), [unchanged(axes[1].outputs), axes[0]], [&rows, &y], None)
}

pub fn weighted_sum_backward(call: &mut Call, axes: [Axis; 2], dy: &Operand, dx: &Operand) -> Result<()> {
    launch(
        call,
        (&SUM_BACKWARD, if axes[1].usual_readers() as usize > BROAD.1 { MIDDLING } else { BROAD }),
        axes,
        [dy, dx],
        None,
    )
}

pub fn maximum(call: &mut Call, axes: [Axis; 2], x: &Operand, y: &Operand) -> Result<()> {
    launch(call, (&MAX, MAXIMUM), axes, [x, y], None)
}

pub fn maximum_backward(call: &mut Call, axes: [Axis; 2], [dy, x, dx]: [&Operand; 3]) -> Result<()> {
    let (shape, dtype) =
        (dy.shape(), if axes[0].kernel * axes[1].kernel > 1 << u8::BITS { DType::U32 } else { DType::U8 });
    let taps = scratch(call, dtype, [shape[0], shape[1], shape[2], shape[3]], x)?;
    launch(call, (&MAX_TAPS, MAXIMUM), axes, [x, &taps], Some(&taps))?;
    launch(call, (&MAX_BACKWARD, SLIM), axes, [dy, dx], Some(&taps))
}

/// Into how many bands to cut so many `rows`, where each takes so many `blocks` and the device has `room` for so many at a time.
fn bands(rows: usize, blocks: usize, room: usize) -> usize {
    // Finding its columns costs a thread about as much as one more row.
    let time = |&band: &usize| (rows.div_ceil(band) * blocks).div_ceil(room) * (band + 1);
    rows.div_ceil((1..=MOST_BAND_ROWS).min_by_key(time).unwrap_or(1)).min(MOST_BANDS)
}

/// With a thread for each column of `to`, in each of its shares and each band of rows.
fn launch(
    call: &mut Call,
    (family, share): (&Kernels, Share),
    axes: [Axis; 2],
    [from, to]: [&Operand; 2],
    taps: Option<&Operand>,
) -> Result<()> {
    let (element, shape) = (from.dtype.on_device(), to.shape());
    if to.is_empty() {
        return Ok(());
    }
    let is_packed = [from, to].into_iter().chain(taps).all(|images| images.has_whole_packs(element.lanes()));
    let (width, is_planar) = (if is_packed { Width::Packed } else { Width::Single }, is_planar(to));
    let (mut images, mut packs, planes) = (shape[0], shape[3] / width.lanes(element), planes((width, share)));
    // Planes in several images leave neighbouring threads neighbouring channels.
    let next_plane = if images.is_multiple_of(planes) || images > 2 * planes || packs == 1 {
        images = images.div_ceil(planes);
        [images as u32, 0]
    } else {
        packs = packs.div_ceil(planes);
        [0, (packs * width.lanes(element)) as u32]
    };
    let sweep = Sweep::new(if is_planar { [shape[2], packs] } else { [packs, shape[2]] }, images);
    let (kernel, blocks) = (family.get(element, (width, share)), sweep.count().div_ceil(THREADS as usize));
    let bands =
        bands(shape[1], blocks, (kernel.entry().bounds.blocks_per_sm * call.multiprocessors()) as usize);
    let args = Args {
        from: from.images(),
        to: to.images(),
        output: to.as_output(),
        taps: taps.unwrap_or(from).images(),
        has_many_taps: taps.is_some_and(|taps| taps.dtype == DType::U32),
        axes,
        sweep,
        band: shape[1].div_ceil(bands) as u32,
        is_planar,
        planes: [shape[0] as u32, shape[3] as u32],
        next_plane,
    };
    let geometry = Geometry::new((call.blocks(blocks)?, bands as u32, 1), THREADS);
    // SAFETY: the axes keep to the operands' sizes, and each element of `to` is one thread's.
    unsafe { call.launch(kernel, geometry, &args) }
}
