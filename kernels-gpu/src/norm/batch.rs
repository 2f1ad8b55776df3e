//! BatchNorm, in three launches: the sums of each part of each channel, their merging, and the pass over the elements.
//!
//! A channel's elements are counted through all samples. 32 threads share a part, and take its octets in turn. That holds
//! whether a thread has one channel or a pack of them, so all layouts give the same bits.

use warpsmith_blocks::block::{in_turns, over_warp};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::element::{Element, Float};
use warpsmith_blocks::kernels;
use warpsmith_blocks::octets::OCTET;
use warpsmith_blocks::output::{Output, load_pack, store_pack};
use warpsmith_blocks::real::{Real, select};
use warpsmith_blocks::row::Parameter;
use warpsmith_blocks::walk::Width;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Arch, Bounds, Global, Plain, Shared, thread};

/// The items of a block. An item is one part of a channel, or of a pack of channels.
pub const ITEMS: u32 = 8;
/// Threads in a block.
pub const THREADS: u32 = ITEMS * WARP_SIZE;
/// The elements of a channel that an item's threads take in one turn.
pub const TURN: usize = OCTET * WARP_SIZE as usize;
/// The numbers that the last launch has for each channel.
pub const STEPS: usize = 4;
/// Those that a part has room for.
pub const MOST_SUMS: usize = 3;
const BOUNDS: Bounds = Bounds::new(Arch::Sm80, THREADS, 2);
const PITCH: u32 = THREADS + ITEMS;

/// Shared memory for the sums of threads with so many channels.
pub const fn shared_bytes(lanes: usize) -> u32 {
    (MOST_SUMS * lanes) as u32 * PITCH * size_of::<f64>() as u32
}

/// An operand as `[N, C, L]`. In a packed kernel, the samples merge with the places, and the channels are adjacent.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Channels {
    /// The first element.
    pub start: Global<u8>,
    /// Elements between neighbours along those axes.
    pub strides: [usize; 3],
    /// Whether each channel of each sample consists of whole, aligned octets.
    pub has_octets: bool,
}

/// How the tensor is cut, and what passes from launch to launch.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Cut {
    /// The input, `dy`, and the result or `dx`.
    pub operands: [Channels; 3],
    /// How many there are.
    pub channels: usize,
    /// The same, in a thread's packs.
    pub packs: Divisor,
    /// A channel's elements in one sample.
    pub places: Divisor,
    /// And in all.
    pub len: usize,
    /// Those of a part: whole turns.
    pub part_len: usize,
    /// The parts of a channel.
    pub parts: usize,
    /// The [`MOST_SUMS`] of each, by channel and part.
    pub partials: Global<f64>,
    /// [`STEPS`] numbers for each channel, in the type that the kernels compute in.
    pub steps: Global<u8>,
    /// The saved means, for the backward pass.
    pub mean: Global<u8>,
    /// Whether `dx` is added to.
    pub accumulate: bool,
}

/// One thread's place in the work, with `V` channels.
struct Worker<'a, const V: usize> {
    cut: &'a Cut,
    channel: usize,
    part: usize,
    /// Its first element, and the end of its part.
    first: usize,
    end: usize,
}

impl<'a, const V: usize> Worker<'a, V> {
    /// Which of its block's items this thread has, and its rank there. Neighbouring threads read neighbouring bytes.
    fn seat() -> [u32; 2] {
        let thread = thread::thread_idx_x();
        if V > 1 { [thread % ITEMS, thread / ITEMS] } else { [thread / WARP_SIZE, thread % WARP_SIZE] }
    }

    fn new(cut: &'a Cut, block: u32, [item, member]: [u32; 2]) -> Self {
        let (part, pack) = cut.packs.div_rem(block as usize * ITEMS as usize + item as usize);
        let (start, end) = (part * cut.part_len, ((part + 1) * cut.part_len).min(cut.len));
        Self { cut, channel: pack * V, part, first: start + OCTET * member as usize, end }
    }

    fn for_each_octet(&self, mut visit: impl FnMut(usize, usize)) {
        let mut first = self.first;
        while first < self.end {
            visit(first, self.end - first);
            first += TURN;
        }
    }

    fn for_each_octet_from_last(&self, mut visit: impl FnMut(usize, usize)) {
        for turn in (0..self.end.saturating_sub(self.first).div_ceil(TURN) as u32).rev() {
            let first = self.first + turn as usize * TURN;
            visit(first, self.end - first);
        }
    }

    /// Gives the address of each element of an `operand`, from the `first` on.
    fn stepping<T: Plain>(&self, operand: usize, first: usize) -> impl FnMut() -> Global<T> {
        let (Channels { start, strides, .. }, places) = (self.cut.operands[operand], self.cut.places);
        let (sample, mut place) = if V > 1 { (0, first) } else { places.div_rem(first) };
        let mut next =
            start.cast::<T>().offset(sample * strides[0] + self.channel * strides[1] + place * strides[2]);
        move || {
            let (this, wraps) = (next.settled(), V == 1 && place + 1 == places.get());
            next = this.offset(if wraps { strides[0].wrapping_sub(place * strides[2]) } else { strides[2] });
            place = if wraps { 0 } else { place + 1 };
            this
        }
    }

    /// The octet of an `operand` from the `first` element on, of which so many are `left`.
    fn load<T: Plain>(&self, operand: usize, first: usize, left: usize) -> [[T; V]; OCTET] {
        let mut next = self.stepping::<T>(operand, first);
        if V == 1 && size_of::<T>() <= 4 && self.cut.operands[operand].has_octets {
            return load_pack::<T, OCTET>(next()).each(|element| [element; V]);
        }
        from_fn(|i| next().cast().load_if(i < left, Plain::ZEROED))
    }

    fn store<T: Plain>(&self, first: usize, left: usize, octet: [[T; V]; OCTET]) {
        let mut next = self.stepping::<T>(2, first);
        if V == 1 && size_of::<T>() <= 4 && self.cut.operands[2].has_octets {
            return store_pack(next(), octet.each(|pack| pack[0]));
        }
        (0..OCTET).for_each(|i| next().cast().store_if(i < left, octet[i]));
    }

    /// Adds up the `own` sums of each item's threads.
    fn store_partials<const S: usize>(&self, own: [[f64; S]; V]) {
        let cell = |index: u32, [item, member]: [u32; 2]| {
            Shared::<f64>::base().offset(index * PITCH + member * ITEMS + item)
        };
        (0..).zip(own.as_flattened()).for_each(|(index, &sum)| cell(index, Self::seat()).store(sum));
        thread::sync_threads();
        in_turns(0..(S * V) as u32 * ITEMS, |turn| {
            let (index, item) = (turn / ITEMS, turn % ITEMS);
            let total: f64 = (0..WARP_SIZE).map(|member| cell(index, [item, member]).load()).sum();
            let Self { cut, channel, part, .. } = Self::new(self.cut, thread::block_idx_x(), [item, 0]);
            let sums = cut.partials.offset(((channel + index as usize / S) * cut.parts + part) * MOST_SUMS);
            sums.offset(index as usize % S).store_if(part < cut.parts, total);
        });
    }
}

/// The first element of a `channel`. Its sums are measured from that, so that a large mean cancels no digits.
fn origin<T: Float>(cut: &Cut, channel: usize) -> f64 {
    let x = &cut.operands[0];
    T::widen([x.start.cast().offset(channel * x.strides[1]).load()])[0].to_f64()
}

/// Each thread measures from its own first element, and moves its sums to the channel's in f64.
fn moments<T: Float, const V: usize>(cut: &Cut) {
    let (worker, zero) = (Worker::<V>::new(cut, thread::block_idx_x(), Worker::<V>::seat()), T::Real::ZERO);
    let ([mut own, mut sums, mut squares], mut count) = ([[zero; V]; 3], 0u32);
    worker.for_each_octet(|first, left| {
        let octet = worker.load::<T>(0, first, left);
        if count == 0 {
            own = T::widen(octet[0]);
        }
        for (i, x) in octet.each(T::widen).iter().enumerate() {
            let distances: [_; V] = from_fn(|lane| select(i < left, x[lane] - own[lane], zero));
            sums = from_fn(|lane| sums[lane] + distances[lane]);
            squares = from_fn(|lane| distances[lane].fma(distances[lane], squares[lane]));
        }
        count += left.min(OCTET) as u32;
    });
    worker.store_partials(from_fn(|lane| {
        let shift =
            if count > 0 { own[lane].to_f64() - origin::<T>(cut, worker.channel + lane) } else { 0.0 };
        let total = shift.fma(count.into(), sums[lane].to_f64());
        [total, shift.fma(total + sums[lane].to_f64(), squares[lane].to_f64())]
    }));
}

fn sums<T: Float, const V: usize>(cut: &Cut) {
    let worker = Worker::<V>::new(cut, thread::block_idx_x(), Worker::<V>::seat());
    let mean: [T::Real; V] = from_fn(|lane| cut.mean.cast().offset(worker.channel + lane).load());
    // Distances from the mean itself would all lose the same low bits, and so add up to an error.
    let near = T::widen(T::round(mean));
    let [mut total, mut along, mut distance] = [[T::Real::ZERO; V]; 3];
    worker.for_each_octet(|first, left| {
        let [x, dy] = [0, 1].map(|operand| worker.load::<T>(operand, first, left));
        // Past the end, `dy` is 0.
        for (i, x, dy) in (0..OCTET).map(|i| (i, T::widen(x[i]), T::widen(dy[i]))) {
            if i < left {
                distance = from_fn(|lane| distance[lane] + (x[lane] - near[lane]));
            }
            total = from_fn(|lane| total[lane] + dy[lane]);
            along = from_fn(|lane| dy[lane].fma(x[lane] - near[lane], along[lane]));
        }
    });
    worker.store_partials(from_fn(|lane| [total[lane], along[lane], distance[lane]].each(Real::to_f64)));
}

/// `(x - a) b + c`, and in the backward pass `dy d` besides.
fn apply<T: Float, const V: usize>(cut: &Cut, is_backward: bool) {
    // It starts with what the first pass read last, which is still in the L2 cache.
    let worker = Worker::<V>::new(cut, thread::grid_dim_x() - 1 - thread::block_idx_x(), Worker::<V>::seat());
    let steps: [[T::Real; STEPS]; V] =
        from_fn(|lane| load_pack(cut.steps.cast().offset((worker.channel + lane) * STEPS)));
    let result = |x: [T; V], dy: Option<[T; V]>| -> [T::Real; V] {
        let (x, dy) = (T::widen(x), dy.map(T::widen));
        from_fn(|lane| {
            let [a, b, c, d] = steps[lane];
            (x[lane] - a).fma(b, dy.map_or(c, |dy| dy[lane].fma(d, c)))
        })
    };
    if is_backward && cut.accumulate {
        // Three whole octets would not fit in the registers.
        return worker.for_each_octet_from_last(|first, left| {
            let mut next: [_; 3] = from_fn(|operand| worker.stepping::<T>(operand, first));
            for _ in 0..thread::opaque(left.min(OCTET) as u32) {
                let [x, dy, dx]: [_; 3] = from_fn(|operand| next[operand]().cast());
                let (new, old) = (result(x.load(), Some(dy.load())), T::widen(dx.load()));
                dx.store(T::round(from_fn(|lane| old[lane] + new[lane])));
            }
        });
    }
    worker.for_each_octet_from_last(|first, left| {
        let (x, dy) =
            (worker.load::<T>(0, first, left), is_backward.then(|| worker.load::<T>(1, first, left)));
        worker.store(first, left, from_fn(|i| T::round(result(x[i], dy.map(|dy| dy[i])))));
    });
}

/// The arguments of the merging, in which a warp has a channel.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct MergeArgs {
    /// The tensor. It has no parts where nothing has been summed.
    pub cut: Cut,
    /// The weight and the bias.
    pub affine: [Parameter; 2],
    /// The running mean and variance.
    pub running: [Parameter; 2],
    /// The saved mean and `rstd`, which a forward pass writes unless they are null.
    pub saved: [Global<u8>; 2],
    /// The new running statistics, or the gradients of the weight and the bias. Each may be null.
    pub outputs: [Output; 2],
    /// The share of the batch in those statistics.
    pub momentum: f64,
    /// What is added to the variance.
    pub eps: f64,
    /// Whether the batch's own statistics normalise it.
    pub is_training: bool,
}

fn merge<T: Float>(args: &MergeArgs, is_backward: bool) {
    let (cut, real) = (&args.cut, T::Real::of);
    let channel =
        thread::block_idx_x() as usize * ITEMS as usize + (thread::thread_idx_x() / WARP_SIZE) as usize;
    if channel >= cut.channels {
        return;
    }
    let (mut totals, mut part) = ([0.0; MOST_SUMS], warp::lane_id_x() as usize);
    while part < cut.parts {
        let sums = cut.partials.offset((channel * cut.parts + part) * MOST_SUMS);
        totals = from_fn(|i| if i < 2 || is_backward { totals[i] + sums.offset(i).load() } else { 0.0 });
        part += WARP_SIZE as usize;
    }
    let totals = totals.each(|total| over_warp(total, |a, b| a + b));
    if warp::lane_id_x() > 0 {
        return;
    }
    let get = |parameter: Parameter, absent: f64| parameter.get::<T>(channel, true, real(absent)).to_f64();
    let (weight, len, saved) = (
        get(args.affine[0], 1.0),
        cut.len as f64,
        args.saved.each(|start| start.cast::<T::Real>().offset(channel)),
    );
    let (steps, outputs) = if is_backward {
        let [mean, rstd] = saved.each(|at| at.load().to_f64());
        // The batch's mean is measured again, as the sum of `dy` would multiply the saved one's rounding.
        let shift = match args.is_training {
            true => totals[2] / len,
            false => mean - T::widen(T::round([real(mean)]))[0].to_f64(),
        };
        let totals = [totals[0], shift.fma(-totals[0], totals[1])];
        let [total, along] = totals.each(|total| if args.is_training { total / len } else { 0.0 });
        let factor = weight * rstd;
        (
            [mean, -factor * along * rstd * rstd, -factor * total, factor],
            [if cut.len > 0 { totals[1] * rstd } else { 0.0 }, totals[0]],
        )
    } else {
        let running = args.running.each(|running| get(running, 0.0));
        let [mean, variance] = match args.is_training {
            true => [
                origin::<T>(cut, channel) + totals[0] / len,
                Real::max((totals[1] - totals[0] * totals[0] / len) / len, 0.0),
            ],
            false => running,
        };
        let rstd = (variance + args.eps).rsqrt();
        (0..2).for_each(|i| saved[i].store_if(!args.saved[i].is_null(), real([mean, rstd][i])));
        // What rounding takes from the mean goes into the bias.
        let shift = (real(mean).to_f64() - mean).fma(weight * rstd, get(args.affine[1], 0.0));
        let batch = [mean, variance * len / (len - 1.0)];
        (
            [mean, weight * rstd, shift, 0.0],
            from_fn(|i| args.momentum.fma(batch[i], (1.0 - args.momentum) * running[i])),
        )
    };
    store_pack(cut.steps.cast().offset(channel * STEPS), steps.each(real));
    (0..2)
        .filter(|&i| !args.outputs[i].base.is_null())
        .for_each(|i| args.outputs[i].store(channel, [real(outputs[i])]));
}

kernels! {
    #![list(FAMILIES)]

    /// Each part's sums of the distances from its channel's first element, and of their squares.
    MOMENTS = "batch_norm_moments": Family<Cut, Width> {
        types: [f16, bf16, f32, f64],
        variants: [packed = Width::Packed, single = Width::Single],
        bounds: BOUNDS,
        body: moments::<T, { VARIANT.lanes(T::TYPE) }>,
    }

    /// Each part's sums of `dy`, `dy d` and `d`, where `d` is the distance from the mean as the type of `x` has it.
    SUMS = "batch_norm_sums": Family<Cut, Width> {
        types: [f16, bf16, f32, f64],
        variants: [packed = Width::Packed, single = Width::Single],
        bounds: BOUNDS,
        body: sums::<T, { VARIANT.lanes(T::TYPE) }>,
    }

    /// All that is for each channel. A variant says whether it is for the backward pass.
    MERGE = "batch_norm_merge": Family<MergeArgs, bool> {
        types: [f16, bf16, f32, f64],
        variants: [forward = false, backward = true],
        bounds: BOUNDS,
        body: |args| merge::<T>(args, VARIANT),
    }

    /// `y`.
    FORWARD = "batch_norm": Family<Cut, Width> {
        types: [f16, bf16, f32, f64],
        variants: [packed = Width::Packed, single = Width::Single],
        bounds: BOUNDS,
        body: |cut| apply::<T, { VARIANT.lanes(T::TYPE) }>(cut, false),
    }

    /// `dx`.
    BACKWARD = "batch_norm_backward": Family<Cut, Width> {
        types: [f16, bf16, f32, f64],
        variants: [packed = Width::Packed, single = Width::Single],
        bounds: BOUNDS,
        body: |cut| apply::<T, { VARIANT.lanes(T::TYPE) }>(cut, true),
    }
}
