//! Element types.

use half::{bf16, f16};
use std::fmt;
use warpsmith_kernels::element::Type;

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
}

impl DType {
    /// Bytes in one element.
    pub fn size(self) -> usize {
        self.on_device().size()
    }

    /// The type that arithmetic on this float type is done in.
    pub(crate) fn real(self) -> Self {
        if self == Self::F64 { Self::F64 } else { Self::F32 }
    }

    /// The type that a kernel on `element` computes in, unless it only moves bits.
    pub(crate) fn accumulator_of(element: Type) -> Option<Self> {
        match element {
            Type::F16 | Type::Bf16 | Type::F32 => Some(Self::F32),
            Type::F64 => Some(Self::F64),
            _ => None,
        }
    }

    /// Elements in the widest access.
    pub(crate) fn lanes(self) -> usize {
        self.on_device().lanes()
    }

    pub(crate) fn on_device(self) -> Type {
        match self {
            Self::F16 => Type::F16,
            Self::Bf16 => Type::Bf16,
            Self::F32 => Type::F32,
            Self::F64 => Type::F64,
            Self::U8 => Type::U8,
            Self::U32 => Type::U32,
            Self::I32 => Type::I32,
            Self::I64 => Type::I64,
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

    /// `value`, rounded to this type.
    fn from_f64(value: f64) -> Self;

    /// The same number, exactly.
    fn to_f64(self) -> f64;
}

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
floats! {
    f16: f32, f16::from_f64;
    bf16: f32, bf16::from_f64;
    f32: f32, |value| value as f32;
    f64: f64, |value| value;
}

impl Id for u32 {}
impl Id for i32 {}
impl Id for i64 {}
