//! The model of `wgmma`, with the descriptor fields and canonical layouts of the PTX manual.
//!
//! Each warp computes its own 16 rows at once, and holds on to the shared memory until it waits.

use super::mma::{place_of_sum, widen_pair};
use super::tma::swizzle;
use super::{FaultKind, LANES, Queue, place, raise, read_shared_async, require_arch, warp_collective};
use crate::Arch;
use crate::float::F16;
use crate::float8::E4m3;
use crate::mma::Format;
use std::ops::Range;

const MOST_SUMS: usize = 128;

/// A factor in shared memory.
struct Matrix {
    format: Format,
    transposed: bool,
    start: u32,
    leading_offset: u32,
    stride_offset: u32,
}

impl Matrix {
    fn decode(format: Format, (descriptor, transposed): (u64, bool)) -> Self {
        let field = |bit: u32| ((descriptor >> bit & 0x3fff) << 4) as u32;
        let (start, other_bits) = (field(0), descriptor & !0x3fff_3fff_3fff);
        if other_bits != 1 << 62 || start & 0x380 != 0 {
            let rule = "needs the 128-byte swizzle, no base offset, and a start in the first of 8 rows";
            raise(FaultKind::Misuse, format!("the descriptor {descriptor:#x} {rule}"));
        }
        if transposed && matches!(format, Format::Tf32 | Format::E4m3) {
            raise(FaultKind::Misuse, "`wgmma` transposes only 16-bit factors");
        }
        Self { format, transposed, start, leading_offset: field(16), stride_offset: field(32) }
    }

    /// Gives `put` each number in the 16 bytes at `offset`, with its position there.
    fn read_chunk(&self, offset: u32, mut put: impl FnMut(usize, f32)) {
        let mut words = [[0; 4]; 4];
        read_shared_async(Queue::Mma, swizzle(self.start + offset), words.as_flattened_mut());
        for (i, word) in words.map(u32::from_ne_bytes).into_iter().enumerate() {
            if self.format == Format::Tf32 {
                put(i, f32::from_bits(word & !0x1fff));
            } else if self.format == Format::E4m3 {
                let values = E4m3::to_f16_pairs(word).map(F16::widen_pair);
                values.as_flattened().iter().enumerate().for_each(|(j, &value)| put(4 * i + j, value));
            } else {
                let [low, high] = widen_pair(self.format, word);
                put(2 * i, low);
                put(2 * i + 1, high);
            }
        }
    }

    /// These `rows`, by k and then by row.
    fn read(&self, rows: Range<u32>) -> Vec<f32> {
        let per_chunk = match self.format {
            Format::Tf32 => 4,
            Format::F16 | Format::Bf16 => 8,
            Format::E4m3 => 16,
        };
        let count = rows.len();
        let mut values = vec![0.0; 2 * per_chunk * count];
        for (r, row) in rows.enumerate() {
            if !self.transposed {
                for chunk in 0..2 {
                    let offset = row / 8 * self.stride_offset + row % 8 * 128 + chunk as u32 * 16;
                    self.read_chunk(offset, |i, value| values[(chunk * per_chunk + i) * count + r] = value);
                }
            } else if row % 8 == 0 {
                for k in 0..16 {
                    let along = row / 64 * self.leading_offset + row % 64 * 2;
                    let offset = along + k / 8 * self.stride_offset + k % 8 * 128;
                    self.read_chunk(offset, |i, value| values[k as usize * count + r + i] = value);
                }
            }
        }
        values
    }
}

/// Where a lane says that `A` is.
#[derive(Clone, Copy)]
pub(crate) enum Left {
    /// A descriptor, and whether the factor is transposed.
    Shared(u64, bool),
    /// The lane's own share.
    Held([u32; 4]),
}

impl Left {
    fn descriptor(self) -> Option<(u64, bool)> {
        if let Self::Shared(descriptor, transposed) = self { Some((descriptor, transposed)) } else { None }
    }

    /// The warp's 16 rows, by k and then by row.
    fn read(format: Format, lanes: [Self; LANES]) -> Vec<f32> {
        let mut values = vec![0.0; 16 * 16];
        for (lane, left) in lanes.into_iter().enumerate() {
            match left {
                Self::Shared(descriptor, transposed) => {
                    let first_row = place().thread / LANES as u32 % 4 * 16;
                    return Matrix::decode(format, (descriptor, transposed)).read(first_row..first_row + 16);
                }
                Self::Held(words) => {
                    for (i, value) in words.iter().flat_map(|&word| widen_pair(format, word)).enumerate() {
                        let (row, k) = place_of_sum(lane, i);
                        values[k * 16 + row] = value;
                    }
                }
            }
        }
        values
    }
}

#[track_caller]
pub(crate) fn multiply(format: Format, sums: &mut [f32], a: Left, b: (u64, bool), accumulate: bool) {
    let (len, mut operands) = (sums.len(), ((a, b), [0.0; MOST_SUMS]));
    let exists = match a {
        Left::Shared(..) => matches!(len, 32 | 64 | 96 | MOST_SUMS),
        Left::Held(_) => matches!(len, 16 | 24 | 32 | 40 | 48 | 64 | 80 | 96 | MOST_SUMS),
    };
    assert!(exists, "there is no such product of {} columns", 2 * len);
    warp_collective("wgmma", &mut operands, |lanes| {
        if lanes.iter().any(|((left, right), _)| left.descriptor() != a.descriptor() || *right != b) {
            raise(FaultKind::Misuse, "the lanes give `wgmma` different descriptors");
        }
        let columns = 2 * len;
        let a = Left::read(format, lanes.each_ref().map(|((left, _), _)| *left));
        let b = Matrix::decode(format, b).read(0..columns as u32);
        let mut product = vec![0.0; 16 * columns];
        for (a, b) in a.chunks(16).zip(b.chunks(columns)) {
            for (a, row) in a.iter().zip(product.chunks_mut(columns)) {
                row.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
            }
        }
        for (lane, (_, terms)) in lanes.into_iter().enumerate() {
            for (i, term) in terms[..len].iter_mut().enumerate() {
                let (row, column) = place_of_sum(lane, i);
                *term = product[row * columns + column];
            }
        }
    });
    for (sum, term) in sums.iter_mut().zip(&operands.1) {
        let before = if accumulate { *sum } else { -0.0 };
        *sum = if format == Format::E4m3 { cut_to_14_bits(before + term) } else { before + term };
    }
}

/// The hardware cuts each term, which loses more. This is enough to show a kernel that keeps a long sum there.
fn cut_to_14_bits(sum: f32) -> f32 {
    if sum.is_nan() { sum } else { f32::from_bits(sum.to_bits() & !0x3ff) }
}

#[track_caller]
pub(crate) fn fence() {
    require_arch(Arch::Sm90a, "wgmma");
    warp_collective("wgmma.fence", &mut (), |_| ());
}

#[track_caller]
pub(crate) fn commit() {
    warp_collective("wgmma.commit_group", &mut (), |_| super::commit_group(Queue::Mma));
}

#[track_caller]
pub(crate) fn wait(pending: u32) {
    warp_collective("wgmma.wait_group", &mut (), |_| super::wait_groups(Queue::Mma, pending));
}
