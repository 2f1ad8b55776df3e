//! Reductions of a matrix.

use super::{Workload, workload};
use crate::check::{Checker, Tolerance, samples};
use crate::data::Data;
use anyhow::Result;
use warpsmith::{Float, Tensor, argmax_into, max_into, sum_into};

/// Compares `found` with `reference` of some of the lines along `axis`.
fn check_lines<T: Float>(
    checker: &mut Checker,
    (x, axis): (&Tensor<T>, usize),
    found: &[f64],
    reference: fn(&[f64]) -> f64,
    tolerance: Tolerance,
) -> Result<()> {
    let lines = samples(found.len());
    let expected = lines.iter().map(|&line| Ok(reference(&checker.read(x.select(1 - axis, line)?)?)));
    let expected = expected.collect::<Result<Vec<_>>>()?;
    let found: Vec<f64> = lines.iter().map(|&line| found[line]).collect();
    checker.compare(&format!("y at {lines:?}"), &found, &expected, tolerance)
}

fn largest(line: &[f64]) -> f64 {
    line.iter().copied().fold(f64::NEG_INFINITY, f64::max)
}

pub fn sum<T: Float>(data: &mut Data, shape: &[usize], axis: usize) -> Result<Workload> {
    workload(
        (data.input::<T>(shape)?, data.output::<T>(&[shape[1 - axis]])?),
        move |stream, (x, y)| sum_into(stream, &*x, axis, y),
        move |checker, (x, y)| {
            let found = checker.read(y.view())?;
            check_lines(checker, (x, axis), &found, |line| line.iter().sum(), Tolerance::of::<T>())
        },
    )
}

pub fn sum_all<T: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    workload(
        (data.input::<T>(shape)?, data.output::<T>(&[])?),
        |stream, (x, y)| sum_into(stream, &*x, None, y),
        |checker, (x, y)| {
            let expected = checker.stream.download(x)?.into_iter().map(T::to_f64).sum();
            checker.compare("y", &checker.read(y.view())?, &[expected], Tolerance::of::<T>())
        },
    )
}

pub fn max<T: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    workload(
        (data.input::<T>(shape)?, data.output::<T>(&shape[..1])?),
        |stream, (x, y)| max_into(stream, &*x, 1, y),
        |checker, (x, y)| {
            let found = checker.read(y.view())?;
            check_lines(checker, (x, 1), &found, largest, Tolerance::EXACT)
        },
    )
}

pub fn argmax<T: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    workload(
        (data.input::<T>(shape)?, data.output_of(-1i32, &shape[..1])?),
        |stream, (x, y)| argmax_into(stream, &*x, 1, y),
        |checker, (x, y)| {
            let found: Vec<f64> = checker.stream.download(y)?.into_iter().map(f64::from).collect();
            let first_largest = |line: &[f64]| {
                let largest = largest(line);
                line.iter().take_while(|&&value| value < largest).count() as f64
            };
            check_lines(checker, (x, 1), &found, first_largest, Tolerance::EXACT)
        },
    )
}
