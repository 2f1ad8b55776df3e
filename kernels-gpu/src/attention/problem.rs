//! What all passes know: the sizes, and where each sequence's queries and keys lie.

use super::mask::Mask;
use super::order::Piece;
use super::{Dropout, Scoring};
use warpsmith_blocks::divisor::ShortDivisor;
use warpsmith_blocks::ids::Ids;
use warpsmith_simt::Plain;
use warpsmith_simt::compact::{Each, from_fn};

/// The batch of a key that is not to be read.
pub(super) const NOWHERE: u32 = u32::MAX;

/// The arguments that all passes share.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Problem {
    /// The sequences.
    pub batches: u32,
    /// Those of the queries.
    pub heads: u32,
    /// The query heads that share a key head, in GQA.
    pub group: ShortDivisor,
    /// The size of a head.
    pub width: u32,
    /// That of the scores times that of dropout: what the sums of `dq` and `dk` lack.
    pub scale: f32,
    /// What turns a score into an exponent of 2: 1 if `scoring` has done that.
    pub binary_scale: f32,
    /// Whether later keys are hidden.
    pub causal: bool,
    /// How many keys a query sees up to its own, at most [`Self::MOST`].
    pub window: u32,
    /// The queries.
    pub queries: Side,
    /// The keys and the values.
    pub keys: Side,
    /// Where those lie, if they are paged.
    pub pages: Pages,
    /// What is done to the scores.
    pub scoring: Scoring,
    /// And to the weights.
    pub dropout: Dropout,
}

/// How the queries or the keys are divided among the sequences.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Side {
    /// Those that a sequence has room for or, if they are packed, those of all.
    pub positions: u32,
    /// The most that a packed sequence may have.
    pub longest: u32,
    /// Each sequence's length. If they are absent, it has all positions.
    pub lengths: Ids,
    /// Where each packed sequence starts, and then where the last one ends.
    pub offsets: Ids,
}

/// A page table.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pages {
    /// A row for each sequence, if the keys are paged.
    pub table: Ids,
    /// The length of a row.
    pub row_len: usize,
    /// The keys in a page.
    pub size: ShortDivisor,
}

/// One tile of one head of one sequence. Pairs give the queries, then the keys.
///
/// A packed tensor has the same stride for batches as for positions, so a sequence's offset serves as its batch.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Task {
    pub batch: u32,
    /// Its batch in the tensors.
    pub origins: [u32; 2],
    pub lengths: [u32; 2],
    /// Those that get a result, on the side that is cut into tiles. 0 stands for no task.
    pub positions: u32,
    pub tiles: u32,
    /// The tasks that share each tile's keys.
    pub splits: u32,
    /// Where the sequence's [`Partials`](super::Partials) start, if there are several.
    pub first_partial: u32,
    pub head: u32,
    pub tile: u32,
    pub split: u32,
}

// SAFETY: it is twelve `u32`s.
unsafe impl Plain for Task {}

impl Side {
    fn read(&self, batch: u32) -> [i64; 2] {
        match (self.offsets.is_present(), self.lengths.is_present()) {
            (true, _) => self.offsets.read_all([batch as usize, batch as usize + 1]),
            (false, true) => [0, self.lengths.read(batch as usize)],
            (false, false) => [0, self.positions.into()],
        }
    }

    /// A sequence's origin and length, and whether its offsets are in order. A length that is out of range counts as 0.
    fn check(&self, batch: u32, [start, end]: [i64; 2], report: bool) -> ([u32; 2], bool) {
        if !self.offsets.is_present() {
            let is_good = !self.lengths.is_present() || self.lengths.check(end, report).is_some();
            return ([batch, if is_good { end as u32 } else { 0 }], true);
        }
        let up_to = |most: i64, offset| {
            Ids { limit: most as usize + 1, ..self.offsets }.check(offset, report).is_some()
        };
        let is_good = self.offsets.check(end, report).is_some()
            && up_to(end, start)
            && up_to(start + i64::from(self.longest), end);
        ([start as u32, (end as u32).wrapping_sub(start as u32)], is_good)
    }
}

impl Problem {
    /// The most positions, heads or batches. Sums of a few such numbers fit an `i32`.
    pub const MOST: usize = 1 << 29;

    /// Who sees whom in a batch of dense tensors. A length that is out of range counts as 0, and some thread should
    /// `report` it.
    pub(super) fn mask(&self, batch: u32, report: bool) -> Mask {
        self.mask_of::<false>(self.lengths(batch, report))
    }

    /// Whether the offsets, lengths and pages may be read before the wait for the previous kernel.
    pub(super) fn is_ready(&self) -> bool {
        let is_ready = |side: &Side| side.offsets.is_ready & side.lengths.is_ready;
        is_ready(&self.queries) & is_ready(&self.keys) & self.pages.table.is_ready
    }

    /// Only a `PLANNED` kernel has a window.
    pub(super) fn mask_of<const PLANNED: bool>(&self, lengths: [u32; 2]) -> Mask {
        Mask::new(lengths.each(|length| length as i32), self.causal, PLANNED.then_some(self.window as i32))
    }

    fn lengths(&self, batch: u32, report: bool) -> [u32; 2] {
        let length = |side: &Side| side.lengths.get_or(batch as usize, side.positions as usize, report);
        [length(&self.queries), length(&self.keys)].each(|length| length.unwrap_or(0) as u32)
    }

    /// A `piece` of dense tensors as a task, with a tile of `KEYS` or of queries.
    pub(super) fn task<const KEYS: bool>(&self, piece: Piece, report: bool) -> Task {
        let Piece { batch, head, .. } = piece;
        let (lengths, positions) = (self.lengths(batch, report), self.side::<KEYS>().positions);
        let tile = if KEYS { piece.rank } else { piece.rank_from_end };
        Task { batch, origins: [batch; 2], lengths, positions, splits: 1, head, tile, ..Task::ZEROED }
    }

    fn side<const KEYS: bool>(&self) -> &Side {
        if KEYS { &self.keys } else { &self.queries }
    }

    /// The sequences to be cut into tiles. Where they are packed, the rows before the first and after the last are two
    /// more, whose results are 0.
    pub(super) fn sequences<const KEYS: bool>(&self) -> u32 {
        self.batches + 2 * u32::from(self.side::<KEYS>().offsets.is_present())
    }

    /// One of those, and whether its offsets are in range and in order. The undefined half of an `Option` would hold
    /// registers all through the loop over the tasks.
    pub(super) fn sequence<const KEYS: bool>(&self, batch: u32, report: bool) -> (Task, bool) {
        let (side, own) = (self.side::<KEYS>(), usize::from(KEYS));
        if batch >= self.batches {
            let is_first = batch == self.batches;
            let edge = side.offsets.read(if is_first { 0 } else { self.batches as usize });
            let (start, end) = if is_first { (0, edge as u32) } else { (edge as u32, side.positions) };
            let task =
                Task { batch, origins: [start; 2], positions: end.wrapping_sub(start), ..Task::ZEROED };
            return (task, side.offsets.check(edge, report).is_some());
        }
        let read = [self.queries.read(batch), self.keys.read(batch)];
        let (queries, is_good) = self.queries.check(batch, read[0], report);
        let (keys, has_good_keys) = self.keys.check(batch, read[1], report && is_good);
        let [origins, lengths] = from_fn(|i| [queries[i], keys[i]]);
        let positions = if side.offsets.is_present() { lengths[own] } else { side.positions };
        (Task { batch, origins, lengths, positions, ..Task::ZEROED }, is_good && has_good_keys)
    }

    /// What takes a sequence's place if any has a bad offset: together they give every row zeros, once.
    pub(super) fn void<const KEYS: bool>(&self, batch: u32) -> Task {
        let side = self.side::<KEYS>();
        let has_rows = batch == 0 || !side.offsets.is_present();
        Task {
            batch,
            origins: [batch; 2],
            positions: if has_rows { side.positions } else { 0 },
            ..Task::ZEROED
        }
    }

    /// The batch and the position at which the tensors have each of a task's `keys`, which are within its length.
    /// A page that is out of range is reported, and gives [`NOWHERE`].
    pub(super) fn locate<const N: usize>(&self, task: &Task, keys: [u32; N]) -> [[u32; 2]; N] {
        let Pages { table, row_len, size } = &self.pages;
        if !table.is_present() {
            return keys.each(|key| [task.origins[1], key]);
        }
        let (places, first) = (keys.each(|key| size.div_rem(key)), task.batch as usize * row_len);
        let pages = places.each(|(entry, _)| table.read_short(first + entry as usize));
        let is_good = |page: u32| page < table.limit as u32;
        let bad = (0..N).fold(NOWHERE, |bad, i| if is_good(pages[i]) { bad } else { places[i].0 });
        if bad != NOWHERE {
            table.get(first + bad as usize, true);
        }
        from_fn(|i| [if is_good(pages[i]) { pages[i] } else { NOWHERE }, places[i].1])
    }
}
