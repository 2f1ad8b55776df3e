//! warpsmith without its ops: devices, streams, tensors and graphs, and in [`kit`] what launches a kernel.
//!
//! `warpsmith` exports all of it under the same names. A crate that needs only its own kernels can depend on this one.

mod activation;
mod backend;
mod beside;
mod call;
mod catalogue;
mod copy;
mod device;
mod dtype;
mod error;
mod event;
mod float8;
mod foreign;
mod formula;
mod graph;
mod interop;
mod kernels;
mod launch;
mod mailbox;
mod memory;
mod philox;
mod pinned;
mod plan;
mod recent;
mod scaled;
mod stream;
mod tensor;
mod transfer;
mod window;

pub use activation::Activation;
pub use copy::{copy, copy_between, copy_between_into, copy_into, fill};
pub use device::{Device, DeviceMemory};
pub use dtype::{AnyFloat, DType, Element, Float, Id};
pub use error::{Error, Result};
pub use event::Event;
pub use float8::{F8E4M3, F8E5M2};
pub use graph::Graph;
pub use half::{bf16, f16};
pub use interop::Loan;
pub use memory::MemoryUsage;
pub use philox::{Generator, Philox};
pub use pinned::{Pinned, PinnedMut, PinnedRef};
pub use plan::Plan;
pub use scaled::{Fp8Tensor, Fp8View, Fp8ViewMut, Scaling};
pub use stream::Stream;
pub use tensor::{Accumulate, Gradient, InPlace, Input, MAX_RANK, Tensor, View, ViewMut};
pub use window::Window;

/// For kernel authors. The built-in ops use nothing else.
///
/// Device code uses [`blocks`](kit::blocks) and [`simt`](kit::simt). A formula is launched by [`Stream::map`],
/// [`Stream::map_rows`] or `matmul_map`, and any other kernel inside [`Stream::call`].
pub mod kit {
    pub use crate::call::{Call, Operand};
    pub use crate::catalogue::{built_in_entries, ptx};
    pub use crate::foreign::{Function, Module, Parameters};
    pub use crate::formula::{Argument, Arguments, Checked};
    pub use crate::launch::rows::{RowGrid, RowShape};
    pub use crate::launch::walk::{Operands, Order, paired_axes};
    pub use crate::recent::Recent;
    pub use crate::scaled::Fp8Operand;
    pub use crate::tensor::{Dims, Layout, RawGradient, RawView, broadcast_shapes};
    pub use crate::transfer::allocating;
    pub use crate::window::Slide;
    pub use {warpsmith_blocks as blocks, warpsmith_simt as simt};
}

/// Locks state that every critical section leaves valid, so that another thread's panic does not spread.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Whether an environment `variable` is 1.
fn is_switched_on(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| value == "1")
}
