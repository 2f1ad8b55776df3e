//! Pooling and upsampling of images.

mod axes;
mod launch;

use crate::{Error, Float, Gradient, Result, Stream, Tensor, View, ViewMut, Window};
use axes::{Sampling, Settings};
use launch::channels_last;
use warpsmith_kernels::resample::axis::Axis;
use warpsmith_runtime::kit::{Call, Dims, Operand, allocating};

/// The kernels count images and channels in 32 bits.
const MOST_PLANES: usize = 1 << 30;

/// The largest pixel of each window over the images `[N, C, H, W]`. The padding never counts, and a NaN always does.
///
/// Unlike PyTorch's, a [`Window`] moves one pixel at a time unless it is given a stride. Its padding is at most half of it.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let x = stream.upload(&[-1.0f32, -2.0, -4.0, -3.0], [1, 1, 1, 4])?;
/// let pool = MaxPool::new(Window::new([1, 3]).stride([1, 2]).padding([0, 1]));
/// assert_eq!(stream.download(&pool.forward(&stream, &x)?)?, [-1.0, -2.0]);
///
/// let dy = stream.upload(&[10.0f32, 20.0], [1, 1, 1, 2])?;
/// assert_eq!(stream.download(&pool.backward(&stream, &dy, &x)?)?, [10.0, 20.0, 0.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct MaxPool(Settings);

/// The mean of each window over the images `[N, C, H, W]`, summed in f32 (f64 for f64). Its window is as for [`MaxPool`].
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let x = stream.upload(&[1.0f32, 2.0, 3.0, 6.0], [1, 1, 2, 2])?;
/// assert_eq!(stream.download(&AvgPool::adaptive([1, 1]).forward(&stream, &x)?)?, [3.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AvgPool(Settings);

/// The images `[N, C, H, W]` at another size: PyTorch's `interpolate`, with no antialiasing.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let x = stream.upload(&[0.0f32, 4.0], [1, 1, 1, 2])?;
/// assert_eq!(stream.download(&Upsample::nearest([1, 4]).forward(&stream, &x)?)?, [0.0, 0.0, 4.0, 4.0]);
/// assert_eq!(stream.download(&Upsample::bilinear([1, 4]).forward(&stream, &x)?)?, [0.0, 1.0, 3.0, 4.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Upsample(Settings);

impl MaxPool {
    /// Over each position of `window`.
    pub fn new(window: Window) -> Self {
        Self(Settings::new(Sampling::Window(window)))
    }

    /// Whether a last window may run over the end of the padded image.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self(Settings { ceil_mode, ..self.0 })
    }

    /// The gradient of `x`. That of a window goes to the first of its largest pixels.
    pub fn backward<'x, T: Float>(
        &self,
        stream: &Stream,
        dy: impl Into<View<'x, T>>,
        x: impl Into<View<'x, T>>,
    ) -> Result<Tensor<T>> {
        let (dy, x) = (dy.into(), x.into());
        allocating(stream, "max_pool_backward", x.shape(), |dx| self.backward_into(stream, dy, x, dx))
    }

    /// Writes that into `dx`.
    pub fn backward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        dy: impl Into<View<'x, T>>,
        x: impl Into<View<'x, T>>,
        dx: impl Into<Gradient<'x, T>>,
    ) -> Result<()> {
        let (dy, x, dx) = (dy.into().raw(), x.into().raw(), dx.into().raw());
        stream.call("max_pool_backward", |call| {
            let (dy, x, dx) = (call.input("dy", dy)?, call.input("x", x)?, call.gradient("dx", dx)?);
            let axes = self.0.checked(call, &x, &dy)?;
            call.expect_shape(&dx, &x.shape())?;
            launch::maximum_backward(call, axes, [dy, x, dx].each_ref().map(channels_last).each_ref())
        })
    }
}

impl AvgPool {
    /// Over each position of `window`. Its padding counts, as zeros.
    pub fn new(window: Window) -> Self {
        Self(Settings::new(Sampling::Window(window)))
    }

    /// Over windows that cover the image evenly, so many down and across.
    pub fn adaptive(size: [usize; 2]) -> Self {
        Self(Settings::new(Sampling::Adaptive(size)))
    }

    /// Whether a last window may run over the end of the padded image. An adaptive one never does.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self(Settings { ceil_mode, ..self.0 })
    }

    /// Whether the padding counts towards a window's number of pixels.
    pub fn count_padding(self, counts_padding: bool) -> Self {
        Self(Settings { counts_padding, ..self.0 })
    }
}

impl Upsample {
    /// Each pixel of the result, which has this `size`, is the one that its top left corner lies in.
    pub fn nearest(size: [usize; 2]) -> Self {
        Self(Settings::new(Sampling::Nearest(size)))
    }

    /// Each is weighted from the four around its centre.
    pub fn bilinear(size: [usize; 2]) -> Self {
        Self(Settings::new(Sampling::Linear(size)))
    }

    /// Whether a bilinear one lines up the centres of the corner pixels, and not the edges of the images.
    pub fn align_corners(self, aligns_corners: bool) -> Self {
        Self(Settings { aligns_corners, ..self.0 })
    }
}

impl Settings {
    /// For `x`, and the shape of its result.
    fn fitted(&self, op: &'static str, name: &'static str, x: &[usize]) -> Result<([Axis; 2], [usize; 4])> {
        let &[images @ ..MOST_PLANES, channels @ ..MOST_PLANES, height, width] = x else {
            return Err(Error::invalid(
                op,
                name,
                "a shape [N, C, H, W], with N and C below 2^30",
                Dims::from(x),
            ));
        };
        let axes = self.axes(op, [height, width])?;
        Ok((axes, [images, channels, axes[0].outputs as usize, axes[1].outputs as usize]))
    }

    /// For operands that are shaped as an input and its result.
    fn checked(&self, call: &Call, x: &Operand, y: &Operand) -> Result<[Axis; 2]> {
        let (axes, shape) = self.fitted(call.op(), x.name, &x.shape())?;
        call.expect_shape(y, &shape).map(|()| axes)
    }
}

macro_rules! forward_methods {
    ($($type:ident: $op:literal by $launch:path),*) => {$(
        impl $type {
            /// The height and the width of the result, for images of `size`.
            pub fn output_size(&self, size: [usize; 2]) -> Result<[usize; 2]> {
                Ok(self.0.axes($op, size)?.map(|axis| axis.outputs as usize))
            }

            /// The result, as a new tensor.
            pub fn forward<'x, T: Float>(&self, stream: &Stream, x: impl Into<View<'x, T>>) -> Result<Tensor<T>> {
                let x = x.into();
                allocating(stream, $op, &self.0.fitted($op, "x", x.shape())?.1, |y| self.forward_into(stream, x, y))
            }

            /// Writes the result into `y`. It is fastest where the channels of both lie last in memory.
            pub fn forward_into<'x, T: Float>(
                &self,
                stream: &Stream,
                x: impl Into<View<'x, T>>,
                y: impl Into<ViewMut<'x, T>>,
            ) -> Result<()> {
                let (x, y) = (x.into().raw(), y.into().raw());
                stream.call($op, |call| {
                    let (x, y) = (call.input("x", x)?, call.output("y", y)?);
                    $launch(call, self.0.checked(call, &x, &y)?, &channels_last(&x), &channels_last(&y))
                })
            }
        }
    )*};
}
forward_methods!(
    MaxPool: "max_pool" by launch::maximum,
    AvgPool: "avg_pool" by launch::weighted_sum,
    Upsample: "upsample" by launch::weighted_sum
);

macro_rules! backward_methods {
    ($($type:ident: $op:literal),*) => {$(
        impl $type {
            /// The gradient of images of this `size`.
            pub fn backward<'x, T: Float>(
                &self,
                stream: &Stream,
                dy: impl Into<View<'x, T>>,
                size: [usize; 2],
            ) -> Result<Tensor<T>> {
                let dy = dy.into();
                let &[images, channels, _, _] = dy.shape() else {
                    return Err(Error::invalid($op, "dy", "a shape [N, C, H, W]", Dims::from(dy.shape())));
                };
                allocating(stream, $op, &[images, channels, size[0], size[1]], |dx| self.backward_into(stream, dy, dx))
            }

            /// Writes that into `dx`, whose shape gives the size.
            pub fn backward_into<'x, T: Float>(
                &self,
                stream: &Stream,
                dy: impl Into<View<'x, T>>,
                dx: impl Into<Gradient<'x, T>>,
            ) -> Result<()> {
                let (dy, dx) = (dy.into().raw(), dx.into().raw());
                stream.call($op, |call| {
                    let (dy, dx) = (call.input("dy", dy)?, call.gradient("dx", dx)?);
                    let axes = self.0.checked(call, &dx, &dy)?;
                    launch::weighted_sum_backward(call, axes, &channels_last(&dy), &channels_last(&dx))
                })
            }
        }
    )*};
}
backward_methods!(AvgPool: "avg_pool_backward", Upsample: "upsample_backward");
