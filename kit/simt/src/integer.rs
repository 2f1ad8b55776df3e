//! Integer instructions that LLVM does not choose by itself.

/// The low and the high word of `a * b`. LLVM would multiply in 64 bits, which takes twice the instructions.
pub fn mul_wide(a: u32, b: u32) -> [u32; 2] {
    forms! {
        ptx: {
            let (low, high);
            core::arch::asm!(
                "{{ .reg .b64 wide; mul.wide.u32 wide, {2}, {3}; mov.b64 {{{0}, {1}}}, wide; }}",
                out(reg32) low, out(reg32) high, in(reg32) a, in(reg32) b, options(pure, nomem, nostack),
            );
            [low, high]
        },
        cpu: a.carrying_mul(b, 0).into(),
    }
}

/// Four of the eight bytes of `low` and `high`. Each hex digit of `selector`, from 0 to 7, names one. With 8 added, it
/// gives eight copies of that byte's highest bit.
pub fn permute(low: u32, high: u32, selector: u32) -> u32 {
    forms! {
        ptx: compute!("prmt.b32 {}, {}, {}, {};", reg32, reg32 low, reg32 high, reg32 selector),
        cpu: {
            let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
            let byte = |digit: u32| (bytes[digit as usize & 7] as i8 >> if digit & 8 == 0 { 0 } else { 7 }) as u8;
            u32::from_le_bytes([0, 4, 8, 12].map(|shift| byte(selector >> shift)))
        },
    }
}

/// `word & mask ^ bits`, in one instruction. With two constants, ptxas would take two.
pub fn and_xor(word: u32, mask: u32, bits: u32) -> u32 {
    forms! {
        ptx: compute!("lop3.b32 {}, {}, {}, {}, 0x6a;", reg32, reg32 word, reg32 mask, reg32 bits),
        cpu: word & mask ^ bits,
    }
}
