//! What norms give besides their output: statistics and gradients.

use super::problem::Kind;
use crate::{Float, Gradient, Result, Stream, Tensor};
use std::marker::PhantomData;
use warpsmith_runtime::kit::{RawGradient, RawView};

/// What a norm's forward pass saves for activations of type `T`: one value for each row, in f32 (f64 for f64).
///
/// Both have the shape of the axes that are not normalised, which for GroupNorm is `[N, groups]`, and for BatchNorm `[C]`.
#[derive(Debug)]
#[non_exhaustive]
pub struct NormStatistics<T: Float> {
    /// The mean. RMSNorm has none.
    pub mean: Option<Tensor<T::Accumulator>>,
    /// `1 / sqrt(variance + eps)`.
    pub rstd: Tensor<T::Accumulator>,
}

#[derive(Clone, Copy)]
pub(super) struct RawStatistics<'a> {
    pub mean: Option<RawView<'a>>,
    pub rstd: RawView<'a>,
}

impl<T: Float> NormStatistics<T> {
    /// Statistics in tensors of the caller's.
    pub fn new(mean: Option<Tensor<T::Accumulator>>, rstd: Tensor<T::Accumulator>) -> Self {
        Self { mean, rstd }
    }

    pub(super) fn allocate(stream: &Stream, op: &'static str, kind: Kind, x: &[usize]) -> Result<Self> {
        let shape = kind.sizes(op, x)?.statistics;
        let mean = kind.is_centred().then(|| stream.allocate(op, &shape)).transpose()?;
        Ok(Self { mean, rstd: stream.allocate(op, &shape)? })
    }

    pub(super) fn raw(&self) -> RawStatistics<'_> {
        RawStatistics { mean: self.mean.as_ref().map(|mean| mean.view().raw()), rstd: self.rstd.view().raw() }
    }

    pub(super) fn raw_mut(&mut self) -> RawStatistics<'_> {
        RawStatistics { mean: self.mean.as_mut().map(RawView::from), rstd: (&mut self.rstd).into() }
    }
}

/// The gradients of a norm's inputs.
#[derive(Debug)]
#[non_exhaustive]
pub struct NormGradients<T> {
    /// That of `x`.
    pub dx: Tensor<T>,
    /// That of the residual, if the norm adds one.
    pub dresidual: Option<Tensor<T>>,
    /// That of the weight, if there is one.
    pub dweight: Option<Tensor<T>>,
    /// That of the bias, if there is one.
    pub dbias: Option<Tensor<T>>,
}

impl<T: Float> NormGradients<T> {
    pub(super) fn allocate(
        stream: &Stream,
        op: &'static str,
        [weight, bias]: [Option<RawView>; 2],
        x: &[usize],
    ) -> Result<Self> {
        let like = |parameter: Option<RawView>| {
            parameter.map(|view| stream.allocate(op, &view.layout().shape)).transpose()
        };
        Ok(Self { dx: stream.allocate(op, x)?, dresidual: None, dweight: like(weight)?, dbias: like(bias)? })
    }

    pub(super) fn targets(&mut self) -> NormGradientsMut<'_, T> {
        let optional = [&mut self.dresidual, &mut self.dweight, &mut self.dbias];
        let [dresidual, dweight, dbias] =
            optional.map(|tensor| tensor.as_mut().map(|tensor| Gradient::from(tensor).raw()));
        let dx = Some(Gradient::from(&mut self.dx).raw());
        NormGradientsMut { raw: RawGradients { dx, dresidual, dweight, dbias }, element: PhantomData }
    }
}

/// Which of a norm's gradients to work out, and where each goes.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let ones = stream.upload(&[bf16::ONE; 6], [3, 2])?;
/// let norm = LayerNorm::new(1e-5);
/// let (_, statistics) = norm.forward_saving(&stream, &ones)?;
///
/// let mut dbias = stream.upload(&[0.5f32; 2], [2])?;
/// let gradients = NormGradientsMut::new().dbias(Accumulate(&mut dbias));
/// norm.backward_into(&stream, &ones, &ones, &statistics, gradients)?;
/// assert_eq!(stream.download(&dbias)?, [3.5, 3.5]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct NormGradientsMut<'a, T> {
    pub(super) raw: RawGradients<'a>,
    element: PhantomData<&'a mut T>,
}

#[derive(Debug, Default)]
pub(super) struct RawGradients<'a> {
    pub dx: Option<RawGradient<'a>>,
    pub dresidual: Option<RawGradient<'a>>,
    pub dweight: Option<RawGradient<'a>>,
    pub dbias: Option<RawGradient<'a>>,
}

impl<'a, T: Float> NormGradientsMut<'a, T> {
    /// None of them.
    pub fn new() -> Self {
        Self { raw: RawGradients::default(), element: PhantomData }
    }

    /// That of `x`.
    pub fn dx(mut self, dx: impl Into<Gradient<'a, T>>) -> Self {
        self.raw.dx = Some(dx.into().raw());
        self
    }

    /// That of the residual, for a norm that adds one.
    pub fn dresidual(mut self, dresidual: impl Into<Gradient<'a, T>>) -> Self {
        self.raw.dresidual = Some(dresidual.into().raw());
        self
    }

    /// That of the weight, with a shape and a type that a weight can have.
    pub fn dweight<W: Float>(mut self, dweight: impl Into<Gradient<'a, W>>) -> Self {
        self.raw.dweight = Some(dweight.into().raw());
        self
    }

    /// That of the bias, likewise.
    pub fn dbias<W: Float>(mut self, dbias: impl Into<Gradient<'a, W>>) -> Self {
        self.raw.dbias = Some(dbias.into().raw());
        self
    }
}

impl<T: Float> Default for NormGradientsMut<'_, T> {
    fn default() -> Self {
        Self::new()
    }
}
