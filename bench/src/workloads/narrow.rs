//! Products with FP8 factors or int4 weights, and products in groups.

use super::{Workload, workload};
use crate::check::{Checker, Tolerance, dot, samples};
use crate::data::{Data, bytes};
use anyhow::{Result, bail};
use warpsmith::*;

const GROUP: usize = 128;
/// Within a step, Hopper keeps about 14 bits of an FP8 sum.
const FP8_ERROR: f64 = 2e-3;

#[expect(clippy::large_enum_variant, reason = "a workload has one")]
enum Factors<T> {
    Plain,
    Fp8([Fp8Tensor; 2]),
    Int4(QuantizedWeight<T>),
}

/// The largest group has about four times the rows of the smallest.
fn uneven_offsets(groups: usize, rows: usize) -> Vec<u32> {
    let before = |end: usize| (0..end).map(|group| groups + 3 * (group * 37 % groups)).sum::<usize>();
    (0..=groups).map(|group| (rows * before(group) / before(groups)) as u32).collect()
}

/// What a `row` of a `matrix` stands for.
fn fp8_row(checker: &Checker, tensor: &Fp8Tensor, matrix: usize, row: usize) -> Result<Vec<f64>> {
    let ([rows, columns], rank) =
        (tensor.scaling.block().map(|side| side.unwrap_or(usize::MAX)), tensor.values.shape().len());
    let (values, scales) = match rank {
        3 => (tensor.values.select(0, matrix)?, tensor.scales.select(0, matrix)?),
        _ => (tensor.values.view(), tensor.scales.view()),
    };
    let (values, scales) =
        (checker.stream.download(values.select(0, row)?)?, checker.read(scales.select(0, row / rows)?)?);
    Ok(values
        .iter()
        .enumerate()
        .map(|(column, value)| f64::from(value.to_f32()) * scales[column / columns])
        .collect())
}

/// What int4 with no zero points makes of a `row`.
fn int4_row<T: Float>(row: &[f64]) -> Vec<f64> {
    let round = |value: f32| T::from_f64(value.into()).to_f64();
    let nearest = |group: &[f64]| {
        let scale =
            round(group.iter().fold(0.0, |largest, value| value.abs().max(largest)) as f32 * 2.0 / 15.0)
                as f32;
        Vec::from_iter(
            group
                .iter()
                .map(|&value| round((value as f32 / scale).round_ties_even().clamp(-8.0, 7.0) * scale)),
        )
    };
    row.chunks(GROUP).flat_map(nearest).collect()
}

/// `shape` is `[m, n, k]`, after the number of groups if there are any. Rounding the factors is not timed.
pub fn product<T: Float>(data: &mut Data, op: &str, shape: &[usize]) -> Result<Workload> {
    let (groups, &[m, n, k]) = shape.split_at(shape.len().saturating_sub(3)) else {
        bail!("a product has m, n and k")
    };
    let (stream, a, b) =
        (data.stream, data.input::<T>(&[m, k])?, data.input::<T>(&[groups, &[n, k]].concat())?);
    let in_fp8 = |of_a, of_b| {
        anyhow::Ok(Factors::Fp8([quantize_fp8(stream, &a, of_a)?, quantize_fp8(stream, &b, of_b)?]))
    };
    let factors = match op.rsplit('_').next() {
        Some("fp8") => in_fp8(Scaling::RowBlocks, Scaling::Blocks)?,
        Some("rowwise") => in_fp8(Scaling::Row, Scaling::Row)?,
        Some("tensorwise") => in_fp8(Scaling::Tensor, Scaling::Tensor)?,
        Some("int4") => Factors::Int4(QuantizedWeight::quantize(stream, &b, IntFormat::int4().group(GROUP))?),
        _ => Factors::Plain,
    };
    data.bytes_read = match &factors {
        Factors::Plain => data.bytes_read,
        Factors::Fp8(both) => both.iter().map(|factor| bytes(&factor.values) + bytes(&factor.scales)).sum(),
        Factors::Int4(weight) => bytes(&a) + weight.bytes(),
    };
    let starts = uneven_offsets(groups.iter().product(), m);
    let offsets = (!groups.is_empty()).then(|| data.upload(&starts)).transpose()?;
    workload(
        (a, b, factors, offsets, data.output::<T>(&[m, n])?),
        |stream, (a, b, factors, offsets, out)| match (offsets.as_ref().map(GroupedMatmul::new), &*factors) {
            (None, Factors::Plain) => matmul_into(stream, &*a, b.t(), out),
            (None, Factors::Fp8([a, b])) => Matmul::new().forward_fp8_into(stream, a, b, out),
            (None, Factors::Int4(b)) => Matmul::new().forward_quantized_into(stream, &*a, b, out),
            (Some(op), Factors::Plain) => op.forward_into(stream, &*a, b.t(), out),
            (Some(op), Factors::Fp8([a, b])) => op.forward_fp8_into(stream, a, b, out),
            (Some(op), Factors::Int4(b)) => op.forward_quantized_into(stream, &*a, b, out),
        },
        move |checker, (a, b, factors, _, out)| {
            let (mut found, mut expected, mut tolerance) = (Vec::new(), Vec::new(), Tolerance::of::<T>());
            for (row, column) in
                samples(m).into_iter().flat_map(|row| samples(n).into_iter().map(move |column| (row, column)))
            {
                let group = starts.partition_point(|&start| start as usize <= row) - 1;
                let weights = checker.read(b.reshape([b.len() / k, k])?.select(0, group * n + column)?)?;
                expected.push(match factors {
                    Factors::Plain => dot(&checker.row(a, row)?, &weights),
                    Factors::Int4(_) => dot(&checker.row(a, row)?, &int4_row::<T>(&weights)),
                    Factors::Fp8([a, b]) => {
                        tolerance.of_largest = FP8_ERROR;
                        dot(&fp8_row(checker, a, 0, row)?, &fp8_row(checker, b, group, column)?)
                    }
                });
                found.push(checker.row(out, row)?[column]);
            }
            checker.compare("the samples of out", &found, &expected, tolerance)
        },
    )
}

/// Rows to FP8, in blocks of 1 x 128.
pub fn quantize<T: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    let (x, scaling) = (data.input::<T>(shape)?, Scaling::RowBlocks);
    let (values, scales) =
        (data.output_of(F8E4M3::MAX, shape)?, data.output(&scaling.shape_of_scales(shape))?);
    workload(
        (x, Fp8Tensor { values, scales, scaling }),
        |stream, (x, y)| quantize_fp8_into(stream, &*x, y),
        |checker, (x, y)| {
            for row in samples(x.shape()[0]) {
                let nearest = |block: &[f64]| {
                    let scale =
                        block.iter().fold(0.0, |largest, value| value.abs().max(largest)) as f32 / 448.0;
                    Vec::from_iter(block.iter().map(|&value| {
                        f64::from(F8E4M3::from_f32(value as f32 / scale).to_f32()) * f64::from(scale)
                    }))
                };
                let expected = Vec::from_iter(checker.row(x, row)?.chunks(Scaling::BLOCK).flat_map(nearest));
                checker.compare(
                    &format!("row {row}"),
                    &fp8_row(checker, y, 0, row)?,
                    &expected,
                    Tolerance::EXACT,
                )?;
            }
            Ok(())
        },
    )
}
