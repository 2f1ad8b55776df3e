//! Sums over the equal segments that a row is made of, for a row that is packed and held.
//!
//! A squad's packs in one slot are adjacent. It sums those of each segment, which gives that segment one piece.

use super::fragment::Expression;
use super::share::Share;
use super::team::{Row, Teams};
use crate::divisor::Divisor;
use crate::real::Real;
use warpsmith_simt::warp::{self, WARP_SIZE};

impl Teams {
    /// The pieces that each segment of so many `packs`, at least one, is summed in.
    pub fn pieces(&self, packs: usize) -> usize {
        (packs + (2 << self.squad_log2) - 2) >> self.squad_log2
    }
}

impl<S: Share> Row<'_, S> {
    /// Sums `a * b` and `a` over segments of `len` columns. One thread calls `write(segment, piece, sums)` for
    /// each of the [`pieces`](Teams::pieces) of each.
    #[inline]
    pub fn segment_sums(
        self,
        (a, b): (impl Expression<S>, impl Expression<S>),
        len: Divisor,
        write: impl Fn(usize, usize, [S::Real; 2]),
    ) {
        let (teams, packs) = (&self.team.teams, (len.get() / S::LANES) as u32);
        let squad = 1 << teams.squad_log2;
        let in_squad = self.team.member & (squad - 1);
        self.for_all(|slot| {
            let (a, b) = (a.pack(slot), b.pack(slot));
            let add_lane = |[dot, sum]: [S::Real; 2], i| [a[i].fma(b[i], dot), sum + a[i]];
            let mut sums = (1..S::LANES).fold([a[0] * b[0], a[0]], add_lane);

            let (segment, column) = len.div_rem(slot.column);
            let before = (column / S::LANES) as u32;
            let reach = (packs - before).min(squad - in_squad);
            for distance in (0..WARP_SIZE.ilog2()).map(|step| 1 << step) {
                let [dot, sum] = warp::shuffle(sums, warp::lane_id() + distance);
                if distance < reach {
                    sums = [sums[0] + dot, sums[1] + sum];
                }
            }
            if slot.has(0) && (before == 0 || in_squad == 0) {
                let piece = ((before + squad - 1) >> teams.squad_log2) as usize;
                write(segment, piece, sums);
                // A segment that starts early in a squad is a piece short.
                if before + reach == packs && piece + 1 < teams.pieces(packs as usize) {
                    write(segment, piece + 1, [S::Real::ZERO; 2]);
                }
            }
        });
    }
}
