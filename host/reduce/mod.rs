//! Sums, means, maxima and minima.

mod global_norm;
mod short;
mod stage;
mod teams;

pub use global_norm::GlobalNorm;

use crate::{DType, Element, Float, Gradient, Id, Result, Stream, Tensor, View, ViewMut};
use stage::Stage;
use warpsmith_kernels::reduce::Kind;
use warpsmith_runtime::kit::{Dims, Layout, RawGradient, RawView, allocating};

/// Declares both forms of a reduction that gives floats.
macro_rules! reductions {
    ($($(#[$doc:meta])* $name:ident, $into:ident = $reduction:ident into $output:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name<'a, T: Float>(
            stream: &Stream,
            x: impl Into<View<'a, T>>,
            axis: impl Into<Option<usize>>,
        ) -> Result<Tensor<T>> {
            Reduction::$reduction.allocating(stream, x.into().raw(), axis.into())
        }

        #[doc = concat!("Writes [`", stringify!($name), "`] into `y`, which may be f32 beside a 16-bit `x`.")]
        pub fn $into<'a, T: Float, U: Float>(
            stream: &Stream,
            x: impl Into<View<'a, T>>,
            axis: impl Into<Option<usize>>,
            y: impl Into<$output<'a, U>>,
        ) -> Result<()> {
            Reduction::$reduction.run(stream, x.into().raw(), axis.into(), y.into().raw().into())
        }
    )*};
}

reductions! {
    /// The sum along `axis`, which is dropped from the shape, or with `None` the sum of everything.
    ///
    /// Short chains of terms are added in f32 (f64 for f64) and then combined in a tree, so the error grows
    /// with the logarithm of their number. The result is rounded once. A sum of nothing is 0.
    ///
    /// The order of the terms depends on the shape and the device alone. A view that is transposed,
    /// interleaved or aligned otherwise than its dense copy goes through that copy, in scratch.
    ///
    /// The gradient of a bias is the sum of the rows of `dy`, so [`sum_into`] takes [`Accumulate`](crate::Accumulate).
    ///
    /// ```
    /// # use warpsmith::*;
    /// let stream = Device::cpu().stream()?;
    /// let x = stream.upload(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3])?;
    /// assert_eq!(stream.download(&sum(&stream, &x, 0)?)?, [5.0, 7.0, 9.0]);
    /// assert_eq!(stream.download(&sum(&stream, &x, None)?)?, [21.0]);
    /// # Ok::<(), Error>(())
    /// ```
    sum, sum_into = Sum into Gradient;

    /// The [`sum`], divided by the number of its terms before it is rounded. A mean of nothing is NaN.
    ///
    /// ```
    /// # use warpsmith::*;
    /// let stream = Device::cpu().stream()?;
    /// let x = stream.upload(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3])?;
    /// assert_eq!(stream.download(&mean(&stream, &x, 1)?)?, [2.0, 5.0]);
    /// # Ok::<(), Error>(())
    /// ```
    mean, mean_into = Mean into Gradient;

    /// The largest element along `axis`, which is dropped from the shape, or with `None` the largest of all.
    ///
    /// It is NaN if any of them is. A maximum of nothing is refused.
    ///
    /// ```
    /// # use warpsmith::*;
    /// let stream = Device::cpu().stream()?;
    /// let x = stream.upload(&[1.0f32, 8.0, 3.0, 4.0, 5.0, 6.0], [2, 3])?;
    /// assert_eq!(stream.download(&max(&stream, &x, 1)?)?, [8.0, 6.0]);
    /// # Ok::<(), Error>(())
    /// ```
    max, max_into = Max into ViewMut;

    /// As [`max`], for the smallest element.
    ///
    /// ```
    /// # use warpsmith::*;
    /// let stream = Device::cpu().stream()?;
    /// let x = stream.upload(&[1.0f32, 8.0, 3.0, 4.0, 5.0, 6.0], [2, 3])?;
    /// assert_eq!(stream.download(&min(&stream, &x, 0)?)?, [1.0, 5.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    min, min_into = Min into ViewMut;
}

/// The index of the [`max`] along `axis`, or with `None` its row-major index among all elements.
///
/// NaN counts as the largest value, and the first of equals wins. The call is refused if the last index
/// would not fit in an `I`.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let x = stream.upload(&[1.0, 8.0, 8.0, 4.0, 5.0, f32::NAN], [2, 3])?;
/// let indices: Tensor<u32> = argmax(&stream, &x, 1)?;
/// assert_eq!(stream.download(&indices)?, [1, 2]);
/// # Ok::<(), Error>(())
/// ```
pub fn argmax<'a, T: Float, I: Id>(
    stream: &Stream,
    x: impl Into<View<'a, T>>,
    axis: impl Into<Option<usize>>,
) -> Result<Tensor<I>> {
    Reduction::Argmax.allocating(stream, x.into().raw(), axis.into())
}

/// Writes [`argmax`] into `y`.
pub fn argmax_into<'a, T: Float, I: Id>(
    stream: &Stream,
    x: impl Into<View<'a, T>>,
    axis: impl Into<Option<usize>>,
    y: impl Into<ViewMut<'a, I>>,
) -> Result<()> {
    Reduction::Argmax.run(stream, x.into().raw(), axis.into(), y.into().raw().into())
}

#[derive(Clone, Copy, PartialEq)]
enum Reduction {
    Sum,
    Mean,
    Max,
    Min,
    Argmax,
}

impl Reduction {
    fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::Max => "max",
            Self::Min => "min",
            Self::Argmax => "argmax",
        }
    }

    fn kind(self) -> Kind {
        match self {
            Self::Sum | Self::Mean => Kind::Sum,
            Self::Max | Self::Min => Kind::Max,
            Self::Argmax => Kind::Argmax,
        }
    }

    fn result_shape(self, x: &Layout, axis: Option<usize>) -> Result<Dims> {
        let Some(axis) = axis else { return Ok(Dims::default()) };
        x.expect_axis(self.name(), axis)?;
        Ok(x.shape.without(axis))
    }

    fn allocating<U: Element>(self, stream: &Stream, x: RawView, axis: Option<usize>) -> Result<Tensor<U>> {
        let shape = self.result_shape(x.layout(), axis)?;
        allocating(stream, self.name(), &shape, |y| self.run(stream, x, axis, y.view_mut().raw().into()))
    }

    fn run(self, stream: &Stream, x: RawView, axis: Option<usize>, y: RawGradient) -> Result<()> {
        stream.call(self.name(), |call| {
            let (x, y) = (call.input("x", x)?, call.gradient("y", y)?);
            call.expect_shape(&y, &self.result_shape(&x.layout, axis)?)?;
            let axes = axis.map_or(0..x.rank(), |axis| axis..axis + 1);
            let len: usize = x.shape()[axes.clone()].iter().product();
            if len == 0 && self.kind() != Kind::Sum {
                return Err(call.invalid("x", "at least one element to choose from", x.shape()));
            }
            if self != Self::Argmax {
                call.expect_type_or_wider(&y, x.dtype)?;
            } else if len - 1 > largest(y.dtype) {
                return Err(call.invalid("y", format!("a type that holds index {}", len - 1), y.dtype));
            }
            if y.is_empty() {
                return Ok(());
            }
            let sign = if self == Self::Min { -1.0 } else { 1.0 };
            let count = if self == Self::Mean { len as f64 } else { 1.0 };
            Stage::first(call, self.kind(), sign, &x, axes)?.finish(call, count, &y)
        })
    }
}

fn largest(id: DType) -> usize {
    match id {
        DType::I32 => i32::MAX as usize,
        DType::U32 => u32::MAX as usize,
        _ => i64::MAX as usize,
    }
}
