//! The order in which tiles are worked on.

use crate::tile::Reciprocal;

/// Head after head, so that the tiles which sweep over the same data find it in the L2 cache.
///
/// Under a causal mask a head's tiles differ in cost, and are ranked from the heaviest down. Blocks that stay for
/// the whole launch can take them in pairs, a heavy one with a light one, which all cost the same.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Order {
    heads: Reciprocal,
    turns_a_head: Reciprocal,
    tiles: u32,
    turns: u32,
}

/// One tile of one head.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub batch: u32,
    pub head: u32,
    /// The tile's index if the first is the heaviest, as among keys.
    pub rank: u32,
    /// Its index if the last is, as among queries.
    pub rank_from_end: u32,
}

impl Order {
    /// For fewer than 2^31 tiles in all.
    pub fn new([batches, heads, tiles]: [usize; 3], paired: bool) -> Self {
        let turns_a_head = if paired { tiles.div_ceil(2) } else { tiles };
        Self {
            heads: Reciprocal::of(heads),
            turns_a_head: Reciprocal::of(turns_a_head),
            tiles: tiles as u32,
            turns: (batches * heads * turns_a_head) as u32,
        }
    }

    /// How many tiles or pairs there are to hand out.
    pub fn turns(&self) -> u32 {
        self.turns
    }

    /// The first or only tile of a turn.
    pub(super) fn piece(&self, turn: u32) -> Piece {
        let (matrix, rank) = self.turns_a_head.div_rem(turn);
        let (batch, head) = self.heads.div_rem(matrix);
        Piece { batch, head, rank, rank_from_end: self.tiles - 1 - rank }
    }

    /// The tiles of one `worker` among so many `workers`.
    pub(super) fn share(&self, worker: u32, workers: u32) -> impl Iterator<Item = Piece> {
        let (mut turn, mut second) = (worker, false);
        core::iter::from_fn(move || {
            (turn < self.turns).then(|| {
                let first = self.piece(turn);
                let partner = Piece { rank: first.rank_from_end, rank_from_end: first.rank, ..first };
                let piece = if second { partner } else { first };
                second = !second && partner.rank >= self.turns_a_head.divisor;
                turn += if second { 0 } else { workers };
                piece
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tile_is_done_once() {
        for (tiles, paired) in (1..=7).flat_map(|tiles| [(tiles, false), (tiles, true)]) {
            let (order, mut done) = (Order::new([2, 3, tiles], paired), [[[0; 7]; 3]; 2]);
            for piece in (0..5).flat_map(|worker| order.share(worker, 5)) {
                assert_eq!((piece.rank + piece.rank_from_end) as usize, tiles - 1);
                done[piece.batch as usize][piece.head as usize][piece.rank as usize] += 1;
            }
            assert_eq!(done, [[core::array::from_fn(|tile| u32::from(tile < tiles)); 3]; 2]);
        }
    }
}
