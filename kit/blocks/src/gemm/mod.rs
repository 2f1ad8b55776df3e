//! The skeleton of a tensor-core product, `epilogue(A B)`. A kernel is a choice of its three parameters:
//!
//! | parameter | says | on Hopper | on any GPU |
//! |---|---|---|---|
//! | [`Schedule`] | which tile is next, and where its factors start | [`Tiled`], or your own | the same |
//! | a loader for each factor | how a stage gets into shared memory | [`hopper::Loader`] | [`portable::Loader`] |
//! | [`Epilogue`] | what becomes of the sums | [`hopper::Direct`] or [`hopper::Staged`] of it | itself |
//!
//! With split-K the kernels leave partial sums, and a second launch adds those and runs the epilogue.
//! [`matmul_formulas!`](crate::matmul_formulas) declares all kernels of an epilogue that is only a formula.

pub mod epilogue;
pub mod hopper;
pub mod portable;
mod schedule;

// The built-in ops' own choices. Only their launchers can fill these arguments, and any release may change them.
#[doc(hidden)]
pub mod conv;
#[doc(hidden)]
pub mod fold;
#[doc(hidden)]
pub mod gated;
#[doc(hidden)]
pub mod groups;
#[doc(hidden)]
pub mod quantized;
#[doc(hidden)]
pub mod scaled;
#[doc(hidden)]
pub mod skinny;

pub use epilogue::Epilogue;
pub use schedule::{Origin, Schedule, Tiled, Tiling, Work};

/// A [`Family`](crate::kernel::Family) of products with dense factors and the [`Tiled`] schedule, in every shape of tile.
///
/// | form | arguments | variant |
/// |---|---|---|
/// | `hopper(name, [types], ending)` | [`hopper::Args`] | [`hopper::Shape`] |
/// | `portable(name, [types], epilogue)` | [`portable::Args`] | [`portable::Variant`] |
///
/// `[f32]` and `[f64]` have portable shapes of their own, and so a family each.
#[macro_export]
macro_rules! gemm_family {
    (hopper($name:expr, $types:tt, $ending:ty)) => {{
        use $crate::gemm::hopper::{Args, Shape, product};
        $crate::kernels!(
            @family $types,
            [
                wide = Shape::WIDE,
                medium = Shape::MEDIUM,
                square = Shape::SQUARE,
                small = Shape::SMALL,
                tiny = Shape::TINY,
            ],
            $name, Args, Shape, $crate::tile::specialized::BOUNDS,
            |args| product::<T, $ending>(args, VARIANT)
        )
    }};
    // The letters say how `A` and `B` lie in memory: `n` is row by row.
    (portable($name:expr, [f32], $epilogue:ty)) => {
        $crate::gemm_family!(@portable $name, [f32], $epilogue, Dense, Sm80;
            SQUARE: square_nt square_nn square_tt square_tn,
            MEDIUM: medium_nt medium_nn medium_tt medium_tn,
            SMALL: small_nt small_nn small_tt small_tn,
            TINY: tiny_nt tiny_nn tiny_tt tiny_tn,
            THIN: thin_nt thin_nn
        )
    };
    (portable($name:expr, [f64], $epilogue:ty)) => {
        $crate::gemm_family!(@portable $name, [f64], $epilogue, Dense, Sm80;
            SQUARE: square_nt square_nn square_tt square_tn,
            THIN: thin_nt thin_nn
        )
    };
    (portable($name:expr, $types:tt, $epilogue:ty)) => {
        $crate::gemm_family!(@portable $name, $types, $epilogue, Dense, Sm80;
            WIDE: wide_nt wide_nn wide_tt wide_tn,
            SQUARE: square_nt square_nn square_tt square_tn,
            MEDIUM: medium_nt medium_nn medium_tt medium_tn,
            SMALL: small_nt small_nn small_tt small_tn,
            THIN: thin_nt thin_nn
        )
    };
    (@portable $name:expr, $types:tt, $epilogue:ty, $loader:ident, $arch:ident;
        $($shape:ident: $nt:ident $nn:ident $($tt:ident $tn:ident)?),*) => {{
        use $crate::gemm::portable::{Args, Shape, Variant, $loader, product};
        $crate::kernels!(
            @family $types,
            [$(
                $nt = (Shape::$shape, false, false),
                $nn = (Shape::$shape, false, true),
                $($tt = (Shape::$shape, true, false), $tn = (Shape::$shape, true, true),)?
            )*],
            $name, Args<$loader, $loader>, Variant, VARIANT.0.bounds::<T>($crate::simt::Arch::$arch),
            |args| product::<T, $epilogue, { VARIANT.0.patches::<T>() }, { VARIANT.1 }, { VARIANT.2 }>(args, VARIANT.0)
        )
    }};
    (fold($name:expr, $types:tt, $epilogue:ty)) => {{
        use $crate::gemm::fold::{Args, BOUNDS, fold};
        $crate::kernels!(@family $types, [splits = ()], $name, Args, (), BOUNDS, fold::<T, $epilogue>)
    }};
}
