//! Reductions over a row: within a thread, a warp, a block and a cluster, always in the same order.

use super::fragment::Expression;
use super::share::Share;
use super::team::Row;
use crate::real::Real;
use core::cell::Cell;
// An `if` would become a branch around each pack, which costs registers.
use core::hint::select_unpredictable;
use core::marker::PhantomData;
use warpsmith_simt::mbarrier::{self, Mbarrier};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Plain, Shared, cluster, thread};

/// The widest value that is reduced.
const VALUE_BYTES: u32 = 16;

/// The shared memory, from its start, in which so many `warps` reduce: two buffers, and a barrier for each.
pub(super) const fn reduction_shared_bytes(warps: u32) -> u32 {
    2 * (warps * VALUE_BYTES + size_of::<u64>() as u32)
}

/// How the warps of a team trade their partial results.
///
/// Reductions take turns with two buffers. A warp can only start on the next but one after every warp has
/// contributed to the next, and so has read this one: one barrier a reduction is enough.
pub(super) struct Exchange<S> {
    /// The team's threads in this block.
    threads: u32,
    /// The team's first warp in this block.
    first_warp: u32,
    done: Cell<u32>,
    share: PhantomData<S>,
}

impl<S: Share> Exchange<S> {
    const BUFFER_BYTES: u32 = S::MOST_WARPS * VALUE_BYTES;

    pub fn new(threads: u32, team_in_block: u32) -> Self {
        if S::CLUSTERED {
            if thread::thread_idx_x() == 0 {
                Self::barrier(0).init(1);
                Self::barrier(1).init(1);
                mbarrier::fence_init();
            }
            // The first reduction waits for this, by when the loads have hidden its latency.
            cluster::arrive_relaxed();
        }
        Self {
            threads,
            first_warp: team_in_block * threads / WARP_SIZE,
            done: Cell::new(0),
            share: PhantomData,
        }
    }

    /// Every thread's `value`, combined. `combine` is commutative, so all threads get the same bits.
    fn reduce<X: Plain>(&self, value: X, identity: X, combine: impl Fn(X, X) -> X + Copy) -> X {
        let value = butterfly(value, self.threads, combine);
        if !S::CLUSTERED && self.threads <= WARP_SIZE {
            return value;
        }
        let (partials, count) = self.publish(value);
        let lanes = S::MOST_WARPS.min(WARP_SIZE);
        let partial = |round: u32| {
            let index = round * lanes + warp::lane_id() % lanes;
            if index < count { partials.offset(index).load() } else { identity }
        };
        let mut value = (1..S::MOST_WARPS / lanes).map(partial).fold(partial(0), combine);
        for step in 0..lanes.ilog2() {
            value = combine(value, warp::shuffle_xor(value, 1 << step));
        }
        value
    }

    /// Shares this warp's `value`, and returns those of all the team's warps, and their number.
    fn publish<X: Plain>(&self, value: X) -> (Shared<X>, u32) {
        let turn = self.done.replace(self.done.get() + 1);
        let buffer = Shared::<u8>::base().offset(turn % 2 * Self::BUFFER_BYTES).cast::<X>();
        let (lane, warp, warps) =
            (warp::lane_id(), thread::thread_idx_x() / WARP_SIZE, self.threads / WARP_SIZE);
        if !S::CLUSTERED {
            if lane == 0 {
                buffer.offset(warp).store(value);
            }
            thread::sync_threads();
            return (buffer.offset(self.first_warp), warps);
        }
        if turn == 0 {
            cluster::wait();
        }
        // Messages, since a cluster-wide barrier would also wait for the last row's stores to land.
        let (barrier, count) = (Self::barrier(turn % 2), cluster::size() * warps);
        if thread::thread_idx_x() == 0 {
            barrier.arrive_expecting(count * size_of::<X>() as u32);
        }
        if lane < cluster::size() {
            cluster::send(lane, buffer.offset(cluster::block_rank() * warps + warp), value, barrier);
        }
        barrier.wait(turn / 2 % 2);
        (buffer, count)
    }

    fn barrier(buffer: u32) -> Mbarrier {
        Mbarrier::at(Shared::<u8>::base().offset(2 * Self::BUFFER_BYTES).cast().offset(buffer))
    }
}

/// Combines each aligned group of `lanes` lanes, or the whole warp if there are more.
fn butterfly<X: Plain>(mut value: X, lanes: u32, combine: impl Fn(X, X) -> X) -> X {
    for step in 0..WARP_SIZE.ilog2() {
        let other = warp::shuffle_xor(value, 1 << step);
        if 1 << step < lanes {
            value = combine(value, other);
        }
    }
    value
}

impl<S: Share> Row<'_, S> {
    /// The sum of the row's `values`.
    pub fn sum(self, values: impl Expression<S>) -> S::Real {
        self.team.exchange.reduce(self.own_sum(values), S::Real::ZERO, add)
    }

    /// The sum of `a * b`.
    pub fn dot(self, a: impl Expression<S>, b: impl Expression<S>) -> S::Real {
        self.team.exchange.reduce(self.own_dot(a, b), S::Real::ZERO, add)
    }

    /// The sums of `a * b` and of `a`, for the latency of one reduction.
    pub fn dot_and_sum(self, a: impl Expression<S>, b: impl Expression<S>) -> [S::Real; 2] {
        let add_both = |a: [S::Real; 2], b: [S::Real; 2]| [a[0] + b[0], a[1] + b[1]];
        self.team.exchange.reduce([self.own_dot(a, b), self.own_sum(a)], [S::Real::ZERO; 2], add_both)
    }

    /// The mean of the row's `values`, as exact as a division would make it: a constant row minus its mean is 0.
    pub fn mean(self, values: impl Expression<S>) -> S::Real {
        let sum = self.sum(values);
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
    pub fn max(self, values: impl Expression<S>) -> S::Real {
        let least = -S::Real::INFINITY;
        self.team.exchange.reduce(self.fold(values, least, Real::max), least, Real::max)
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
        mut total: S::Real,
        combine: impl Fn(S::Real, S::Real) -> S::Real,
    ) -> S::Real {
        self.for_all(|slot| {
            let pack = values.pack(slot);
            let mut partial = pack[0];
            for lane in 1..S::LANES {
                if S::also_has(slot, lane) {
                    partial = combine(partial, pack[lane]);
                }
            }
            total = select_unpredictable(slot.has(0), combine(total, partial), total);
        });
        total
    }
}

fn add<R: Real>(a: R, b: R) -> R {
    a + b
}
