//! What lies between a QKV projection and attention: a norm of each head, RoPE, and the write into a paged cache.
//!
//! A block has a token. It works out the angles once, and then a team of lanes takes each head of `q`, `k` and `v`.

use super::{Frequencies, Packing};
use core::hint::select_unpredictable as select;
use warpsmith_blocks::block::{self, in_turns};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::element::{Element, Float};
use warpsmith_blocks::gemm::epilogue::Matrix;
use warpsmith_blocks::ids::Ids;
use warpsmith_blocks::kernels;
use warpsmith_blocks::output::load_pack;
use warpsmith_blocks::real::Real;
use warpsmith_blocks::rms;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::float8::E4m3;
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Arch, Bounds, Global, Plain, Shared, thread};

/// The most threads in a block.
pub const THREADS: u32 = 384;
/// The later slots that a thread compares at once.
const SLOTS: usize = 4;

/// The kernel's arguments. An operand's axes are its pages, its tokens or slots, its heads and its columns.
#[repr(C)]
pub struct Args {
    /// `q`, `k` and `v`.
    pub inputs: [Matrix; 3],
    /// The queries' result, and the caches of keys and of values.
    pub outputs: [Matrix; 3],
    /// What keys and values are divided by, in caches of FP8.
    pub scales: [f32; 2],
    /// The norms' weights for `q` and `k`, which are dense and aligned, or absent.
    pub weights: [Matrix; 2],
    /// Their `eps`.
    pub eps: f64,
    /// Where each token goes, counted through the pages.
    pub slots: Ids,
    /// The slot that is skipped.
    pub padding: i64,
    /// The slots in a page.
    pub page_size: Divisor,
    /// If they are absent, a token's index is its position.
    pub positions: Ids,
    /// From one token's to the next.
    pub position_stride: usize,
    /// Added to each position.
    pub start: f64,
    /// The pairs' frequencies.
    pub frequencies: Frequencies,
    /// Those of `q`.
    pub heads: u32,
    /// Those of `k`, and of `v`.
    pub key_heads: u32,
    /// Columns in a head.
    pub width: u32,
    /// Columns that turn.
    pub rotary_width: u32,
    /// Whether a pair's columns are adjacent.
    pub interleaved: bool,
    /// The log2 of a team's lanes.
    pub lanes_log2: u32,
}

impl Args {
    /// The page and the place of the block's token, unless it is skipped or a later token has the same `slot`. It has a
    /// barrier.
    fn place(&self, slot: i64) -> Option<[usize; 2]> {
        let (token, tokens, threads) = (thread::block_idx_x(), thread::grid_dim_x(), thread::block_dim_x());
        // The first threads are busy with the angles.
        let (mut later, mut is_overwritten) = (token + threads - thread::thread_idx_x(), false);
        while later < tokens {
            let others = self
                .slots
                .read_all::<SLOTS>(from_fn(|i| (later + i as u32 * threads).min(tokens - 1) as usize));
            is_overwritten = others.iter().fold(is_overwritten, |any, &other| any | (other == slot));
            later += SLOTS as u32 * threads;
        }
        let is_overwritten = thread::sync_threads_or(is_overwritten);
        let slot =
            if slot == self.padding { None } else { self.slots.check(slot, thread::thread_idx_x() == 0) };
        slot.filter(|_| !is_overwritten).map(|slot| self.page_size.div_rem(slot).into())
    }

    /// The head with this `index` among all of three `operands`. Keys and values are at this page and slot. Picking a
    /// whole operand would copy the arguments to local memory.
    fn head<T: Element>(&self, operands: &[Matrix; 3], index: u32, place: [usize; 2]) -> Head<T> {
        let (is_query, first_value) = (index < self.heads, self.heads + self.key_heads);
        let pick = |[q, k, v]: [usize; 3]| select(is_query, q, select(index < first_value, k, v));
        let own = index as usize - pick([0, self.heads, first_value].each(|first| first as usize));
        let [page, slot] = select(is_query, [0, thread::block_idx_x() as usize], place);
        let strides: [_; 4] = from_fn(|axis| pick(from_fn(|i| operands[i].strides[axis])));
        let start = select(
            is_query,
            operands[0].start,
            select(index < first_value, operands[1].start, operands[2].start),
        );
        let start = start.cast().offset(page * strides[0] + slot * strides[1] + own * strides[2]);
        Head { start, column_stride: strides[3] }
    }

    /// The first columns of the two accesses of a head's `share`. The shares that turn come first.
    fn columns<const V: usize>(&self, share: u32) -> [u32; 2] {
        let first = share * V as u32;
        match self.interleaved || 2 * first >= self.rotary_width {
            true => [2 * first, 2 * first + V as u32],
            false => [first, first + self.rotary_width / 2],
        }
    }

    fn own_share(&self) -> u32 {
        thread::thread_idx_x() & ((1 << self.lanes_log2) - 1)
    }

    /// Calls `visit` with each share of this lane.
    fn for_each_share<const V: usize>(&self, mut visit: impl FnMut(u32)) {
        let mut share = self.own_share();
        while 2 * V as u32 * share < self.width {
            visit(share);
            share += 1 << self.lanes_log2;
        }
    }

    /// The [`rms::factors`] of a head, whose shares are `loaded` so.
    fn factors<R: Real, const V: usize>(&self, loaded: impl Fn(u32) -> [[R; V]; 2]) -> [R; 2] {
        rms::factors(self.eps, |scale: R| {
            let mut sum = R::ZERO;
            self.for_each_share::<V>(|share| {
                sum =
                    loaded(share).as_flattened().iter().fold(sum, |sum, &x| (x * scale).fma(x * scale, sum));
            });
            let sum = (0..WARP_SIZE.ilog2()).fold(sum, |sum, bit| {
                let theirs = warp::shuffle_xor(sum, 1 << bit);
                if bit < self.lanes_log2 { sum + theirs } else { sum }
            });
            sum / R::of(self.width.into())
        })
    }
}

/// One head of one token.
#[derive(Clone, Copy)]
struct Head<T> {
    start: Global<T>,
    column_stride: usize,
}

impl<T: Element> Head<T> {
    fn at<const V: usize>(self, column: u32) -> Global<[T; V]> {
        self.start.offset(if V == 1 { column as usize * self.column_stride } else { column as usize }).cast()
    }
}

/// The caches hold `C`.
fn cache_write<T: Float, C: Float<Real = T::Real>, const V: usize>(args: &Args, packing: Packing) {
    block::make_way();
    let (token, turns) = (thread::block_idx_x() as usize, Shared::<[T::Real; 2]>::base());
    let (first_value, own_head) = (args.heads + args.key_heads, thread::thread_idx_x() >> args.lanes_log2);
    let fetch = |head: u32, share| {
        let (from, exists) =
            (args.head::<T>(&args.inputs, head, [0, token]), head < first_value + args.key_heads);
        args.columns::<V>(share)
            .each(|column| from.at::<V>(column).load_if(exists && column < args.width, Plain::ZEROED))
    };
    // Mostly a thread has just one share. Its load, the slot's and the position's are all under way together.
    let (fetched, slot) = (fetch(own_head, args.own_share()), args.slots.read(token));
    let position = || match args.positions.is_present() {
        true => args.positions.read(token * args.position_stride) as f64 + args.start,
        false => token as f64 + args.start,
    };
    in_turns(0..args.rotary_width / 2, |pair| {
        let [(sin, cos)] = args.frequencies.turns(position, [pair as usize]);
        turns.offset(pair).store([sin, cos]);
    });
    let place = args.place(slot);
    let heads = if place.is_some() { first_value + args.key_heads } else { args.heads };

    let mut first = 0;
    while first < heads {
        let head = first + own_head;
        let to = args.head::<T>(&args.outputs, head, place.unwrap_or([0; 2]));
        let [q_weight, k_weight] = args.weights.each(|weight| (weight.start, weight.wide));
        let weight = if head < args.heads { q_weight } else { k_weight };
        let exists = |column: u32| head < heads && column < args.width;
        let load = |share| {
            if first == 0 && share == args.own_share() { fetched } else { fetch(head, share) }.each(T::widen)
        };
        let factors = args.weights[0].is_present().then(|| args.factors(load)).filter(|_| head < first_value);
        args.for_each_share::<V>(|share| {
            let (columns, mut values) = (args.columns::<V>(share), load(share));
            if let Some([scale, rstd]) = factors {
                for side in 0..2 {
                    let column = if exists(columns[side]) { columns[side] as usize } else { 0 };
                    let weights: [T::Real; V] = match weight {
                        (start, true) => load_pack(start.cast().offset(column)),
                        (start, false) => T::widen(load_pack(start.cast().offset(column))),
                    };
                    values[side] = from_fn(|i| values[side][i] * scale * rstd * weights[i]);
                }
            }
            if head < first_value && 2 * V as u32 * share < args.rotary_width {
                packing
                    .turn(&mut values, &from_fn(|i| turns.offset(share * V as u32 + i as u32).load().into()));
            }
            if C::TYPE != T::TYPE && head >= args.heads {
                let to = args.head::<C>(&args.outputs, head, place.unwrap_or([0; 2]));
                let scale = T::Real::of(select(head < first_value, args.scales[0], args.scales[1]).into());
                return (0..2).for_each(|side| {
                    let rounded = C::round(values[side].each(|value| value / scale));
                    to.at::<V>(columns[side]).store_if(exists(columns[side]), rounded)
                });
            }
            (0..2).for_each(|side| {
                to.at::<V>(columns[side]).store_if(exists(columns[side]), T::round(values[side]))
            });
        });
        first += thread::block_dim_x() >> args.lanes_log2;
    }
}

kernels! {
    #![list(FAMILIES)]

    /// Normalises and turns `q` and `k`, and stores `k` and `v` in their slots.
    CACHE_WRITE = "cache_write": Family<Args, Packing> {
        types: [f16, bf16, f32, f64],
        variants: [halves = Packing::Halves, interleaved = Packing::Interleaved, single = Packing::Single],
        bounds: Bounds::new(Arch::Sm80, THREADS, 2),
        body: |args| cache_write::<T, T, { VARIANT.lanes(T::TYPE) }>(args, VARIANT),
    }

    /// The same, into caches of FP8.
    FP8_CACHE_WRITE = "cache_write_fp8": Family<Args, Packing> {
        types: [f16, bf16],
        variants: [halves = Packing::Halves, interleaved = Packing::Interleaved, single = Packing::Single],
        bounds: Bounds::new(Arch::Sm80, THREADS, 2),
        body: |args| cache_write::<T, E4m3, { VARIANT.lanes(T::TYPE) }>(args, VARIANT),
    }
}
