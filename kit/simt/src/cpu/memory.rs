//! Checked accesses to global and shared memory.
//!
//! The generic functions are one call and one move, because every kernel entry compiles its own copies.

use super::access::Access;
use super::fault::{Checked, FaultKind, Violation, ensure, violation};
use super::launch::Region;
use super::order::Stamp;
use super::scheduler::{Cluster, checked};
use super::shadow::{BASE, Hazard};
use crate::Plain;
use std::ops::Range;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI64, Ordering};

#[inline]
pub(super) fn check_aligned(address: u64, size: usize) -> Checked {
    ensure!(
        matches!(size, 1 | 2 | 4 | 8 | 16),
        Misuse,
        "an access is 1, 2, 4, 8 or 16 bytes wide, not {size}"
    );
    ensure!(address & (size as u64 - 1) == 0, Misaligned, "a {size}-byte access at {address:#x}");
    Ok(())
}

impl Region {
    #[inline]
    fn holds(&self, address: u64, len: usize) -> bool {
        let offset = address.wrapping_sub(self.start);
        offset <= self.len as u64 && len as u64 <= self.len as u64 - offset
    }
}

impl Cluster<'_> {
    /// The host's pointer to a range that the running thread reads or writes.
    #[inline(always)]
    fn global(&mut self, address: u64, len: usize, access: Access) -> Checked<*mut u8> {
        let (pointer, range) = (self.locate(address, len, access)?, address..address + len as u64);
        if access == Access::Write || self.launch.may_write(&range) {
            self.touch(access, range)?;
        }
        Ok(pointer)
    }

    /// The host's pointer to a range that one region holds.
    #[inline]
    pub(super) fn locate(&self, address: u64, len: usize, access: Access) -> Checked<*mut u8> {
        let is_ready = |region: &Region| region.is_ready && region.holds(address, len);
        ensure!(
            self.threads[self.current].has_waited || self.launch.regions.iter().any(is_ready),
            EarlyAccess,
            "a {len}-byte {access} at {address:#x} comes before the thread's `wait_for_previous_kernel`"
        );
        self.locate_at_any_time(address, len, access)
    }

    #[inline]
    fn locate_at_any_time(&self, address: u64, len: usize, access: Access) -> Checked<*mut u8> {
        let mut read_only = false;
        for region in self.launch.regions {
            if region.holds(address, len) {
                if region.writable || !access.writes() {
                    return Ok(ptr::with_exposed_provenance_mut(address as usize));
                }
                read_only = true;
            }
        }
        Err(self.stray(address, len, access, read_only))
    }

    #[cold]
    fn stray(&self, address: u64, len: usize, access: Access, read_only: bool) -> Box<Violation> {
        let nearest = self.launch.regions.iter().min_by_key(|region| {
            address.abs_diff(address.clamp(region.start, region.start.saturating_add(region.len as u64)))
        });
        let place = nearest.map_or("and the launch has no operands".to_owned(), |region| {
            let offset = address.wrapping_sub(region.start) as i64;
            format!("offset {offset} from the nearest operand, which has {} bytes", region.len)
        });
        let kind = if read_only { FaultKind::ReadOnly } else { FaultKind::OutOfBounds };
        violation(kind, format_args!("a {len}-byte {access} at {address:#x}, {place}"))
    }

    /// Puts a hazard into words.
    #[cold]
    pub(super) fn explain(&self, hazard: Hazard, access: Access, address: u32, len: usize) -> Box<Violation> {
        let unordered = |what| (FaultKind::Race, format!("is not ordered after {what}"));
        let (kind, reason) = match hazard {
            Hazard::OutOfBounds => {
                let bytes = self.launch.geometry.shared_bytes;
                (FaultKind::SharedOutOfBounds, format!("leaves the block's {bytes} bytes"))
            }
            Hazard::Unwritten => (FaultKind::UnwrittenShared, "comes before any write".to_owned()),
            Hazard::Write(Stamp { agent, .. }) if agent as usize >= self.threads.len() => {
                unordered("an asynchronous write: wait for its mbarrier".to_owned())
            }
            Hazard::Write(Stamp { agent, time: Stamp::IN_FLIGHT }) => {
                unordered(format!("a copy that {} has not waited for", self.name(agent as usize)))
            }
            Hazard::Write(Stamp { agent, .. }) => {
                unordered(format!("a write by {}", self.name(agent as usize)))
            }
            Hazard::Read(thread) => unordered(format!("a read by {}", self.name(thread))),
            Hazard::Atomic(access, thread) => unordered(format!("an {access} by {}", self.name(thread))),
            Hazard::AsyncRead => unordered("an asynchronous read that nothing has waited for".to_owned()),
        };
        let offset = i64::from(address) - i64::from(BASE);
        violation(kind, format_args!("a {len}-byte {access} at shared offset {offset} {reason}"))
    }

    #[inline]
    fn shared_source(&mut self, address: u32, len: usize) -> Checked<*const u8> {
        let view = self.order.view(self.current);
        let bytes = self.blocks[self.rank].shared.read(address, len, &view).map(<[u8]>::as_ptr);
        bytes.map_err(|hazard| self.explain(hazard, Access::Read, address, len))
    }

    /// Where to put a write to block `rank`. It is the running thread's own, unless it has another `stamp`.
    #[inline]
    pub(super) fn shared_target(
        &mut self,
        rank: usize,
        address: u32,
        len: usize,
        stamp: Option<Stamp>,
    ) -> Checked<*mut u8> {
        let view = self.order.view(self.current);
        let bytes = self.blocks[rank].shared.write(address, len, &view, stamp.unwrap_or(view.now));
        bytes.map(<[u8]>::as_mut_ptr).map_err(|hazard| self.explain(hazard, Access::Write, address, len))
    }

    /// As [`shared_target`](Self::shared_target), and puts `bytes` there.
    pub(super) fn write_shared(&mut self, rank: usize, address: u32, bytes: &[u8], stamp: Stamp) -> Checked {
        let target = self.shared_target(rank, address, bytes.len(), Some(stamp))?;
        // SAFETY: the target is as long as `bytes`, and nothing else points into shared memory.
        unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }
}

#[inline(never)]
fn global_source(address: u64, size: usize) -> *const u8 {
    checked(|cluster| check_aligned(address, size).and_then(|()| cluster.global(address, size, Access::Read)))
}

#[inline(never)]
fn global_target(address: u64, size: usize) -> *mut u8 {
    checked(|cluster| {
        check_aligned(address, size).and_then(|()| cluster.global(address, size, Access::Write))
    })
}

#[inline(never)]
fn shared_source(address: u32, size: usize) -> *const u8 {
    checked(|cluster| check_aligned(address.into(), size).and_then(|()| cluster.shared_source(address, size)))
}

#[inline(never)]
fn shared_target(address: u32, size: usize) -> *mut u8 {
    checked(|cluster| {
        check_aligned(address.into(), size)?;
        cluster.shared_target(cluster.rank, address, size, None)
    })
}

#[inline]
pub(crate) fn load_global<T: Plain>(address: u64) -> T {
    // SAFETY: the address is aligned and inside a region, and any bits are a `T`.
    unsafe { *global_source(address, size_of::<T>()).cast() }
}

#[inline]
pub(crate) fn store_global<T: Plain>(address: u64, value: T) {
    // SAFETY: the address is aligned and inside a writable region.
    unsafe { *global_target(address, size_of::<T>()).cast() = value }
}

/// The bytes that are not `wanted` are NaN in any float type.
pub(crate) fn load_part(address: u64, wanted: Range<i32>) -> [u32; 4] {
    let mut bytes = [u8::MAX; 16];
    let [start, end] = [wanted.start, wanted.end].map(|byte| byte.clamp(0, 16) as usize);
    checked(|_| {
        ensure!(start < end, Misuse, "the chunk at {address:#x} has none of the bytes {wanted:?}");
        check_aligned(address, bytes.len())
    });
    read_global(address + start as u64, &mut bytes[start..end]);
    bytes.cast()
}

/// Checks a range as for a read, and touches nothing.
pub(crate) fn prefetch(address: u64) {
    checked(|cluster| cluster.locate_at_any_time(address, 1, Access::Read));
}

/// The first word is written last, so whoever sees it finds the second.
pub(crate) fn store_contended(address: u64, pair: [i64; 2]) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let size = size_of_val(&pair);
    let target = checked(|cluster| {
        check_aligned(address, size).and_then(|()| cluster.locate(address, size, Access::Write))
    });
    let _turn = ONE_AT_A_TIME.lock();
    for word in [1, 0] {
        // SAFETY: the pair is aligned and inside a writable region, and all who share it use atomics.
        unsafe { AtomicI64::from_ptr(target.cast::<i64>().add(word)) }.store(pair[word], Ordering::Release);
    }
}

pub(crate) fn wait_for_previous_kernel() {
    checked(|cluster| {
        ensure!(
            cluster.launch.entry.bounds.waits_itself,
            Misuse,
            "`wait_for_previous_kernel` in an entry whose bounds do not have `waits_itself`"
        );
        cluster.threads[cluster.current].has_waited = true;
        Ok(())
    });
}

#[inline]
pub(crate) fn load_shared<T: Plain>(address: u32) -> T {
    // SAFETY: the bytes are inside the block's memory, and any bits are a `T`.
    unsafe { shared_source(address, size_of::<T>()).cast::<T>().read_unaligned() }
}

#[inline]
pub(crate) fn store_shared<T: Plain>(address: u32, value: T) {
    // SAFETY: the bytes are inside the block's memory.
    unsafe { shared_target(address, size_of::<T>()).cast::<T>().write_unaligned(value) }
}

pub(crate) fn shared_base() -> u32 {
    BASE
}

/// Ends the launch unless `address` is a multiple of `alignment`.
pub(crate) fn require_aligned(what: &str, address: u64, alignment: u64) {
    checked(|_| {
        ensure!(
            address.is_multiple_of(alignment),
            Misaligned,
            "{what} at {address:#x} needs {alignment} bytes"
        );
        Ok(())
    });
}

/// Fills `bytes` from global memory. An empty range may be anywhere.
pub(crate) fn read_global(address: u64, bytes: &mut [u8]) {
    if !bytes.is_empty() {
        let source = checked(|cluster| cluster.global(address, bytes.len(), Access::Read));
        // SAFETY: the range is inside a region.
        unsafe { source.copy_to(bytes.as_mut_ptr(), bytes.len()) }
    }
}

/// Writes `bytes` to global memory. An empty range may be anywhere.
pub(crate) fn write_global(address: u64, bytes: &[u8]) {
    if !bytes.is_empty() {
        let target = checked(|cluster| cluster.global(address, bytes.len(), Access::Write));
        // SAFETY: the range is inside a writable region.
        unsafe { target.copy_from(bytes.as_ptr(), bytes.len()) }
    }
}
