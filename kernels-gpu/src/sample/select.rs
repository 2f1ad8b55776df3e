//! Finding where the `k` greatest elements of a row end, with no sort.
//!
//! A round counts the keys of some range in a bin for each thread, and narrows the range to the bin that has the cut. The
//! `k` greatest of the threads' own maxima give the first range, so that few elements are counted and one round mostly does.

use super::row::{Row, announce, counter};
use warpsmith_blocks::block;
use warpsmith_blocks::element::Float;
use warpsmith_blocks::real::Real;
use warpsmith_simt::atomic::Ordering::Relaxed;
use warpsmith_simt::thread;

/// The elements with a greater `key`, and those with this one whose index is before `end`.
#[derive(Clone, Copy)]
pub(super) struct Greatest {
    pub key: u64,
    pub end: u32,
}

/// The keys from `low` to `high`, of which so many of the greatest are `wanted`.
#[derive(Clone, Copy)]
struct Search {
    low: u64,
    high: u64,
    wanted: u32,
}

impl Search {
    /// The log2 of a bin's keys.
    fn shift(&self) -> u32 {
        (u64::BITS - (self.high - self.low).leading_zeros()).saturating_sub(thread::block_dim_x().ilog2())
    }

    fn count(&self, key: u64) {
        if self.low <= key && key <= self.high {
            counter(((self.high - key) >> self.shift()) as u32).fetch_add(1, Relaxed);
        }
    }

    /// Has each thread `count` its keys until all that are left are wanted, and then gives `true`, or until they are equal.
    fn narrow(&mut self, count: impl Fn(&Self)) -> bool {
        loop {
            let (bin, shift) = (thread::thread_idx_x(), self.shift());
            counter(bin).store(0);
            thread::sync_threads();
            count(self);
            thread::sync_threads();
            let own = counter(bin).load();
            let [before, _] = block::scan(0, own, 0, |a, b| a + b);
            let [bin, before, own, _] =
                announce(before < self.wanted && self.wanted <= before + own, [bin, before, own, 0]);
            let high = self.high - (u64::from(bin) << shift);
            *self = Self {
                low: self.low.max(high.saturating_sub((1 << shift) - 1)),
                high,
                wanted: self.wanted - before,
            };
            if own == self.wanted || shift == 0 {
                return own == self.wanted;
            }
        }
    }
}

/// The `k` greatest of `row` by their `key`, and the first among equals. `k` is from 1 to its width, and `own` is the
/// greatest of this thread's keys.
pub(super) fn greatest<T: Float, const V: usize>(
    row: &Row<T, V>,
    k: u32,
    own: u64,
    key: impl Fn(T::Real) -> u64,
) -> Greatest {
    let (low, high) = (block::reduce(1, [own], u64::MAX, u64::min), block::reduce(2, [own], 0, u64::max));
    let (mut maxima, has_floor) = (Search { low, high, wanted: k }, k <= thread::block_dim_x());
    if has_floor {
        maxima.narrow(|search| search.count(own));
    }
    let floor = if has_floor { maxima.low } else { key(-T::Real::INFINITY) };

    // If equal keys straddle the cut, a second search goes through their indices.
    let (mut search, mut tie) = (Search { low: floor, high, wanted: k }, None);
    loop {
        let is_exact = search.narrow(|search| {
            if own >= tie.unwrap_or(search.low) {
                row.for_each(|value, index| match (key(value), tie) {
                    (key, _) if key < floor || index >= row.width => {}
                    (key, None) => search.count(key),
                    (key, Some(tie)) if key == tie => search.count((row.width - index).into()),
                    _ => {}
                });
            }
        });
        match tie {
            Some(key) => return Greatest { key, end: row.width + 1 - search.low as u32 },
            None if is_exact => return Greatest { key: search.low, end: row.width },
            None => (tie, search) = (Some(search.low), Search { low: 1, high: row.width.into(), ..search }),
        }
    }
}
