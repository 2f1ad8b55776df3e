//! Building blocks for products of matrices.
//!
//! | block | job |
//! |---|---|
//! | [`Tile`] | a factor's piece in shared memory, in the one layout that every copy and product understands |
//! | [`TileCopy`], [`Ring`] | filling tiles ahead of their use: by `cp.async`, and on Hopper by TMA |
//! | [`ragged`] | tiles that TMA ends at any row |
//! | [`Product`], [`warpgroup`] | multiplying tiles: by a warp, and on Hopper by a warpgroup |
//! | [`Patch`], [`Staging`] | a warp's sums, and their way out of its registers |
//! | [`strip`], [`Panel`] | chains of products, in which the sums of one are a factor of the next |
//! | [`e4m3`] | FP8 as a factor of 16-bit products |
//! | [`Arena`] | where each of those lies in shared memory |
//! | [`specialized`] | the producers and consumers of a Hopper kernel |

mod arena;
mod copy;
pub mod e4m3;
mod panel;
mod patch;
mod product;
pub mod ragged;
mod ring;
mod scalar;
pub mod specialized;
pub mod strip;
mod swizzle;
pub mod warpgroup;

pub use arena::{Arena, Region};
pub use copy::{PARTS, Source, TileCopy};
pub use panel::Panel;
pub(crate) use patch::with_nth;
pub use patch::{MOST_PATCHES, PATCH_COLUMNS, PATCH_ROWS, Patch, Staging, TmaStaging};
pub use product::{Portion, Product};
pub use ring::{Release, Ring, Stage, Stages};
pub use swizzle::{ROW_BYTES, TILE_ALIGNMENT, Tile, depth};
