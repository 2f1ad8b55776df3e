//! The root of a sum of squares, over the whole range of a type.
//!
//! As in Blue's algorithm, the squares are summed at three scales, one of which neither overflows nor underflows. A
//! part leaves its root, so the next launch takes the norm of the norms.

use super::Worker;
use super::partial::Partial;
use warpsmith_blocks::element::Float;
use warpsmith_blocks::real::{Real, select};
use warpsmith_simt::compact::{Each, from_fn};

/// The sums that each thread keeps.
pub(super) const SUMS: usize = 3;

/// 1, a power of two whose square is below the type's range, and its reciprocal.
fn scales<R: Real>() -> [R; SUMS] {
    let exponent = if size_of::<R>() == size_of::<f32>() { 90 } else { 700 };
    let far = f64::from_bits((1023 + exponent) << 52);
    [R::ONE, R::of(1.0 / far), R::of(far)]
}

fn with_squares<R: Real, const N: usize>(sums: [R; SUMS], values: [R; N]) -> [R; SUMS] {
    from_fn(|i| {
        let scaled = |lane: usize| values[lane] * scales()[i];
        sums[i] + (1..N).fold(scaled(0) * scaled(0), |sum, lane| scaled(lane).fma(scaled(lane), sum))
    })
}

pub(super) fn of_row<T: Float, const V: usize, const SLOTS: usize>(worker: &Worker) {
    let mut own = [T::Real::ZERO; SUMS];
    worker.read_row::<T, V, SLOTS>(T::Real::ZERO, |_, pack| own = with_squares(own, pack));
    let [plain, shrunk, grown] =
        worker.merge(own.each(|value| Partial { value, position: 0 })).each(|sum| sum.value);
    let [_, small, large] = scales::<T::Real>();
    let usual = select(plain < small, grown.sqrt() * small, plain.sqrt());
    let value = select(plain == T::Real::INFINITY, shrunk.sqrt() * large, usual);
    worker.finish::<T, 1>([Partial { value, position: 0 }], 0, 0);
}
