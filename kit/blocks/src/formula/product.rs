//! Formulas of a product's sums, as epilogues.

use super::SCALARS;
use crate::element::Float;
use crate::gemm::epilogue::{Args, INPUTS, Lane};
use crate::gemm::{fold, hopper, portable};
use crate::kernel::{Family, Listed};
use crate::real::Real;
use warpsmith_simt::Entry;
use warpsmith_simt::compact::from_fn;

/// The kernels of one epilogue.
pub struct Kernels {
    /// On Hopper, for 16-bit factors and [aligned operands](hopper::Direct).
    pub direct: Family<hopper::Args, hopper::Shape>,
    /// On Hopper, for 16-bit factors and any others.
    pub staged: Family<hopper::Args, hopper::Shape>,
    /// On any GPU, for 16-bit factors.
    pub portable: Family<portable::Args, portable::Variant>,
    /// After a product that left its sums in memory, for every type.
    pub fold: Family<fold::Args>,
}

impl Listed for Kernels {
    fn for_each_entry(&self, visit: &mut dyn FnMut(&'static Entry)) {
        (&[&self.direct as &dyn Listed, &self.staged, &self.portable, &self.fold][..]).for_each_entry(visit);
    }
}

/// The outputs for one sum, given the inputs at its place and the scalars.
type Function<R, const I: usize, const O: usize> = fn(R, [R; I], [R; SCALARS]) -> [R; O];

/// The first output of `formula` at each place of `lane`, which saves a second.
#[doc(hidden)]
pub fn apply<T: Float, const N: usize, const I: usize, const O: usize>(
    args: &Args,
    lane: &mut impl Lane<T::Real, N>,
    formula: Function<T::Real, I, O>,
) -> [T::Real; N] {
    const { assert!(I <= INPUTS && O <= 2, "a formula of a product has at most four inputs, and two outputs") };
    let (inputs, scalars): ([_; I], _) = (from_fn(|index| lane.input(index)), args.scalars.map(Real::of));
    let sums = lane.sums(|_, sum| sum);
    let results: [_; N] = from_fn(|i| formula(sums[i], from_fn(|index| inputs[index][i]), scalars));
    if O == 2 {
        lane.save(&from_fn(|i| results[i][O - 1]));
    }
    from_fn(|i| results[i][0])
}

/// Declares formulas of a product's sums, which `matmul_map` fuses into the product.
///
/// In `|sum, inputs; scalars| [outputs]` all are numbers of the type `R`, which is [`Real`]. There are up to four inputs,
/// each of a [`Kind`](super::Kind), where `Rows` is the result's shape, and one or two outputs of that shape.
/// Each formula has 60 entries: every tile for f16 and bf16, and a pass of its own for f32, f64 and split-K.
///
/// ```
/// # use warpsmith_blocks::{activation::silu, matmul_formulas};
/// matmul_formulas! {
///     /// Logits under a soft cap.
///     CAPPED = "capped_logits": |sum; cap| [(sum / cap).tanh() * cap];
///     /// A gated layer of rows that are normalised afterwards, and what its backward pass needs.
///     GATED = "gated": |sum, rstd: PerRow, bias: Columns, gate: Rows| [(sum * rstd + bias) * silu(gate), sum];
/// }
/// # assert_eq!(GATED.signature().inputs.map(|(name, _)| name), ["rstd", "bias", "gate"]);
/// ```
#[macro_export]
macro_rules! matmul_formulas {
    ($(#![list($list:ident)])? $(
        $(#[$doc:meta])*
        $formula:ident = $name:literal: |$sum:ident $(, $input:ident: $kind:ident)* $(; $($scalar:ident),+)?|
            [$($output:expr),+ $(,)?];
    )*) => {
        $(
            $(#[$doc])*
            pub static $formula: $crate::formula::OfProduct<
                { <[&str]>::len(&[$(stringify!($input)),*]) },
                { [$(stringify!($output)),+].len() },
            > = {
                const INPUT_KINDS: &[$crate::formula::Kind] = &[$($crate::formula::Kind::$kind),*];
                fn formula<R: $crate::real::Real>(
                    $sum: R,
                    [$($input),*]: [R; INPUT_KINDS.len()],
                    [$($($scalar,)+)? ..]: [R; $crate::formula::SCALARS],
                ) -> [R; [$(stringify!($output)),+].len()] {
                    [$($output),+]
                }
                struct FormulaEpilogue;
                impl $crate::gemm::Epilogue for FormulaEpilogue {
                    const INPUTS: &'static [$crate::formula::Kind] = INPUT_KINDS;

                    fn apply<T: $crate::element::Float, const N: usize>(
                        args: &$crate::gemm::epilogue::Args,
                        lane: &mut impl $crate::gemm::epilogue::Lane<T::Real, N>,
                    ) -> [T::Real; N] {
                        $crate::formula::product::apply::<T, N, _, _>(args, lane, formula)
                    }
                }
                let signature = $crate::formula::Signature::to_rows(
                    $name,
                    [$((stringify!($input), $crate::formula::Kind::$kind)),*],
                    &[$($(stringify!($scalar)),+)?],
                );
                let kernels = $crate::formula::product::Kernels {
                    direct: $crate::gemm_family!(
                        hopper(concat!($name, "_direct"), [f16, bf16], $crate::gemm::hopper::Direct<FormulaEpilogue>)
                    ),
                    staged: $crate::gemm_family!(
                        hopper(concat!($name, "_staged"), [f16, bf16], $crate::gemm::hopper::Staged<FormulaEpilogue>)
                    ),
                    portable: $crate::gemm_family!(portable($name, [f16, bf16], FormulaEpilogue)),
                    fold: $crate::gemm_family!(fold(concat!($name, "_fold"), [f16, bf16, f32, f64], FormulaEpilogue)),
                };
                // SAFETY: the skeleton reads and writes each operand as its kind, and gives the formula only numbers.
                unsafe { $crate::formula::Formula::new(signature, kernels) }
            };
        )*
        $crate::kernels!(@list $($list)?; $($formula)*);
    };
}
