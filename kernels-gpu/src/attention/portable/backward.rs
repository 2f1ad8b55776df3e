//! The two backward passes.
//!
//! The sums of the widest heads fill the registers, and their stage the shared memory. So what a pass keeps is loaded
//! again in each step, and `dk` and `dv` have a sweep each.

use super::{
    NARROW, ROWS, buffered, copy_pair, fresh_thread, key_pass_pairs, key_pass_shared_bytes, pair, pair_bytes,
    query_pass_shared_bytes, strip_top,
};
use crate::attention::Half;
use crate::attention::dropout::{Dropout, Kept};
use crate::attention::gradients::{ByQuery, InColumns, LogSumExps};
use crate::attention::headroom::Headroom;
use crate::attention::operands::{Backward, Heads, Rows, Target};
use crate::attention::plan::Current;
use crate::attention::problem::Task;
use crate::attention::scoring::Corner;
use core::array::from_mut;
use warpsmith_blocks::tile::strip::{self, Strip};
use warpsmith_simt::compact::Each;
use warpsmith_simt::{Shared, async_copy, thread};

pub fn query_gradients<T: Half, const P: usize, const S: usize, const PLANNED: bool>(args: &Backward) {
    if PLANNED {
        let pass = |task: Current| query_pass::<T, P, S, true>(args, || task.load());
        return args.cut.for_each_task::<false>(&args.problem, query_pass_shared_bytes(P), pass);
    }
    let task = regular_task::<false>(args);
    query_pass::<T, P, S, false>(args, || task);
}

pub fn key_gradients<T: Half, const P: usize, const S: usize, const PLANNED: bool>(args: &Backward) {
    if !PLANNED {
        let task = regular_task::<true>(args);
        return key_pass::<T, P, S, false>(args, || task, [true; 2]);
    }
    args.cut.for_each_task::<true>(&args.problem, key_pass_shared_bytes(P), |task| {
        let pass = |wanted| key_pass::<T, P, S, true>(args, || task.load(), wanted);
        if P <= NARROW {
            // Under a cap the two need different weights.
            let sweeps = if args.problem.scoring.cap == 0.0 { 1 } else { 2 };
            return (0..thread::opaque(sweeps)).for_each(|sweep| {
                pass([sweep == 0, sweep + 1 == sweeps]);
                thread::sync_threads();
            });
        }
        if args.dk.heads.is_present() {
            pass([true, false]);
        }
        if args.dv.heads.is_present() {
            pass([false, true]);
        }
    });
}

fn regular_task<const KEYS: bool>(args: &Backward) -> Task {
    args.problem
        .task::<KEYS>(args.order.piece(thread::opaque(thread::block_idx_x())), thread::thread_idx_x() == 0)
}

/// Caps and biases the scores of a planned task, if they need it.
fn score<T: Half>(
    args: &Backward,
    task: impl Fn() -> Task,
    scores: &mut Strip<1>,
    corner: impl Fn(&Task) -> Corner,
    with_slope: bool,
) {
    let scoring = &args.problem.scoring;
    if scoring.is_applied {
        scoring.cap(scores, with_slope);
        let task = task();
        scoring.add_bias::<T>(&mut scores[0], &corner(&task), task.lengths);
    }
}

/// What `step` gives, if a planned task has dropout.
fn if_dropping<const PLANNED: bool, X: Default>(args: &Backward, step: impl FnOnce(&Dropout) -> X) -> X {
    if PLANNED && args.problem.dropout.is_applied { step(&args.problem.dropout) } else { X::default() }
}

fn query_pass<T: Half, const P: usize, const S: usize, const PLANNED: bool>(
    args: &Backward,
    current: impl Fn() -> Task,
) {
    let task = &current();
    let (problem, tile) = (&args.problem, task.tile * ROWS);
    let (mask, top) = (problem.mask_of::<PLANNED>(task.lengths), tile + strip_top());
    let rows_of =
        |task: &Task| Rows::new(task.origins[0], task.head, top, task.positions, |query| mask.sees(query));
    let rows = rows_of(task);
    let load = |tensor: &Heads| tensor.load::<T, P, S>(&rows, rows.live, problem.width);
    let (q, dy) = ((P <= NARROW).then(|| load(&args.q)), load(&args.dy));
    let statistics =
        LogSumExps::load(args, &rows).with_means::<T, P>([&dy, &load(&args.y)], &rows, &problem.dropout);
    if !PLANNED || tile < task.lengths[0] {
        let (all, matrix) = args.statistics_of::<PLANNED>(task, task.head);
        statistics.store(all, matrix, &rows, &mask);
    }
    if !args.dq.heads.is_present() {
        return;
    }

    let (mut dq, mut headroom) = ([[0.0; _]; P], Headroom::<T>::new(problem.scale));
    let sweep = mask.keys_seen_by(tile..tile + ROWS, ROWS);
    let fill = |step, stage| {
        let task = current();
        let (head, size) =
            ([task.origins[1], problem.group.div_rem(task.head).0], [task.lengths[1], problem.width]);
        copy_pair::<T, P, S>(stage, [&args.k, &args.v], head, size, sweep.first(step), fresh_thread());
    };
    buffered::<P>(sweep.steps, fill, |step, stage| {
        let ([k, v], first) = (pair::<T, P, S>(stage), sweep.first(step));
        let flags = if_dropping::<PLANNED, _>(args, |dropout| {
            let task = current();
            dropout.flags_by_rows::<1>(
                strip::rows(top).each(|row| dropout.index(task.origins, task.head, row as i32, first)),
            )
        });
        let rows_again = rows_of(&current());
        let again =
            |tensor: &Heads, index| [tensor.slice::<T>(&rows_again, index, thread::opaque(problem.width))];
        let [mut weights] =
            k.dot(|index| q.map_or_else(|| again(&args.q, index), |q| [strip::slice(&q, index)]));
        if PLANNED {
            let (queries, keys) =
                (rows.positions.each(|query| query as i32), [first + strip::first_column() as i32; 2]);
            let corner = |task: &Task| Corner {
                batch: task.batch,
                heads: [task.head; 2],
                queries,
                keys,
                columns_are_keys: true,
            };
            score::<T>(args, &current, &mut weights, corner, true);
        }
        statistics.weigh(&mut weights, problem.binary_scale, mask.hides_keys::<1>(top, first), |weights| {
            mask.mask_keys(weights, rows.positions, top, first, 0.0)
        });
        let [mut gradients] =
            v.dot(|index| if P > NARROW { again(&args.dy, index) } else { [strip::slice(&dy, index)] });
        if_dropping::<PLANNED, _>(args, |_| flags.kept().zero_dropped(&mut gradients));
        let gradients = headroom.round::<1, P>(statistics.score_gradients(&weights, gradients), &mut dq);
        k.weigh(from_mut(&mut dq), &[gradients]);
    });
    let rows = rows_of(&current());
    args.dq.complete::<T, P, S>(&mut dq, headroom.scales(problem.scale), &rows, problem.width);
    args.dq.heads.store::<T, P, S>(&rows, problem.width, &dq);
}

/// It sums those of `dk` and `dv` that are `wanted`.
fn key_pass<T: Half, const P: usize, const S: usize, const PLANNED: bool>(
    args: &Backward,
    current: impl Fn() -> Task,
    wanted: [bool; 2],
) {
    const KEPT: u32 = 2;
    let task = &current();
    let (problem, tile, thread) = (&args.problem, task.tile * ROWS, thread::thread_idx_x());
    let (mask, group, top) =
        (problem.mask_of::<PLANNED>(task.lengths), problem.group.divisor, tile + strip_top());
    let sweep = mask.queries_seeing(tile..tile + ROWS, ROWS);
    if P <= NARROW && sweep.steps > 0 {
        let (head, size) = ([task.origins[1], task.head], [task.lengths[1], problem.width]);
        copy_pair::<T, P, S>(KEPT, [&args.k, &args.v], head, size, tile as i32, thread);
    }
    let rows_of = |task: Task| {
        let top = task.tile * ROWS + strip_top();
        Rows::new(task.origins[1], task.head, top, task.positions, |key| key < task.lengths[1])
    };
    let kept = |which: usize, index| match P > NARROW {
        true => {
            [[&args.k, &args.v][which].slice::<T>(&rows_of(current()), index, thread::opaque(problem.width))]
        }
        false => [pair::<T, P, S>(KEPT)[which].slice(strip_top(), index)],
    };
    let statistics = |stage| {
        Shared::<u8>::base().offset(key_pass_pairs(P) * pair_bytes(P) + stage * InColumns::bytes(ROWS))
    };

    // Each tile of queries is visited once for each head of the group.
    let head_of = |task: &Task, step| task.head * group + problem.group.div_rem(step).1;
    let first_of = |step| sweep.first(problem.group.div_rem(step).0);
    let fill = |step, stage| {
        let (task, thread) = (&current(), if PLANNED || S == 8 { fresh_thread() } else { thread });
        let (head, first) = (head_of(task, step), first_of(step));
        let size = [task.lengths[0], problem.width];
        copy_pair::<T, P, S>(stage, [&args.q, &args.dy], [task.origins[0], head], size, first, thread);
        let (all, matrix) = args.statistics_of::<PLANNED>(task, head);
        let from = all.at(matrix, first - mask.queries);
        let (to, from) = (statistics(stage).cast().offset(thread), from.cast().offset(thread as usize));
        async_copy::copy_if(16 * thread < InColumns::bytes(ROWS), to, from, 16);
    };
    let ([mut dk, mut dv], mut headroom) = ([[[0.0; _]; P]; 2], Headroom::<T>::new(problem.scale));
    buffered::<P>(sweep.steps * group, fill, |step, stage| {
        let ([q, dy], statistics, first) =
            (pair::<T, P, S>(stage), InColumns(statistics(stage).cast()), first_of(step));
        let flags = if_dropping::<PLANNED, _>(args, |dropout| {
            let task = &current();
            dropout.flags_by_columns::<1>(|column| {
                dropout.index(task.origins, head_of(task, step), first + column as i32, top as i32)
            })
        });
        let [mut weights] = q.dot(|index| kept(0, index));
        if PLANNED {
            let (queries, keys) =
                ([first + strip::first_column() as i32; 2], strip::rows(top).each(|key| key as i32));
            let corner = |task: &Task| Corner {
                batch: task.batch,
                heads: [head_of(task, step); 2],
                queries,
                keys,
                columns_are_keys: false,
            };
            score::<T>(args, &current, &mut weights, corner, wanted[0]);
        }
        statistics.weigh(
            &mut weights,
            problem.binary_scale,
            mask.hides_queries::<1>(top, first),
            |weights| mask.mask_queries(weights, top, first),
        );
        if wanted[1] {
            let mut rounded = strip::pack::<T, 1>(&weights);
            if_dropping::<PLANNED, _>(args, |_| flags.kept().zero_dropped_pairs(&mut rounded));
            dy.weigh(from_mut(&mut dv), &[rounded]);
        }
        if wanted[0] {
            let [mut gradients] = dy.dot(|index| kept(1, index));
            if_dropping::<PLANNED, _>(args, |_| flags.kept().zero_dropped(&mut gradients));
            let gradients = headroom.round::<1, P>(statistics.score_gradients(&weights, gradients), &mut dk);
            q.weigh(from_mut(&mut dk), &[gradients]);
        }
    });

    // The sweep has no registers to keep the task.
    let rows = rows_of(if PLANNED { current() } else { regular_task::<true>(args) });
    let store = |is_wanted: bool, target: &Target, sums: &mut Strip<P>, scales| {
        if is_wanted && target.heads.is_present() {
            target.complete::<T, P, S>(sums, scales, &rows, problem.width);
            target.heads.store::<T, P, S>(&rows, problem.width, sums);
        }
    };
    store(wanted[0], &args.dk, &mut dk, headroom.scales(problem.scale));
    store(wanted[1], &args.dv, &mut dv, [if PLANNED { problem.dropout.scale } else { 1.0 }; 2]);
}
