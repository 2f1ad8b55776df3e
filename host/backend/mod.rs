//! What the rest of the crate asks of a GPU, or of the CPU executor in its place.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

use crate::Result;
use cpu::Claim;
use std::any::Any;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicI64;
use std::time::Duration;
use warpsmith_simt::cpu::Region;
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
    /// The size of the L2 cache.
    pub cache_bytes: usize,
    pub memory_bytes: usize,
}

/// One kernel launch. Every op is a sequence of these.
pub struct Launch {
    pub entry: &'static Entry,
    pub geometry: Geometry,
    args: Box<[MaybeUninit<u128>]>,
    /// The memory that the kernel may touch. Only the CPU executor is told.
    pub regions: Vec<Region>,
}

impl Launch {
    /// Keeps a copy of `args`, which is the entry's argument struct.
    pub fn new<Args>(entry: &'static Entry, geometry: Geometry, args: &Args, regions: Vec<Region>) -> Self {
        const { assert!(align_of::<Args>() <= align_of::<u128>()) };
        let mut copy = Box::new_uninit_slice(size_of::<Args>().div_ceil(size_of::<u128>()));
        // SAFETY: the box is at least as large and as aligned, and the copy is only read, never dropped.
        unsafe { copy.as_mut_ptr().cast::<Args>().copy_from_nonoverlapping(args, 1) };
        Self { entry, geometry, args: copy, regions }
    }

    pub fn args(&self) -> *const () {
        self.args.as_ptr().cast()
    }
}

/// What keeps another library's stream or memory alive.
pub type Owner = Box<dyn Send + Sync>;

pub trait Backend: Send + Sync {
    fn queue(&self) -> Result<Box<dyn Queue>>;
    /// # Safety
    ///
    /// `handle` is a stream that stays valid until `owner` is dropped.
    unsafe fn foreign_queue(&self, handle: *mut c_void, owner: Owner) -> Result<Box<dyn Queue>>;
    /// Compiles `entry`, unless that is done.
    fn load(&self, entry: &'static Entry) -> Result<()>;
    /// How many blocks of `geometry` the device runs at once.
    fn resident_blocks(&self, entry: &'static Entry, geometry: Geometry) -> Result<u32>;
    fn tensor_map(&self, layout: &TensorLayout) -> Result<TensorMap>;
    /// Zeroed words of host memory, aligned to 16 bytes, that kernels can write.
    fn mapped_words(&self, count: usize) -> Result<Box<dyn MappedWords>>;
    fn compile_graph(&self, launches: Vec<Launch>) -> Result<Box<dyn Executable>>;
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

pub trait Executable: Send + Sync {
    /// # Safety
    ///
    /// As [`Queue::launch`], for each of the launches.
    unsafe fn replay(&self, queue: &dyn Queue) -> Result<()>;
}

/// The back end's own type behind a trait object. Devices are compared before their objects meet.
fn downcast<T: Any>(object: &dyn Any) -> &T {
    object.downcast_ref().expect("both objects come from one back end")
}
