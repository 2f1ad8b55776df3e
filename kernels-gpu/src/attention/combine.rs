//! Joining the results of blocks that each saw a part of the keys.

use super::Half;
use super::operands::{Forward, Rows};
use super::problem::Task;
use super::softmax::{HIDDEN, Softmax, conclude, origin};
use warpsmith_blocks::tile::strip::{self, Strip};
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::float::{exp2_flushed_f32 as exp2, fma_f32, max_f32};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Arch, Bounds, Global, thread};

/// A block has so many warps.
pub const WARPS: u32 = 4;
/// Each has so many columns of one head of one query at a time.
pub const COLUMNS: u32 = 4 * WARP_SIZE;
/// The launch bounds.
pub const BOUNDS: Bounds = Bounds::new(Arch::Sm80, WARPS * WARP_SIZE, 1);
/// The partial sums that a lane loads at once.
const BATCH: usize = 16;

/// What the splits leave, by query, split and head.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Partials {
    /// Null if nothing is split.
    pub start: Global<f32>,
    /// For each query of a planned launch: the index of its first split, and how many it has. With one, it is done.
    pub places: Global<[u32; 2]>,
    /// How many every query has otherwise.
    pub splits: u32,
}

impl Partials {
    /// The values for one head: its weighted sums, its largest score, its total, and padding.
    pub const fn len(width: usize) -> usize {
        width + 4
    }
}

impl Forward {
    fn partial(&self, index: u32, head: u32) -> Global<f32> {
        let row = index as usize * self.problem.heads as usize + head as usize;
        self.partials.start.offset(row * Partials::len(self.problem.width as usize))
    }

    /// Queries are numbered through the batches, which are so many apart.
    fn queries_a_batch(&self) -> u32 {
        if self.problem.queries.offsets.is_present() { 1 } else { self.problem.queries.positions }
    }

    /// Says where a planned task's sequence leaves the splits of `rows`.
    pub(super) fn store_places(&self, task: &Task, rows: &Rows) {
        let is_first = !self.partials.places.is_null() && task.split == 0 && strip::first_column() == 0;
        for row in 0..2 {
            let query = rows.batch as usize * self.queries_a_batch() as usize + rows.positions[row] as usize;
            let place = [task.first_partial + rows.positions[row] * task.splits, task.splits];
            self.partials
                .places
                .offset(query)
                .store_if(is_first && rows.exist[row] && rows.heads[row] == 0, place);
        }
    }

    /// Leaves one split's part of `rows`.
    pub(super) fn store_partials<const P: usize>(
        &self,
        task: &Task,
        rows: &Rows,
        softmax: &Softmax,
        sums: &Strip<P>,
    ) {
        let (width, totals) = (self.problem.width, softmax.totals());
        let index = |row: usize| task.first_partial + rows.positions[row] * task.splits + task.split;
        let starts = [0, 1].each(|row| self.partial(index(row), rows.heads[row]).settled());
        for (i, &pair) in sums.as_flattened().as_chunks::<2>().0.iter().enumerate() {
            let (row, column) = strip::place(2 * i);
            let at = starts[row].offset(strip::first_column() as usize).offset(column as usize);
            at.cast()
                .store_if(rows.exist[row] && column < width, if rows.live[row] { pair } else { [0.0; 2] });
        }
        for row in 0..2 {
            let state = if rows.live[row] { [softmax.max[row], totals[row]] } else { [HIDDEN, 0.0] };
            starts[row]
                .offset(width as usize)
                .cast()
                .store_if(rows.exist[row] && strip::first_column() == 0, state);
        }
    }
}

/// The grid's x is the query, and the blocks along y share its heads.
pub(super) fn combine<T: Half>(args: &Forward) {
    let (Partials { places, splits, .. }, query) = (args.partials, thread::block_idx_x());
    let place = places.offset(query as usize).load_if(!places.is_null(), [query * splits, splits]);
    let (parts, mut index) = (
        args.problem.width.div_ceil(COLUMNS),
        thread::block_idx_y() * WARPS + thread::thread_idx_x() / WARP_SIZE,
    );
    while place[1] > 1 && index < args.problem.heads * parts {
        let at = [query / args.queries_a_batch(), index / parts, query % args.queries_a_batch()];
        combine_columns::<T>(args, at, index % parts * COLUMNS + 4 * warp::lane_id_x(), place);
        index += thread::grid_dim_y() * WARPS;
    }
}

fn combine_columns<T: Half>(
    args: &Forward,
    at @ [_, head, _]: [u32; 3],
    column: u32,
    [first, splits]: [u32; 2],
) {
    let problem = &args.problem;
    let (mut sums, mut max, mut total, has_columns) = ([0.0; 4], HIDDEN, 0.0, column < problem.width);
    for batch in (0..splits).step_by(BATCH) {
        let parts: [([f32; 2], [f32; 4]); BATCH] = from_fn(|i| {
            let (part, exists) = (args.partial(first + batch + i as u32, head), batch + (i as u32) < splits);
            let state = part.offset(problem.width as usize).cast().load_if(exists, [HIDDEN, 0.0]);
            (state, part.offset(column as usize).cast().load_if(exists && has_columns, [0.0; 4]))
        });
        let earlier = max;
        max = parts.iter().fold(max, |max, ([part_max, _], _)| max_f32(max, *part_max));
        let factor = exp2(earlier - origin(max));
        (sums, total) = (sums.each(|sum| sum * factor), total * factor);
        for ([part_max, part_total], part) in &parts {
            let factor = exp2(part_max - origin(max));
            sums = from_fn(|i| fma_f32(part[i], factor, sums[i]));
            total = fma_f32(*part_total, factor, total);
        }
    }
    let (factor, lse) = conclude(max, total);
    let y = args.y.row::<T>(at).offset(column as usize);
    y.cast().store_if(has_columns, T::round(sums.each(|sum| sum * factor)));
    args.lse.row(at).store_if(args.lse.is_present() && column == 0, lse);
}
