//! Two kernels on warpsmith's tensor-core skeleton.

use core::ops::Range;
use warpsmith::kit::blocks::activation::silu;
use warpsmith::kit::blocks::element::{Float, Type};
use warpsmith::kit::blocks::formula::Kind;
use warpsmith::kit::blocks::gemm::Origin;
use warpsmith::kit::blocks::gemm::epilogue::{self, Epilogue, Lane};
use warpsmith::kit::blocks::gemm::portable::{self, Dense, Loader, Shape};
use warpsmith::kit::blocks::tile::{Tile, depth};
use warpsmith::kit::blocks::{kernel, matmul_formulas};
use warpsmith::kit::simt::float::Bf16;
use warpsmith::kit::simt::{Arch, Global, thread};

matmul_formulas! {
    /// The second product of a SwiGLU layer.
    GATED_LINEAR = "gated_linear": |sum, bias: Columns, gate: Rows| [(sum + bias) * silu(gate)];
}

/// The weights that a thread converts at a time: 16 bytes of a tile.
pub const PACK: usize = 8;

/// A dense `[lines, k]` of bytes, each 128 more than the weight that it stands for. Its rows are whole, aligned packs.
#[repr(C)]
pub struct Bytes {
    pub start: Global<u8>,
    pub lines: usize,
    pub k: usize,
}

impl Loader<Bf16, false> for Bytes {
    /// The tile's first line, and what is left of k.
    type Cursor = (usize, Range<usize>);

    fn start(&self, origin: Origin, k: Range<usize>) -> Self::Cursor {
        (origin.line, k)
    }

    fn fill(
        &self,
        (first, k): &mut Self::Cursor,
        tile: Tile<Bf16, false>,
        lines: u32,
        threads: u32,
    ) -> impl Fn(u32) + use<> {
        let (packs, thread) = (depth(Type::Bf16) / PACK as u32, thread::thread_idx_x());
        let own = [thread / packs, thread % packs * PACK as u32];
        for down in (0..lines * packs / threads).map(|pass| pass * threads / packs) {
            let (line, column) = (*first + (own[0] + down) as usize, k.start + own[1] as usize);
            let bytes = match line < self.lines && column < k.end {
                true => self.start.offset(line * self.k + column).cast().load(),
                false => [128u8; PACK],
            };
            tile.at(own, [down, 0]).store(Bf16::round(bytes.map(|byte| f32::from(byte) - 128.0)));
        }
        k.start += depth(Type::Bf16) as usize;
        |_| {}
    }
}

/// Multiplies each column by its scale.
struct Scaled;

impl Epilogue for Scaled {
    const INPUTS: &[Kind] = &[Kind::Columns];

    fn apply<T: Float, const N: usize>(_: &epilogue::Args, lane: &mut impl Lane<T::Real, N>) -> [T::Real; N] {
        let scales = lane.input(0);
        lane.sums(|i, sum| sum * scales[i])
    }
}

pub type QuantizedArgs = portable::Args<Dense, Bytes>;
pub const TILE: Shape = Shape::SQUARE;

fn quantized_linear(args: &QuantizedArgs) {
    portable::product::<Bf16, Scaled, { TILE.patches::<Bf16>() }, false, false>(args, TILE);
}

kernel! {
    QUANTIZED_LINEAR = "quantized_linear": quantized_linear(QuantizedArgs) within TILE.bounds::<Bf16>(Arch::Sm80),
}
