//! Activation functions, and their slopes at the input.
//!
//! NaN and the infinities give what they give in PyTorch's GPU kernels: where a formula comes to infinity
//! times 0, as `gelu(-inf)` does, the result is NaN. Every finite input has a finite result.

use crate::real::{Real, polynomial};
use core::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

/// The standard normal density at 0.
const DENSITY_PEAK: f64 = 0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
/// Since `(1 + tanh u) / 2 = sigmoid(2 u)`, the tanh form of GELU is `x sigmoid(LINEAR x + CUBIC x^3)`.
const LINEAR: f64 = 4.0 * DENSITY_PEAK;
const CUBIC: f64 = 0.044715 * LINEAR;

/// `max(x, 0)`.
pub fn relu<R: Real>(x: R) -> R {
    x.max(R::ZERO)
}

/// `1 / (1 + e^-x)`.
pub fn sigmoid<R: Real>(x: R) -> R {
    (R::ONE + (-x).exp_fast()).recip()
}

/// `x sigmoid(x)`.
pub fn silu<R: Real>(x: R) -> R {
    x * sigmoid(x)
}

/// `x normal_cdf(x)`.
pub fn gelu<R: Real>(x: R) -> R {
    x * x.normal_cdf()
}

/// [`gelu`] for a result that is rounded to 16 bits, in two thirds of the instructions.
pub fn gelu_for_16_bits(x: f32) -> f32 {
    /// A minimax fit of `log2 normal_cdf(-t)` up to 5.5. Beyond that it keeps falling.
    const LOG_TAIL: [f32; 8] = [
        -0.999_995_7,
        -1.151_210_9,
        -0.458_666_44,
        -5.364_078e-2,
        8.288_763e-3,
        -8.581_324e-4,
        5.027_472e-5,
        -1.161_958_7e-6,
    ];
    let tail = polynomial(Real::abs(x), &LOG_TAIL).exp2_fast();
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

/// `x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2`.
pub fn gelu_tanh<R: Real>(x: R) -> R {
    // A sigmoid, with its change of base folded into the constants.
    let exponent = x * (x * x).fma(R::of(-CUBIC * LOG2_E), R::of(-LINEAR * LOG2_E));
    x * (R::ONE + exponent.exp2_fast()).recip()
}

/// The derivative of [`silu`].
pub fn silu_slope<R: Real>(x: R) -> R {
    let (gate, gate_slope) = sigmoid_and_slope(x);
    x.fma(gate_slope, gate)
}

/// The derivative of [`gelu`].
pub fn gelu_slope<R: Real>(x: R) -> R {
    // The f32 `normal_cdf` has the same expression, so it is computed once.
    let bell = (x * x * R::of(-0.5 * LOG2_E)).exp2_fast();
    (x * R::of(DENSITY_PEAK)).fma(bell, x.normal_cdf())
}

/// The derivative of [`gelu_tanh`].
pub fn gelu_tanh_slope<R: Real>(x: R) -> R {
    // The gate is flat long before the cap, and an infinite square would turn its slope of 0 into NaN.
    let square = (x * x).min(R::of(1e4));
    let (gate, gate_slope) = sigmoid_and_slope(x * square.fma(R::of(CUBIC), R::of(LINEAR)));
    (x * gate_slope).fma(square.fma(R::of(3.0 * CUBIC), R::of(LINEAR)), gate)
}

/// `s = sigmoid(x)` and `s (1 - s)`, without the cancellation in `1 - s`.
fn sigmoid_and_slope<R: Real>(x: R) -> (R, R) {
    let decay = (-x.abs()).exp_fast();
    let larger = (R::ONE + decay).recip();
    let smaller = decay * larger;
    (if x < R::ZERO { smaller } else { larger }, smaller * larger)
}

#[cfg(test)]
mod tests {
    use crate::real::Real;
    use crate::real::sweep::{by_type, check, in_both_types, normal_cdf};
    use core::f64::consts::PI;

    in_both_types!(relu, sigmoid, silu, gelu, gelu_tanh, slopes);

    fn logistic(x: f64) -> f64 {
        1.0 / (1.0 + libm::exp(-x))
    }

    /// Twice the argument of the tanh.
    fn gate_input(x: f64) -> f64 {
        2.0 * libm::sqrt(2.0 / PI) * (x + 0.044715 * x * x * x)
    }

    /// The error allowed in a result that decays as `e^exponent`: rounding the exponent costs an ulp for each
    /// unit of it, and the exponential may underflow while the result is still 256 times larger.
    fn allowed<R: Real>(exact: f64, exponent: f64) -> f64 {
        let ulps = 4.0 - exponent.clamp(-750.0, 0.0);
        ulps * by_type::<R>(2.4e-7, 8e-16) * exact
            + by_type::<R>(256.0 * f64::from(f32::MIN_POSITIVE), 1e-305)
    }

    fn relu<R: Real>() {
        check::<R>(super::relu, |x| if x < 0.0 { 0.0 } else { x }, |_, _| 0.0);
    }

    fn sigmoid<R: Real>() {
        check::<R>(super::sigmoid, logistic, |x, exact| allowed::<R>(exact, x));
    }

    fn silu<R: Real>() {
        check::<R>(super::silu, |x| x * logistic(x), |x, exact| allowed::<R>(exact, x));
    }

    fn gelu<R: Real>() {
        check::<R>(super::gelu, |x| x * normal_cdf(x), |x, exact| allowed::<R>(exact, 0.5 * x * x.abs()));
    }

    #[test]
    fn gelu_for_16_bits() {
        let allowed = |x: f64, exact: f64| 4e-5 * exact + if x < -5.5 { 1e-11 } else { 1e-37 };
        check::<f32>(super::gelu_for_16_bits, |x| x * normal_cdf(x), allowed);
    }

    fn gelu_tanh<R: Real>() {
        let exact = |x| x * logistic(gate_input(x));
        check::<R>(super::gelu_tanh, exact, |x, exact| allowed::<R>(exact, gate_input(x)));
        assert!(super::gelu_tanh(R::of(10.5)) == R::of(10.5));
    }

    /// Each slope is `gate + term`, and has a root where the two cancel, so the error is relative to their sizes.
    fn check_slope<R: Real>(slope: fn(R) -> R, parts: fn(f64) -> [f64; 2], exponent: fn(f64) -> f64) {
        let size = |x| parts(x).map(f64::abs).iter().sum();
        check(slope, |x| parts(x).iter().sum(), |x, _| allowed::<R>(size(x), exponent(x)));
    }

    fn slopes<R: Real>() {
        check_slope::<R>(super::silu_slope, |x| [logistic(x), x * logistic(x) * logistic(-x)], |x| x);
        let gelu = |x: f64| [normal_cdf(x), x * libm::exp(-0.5 * x * x) / libm::sqrt(2.0 * PI)];
        check_slope::<R>(super::gelu_slope, gelu, |x| 0.5 * x * x.abs());
        let gelu_tanh = |x: f64| {
            let (z, flat) = (gate_input(x), x * logistic(gate_input(x)) * logistic(-gate_input(x)));
            let inner_slope = 2.0 * libm::sqrt(2.0 / PI) * (1.0 + 3.0 * 0.044715 * x * x);
            [logistic(z), if flat == 0.0 { 0.0 } else { flat * inner_slope }]
        };
        check_slope::<R>(super::gelu_tanh_slope, gelu_tanh, gate_input);
    }
}
