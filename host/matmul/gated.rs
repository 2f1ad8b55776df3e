//! The first half of a gated feed-forward layer, as one product.

use super::problem::{Formula, Problem};
use super::{Activation, launch, result_shape};
use crate::{Error, Float, Result, Stream, Tensor, View, ViewMut};
use warpsmith_blocks::formula::elementwise;
use warpsmith_kernels::matmul::gated::TIMES_GATE;
use warpsmith_runtime::kit::{Dims, Layout, Operand, Operands, Order, RawView, allocating};

const OP: &str = "gated_matmul";

/// `y = (a @ value) * activation(a @ gate)`, for an `a` of `[..., m, k]` and two weights of `[k, n]`: SwiGLU and GeGLU.
///
/// With 16-bit factors it is one launch, and neither product is rounded or stored. The weights may be two tensors, or
/// views of one. Layouts are as for [`Matmul`](super::Matmul), but an `a` that is not contiguous along k is copied, and
/// so may be two weights with different strides.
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
pub struct GatedMatmul {
    activation: Activation,
    batch_invariant: bool,
}

impl GatedMatmul {
    /// With the `activation` of the gate.
    pub fn new(activation: Activation) -> Self {
        Self { activation, batch_invariant: false }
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
        allocating(stream, OP, &shape_of(a.raw(), value.raw())?, |y| {
            self.forward_into(stream, a, value, gate, y)
        })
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

    fn run(&self, stream: &Stream, [a, value, gate]: [RawView; 3], y: RawView) -> Result<()> {
        stream.call(OP, |call| {
            let shape = shape_of(a, value)?;
            let (a, value, gate, y) = (
                call.input("a", a)?,
                call.input("value", value)?,
                call.input("gate", gate)?,
                call.output("y", y)?,
            );
            call.expect_shape(&gate, &value.shape())?;
            call.expect_shape(&y, &shape)?;
            if y.is_empty() {
                return Ok(());
            }
            let merges = |operand: &Operand| operand.layout.merged_stride(0..operand.rank() - 1).is_some();
            let a = as_matrix(if merges(&a) { a } else { call.dense_copy(&a)? });
            let out = as_matrix(if merges(&y) { y } else { call.staged(&y, false)? });
            let [b, gate] = [value, gate].map(|weights| as_matrix(weights.with(weights.layout.t())));
            let gated = Problem {
                a,
                b,
                out,
                saved: None,
                inputs: [None; _],
                scalars: [1.0; _],
                activation: self.activation.on_device(),
                formula: Formula::Gated(&gate),
                is_invariant: self.batch_invariant,
            };
            if a.dtype.size() == 2 {
                return launch::run(call, &gated, false);
            }
            let gates = as_matrix(call.scratch(a.dtype, &out.shape())?);
            launch::run(
                call,
                &Problem { b: gate, activation: gated.activation, ..gated.bare(gates) },
                false,
            )?;
            launch::run(call, &gated.bare(out), false)?;
            let operands = Operands { inputs: [&out, &gates], outputs: [Some(&out)], order: Order::Fastest };
            let args = |walk| elementwise::Args { walk, scalars: Default::default() };
            // SAFETY: all operands have the kernel's type.
            unsafe { operands.launch(call, &TIMES_GATE, a.dtype.on_device(), args) }
        })
    }
}

fn shape_of(a: RawView, value: RawView) -> Result<Dims> {
    let (a, value) = (a.layout().shape, value.layout().shape);
    match (a.last(), &*value) {
        (Some(k), [rows, _]) if k == rows => result_shape(OP, &a, &value),
        (None, _) => result_shape(OP, &a, &value),
        (Some(k), _) => Err(Error::invalid(OP, "value", format!("a shape [{k}, n], since a has {a}"), value)),
    }
}

/// An `operand` whose leading axes merge, as a simplified product's one matrix.
fn as_matrix(operand: Operand) -> Operand {
    let (Layout { shape, strides, offset }, last) = (operand.layout, operand.rank() - 1);
    let rows = (shape[..last].iter().product(), operand.layout.merged_stride(0..last).unwrap_or(0));
    let axes = [(1, 0), (1, 0), rows, (shape[last], strides[last])];
    let strides = axes.map(|(size, stride)| if size > 1 { stride } else { 0 });
    operand.with(Layout { shape: axes.map(|(size, _)| size).into(), strides: strides.into(), offset })
}
