//! The forward pass. A tile's rows go through all the query heads of one key head, query after query. So in decoding
//! the keys are read once for the whole group.

use super::{ROWS, THREADS, fresh_thread, pair, strip_top, sweep_keys};
use crate::attention::Half;
use crate::attention::mask::{Mask, Sweep};
use crate::attention::operands::{Forward, Heads, Rows};
use crate::attention::order::Piece;
use crate::attention::softmax::{HIDDEN, Softmax};
use warpsmith_blocks::tile::Panel;
use warpsmith_blocks::tile::strip::{self, Packed, Strip};
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::{Shared, async_copy, thread};

/// A warp's part of a tile of `M` times [`ROWS`]: one strip in each.
struct Strips<'a, const P: usize, const M: usize> {
    args: &'a Forward,
    piece: Piece,
    mask: Mask,
    top: u32,
    softmax: [Softmax; M],
    y: [Strip<P>; M],
}

impl<'a, const P: usize, const M: usize> Strips<'a, P, M> {
    /// Also the keys to sweep over.
    fn new(args: &'a Forward, block: u32) -> (Self, Sweep) {
        let (problem, piece) = (&args.problem, args.order.piece(block));
        let mask = problem.mask(piece.batch, thread::thread_idx_x() == 0);
        let mask = if M > 1 { mask.uniform() } else { mask };
        let (top, split) =
            (piece.rank_from_end / args.splits * M as u32 * ROWS, piece.rank_from_end % args.splits);
        let [first, last] = [top, top + M as u32 * ROWS - 1].each(|row| problem.group.div_rem(row).0);
        let sweep = mask.keys_seen_by(first..last + 1, ROWS).part(split, args.splits);
        let softmax = [Softmax::new(problem.binary_scale); M];
        (Self { args, piece, mask, top: top + strip_top(), softmax, y: [[[0.0; _]; P]; M] }, sweep)
    }

    fn rows(&self, strip: usize) -> Rows {
        let (problem, piece) = (&self.args.problem, self.piece);
        let places = strip::rows(self.top + strip as u32 * ROWS).each(|row| problem.group.div_rem(row));
        Rows {
            batch: piece.batch,
            heads: places.each(|(_, member)| piece.head * problem.group.divisor + member),
            positions: places.each(|(query, _)| query),
            exist: places.each(|(query, _)| query < problem.queries),
            live: places.each(|(query, _)| self.mask.sees(query)),
        }
    }

    fn least_query(&self) -> u32 {
        self.args.problem.group.div_rem(self.top).0
    }

    fn queries<T: Half, const S: usize>(&self, strip: usize) -> Packed<P> {
        let rows = self.rows(strip);
        self.args.q.load::<T, P, S>(&rows, rows.live, self.args.problem.width)
    }

    /// The weights of the keys from `first` on, with which the sums so far are brought into line.
    fn weigh<T: Half>(&mut self, mut scores: [Strip<1>; M], first: i32) -> [Packed<1>; M] {
        from_fn(|index| {
            let (mask, queries, least) = (self.mask, self.rows(index).positions, self.least_query());
            let factors = self.softmax[index]
                .weigh(&mut scores[index], |scores| mask.mask_keys(scores, queries, least, first, HIDDEN));
            strip::update(&mut self.y[index], |sum, row, _| sum * factors[row]);
            strip::pack::<T, 1>(&scores[index])
        })
    }

    fn store<T: Half, const S: usize>(&self, strip: usize) {
        let (args, rows, softmax, mut y) = (self.args, self.rows(strip), &self.softmax[strip], self.y[strip]);
        strip::trim::<P, S>(&mut y);
        if M == 1 && args.splits > 1 {
            return args.store_partials(&rows, self.piece.rank_from_end % args.splits, softmax, &y);
        }
        args.store_lse(&rows, softmax.finish(&mut y, &rows));
        args.y.store::<T, P, S>(&rows, args.problem.width, &y);
    }
}

pub fn forward<T: Half, const P: usize, const S: usize>(args: &Forward) {
    let (mut strips, sweep) = Strips::<P, 1>::new(args, thread::block_idx_x());
    let (q, head) = (strips.queries::<T, S>(0), [strips.piece.batch, strips.piece.head]);
    let size = [strips.mask.keys as u32, args.problem.width];
    sweep_keys::<T, P, S>(sweep, [&args.k, &args.v], head, size, |[k, v], first| {
        // A warp with no queries only copies.
        if (strips.least_query() as i32) < strips.mask.queries {
            let weights = strips.weigh::<T>(k.dot(|index| [strip::slice(&q, index)]), first);
            v.weigh(&mut strips.y, &weights);
        }
    });
    strips.store::<T, S>(0);
}

/// Two strips halve a warp's loads of keys and values. They leave no registers for the queries, and so those take the
/// place of the second stage: the values are copied while the keys are multiplied, and the next keys while the values
/// are. The keys are not split.
pub fn tall_forward<T: Half, const P: usize, const S: usize>(args: &Forward) {
    let ((mut strips, sweep), [k, v]) =
        (Strips::<P, 2>::new(args, thread::block_idx_x()), pair::<T, P, S>(0));
    let (Piece { batch, head, .. }, size) = (strips.piece, [strips.mask.keys as u32, args.problem.width]);
    let start_copying = |panel: Panel<T, P, S>, tensor: &Heads, step| {
        if step < sweep.steps {
            panel.copy(
                tensor.row([batch, head, 0]),
                tensor.strides[2],
                size,
                sweep.first(step),
                [fresh_thread(), THREADS],
            );
        }
        async_copy::commit();
    };
    let wait = || {
        async_copy::wait::<0>();
        thread::sync_threads();
    };
    start_copying(k, &args.k, 0);

    let cells: Shared<[u32; 4]> = v.end().offset(thread::thread_idx_x());
    let cell = |strip: usize, slice: usize| cells.offset((strip * S + slice) as u32 * THREADS);
    let q: [_; 2] = from_fn(|strip| strips.queries::<T, S>(strip));
    (0..2 * S).for_each(|i| cell(i / S, i % S).store(strip::slice(&q[i / S], i % S)));

    for step in 0..sweep.steps {
        wait();
        start_copying(v, &args.v, step);
        let scores = k.dot(|index| from_fn(|strip| cell(strip, index).load()));
        wait();
        start_copying(k, &args.k, step + 1);
        // The rows are worked out where they are needed, as no registers are left to keep them.
        strips.top = thread::opaque(strips.top);
        let weights = strips.weigh::<T>(scores, sweep.first(step));
        v.weigh(&mut strips.y, &weights);
    }
    let (place, _) = Strips::<P, 2>::new(args, thread::opaque(thread::block_idx_x()));
    let strips = Strips { softmax: strips.softmax, y: strips.y, ..place };
    (0..2).for_each(|strip| strips.store::<T, S>(strip));
}
