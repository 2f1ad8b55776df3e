//! The two backward passes.

use super::{ROWS, copy_pair, double_buffered, pair, pair_bytes, strip_top, sweep_keys};
use crate::attention::Half;
use crate::attention::gradients::{ByQuery, InColumns, LogSumExps};
use crate::attention::headroom::Headroom;
use crate::attention::operands::{Backward, Heads, Rows, Target};
use core::array::from_mut;
use warpsmith_blocks::tile::strip::{self, Strip};
use warpsmith_simt::{Shared, async_copy, thread};

pub fn query_gradients<T: Half, const P: usize, const S: usize>(args: &Backward) {
    let (problem, piece) = (&args.problem, args.order.piece(thread::block_idx_x()));
    let mask = problem.mask(piece.batch, thread::thread_idx_x() == 0);
    let tile = piece.rank_from_end * ROWS;
    let top = tile + strip_top();
    let rows = Rows::new(piece.batch, piece.head, top, problem.queries, |query| mask.sees(query));
    let load = |tensor: &Heads| tensor.load::<T, P, S>(&rows, rows.live, problem.width);
    let (q, dy) = (load(&args.q), load(&args.dy));
    let statistics = LogSumExps::load(args, &rows).with_means::<T, P>(&dy, &load(&args.y), &rows);
    statistics.store(args, &rows, &mask);
    if !args.dq.heads.is_present() {
        return;
    }

    let (mut dq, mut headroom) = ([[0.0; _]; P], Headroom::<T>::new(problem.scale));
    let (head, size) =
        ([piece.batch, problem.group.div_rem(piece.head).0], [mask.keys as u32, problem.width]);
    let sweep = mask.keys_seen_by(tile..tile + ROWS, ROWS);
    sweep_keys::<T, P, S>(sweep, [&args.k, &args.v], head, size, |[k, v], first| {
        let [mut weights] = k.dot(|index| [strip::slice(&q, index)]);
        statistics.weigh(&mut weights, problem.binary_scale, mask.hides_keys::<1>(top, first), |weights| {
            mask.mask_keys(weights, rows.positions, top, first, 0.0)
        });
        let [gradients] = v.dot(|index| [strip::slice(&dy, index)]);
        let gradients = headroom.round::<1, P>(statistics.score_gradients(&weights, gradients), &mut dq);
        k.weigh(from_mut(&mut dq), &[gradients]);
    });
    args.dq.complete::<T, P, S>(&mut dq, headroom.scales(problem.scale), &rows, problem.width);
    args.dq.heads.store::<T, P, S>(&rows, problem.width, &dq);
}

pub fn key_gradients<T: Half, const P: usize, const S: usize>(args: &Backward) {
    const KEPT: u32 = 2;
    let (problem, piece) = (&args.problem, args.order.piece(thread::block_idx_x()));
    let mask = problem.mask(piece.batch, thread::thread_idx_x() == 0);
    let (tile, group, thread) = (piece.rank * ROWS, problem.group.divisor, thread::thread_idx_x());
    let sweep = mask.queries_seeing(tile, ROWS);
    if sweep.steps > 0 {
        let size = [mask.keys as u32, problem.width];
        copy_pair::<T, P, S>(KEPT, [&args.k, &args.v], [piece.batch, piece.head], size, tile as i32, thread);
    }
    let statistics = |stage| Shared::<u8>::base().offset(3 * pair_bytes(P) + stage * InColumns::bytes(ROWS));

    // Each tile of queries is visited once for each head of the group.
    let fill = |step, stage| {
        let (step, member) = problem.group.div_rem(step);
        let (head, first) = (piece.head * group + member, sweep.first(step));
        copy_pair::<T, P, S>(
            stage,
            [&args.q, &args.dy],
            [piece.batch, head],
            [mask.queries as u32, problem.width],
            first,
            thread,
        );
        let from = args.statistics_at(piece.batch, head, first - mask.queries);
        let (to, from) = (statistics(stage).cast().offset(thread), from.cast().offset(thread as usize));
        async_copy::copy_if(16 * thread < InColumns::bytes(ROWS), to, from, 16);
    };
    let ([k, v], [mut dk, mut dv]) = (pair::<T, P, S>(KEPT), [[[0.0; _]; P]; 2]);
    let mut headroom = Headroom::<T>::new(problem.scale);
    double_buffered(sweep.steps * group, fill, |step, stage| {
        let ([q, dy], statistics) = (pair::<T, P, S>(stage), InColumns(statistics(stage).cast()));
        let [mut weights] = q.dot(|index| [k.slice(strip_top(), index)]);
        let (top, first) = (tile + strip_top(), sweep.first(problem.group.div_rem(step).0));
        statistics.weigh(&mut weights, problem.binary_scale, mask.hides_queries(top, first), |weights| {
            mask.mask_queries(weights, top, first)
        });
        dy.weigh(from_mut(&mut dv), &[strip::pack::<T, 1>(&weights)]);
        let [gradients] = dy.dot(|index| [v.slice(strip_top(), index)]);
        let gradients = headroom.round::<1, P>(statistics.score_gradients(&weights, gradients), &mut dk);
        q.weigh(from_mut(&mut dk), &[gradients]);
    });

    let rows = Rows::new(piece.batch, piece.head, tile + strip_top(), problem.keys, |key| mask.has_key(key));
    let store = |target: &Target, sums: &mut Strip<P>, scales| {
        if target.heads.is_present() {
            target.complete::<T, P, S>(sums, scales, &rows, problem.width);
            target.heads.store::<T, P, S>(&rows, problem.width, sums);
        }
    };
    store(&args.dk, &mut dk, headroom.scales(problem.scale));
    store(&args.dv, &mut dv, [1.0; 2]);
}
