//! Products whose rows are in groups, each with a weight of its own.

use super::groups::{Grouping, Groups};
use super::problem::{Problem, as_batch, as_matrix};
use super::shapes::{WeightShape, expect_16_bits};
use super::{
    Activation, GatedMatmul, LinearGradients, LinearGradientsMut, QuantizedWeight, launch, quantized, scaled,
};
use crate::elementwise::add_to;
use crate::{Float, Fp8View, Id, Result, Stream, Tensor, View, ViewMut};
use warpsmith_blocks::formula::Kind;
use warpsmith_kernels::matmul::linear::ADDEND;
use warpsmith_runtime::kit::{Call, Dims, Operand, RawView, allocating};

const OP: &str = "grouped_matmul";
const BACKWARD: &str = "grouped_matmul_backward";

/// `y[rows] = a[rows] @ b[g]` for the rows of each group `g`: the experts of a mixture. `a` is `[rows, k]`, `b` is
/// `[groups, k, n]`, and results are f16 or bf16.
///
/// Group `g` has the rows from `offsets[g]` to `offsets[g + 1]`, and may be empty. Rows outside all groups get 0. Only the
/// device reads the offsets, so one graph serves any sizes. One that is out of range, or less than an earlier one, is an
/// error at the next wait, and touches nothing stray.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let a = stream.upload(&[1.0, 2.0, 3.0].map(bf16::from_f32), [3, 1])?;
/// let b = stream.upload(&[10.0, 20.0, 30.0].map(bf16::from_f32), [3, 1, 1])?;
/// let offsets = stream.upload(&[0, 2, 2, 3], [4])?;
/// let y = GroupedMatmul::new(&offsets).forward(&stream, &a, &b)?;
/// assert_eq!(stream.download(&y)?, [10.0, 20.0, 90.0].map(bf16::from_f32));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct GroupedMatmul<'a> {
    offsets: RawView<'a>,
    batch_invariant: bool,
}

impl<'a> GroupedMatmul<'a> {
    /// With `offsets` of `[groups + 1]`, such as [`ExpertGroups::offsets`](crate::ExpertGroups::offsets).
    pub fn new<I: Id>(offsets: impl Into<View<'a, I>>) -> Self {
        Self { offsets: offsets.into().raw(), batch_invariant: false }
    }

    /// Whether the bits of a row of the result depend on nothing but that row of `a`, and its group's weight.
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }

    /// A gated product of these groups. Its weights have a matrix for each.
    pub fn gated(self, activation: Activation) -> GatedMatmul<'a> {
        GatedMatmul { activation, offsets: Some(self.offsets), batch_invariant: self.batch_invariant }
    }

    /// The result, as a new tensor.
    pub fn forward<'x, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'x, T>>,
        b: impl Into<View<'x, T>>,
    ) -> Result<Tensor<T>> {
        let (a, b) = (a.into(), b.into());
        let shape = self.shape(OP, a.shape(), WeightShape::by_columns("b", b.shape()))?;
        allocating(stream, OP, &shape, |y| self.forward_into(stream, a, b, y))
    }

    /// Writes the result into `y`.
    pub fn forward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'x, T>>,
        b: impl Into<View<'x, T>>,
        y: impl Into<ViewMut<'x, T>>,
    ) -> Result<()> {
        let (a, b, y) = (a.into().raw(), b.into().raw(), y.into().raw());
        stream.call(OP, |call| {
            let (a, b, y) = (call.input("a", a)?, call.input("b", b)?, call.output("y", y)?);
            let shape = self.shape(OP, &a.shape(), WeightShape::by_columns("b", &b.shape()))?;
            expect_16_bits(call, &a)?;
            let plain = Problem::new(a, as_batch(b.with(b.layout.t())), y);
            self.run(call, plain, &shape, |call, problem| launch::run(call, problem, false))
        })
    }

    /// As [`Matmul::forward_fp8`](super::Matmul::forward_fp8), for a `weight` of `[groups, n, k]`.
    pub fn forward_fp8<'x, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<Fp8View<'x>>,
        weight: impl Into<Fp8View<'x>>,
    ) -> Result<Tensor<T>> {
        let (a, weight) = (a.into(), weight.into());
        let shape =
            self.shape(OP, a.values.shape(), WeightShape::by_rows("weight", weight.values.shape()))?;
        allocating(stream, OP, &shape, |y| self.forward_fp8_into(stream, a, weight, y))
    }

    /// Writes that into `y`.
    pub fn forward_fp8_into<'x, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<Fp8View<'x>>,
        weight: impl Into<Fp8View<'x>>,
        y: impl Into<ViewMut<'x, T>>,
    ) -> Result<()> {
        let (factors, y) = ([a.into(), weight.into()], y.into().raw());
        stream.call(OP, |call| {
            let (plain, shape) = scaled::problem(call, factors, y, Groups::count(OP, Some(self.offsets))?)?;
            self.run(call, plain, &shape, |call, problem| launch::run(call, problem, false))
        })
    }

    /// As [`Matmul::forward_quantized`](super::Matmul::forward_quantized), for a `weight` of `[groups, n, k]`.
    pub fn forward_quantized<'x, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'x, T>>,
        weight: &QuantizedWeight<T>,
    ) -> Result<Tensor<T>> {
        let a = a.into();
        let shape = self.shape(OP, a.shape(), WeightShape::by_rows("weight", weight.shape()))?;
        allocating(stream, OP, &shape, |y| self.forward_quantized_into(stream, a, weight, y))
    }

    /// Writes that into `y`.
    pub fn forward_quantized_into<'x, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'x, T>>,
        weight: &QuantizedWeight<T>,
        y: impl Into<ViewMut<'x, T>>,
    ) -> Result<()> {
        let (a, y) = (a.into().raw(), y.into().raw());
        stream.call(OP, |call| {
            let shape = self.shape(OP, &a.layout().shape, WeightShape::by_rows("weight", weight.shape()))?;
            let (a, weight, y) =
                (call.input("a", a)?, weight.register(call, "weight")?, call.output("y", y)?);
            self.run(call, Problem::new(a, weight.operand, y), &shape, |call, problem| {
                quantized::run(call, problem, &weight)
            })
        })
    }

    /// The gradients of `a` and of `b`, as `dx` and `dweight`. That of an empty group's weight is 0.
    pub fn backward<'x, T: Float>(
        &self,
        stream: &Stream,
        dy: impl Into<View<'x, T>>,
        a: impl Into<View<'x, T>>,
        b: impl Into<View<'x, T>>,
    ) -> Result<LinearGradients<T>> {
        let (a, b) = (a.into(), b.into());
        self.shape(BACKWARD, a.shape(), WeightShape::by_columns("b", b.shape()))?;
        let (dx, dweight) = (stream.allocate(BACKWARD, a.shape())?, stream.allocate(BACKWARD, b.shape())?);
        let mut gradients = LinearGradients { dx, dweight, dbias: None };
        self.backward_into(stream, dy.into(), a, b, gradients.all()).map(|()| gradients)
    }

    /// Writes those that `gradients` asks for. There is no bias.
    pub fn backward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        dy: impl Into<View<'x, T>>,
        a: impl Into<View<'x, T>>,
        b: impl Into<View<'x, T>>,
        gradients: LinearGradientsMut<'_, T>,
    ) -> Result<()> {
        let (dy, a, b) = (dy.into().raw(), a.into().raw(), b.into().raw());
        stream.call(BACKWARD, |call| {
            let (dy, a, b) = (call.input("dy", dy)?, call.input("a", a)?, call.input("b", b)?);
            let dx = call.optional_gradient("dx", gradients.dx)?;
            let dweight = call.optional_gradient("dweight", gradients.dweight)?;
            if gradients.dbias.is_some() {
                return Err(call.invalid("dbias", "none, as there is no bias", "a gradient"));
            }
            let shape = self.shape(BACKWARD, &a.shape(), WeightShape::by_columns("b", &b.shape()))?;
            call.expect_shape(&dy, &shape)?;
            expect_16_bits(call, &a)?;
            call.expect_shapes([dx.as_ref()], &a.shape())?;
            call.expect_shapes([dweight.as_ref()], &b.shape())?;
            dweight.iter().try_for_each(|dweight| call.expect_type_or_wider(dweight, a.dtype))?;
            dweight
                .map_or(Ok(()), |dweight| call.apart(|call| self.weight_gradient(call, dy, a, dweight)))?;
            dx.map_or(Ok(()), |dx| self.input_gradient(call, dy, b, dx))
        })
    }

    fn input_gradient(&self, call: &mut Call, dy: Operand, b: Operand, dx: Operand) -> Result<()> {
        // The kernels for groups of rows have no addend.
        let out = if dx.accumulate { call.scratch(dx.dtype, &dx.shape())? } else { dx };
        let plain = Problem::new(dy, as_batch(b), out);
        call.apart(|call| {
            self.run(call, plain, &dx.shape(), |call, problem| launch::run(call, problem, false))
        })?;
        if dx.accumulate { add_to(call, &dx, &out) } else { Ok(()) }
    }

    fn weight_gradient(&self, call: &mut Call, dy: Operand, a: Operand, db: Operand) -> Result<()> {
        let groups = Groups::of(call, Some(self.offsets), &a, Grouping::Sums)?;
        if db.is_empty() {
            return Ok(());
        }
        // The kernels write along rows, and the transposed product has the same sums.
        let (factors, out) =
            if db.layout.strides[1] == 1 { ([dy, a], db.layout.t()) } else { ([a, dy], db.layout) };
        let ([a, b], out) =
            (factors.map(|factor| as_matrix(factor.with(factor.layout.t()))), as_batch(db.with(out)));
        let mut problem = Problem { groups: groups.as_ref(), ..Problem::new(a, b, out) };
        problem.inputs[ADDEND] = db.accumulate.then_some((Kind::Rows, out));
        launch::run(call, &problem, false)
    }

    fn shape(&self, op: &'static str, a: &[usize], weight: WeightShape) -> Result<Dims> {
        weight.result(op, a, Groups::count(op, Some(self.offsets))?)
    }

    /// Has `multiply` compute the `plain` product in groups, if its result has this `shape`.
    fn run(
        &self,
        call: &mut Call,
        plain: Problem,
        shape: &[usize],
        multiply: impl FnOnce(&mut Call, &Problem) -> Result<()>,
    ) -> Result<()> {
        expect_16_bits(call, &plain.out)?;
        call.expect_shape(&plain.out, shape)?;
        let groups = Groups::of(call, Some(self.offsets), &plain.a, Grouping::Rows)?;
        let (groups, is_invariant, element) = (groups.as_ref(), self.batch_invariant, plain.out.dtype);
        let mut problem = Problem { groups, is_invariant, element, ..plain };
        if plain.out.is_empty() {
            return Ok(());
        }
        problem.flatten(call)?;
        multiply(call, &problem)
    }
}
