//! Sums down the columns, for weight gradients. Each block leaves a row of partial sums, and
//! [`FOLD`](crate::fold::FOLD) adds those in a fixed order.

use super::fragment::Expression;
use super::reduce::REDUCTION_SHARED_BYTES;
use super::share::{Array, Share};
use super::team::{Row, Team};
use crate::element::Type;
use warpsmith_simt::{Global, Plain, Shared, thread};

/// The shared memory of a block of `threads` that reduces rows and sums columns.
pub const fn column_sums_shared_bytes(threads: u32, element: Type) -> u32 {
    REDUCTION_SHARED_BYTES + threads * (element.lanes() * element.real().size()) as u32
}

/// A running sum for each of a thread's columns.
pub struct ColumnSums<'a, S: Share> {
    team: &'a Team<S>,
    /// This block's or cluster's row of partial sums, or null if they are not wanted.
    partials: Global<S::Real>,
    held: S::Held<S::Pack<S::Real>>,
}

impl<'a, S: Share> ColumnSums<'a, S> {
    /// `partials` has a dense row for each block or cluster, or is null. A streamed team is a whole block,
    /// and sums straight into that row.
    pub fn new(team: &'a Team<S>, partials: Global<u8>) -> Self {
        let (columns, all) = (team.columns(), partials.cast::<S::Real>());
        let partials = if all.is_null() { all } else { all.offset(columns.index * columns.width()) };
        if S::STREAMED && !partials.is_null() {
            columns.for_each(|slot| S::store(partials, slot, Plain::ZEROED));
        }
        Self { team, partials, held: Plain::ZEROED }
    }

    /// Adds a row.
    pub fn add(&mut self, row: Row<S>, values: impl Expression<S>) {
        if self.partials.is_null() {
            return;
        }
        if S::STREAMED {
            let sums = |slot| S::load(self.partials, slot);
            row.for_each(|slot| S::store(self.partials, slot, add::<S>(sums(slot), values.pack(slot))));
        } else if row.exists() {
            // Sums outside the row are never written.
            row.for_all(|slot| self.held[slot.index] = add::<S>(self.held[slot.index], values.pack(slot)));
        }
    }

    /// Adds up the block's teams, and writes the partial sums.
    pub fn finish(self) {
        if self.partials.is_null() {
            return;
        }
        for index in 0..S::SLOTS {
            let (sums, slot) = (self.across_teams(self.held[index]), self.team.columns().slot(index));
            if self.team.in_block == 0 {
                S::store(self.partials, slot, sums);
            }
        }
    }

    /// A tree, whose result the first team has.
    fn across_teams(&self, mut sums: S::Pack<S::Real>) -> S::Pack<S::Real> {
        let own = Shared::<u8>::base()
            .offset(REDUCTION_SHARED_BYTES)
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
                sums = add::<S>(sums, Array::from_fn(|lane| lane_of(half, lane).load()));
            }
            thread::sync_threads();
            live = half;
        }
        sums
    }
}

fn add<S: Share>(a: S::Pack<S::Real>, b: S::Pack<S::Real>) -> S::Pack<S::Real> {
    Array::from_fn(|lane| a[lane] + b[lane])
}
