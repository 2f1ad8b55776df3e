//! Dropout, and the generator that hands out its subsequences.

mod rows;

pub use rows::{Mask, OnRows};

use crate::element::{Element, Float};
use crate::kernels;
use crate::philox::{Source, Words};
use crate::real::{Real, Scalar};
use crate::walk::{BOUNDS, Walk, Width};
use core::array::from_fn;
use warpsmith_simt::{Bounds, Global, thread};

/// Which elements are kept, and how they are scaled.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Rule {
    /// A word for each element.
    pub random: Source,
    /// `1 / (1 - p)`.
    pub scale: Scalar,
    /// The least word that keeps its element.
    pub threshold: u32,
    /// Whether the threshold is really 2^32.
    pub drops_all: bool,
    /// Whether `p` is neither 0 nor 1, and the operand's words are [plain](Source::is_plain).
    pub is_plain: bool,
}

impl Rule {
    /// No dropout.
    pub const KEEP_ALL: Self = Self {
        random: Source::new(0, 0, Global::NULL, 0),
        scale: Scalar::new(1.0),
        threshold: 0,
        drops_all: false,
        is_plain: false,
    };

    /// Whether each of the `N` elements from `index` on is kept.
    fn keeps<const N: usize>(&self, words: &Words, index: usize) -> [bool; N] {
        words.at(index).map(|word| (word >= self.threshold) & !self.drops_all)
    }

    /// Whether `p` is as good as 0.
    pub fn changes_nothing(&self) -> bool {
        self.threshold == 0 && !self.drops_all && self.scale.get::<f64>() == 1.0
    }

    /// A dropped element is 0 even if it was NaN.
    pub fn apply<R: Real>(&self, value: R, kept: bool) -> R {
        if kept { value * self.scale.get() } else { R::ZERO }
    }
}

/// The arguments of the kernels that drop elements.
#[repr(C)]
pub struct Args<const I: usize, const O: usize> {
    /// The values, and then the mask, as an input or as an optional output.
    pub walk: Walk<I, O>,
    /// What to drop.
    pub rule: Rule,
}

fn dropout<T: Float, const V: usize>(Args { walk, rule }: &Args<1, 2>) {
    let share = walk.share::<V>();
    let (x, words) = (share.load::<T>(0), rule.random.open());
    share.for_each(|slot| {
        let (x, kept) = (T::widen(x[slot]), rule.keeps::<V>(&words, share.index(slot)));
        share.store::<T>(0, slot, from_fn(|i| rule.apply(x[i], kept[i])));
        share.store_bits(1, slot, kept.map(u8::from));
    });
}

fn plain<T: Float, const V: usize, const DENSE: bool, const MASK: bool>(Args { walk, rule }: &Args<1, 2>) {
    let (words, share) = (rule.random.open(), if DENSE { walk.dense_share::<V>() } else { walk.share() });
    let x = share.load::<T>(0);
    share.for_each(|slot| {
        let (x, index) = (T::widen(x[slot]), share.index(slot));
        let words: [u32; V] = if V > 1 { words.at_plain(index) } else { words.at(index) };
        let kept = words.map(|word| word >= rule.threshold);
        share.store_bits(0, slot, T::round::<V>(from_fn(|i| rule.apply(x[i], kept[i]))));
        if MASK {
            share.store_bits(1, slot, kept.map(u8::from));
        }
    });
}

fn masked<T: Float, const V: usize>(Args { walk, rule }: &Args<2, 1>) {
    let share = walk.share::<V>();
    let (x, mask) = (share.load::<T>(0), share.load::<u8>(1));
    share.for_each(|slot| {
        let x = T::widen(x[slot]);
        share.store::<T>(0, slot, from_fn(|i| rule.apply(x[i], mask[slot][i] != 0)));
    });
}

/// The arguments of [`DRAW`].
#[repr(C)]
pub struct DrawArgs {
    /// The generator's next subsequence.
    pub next: Global<u64>,
    /// Receives it.
    pub drawn: Global<u64>,
}

fn draw(args: &DrawArgs) {
    if thread::thread_idx_x() == 0 {
        let subsequence = args.next.load();
        args.drawn.store(subsequence);
        args.next.store(subsequence.wrapping_add(1));
    }
}

kernels! {
    /// Dropout from the generator, which is also its own backward pass.
    DROPOUT = "dropout": Family<Args<1, 2>, Width> {
        types: [f16, bf16, f32, f64],
        variants: [packed = Width::Packed, single = Width::Single],
        bounds: Bounds { blocks_per_sm: 3, ..BOUNDS },
        body: dropout::<T, { VARIANT.lanes(T::TYPE) }>,
    }

    /// The same for a plain rule, no accumulation and no mask. With 16-bit elements the generator takes nearly as long
    /// as the memory, so every other instruction counts, and only this many blocks overlap the two.
    PLAIN = "dropout_plain": Family<Args<1, 2>, Width> {
        types: [f16, bf16, f32],
        variants: [dense = Width::Dense, packed = Width::Packed, single = Width::Single],
        bounds: Bounds { blocks_per_sm: 5, ..BOUNDS },
        body: plain::<T, { VARIANT.lanes(T::TYPE) }, { matches!(VARIANT, Width::Dense) }, false>,
    }

    /// That, with a mask to write.
    PLAIN_SAVING = "dropout_plain_saving": Family<Args<1, 2>, Width> {
        types: [f16, bf16, f32],
        variants: [dense = Width::Dense, packed = Width::Packed, single = Width::Single],
        bounds: Bounds { blocks_per_sm: 5, ..BOUNDS },
        body: plain::<T, { VARIANT.lanes(T::TYPE) }, { matches!(VARIANT, Width::Dense) }, true>,
    }

    /// Dropout from a saved mask.
    MASKED = "dropout_masked": Family<Args<2, 1>, Width> {
        types: [f16, bf16, f32, f64],
        variants: [packed = Width::Packed, single = Width::Single],
        bounds: BOUNDS,
        body: masked::<T, { VARIANT.lanes(T::TYPE) }>,
    }

    /// Takes a generator's next subsequence.
    DRAW = "generator": Family<DrawArgs, ()> {
        types: [u64],
        variants: [draw = ()],
        bounds: BOUNDS,
        body: draw,
    }
}
