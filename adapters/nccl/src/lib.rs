#![doc = include_str!("../README.md")]

mod collectives;
mod communicator;
mod host;
mod mesh;
mod nccl;
mod transfer;
mod world;

pub use communicator::Communicator;
pub use transfer::Reduce;
pub use world::World;

/// Why the ranks cannot go on, in words for the user.
type Failure = String;

/// Locks state that every critical section leaves valid, so that another thread's panic does not spread.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/several-gpus.md")]
mod manual_page {}
