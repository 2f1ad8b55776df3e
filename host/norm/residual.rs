//! A norm fused with the residual addition, and the dropout, before it.

use super::problem::{Backward, Spec};
use super::results::{RawGradients, RawStatistics};
use super::{LayerNorm, NormGradients, NormGradientsMut, NormStatistics, RmsNorm};
use crate::{Dropout, Float, Input, Result, Stream, Tensor, View, ViewMut};
use warpsmith_blocks::dropout::Rule;
use warpsmith_kernels::norm::residual::{
    BACKWARD, BackwardArgs, DROPOUT_BACKWARD, DROPOUT_FORWARD, FORWARD, ForwardArgs,
};
use warpsmith_runtime::kit::{Call, RawView, allocating};

/// `sum = dropout(x) + residual` and `y = norm(sum)`, in one launch. The norm sees the sum before it is rounded.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let mut x = stream.upload(&[1.0f32, -1.0], [1, 2])?;
/// let mut residual = stream.upload(&[1.0f32, -1.0], [1, 2])?;
/// let norm = RmsNorm::new(0.0).residual();
/// norm.forward_into(&stream, InPlace, InPlace, &mut x, Some(residual.view_mut()))?;
/// assert_eq!(stream.download(&residual)?, [2.0, -2.0]);
/// assert_eq!(stream.download(&x)?, [1.0, -1.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ResidualNorm<'a> {
    spec: Spec<'a>,
    dropout: Option<Dropout>,
}

/// What [`ResidualNorm::forward_saving`] gives.
#[derive(Debug)]
#[non_exhaustive]
pub struct ResidualNormOutput<T: Float> {
    /// The norm of the sum.
    pub y: Tensor<T>,
    /// `dropout(x) + residual`.
    pub sum: Tensor<T>,
    /// The sum's statistics.
    pub statistics: NormStatistics<T>,
}

impl<'a> RmsNorm<'a> {
    /// This norm, applied to the sum of an input and a residual.
    pub fn residual(self) -> ResidualNorm<'a> {
        ResidualNorm { spec: self.0, dropout: None }
    }
}

impl<'a> LayerNorm<'a> {
    /// This norm, applied to the sum of an input and a residual.
    pub fn residual(self) -> ResidualNorm<'a> {
        ResidualNorm { spec: self.0, dropout: None }
    }
}

impl ResidualNorm<'_> {
    /// Applies `dropout` to `x` first, with the mask that it has alone.
    pub fn dropout(self, dropout: Dropout) -> Self {
        Self { dropout: Some(dropout), ..self }
    }

    /// `y`, as a new tensor.
    pub fn forward<'x, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<View<'x, T>>,
        residual: impl Into<View<'x, T>>,
    ) -> Result<Tensor<T>> {
        let (x, residual) = (x.into(), residual.into());
        allocating(stream, self.op(), x.shape(), |y| self.forward_into(stream, x, residual, y, None))
    }

    /// Writes `y`, and `sum` if it is given. In place, `x` is read from `y`, and `residual` from `sum`.
    pub fn forward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<Input<'x, T>>,
        residual: impl Into<Input<'x, T>>,
        y: impl Into<ViewMut<'x, T>>,
        sum: Option<ViewMut<'x, T>>,
    ) -> Result<()> {
        self.run(
            stream,
            [x.into().raw(), residual.into().raw()],
            y.into().raw(),
            sum.map(|sum| sum.raw()),
            None,
        )
    }

    /// `y`, with the sum and the statistics that the backward pass needs.
    pub fn forward_saving<'x, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<View<'x, T>>,
        residual: impl Into<View<'x, T>>,
    ) -> Result<ResidualNormOutput<T>> {
        let (x, residual, op) = (x.into(), residual.into(), self.op());
        let mut statistics = NormStatistics::allocate(stream, op, self.spec.kind, x.shape())?;
        let (mut y, mut sum) = (stream.allocate(op, x.shape())?, stream.allocate(op, x.shape())?);
        self.forward_saving_into(stream, x, residual, &mut y, &mut sum, &mut statistics)?;
        Ok(ResidualNormOutput { y, sum, statistics })
    }

    /// Writes `y`, `sum` and `statistics`.
    pub fn forward_saving_into<'x, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<Input<'x, T>>,
        residual: impl Into<Input<'x, T>>,
        y: impl Into<ViewMut<'x, T>>,
        sum: impl Into<ViewMut<'x, T>>,
        statistics: &mut NormStatistics<T>,
    ) -> Result<()> {
        let inputs = [x.into().raw(), residual.into().raw()];
        self.run(stream, inputs, y.into().raw(), Some(sum.into().raw()), Some(statistics.raw_mut()))
    }

    /// The gradients of `x` and the residual, and of the weight and the bias where the norm has them. `dsum` is
    /// the gradient that the sum gets from its other uses, if it has any.
    pub fn backward<'x, T: Float>(
        &self,
        stream: &Stream,
        dy: impl Into<View<'x, T>>,
        dsum: Option<View<'x, T>>,
        sum: impl Into<View<'x, T>>,
        statistics: &NormStatistics<T>,
    ) -> Result<NormGradients<T>> {
        let (dy, sum, op) = (dy.into(), sum.into(), self.backward_op());
        let mut gradients =
            NormGradients::allocate(stream, op, [self.spec.weight, self.spec.bias], sum.shape())?;
        gradients.dresidual = Some(stream.allocate(op, sum.shape())?);
        self.backward_into(stream, dy, dsum.map(Input::from), sum, statistics, gradients.targets())?;
        Ok(gradients)
    }

    /// Writes the gradients that `gradients` asks for; without dropout, `dx` and `dresidual` are equal. In place,
    /// `dy` is read from its `dx`, and `dsum` from its `dresidual`.
    pub fn backward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        dy: impl Into<Input<'x, T>>,
        dsum: Option<Input<'x, T>>,
        sum: impl Into<View<'x, T>>,
        statistics: &NormStatistics<T>,
        gradients: NormGradientsMut<'_, T>,
    ) -> Result<()> {
        let dsum = dsum.map(|dsum| dsum.raw());
        self.run_backward(stream, dy.into().raw(), dsum, sum.into().raw(), statistics.raw(), gradients.raw)
    }

    fn op(&self) -> &'static str {
        if self.spec.kind.is_centred() { "residual_layer_norm" } else { "residual_rms_norm" }
    }

    fn backward_op(&self) -> &'static str {
        if self.spec.kind.is_centred() {
            "residual_layer_norm_backward"
        } else {
            "residual_rms_norm_backward"
        }
    }

    fn rule(&self, call: &mut Call, len: usize) -> Result<Rule> {
        self.dropout.as_ref().map_or(Ok(Rule::KEEP_ALL), |dropout| dropout.rule(call, len))
    }

    fn run(
        &self,
        stream: &Stream,
        [x, residual]: [Option<RawView>; 2],
        y: RawView,
        sum: Option<RawView>,
        statistics: Option<RawStatistics>,
    ) -> Result<()> {
        stream.call(self.op(), |call| {
            let (y, sum) = (call.output("y", y)?, call.optional_output("sum", sum)?);
            let x = call.input_or("x", x, &y)?;
            let residual = call.input_or_optional("residual", residual, "sum", sum.as_ref())?;
            call.expect_shapes([Some(&residual), Some(&y), sum.as_ref()], &x.shape())?;
            let (dropout, mut problem) = (self.rule(call, x.len())?, self.spec.check(call, &x)?);
            problem.save(call, statistics)?;
            let (shape, grid) = (
                problem.shape,
                problem
                    .shape
                    .grid(call, if dropout.changes_nothing() { &FORWARD } else { &DROPOUT_FORWARD })?,
            );
            let args = ForwardArgs {
                norm: problem.forward_args(call, grid.teams, &x, &y)?,
                dropout,
                residual: shape.input(call, &residual)?,
                sum: shape.optional_output(call, sum.as_ref())?,
            };
            // SAFETY: every operand has been checked against the shape.
            unsafe { grid.launch(call, &args) }
        })
    }

    fn run_backward(
        &self,
        stream: &Stream,
        dy: Option<RawView>,
        dsum: Option<Option<RawView>>,
        sum: RawView,
        statistics: RawStatistics,
        gradients: RawGradients,
    ) -> Result<()> {
        stream.call(self.backward_op(), |call| {
            let (sum, dresidual) =
                (call.input("sum", sum)?, call.optional_gradient("dresidual", gradients.dresidual)?);
            let dsum = dsum
                .map(|dsum| call.input_or_optional("dsum", dsum, "dresidual", dresidual.as_ref()))
                .transpose()?;
            call.expect_shapes([dsum.as_ref(), dresidual.as_ref()], &sum.shape())?;
            let (dropout, backward) = (
                self.rule(call, sum.len())?,
                Backward::check(call, &self.spec, dy, sum, statistics, &gradients)?,
            );
            let shape = backward.problem.shape;
            let grid =
                shape.grid(call, if dropout.changes_nothing() { &BACKWARD } else { &DROPOUT_BACKWARD })?;
            let (norm, sums) = backward.args(call, grid.teams, grid.groups)?;
            let (dsum, dresidual) =
                (shape.optional_input(call, dsum.as_ref())?, shape.gradient(call, dresidual.as_ref())?);
            // SAFETY: every operand has been checked against the shape, and each group has a row of partial sums.
            unsafe { grid.launch(call, &BackwardArgs { norm, dropout, dsum, dresidual })? };
            sums.fold(call)
        })
    }
}
