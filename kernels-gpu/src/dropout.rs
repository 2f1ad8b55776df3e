//! Dropout.

use warpsmith_blocks::dropout::Rule;
use warpsmith_blocks::element::{Element, Float};
use warpsmith_blocks::kernels;
use warpsmith_blocks::walk::{BOUNDS, Walk, Width};
use warpsmith_simt::Bounds;
use warpsmith_simt::compact::{Each, from_fn};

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
        share.store_bits(1, slot, kept.each(u8::from));
    });
}

fn plain<T: Float, const V: usize, const DENSE: bool, const MASK: bool>(Args { walk, rule }: &Args<1, 2>) {
    let (words, share) = (rule.random.open(), if DENSE { walk.dense_share::<V>() } else { walk.share() });
    let x = share.load::<T>(0);
    share.for_each(|slot| {
        let (x, index) = (T::widen(x[slot]), share.index(slot));
        let words: [u32; V] = if V > 1 { words.at_plain(index) } else { words.at(index) };
        let kept = words.each(|word| word >= rule.threshold);
        share.store_bits(0, slot, T::round::<V>(from_fn(|i| rule.apply(x[i], kept[i]))));
        if MASK {
            share.store_bits(1, slot, kept.each(u8::from));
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

kernels! {
    #![list(FAMILIES)]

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
}
