//! Arithmetic on one tensor, on two, and on a tensor and a number.

use super::{Formula, Shapes};
use crate::{DType, Float, Input, Result, Stream, Tensor, View, ViewMut};
use warpsmith_kernels::elementwise::short_pow::{MAX_EXPONENT, SHORT_POW};
use warpsmith_kernels::elementwise::*;
use warpsmith_runtime::kit::{Call, Operand, allocating};

/// Adding it changes no number, where adding 0 would change -0.
const NO_SHIFT: f64 = -0.0;

elementwise_ops! {
    (x: Input) -> y: ViewMut, Equal;

    /// `-x`.
    neg, neg_into() = Formula::of(&AFFINE).with(&[-1.0, NO_SHIFT]), example([1.0, -2.0]) = [-1.0, 2.0];

    /// `|x|`.
    abs, abs_into() = Formula::of(&ABS), example([1.0, -2.0]) = [1.0, 2.0];

    /// The square root of `x`: to 1 ulp in f32, and correctly rounded in f64.
    sqrt, sqrt_into() = Formula::of(&SQRT), example([4.0, 9.0]) = [2.0, 3.0];

    /// `e^x`.
    exp, exp_into() = Formula::of(&EXP), example([0.0, 2.0]) = [1.0, 7.3891];

    /// The natural logarithm of `x`.
    log, log_into() = Formula::of(&LOG), example([1.0, 3.0]) = [0.0, 1.0986];

    /// `x + value`, with `value` rounded to f32 unless `x` is f64.
    add_scalar, add_scalar_into(value) = Formula::of(&AFFINE).with(&[1.0, value]),
        example([1.0, 2.0]; 0.5) = [1.5, 2.5];

    /// `x * value`, with `value` rounded to f32 unless `x` is f64.
    mul_scalar, mul_scalar_into(value) = Formula::of(&AFFINE).with_factor("value", &[value, NO_SHIFT]),
        example([1.0, 2.0]; 0.5) = [0.5, 1.0];

    /// `x^exponent`, with `exponent` rounded to f32 unless `x` is f64.
    ///
    /// The integers from -2 to 4 multiply and divide. As in PyTorch, 0.5 and -0.5 take square roots, which differ
    /// from C's `pow` at -0 and -inf. Any other exponent is good to about 3e-6 in f32. Those beyond ±16, and all
    /// others in f64, take a kernel that is several times longer.
    pow_scalar, pow_scalar_into(exponent) = power(T::DTYPE, exponent),
        example([2.0, -3.0]; 3.0) = [8.0, -27.0];
}

/// Adds a `term` to a gradient of its shape and type, for an op whose kernels cannot.
pub(crate) fn add_to(call: &mut Call, gradient: &Operand, term: &Operand) -> Result<()> {
    let mut sum = *gradient;
    sum.accumulate = false;
    Formula::of(&ADD).with(&[1.0]).launch(call, [&sum, term], [Some(&sum)])
}

fn power(dtype: DType, exponent: f64) -> Formula<1, 1> {
    let single = exponent as f32;
    let family = match exponent {
        0.0 | 1.0 | 2.0 | 3.0 | 4.0 => &SMALL_POW,
        -1.0 | -2.0 => &INVERSE_POW,
        0.5 => &SQRT,
        -0.5 => &RSQRT,
        _ if dtype != DType::F64 && single.is_normal() && single.abs() <= MAX_EXPONENT => {
            return Formula::of(&SHORT_POW).with(&[exponent, (-1f64).powf(single.into())]);
        }
        _ => &POW,
    };
    Formula::of(family).with(&[exponent])
}

elementwise_ops! {
    (a: Input, b: Input) -> y: ViewMut, Broadcast;

    /// `a + b`.
    add, add_into() = Formula::of(&ADD).with(&[1.0]), example([1.0, 6.0], [2.0, 3.0]) = [3.0, 9.0];

    /// `a - b`.
    sub, sub_into() = Formula::of(&ADD).with(&[-1.0]), example([1.0, 6.0], [2.0, 3.0]) = [-1.0, 3.0];

    /// `a * b`.
    mul, mul_into() = Formula::of(&MUL), example([1.0, 6.0], [2.0, 3.0]) = [2.0, 18.0];

    /// `a / b`, correctly rounded.
    div, div_into() = Formula::of(&DIV), example([1.0, 6.0], [2.0, 3.0]) = [0.5, 2.0];
}

elementwise_ops! {
    (x: Input, bias: View) -> y: ViewMut, Bias;

    /// `x + bias`.
    add_bias, add_bias_into() = Formula::of(&ADD).with(&[1.0]), example([1.0, 6.0], [2.0, 3.0]) = [3.0, 9.0];

    /// `tanh(x + bias)`, in one launch and without rounding the sum to 16 bits.
    tanh_bias, tanh_bias_into() = Formula::of(&TANH_BIAS), example([1.0, 2.0], [-1.0, -1.0]) = [0.0, 0.7616];
}
