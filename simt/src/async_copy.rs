//! `cp.async`: copies from global to shared memory that pass through no registers.

#[cfg(not(target_arch = "nvptx64"))]
use crate::cpu;
use crate::{Global, Plain, Shared};
#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

/// Starts copying a value of 4, 8 or 16 bytes. Only its first `valid_bytes` are read, and the rest become 0.
///
/// No thread may touch `to` until this one has [waited](wait) for the copy's group.
pub fn copy<T: Plain>(to: Shared<T>, from: Global<T>, valid_bytes: u32) {
    const { assert!(matches!(size_of::<T>(), 4 | 8 | 16)) };
    let (to, from) = (to.address(), from.address());
    forms! {
        // Only the widest copy can bypass the L1 cache.
        ptx: if size_of::<T>() == 16 {
            asm!(
                "cp.async.cg.shared.global [{}], [{}], 16, {};",
                in(reg32) to, in(reg64) from, in(reg32) valid_bytes, options(nostack),
            )
        } else {
            asm!(
                "cp.async.ca.shared.global [{}], [{}], {}, {};",
                in(reg32) to, in(reg64) from, const size_of::<T>(), in(reg32) valid_bytes, options(nostack),
            )
        },
        cpu: cpu::copy_async(to, from, size_of::<T>(), valid_bytes),
    }
}

/// [`copy`] of 16 valid bytes if `condition` holds. It is never a branch, so it can run between other work.
pub fn copy_if(condition: bool, to: Shared<[u32; 4]>, from: Global<[u32; 4]>) {
    forms! {
        ptx: asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p cp.async.cg.shared.global [{}], [{}], 16; }}",
            in(reg32) u32::from(condition), in(reg32) to.address(), in(reg64) from.address(), options(nostack),
        ),
        cpu: if condition {
            copy(to, from, 16)
        },
    }
}

/// Makes a group of this thread's copies since the last commit, even if there are none.
pub fn commit() {
    forms!(ptx: asm!("cp.async.commit_group;", options(nostack)), cpu: cpu::commit_group(cpu::Queue::Copy))
}

/// Waits for all of this thread's groups but the newest `PENDING`. Other threads need a barrier after it.
pub fn wait<const PENDING: u32>() {
    forms! {
        ptx: asm!("cp.async.wait_group {};", const PENDING, options(nostack)),
        cpu: cpu::wait_groups(cpu::Queue::Copy, PENDING),
    }
}
