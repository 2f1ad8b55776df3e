//! The norm of many tensors together.

use super::stage::Stage;
use super::total;
use crate::ops::allocating;
use crate::tensor::RawView;
use crate::{Float, InPlace, Result, Stream, Tensor, View, ViewMut, sqrt_into};
use std::marker::PhantomData;
use warpsmith_kernels::reduce::Kind;

const OP: &str = "global_norm";

/// `sqrt(sum(x^2))` over all elements of some tensors, as a tensor of shape `[]` for [`AdamW::clip`](crate::AdamW::clip).
///
/// The tensors may differ in shape and type. `R` is the type that the squares are summed in, as by
/// [`sum`](crate::sum): f32, or f64 for f64 tensors. Each tensor takes a launch, and is read once.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let dweight = stream.upload(&[bf16::from_f32(2.0); 4], [2, 2])?;
/// let dbias = stream.upload(&[3.0f32], [1])?;
/// let norm = GlobalNorm::new().include(&dweight).include(&dbias).forward(&stream)?;
/// assert_eq!(stream.download(&norm)?, [5.0]);
///
/// let norm = GlobalNorm::from_iter([&dbias; 4]).forward(&stream)?;
/// assert_eq!(stream.download(&norm)?, [6.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct GlobalNorm<'a, R = f32> {
    tensors: Vec<RawView<'a>>,
    real: PhantomData<R>,
}

impl<R: Float> Default for GlobalNorm<'_, R> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a, R: Float> GlobalNorm<'a, R> {
    /// Of no tensor yet, which gives 0.
    pub fn new() -> Self {
        Self { tensors: Vec::new(), real: PhantomData }
    }

    /// Of `x` as well.
    pub fn include<T: Float<Accumulator = R>>(mut self, x: impl Into<View<'a, T>>) -> Self {
        self.tensors.push(x.into().raw);
        self
    }

    /// The norm, as a new tensor.
    pub fn forward(&self, stream: &Stream) -> Result<Tensor<R>> {
        allocating(stream, OP, &[], |norm| self.forward_into(stream, norm))
    }

    /// Writes the norm into `norm`.
    pub fn forward_into<'x>(&self, stream: &Stream, norm: impl Into<ViewMut<'x, R>>) -> Result<()> {
        let norm = norm.into();
        sum_of_squares(stream, &self.tensors, norm.raw)?;
        sqrt_into(stream, InPlace, norm)
    }
}

impl<'a, R: Float, T: Float<Accumulator = R>> FromIterator<View<'a, T>> for GlobalNorm<'a, R> {
    fn from_iter<I: IntoIterator<Item = View<'a, T>>>(views: I) -> Self {
        views.into_iter().fold(Self::new(), Self::include)
    }
}

impl<'a, R: Float, T: Float<Accumulator = R>> FromIterator<&'a Tensor<T>> for GlobalNorm<'a, R> {
    fn from_iter<I: IntoIterator<Item = &'a Tensor<T>>>(tensors: I) -> Self {
        tensors.into_iter().map(Tensor::view).collect()
    }
}

/// Each tensor leaves its partial sums in one vector, which is then summed.
fn sum_of_squares(stream: &Stream, tensors: &[RawView], sum: RawView) -> Result<()> {
    stream.call(OP, |call| {
        let sum = call.output("norm", sum)?;
        call.expect_shape(&sum, &[])?;
        if sum.dtype != sum.dtype.real() {
            return Err(call.invalid(sum.name, "f32 or f64", sum.dtype));
        }
        let mut stages = Vec::with_capacity(tensors.len());
        for &x in tensors {
            let x = call.input("x", x)?;
            stages.push(Stage::first(call, Kind::Squares, 1.0, &x, 0..x.rank())?);
        }
        let partials = call.scratch(sum.dtype, &[stages.iter().map(|stage| stage.parts(call)).sum()])?;
        let mut written = 0;
        for stage in stages {
            stage.write_parts(call, &partials.with(partials.layout.slice(0, written..)?))?;
            written += stage.parts(call);
        }
        total(call, &partials, 1.0, &sum)
    })
}
