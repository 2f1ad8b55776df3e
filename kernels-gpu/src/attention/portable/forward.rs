//! The forward pass. A tile's rows go through all the query heads of one key head, query after query. So in decoding
//! the keys are read once for the whole group.

use super::{
    NARROW, ROWS, THREADS, buffered, forward_shared_bytes, fresh_thread, pair, strip_top, wait_for_copies,
};
use crate::attention::Half;
use crate::attention::mask::{Mask, Sweep};
use crate::attention::operands::{Forward, Heads, Rows};
use crate::attention::problem::{NOWHERE, Task};
use crate::attention::scoring::Corner;
use crate::attention::softmax::{HIDDEN, Softmax};
use core::ops::Range;
use warpsmith_blocks::tile::Panel;
use warpsmith_blocks::tile::strip::{self, Packed, Strip};
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::{Shared, async_copy, thread};

/// The rows of a tile of keys that each thread has a part in.
const PASSES: usize = (ROWS / (THREADS / 8)) as usize;

/// The keys that a block sweeps over.
struct Keys<'a, const PLANNED: bool> {
    args: &'a Forward,
    task: Task,
    seen: Range<i32>,
    sweep: Sweep,
}

/// Where one step's keys lie.
struct Place {
    first: i32,
    /// In a planned kernel: the batch or page and the position of each of this thread's rows.
    rows: [[u32; 2]; PASSES],
}

impl<const PLANNED: bool> Keys<'_, PLANNED> {
    fn locate(&self, step: u32) -> Place {
        let first = self.sweep.first(step);
        if !PLANNED {
            return Place { first, rows: [[0; 2]; _] };
        }
        let keys: [_; PASSES] =
            from_fn(|pass| first + (fresh_thread() / 8 + pass as u32 * THREADS / 8) as i32);
        // The page of a key that is not seen may have been freed.
        let nearest = keys.each(|key| key.max(self.seen.start).min(self.seen.end - 1));
        let rows = self.args.problem.locate(&self.task, nearest.each(|key| key as u32));
        Place {
            first,
            rows: from_fn(|pass| {
                [if keys[pass] == nearest[pass] { rows[pass][0] } else { NOWHERE }, rows[pass][1]]
            }),
        }
    }

    fn copy<T: Half, const P: usize, const S: usize>(
        &self,
        panel: Panel<T, P, S>,
        tensor: &Heads,
        place: &Place,
    ) {
        let (Task { batch, head, lengths, .. }, width) = (self.task, self.args.problem.width);
        let threads = [fresh_thread(), THREADS];
        if !PLANNED {
            let matrix = tensor.row([batch, head, 0]);
            return panel.copy(matrix, tensor.strides[2], [lengths[1], width], place.first, threads);
        }
        panel.gather(width, threads, |pass| {
            let [batch, position] = place.rows[pass as usize];
            (tensor.row([batch, head, position]), batch != NOWHERE)
        });
    }
}

/// A warp's part of a tile of `M` times [`ROWS`]: one strip in each.
struct Strips<'a, const P: usize, const M: usize, const PLANNED: bool> {
    args: &'a Forward,
    task: Task,
    mask: Mask,
    top: u32,
    softmax: [Softmax; M],
    y: [Strip<P>; M],
}

impl<'a, const P: usize, const M: usize, const PLANNED: bool> Strips<'a, P, M, PLANNED> {
    fn new(args: &'a Forward, task: Task) -> (Self, Keys<'a, PLANNED>) {
        let (problem, top) = (&args.problem, task.tile * M as u32 * ROWS);
        let mask = problem.mask_of::<PLANNED>(task.lengths);
        let mask = if M > 1 { mask.uniform() } else { mask };
        let [first, last] = [top, top + M as u32 * ROWS - 1].each(|row| problem.group.div_rem(row).0);
        let seen = mask.keys_seen(first..last + 1);
        let sweep = match PLANNED {
            true => Sweep::forwards(seen.clone(), ROWS).interleaved_part(task.split, task.splits),
            false => Sweep::backwards(seen.clone(), ROWS).part(task.split, task.splits),
        };
        let keys = Keys { args, task, seen, sweep };
        let softmax = [Softmax::new(problem.binary_scale); M];
        (Self { args, task, mask, top: top + strip_top(), softmax, y: [[[0.0; _]; P]; M] }, keys)
    }

    fn rows(&self, strip: usize) -> Rows {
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

    fn least_query(&self) -> u32 {
        self.args.problem.group.div_rem(self.top).0
    }

    /// A warp with none only copies.
    fn has_queries(&self) -> bool {
        (self.least_query() as i32) < self.mask.queries
    }

    fn queries<T: Half, const S: usize>(&self, strip: usize) -> Packed<P> {
        let rows = self.rows(strip);
        self.args.q.load::<T, P, S>(&rows, rows.live, self.args.problem.width)
    }

    /// The weights of the keys from `first` on, with which the sums so far are brought into line.
    fn weigh<T: Half>(&mut self, mut scores: [Strip<1>; M], first: i32) -> [Packed<1>; M] {
        from_fn(|index| {
            let (mask, rows, least, scoring) =
                (self.mask, self.rows(index), self.least_query(), &self.args.problem.scoring);
            if PLANNED && scoring.is_applied {
                let (queries, keys) =
                    (rows.positions.each(|query| query as i32), [first + strip::first_column() as i32; 2]);
                let corner = Corner {
                    batch: self.task.batch,
                    heads: rows.heads,
                    queries,
                    keys,
                    columns_are_keys: true,
                };
                scoring.cap(&mut scores[index], false);
                scoring.add_bias::<T>(&mut scores[index], &corner, self.task.lengths);
            }
            let factors = self.softmax[index].weigh(&mut scores[index], |scores| {
                mask.mask_keys(scores, rows.positions, least, first, HIDDEN)
            });
            strip::update(&mut self.y[index], |sum, row, _| sum * factors[row]);
            strip::pack::<T, 1>(&scores[index])
        })
    }

    fn store<T: Half, const S: usize>(self, task: Task) {
        let strips = Self { softmax: self.softmax, y: self.y, ..Self::new(self.args, task).0 };
        (0..M).for_each(|strip| strips.store_strip::<T, S>(strip));
    }

    fn store_strip<T: Half, const S: usize>(&self, strip: usize) {
        let (args, rows, softmax, mut y) = (self.args, self.rows(strip), &self.softmax[strip], self.y[strip]);
        strip::trim::<P, S>(&mut y);
        if PLANNED {
            args.store_places(&self.task, &rows);
        }
        if self.task.splits > 1 {
            return args.store_partials(&self.task, &rows, softmax, &y);
        }
        args.store_lse(&rows, softmax.finish(&mut y, &rows));
        args.y.store::<T, P, S>(&rows, args.problem.width, &y);
    }
}

/// The task of a `block` of a launch that is not planned, with the keys in so many `splits`.
fn regular_task(args: &Forward, block: u32, splits: u32) -> Task {
    let task = args.problem.task::<false>(args.order.piece(block), thread::thread_idx_x() == 0);
    let first_partial = if splits > 1 { task.batch * task.positions * splits } else { 0 };
    Task { tile: task.tile / splits, split: task.tile % splits, splits, first_partial, ..task }
}

pub fn forward<T: Half, const P: usize, const S: usize>(args: &Forward) {
    let task = regular_task(args, thread::block_idx_x(), args.partials.splits);
    with_held_queries::<T, P, S, false>(args, || task);
}

/// Two strips halve a warp's loads of keys and values. The keys are not split.
pub fn tall_forward<T: Half, const P: usize, const S: usize>(args: &Forward) {
    with_shared_queries::<T, P, S, 2, false>(args, || {
        regular_task(args, thread::opaque(thread::block_idx_x()), 1)
    });
}

pub fn planned_forward<T: Half, const P: usize, const S: usize>(args: &Forward) {
    args.cut.for_each_task::<false>(&args.problem, forward_shared_bytes(P), |task| match P > NARROW {
        true => with_shared_queries::<T, P, S, 1, true>(args, || task.load()),
        false => with_held_queries::<T, P, S, true>(args, || task.load()),
    });
}

/// The `task` is asked for again at the end, as it would hold registers throughout.
fn with_held_queries<T: Half, const P: usize, const S: usize, const PLANNED: bool>(
    args: &Forward,
    task: impl Fn() -> Task,
) {
    let (mut strips, keys) = Strips::<P, 1, PLANNED>::new(args, task());
    let fill = |place, stage| {
        let [k, v] = pair::<T, P, S>(stage);
        keys.copy(k, &args.k, &place);
        keys.copy(v, &args.v, &place);
    };
    let q = strips.queries::<T, S>(0);
    buffered::<P, _>(
        keys.sweep.steps,
        |step| keys.locate(step),
        fill,
        |step, stage| {
            if strips.has_queries() {
                let [k, v] = pair::<T, P, S>(stage);
                let weights =
                    strips.weigh::<T>(k.dot(|index| [strip::slice(&q, index)]), keys.sweep.first(step));
                v.weigh(&mut strips.y, &weights);
            }
        },
    );
    strips.store::<T, S>(task());
}

/// For sums that leave no registers for the queries, which take the place of the second stage: the values are copied
/// while the keys are multiplied, and the next keys while the values are.
fn with_shared_queries<T: Half, const P: usize, const S: usize, const M: usize, const PLANNED: bool>(
    args: &Forward,
    task: impl Fn() -> Task,
) {
    let ((mut strips, keys), [k, v]) = (Strips::<P, M, PLANNED>::new(args, task()), pair::<T, P, S>(0));
    let start_copying = |panel, tensor, step| {
        if step < keys.sweep.steps {
            keys.copy(panel, tensor, &keys.locate(step));
        }
        async_copy::commit();
    };
    start_copying(k, &args.k, 0);

    let cells: Shared<[u32; 4]> = v.end().offset(thread::thread_idx_x());
    let cell = |strip: usize, slice: usize| cells.offset((strip * S + slice) as u32 * THREADS);
    let q: [_; M] = from_fn(|strip| strips.queries::<T, S>(strip));
    (0..M * S).for_each(|i| cell(i / S, i % S).store(strip::slice(&q[i / S], i % S)));

    for step in 0..keys.sweep.steps {
        wait_for_copies();
        start_copying(v, &args.v, step);
        let scores = k.dot(|index| from_fn(|strip| cell(strip, index).load()));
        wait_for_copies();
        start_copying(k, &args.k, step + 1);
        // The rows are worked out where they are needed, as no registers are left to keep them.
        strips.top = thread::opaque(strips.top);
        let weights = strips.weigh::<T>(scores, keys.sweep.first(step));
        v.weigh(&mut strips.y, &weights);
    }
    strips.store::<T, S>(task());
}
