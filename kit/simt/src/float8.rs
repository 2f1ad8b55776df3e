//! The 8-bit float types. Code that is compiled for Hopper converts e4m3 in hardware, and all other code gives the same
//! bits with about ten instructions.

use crate::float::{self, F16};
use crate::integer::permute;

/// The bits of a number with 4 of exponent and 3 of fraction. It has no infinity, and a NaN has all seven set.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct E4m3(pub u8);

/// The high byte of an [`F16`].
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct E5m2(pub u8);

impl E4m3 {
    /// The largest number.
    pub const MAX: f32 = 448.0;

    /// The four numbers in `word`, exactly, as two pairs of [`F16`].
    pub fn to_f16_pairs(word: u32) -> [u32; 2] {
        let by_shifting = |pair: u32| {
            let magnitudes = pair >> 1 & 0x3f80_3f80;
            let of_nans = (magnitudes + 0x0080_0080) & 0x4000_4000;
            // The exponents' biases differ by 8.
            float::mul_pairs::<F16>(pair & 0x8000_8000 | magnitudes | of_nans, 0x5c00_5c00)
        };
        forms! {
            ptx: if cfg!(hopper) {
                [
                    compute!("{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; cvt.rn.f16x2.e4m3x2 {0}, l; }}", reg32, reg32 word),
                    compute!("{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; cvt.rn.f16x2.e4m3x2 {0}, h; }}", reg32, reg32 word),
                ]
            } else {
                E5m2::to_f16_pairs(word).map(by_shifting)
            },
            cpu: E5m2::to_f16_pairs(word).map(by_shifting),
        }
    }

    /// Rounds two numbers to nearest, ties to even. Beyond [`MAX`](Self::MAX) they saturate, infinities too.
    pub fn round_pair([low, high]: [f32; 2]) -> u16 {
        let by_adding = || round::<3, 7>(low, Self::MAX) | round::<3, 7>(high, Self::MAX) << 8;
        forms! {
            ptx: if cfg!(hopper) {
                compute!("cvt.rn.satfinite.e4m3x2.f32 {}, {}, {};", reg16, reg32 high, reg32 low)
            } else {
                by_adding()
            },
            cpu: by_adding(),
        }
    }
}

impl E5m2 {
    /// The four numbers in `word`, exactly, as two pairs of [`F16`].
    pub fn to_f16_pairs(word: u32) -> [u32; 2] {
        [permute(word, 0, 0x1404), permute(word, 0, 0x3424)]
    }

    /// Rounds two numbers to nearest, ties to even. One that is too large becomes an infinity.
    pub fn round_pair([low, high]: [f32; 2]) -> u16 {
        // The code after the largest number's is that of infinity.
        round::<2, 15>(low, 65536.0) | round::<2, 15>(high, 65536.0) << 8
    }
}

/// The code of `value`, whose magnitude is first cut to `most`.
fn round<const FRACTION_BITS: u32, const BIAS: u32>(value: f32, most: f32) -> u16 {
    let (magnitude, dropped) = (float::abs_f32(value).min(most), 23 - FRACTION_BITS);
    let least_exponent = (128 - BIAS) << 23;
    let exponent = (magnitude.to_bits() & 0x7f80_0000).max(least_exponent);
    // In a sum with so large a power of two, the last place is that of the result.
    let significand = (magnitude + f32::from_bits(exponent + (dropped << 23))).to_bits();
    let code = if value.is_nan() { 0x7f } else { significand + ((exponent - least_exponent) >> dropped) };
    (code & 0x7f | value.to_bits() >> 24 & 0x80) as u16
}
