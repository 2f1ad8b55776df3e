//! The forward pass, with a strip or two of queries for each warp.

use super::keys::Keys;
use super::queries::Queries;
use super::{NARROW, THREADS, decode, pair_of, strip_top, wait_for_copies};
use crate::attention::Half;
use crate::attention::dropout::Kept;
use crate::attention::operands::Forward;
use crate::attention::problem::Task;
use crate::attention::softmax::Softmax;
use warpsmith_blocks::tile::strip::{self, Packed, Strip};
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::{Plain, Shared, async_copy, thread};

/// A warp's part of a tile of `M` times [`ROWS`](super::ROWS): one strip in each.
struct Strips<'a, const P: usize, const M: usize, const PLANNED: bool> {
    queries: Queries<'a, PLANNED>,
    softmax: [Softmax; M],
    y: [Strip<P>; M],
}

impl<'a, const P: usize, const M: usize, const PLANNED: bool> Strips<'a, P, M, PLANNED> {
    fn new(args: &'a Forward, task: Task) -> (Self, Keys<'a, P, PLANNED>) {
        let (queries, keys) = Queries::new(args, task, M as u32, strip_top());
        let softmax = [Softmax::new(args.problem.binary_scale); M];
        (Self { queries, softmax, y: [[[0.0; _]; P]; M] }, keys)
    }

    /// The weights of the keys from `first` on, with which the sums so far are brought into line.
    fn weigh<T: Half, E>(&mut self, mut scores: [Strip<1>; M], first: i32) -> [Packed<1>; M] {
        from_fn(|index| {
            self.queries.adjust::<T, _>(index, &mut scores[index], first);
            let factors = self.softmax[index]
                .weigh(&mut scores[index], |scores| self.queries.hide(index, scores, first));
            strip::update(&mut self.y[index], |sum, row, _| sum * factors[row]);
            let mut weights = strip::pack::<T, 1>(&scores[index]);
            if let Some(flags) = self.queries.flags::<E>(first) {
                flags.kept().zero_dropped_pairs(&mut weights);
            }
            weights
        })
    }

    fn store<T: Half, E, const S: usize>(mut self, task: Task) {
        let (args, sums) = (self.queries.args, self.y.as_flattened_mut().as_flattened_mut());
        args.settle::<E>(sums);
        if PLANNED && size_of::<E>() == 2 {
            args.scale_kept(sums);
        }
        let strips = Self { softmax: self.softmax, y: self.y, ..Self::new(args, task).0 };
        (0..M).for_each(|strip| strips.store_strip::<T, S>(strip));
    }

    fn store_strip<T: Half, const S: usize>(&self, strip: usize) {
        let Queries { args, task, .. } = &self.queries;
        let (rows, softmax, mut y) = (self.queries.rows(strip), &self.softmax[strip], self.y[strip]);
        strip::trim::<P, S>(&mut y);
        if PLANNED {
            args.store_places(task, &rows);
        }
        if task.splits > 1 {
            return args.store_partials(task, &rows, softmax, 0, y.as_flattened());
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
    with_held_queries::<T, T, P, S, false>(args, || task);
}

/// Two strips halve a warp's loads of keys and values. The keys are not split.
pub fn tall_forward<T: Half, const P: usize, const S: usize>(args: &Forward) {
    with_shared_queries::<T, T, P, S, 2, false>(args, || {
        regular_task(args, thread::opaque(thread::block_idx_x()), 1)
    });
}

/// Ready offsets, lengths and pages are looked at while the previous kernel runs. Keys and values are of `E`.
pub fn planned_forward<T: Half, E: Plain, const P: usize, const S: usize>(args: &Forward) {
    if !(args.cut.list.is_null() && args.problem.is_ready()) {
        thread::wait_for_previous_kernel();
    }
    args.cut.for_each_task::<false>(&args.problem, args.task_room, |task| match P > NARROW {
        true => with_shared_queries::<T, E, P, S, 1, true>(args, || task.load()),
        false if decode::suits(args, &task.load()) => decode::attend::<T, E, P, S>(args, task.load()),
        false => with_held_queries::<T, E, P, S, true>(args, || task.load()),
    });
    thread::wait_for_previous_kernel();
}

/// The `task` is asked for again at the end, as it would hold registers throughout.
fn with_held_queries<T: Half, E: Plain, const P: usize, const S: usize, const PLANNED: bool>(
    args: &Forward,
    task: impl Fn() -> Task,
) {
    let (mut strips, keys) = Strips::<P, 1, PLANNED>::new(args, task());
    let queries = strips.queries;
    let load = || if PLANNED { queries.start_loading::<T, E, P>() } else { queries.load::<T, P, S>(0) };
    keys.for_each_step::<T, E, S>(load, |q, step, stage| {
        // A warp with no queries only copies.
        if queries.exist() {
            let [k, v] = pair_of::<T, E, P, S>(stage);
            let weights =
                strips.weigh::<T, E>(k.dot(|index| [strip::slice(q, index)]), keys.sweep.first(step));
            v.weigh(&mut strips.y, &weights);
        }
    });
    strips.store::<T, E, S>(task());
}

/// For sums that leave no registers for the queries, which take the place of the second stage: the values are copied
/// while the keys are multiplied, and the next keys while the values are.
fn with_shared_queries<
    T: Half,
    E: Plain,
    const P: usize,
    const S: usize,
    const M: usize,
    const PLANNED: bool,
>(
    args: &Forward,
    task: impl Fn() -> Task,
) {
    let ((mut strips, keys), [k, v]) = (Strips::<P, M, PLANNED>::new(args, task()), pair_of::<T, E, P, S>(0));
    let start_copying = |panels, step| {
        if step < keys.sweep.steps {
            keys.copy(step, panels);
        }
        async_copy::commit();
    };
    keys.look_up::<E>(0);
    if PLANNED {
        thread::wait_for_previous_kernel();
    }
    start_copying([Some(k), None], 0);

    let cells: Shared<[u32; 4]> = v.end().offset(thread::thread_idx_x());
    let cell = |strip: usize, slice: usize| cells.offset((strip * S + slice) as u32 * THREADS);
    let q: [_; M] = from_fn(|strip| match size_of::<E>() {
        1 => strips.queries.start_loading::<T, E, P>(),
        _ => strips.queries.load::<T, P, S>(strip),
    });
    (0..M * S).for_each(|i| cell(i / S, i % S).store(strip::slice(&q[i / S], i % S)));

    for step in 0..keys.sweep.steps {
        wait_for_copies();
        start_copying([None, Some(v)], step);
        let scores = k.dot(|index| from_fn(|strip| cell(strip, index).load()));
        wait_for_copies();
        keys.look_up::<E>(step + 1);
        start_copying([Some(k), None], step + 1);
        // The rows are worked out where they are needed, as no registers are left to keep them.
        strips.queries.top = thread::opaque(strips.queries.top);
        let weights = strips.weigh::<T, E>(scores, keys.sweep.first(step));
        v.weigh(&mut strips.y, &weights);
    }
    strips.store::<T, E, S>(task());
}
