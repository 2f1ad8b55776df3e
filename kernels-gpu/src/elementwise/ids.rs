//! Arithmetic on integers, for positions and lengths.

use core::num::Wrapping;
use core::ops::Add;
use warpsmith_blocks::element::Element;
use warpsmith_blocks::kernels;
use warpsmith_blocks::walk::{BOUNDS, Walk, Width};
use warpsmith_simt::compact::from_fn;

fn add<T: Element, const V: usize>(walk: &Walk<2, 1>)
where
    Wrapping<T>: Add<Output = Wrapping<T>>,
{
    let share = walk.share::<V>();
    let (a, b) = (share.load::<T>(0), share.load::<T>(1));
    share.for_each(|slot| {
        share.store_bits(0, slot, from_fn(|i| (Wrapping(a[slot][i]) + Wrapping(b[slot][i])).0))
    });
}

kernels! {
    #![list(FAMILIES)]

    /// Signed integers wrap as the unsigned ones do.
    ADD_IDS = "add_ids": Family<Walk<2, 1>, Width> {
        types: [u32, u64],
        variants: [packed = Width::Packed, single = Width::Single],
        bounds: BOUNDS,
        body: add::<T, { VARIANT.lanes(T::TYPE) }>,
    }
}
