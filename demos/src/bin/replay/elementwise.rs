//! The elementwise ops.

use crate::case::{Case, Refusal};
use anyhow::{Result, bail};
use warpsmith::*;

pub fn run<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    match case.op {
        "relu" => case.with_gradient(|x| relu(stream, x), |dy, x, _| relu_backward(stream, dy, x)),
        "gelu" => case.with_gradient(|x| gelu(stream, x), |dy, x, _| gelu_backward(stream, dy, x)),
        "silu" => case.with_gradient(|x| silu(stream, x), |dy, x, _| silu_backward(stream, dy, x)),
        "tanh" => case.with_gradient(|x| tanh(stream, x), |dy, _, y| tanh_backward(stream, dy, y)),
        "sigmoid" => case.with_gradient(|x| sigmoid(stream, x), |dy, _, y| sigmoid_backward(stream, dy, y)),
        "gelu_tanh" => {
            case.with_gradient(|x| gelu_tanh(stream, x), |dy, x, _| gelu_tanh_backward(stream, dy, x))
        }
        "leaky_relu" => {
            let slope = case.arg("slope")?;
            case.with_gradient(
                |x| leaky_relu(stream, x, slope),
                |dy, x, _| leaky_relu_backward(stream, dy, x, slope),
            )
        }
        "clamp" => {
            let (min, max) = (case.arg("min")?, case.arg("max")?);
            case.with_gradient(
                |x| clamp(stream, x, min, max),
                |dy, x, _| clamp_backward(stream, dy, x, min, max),
            )
        }
        "gated_gelu" | "gated_silu" => gated(stream, case),
        "cast" => convert(stream, case),
        _ => case.output("y", &arithmetic(stream, case)?),
    }
}

fn arithmetic<T: Float>(stream: &Stream, case: &Case<T>) -> Result<Tensor<T>> {
    let input = |name| case.input(name);
    Ok(match case.op {
        "sqrt" => sqrt(stream, input("x")?),
        "abs" => abs(stream, input("x")?),
        "neg" => neg(stream, input("x")?),
        "exp" => exp(stream, input("x")?),
        "log" => log(stream, input("x")?),
        "add" => add(stream, input("a")?, input("b")?),
        "sub" => sub(stream, input("a")?, input("b")?),
        "mul" => mul(stream, input("a")?, input("b")?),
        "div" => div(stream, input("a")?, input("b")?),
        "add_scalar" => add_scalar(stream, input("x")?, case.arg("value")?),
        "mul_scalar" => mul_scalar(stream, input("x")?, case.arg("value")?),
        "pow_scalar" => pow_scalar(stream, input("x")?, case.arg("value")?),
        "add_bias" => add_bias(stream, input("x")?, input("bias")?),
        "tanh_bias" => tanh_bias(stream, input("x")?, input("bias")?),
        unknown => bail!("unknown op `{unknown}`"),
    }?)
}

fn convert<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let x = case.input("x")?;
    match case.arg::<String>("to")?.as_str() {
        "F16" => case.output::<f16>("y", &cast(stream, x)?),
        "BF16" => case.output::<bf16>("y", &cast(stream, x)?),
        "F32" => case.output::<f32>("y", &cast(stream, x)?),
        "F64" => case.output::<f64>("y", &cast(stream, x)?),
        other => bail!("argument `to`: expected F16, BF16, F32 or F64, found `{other}`"),
    }
}

/// The value and the gate are the halves of `x`'s last axis, and their gradients the halves of `dx`'s.
fn gated<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let (x, is_gelu) = (case.input("x")?, case.op == "gated_gelu");
    let Some(width) = x.shape().last().filter(|width| width.is_multiple_of(2)) else {
        bail!(Refusal(format!("{}: x: expected an even last axis, found shape {:?}", case.op, x.shape())));
    };
    let (axis, half) = (x.shape().len() - 1, width / 2);
    let (value, gate) = x.split_at(axis, half)?;
    let forward = if is_gelu { gated_gelu } else { gated_silu };
    let y = forward(stream, value, gate)?;
    case.output("y", &y)?;

    let Some(dy) = case.dy(&y)? else { return Ok(()) };
    let mut dx = stream.zeros(x.shape())?;
    let (dvalue, dgate) = dx.view_mut().split_at(axis, half)?;
    let backward = if is_gelu { gated_gelu_backward_into } else { gated_silu_backward_into };
    backward(stream, dy, value, gate, GatedGradientsMut::new().dvalue(dvalue).dgate(dgate))?;
    case.output("dx", &dx)
}
