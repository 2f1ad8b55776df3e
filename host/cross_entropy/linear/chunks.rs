//! Any pass, chunk by chunk: a product gives the logits, the loss replaces them with their gradient, and products take that back.

use super::LinearCrossEntropy;
use crate::cross_entropy::batch::Batch;
use crate::{DType, Matmul, Result, Stream};
use std::ops::Range;
use warpsmith_runtime::kit::{Call, Layout, Operand, RawGradient, RawView};

/// What the logits and the f32 sums may take together. It leaves 16 MiB of 1 GiB to vectors.
const MOST_BYTES: usize = (1 << 30) - (16 << 20);
const MOST_SUM_BYTES: usize = 256 << 20;
/// The most partial sums that a product leaves if it splits k, which it does only to fill a few waves of tiles.
const MOST_SPLIT_BYTES: usize = 96 << 20;
/// With fewer rows, adding to the weight's gradient takes longer than multiplying. More gain nothing.
const USUAL_ROWS: Range<usize> = 512..4096;
/// Chunks are cut at whole tiles of a product, and their rows padded to whole lines of the cache.
const TILE: usize = 128;
const LINE: usize = 64;
/// A mean's gradients would underflow in f16. None passes 1, so they can be this much larger until they are multiplied.
const F16_LIFT: f64 = (1 << 15) as f64;

pub struct Pass<'a> {
    /// `x`, the weight and the targets.
    pub inputs: [RawView<'a>; 3],
    pub loss: Option<RawView<'a>>,
    pub dloss: Option<RawView<'a>>,
    /// Of `x`, the weight and the bias.
    pub gradients: [Option<RawGradient<'a>>; 3],
}

/// The operands as matrices, and vectors as one row.
struct Layer {
    x: Operand,
    weight: Operand,
    bias: Option<Operand>,
    dx: Option<Operand>,
    /// Those of the weight and the bias.
    sums: [Option<Operand>; 2],
    /// What the gradients' products are multiplied by.
    alpha: f64,
}

impl Pass<'_> {
    pub fn run(&self, stream: &Stream, op: &'static str, settings: &LinearCrossEntropy) -> Result<()> {
        stream.call(op, |call| {
            let ([x, weight, targets], [dx, dweight, dbias]) = (self.inputs, self.gradients);
            let (x, weight, targets) =
                (call.input("x", x)?, call.input("weight", weight)?, call.input("targets", targets)?);
            let (loss, dloss) =
                (call.optional_output("loss", self.loss)?, call.optional_input("dloss", self.dloss)?);
            let (bias, dx) = (call.optional_input("bias", settings.bias)?, call.optional_gradient("dx", dx)?);
            let (dweight, dbias) =
                (call.optional_gradient("dweight", dweight)?, call.optional_gradient("dbias", dbias)?);
            let [ref axes @ .., width] = *x.shape() else {
                return Err(call.invalid("x", "an axis of channels", "shape []"));
            };
            let classes = match *weight.shape() {
                [classes, its_width] if its_width == width => classes,
                _ => {
                    return Err(call.invalid(
                        "weight",
                        format!("a shape [classes, {width}]"),
                        weight.shape(),
                    ));
                }
            };
            call.expect_shapes([dx.as_ref()], &x.shape())?;
            call.expect_shapes([dweight.as_ref()], &weight.shape())?;
            call.expect_shapes([bias.as_ref(), dbias.as_ref()], &[classes])?;
            [bias, dweight, dbias]
                .iter()
                .flatten()
                .try_for_each(|it| call.expect_type_or_wider(it, x.dtype))?;
            if settings.chunk_rows == Some(0) {
                return Err(call.invalid("chunk_rows", "at least 1", 0));
            }
            let mut batch =
                Batch::new(call, &settings.loss, x.dtype, (axes, classes), &targets, [loss, dloss])?;
            let mut alpha = 1.0;
            if x.dtype == DType::F16 && dloss.is_none() {
                (alpha, batch.gradient_scale) = (batch.gradient_scale / F16_LIFT, F16_LIFT);
            }

            let rows = targets.len();
            let x = if x.rows_merge() { x } else { call.dense_copy(&x)? };
            let dx =
                dx.map(|dx| if dx.rows_merge() { Ok(dx) } else { call.staged(&dx, false) }).transpose()?;
            let sums = [dweight, dbias.map(|dbias| in_rows(&dbias, 1))];
            let layer = Layer {
                x: in_rows(&x, rows),
                weight,
                bias,
                dx: dx.map(|dx| in_rows(&dx, rows)),
                sums,
                alpha,
            };
            layer.run(call, &batch, settings.chunk_rows)?;
            batch.finish(call)
        })
    }
}

impl Layer {
    fn run(&self, call: &mut Call, batch: &Batch, chunk_rows: Option<usize>) -> Result<()> {
        let (rows, classes, dtype) = (self.x.shape()[0], self.weight.shape()[0], self.x.dtype);
        let (pitch, is_widened) = (classes.next_multiple_of(LINE), |sum: &Operand| {
            sum.dtype.size() == 2 && 4 * sum.len() <= MOST_SUM_BYTES
        });
        let sum_bytes: usize =
            self.sums.iter().flatten().filter(|sum| is_widened(sum)).map(|sum| 4 * sum.len()).sum();
        let fitting =
            |others: usize| usual_chunk(rows, (MOST_BYTES - others) / (pitch * dtype.size()).max(1));
        let may_split = 2 * 4 * fitting(sum_bytes) * self.x.shape()[1] <= MOST_SPLIT_BYTES;
        let chunk =
            chunk_rows.unwrap_or_else(|| fitting(sum_bytes + if may_split { MOST_SPLIT_BYTES } else { 0 }));
        let logits = call.scratch(dtype, &[chunk.min(rows), pitch])?;
        let ones = self.sums[1].map(|_| call.ones(dtype, &[1, chunk.min(rows)])).transpose()?;

        // What the chunks so far have added up, and where all but the last add theirs.
        let mut so_far = self.sums.map(|sum| sum.filter(|sum| sum.accumulate));
        let mut running = self.sums;
        for sum in running.iter_mut().flatten().filter(|sum| chunk < rows && is_widened(sum)) {
            *sum = call.scratch(DType::F32, &sum.shape())?;
        }
        // With no rows, one empty chunk clears the sums.
        for first in (0..rows.max(1)).step_by(chunk) {
            let part = first..rows.min(first.saturating_add(chunk));
            let (x, logits) =
                (slice(&self.x, 0, part.clone())?, slice(&slice(&logits, 0, 0..part.len())?, 1, 0..classes)?);
            let sums = if part.end == rows { self.sums } else { running };
            call.apart(|call| {
                self.find_logits(call, &x, &logits)?;
                batch.run(call, first, &logits, self.dx.or(sums[0]).or(sums[1]).and(Some(&logits)))
            })?;
            let product = Matmul::new().alpha(self.alpha);
            if let Some(dx) = self.dx.map(|dx| slice(&dx, 0, part.clone())).transpose()? {
                call.apart(|call| {
                    product.multiply(call, [logits, self.weight], None, dx.accumulate.then_some(dx), dx)
                })?;
            }
            let ones = ones.map(|ones| slice(&ones, 1, 0..part.len())).transpose()?;
            let factors = [Some([logits.with(logits.layout.t()), x]), ones.map(|ones| [ones, logits])];
            for ((factors, sum), addend) in factors.into_iter().zip(sums).zip(so_far) {
                factors.zip(sum).map_or(Ok(()), |(factors, sum)| {
                    call.apart(|call| product.multiply(call, factors, None, addend, sum))
                })?;
            }
            so_far = sums;
        }
        Ok(())
    }

    /// The last few classes of an odd vocabulary have a product of their own, so that the others are stored in whole packs.
    fn find_logits(&self, call: &mut Call, x: &Operand, logits: &Operand) -> Result<()> {
        let classes = logits.shape()[1];
        let whole = classes - classes % logits.dtype.lanes();
        [0..whole, whole..classes].into_iter().try_for_each(|part| {
            let (weight, bias) = (
                slice(&self.weight, 0, part.clone())?,
                self.bias.map(|bias| slice(&bias, 0, part.clone())).transpose()?,
            );
            Matmul::new().multiply(
                call,
                [*x, weight.with(weight.layout.t())],
                bias,
                None,
                slice(logits, 1, part)?,
            )
        })
    }
}

/// The rows of each of as few equal chunks as there can be, where the memory has `room` for so many.
fn usual_chunk(rows: usize, room: usize) -> usize {
    let most = rows.div_ceil(4).next_multiple_of(TILE).clamp(USUAL_ROWS.start, USUAL_ROWS.end);
    let most = most.min(if room < TILE { room.max(1) } else { room / TILE * TILE });
    rows.div_ceil(rows.div_ceil(most).max(1)).next_multiple_of(TILE).clamp(1, most)
}

fn slice(operand: &Operand, axis: usize, part: Range<usize>) -> Result<Operand> {
    Ok(operand.with(operand.layout.slice(axis, part)?))
}

/// An `operand` whose leading axes merge into so many `rows`.
fn in_rows(operand: &Operand, rows: usize) -> Operand {
    let (layout, last) = (operand.layout, operand.rank() - 1);
    let strides = [layout.merged_stride(0..last).unwrap_or(0), layout.strides[last]];
    operand.with(Layout { shape: [rows, layout.shape[last]].into(), strides: strides.into(), ..layout })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_are_equal_and_within_their_room() {
        let cases = [
            (16384, 4120),
            (16384, 2060),
            (4097, 1 << 20),
            (600, 1 << 20),
            (5, 9),
            (1000, 0),
            (0, 7),
            (1 << 20, 9000),
        ];
        assert_eq!(cases.map(|(rows, room)| usual_chunk(rows, room)), [4096, 2048, 1152, 384, 9, 1, 1, 4096]);
    }
}
