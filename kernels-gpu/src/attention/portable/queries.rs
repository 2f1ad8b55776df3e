//! The queries that a warp of the forward pass has. A tile's rows go through all the query heads of one key head, query
//! after query. So in decoding the keys are read once for the whole group.

use super::ROWS;
use super::keys::Keys;
use crate::attention::Half;
use crate::attention::dropout::ByRows;
use crate::attention::mask::{Mask, Sweep};
use crate::attention::operands::{Forward, Rows};
use crate::attention::plan::Current;
use crate::attention::problem::Task;
use crate::attention::scoring::Corner;
use crate::attention::softmax::HIDDEN;
use warpsmith_blocks::tile::strip::{self, Packed};
use warpsmith_simt::Plain;
use warpsmith_simt::compact::{Each, from_fn};

/// A strip in each [`ROWS`] of a tile.
#[derive(Clone, Copy)]
pub(super) struct Queries<'a, const PLANNED: bool> {
    pub args: &'a Forward,
    pub task: Task,
    mask: Mask,
    /// The first row of the first strip.
    pub top: u32,
}

impl<'a, const PLANNED: bool> Queries<'a, PLANNED> {
    /// So many `strips`, from the tile's row `own` on, and the keys that the tile sees.
    pub fn new<const P: usize>(
        args: &'a Forward,
        task: Task,
        strips: u32,
        own: u32,
    ) -> (Self, Keys<'a, P, PLANNED>) {
        let (problem, top) = (&args.problem, task.tile * strips * ROWS);
        let mask = problem.mask_of::<PLANNED>(task.lengths);
        let mask = if strips > 1 { mask.uniform() } else { mask };
        let [first, last] = [top, top + strips * ROWS - 1].each(|row| problem.group.div_rem(row).0);
        let seen = mask.keys_seen(first..last + 1);
        let sweep = match PLANNED {
            true => Sweep::forwards(seen.clone(), ROWS).interleaved_part(task.split, task.splits),
            false => Sweep::backwards(seen.clone(), ROWS).part(task.split, task.splits),
        };
        (Self { args, task, mask, top: top + own }, Keys { args, task, seen, sweep })
    }

    pub fn rows(&self, strip: usize) -> Rows {
        let (group, task) = (self.args.problem.group, &self.task);
        let places = strip::rows(self.top + strip as u32 * ROWS).each(|row| group.div_rem(row));
        Rows {
            batch: task.origins[0],
            heads: places.each(|(_, member)| task.head * group.divisor + member),
            positions: places.each(|(query, _)| query),
            exist: places.each(|(query, _)| query < task.positions),
            live: places.each(|(query, _)| self.mask.sees(query)),
        }
    }

    fn least(&self) -> u32 {
        self.args.problem.group.div_rem(self.top).0
    }

    pub fn exist(&self) -> bool {
        (self.least() as i32) < self.mask.queries
    }

    pub fn load<T: Half, const P: usize, const S: usize>(&self, strip: usize) -> Packed<P> {
        let rows = self.rows(strip);
        self.args.q.load::<T, P, S>(&rows, rows.live, self.args.problem.width)
    }

    /// The same in narrower loads, which need no shuffles, for keys of `E`. With 16 bits, nothing waits for them until they
    /// are multiplied.
    pub fn start_loading<T: Half, E, const P: usize>(&self) -> Packed<P> {
        let (q, rows, width) = (&self.args.q, self.rows(0), self.args.problem.width);
        let slice = |index| match size_of::<E>() {
            1 => q.slice_for_fp8::<T>(&rows, index, width),
            _ => q.slice::<T>(&rows, index, width),
        };
        from_fn(|patch| from_fn::<_, 4, _>(|i| slice(4 * patch + i)).cast())
    }

    /// Caps and biases a strip's `scores` of the keys from `first` on.
    pub fn adjust<T: Half, const W: usize>(&self, strip: usize, scores: &mut [[f32; W]; 1], first: i32) {
        let scoring = &self.args.problem.scoring;
        if !(PLANNED && scoring.is_applied) {
            return;
        }
        scoring.cap(scores, false);
        if scoring.bias.is_present() {
            let task = Current::at(self.args.task_room).load();
            let Rows { heads, positions, .. } = Self { task, ..*self }.rows(strip);
            let (queries, keys) =
                (positions.each(|query| query as i32), [first + strip::first_column() as i32; 2]);
            let corner = Corner { batch: task.batch, heads, queries, keys, columns_are_keys: true };
            scoring.add_bias::<T>(&mut scores[0], &corner, task.lengths);
        }
    }

    /// The flags of the first strip's weights for the keys from `first` on, if any are dropped. A cache of FP8 is for serving.
    pub fn flags<E>(&self, first: i32) -> Option<ByRows<1>> {
        let dropout = &self.args.problem.dropout;
        if !(PLANNED && size_of::<E>() == 2 && dropout.is_applied) {
            return None;
        }
        let task = Current::at(self.args.task_room).load();
        let Rows { heads, positions, .. } = Self { task, ..*self }.rows(0);
        Some(dropout.flags_by_rows(
            [0, 1].each(|row| dropout.index(task.origins, heads[row], positions[row] as i32, first)),
        ))
    }

    /// Whether the first strip fails to see some of the [`ROWS`] keys from `first` on.
    pub fn misses_any(&self, first: i32) -> bool {
        self.mask.hides_keys::<1>(self.least(), first)
    }

    /// Hides those of a strip's `scores` whose keys it does not see.
    pub fn hide<const W: usize>(&self, strip: usize, scores: &mut [[f32; W]; 1], first: i32) {
        self.mask.mask_keys(scores, self.rows(strip).positions, self.least(), first, HIDDEN);
    }
}
