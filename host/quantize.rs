//! Rounding to FP8, with scales.

use crate::{Activation, DType, Float, Fp8Tensor, Fp8ViewMut, Result, Scaling, Stream, View};
use warpsmith_blocks::activation;
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::octets::{OCTET, Octets};
use warpsmith_kernels::quantize::{Args, QUANTIZE, SHARED_BYTES, THREADS};
use warpsmith_runtime::kit::{Call, Operand, RawView};
use warpsmith_simt::Geometry;

const OP: &str = "quantize_fp8";
const TURNS: usize = 4;
/// The threads of a block that has a part of a row.
const PART_THREADS: u32 = 128;
const MOST_PARTS: usize = u16::MAX as usize;

/// `x` in FP8. See [`QuantizeFp8`].
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let x = stream.upload(&[896.0f32, -3.0], [1, 2])?;
/// let y = quantize_fp8(&stream, &x, Scaling::Row)?;
/// assert_eq!(stream.download(&y.scales)?, [2.0]);
/// assert_eq!(stream.download(&y.values)?, [448.0, -1.5].map(F8E4M3::from_f32));
/// # Ok::<(), Error>(())
/// ```
pub fn quantize_fp8<'a, T: Float>(
    stream: &Stream,
    x: impl Into<View<'a, T>>,
    scaling: Scaling,
) -> Result<Fp8Tensor> {
    QuantizeFp8::new().forward(stream, x, scaling)
}

/// Writes [`quantize_fp8`] into `y`, with its scaling.
pub fn quantize_fp8_into<'a, T: Float>(
    stream: &Stream,
    x: impl Into<View<'a, T>>,
    y: impl Into<Fp8ViewMut<'a>>,
) -> Result<()> {
    QuantizeFp8::new().forward_into(stream, x, y)
}

/// Rounds an `x` of f16, bf16 or f32 to FP8, if wanted after a step whose result is not rounded or stored.
///
/// A scale is the largest magnitude among its numbers over 448, and at least [`f32::MIN_POSITIVE`], so zeros stay zeros. A
/// value is its number over that scale, rounded to nearest. An infinity counts as [`f32::MAX`]. A NaN stays one, and does
/// not change the scale.
///
/// [`Scaling::Row`] and [`Scaling::RowBlocks`] take one launch, and a row's bits depend on that row alone.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct QuantizeFp8<'a> {
    step: Option<Step<'a>>,
}

#[derive(Clone, Copy, Debug)]
enum Step<'a> {
    Norm { eps: f64, weight: RawView<'a> },
    Gate { activation: Activation, gate: RawView<'a> },
}

impl<'a> QuantizeFp8<'a> {
    /// Of `x` itself.
    pub fn new() -> Self {
        Self::default()
    }

    /// Of `RmsNorm::new(eps).weight(weight)` of `x`.
    pub fn rms_norm<W: Float>(eps: f64, weight: impl Into<View<'a, W>>) -> Self {
        Self { step: Some(Step::Norm { eps, weight: weight.into().raw() }) }
    }

    /// Of `x * activation(gate)`, where `gate` has the shape and type of `x`.
    pub fn gated<G: Float>(activation: Activation, gate: impl Into<View<'a, G>>) -> Self {
        Self { step: Some(Step::Gate { activation, gate: gate.into().raw() }) }
    }

    /// The result, as a new tensor.
    pub fn forward<'x, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<View<'x, T>>,
        scaling: Scaling,
    ) -> Result<Fp8Tensor> {
        let x = x.into();
        let mut y = stream.allocate_fp8(OP, x.shape(), scaling)?;
        self.forward_into(stream, x, &mut y).map(|()| y)
    }

    /// Writes the result into `y`, with its scaling.
    pub fn forward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<View<'x, T>>,
        y: impl Into<Fp8ViewMut<'x>>,
    ) -> Result<()> {
        self.run(stream, x.into().raw(), y.into())
    }

    fn run(&self, stream: &Stream, x: RawView, y: Fp8ViewMut) -> Result<()> {
        stream.call(OP, |call| {
            let (x, y) = (call.input("x", x)?, call.fp8_output(["y", "y_scales"], y)?);
            call.expect_f32_or_narrower(&x)?;
            let (rows, width) = match *x.shape() {
                [] => return Err(call.invalid("x", "at least one axis", x.shape())),
                [width] => (1, width),
                [.., rows, width] => (rows, width),
            };
            call.expect_shape(&y.values, &x.shape())?;
            let second = self.checked_step(call, &x, width)?;
            if x.is_empty() {
                return call.fill(f32::MIN_POSITIVE, &y.scales);
            }
            let (eps, activation) = match self.step {
                Some(Step::Norm { eps, .. }) => (eps, activation::Activation::Identity),
                Some(Step::Gate { activation, .. }) => (0.0, activation.on_device()),
                None => (0.0, activation::Activation::Identity),
            };
            let ([rows_a_scale, columns], mut largest) = (y.scaling.block(), Octets::ABSENT);
            let rows_a_scale = rows_a_scale.unwrap_or(rows).min(rows);
            if rows_a_scale > 1 {
                let scratch = call.scratch(DType::U32, &y.scales.shape())?;
                call.fill(0u32, &scratch)?;
                largest = scratch.octets();
            }
            // Many rows get several turns of a few threads, which pays for a block's start. A few rows get one turn.
            let (x_octets, is_few) =
                (call.octets_to_read(&x)?, x.len() / width < call.multiprocessors() as usize);
            let stands_alone = columns.is_some() && !matches!(self.step, Some(Step::Norm { .. }));
            let turns = if is_few { 1 } else { TURNS };
            let threads = Octets { width: width.div_ceil(turns), ..x_octets }.threads(if stands_alone {
                PART_THREADS
            } else {
                THREADS
            });
            let turn = OCTET * threads as usize;
            let part = if stands_alone {
                (turns * turn).max(width.div_ceil(MOST_PARTS).next_multiple_of(turn))
            } else {
                width
            };
            let args = Args {
                x: x_octets,
                second: second.map_or(Ok(Octets::ABSENT), |second| call.octets_to_read(&second))?,
                is_wide: second.is_some_and(|second| second.dtype != x.dtype),
                eps,
                activation,
                values: call.octets_to_write(&y.values)?,
                scales: call.octets_to_write(&y.scales)?,
                largest,
                rows: Divisor::new(rows),
                rows_a_scale: Divisor::new(rows_a_scale),
                by_blocks: columns.is_some(),
                part,
            };
            let kernel = QUANTIZE.get(x.dtype.on_device(), matches!(self.step, Some(Step::Gate { .. })));
            let geometry =
                Geometry::new((call.blocks(x.len() / width)?, width.div_ceil(part) as u32), threads)
                    .with_shared_bytes(SHARED_BYTES);
            let measuring = (rows_a_scale > 1).then_some(Args { values: Octets::ABSENT, ..args });
            // SAFETY: the operands have these shapes and strides. Each block writes its own row, and one of them each scale.
            measuring
                .iter()
                .chain([&args])
                .try_for_each(|args| unsafe { call.launch(kernel, geometry, args) })
        })
    }

    /// The norm's weight, or the gate.
    fn checked_step(&self, call: &mut Call, x: &Operand, width: usize) -> Result<Option<Operand>> {
        match self.step {
            None => Ok(None),
            Some(Step::Norm { eps, weight }) => {
                let weight = call.input("weight", weight)?;
                call.expect_eps(eps)?;
                call.expect_in_range("eps", eps, x.dtype)?;
                call.expect_shape(&weight, &[width])?;
                call.expect_type_or_wider(&weight, x.dtype).map(|()| Some(weight))
            }
            Some(Step::Gate { gate, .. }) => {
                let gate = call.input("gate", gate)?;
                call.expect_shape(&gate, &x.shape())?;
                call.expect_type(&gate, x.dtype).map(|()| Some(gate))
            }
        }
    }
}
