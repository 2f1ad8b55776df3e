//! Cross-entropy over a vocabulary: a block takes a row, or its part of a cluster's, in one pass for the loss and
//! another for the gradient. Label smoothing adds one between them.
//!
//! The first pass takes packs that count from the row's start, so the order of its sum does not depend on where the
//! row lies. The second takes packs that are aligned in the gradient.

pub use super::packs::{LOSS_SHARES, Packs};

use super::packs::{FIRST, GATHERS};
use super::{Problem, Softmax};
use warpsmith_blocks::block::{self, Gather};
use warpsmith_blocks::element::{Float, PACK_BYTES, Type};
use warpsmith_blocks::real::{Real, select};
use warpsmith_blocks::row::{GradientRows, Rows};
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::{Global, Plain, async_copy, cluster, thread};

/// The most threads in a block.
pub const THREADS: u32 = 512;

/// How many such blocks must fit a multiprocessor. The f64 exponential needs the registers of two.
pub const fn blocks_per_sm(element: Type) -> u32 {
    if matches!(element, Type::F64) { 1 } else { 2 }
}

/// The arguments of [`WIDE`](super::WIDE), whose grid has a block or a cluster for each row.
#[repr(C)]
pub struct Args {
    /// The operands.
    pub problem: Problem,
    /// What each block of a cluster takes but the last, and what the last or only block takes.
    pub parts: [Part; 2],
}

/// Adjacent columns.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Part {
    /// How many.
    pub width: usize,
    /// How passes go over them.
    pub packs: Packs,
}

impl Part {
    /// This thread's column, if it has one, among those that a pass leaves out when it starts `early` columns early.
    fn loose_column<const V: usize>(&self, early: usize) -> Option<usize> {
        let thread = thread::thread_idx_x() as usize;
        let skipped =
            if thread + early < FIRST as usize * V { 0 } else { (self.packs.end - FIRST) as usize * V };
        Some(thread + skipped).filter(|&column| column < self.width)
    }
}

impl<R: Real> Softmax<R> {
    /// Of nothing. A maximum that starts finite keeps `-inf - -inf` out of the sum.
    fn empty() -> Self {
        let lowest = if size_of::<R>() == size_of::<f32>() { f32::MIN.into() } else { f64::MIN };
        Self { max: R::of(lowest), total: R::ZERO }
    }

    /// The same sum, measured from a larger maximum.
    fn total_below(self, max: R) -> R {
        self.total * (self.max - max).exp_fast()
    }

    fn with<const N: usize>(self, logits: [R; N]) -> Self {
        let max = logits.iter().fold(self.max, |max, &logit| max.max(logit));
        let weight = |lane: usize| (logits[lane] - max).exp_fast();
        Self { max, total: (1..N).fold(weight(0), |sum, lane| sum + weight(lane)) + self.total_below(max) }
    }

    fn of_row<const CLUSTERED: bool, const N: usize>(own: [Self; N]) -> Self {
        let mut max = block::reduce(0, [own[0].max.max(own[N - 1].max)], -R::INFINITY, R::max);
        let mut total = block::reduce(1, own.map(|own| own.total_below(max)), R::ZERO, |a, b| a + b);
        if CLUSTERED {
            let [own_max, own_total] =
                Gather::at(GATHERS[0]).by_lane([max, total], [Self::empty().max, R::ZERO]);
            max = block::over_warp(own_max, R::max);
            total = block::over_warp(Self { max: own_max, total: own_total }.total_below(max), |a, b| a + b);
        }
        // Only a row of -inf sums to 0.
        Self { max: select(total == R::ZERO, -R::INFINITY, max), total }
    }
}

pub(super) fn run<T: Float, const V: usize, const CLUSTERED: bool, const GRADIENT: bool>(
    Args { problem, parts }: &Args,
) {
    let (row, rank, is_last) = match CLUSTERED {
        true => (cluster::index(), cluster::block_rank(), cluster::block_rank() + 1 == cluster::size()),
        false => (thread::block_idx_x(), 0, true),
    };
    let (row, first, part) =
        (row as usize, rank as usize * parts[0].width, if is_last { parts[1] } else { parts[0] });
    let (packs, is_leader) = (part.packs, thread::thread_idx_x() == 0);
    let start = |rows: Rows| rows.base.cast::<T>().offset(row * rows.stride + first);
    let (logits, label) = (start(problem.logits), problem.label(row));
    let gradient = Gradient::<T, V>::new(problem.dlogits, part, start(problem.dlogits.rows));
    let Some(class) = problem.targets.class(label.id, is_leader & is_last) else {
        problem.write_loss(label, &problem.column::<T>(row, 0, is_leader & (rank == 0)), None, T::Real::ZERO);
        if GRADIENT {
            gradient.clear();
        }
        return;
    };
    if CLUSTERED {
        Gather::at(GATHERS[0]).open();
    }
    if GRADIENT {
        packs.request(logits.cast());
    }
    let column = problem.column::<T>(row, class, is_leader & (class.wrapping_sub(first) < part.width));
    let widen = |pack: [u32; 4]| T::widen::<V>(pack.cast());

    let (mut own, loose) = ([Softmax::empty(); LOSS_SHARES], part.loose_column::<V>(0));
    let loose_logit =
        logits.offset(loose.unwrap_or(0)).load_if(loose.is_some(), T::round([-T::Real::INFINITY])[0]);
    let wait_for_cache = || {
        async_copy::wait::<0>();
        thread::sync_threads();
    };
    if GRADIENT {
        packs.for_each((logits.cast(), 0), wait_for_cache, |_, pack| own[0] = own[0].with(widen(pack)));
    } else {
        packs.read_once(logits.cast(), |share, pack| own[share] = own[share].with(widen(pack)));
    }
    own[0] = own[0].with(T::widen([loose_logit]));
    let softmax = if GRADIENT {
        Softmax::of_row::<CLUSTERED, 1>([own[0]])
    } else {
        Softmax::of_row::<CLUSTERED, _>(own)
    };
    let (floor, mut spread) = (problem.smoothing.floor.get::<T::Real>(), T::Real::ZERO);
    if problem.smoothing.is_applied && !problem.losses.is_null() {
        spread = self::spread::<T, V, CLUSTERED, GRADIENT>(logits, part, softmax.max, floor);
    }
    problem.write_loss(label, &column, Some(softmax), spread);
    if !GRADIENT {
        return;
    }

    let scale = problem.gradient_scale(label);
    let (factor, lowest) = (scale * softmax.total.recip(), -floor * scale);
    let dlogit = |logit: T::Real| {
        // A `softmax_weight` would take a register more. Like it, the square of the root keeps what is subnormal.
        let root = (logit - softmax.max).exp_half();
        (root * factor).fma(root, lowest)
    };
    // Worked out now, it takes one register through the pass.
    let of_target = column.gradient(softmax, scale, &problem.smoothing);
    let loose_logit = logits.offset(gradient.loose.unwrap_or(0)).load_if(gradient.loose.is_some(), T::ZEROED);
    packs.for_each(
        (logits.cast(), gradient.early_bytes),
        || {},
        |index, pack| {
            gradient.store_pack(index, widen(pack).map(dlogit));
        },
    );
    gradient.store_loose(dlogit(T::widen([loose_logit])[0]));
    thread::sync_threads();
    column.write_gradient(of_target);
}

/// The sum of `floor * (max - logit)` over a row. In a pass of its own, it does not cancel, and costs other losses no registers.
fn spread<T: Float, const V: usize, const CLUSTERED: bool, const CACHED: bool>(
    logits: Global<T>,
    part: Part,
    max: T::Real,
    floor: T::Real,
) -> T::Real {
    if CLUSTERED {
        Gather::at(GATHERS[1]).open();
    }
    let add = |sum: T::Real, logit: &T::Real| (max - *logit).fma(floor, sum);
    let mut own = [T::Real::ZERO; LOSS_SHARES];
    let mut visit =
        |share: usize, pack: [u32; 4]| own[share] = T::widen::<V>(pack.cast()).iter().fold(own[share], add);
    match CACHED {
        true => part.packs.for_each((logits.cast(), 0), || {}, |_, pack| visit(0, pack)),
        false => part.packs.read_once(logits.cast(), visit),
    }
    if let Some(column) = part.loose_column::<V>(0) {
        own[0] = add(own[0], &T::widen([logits.offset(column).load()])[0]);
    }
    let of_block = match CACHED {
        true => block::reduce(2, [own[0]], T::Real::ZERO, |a, b| a + b),
        false => block::reduce(2, own, T::Real::ZERO, |a, b| a + b),
    };
    match CLUSTERED {
        true => block::over_warp(Gather::at(GATHERS[1]).by_lane(of_block, T::Real::ZERO), |a, b| a + b),
        false => of_block,
    }
}

/// A row of the gradient, as aligned packs and the loose columns around them.
struct Gradient<T, const V: usize> {
    rows: GradientRows,
    end: u32,
    start: Global<T>,
    /// How far before that its pack 0 would start.
    early_bytes: u32,
    /// This thread's loose column.
    loose: Option<usize>,
}

impl<T: Float, const V: usize> Gradient<T, V> {
    fn new(rows: GradientRows, part: Part, start: Global<T>) -> Self {
        let early_bytes = start.address() as u32 % PACK_BYTES as u32;
        Self {
            rows,
            end: part.packs.end,
            start,
            early_bytes,
            loose: part.loose_column::<V>(early_bytes as usize / size_of::<T>()),
        }
    }

    fn store<const N: usize>(&self, at: Global<[T; N]>, mut values: [T::Real; N]) {
        if self.rows.accumulate {
            let old = T::widen(at.load());
            values = from_fn(|lane| old[lane] + values[lane]);
        }
        at.store(T::round(values));
    }

    fn store_pack(&self, index: u32, values: [T::Real; V]) {
        let packs = self.start.with_address(self.start.address() - u64::from(self.early_bytes)).cast();
        self.store(packs.offset(index as usize), values);
    }

    fn store_loose(&self, value: T::Real) {
        if let Some(column) = self.loose {
            self.store(self.start.offset(column).cast(), [value]);
        }
    }

    /// Writes zeros, unless the gradient accumulates.
    fn clear(&self) {
        let (dlogits, mut index) = (self.rows, FIRST + thread::thread_idx_x());
        if dlogits.accumulate {
            return;
        }
        while index < self.end {
            self.store_pack(index, [T::Real::ZERO; V]);
            index += thread::block_dim_x();
        }
        self.store_loose(T::Real::ZERO);
    }
}
