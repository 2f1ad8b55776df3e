//! Which calls replay which op.

use crate::case::Case;
use crate::{elementwise, movement, norms, training, vision};
use anyhow::{Result, ensure};
use warpsmith::*;

pub fn run<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let (x, axis) = (|| case.input("x"), || case.arg::<usize>("axis"));
    let axis_or_all = || case.arg::<Option<usize>>("axis");
    match case.op {
        "rms_norm" => norms::rms_norm(stream, case),
        "layer_norm" => norms::layer_norm(stream, case),
        "group_norm" => norms::group_norm(stream, case),
        "residual_rms_norm" => norms::residual_rms_norm(stream, case),
        "residual_layer_norm" => norms::residual_layer_norm(stream, case),
        "embedding_norm" => norms::embedding_norm(stream, case),
        "masked_softmax" => masked_softmax(stream, case),
        "cross_entropy" => training::cross_entropy(stream, case),
        "rope" => training::rope(stream, case),
        "adamw" => training::adamw(stream, case),
        "attention" | "packed_attention" | "paged_attention" => attention(stream, case),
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
        "embedding" => movement::lookup(stream, case),
        "im2col" => movement::unfold(stream, case),
        "col2im" => movement::fold(stream, case),
        "conv2d" | "conv_transpose2d" => vision::conv(stream, case),
        "batch_norm" => vision::batch_norm(stream, case),
        "max_pool2d" => vision::max_pool(stream, case),
        "avg_pool2d" | "adaptive_avg_pool2d" => vision::avg_pool(stream, case),
        "upsample2d" => vision::upsample(stream, case),
        "contiguous" => case.output("y", &copy(stream, x()?)?),
        _ => elementwise::run(stream, case),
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

fn masked_softmax<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let op = MaskedSoftmax::new().scale(case.arg("scale")?).causal(case.arg("causal")?);
    let op = case.optional_indices("key_lengths")?.map_or(op, |lengths| op.key_lengths(lengths));
    let op = case.optional_indices("query_lengths")?.map_or(op, |lengths| op.query_lengths(lengths));
    case.with_gradient(|x| op.forward(stream, x), |dy, _, y| op.backward(stream, dy, y))
}

fn attention<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let op = Attention::new().scale(case.arg("scale")?).causal(case.arg("causal")?);
    let op = case.optional_indices("key_lengths")?.map_or(op, |lengths| op.key_lengths(lengths));
    let op = case.optional_indices("query_lengths")?.map_or(op, |lengths| op.query_lengths(lengths));
    let op = case.optional_indices("query_offsets")?.map_or(op, |offsets| op.query_offsets(offsets));
    let op = case.optional_indices("key_offsets")?.map_or(op, |offsets| op.key_offsets(offsets));
    let op = case.optional_indices("page_table")?.map_or(op, |table| op.page_table(table));
    let op = case.arg::<Option<usize>>("window")?.map_or(op, |window| op.window(window));
    let op = case.arg::<Option<f64>>("soft_cap")?.map_or(op, |cap| op.soft_cap(cap));
    let op = case.optional("bias")?.map_or(op, |bias| op.bias(bias));
    let (q, k, v) = (case.input("q")?, case.input("k")?, case.input("v")?);
    let (y, lse) = op.forward_saving(stream, q, k, v)?;
    case.output("y", &y)?;

    let Some(dy) = case.dy(&y)? else { return Ok(()) };
    let gradients = op.backward(stream, dy, q, k, v, &y, &lse)?;
    case.output("dq", &gradients.dq)?;
    case.output("dk", &gradients.dk)?;
    case.output("dv", &gradients.dv)
}

fn product<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let (a, b, c) = (case.input("a")?, case.input("b")?, case.optional("c")?);
    let (scaled, beta) = (Matmul::new().alpha(case.arg("alpha")?), case.arg("beta")?);
    ensure!(c.is_some() || beta == 0.0, "`beta` is {beta}, but input `c` is missing");
    let y = c.map_or(scaled, |c| scaled.add(beta, c)).forward(stream, a, b)?;
    case.output("y", &y)?;

    let Some(dy) = case.dy(&y)? else { return Ok(()) };
    case.output("da", &sum_to(stream, scaled.forward(stream, dy, b.t())?, a.shape())?)?;
    case.output("db", &sum_to(stream, scaled.forward(stream, a.t(), dy)?, b.shape())?)?;
    let Some(c) = c else { return Ok(()) };
    case.output("dc", &sum_to(stream, mul_scalar(stream, dy, beta)?, c.shape())?)
}

/// Sums a gradient over the axes along which its input, of this `shape`, was broadcast.
fn sum_to<T: Float>(stream: &Stream, mut gradient: Tensor<T>, shape: &[usize]) -> Result<Tensor<T>> {
    let added = gradient.shape().len() - shape.len();
    for axis in (0..added + shape.len()).rev() {
        if axis < added || shape[axis - added] != gradient.shape()[axis] {
            gradient = sum(stream, &gradient, axis)?;
        }
    }
    Ok(gradient.into_shape(shape)?)
}
