//! One warp's product of two f32 tiles. Tensor cores would round the factors, so each lane multiplies its own.

use super::copy::PARTS;
use super::patch::{PATCH_ROWS, Patch, Staging};
use super::product::{Portion, Product};
use super::swizzle::Tile;
use crate::real::Real;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{thread, warp};

/// The lines of an f32 tile that one lane multiplies, when `LANES` lanes share them out.
///
/// Every load is 16 bytes wide, so a lane of a transposed tile has its lines in fours.
#[derive(Clone, Copy)]
struct Lines<const LANES: u32, const TRANSPOSED: bool> {
    lane: u32,
}

impl<const LANES: u32, const TRANSPOSED: bool> Lines<LANES, TRANSPOSED> {
    /// The lane's first line, and how far after it its line `i` is.
    fn line(self, i: usize) -> (u32, u32) {
        let i = i as u32;
        if TRANSPOSED { (4 * self.lane, i / 4 * 4 * LANES + i % 4) } else { (self.lane, i * LANES) }
    }

    /// The four neighbours in memory from the lane's line `i` and `k + step` on.
    fn vector(self, tile: Tile<f32, TRANSPOSED>, i: usize, k: u32, step: usize) -> [f32; 4] {
        let (lane, line) = self.line(i);
        tile.at([lane, k], [line, step as u32]).load()
    }

    /// Four steps of k for each of the lane's lines `first..first + count`, which are at most four.
    fn load(self, tile: Tile<f32, TRANSPOSED>, first: usize, count: usize, k: u32) -> [[f32; 4]; 4] {
        let load = |i, step| self.vector(tile, i, k, step);
        if TRANSPOSED && count > 0 {
            let steps = [0, 1, 2, 3].each(|step| load(first, step));
            from_fn(|i| steps.each(|lines| lines[i]))
        } else {
            from_fn(|i| if i < count { load(first + i, 0) } else { [0.0; 4] })
        }
    }
}

fn shares<const A: bool, const B: bool>() -> (Lines<8, A>, Lines<4, B>) {
    // A wide load takes half the time if all lanes share their address with the next lane, or the next but one.
    let lane = warp::lane_id_x();
    (Lines { lane: lane / 8 * 2 + lane % 2 }, Lines { lane: lane / 2 % 4 })
}

/// Adds one `pass` of products. They go back and forth, so that each has a factor in common with the last.
fn multiply_pass<const B: bool>(sums: &mut [[f32; 16]], a: &[[f32; 4]], b: &[[f32; 4]; 4], pass: usize) {
    let (rows, b) = (sums.len(), b.as_flattened());
    let winding =
        |n: usize, len: usize| if (n / len).is_multiple_of(2) { n % len } else { len - 1 - n % len };
    for n in 0..16 * rows {
        if B {
            let (i, j) = (n / 16, winding(n, 16));
            sums[i][j] = a[i][pass].fma(b[j], sums[i][j]);
        } else {
            let (i, j, step) = (winding(n, rows), n / rows % 4, n / rows / 4);
            sums[i][4 * pass + j] = a[i][step].fma(b[4 * j + step], sums[i][4 * pass + j]);
        }
    }
}

/// Adds four steps from `k` on to one patch, of which a lane has two whole columns. So rows that do not exist are skipped.
fn multiply_few_rows<const A: bool, const B: bool>(
    sums: &mut Patch<f32>,
    (a, b): (Tile<f32, A>, Tile<f32, B>),
    rows: u32,
    k: u32,
) {
    let lane = [warp::lane_id_x(), k];
    let b: [[f32; 4]; 2] = from_fn(|half| match half as u32 * WARP_SIZE {
        line if B => from_fn(|step| b.at(lane, [line, step as u32]).load()),
        line => b.at(lane, [line, 0]).load(),
    });
    for (first, sums) in (0..).step_by(4).zip(sums.as_chunks_mut::<8>().0) {
        if first == 0 || first < rows {
            let a: [[f32; 4]; 4] = from_fn(|row| a.at([0, k], [first + row as u32, 0]).load());
            *sums = from_fn(|i| (0..4).fold(sums[i], |sum, step| a[i / 2][step].fma(b[i % 2][step], sum)));
        }
    }
}

/// A lane has `2 P` rows by 16 columns, unless there is only one patch.
impl Product for f32 {
    type Held = [u32; 0];

    fn accumulate<const P: usize, const A: bool, const B: bool>(
        sums: &mut [Patch<f32>; P],
        _: &mut Self::Held,
        (a, b): (Tile<f32, A>, Tile<f32, B>),
        portion: Portion,
        copy: impl Fn(u32),
    ) {
        const { assert!(P <= 4 && (P.is_multiple_of(2) || !A)) };
        let (rows, columns) = shares::<A, B>();
        let sums = sums.as_flattened_mut().as_chunks_mut::<16>().0;

        (0..PARTS).for_each(copy);
        let quads = Tile::<f32, A>::DEPTH / 4 / portion.slices;
        let k_of = |quad| 4 * (portion.slice * quads + quad) % Tile::<f32, A>::DEPTH;
        if P == 1 {
            let patch = &mut sums.as_flattened_mut().as_chunks_mut().0[0];
            return (0..quads).for_each(|quad| multiply_few_rows(patch, (a, b), portion.rows, k_of(quad)));
        }
        // Unrolled, the loop would outgrow the instruction cache.
        for k in (0..thread::opaque(quads)).map(k_of) {
            let a = [0, 4].each(|first| rows.load(a, first, (2 * P).saturating_sub(first), k));
            // A pass has four loads of `b`: one k of all columns if it is transposed, or else all k of four.
            let load = |pass: usize| -> [[f32; 4]; 4] {
                from_fn(|i| {
                    if B { columns.vector(b, 4 * i, k, pass) } else { columns.vector(b, 4 * pass + i, k, 0) }
                })
            };
            let mut next = load(0);
            for pass in 0..4 {
                let b = next;
                if pass < 3 {
                    next = load(pass + 1);
                }
                // Otherwise ptxas moves the first loads in among the products.
                if pass == 0 {
                    warp::sync_warp();
                }
                // This always holds. It keeps ptxas from mixing the passes, which costs it the reuse of operands
                // and a fifth of the speed in register bank conflicts. With both factors transposed it gains nothing.
                if A && B || P == 2 && !B || thread::opaque(thread::block_dim_x()) > pass as u32 {
                    multiply_pass::<B>(sums, a.as_flattened(), &b, pass);
                }
            }
        }
    }

    fn stage<const P: usize, const A: bool, const B: bool>(
        sums: &[Patch<f32>; P],
        index: u32,
        staging: Staging<f32>,
    ) {
        if P == 1 {
            let at = |i: u32| staging.at(i / 2, i % 2 * WARP_SIZE + warp::lane_id_x());
            return (0..).zip(&sums[0]).for_each(|(i, &sum)| at(i).store(sum));
        }
        let (rows, columns) = shares::<A, B>();
        let sum = |(first, offset)| first + offset;
        for (i, sums) in sums.as_flattened().as_chunks::<16>().0.iter().enumerate() {
            let row: u32 = sum(rows.line(i));
            if row / PATCH_ROWS == index {
                for (j, &value) in sums.iter().enumerate() {
                    staging.at(row % PATCH_ROWS, sum(columns.line(j))).store(value);
                }
            }
        }
    }
}
