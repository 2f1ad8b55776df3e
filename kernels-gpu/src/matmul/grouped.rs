//! Products of 16-bit rows in [`groups`], and the gradients of their weights.

use super::linear::Linear;
use warpsmith_blocks::gemm::epilogue::Scale;
use warpsmith_blocks::gemm::gated::{self, Gated};
use warpsmith_blocks::gemm::groups::{self, Grouped, OverGroups, PlanArgs, RowsOfGroup};
use warpsmith_blocks::gemm::hopper::{self, Bare, Shape, Staged};
use warpsmith_blocks::gemm::portable;
use warpsmith_blocks::kernels;
use warpsmith_blocks::tile::{ragged, specialized};
use warpsmith_simt::Arch;

/// The arguments of the weights' gradients, on Hopper.
pub type HopperGradientArgs =
    hopper::Args<RowsOfGroup<ragged::Steps>, RowsOfGroup<ragged::Steps>, OverGroups>;
/// The same, on any GPU.
pub type GradientArgs =
    portable::Args<RowsOfGroup<portable::Dense>, RowsOfGroup<portable::Dense>, OverGroups>;
/// Their tile there.
pub const GRADIENT_TILE: portable::Shape = portable::Shape::SQUARE;

kernels! {
    #![list(FAMILIES)]

    /// Lists the groups' tiles.
    PLAN = "matmul_groups": Family<PlanArgs, ()> {
        types: [u32],
        variants: [plan = ()],
        bounds: groups::PLAN_BOUNDS,
        body: groups::plan,
    }

    /// On Hopper, for aligned results.
    HOPPER = "matmul_grouped_hopper": Family<hopper::Args<hopper::Dense, hopper::Dense, Grouped>, Shape> {
        types: [f16, bf16],
        variants: [wide = Shape::WIDE, square = Shape::SQUARE, small = Shape::SMALL],
        bounds: specialized::BOUNDS,
        body: |args| hopper::product::<T, Bare<true>>(args, VARIANT),
    }

    /// The same, gated.
    HOPPER_GATED = "matmul_grouped_gated_hopper": Family<gated::HopperArgs<Grouped>, Shape> {
        types: [f16, bf16],
        variants: [wide = Shape::WIDE, small = Shape::SMALL],
        bounds: specialized::BOUNDS,
        body: |args| hopper::product::<T, Gated<true>>(args, VARIANT),
    }

    /// On any GPU. A variant also says whether the weights are transposed.
    PORTABLE = "matmul_grouped": Family<portable::Args<portable::Dense, portable::Dense, Grouped>, (portable::Shape, bool)> {
        types: [f16, bf16],
        variants: [
            wide_nt = (portable::Shape::WIDE, false), wide_nn = (portable::Shape::WIDE, true),
            medium_nt = (portable::Shape::MEDIUM, false), medium_nn = (portable::Shape::MEDIUM, true),
        ],
        bounds: VARIANT.0.bounds::<T>(Arch::Sm80),
        body: |args| portable::product::<T, Scale, { VARIANT.0.patches::<T>() }, false, { VARIANT.1 }>(args, VARIANT.0),
    }

    /// The same, gated.
    PORTABLE_GATED = "matmul_grouped_gated": Family<gated::PortableArgs<Grouped>, (portable::Shape, bool)> {
        types: [f16, bf16],
        variants: [medium_nt = (portable::Shape::MEDIUM, false), medium_nn = (portable::Shape::MEDIUM, true)],
        bounds: VARIANT.0.bounds::<T>(Arch::Sm80),
        body: |args| gated::portable::<T, { VARIANT.0.patches::<T>() }, { VARIANT.1 }>(args, VARIANT.0),
    }

    /// The weights' gradients on Hopper, in aligned 16-bit rows that they overwrite.
    DIRECT_GRADIENT = "matmul_grouped_gradient_direct": Family<HopperGradientArgs, Shape> {
        types: [f16, bf16],
        variants: [wide = Shape::WIDE, square = Shape::SQUARE],
        bounds: specialized::BOUNDS,
        body: |args| hopper::product::<T, Bare<false>>(args, VARIANT),
    }

    /// Any others on Hopper.
    STAGED_GRADIENT = "matmul_grouped_gradient_hopper": Family<HopperGradientArgs, Shape> {
        types: [f16, bf16],
        variants: [square = Shape::SQUARE],
        bounds: specialized::BOUNDS,
        body: |args| hopper::product::<T, Staged<Linear<true>>>(args, VARIANT),
    }

    /// On any GPU.
    GRADIENT = "matmul_grouped_gradient": Family<GradientArgs, ()> {
        types: [f16, bf16],
        variants: [square = ()],
        bounds: GRADIENT_TILE.bounds::<T>(Arch::Sm80),
        body: |args| portable::product::<T, Linear<true>, { GRADIENT_TILE.patches::<T>() }, true, true>(args, GRADIENT_TILE),
    }
}
