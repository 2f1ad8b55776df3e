//! `cp.async`: copies from global to shared memory that pass through no registers.

#[cfg(not(target_arch = "nvptx64"))]
use crate::cpu;
use crate::{Global, Plain, Shared};
#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

/// The unit in which L2 is read. Where a copy's two addresses differ modulo this, a warp reads each sector twice.
pub const SECTOR_BYTES: u32 = 32;
/// Four sectors, which one request can fetch.
pub const LINE_BYTES: u32 = 4 * SECTOR_BYTES;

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
        cpu: cpu::copy_async(to, from, size_of::<T>(), 0..valid_bytes, 0),
    }
}

/// [`copy`] of 16 bytes if `condition` holds. It is never a branch, so it can run between other work.
pub fn copy_if(condition: bool, to: Shared<[u32; 4]>, from: Global<[u32; 4]>, valid_bytes: u32) {
    forms! {
        ptx: asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p cp.async.cg.shared.global [{}], [{}], 16, {}; }}",
            in(reg32) u32::from(condition), in(reg32) to.address(), in(reg64) from.address(), in(reg32) valid_bytes,
            options(nostack),
        ),
        cpu: if condition {
            copy(to, from, valid_bytes)
        },
    }
}

/// If `condition` holds, starts copying a value of 4, 8 or 16 bytes that `exists`, or else zeros: one instruction in
/// place of [`copy`]'s several. Only its first `_needed_bytes` need be in an operand, and the others are unspecified.
pub fn copy_or_zero_if<T: Plain>(
    condition: bool,
    to: Shared<T>,
    from: Global<T>,
    exists: bool,
    _needed_bytes: u32,
) {
    const { assert!(matches!(size_of::<T>(), 4 | 8 | 16)) };
    let (to, from) = (to.address(), from.address());
    forms! {
        ptx: {
            macro_rules! copy {
                ($cache:literal) => {
                    asm!(
                        "{{ .reg .pred p, q; setp.ne.u32 p, {}, 0; setp.eq.u32 q, {}, 0;",
                        concat!("@p cp.async", $cache, ".shared.global [{}], [{}], {}, q; }}"),
                        in(reg32) u32::from(condition), in(reg32) u32::from(exists), in(reg32) to, in(reg64) from,
                        const size_of::<T>(), options(nostack),
                    )
                };
            }
            if size_of::<T>() == 16 { copy!(".cg") } else { copy!(".ca") }
        },
        cpu: match (condition, exists) {
            (true, true) => cpu::copy_async(to, from, size_of::<T>(), 0.._needed_bytes, u8::MAX),
            (true, false) => cpu::copy_async(to, from, size_of::<T>(), 0..0, 0),
            (false, _) => {}
        },
    }
}

/// [`copy_if`], where the first `stray_bytes` may be another's, or outside every operand. They share a sector with
/// bytes that exist, and the kernel makes no use of what lands in their place.
pub fn copy_tail_if(
    condition: bool,
    to: Shared<[u32; 4]>,
    from: Global<[u32; 4]>,
    _stray_bytes: u32,
    valid_bytes: u32,
) {
    forms! {
        ptx: copy_if(condition, to, from, valid_bytes),
        cpu: if condition {
            cpu::copy_async(to.address(), from.address(), 16, _stray_bytes..valid_bytes, 0)
        },
    }
}

/// [`copy`] of 16 whole bytes, likewise.
pub fn copy_tail(to: Shared<[u32; 4]>, from: Global<[u32; 4]>, _stray_bytes: u32) {
    forms!(ptx: copy(to, from, 16), cpu: copy_tail_if(true, to, from, _stray_bytes, 16))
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
