//! The models of `ldmatrix`, `stmatrix` and `mma`, with the fragment layouts of the PTX manual.

use super::{load_shared, require_arch, store_shared, warp_collective};
use crate::Arch;
use crate::Plain;
use crate::float::{Bf16, F16};
use crate::mma::Format;
use std::array::from_fn;

/// The row and column of a lane's sum number `i`, in 16 x 8 matrices that lie side by side.
pub(super) fn place_of_sum(lane: usize, i: usize) -> (usize, usize) {
    (lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2)
}

/// The two 16-bit numbers in `word`.
pub(crate) fn widen_pair(format: Format, word: u32) -> [f32; 2] {
    if format == Format::F16 { F16::widen_pair(word) } else { Bf16::widen_pair(word) }
}

#[track_caller]
pub(crate) fn load_matrices(row: u32, transpose: bool) -> [u32; 4] {
    let mut operands = (row, [0; 4]);
    warp_collective("ldmatrix", &mut operands, |lanes| {
        let rows: [[u16; 8]; 32] = lanes.each_ref().map(|(row, _)| load_shared(*row));
        for (lane, (_, words)) in lanes.into_iter().enumerate() {
            *words = from_fn(|matrix| {
                let pair: [u16; 2] = from_fn(|i| {
                    let (row, column) = place_of_sum(lane, i);
                    if transpose { rows[8 * matrix + column][row] } else { rows[8 * matrix + row][column] }
                });
                pair.cast()
            });
        }
    });
    operands.1
}

#[track_caller]
pub(crate) fn store_matrices(row: u32, words: [u32; 4]) {
    require_arch(Arch::Sm90, "stmatrix");
    warp_collective("stmatrix", &mut (row, words), |lanes| {
        for (lane, (address, _)) in lanes.iter().enumerate() {
            let (matrix, row) = (lane / 8, lane % 8);
            store_shared::<[u32; 4]>(*address, from_fn(|pair| lanes[4 * row + pair].1[matrix]));
        }
    });
}

#[track_caller]
pub(crate) fn multiply(format: Format, sums: &mut [f32; 4], a: [u32; 4], b: [u32; 2]) {
    let mut operands = (*sums, a, b);
    warp_collective("mma", &mut operands, |lanes| {
        let (mut left, mut right) = ([[[0.0; 2]; 8]; 16], [[[0.0; 2]; 8]; 8]);
        for (lane, (_, a, b)) in lanes.iter().enumerate() {
            let (g, t) = (lane / 4, lane % 4);
            for (i, &word) in a.iter().enumerate() {
                left[g + i % 2 * 8][t + i / 2 * 4] = widen_pair(format, word);
            }
            for (i, &word) in b.iter().enumerate() {
                right[g][t + i * 4] = widen_pair(format, word);
            }
        }
        for (lane, (sums, ..)) in lanes.into_iter().enumerate() {
            for (i, sum) in sums.iter_mut().enumerate() {
                let (row, column) = place_of_sum(lane, i);
                let terms = left[row].as_flattened().iter().zip(right[column].as_flattened());
                *sum += terms.map(|(a, b)| a * b).sum::<f32>();
            }
        }
    });
    *sums = operands.0;
}

#[track_caller]
pub(crate) fn multiply_f64(sums: &mut [f64; 4], a: [[f64; 2]; 2], b: [f64; 2]) {
    let mut operands = (*sums, a, b);
    warp_collective("mma", &mut operands, |lanes| {
        let left: [[f64; 8]; 16] = from_fn(|row| from_fn(|k| lanes[row % 8 * 4 + k % 4].1[row / 8][k / 4]));
        let right: [[f64; 8]; 8] = from_fn(|row| from_fn(|k| lanes[row * 4 + k % 4].2[k / 4]));
        for (lane, (sums, ..)) in lanes.into_iter().enumerate() {
            for (i, sum) in sums.iter_mut().enumerate() {
                let (row, column) = place_of_sum(lane, i);
                *sum = left[row].iter().zip(right[column]).fold(*sum, |sum, (a, b)| a.mul_add(b, sum));
            }
        }
    });
    *sums = operands.0;
}
