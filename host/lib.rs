#![doc = include_str!("../README.md")]

mod backend;
mod call;
#[cfg(doctest)]
mod compile_fail;
mod device;
mod dtype;
mod error;
mod event;
mod graph;
mod interop;
mod launch;
mod mailbox;
mod memory;
mod ops;
mod plan;
mod recent;
mod stream;
mod tensor;
mod transfer;

pub use device::Device;
pub use dtype::{DType, Element, Float, Id};
pub use error::{Error, Result};
pub use event::Event;
pub use graph::Graph;
pub use half::{bf16, f16};
pub use interop::Loan;
pub use memory::MemoryUsage;
pub use ops::*;
pub use plan::Plan;
pub use stream::Stream;
pub use tensor::{Accumulate, Gradient, InPlace, Input, MAX_RANK, Tensor, View, ViewMut};

#[cfg(doctest)]
#[doc = include_str!("../docs/streams.md")]
mod streams_page {}

#[cfg(doctest)]
#[doc = include_str!("../docs/interop.md")]
mod interop_page {}

/// Locks state that every critical section leaves valid, so that another thread's panic does not spread.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Whether an environment `variable` is 1.
fn is_switched_on(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| value == "1")
}
