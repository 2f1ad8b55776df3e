//! The two types that kernels compute in, and their elementary functions.

use core::ops::{Add, Div, Mul, Neg, Sub};
use warpsmith_simt::{Plain, float};

/// f32 or f64.
pub trait Real:
    Plain
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    /// 0.
    const ZERO: Self;
    /// 1.
    const ONE: Self;
    /// Positive infinity.
    const INFINITY: Self;

    /// The nearest number to `value`. Constants are written so, to be exact in f64.
    fn of(value: f64) -> Self;
    /// The same number.
    fn to_f64(self) -> f64;
    /// `self * factor + addend`, rounded once.
    fn fma(self, factor: Self, addend: Self) -> Self;
}

macro_rules! reals {
    ($($type:ident: $fma:ident),*) => {$(
        impl Real for $type {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const INFINITY: Self = $type::INFINITY;

            fn of(value: f64) -> Self {
                value as Self
            }

            fn to_f64(self) -> f64 {
                self.into()
            }

            fn fma(self, factor: Self, addend: Self) -> Self {
                float::$fma(self, factor, addend)
            }
        }
    )*};
}
reals!(f32: fma_f32, f64: fma_f64);
