//! The backward pass between its products: from scores to weights, and from their gradients back to the scores'.
//!
//! With `w = exp(scale s - lse)` and `dw = dy V^T`, the gradient of the scaled scores is `w (dw - mean)`. The mean
//! of `dw` under the weights is the dot product of `dy` and `y`.

use super::mask::Mask;
use super::operands::{Backward, Rows};
use super::problem::Task;
use super::softmax::HIDDEN;
use super::{Dropout, Half};
use core::f32::consts::LOG2_E;
use warpsmith_blocks::tile::PATCH_COLUMNS;
use warpsmith_blocks::tile::strip::{self, Packed, Strip};
use warpsmith_simt::compact::Each;
use warpsmith_simt::float::{abs_f32, exp2_flushed_f32 as exp2, fma_f32, max_f32, min_f32};
use warpsmith_simt::integer::mul_wide;
use warpsmith_simt::{Global, Plain, Shared, warp};

/// Up to this size, the rounding of a level leaves no weight so far above 1 that 16 bits would show it.
const FINE_LEVEL: f32 = 512.0;
/// From this size on, it can halve or double a weight.
const COARSE_LEVEL: f32 = (1 << 21) as f32;

/// What the first pass leaves for the second: for every 64 queries, their levels and then their means. A *level* is
/// what is added to the scaled scores: minus the log-sum-exp to base 2, or -inf for a query that has no weights.
///
/// A head's last query has its last place, so each tile of a sweep is aligned. The rows past the length go round
/// to the start, where they stand for the padding.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Statistics {
    /// Two values for each place of each head of each batch.
    pub start: Global<f32>,
    /// The places of a head: the rows of the first pass's tiles.
    pub places: u32,
}

/// A number for each query, for the four elements that a lane has in the 8 columns with some index.
pub(super) trait ByQuery {
    fn levels(&self, index: usize) -> [f32; 4];
    fn means(&self, index: usize) -> [f32; 4];

    /// The size of the largest of some levels of so many `patches`. Between them, a warp's lanes see all.
    fn largest_level(&self, patches: u32) -> f32;

    /// Turns scores into weights, none of them above 1. If the strip `is_at_edge`, they then get its `mask`.
    fn weigh<const N: usize>(
        &self,
        scores: &mut Strip<N>,
        binary_scale: f32,
        is_at_edge: bool,
        mask: impl FnOnce(&mut Strip<N>),
    ) {
        let may_pass_one = self.largest_level(N as u32) > FINE_LEVEL;
        // One branch for all that is rare: each costs the pass about 1%.
        let is_rare = warp::any(may_pass_one | is_at_edge);
        for (index, four) in scores.as_flattened_mut().as_chunks_mut::<4>().0.iter_mut().enumerate() {
            let levels = self.levels(index);
            *four = warpsmith_simt::compact::from_fn(|i| exp2(fma_f32(four[i], binary_scale, levels[i])));
        }
        if is_rare {
            if warp::any(may_pass_one) {
                strip::update(scores, |weight, _, _| min_f32(weight, 1.0));
            }
            mask(scores);
        }
    }

    /// The gradients of the scaled scores, given those of the `weights`.
    fn score_gradients<const N: usize>(&self, weights: &Strip<N>, mut gradients: Strip<N>) -> Strip<N> {
        for (index, four) in gradients.as_flattened_mut().as_chunks_mut::<4>().0.iter_mut().enumerate() {
            let (means, weights) = (self.means(index), &weights.as_flattened()[4 * index..]);
            *four = warpsmith_simt::compact::from_fn(|i| weights[i] * (four[i] - means[i]));
        }
        gradients
    }
}

/// The log-sum-exps of a lane's two rows, which may still be on their way.
pub(super) struct LogSumExps([f32; 2]);

impl LogSumExps {
    pub fn load(args: &Backward, rows: &Rows) -> Self {
        Self([0, 1].each(|row| args.lse.row(rows.at(row)).load_if(rows.live[row], HIDDEN)))
    }

    /// Works out the means, and then the levels. Like the gradients that they are taken from, those lack the scale of `dropout`.
    pub fn with_means<T: Half, const P: usize>(
        self,
        [dy, y]: [&Packed<P>; 2],
        rows: &Rows,
        dropout: &Dropout,
    ) -> InRows {
        let (dy, y, mut parts) = (strip::unpack::<T, P>(dy), strip::unpack::<T, P>(y), [0.0; 4]);
        for (i, (&dy, &y)) in dy.as_flattened().iter().zip(y.as_flattened()).enumerate() {
            parts[i % 4] = fma_f32(dy, y, parts[i % 4]);
        }
        let means = strip::across_lanes([parts[0] + parts[1], parts[2] + parts[3]], |a, b| a + b);
        let means = [0, 1].each(|row| if rows.live[row] { means[row] * dropout.kept_share } else { 0.0 });
        InRows { levels: self.0.each(level), means }
    }
}

fn level(lse: f32) -> f32 {
    let level = lse * -LOG2_E;
    // A few ulp too high, a coarse level still gives the largest score a weight of 1, and the distant ones 0.
    let slack = if abs_f32(level) >= COARSE_LEVEL { abs_f32(level) / COARSE_LEVEL } else { 0.0 };
    if lse == HIDDEN { HIDDEN } else { level + slack }
}

/// The statistics of a lane's two rows, where rows are queries.
pub(super) struct InRows {
    levels: [f32; 2],
    means: [f32; 2],
}

impl InRows {
    /// Leaves them for the second pass, as [`Statistics::at`] finds them.
    pub fn store(&self, statistics: Statistics, matrix: u32, rows: &Rows, mask: &Mask) {
        for row in 0..2 {
            let from_end = rows.positions[row] as i32 - mask.queries;
            let at = statistics.at(matrix, from_end);
            at.store_if(strip::first_column() == 0, self.levels[row]);
            at.offset(PATCH_COLUMNS as usize).store_if(strip::first_column() == 0, self.means[row]);
        }
    }
}

impl ByQuery for InRows {
    fn levels(&self, _: usize) -> [f32; 4] {
        [0, 0, 1, 1].each(|row| self.levels[row])
    }

    fn means(&self, _: usize) -> [f32; 4] {
        [0, 0, 1, 1].each(|row| self.means[row])
    }

    fn largest_level(&self, _: u32) -> f32 {
        max_f32(abs_f32(self.levels[0]), abs_f32(self.levels[1]))
    }
}

/// A tile's [`Statistics`] in shared memory, where columns are queries.
pub(super) struct InColumns(pub Shared<f32>);

impl InColumns {
    /// The size of the statistics of so many `queries`.
    pub const fn bytes(queries: u32) -> u32 {
        2 * queries * size_of::<f32>() as u32
    }

    fn load(&self, index: usize, offset: u32) -> [f32; 4] {
        let at = self
            .0
            .offset(strip::first_column())
            .offset(index as u32 / 8 * 2 * PATCH_COLUMNS + index as u32 % 8 * 8);
        let [left, right] = at.offset(offset).cast::<[f32; 2]>().load();
        [left, right, left, right]
    }
}

impl ByQuery for InColumns {
    fn levels(&self, index: usize) -> [f32; 4] {
        self.load(index, 0)
    }

    fn means(&self, index: usize) -> [f32; 4] {
        self.load(index, PATCH_COLUMNS)
    }

    fn largest_level(&self, patches: u32) -> f32 {
        let own = self.0.cast::<[f32; 2]>().offset(warp::lane_id_x());
        let larger = |[a, b]: [f32; 2]| max_f32(abs_f32(a), abs_f32(b));
        let of_patch = |patch| larger(own.offset(patch * PATCH_COLUMNS).load());
        (1..patches).map(of_patch).fold(of_patch(0), max_f32)
    }
}

impl Statistics {
    /// The level of the query that is so far `from_end` of its length, -1 for the last, in this `matrix` of all the
    /// batches' heads.
    pub(super) fn at(self, matrix: u32, from_end: i32) -> Global<f32> {
        let place = if from_end < 0 { from_end + self.places as i32 } else { from_end } as u32;
        let first: usize = mul_wide(matrix, self.places).cast();
        self.start.offset(2 * first + (2 * place - place % PATCH_COLUMNS) as usize)
    }
}

impl Backward {
    /// Where a task's sequence has its statistics, and the matrix of one `head`. A planned one has only the places for
    /// its length.
    pub(super) fn statistics_of<const PLANNED: bool>(&self, task: &Task, head: u32) -> (Statistics, u32) {
        if !PLANNED {
            return (self.statistics, task.batch * self.problem.heads + head);
        }
        let first = match self.problem.queries.offsets.is_present() {
            // Each sequence before it has rounded its places up by less than a tile.
            true => (task.origins[0] / PATCH_COLUMNS + task.batch) as usize * PATCH_COLUMNS as usize,
            false => task.batch as usize * self.statistics.places as usize,
        };
        let start = self.statistics.start.offset(2 * first * self.problem.heads as usize);
        (Statistics { start, places: task.lengths[0].next_multiple_of(PATCH_COLUMNS) }, head)
    }
}
