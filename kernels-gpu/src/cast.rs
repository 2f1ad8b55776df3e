//! Conversions among the float types, with one rounding.

use warpsmith_blocks::element::{Element, Float, Type, names, round_to_odd};
use warpsmith_blocks::kernels;
use warpsmith_blocks::real::Real;
use warpsmith_blocks::walk::{BOUNDS, Walk, Width};
use warpsmith_simt::compact::Each;

fn cast<From: Float, To: Float, const V: usize>(walk: &Walk<1, 1>) {
    let share = walk.share::<V>();
    let packs = share.load::<From>(0);
    let rounds_twice = const { size_of::<From>() == 8 && size_of::<To>() <= 2 };
    let convert = |value: f64| Real::of(if rounds_twice { round_to_odd(value).into() } else { value });
    share.for_each(|slot| {
        share.store_bits(0, slot, To::round(From::widen(packs[slot]).each(|value| convert(value.to_f64()))));
    });
}

/// The wider type fills an access.
const fn lanes(width: Width, from: Type, to: Type) -> usize {
    width.lanes(if from.size() > to.size() { from } else { to })
}

macro_rules! casts {
    ($($family:ident = $name:tt: $from:ident => $to:tt;)*) => {
        kernels! {
            #![list(FAMILIES)]
            $(
            #[doc = concat!("Converts ", stringify!($from), " to the kernel's type.")]
            $family = $name: Family<Walk<1, 1>, Width> {
                types: $to,
                variants: [packed = Width::Packed, single = Width::Single],
                bounds: BOUNDS,
                body: cast::<names::$from, T, { lanes(VARIANT, <names::$from>::TYPE, T::TYPE) }>,
            }
        )*}
    };
}

casts! {
    FROM_F16 = "cast_f16": f16 => [bf16, f32, f64, e4m3, e5m2];
    FROM_BF16 = "cast_bf16": bf16 => [f16, f32, f64, e4m3, e5m2];
    FROM_F32 = "cast_f32": f32 => [f16, bf16, f64, e4m3, e5m2];
    FROM_F64 = "cast_f64": f64 => [f16, bf16, f32, e4m3, e5m2];
    FROM_E4M3 = "cast_e4m3": e4m3 => [f16, bf16, f32, f64, e5m2];
    FROM_E5M2 = "cast_e5m2": e5m2 => [f16, bf16, f32, f64, e4m3];
}
