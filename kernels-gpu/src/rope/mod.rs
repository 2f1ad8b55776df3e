//! Rotary position embedding. A thread takes the same two packs of a few heads, which share their angles.

pub mod cache;

use core::f64::consts::FRAC_1_PI;
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::element::{Element, Float, Type};
use warpsmith_blocks::ids::Ids;
use warpsmith_blocks::kernels;
use warpsmith_blocks::nest::Nest;
use warpsmith_blocks::real::{Real, select};
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::{Arch, Bounds, Global, Plain, thread};

/// Threads in a block.
pub const THREADS: u32 = 128;
/// Heads that a thread takes.
pub const HEADS: usize = 4;

/// What a thread's two accesses to a head hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// 16 bytes of the pairs' first elements, and 16 of their second.
    Halves,
    /// 16 bytes of whole pairs each.
    Interleaved,
    /// An element of one pair each, at any stride.
    Single,
}

impl Packing {
    /// Elements in one access.
    pub const fn lanes(self, element: Type) -> usize {
        if matches!(self, Self::Single) { 1 } else { element.lanes() }
    }

    /// Where a thread's pair `i` has an `element`, as an access and a lane.
    fn spot<const V: usize>(self, i: usize, element: usize) -> (usize, usize) {
        match self {
            Self::Interleaved => ((2 * i + element) / V, (2 * i + element) % V),
            _ => (element, i),
        }
    }

    /// Turns the pairs in a thread's two accesses, given the sine and the cosine for each.
    fn turn<R: Real, const V: usize>(self, values: &mut [[R; V]; 2], turns: &[(R, R); V]) {
        for (i, &(sin, cos)) in turns.iter().enumerate() {
            let (p, q) = (self.spot::<V>(i, 0), self.spot::<V>(i, 1));
            let (a, b) = (values[p.0][p.1], values[q.0][q.1]);
            (values[p.0][p.1], values[q.0][q.1]) = (a.fma(cos, -(b * sin)), b.fma(cos, a * sin));
        }
    }
}

/// The angle by which each pair turns from one position to the next, in radians.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Frequencies {
    /// One for each pair, or null for a geometric sequence that starts at 1.
    pub table: Global<u8>,
    /// Whether the table holds f64 rather than f32.
    pub wide: bool,
    /// The logarithm of the sequence's ratio.
    pub log_ratio: f64,
    /// Its first terms, which spare three of every four pairs an exponential.
    pub first: [f64; 4],
}

impl Frequencies {
    fn get<const N: usize>(&self, pairs: [usize; N]) -> [f64; N] {
        let geometric = |pair: usize| {
            let ([a, b, c, d], odd) = (self.first, pair & 1 == 1);
            let rest = select(pair & 2 == 0, select(odd, b, a), select(odd, d, c));
            Real::exp((pair & !3) as f64 * self.log_ratio) * rest
        };
        match (self.table.is_null(), self.wide) {
            (true, _) => from_fn(|i| geometric(pairs[i])),
            (false, true) => from_fn(|i| self.table.cast::<f64>().offset(pairs[i]).load()),
            (false, false) => from_fn(|i| self.table.cast::<f32>().offset(pairs[i]).load().into()),
        }
    }

    /// The sine and the cosine of each pair's angle. In f32, the product would be a hundredth of a radian off at
    /// position 100,000, so whole turns are taken out in f64. The `position` may be loaded beside the frequencies.
    fn turns<R: Real, const N: usize>(&self, position: impl Fn() -> f64, pairs: [usize; N]) -> [(R, R); N] {
        let (frequencies, scale) = (self.get(pairs), position() * (FRAC_1_PI / 2.0));
        from_fn(|i| {
            let turns = frequencies[i] * scale;
            (R::of(turns - turns.round_ties_even()) * R::of(2.0)).sin_cos_pi()
        })
    }
}

/// An operand. Strides count elements.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Heads {
    /// Its first element.
    pub base: Global<u8>,
    /// From one head to the next.
    pub head_stride: usize,
    /// From one column to the next.
    pub column_stride: usize,
}

/// The arguments of [`ROPE`]. Threads count the shares of a head, then the groups of heads, then the tokens.
#[repr(C)]
pub struct Args {
    /// The input.
    pub x: Heads,
    /// The output.
    pub y: Heads,
    /// Whether results are added to its contents.
    pub accumulate: bool,
    /// Each token's offset in `x`, in `y` and in `positions`.
    pub tokens: Nest<3>,
    /// Tokens in all.
    pub len: usize,
    /// If they are absent, a token's offset in them is its position.
    pub positions: Ids,
    /// Added to each position.
    pub start: f64,
    /// The pairs' frequencies.
    pub frequencies: Frequencies,
    /// 1, or -1 to turn back.
    pub direction: f64,
    /// Heads in a token.
    pub heads: usize,
    /// Groups of heads. A thread's heads are this many apart, so that a warp's are adjacent.
    pub groups: Divisor,
    /// Threads that share a head. Those after the `turning` ones pass columns through.
    pub shares: Divisor,
    /// How many of them have pairs to turn.
    pub turning: usize,
    /// Columns from the first access of one of those to the next one's.
    pub step: usize,
    /// Columns from its first access to its second.
    pub gap: usize,
    /// Columns that turn.
    pub rotary_width: usize,
    /// Columns in a head.
    pub width: usize,
}

fn rope<T: Float, const V: usize>(args: &Args, packing: Packing) {
    let id = thread::block_idx_x() as usize * THREADS as usize + thread::thread_idx_x() as usize;
    let (rest, share) = args.shares.div_rem(id);
    let (token, group) = args.groups.div_rem(rest);
    if token >= args.len {
        return;
    }
    let [x_start, y_start, place] = args.tokens.offsets(token);
    let position = if args.positions.base.is_null() { place as i64 } else { args.positions.read(place) };
    let is_turning = share < args.turning;
    let (first, gap) = match is_turning {
        true => (share * args.step, args.gap),
        false => (args.rotary_width + (share - args.turning) * V, (args.shares.get() - args.turning) * V),
    };
    let (head, columns) = (|slot: usize| group + slot * args.groups.get(), [first, first + gap]);
    let inside = |slot: usize, side: usize| (head(slot) < args.heads) & (columns[side] < args.width);
    let at = |operand: Heads, start: usize, slot: usize, side: usize| {
        let column = if V == 1 { columns[side] * operand.column_stride } else { columns[side] };
        operand.base.cast::<T>().offset(start + head(slot) * operand.head_stride + column).cast::<[T; V]>()
    };
    let packs: [[[T; V]; 2]; HEADS] = from_fn(|slot| {
        from_fn(|side| at(args.x, x_start, slot, side).load_if(inside(slot, side), Plain::ZEROED))
    });

    let spot = |i: usize| packing.spot::<V>(i, 0);
    let turner = if is_turning { share } else { 0 };
    let pairs: [usize; V] = from_fn(|i| match packing {
        Packing::Interleaved => (turner + spot(i).0 * args.turning) * (V / 2) + spot(i).1 / 2,
        _ => turner * V + i,
    });
    let turns =
        args.frequencies.turns::<T::Real, V>(|| (position as f64 + args.start) * args.direction, pairs);

    for (slot, packs) in packs.iter().enumerate() {
        let mut values = [T::widen(packs[0]), T::widen(packs[1])];
        if is_turning {
            packing.turn(&mut values, &turns);
        }
        for (side, values) in values.iter_mut().enumerate() {
            let (to, inside) = (at(args.y, y_start, slot, side), inside(slot, side));
            if args.accumulate {
                let old = T::widen(to.load_if(inside, Plain::ZEROED));
                *values = from_fn(|lane| old[lane] + values[lane]);
            }
            to.store_if(inside, T::round(*values));
        }
    }
}

kernels! {
    #![list(FAMILIES)]

    /// Turns each pair `(a, b)` into `(a cos - b sin, b cos + a sin)`.
    ROPE = "rope": Family<Args, Packing> {
        types: [f16, bf16, f32, f64],
        variants: [halves = Packing::Halves, interleaved = Packing::Interleaved, single = Packing::Single],
        bounds: Bounds::new(Arch::Sm80, THREADS, 5),
        body: |args| rope::<T, { VARIANT.lanes(T::TYPE) }>(args, VARIANT),
    }
}
