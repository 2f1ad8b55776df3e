//! Rotary position embedding.

mod cache;

pub use cache::CacheWrite;

use crate::{DType, Float, Gradient, Id, Input, Result, Stream, Tensor, View, ViewMut};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::ids::Ids;
use warpsmith_blocks::nest::Nest;
use warpsmith_kernels::rope::{Args, Frequencies, HEADS, Heads, Packing, ROPE, THREADS};
use warpsmith_runtime::kit::{Call, Dims, Operand, RawGradient, RawView, allocating};
use warpsmith_simt::{Geometry, Global};

/// Rotary position embedding: turns pair `j` of each head, `(a, b)`, into `(a cos - b sin, b cos + a sin)`, by an
/// angle of `position * base^(-2j / width)`.
///
/// `x` is `[batch.., tokens, heads, width]`; with heads before tokens, transpose the view. Any view is taken where it
/// lies, so the queries and keys of a packed tensor can be turned in place, in one call.
///
/// Angles are reduced in f64, so they are as accurate at position 10^8 as at 1.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// // Two tokens, each with one head of q, of k and of v.
/// let mut qkv = stream.upload(&[1.0f32, 0.0].repeat(6), [2, 3, 2])?;
/// Rope::new(10_000.0).forward_into(&stream, InPlace, qkv.view_mut().slice(1, ..2)?)?;
/// let second = stream.download(qkv.select(0, 1)?)?;
/// assert!((second[0] - 1f32.cos()).abs() < 1e-6 && (second[1] - 1f32.sin()).abs() < 1e-6);
/// assert_eq!(second[4..], [1.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Rope<'a> {
    spectrum: Spectrum<'a>,
    interleaved: bool,
    rotary_width: Option<usize>,
    start: u64,
    positions: Option<RawView<'a>>,
}

#[derive(Clone, Copy, Debug)]
enum Spectrum<'a> {
    Base(f64),
    Table(RawView<'a>),
}

/// What tells the two passes apart.
struct Pass {
    op: &'static str,
    input: &'static str,
    output: &'static str,
    direction: f64,
}

const FORWARD: Pass = Pass { op: "rope", input: "x", output: "y", direction: 1.0 };
const BACKWARD: Pass = Pass { op: "rope_backward", input: "dy", output: "dx", direction: -1.0 };

impl<'a> Rope<'a> {
    /// With a finite, positive `base`. Pair `j` is columns `j` and `j + width / 2`, and positions count the tokens from 0.
    pub fn new(base: f64) -> Self {
        Self::of(Spectrum::Base(base))
    }

    /// As [`new`](Self::new), but pair `j` turns by `position * frequencies[j]` radians, as scaled and extended
    /// variants need. The table is f32 or f64, with an element for each pair.
    pub fn with_frequencies<F: Float>(frequencies: impl Into<View<'a, F>>) -> Self {
        Self::of(Spectrum::Table(frequencies.into().raw()))
    }

    fn of(spectrum: Spectrum<'a>) -> Self {
        Self { spectrum, interleaved: false, rotary_width: None, start: 0, positions: None }
    }

    /// Whether pair `j` is columns `2j` and `2j + 1`, as in GPT-J, rather than one of each half, as in Llama.
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self { interleaved, ..self }
    }

    /// Turns the first `width` columns of each head as if there were no others, and passes the rest through.
    pub fn rotary_width(self, width: usize) -> Self {
        Self { rotary_width: Some(width), ..self }
    }

    /// Adds `start` to every position.
    pub fn start(self, start: u64) -> Self {
        Self { start, ..self }
    }

    /// Reads each token's position from the device. `positions` broadcasts to `[batch.., tokens]`.
    pub fn positions<I: Id>(self, positions: impl Into<View<'a, I>>) -> Self {
        Self { positions: Some(positions.into().raw()), ..self }
    }

    /// The result, as a new tensor.
    pub fn forward<'x, T: Float>(&self, stream: &Stream, x: impl Into<View<'x, T>>) -> Result<Tensor<T>> {
        let x = x.into();
        allocating(stream, FORWARD.op, x.shape(), |y| self.forward_into(stream, x, y))
    }

    /// Writes the result into `y`.
    pub fn forward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<Input<'x, T>>,
        y: impl Into<ViewMut<'x, T>>,
    ) -> Result<()> {
        self.run(stream, FORWARD, x.into().raw(), y.into().raw().into())
    }

    /// The gradient of `x`, which is `dy` turned back.
    pub fn backward<'x, T: Float>(&self, stream: &Stream, dy: impl Into<View<'x, T>>) -> Result<Tensor<T>> {
        let dy = dy.into();
        allocating(stream, BACKWARD.op, dy.shape(), |dx| self.backward_into(stream, dy, dx))
    }

    /// Writes the gradient of `x` into `dx`.
    pub fn backward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        dy: impl Into<Input<'x, T>>,
        dx: impl Into<Gradient<'x, T>>,
    ) -> Result<()> {
        self.run(stream, BACKWARD, dy.into().raw(), dx.into().raw())
    }

    fn run(&self, stream: &Stream, pass: Pass, input: Option<RawView>, output: RawGradient) -> Result<()> {
        stream.call(pass.op, |call| {
            let y = call.gradient(pass.output, output)?;
            let x = call.input_or(pass.input, input, &y)?;
            call.expect_shape(&y, &x.shape())?;
            let (shape, rank) = (x.shape(), x.rank());
            let [.., _, heads, width] = *shape else {
                return Err(call.invalid(x.name, "a shape [batch.., tokens, heads, width]", shape));
            };
            let rotary_width = self.checked_rotary_width(call, &x, width)?;
            let frequencies = self.frequencies(call, rotary_width / 2)?;
            let (positions, position_strides) = self.token_positions(call, &shape[..rank - 2])?;

            let packing = self.packing(&[x, y], rotary_width);
            let lanes = packing.lanes(x.dtype.on_device());
            let turning = rotary_width / (2 * lanes);
            let passed = if input.is_none() && !y.accumulate { 0 } else { width - rotary_width };
            let (shares, groups) = (turning + passed.div_ceil(2 * lanes), heads.div_ceil(HEADS));
            let (step, gap) = if self.interleaved && packing == Packing::Single {
                (2, 1)
            } else {
                (lanes, rotary_width / 2)
            };
            let strides = |axis| [x.layout.strides[axis], y.layout.strides[axis], position_strides[axis]];
            let len = shape[..rank - 2].iter().product::<usize>();
            let args = Args {
                x: heads_of(&x),
                y: heads_of(&y),
                accumulate: y.accumulate,
                tokens: Nest::new((0..rank - 2).rev().map(|axis| (shape[axis], strides(axis)))),
                len,
                positions,
                start: self.start as f64,
                frequencies,
                direction: pass.direction,
                heads,
                groups: Divisor::new(groups),
                shares: Divisor::new(shares),
                turning,
                step,
                gap,
                rotary_width,
                width,
            };
            let geometry =
                Geometry::new(call.blocks((len * groups * shares).div_ceil(THREADS as usize))?, THREADS);
            // SAFETY: the operands have these strides, and the alignment that the packing needs. Each element goes to
            // one thread, which reads it before it writes it.
            unsafe { call.launch(ROPE.get(x.dtype.on_device(), packing), geometry, &args) }
        })
    }

    fn checked_rotary_width(&self, call: &Call, x: &Operand, width: usize) -> Result<usize> {
        match self.rotary_width {
            None if width.is_multiple_of(2) => Ok(width),
            None => Err(call.invalid(x.name, "heads of an even width", x.shape())),
            Some(rotary) if rotary.is_multiple_of(2) && rotary <= width => Ok(rotary),
            Some(rotary) => {
                Err(call.invalid("rotary_width", format!("an even number up to {width}"), rotary))
            }
        }
    }

    fn frequencies(&self, call: &mut Call, pairs: usize) -> Result<Frequencies> {
        let geometric = |base: f64| {
            let log_ratio = -base.ln() / pairs.max(1) as f64;
            let first = std::array::from_fn(|pair| (pair as f64 * log_ratio).exp());
            Frequencies { table: Global::NULL, wide: false, log_ratio, first }
        };
        let table = match self.spectrum {
            Spectrum::Base(base) if base.is_finite() && base > 0.0 => return Ok(geometric(base)),
            Spectrum::Base(base) => return Err(call.invalid("base", "a finite, positive number", base)),
            Spectrum::Table(table) => call.input("frequencies", table)?,
        };
        call.expect_shape(&table, &[pairs])?;
        if table.dtype != table.dtype.real() {
            return Err(call.invalid(table.name, "f32 or f64", table.dtype));
        }
        let dense = if table.is_dense() { table } else { call.dense_copy(&table)? };
        // Threads that turn nothing read the first pairs, which an empty table lacks.
        let table = if pairs > 0 { dense.pointer() } else { Global::NULL };
        Ok(Frequencies { table, wide: dense.dtype == DType::F64, ..geometric(1.0) })
    }

    /// The positions, and their strides along the axes of `tokens`. Absent ones count along the last.
    fn token_positions(&self, call: &mut Call, tokens: &[usize]) -> Result<(Ids, Dims)> {
        let Some(positions) = call.optional_input("positions", self.positions)? else {
            return Ok((
                Ids::ABSENT,
                (1..=tokens.len()).map(|axes| usize::from(axes == tokens.len())).collect(),
            ));
        };
        let ids = Ids {
            base: positions.pointer(),
            element: positions.dtype.on_device(),
            is_ready: positions.is_ready(),
            ..Ids::ABSENT
        };
        Ok((ids, call.broadcast(&positions, tokens)?.layout.strides))
    }

    fn packing(&self, operands: &[Operand], rotary_width: usize) -> Packing {
        let lanes = operands[0].dtype.lanes();
        let packs = |operand: &Operand| {
            let mut axes = operand.layout.axes().rev();
            operand.is_aligned()
                && axes.next().is_some_and(|(width, stride)| stride == 1 && width.is_multiple_of(lanes))
                && axes.all(|(size, stride)| size == 1 || stride.is_multiple_of(lanes))
        };
        match rotary_width.is_multiple_of(2 * lanes) && operands.iter().all(packs) {
            true if self.interleaved => Packing::Interleaved,
            true => Packing::Halves,
            false => Packing::Single,
        }
    }
}

fn heads_of(operand: &Operand) -> Heads {
    let (strides, rank) = (operand.layout.strides, operand.rank());
    Heads { base: operand.pointer(), head_stride: strides[rank - 2], column_stride: strides[rank - 1] }
}
