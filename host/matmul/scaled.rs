//! Products of FP8 factors.

use super::kernels::Fp8Scales;
use super::problem::{Problem, as_batch, input_matrix};
use super::shapes::WeightShape;
use super::{Matmul, OP, launch};
use crate::{Float, Fp8View, Result, Scaling, Stream, Tensor, ViewMut};
use warpsmith_blocks::gemm::scaled::Scales;
use warpsmith_runtime::kit::{Call, Dims, Operand, RawView, allocating};

/// The kernels count lines in 32 bits.
const MOST_LINES: usize = 1 << 31;

impl Matmul<'_> {
    /// The result for the product `a @ weight.t()` of an `[..., m, k]` and an `[n, k]`, as a new tensor of f16, bf16 or f32.
    ///
    /// Each factor may have any [`Scaling`], but an `a` with leading axes has `Row` or `RowBlocks`. The product of each 128
    /// of k is scaled, and added to a sum of f32. A factor is copied unless its rows are contiguous, and start at multiples of
    /// 16 bytes.
    ///
    /// It is fast where [`Device::multiplies_fp8`](crate::Device::multiplies_fp8), unless the weight has `RowBlocks`. Elsewhere
    /// prefer [`QuantizedWeight::from_fp8`](super::QuantizedWeight::from_fp8).
    ///
    /// ```
    /// # use warpsmith::*;
    /// let stream = Device::cpu().stream()?;
    /// let x = quantize_fp8(&stream, &stream.upload(&[1.0f32, 2.0], [1, 2])?, Scaling::RowBlocks)?;
    /// let w = quantize_fp8(&stream, &stream.upload(&[8.0f32, 1.0, 16.0, 4.0], [2, 2])?, Scaling::Blocks)?;
    /// let y = Matmul::new().forward_fp8::<bf16>(&stream, &x, &w)?;
    /// assert_eq!(stream.download(&y)?, [10.0, 24.0].map(bf16::from_f32));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn forward_fp8<'x, O: Float>(
        &self,
        stream: &Stream,
        a: impl Into<Fp8View<'x>>,
        weight: impl Into<Fp8View<'x>>,
    ) -> Result<Tensor<O>> {
        let (a, weight) = (a.into(), weight.into());
        self.expect_no_accumulation()?;
        let shape =
            WeightShape::by_rows("weight", weight.values.shape()).result(OP, a.values.shape(), None)?;
        allocating(stream, OP, &shape, |y| self.forward_fp8_into(stream, a, weight, y))
    }

    /// Writes that into `y`.
    pub fn forward_fp8_into<'x, O: Float>(
        &self,
        stream: &Stream,
        a: impl Into<Fp8View<'x>>,
        weight: impl Into<Fp8View<'x>>,
        y: impl Into<ViewMut<'x, O>>,
    ) -> Result<()> {
        let (factors, y) = ([a.into(), weight.into()], y.into().raw());
        stream.call(OP, |call| {
            let (plain, shape) = problem(call, factors, y, None)?;
            self.run_flat(call, plain, &shape, |call, problem| launch::run(call, problem, false))
        })
    }
}

/// The plain product, whose weight has a matrix for each of so many `groups`, and the shape that `y` must have.
pub fn problem(
    call: &mut Call,
    [a, weight]: [Fp8View; 2],
    y: RawView,
    groups: Option<usize>,
) -> Result<(Problem<'static>, Dims)> {
    let shape =
        WeightShape::by_rows("weight", weight.values.shape()).result(call.op(), a.values.shape(), groups)?;
    let (a, weight) =
        (call.fp8_input(["a", "a_scales"], a)?, call.fp8_input(["weight", "weight_scales"], weight)?);
    if a.values.rank() > 2 && !by_lines(a.scaling) {
        return Err(call.invalid(
            "a",
            format!("two axes, since it has `Scaling::{:?}`", a.scaling),
            a.values.shape(),
        ));
    }
    let (n, leading) = shape.split_last().expect("a result has two axes");
    let lines = [(a, leading.iter().product()), (weight, *n)];
    if let Some((factor, lines)) = lines.iter().find(|(_, lines)| *lines > MOST_LINES) {
        return Err(call.invalid(factor.values.name, "at most 2^31 rows", lines));
    }
    let scales = [
        scales(&input_matrix(call, &a.scales)?, a.scaling, lines[0].1),
        scales(&as_batch(weight.scales), weight.scaling, *n),
    ];
    let plain = Problem::new(a.values, as_batch(weight.values), call.output("y", y)?);
    Ok((Problem { scales: Some(Fp8Scales::new(scales)), ..plain }, shape))
}

fn by_lines(scaling: Scaling) -> bool {
    scaling.block()[0] == Some(1)
}

/// The simplified `operand` of a factor with so many `lines`.
fn scales(operand: &Operand, scaling: Scaling, lines: usize) -> Scales {
    let strides = operand.layout.strides;
    Scales {
        start: operand.pointer(),
        strides: [strides[1], strides[2], strides[3]],
        by_lines: by_lines(scaling),
        last_line: lines.saturating_sub(1) as u32,
    }
}
