//! Operands as a convolution's kernels take them. Here images are `[N, H, W, C]`, and a weight `[K, R, S, C / groups]`.
//!
//! Which kernels run depends on the shapes alone, so that every layout gives the same bits.

use crate::Result;
use crate::matmul::problem::as_matrices;
use std::iter::StepBy;
use std::ops::Range;
use warpsmith_runtime::kit::{Call, Dims, Layout, Operand};

/// An `operand` of PyTorch's shape, with its second axis last, and a height.
pub fn channels_last(operand: &Operand) -> Operand {
    let moved = |of: Dims, height| {
        if let [a, b, c, d] = *of { [a, c, d, b] } else { [of[0], height, of[2], of[1]] }.into()
    };
    let Layout { shape, strides, offset } = operand.layout;
    operand.with(Layout { shape: moved(shape, 1), strides: moved(strides, 0), offset })
}

/// Only these rows and columns of `operand`.
pub fn subsampled(operand: &Operand, picks: [&StepBy<Range<usize>>; 2]) -> Operand {
    let mut layout = operand.layout;
    for (axis, picks) in (1..).zip(picks) {
        let mut indices = picks.clone();
        let first = indices.next().unwrap_or(0);
        layout.offset += first * layout.strides[axis];
        layout.shape[axis] = picks.len();
        layout.strides[axis] *= indices.next().map_or(0, |second| second - first);
    }
    operand.with(layout)
}

/// `operand`, with an `axis` split into so many `groups`.
pub fn grouped(operand: &Operand, axis: usize, groups: usize) -> Operand {
    let Layout { shape, strides, offset } = operand.layout;
    let split = |of: Dims, parts: [usize; 2]| {
        [&of[..axis], &parts, &of[axis + 1..]].into_iter().flatten().copied().collect()
    };
    let each = shape[axis] / groups;
    operand.with(Layout {
        shape: split(shape, [groups, each]),
        strides: split(strides, [each * strides[axis], strides[axis]]),
        offset,
    })
}

/// Scratch of this `shape`, and the part of it that is like `operand` at these `strides`. If it `copies` that, the rest is 0.
fn around(
    call: &mut Call,
    operand: &Operand,
    shape: &[usize],
    strides: &[usize],
    copies: bool,
) -> Result<[Operand; 2]> {
    let whole = call.scratch(operand.dtype, shape)?;
    let part = whole.with(Layout { shape: operand.shape(), strides: strides.into(), offset: 0 });
    if copies && whole.len() > part.len() {
        call.fill(0u8, &whole)?;
    }
    if copies {
        call.copy(operand, &part)?;
    }
    Ok([whole, part])
}

/// A dense copy of `input`, with zeros up to this `shape`.
pub fn padded(call: &mut Call, input: &Operand, shape: &[usize]) -> Result<Operand> {
    Ok(around(call, input, shape, &Layout::dense(call.op(), shape)?.strides, true)?[0])
}

/// Has `write` fill a dense, aligned operand, in which `output` lies at these `strides`.
pub fn write_padded(
    call: &mut Call,
    output: &Operand,
    strides: &[usize],
    write: impl FnOnce(&mut Call, Operand) -> Result<()>,
) -> Result<()> {
    let shape = [output.shape()[0], strides[0]];
    if output.len() == shape[0] * shape[1] && output.is_dense() && output.is_aligned() {
        return write(call, *output);
    }
    let ([mut whole, part], mut output) =
        (around(call, output, &shape, strides, output.accumulate)?, *output);
    whole.accumulate = std::mem::take(&mut output.accumulate);
    write(call, whole)?;
    call.copy(&part, &output)
}

/// `input`, or a copy padded with zeros, whose last axis consists of whole, aligned packs. No axis is broadcast.
pub fn in_packs(call: &mut Call, input: &Operand) -> Result<Operand> {
    let (lanes, mut shape) = (input.dtype.lanes(), input.shape());
    if input.has_whole_packs(lanes) && input.layout.axes().all(|(size, stride)| size == 1 || stride > 0) {
        return Ok(*input);
    }
    shape[input.rank() - 1] = shape[input.rank() - 1].next_multiple_of(lanes);
    padded(call, input, &shape)
}

/// The same for `images`, where each of so many `groups` of channels is padded.
pub fn groups_in_packs(call: &mut Call, images: &Operand, groups: usize) -> Result<Operand> {
    let packed = in_packs(call, &grouped(images, 3, groups))?;
    let Layout { shape, strides, offset } = packed.layout;
    let (shape, strides) = (
        [shape[0], shape[1], shape[2], groups * shape[4]].into(),
        [strides[0], strides[1], strides[2], 1].into(),
    );
    Ok(as_matrices(packed.with(Layout { shape, strides, offset })))
}

/// Whether `images` are one matrix, with a row for each pixel, and as aligned as a dense one.
fn is_matrix(images: &Operand) -> bool {
    let (width, pitch) = (images.shape()[3], images.layout.merged_stride(0..3));
    images.is_aligned()
        && (images.is_dense()
            || pitch.is_some_and(|pitch| pitch >= width) && images.has_whole_packs(images.dtype.lanes()))
}

/// Whether an `output` is no such matrix, but TMA can overwrite its pixels.
pub fn is_scattered(output: &Operand) -> bool {
    !is_matrix(output)
        && !output.accumulate
        && output.has_whole_packs(output.dtype.lanes())
        && output.fits_tensor_map()
}

/// Such `images` as `[1, groups, pixels, channels]`.
fn by_groups(images: &Operand, groups: usize) -> Operand {
    let (Layout { shape, offset, .. }, pitch) =
        (images.layout, images.layout.merged_stride(0..3).expect("it is a matrix"));
    let each = shape[3] / groups;
    let shape = [1, groups, shape[..3].iter().product(), each].into();
    as_matrices(images.with(Layout { shape, strides: [0, each, pitch, 1].into(), offset }))
}

/// The images of an `input`, or of a copy, as `[1, groups, pixels, channels]`.
pub fn rows_to_read(call: &mut Call, input: &Operand, groups: usize) -> Result<Operand> {
    Ok(by_groups(&if is_matrix(input) { *input } else { call.dense_copy(input)? }, groups))
}

/// The same for an `output`, with scratch in its place.
pub fn rows_to_write(call: &mut Call, output: &Operand, groups: usize) -> Result<Operand> {
    Ok(by_groups(&if is_matrix(output) { *output } else { call.staged(output, false)? }, groups))
}
