//! GPU instructions for kernels written in Rust. Each has two forms: PTX, and a model on a CPU executor that checks it.
//!
//! ```
//! use warpsmith_simt::{Global, atomic::Ordering, thread};
//!
//! fn histogram(bytes: Global<u8>, len: u32, bins: Global<u32>) {
//!     let i = thread::index_1d();
//!     if i < len {
//!         let byte = bytes.offset(i as usize).load();
//!         bins.offset(byte.into()).fetch_add(1, Ordering::Relaxed);
//!     }
//! }
//! ```
//!
//! A kernel reaches memory through [`Global`] and [`Shared`]. [`entry!`] declares it, and a [`Geometry`] shapes its launch.
//!
//! | module | has | needs |
//! |---|---|---|
//! | [`thread`] | indices, a block's barriers, fences | sm_80 |
//! | [`warp`] | shuffles and votes | sm_80 |
//! | [`atomic`] | atomic loads, stores and updates | sm_80 |
//! | [`float`], [`float8`], [`integer`] | 16-bit and 8-bit floats, and arithmetic that `core` has no name for | sm_80 |
//! | [`async_copy`] | copies from global to shared memory | sm_80 |
//! | [`mma`] | a warp's tensor-core products | sm_80 |
//! | [`cluster`], [`mbarrier`], [`tma`] | clusters, barriers in shared memory, copies of tiles | sm_90 |
//! | [`wgmma`] | a warpgroup's tensor-core products | sm_90a |
//! | [`compact`] | closures and arrays that are quicker to compile for the CPU | sm_80 |
//! | [`cpu`] | the executor | no GPU |
//!
//! An item that needs a later GPU than its module says so.
//!
//! # Porting from `cuda_std`
//!
//! The indices, barriers and fences of [`thread`] have the same names, and so have the atomic updates. These differ:
//!
//! | `cuda_std` | here |
//! |---|---|
//! | slices and raw pointers | [`Global`], with `offset`, `load` and `store` |
//! | `shared_array!`, `dynamic_shared_mem` | offsets from [`Shared::base`] |
//! | `AtomicF32::fetch_add`, `mid::atomic_fetch_add_u32_device` | [`Global::fetch_add`] |
//! | `BlockAtomicF32::fetch_add`, `mid::atomic_fetch_add_u32_block` | [`Shared::fetch_add`] |
//! | `AtomicF32::load`, `store` | [`Global::atomic_load`], [`Global::atomic_store`] |
//! | `mid::atomic_fetch_exch_u32_device` | [`Global::swap`] |
//! | `mid::block_thread_fence`, `device_thread_fence` | [`thread::block_fence`], [`thread::device_fence`] |
//! | `warp_shuffle_idx`, `warp_shuffle_xor`, `_up`, `_down` | [`warp::shuffle`], [`warp::shuffle_xor`] and so on, for the whole warp |
//! | `warp_vote_any`, `_all`, `_ballot` | [`warp::any`], [`warp::all`], [`warp::ballot`], for the whole warp |
//! | a `u32` predicate of `sync_threads_or`, `_and`, `_count` | a `bool` |
//! | vectors of indices | [`Dim3`] |
//!
//! # Safety
//!
//! Instructions are safe functions, because the launch is the unsafe step: whoever launches a kernel
//! vouches that it stays inside its operands and does not race. The CPU executor checks that claim.
#![cfg_attr(target_arch = "nvptx64", no_std)]
#![cfg_attr(target_arch = "nvptx64", feature(asm_experimental_arch, link_llvm_intrinsics, stdarch_nvptx))]
#![cfg_attr(target_arch = "nvptx64", allow(internal_features))]

/// An instruction's two forms.
macro_rules! forms {
    (ptx: $ptx:expr, cpu: $cpu:expr $(,)?) => {{
        #[cfg(target_arch = "nvptx64")]
        #[allow(unused_unsafe)]
        // SAFETY: a PTX form touches only the operands that it names, and the launch vouches for those.
        let result = unsafe { $ptx };
        #[cfg(not(target_arch = "nvptx64"))]
        let result = $cpu;
        result
    }};
}

/// One PTX instruction that computes a value from registers alone.
#[cfg(target_arch = "nvptx64")]
macro_rules! compute {
    ($text:expr, $out:ident $(, $class:ident $value:expr)*) => {{
        let result;
        core::arch::asm!($text, out($out) result, $(in($class) $value,)* options(pure, nomem, nostack));
        result
    }};
}

#[macro_use]
mod plain;

pub mod async_copy;
pub mod atomic;
pub mod cluster;
pub mod compact;
#[cfg(not(target_arch = "nvptx64"))]
pub mod cpu;
mod entry;
pub mod float;
pub mod float8;
mod geometry;
mod global;
pub mod integer;
#[cfg(not(target_arch = "nvptx64"))]
mod limits;
pub mod mbarrier;
pub mod mma;
mod position;
mod shared;
pub mod thread;
pub mod tma;
pub mod warp;
pub mod wgmma;

#[doc(hidden)]
pub use entry::support;
pub use entry::{Arch, Bounds, Capabilities, Entry};
pub use geometry::{Dim3, Geometry};
pub use global::Global;
#[cfg(not(target_arch = "nvptx64"))]
pub use limits::Refusal;
pub use plain::Plain;
pub use shared::Shared;
#[cfg(not(target_arch = "nvptx64"))]
pub use std::dbg;

/// Prints on the CPU executor, as `std::dbg!`. On a GPU it only gives its values back.
#[cfg(target_arch = "nvptx64")]
#[macro_export]
macro_rules! dbg {
    ($($value:expr),* $(,)?) => {
        ($($value),*)
    };
}

/// Items that only the host has, in a module that is compiled for the GPU too.
#[macro_export]
macro_rules! host_only {
    ($($item:item)*) => {
        $(#[cfg(not(target_arch = "nvptx64"))] $item)*
    };
}

#[cfg(target_arch = "nvptx64")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: a trap only ends the kernel.
    unsafe { core::arch::nvptx::trap() }
}
