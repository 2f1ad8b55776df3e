//! Telling the L2 cache what to give up first.

/// A hint on how soon L2 evicts the lines that a copy touches. It changes no result.
#[derive(Clone, Copy, Debug)]
pub struct Eviction(#[cfg(target_arch = "nvptx64")] pub(crate) u64);

impl Eviction {
    /// Before other lines: for data that streams through, and should not displace what is used again.
    pub fn first() -> Self {
        forms!(ptx: Self(compute!("createpolicy.fractional.L2::evict_first.b64 {}, 1.0;", reg64)), cpu: Self())
    }
}

/// A copy with an optional [`Eviction`]. A neutral hint in place of none makes attention 3% slower.
#[cfg(target_arch = "nvptx64")]
macro_rules! hinted {
    ($eviction:expr, $opcode:expr, $operands:literal, $after:literal, $($registers:tt)*) => {
        match $eviction {
            None => core::arch::asm!(concat!($opcode, " ", $operands, ";", $after), $($registers)* options(nostack)),
            Some(crate::Eviction(policy)) => core::arch::asm!(
                concat!($opcode, ".L2::cache_hint ", $operands, ", {policy};", $after),
                $($registers)* policy = in(reg64) policy, options(nostack),
            ),
        }
    };
}
