//! e4m3 as a factor of 16-bit products, on any GPU.

use core::hint::select_unpredictable;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::float::mul_pairs;
use warpsmith_simt::mma::{Factor, Format};
use warpsmith_simt::{Plain, warp, wgmma};

/// Widened by shifts alone, an e4m3 is so many times too small. Its scale has to make up for that.
pub const SHORTFALL: f32 = 256.0;

/// The even bytes of `word`, or the `odd` ones, as a pair of `T` that is exact but for the [`SHORTFALL`]. NaN counts as 480.
pub fn widen<T: Factor>(word: u32, odd: bool) -> u32 {
    let high = if odd { word } else { word << 8 };
    match T::FORMAT {
        Format::F16 => high & 0x8000_8000 | high >> 1 & 0x3f80_3f80,
        // The factor is 2^112.
        _ => mul_pairs::<T>(high & 0x8000_8000 | high >> 4 & 0x07f0_07f0, 0x7780_7780),
    }
}

/// The right factors of two slices, from a square that `ldmatrix` took for one of 16 bits. Its matrices come line by line.
///
/// Of each 16 columns of the bytes, lane `t` of a row then has the four from `4 t` on: the even ones, and then the odd.
pub(super) fn slices<T: Factor, const TRANSPOSED: bool>(square: [u32; 4]) -> [[u32; 4]; 2] {
    from_fn(|slice| {
        from_fn(|i| match TRANSPOSED {
            false => widen::<T>(square[i / 2 * 2 + slice], i % 2 == 1),
            true => widen::<T>(square[2 * slice + i % 2], i / 2 == 1),
        })
    })
}

/// Puts the columns of the `sums` that a [`Panel`](super::Panel) of e4m3 has weighed into their usual order, times `scale`.
pub fn settle(sums: &mut [f32], scale: f32) {
    let lane = warp::lane_id_x();
    for slice in sums.as_chunks_mut::<8>().0 {
        // Of the eight pairs of a row, lane `t` has `2 t` and `2 t + 1`, and needs `t` and `t + 4`.
        let [first, second] = [0, 1].each(|pair| [0, 4, 2, 6].each(|i: usize| slice[i + pair] * scale));
        let (sent, is_odd) = (swapped_if(lane % 4 >= 2, [first, second]), lane % 2 == 1);
        let source = (lane & !3) + lane % 4 / 2 + lane % 2 * 2;
        *slice =
            swapped_if(is_odd, [warp::shuffle(sent[0], source), warp::shuffle(sent[1], source ^ 2)]).cast();
        // Otherwise what is sent and what arrives would all be in registers at once.
        wgmma::pin(slice);
    }
}

fn swapped_if(condition: bool, halves: [[f32; 4]; 2]) -> [[f32; 4]; 2] {
    from_fn(|half| from_fn(|i| select_unpredictable(condition, halves[1 - half][i], halves[half][i])))
}
