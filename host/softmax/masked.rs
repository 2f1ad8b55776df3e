//! Attention's softmax.

use super::{BACKWARD, Backward};
use crate::{Float, Gradient, Id, Input, Result, Stream, Tensor, View, ViewMut};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::real::Scalar;
use warpsmith_blocks::row::Rows;
use warpsmith_kernels::softmax::ForwardArgs;
use warpsmith_kernels::softmax::masked::{Args, FORWARD};
use warpsmith_runtime::kit::{Call, Operand, RawView, RowShape, allocating};

/// `softmax(x * scale + mask)` over the keys that each query sees, in one launch. `x` is
/// `[batch, heads.., queries, keys]`; without lengths, `[queries, keys]` will do.
///
/// With a batch's lengths `q` and `k`, query `i` sees key `j` when `i < q`, `j < k` and, if causal,
/// `j <= i + k - q`. Other scores have no effect, even NaN, and come out as 0. So does all of a row that sees
/// nothing, or that the mask turns to -inf.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let scores = stream.zeros::<f32>([2, 2])?;
/// let y = MaskedSoftmax::new().scale(0.125).causal(true).forward(&stream, &scores)?;
/// assert_eq!(stream.download(&y)?, [1.0, 0.0, 0.5, 0.5]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct MaskedSoftmax<'a> {
    scale: f64,
    causal: bool,
    query_lengths: Option<RawView<'a>>,
    key_lengths: Option<RawView<'a>>,
    mask: Option<RawView<'a>>,
}

impl Default for MaskedSoftmax<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a> MaskedSoftmax<'a> {
    /// With a scale of 1, and every key visible.
    pub fn new() -> Self {
        Self { scale: 1.0, causal: false, query_lengths: None, key_lengths: None, mask: None }
    }

    /// Multiplies the scores by `scale`, which is finite.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale, ..self }
    }

    /// Hides later keys from each query. The last query lines up with the last key.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// How many queries each batch has, as `[batch]`. One out of range is an error at the next wait.
    pub fn query_lengths<I: Id>(self, lengths: impl Into<View<'a, I>>) -> Self {
        Self { query_lengths: Some(lengths.into().raw()), ..self }
    }

    /// How many keys each batch has, likewise.
    pub fn key_lengths<I: Id>(self, lengths: impl Into<View<'a, I>>) -> Self {
        Self { key_lengths: Some(lengths.into().raw()), ..self }
    }

    /// Adds `mask` to the scaled scores. It has their type, and broadcasts to their shape.
    pub fn mask<T: Float>(self, mask: impl Into<View<'a, T>>) -> Self {
        Self { mask: Some(mask.into().raw()), ..self }
    }

    /// The result, as a new tensor.
    pub fn forward<'x, T: Float>(&self, stream: &Stream, x: impl Into<View<'x, T>>) -> Result<Tensor<T>> {
        let x = x.into();
        allocating(stream, "masked_softmax", x.shape(), |y| self.forward_into(stream, x, y))
    }

    /// Writes the result into `y`.
    pub fn forward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<Input<'x, T>>,
        y: impl Into<ViewMut<'x, T>>,
    ) -> Result<()> {
        self.run(stream, x.into().raw(), y.into().raw())
    }

    /// The gradient of `x`, from the output `y`: `scale * y * (dy - sum(dy * y))`.
    pub fn backward<'x, T: Float>(
        &self,
        stream: &Stream,
        dy: impl Into<View<'x, T>>,
        y: impl Into<View<'x, T>>,
    ) -> Result<Tensor<T>> {
        let (dy, y) = (dy.into(), y.into());
        allocating(stream, "masked_softmax_backward", y.shape(), |dx| self.backward_into(stream, dy, y, dx))
    }

    /// Writes the gradient of `x` into `dx`.
    pub fn backward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        dy: impl Into<Input<'x, T>>,
        y: impl Into<View<'x, T>>,
        dx: impl Into<Gradient<'x, T>>,
    ) -> Result<()> {
        let (op, y) = ("masked_softmax_backward", y.into().raw());
        let backward = Backward { op, kernels: (&BACKWARD, false), scale: self.checked_scale(op)? };
        backward.run(stream, dy.into().raw(), y, y.layout().rank().saturating_sub(1), dx.into().raw())
    }

    fn checked_scale(&self, op: &'static str) -> Result<f64> {
        let refusal = || crate::Error::invalid(op, "scale", "a finite number", self.scale);
        self.scale.is_finite().then_some(self.scale).ok_or_else(refusal)
    }

    fn run(&self, stream: &Stream, x: Option<RawView>, y: RawView) -> Result<()> {
        stream.call("masked_softmax", |call| {
            let y = call.output("y", y)?;
            let x = call.input_or("x", x, &y)?;
            call.expect_shape(&y, &x.shape())?;
            let scale = Scalar::new(self.checked_scale(call.op())?);
            call.expect_in_range("scale", self.scale, x.dtype)?;
            let sizes @ [batches, heads, queries, keys] = match *x.shape() {
                [batches, ref heads @ .., queries, keys] => [batches, heads.iter().product(), queries, keys],
                [queries, keys] if self.query_lengths.or(self.key_lengths).is_none() => [1, 1, queries, keys],
                _ => return Err(call.invalid("x", "a shape [batch, heads.., queries, keys]", x.shape())),
            };
            let query_lengths = call.lengths("query_lengths", self.query_lengths, batches, queries)?;
            let key_lengths = call.lengths("key_lengths", self.key_lengths, batches, keys)?;
            let shape = RowShape::of(&x, 1);
            let (mask, mask_strides) = match call.optional_input("mask", self.mask)? {
                Some(mask) => mask_rows(call, &mask, &x, sizes, shape.packed)?,
                None => (Rows::ABSENT, [0; 3]),
            };
            if x.is_empty() {
                return Ok(());
            }
            let grid = shape.grid(call, &FORWARD)?;
            let softmax =
                ForwardArgs { teams: grid.teams, x: shape.input(call, &x)?, y: shape.output(call, &y)? };
            let (queries, heads, causal) = (Divisor::new(queries), Divisor::new(heads), self.causal);
            let args = Args {
                softmax,
                queries,
                heads,
                query_lengths,
                key_lengths,
                mask,
                mask_strides,
                scale,
                causal,
            };
            // SAFETY: the scores and the mask have the shape's rows, and the lengths one element for each batch.
            unsafe { grid.launch(call, &args) }
        })
    }
}

/// The mask and its strides along batches, heads and queries. It is copied only if the kernel cannot read it,
/// and then repeated no more than is needed.
fn mask_rows(
    call: &mut Call,
    mask: &Operand,
    x: &Operand,
    sizes: [usize; 4],
    packed: bool,
) -> Result<(Rows, [usize; 3])> {
    if mask.dtype != x.dtype {
        return Err(call.invalid(mask.name, x.dtype, mask.dtype));
    }
    let wide = call.broadcast(mask, &x.shape())?;
    let direct = |mask: &Operand| {
        let strides = mask.layout.reshape(&sizes).ok()?.strides;
        let outer: [usize; 3] = std::array::from_fn(|axis| if sizes[axis] > 1 { strides[axis] } else { 0 });
        let aligned =
            mask.is_aligned() && outer.iter().all(|stride| stride.is_multiple_of(mask.dtype.lanes()));
        let usable = mask.is_empty() || ((strides[3] == 1 || sizes[3] == 1) && (aligned || !packed));
        usable.then(|| (Rows { base: mask.pointer(), stride: 1 }, outer))
    };
    if let Some(rows) = direct(&wide) {
        return Ok(rows);
    }
    // Keys are never repeated, and heads only all together, so that they merge into one axis.
    let (mut layout, rank) = (wide.layout, wide.rank());
    for axes in [0..1, 1..(rank - 2).max(1), rank - 2..rank - 1] {
        if axes.clone().all(|axis| layout.strides[axis] == 0) {
            layout.shape[axes].fill(1);
        }
    }
    let compact = call.dense_copy(&wide.with(layout))?;
    Ok(direct(&call.broadcast(&compact, &x.shape())?).expect("a dense copy is aligned and merges"))
}
