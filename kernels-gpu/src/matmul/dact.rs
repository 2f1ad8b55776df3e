//! The epilogue of a backward pass: `out = alpha sums * activation'(x)`.
//!
//! A problem that its [`Kernels`] do not take gets one of the [`PASSES`] after its product.

use warpsmith_blocks::activation::{
    Activation, gelu_derivative, gelu_tanh_derivative, relu_backward, silu_derivative,
};
use warpsmith_blocks::element::Float;
use warpsmith_blocks::formula::Kind;
use warpsmith_blocks::gemm::epilogue::{Args, Epilogue, Lane};
use warpsmith_blocks::gemm::fold;
use warpsmith_blocks::gemm::hopper::{self, Direct, Shape};
use warpsmith_blocks::kernel::{Family, Listed};
use warpsmith_blocks::real::Real;
use warpsmith_blocks::{formulas, gemm_family};
use warpsmith_simt::compact::from_fn;

const GELU: u32 = Activation::Gelu as u32;
const GELU_TANH: u32 = Activation::GeluTanh as u32;
const SILU: u32 = Activation::Silu as u32;

formulas! {
    #![list(PASSES)]
    DRELU = "drelu": |dy, x| [relu_backward(dy, x)];
    DGELU = "dgelu": |dy, x| [dy * gelu_derivative(x)];
    DGELU_TANH = "dgelu_tanh": |dy, x| [dy * gelu_tanh_derivative(x)];
    DSILU = "dsilu": |dy, x| [dy * silu_derivative(x)];
}

/// The kernels of one activation's derivative, for 16-bit factors and aligned results.
pub struct Kernels {
    /// On Hopper.
    pub direct: Family<hopper::Args, Shape>,
    /// The end of a split-K product.
    pub fold: Family<fold::Args>,
}

macro_rules! dact_kernels {
    ($($kernels:ident = $name:literal: $activation:ident),*) => {
        $(
            #[doc = concat!("Those of [`Activation::", stringify!($activation), "`].")]
            pub static $kernels: Kernels = Kernels {
                direct: gemm_family!(hopper($name, [f16, bf16], Direct<Dact<{ Activation::$activation as u32 }>>)),
                fold: gemm_family!(fold(concat!($name, "_fold"), [f16, bf16], Dact<{ Activation::$activation as u32 }>)),
            };
        )*
        /// All of those.
        pub static FAMILIES: &[&dyn Listed] = &[$(&$kernels.direct, &$kernels.fold),*];
    };
}
dact_kernels!(
    TIMES_DRELU = "matmul_drelu": Relu,
    TIMES_DGELU = "matmul_dgelu": Gelu,
    TIMES_DGELU_TANH = "matmul_dgelu_tanh": GeluTanh,
    TIMES_DSILU = "matmul_dsilu": Silu
);

/// The input is `x`, and the scalar `alpha`. If a kernel had all activations, what they have in common would be hoisted
/// above the choice, and spill.
struct Dact<const ACTIVATION: u32>;

impl<const ACTIVATION: u32> Epilogue for Dact<ACTIVATION> {
    const INPUTS: &'static [Kind] = &[Kind::Rows];

    fn apply<T: Float, const N: usize>(args: &Args, lane: &mut impl Lane<T::Real, N>) -> [T::Real; N] {
        let (alpha, x) = (T::Real::of(args.scalars[0]), lane.input(0));
        // Rounded, so that the bits are those of a product and then one of the passes.
        let dy = T::widen(T::round(lane.sums(|_, sum| alpha.fma(sum, -T::Real::ZERO))));
        from_fn(|i| match ACTIVATION {
            GELU => dy[i] * gelu_derivative(x[i]),
            GELU_TANH => dy[i] * gelu_tanh_derivative(x[i]),
            SILU => dy[i] * silu_derivative(x[i]),
            _ => relu_backward(dy[i], x[i]),
        })
    }
}
