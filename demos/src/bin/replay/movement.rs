//! The ops that gather and scatter.

use crate::case::Case;
use crate::vision::{self, size};
use anyhow::Result;
use warpsmith::*;

pub fn lookup<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let (table, ids) = (case.input("table")?, case.indices("ids")?);
    let y = embedding(stream, table, ids)?;
    case.output("y", &y)?;
    let Some(dy) = case.dy(&y)? else { return Ok(()) };
    case.output("dtable", &embedding_backward(stream, dy, ids, table.shape()[0])?)
}

/// This and [`fold`] are each other's backward pass.
pub fn unfold<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let window = window(case)?;
    case.with_gradient(|x| im2col(stream, x, window), |dy, x, _| col2im(stream, dy, window, size(x)))
}

pub fn fold<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let (window, size) = (window(case)?, case.arg("size")?);
    case.with_gradient(|x| col2im(stream, x, window, size), |dy, _, _| im2col(stream, dy, window))
}

fn window<T: Float>(case: &Case<T>) -> Result<Window> {
    Ok(vision::window(case)?.dilation(case.arg("dilation")?))
}
