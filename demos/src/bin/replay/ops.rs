//! Which calls replay which op.

use crate::case::Case;
use crate::norms;
use anyhow::{Result, bail, ensure};
use warpsmith::*;

pub fn run<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let (x, axis) = (|| case.input("x"), || case.arg::<usize>("axis"));
    let axis_or_all = || case.arg::<Option<usize>>("axis");
    match case.op {
        "rms_norm" => norms::rms_norm(stream, case),
        "layer_norm" => norms::layer_norm(stream, case),
        "group_norm" => norms::group_norm(stream, case),
        "dropout" => dropout(stream, case),
        "matmul" => product(stream, case),
        "softmax" => {
            let axis = axis()?;
            case.with_gradient(|x| softmax(stream, x, axis), |dy, _, y| softmax_backward(stream, dy, y, axis))
        }
        "log_softmax" => {
            let axis = axis()?;
            case.with_gradient(
                |x| log_softmax(stream, x, axis),
                |dy, _, y| log_softmax_backward(stream, dy, y, axis),
            )
        }
        "sum" => case.output("y", &sum(stream, x()?, axis_or_all()?)?),
        "mean" => case.output("y", &mean(stream, x()?, axis_or_all()?)?),
        "max" => case.output("y", &max(stream, x()?, axis_or_all()?)?),
        "min" => case.output("y", &min(stream, x()?, axis_or_all()?)?),
        "argmax" => case.output::<u32>("y", &argmax(stream, x()?, axis_or_all()?)?),
        "contiguous" => case.output("y", &copy(stream, x()?)?),
        unknown => bail!("unknown op `{unknown}`"),
    }
}

fn dropout<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let philox = Philox::new(case.arg("seed")?, case.arg("subsequence")?).offset(case.arg("offset")?);
    let dropout = Dropout::new(case.arg("p")?, philox);
    let (y, mask) = dropout.forward_saving(stream, case.input("x")?)?;
    case.output("y", &y)?;
    case.output("mask", &mask)?;
    let Some(dy) = case.dy(&y)? else { return Ok(()) };
    case.output("dx", &dropout.backward(stream, dy)?)
}

fn product<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let (a, b, c) = (case.input("a")?, case.input("b")?, case.optional("c")?);
    let (scaled, beta) = (Matmul::new().alpha(case.arg("alpha")?), case.arg("beta")?);
    ensure!(c.is_some() || beta == 0.0, "`beta` is {beta}, but the input `c` is missing");
    let y = c.map_or(scaled, |c| scaled.add(beta, c)).forward(stream, a, b)?;
    case.output("y", &y)
}
