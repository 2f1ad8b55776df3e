//! Matrices of FP8 numbers, with their scales.

use crate::call::{Call, Operand};
use crate::tensor::{Dims, RawView};
use crate::{F8E4M3, Result, Stream, Tensor, View, ViewMut};

/// Which values of a matrix share a scale. Blocks at its edges may be smaller, and each matrix of a batch has its own.
///
/// | | for values of `[..., rows, k]`, the scales are |
/// |---|---|
/// | `Tensor` | `[..., 1, 1]` |
/// | `Row` | `[..., rows, 1]` |
/// | `RowBlocks` | `[..., rows, ceil(k / 128)]` |
/// | `Blocks` | `[..., ceil(rows / 128), ceil(k / 128)]` |
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scaling {
    /// All.
    Tensor,
    /// Those of a row.
    Row,
    /// Blocks of 1 x 128.
    RowBlocks,
    /// Blocks of 128 x 128.
    Blocks,
}

impl Scaling {
    /// The side of a block.
    pub const BLOCK: usize = 128;

    /// The shape of the scales for `values` of this shape. One axis is one row.
    pub fn shape_of_scales(self, values: &[usize]) -> Vec<usize> {
        let mut shape = values.to_vec();
        for (size, side) in shape.iter_mut().rev().zip(self.block().into_iter().rev()) {
            *size = side.map_or(1, |side| size.div_ceil(side));
        }
        shape
    }

    /// The rows and the columns that share a scale, or `None` for all.
    pub fn block(self) -> [Option<usize>; 2] {
        match self {
            Self::Tensor => [None, None],
            Self::Row => [Some(1), None],
            Self::RowBlocks => [Some(1), Some(Self::BLOCK)],
            Self::Blocks => [Some(Self::BLOCK); 2],
        }
    }
}

/// Numbers that are each a value times its scale.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Fp8Tensor {
    pub values: Tensor<F8E4M3>,
    pub scales: Tensor<f32>,
    pub scaling: Scaling,
}

/// An [`Fp8Tensor`] to read, in any layout.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Fp8View<'a> {
    pub values: View<'a, F8E4M3>,
    pub scales: View<'a, f32>,
    pub scaling: Scaling,
}

/// An [`Fp8Tensor`] to write, in any layout.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Fp8ViewMut<'a> {
    pub values: ViewMut<'a, F8E4M3>,
    pub scales: ViewMut<'a, f32>,
    pub scaling: Scaling,
}

impl<'a> From<&'a Fp8Tensor> for Fp8View<'a> {
    fn from(tensor: &'a Fp8Tensor) -> Self {
        Self { values: tensor.values.view(), scales: tensor.scales.view(), scaling: tensor.scaling }
    }
}

impl<'a> From<&'a mut Fp8Tensor> for Fp8ViewMut<'a> {
    fn from(tensor: &'a mut Fp8Tensor) -> Self {
        Self { values: tensor.values.view_mut(), scales: tensor.scales.view_mut(), scaling: tensor.scaling }
    }
}

/// An [`Fp8View`] or an [`Fp8ViewMut`] that a call has registered. Its scales have the shape that its `scaling` gives.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Fp8Operand {
    pub values: Operand,
    pub scales: Operand,
    pub scaling: Scaling,
}

impl Stream {
    /// As [`Stream::allocate`], for values of this `shape`.
    pub fn allocate_fp8(&self, op: &'static str, shape: &[usize], scaling: Scaling) -> Result<Fp8Tensor> {
        let (values, scales) =
            (self.allocate(op, shape)?, self.allocate(op, &scaling.shape_of_scales(shape))?);
        Ok(Fp8Tensor { values, scales, scaling })
    }
}

impl Call<'_> {
    /// Registers a `view` to read. Errors call its values and its scales by these `names`.
    pub fn fp8_input(&mut self, names: [&'static str; 2], view: Fp8View) -> Result<Fp8Operand> {
        self.register_fp8(Self::input, names, [view.values.raw(), view.scales.raw()], view.scaling)
    }

    /// The same, to write.
    pub fn fp8_output(&mut self, names: [&'static str; 2], view: Fp8ViewMut) -> Result<Fp8Operand> {
        self.register_fp8(Self::output, names, [view.values.raw(), view.scales.raw()], view.scaling)
    }

    /// Checks the `scales` of keys and values in FP8.
    pub fn expect_cache_scales(&self, scales: [f32; 2]) -> Result<[f32; 2]> {
        match scales.iter().all(|scale| (1e-30..=1e30).contains(scale)) {
            true => Ok(scales),
            false => Err(self.invalid("scales", "numbers from 1e-30 to 1e30", format!("{scales:?}"))),
        }
    }

    fn register_fp8<'v>(
        &mut self,
        register: fn(&mut Self, &'static str, RawView<'v>) -> Result<Operand>,
        names: [&'static str; 2],
        views: [RawView<'v>; 2],
        scaling: Scaling,
    ) -> Result<Fp8Operand> {
        let (values, scales) = (register(self, names[0], views[0])?, register(self, names[1], views[1])?);
        let shape = Dims::from(&*scaling.shape_of_scales(&values.shape()));
        if scales.shape() != shape {
            let expected = format!("{shape}, for `Scaling::{scaling:?}` of values with {}", values.shape());
            return Err(self.invalid(scales.name, expected, scales.shape()));
        }
        Ok(Fp8Operand { values, scales, scaling })
    }
}
