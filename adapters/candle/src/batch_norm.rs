//! Stands in for `candle_nn::batch_norm`. It loads the same parameters, by the same names.

use crate::bridge::{Float, Output, call, invalid, with_float};
use candle_core::{DType, ModuleT, Result, Tensor, Var};
use candle_nn::VarBuilder;
use warpsmith::{NormGradientsMut, NormStatistics, bf16, f16};

pub use candle_nn::BatchNormConfig;

const OP: &str = "batch_norm";

/// Normalises each channel of an `[N, C, ...]`: in training by the batch's statistics, and otherwise by the running ones.
///
/// Its vectors have the type of the input or, if that is 16 bits wide, they may all be f32.
///
/// ```
/// # use candle_core::{DType, Device, ModuleT, Tensor};
/// # use candle_nn::{VarBuilder, VarMap};
/// let parameters = VarMap::new();
/// let layer = warpsmith_candle::batch_norm(1, 0., VarBuilder::from_varmap(&parameters, DType::F32, &Device::Cpu))?;
/// let ys = layer.forward_t(&Tensor::new(&[[9f32], [11.]], &Device::Cpu)?, true)?;
/// assert_eq!(ys.to_vec2::<f32>()?, [[-1.], [1.]]);
/// assert_eq!(layer.running_mean().to_vec1::<f32>()?, [1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct BatchNorm(pub(crate) candle_nn::BatchNorm);

impl BatchNorm {
    /// With a weight and a bias, and a momentum of 0.1.
    pub fn new(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new(num_features, running_mean, running_var, weight, bias, eps).map(Self)
    }

    /// With neither.
    pub fn new_no_bias(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new_no_bias(num_features, running_mean, running_var, eps).map(Self)
    }

    /// As [`new`](Self::new), with this `momentum`.
    pub fn new_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new_with_momentum(
            num_features,
            running_mean,
            running_var,
            weight,
            bias,
            eps,
            momentum,
        )
        .map(Self)
    }

    /// As [`new_no_bias`](Self::new_no_bias), with this `momentum`.
    pub fn new_no_bias_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new_no_bias_with_momentum(
            num_features,
            running_mean,
            running_var,
            eps,
            momentum,
        )
        .map(Self)
    }

    /// The mean that inference uses.
    pub fn running_mean(&self) -> &Tensor {
        self.0.running_mean()
    }

    /// The variance that inference uses.
    pub fn running_var(&self) -> &Tensor {
        self.0.running_var()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    /// What scales and shifts the result, if anything does.
    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.0.weight_and_bias()
    }

    /// How far each batch moves the running statistics.
    pub fn momentum(&self) -> f64 {
        self.0.momentum()
    }

    /// Normalises by the batch's statistics, and updates the running ones.
    pub fn forward_train(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_t(x, true)
    }

    fn inputs<'a>(&'a self, x: &'a Tensor) -> Vec<&'a Tensor> {
        [x].into_iter().chain(self.weight_and_bias().into_iter().flat_map(<[_; 2]>::from)).collect()
    }

    fn forward<T: Float, W: Float>(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let (inputs, running) = (self.inputs(x), [self.running_mean(), self.running_var()]);
        let statistic = || Output::<T::Accumulator>::like(OP, running[0]);
        let (mut y, mut mean, mut rstd) = (Output::<T>::like(OP, x)?, statistic()?, statistic()?);
        let updated = || train.then(|| Output::<W>::like(OP, running[0])).transpose();
        let (mut new_mean, mut new_variance) = (updated()?, updated()?);
        call(OP, &[&inputs[..], &running].concat(), |call| {
            let old = [call.input::<W>("running_mean", running[0])?, call.input("running_var", running[1])?];
            let mut new = call.optional_output(&mut new_mean)?.zip(call.optional_output(&mut new_variance)?);
            let affine = inputs[1..]
                .iter()
                .zip(["weight", "bias"])
                .map(|(vector, name)| call.input::<W>(name, vector));
            let affine = affine.collect::<std::result::Result<Vec<_>, _>>()?;
            let mut norm = match &mut new {
                Some((mean, variance)) => {
                    warpsmith::copy_into(call.stream, old[0].view()?, &mut *mean)?;
                    warpsmith::copy_into(call.stream, old[1].view()?, &mut *variance)?;
                    warpsmith::BatchNorm::training(self.eps()).running(self.momentum(), mean, variance)
                }
                None => warpsmith::BatchNorm::inference(self.eps(), old[0].view()?, old[1].view()?),
            };
            if let [weight, bias] = &affine[..] {
                norm = norm.weight(weight.view()?).bias(bias.view()?);
            }
            let (x, mut y) = (call.input("x", x)?, call.output(&mut y)?);
            let mut statistics = NormStatistics::new(Some(call.output(&mut mean)?), call.output(&mut rstd)?);
            Ok(norm.forward_saving_into(call.stream, x.view()?, &mut y, &mut statistics)?)
        })?;
        for (variable, new) in running.into_iter().zip([new_mean, new_variance]) {
            // The tensor is a variable already, so this is the layer's own.
            new.map_or(Ok(()), |new| Var::from_tensor(variable)?.set(&new.finish()))?;
        }
        let (layer, kept, saved) = (self.clone(), x.clone(), [mean.finish(), rstd.finish()]);
        y.track(OP, &inputs, move |_, dy| layer.backward::<T, W>(dy, &kept, &saved, train))
    }

    fn backward<T: Float, W: Float>(
        &self,
        dy: &Tensor,
        x: &Tensor,
        [mean, rstd]: &[Tensor; 2],
        train: bool,
    ) -> Result<Vec<Option<Tensor>>> {
        let inputs = self.inputs(x);
        let gradient_of =
            |index: usize| inputs.get(index).map_or(Ok(None), |input| Output::<W>::gradient_of(OP, input));
        let (mut dx, mut dweight, mut dbias) =
            (Output::<T>::gradient_of(OP, x)?, gradient_of(1)?, gradient_of(2)?);
        call(OP, &[&inputs[..], &[dy, mean, rstd]].concat(), |call| {
            let statistics =
                NormStatistics::<T>::new(Some(call.saved("mean", mean)?), call.saved("rstd", rstd)?);
            let weight = inputs.get(1).map(|weight| call.input::<W>("weight", weight)).transpose()?;
            let norm = match train {
                true => warpsmith::BatchNorm::training(self.eps()),
                // The backward pass reads the saved statistics, and not these.
                false => warpsmith::BatchNorm::inference(self.eps(), &statistics.rstd, &statistics.rstd),
            };
            let norm = weight
                .iter()
                .try_fold(norm, |norm, weight| weight.view().map(|weight| norm.weight(weight)))?;
            let (dy, x, mut dx) =
                (call.input("dy", dy)?, call.input("x", x)?, call.optional_output(&mut dx)?);
            let (mut dweight, mut dbias) =
                (call.optional_output(&mut dweight)?, call.optional_output(&mut dbias)?);
            let wanted = dx.iter_mut().fold(NormGradientsMut::new(), NormGradientsMut::dx);
            let wanted = dweight.iter_mut().fold(wanted, NormGradientsMut::dweight);
            let wanted = dbias.iter_mut().fold(wanted, NormGradientsMut::dbias);
            Ok(norm.backward_into(call.stream, dy.view()?, x.view()?, &statistics, wanted)?)
        })?;
        Ok(vec![dx.map(Output::finish), dweight.map(Output::finish), dbias.map(Output::finish)])
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        match (x.dtype(), self.running_mean().dtype()) {
            (DType::F16, DType::F32) => self.forward::<f16, f32>(x, train),
            (DType::BF16, DType::F32) => self.forward::<bf16, f32>(x, train),
            _ => with_float!(OP, "x", x, |T| self.forward::<T, T>(x, train)),
        }
    }
}

/// A [`BatchNorm`] of so many channels, with the vectors of `vb`. `config` may be just the eps, and must remove the mean.
pub fn batch_norm<C: Into<BatchNormConfig>>(
    num_features: usize,
    config: C,
    vb: VarBuilder,
) -> Result<BatchNorm> {
    match config.into() {
        config if config.remove_mean => candle_nn::batch_norm(num_features, config, vb).map(BatchNorm),
        _ => Err(invalid(OP, "remove_mean", "true", false)),
    }
}
