//! The backward pass between its products: from scores to weights, and from their gradients back to the scores'.
//!
//! With `w = exp(scale s - lse)` and `dw = dy V^T`, the gradient of the scaled scores is `w (dw - mean)`. The mean
//! of `dw` under the weights is the dot product of `dy` and `y`.

use super::Half;
use super::operands::{Backward, Rows};
use super::sight::Sight;
use super::softmax::HIDDEN;
use crate::tile::PATCH_COLUMNS;
use crate::tile::strip::{self, Packed, Strip};
use core::f32::consts::LOG2_E;
use warpsmith_simt::float::{exp2_flushed_f32 as exp2, fma_f32};
use warpsmith_simt::{Global, Shared};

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

    /// Turns scores into weights.
    fn weigh<const N: usize>(&self, scores: &mut Strip<N>, binary_scale: f32) {
        for (index, four) in scores.as_flattened_mut().as_chunks_mut::<4>().0.iter_mut().enumerate() {
            let levels = self.levels(index);
            *four = core::array::from_fn(|i| exp2(fma_f32(four[i], binary_scale, levels[i])));
        }
    }

    /// The gradients of the scaled scores, given those of the `weights`.
    fn score_gradients<T: Half, const N: usize>(
        &self,
        weights: &Strip<N>,
        mut gradients: Strip<N>,
    ) -> Packed<N> {
        for (index, four) in gradients.as_flattened_mut().as_chunks_mut::<4>().0.iter_mut().enumerate() {
            let (means, weights) = (self.means(index), &weights.as_flattened()[4 * index..]);
            *four = core::array::from_fn(|i| weights[i] * (four[i] - means[i]));
        }
        strip::pack::<T, N>(&gradients)
    }
}

/// The statistics of a lane's two rows, where rows are queries.
pub(super) struct InRows {
    lse: [f32; 2],
    means: [f32; 2],
}

impl InRows {
    /// Starts loading the log-sum-exp.
    pub fn load(args: &Backward, rows: &Rows) -> Self {
        let lse = [0, 1].map(|row| args.lse.row(rows.at(row)).load_constant_if(rows.live[row], HIDDEN));
        Self { lse, means: [0.0; 2] }
    }

    /// Works out the means.
    pub fn with_means<T: Half, const P: usize>(self, dy: &Packed<P>, y: &Packed<P>, rows: &Rows) -> Self {
        let (dy, y, mut parts) = (strip::unpack::<T, P>(dy), strip::unpack::<T, P>(y), [0.0; 4]);
        for (i, (&dy, &y)) in dy.as_flattened().iter().zip(y.as_flattened()).enumerate() {
            parts[i % 4] = fma_f32(dy, y, parts[i % 4]);
        }
        let means = strip::across_lanes([parts[0] + parts[1], parts[2] + parts[3]], |a, b| a + b);
        Self { means: [0, 1].map(|row| if rows.live[row] { means[row] } else { 0.0 }), ..self }
    }

    /// Leaves them for the second pass.
    pub fn store(&self, args: &Backward, rows: &Rows, sight: &Sight) {
        for row in 0..2 {
            let from_end = rows.positions[row] as i32 - sight.queries;
            let at = args.statistics_at(rows.batch, rows.heads[row], from_end);
            at.store_if(strip::first_column() == 0, self.level(row));
            at.offset(PATCH_COLUMNS as usize).store_if(strip::first_column() == 0, self.means[row]);
        }
    }

    fn level(&self, row: usize) -> f32 {
        if self.lse[row] == HIDDEN { HIDDEN } else { self.lse[row] * -LOG2_E }
    }
}

impl ByQuery for InRows {
    fn levels(&self, _: usize) -> [f32; 4] {
        [0, 0, 1, 1].map(|row| self.level(row))
    }

    fn means(&self, _: usize) -> [f32; 4] {
        [0, 0, 1, 1].map(|row| self.means[row])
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
}

impl Backward {
    /// The level of the query that is so far `from_end` of its batch's length: -1 for the last.
    pub(super) fn statistics_at(&self, batch: u32, head: u32, from_end: i32) -> Global<f32> {
        let Statistics { start, places } = self.statistics;
        let place = if from_end < 0 { from_end + places as i32 } else { from_end } as u32;
        let head = (batch * self.problem.heads + head) as usize * places as usize;
        start.offset(2 * head + (2 * place - place % PATCH_COLUMNS) as usize)
    }
}
