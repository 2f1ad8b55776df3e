//! Cross-entropy, RoPE and AdamW.

use crate::case::{Case, Refusal};
use anyhow::{Result, bail};
use warpsmith::*;

pub fn cross_entropy<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let reduction = match case.arg::<String>("reduction")?.as_str() {
        "none" => Reduction::None,
        "sum" => Reduction::Sum,
        "mean" => Reduction::Mean,
        other => bail!("argument `reduction`: expected none, sum or mean, found {other}"),
    };
    let op = CrossEntropy::new().reduction(reduction);
    let op = case.arg::<Option<i64>>("ignore_index")?.map_or(op, |index| op.ignore_index(index));
    let (x, targets) = (case.input("x")?, case.targets()?);
    let dloss = case.dloss()?;
    case.output("y", &op.forward(stream, x, targets)?)?;
    let Some(dloss) = dloss else { return Ok(()) };
    case.output("dx", &op.backward(stream, dloss, x, targets)?)
}

pub fn rope<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let op = Rope::new(case.arg("base")?).start(case.arg("position")?).interleaved(case.arg("interleaved")?);
    case.with_gradient(|x| op.forward(stream, x), |dy, _, _| op.backward(stream, dy))
}

pub fn adamw<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    if T::DTYPE != T::Accumulator::DTYPE {
        bail!(Refusal(format!("adamw: x: expected f32 or f64, found {}", T::DTYPE)));
    }
    let op = AdamW::new()
        .rate(case.arg("lr")?)
        .betas(case.arg("beta1")?, case.arg("beta2")?)
        .eps(case.arg("eps")?)
        .weight_decay(case.arg("weight_decay")?)
        .step(case.arg("step")?);
    let state = |name| anyhow::Ok(cast::<T, T::Accumulator>(stream, case.input(name)?)?);
    let (mut x, mut m, mut v) = (state("x")?, state("m")?, state("v")?);
    op.update(stream, case.input("grad")?, &mut x, &mut m, &mut v)?;
    [("y", x), ("m", m), ("v", v)].iter().try_for_each(|(name, tensor)| case.output(name, tensor))
}
