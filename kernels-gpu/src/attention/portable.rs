//! The passes on any GPU: a block for each tile, whose threads both copy the other side and multiply by it.

use super::Half;
use super::gradients::{ByQuery, InColumns, LogSumExps};
use super::headroom::Headroom;
use super::mask::Sweep;
use super::operands::{Backward, Forward, Heads, Rows, Target};
use super::softmax::{HIDDEN, Softmax};
use warpsmith_blocks::tile::strip::{self, Strip};
use warpsmith_blocks::tile::{PATCH_ROWS, Panel, ROW_BYTES};
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Arch, Bounds, Shared, async_copy, thread};

/// The rows of every tile.
pub const ROWS: u32 = 64;
/// A warp for each strip.
pub const THREADS: u32 = ROWS / PATCH_ROWS * WARP_SIZE;

pub(super) const fn bounds(blocks_per_sm: u32) -> Bounds {
    Bounds::new(Arch::Sm80, THREADS, blocks_per_sm)
}

/// Shared memory for a pass that sweeps over keys: two stages.
pub const fn shared_bytes(patches: usize) -> u32 {
    2 * pair_bytes(patches)
}

/// Shared memory for the pass that sweeps over queries: two stages, the keys and values, and each stage's statistics.
pub const fn key_pass_shared_bytes(patches: usize) -> u32 {
    3 * pair_bytes(patches) + 2 * InColumns::bytes(ROWS)
}

const fn pair_bytes(patches: usize) -> u32 {
    2 * patches as u32 * ROWS * ROW_BYTES
}

/// The pair of panels with this `index`.
fn pair<T: Half, const P: usize, const S: usize>(index: u32) -> [Panel<T, P, S>; 2] {
    Panel::several(Shared::base().offset(index * pair_bytes(P)), ROWS)
}

/// Starts copying one head of two `tensors` from row `first` on. `size` is its length and width.
fn copy_pair<T: Half, const P: usize, const S: usize>(
    index: u32,
    tensors: [&Heads; 2],
    [batch, head]: [u32; 2],
    size: [u32; 2],
    first: i32,
) {
    for (panel, tensor) in pair::<T, P, S>(index).iter().zip(&tensors) {
        panel.copy(tensor.row([batch, head, 0]), tensor.strides[2], size, first, THREADS);
    }
}

/// Calls `visit` for each step and its stage, while the copies that `fill` starts for the next step are under way.
fn double_buffered(steps: u32, fill: impl Fn(u32, u32), mut visit: impl FnMut(u32, u32)) {
    if steps > 0 {
        fill(0, 0);
    }
    for step in 0..steps {
        async_copy::commit();
        async_copy::wait::<0>();
        thread::sync_threads();
        if step + 1 < steps {
            fill(step + 1, (step + 1) % 2);
        }
        visit(step, step % 2);
    }
}

/// Calls `visit` with each tile of keys and values, and its first key.
fn sweep_keys<T: Half, const P: usize, const S: usize>(
    sweep: Sweep,
    tensors: [&Heads; 2],
    head: [u32; 2],
    size: [u32; 2],
    mut visit: impl FnMut([Panel<T, P, S>; 2], i32),
) {
    double_buffered(
        sweep.steps,
        |step, stage| copy_pair::<T, P, S>(stage, tensors, head, size, sweep.first(step)),
        |step, stage| visit(pair(stage), sweep.first(step)),
    );
}

/// This warp's first row in the block's tile.
fn strip_top() -> u32 {
    thread::thread_idx_x() / WARP_SIZE * PATCH_ROWS
}

/// A tile's rows go through all the query heads of one key head, query after query. So in decoding the keys are read
/// once for the whole group.
pub(super) fn forward<T: Half, const P: usize, const S: usize>(args: &Forward) {
    let (problem, piece) = (&args.problem, args.order.piece(thread::block_idx_x()));
    let mask = problem.mask(piece.batch, thread::thread_idx_x() == 0);
    let (top, split) = (piece.rank_from_end / args.splits * ROWS, piece.rank_from_end % args.splits);
    let query_of = |row| problem.group.div_rem(row).0;
    let places = strip::rows(top + strip_top()).map(|row| problem.group.div_rem(row));
    let rows = Rows {
        batch: piece.batch,
        heads: places.map(|(_, member)| piece.head * problem.group.divisor + member),
        positions: places.map(|(query, _)| query),
        exist: places.map(|(query, _)| query < problem.queries),
        live: places.map(|(query, _)| mask.sees(query)),
    };
    let least = query_of(top + strip_top());
    let sweep = mask.keys_seen_by(query_of(top)..query_of(top + ROWS - 1) + 1, ROWS).part(split, args.splits);

    let q = args.q.load::<T, P, S>(&rows, rows.live, problem.width);
    let (mut softmax, mut y) = (Softmax::new(problem.binary_scale), [[0.0; _]; P]);
    let size = [mask.keys as u32, problem.width];
    sweep_keys::<T, P, S>(sweep, [&args.k, &args.v], [piece.batch, piece.head], size, |[k, v], first| {
        // A warp with no queries only copies.
        if (least as i32) < mask.queries {
            let mut scores = k.dot(|index| strip::slice(&q, index));
            let factors = softmax
                .weigh(&mut scores, |scores| mask.mask_keys(scores, rows.positions, least, first, HIDDEN));
            strip::update(&mut y, |sum, row, _| sum * factors[row]);
            v.weigh(&mut y, &strip::pack::<T, 1>(&scores));
        }
    });
    strip::trim::<P, S>(&mut y);
    if args.splits > 1 {
        return args.store_partials(&rows, split, &softmax, &y);
    }
    args.store_lse(&rows, softmax.finish(&mut y, &rows));
    args.y.store::<T, P, S>(&rows, problem.width, &y);
}

pub(super) fn query_gradients<T: Half, const P: usize, const S: usize>(args: &Backward) {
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
        let mut weights = k.dot(|index| strip::slice(&q, index));
        statistics.weigh(&mut weights, problem.binary_scale, mask.hides_keys::<1>(top, first), |weights| {
            mask.mask_keys(weights, rows.positions, top, first, 0.0)
        });
        let gradients = v.dot(|index| strip::slice(&dy, index));
        let gradients = headroom.round::<1, P>(statistics.score_gradients(&weights, gradients), &mut dq);
        k.weigh(&mut dq, &gradients);
    });
    args.dq.complete::<T, P, S>(&mut dq, headroom.scales(problem.scale), &rows, problem.width);
    args.dq.heads.store::<T, P, S>(&rows, problem.width, &dq);
}

pub(super) fn key_gradients<T: Half, const P: usize, const S: usize>(args: &Backward) {
    const KEPT: u32 = 2;
    let (problem, piece) = (&args.problem, args.order.piece(thread::block_idx_x()));
    let mask = problem.mask(piece.batch, thread::thread_idx_x() == 0);
    let (tile, group) = (piece.rank * ROWS, problem.group.divisor);
    let sweep = mask.queries_seeing(tile, ROWS);
    if sweep.steps > 0 {
        let size = [mask.keys as u32, problem.width];
        copy_pair::<T, P, S>(KEPT, [&args.k, &args.v], [piece.batch, piece.head], size, tile as i32);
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
        );
        let (thread, from) =
            (thread::thread_idx_x(), args.statistics_at(piece.batch, head, first - mask.queries));
        let (to, from) = (statistics(stage).cast().offset(thread), from.cast().offset(thread as usize));
        async_copy::copy_if(16 * thread < InColumns::bytes(ROWS), to, from, 16);
    };
    let ([k, v], [mut dk, mut dv]) = (pair::<T, P, S>(KEPT), [[[0.0; _]; P]; 2]);
    let mut headroom = Headroom::<T>::new(problem.scale);
    double_buffered(sweep.steps * group, fill, |step, stage| {
        let ([q, dy], statistics) = (pair::<T, P, S>(stage), InColumns(statistics(stage).cast()));
        let mut weights = q.dot(|index| k.slice(strip_top(), index));
        let (top, first) = (tile + strip_top(), sweep.first(problem.group.div_rem(step).0));
        statistics.weigh(&mut weights, problem.binary_scale, mask.hides_queries(top, first), |weights| {
            mask.mask_queries(weights, top, first)
        });
        dy.weigh(&mut dv, &strip::pack::<T, 1>(&weights));
        let gradients = dy.dot(|index| v.slice(strip_top(), index));
        let gradients = headroom.round::<1, P>(statistics.score_gradients(&weights, gradients), &mut dk);
        q.weigh(&mut dk, &gradients);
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
