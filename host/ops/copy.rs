//! Copies and fills.

use super::allocating;
use super::transpose::Transposition;
use crate::call::{Call, Operand};
use crate::launch::walk::{Operands, Order};
use crate::tensor::RawView;
use crate::{Element, Result, Stream, Tensor, View, ViewMut};
use warpsmith_kernels::copy::{COPY, FILL, FillArgs};

/// A dense copy of `x`. Given a transposed, permuted or broadcast view, this is what moves the data.
///
/// Where source and destination are contiguous along different axes, it goes in tiles through shared memory.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let x = stream.upload(&[1, 2, 3, 4, 5, 6], [2, 3])?;
/// assert_eq!(stream.download(&copy(&stream, x.t())?)?, [1, 4, 2, 5, 3, 6]);
/// # Ok::<(), Error>(())
/// ```
pub fn copy<'a, T: Element>(stream: &Stream, x: impl Into<View<'a, T>>) -> Result<Tensor<T>> {
    let x = x.into();
    allocating(stream, "copy", x.shape(), |y| copy_into(stream, x, y))
}

/// Copies `x` into the view `y`, broadcasting it to `y`'s shape.
pub fn copy_into<'a, T: Element>(
    stream: &Stream,
    x: impl Into<View<'a, T>>,
    y: impl Into<ViewMut<'a, T>>,
) -> Result<()> {
    copy_views(stream, x.into().raw, y.into().raw)
}

fn copy_views(stream: &Stream, x: RawView, y: RawView) -> Result<()> {
    stream.call("copy", |call| {
        let (x, y) = (call.input("x", x)?, call.output("y", y)?);
        run(call, &call.broadcast(&x, &y.shape())?, &y)
    })
}

/// Copies between operands of one shape and type.
pub(crate) fn run(call: &mut Call, from: &Operand, to: &Operand) -> Result<()> {
    if let Some(transposition) = Transposition::of(from, to) {
        return transposition.launch(call);
    }
    let operands = Operands { inputs: [from], outputs: [Some(to)], order: Order::Fastest };
    // SAFETY: the kernel moves elements of the operands' size.
    unsafe { operands.launch(call, &COPY, to.dtype.on_device().bits(), |walk| walk) }
}

/// Sets every element of `y` to `value`.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let mut y = stream.zeros::<f32>([2, 2])?;
/// fill(&stream, 7.0, y.view_mut().select(1, 0)?)?;
/// assert_eq!(stream.download(&y)?, [7.0, 0.0, 7.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn fill<'a, T: Element>(stream: &Stream, value: T, y: impl Into<ViewMut<'a, T>>) -> Result<()> {
    let (element, y) = (bytemuck::bytes_of(&value), y.into().raw);
    let bits = u64::from_le_bytes(std::array::from_fn(|byte| element[byte % element.len()]));
    stream.call("fill", |call| {
        let y = call.output("y", y)?;
        fill_bits(call, bits, &y)
    })
}

/// `bits` is the element, repeated to fill 8 bytes.
pub(crate) fn fill_bits(call: &mut Call, bits: u64, y: &Operand) -> Result<()> {
    let operands = Operands { inputs: [], outputs: [Some(y)], order: Order::Fastest };
    // SAFETY: the kernel writes elements of the operand's size.
    unsafe { operands.launch(call, &FILL, y.dtype.on_device().bits(), |walk| FillArgs { walk, bits }) }
}
