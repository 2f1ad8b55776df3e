//! Conversions among the float types.

use crate::{AnyFloat, DType, Result, Stream, Tensor, View, ViewMut};
use warpsmith_kernels::cast::{FROM_BF16, FROM_E4M3, FROM_E5M2, FROM_F16, FROM_F32, FROM_F64};
use warpsmith_runtime::kit::{Operands, Order, RawView, allocating};

/// `x` in the type `To`: the nearest numbers, ties to even, with one rounding even from f64.
///
/// A number too large for `To` becomes an infinity, or ±448 in [`F8E4M3`](crate::F8E4M3), which has none. NaN stays NaN.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let x = stream.upload(&[2049.0f32, 1e5], [2])?;
/// let y = cast::<f32, f16>(&stream, &x)?;
/// assert_eq!(stream.download(&y)?, [f16::from_f32(2048.0), f16::INFINITY]);
/// # Ok::<(), Error>(())
/// ```
pub fn cast<'a, From: AnyFloat, To: AnyFloat>(
    stream: &Stream,
    x: impl Into<View<'a, From>>,
) -> Result<Tensor<To>> {
    let x = x.into();
    allocating(stream, "cast", x.shape(), |y| cast_into(stream, x, y))
}

/// Writes [`cast`] into `y`, which has the shape of `x`.
pub fn cast_into<'a, From: AnyFloat, To: AnyFloat>(
    stream: &Stream,
    x: impl Into<View<'a, From>>,
    y: impl Into<ViewMut<'a, To>>,
) -> Result<()> {
    cast_views(stream, x.into().raw(), y.into().raw())
}

fn cast_views(stream: &Stream, x: RawView, y: RawView) -> Result<()> {
    stream.call("cast", |call| {
        let (x, y) = (call.input("x", x)?, call.output("y", y)?);
        call.expect_shape(&y, &x.shape())?;
        let family = match x.dtype {
            same if same == y.dtype => return call.copy(&x, &y),
            DType::F16 => &FROM_F16,
            DType::Bf16 => &FROM_BF16,
            DType::F32 => &FROM_F32,
            DType::F8E4M3 => &FROM_E4M3,
            DType::F8E5M2 => &FROM_E5M2,
            _ => &FROM_F64,
        };
        let operands = Operands { inputs: [&x], outputs: [Some(&y)], order: Order::Fastest };
        // SAFETY: the family reads the type of `x`, its kernel writes that of `y`, and the wider one fills an access.
        unsafe { operands.launch(call, family, y.dtype.on_device(), |walk| walk) }
    })
}
