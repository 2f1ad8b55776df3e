//! An RMSNorm that is a step of some other kernel.

use crate::real::Real;
use warpsmith_simt::compact::Each;
use warpsmith_simt::warp;

/// The two factors that normalise a row. The first keeps its squares in range.
///
/// `mean_square` gives that of the row times a factor. A whole warp calls it, once or twice.
pub fn factors<R: Real>(eps: f64, mut mean_square: impl FnMut(R) -> R) -> [R; 2] {
    let mut variance = |scale: R| mean_square(scale) + R::of(eps) * scale * scale;
    // Powers of two, about the square root of the range and then some.
    let [down, up, tiny] = if size_of::<R>() == 4 { [-72, 90, -100] } else { [-520, 700, -900] };
    let [down, up, tiny] =
        [down, up, tiny].each(|exponent: i64| R::of(f64::from_bits(((1023 + exponent) as u64) << 52)));
    let plain = variance(R::ONE);
    let scale = if plain == R::INFINITY {
        down
    } else if plain < tiny {
        up
    } else {
        R::ONE
    };
    [scale, if warp::any(scale != R::ONE) { variance(scale) } else { plain }.rsqrt()]
}
