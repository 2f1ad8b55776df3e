//! The first backward pass. A turn has the previous step's part of `dq`, the scores, and the weights' gradients,
//! whose product runs while the scores become weights.

use super::{Consumer, Loads, Mapped, ROWS, Rings, first_row, run, store};
use crate::attention::Half;
use crate::attention::dropout::{ByRows, Kept};
use crate::attention::gradients::{ByQuery, LogSumExps};
use crate::attention::headroom::Headroom;
use crate::attention::mask::{Mask, Sweep};
use crate::attention::operands::{Backward, Rows};
use crate::attention::order::Piece;
use warpsmith_blocks::tile::specialized::PingPong;
use warpsmith_blocks::tile::strip::{self, Strip};
use warpsmith_blocks::tile::{PATCH_COLUMNS, Panel, Stage};
use warpsmith_simt::compact::Each;
use warpsmith_simt::{thread, tma, wgmma};

type Args = Mapped<Backward, 6>;

/// The log-sum-exps in a line of the cache.
const LSE_A_LINE: u32 = 32;

/// A step has `N` patches of keys.
pub fn gradients<T: Half, const P: usize, const S: usize, const N: usize, const DROPS: bool>(args: &Args) {
    run(
        &args.maps,
        &args.args.order,
        Loads::backward(P, 3, false),
        |rings, piece| produce::<T, P, S, N>(args, rings, piece),
        |consumer, piece| consume::<T, P, S, N, DROPS>(args, consumer, piece),
    );
}

/// With no `dq` to compute, the pass only leaves the statistics.
fn sweep(args: &Backward, mask: &Mask, tile: u32, keys: u32) -> Sweep {
    mask.keys_seen_by(tile..tile + ROWS, keys).only_if(args.dq.heads.is_present())
}

fn produce<T: Half, const P: usize, const S: usize, const N: usize>(
    Mapped { maps, args }: &Args,
    [kept, swept]: &mut Rings,
    piece: Piece,
) {
    let (maps, tile, keys) = (tma::in_arguments(maps), piece.rank_from_end * ROWS, N as u32 * PATCH_COLUMNS);
    let (start, filled) = kept.fill();
    for (panel, tensor) in Panel::<T, P, S>::several::<3>(start, ROWS).iter().zip(maps) {
        panel.load(tensor, [tile, piece.head, piece.batch], filled);
    }
    // The consumers load these themselves, and can do little until they arrive.
    for query in (0..ROWS / LSE_A_LINE).map(|line| tile + line * LSE_A_LINE) {
        args.lse
            .row::<f32>([piece.batch, piece.head, query])
            .prefetch_if(query < args.problem.queries.positions);
    }
    let sweep = sweep(args, &args.problem.mask(piece.batch, true), tile, keys);
    let head = args.problem.group.div_rem(piece.head).0;
    for step in 0..sweep.steps {
        let (start, filled) = swept.fill();
        for (panel, tensor) in Panel::<T, P, S>::several::<2>(start, keys).iter().zip(&maps[3..]) {
            panel.load(tensor, [sweep.first(step) as u32, head, piece.batch], filled);
        }
    }
}

fn consume<T: Half, const P: usize, const S: usize, const N: usize, const DROPS: bool>(
    Mapped { maps, args }: &Args,
    consumer: &mut Consumer,
    piece: Piece,
) {
    let (own_row, Consumer { rings: [kept, swept], ping_pong, .. }) = (first_row(consumer), &mut *consumer);
    let (problem, keys) = (&args.problem, N as u32 * PATCH_COLUMNS);
    let panels = |stage: Stage| Panel::<T, P, S>::several::<2>(stage.buffer(), keys);
    let (mask, tile) = (problem.mask(piece.batch, false).uniform(), piece.rank_from_end * ROWS);
    let (sweep, top) = (sweep(args, &mask, tile, keys), tile + own_row);
    let rows = Rows::new(piece.batch, piece.head, top, problem.queries.positions, |query| mask.sees(query));

    let (lse, queries) = (LogSumExps::load(args, &rows), kept.wait());
    let [q, dy, y] =
        Panel::<T, P, S>::several::<3>(queries.buffer(), ROWS).each(|panel| panel.strip(own_row));
    let statistics = lse.with_means::<T, P>([&dy, &y], &rows, &problem.dropout);
    let flags_of = |step| {
        let (dropout, first) = (&problem.dropout, sweep.first(step));
        let index = |query| dropout.index([piece.batch; 2], piece.head, query as i32, first);
        if DROPS { dropout.flags_by_rows(strip::rows(top).each(index)) } else { ByRows::default() }
    };
    // The rest of a step, once its scores are under way.
    let score_gradients = |mut weights: Strip<N>, flags: ByRows<N>, stage, step, ping_pong: &PingPong| {
        let mut gradients = panels(stage)[1].start_dot(&dy);
        ping_pong.pass();
        wgmma::wait::<1>();
        wgmma::pin(weights.as_flattened_mut());
        let first = sweep.first(step);
        statistics.weigh(&mut weights, problem.binary_scale, mask.hides_keys::<N>(top, first), |weights| {
            mask.mask_keys(weights, strip::rows(top), top, first, 0.0)
        });
        wgmma::pin(weights.as_flattened_mut());
        wgmma::finish(gradients.as_flattened_mut());
        if DROPS {
            flags.kept().zero_dropped(&mut gradients);
        }
        statistics.score_gradients(&weights, gradients)
    };

    let (mut dq, mut headroom) = ([[0.0; _]; P], Headroom::<T>::new(problem.scale));
    if sweep.steps == 0 {
        kept.release(queries);
    } else {
        let (mut stage, mut gradients) = (queries, [[0; _]; N]);
        wgmma::pin(strip::leading::<P, S>(&mut dq));
        for step in 0..sweep.steps {
            // A first step of its own would make the driver take half as long again to compile the kernel.
            let (flags, next, follows) = (flags_of(step), swept.wait(), thread::opaque(step) > 0);
            ping_pong.take();
            if follows {
                panels(stage)[0].start_weighing(&mut dq, &gradients);
            }
            let scores = panels(next)[0].start_dot(&q);
            // The next product needs the registers of the old gradients.
            wgmma::wait::<1>();
            if follows {
                swept.release(stage);
            }
            let unrounded = score_gradients(scores, flags, next, step, ping_pong);
            (stage, gradients) = (next, headroom.round_between_products::<N, P, S>(unrounded, &mut dq));
            if !follows {
                kept.release(queries);
            }
        }
        panels(stage)[0].start_weighing(&mut dq, &gradients);
        wgmma::finish(strip::leading::<P, S>(&mut dq));
        swept.release(stage);
    }
    if args.dq.heads.is_present() {
        args.dq.complete::<T, P, S>(&mut dq, headroom.scales(problem.scale), &rows, problem.width);
        store::<T, P>(consumer, &dq, &tma::in_arguments(maps)[5], [top, piece.head, piece.batch]);
    }
    statistics.store(args.statistics, piece.batch * problem.heads + piece.head, &rows, &mask);
}
