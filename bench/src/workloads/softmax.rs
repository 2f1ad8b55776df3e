//! The masked softmax, and the backward passes of softmax and log-softmax, along rows.

use super::row_ops::table::log_softmax_of;
use super::{Workload, workload};
use crate::check::{dot, samples, zip_with};
use crate::data::Data;
use anyhow::Result;
use warpsmith::{
    Float, InPlace, MaskedSoftmax, log_softmax_backward_into, log_softmax_into, softmax_backward_into,
    softmax_into,
};

pub fn reference(x: &[f64]) -> Vec<f64> {
    log_softmax_of(x).into_iter().map(f64::exp).collect()
}

pub fn backward<T: Float>(data: &mut Data, shape: &[usize], log: bool) -> Result<Workload> {
    let mut y = data.input::<T>(shape)?;
    let forward = if log { log_softmax_into } else { softmax_into };
    forward(data.stream, InPlace, 1, &mut y)?;
    workload(
        (data.input::<T>(shape)?, y, data.output::<T>(shape)?),
        move |stream, (dy, y, dx)| {
            let backward = if log { log_softmax_backward_into } else { softmax_backward_into };
            backward(stream, &*dy, &*y, 1, dx)
        },
        move |checker, (dy, y, dx)| {
            samples(y.shape()[0]).into_iter().try_for_each(|row| {
                let (dy, y) = (checker.row(dy, row)?, checker.row(y, row)?);
                let sum = if log { dy.iter().sum() } else { dot(&dy, &y) };
                let expected =
                    zip_with(&dy, &y, |dy, y| if log { dy - y.exp() * sum } else { y * (dy - sum) });
                checker.expect_row("dx", dx, row, &expected)
            })
        },
    )
}

/// Scaled, and with one mask for all rows.
pub fn masked<T: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    const SCALE: f64 = 0.125;
    workload(
        (data.input::<T>(shape)?, data.input::<T>(&shape[1..])?, data.output::<T>(shape)?),
        |stream, (x, mask, y)| MaskedSoftmax::new().scale(SCALE).mask(&*mask).forward_into(stream, &*x, y),
        |checker, (x, mask, y)| {
            samples(x.shape()[0]).into_iter().try_for_each(|row| {
                let scores =
                    zip_with(&checker.row(x, row)?, &checker.read(mask.view())?, |x, mask| x * SCALE + mask);
                checker.expect_row("y", y, row, &reference(&scores))
            })
        },
    )
}
