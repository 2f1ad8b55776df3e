//! Element types: how they are stored, widened for arithmetic, and rounded once on the way back.

use crate::real::Real;
use core::fmt::Debug;
use warpsmith_simt::Plain;
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::float::{Bf16, F16};
use warpsmith_simt::float8::{E4m3, E5m2};

/// The widest access, in bytes.
pub const PACK_BYTES: usize = 16;

/// An element type, at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[allow(missing_docs)]
pub enum Type {
    F16,
    Bf16,
    F32,
    F64,
    U8,
    U16,
    U32,
    U64,
    I32,
    I64,
    E4m3,
    E5m2,
}

impl Type {
    /// Bytes in an element.
    pub const fn size(self) -> usize {
        match self {
            Self::U8 | Self::E4m3 | Self::E5m2 => 1,
            Self::F16 | Self::Bf16 | Self::U16 => 2,
            Self::F32 | Self::U32 | Self::I32 => 4,
            Self::F64 | Self::U64 | Self::I64 => 8,
        }
    }

    /// Elements in the widest access.
    pub const fn lanes(self) -> usize {
        PACK_BYTES / self.size()
    }

    /// The unsigned integer of the same size, for kernels that only move bits.
    pub const fn bits(self) -> Self {
        match self.size() {
            1 => Self::U8,
            2 => Self::U16,
            4 => Self::U32,
            _ => Self::U64,
        }
    }

    /// The type that arithmetic on this float type is done in.
    pub const fn real(self) -> Self {
        if matches!(self, Self::F64) { Self::F64 } else { Self::F32 }
    }
}

/// The element types under the names that entries carry.
#[allow(non_camel_case_types, missing_docs)]
pub mod names {
    pub use core::primitive::{f32, f64, u8, u16, u32, u64};
    pub type f16 = super::F16;
    pub type bf16 = super::Bf16;
    pub type e4m3 = super::E4m3;
    pub type e5m2 = super::E5m2;
}

/// A type that tensors hold.
pub trait Element: Plain + Debug {
    /// Its run-time name.
    const TYPE: Type;
}

macro_rules! elements {
    ($($type:ty = $name:ident),*) => {$(
        impl Element for $type {
            const TYPE: Type = Type::$name;
        }
    )*};
}
elements!(F16 = F16, Bf16 = Bf16, f32 = F32, f64 = F64, u8 = U8, u16 = U16, u32 = U32, u64 = U64);
elements!(E4m3 = E4m3, E5m2 = E5m2);

/// A floating-point element.
pub trait Float: Element {
    /// The type that arithmetic is done in: f32, or f64 for f64.
    type Real: Real + Float<Real = Self::Real>;

    /// The same numbers, exactly.
    fn widen<const N: usize>(stored: [Self; N]) -> [Self::Real; N];

    /// The nearest numbers, ties to even.
    fn round<const N: usize>(values: [Self::Real; N]) -> [Self; N];
}

macro_rules! full_width_floats {
    ($($type:ty),*) => {$(
        impl Float for $type {
            type Real = Self;

            fn widen<const N: usize>(stored: [Self; N]) -> [Self; N] {
                stored
            }

            fn round<const N: usize>(values: [Self; N]) -> [Self; N] {
                values
            }
        }
    )*};
}
full_width_floats!(f32, f64);

// The hardware converts 16-bit numbers two at a time. An odd one out is paired with 0.
macro_rules! half_width_floats {
    ($($type:ident),*) => {$(
        impl Float for $type {
            type Real = f32;

            fn widen<const N: usize>(stored: [Self; N]) -> [f32; N] {
                let mut values = [0.0; N];
                let (pairs, odd) = stored.as_chunks::<2>();
                for i in 0..N / 2 {
                    [values[2 * i], values[2 * i + 1]] = Self::widen_pair(pairs[i].cast());
                }
                if let [last] = odd {
                    values[N - 1] = Self::widen_pair(last.0.into())[0];
                }
                values
            }

            fn round<const N: usize>(values: [f32; N]) -> [Self; N] {
                let mut stored = [Self(0); N];
                let (pairs, odd) = stored.as_chunks_mut::<2>();
                for i in 0..N / 2 {
                    pairs[i] = Self::round_pair([values[2 * i], values[2 * i + 1]]).cast();
                }
                if let [last] = odd {
                    *last = Self(Self::round_pair([values[N - 1], 0.0]) as u16);
                }
                stored
            }
        }
    )*};
}
half_width_floats!(F16, Bf16);

macro_rules! byte_floats {
    ($($type:ident),*) => {$(
        impl Float for $type {
            type Real = f32;

            fn widen<const N: usize>(stored: [Self; N]) -> [f32; N] {
                let (fours, rest) = stored.as_chunks::<4>();
                from_fn(|i| {
                    let (word, place) = match i / 4 < fours.len() {
                        true => (fours[i / 4].cast(), i % 4),
                        false => (rest[i % 4].0.into(), 0),
                    };
                    F16::widen_pair(Self::to_f16_pairs(word)[place / 2])[place % 2]
                })
            }

            fn round<const N: usize>(values: [f32; N]) -> [Self; N] {
                let mut stored = [Self(0); N];
                let (pairs, odd) = stored.as_chunks_mut::<2>();
                for i in 0..N / 2 {
                    pairs[i] = Self::round_pair([values[2 * i], values[2 * i + 1]]).cast();
                }
                if let [last] = odd {
                    *last = Self(Self::round_pair([values[N - 1], 0.0]) as u8);
                }
                stored
            }
        }
    )*};
}
byte_floats!(E4m3, E5m2);

/// `value` truncated, with the last bit set if that lost anything. The result is a tie between two shorter
/// numbers only if `value` is, so rounding it again gives what rounding `value` would.
pub fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    let truncated = nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs());
    f32::from_bits(truncated | u32::from(f64::from(nearest) != value))
}
