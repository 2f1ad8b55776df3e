//! The AdamW optimiser.

mod tensors;

pub use tensors::AdamWTensors;

use crate::{DType, Float, Result, Stream, View, ViewMut};
use tensors::Views;
use warpsmith_blocks::real::Scalar;
use warpsmith_kernels::adamw::{Beta, Setting, Settings};
use warpsmith_runtime::kit::{Call, RawView};
use warpsmith_simt::Global;

const OP: &str = "adamw";

/// Adam with decoupled weight decay, in one pass over each tensor:
///
/// ```text
/// m = beta1 * m + (1 - beta1) * gradient
/// v = beta2 * v + (1 - beta2) * gradient^2
/// weights = weights * (1 - rate * weight_decay) - rate * m / (1 - beta1^step) / (sqrt(v / (1 - beta2^step)) + eps)
/// ```
///
/// All operands have one shape. The weights and the moments are f32 beside an f32 or 16-bit gradient, and f64
/// beside an f64 one. The moments start as zeros. The builder has no state: the caller counts the steps.
///
/// What changes from step to step can live on the device, so that a graph can be replayed:
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let gradient = stream.upload(&[30.0f32, -40.0], [2])?;
/// let (mut weights, mut m, mut v) = (stream.zeros([2])?, stream.zeros([2])?, stream.zeros([2])?);
/// let mut rounded = stream.zeros::<bf16>([2])?;
/// let (mut rate, mut step) = (stream.zeros::<f32>([])?, stream.zeros::<f32>([])?);
///
/// let (graph, ()) = stream.capture(|| {
///     add_scalar_into(&stream, InPlace, 1.0, &mut step)?;
///     let norm = GlobalNorm::new().include(&gradient).forward(&stream)?;
///     let adamw = AdamW::new().weight_decay(0.0).rate_from(&rate).step_from(&step).clip(&norm, 1.0);
///     adamw.update_rounding(&stream, &gradient, &mut weights, &mut m, &mut v, &mut rounded)
/// })?;
/// for next in [0.5, 0.25] {
///     stream.upload_into(&[next], &mut rate)?;
///     graph.replay(&stream)?;
/// }
/// assert_eq!(stream.download(&rounded)?, [-0.75, 0.75].map(bf16::from_f32));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AdamW<'a> {
    rate: Source<'a>,
    step: Source<'a>,
    betas: [f64; 2],
    eps: f64,
    weight_decay: f64,
    gradient_scale: f64,
    norm: Source<'a>,
    max_norm: f64,
}

/// Where a number comes from.
#[derive(Clone, Copy, Debug)]
enum Source<'a> {
    Given(f64),
    Device(RawView<'a>),
}

impl Default for AdamW<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a> AdamW<'a> {
    /// The first step, with PyTorch's defaults: a rate of 0.001, betas of 0.9 and 0.999, an `eps` of 1e-8, a weight
    /// decay of 0.01, and no clipping.
    pub fn new() -> Self {
        Self {
            rate: Source::Given(1e-3),
            step: Source::Given(1.0),
            betas: [0.9, 0.999],
            eps: 1e-8,
            weight_decay: 0.01,
            gradient_scale: 1.0,
            norm: Source::Given(0.0),
            max_norm: f64::INFINITY,
        }
    }

    /// The learning rate, which is finite and not negative.
    pub fn rate(self, rate: f64) -> Self {
        Self { rate: Source::Given(rate), ..self }
    }

    /// Reads the learning rate from one element of the weights' type, when the update runs.
    pub fn rate_from<R: Float>(self, rate: impl Into<View<'a, R>>) -> Self {
        Self { rate: Source::Device(rate.into().raw()), ..self }
    }

    /// Which update this is, counted from 1.
    pub fn step(self, step: u64) -> Self {
        Self { step: Source::Given(step as f64), ..self }
    }

    /// Reads the step from one element of the weights' type, when the update runs. Less than 1 counts as 1.
    pub fn step_from<R: Float>(self, step: impl Into<View<'a, R>>) -> Self {
        Self { step: Source::Device(step.into().raw()), ..self }
    }

    /// How much of each moment a step keeps: at least 0, and less than 1.
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self { betas: [beta1, beta2], ..self }
    }

    /// What is added to the denominator. It is finite and not negative.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// The weight decay, which is finite and not negative.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Multiplies the gradient, and the norm that [`clip`](Self::clip) is given, by `scale` as they are read. It is
    /// finite and not negative. This undoes [`CrossEntropy::gradient_scale`](crate::CrossEntropy::gradient_scale).
    pub fn gradient_scale(self, scale: f64) -> Self {
        Self { gradient_scale: scale, ..self }
    }

    /// Multiplies the gradient by `min(1, max_norm / (norm + 1e-6))` as it is read. `norm` is one element of the
    /// weights' type: the [`GlobalNorm`](crate::GlobalNorm) of all gradients. `max_norm` is not negative.
    ///
    /// A norm that is not finite, as after an overflow in f16, skips the update: the weights and the moments stay as
    /// they are. A `max_norm` of infinity gives that guard alone. Without a norm, such a gradient gives NaN.
    pub fn clip<R: Float>(self, norm: impl Into<View<'a, R>>, max_norm: f64) -> Self {
        Self { norm: Source::Device(norm.into().raw()), max_norm, ..self }
    }

    /// Updates the `weights` and their moments `m` and `v`.
    pub fn update<'x, G: Float>(
        &self,
        stream: &Stream,
        gradient: impl Into<View<'x, G>>,
        weights: impl Into<ViewMut<'x, G::Accumulator>>,
        m: impl Into<ViewMut<'x, G::Accumulator>>,
        v: impl Into<ViewMut<'x, G::Accumulator>>,
    ) -> Result<()> {
        self.run(stream, gradient.into().raw(), [weights.into().raw(), m.into().raw(), v.into().raw()], None)
    }

    /// As [`update`](Self::update), and in the same pass rounds the new weights into `rounded`: f16 or bf16.
    pub fn update_rounding<'x, G: Float<Accumulator = f32>, T: Float>(
        &self,
        stream: &Stream,
        gradient: impl Into<View<'x, G>>,
        weights: impl Into<ViewMut<'x, f32>>,
        m: impl Into<ViewMut<'x, f32>>,
        v: impl Into<ViewMut<'x, f32>>,
        rounded: impl Into<ViewMut<'x, T>>,
    ) -> Result<()> {
        let state = [weights.into().raw(), m.into().raw(), v.into().raw()];
        self.run(stream, gradient.into().raw(), state, Some(rounded.into().raw()))
    }

    /// Updates all `tensors`, to the same bits as one by one.
    ///
    /// That takes one launch for each 512 with one type of gradient. A tensor takes its own unless its operands have the
    /// same strides, and no gaps.
    ///
    /// ```
    /// # use warpsmith::*;
    /// let stream = Device::cpu().stream()?;
    /// let gradients = [stream.upload(&[3.0f32, -1.0], [2])?, stream.upload(&[-2.0f32], [1, 1])?];
    /// let mut states = Vec::new();
    /// for shape in gradients.iter().map(Tensor::shape) {
    ///     states.push([stream.zeros(shape)?, stream.zeros(shape)?, stream.zeros(shape)?]);
    /// }
    /// let mut tensors = AdamWTensors::new();
    /// for (gradient, [weights, m, v]) in gradients.iter().zip(&mut states) {
    ///     tensors = tensors.include(gradient, weights, m, v);
    /// }
    /// AdamW::new().rate(0.5).update_all(&stream, tensors)?;
    /// assert!((stream.download(&states[1][0])?[0] - 0.5).abs() < 1e-6);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn update_all<R: Float>(&self, stream: &Stream, tensors: AdamWTensors<'_, R>) -> Result<()> {
        stream.call(OP, |call| {
            let settings = self.settings(call, R::DTYPE.real())?;
            tensors.launch(call, settings)
        })
    }

    fn run(
        &self,
        stream: &Stream,
        gradient: RawView,
        state: [RawView; 3],
        rounded: Option<RawView>,
    ) -> Result<()> {
        stream.call(OP, |call| {
            let update = Views { gradient, state, rounded }.register(call)?;
            let settings = self.settings(call, update.state[0].dtype)?;
            update.launch(call, settings)
        })
    }

    fn settings(&self, call: &mut Call, real: DType) -> Result<Settings> {
        let scalar = |call: &Call, name, value: f64| {
            let scalar = Scalar::new(value);
            let is_finite =
                if real == DType::F32 { scalar.get::<f32>().is_finite() } else { value.is_finite() };
            let refusal = || call.invalid(name, "a finite number that is not negative", value);
            (is_finite && value >= 0.0).then_some(scalar).ok_or_else(refusal)
        };
        let beta = |call: &Call, name, beta: f64| {
            let [kept, replaced, half_rate] = [beta, 1.0 - beta, -beta.ln() / 2.0].map(Scalar::new);
            let refusal = || call.invalid(name, "a number in 0..1", beta);
            (0.0..1.0).contains(&beta).then_some(Beta { kept, replaced, half_rate }).ok_or_else(refusal)
        };
        let setting = |call: &mut Call, name, source| match source {
            Source::Given(value) => {
                Ok(Setting { given: scalar(call, name, value)?, on_device: Global::NULL })
            }
            Source::Device(view) => match call.input(name, view)? {
                one if one.dtype != real => Err(call.invalid(name, real, one.dtype)),
                one if one.len() != 1 => Err(call.invalid(name, "one element", one.shape())),
                one => Ok(Setting { given: Scalar::new(0.0), on_device: one.pointer() }),
            },
        };
        if matches!(self.step, Source::Given(0.0)) {
            return Err(call.invalid("step", "a count that starts at 1", 0));
        }
        if self.max_norm.is_nan() || self.max_norm < 0.0 {
            return Err(call.invalid("max_norm", "a number that is not negative", self.max_norm));
        }
        Ok(Settings {
            rate: setting(call, "rate", self.rate)?,
            step: setting(call, "step", self.step)?,
            betas: [beta(call, "beta1", self.betas[0])?, beta(call, "beta2", self.betas[1])?],
            // The reciprocal would take a subnormal `eps` for 0.
            eps: match scalar(call, "eps", self.eps)? {
                _ if real == DType::F32 && self.eps > 0.0 => {
                    Scalar::new(self.eps.max(f32::MIN_POSITIVE.into()))
                }
                eps => eps,
            },
            decay: scalar(call, "weight_decay", self.weight_decay)?,
            gradient_scale: scalar(call, "gradient_scale", self.gradient_scale)?,
            norm: setting(call, "norm", self.norm)?,
            max_norm: Scalar::new(self.max_norm),
        })
    }
}
