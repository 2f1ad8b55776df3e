//! A warp's 16 rows of a matrix, in registers: some [`Patch`]es side by side.
//!
//! A lane has parts of two rows, which it shares with three other lanes.

use super::patch::Patch;
use crate::element::Float;
use core::hint::select_unpredictable;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::{Plain, warp};

/// A lane's share of `N` patches.
pub type Strip<const N: usize> = [Patch<f32>; N];

/// A lane's share of only `16 N` columns, where warps share a strip.
pub type Slices<const N: usize> = [[f32; 8]; N];

/// A strip of 16-bit pairs. Every four words are 16 columns, as tensor cores take their left factor.
pub type Packed<const N: usize> = [[u32; 16]; N];

/// This lane's two rows, in a strip that starts at row `top`.
pub fn rows(top: u32) -> [u32; 2] {
    [0, 8].each(|half| top + half + warp::lane_id_x() / 4)
}

/// This lane's first column.
pub fn first_column() -> u32 {
    warp::lane_id_x() % 4 * 2
}

/// Which of its two rows a lane's element `i` is in, and how far after its first column.
pub fn place(i: usize) -> (usize, u32) {
    (i / 2 % 2, (i / 4 * 8 + i % 2) as u32)
}

/// Replaces each element of a strip, or of some [`Slices`], by a function of it and of its [`place`].
pub fn update<const N: usize, const W: usize>(strip: &mut [[f32; W]; N], f: impl Fn(f32, usize, u32) -> f32) {
    for (i, value) in strip.as_flattened_mut().iter_mut().enumerate() {
        let (row, column) = place(i);
        *value = f(*value, row, column);
    }
}

/// This lane's elements in the first `16 S` columns.
pub fn leading<const N: usize, const S: usize>(strip: &mut Strip<N>) -> &mut [f32] {
    &mut strip.as_flattened_mut()[..8 * S]
}

/// Zeroes all other columns. What was worked out for them is then never compiled.
pub fn trim<const N: usize, const S: usize>(strip: &mut Strip<N>) {
    strip.as_flattened_mut()[8 * S..].iter_mut().for_each(|value| *value = 0.0);
}

/// Turns a lane's words from four matrices side by side into 16 adjacent bytes of the row, or back.
pub fn transpose_in_row(words: [u32; 4]) -> [u32; 4] {
    (1..3).fold(words, |mut words, bit: u32| {
        let is_upper = warp::lane_id_x() & bit != 0;
        for low in (0..2).map(|pair| pair * (3 - bit as usize)) {
            let (high, pair) = (low + bit as usize, [words[low], words[low + bit as usize]]);
            let theirs = warp::shuffle_xor(select_unpredictable(is_upper, pair[0], pair[1]), bit);
            words[low] = select_unpredictable(is_upper, theirs, pair[0]);
            words[high] = select_unpredictable(is_upper, pair[1], theirs);
        }
        words
    })
}

/// Combines this lane's part of each row.
pub fn fold<const N: usize, const W: usize>(strip: &[[f32; W]; N], f: impl Fn(f32, f32) -> f32) -> [f32; 2] {
    // Four chains, so that none waits for its last result.
    let fours = strip.as_flattened().as_chunks::<4>().0;
    let [a, b, c, d] = fours[1..].iter().fold(fours[0], |all, four| from_fn(|i| f(all[i], four[i])));
    [f(a, b), f(c, d)]
}

/// Combines the `parts` of the four lanes that share each row.
pub fn across_lanes(parts: [f32; 2], f: impl Fn(f32, f32) -> f32) -> [f32; 2] {
    let join = |parts: [f32; 2], mask| {
        let theirs = warp::shuffle_xor(parts, mask);
        [f(parts[0], theirs[0]), f(parts[1], theirs[1])]
    };
    join(join(parts, 1), 2)
}

/// Rounds a strip to 16 bits.
pub fn pack<T: Float<Real = f32>, const N: usize>(strip: &Strip<N>) -> Packed<N> {
    from_fn(|patch| T::round(strip[patch]).cast())
}

/// The reverse of [`pack`].
pub fn unpack<T: Float<Real = f32>, const N: usize>(packed: &Packed<N>) -> Strip<N> {
    from_fn(|patch| T::widen(packed[patch].cast()))
}

/// Columns `16 index` to `16 index + 15`.
pub fn slice<const N: usize>(packed: &Packed<N>, index: usize) -> [u32; 4] {
    packed.as_flattened().as_chunks().0[index]
}
