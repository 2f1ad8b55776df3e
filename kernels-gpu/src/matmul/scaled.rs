//! Products of [FP8 factors](warpsmith_blocks::gemm::scaled). An entry's type is that of its results.

use super::linear::Linear;
use super::skinny_shape;
use warpsmith_blocks::gemm::groups::{Grouped, MaybeGrouped};
use warpsmith_blocks::gemm::hopper::{Bare, Direct, Shape, Staged};
use warpsmith_blocks::gemm::scaled::{self, HopperArgs, PortableArgs};
use warpsmith_blocks::gemm::{portable, skinny};
use warpsmith_blocks::kernels;
use warpsmith_blocks::tile::specialized;
use warpsmith_simt::Arch;
use warpsmith_simt::float8::E4m3;

/// A larger one would have no registers for a step's product beside its sums.
pub const PORTABLE_TILE: portable::Shape = portable::Shape::MEDIUM;

kernels! {
    #![list(FAMILIES)]

    /// On Hopper, for aligned 16-bit results with no addend.
    DIRECT = "matmul_fp8_direct": Family<HopperArgs, Shape> {
        types: [f16, bf16],
        variants: [wide = Shape::WIDE, medium = Shape::MEDIUM, square = Shape::COOPERATIVE_SQUARE, small = Shape::SMALL, tiny = Shape::TINY],
        bounds: specialized::BOUNDS,
        body: |args| scaled::hopper::<T, Direct<Linear<false>>>(args, VARIANT),
    }

    /// On Hopper, for any others.
    STAGED = "matmul_fp8_hopper": Family<HopperArgs, Shape> {
        types: [f16, bf16],
        variants: [wide = Shape::WIDE, medium = Shape::MEDIUM, square = Shape::COOPERATIVE_SQUARE, small = Shape::SMALL, tiny = Shape::TINY],
        bounds: specialized::BOUNDS,
        body: |args| scaled::hopper::<T, Staged<Linear<true>>>(args, VARIANT),
    }

    /// On Hopper, for groups of rows.
    GROUPED = "matmul_fp8_grouped": Family<HopperArgs<Grouped>, Shape> {
        types: [f16, bf16],
        variants: [wide = Shape::WIDE, medium = Shape::MEDIUM, square = Shape::COOPERATIVE_SQUARE, small = Shape::SMALL],
        bounds: specialized::BOUNDS,
        body: |args| scaled::hopper::<T, Bare<true>>(args, VARIANT),
    }

    /// For a few rows, with TMA.
    SKINNY = "matmul_fp8_skinny": Family<skinny::hopper::ScaledArgs, skinny::Shape> {
        types: [f16, bf16],
        variants: [rows8 = skinny_shape(8, false), rows16 = skinny_shape(16, false)],
        bounds: skinny::hopper::BOUNDS,
        body: |args| skinny::hopper::scaled_product::<T, Linear<true>, { VARIANT.octets() }>(args, VARIANT),
    }

    /// On any GPU, with or without groups.
    PORTABLE = "matmul_fp8": Family<PortableArgs<MaybeGrouped>, ()> {
        types: [f16, bf16],
        variants: [medium = ()],
        bounds: PORTABLE_TILE.bounds::<E4m3>(Arch::Sm80),
        body: |args| scaled::portable::<T, Linear<true>, { PORTABLE_TILE.patches::<E4m3>() }>(args, PORTABLE_TILE),
    }
}
