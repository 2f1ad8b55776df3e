//! Element types.

use crate::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use std::fmt;
use warpsmith_blocks::element::Type;
use warpsmith_blocks::element::round_to_odd;

/// An element type, for choosing one at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// [`f16`](struct@f16)
    F16,
    /// [`bf16`]
    Bf16,
    /// [`f32`]
    F32,
    /// [`f64`]
    F64,
    /// [`u8`]
    U8,
    /// [`u32`]
    U32,
    /// [`i32`]
    I32,
    /// [`i64`]
    I64,
    /// [`F8E4M3`]
    F8E4M3,
    /// [`F8E5M2`]
    F8E5M2,
}

impl DType {
    /// Bytes in one element.
    #[inline]
    pub fn size(self) -> usize {
        self.on_device().size()
    }

    /// The type that arithmetic on this float type is done in.
    #[inline]
    pub fn real(self) -> Self {
        if self == Self::F64 { Self::F64 } else { Self::F32 }
    }

    /// The type that a kernel on `element` computes in, unless it only moves bits.
    pub(crate) fn accumulator_of(element: Type) -> Option<Self> {
        match element {
            Type::E4m3 | Type::E5m2 | Type::F16 | Type::Bf16 | Type::F32 => Some(Self::F32),
            Type::F64 => Some(Self::F64),
            _ => None,
        }
    }

    /// Elements in the widest access.
    #[inline]
    pub fn lanes(self) -> usize {
        self.on_device().lanes()
    }

    /// The type as kernels name it.
    #[inline]
    pub fn on_device(self) -> Type {
        match self {
            Self::F16 => Type::F16,
            Self::Bf16 => Type::Bf16,
            Self::F32 => Type::F32,
            Self::F64 => Type::F64,
            Self::U8 => Type::U8,
            Self::U32 => Type::U32,
            Self::I32 => Type::I32,
            Self::I64 => Type::I64,
            Self::F8E4M3 => Type::E4m3,
            Self::F8E5M2 => Type::E5m2,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A type that a tensor can hold.
pub trait Element: bytemuck::Pod + PartialOrd + fmt::Debug + Send + Sync + sealed::Sealed {
    /// Its run-time name.
    const DTYPE: DType;
}

/// An element that the arithmetic ops take: `f16`, `bf16`, `f32` or `f64`.
pub trait Float: Element {
    /// The type that ops compute and keep statistics in: `f32`, or `f64` for `f64`.
    type Accumulator: Float;

    /// The nearest number to `value`, ties to even.
    fn from_f64(value: f64) -> Self;

    /// The same number, exactly.
    fn to_f64(self) -> f64;
}

/// An element that can be cast: a [`Float`], [`F8E4M3`] or [`F8E5M2`].
pub trait AnyFloat: Element {}

impl<T: Float> AnyFloat for T {}
impl AnyFloat for F8E4M3 {}
impl AnyFloat for F8E5M2 {}

/// An element that can number rows: `u32`, `i32` or `i64`.
pub trait Id: Element {}

macro_rules! elements {
    ($($type:ty = $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f16 = F16, bf16 = Bf16, f32 = F32, f64 = F64, u8 = U8, u32 = U32, i32 = I32, i64 = I64);
elements!(F8E4M3 = F8E4M3, F8E5M2 = F8E5M2);

macro_rules! floats {
    ($($type:ty: $accumulator:ty, $round:expr;)*) => {$(
        impl Float for $type {
            type Accumulator = $accumulator;

            fn from_f64(value: f64) -> Self {
                $round(value)
            }

            fn to_f64(self) -> f64 {
                self.into()
            }
        }
    )*};
}
// `half`'s own `from_f64` drops low bits before it rounds, and so takes a number just past a tie for the tie.
floats! {
    f16: f32, |value| f16::from_f32(round_to_odd(value));
    bf16: f32, |value| bf16::from_f32(round_to_odd(value));
    f32: f32, |value| value as f32;
    f64: f64, |value| value;
}

impl Id for u32 {}
impl Id for i32 {}
impl Id for i64 {}

#[cfg(test)]
mod tests {
    use super::*;

    /// At and on both sides of the tie between each two neighbours, up to the one before infinity.
    fn check_every_tie<T: Float>(infinity: T) {
        let number = |bits: u16| bytemuck::cast::<u16, T>(bits).to_f64();
        let last = bytemuck::cast::<T, u16>(infinity) - 1;
        for low in 0..=last {
            let step = low.min(last - 1);
            let tie = number(low) + (number(step + 1) - number(step)) / 2.0;
            for (value, bits) in [(tie.next_down(), low), (tie, low + low % 2), (tie.next_up(), low + 1)] {
                let found = [value, -value].map(|value| bytemuck::cast::<T, u16>(T::from_f64(value)));
                assert_eq!(found, [bits, bits | 0x8000], "{value:e} as {}", T::DTYPE);
            }
        }
        let ends = [1e-300, 1e300, f64::INFINITY].map(|value| T::from_f64(value).to_f64());
        assert_eq!(ends, [0.0, f64::INFINITY, f64::INFINITY]);
        assert!(T::from_f64(f64::NAN).to_f64().is_nan());
    }

    #[test]
    fn the_16_bit_types_round_once() {
        check_every_tie(f16::INFINITY);
        check_every_tie(bf16::INFINITY);
    }
}
