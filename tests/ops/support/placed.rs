//! Arrays on a device, as views in the middle of guard values.

use super::Array;
use warpsmith::{Float, Stream, Tensor, View, ViewMut};

/// Elements before and after every view: a multiple of 16 bytes.
const MARGIN: usize = 64;

/// How a view lies in its tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    Dense,
    /// Dense, one element off alignment.
    Shifted,
    /// With a gap after each row, which keeps rows aligned.
    Padded,
    /// With the axes in reverse order in memory.
    Transposed,
    /// With a gap after every element.
    Interleaved,
}

impl Placement {
    pub const ALL: [Self; 5] =
        [Self::Dense, Self::Shifted, Self::Padded, Self::Transposed, Self::Interleaved];

    fn strides(self, shape: &[usize]) -> Vec<usize> {
        let mut axes: Vec<_> = (0..shape.len()).rev().collect();
        if self == Self::Transposed {
            axes.reverse();
        }
        let (mut strides, mut stride) = (vec![0; shape.len()], if self == Self::Interleaved { 2 } else { 1 });
        for (depth, axis) in axes.into_iter().enumerate() {
            strides[axis] = stride;
            stride *= if self == Self::Padded && depth == 0 {
                (shape[axis] + 1).next_multiple_of(8)
            } else {
                shape[axis]
            };
        }
        strides
    }
}

/// The guards are NaN, so a stray read spoils a result, and [`Placed::read`] finds a stray write.
pub struct Placed<T> {
    tensor: Tensor<T>,
    shape: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
}

impl<T: Float> Placed<T> {
    pub fn new(stream: &Stream, array: &Array, placement: Placement) -> Self {
        let (shape, strides) = (array.shape.clone(), placement.strides(&array.shape));
        let offset = MARGIN + usize::from(placement == Placement::Shifted);
        let positions = positions(&shape, &strides, offset);
        let mut memory = vec![T::from_f64(f64::NAN); positions.iter().max().unwrap_or(&offset) + 1 + MARGIN];
        positions.into_iter().zip(array.elements()).for_each(|(position, value)| memory[position] = value);
        Self { tensor: stream.upload(&memory, [memory.len()]).unwrap(), shape, strides, offset }
    }

    /// An output, full of NaN so that a missed write shows.
    pub fn output(stream: &Stream, shape: &[usize], placement: Placement) -> Self {
        Self::new(stream, &Array::new(shape, vec![f64::NAN; shape.iter().product()]), placement)
    }

    pub fn view(&self) -> View<'_, T> {
        self.tensor.strided(&self.shape, &self.strides, self.offset).unwrap()
    }

    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        self.tensor.strided_mut(&self.shape, &self.strides, self.offset).unwrap()
    }

    /// The view's contents, after checking that all around it is untouched.
    #[track_caller]
    pub fn read(&self, stream: &Stream) -> Array {
        let (mut memory, guard) = (stream.download(&self.tensor).unwrap(), T::from_f64(f64::NAN));
        let take = |position| std::mem::replace(&mut memory[position], guard).to_f64();
        let values = positions(&self.shape, &self.strides, self.offset).into_iter().map(take).collect();
        let stray = memory.iter().position(|value| bytemuck::bytes_of(value) != bytemuck::bytes_of(&guard));
        assert_eq!(
            stray, None,
            "a write outside shape {:?} with strides {:?} at {}",
            self.shape, self.strides, self.offset
        );
        Array::new(&self.shape, values)
    }
}

fn positions(shape: &[usize], strides: &[usize], offset: usize) -> Vec<usize> {
    shape.iter().zip(strides).fold(vec![offset], |outer, (&size, &stride)| {
        outer.into_iter().flat_map(|start| (0..size).map(move |i| start + i * stride)).collect()
    })
}
