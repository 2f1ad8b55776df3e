//! Compares samples of a result with a reference in f64.

use anyhow::{Result, ensure};
use warpsmith::{DType, Float, Stream, Tensor, View};

/// The first of `len` places, the last, and two between.
pub fn samples(len: usize) -> Vec<usize> {
    let mut places = vec![0, len / 3, len * 5 / 7, len - 1];
    places.dedup();
    places
}

/// An element may be off by `relative` of itself, `floor`, and `of_largest` of the largest in its sample.
#[derive(Clone, Copy)]
pub struct Tolerance {
    /// One unit in the last place.
    relative: f64,
    /// The step between subnormal numbers.
    floor: f64,
    /// For the rounding of sums, whose terms may cancel.
    pub of_largest: f64,
}

impl Tolerance {
    pub const EXACT: Self = Self { relative: 0.0, floor: f64::MIN_POSITIVE, of_largest: 0.0 };

    pub fn of<T: Float>() -> Self {
        let (bits, floor, of_largest) = match T::DTYPE {
            DType::F16 => (10, -24, 1e-4),
            DType::Bf16 => (7, -126, 1e-4),
            DType::F32 => (23, -126, 2e-5),
            _ => (52, -1022, 1e-12),
        };
        Self { relative: 2f64.powi(-bits), floor: 2f64.powi(floor), of_largest }
    }
}

pub struct Checker<'a> {
    pub stream: &'a Stream,
    worst: f64,
}

impl<'a> Checker<'a> {
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, worst: 0.0 }
    }

    /// The largest error so far, as a share of its tolerance.
    pub fn worst(&self) -> f64 {
        self.worst
    }

    pub fn read<T: Float>(&self, view: View<T>) -> Result<Vec<f64>> {
        Ok(self.stream.download(view)?.into_iter().map(T::to_f64).collect())
    }

    /// The elements at one index of the first axis.
    pub fn row<T: Float>(&self, tensor: &Tensor<T>, row: usize) -> Result<Vec<f64>> {
        self.read(tensor.select(0, row)?)
    }

    /// Fails unless that row of `output` is `expected`, as nearly as its type allows.
    pub fn expect_row<T: Float>(
        &mut self,
        name: &str,
        output: &Tensor<T>,
        row: usize,
        expected: &[f64],
    ) -> Result<()> {
        self.compare(&format!("{name}, row {row}"), &self.row(output, row)?, expected, Tolerance::of::<T>())
    }

    pub fn compare(
        &mut self,
        name: &str,
        found: &[f64],
        expected: &[f64],
        tolerance: Tolerance,
    ) -> Result<()> {
        ensure!(
            found.len() == expected.len(),
            "{name}: {} elements, and not {}",
            found.len(),
            expected.len()
        );
        let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
        let slack = tolerance.floor + tolerance.of_largest * largest;
        for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
            let error = (found - expected).abs() / (tolerance.relative * expected.abs() + slack);
            ensure!(
                error <= 1.0,
                "wrong result: {name}, element {index}: {found:.6e}, and not {expected:.6e}"
            );
            self.worst = self.worst.max(error);
        }
        Ok(())
    }
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// `f` of each pair.
pub fn zip_with(a: &[f64], b: &[f64], f: impl Fn(f64, f64) -> f64) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| f(*a, *b)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use warpsmith::{Device, bf16};

    #[test]
    fn one_rounding_passes_and_anything_worse_fails() -> Result<()> {
        let stream = Device::cpu().stream()?;
        let passes =
            |found: &[f64]| Checker::new(&stream).compare("y", found, &[1.0, 0.0], Tolerance::of::<bf16>());
        passes(&[1.0039, 0.0])?;
        for wrong in [&[1.016, 0.0][..], &[1.0, 0.001], &[f64::NAN, 0.0], &[1.0, f64::INFINITY], &[1.0]] {
            assert!(passes(wrong).is_err(), "{wrong:?}");
        }
        Ok(())
    }
}
