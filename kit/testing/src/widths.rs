//! The widths at which a row kernel is most likely to be wrong.

use crate::is_quick;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use warpsmith_runtime::{Float, Result, Stream};

/// Far wider than any row that a GPU holds in registers.
const WIDEST: usize = 1 << 22;
/// Wider rows take the executor seconds each, and have no kernel that a portable device does not reach sooner.
const WIDEST_ON_THE_EXECUTOR: usize = 40_000;

/// The widths on both sides of each change in the kernels that `calls` launches, found by bisecting its plan.
/// Rows of whole 16-byte packs have kernels of their own, so those and the others are searched apart.
pub fn boundary_widths<T: Float, R>(stream: &Stream, calls: impl Fn(usize) -> Result<R>) -> Vec<usize> {
    let lanes = 16 / size_of::<T>();
    let kernels = |width| stream.plan(|| calls(width)).unwrap().kernels().collect::<Vec<_>>();
    let (whole, ragged) = (|n: usize| (n + 1) * lanes, |n: usize| n + n / (lanes - 1) + 1);
    let mut widths = Vec::new();
    for nth in [&whole as &dyn Fn(usize) -> usize, &ragged] {
        // A kernel may serve the first half of each octave alone.
        let ends: Vec<usize> =
            (0..=WIDEST.ilog2()).flat_map(|power| [1 << power, (3 << power) / 2]).collect();
        let mut spans: Vec<_> = ends.windows(2).map(|ends| (ends[0] - 1, ends[1] - 1)).collect();
        while let Some((low, high)) = spans.pop() {
            match (kernels(nth(low)) == kernels(nth(high)), low.midpoint(high)) {
                (true, _) => {}
                (false, middle) if middle == low => widths.extend([nth(low), nth(high)]),
                (false, middle) => spans.extend([(low, middle), (middle, high)]),
            }
        }
    }
    widths.sort_unstable();
    widths.dedup();
    widths.retain(|&width| is_quick(stream) || width <= WIDEST_ON_THE_EXECUTOR);
    widths
}

/// Each power of two, one less, one more and one pack more, where a team changes its size but not its kernel, and
/// half as much again, where it can end in the middle of a warp. The executor, which is slow, stops early.
pub fn widths_around_powers_of_two(stream: &Stream) -> Vec<usize> {
    let powers = (1..=if is_quick(stream) { 17 } else { 10 }).map(|power| 1usize << power);
    powers.flat_map(|width| [width - 1, width, width + 1, width + 8, width / 2 * 3]).collect()
}

/// Seeded widths within two packs of a round one. Such a row fills a team's registers or cache, or just overflows them.
pub fn widths_near_round_ones(stream: &Stream) -> Vec<usize> {
    let (count, most_bits) = if is_quick(stream) { (48, 12) } else { (3, 10) };
    let mut random = SmallRng::seed_from_u64(1);
    let mut width = || {
        let round = random.random_range(8..32usize) << random.random_range(8..=most_bits);
        round + 16 - random.random_range(0..32)
    };
    (0..count).map(|_| width()).collect()
}

/// A number of rows that leaves the last block partly empty, and is small where rows are wide.
pub fn few_rows(stream: &Stream, width: usize) -> usize {
    let elements = if is_quick(stream) { 1 << 17 } else { 1 << 10 };
    (elements / width).clamp(1, 37) | 1
}
