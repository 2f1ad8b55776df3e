//! The second backward pass, which is the first one transposed: rows are keys, and columns queries. Its two sums
//! leave no registers for the keys and values, which stay in shared memory.

use super::{Consumer, Loads, Mapped, ROWS, Rings, first_row, run, store};
use crate::attention::Half;
use crate::attention::dropout::{ByColumns, Kept};
use crate::attention::gradients::{ByQuery, InColumns};
use crate::attention::headroom::Headroom;
use crate::attention::operands::{Backward, Rows, Target};
use crate::attention::order::Piece;
use warpsmith_blocks::tile::specialized::PingPong;
use warpsmith_blocks::tile::strip::{self, Packed, Strip};
use warpsmith_blocks::tile::warpgroup::SLAB_ROWS;
use warpsmith_blocks::tile::{PATCH_COLUMNS, Panel, ROW_BYTES, Stage};
use warpsmith_simt::{thread, tma, wgmma};

type Args = Mapped<Backward, 6>;

/// A step has `N` patches of queries, of one head of the group.
pub fn gradients<T: Half, const P: usize, const S: usize, const N: usize, const DROPS: bool>(args: &Args) {
    run(
        &args.maps,
        &args.args.order,
        Loads::backward(P, 2, true),
        |rings, piece| produce::<T, P, S, N>(args, rings, piece),
        |consumer, piece| consume::<T, P, S, N, DROPS>(args, consumer, piece),
    );
}

fn produce<T: Half, const P: usize, const S: usize, const N: usize>(
    Mapped { maps, args }: &Args,
    [kept, swept]: &mut Rings,
    piece: Piece,
) {
    let (maps, tile, queries) = (tma::in_arguments(maps), piece.rank * ROWS, N as u32 * PATCH_COLUMNS);
    let (start, filled) = kept.fill();
    for (panel, tensor) in Panel::<T, P, S>::several::<2>(start, ROWS).iter().zip(maps) {
        panel.load(tensor, [tile, piece.head, piece.batch], filled);
    }
    let (mask, group) = (args.problem.mask(piece.batch, true), &args.problem.group);
    let sweep = mask.queries_seeing(tile..tile + ROWS, queries);
    for step in 0..sweep.steps * group.divisor {
        let (step, member) = group.div_rem(step);
        let (head, first) = (piece.head * group.divisor + member, sweep.first(step));
        let (start, filled) = swept.fill();
        let panels = Panel::<T, P, S>::several::<2>(start, queries);
        for (panel, tensor) in panels.iter().zip(&maps[2..]) {
            panel.load(tensor, [first as u32, head, piece.batch], filled);
        }
        // A producer has no register for the batch's offset, were that worked out ahead of the loop.
        let matrix = thread::opaque(piece.batch) * args.problem.heads + head;
        let statistics = args.statistics.at(matrix, first - mask.queries);
        tma::load_bytes(statistics, panels[1].end(), InColumns::bytes(queries), filled);
    }
}

fn consume<T: Half, const P: usize, const S: usize, const N: usize, const DROPS: bool>(
    Mapped { maps, args }: &Args,
    consumer: &mut Consumer,
    piece: Piece,
) {
    let (own_row, Consumer { rings: [kept, swept], ping_pong, .. }) = (first_row(consumer), &mut *consumer);
    let (problem, queries) = (&args.problem, N as u32 * PATCH_COLUMNS);
    let panels = |stage: Stage| Panel::<T, P, S>::several::<2>(stage.buffer(), queries);
    let (mask, tile) = (problem.mask(piece.batch, false).uniform(), piece.rank * ROWS);
    let (sweep, top) = (mask.queries_seeing(tile..tile + ROWS, queries), tile + own_row);
    let (steps, slab) = (sweep.steps * problem.group.divisor, own_row / SLAB_ROWS * SLAB_ROWS);

    let keys = kept.wait();
    // Descriptors that were worked out ahead of the loop would take more registers than there are.
    let own = |index: usize| {
        Panel::<T, P, S>::several::<2>(keys.buffer().offset(thread::opaque(slab) * ROW_BYTES), ROWS)[index]
    };
    let flags_of = |member, first| {
        let (head, dropout) = (piece.head * problem.group.divisor + member, &problem.dropout);
        let index = |column| dropout.index([piece.batch; 2], head, first + column as i32, top as i32);
        if DROPS { dropout.flags_by_columns(index) } else { ByColumns::default() }
    };
    // The rest of a step, once its scores are under way. It gives the weights, and the scores' gradients.
    let differentiate = |mut weights: Strip<N>, flags: ByColumns<N>, stage, first, ping_pong: &PingPong| {
        let [_, dy] = panels(stage);
        let (mut gradients, statistics) = (dy.start_dot_with(own(1)), InColumns(dy.end()));
        ping_pong.pass();
        wgmma::wait::<1>();
        wgmma::pin(weights.as_flattened_mut());
        statistics.weigh(
            &mut weights,
            problem.binary_scale,
            mask.hides_queries::<N>(top, first),
            |weights| mask.mask_queries(weights, top, first),
        );
        wgmma::pin(weights.as_flattened_mut());
        wgmma::finish(gradients.as_flattened_mut());
        let mut rounded = strip::pack::<T, N>(&weights);
        if DROPS {
            let kept = flags.kept();
            kept.zero_dropped_pairs(&mut rounded);
            kept.zero_dropped(&mut gradients);
        }
        (rounded, statistics.score_gradients(&weights, gradients))
    };
    let start_summing = |[dk, dv]: &mut [Strip<P>; 2], [weights, gradients]: &[Packed<N>; 2], stage| {
        let [q, dy] = panels(stage);
        dy.start_weighing(dv, weights);
        q.start_weighing(dk, gradients);
    };

    let (mut sums, mut headroom) = ([[[0.0; _]; P]; 2], Headroom::<T>::new(problem.scale));
    if steps == 0 {
        kept.release(keys);
    } else {
        let (mut stage, mut factors) = (keys, [[[0; _]; N]; 2]);
        sums.iter_mut().for_each(|sums| wgmma::pin(strip::leading::<P, S>(sums)));
        for step in 0..steps {
            let (place, member) = problem.group.div_rem(step);
            let first = sweep.first(place);
            // A first step of its own would make the driver take half as long again to compile the kernel.
            let (flags, next, follows) = (flags_of(member, first), swept.wait(), thread::opaque(step) > 0);
            ping_pong.take();
            if follows {
                start_summing(&mut sums, &factors, stage);
            }
            let scores = panels(next)[0].start_dot_with(own(0));
            // The next product needs the registers of the old factors.
            wgmma::wait::<1>();
            if follows {
                swept.release(stage);
            }
            let (mut weights, unrounded) = differentiate(scores, flags, next, first, ping_pong);
            wgmma::pin(weights.as_flattened_mut());
            (stage, factors) =
                (next, [weights, headroom.round_between_products::<N, P, S>(unrounded, &mut sums[0])]);
        }
        kept.release(keys);
        start_summing(&mut sums, &factors, stage);
        wgmma::wait::<0>();
        sums.iter_mut().for_each(|sums| wgmma::pin(strip::leading::<P, S>(sums)));
        swept.release(stage);
    }

    let rows = Rows::new(piece.batch, piece.head, top, problem.keys.positions, |key| mask.has_key(key));
    let ([.., dk, dv], [dk_sums, dv_sums]) = (tma::in_arguments(maps), &mut sums);
    let mut finish = |target: &Target, tensor, sums: &mut Strip<P>, scales| {
        if target.heads.is_present() {
            target.complete::<T, P, S>(sums, scales, &rows, problem.width);
            store::<T, P>(consumer, sums, tensor, [top, piece.head, piece.batch]);
        }
    };
    finish(&args.dk, dk, dk_sums, headroom.scales(problem.scale));
    finish(&args.dv, dv, dv_sums, [if DROPS { problem.dropout.scale } else { 1.0 }; 2]);
}
