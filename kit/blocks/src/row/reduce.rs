//! Reductions over a row: within a thread, a warp, a block and a cluster, always in the same order.

use super::fragment::{Expression, outlined};
use super::share::{Share, Slot};
use super::team::Row;
use crate::block;
use crate::real::Real;
use core::cell::Cell;
// An `if` would become a branch around each pack, which costs registers.
use core::hint::select_unpredictable;
use warpsmith_simt::async_copy::LINE_BYTES;
use warpsmith_simt::compact::outlined_mut;
use warpsmith_simt::mbarrier::{self, Mbarrier};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Plain, Shared, cluster, thread};

/// The fewest lanes in a subwarp that is not a whole team.
const SMALLEST_SHARED_SUBWARP: u32 = 8;
/// The widest value that is reduced.
const VALUE_BYTES: u32 = 16;

/// The shared memory, from its start, in which so many `warps` reduce: two buffers, and a barrier for each.
pub(super) const fn reduction_shared_bytes(warps: u32) -> u32 {
    (2 * (buffer_bytes(warps) + size_of::<u64>() as u32)).next_multiple_of(LINE_BYTES)
}

/// A block's worth of half warps fits too.
const fn buffer_bytes(warps: u32) -> u32 {
    (if warps < WARP_SIZE { WARP_SIZE } else { warps }) * VALUE_BYTES
}

/// How the warps of a team trade their partial results.
///
/// Reductions take turns with two buffers. A warp can only start on the next but one after every warp has
/// contributed to the next, and so has read this one: one barrier a reduction is enough.
pub(super) struct Exchange {
    /// The team's threads in this block.
    threads: u32,
    /// The team's first thread in this block.
    first_thread: u32,
    subwarp_log2: u32,
    done: Cell<u32>,
    // Constants of the share. As fields, they have the CPU compile each reduction once for all shares.
    clustered: bool,
    ragged: bool,
    most_warps: u32,
}

impl Exchange {
    pub fn new<S: Share>(threads: u32, subwarp_log2: u32, team_in_block: u32) -> Self {
        let exchange = Self {
            threads,
            first_thread: team_in_block * threads,
            // A constant where the team is sure to be whole warps.
            subwarp_log2: if S::CLUSTERED { WARP_SIZE.ilog2() } else { subwarp_log2 },
            done: Cell::new(0),
            clustered: S::CLUSTERED,
            ragged: S::RAGGED,
            most_warps: S::MOST_WARPS,
        };
        if S::CLUSTERED {
            if thread::thread_idx_x() == 0 {
                exchange.barrier(0).init(1);
                exchange.barrier(1).init(1);
                mbarrier::fence_init();
            }
            // The first reduction waits for this, by when the loads have hidden its latency.
            cluster::arrive_relaxed();
        }
        exchange
    }

    /// Whether the team is one subwarp, whose reductions need no barrier.
    fn is_one_subwarp(&self) -> bool {
        !self.clustered && self.threads >> self.subwarp_log2 == 1
    }

    /// Every thread's `value`, combined. `combine` is commutative, so all threads get the same bits.
    fn reduce<X: Plain>(&self, value: X, identity: X, combine: impl Fn(X, X) -> X + Copy) -> X {
        self.reduce_while(value, identity, combine, |()| ())
    }

    /// The same, with other work to do while a cluster's messages travel.
    fn reduce_while<X: Plain>(
        &self,
        value: X,
        identity: X,
        combine: impl Fn(X, X) -> X + Copy,
        mut meanwhile: impl FnMut(()),
    ) -> X {
        if !self.clustered {
            meanwhile(());
        }
        let value = match self.subwarp_log2 == WARP_SIZE.ilog2() {
            true => block::over_warp(value, combine),
            false if self.ragged && self.subwarp_log2 == 0 => value,
            false => butterfly(value, self.subwarp_log2, combine),
        };
        if self.is_one_subwarp() {
            return value;
        }
        let (partials, count) = self.publish(value, meanwhile);
        // Each subwarp adds them up for itself, since the next may be another team's.
        let most_lanes = self.most_warps.min(WARP_SIZE);
        let lanes = most_lanes.min(1 << self.subwarp_log2);
        let partial = |round: u32| {
            let index = round * lanes + (warp::lane_id_x() & (lanes - 1));
            if index < count { partials.offset(index).load() } else { identity }
        };
        let (rounds, usual_rounds) = (self.most_warps / most_lanes, 2);
        let mut value = (1..rounds.min(usual_rounds)).map(partial).fold(partial(0), combine);
        if count > usual_rounds * lanes {
            value = (usual_rounds..rounds).map(partial).fold(value, combine);
        }
        for step in 0..most_lanes.ilog2() {
            let other = warp::shuffle_xor(value, 1 << step);
            if step < SMALLEST_SHARED_SUBWARP.ilog2() || step < self.subwarp_log2 {
                value = combine(value, other);
            }
        }
        value
    }

    /// Shares this subwarp's `value`, and returns those of all the team's subwarps, and their number.
    fn publish<X: Plain>(&self, value: X, meanwhile: impl FnOnce(())) -> (Shared<X>, u32) {
        let turn = self.done.replace(self.done.get() + 1);
        let buffer = Shared::<u8>::base().offset(turn % 2 * buffer_bytes(self.most_warps)).cast::<X>();
        let subwarp_log2 = self.subwarp_log2;
        let (subwarp, subwarps) = (thread::thread_idx_x() >> subwarp_log2, self.threads >> subwarp_log2);
        let lane = thread::thread_idx_x() - (subwarp << subwarp_log2);
        if !self.clustered {
            if lane == 0 {
                buffer.offset(subwarp).store(value);
            }
            thread::sync_threads();
            return (buffer.offset(self.first_thread >> subwarp_log2), subwarps);
        }
        if turn == 0 {
            cluster::wait();
        }
        // Messages, since a cluster-wide barrier would also wait for the last row's stores to land.
        let (barrier, count) = (self.barrier(turn % 2), cluster::size() * subwarps);
        if thread::thread_idx_x() == 0 {
            barrier.arrive_expecting(count * size_of::<X>() as u32);
        }
        if lane < cluster::size() {
            cluster::send(lane, buffer.offset(cluster::block_rank() * subwarps + subwarp), value, barrier);
        }
        meanwhile(());
        barrier.wait(turn / 2 % 2);
        (buffer, count)
    }

    fn barrier(&self, buffer: u32) -> Mbarrier {
        Mbarrier::at(Shared::<u8>::base().offset(2 * buffer_bytes(self.most_warps)).cast().offset(buffer))
    }
}

/// Combines each aligned group of `2^steps` lanes, which is less than a warp.
fn butterfly<X: Plain>(mut value: X, steps: u32, combine: impl Fn(X, X) -> X) -> X {
    for step in 0..WARP_SIZE.ilog2() - 1 {
        let other = warp::shuffle_xor(value, 1 << step);
        if step < steps {
            value = combine(value, other);
        }
    }
    value
}

impl<S: Share> Row<'_, S> {
    /// The sum of the row's `values`.
    #[inline]
    pub fn sum(self, values: impl Expression<S>) -> S::Real {
        self.team.exchange.reduce(self.own_sum(outlined!(values)), S::Real::ZERO, add)
    }

    /// Whether `condition`, on which a team agrees, holds for this row or for one whose team shares its shuffles or
    /// barriers. So reductions may depend on the answer.
    #[inline]
    pub fn any_in_company(self, condition: bool) -> bool {
        let shares_barriers =
            !S::CLUSTERED && (self.team.per_block() > 1) & !self.team.exchange.is_one_subwarp();
        // Even a team that is alone votes, so that ptxas knows that its lanes agree.
        if shares_barriers { thread::sync_threads_or(condition) } else { warp::any(condition) }
    }

    /// The sum of `a * b`.
    #[inline]
    pub fn dot(self, a: impl Expression<S>, b: impl Expression<S>) -> S::Real {
        self.team.exchange.reduce(self.own_dot(outlined!(a), outlined!(b)), S::Real::ZERO, add)
    }

    /// The sums of `a * b` and of `a`, for the latency of one reduction, which a cluster fills with `meanwhile`.
    #[inline]
    pub fn dot_and_sum(
        self,
        a: impl Expression<S>,
        b: impl Expression<S>,
        meanwhile: impl FnMut(),
    ) -> [S::Real; 2] {
        self.sum_pairs([self.own_dot(outlined!(a), outlined!(b)), self.own_sum(outlined!(a))], meanwhile)
    }

    /// The sums of every thread's `pair`. In a cluster, `meanwhile` runs while they travel.
    #[inline]
    pub(super) fn sum_pairs(self, pair: [S::Real; 2], mut meanwhile: impl FnMut()) -> [S::Real; 2] {
        self.team.exchange.reduce_while(
            pair,
            [S::Real::ZERO; 2],
            add_both,
            outlined_mut(&mut |()| meanwhile()),
        )
    }

    /// The mean of the row's `values`, as exact as a division of their sum would make it.
    #[inline]
    pub fn mean(self, values: impl Expression<S>) -> S::Real {
        self.mean_of_sum(self.sum(values))
    }

    /// The mean of the row's `values`, and the sum of their squared distances from it, for one pass over them.
    ///
    /// Each thread measures from the mean of its first pack, which must be whole, so few digits cancel while it has
    /// few packs. Both hold for a cached row, and it takes no other.
    #[inline]
    pub fn mean_and_spread(self, values: impl Expression<S>) -> [S::Real; 2] {
        assert!(S::CACHED);
        let (zero, first) = (S::Real::ZERO, values.pack(Slot { whole: true, ..self.slot(0) }));
        let origin =
            (0..S::LANES).fold(zero, |sum, lane| sum + first[lane]) * S::Real::of(1.0 / S::LANES as f64);
        let (mut count, mut sum, mut squares) = (zero, zero, zero);
        self.for_each(|slot| {
            let (pack, mut own) = (values.pack(slot), [zero; 3]);
            for lane in 0..S::LANES {
                if S::also_has(slot, lane) {
                    let distance = pack[lane] - origin;
                    own = [own[0] + S::Real::ONE, own[1] + distance, distance.fma(distance, own[2])];
                }
            }
            (count, sum, squares) = (count + own[0], sum + own[1], squares + own[2]);
        });
        let mean = self.mean_of_sum(self.team.exchange.reduce(count.fma(origin, sum), zero, add));
        let offset = origin - mean;
        let spread = offset.fma(count.fma(offset, sum + sum), squares);
        [mean, self.team.exchange.reduce(spread, zero, add)]
    }

    fn mean_of_sum(self, sum: S::Real) -> S::Real {
        let rough = self.per_column(sum);
        let mean = rough + self.per_column((-rough).fma(self.team.teams.columns.get(), sum));
        // An infinite sum leaves no remainder to speak of.
        if mean.is_nan() { rough } else { mean }
    }

    /// `sum` times the reciprocal of the width.
    pub fn per_column(self, sum: S::Real) -> S::Real {
        sum * self.team.teams.per_column.get()
    }

    /// The largest of the row's `values`, or NaN if there is one.
    #[inline]
    pub fn max(self, values: impl Expression<S>) -> S::Real {
        let least = -S::Real::INFINITY;
        self.team.exchange.reduce(self.fold(outlined!(values), least, Real::max), least, Real::max)
    }

    fn own_sum(self, values: impl Expression<S>) -> S::Real {
        self.fold(values, S::Real::ZERO, add)
    }

    fn own_dot(self, a: impl Expression<S>, b: impl Expression<S>) -> S::Real {
        let mut total = S::Real::ZERO;
        self.for_all(|slot| {
            let (a, b) = (a.pack(slot), b.pack(slot));
            let add_lane = |sum, lane| if S::also_has(slot, lane) { a[lane].fma(b[lane], sum) } else { sum };
            let partial = (1..S::LANES).fold(a[0] * b[0], add_lane);
            total = select_unpredictable(slot.has(0), total + partial, total);
        });
        total
    }

    /// This thread's values, combined. Each pack has a chain of its own, so they overlap.
    fn fold(
        self,
        values: impl Expression<S>,
        identity: S::Real,
        combine: impl Fn(S::Real, S::Real) -> S::Real,
    ) -> S::Real {
        let mut total = identity;
        self.for_all(|slot| {
            let pack = values.pack(slot);
            let value = |lane| select_unpredictable(S::also_has(slot, lane), pack[lane], identity);
            let partial = (1..S::LANES).map(value).fold(pack[0], &combine);
            total = select_unpredictable(slot.has(0), combine(total, partial), total);
        });
        total
    }
}

fn add<R: Real>(a: R, b: R) -> R {
    a + b
}

fn add_both<R: Real>(a: [R; 2], b: [R; 2]) -> [R; 2] {
    [a[0] + b[0], a[1] + b[1]]
}
