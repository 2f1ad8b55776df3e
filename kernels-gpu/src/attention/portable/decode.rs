//! The forward pass for a tile with one strip of rows. One warp would take twice as long over it as memory does.
//!
//! So each warp has a quarter of the keys for the scores, and a quarter of the columns for the weighted values. In between
//! they swap their largest scores and their weights. All sums have the order that they have in one warp, and so the same bits.

use super::queries::Queries;
use super::{ROWS, THREADS, pair_of, strip_top};
use crate::attention::Half;
use crate::attention::operands::{Forward, Rows};
use crate::attention::problem::Task;
use crate::attention::softmax::Softmax;
use warpsmith_blocks::tile::strip::{self, Slices, Strip};
use warpsmith_blocks::tile::{PATCH_ROWS, Panel};
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::float::max_f32;
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Plain, thread};

const WARPS: usize = (THREADS / WARP_SIZE) as usize;

pub(super) fn suits(args: &Forward, task: &Task) -> bool {
    let problem = &args.problem;
    task.positions * problem.group.divisor <= task.tile * ROWS + PATCH_ROWS && !problem.dropout.is_applied
}

/// The head fills its `P` patches, so a warp has `P` slices of the result.
pub(super) fn attend<T: Half, E: Plain, const P: usize, const S: usize>(args: &Forward, task: Task) {
    let ((queries, keys), warp) = (Queries::<true>::new::<P>(args, task, 1, 0), strip_top() / PATCH_ROWS);
    let (mut softmax, mut y) = (Softmax::new(args.problem.binary_scale), [[0.0; _]; P]);
    keys.for_each_step::<T, E, S>(
        || queries.start_loading::<T, E, P>(),
        |q, step, stage| {
            let ([k, v], first) = (pair_of::<T, E, P, S>(stage), keys.sweep.first(step) + strip_top() as i32);
            let mut scores = k.dot_slice(warp, q);
            queries.adjust::<T, _>(0, &mut scores, first);
            let join = |own: [f32; 2]| {
                let all = swap(k, 0, [own]);
                [0, 1].each(|row| {
                    all[1..].iter().fold(all[0][0][row], |max, [theirs]| max_f32(max, theirs[row]))
                })
            };
            // Mostly that is one branch in place of two.
            let hide = |scores: &mut Slices<1>| {
                if queries.misses_any(keys.sweep.first(step)) {
                    queries.hide(0, scores, first);
                }
            };
            let factors = softmax.exponentiate(&mut scores, hide, join);
            let weights: Strip<1> = swap(k, 2, scores.cast::<[[f32; 4]; 2]>()).cast();
            softmax.add(&weights, factors);
            strip::update(&mut y, |sum, row, _| sum * factors[row]);
            v.weigh_slices(warp * P as u32, &mut y, &strip::pack::<T, 1>(&weights));
        },
    );

    args.settle::<E>(y.as_flattened_mut());
    let (rows, left) = (queries.rows(0), strip_top() * P as u32);
    if warp == 0 {
        args.store_places(&task, &rows);
    }
    if task.splits > 1 {
        return args.store_partials(&task, &rows, &softmax, left, y.as_flattened());
    }
    let lse = softmax.finish(&mut y, &rows);
    if warp == 0 {
        args.store_lse(&rows, lse);
    }
    store::<T, P>(args, &rows, left, &y);
}

/// What this lane has in each warp. A warp leaves its `own` among its `keys`, which it is done with, from this `slot` on.
fn swap<T: Half, E: Plain, const P: usize, const S: usize, X: Plain, const N: usize>(
    keys: Panel<T, P, S, E>,
    slot: u32,
    own: [X; N],
) -> [[X; N]; WARPS] {
    let at = |top: u32, i: usize| {
        keys.rows_from::<X>(top).offset((slot + i as u32) * WARP_SIZE + warp::lane_id_x())
    };
    warp::sync_warp();
    (0..N).for_each(|i| at(strip_top(), i).store(own[i]));
    thread::sync_threads();
    from_fn(|warp| from_fn(|i| at(warp as u32 * PATCH_ROWS, i).load()))
}

fn store<T: Half, const P: usize>(args: &Forward, rows: &Rows, left: u32, y: &Slices<P>) {
    let starts = [0, 1]
        .each(|row| args.y.row::<T>(rows.at(row)).offset((left + strip::first_column()) as usize).settled());
    for (i, &pair) in y.as_flattened().as_chunks::<2>().0.iter().enumerate() {
        let (row, column) = strip::place(2 * i);
        let exists = rows.exist[row] && left + column < args.problem.width;
        starts[row].offset(column as usize).cast().store_if(exists, T::round(pair));
    }
}
