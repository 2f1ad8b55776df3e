//! The ops of the tests' table, which has their calls and their references.

macro_rules! tests_for {
    ($($name:ident),*) => {};
}

#[path = "../../../tests/ops/row_ops/table.rs"]
#[expect(dead_code, reason = "the tolerance is the tests'")]
pub mod table;

use super::{Workload, workload};
use crate::check::samples;
use crate::data::Data;
use anyhow::Result;
use table::RowOp;
use warpsmith::{Float, Tensor};

pub fn build<T: Float>(data: &mut Data, op: RowOp<T>, shape: &[usize]) -> Result<Workload> {
    let inputs: Result<Vec<_>> = op.input_shapes(shape[0], shape[1]).iter().map(|s| data.input(s)).collect();
    workload(
        (inputs?, data.output::<T>(shape)?),
        move |stream, (inputs, y)| match &inputs[..] {
            // A list on the heap would count in the host's time.
            [x] => (op.call)(stream, &[x.view()], y.view_mut()),
            inputs => (op.call)(stream, &inputs.iter().map(Tensor::view).collect::<Vec<_>>(), y.view_mut()),
        },
        move |checker, (inputs, y)| {
            samples(y.shape()[0]).into_iter().try_for_each(|row| {
                let read = |input: &Tensor<T>| match input.shape() {
                    [_] => checker.read(input.view()),
                    _ => checker.row(input, row),
                };
                let rows = inputs.iter().map(read).collect::<Result<Vec<_>>>()?;
                let expected = (op.reference)(&rows.iter().map(Vec::as_slice).collect::<Vec<_>>());
                checker.expect_row("y", y, row, &expected)
            })
        },
    )
}
