//! The gradients of a linear layer, which a convolution is too.

use crate::{Float, Gradient, Tensor};
use std::marker::PhantomData;
use warpsmith_runtime::kit::RawGradient;

/// The gradients of the inputs of a convolution, of a grouped product, or of the layer in a fused loss. That of a residual is `dy` itself.
#[derive(Debug)]
#[non_exhaustive]
pub struct LinearGradients<T> {
    /// That of `x`.
    pub dx: Tensor<T>,
    /// That of the weight.
    pub dweight: Tensor<T>,
    /// That of the bias, if there is one.
    pub dbias: Option<Tensor<T>>,
}

/// Which of the [`LinearGradients`] to work out, and where each goes.
#[derive(Debug)]
#[must_use]
pub struct LinearGradientsMut<'a, T> {
    pub(crate) dx: Option<RawGradient<'a>>,
    pub(crate) dweight: Option<RawGradient<'a>>,
    pub(crate) dbias: Option<RawGradient<'a>>,
    element: PhantomData<&'a mut T>,
}

impl<T: Float> LinearGradients<T> {
    pub(crate) fn all(&mut self) -> LinearGradientsMut<'_, T> {
        let both = LinearGradientsMut::new().dx(&mut self.dx).dweight(&mut self.dweight);
        self.dbias.iter_mut().fold(both, LinearGradientsMut::dbias)
    }
}

impl<'a, T: Float> LinearGradientsMut<'a, T> {
    /// None of them.
    pub fn new() -> Self {
        Self { dx: None, dweight: None, dbias: None, element: PhantomData }
    }

    /// That of `x`.
    pub fn dx(self, dx: impl Into<Gradient<'a, T>>) -> Self {
        Self { dx: Some(dx.into().raw()), ..self }
    }

    /// That of the weight, which has its type or, if that is 16 bits wide, f32.
    pub fn dweight<W: Float>(self, dweight: impl Into<Gradient<'a, W>>) -> Self {
        Self { dweight: Some(dweight.into().raw()), ..self }
    }

    /// That of the bias, likewise.
    pub fn dbias<W: Float>(self, dbias: impl Into<Gradient<'a, W>>) -> Self {
        Self { dbias: Some(dbias.into().raw()), ..self }
    }
}

impl<T: Float> Default for LinearGradientsMut<'_, T> {
    fn default() -> Self {
        Self::new()
    }
}
