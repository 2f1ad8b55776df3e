//! Sums down the columns, for weight gradients. Each block leaves a row of partial sums, for another
//! kernel to add in a fixed order.

use super::access::Rows;
use super::fragment::Expression;
use super::reduce::reduction_shared_bytes;
use super::share::{Array, Share};
use super::team::{Row, Team};
use crate::element::Type;
use crate::real::Real;
use warpsmith_simt::{Global, Plain, Shared, thread};

/// The shared memory, after that of reductions, in which a block of `threads` adds up its teams at the end.
pub const fn column_sums_bytes(threads: u32, element: Type) -> u32 {
    threads * (element.lanes() * element.real().size()) as u32
}

/// A running sum for each of a thread's columns.
pub struct ColumnSums<'a, S: Share> {
    team: &'a Team<S>,
    /// This block's or cluster's row of partial sums, or null if they are not wanted.
    partials: Global<S::Real>,
    held: S::Held<S::Pack<S::Real>>,
}

impl<'a, S: Share> ColumnSums<'a, S> {
    /// `partials` has a row for each block or cluster, or is absent. A streamed team is a whole block,
    /// and sums straight into that row.
    pub fn new(team: &'a Team<S>, partials: Rows) -> Self {
        let (columns, all) = (team.columns(), partials.base.cast::<S::Real>());
        let partials = if all.is_null() { all } else { all.offset(columns.index * partials.stride) };
        if !S::HELD && !partials.is_null() {
            columns.for_each(|slot| S::store(partials, slot, Plain::ZEROED));
        }
        Self { team, partials, held: Plain::ZEROED }
    }

    /// Adds a row of `values * factors`.
    #[inline]
    pub fn add(&mut self, row: Row<S>, values: impl Expression<S>, factors: impl Expression<S>) {
        let added = |slot, sums: S::Pack<S::Real>| {
            let (values, factors) = (values.pack(slot), factors.pack(slot));
            Array::from_fn(|lane| values[lane].fma(factors[lane], sums[lane]))
        };
        if S::HELD {
            // Unwanted sums cost less than a branch around them. A row past the last is zeros, and sums outside
            // the row are never written.
            row.for_all(|slot| self.held[slot.index] = added(slot, self.held[slot.index]));
        } else if !self.partials.is_null() {
            row.for_each(|slot| S::store(self.partials, slot, added(slot, S::load(self.partials, slot))));
        }
    }

    /// Adds up the block's teams, and writes the partial sums.
    pub fn finish(self) {
        if self.partials.is_null() {
            return;
        }
        for index in 0..S::SLOTS {
            // Without this addition, ptxas copies every sum on every trip, into registers that suit the store.
            let own = Array::from_fn(|lane| self.held[index][lane] + S::Real::ZERO);
            let (sums, slot) = (self.across_teams(own), self.team.columns().slot(index));
            if self.team.in_block == 0 {
                S::store(self.partials, slot, sums);
            }
        }
    }

    /// A tree, whose result the first team has.
    fn across_teams(&self, mut sums: S::Pack<S::Real>) -> S::Pack<S::Real> {
        let own = Shared::<u8>::base()
            .offset(reduction_shared_bytes(S::MOST_WARPS))
            .cast::<S::Real>()
            .offset(thread::thread_idx_x());
        let lane_of = |teams_on: u32, lane: usize| {
            own.offset(teams_on * self.team.threads() + lane as u32 * thread::block_dim_x())
        };
        let (team, mut live) = (self.team.in_block, self.team.per_block());
        while live > 1 {
            let half = live.div_ceil(2);
            if team >= half {
                (0..S::LANES).for_each(|lane| lane_of(0, lane).store(sums[lane]));
            }
            thread::sync_threads();
            if team + half < live {
                sums = Array::from_fn(|lane| sums[lane] + lane_of(half, lane).load());
            }
            thread::sync_threads();
            live = half;
        }
        sums
    }
}
