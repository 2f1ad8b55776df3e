//! How both passes hand their operands to kernels.

use crate::Result;
use warpsmith_kernels::attention::hopper::Mapped;
use warpsmith_kernels::attention::{self as kernels, Heads};
use warpsmith_runtime::kit::{Call, Layout, Operand};
use warpsmith_simt::tma::TensorMap;

/// The axes of the operands of one side.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Dense,
    Packed,
    Paged,
}

impl Form {
    /// Checks the rank of `operand`, and [arranges](Self::arrange) it.
    pub fn expect(self, call: &Call, operand: &Operand) -> Result<[usize; 4]> {
        let (rank, expected) = match self {
            Self::Dense => (4, "a shape [batch, heads, positions, size]"),
            Self::Packed => (3, "a shape [tokens, heads, size], since it has offsets"),
            Self::Paged => (4, "a shape [pages, page size, heads, size], since there is a page table"),
        };
        if operand.rank() != rank {
            return Err(call.invalid(operand.name, expected, operand.shape()));
        }
        match *self.arrange(operand).shape() {
            [a, b, c, d] if a.max(b).max(c) <= kernels::Problem::MOST => Ok([a, b, c, d]),
            _ => Err(call.invalid(operand.name, "axes of at most 2^29", operand.shape())),
        }
    }

    /// `operand` with the axes `[batch or page, head, position]` first. Packed sequences are one batch.
    pub fn arrange(self, operand: &Operand) -> Operand {
        let Layout { mut shape, mut strides, offset } = operand.layout;
        if self == Self::Packed {
            [shape, strides] = [(1, shape), (0, strides)]
                .map(|(first, rest)| [first].iter().chain(&*rest).copied().collect());
        }
        if self != Self::Dense {
            shape.swap(1, 2);
            strides.swap(1, 2);
        }
        operand.with(Layout { shape, strides, offset })
    }

    /// An operand that has been arranged, as kernels take it.
    pub fn heads(self, operand: &Operand) -> Heads {
        let strides = operand.layout.strides;
        Heads {
            start: operand.pointer(),
            strides: [strides[if self == Self::Packed { 2 } else { 0 }], strides[1], strides[2]],
        }
    }
}

/// `operand` with no stride along its axes of size 1, if kernels can take it as it lies. TMA repeats no row.
fn direct(operand: &Operand, by_tma: bool) -> Option<Operand> {
    let mut layout = operand.layout;
    let mut usable = operand.is_aligned() && layout.strides[3] == 1;
    for axis in 0..3 {
        match (layout.shape[axis], layout.strides[axis]) {
            (1, _) => layout.strides[axis] = 0,
            (_, stride) => {
                usable &=
                    stride.is_multiple_of(operand.dtype.lanes()) && (!by_tma || stride >= layout.shape[3]);
            }
        }
    }
    (usable || operand.is_empty()).then(|| operand.with(layout))
}

/// `input`, or a copy that kernels can read.
pub fn readable(call: &mut Call, input: &Operand, by_tma: bool) -> Result<Operand> {
    direct(input, by_tma).map_or_else(|| call.dense_copy(input), Ok)
}

/// `output`, or scratch that kernels can write in its place.
pub fn writable(call: &mut Call, output: &Operand, on_hopper: bool) -> Result<Operand> {
    let output = direct(output, true).map_or_else(|| call.staged(output, false), Ok)?;
    if on_hopper && !output.accumulate {
        call.prefill_for_initcheck(&output)?;
    }
    Ok(output)
}

/// `args`, after a map of each operand for tiles of so many rows.
pub fn mapped<Args, const N: usize>(
    call: &Call,
    tiles: [(&Operand, u32); N],
    args: Args,
) -> Result<Mapped<Args, N>> {
    let mut maps = [TensorMap([0; _]); N];
    for (map, (operand, rows)) in maps.iter_mut().zip(tiles) {
        *map = call.tensor_map(&operand.tensor_layout(rows))?;
    }
    Ok(Mapped { maps, args })
}
