//! Both passes of a convolution.

use crate::bridge::{Float, Output, call, with_float};
use candle_core::{Error, Result, Tensor};
use warpsmith::{Conv, LinearGradientsMut};

const OP: &str = "conv";

/// One along `D` axes, with its inputs.
#[derive(Clone)]
pub struct Convolution<const D: usize> {
    pub op: Conv<'static, D>,
    pub x: Tensor,
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

impl<const D: usize> Convolution<D> {
    pub fn apply(&self) -> Result<Tensor> {
        with_float!(OP, "x", self.x, |T| self.forward::<T>())
    }

    fn forward<T: Float>(&self) -> Result<Tensor> {
        let inputs: Vec<_> = [&self.x, &self.weight].into_iter().chain(&self.bias).collect();
        let shape = self.op.output_shape(self.x.dims(), self.weight.dims()).map_err(Error::wrap)?;
        let mut y = Output::<T>::new(OP, self.x.device(), &shape)?;
        call(OP, &inputs, |call| {
            let (x, weight) = (call.input::<T>("x", &self.x)?, call.input("weight", &self.weight)?);
            let bias = self.bias.as_ref().map(|bias| call.input::<T>("bias", bias)).transpose()?;
            let op = bias.iter().try_fold(self.op, |op, bias| bias.view().map(|bias| op.bias(bias)))?;
            Ok(op.forward_into(call.stream, x.view()?, weight.view()?, &mut call.output(&mut y)?)?)
        })?;
        let convolution = self.clone();
        y.track(OP, &inputs, move |_, dy| convolution.backward::<T>(dy))
    }

    fn backward<T: Float>(&self, dy: &Tensor) -> Result<Vec<Option<Tensor>>> {
        let gradient_of = |input| Output::<T>::gradient_of(OP, input);
        let (mut dx, mut dweight) = (gradient_of(&self.x)?, gradient_of(&self.weight)?);
        let mut dbias = self.bias.as_ref().map_or(Ok(None), gradient_of)?;
        call(OP, &[dy, &self.x, &self.weight], |call| {
            let (dy, x, weight) =
                (call.input("dy", dy)?, call.input("x", &self.x)?, call.input("weight", &self.weight)?);
            let (mut dx, mut dweight) = (call.optional_output(&mut dx)?, call.optional_output(&mut dweight)?);
            let mut dbias = call.optional_output(&mut dbias)?;
            let wanted = dx.iter_mut().fold(LinearGradientsMut::new(), LinearGradientsMut::dx);
            let wanted = dweight.iter_mut().fold(wanted, LinearGradientsMut::dweight);
            let wanted = dbias.iter_mut().fold(wanted, LinearGradientsMut::dbias);
            Ok(self.op.backward_into(call.stream, dy.view()?, x.view()?, weight.view()?, wanted)?)
        })?;
        Ok(Vec::from([dx, dweight, dbias].map(|gradient| gradient.map(Output::finish))))
    }
}
