//! Fused attention, in the layout of `candle-flash-attn`.

use crate::bridge::{Float, Input, Output, call, invalid};
use candle_core::{DType, Result, Tensor};
use warpsmith::{Attention, AttentionGradientsMut, View, ViewMut, bf16, f16};

const OP: &str = "flash_attn";

/// `softmax(softmax_scale * q k^T) v`, with no matrix of scores in memory. It stands in for
/// `candle_flash_attn::flash_attn`, and also has gradients.
///
/// `q` and the result are `(batch, queries, heads, size)`, and `k` and `v` are `(batch, keys, key heads, size)`. All
/// are f16 or all bf16, and `size` is a multiple of 8 up to 256. The key heads divide the heads, and each serves that
/// many neighbouring ones.
///
/// If `causal`, the last query lines up with the last key: query `i` sees key `j` when `j <= i + keys - queries`. A
/// query that sees no key gives 0.
///
/// ```
/// # use candle_core::{DType, Device, IndexOp, Tensor};
/// use warpsmith_candle::flash_attn;
///
/// // Two positions with equal scores, whose values are 1 and 3.
/// let qk = Tensor::zeros((1, 2, 1, 8), DType::BF16, &Device::Cpu)?;
/// let v = Tensor::new(&[1f32, 3.], &Device::Cpu)?.to_dtype(DType::BF16)?;
/// let v = v.reshape((1, 2, 1, 1))?.broadcast_as(qk.shape())?;
/// let y = flash_attn(&qk, &qk, &v, 1. / 8f32.sqrt(), true)?;
/// assert_eq!(y.i((0, .., 0, 0))?.to_dtype(DType::F32)?.to_vec1::<f32>()?, [1., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn flash_attn(q: &Tensor, k: &Tensor, v: &Tensor, softmax_scale: f32, causal: bool) -> Result<Tensor> {
    check_shapes(q, k, v)?;
    let attention = Attention::new().scale(softmax_scale.into()).causal(causal);
    match q.dtype() {
        DType::F16 => forward::<f16>(attention, [q, k, v]),
        DType::BF16 => forward::<bf16>(attention, [q, k, v]),
        other => Err(invalid(OP, "q", "f16 or bf16", other.as_str())),
    }
}

/// warpsmith would refuse the same shapes, but would name their axes in its own order.
fn check_shapes(q: &Tensor, k: &Tensor, v: &Tensor) -> Result<()> {
    let refuse = |name, expected: &str, found: &Tensor| {
        Err(invalid(OP, name, format!("shape {expected}"), format!("{:?}", found.dims())))
    };
    let [batch, _, _, size] = *q.dims() else { return refuse("q", "[batch, queries, heads, size]", q) };
    if !matches!(*k.dims(), [k_batch, _, _, k_size] if (k_batch, k_size) == (batch, size)) {
        return refuse("k", &format!("[{batch}, keys, key heads, {size}]"), k);
    }
    if v.dims() != k.dims() {
        return refuse("v", &format!("{:?}", k.dims()), v);
    }
    Ok(())
}

/// warpsmith has heads before positions.
fn by_head<'a, T: Float>(input: &'a Input<T>) -> warpsmith::Result<View<'a, T>> {
    input.view()?.transpose(1, 2)
}

fn by_head_mut<T: Float>(output: &mut warpsmith::Tensor<T>) -> warpsmith::Result<ViewMut<'_, T>> {
    output.view_mut().transpose(1, 2)
}

fn forward<T: Float>(attention: Attention<'static>, inputs @ [q, k, v]: [&Tensor; 3]) -> Result<Tensor> {
    let (batch, queries, heads, _) = q.dims4()?;
    let is_tracked = inputs.iter().any(|input| input.track_op());
    let mut y = Output::<T>::like(OP, q)?;
    let mut lse = is_tracked.then(|| Output::new(OP, q.device(), &[batch, heads, queries])).transpose()?;
    call(OP, &inputs, |call| {
        let (q, k, v) = (call.input("q", q)?, call.input("k", k)?, call.input("v", v)?);
        let mut y = call.output(&mut y)?;
        let (q, k, v, y) = (by_head(&q)?, by_head(&k)?, by_head(&v)?, by_head_mut(&mut y)?);
        Ok(match &mut call.optional_output(&mut lse)? {
            Some(lse) => attention.forward_saving_into(call.stream, q, k, v, y, lse),
            None => attention.forward_into(call.stream, q, k, v, y),
        }?)
    })?;
    let Some(lse) = lse.map(Output::finish) else { return Ok(y.finish()) };
    let saved = inputs.map(Tensor::clone);
    y.track(OP, &inputs, move |y, dy| backward::<T>(attention, dy, &saved, y, &lse))
}

fn backward<T: Float>(
    attention: Attention,
    dy: &Tensor,
    inputs @ [q, k, v]: &[Tensor; 3],
    y: &Tensor,
    lse: &Tensor,
) -> Result<Vec<Option<Tensor>>> {
    let [dq, dk, dv] = inputs.each_ref().map(|input| Output::<T>::gradient_of(OP, input));
    let mut gradients = [dq?, dk?, dv?];
    call(OP, &[dy, q, k, v, y, lse], |call| {
        let (q, k, v) = (call.input("q", q)?, call.input("k", k)?, call.input("v", v)?);
        let (dy, y, lse) = (call.input("dy", dy)?, call.input("y", y)?, call.saved("lse", lse)?);
        let [dq, dk, dv] = gradients.each_mut().map(|gradient| call.optional_output(gradient));
        let mut outputs = [dq?, dk?, dv?];
        let [dq, dk, dv] = outputs.each_mut().map(|output| output.as_mut().map(by_head_mut).transpose());
        let wanted = dq?.into_iter().fold(AttentionGradientsMut::new(), AttentionGradientsMut::dq);
        let wanted = dk?.into_iter().fold(wanted, AttentionGradientsMut::dk);
        let wanted = dv?.into_iter().fold(wanted, AttentionGradientsMut::dv);
        let [dy, q, k, v, y] = [&dy, &q, &k, &v, &y].map(by_head);
        Ok(attention.backward_into(call.stream, dy?, q?, k?, v?, y?, &lse, wanted)?)
    })?;
    Ok(gradients.map(|gradient| gradient.map(Output::finish)).into())
}
