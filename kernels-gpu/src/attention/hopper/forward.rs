//! The forward pass. A step's scores are issued together with the previous step's weighted values, so that the
//! softmax runs beside that product too.

use super::{Consumer, Loads, Mapped, ROWS, Rings, first_row, run, store};
use crate::attention::Half;
use crate::attention::dropout::{ByRows, Kept};
use crate::attention::mask::Sweep;
use crate::attention::operands::{Forward, Rows};
use crate::attention::order::Piece;
use crate::attention::problem::Task;
use crate::attention::softmax::{HIDDEN, Softmax};
use warpsmith_blocks::tile::strip::{self, Strip};
use warpsmith_blocks::tile::warpgroup::SLAB_ROWS;
use warpsmith_blocks::tile::{PATCH_COLUMNS, Panel, ROW_BYTES, Stage};
use warpsmith_simt::compact::Each;
use warpsmith_simt::tma::{self, TensorMap};
use warpsmith_simt::{thread, wgmma};

type Args = Mapped<Forward, 4>;

pub fn forward<T: Half, const P: usize, const S: usize, const DROPS: bool>(args: &Args) {
    let loads = Loads::forward(P, ROWS);
    run(
        &args.maps,
        &args.args.order,
        loads,
        |rings, piece| produce::<T, P, S>(args, rings, piece),
        |consumer, piece| {
            let (task, y) =
                (args.args.problem.task::<false>(piece, false), &tma::in_arguments(&args.maps)[3]);
            consume::<T, P, S, 2, false, DROPS>(&args.args, consumer, &task, y, |top| {
                [top, piece.head, piece.batch]
            });
        },
    );
}

fn produce<T: Half, const P: usize, const S: usize>(
    Mapped { maps, args }: &Args,
    [kept, swept]: &mut Rings,
    piece: Piece,
) {
    let ([q, k, v, _], tile) = (tma::in_arguments(maps), piece.rank_from_end * ROWS);
    let (start, filled) = kept.fill();
    Panel::<T, P, S>::new(start, ROWS).load(q, [tile, piece.head, piece.batch], filled);

    let sweep = args.problem.mask(piece.batch, true).keys_seen_by(tile..tile + ROWS, ROWS);
    let head = args.problem.group.div_rem(piece.head).0;
    let mut load = |tensor, step| {
        let (start, filled) = swept.fill();
        Panel::<T, P, S>::new(start, ROWS).load(
            tensor,
            [sweep.first(step) as u32, head, piece.batch],
            filled,
        );
    };
    for step in 0..sweep.steps + 1 {
        if step < sweep.steps {
            load(k, step);
        }
        if step > 0 {
            load(v, step - 1);
        }
    }
}

/// A step has `N` patches of keys. `place` gives the coordinates in `result` of the strip from some row on.
pub(super) fn consume<
    T: Half,
    const P: usize,
    const S: usize,
    const N: usize,
    const PLANNED: bool,
    const DROPS: bool,
>(
    args: &Forward,
    consumer: &mut Consumer,
    task: &Task,
    result: &TensorMap,
    place: impl Fn(u32) -> [u32; 3],
) {
    let (own_row, Consumer { rings: [kept, swept], ping_pong, .. }) = (first_row(consumer), &mut *consumer);
    let (problem, keys) = (&args.problem, N as u32 * PATCH_COLUMNS);
    let panel = |stage: Stage| Panel::<T, P, S>::new(stage.buffer(), keys);
    let (mask, tile) = (problem.mask_of::<PLANNED>(task.lengths).uniform(), task.tile * ROWS);
    let (seen, top) = (mask.keys_seen(tile..tile + ROWS), tile + own_row);
    let sweep = if PLANNED { Sweep::forwards(seen, keys) } else { Sweep::backwards(seen, keys) };
    let (mut softmax, mut y) = (Softmax::new(problem.binary_scale), [[0.0; _]; P]);
    let mut weigh = |scores: &mut Strip<N>, step| {
        softmax.weigh(scores, |scores| {
            if PLANNED && problem.scoring.is_applied {
                problem.scoring.cap(scores, false);
            }
            mask.mask_keys(scores, strip::rows(top), top, sweep.first(step), HIDDEN);
        })
    };
    let flags_of = |step| {
        let (dropout, first) = (&problem.dropout, sweep.first(step));
        let index = |query| dropout.index(task.origins, task.head, query as i32, first);
        if DROPS { dropout.flags_by_rows(strip::rows(top).each(index)) } else { ByRows::default() }
    };
    let round = |scores: &Strip<N>, flags: ByRows<N>| {
        let mut weights = strip::pack::<T, N>(scores);
        if DROPS {
            flags.kept().zero_dropped_pairs(&mut weights);
        }
        weights
    };

    let queries = kept.wait();
    if sweep.steps == 0 {
        kept.release(queries);
    } else {
        // The sums of the widest heads leave no registers for the queries, nor for descriptors ahead of the loop.
        let own = |row: u32| Panel::<T, P, S>::new(queries.buffer().offset(row * ROW_BYTES), ROWS);
        let held = (P <= 2).then(|| own(0).strip(own_row));
        let start_scores = |k| match &held {
            Some(q) => panel(k).start_dot::<N>(q),
            None => panel(k).start_dot_with(own(thread::opaque(own_row) / SLAB_ROWS * SLAB_ROWS)),
        };
        let (flags, k) = (flags_of(0), swept.wait());
        ping_pong.take();
        let mut scores = start_scores(k);
        ping_pong.pass();
        wgmma::finish(scores.as_flattened_mut());
        if held.is_some() {
            kept.release(queries);
        }
        swept.release(k);
        weigh(&mut scores, 0);
        let mut weights = round(&scores, flags);
        wgmma::pin(weights.as_flattened_mut());
        wgmma::pin(strip::leading::<P, S>(&mut y));

        for step in 1..sweep.steps {
            let (flags, k, v) = (flags_of(step), swept.wait(), swept.wait());
            ping_pong.take();
            let mut scores = start_scores(k);
            panel(v).start_weighing(&mut y, &weights);
            ping_pong.pass();
            wgmma::wait::<1>();
            wgmma::pin(scores.as_flattened_mut());
            swept.release(k);
            let factors = weigh(&mut scores, step);
            wgmma::pin(scores.as_flattened_mut());
            // ptxas would move the wait for the product above the exponentials, but not across this loop. A narrow
            // head's product is over by then, and its rescaling is best mixed in with them.
            if P > 1 {
                swept.look_ahead();
            }
            wgmma::finish(strip::leading::<P, S>(&mut y));
            swept.release(v);
            wgmma::pin(scores.as_flattened_mut());
            strip::update(&mut y, |sum, row, _| sum * factors[row]);
            weights = round(&scores, flags);
            wgmma::pin(weights.as_flattened_mut());
            wgmma::pin(strip::leading::<P, S>(&mut y));
        }
        if held.is_none() {
            kept.release(queries);
        }
        let v = swept.wait();
        panel(v).start_weighing(&mut y, &weights);
        wgmma::finish(strip::leading::<P, S>(&mut y));
        swept.release(v);
    }
    strip::trim::<P, S>(&mut y);
    if DROPS {
        args.scale_kept(y.as_flattened_mut());
    }
    let rows = Rows::new(task.origins[0], task.head, top, task.positions, |query| mask.sees(query));
    let lse = softmax.finish(&mut y, &rows);
    store::<T, P>(consumer, &y, result, place(top));
    args.store_lse(&rows, lse);
}
