//! The 8-bit float types.
//!
//! They are not those of the crate `float8`, which takes e4m3's 448 for an infinity. Both are a byte, so `bytemuck` casts
//! one to the other.

use std::cmp::Ordering;
use std::fmt;
use warpsmith_blocks::element::Float;
use warpsmith_simt::float8::{E4m3, E5m2};

macro_rules! float8 {
    ($($(#[$doc:meta])* $name:ident($on_device:ident), up to $max:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        pub struct $name(u8);

        // SAFETY: it is one byte, of any value.
        unsafe impl bytemuck::Zeroable for $name {}
        // SAFETY: as above.
        unsafe impl bytemuck::Pod for $name {}

        impl $name {
            /// The largest finite number.
            pub const MAX: Self = Self($max);

            /// The number with these `bits`.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// Its bits.
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// The nearest number to `value`, ties to even.
            pub fn from_f32(value: f32) -> Self {
                Self($on_device::round([value])[0].0)
            }

            /// The same number, exactly.
            pub fn to_f32(self) -> f32 {
                $on_device::widen([$on_device(self.0)])[0]
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), f)
            }
        }
    )*};
}

float8! {
    /// An 8-bit float up to 448: PyTorch's `float8_e4m3fn`. It has no infinity, so whatever is larger becomes 448.
    F8E4M3(E4m3), up to 0x7e;
    /// An 8-bit float up to 57344, with infinities: PyTorch's `float8_e5m2`. It is only stored and cast.
    F8E5M2(E5m2), up to 0x7b;
}
