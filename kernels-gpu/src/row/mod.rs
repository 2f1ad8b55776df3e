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

pub use access::{Form, GradientRows, Parameter, Rows, RowsMut};
pub use cache::cache_bytes;
pub use column_sums::{ColumnSums, column_sums_bytes};
pub use fragment::{Expression, Fragment};
pub use lookahead::{Lookahead, lookahead_bytes};
pub use mapping::{Budget, CACHE_THREADS, MAX_CLUSTER, Mapping, Residence};
pub use share::{Array, Share, ShareOf, Slot};
pub use shifted::Shifted;
pub use team::{Row, Team, Teams, squad_log2};

/// Declares families of row kernels, as [`kernels!`](crate::kernels) does: each `body`, generic over its
/// [`Share`], for every float type and [`Mapping`]. Other families may follow a `;`.
#[macro_export]
macro_rules! row_kernels {
    ($($(#[$doc:meta])* $family:ident = $name:literal: $body:ident($args:ty) within $budget:expr),* $(,)? $(; $($other:tt)*)?) => {
        $crate::kernels! {
            $(
                $(#[$doc])*
                $family = $name: Family<$args, $crate::row::Mapping> {
                    types: [f16, bf16, f32, f64],
                    variants: [
                        packed = $crate::row::Mapping::new(true, $crate::row::Residence::Block, $budget),
                        packed_cluster = $crate::row::Mapping::new(true, $crate::row::Residence::Cluster, $budget),
                        packed_streamed = $crate::row::Mapping::new(true, $crate::row::Residence::Streamed, $budget),
                        spread = $crate::row::Mapping::new(false, $crate::row::Residence::Block, $budget),
                        spread_cluster = $crate::row::Mapping::new(false, $crate::row::Residence::Cluster, $budget),
                        spread_streamed = $crate::row::Mapping::new(false, $crate::row::Residence::Streamed, $budget),
                    ],
                    bounds: VARIANT.bounds(),
                    body: $body::<$crate::row::ShareOf<
                        T,
                        { <T as $crate::element::Element>::TYPE.lanes() },
                        { VARIANT.held_slots(<T as $crate::element::Element>::TYPE) },
                        { VARIANT.packed },
                        { VARIANT.is_clustered() },
                    >>,
                }
            )*
            $($($other)*)?
        }
    };
}
