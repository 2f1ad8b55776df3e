//! The host's half of the two products.

use crate::kernels::products::{Bytes, GATED_LINEAR, PACK, QUANTIZED_LINEAR, QuantizedArgs, TILE};
use warpsmith::kit::Operand;
use warpsmith::kit::blocks::element::Type;
use warpsmith::kit::blocks::gemm::portable::Dense;
use warpsmith::kit::blocks::gemm::{Tiled, Tiling, epilogue};
use warpsmith::kit::blocks::tile::depth;
use warpsmith::{Float, Result, Stream, Tensor, View, ViewMut, bf16, matmul_map};

/// Three fit the shared memory of every GPU.
const STAGES: u32 = 3;

/// `(x @ weight.t() + bias) * silu(gate)`, in one launch.
pub fn gated_linear<T: Float>(
    stream: &Stream,
    x: View<T>,
    weight: View<T>,
    bias: View<T>,
    gate: View<T>,
) -> Result<Tensor<T>> {
    let mut y = stream.empty(gate.shape())?;
    matmul_map(stream, &GATED_LINEAR, (x, weight.t()), (bias, gate), [], &mut y)?;
    Ok(y)
}

/// `y = x @ (weight - 128).t() * scales`, for an `x` of `[m, k]` and a `weight` of `[n, k]`. 8 divides k.
pub fn quantized_linear(
    stream: &Stream,
    x: View<bf16>,
    weight: View<u8>,
    scales: View<bf16>,
    y: ViewMut<bf16>,
) -> Result<()> {
    stream.call("quantized_linear", |call| {
        let (x, weight) = (call.input("x", x)?, call.input("weight", weight)?);
        let (scales, y) = (call.input("scales", scales)?, call.output("y", y)?);
        let (m, k) = match *x.shape() {
            [m, k] if k % PACK == 0 => (m, k),
            _ => return Err(call.invalid("x", "two axes, the last a multiple of 8", x.shape())),
        };
        let n = scales.len();
        call.expect_shape(&scales, &[n])?;
        call.expect_shape(&weight, &[n, k])?;
        call.expect_shape(&y, &[m, n])?;
        let mut in_packs = |rows: Operand| {
            if rows.is_dense() && rows.is_aligned() { Ok(rows) } else { call.dense_copy(&rows) }
        };
        let (x, weight) = (in_packs(x)?, in_packs(weight)?);

        let (tiles, steps) = (
            [m.div_ceil(TILE.rows as usize), n.div_ceil(TILE.columns as usize)],
            k.div_ceil(depth(Type::Bf16) as usize),
        );
        let tiling = Tiling { batch: [1, 1], tiles, steps, steps_a_split: steps, band: 16 };
        let geometry = TILE.geometry(Type::Bf16, call.blocks(tiling.count())?, STAGES);
        let mut epilogue = epilogue::Args::new(y.matrix(x.dtype), [m, n]);
        epilogue.inputs[0] = scales.matrix(x.dtype);
        let args = QuantizedArgs {
            a: Dense { start: x.pointer(), strides: [0, 0, k], lines: m },
            b: Bytes { start: weight.pointer(), lines: n, k },
            k,
            stages: STAGES,
            schedule: Tiled::new(&tiling),
            epilogue,
        };
        // SAFETY: the loaders and the epilogue stop at these sizes, and each element of `y` is in one tile.
        unsafe { call.launch(QUANTIZED_LINEAR, geometry, &args) }
    })
}
