//! Operands, made on the device, and the count of their bytes.

use anyhow::{Context, Result};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;
use std::any::Any;
use warpsmith::{Element, Float, Stream, Tensor, bf16, copy_into, f16, fill};

/// Room for each input to start at another place in the noise.
const STARTS: usize = 1024;

/// Normal random numbers of each float type, which inputs repeat with a prime period.
pub struct Noise {
    period: usize,
    tensors: [Box<dyn Any + Sync>; 4],
}

impl Noise {
    pub fn new(stream: &Stream) -> Result<Self> {
        fn upload<T: Float>(stream: &Stream, values: &[f64]) -> Result<Box<dyn Any + Sync>> {
            let values: Vec<T> = values.iter().map(|value| T::from_f64(*value)).collect();
            Ok(Box::new(stream.upload(&values, [values.len()])?))
        }
        let period = if stream.device().is_gpu() { 1_048_573 } else { 1009 };
        let values: Vec<f64> =
            SmallRng::seed_from_u64(0).sample_iter(StandardNormal).take(period + STARTS).collect();
        let [a, b, c, d] =
            [upload::<f16>, upload::<bf16>, upload::<f32>, upload::<f64>].map(|of| of(stream, &values));
        Ok(Self { period, tensors: [a?, b?, c?, d?] })
    }
}

/// Makes the operands of one call.
pub struct Data<'a> {
    pub stream: &'a Stream,
    noise: &'a Noise,
    start: usize,
    pub bytes_read: usize,
    pub bytes_written: usize,
}

pub fn bytes<T: Element>(tensor: &Tensor<T>) -> usize {
    tensor.len() * size_of::<T>()
}

impl<'a> Data<'a> {
    pub fn new(stream: &'a Stream, noise: &'a Noise) -> Self {
        Self { stream, noise, start: 0, bytes_read: 0, bytes_written: 0 }
    }

    /// Normal random numbers, which the call reads.
    pub fn input<T: Float>(&mut self, shape: &[usize]) -> Result<Tensor<T>> {
        let (len, period) = (shape.iter().product::<usize>(), self.noise.period);
        let noise =
            self.noise.tensors.iter().find_map(|noise| (&**noise as &dyn Any).downcast_ref::<Tensor<T>>());
        self.start = (self.start + 101) % STARTS;
        let noise = noise.context("no noise of this type")?.slice(0, self.start..self.start + period)?;
        let mut tensor = self.stream.zeros([len])?;
        let (whole, rest) = tensor.view_mut().split_at(0, len - len % period)?;
        copy_into(self.stream, noise, whole.reshape([len / period, period])?)?;
        copy_into(self.stream, noise.slice(0, ..len % period)?, rest)?;
        self.bytes_read += bytes(&tensor);
        Ok(tensor.into_shape(shape)?)
    }

    /// A tensor that the call writes. It starts as NaN, so that what the call misses fails the check.
    pub fn output<T: Float>(&mut self, shape: &[usize]) -> Result<Tensor<T>> {
        self.output_of(T::from_f64(f64::NAN), shape)
    }

    /// As [`Data::output`], with a `wrong` value of any type.
    pub fn output_of<T: Element>(&mut self, wrong: T, shape: &[usize]) -> Result<Tensor<T>> {
        let mut tensor = self.stream.zeros(shape)?;
        fill(self.stream, wrong, &mut tensor)?;
        self.bytes_written += bytes(&tensor);
        Ok(tensor)
    }
}
