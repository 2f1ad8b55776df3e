//! Joining the results of blocks that each saw a part of the keys.

use super::Half;
use super::operands::{Forward, Rows};
use super::problem::Task;
use super::softmax::{HIDDEN, Softmax, conclude, origin};
use warpsmith_blocks::block;
use warpsmith_blocks::divisor::ShortDivisor;
use warpsmith_blocks::tile::strip;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::float::{exp2_flushed_f32 as exp2, fma_f32, max_f32};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Arch, Bounds, Global, thread};

/// A block has so many warps.
pub const WARPS: u32 = 4;
/// Each has so many columns of one head of one query at a time.
pub const COLUMNS: u32 = 4 * WARP_SIZE;
/// The launch bounds.
pub const BOUNDS: Bounds = Bounds::new(Arch::Sm80, WARPS * WARP_SIZE, 4);
/// The partial sums that a lane loads at once.
const BATCH: u32 = 16;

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
    /// The queries. They are numbered through the batches.
    pub queries: u32,
    /// How far apart that puts the batches: 1 if the queries are packed.
    pub per_batch: ShortDivisor,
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

    /// Says where a planned task's sequence leaves the splits of `rows`.
    pub(super) fn store_places(&self, task: &Task, rows: &Rows) {
        let is_first = !self.partials.places.is_null() && task.split == 0 && strip::first_column() == 0;
        for row in 0..2 {
            let query =
                rows.batch as usize * self.partials.per_batch.divisor as usize + rows.positions[row] as usize;
            let place = [task.first_partial + rows.positions[row] * task.splits, task.splits];
            self.partials
                .places
                .offset(query)
                .store_if(is_first && rows.exist[row] && rows.heads[row] == 0, place);
        }
    }

    /// Leaves one split's part of `rows`, from the column `left` on.
    pub(super) fn store_partials(
        &self,
        task: &Task,
        rows: &Rows,
        softmax: &Softmax,
        left: u32,
        sums: &[f32],
    ) {
        let (width, totals) = (self.problem.width, softmax.totals());
        let index = |row: usize| task.first_partial + rows.positions[row] * task.splits + task.split;
        let starts = [0, 1].each(|row| self.partial(index(row), rows.heads[row]).settled());
        for (i, &pair) in sums.as_chunks::<2>().0.iter().enumerate() {
            let (row, column) = strip::place(2 * i);
            let at = starts[row].offset((left + strip::first_column()) as usize).offset(column as usize);
            at.cast().store_if(
                rows.exist[row] && left + column < width,
                if rows.live[row] { pair } else { [0.0; 2] },
            );
        }
        for row in 0..2 {
            let state = if rows.live[row] { [softmax.max[row], totals[row]] } else { [HIDDEN, 0.0] };
            starts[row]
                .offset(width as usize)
                .cast()
                .store_if(rows.exist[row] && left + strip::first_column() == 0, state);
        }
    }
}

/// Among many queries few may be split, so a block's lanes each look at one: they are the grid's x apart. The blocks
/// along y share the heads.
pub(super) fn combine<T: Half>(args: &Forward) {
    block::make_way();
    let (Partials { places, splits, queries, per_batch, .. }, problem) = (args.partials, &args.problem);
    let query = thread::block_idx_x() + warp::lane_id_x() * thread::grid_dim_x();
    let place =
        places.offset(query as usize).load_if(!places.is_null() && query < queries, [query * splits, splits]);
    let (mut pending, parts_log2) =
        (warp::ballot(query < queries && place[1] > 1), u32::from(problem.width > COLUMNS));
    while pending != 0 {
        let [query, first, splits] = warp::shuffle([query, place[0], place[1]], pending.ilog2());
        let (batch, position) = per_batch.div_rem(query);
        let mut index = thread::block_idx_y() * WARPS + thread::thread_idx_x() / WARP_SIZE;
        while index < problem.heads << parts_log2 {
            let column = (index & parts_log2) * COLUMNS + 4 * warp::lane_id_x();
            combine_columns::<T>(args, [batch, index >> parts_log2, position], column, [first, splits]);
            index += thread::grid_dim_y() * WARPS;
        }
        pending ^= 1 << pending.ilog2();
    }
}

/// Its time is that of fetching its instructions, so each split's factor is worked out by one lane.
fn combine_columns<T: Half>(
    args: &Forward,
    at @ [_, head, _]: [u32; 3],
    column: u32,
    [first, splits]: [u32; 2],
) {
    let (problem, own) = (&args.problem, warp::lane_id_x() % BATCH);
    let (stride, has_columns) =
        (problem.heads as usize * Partials::len(problem.width as usize), column < problem.width);
    let (mut sums, mut max, mut total, mut done) = ([0.0; 4], HIDDEN, 0.0, 0);
    while done < splits {
        let (start, left) = (args.partial(first + done, head), splits - done);
        let state = start.offset(own as usize * stride + problem.width as usize).cast();
        let [own_max, own_total] = state.load_if(own < left, [HIDDEN, 0.0]);
        let (mut next, wanted) = (start.offset(column as usize), if has_columns { left } else { 0 });
        let parts: [[f32; 4]; BATCH as usize] = from_fn(|i| {
            let part = next.cast().load_if((i as u32) < wanted, [0.0; 4]);
            next = next.offset(stride).settled();
            part
        });
        let earlier = max;
        max = max_f32(max, over_batch(own_max, max_f32));
        let [factor, own_factor] = [earlier, own_max].each(|part_max| exp2(part_max - origin(max)));
        sums = sums.each(|sum| sum * factor);
        total = fma_f32(total, factor, over_batch(own_total * own_factor, |a, b| a + b));
        for (lane, part) in (0..).zip(&parts) {
            let factor = warp::shuffle(own_factor, lane);
            sums = from_fn(|i| fma_f32(part[i], factor, sums[i]));
        }
        done += BATCH;
    }
    let (factor, lse) = conclude(max, total);
    let y = args.y.row::<T>(at).offset(column as usize);
    y.cast().store_if(has_columns, T::round(sums.each(|sum| sum * factor)));
    args.lse.row(at).store_if(args.lse.is_present() && column == 0, lse);
}

/// The `value`s of a batch's lanes, combined in a fixed order.
fn over_batch(value: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    (0..BATCH.ilog2()).fold(value, |all, bit| combine(all, warp::shuffle_xor(all, 1 << bit)))
}
