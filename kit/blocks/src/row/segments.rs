//! Sums over the equal segments that a row is made of, for a row that is packed and held.
//!
//! A subwarp's packs in one slot are adjacent. It sums those of each segment, which gives that segment one piece.

use super::fragment::Expression;
use super::share::Share;
use super::team::{Row, Teams};
use crate::divisor::Divisor;
use crate::real::Real;
use core::hint::select_unpredictable;
use warpsmith_simt::compact::Each;
use warpsmith_simt::warp::{self, WARP_SIZE};

impl Teams {
    /// The pieces that each segment of so many `packs`, at least one, is summed in.
    pub fn pieces(&self, packs: usize) -> usize {
        (packs + (2 << self.subwarp_log2) - 2) >> self.subwarp_log2
    }
}

impl<S: Share> Row<'_, S> {
    /// The [`dot_and_sum`](Self::dot_and_sum) of `a * weight` and `b`, for a `weight` that is the same throughout a
    /// segment of `len` columns.
    ///
    /// On the way it sums `a * b` and `a` in each segment, if there is a `write` for those. One thread calls
    /// `write(segment, piece, sums, true)` for each of the segment's [`pieces`](Teams::pieces).
    #[inline]
    pub fn dot_and_sum_by_segment(
        self,
        (a, weight): (impl Expression<S>, impl Expression<S>),
        b: impl Expression<S>,
        len: Divisor,
        write: Option<impl Fn(u32, u32, [S::Real; 2], bool)>,
    ) -> [S::Real; 2] {
        let mut totals = [S::Real::ZERO; 2];
        let by_pack = self.held(|slot| {
            let (a, b, weight) = (a.pack(slot), b.pack(slot), weight.pack(slot)[0]);
            let sums =
                (1..S::LANES).fold([a[0] * b[0], a[0]], |[dot, sum], i| [a[i].fma(b[i], dot), sum + a[i]]);
            totals =
                [0, 1].each(|i| select_unpredictable(slot.has(0), sums[i].fma(weight, totals[i]), totals[i]));
            sums
        });
        self.sum_pairs(totals, || write.iter().for_each(|write| self.write_segments(by_pack, len, write)))
    }

    #[inline]
    fn write_segments(
        self,
        by_pack: S::Held<[S::Real; 2]>,
        len: Divisor,
        write: impl Fn(u32, u32, [S::Real; 2], bool),
    ) {
        let (teams, packs) = (&self.team.teams, (len.get() / S::LANES) as u32);
        let (subwarp, pieces) = (1 << teams.subwarp_log2, teams.pieces(packs as usize) as u32);
        let in_subwarp = self.team.member & (subwarp - 1);
        self.for_all(|slot| {
            let mut sums = by_pack[slot.index];
            let (segment, column) = len.div_rem_short(slot.column as u32);
            let before = column / S::LANES as u32;
            let reach = (packs - before).min(subwarp - in_subwarp);
            for distance in (0..WARP_SIZE.ilog2()).map(|step| 1 << step) {
                let [dot, sum] = warp::shuffle(sums, warp::lane_id_x() + distance);
                if distance < reach {
                    sums = [sums[0] + dot, sums[1] + sum];
                }
            }
            let (leads, piece) = (
                slot.has(0) & ((before == 0) | (in_subwarp == 0)),
                (before + subwarp - 1) >> teams.subwarp_log2,
            );
            write(segment, piece, sums, leads);
            // A segment that starts early in a subwarp is a piece short.
            if leads && before + reach == packs && piece + 1 < pieces {
                write(segment, piece + 1, [S::Real::ZERO; 2], true);
            }
        });
    }
}
