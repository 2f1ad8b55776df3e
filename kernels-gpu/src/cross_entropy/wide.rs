//! Cross-entropy over a vocabulary: a block takes a row, in one pass for the loss and another for the gradient.
//!
//! The first pass takes packs that count from the row's start, so the order of its sum does not depend on where the
//! row lies. The second takes packs that are aligned in the gradient.

pub use super::packs::Packs;

use super::packs::FIRST;
use super::{Problem, Softmax};
use crate::block;
use crate::element::{Float, PACK_BYTES, Type};
use crate::real::{Real, select};
use crate::row::Rows;
use core::array::from_fn;
use warpsmith_simt::{Global, Plain, async_copy, thread};

/// The most threads in a block.
pub const THREADS: u32 = 512;

/// How many such blocks must fit a multiprocessor. The f64 exponential needs the registers of two.
pub const fn blocks_per_sm(element: Type) -> u32 {
    if matches!(element, Type::F64) { 1 } else { 2 }
}

/// The arguments of [`WIDE`](super::WIDE), whose grid has a block for each row.
#[repr(C)]
pub struct Args {
    /// The operands.
    pub problem: Problem,
    /// Columns in a row.
    pub width: usize,
    /// How passes go over it.
    pub packs: Packs,
}

impl Args {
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

    fn of_block(self) -> Self {
        let max = block::reduce(0, self.max, -R::INFINITY, R::max);
        let total = block::reduce(1, self.total_below(max), R::ZERO, |a, b| a + b);
        // Only a row of -inf sums to 0.
        Self { max: select(total == R::ZERO, -R::INFINITY, max), total }
    }
}

pub(super) fn run<T: Float, const V: usize>(args: &Args) {
    let Args { problem, packs, .. } = args;
    let (row, is_leader) = (thread::block_idx_x() as usize, thread::thread_idx_x() == 0);
    let start = |rows: Rows| rows.base.cast::<T>().offset(row * rows.stride);
    let (logits, label) = (start(problem.logits), problem.label(row));
    let gradient = Gradient::<T, V>::new(args, start(problem.dlogits.rows));
    let Some(class) = problem.targets.class(label.id, is_leader) else {
        problem.write_loss(label, &problem.column::<T>(row, 0, is_leader), None);
        return gradient.clear();
    };
    packs.request(logits.cast());
    let column = problem.column::<T>(row, class, is_leader);
    let widen = |pack: [u32; 4]| T::widen::<V>(pack.cast());

    let (mut own, loose) = (Softmax::empty(), args.loose_column::<V>(0));
    let loose_logit =
        logits.offset(loose.unwrap_or(0)).load_if(loose.is_some(), T::round([-T::Real::INFINITY])[0]);
    let wait_for_cache = || {
        async_copy::wait::<0>();
        thread::sync_threads();
    };
    packs.for_each((logits.cast(), 0), wait_for_cache, |_, pack| own = own.with(widen(pack)));
    let softmax = own.with(T::widen([loose_logit])).of_block();
    problem.write_loss(label, &column, Some(softmax));
    if !problem.dlogits.rows.is_present() {
        return;
    }

    let scale = problem.gradient_scale(label);
    let factor = scale * softmax.total.recip();
    let slope = |logit: T::Real| (logit - softmax.max).exp_fast() * factor;
    let loose_logit = logits.offset(gradient.loose.unwrap_or(0)).load_if(gradient.loose.is_some(), T::ZEROED);
    packs.for_each(
        (logits.cast(), gradient.early_bytes),
        || {},
        |index, pack| {
            gradient.store_pack(index, widen(pack).map(slope));
        },
    );
    gradient.store_loose(slope(T::widen([loose_logit])[0]));
    thread::sync_threads();
    column.write_gradient(softmax, scale);
}

/// A row of the gradient, as aligned packs and the loose columns around them.
struct Gradient<'a, T, const V: usize> {
    args: &'a Args,
    start: Global<T>,
    /// How far before that its pack 0 would start.
    early_bytes: u32,
    /// This thread's loose column.
    loose: Option<usize>,
}

impl<'a, T: Float, const V: usize> Gradient<'a, T, V> {
    fn new(args: &'a Args, start: Global<T>) -> Self {
        let early_bytes = start.address() as u32 % PACK_BYTES as u32;
        Self {
            args,
            start,
            early_bytes,
            loose: args.loose_column::<V>(early_bytes as usize / size_of::<T>()),
        }
    }

    fn store<const N: usize>(&self, at: Global<[T; N]>, mut values: [T::Real; N]) {
        if self.args.problem.dlogits.accumulate {
            let old = T::widen(at.load());
            values = from_fn(|lane| old[lane] + values[lane]);
        }
        at.store(T::round(values));
    }

    fn store_pack(&self, index: u32, values: [T::Real; V]) {
        let packs = Global::at(self.start.address() - u64::from(self.early_bytes));
        self.store(packs.offset(index as usize), values);
    }

    fn store_loose(&self, value: T::Real) {
        if let Some(column) = self.loose {
            self.store(self.start.offset(column).cast(), [value]);
        }
    }

    /// Writes zeros, if the gradient is wanted.
    fn clear(&self) {
        let (dlogits, mut index) = (self.args.problem.dlogits, FIRST + thread::thread_idx_x());
        if !dlogits.rows.is_present() || dlogits.accumulate {
            return;
        }
        while index < self.args.packs.end {
            self.store_pack(index, [T::Real::ZERO; V]);
            index += thread::block_dim_x();
        }
        self.store_loose(T::Real::ZERO);
    }
}
