//! Operands, made on the device, and the count of their bytes.

use anyhow::Result;
use warpsmith::{Element, Error, Float, Philox, Stream, Tensor, fill, fill_normal};

/// Makes the operands of one call.
pub struct Data<'a> {
    pub stream: &'a Stream,
    inputs: u64,
    pub bytes_read: usize,
    pub bytes_written: usize,
}

pub fn bytes<T: Element>(tensor: &Tensor<T>) -> usize {
    tensor.len() * size_of::<T>()
}

impl<'a> Data<'a> {
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, inputs: 0, bytes_read: 0, bytes_written: 0 }
    }

    /// Normal random numbers, which the call reads.
    pub fn input<T: Float>(&mut self, shape: &[usize]) -> Result<Tensor<T>> {
        let mut tensor = self.stream.zeros(shape)?;
        fill_normal(self.stream, 0.0, 1.0, &Philox::new(0, self.inputs), &mut tensor)?;
        self.inputs += 1;
        self.bytes_read += bytes(&tensor);
        Ok(tensor)
    }

    /// Values of the host's, which the call reads.
    pub fn upload<T: Element>(&mut self, values: &[T]) -> Result<Tensor<T>> {
        self.bytes_read += size_of_val(values);
        match self.stream.upload(values, [values.len()]) {
            // A plan takes no uploads, and needs no contents.
            Err(Error::NotCapturable { .. }) => Ok(self.stream.zeros([values.len()])?),
            uploaded => Ok(uploaded?),
        }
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
