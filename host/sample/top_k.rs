//! The greatest elements along an axis.

use crate::{DType, Error, Float, Id, Result, Stream, Tensor, View, ViewMut};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_kernels::sample::top_k::Args;
use warpsmith_kernels::sample::{RANK, TOP_K};
use warpsmith_runtime::kit::{Dims, Layout, Operand, RawView};
use warpsmith_simt::Geometry;

const OP: &str = "top_k";

/// The `k` greatest elements along `axis`, from the greatest down, and their indices.
///
/// Among equal elements the earlier comes first, and NaN is greater than any number. The time to put them in order
/// grows with the square of `k`, so this is no way to sort a long row.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let x = stream.upload(&[1.0f32, 7.0, 3.0, 7.0], [4])?;
/// let (values, indices) = top_k::<f32, u32>(&stream, &x, 3, 0)?;
/// assert_eq!(stream.download(&values)?, [7.0, 7.0, 3.0]);
/// assert_eq!(stream.download(&indices)?, [1, 3, 2]);
/// # Ok::<(), Error>(())
/// ```
pub fn top_k<'a, T: Float, I: Id>(
    stream: &Stream,
    x: impl Into<View<'a, T>>,
    k: usize,
    axis: usize,
) -> Result<(Tensor<T>, Tensor<I>)> {
    let x = x.into();
    let shape = result_shape(x.raw().layout(), k, axis)?;
    let (mut values, mut indices) = (stream.allocate(OP, &shape)?, stream.allocate(OP, &shape)?);
    top_k_into(stream, x, k, axis, &mut values, &mut indices)?;
    Ok((values, indices))
}

/// Writes [`top_k`] into `values` and `indices`, which have the shape of `x`, with `k` along `axis`.
pub fn top_k_into<'a, T: Float, I: Id>(
    stream: &Stream,
    x: impl Into<View<'a, T>>,
    k: usize,
    axis: usize,
    values: impl Into<ViewMut<'a, T>>,
    indices: impl Into<ViewMut<'a, I>>,
) -> Result<()> {
    run(stream, x.into().raw(), k, axis, [values.into().raw(), indices.into().raw()])
}

fn result_shape(x: &Layout, k: usize, axis: usize) -> Result<Dims> {
    x.expect_axis(OP, axis)?;
    let mut shape = x.shape;
    match std::mem::replace(&mut shape[axis], k) {
        len if k > len => Err(Error::invalid(OP, "k", format!("at most the axis's {len}"), k)),
        _ => Ok(shape),
    }
}

fn run(stream: &Stream, x: RawView, k: usize, axis: usize, [values, indices]: [RawView; 2]) -> Result<()> {
    stream.call(OP, |call| {
        let (x, values, indices) =
            (call.input("x", x)?, call.output("values", values)?, call.output("indices", indices)?);
        call.expect_shapes([Some(&values), Some(&indices)], &result_shape(&x.layout, k, axis)?)?;
        if values.is_empty() {
            return Ok(());
        }
        let [x, values, indices] =
            [x, values, indices].map(|operand: Operand| operand.with(operand.layout.with_last(axis)));
        let (rows, geometry) = super::rows(call, &x)?;
        let args = Args {
            x: rows,
            k: Divisor::new(k),
            len: values.len(),
            gathered: call.scratch(DType::I64, &[values.len(), 2])?.pointer(),
            values: super::dense(call, &values)?.pointer(),
            indices: super::indices(call, &indices)?,
        };
        let rank = RANK.get(x.dtype.on_device(), ());
        let threads = rank.entry().bounds.threads;
        let each = Geometry::new(call.blocks(values.len().div_ceil(threads as usize))?, threads);
        // SAFETY: a block gathers exactly `k` of its row, with distinct indices, so each has a rank of its own.
        unsafe {
            call.launch(TOP_K.get(x.dtype.on_device(), ()), geometry, &args)?;
            call.launch(rank, each, &args)
        }
    })
}
