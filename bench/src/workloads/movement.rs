//! Ops that only move data.

use super::{Workload, workload};
use crate::check::{Tolerance, samples};
use crate::data::Data;
use anyhow::Result;
use warpsmith::{Float, Tensor, View, copy_into};

pub fn copy<T: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    copy_of::<T>(data, shape, Tensor::view)
}

pub fn transpose<T: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    copy_of::<T>(data, shape, Tensor::t)
}

fn copy_of<T: Float>(data: &mut Data, shape: &[usize], view: fn(&Tensor<T>) -> View<T>) -> Result<Workload> {
    let x = data.input::<T>(shape)?;
    let y = data.output::<T>(view(&x).shape())?;
    workload(
        (x, y),
        move |stream, (x, y)| copy_into(stream, view(x), y),
        move |checker, (x, y)| {
            samples(y.shape()[0]).into_iter().try_for_each(|row| {
                let expected = checker.read(view(x).select(0, row)?)?;
                checker.compare(&format!("y, row {row}"), &checker.row(y, row)?, &expected, Tolerance::EXACT)
            })
        },
    )
}
