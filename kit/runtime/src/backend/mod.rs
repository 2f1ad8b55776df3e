//! What the rest of the crate asks of a GPU, or of the CPU executor in its place.

pub mod cpu;
#[cfg(feature = "gpu")]
pub mod cuda;
mod step;

pub use step::{ArgumentBytes, HostBytes, Launch, Step};

use crate::{DeviceMemory, Result};
use cpu::Claim;
use std::any::Any;
use std::ffi::c_void;
use std::sync::atomic::AtomicI64;
use std::time::Duration;
use warpsmith_simt::tma::{TensorLayout, TensorMap};
use warpsmith_simt::{Capabilities, Entry, Geometry};

/// The facts about a device that choose kernels.
#[derive(Clone, Debug)]
pub struct Properties {
    pub name: String,
    /// The GPU's ordinal, or `None` for the CPU executor.
    pub ordinal: Option<usize>,
    pub capabilities: Capabilities,
    pub multiprocessors: u32,
    /// The shared memory of each, of which every block leaves 1 KiB to the driver.
    pub multiprocessor_shared_bytes: u32,
    /// The size of the L2 cache.
    pub cache_bytes: usize,
    pub memory_bytes: usize,
}

/// What keeps another library's stream or memory alive.
pub type Owner = Box<dyn Send + Sync>;

pub trait Backend: Send + Sync {
    fn queue(&self) -> Result<Box<dyn Queue>>;
    /// # Safety
    ///
    /// `handle` is a stream that stays valid until `owner` is dropped.
    unsafe fn foreign_queue(&self, handle: *mut c_void, owner: Owner) -> Result<Box<dyn Queue>>;
    fn memory(&self) -> Result<Option<DeviceMemory>>;
    /// Compiles `entry`, unless that is done.
    fn load(&self, entry: &'static Entry) -> Result<()>;
    /// How many blocks of `geometry` the device runs at once.
    fn resident_blocks(&self, entry: &'static Entry, geometry: Geometry) -> Result<u32>;
    fn tensor_map(&self, layout: &TensorLayout) -> Result<TensorMap>;
    /// Zeroed words of host memory, aligned to 16 bytes, that kernels can write.
    fn mapped_words(&self, count: usize) -> Result<Box<dyn MappedWords>>;
    fn compile_graph(&self, steps: Vec<Step>) -> Result<Box<dyn Executable>>;
    /// Loads PTX that ends in NUL, or a cubin, for good.
    ///
    /// # Safety
    ///
    /// The driver can tell where `image` ends.
    unsafe fn foreign_module(&self, image: *const c_void) -> Result<Box<dyn ForeignModule>>;
}

/// Work that runs in order. The unsafe methods need addresses that stay valid, and free of races with
/// other queues, until the work is done.
pub trait Queue: Any + Send + Sync {
    /// The driver's stream.
    fn handle(&self) -> *mut c_void;
    /// Memory aligned to 256 bytes, usable by work enqueued from now on.
    fn allocate(&self, bytes: usize) -> Result<u64>;
    /// Frees an allocation once the work so far is done.
    unsafe fn free(&self, address: u64, bytes: usize);
    unsafe fn launch(&self, launch: &Launch) -> Result<()>;
    unsafe fn copy(&self, from: u64, to: u64, bytes: usize) -> Result<()>;
    /// `from` is on the device of `source`, which is of the same back end.
    unsafe fn copy_from(&self, source: &dyn Queue, from: u64, to: u64, bytes: usize) -> Result<()>;
    /// Has finished with `data` when it returns.
    unsafe fn upload(&self, data: &[u8], to: u64) -> Result<()>;
    /// Has filled `data` when it returns.
    unsafe fn download(&self, from: u64, data: &mut [u8]) -> Result<()>;
    fn mark(&self, timed: bool) -> Result<Box<dyn Marker>>;
    /// Holds later work back until `marker` is reached.
    fn wait_for(&self, marker: &dyn Marker) -> Result<()>;
    fn is_idle(&self) -> bool;
    fn synchronize(&self) -> Result<()>;
    /// Says what the next work touches. The CPU executor fails if nothing orders it after another queue's use of that.
    fn check_order(&self, _: &[Claim]) -> Result<()> {
        Ok(())
    }
}

/// A point in a queue.
pub trait Marker: Any + Send + Sync {
    fn is_reached(&self) -> Result<bool>;
    fn synchronize(&self) -> Result<()>;
    /// Both markers are timed and reached. 0 if `earlier` came later.
    fn since(&self, earlier: &dyn Marker) -> Result<Duration>;
}

pub trait MappedWords: Send + Sync {
    /// The words, at the same address as kernels see them.
    fn words(&self) -> &[AtomicI64];
}

pub trait ForeignModule: Send + Sync {
    fn kernel(&self, name: &str) -> Result<Box<dyn ForeignKernel>>;
}

pub trait ForeignKernel: Send + Sync {
    /// The size of each parameter, if the driver tells.
    fn parameter_sizes(&self) -> Option<&[usize]>;
    /// # Safety
    ///
    /// As [`Queue::launch`], on a stream of its device, with the address of a value for each parameter.
    unsafe fn launch(
        &self,
        stream: *mut c_void,
        geometry: Geometry,
        parameters: &mut [*const ()],
    ) -> Result<()>;
}

pub trait Executable: Send + Sync {
    /// # Safety
    ///
    /// As [`Queue::launch`], for each of the steps.
    unsafe fn replay(&self, queue: &dyn Queue) -> Result<()>;
}

/// The back end's own type behind a trait object. Devices are compared before their objects meet.
fn downcast<T: Any>(object: &dyn Any) -> &T {
    object.downcast_ref().expect("both objects come from one back end")
}
