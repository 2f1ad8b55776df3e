//! The table's calls on images.

use super::table::Output;
use warpsmith::*;

/// Both passes of a convolution of `x` in so many `groups`, with a residual or without. It is its own weight.
pub fn conv<T: Float>(
    stream: &Stream,
    x: &Tensor<T>,
    groups: usize,
    adds: bool,
) -> Result<impl Output + use<T>> {
    let numbers = x.reshape([x.len()])?;
    let (x, conv) = (
        numbers.slice(0, ..x.len() / 64 * 64)?.reshape([1, 16, x.len() / 64, 4])?,
        Conv2d::new().padding([0, 1]).groups(groups),
    );
    let weight = numbers.slice(0, ..768 / groups)?.reshape([16, 16 / groups, 1, 3])?;
    let mut y = stream.empty::<T::Accumulator>(x.shape())?;
    conv.forward_into(stream, x, weight, &mut y)?;
    let y = (y, if adds { conv.residual(x) } else { conv }.forward(stream, x, weight)?);
    let LinearGradients { dx, dweight, .. } = conv.backward(stream, x, x, weight)?;
    Ok((y, (dx, dweight)))
}

/// Both passes of a depthwise convolution with a square window, channels last.
pub fn depthwise<T: Float>(stream: &Stream, x: &Tensor<T>) -> Result<impl Output + use<T>> {
    let numbers = x.reshape([x.len()])?;
    let x = numbers.reshape([1, x.len() / 32, 4, 8])?.permute([0, 3, 1, 2])?;
    let (conv, weight) =
        (Conv2d::new().padding([1, 1]).groups(8), numbers.slice(0, ..72)?.reshape([8, 1, 3, 3])?);
    let LinearGradients { dx, dweight, .. } = conv.backward(stream, x, x, weight)?;
    Ok((conv.forward(stream, x, weight)?, (dx, dweight)))
}

pub fn pools<T: Float>(stream: &Stream, x: View<T>) -> Result<impl Output + use<T>> {
    let (pool, upsample) = (MaxPool::new(Window::new([2, 3]).padding([1, 1])), Upsample::bilinear([5, 7]));
    let dx = pool.backward(stream, &pool.forward(stream, x)?, x)?;
    Ok((dx, upsample.backward(stream, &upsample.forward(stream, x)?, [3, 4])?))
}

pub fn batch_norm<T: Float>(stream: &Stream, x: &Tensor<T>, dy: &Tensor<T>) -> Result<impl Output + use<T>> {
    let mut norm = BatchNorm::training(1e-5).weight(x.select(0, 0)?);
    let (y, statistics) = norm.forward_saving(stream, x)?;
    Ok((y, norm.backward(stream, dy, x, &statistics)?))
}

pub fn group_norm_silu<T: Float>(stream: &Stream, x: View<T>) -> Result<impl Output + use<T>> {
    let norm = GroupNorm::new(4, 1e-5).silu();
    let (y, statistics) = norm.forward_saving(stream, x)?;
    Ok((y, norm.backward(stream, x, x, &statistics)?))
}
