//! Drawing one class from each row of logits, with no sort.
//!
//! Top-k is a cut in the order of the classes. Top-p and min-p are done by rejection: draw a class, add up the weight of
//! those before it, and if that rules it out, draw again among those. A class that passes is as likely as it would be
//! after filtering, and the rounds grow only with the logarithm of `1 / p`.

use super::row::{Indices, Row, Rows, announce, key, number};
use super::select::greatest;
use core::f64::consts::LOG2_E;
use warpsmith_blocks::block;
use warpsmith_blocks::element::Float;
use warpsmith_blocks::ids::Ids;
use warpsmith_blocks::philox::Words;
use warpsmith_blocks::real::Real;
use warpsmith_simt::compact::Each;
use warpsmith_simt::{Global, Plain, thread};

/// A weight of 1 as an integer. Integer sums are exact, so a draw never lands on a weight of 0.
const UNIT: f64 = (1u64 << 32) as f64;
/// The weights are rounded, so a sum or a weight this near to its limit counts as equal to it.
const SLACK: f64 = 1.0 - 1e-6;

/// A number for each row, or one for all.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Setting {
    /// Dense, or null.
    pub values: Global<f32>,
    /// Otherwise.
    pub value: f32,
}

impl Setting {
    fn of(&self, row: usize) -> f32 {
        self.values.offset(row).load_if(!self.values.is_null(), self.value)
    }
}

/// The kernel's arguments. A block has a row.
#[repr(C)]
#[allow(missing_docs)]
pub struct Args {
    pub logits: Rows,
    pub temperature: Setting,
    pub top_p: Setting,
    pub min_p: Setting,
    /// Each row's, or else `top_k`.
    pub top_ks: Ids,
    pub top_k: i64,
    pub seeds: Ids,
    pub steps: Ids,
    pub classes: Indices,
}

/// A place in the order of the classes: by falling logit, and then by index.
#[derive(Clone, Copy)]
struct Place<R> {
    logit: R,
    index: u32,
}

/// The weights of a row's classes.
struct Weights<R> {
    max: R,
    /// What turns a difference of logits into an exponent of 2.
    rate: R,
}

impl<R: Real> Weights<R> {
    /// The exponential is in f32, which is as fine as a draw is.
    fn of(&self, logit: R) -> R {
        let exponent = ((logit - self.max) * self.rate).to_f64() as f32;
        R::of(exponent.exp2_fast().into())
    }

    /// The weight of a class if it is before `end`, which NaN and -inf never are, and otherwise 0.
    fn before(&self, end: Place<R>, logit: R, index: u32) -> R {
        let weight = self.of(logit);
        if (logit > end.logit) | (logit == end.logit) & (index < end.index) { weight } else { R::ZERO }
    }
}

pub(super) fn sample<T: Float, const V: usize>(args: &Args) {
    let (index, lowest) = (thread::block_idx_x() as usize, -T::Real::INFINITY);
    let [temperature, top_p, min_p] =
        [&args.temperature, &args.top_p, &args.min_p].each(|setting| setting.of(index));
    let top_k = if args.top_ks.is_present() { args.top_ks.read(index) } else { args.top_k };
    // Read again in each round, or the generator's keys would hold registers throughout.
    let words = || Words::new(args.seeds.read(index) as u64, args.steps.read(index) as u64);

    let (row, mut own) = (Row::<T, V>::new(&args.logits, index), Place { logit: lowest, index: 0 });
    row.prefetch();
    row.for_each(|logit, index| own = if logit > own.logit { Place { logit, index } } else { own });
    let max = block::reduce(0, [own.logit], lowest, Real::max);
    let class = if temperature > 0.0 && max.abs() < T::Real::INFINITY && top_k != 1 {
        let mut end = Place { logit: lowest, index: 0 };
        if 0 < top_k && top_k < row.width.into() {
            let key = |logit| key::<T>(if logit > lowest { logit } else { lowest });
            let kept = greatest(&row, top_k as u32, key(own.logit), key);
            if kept.key > key(lowest) {
                end = Place { logit: number::<T>(kept.key), index: kept.end };
            }
        }
        thread::sync_threads();
        let rate = T::Real::of(LOG2_E / f64::from(temperature))
            .max(T::Real::MIN_POSITIVE)
            .min(T::Real::of(f32::MAX.into()));
        reject(&row, &Weights { max, rate }, own.logit, end, [top_p, min_p], words)
    } else {
        block::reduce(1, [if own.logit == max { own.index } else { u32::MAX }], u32::MAX, u32::min)
    };
    if thread::thread_idx_x() == 0 {
        args.classes.store(index, class);
    }
}

/// Draws among the classes before `end` until one passes both filters. `own` is this thread's greatest logit.
fn reject<T: Float, const V: usize>(
    row: &Row<T, V>,
    weights: &Weights<T::Real>,
    own: T::Real,
    mut end: Place<T::Real>,
    [top_p, min_p]: [f32; 2],
    words: impl Fn() -> Words,
) -> u32 {
    let least = T::Real::of(if min_p > 1.0 { SLACK } else { f64::from(min_p) * SLACK });
    let is_too_light = |class: Place<T::Real>| weights.of(class.logit) < least;
    let (mut round, mut limit) = (0, 0);
    loop {
        let (words, mut sum) = (words(), T::Real::ZERO);
        if own >= end.logit {
            row.for_each(|logit, index| sum = sum + weights.before(end, logit, index));
        }
        let [first, second]: [u64; 2] = words.block_with(4 * round).0.cast();
        let weight = (sum.to_f64() * UNIT) as u64;
        let (drawn, total) = draw(weight, first);
        if round == 0 {
            limit = ((total as f64 * SLACK * f64::from(top_p)) as u64).max(1);
        } else if total < limit && !is_too_light(end) {
            return end.index;
        }
        let (owner, sum) = announced(drawn.is_some(), thread::thread_idx_x(), sum);
        end = draw_among(row, owner, |logit, index| weights.before(end, logit, index) * sum.recip(), second);
        // Only these threads have classes before the drawn one. Mostly their whole weight is little enough to save a pass.
        let most = block::reduce(1, [if own >= end.logit { weight } else { 0 }], 0, |a, b| a + b);
        if (most < limit || top_p >= 1.0 || top_p.is_nan()) && !is_too_light(end) {
            return end.index;
        }
        round += 1;
    }
}

/// Draws one of the classes of the thread `owner`, whose `weight`s add up to about 1.
fn draw_among<T: Float, const V: usize>(
    row: &Row<T, V>,
    owner: u32,
    weight: impl Fn(T::Real, u32) -> T::Real,
    word: u64,
) -> Place<T::Real> {
    let count = row.share().div_ceil(thread::block_dim_x());
    let class = |nth: u32| {
        let (logit, index) = row.element(owner, thread::thread_idx_x() * count + nth);
        (Place { logit, index }, (weight(logit, index).to_f64() * UNIT) as u64)
    };
    let (drawn, _) = draw((0..count).map(|nth| class(nth).1).sum(), word);
    let (mut found, mut nth) = (Place { logit: T::Real::ZERO, index: 0 }, 0);
    let mut rest = drawn;
    while let Some(left) = rest {
        let (place, weight) = class(nth);
        (found, rest, nth) = (place, left.checked_sub(weight), nth + 1);
    }
    let (index, logit) = announced(drawn.is_some(), found.index, found.logit);
    Place { logit, index }
}

/// Draws a thread by its `weight`. That one learns how far into its weight the `word` fell, and all learn the total.
fn draw(weight: u64, word: u64) -> (Option<u64>, u64) {
    let [before, total] = block::scan(0, weight, 0, |a, b| a + b);
    let point = ((u128::from(word) * u128::from(total)) >> 64) as u64;
    (point.checked_sub(before).filter(|&rest| rest < weight), total)
}

fn announced<R: Real>(is_known: bool, index: u32, value: R) -> (u32, R) {
    let [index, bits] = announce(is_known, [index.into(), value.to_f64().to_bits()]);
    (index as u32, R::of(f64::from_bits(bits)))
}
