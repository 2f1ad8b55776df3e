//! The 16-bit float types, and the arithmetic instructions that `core` has no name for.
//!
//! An approximate instruction is exact on the CPU executor, so the two can differ in the last bits.

use crate::mma::{Factor, Format};

/// The bits of an IEEE half-precision number.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct F16(pub u16);

/// The bits of a bfloat16 number.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Bf16(pub u16);

impl F16 {
    /// The two numbers in `word`, low half first.
    pub fn widen_pair(word: u32) -> [f32; 2] {
        forms! {
            ptx: [
                compute!("{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; cvt.f32.f16 {0}, l; }}", reg32, reg32 word),
                compute!("{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; cvt.f32.f16 {0}, h; }}", reg32, reg32 word),
            ],
            cpu: [word as u16, (word >> 16) as u16].map(|bits| half::f16::from_bits(bits).to_f32()),
        }
    }

    /// Rounds two numbers to nearest, into one word.
    pub fn round_pair([low, high]: [f32; 2]) -> u32 {
        forms! {
            ptx: compute!("cvt.rn.f16x2.f32 {}, {}, {};", reg32, reg32 high, reg32 low),
            cpu: join(half::f16::from_f32(low).to_bits(), half::f16::from_f32(high).to_bits()),
        }
    }
}

impl Bf16 {
    /// The two numbers in `word`, low half first.
    pub fn widen_pair(word: u32) -> [f32; 2] {
        [f32::from_bits(word << 16), f32::from_bits(word & 0xffff_0000)]
    }

    /// Rounds two numbers to nearest, into one word.
    pub fn round_pair([low, high]: [f32; 2]) -> u32 {
        forms! {
            ptx: compute!("cvt.rn.bf16x2.f32 {}, {}, {};", reg32, reg32 high, reg32 low),
            cpu: join(half::bf16::from_f32(low).to_bits(), half::bf16::from_f32(high).to_bits()),
        }
    }
}

#[cfg(not(target_arch = "nvptx64"))]
fn join(low: u16, high: u16) -> u32 {
    u32::from(low) | u32::from(high) << 16
}

/// The sums of two pairs of a 16-bit type.
pub fn add_pairs<T: Factor>(a: u32, b: u32) -> u32 {
    // For bf16, sm_80 has only the fused instruction.
    fma_pairs::<T>(a, if T::FORMAT == Format::F16 { 0x3c00_3c00 } else { 0x3f80_3f80 }, b)
}

/// The products of two pairs of a 16-bit type.
pub fn mul_pairs<T: Factor>(a: u32, b: u32) -> u32 {
    fma_pairs::<T>(a, b, 0x8000_8000)
}

/// The first or the `second` half of a `pair`, in both halves. An instruction on pairs takes that at no cost.
pub fn twice(pair: u32, second: bool) -> u32 {
    forms! {
        ptx: match second {
            false => compute!("{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; mov.b32 {0}, {{l, l}}; }}", reg32, reg32 pair),
            true => compute!("{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; mov.b32 {0}, {{h, h}}; }}", reg32, reg32 pair),
        },
        cpu: (if second { pair >> 16 } else { pair & 0xffff }) * 0x1_0001,
    }
}

/// `a * b + c` for pairs of a 16-bit type. The CPU rounds to f32 first, which changes no plain sum or product, and no
/// exact result.
pub fn fma_pairs<T: Factor>(a: u32, b: u32, c: u32) -> u32 {
    const { assert!(size_of::<T>() == 2) };
    forms! {
        ptx: match T::FORMAT {
            Format::F16 => compute!("fma.rn.f16x2 {}, {}, {}, {};", reg32, reg32 a, reg32 b, reg32 c),
            _ => compute!("fma.rn.bf16x2 {}, {}, {}, {};", reg32, reg32 a, reg32 b, reg32 c),
        },
        cpu: {
            let [a, b, c] = [a, b, c].map(|pair| crate::cpu::mma::widen_pair(T::FORMAT, pair));
            let results = [0, 1].map(|i| a[i] * b[i] + c[i]);
            if T::FORMAT == Format::F16 { F16::round_pair(results) } else { Bf16::round_pair(results) }
        },
    }
}

/// `a * b + c`, rounded once. rustc never fuses the two itself.
pub fn fma_f32(a: f32, b: f32, c: f32) -> f32 {
    forms!(ptx: compute!("fma.rn.f32 {}, {}, {}, {};", reg32, reg32 a, reg32 b, reg32 c), cpu: a.mul_add(b, c))
}

/// `a * b + c`, rounded once.
pub fn fma_f64(a: f64, b: f64, c: f64) -> f64 {
    forms!(ptx: compute!("fma.rn.f64 {}, {}, {}, {};", reg64, reg64 a, reg64 b, reg64 c), cpu: a.mul_add(b, c))
}

/// The larger number, or NaN if either is.
pub fn max_f32(a: f32, b: f32) -> f32 {
    forms! {
        ptx: compute!("max.NaN.f32 {}, {}, {};", reg32, reg32 a, reg32 b),
        cpu: if a.is_nan() || b.is_nan() { f32::NAN } else { core::cmp::max_by(a, b, f32::total_cmp) },
    }
}

/// The smaller number, or NaN if either is.
pub fn min_f32(a: f32, b: f32) -> f32 {
    forms! {
        ptx: compute!("min.NaN.f32 {}, {}, {};", reg32, reg32 a, reg32 b),
        cpu: if a.is_nan() || b.is_nan() { f32::NAN } else { core::cmp::min_by(a, b, f32::total_cmp) },
    }
}

macro_rules! unary_instructions {
    ($($(#[$doc:meta])* $name:ident($x:ident: $type:ty) = $opcode:literal in $class:ident, $cpu:expr;)*) => {$(
        $(#[$doc])*
        pub fn $name($x: $type) -> $type {
            forms!(ptx: compute!(concat!($opcode, " {}, {};"), $class, $class $x), cpu: $cpu)
        }
    )*};
}

// The special-function unit knows no subnormal numbers, so a form without `.ftz` takes three more instructions.
unary_instructions! {
    /// `|x|`, which the next instruction takes at no cost. LLVM would mask the sign, to keep a NaN's bits.
    abs_f32(x: f32) = "abs.f32" in reg32, x.abs();
    /// `-x`, likewise. LLVM would flip the sign of what an `asm!` gives with an instruction of its own.
    neg_f32(x: f32) = "neg.f32" in reg32, -x;
    /// The nearest integer, ties to even.
    round_f32(x: f32) = "cvt.rni.f32.f32" in reg32, x.round_ties_even();
    /// The nearest integer, ties to even.
    round_f64(x: f64) = "cvt.rni.f64.f64" in reg64, x.round_ties_even();
    /// The square root, to 1 ulp.
    sqrt_f32(x: f32) = "sqrt.approx.f32" in reg32, x.sqrt();
    /// The square root, correctly rounded.
    sqrt_f64(x: f64) = "sqrt.rn.f64" in reg64, x.sqrt();
    /// `1 / sqrt(x)`, to 2 ulp.
    rsqrt_f32(x: f32) = "rsqrt.approx.f32" in reg32, f64::from(x).sqrt().recip() as f32;
    /// `1 / x`, to 1 ulp. A subnormal operand or result counts as 0.
    recip_flushed_f32(x: f32) = "rcp.approx.ftz.f32" in reg32, flush(flush(x).recip());
    /// `2^x`, to 2 ulp.
    exp2_f32(x: f32) = "ex2.approx.f32" in reg32, x.exp2();
    /// `2^x`, to 2 ulp. A subnormal result is 0.
    exp2_flushed_f32(x: f32) = "ex2.approx.ftz.f32" in reg32, flush(x.exp2());
    /// The logarithm to base 2. Near 1 its error is absolute: up to 2^-22.
    log2_f32(x: f32) = "lg2.approx.f32" in reg32, x.log2();
}

#[cfg(not(target_arch = "nvptx64"))]
pub(crate) fn flush(x: f32) -> f32 {
    if x.is_subnormal() { 0f32.copysign(x) } else { x }
}

/// `a + b` if `condition` holds, and otherwise `a`: one instruction, where a select would make two.
pub fn add_if_f32(condition: bool, a: f32, b: f32) -> f32 {
    forms! {
        ptx: {
            let mut sum = a;
            core::arch::asm!(
                "{{ .reg .pred p; setp.ne.u32 p, {1}, 0; @p add.rn.f32 {0}, {0}, {2}; }}",
                inout(reg32) sum, in(reg32) u32::from(condition), in(reg32) b, options(pure, nomem, nostack),
            );
            sum
        },
        cpu: if condition { a + b } else { a },
    }
}
