//! Weights of 4 and 8 bits, and their products with 16-bit rows.

mod choice;
mod import;
mod launch;
mod pack;

pub use import::{GptqZeros, PackedWeight};
pub use launch::{run, run_gated};
pub use pack::IntFormat;

use super::problem::Problem;
use super::shapes::WeightShape;
use super::{Matmul, OP};
use crate::{Device, Float, Result, Stream, Tensor, View, ViewMut};
use std::marker::PhantomData;
use warpsmith_blocks::gemm::quantized::{CELL_DEPTH, CELL_LINES, Cells, Format, PANEL_CELLS};
use warpsmith_runtime::kit::{Call, Dims, Operand, allocating};

/// A weight of `[n, k]` or, for experts, `[groups, n, k]`, in 4 or 8 bits. It is multiplied by rows of `T`, f16 or bf16.
///
/// An integer weight is `(code - zero point) * scale`. Scales are kept in `T`, and each weight is rounded to `T` on its way to
/// the tensor cores. The layout in memory is not promised: store the codes and scales, and pack them as they load.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let w = stream.upload(&[0.0, 15.0, 4.0, 30.0].map(f16::from_f32), [2, 2])?;
/// let w = QuantizedWeight::quantize(&stream, &w, IntFormat::int4().group(32).zero_points(true))?;
/// let x = stream.upload(&[1.0, 2.0].map(f16::from_f32), [1, 2])?;
/// let y = Matmul::new().forward_quantized(&stream, &x, &w)?;
/// assert_eq!(stream.download(&y)?, [30.0, 64.0].map(f16::from_f32));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct QuantizedWeight<T> {
    cells: Tensor<u8>,
    /// If its groups are reordered, the column that each of its own is.
    order: Option<Tensor<u32>>,
    shape: Dims,
    format: Format,
    rows: PhantomData<T>,
}

/// One that a call reads.
pub struct Registered {
    /// Its bytes.
    pub operand: Operand,
    cells: Cells,
    order: Option<Operand>,
}

impl<T: Float> QuantizedWeight<T> {
    /// `[n, k]`, or `[groups, n, k]`.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Where it lies.
    pub fn device(&self) -> &Device {
        self.cells.device()
    }

    /// The memory that it takes, with its scales.
    pub fn bytes(&self) -> usize {
        self.cells.len() + self.order.as_ref().map_or(0, |order| order.len() * size_of::<u32>())
    }

    pub(super) fn register(&self, call: &mut Call, name: &'static str) -> Result<Registered> {
        let operand = call.input(name, &self.cells)?;
        let order = self.order.as_ref().map(|order| call.input(name, order)).transpose()?;
        Ok(Registered { operand, cells: cells(&operand, &self.shape, self.format), order })
    }
}

/// The cells in `operand`, of a weight with this `shape`.
fn cells(operand: &Operand, shape: &[usize], format: Format) -> Cells {
    let [down, along] = cell_counts(shape).map(|count| count as u32);
    Cells { start: operand.pointer(), format, down, along, is_ready: operand.is_ready() }
}

/// The cells of each matrix, down and along.
fn cell_counts(shape: &[usize]) -> [usize; 2] {
    let [down, along] = [(2, CELL_LINES), (1, CELL_DEPTH)]
        .map(|(from_end, side)| shape[shape.len() - from_end].div_ceil(side as usize));
    [down.next_multiple_of(PANEL_CELLS as usize), along]
}

impl Matmul<'_> {
    /// The result for the product `a @ weight.t()` of an `[..., m, k]` and an `[n, k]`, as a new tensor. `a` is copied unless
    /// its rows are contiguous and start at multiples of 16 bytes, and the weight's groups are in order.
    pub fn forward_quantized<'x, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'x, T>>,
        weight: &QuantizedWeight<T>,
    ) -> Result<Tensor<T>> {
        let a = a.into();
        self.expect_no_accumulation()?;
        let shape = WeightShape::by_rows("weight", weight.shape()).result(OP, a.shape(), None)?;
        allocating(stream, OP, &shape, |y| self.forward_quantized_into(stream, a, weight, y))
    }

    /// Writes that into `y`, which may be f32.
    pub fn forward_quantized_into<'x, T: Float, O: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'x, T>>,
        weight: &QuantizedWeight<T>,
        y: impl Into<ViewMut<'x, O>>,
    ) -> Result<()> {
        let (a, y) = (a.into().raw(), y.into().raw());
        stream.call(OP, |call| {
            let shape = WeightShape::by_rows("weight", weight.shape()).result(OP, &a.layout().shape, None)?;
            let (a, weight, y) =
                (call.input("a", a)?, weight.register(call, "weight")?, call.output("y", y)?);
            self.run_flat(call, Problem::new(a, weight.operand, y), &shape, |call, problem| {
                run(call, problem, &weight)
            })
        })
    }
}
