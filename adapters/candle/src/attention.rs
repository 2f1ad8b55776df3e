//! Fused attention, in the layout of `candle-flash-attn`.

use crate::bridge::{Call, Fallible, Float, Input, Output, call, invalid};
use crate::dropout;
use candle_core::{DType, Result, Tensor, TensorId};
use std::cell::Cell;
use warpsmith::{Attention, AttentionGradientsMut, Dropout, View, ViewMut, bf16, f16};

const OP: &str = "flash_attn";

thread_local! {
    /// The last offsets that were found to be in range, with the tokens of each side. A model's layers all have the same.
    static CHECKED: Cell<Option<([TensorId; 2], [usize; 2])>> = const { Cell::new(None) };
}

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
    flash_attn_dropout(q, k, v, softmax_scale, causal, 0.)
}

/// [`flash_attn`], whose weights get [`dropout`](crate::ops::dropout) as a tensor of `(batch, heads, queries, keys)` would. No
/// mask is stored, and a `drop_p` of 0 draws none.
pub fn flash_attn_dropout(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    causal: bool,
    drop_p: f32,
) -> Result<Tensor> {
    check_shapes(q, k, v)?;
    Problem::new([q, k, v], None, softmax_scale, causal, drop_p)?.apply()
}

/// [`flash_attn`] over packed sequences. It stands in for `candle_flash_attn::flash_attn_varlen`.
///
/// `q` and the result are `(queries, heads, size)`, and `k` and `v` are `(keys, key heads, size)`. `seqlens_q` and `seqlens_k` are
/// u32, and have where each sequence starts and then where the last ends. The longest lengths are not needed.
///
/// # Errors
///
/// If an offset is out of range or out of order. To find that out, this waits for the GPU, unless the thread's last call had
/// the same tensors of offsets.
///
/// ```
/// # use candle_core::{DType, Device, IndexOp, Tensor};
/// // Sequences of two tokens and of one, with equal scores.
/// let (qk, offsets) = (Tensor::zeros((3, 1, 8), DType::BF16, &Device::Cpu)?, Tensor::new(&[0u32, 2, 3], &Device::Cpu)?);
/// let v = Tensor::new(&[1f32, 3., 7.], &Device::Cpu)?.to_dtype(DType::BF16)?.reshape((3, 1, 1))?.broadcast_as(qk.shape())?;
/// let y = warpsmith_candle::flash_attn_varlen(&qk, &qk, &v, &offsets, &offsets, 2, 2, 1., false)?;
/// assert_eq!(y.i((.., 0, 0))?.to_dtype(DType::F32)?.to_vec1::<f32>()?, [2., 2., 7.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[expect(clippy::too_many_arguments, reason = "they are candle's")]
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_varlen_dropout(q, k, v, seqlens_q, seqlens_k, softmax_scale, causal, 0.)
}

/// [`flash_attn_varlen`], with dropout as in [`flash_attn_dropout`]. The weights count as `(heads, queries, keys)`.
#[expect(clippy::too_many_arguments, reason = "they follow candle's")]
pub fn flash_attn_varlen_dropout(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    softmax_scale: f32,
    causal: bool,
    drop_p: f32,
) -> Result<Tensor> {
    Problem::new([q, k, v], Some([seqlens_q, seqlens_k]), softmax_scale, causal, drop_p)?.apply()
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

#[derive(Clone)]
struct Problem {
    op: Attention<'static>,
    inputs: [Tensor; 3],
    /// Of the queries and of the keys, if they are packed.
    offsets: Option<[Tensor; 2]>,
    dropout: Option<Dropout>,
}

impl Problem {
    fn new(
        inputs: [&Tensor; 3],
        offsets: Option<[&Tensor; 2]>,
        scale: f32,
        causal: bool,
        drop_p: f32,
    ) -> Result<Self> {
        Ok(Self {
            op: Attention::new().scale(scale.into()).causal(causal),
            inputs: inputs.map(Tensor::clone),
            offsets: offsets.map(|offsets| offsets.map(Tensor::clone)),
            dropout: (drop_p != 0.).then(|| dropout::draw(drop_p.into(), inputs[0].device())).transpose()?,
        })
    }

    fn apply(&self) -> Result<Tensor> {
        match self.inputs[0].dtype() {
            DType::F16 => self.forward::<f16>(),
            DType::BF16 => self.forward::<bf16>(),
            other => Err(invalid(OP, "q", "f16 or bf16", other.as_str())),
        }
    }

    /// warpsmith has heads before positions, unless those are packed.
    fn by_head<'a, T: Float>(&self, input: &'a Input<T>) -> warpsmith::Result<View<'a, T>> {
        if self.offsets.is_some() { input.view() } else { input.view()?.transpose(1, 2) }
    }

    fn by_head_mut<'a, T: Float>(
        &self,
        output: &'a mut warpsmith::Tensor<T>,
    ) -> warpsmith::Result<ViewMut<'a, T>> {
        if self.offsets.is_some() { Ok(output.view_mut()) } else { output.view_mut().transpose(1, 2) }
    }

    /// Runs a `pass` on the op with all its settings, and on `q`, `k` and `v`. It reads the `others` too.
    fn run<'o, T: Float>(
        &self,
        others: &[&Tensor],
        pass: impl FnOnce(&Call<'_, 'o>, Attention, [View<T>; 3]) -> Fallible<()>,
    ) -> Result<()> {
        let (read, [q, k, v]) = (self.inputs.iter().chain(self.offsets.iter().flatten()), &self.inputs);
        call(OP, &Vec::from_iter(read.chain(others.iter().copied())), |call| {
            let (q, k, v) = (call.input("q", q)?, call.input("k", k)?, call.input("v", v)?);
            let offsets = match &self.offsets {
                Some([queries, keys]) => {
                    Some([call.input::<u32>("seqlens_q", queries)?, call.input("seqlens_k", keys)?])
                }
                None => None,
            };
            let mut op = self.dropout.iter().fold(self.op, Attention::dropout);
            if let Some([queries, keys]) = &offsets {
                op = op.query_offsets(queries.view()?).key_offsets(keys.view()?);
            }
            pass(call, op, [self.by_head(&q)?, self.by_head(&k)?, self.by_head(&v)?])
        })
    }

    fn forward<T: Float>(&self) -> Result<Tensor> {
        let inputs @ [q, ..] = self.inputs.each_ref();
        let rows = match *q.dims() {
            [batch, queries, heads, _] => vec![batch, heads, queries],
            _ => q.dims().iter().copied().take(2).collect(),
        };
        let (mut y, is_tracked) = (Output::<T>::like(OP, q)?, inputs.iter().any(|input| input.track_op()));
        let mut lse = is_tracked.then(|| Output::new(OP, q.device(), &rows)).transpose()?;
        self.run(&[], |call, op, [q, k, v]| {
            let mut y = call.output(&mut y)?;
            match &mut call.optional_output(&mut lse)? {
                Some(lse) => op.forward_saving_into(call.stream, q, k, v, self.by_head_mut(&mut y)?, lse),
                None => op.forward_into(call.stream, q, k, v, self.by_head_mut(&mut y)?),
            }?;
            let packing = self
                .offsets
                .as_ref()
                .map(|offsets| (offsets.each_ref().map(Tensor::id), [q.shape()[0], k.shape()[0]]));
            if packing.is_some() && packing != CHECKED.get() {
                // Only a wait on this stream reports an offset out of range, and candle's waits go past it.
                call.stream.synchronize()?;
                CHECKED.set(packing);
            }
            Ok(())
        })?;
        let Some(lse) = lse.map(Output::finish) else { return Ok(y.finish()) };
        let problem = self.clone();
        y.track(OP, &inputs, move |y, dy| problem.backward::<T>(dy, y, &lse))
    }

    fn backward<T: Float>(&self, dy: &Tensor, y: &Tensor, lse: &Tensor) -> Result<Vec<Option<Tensor>>> {
        let [dq, dk, dv] = self.inputs.each_ref().map(|input| Output::<T>::gradient_of(OP, input));
        let mut gradients = [dq?, dk?, dv?];
        self.run(&[dy, y, lse], |call, op, [q, k, v]| {
            let (dy, y, lse) = (call.input("dy", dy)?, call.input("y", y)?, call.saved("lse", lse)?);
            let [dq, dk, dv] = gradients.each_mut().map(|gradient| call.optional_output(gradient));
            let mut outputs = [dq?, dk?, dv?];
            let [dq, dk, dv] =
                outputs.each_mut().map(|output| output.as_mut().map(|it| self.by_head_mut(it)).transpose());
            let wanted = dq?.into_iter().fold(AttentionGradientsMut::new(), AttentionGradientsMut::dq);
            let wanted = dk?.into_iter().fold(wanted, AttentionGradientsMut::dk);
            let wanted = dv?.into_iter().fold(wanted, AttentionGradientsMut::dv);
            Ok(op.backward_into(call.stream, self.by_head(&dy)?, q, k, v, self.by_head(&y)?, &lse, wanted)?)
        })?;
        Ok(gradients.map(|gradient| gradient.map(Output::finish)).into())
    }
}
