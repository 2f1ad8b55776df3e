//! Elementwise ops: one body, and a table of formulas.

use crate::activation::{gelu, gelu_slope, gelu_tanh, gelu_tanh_slope, sigmoid, silu, silu_slope};
use crate::element::{Element, Float};
use crate::kernels;
use crate::real::Real;
use crate::walk::{BOUNDS, Walk, Width};
use core::array::from_fn;

/// The most parameters that a formula has.
pub const SCALARS: usize = 2;

/// The arguments of a formula with `I` inputs and `O` outputs.
#[repr(C)]
pub struct Args<const I: usize, const O: usize> {
    /// The operands, which all have the kernel's type.
    pub walk: Walk<I, O>,
    /// The formula's parameters, in order.
    pub scalars: [f64; SCALARS],
}

impl<const I: usize, const O: usize> Args<I, O> {
    /// No gradient has a single input, and those kernels have the fewest instructions to spare.
    pub const CAN_ACCUMULATE: bool = I > 1;
}

/// A pointer rather than a closure, so that [`map`] is compiled once for all formulas. The device build inlines it.
type Formula<R, const I: usize, const O: usize> = fn([R; I], [R; SCALARS]) -> [R; O];

/// Applies `formula` to this thread's share of the elements.
pub(crate) fn map<T: Float, const V: usize, const I: usize, const O: usize>(
    args: &Args<I, O>,
    formula: Formula<T::Real, I, O>,
) {
    let share = args.walk.share::<V>();
    let packs: [_; I] = from_fn(|input| share.load::<T>(input));
    let scalars = args.scalars.map(Real::of);
    share.for_each(|slot| {
        let inputs: [_; I] = from_fn(|input| T::widen(packs[input][slot]));
        let results: [_; V] = from_fn(|i| formula(from_fn(|input| inputs[input][i]), scalars));
        for output in 0..O {
            let values = results.map(|result| result[output]);
            if Args::<I, O>::CAN_ACCUMULATE {
                share.store::<T>(output, slot, values);
            } else {
                share.store_bits(output, slot, T::round(values));
            }
        }
    });
}

/// Declares a family for each `|inputs; scalars| [outputs]`, in which all are numbers of the type `R`.
macro_rules! formulas {
    ($($family:ident = $name:tt: |$($input:ident),+ $(; $($scalar:ident),+)?| [$($output:expr),+];)*) => {
        kernels! {$(
            #[doc = concat!("`", stringify!($($output),+), "`, of `", stringify!($($input),+), "`.")]
            $family = $name: Family<Args<{ count!($($input),+) }, { count!($($output),+) }>, Width> {
                types: [f16, bf16, f32, f64],
                variants: [packed = Width::Packed, single = Width::Single],
                bounds: BOUNDS,
                body: |args| {
                    fn formula<R: Real>(
                        [$($input),+]: [R; count!($($input),+)],
                        [$($($scalar,)+)? ..]: [R; SCALARS],
                    ) -> [R; count!($($output),+)] {
                        [$($output),+]
                    }
                    map::<T, { VARIANT.lanes(T::TYPE) }, _, _>(args, formula)
                },
            }
        )*}
    };
}

macro_rules! count {
    ($($item:expr),+) => {
        [$(stringify!($item)),+].len()
    };
}

// Ops share a formula wherever that changes no result and costs no bandwidth: each is eight entries to compile.
formulas! {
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
    RELU_BACKWARD = "relu_backward": |dy, x| [if x <= R::ZERO { R::ZERO } else { dy }];
    LEAKY_RELU_BACKWARD = "leaky_relu_backward": |dy, x; slope| [if x > R::ZERO { dy } else { dy * slope }];
    SIGMOID_BACKWARD = "sigmoid_backward": |dy, y| [dy * (R::ONE - y) * y];
    TANH_BACKWARD = "tanh_backward": |dy, y| [dy * y.fma(-y, R::ONE)];
    GELU_BACKWARD = "gelu_backward": |dy, x| [dy * gelu_slope(x)];
    GELU_TANH_BACKWARD = "gelu_tanh_backward": |dy, x| [dy * gelu_tanh_slope(x)];
    SILU_BACKWARD = "silu_backward": |dy, x| [dy * silu_slope(x)];

    GATED_GELU = "gated_gelu": |value, gate| [value * gelu(gate)];
    GATED_GELU_TANH = "gated_gelu_tanh": |value, gate| [value * gelu_tanh(gate)];
    GATED_SILU = "gated_silu": |value, gate| [value * silu(gate)];
    GATED_GELU_BACKWARD = "gated_gelu_backward":
        |dy, value, gate| [dy * gelu(gate), dy * value * gelu_slope(gate)];
    GATED_GELU_TANH_BACKWARD = "gated_gelu_tanh_backward":
        |dy, value, gate| [dy * gelu_tanh(gate), dy * value * gelu_tanh_slope(gate)];
    GATED_SILU_BACKWARD = "gated_silu_backward":
        |dy, value, gate| [dy * silu(gate), dy * value * silu_slope(gate)];
}

/// `x` to the power 0, 1, 2, 3 or 4.
fn small_pow<R: Real>(x: R, exponent: R) -> R {
    let factor = |number: f64| if exponent >= R::of(number) { x } else { R::ONE };
    (factor(1.0) * factor(2.0)) * (factor(3.0) * factor(4.0))
}
