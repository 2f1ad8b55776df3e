//! One warp's product of two tiles, for each element type, on any GPU.

use super::copy::PARTS;
use super::patch::{MOST_PATCHES, Patch, Staging};
use super::swizzle::Tile;
use crate::element::Float;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::float::{Bf16, F16};
use warpsmith_simt::float8::E4m3;
use warpsmith_simt::mma::{self, Factor};
use warpsmith_simt::{Plain, warp};

/// What one warp multiplies of two tiles.
#[derive(Clone, Copy)]
pub struct Portion {
    /// Which slice of their depth it has.
    pub slice: u32,
    /// How many there are: a constant of 1, 2 or 4.
    pub slices: u32,
    /// Its rows that the result has. It may skip the others.
    pub rows: u32,
}

/// An element type whose tiles a warp can multiply, into `P` patches, one below the other.
pub trait Product: Float {
    /// Factors that are loaded but not yet multiplied. They are work for the time that the next loads take.
    type Held: Plain;

    /// `sums += A B`, for the first `16 P` lines of `a` and 64 of `b`, and for what is `held`: at first, zeros.
    ///
    /// On the way it starts each of the [`PARTS`] of a `copy`.
    fn accumulate<const P: usize, const A: bool, const B: bool>(
        sums: &mut [Patch<Self::Real>; P],
        held: &mut Self::Held,
        tiles: (Tile<Self, A>, Tile<Self, B>),
        portion: Portion,
        copy: impl Fn(u32),
    );

    /// Adds the product of what is held.
    fn flush<const P: usize>(_sums: &mut [Patch<Self::Real>; P], _held: &Self::Held) {}

    /// Stores the 16 rows of `sums` that have this `index`.
    fn stage<const P: usize, const A: bool, const B: bool>(
        sums: &[Patch<Self::Real>; P],
        index: u32,
        staging: Staging<Self::Real>,
    ) {
        staging.put(sums, index);
    }
}

/// Loads 16 lines by 32 bytes from `corner` on, as four matrices. `order` gives each one's line and k, in matrices.
pub(super) fn load_square<T: Factor, const TRANSPOSED: bool>(
    tile: Tile<T, TRANSPOSED>,
    corner: [u32; 2],
    order: impl Fn(u32) -> [u32; 2],
) -> [u32; 4] {
    let (matrix, row) = (warp::lane_id_x() / 8, warp::lane_id_x() % 8);
    let [line, k] = order(matrix);
    let (line, k) = (8 * line, Tile::<T, TRANSPOSED>::DEPTH / 8 * k);
    mma::load_matrices::<TRANSPOSED>(
        tile.at(if TRANSPOSED { [line, k + row] } else { [line + row, k] }, corner),
    )
}

macro_rules! narrow_products {
    ($($type:ty),*) => {$(
        impl Product for $type {
            type Held = [[[u32; 4]; MOST_PATCHES]; 2];

            fn accumulate<const P: usize, const A: bool, const B: bool>(
                sums: &mut [Patch<f32>; P],
                held: &mut Self::Held,
                (a, b): (Tile<Self, A>, Tile<Self, B>),
                Portion { slice, slices, .. }: Portion,
                copy: impl Fn(u32),
            ) {
                let first = 2 * (slice * PARTS / slices);
                for part in 0..PARTS / slices {
                    let corner = |square: usize| [16 * square as u32, Tile::<Self, A>::DEPTH / PARTS * part];
                    let next = [
                        from_fn(|i| if i < P { load_square(a, corner(i), |n| [n % 2, first + n / 2]) } else { [0; 4] }),
                        from_fn(|j| load_square(b, corner(j), |n| [n / 2, first + n % 2])),
                    ];
                    (0..slices).for_each(|next| copy(part * slices + next));
                    Self::flush(sums, held);
                    *held = next;
                }
            }

            fn flush<const P: usize>(sums: &mut [Patch<f32>; P], [a, b]: &Self::Held) {
                for (j, b) in b.as_flattened().as_chunks().0.iter().enumerate() {
                    for i in 0..P {
                        mma::multiply::<Self>(&mut sums[i].as_chunks_mut().0[j], a[i], *b);
                    }
                }
            }
        }
    )*};
}
narrow_products!(F16, Bf16, E4m3);

impl Product for f64 {
    type Held = [u32; 0];

    fn accumulate<const P: usize, const A: bool, const B: bool>(
        sums: &mut [Patch<f64>; P],
        _: &mut Self::Held,
        (a, b): (Tile<f64, A>, Tile<f64, B>),
        Portion { slice, slices, .. }: Portion,
        copy: impl Fn(u32),
    ) {
        /// This lane's two k in one `half` of a tile. Any order of k will do if both factors have it, and this
        /// one has no bank conflicts, transposed or not.
        fn load<const TRANSPOSED: bool>(tile: Tile<f64, TRANSPOSED>, line: usize, half: u32) -> [f64; 2] {
            let (g, t) = (warp::lane_id_x() / 4, warp::lane_id_x() % 4);
            let (lane, line) = ([g, 2 * ((2 * t + t / 2) ^ half)], line as u32);
            if TRANSPOSED {
                [0, 1].each(|k| tile.at(lane, [line, k]).load())
            } else {
                tile.at(lane, [line, 0]).load()
            }
        }

        (0..PARTS).for_each(copy);
        for half in (0..2 / slices).map(|half| slice + half) {
            let a: [_; P] = from_fn(|i| [0, 8].each(|row| load(a, 16 * i + row, half)));
            for j in 0..8 {
                let b = load(b, 8 * j, half);
                for i in 0..P {
                    mma::multiply_f64(&mut sums[i].as_chunks_mut().0[j], a[i], b);
                }
            }
        }
    }
}
