//! An operand in the forms that the building blocks take.

use crate::DType;
use crate::call::Operand;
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
}
