//! An operand in the forms that the building blocks take.

use crate::DType;
use crate::call::Operand;
use crate::memory::NOWHERE;
use crate::tensor::Layout;
use warpsmith_blocks::gemm::epilogue::Matrix;
use warpsmith_blocks::output::Output;
use warpsmith_blocks::row::{Form, Parameter};
use warpsmith_blocks::tile::ROW_BYTES;
use warpsmith_simt::tma::TensorLayout;

impl Operand {
    /// As an operand of a product's epilogue, beside `factors` of that type. Its axes are the last of two batch axes, the
    /// rows and the columns.
    #[inline]
    pub fn matrix(&self, factors: DType) -> Matrix {
        let mut strides = [0; 4];
        strides[4 - self.rank()..].copy_from_slice(&self.layout.strides);
        Matrix { start: self.pointer(), strides, wide: self.dtype != factors }
    }

    /// Floats whose type the kernel learns at run time, from the first on.
    #[inline]
    pub fn as_output(&self) -> Output {
        Output { base: self.pointer(), element: self.dtype.on_device(), accumulate: self.accumulate }
    }

    /// A dense weight beside `activations`, whose type has been checked.
    #[inline]
    pub fn as_parameter(&self, activations: DType) -> Parameter {
        Parameter {
            base: self.pointer(),
            form: if self.dtype == activations { Form::Narrow } else { Form::Wide },
        }
    }

    /// Whether TMA can step through four axes, as they lie or in a copy with padded rows or columns.
    #[inline]
    pub fn fits_tensor_map(&self) -> bool {
        const STRIDE_LIMIT: usize = 1 << 40;
        let (Layout { shape, strides, .. }, lanes) = (&self.layout, 2 * self.dtype.lanes());
        let copied = shape[1].saturating_mul(shape[2] + lanes).saturating_mul(shape[3] + lanes);
        strides.iter().chain([&copied]).all(|&stride| stride < STRIDE_LIMIT / self.dtype.size())
    }

    /// Describes four axes to TMA, for tiles of so many `rows`. An axis of stride 0 is left with one index.
    #[inline]
    pub fn tensor_layout(&self, rows: u32) -> TensorLayout {
        let (Layout { shape, strides, .. }, size) = (&self.layout, self.dtype.size());
        let unused_stride = shape[3].next_multiple_of(self.dtype.lanes());
        let outer = [2, 1, 0]
            .map(|axis| if strides[axis] == 0 { (1, unused_stride) } else { (shape[axis], strides[axis]) });
        TensorLayout {
            address: self.address(),
            element_bytes: size as u32,
            sizes: [shape[3], outer[0].0, outer[1].0, outer[2].0].map(|size| size as u64),
            strides: outer.map(|(_, stride)| (stride * size) as u64),
            tile: [ROW_BYTES / size as u32, rows],
        }
    }

    /// Describes four axes to TMA so that a tile can end at any row: for batches of unequal lengths, and for pages.
    ///
    /// Rows are numbered through the batches, and the result has the *pitch* from one batch's first row to the next one's.
    /// The coordinates `[column, rows - count, matrix, first + count]` name `count` rows from `first` on, and the rest of the
    /// tile is outside the tensor. It is `None` unless the batches are whole rows apart, and all have fewer than 2^30.
    pub fn ragged_tensor_layout(&self, rows: u32) -> Option<(TensorLayout, u32)> {
        let (Layout { shape, strides, .. }, whole) = (&self.layout, self.tensor_layout(rows));
        let pitch = strides[0].checked_div(strides[2]).filter(|pitch| pitch * strides[2] == strides[0])?;
        let lines = (shape[0].saturating_sub(1) * pitch + shape[2] + 1) as u64;
        let [row_bytes, matrix_bytes, _] = whole.strides;
        // A plan's tensors lie nowhere, and nothing is loaded from them.
        let shift = if self.base == NOWHERE { 0 } else { u64::from(rows) * row_bytes };
        let layout = TensorLayout {
            address: whole.address.checked_sub(shift)?,
            sizes: [whole.sizes[0], rows.into(), whole.sizes[2], lines],
            strides: [row_bytes, matrix_bytes, row_bytes],
            ..whole
        };
        (lines < 1 << 30).then_some((layout, pitch as u32))
    }
}
