//! The first half of a gated feed-forward layer, as one product.

use super::groups::{Grouping, Groups};
use super::problem::{Formula, Problem, as_batch, as_matrix};
use super::shapes::{WeightShape, expect_16_bits};
use super::{Activation, QuantizedWeight, launch, quantized};
use crate::{Float, Result, Stream, Tensor, View, ViewMut};
use warpsmith_blocks::formula::elementwise;
use warpsmith_kernels::matmul::gated::TIMES_GATE;
use warpsmith_runtime::kit::{Call, Dims, Operands, Order, RawView, allocating};

const OP: &str = "gated_matmul";

/// `y = (a @ value) * activation(a @ gate)`, for an `a` of `[..., m, k]` and two weights of `[k, n]`: SwiGLU and GeGLU.
///
/// With 16-bit factors it is one launch, and neither product is rounded or stored. The weights may be two tensors, or
/// views of one. Layouts are as for [`Matmul`](super::Matmul), but an `a` that is not contiguous along k is copied, and
/// so may be two weights with different strides. [`GroupedMatmul::gated`](super::GroupedMatmul::gated) gives one for experts.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let x = stream.upload(&[1.0f32, 2.0], [1, 2])?;
/// // Two rows of values, and two of gates.
/// let weights = stream.upload(&[10.0f32, 1.0, 20.0, 3.0, 0.0, 1.0, -1.0, 0.0], [4, 2])?;
/// let (value, gate) = weights.t().split_at(1, 2)?;
/// let y = GatedMatmul::new(Activation::Relu).forward(&stream, &x, value, gate)?;
/// assert_eq!(stream.download(&y)?, [24.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct GatedMatmul<'a> {
    pub(super) activation: Activation,
    pub(super) offsets: Option<RawView<'a>>,
    pub(super) batch_invariant: bool,
}

impl GatedMatmul<'_> {
    /// With the `activation` of the gate.
    pub fn new(activation: Activation) -> Self {
        Self { activation, offsets: None, batch_invariant: false }
    }

    /// As [`Matmul::batch_invariant`](super::Matmul::batch_invariant).
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }

    /// The result, as a new tensor.
    pub fn forward<'x, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'x, T>>,
        value: impl Into<View<'x, T>>,
        gate: impl Into<View<'x, T>>,
    ) -> Result<Tensor<T>> {
        let (a, value, gate) = (a.into(), value.into(), gate.into());
        let shape = self.shape(a.shape(), WeightShape::by_columns("value", value.shape()))?;
        allocating(stream, OP, &shape, |y| self.forward_into(stream, a, value, gate, y))
    }

    /// Writes the result into `y`.
    pub fn forward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'x, T>>,
        value: impl Into<View<'x, T>>,
        gate: impl Into<View<'x, T>>,
        y: impl Into<ViewMut<'x, T>>,
    ) -> Result<()> {
        self.run(stream, [a.into().raw(), value.into().raw(), gate.into().raw()], y.into().raw())
    }

    /// The result for two quantised weights of `[n, k]`. For a few rows and weights of one format it is one launch, and
    /// otherwise each product is rounded.
    pub fn forward_quantized<'x, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'x, T>>,
        value: &QuantizedWeight<T>,
        gate: &QuantizedWeight<T>,
    ) -> Result<Tensor<T>> {
        let a = a.into();
        let shape = self.shape(a.shape(), WeightShape::by_rows("value", value.shape()))?;
        allocating(stream, OP, &shape, |y| self.forward_quantized_into(stream, a, value, gate, y))
    }

    /// Writes that into `y`.
    pub fn forward_quantized_into<'x, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'x, T>>,
        value: &QuantizedWeight<T>,
        gate: &QuantizedWeight<T>,
        y: impl Into<ViewMut<'x, T>>,
    ) -> Result<()> {
        let (a, y) = (a.into().raw(), y.into().raw());
        stream.call(OP, |call| {
            let shape = self.shape(&a.layout().shape, WeightShape::by_rows("value", value.shape()))?;
            if gate.shape() != value.shape() {
                return Err(call.invalid("gate", Dims::from(value.shape()), Dims::from(gate.shape())));
            }
            let weights = [value.register(call, "value")?, gate.register(call, "gate")?];
            let plain = Problem::new(call.input("a", a)?, weights[0].operand, call.output("y", y)?);
            self.flattened(call, plain, &shape, |call, gated| {
                match quantized::run_gated(call, gated, &weights)? {
                    true => Ok(()),
                    false => in_two_products(call, gated, |call, half, index| {
                        quantized::run(call, half, &weights[index])
                    }),
                }
            })
        })
    }

    fn run(&self, stream: &Stream, [a, value, gate]: [RawView; 3], y: RawView) -> Result<()> {
        stream.call(OP, |call| {
            let shape =
                self.shape(&a.layout().shape, WeightShape::by_columns("value", &value.layout().shape))?;
            let (a, value, gate) =
                (call.input("a", a)?, call.input("value", value)?, call.input("gate", gate)?);
            call.expect_shape(&gate, &value.shape())?;
            let weights = [value, gate].map(|weights| as_batch(weights.with(weights.layout.t())));
            let plain = Problem::new(a, weights[0], call.output("y", y)?);
            self.flattened(call, plain, &shape, |call, gated| match a.dtype.size() {
                2 => launch::run(call, &Problem { formula: Formula::Gated(&weights[1]), ..*gated }, false),
                _ => in_two_products(call, gated, |call, half, index| {
                    launch::run(call, &Problem { b: weights[index], ..*half }, false)
                }),
            })
        })
    }

    fn shape(&self, a: &[usize], value: WeightShape) -> Result<Dims> {
        value.result(OP, a, Groups::count(OP, self.offsets)?)
    }

    /// Has `multiply` compute the `plain` product, with the activation and the groups, if its result has this `shape`.
    fn flattened(
        &self,
        call: &mut Call,
        plain: Problem,
        shape: &[usize],
        multiply: impl FnOnce(&mut Call, &Problem) -> Result<()>,
    ) -> Result<()> {
        call.expect_shape(&plain.out, shape)?;
        self.offsets.map_or(Ok(()), |_| expect_16_bits(call, &plain.a))?;
        let groups = Groups::of(call, self.offsets, &plain.a, Grouping::Rows)?;
        if plain.out.is_empty() {
            return Ok(());
        }
        let (activation, is_invariant) = (self.activation.on_device(), self.batch_invariant);
        let mut gated = Problem { activation, is_invariant, groups: groups.as_ref(), ..plain };
        gated.flatten(call)?;
        multiply(call, &gated)
    }
}

/// Has `multiply` compute the gates, which are its product 1, and then the values, and joins them.
fn in_two_products(
    call: &mut Call,
    gated: &Problem,
    multiply: impl Fn(&mut Call, &Problem, usize) -> Result<()>,
) -> Result<()> {
    let (out, gates) = (gated.out, as_matrix(call.scratch(gated.element, &gated.out.shape())?));
    multiply(call, &Problem { activation: gated.activation, ..gated.bare(gates) }, 1)?;
    multiply(call, &gated.bare(out), 0)?;
    let operands = Operands { inputs: [&out, &gates], outputs: [Some(&out)], order: Order::Fastest };
    let args = |walk| elementwise::Args { walk, scalars: Default::default() };
    // SAFETY: all operands have the kernel's type.
    unsafe { operands.launch(call, &TIMES_GATE, gated.element.on_device(), args) }
}
