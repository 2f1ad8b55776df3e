//! The machinery of kernels that reduce along rows, so that their bodies read like formulas.
//!
//! A [`Team`] is the threads that share a row: part of a warp, some warps, or a cluster of blocks. Each
//! holds its [`Share`] of the row as a [`Fragment`]. One body serves every [`Mapping`].
//!
//! Whatever is generic over a formula is `#[inline]`. For the CPU it is then compiled with the op that uses it, and
//! an edit to one op does not compile all the others again.

mod access;
mod cache;
mod column;
mod column_sums;
mod fragment;
mod last_pass;
mod lookahead;
mod mapping;
mod passes;
mod reduce;
mod segments;
mod share;
mod shifted;
mod team;
mod window;

pub use access::{Form, GradientRows, Parameter, Rows, RowsMut};
pub use cache::cache_bytes;
pub use column_sums::{ColumnSums, column_sums_bytes};
pub use fragment::{Expression, Fragment};
pub use lookahead::{Lookahead, lookahead_bytes};
pub use mapping::{Budget, CACHE_THREADS, MAX_CLUSTER, Mapping, Residence};
pub use share::{Array, Share, ShareOf, Slot};
pub use shifted::Shifted;
pub use team::{PART_BYTES, Part, Parts, Row, Team, Teams, subwarp_log2};
pub use window::window_bytes;

/// Declares families of row kernels, as [`kernels!`](crate::kernels) does: each `body`, generic over its
/// [`Share`], for every float type and [`Mapping`].
///
/// Two words after a body's arguments give it other mappings:
///
/// | words | mappings |
/// |---|---|
/// | `in block` | only for rows that a block holds |
/// | `in warps` | the same, for a persistent kernel whose rows are never narrow |
/// | `in registers` | none for streamed rows |
/// | `in all_sizes` | also [shorter and longer shares](Mapping::with_slots), for a kernel of one row that is often narrow |
/// | `or spread` | also [`Mapping::spread`] and a shorter ragged share, for a persistent kernel |
#[macro_export]
macro_rules! row_kernels {
    ($(#![list($list:ident)])? $(
        $(#[$doc:meta])*
        $family:ident = $name:literal: $body:ident($args:ty) $(in $place:ident)? $(or $spread:ident)? within $budget:expr
    ),* $(,)?) => {
        $(
            $(#[$doc])*
            pub static $family: $crate::kernel::Family<$args, $crate::row::Mapping> =
                $crate::row_kernels!(@family [$name, $body, $args, $budget, $($spread)?] $($place)?);
        )*
        $crate::kernels!(@list $($list)?; $($family)*);
    };
    (@family $head:tt block) => {
        $crate::row_kernels!(@mappings $head packed ragged Block)
    };
    (@family [$name:literal, $body:ident, $args:ty, $budget:expr,] warps) => {
        $crate::row_kernels!(@entries $name, $body, $args, [
            packed = Mapping::new(true, Residence::Block, $budget),
            spread = Mapping::spread($budget),
        ])
    };
    (@family $head:tt registers) => {
        $crate::row_kernels!(@mappings $head packed ragged Block, packed_cluster spread_cluster Cluster)
    };
    (@family $head:tt all_sizes) => {
        $crate::row_kernels!(
            @mappings $head
            packed ragged Block, packed_short ragged_short Block 2, packed_long ragged_long Block 6,
            packed_cluster spread_cluster Cluster, packed_streamed spread_streamed Streamed
        )
    };
    (@family $head:tt) => {
        $crate::row_kernels!(
            @mappings $head
            packed ragged Block, packed_cluster spread_cluster Cluster, packed_streamed spread_streamed Streamed
        )
    };
    (@mappings [$name:literal, $body:ident, $args:ty, $budget:expr, $($spread:ident)?]
        $($aligned:ident $unaligned:ident $residence:ident $($slots:literal)?),*) => {
        $crate::row_kernels!(@entries $name, $body, $args, [
            $(
                $aligned = Mapping::new(true, Residence::$residence, $budget)$(.with_slots($slots))?,
                $unaligned = Mapping::new(false, Residence::$residence, $budget)$(.with_slots($slots))?,
            )*
            $(
                $spread = Mapping::$spread($budget),
                ragged_short = Mapping::new(false, Residence::Block, $budget).with_slots(2),
            )?
        ])
    };
    (@entries $name:literal, $body:ident, $args:ty, $variants:tt) => {{
        use $crate::element::Element as _;
        use $crate::row::{Mapping, Residence, ShareOf};
        $crate::kernels!(
            @family [f16, bf16, f32, f64], $variants, $name, $args, Mapping, VARIANT.bounds(),
            $body::<ShareOf<
                T,
                { T::TYPE.lanes() },
                { VARIANT.held_slots(T::TYPE) },
                { VARIANT.packed },
                { VARIANT.is_ragged() },
                { VARIANT.is_clustered() },
            >>
        )
    }};
}
