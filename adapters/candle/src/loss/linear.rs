//! Both passes of a linear layer that is fused with its loss.

use crate::bridge::{Element, Float, Output, call};
use candle_core::{DType, Result, Tensor};
use candle_nn::Linear;
use warpsmith::{CrossEntropy, Id, LinearGradientsMut};

pub const OP: &str = "linear_cross_entropy";

pub struct Problem {
    loss: CrossEntropy,
    /// `x`, the weight, and any bias.
    inputs: Vec<Tensor>,
    targets: Tensor,
}

enum Pass<'a, T: Float> {
    /// It writes the sum of the losses and, if they are `wanted`, the gradients of their mean.
    Forward {
        sum: &'a mut Output<T::Accumulator>,
        wanted: bool,
    },
    Backward {
        dsum: &'a Tensor,
    },
}

impl Problem {
    pub fn new(loss: CrossEntropy, x: &Tensor, head: &Linear, targets: &Tensor) -> Self {
        Self {
            loss,
            inputs: [x, head.weight()].into_iter().chain(head.bias()).cloned().collect(),
            targets: targets.clone(),
        }
    }

    /// The sum of the rows' losses, in f32 or f64.
    pub fn forward<T: Float, I: Element + Id>(self) -> Result<Tensor> {
        let (inputs, dtype, rows) =
            (self.inputs.clone(), self.inputs[0].dtype(), self.targets.elem_count() as f64);
        let mut sum = Output::<T::Accumulator>::new(OP, inputs[0].device(), &[])?;
        let of_mean = self.run::<T, I>(Pass::Forward { sum: &mut sum, wanted: dtype != DType::F16 })?;
        sum.track(OP, &Vec::from_iter(&inputs), move |_, dsum| {
            if dtype == DType::F16 {
                return self.run::<T, I>(Pass::Backward { dsum });
            }
            let dmean = (dsum.detach() * rows)?.to_dtype(dtype)?;
            of_mean
                .iter()
                .map(|gradient| gradient.as_ref().map(|it| it.broadcast_mul(&dmean)).transpose())
                .collect()
        })
    }

    /// The gradient of each input that is tracked.
    fn run<T: Float, I: Element + Id>(&self, pass: Pass<T>) -> Result<Vec<Option<Tensor>>> {
        let (is_wanted, dsum) = match pass {
            Pass::Forward { wanted, .. } => (wanted, None),
            Pass::Backward { dsum } => (true, Some(dsum)),
        };
        let gradient_of = |index| {
            self.inputs
                .get(index)
                .filter(|_| is_wanted)
                .map_or(Ok(None), |input| Output::<T>::gradient_of(OP, input))
        };
        let mut gradients = [gradient_of(0)?, gradient_of(1)?, gradient_of(2)?];
        call(OP, &Vec::from_iter(self.inputs.iter().chain([&self.targets]).chain(dsum)), |call| {
            let (x, weight) =
                (call.input::<T>("x", &self.inputs[0])?, call.input("weight", &self.inputs[1])?);
            let bias = self.inputs.get(2).map(|bias| call.input::<T>("bias", bias)).transpose()?;
            let targets = call.input::<I>("targets", &self.targets)?;
            let [dx, dweight, dbias] = gradients.each_mut().map(|gradient| call.optional_output(gradient));
            let [mut dx, mut dweight, mut dbias] = [dx?, dweight?, dbias?];
            let wanted = dx.iter_mut().fold(LinearGradientsMut::new(), LinearGradientsMut::dx);
            let wanted = dweight.iter_mut().fold(wanted, LinearGradientsMut::dweight);
            let wanted = dbias.iter_mut().fold(wanted, LinearGradientsMut::dbias);

            let scale = if dsum.is_some() { 1. } else { (self.targets.elem_count().max(1) as f64).recip() };
            let op = bias.iter().try_fold(self.loss.gradient_scale(scale).linear(), |op, bias| {
                bias.view().map(|bias| op.bias(bias))
            })?;
            let (x, weight, targets) = (x.view()?, weight.view()?, targets.view()?);
            Ok(match pass {
                Pass::Forward { sum, .. } => {
                    op.forward_backward_into(
                        call.stream,
                        x,
                        weight,
                        targets,
                        &mut call.output(sum)?,
                        wanted,
                    )?;
                    // Only a wait on this stream reports a target out of range, and candle's waits go past it.
                    call.stream.synchronize()
                }
                Pass::Backward { dsum } => op.backward_into(
                    call.stream,
                    call.input("dloss", dsum)?.view()?,
                    x,
                    weight,
                    targets,
                    wanted,
                ),
            }?)
        })?;
        Ok(gradients.map(|gradient| gradient.map(Output::finish)).into())
    }
}
