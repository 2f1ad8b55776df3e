//! Arithmetic on ids.

use super::Shapes;
use crate::{Id, Input, Result, Stream, Tensor, View, ViewMut};
use warpsmith_kernels::elementwise::ids::ADD_IDS;
use warpsmith_runtime::kit::{Operands, Order, RawView, allocating};

const OP: &str = "add_ids";

/// `a + b` for integers, which wrap. The shapes broadcast against each other, as in NumPy.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let (mut positions, one) = (stream.upload(&[4u32, 17], [2])?, stream.upload(&[1u32], [1])?);
/// add_ids_into(&stream, InPlace, &one, &mut positions)?;
/// assert_eq!(stream.download(&positions)?, [5, 18]);
/// # Ok::<(), Error>(())
/// ```
pub fn add_ids<'a, I: Id>(
    stream: &Stream,
    a: impl Into<View<'a, I>>,
    b: impl Into<View<'a, I>>,
) -> Result<Tensor<I>> {
    let (a, b) = (a.into(), b.into());
    allocating(stream, OP, &Shapes::Broadcast.output(OP, &[a.shape(), b.shape()])?, |y| {
        add_ids_into(stream, a, b, y)
    })
}

/// Writes [`add_ids`] into `y`, which has the result's shape.
pub fn add_ids_into<'a, I: Id>(
    stream: &Stream,
    a: impl Into<Input<'a, I>>,
    b: impl Into<Input<'a, I>>,
    y: impl Into<ViewMut<'a, I>>,
) -> Result<()> {
    run(stream, a.into().raw(), b.into().raw(), y.into().raw())
}

fn run(stream: &Stream, a: Option<RawView>, b: Option<RawView>, y: RawView) -> Result<()> {
    stream.call(OP, |call| {
        let y = call.output("y", y)?;
        let (a, b) = (call.input_or("a", a, &y)?, call.input_or("b", b, &y)?);
        call.expect_shape(&y, &Shapes::Broadcast.output(OP, &[&a.shape(), &b.shape()])?)?;
        let (a, b) = (call.broadcast(&a, &y.shape())?, call.broadcast(&b, &y.shape())?);
        let operands = Operands { inputs: [&a, &b], outputs: [Some(&y)], order: Order::Fastest };
        // SAFETY: the kernel adds elements of the operands' size.
        unsafe { operands.launch(call, &ADD_IDS, y.dtype.on_device().bits(), |walk| walk) }
    })
}
