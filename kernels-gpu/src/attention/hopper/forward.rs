//! The forward pass. A step's scores are issued together with the previous step's weighted values, so that the
//! softmax runs beside that product too.

use super::{Consumer, Loads, Mapped, ROWS, Rings, first_row, panel_bytes, run, store};
use crate::attention::Half;
use crate::attention::operands::{Forward, Rows};
use crate::attention::order::Piece;
use crate::attention::softmax::{HIDDEN, Softmax};
use warpsmith_blocks::tile::strip::{self, Strip};
use warpsmith_blocks::tile::{Panel, Stage};
use warpsmith_simt::{tma, wgmma};

type Args = Mapped<Forward, 4>;

pub fn forward<T: Half, const P: usize, const S: usize>(args: &Args) {
    let loads = Loads { patches: P, kept: 1, stage_bytes: panel_bytes(ROWS, P) };
    run(
        &args.maps,
        &args.args.order,
        loads,
        |rings, piece| produce::<T, P, S>(args, rings, piece),
        |consumer, piece| consume::<T, P, S>(args, consumer, piece),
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

fn consume<T: Half, const P: usize, const S: usize>(
    Mapped { maps, args }: &Args,
    consumer: &mut Consumer,
    piece: Piece,
) {
    let (own_row, Consumer { rings: [kept, swept], ping_pong, .. }) = (first_row(consumer), &mut *consumer);
    let panel = |stage: Stage| Panel::<T, P, S>::new(stage.buffer(), ROWS);
    let (mask, tile) = (args.problem.mask(piece.batch, false).uniform(), piece.rank_from_end * ROWS);
    let (sweep, top) = (mask.keys_seen_by(tile..tile + ROWS, ROWS), tile + own_row);
    let (mut softmax, mut y) = (Softmax::new(args.problem.binary_scale), [[0.0; _]; P]);
    let mut weigh = |scores: &mut Strip<2>, step| {
        softmax
            .weigh(scores, |scores| mask.mask_keys(scores, strip::rows(top), top, sweep.first(step), HIDDEN))
    };

    let queries = kept.wait();
    if sweep.steps == 0 {
        kept.release(queries);
    } else {
        let (q, k) = (panel(queries).strip(own_row), swept.wait());
        ping_pong.take();
        let mut scores = panel(k).start_dot(&q);
        ping_pong.pass();
        wgmma::finish(scores.as_flattened_mut());
        kept.release(queries);
        swept.release(k);
        weigh(&mut scores, 0);
        let mut weights = strip::pack::<T, 2>(&scores);
        wgmma::pin(weights.as_flattened_mut());
        wgmma::pin(strip::leading::<P, S>(&mut y));

        for step in 1..sweep.steps {
            let (k, v) = (swept.wait(), swept.wait());
            ping_pong.take();
            let mut scores = panel(k).start_dot(&q);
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
            weights = strip::pack::<T, 2>(&scores);
            wgmma::pin(weights.as_flattened_mut());
            wgmma::pin(strip::leading::<P, S>(&mut y));
        }
        let v = swept.wait();
        panel(v).start_weighing(&mut y, &weights);
        wgmma::finish(strip::leading::<P, S>(&mut y));
        swept.release(v);
    }
    strip::trim::<P, S>(&mut y);
    let rows = Rows::new(piece.batch, piece.head, top, args.problem.queries, |query| mask.sees(query));
    let lse = softmax.finish(&mut y, &rows);
    store::<T, P>(consumer, &y, &tma::in_arguments(maps)[3], &piece, top);
    args.store_lse(&rows, lse);
}
