//! Pointers into device memory.

use crate::Plain;
#[cfg(not(target_arch = "nvptx64"))]
use crate::cpu;
use core::marker::PhantomData;
use core::ops::Range;

/// The address of a `T` in device memory.
///
/// An access is one instruction: `T` is 1, 2, 4, 8 or 16 bytes wide, and the address a multiple of that.
///
/// There is no read-only load. `ld.global.nc` is outside the memory model, so it could move above the wait for the
/// kernel that writes its value. A load therefore stays behind every earlier store: load first, and store last.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Global<T> {
    address: u64,
    target: PhantomData<T>,
}

impl<T: Plain> Global<T> {
    /// Stands for an operand that is absent. Only the host has it: an offset from it could reach anything.
    #[cfg(not(target_arch = "nvptx64"))]
    pub const NULL: Self = Self::new(0);

    /// The pointer to `address`.
    ///
    /// # Safety
    ///
    /// The launch of each kernel that accesses it vouches for that access. A formula's launch vouches for none.
    pub const unsafe fn at(address: u64) -> Self {
        Self::new(address)
    }

    const fn new(address: u64) -> Self {
        Self { address, target: PhantomData }
    }

    /// The pointer to another `address` in the same operand.
    pub fn with_address(self, address: u64) -> Self {
        Self::new(address)
    }

    /// The address, in bytes.
    pub fn address(self) -> u64 {
        self.address
    }

    /// Whether the operand is absent.
    pub fn is_null(self) -> bool {
        self.address == 0
    }

    /// The pointer `count` values further on.
    pub fn offset(self, count: usize) -> Self {
        Self::new(self.address.wrapping_add(count.wrapping_mul(size_of::<T>()) as u64))
    }

    /// The pointer `count` strides of so many `bytes` further on. It takes one instruction, where LLVM would keep the product
    /// in two registers all through a loop.
    pub fn stepped(self, count: u32, bytes: u32) -> Self {
        Self::new(forms! {
            ptx: compute!("mad.wide.u32 {}, {}, {}, {};", reg64, reg32 bytes, reg32 count, reg64 self.address),
            cpu: self.address.wrapping_add(u64::from(count) * u64::from(bytes)),
        })
    }

    /// The same address, holding another type.
    pub fn cast<U: Plain>(self) -> Global<U> {
        Global::new(self.address)
    }

    /// Reads the value.
    pub fn load(self) -> T {
        forms!(ptx: ld!("ld.global", T, reg64 self.address), cpu: cpu::load_global(self.address))
    }

    /// Writes the value.
    pub fn store(self, value: T) {
        forms!(ptx: st!("st.global", T, reg64 self.address, value), cpu: cpu::store_global(self.address, value))
    }

    /// [`load`](Self::load) if `condition` holds, or `otherwise`. Unlike an `if`, this is never a branch, so
    /// the compiler can overlap it with its neighbours.
    pub fn load_if(self, condition: bool, otherwise: T) -> T {
        forms! {
            ptx: ld!("ld.global", T, reg64 self.address, if condition, else otherwise),
            cpu: if condition { self.load() } else { otherwise },
        }
    }

    /// [`load_if`](Self::load_if) of a value that the caches give up first.
    pub fn load_streaming_if(self, condition: bool, otherwise: T) -> T {
        forms! {
            ptx: ld!("ld.global.cs", T, reg64 self.address, if condition, else otherwise),
            cpu: self.load_if(condition, otherwise),
        }
    }

    /// [`store`](Self::store) if `condition` holds, with no branch.
    pub fn store_if(self, condition: bool, value: T) {
        forms! {
            ptx: st!("st.global", T, reg64 self.address, value, if condition),
            cpu: if condition { self.store(value) },
        }
    }

    /// [`store_if`](Self::store_if) of a value that the caches give up first, to keep room for what is being read.
    pub fn store_streaming_if(self, condition: bool, value: T) {
        forms! {
            ptx: st!("st.global.cs", T, reg64 self.address, value, if condition),
            cpu: self.store_if(condition, value),
        }
    }

    /// The same pointer, worked out once. Otherwise LLVM folds the sum that made it into each offset from it,
    /// which takes several 64-bit instructions an access instead of one.
    pub fn settled(self) -> Self {
        forms!(ptx: Self::new(compute!("mov.b64 {}, {};", reg64, reg64 self.address)), cpu: self)
    }

    /// Starts moving the value's line into the L2 cache if `condition` holds, with no branch.
    ///
    /// It may come before the [wait for the previous kernel](crate::thread::wait_for_previous_kernel), even if that
    /// writes the value: every write goes through L2, so nothing there is ever stale.
    pub fn prefetch_if(self, condition: bool) {
        forms! {
            ptx: core::arch::asm!(
                concat!("{{ ", predicate!(), "prefetch.global.L2 [{at}]; }}"),
                at = in(reg64) self.address, condition = in(reg32) u32::from(condition), options(nostack),
            ),
            cpu: if condition { cpu::prefetch(self.address) },
        }
    }
}

impl Global<[u32; 4]> {
    /// Reads an aligned chunk if `condition` holds, or gives zeros. It needs only the `wanted` bytes, which are at least
    /// one. The others are unspecified: they may be another's, or outside every operand, as memory is mapped in pages.
    pub fn load_part_if(self, condition: bool, _wanted: Range<i32>) -> [u32; 4] {
        forms! {
            ptx: self.load_if(condition, [0; 4]),
            cpu: if condition { cpu::load_part(self.address, _wanted) } else { [0; 4] },
        }
    }
}

impl Global<[i64; 2]> {
    /// Writes a pair that other blocks may write too, and that the host may be reading. One of them stays, whole.
    pub fn store_contended(self, pair: [i64; 2]) {
        forms! {
            ptx: st!("st.volatile.global", [i64; 2], reg64 self.address, pair),
            cpu: cpu::store_contended(self.address, pair),
        }
    }
}
