//! The norms, alone and fused.

use crate::case::Case;
use anyhow::Result;
use serde::Deserialize;
use warpsmith::*;

/// Gives `$norm` the case's weight and bias. The builders share method names, but no trait.
macro_rules! affine {
    ($case:ident, $norm:expr) => {{
        let norm = $norm;
        let norm = $case.optional("weight")?.map_or(norm, |weight| norm.weight(weight));
        $case.optional("bias")?.map_or(norm, |bias| norm.bias(bias))
    }};
}

macro_rules! forward_and_backward {
    ($stream:ident, $case:ident, $norm:expr) => {{
        let (norm, x) = (affine!($case, $norm), $case.input("x")?);
        let (y, statistics) = norm.forward_saving($stream, x)?;
        $case.output("y", &y)?;
        let Some(dy) = $case.dy(&y)? else { return Ok(()) };
        output_gradients($case, norm.backward($stream, dy, x, &statistics)?)
    }};
}

pub fn rms_norm<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    forward_and_backward!(stream, case, RmsNorm::new(case.arg("eps")?).axes(case.arg("axes")?))
}

pub fn layer_norm<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    forward_and_backward!(stream, case, LayerNorm::new(case.arg("eps")?).axes(case.arg("axes")?))
}

pub fn group_norm<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    forward_and_backward!(stream, case, GroupNorm::new(case.arg("groups")?, case.arg("eps")?))
}

pub fn residual_rms_norm<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    residual(stream, case, affine!(case, RmsNorm::new(case.arg("eps")?).axes(case.arg("axes")?)).residual())
}

pub fn residual_layer_norm<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    residual(stream, case, affine!(case, LayerNorm::new(case.arg("eps")?).axes(case.arg("axes")?)).residual())
}

pub fn embedding_norm<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let norm = affine!(case, LayerNorm::new(case.arg("eps")?).axes(case.arg("axes")?));
    let norm = norm.embedding(case.input("words")?).types(case.input("types")?);
    case.output("y", &norm.forward(stream, case.indices("ids")?)?)
}

fn residual<T: Float>(stream: &Stream, case: &Case<T>, mut norm: ResidualNorm) -> Result<()> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct DropoutArgs {
        p: f64,
        seed: u64,
        subsequence: u64,
        offset: u64,
    }

    if let Some(DropoutArgs { p, seed, subsequence, offset }) = case.arg("dropout")? {
        norm = norm.dropout(Dropout::new(p, Philox::new(seed, subsequence).offset(offset)));
    }
    let saved = norm.forward_saving(stream, case.input("x")?, case.input("residual")?)?;
    case.output("y", &saved.y)?;
    case.output("sum", &saved.sum)?;
    let Some(dy) = case.dy(&saved.y)? else { return Ok(()) };
    output_gradients(case, norm.backward(stream, dy, case.optional("dsum")?, &saved.sum, &saved.statistics)?)
}

pub fn output_gradients<T: Float>(case: &Case<T>, gradients: NormGradients<T>) -> Result<()> {
    let NormGradients { dx, dresidual, dweight, dbias, .. } = gradients;
    let named = [("dx", Some(dx)), ("dresidual", dresidual), ("dweight", dweight), ("dbias", dbias)];
    named
        .iter()
        .try_for_each(|(name, gradient)| gradient.iter().try_for_each(|found| case.output(name, found)))
}
