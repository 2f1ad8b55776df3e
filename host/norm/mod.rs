//! The norms. The builders of RMSNorm, LayerNorm and GroupNorm share every method but those that say what a row is.

mod batch;
mod embedding;
mod fold;
mod problem;
mod residual;
mod results;
mod split;

pub use batch::BatchNorm;
pub use embedding::EmbeddingNorm;
pub use residual::{ResidualNorm, ResidualNormOutput};
pub use results::{NormGradients, NormGradientsMut, NormStatistics};

use crate::{Float, Input, Result, Stream, Tensor, View, ViewMut};
use problem::{Kind, Spec};
use warpsmith_runtime::kit::allocating;

/// `y = x / sqrt(mean(x^2) + eps) * weight + bias`, over the last axis or axes.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let x = stream.upload(&[3.0f32, -3.0], [1, 2])?;
/// let gain = stream.upload(&[1.0f32, 2.0], [2])?;
/// let y = RmsNorm::new(0.0).weight(&gain).forward(&stream, &x)?;
/// assert_eq!(stream.download(&y)?, [1.0, -2.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RmsNorm<'a>(Spec<'a>);

/// `y = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`, over the last axis or axes, with the biased
/// variance.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let x = stream.upload(&[1.0f32, 3.0], [1, 2])?;
/// let bias = stream.upload(&[10.0f32, 10.0], [2])?;
/// let norm = LayerNorm::new(0.0).bias(&bias);
/// let (y, statistics) = norm.forward_saving(&stream, &x)?;
/// assert_eq!(stream.download(&y)?, [9.0, 11.0]);
///
/// let dy = stream.upload(&[0.5f32, 0.25], [1, 2])?;
/// let gradients = norm.backward(&stream, &dy, &x, &statistics)?;
/// assert_eq!(stream.download(&gradients.dbias.unwrap())?, [0.5, 0.25]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct LayerNorm<'a>(Spec<'a>);

/// [`LayerNorm`] over each group of channels of an `[N, C, ...]` tensor, with a weight and a bias for each channel.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let x = stream.upload(&[1.0f32, 3.0, 50.0, 10.0], [1, 4, 1])?;
/// let y = GroupNorm::new(2, 0.0).forward(&stream, &x)?;
/// assert_eq!(stream.download(&y)?, [-1.0, 1.0, 1.0, -1.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct GroupNorm<'a>(Spec<'a>);

impl RmsNorm<'_> {
    /// Over the last axis, with no weight and no bias. `eps` is finite and not negative.
    pub fn new(eps: f64) -> Self {
        Self(Spec::new(Kind::Rms { axes: 1 }, eps))
    }

    /// Normalises over the last `axes` axes.
    pub fn axes(self, axes: usize) -> Self {
        Self(Spec { kind: Kind::Rms { axes }, ..self.0 })
    }
}

impl LayerNorm<'_> {
    /// Over the last axis, with no weight and no bias. `eps` is finite and not negative.
    pub fn new(eps: f64) -> Self {
        Self(Spec::new(Kind::Layer { axes: 1 }, eps))
    }

    /// Normalises over the last `axes` axes.
    pub fn axes(self, axes: usize) -> Self {
        Self(Spec { kind: Kind::Layer { axes }, ..self.0 })
    }
}

impl GroupNorm<'_> {
    /// With no weight and no bias. `groups` divides the channels, and `eps` is finite and not negative.
    pub fn new(groups: usize, eps: f64) -> Self {
        Self(Spec::new(Kind::Group { groups, channels_last: false }, eps))
    }

    /// Takes tensors of shape `[N, ..., C]`, and sums them in the order in which they lie.
    ///
    /// A permuted view of such a tensor works without this too. But a view must give the bits of its dense copy, so it
    /// is transposed on its way in and out, which takes about twice as long.
    ///
    /// ```
    /// # use warpsmith::*;
    /// let stream = Device::cpu().stream()?;
    /// let x = stream.upload(&[1.0f32, 50.0, 3.0, 10.0], [1, 2, 2])?; // one sample of two pixels
    /// let y = GroupNorm::new(2, 0.0).channels_last().forward(&stream, &x)?;
    /// assert_eq!(stream.download(&y)?, [-1.0, 1.0, 1.0, -1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn channels_last(mut self) -> Self {
        if let Kind::Group { channels_last, .. } = &mut self.0.kind {
            *channels_last = true;
        }
        self
    }

    /// Applies SiLU to the result before it is rounded. The backward pass needs the same weight and bias.
    ///
    /// ```
    /// # use warpsmith::*;
    /// let stream = Device::cpu().stream()?;
    /// let (x, bias) = (stream.upload(&[1.0f32, 3.0], [1, 1, 2])?, stream.upload(&[1.0f32], [1])?);
    /// let y = stream.download(&GroupNorm::new(1, 0.0).bias(&bias).silu().forward(&stream, &x)?)?;
    /// assert!(y[0] == 0.0 && (y[1] - 1.7616).abs() < 1e-4);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn silu(self) -> Self {
        Self(Spec { has_silu: true, ..self.0 })
    }
}

macro_rules! norm_methods {
    ($($norm:ident),*) => {$(
        impl<'a> $norm<'a> {
            /// Scales the result. `weight` is flat or has the shape of the axes that it spans, and has the
            /// activations' type or, if that is 16 bits wide, f32.
            pub fn weight<W: Float>(self, weight: impl Into<View<'a, W>>) -> Self {
                Self(Spec { weight: Some(weight.into().raw()), ..self.0 })
            }

            /// Shifts the result. `bias` has a shape and a type as a [`weight`](Self::weight) has.
            pub fn bias<W: Float>(self, bias: impl Into<View<'a, W>>) -> Self {
                Self(Spec { bias: Some(bias.into().raw()), ..self.0 })
            }

            /// The result, as a new tensor.
            pub fn forward<'x, T: Float>(&self, stream: &Stream, x: impl Into<View<'x, T>>) -> Result<Tensor<T>> {
                let x = x.into();
                allocating(stream, self.0.kind.op(), x.shape(), |y| self.forward_into(stream, x, y))
            }

            /// Writes the result into `y`.
            pub fn forward_into<'x, T: Float>(
                &self,
                stream: &Stream,
                x: impl Into<Input<'x, T>>,
                y: impl Into<ViewMut<'x, T>>,
            ) -> Result<()> {
                self.0.forward(stream, x.into().raw(), y.into().raw(), None)
            }

            /// The result, and the statistics that the backward pass needs.
            pub fn forward_saving<'x, T: Float>(
                &self,
                stream: &Stream,
                x: impl Into<View<'x, T>>,
            ) -> Result<(Tensor<T>, NormStatistics<T>)> {
                let (x, op) = (x.into(), self.0.kind.op());
                let mut statistics = NormStatistics::allocate(stream, op, self.0.kind, x.shape())?;
                let y = allocating(stream, op, x.shape(), |y| self.forward_saving_into(stream, x, y, &mut statistics))?;
                Ok((y, statistics))
            }

            /// Writes the result into `y`, and its statistics into `statistics`.
            pub fn forward_saving_into<'x, T: Float>(
                &self,
                stream: &Stream,
                x: impl Into<Input<'x, T>>,
                y: impl Into<ViewMut<'x, T>>,
                statistics: &mut NormStatistics<T>,
            ) -> Result<()> {
                self.0.forward(stream, x.into().raw(), y.into().raw(), Some(statistics.raw_mut()))
            }

            /// The gradients of `x`, and of the weight and the bias where this norm has them. All have the
            /// activations' type; [`backward_into`](Self::backward_into) can give f32.
            pub fn backward<'x, T: Float>(
                &self,
                stream: &Stream,
                dy: impl Into<View<'x, T>>,
                x: impl Into<View<'x, T>>,
                statistics: &NormStatistics<T>,
            ) -> Result<NormGradients<T>> {
                let (dy, x) = (dy.into(), x.into());
                let mut gradients = NormGradients::allocate(stream, self.0.kind.backward_op(), [self.0.weight, self.0.bias], x.shape())?;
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
                self.0.backward(stream, dy.into().raw(), x.into().raw(), statistics.raw(), gradients.raw)
            }
        }
    )*};
}
norm_methods!(RmsNorm, LayerNorm, GroupNorm);
