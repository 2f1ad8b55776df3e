//! Tensor-core products of one warp, and the moves between their registers and shared memory.
//!
//! Every lane takes part. Lane `4 g + t` holds, of a 16 x 8 matrix of sums, rows `g` and `g + 8` at columns
//! `2 t` and `2 t + 1`, row by row. Of an 8 x 8 matrix of 16-bit numbers, it holds those columns of row `g`.

#[cfg(not(target_arch = "nvptx64"))]
use crate::cpu;
use crate::float::{Bf16, F16};
use crate::float8::E4m3;
use crate::{Plain, Shared};
#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

/// How tensor cores read the factors of f32 sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Format {
    F16,
    Bf16,
    /// An f32 whose last 13 bits are ignored.
    Tf32,
    E4m3,
}

/// A type that tensor cores multiply into f32 sums.
pub trait Factor: Plain {
    /// How they read it.
    const FORMAT: Format;
}

impl Factor for F16 {
    const FORMAT: Format = Format::F16;
}

impl Factor for Bf16 {
    const FORMAT: Format = Format::Bf16;
}

impl Factor for f32 {
    const FORMAT: Format = Format::Tf32;
}

impl Factor for E4m3 {
    const FORMAT: Format = Format::E4m3;
}

/// Loads four 8 x 8 matrices of 16-bit numbers. Lane `8 i + r` names `row` `r` of matrix `i`.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn load_matrices<const TRANSPOSE: bool>(row: Shared<[u32; 4]>) -> [u32; 4] {
    forms! {
        ptx: {
            let mut words = [0; 4];
            macro_rules! ldmatrix {
                ($transpose:literal) => {
                    asm!(
                        concat!("ldmatrix.sync.aligned.m8n8.x4", $transpose, ".shared.b16"),
                        "{{{}, {}, {}, {}}}, [{}];",
                        out(reg32) words[0], out(reg32) words[1], out(reg32) words[2], out(reg32) words[3],
                        in(reg32) row.address(), options(nostack),
                    )
                };
            }
            if TRANSPOSE { ldmatrix!(".trans") } else { ldmatrix!("") }
            words
        },
        cpu: cpu::mma::load_matrices(row.address(), TRANSPOSE),
    }
}

/// The reverse of [`load_matrices`]. Hopper only.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn store_matrices(row: Shared<[u32; 4]>, words: [u32; 4]) {
    forms! {
        ptx: asm!(
            "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{}], {{{}, {}, {}, {}}};",
            in(reg32) row.address(),
            in(reg32) words[0], in(reg32) words[1], in(reg32) words[2], in(reg32) words[3], options(nostack),
        ),
        cpu: cpu::mma::store_matrices(row.address(), words),
    }
}

/// `sums += A B^T`, for a 16 x 16 `A` and an 8 x 16 `B` of 16-bit numbers, as 8 x 8 matrices: first down, then across.
///
/// FP8 factors have two numbers in the place of each. They are widened to f16, so any GPU takes them, and adds in f32.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn multiply<T: Factor>(sums: &mut [f32; 4], a: [u32; 4], b: [u32; 2]) {
    const { assert!(size_of::<T>() <= 2) };
    if const { size_of::<T>() == 1 } {
        for half in 0..2 {
            let (upper, lower) = (E4m3::to_f16_pairs(a[2 * half]), E4m3::to_f16_pairs(a[2 * half + 1]));
            multiply::<F16>(sums, [upper[0], lower[0], upper[1], lower[1]], E4m3::to_f16_pairs(b[half]));
        }
        return;
    }
    forms! {
        ptx: {
            macro_rules! mma {
                ($type:literal) => {
                    asm!(
                        concat!("mma.sync.aligned.m16n8k16.row.col.f32", $type, $type, ".f32"),
                        "{{{0}, {1}, {2}, {3}}}, {{{4}, {5}, {6}, {7}}}, {{{8}, {9}}}, {{{0}, {1}, {2}, {3}}};",
                        inout(reg32) sums[0], inout(reg32) sums[1], inout(reg32) sums[2], inout(reg32) sums[3],
                        in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3],
                        in(reg32) b[0], in(reg32) b[1], options(nomem, nostack),
                    )
                };
            }
            if const { matches!(T::FORMAT, Format::F16) } { mma!(".f16") } else { mma!(".bf16") }
        },
        cpu: cpu::mma::multiply(T::FORMAT, sums, a, b),
    }
}

/// `sums += A B^T`, for a 16 x 8 `A` and an 8 x 8 `B`. `a[i][j]` is at row `g + 8 i` and column `t + 4 j`, and
/// `b[j]` at row `g` and that column.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn multiply_f64(sums: &mut [f64; 4], a: [[f64; 2]; 2], b: [f64; 2]) {
    forms! {
        // Ampere has only the small shape, which Hopper runs at half its rate.
        ptx: if cfg!(hopper) {
            asm!(
                "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64",
                "{{{0}, {1}, {2}, {3}}}, {{{4}, {5}, {6}, {7}}}, {{{8}, {9}}}, {{{0}, {1}, {2}, {3}}};",
                inout(reg64) sums[0], inout(reg64) sums[1], inout(reg64) sums[2], inout(reg64) sums[3],
                in(reg64) a[0][0], in(reg64) a[1][0], in(reg64) a[0][1], in(reg64) a[1][1],
                in(reg64) b[0], in(reg64) b[1], options(nomem, nostack),
            )
        } else {
            for (i, j) in [(0, 0), (1, 0), (0, 1), (1, 1)] {
                asm!(
                    "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {{{0}, {1}}}, {{{2}}}, {{{3}}}, {{{0}, {1}}};",
                    inout(reg64) sums[2 * i], inout(reg64) sums[2 * i + 1],
                    in(reg64) a[i][j], in(reg64) b[j], options(nomem, nostack),
                )
            }
        },
        cpu: cpu::mma::multiply_f64(sums, a, b),
    }
}
