//! Elementwise and gated ops, and casts.

use super::{Workload, workload};
use crate::check::{Checker, samples, zip_with};
use crate::data::Data;
use anyhow::{Result, bail};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
use warpsmith::{self as ws, Float, GatedGradientsMut, Philox, Stream, Tensor};

type Unary<T> = fn(&Stream, &Tensor<T>, &mut Tensor<T>) -> ws::Result<()>;
type Binary<T> = fn(&Stream, &Tensor<T>, &Tensor<T>, &mut Tensor<T>) -> ws::Result<()>;
type GatedBackward<T> = fn(&Stream, [&Tensor<T>; 3], GatedGradientsMut<T>) -> ws::Result<()>;

pub fn gelu(x: f64) -> f64 {
    x * libm::erfc(-x * FRAC_1_SQRT_2) / 2.0
}

fn gelu_tanh(x: f64) -> f64 {
    x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()) / 2.0
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

/// The derivative, to about 1e-10.
pub fn slope(f: fn(f64) -> f64, x: f64) -> f64 {
    (f(x + 1e-5) - f(x - 1e-5)) / 2e-5
}

pub fn build<T: Float>(data: &mut Data, op: &str, shape: &[usize]) -> Result<Workload> {
    // Each takes the op, any parameters that it has, and the reference.
    macro_rules! unary {
        ($into:ident $(($parameter:expr))?, $reference:expr) => {
            unary::<T>(data, op, shape, |stream, x, y| ws::$into(stream, x, $($parameter,)? y), $reference)
        };
    }
    macro_rules! binary {
        ($into:ident, $reference:expr) => {
            binary::<T>(data, op, shape, |stream, a, b, y| ws::$into(stream, a, b, y), $reference)
        };
    }
    macro_rules! gated_backward {
        ($into:ident, $activation:expr) => {
            gated_backward::<T>(
                data,
                shape,
                |stream, [dy, value, gate], to| ws::$into(stream, dy, value, gate, to),
                $activation,
            )
        };
    }
    match op {
        "sqrt" => unary!(sqrt_into, f64::sqrt),
        "exp" => unary!(exp_into, f64::exp),
        "log" => unary!(log_into, f64::ln),
        "relu" => unary!(relu_into, |x| x.max(0.0)),
        "sigmoid" => unary!(sigmoid_into, sigmoid),
        "tanh" => unary!(tanh_into, f64::tanh),
        "gelu" => unary!(gelu_into, gelu),
        "gelu_tanh" => unary!(gelu_tanh_into, gelu_tanh),
        "silu" => unary!(silu_into, silu),
        "mul_scalar" => unary!(mul_scalar_into(1.5), |x| x * 1.5),
        "pow_scalar" => unary!(pow_scalar_into(1.5), |x| x.powf(1.5)),
        "add" => binary!(add_into, |a, b| a + b),
        "mul" => binary!(mul_into, |a, b| a * b),
        "div" => binary!(div_into, |a, b| a / b),
        "add_bias" => binary!(add_bias_into, |x, bias| x + bias),
        "tanh_bias" => binary!(tanh_bias_into, |x, bias| (x + bias).tanh()),
        "gelu_backward" => binary!(gelu_backward_into, |dy, x| dy * slope(gelu, x)),
        "gelu_tanh_backward" => binary!(gelu_tanh_backward_into, |dy, x| dy * slope(gelu_tanh, x)),
        "silu_backward" => binary!(silu_backward_into, |dy, x| dy * slope(silu, x)),
        "gated_gelu" => binary!(gated_gelu_into, |value, gate| value * gelu(gate)),
        "gated_gelu_tanh" => binary!(gated_gelu_tanh_into, |value, gate| value * gelu_tanh(gate)),
        "gated_silu" => binary!(gated_silu_into, |value, gate| value * silu(gate)),
        "gated_gelu_backward" => gated_backward!(gated_gelu_backward_into, gelu),
        "gated_silu_backward" => gated_backward!(gated_silu_backward_into, silu),
        "cast_to_f32" => cast::<T, f32>(data, shape),
        "cast_to_bf16" => cast::<T, ws::bf16>(data, shape),
        _ => bail!("there is no op {op}"),
    }
}

/// Checks `y` against `reference` of each element of `x`.
fn check_map<T: Float, U: Float>(
    checker: &mut Checker,
    x: &Tensor<T>,
    y: &Tensor<U>,
    reference: fn(f64) -> f64,
) -> Result<()> {
    samples(x.shape()[0]).into_iter().try_for_each(|row| {
        let expected: Vec<f64> = checker.row(x, row)?.into_iter().map(reference).collect();
        checker.expect_row("y", y, row, &expected)
    })
}

fn unary<T: Float>(
    data: &mut Data,
    op: &str,
    shape: &[usize],
    call: Unary<T>,
    reference: fn(f64) -> f64,
) -> Result<Workload> {
    let mut x = data.input::<T>(shape)?;
    if matches!(op, "sqrt" | "log" | "pow_scalar") {
        make_positive(data.stream, &mut x)?;
    }
    workload(
        (x, data.output::<T>(shape)?),
        move |stream, (x, y)| call(stream, x, y),
        move |checker, (x, y)| check_map(checker, x, y, reference),
    )
}

fn make_positive<T: Float>(stream: &Stream, x: &mut Tensor<T>) -> ws::Result<()> {
    ws::fill_uniform(stream, 0.25, 4.0, &Philox::new(1, 0), x)
}

fn binary<T: Float>(
    data: &mut Data,
    op: &str,
    shape: &[usize],
    call: Binary<T>,
    reference: fn(f64, f64) -> f64,
) -> Result<Workload> {
    let (a, mut b) =
        (data.input::<T>(shape)?, data.input::<T>(if op.ends_with("_bias") { &shape[1..] } else { shape })?);
    if op == "div" {
        make_positive(data.stream, &mut b)?;
    }
    workload(
        (a, b, data.output::<T>(shape)?),
        move |stream, (a, b, y)| call(stream, a, b, y),
        move |checker, (a, b, y)| {
            samples(a.shape()[0]).into_iter().try_for_each(|row| {
                let b = checker.read(b.broadcast(a.shape())?.select(0, row)?)?;
                checker.expect_row("y", y, row, &zip_with(&checker.row(a, row)?, &b, reference))
            })
        },
    )
}

fn gated_backward<T: Float>(
    data: &mut Data,
    shape: &[usize],
    call: GatedBackward<T>,
    activation: fn(f64) -> f64,
) -> Result<Workload> {
    workload(
        (
            [data.input::<T>(shape)?, data.input(shape)?, data.input(shape)?],
            data.output::<T>(shape)?,
            data.output::<T>(shape)?,
        ),
        move |stream, (inputs, dvalue, dgate)| {
            call(stream, inputs.each_ref(), GatedGradientsMut::new().dvalue(dvalue).dgate(dgate))
        },
        move |checker, ([dy, value, gate], dvalue, dgate)| {
            samples(dy.shape()[0]).into_iter().try_for_each(|row| {
                let (dy, gate) = (checker.row(dy, row)?, checker.row(gate, row)?);
                checker.expect_row(
                    "dvalue",
                    dvalue,
                    row,
                    &zip_with(&dy, &gate, |dy, gate| dy * activation(gate)),
                )?;
                let upstream = zip_with(&dy, &checker.row(value, row)?, |dy, value| dy * value);
                checker.expect_row(
                    "dgate",
                    dgate,
                    row,
                    &zip_with(&upstream, &gate, |up, gate| up * slope(activation, gate)),
                )
            })
        },
    )
}

fn cast<From: Float, To: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    workload(
        (data.input::<From>(shape)?, data.output::<To>(shape)?),
        |stream, (x, y)| ws::cast_into(stream, &*x, y),
        |checker, (x, y)| check_map(checker, x, y, |x| x),
    )
}
