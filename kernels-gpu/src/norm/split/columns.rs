//! The passes over a tensor whose channels are columns, in whole packs. A thread goes down one pack of columns, and
//! shares a part with others of its block.

use super::{Split, activated, before_activation};
use crate::norm::{BackwardArgs, ForwardArgs, standardised_value};
use warpsmith_blocks::chunk::Chunk;
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::element::{Element, Float};
use warpsmith_blocks::kernels;
use warpsmith_blocks::real::{Real, select};
use warpsmith_blocks::row::Rows;
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::{Arch, Bounds, Global, Plain, Shared, thread};

/// Threads in a block.
pub const THREADS: u32 = 256;
/// A block's shared memory: for each thread, a pair of sums for each lane and one to spare.
pub const SHARED_BYTES: u32 = THREADS * 9 * 8;
const BOUNDS: Bounds = Bounds::new(Arch::Sm80, THREADS, 2);
/// The rows whose loads a thread has in flight.
const SLOTS: usize = 4;

/// How threads divide the work. An item is one part of one pack of columns, and a block takes neighbouring items.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Tiles {
    /// Packs in a row.
    pub packs: Divisor,
    /// Items in all.
    pub items: usize,
    /// The log2 of a block's items.
    pub across_log2: u32,
}

/// The arguments of these kernels, whose operands have a row for each place of each sample.
pub type Args<Pass> = super::Args<Pass, Tiles>;

/// One thread's place in the work, with `V` channels.
struct Worker<'a, const V: usize> {
    split: &'a Split,
    cut: &'a Tiles,
    block: u32,
    sample: usize,
    part: usize,
    first_channel: usize,
    /// Its rank among the threads that share its item, and their number.
    member: u32,
    members: u32,
    /// The part's rows, or none past the last item.
    len: u32,
}

impl<'a, const V: usize> Worker<'a, V> {
    fn new(split: &'a Split, cut: &'a Tiles, [block, thread]: [u32; 2]) -> Self {
        let across = 1 << cut.across_log2;
        let item = ((block as usize) << cut.across_log2) + (thread & (across - 1)) as usize;
        let exists = item < cut.items;
        let (parts_before, pack) = cut.packs.div_rem(if exists { item } else { 0 });
        let (sample, part) = split.parts.div_rem(parts_before);
        let (member, members) = (thread >> cut.across_log2, THREADS >> cut.across_log2);
        let len = if exists { split.len_of(part) as u32 } else { 0 };
        Self { split, cut, block, sample, part, first_channel: pack * V, member, members, len }
    }

    fn of_first_pass<Pass>(args: &'a Args<Pass>) -> Self {
        Self::new(&args.split, &args.cut, [thread::block_idx_x(), thread::thread_idx_x()])
    }

    /// It starts with what the first pass read last, which is still in the L2 cache.
    fn of_second_pass<Pass>(args: &'a Args<Pass>) -> Self {
        Self::new(
            &args.split,
            &args.cut,
            [thread::grid_dim_x() - 1 - thread::block_idx_x(), thread::thread_idx_x()],
        )
    }

    /// `value` of each of its channels and that channel's group.
    fn by_channel<X>(&self, value: impl Fn(usize, usize) -> X) -> [X; V] {
        let channel = |lane| self.first_channel + lane;
        from_fn(|lane| value(channel(lane), self.split.group_of(self.sample, channel(lane))))
    }

    /// Its pack in the part's `row`.
    fn at<T: Plain>(&self, rows: Rows, row: u32) -> Global<[T; V]> {
        let top = self.sample * self.split.channel_len.get() + self.part * self.split.part_len;
        let first = rows.base.cast::<T>().offset(top * rows.stride + self.first_channel).settled();
        first.offset(row as usize * rows.stride).cast()
    }

    /// Shows `visit` each of its rows, and its packs of the `inputs` there.
    fn for_each_row<T: Float, const N: usize>(
        &self,
        inputs: [Rows; N],
        mut visit: impl FnMut(u32, [[T::Real; V]; N]),
    ) {
        let row = |next: u32, slot: usize| next + slot as u32 * self.members;
        let load = |next: u32| -> [[Chunk; N]; SLOTS] {
            let pack = |input, row| self.at::<T>(input, row).cast().load_if(row < self.len, Chunk::ZEROED);
            from_fn(|slot| from_fn(|i| pack(inputs[i], row(next, slot))))
        };
        // With the loop's end between the loads and their uses, ptxas cannot wait for one before issuing the next.
        let (mut next, mut packs) = (self.member, load(self.member));
        while next < self.len {
            for (slot, &pack) in packs.iter().enumerate() {
                if row(next, slot) < self.len {
                    visit(row(next, slot), from_fn(|i| T::widen(pack[i].cast())));
                }
            }
            next = row(next, SLOTS);
            packs = load(next);
        }
    }

    /// Has each channel of the block's items finished by one thread, which stores `merge` of its members' `own` pairs.
    fn store_partials<R: Real>(&self, own: [[R; 2]; V], merge: impl Fn(Members<R>) -> [R; 2]) {
        // One more than the lanes, so that neither side meets a bank twice.
        let cell = |thread: u32, lane: u32| Shared::<[R; 2]>::base().offset(thread * (V as u32 + 1) + lane);
        (0..V).for_each(|lane| cell(thread::thread_idx_x(), lane as u32).store(own[lane]));
        thread::sync_threads();
        let (mut channel, across) = (thread::thread_idx_x(), 1 << self.cut.across_log2);
        while channel < across * V as u32 {
            let (thread, lane) = (channel / V as u32, channel % V as u32);
            let item = Self::new(self.split, self.cut, [self.block, thread]);
            let (first, step) = (cell(thread, lane), across * (V as u32 + 1));
            let sums = merge(Members { first, step, count: self.members, rows: item.len });
            self.split.store_partials(
                [item.sample, item.part, item.first_channel + lane as usize],
                sums,
                item.len > 0,
            );
            channel += THREADS;
        }
    }
}

/// The pairs of all who share one channel of a part of so many `rows`. Their `count` is a power of two.
#[derive(Clone, Copy)]
struct Members<R> {
    first: Shared<[R; 2]>,
    step: u32,
    count: u32,
    rows: u32,
}

impl<R: Real> Members<R> {
    /// The sum of `term` of each one's pair and its number of rows.
    fn sum(self, term: impl Fn([R; 2], R) -> R) -> R {
        let (usual, longer) = (self.rows >> self.count.trailing_zeros(), self.rows & (self.count - 1));
        let (mut sum, mut member, usual) = (R::ZERO, 0, R::of(usual.into()));
        while member < self.count {
            let rows = select(member < longer, usual + R::ONE, usual);
            sum = sum + term(self.first.offset(member * self.step).load(), rows);
            member += 1;
        }
        sum
    }
}

/// Each thread measures from its first row. It has few, so few digits cancel.
fn moments<T: Float, const V: usize>(args: &Args<ForwardArgs>) {
    let (worker, zero) = (Worker::<V>::of_first_pass(args), T::Real::ZERO);
    let (mut origin, mut sums, mut squares) = ([zero; V], [zero; V], [zero; V]);
    worker.for_each_row::<T, 1>([args.pass.x], |row, [x]| {
        if row == worker.member {
            origin = x;
        }
        let distances: [_; V] = from_fn(|lane| x[lane] - origin[lane]);
        sums = from_fn(|lane| sums[lane] + distances[lane]);
        squares = from_fn(|lane| distances[lane].fma(distances[lane], squares[lane]));
    });
    let count = (worker.len + worker.members - 1 - worker.member) >> worker.members.trailing_zeros();
    let per_row = T::Real::of(count.max(1).into()).recip();
    let own = from_fn(|lane| {
        let offset = sums[lane] * per_row;
        [origin[lane] + offset, offset.fma(-sums[lane], squares[lane])]
    });
    worker.store_partials(own, |members| {
        let mean = members.sum(|[own, _], rows| rows * own) / T::Real::of(members.rows.into());
        [mean, members.sum(|[own, spread], rows| (rows * (own - mean)).fma(own - mean, spread))]
    });
}

fn forward<T: Float, const V: usize, const FUSED: bool>(args: &Args<ForwardArgs>) {
    let (worker, split) = (Worker::<V>::of_second_pass(args), &args.split);
    let steps = worker.by_channel(|channel, group| {
        let [scale, shift, factor] = split.merged::<T::Real, _>(group);
        [scale, shift, factor * split.weight::<T>(channel), split.bias::<T>(channel)]
    });
    worker.for_each_row::<T, 1>([args.pass.x], |row, [x]| {
        let y = from_fn(|lane| {
            let [scale, shift, factor, bias] = steps[lane];
            activated::<T, FUSED>(x[lane].fma(scale, -shift).fma(factor, bias))
        });
        worker.at(args.pass.y.0, row).store(T::round(y));
    });
}

fn sums<T: Float, const V: usize, const FUSED: bool>(args: &Args<BackwardArgs>) {
    let (worker, BackwardArgs { norm, x, dy, .. }) = (Worker::<V>::of_first_pass(args), &args.pass);
    let statistics = worker.by_channel(|_, group| norm.saved::<T::Real>(group));
    let affine =
        worker.by_channel(|channel, _| if FUSED { args.split.affine::<T>(channel) } else { Plain::ZEROED });
    let [mut along, mut total] = [[T::Real::ZERO; V]; 2];
    worker.for_each_row::<T, 2>([*x, *dy], |_, [x, dy]| {
        let standard: [_; V] = from_fn(|lane| standardised_value(x[lane], statistics[lane]));
        let dy: [_; V] =
            from_fn(|lane| before_activation::<_, FUSED>(dy[lane], standard[lane], affine[lane]));
        along = from_fn(|lane| dy[lane].fma(standard[lane], along[lane]));
        total = from_fn(|lane| total[lane] + dy[lane]);
    });
    let own = from_fn(|lane| [along[lane], total[lane]]);
    worker.store_partials(own, |members| [members.sum(|own, _| own[0]), members.sum(|own, _| own[1])]);
}

fn backward<T: Float, const V: usize, const FUSED: bool>(args: &Args<BackwardArgs>) {
    let (worker, BackwardArgs { norm, x, dy, dx, .. }) = (Worker::<V>::of_second_pass(args), &args.pass);
    let steps = worker.by_channel(|channel, group| {
        (
            norm.saved::<T::Real>(group),
            args.split.merged::<T::Real, 2>(group),
            [
                args.split.weight::<T>(channel),
                if FUSED { args.split.bias::<T>(channel) } else { T::Real::ZERO },
            ],
        )
    });
    worker.for_each_row::<T, 2>([*x, *dy], |row, [x, dy]| {
        let mut gradient: [_; V] = from_fn(|lane| {
            let (statistics @ [_, rstd], [along, shift], affine) = steps[lane];
            let standard = standardised_value(x[lane], statistics);
            standard
                .fma(-along, before_activation::<_, FUSED>(dy[lane], standard, affine).fma(affine[0], -shift))
                * rstd
        });
        let at = worker.at::<T>(dx.rows, row);
        if dx.accumulate {
            let old = T::widen(at.load());
            gradient = from_fn(|lane| old[lane] + gradient[lane]);
        }
        at.store(T::round(gradient));
    });
}

kernels! {
    #![list(FAMILIES)]

    /// Each part's mean, and the sum of its squared distances from that. In all these, a variant says whether it has SiLU.
    MOMENTS = "channels_last_moments": Family<Args<ForwardArgs>, bool> {
        types: [f16, bf16, f32, f64],
        variants: [packed = false],
        bounds: Bounds { blocks_per_sm: 3, ..BOUNDS },
        body: moments::<T, { T::TYPE.lanes() }>,
    }

    /// `y`.
    FORWARD = "channels_last_norm": Family<Args<ForwardArgs>, bool> {
        types: [f16, bf16, f32, f64],
        variants: [packed = false, silu = true],
        bounds: Bounds { blocks_per_sm: 3, ..BOUNDS },
        body: forward::<T, { T::TYPE.lanes() }, VARIANT>,
    }

    /// Each part's sums of `dy * standard` and of `dy`.
    SUMS = "channels_last_sums": Family<Args<BackwardArgs>, bool> {
        types: [f16, bf16, f32, f64],
        variants: [packed = false, silu = true],
        bounds: BOUNDS,
        body: sums::<T, { T::TYPE.lanes() }, VARIANT>,
    }

    /// `dx`.
    BACKWARD = "channels_last_norm_backward": Family<Args<BackwardArgs>, bool> {
        types: [f16, bf16, f32, f64],
        variants: [packed = false, silu = true],
        bounds: BOUNDS,
        body: backward::<T, { T::TYPE.lanes() }, VARIANT>,
    }
}
