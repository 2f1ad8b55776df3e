//! Joining the results of blocks that each saw a part of the keys.

use super::Half;
use super::operands::{Forward, Rows};
use super::softmax::{HIDDEN, Softmax, conclude, origin};
use warpsmith_blocks::tile::strip::{self, Strip};
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::float::{exp2_flushed_f32 as exp2, fma_f32, max_f32};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Arch, Bounds, Global, thread};

/// A block has a warp for each of so many queries.
pub const QUERIES: u32 = 4;
/// The launch bounds.
pub const BOUNDS: Bounds = Bounds::new(Arch::Sm80, QUERIES * WARP_SIZE, 1);
/// The partial sums that a lane loads at once.
const BATCH: usize = 8;

/// The values that one split leaves for one query: its weighted sums, its largest score, its total, and padding.
pub const fn partial_len(width: usize) -> usize {
    width + 4
}

impl Forward {
    fn partial(&self, [batch, head, query]: [u32; 3], split: u32) -> Global<f32> {
        let row =
            (batch * self.problem.heads + head) as usize * self.problem.queries as usize + query as usize;
        self.partials
            .offset((row * self.splits as usize + split as usize) * partial_len(self.problem.width as usize))
    }

    /// Leaves one split's part of `rows`.
    pub(super) fn store_partials<const P: usize>(
        &self,
        rows: &Rows,
        split: u32,
        softmax: &Softmax,
        sums: &Strip<P>,
    ) {
        let (width, totals) = (self.problem.width, softmax.totals());
        let starts = [0, 1].each(|row| self.partial(rows.at(row), split).settled());
        for (i, pair) in sums.as_flattened().as_chunks::<2>().0.iter().enumerate() {
            let (row, column) = strip::place(2 * i);
            let at = starts[row].offset(strip::first_column() as usize).offset(column as usize);
            at.cast().store_if(rows.exist[row] && column < width, *pair);
        }
        for row in 0..2 {
            let is_mine = rows.exist[row] && strip::first_column() == 0;
            starts[row].offset(width as usize).cast().store_if(is_mine, [softmax.max[row], totals[row]]);
        }
    }
}

pub(super) fn combine<T: Half>(args: &Forward) {
    let (problem, lane) = (&args.problem, warp::lane_id_x());
    let index = thread::block_idx_x() * QUERIES + thread::thread_idx_x() / WARP_SIZE;
    let (head, query) = (index / problem.queries, index % problem.queries);
    let at @ [batch, ..] = [head / problem.heads, head % problem.heads, query];
    if batch >= problem.batches {
        return;
    }
    let live = problem.mask(batch, false).sees(query);
    let splits = if live { args.splits } else { 0 };
    let state = |split: u32| {
        let state = args.partial(at, split).offset(problem.width as usize).cast::<[f32; 2]>();
        state.load_if(split < splits, [HIDDEN, 0.0])
    };
    let own =
        (0..splits.div_ceil(WARP_SIZE)).fold(HIDDEN, |max, i| max_f32(max, state(i * WARP_SIZE + lane)[0]));
    let max = (0..WARP_SIZE.ilog2()).fold(own, |max, bit| max_f32(max, warp::shuffle_xor(max, 1 << bit)));

    let (column, has_columns) = (4 * lane as usize, 4 * lane < problem.width);
    let (mut sums, mut total) = ([0.0; 4], 0.0);
    for first in (0..splits).step_by(BATCH) {
        let parts: [([f32; 2], [f32; 4]); BATCH] = from_fn(|i| {
            let split = first + i as u32;
            let sums = args.partial(at, split).offset(column).cast();
            (state(split), sums.load_if(has_columns && split < splits, [0.0; 4]))
        });
        for ([part_max, part_total], part) in &parts {
            let factor = exp2(part_max - origin(max));
            sums = from_fn(|i| fma_f32(part[i], factor, sums[i]));
            total = fma_f32(*part_total, factor, total);
        }
    }
    let (factor, lse) = conclude(max, total);
    args.y.row::<T>(at).offset(column).cast().store_if(has_columns, T::round(sums.each(|sum| sum * factor)));
    args.lse.row(at).store_if(args.lse.is_present() && lane == 0, lse);
}
