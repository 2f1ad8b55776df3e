//! Stands in for the pooling methods of candle's `Tensor`. Each has gradients, at any stride.
//!
//! ```
//! # use candle_core::{Device, Tensor};
//! use warpsmith_candle::pool::{avg_pool2d, max_pool2d};
//! let xs = Tensor::new(&[[[[1f32, 2.], [3., 6.]]]], &Device::Cpu)?;
//! assert_eq!(max_pool2d(&xs, 2)?.flatten_all()?.to_vec1::<f32>()?, [6.]);
//! assert_eq!(avg_pool2d(&xs, 2)?.flatten_all()?.to_vec1::<f32>()?, [3.]);
//! # Ok::<(), candle_core::Error>(())
//! ```

use crate::bridge::{Float, Output, call, with_float};
use candle_core::{Error, Result, Tensor, ToUsize2};
use warpsmith::{AvgPool, MaxPool, Window};

/// The largest pixel of each window, where those lie side by side.
pub fn max_pool2d<S: ToUsize2>(xs: &Tensor, sz: S) -> Result<Tensor> {
    let size = sz.to_usize2();
    max_pool2d_with_stride(xs, size, size)
}

/// The largest pixel of each window. Its gradient goes to the first of them.
pub fn max_pool2d_with_stride<S: ToUsize2>(xs: &Tensor, kernel_size: S, stride: S) -> Result<Tensor> {
    Pool::Maximum(MaxPool::new(window(kernel_size, stride))).apply(xs)
}

/// The mean of each window, where those lie side by side.
pub fn avg_pool2d<S: ToUsize2>(xs: &Tensor, sz: S) -> Result<Tensor> {
    let size = sz.to_usize2();
    avg_pool2d_with_stride(xs, size, size)
}

/// The mean of each window.
pub fn avg_pool2d_with_stride<S: ToUsize2>(xs: &Tensor, kernel_size: S, stride: S) -> Result<Tensor> {
    Pool::Average(AvgPool::new(window(kernel_size, stride))).apply(xs)
}

fn window<S: ToUsize2>(size: S, stride: S) -> Window {
    Window::new(size.to_usize2().into()).stride(stride.to_usize2().into())
}

#[derive(Clone, Copy)]
enum Pool {
    Maximum(MaxPool),
    Average(AvgPool),
}

impl Pool {
    fn op(self) -> &'static str {
        match self {
            Self::Maximum(_) => "max_pool",
            Self::Average(_) => "avg_pool",
        }
    }

    fn apply(self, x: &Tensor) -> Result<Tensor> {
        with_float!(self.op(), "x", x, |T| self.forward::<T>(x))
    }

    fn forward<T: Float>(self, x: &Tensor) -> Result<Tensor> {
        let (images, channels, height, width) = x.dims4()?;
        let size = match self {
            Self::Maximum(pool) => pool.output_size([height, width]),
            Self::Average(pool) => pool.output_size([height, width]),
        };
        let [height, width] = size.map_err(Error::wrap)?;
        let mut y = Output::<T>::new(self.op(), x.device(), &[images, channels, height, width])?;
        call(self.op(), &[x], |call| {
            let (x, mut y) = (call.input("x", x)?, call.output(&mut y)?);
            Ok(match self {
                Self::Maximum(pool) => pool.forward_into(call.stream, x.view()?, &mut y),
                Self::Average(pool) => pool.forward_into(call.stream, x.view()?, &mut y),
            }?)
        })?;
        let kept = x.clone();
        y.track(self.op(), &[x], move |_, dy| Ok(vec![Some(self.backward::<T>(dy, &kept)?)]))
    }

    fn backward<T: Float>(self, dy: &Tensor, x: &Tensor) -> Result<Tensor> {
        let mut dx = Output::<T>::like(self.op(), x)?;
        call(self.op(), &[dy, x], |call| {
            let (dy, x, mut dx) = (call.input("dy", dy)?, call.input("x", x)?, call.output(&mut dx)?);
            Ok(match self {
                Self::Maximum(pool) => pool.backward_into(call.stream, dy.view()?, x.view()?, &mut dx),
                Self::Average(pool) => pool.backward_into(call.stream, dy.view()?, &mut dx),
            }?)
        })?;
        Ok(dx.finish())
    }
}
