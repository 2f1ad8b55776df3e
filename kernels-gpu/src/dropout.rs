//! Dropout, and the generator that hands out its subsequences.

use crate::element::{Element, Float};
use crate::kernels;
use crate::philox::{Source, Words};
use crate::real::{Real, Scalar};
use crate::row::{Expression, Fragment, Row, Share, Slot};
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
}

impl Rule {
    /// No dropout.
    pub const KEEP_ALL: Self = Self {
        random: Source::new(0, 0, Global::NULL, 0),
        scale: Scalar::new(1.0),
        threshold: 0,
        drops_all: false,
    };

    /// Whether each of the `N` elements from `index` on is kept.
    pub fn keeps<const N: usize>(&self, words: &Words, index: usize) -> [bool; N] {
        words.at(index).map(|word| (word >= self.threshold) & !self.drops_all)
    }

    /// Dropout on a row of a dense tensor.
    pub fn on_row<S: Share, E: Expression<S>>(
        &self,
        row: Row<S>,
        values: E,
    ) -> Fragment<S, impl Expression<S> + use<S, E>> {
        let (rule, words, first) = (*self, self.random.open(), row.index() * row.width());
        Fragment::new(move |slot: Slot| {
            let mut pack = values.pack(slot);
            if rule.changes_nothing() || !slot.has(0) {
                return pack;
            }
            // Words that go unused cost nothing.
            let run = S::PACKED.then(|| rule.keeps::<8>(&words, first + slot.column));
            for lane in 0..S::LANES {
                let alone = || rule.keeps::<1>(&words, first + slot.column + slot.distance(lane))[0];
                pack[lane] = rule.apply(pack[lane], run.map_or_else(alone, |run| run[lane]));
            }
            pack
        })
    }

    /// Whether `p` is as good as 0.
    fn changes_nothing(&self) -> bool {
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

fn plain<T: Float, const V: usize, const MASK: bool>(Args { walk, rule }: &Args<1, 2>) {
    let share = walk.share::<V>();
    let (x, words) = (share.load::<T>(0), rule.random.open());
    share.for_each(|slot| {
        let (x, index) = (T::widen(x[slot]), share.index(slot));
        let words: [u32; V] = words.at_phase(index, if V > 1 { 0 } else { words.phase(index) });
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

    /// The same for an offset that is a multiple of 4, `p` below 1, no accumulation and no mask. With 16-bit elements the
    /// generator takes nearly as long as the memory, and only this many blocks overlap the two.
    PLAIN = "dropout_plain": Family<Args<1, 2>, Width> {
        types: [f16, bf16],
        variants: [packed = Width::Packed, single = Width::Single],
        bounds: Bounds { blocks_per_sm: 5, ..BOUNDS },
        body: plain::<T, { VARIANT.lanes(T::TYPE) }, false>,
    }

    /// That, with a mask to write.
    PLAIN_SAVING = "dropout_plain_saving": Family<Args<1, 2>, Width> {
        types: [f16, bf16],
        variants: [packed = Width::Packed, single = Width::Single],
        bounds: Bounds { blocks_per_sm: 5, ..BOUNDS },
        body: plain::<T, { VARIANT.lanes(T::TYPE) }, true>,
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
