//! Products of batches of matrices: the kit's [skeleton](warpsmith_blocks::gemm), with the epilogues of a linear layer
//! and of its backward pass.

pub mod conv;
pub mod dact;
pub mod gated;
pub mod grouped;
pub mod linear;
pub mod packing;
pub mod quantized;
pub mod scaled;

use linear::Linear;
use warpsmith_blocks::gemm::hopper::{self, Direct, Shape, Staged};
use warpsmith_blocks::gemm::portable::{self, Ragged, Variant};
use warpsmith_blocks::gemm::{fold, skinny};
use warpsmith_blocks::kernel::{Family, Listed};
use warpsmith_blocks::{gemm_family, kernels};

/// This module's kernels.
pub static FAMILIES: &[&dyn Listed] = &[
    &HOPPER_DIRECT,
    &HOPPER_RESIDUAL,
    &HOPPER,
    &HOPPER_TF32,
    &PORTABLE,
    &RAGGED,
    &PORTABLE_F32,
    &PORTABLE_F64,
    &HOPPER_F64,
    &SKINNY,
    &HOPPER_SKINNY,
    &FOLD,
    &conv::FAMILIES,
    &dact::FAMILIES,
    &gated::FAMILIES,
    &grouped::FAMILIES,
    &packing::FAMILIES,
    &quantized::FAMILIES,
    &scaled::FAMILIES,
];

/// On Hopper, for aligned 16-bit results with no addend.
pub static HOPPER_DIRECT: Family<hopper::Args, Shape> =
    gemm_family!(hopper("matmul_direct", [f16, bf16], Direct<Linear<false>>));

/// The same, with one.
pub static HOPPER_RESIDUAL: Family<hopper::Args, Shape> =
    gemm_family!(hopper("matmul_residual", [f16, bf16], Direct<Linear<true>>));

/// On Hopper, for any other results of 16-bit factors.
pub static HOPPER: Family<hopper::Args, Shape> =
    gemm_family!(hopper("matmul_hopper", [f16, bf16], Staged<Linear<true>>));

/// On Hopper, for f32 factors that are read as TF32. Neither can be transposed.
pub static HOPPER_TF32: Family<hopper::Args, Shape> =
    gemm_family!(hopper("matmul_tf32", [f32], Staged<Linear<true>>));

/// On any GPU, for 16-bit factors.
pub static PORTABLE: Family<portable::Args, Variant> =
    gemm_family!(portable("matmul", [f16, bf16], Linear<true>));

/// The same, for factors whose rows start anywhere.
pub static RAGGED: Family<portable::Args<Ragged, Ragged>, Variant> = gemm_family!(
    @portable "matmul_ragged", [f16, bf16], Linear<true>, Ragged, Sm80;
    SMALL: small_nt small_nn small_tt small_tn, THIN: thin_nt thin_nn
);

/// For f32.
pub static PORTABLE_F32: Family<portable::Args, Variant> =
    gemm_family!(portable("matmul_single", [f32], Linear<true>));

/// For f64.
pub static PORTABLE_F64: Family<portable::Args, Variant> =
    gemm_family!(portable("matmul_double", [f64], Linear<true>));

/// The same source, compiled for Hopper's larger f64 instruction.
pub static HOPPER_F64: Family<portable::Args, Variant> =
    gemm_family!(@portable "matmul_hopper", [f64], Linear<true>, Dense, Sm90; SQUARE: nt nn tt tn);

/// The end of a split-K product.
pub static FOLD: Family<fold::Args> = gemm_family!(fold("matmul_fold", [f16, bf16, f32, f64], Linear<true>));

const fn skinny_shape(rows: u32, sums_in_order: bool) -> skinny::Shape {
    skinny::Shape { rows, sums_in_order, is_gated: false }
}

kernels! {
    /// For a few rows, on any GPU.
    SKINNY = "matmul_skinny": Family<skinny::portable::Args, skinny::Shape> {
        types: [f16, bf16],
        variants: [
            rows8 = skinny_shape(8, false), rows8_ordered = skinny_shape(8, true),
            rows16 = skinny_shape(16, false), rows16_ordered = skinny_shape(16, true),
        ],
        bounds: skinny::portable::BOUNDS,
        body: |args| skinny::portable::product::<T, Linear<true>, { VARIANT.octets() }>(args, VARIANT),
    }

    /// The same, with TMA.
    HOPPER_SKINNY = "matmul_skinny_hopper": Family<skinny::hopper::Args, skinny::Shape> {
        types: [f16, bf16],
        variants: [
            rows8 = skinny_shape(8, false), rows8_ordered = skinny_shape(8, true),
            rows16 = skinny_shape(16, false), rows16_ordered = skinny_shape(16, true),
        ],
        bounds: skinny::hopper::BOUNDS,
        body: |args| skinny::hopper::product::<T, Linear<true>, { VARIANT.octets() }>(args, VARIANT),
    }
}
