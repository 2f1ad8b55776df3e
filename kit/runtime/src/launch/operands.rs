//! An operand in the forms that the building blocks take.

use crate::DType;
use crate::call::Operand;
use crate::tensor::Layout;
use warpsmith_blocks::gemm::epilogue::Matrix;
use warpsmith_blocks::image::Images;
use warpsmith_blocks::output::Output;
use warpsmith_blocks::row::{Form, Parameter};
use warpsmith_blocks::tile::ROW_BYTES;
use warpsmith_blocks::tile::ragged;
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

    /// As images, whose four axes are in the order `[N, H, W, C]`.
    #[inline]
    pub fn images(&self) -> Images {
        Images { start: self.pointer(), strides: std::array::from_fn(|axis| self.layout.strides[axis]) }
    }

    /// Whether its last axis consists of aligned groups of so many neighbours, which is a power of two.
    pub fn has_whole_packs(&self, pack: usize) -> bool {
        let mut axes = self.layout.axes().rev();
        matches!(axes.next(), Some((size, 1)) if size.is_multiple_of(pack))
            && axes.all(|(size, stride)| size == 1 || stride.is_multiple_of(pack))
            && self.address().is_multiple_of((pack * self.dtype.size()) as u64)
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
            tile: [ROW_BYTES / size as u32, rows, 1],
            windows: None,
        }
    }

    /// The same, as a [`ragged`] tensor map. It is `None` if the offsets do not fit a coordinate.
    pub fn ragged_tensor_layout(&self, rows: u32) -> Option<(TensorLayout, ragged::Steps)> {
        let whole @ TensorLayout { sizes: [columns, lines, matrices, batches], strides, .. } =
            self.tensor_layout(rows);
        let moves = if matrices * batches == 1 { [strides[0], 0, 0] } else { strides };
        let unit = if matrices * batches == 1 {
            strides[0]
        } else {
            1 << (strides[0] | strides[1] | strides[2]).trailing_zeros()
        };
        let [row, matrix, batch] = moves.map(|stride| stride / unit);
        // A tile may start past the last row, and then has none.
        let span = batches * batch + matrices * matrix + (lines + TensorLayout::MOST_TILE_ROWS) * row;
        let has_repeats = (0..3).any(|axis| self.layout.strides[axis] == 0 && self.shape()[axis] > 1);
        let layout = TensorLayout {
            sizes: [columns, ragged::ROWS.into(), span, u64::from(ragged::ROWS) + 1],
            strides: [strides[0], unit, ragged::WRAPPING_STRIDE.checked_sub(strides[0])?],
            ..whole
        };
        let steps = ragged::Steps { batch: batch as u32, matrix: matrix as u32, row: row as u32 };
        (span < 1 << 31 && !has_repeats).then_some((layout, steps))
    }
}
