//! Elementwise ops: a table of formulas.

pub mod ids;
pub mod short_pow;

use warpsmith_blocks::activation::{
    gelu, gelu_derivative, gelu_tanh, gelu_tanh_derivative, relu_backward, sigmoid, silu, silu_derivative,
};
use warpsmith_blocks::formulas;
use warpsmith_blocks::real::Real;

// Ops share a formula wherever that changes no result and costs no bandwidth: each is eight entries to compile.
formulas! {
    #![list(FAMILIES)]
    AFFINE = "affine": |x; scale, shift| [x.fma(scale, shift)];
    ABS = "abs": |x| [x.abs()];
    EXP = "exp": |x| [x.exp()];
    LOG = "log": |x| [x.log()];
    SQRT = "sqrt": |x| [x.sqrt()];
    RSQRT = "rsqrt": |x| [x.rsqrt()];
    POW = "pow": |x; exponent| [x.pow(exponent)];
    SMALL_POW = "small_pow": |x; exponent| [small_pow(x, exponent)];
    INVERSE_POW = "inverse_pow": |x; exponent| [R::ONE / if exponent == -R::ONE { x } else { x * x }];

    ADD = "add": |a, b; sign| [b.fma(sign, a)];
    MUL = "mul": |a, b| [a * b];
    DIV = "div": |a, b| [a / b];
    TANH_BIAS = "tanh_bias": |x, bias| [(x + bias).tanh()];

    CLAMP = "clamp": |x; min, max| [x.max(min).min(max)];
    LEAKY_RELU = "leaky_relu": |x; slope| [if x > R::ZERO { x } else { x * slope }];
    SIGMOID = "sigmoid": |x| [sigmoid(x)];
    TANH = "tanh": |x| [x.tanh()];
    GELU = "gelu": |x| [gelu(x)];
    GELU_TANH = "gelu_tanh": |x| [gelu_tanh(x)];
    SILU = "silu": |x| [silu(x)];

    CLAMP_BACKWARD = "clamp_backward": |dy, x; min, max| [if (x >= min) & (x <= max) { dy } else { R::ZERO }];
    RELU_BACKWARD = "relu_backward": |dy, x| [relu_backward(dy, x)];
    LEAKY_RELU_BACKWARD = "leaky_relu_backward": |dy, x; slope| [if x > R::ZERO { dy } else { dy * slope }];
    SIGMOID_BACKWARD = "sigmoid_backward": |dy, y| [dy * (R::ONE - y) * y];
    TANH_BACKWARD = "tanh_backward": |dy, y| [dy * y.fma(-y, R::ONE)];
    GELU_BACKWARD = "gelu_backward": |dy, x| [dy * gelu_derivative(x)];
    GELU_TANH_BACKWARD = "gelu_tanh_backward": |dy, x| [dy * gelu_tanh_derivative(x)];
    SILU_BACKWARD = "silu_backward": |dy, x| [dy * silu_derivative(x)];

    GATED_GELU = "gated_gelu": |value, gate| [value * gelu(gate)];
    GATED_GELU_TANH = "gated_gelu_tanh": |value, gate| [value * gelu_tanh(gate)];
    GATED_SILU = "gated_silu": |value, gate| [value * silu(gate)];
    GATED_GELU_BACKWARD = "gated_gelu_backward":
        |dy, value, gate| [dy * gelu(gate), dy * value * gelu_derivative(gate)];
    GATED_GELU_TANH_BACKWARD = "gated_gelu_tanh_backward":
        |dy, value, gate| [dy * gelu_tanh(gate), dy * value * gelu_tanh_derivative(gate)];
    GATED_SILU_BACKWARD = "gated_silu_backward":
        |dy, value, gate| [dy * silu(gate), dy * value * silu_derivative(gate)];
}

/// `x` to the power 0, 1, 2, 3 or 4.
fn small_pow<R: Real>(x: R, exponent: R) -> R {
    let factor = |number: f64| if exponent >= R::of(number) { x } else { R::ONE };
    (factor(1.0) * factor(2.0)) * (factor(3.0) * factor(4.0))
}
