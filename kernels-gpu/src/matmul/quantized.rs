//! Products with a [quantised weight](warpsmith_blocks::gemm::quantized), with or without groups of rows.

use super::linear::Linear;
use warpsmith_blocks::gemm::groups::MaybeGrouped;
use warpsmith_blocks::gemm::portable;
use warpsmith_blocks::gemm::quantized::Code::{E4m3, Int4, Int8};
use warpsmith_blocks::gemm::quantized::{Cells, Code, hopper, skinny};
use warpsmith_blocks::kernels;
use warpsmith_blocks::tile::specialized;
use warpsmith_simt::{Arch, Bounds};

/// Each of its warps unpacks two cells.
pub const PORTABLE_TILE: portable::Shape = portable::Shape::MEDIUM;
/// The blocks that share a multiprocessor. A third would leave no registers for the cells.
pub const PORTABLE_BLOCKS: u32 = 2;

kernels! {
    #![list(FAMILIES)]

    /// For up to so many rows.
    SKINNY = "matmul_quantized_skinny": Family<skinny::Args, (Code, u32)> {
        types: [f16, bf16],
        variants: [
            int4_rows8 = (Int4, 8), int4_rows16 = (Int4, 16), int4_rows32 = (Int4, 32),
            int8_rows8 = (Int8, 8), int8_rows32 = (Int8, 32),
            fp8_rows8 = (E4m3, 8), fp8_rows32 = (E4m3, 32),
        ],
        bounds: skinny::bounds(VARIANT.1),
        body: |args| skinny::product::<T, Linear<true>, { VARIANT.1 as usize / 8 }>(args, VARIANT.0),
    }

    /// On Hopper.
    HOPPER = "matmul_quantized_hopper": Family<hopper::Args, hopper::Variant> {
        types: [f16, bf16],
        variants: [
            int4_rows32 = (Int4, 32), int4_rows64 = (Int4, 64), int4_rows96 = (Int4, 96), int4_rows128 = (Int4, 128),
            int4_rows160 = (Int4, 160), int4_rows192 = (Int4, 192), int4_rows256 = (Int4, 256),
            int8_rows32 = (Int8, 32), int8_rows128 = (Int8, 128),
            fp8_rows32 = (E4m3, 32), fp8_rows128 = (E4m3, 128),
        ],
        bounds: specialized::BOUNDS,
        body: |args| hopper::product::<T, Linear<true>, { VARIANT.1 as usize / 2 }>(args, VARIANT.0),
    }

    /// On any GPU.
    PORTABLE = "matmul_quantized": Family<portable::Args<portable::Dense, Cells, MaybeGrouped>, Code> {
        types: [f16, bf16],
        variants: [int4 = Int4, int8 = Int8, fp8 = E4m3],
        bounds: Bounds { blocks_per_sm: PORTABLE_BLOCKS, ..PORTABLE_TILE.bounds::<T>(Arch::Sm80) },
        body: |args: &portable::Args<_, Cells, _>| {
            let args = portable::Args { b: args.b.of(VARIANT), ..*args };
            portable::product::<T, Linear<true>, { PORTABLE_TILE.patches::<T>() }, false, false>(&args, PORTABLE_TILE)
        },
    }
}
