//! BatchNorm's builder, which checks a call.

mod passes;

use super::results::{RawGradients, RawStatistics};
use super::{NormGradients, NormGradientsMut, NormStatistics};
use crate::{Error, Float, Input, Result, Stream, Tensor, View, ViewMut};
use passes::Passes;
use warpsmith_blocks::output::Output;
use warpsmith_blocks::row::Parameter;
use warpsmith_kernels::norm::batch::{self, MergeArgs};
use warpsmith_runtime::kit::{Call, Dims, Operand, RawView, allocating};
use warpsmith_simt::Global;

const OP: &str = "batch_norm";
const BACKWARD_OP: &str = "batch_norm_backward";

/// `y = (x - mean) / sqrt(variance + eps) * weight + bias`, for each channel of an `[N, C, ...]`.
///
/// In [training](Self::training) the mean and the biased variance are the batch's own, and in [inference](Self::inference)
/// the running ones. Each vector has the type of `x` or, if that is 16 bits wide, f32. A view whose channels lie last in memory
/// is as fast as a dense one, and gives the same bits.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let x = stream.upload(&[1.0f32, 3.0], [2, 1])?;
/// let (mut mean, mut variance) = (stream.upload(&[0.0f32], [1])?, stream.upload(&[1.0f32], [1])?);
/// let y = BatchNorm::training(0.0).running(0.5, &mut mean, &mut variance).forward(&stream, &x)?;
/// assert_eq!(stream.download(&y)?, [-1.0, 1.0]);
/// assert_eq!([stream.download(&mean)?, stream.download(&variance)?], [[1.0], [1.5]]);
///
/// let y = BatchNorm::inference(2.5, &mean, &variance).forward(&stream, &x)?;
/// assert_eq!(stream.download(&y)?, [0.0, 1.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct BatchNorm<'a> {
    eps: f64,
    affine: [Option<RawView<'a>>; 2],
    is_training: bool,
    running: Option<[RawView<'a>; 2]>,
    /// If those are to be updated.
    momentum: Option<f64>,
}

impl<'a> BatchNorm<'a> {
    /// By the batch's statistics, with no weight and no bias. A channel must not have just one element.
    pub fn training(eps: f64) -> Self {
        Self { eps, affine: [None; 2], is_training: true, running: None, momentum: None }
    }

    /// By this `mean` and `variance`, with no weight and no bias.
    pub fn inference<S: Float>(
        eps: f64,
        mean: impl Into<View<'a, S>>,
        variance: impl Into<View<'a, S>>,
    ) -> Self {
        Self {
            is_training: false,
            running: Some([mean.into().raw(), variance.into().raw()]),
            ..Self::training(eps)
        }
    }

    /// Has each forward pass in training move `mean` and `variance` by `momentum` towards the batch's mean and its unbiased variance.
    pub fn running<S: Float>(
        self,
        momentum: f64,
        mean: impl Into<ViewMut<'a, S>>,
        variance: impl Into<ViewMut<'a, S>>,
    ) -> Self {
        Self { running: Some([mean.into().raw(), variance.into().raw()]), momentum: Some(momentum), ..self }
    }

    /// Scales each channel.
    pub fn weight<W: Float>(self, weight: impl Into<View<'a, W>>) -> Self {
        Self { affine: [Some(weight.into().raw()), self.affine[1]], ..self }
    }

    /// Shifts each channel.
    pub fn bias<W: Float>(self, bias: impl Into<View<'a, W>>) -> Self {
        Self { affine: [self.affine[0], Some(bias.into().raw())], ..self }
    }

    /// The result, as a new tensor.
    pub fn forward<'x, T: Float>(&mut self, stream: &Stream, x: impl Into<View<'x, T>>) -> Result<Tensor<T>> {
        let x = x.into();
        allocating(stream, OP, x.shape(), |y| self.forward_into(stream, x, y))
    }

    /// Writes the result into `y`.
    pub fn forward_into<'x, T: Float>(
        &mut self,
        stream: &Stream,
        x: impl Into<Input<'x, T>>,
        y: impl Into<ViewMut<'x, T>>,
    ) -> Result<()> {
        let (x, y) = (x.into().raw(), y.into().raw());
        stream.call(OP, |call| self.run(call, x, y, None))
    }

    /// The result, and the statistics that the backward pass needs.
    pub fn forward_saving<'x, T: Float>(
        &mut self,
        stream: &Stream,
        x: impl Into<View<'x, T>>,
    ) -> Result<(Tensor<T>, NormStatistics<T>)> {
        let x = x.into();
        let shape = [channels(OP, x.shape())?];
        let mut statistics =
            NormStatistics::new(Some(stream.allocate(OP, &shape)?), stream.allocate(OP, &shape)?);
        let y =
            allocating(stream, OP, x.shape(), |y| self.forward_saving_into(stream, x, y, &mut statistics))?;
        Ok((y, statistics))
    }

    /// Writes the result into `y`, and its statistics into `statistics`.
    pub fn forward_saving_into<'x, T: Float>(
        &mut self,
        stream: &Stream,
        x: impl Into<Input<'x, T>>,
        y: impl Into<ViewMut<'x, T>>,
        statistics: &mut NormStatistics<T>,
    ) -> Result<()> {
        let (x, y) = (x.into().raw(), y.into().raw());
        stream.call(OP, |call| self.run(call, x, y, Some(statistics.raw_mut())))
    }

    /// The gradients of `x`, and of the weight and the bias where this norm has them. All have the type of `x`.
    pub fn backward<'x, T: Float>(
        &self,
        stream: &Stream,
        dy: impl Into<View<'x, T>>,
        x: impl Into<View<'x, T>>,
        statistics: &NormStatistics<T>,
    ) -> Result<NormGradients<T>> {
        let (dy, x) = (dy.into(), x.into());
        let mut gradients = NormGradients::allocate(stream, BACKWARD_OP, self.affine, x.shape())?;
        self.backward_into(stream, dy, x, statistics, gradients.targets())?;
        Ok(gradients)
    }

    /// Writes the gradients that `gradients` asks for. In place, `dy` is read from its `dx`.
    pub fn backward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        dy: impl Into<Input<'x, T>>,
        x: impl Into<View<'x, T>>,
        statistics: &NormStatistics<T>,
        gradients: NormGradientsMut<'_, T>,
    ) -> Result<()> {
        let (dy, x) = (dy.into().raw(), x.into().raw());
        stream.call(BACKWARD_OP, |call| self.run_backward(call, dy, x, statistics.raw(), gradients.raw))
    }

    fn run(
        &self,
        call: &mut Call,
        x: Option<RawView>,
        y: RawView,
        statistics: Option<RawStatistics>,
    ) -> Result<()> {
        let y = call.output("y", y)?;
        let x = call.input_or("x", x, &y)?;
        call.expect_shape(&y, &x.shape())?;
        let saved = statistics.map(|statistics| saved(call, statistics, &x, Call::output)).transpose()?;
        let (mut passes, mut merge) = self.prepare(call, [Some(x), None, Some(y)], saved)?;
        if self.momentum.is_some_and(|momentum| !self.is_training || !(0.0..=1.0).contains(&momentum)) {
            return Err(call.invalid("momentum", "a number from 0 to 1, in training", merge.momentum));
        }
        if self.is_training && passes.cut.len == 1 {
            return Err(call.invalid("x", "more than one element in each channel, in training", x.shape()));
        }
        for (index, (name, view)) in ["running_mean", "running_variance"]
            .into_iter()
            .zip(self.running.into_iter().flatten())
            .enumerate()
        {
            let given = if self.is_training { call.output(name, view)? } else { call.input(name, view)? };
            let vector = vector(call, given, &x, self.is_training)?;
            merge.running[index] = vector.as_parameter(x.dtype);
            merge.outputs[index] = if self.is_training { vector.as_output() } else { merge.outputs[index] };
        }
        match self.is_training {
            true if x.is_empty() => {
                return saved.iter().flatten().try_for_each(|statistic| call.fill(u8::MAX, statistic));
            }
            true => passes.sum(call, &batch::MOMENTS)?,
            false => {}
        }
        passes.merge(call, merge, false)?;
        passes.sweep(call, &batch::FORWARD)
    }

    fn run_backward(
        &self,
        call: &mut Call,
        dy: Option<RawView>,
        x: RawView,
        statistics: RawStatistics,
        gradients: RawGradients,
    ) -> Result<()> {
        if gradients.dresidual.is_some() {
            return Err(call.invalid("dresidual", "none, since this norm adds no residual", "one"));
        }
        let (x, dx) = (call.input("x", x)?, call.optional_gradient("dx", gradients.dx)?);
        let dy = call.input_or_optional("dy", dy, "dx", dx.as_ref())?;
        call.expect_shapes([Some(&dy), dx.as_ref()], &x.shape())?;
        let saved = saved(call, statistics, &x, Call::input)?;
        let (mut passes, mut merge) = self.prepare(call, [Some(x), Some(dy), dx], Some(saved))?;
        for (output, (name, gradient)) in
            merge.outputs.iter_mut().zip([("dweight", gradients.dweight), ("dbias", gradients.dbias)])
        {
            if let Some(gradient) = call.optional_gradient(name, gradient)? {
                *output = vector(call, gradient, &x, true)?.as_output();
            }
        }
        if self.is_training || gradients.dweight.or(gradients.dbias).is_some() {
            passes.sum(call, &batch::SUMS)?;
        }
        passes.merge(call, merge, true)?;
        dx.map_or(Ok(()), |_| passes.sweep(call, &batch::BACKWARD))
    }

    /// What both passes have in common. `operands` are `x`, `dy` and the output.
    fn prepare(
        &self,
        call: &mut Call,
        operands: [Option<Operand>; 3],
        saved: Option<[Operand; 2]>,
    ) -> Result<(Passes, MergeArgs)> {
        call.expect_eps(self.eps)?;
        let (x, mut affine) = (operands[0].expect("there is an input"), [Parameter::ABSENT; 2]);
        let saved = saved.map_or([Global::NULL; 2], |saved| saved.map(|statistic| statistic.pointer()));
        channels(call.op(), &x.shape())?;
        let passes = Passes::new(call, operands, saved[0])?;
        for (index, name) in ["weight", "bias"].into_iter().enumerate() {
            if let Some(given) = call.optional_input(name, self.affine[index])? {
                affine[index] = vector(call, given, &x, false)?.as_parameter(x.dtype);
            }
        }
        let merge = MergeArgs {
            cut: passes.cut,
            affine,
            running: [Parameter::ABSENT; 2],
            saved,
            outputs: [Output { base: Global::NULL, ..x.as_output() }; 2],
            momentum: self.momentum.unwrap_or(0.0),
            eps: self.eps,
            is_training: self.is_training,
        };
        Ok((passes, merge))
    }
}

fn channels(op: &'static str, x: &[usize]) -> Result<usize> {
    x.get(1).copied().ok_or_else(|| Error::invalid(op, "x", "a shape [N, C, ...]", Dims::from(x)))
}

/// The mean and `rstd`, which are tensors, and so dense.
fn saved<'c, 'v>(
    call: &mut Call<'c>,
    RawStatistics { mean, rstd }: RawStatistics<'v>,
    x: &Operand,
    register: fn(&mut Call<'c>, &'static str, RawView<'v>) -> Result<Operand>,
) -> Result<[Operand; 2]> {
    let mean = mean.ok_or_else(|| call.invalid("mean", "one for each channel", "none"))?;
    let saved = [register(call, "mean", mean)?, register(call, "rstd", rstd)?];
    call.expect_shapes(saved.each_ref().map(Some), &[channels(call.op(), &x.shape())?]).map(|()| saved)
}

/// An `operand` with an element for each channel of `x`, or a dense stand-in.
fn vector(call: &mut Call, operand: Operand, x: &Operand, is_written: bool) -> Result<Operand> {
    call.expect_type_or_wider(&operand, x.dtype)?;
    call.expect_shape(&operand, &x.shape()[1..2])?;
    match is_written {
        _ if operand.is_dense() => Ok(operand),
        true => call.staged(&operand, true),
        false => call.dense_copy(&operand),
    }
}
