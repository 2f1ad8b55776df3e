//! The loads and stores around a formula of rows.

use super::{Kind, SCALARS};
use crate::real::{Real, Scalar};
use crate::row::{Budget, Expression, Form, Fragment, Parameter, Row, Rows, RowsMut, Share, Slot, Teams};

/// Only an operand of [`Kind::Rows`] has a stride. The others are dense.
#[repr(C)]
pub struct Args<const I: usize, const O: usize> {
    pub teams: Teams,
    pub inputs: [Rows; I],
    pub outputs: [Rows; O],
    pub scalars: [Scalar; SCALARS],
}

const fn count(kinds: &[Kind], wanted: Kind) -> usize {
    match kinds {
        [] => 0,
        [first, rest @ ..] => (*first as u8 == wanted as u8) as usize + count(rest, wanted),
    }
}

/// Room to hold each of the `inputs` that is a row.
pub const fn budget(inputs: &[Kind]) -> Budget {
    match count(inputs, Kind::Rows) {
        1 => Budget::ONE_ROW,
        2 => Budget::FUSED,
        _ => Budget::MANY_ROWS,
    }
}

#[inline]
pub fn columns<S: Share>(operand: Rows) -> Fragment<S, impl Expression<S>> {
    Parameter { base: operand.base, form: Form::Narrow }.or(S::Real::ZERO)
}

/// Writes the outputs that are rows. `packs` gives a pack of every output.
#[inline]
pub fn store<S: Share, const O: usize>(
    row: Row<S>,
    (inputs, outputs): (&[Kind], [Kind; O]),
    to: &[Rows; O],
    packs: impl Fn(Slot) -> [S::Pack<S::Real>; O] + Copy,
) {
    // A spread row has no registers to spare.
    let row = if S::PACKED && count(inputs, Kind::Columns) > 0 { row.loading_first() } else { row };
    if count(&outputs, Kind::Rows) > 1 {
        return row.store_all(
            warpsmith_simt::compact::from_fn(|i| (outputs[i] == Kind::Rows).then_some(RowsMut(to[i]))),
            packs,
        );
    }
    for i in 0..O {
        if outputs[i] == Kind::Rows {
            row.store(RowsMut(to[i]), Fragment::new(move |slot| packs(slot)[i]));
        }
    }
}

/// Declares formulas of rows, which `Stream::map_rows` launches.
///
/// The body gives its outputs: one, or a tuple. It runs on every thread of the team that shares a row.
///
/// | in the body | is |
/// |---|---|
/// | the first name | the [`Row`], whose `sum`, `mean`, `max` and `dot` reduce. Every thread must reach each of those |
/// | `Rows`, `Columns` | a [`Fragment`]: this row of the operand, or the weight |
/// | `PerRow`, a scalar | a number of the type `R`, which is [`Real`] |
///
/// [`Kind`] has the shapes. An output is `Rows` or `PerRow`. Each formula has 24 entries, for the four float types and
/// each [`Mapping`](crate::row::Mapping).
///
/// ```
/// # use warpsmith_blocks::row_formulas;
/// row_formulas! {
///     /// RMSNorm of a sum, which it also gives, as it does the statistic.
///     ADD_NORM = "add_norm": |row, a: Rows, b: Rows, weight: Columns; eps| -> (y: Rows, sum: Rows, rstd: PerRow) {
///         let sum = row.hold(a + b);
///         let rstd = (row.mean(sum * sum) + eps).rsqrt();
///         (sum * rstd * weight, sum, rstd)
///     }
/// }
/// # assert_eq!(ADD_NORM.signature().outputs.map(|(name, _)| name), ["y", "sum", "rstd"]);
/// ```
#[macro_export]
macro_rules! row_formulas {
    ($(#![list($list:ident)])? $(
        $(#[$doc:meta])*
        $formula:ident = $name:literal: |$row:tt, $($input:ident: $from:ident),+ $(; $($scalar:ident),+)?|
            -> ($($output:ident: $to:ident),+) $body:block
    )*) => {
        $(
            $(#[$doc])*
            pub static $formula: $crate::formula::RowWise<
                { [$(stringify!($input)),+].len() },
                { [$(stringify!($output)),+].len() },
            > = {
                const INPUT_KINDS: &[$crate::formula::Kind] = &[$($crate::formula::Kind::$from),+];
                assert!(matches!(INPUT_KINDS[0], $crate::formula::Kind::Rows), "a formula's first input is `Rows`");
                type FormulaArgs = $crate::formula::rows::Args<{ INPUT_KINDS.len() }, { [$(stringify!($output)),+].len() }>;
                fn row_formula<S: $crate::row::Share>(args: &FormulaArgs) {
                    with_real::<S::Real, S>(args)
                }
                #[allow(unused_parens)]
                fn with_real<R: $crate::real::Real, S: $crate::row::Share<Real = R>>(args: &FormulaArgs) {
                    let team = $crate::row::Team::<S>::new(&args.teams);
                    let row = team.row();
                    let ([$($input),+], [$($($scalar,)+)? ..]) = (args.inputs, args.scalars.map(|scalar| scalar.get::<R>()));
                    // From here on, the names that the body sees are of values.
                    let ($row, $($input),+) = (row, $($crate::row_formulas!(@load $from, row, $input)),+);
                    #[allow(clippy::redundant_closure_call)]
                    let ($($output),+) = (|| $body)();
                    let mut to = args.outputs.iter();
                    $($crate::row_formulas!(@store $to, row, to.next(), $output);)+
                    let packs = move |slot| [$($crate::row::Expression::<S>::pack(&$output, slot)),+];
                    $crate::formula::rows::store(row, (INPUT_KINDS, [$($crate::formula::Kind::$to),+]), &args.outputs, packs);
                }
                let signature = $crate::formula::Signature {
                    name: $name,
                    inputs: [$((stringify!($input), $crate::formula::Kind::$from)),+],
                    scalars: &[$($(stringify!($scalar)),+)?],
                    outputs: [$((stringify!($output), $crate::formula::Kind::$to)),+],
                };
                let family =
                    $crate::row_kernels!(@family [$name, row_formula, FormulaArgs, $crate::formula::rows::budget(INPUT_KINDS),]);
                // SAFETY: each operand is read or written as its kind, within a team's row, and the body sees no address.
                unsafe { $crate::formula::Formula::new(signature, family) }
            };
        )*
        $crate::kernels!(@list $($list)?; $($formula)*);
    };
    (@load Rows, $row:ident, $operand:ident) => { $row.load($operand) };
    (@load Columns, $row:ident, $operand:ident) => { $crate::formula::rows::columns::<S>($operand) };
    (@load PerRow, $row:ident, $operand:ident) => { $row.load_scalar($operand.base.cast()) };
    (@store Rows, $row:ident, $to:expr, $value:ident) => { _ = $to };
    (@store PerRow, $row:ident, $to:expr, $value:ident) => {
        $to.into_iter().for_each(|to| $row.store_scalar::<R>(to.base.cast(), $value))
    };
}
