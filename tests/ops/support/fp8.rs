//! Random matrices of FP8, and the numbers that they stand for.

use super::{Array, Placed, Placement};
use warpsmith::{F8E4M3, Fp8View, Scaling, Stream};

pub const SCALINGS: [Scaling; 4] = [Scaling::Tensor, Scaling::Row, Scaling::RowBlocks, Scaling::Blocks];

/// The index of the scale of each element of an array with this `shape`.
pub fn scale_indices(shape: &[usize], scaling: Scaling) -> impl Iterator<Item = usize> + use<> {
    let sides =
        |shape: &[usize]| [2, 1].map(|back| shape.len().checked_sub(back).map_or(1, |axis| shape[axis]));
    let ([rows, k], [down, along]) = (sides(shape), sides(&scaling.shape_of_scales(shape)));
    let block = scaling.block().map(|side| side.unwrap_or(usize::MAX));
    (0..shape.iter().product())
        .map(move |i| (i / k / rows * down + i / k % rows / block[0]) * along + i % k / block[1])
}

pub struct PlacedFp8 {
    values: Placed<F8E4M3>,
    scales: Placed<f32>,
    scaling: Scaling,
    /// The values without their scales, and each one's scale.
    pub parts: [Array; 2],
}

impl PlacedFp8 {
    /// Normal values, with scales of about 1/4.
    pub fn random(
        stream: &Stream,
        shape: &[usize],
        scaling: Scaling,
        placement: Placement,
        seed: u64,
    ) -> Self {
        let values =
            Vec::from_iter(Array::random::<f32>(shape, seed).elements().into_iter().map(F8E4M3::from_f32));
        let scales = Array::random::<f32>(&scaling.shape_of_scales(shape), !seed);
        let scales = scales.map(|scale| 0.25 + scale.tanh() / 8.0).rounded::<f32>();
        let parts = [
            values.iter().map(|value| value.to_f32().into()).collect(),
            scale_indices(shape, scaling).map(|index| scales.values[index]).collect(),
        ];
        Self {
            values: Placed::holding(stream, shape, &values, placement),
            scales: Placed::new(stream, &scales, placement),
            scaling,
            parts: parts.map(|values| Array::new(shape, values)),
        }
    }

    pub fn view(&self) -> Fp8View<'_> {
        Fp8View { values: self.values.view(), scales: self.scales.view(), scaling: self.scaling }
    }
}
