//! Products whose second half [gates](warpsmith_blocks::gemm::gated) their first.

use warpsmith_blocks::gemm::epilogue::Scale;
use warpsmith_blocks::gemm::gated::{self, Gated, HopperArgs, PortableArgs};
use warpsmith_blocks::gemm::{hopper, portable, skinny};
use warpsmith_blocks::tile::specialized;
use warpsmith_blocks::{formulas, kernels};
use warpsmith_simt::Arch;

formulas! {
    #![list(PASSES)]
    // What joins the two products of f32 or f64 factors.
    TIMES_GATE = "times_gate": |value, gate| [value * gate];
}

const fn skinny_shape(rows: u32, sums_in_order: bool) -> skinny::Shape {
    skinny::Shape { rows, sums_in_order, is_gated: true }
}

kernels! {
    #![list(FAMILIES)]

    /// On Hopper, for aligned results.
    HOPPER = "matmul_gated_hopper": Family<HopperArgs, hopper::Shape> {
        types: [f16, bf16],
        variants: [wide = hopper::Shape::WIDE, square = hopper::Shape::SQUARE, small = hopper::Shape::SMALL],
        bounds: specialized::BOUNDS,
        body: |args| hopper::product::<T, Gated<false>>(args, VARIANT),
    }

    /// On any GPU. A variant also says whether the weights are transposed.
    PORTABLE = "matmul_gated": Family<PortableArgs, (portable::Shape, bool)> {
        types: [f16, bf16],
        variants: [
            wide_nt = (portable::Shape::WIDE, false), wide_nn = (portable::Shape::WIDE, true),
            medium_nt = (portable::Shape::MEDIUM, false), medium_nn = (portable::Shape::MEDIUM, true),
        ],
        bounds: VARIANT.0.bounds::<T>(Arch::Sm80),
        body: |args| gated::portable::<T, { VARIANT.0.patches::<T>() }, { VARIANT.1 }>(args, VARIANT.0),
    }

    /// For a few rows, on any GPU.
    SKINNY = "matmul_gated_skinny": Family<skinny::portable::Args, skinny::Shape> {
        types: [f16, bf16],
        variants: [rows8 = skinny_shape(8, true), rows16 = skinny_shape(16, true)],
        bounds: skinny::portable::BOUNDS,
        body: |args| skinny::portable::product::<T, Scale, { VARIANT.octets() }>(args, VARIANT),
    }

    /// The same, with TMA.
    HOPPER_SKINNY = "matmul_gated_skinny_hopper": Family<skinny::hopper::Args, skinny::Shape> {
        types: [f16, bf16],
        variants: [
            rows8 = skinny_shape(8, false), rows8_ordered = skinny_shape(8, true),
            rows16 = skinny_shape(16, false), rows16_ordered = skinny_shape(16, true),
        ],
        bounds: skinny::hopper::BOUNDS,
        body: |args| skinny::hopper::product::<T, Scale, { VARIANT.octets() }>(args, VARIANT),
    }
}
