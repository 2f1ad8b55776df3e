//! The one body of all elementwise formulas.

use super::SCALARS;
use crate::element::Float;
use crate::real::Real;
use crate::walk::Walk;
use warpsmith_simt::compact::{Each, from_fn};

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
pub type Function<R, const I: usize, const O: usize> = fn([R; I], [R; SCALARS]) -> [R; O];

/// Applies `formula` to this thread's share of the elements.
pub fn map<T: Float, const V: usize, const I: usize, const O: usize>(
    args: &Args<I, O>,
    formula: Function<T::Real, I, O>,
) {
    let share = args.walk.share::<V>();
    let packs: [_; I] = from_fn(|input| share.load::<T>(input));
    let scalars = args.scalars.each(Real::of);
    share.for_each(|slot| {
        let inputs: [_; I] = from_fn(|input| T::widen(packs[input][slot]));
        let results: [_; V] = from_fn(|i| formula(from_fn(|input| inputs[input][i]), scalars));
        for output in 0..O {
            let values = results.each(|result| result[output]);
            if Args::<I, O>::CAN_ACCUMULATE {
                share.store::<T>(output, slot, values);
            } else {
                share.store_bits(output, slot, T::round(values));
            }
        }
    });
}

/// Declares elementwise formulas, which `Stream::map` launches.
///
/// In `|inputs; scalars| [outputs]` all are numbers of the type `R`, which is [`Real`]: f32, or f64 for f64 tensors.
/// Each formula has eight entries, for the four float types and two widths of access.
///
/// ```
/// # use warpsmith_blocks::{activation::silu, formulas};
/// formulas! {
///     /// SwiGLU.
///     SWIGLU = "swiglu": |value, gate| [value * silu(gate)];
///     /// A soft cap, and its derivative.
///     SOFT_CAP = "soft_cap": |x; cap| [(x / cap).tanh() * cap, R::ONE - (x / cap).tanh() * (x / cap).tanh()];
/// }
/// # assert_eq!(SOFT_CAP.signature().scalars, ["cap"]);
/// ```
#[macro_export]
macro_rules! formulas {
    ($(#![list($list:ident)])? $(
        $(#[$doc:meta])*
        $formula:ident = $name:literal: |$($input:ident),+ $(; $($scalar:ident),+)?| [$($output:expr),+ $(,)?];
    )*) => {
        $(
            $(#[$doc])*
            #[doc = concat!("\n\n`", stringify!($($output),+), "`, of `", stringify!($($input),+), "`.")]
            pub static $formula: $crate::formula::Elementwise<
                { [$(stringify!($input)),+].len() },
                { [$(stringify!($output)),+].len() },
            > = {
                const INPUTS: usize = [$(stringify!($input)),+].len();
                const OUTPUTS: usize = [$(stringify!($output)),+].len();
                fn formula<R: $crate::real::Real>(
                    [$($input),+]: [R; INPUTS],
                    [$($($scalar,)+)? ..]: [R; $crate::formula::SCALARS],
                ) -> [R; OUTPUTS] {
                    [$($output),+]
                }
                let signature = $crate::formula::Signature::to_rows(
                    $name,
                    [$((stringify!($input), $crate::formula::Kind::Rows)),+],
                    &[$($(stringify!($scalar)),+)?],
                );
                let family = $crate::kernels!(
                    @family [f16, bf16, f32, f64],
                    [packed = $crate::walk::Width::Packed, single = $crate::walk::Width::Single],
                    $name, $crate::formula::elementwise::Args<INPUTS, OUTPUTS>, $crate::walk::Width, $crate::walk::BOUNDS,
                    |args| $crate::formula::elementwise::map::<
                        T, { VARIANT.lanes(<T as $crate::element::Element>::TYPE) }, _, _,
                    >(args, formula)
                );
                // SAFETY: `map` keeps to its walk, and gives the formula only numbers.
                unsafe { $crate::formula::Formula::new(signature, family) }
            };
        )*
        $crate::kernels!(@list $($list)?; $($formula)*);
    };
}
