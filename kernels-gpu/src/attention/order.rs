//! The order in which tiles are worked on.

use warpsmith_blocks::divisor::ShortDivisor;

/// Section after section of heads, so that the tiles which sweep over the same data find it in the L2 cache.
///
/// Under a causal mask a head's tiles differ in cost, and are ranked from the heaviest down. A section goes through the
/// ranks with all its heads in step: the last section downwards, the one before it upwards, and so on. So tiles that run
/// together cost about the same, and the lightest come last.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(8))]
pub struct Order {
    heads: ShortDivisor,
    section_turns: ShortDivisor,
    section_heads: ShortDivisor,
    last_section_heads: ShortDivisor,
    last_section: u32,
    tiles: u32,
    turns: u32,
}

/// One tile of one head.
#[derive(Clone, Copy)]
pub struct Piece {
    /// Its batch.
    pub batch: u32,
    /// Its head.
    pub head: u32,
    /// The tile's index if the first is the heaviest, as among keys.
    pub rank: u32,
    /// Its index if the last is, as among queries.
    pub rank_from_end: u32,
}

impl Order {
    /// For fewer than 2^31 tiles in all, in even sections of at most so many heads.
    pub fn new([batches, heads, tiles]: [usize; 3], most_section_heads: usize) -> Self {
        let all = (batches * heads).max(1);
        let section_heads = all.div_ceil(all.div_ceil(most_section_heads.max(1)));
        let last_section = (all - 1) / section_heads;
        Self {
            heads: ShortDivisor::of(heads),
            section_turns: ShortDivisor::of(section_heads * tiles),
            section_heads: ShortDivisor::of(section_heads),
            last_section_heads: ShortDivisor::of(all - last_section * section_heads),
            last_section: last_section as u32,
            tiles: tiles as u32,
            turns: (batches * heads * tiles) as u32,
        }
    }

    /// How many tiles there are to hand out.
    pub fn turns(&self) -> u32 {
        self.turns
    }

    pub(super) fn piece(&self, turn: u32) -> Piece {
        let (section, turn) = self.section_turns.div_rem(turn);
        let later = self.last_section - section;
        let (step, member) =
            if later == 0 { self.last_section_heads.div_rem(turn) } else { self.section_heads.div_rem(turn) };
        let (batch, head) = self.heads.div_rem(section * self.section_heads.divisor + member);
        let rank = if later.is_multiple_of(2) { step } else { self.tiles - 1 - step };
        Piece { batch, head, rank, rank_from_end: self.tiles - 1 - rank }
    }

    /// The tiles of one `worker` among so many `workers`.
    pub fn share(&self, worker: u32, workers: u32) -> impl Iterator<Item = Piece> {
        deal(self.turns, worker, workers, |turn| self.piece(turn))
    }
}

/// What one `worker` is to `take` of so many `turns`. Each round is dealt the other way round, which evens them out.
pub(super) fn deal<Taken>(
    turns: u32,
    worker: u32,
    workers: u32,
    take: impl Fn(u32) -> Taken,
) -> impl Iterator<Item = Taken> {
    let mut round = 0u32;
    core::iter::from_fn(move || {
        let turn = round * workers + if round.is_multiple_of(2) { worker } else { workers - 1 - worker };
        round += 1;
        (turn < turns).then(|| take(turn))
    })
}
