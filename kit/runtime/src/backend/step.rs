//! The pieces of work that a call leaves.

use super::Queue;
use crate::Result;
use crate::memory::Timeline;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;
use warpsmith_simt::cpu::Region;
use warpsmith_simt::{Entry, Geometry};

/// Enqueues something on the driver's stream that it is given.
pub type Work = Box<dyn Fn(*mut c_void) -> Result<()> + Send + Sync>;

pub enum Step {
    Launch(Launch),
    /// Between any two of device memory and pinned memory.
    Copy {
        from: u64,
        to: u64,
        bytes: usize,
    },
    /// From memory of the device of `source`.
    CopyFrom {
        source: Arc<Timeline>,
        from: u64,
        to: u64,
        bytes: usize,
    },
    /// Another library's work, or a kernel that is not ours.
    Foreign {
        name: &'static str,
        work: Work,
    },
    Upload(HostBytes, u64),
    Download(u64, HostBytes),
    /// In a graph: steps that follow all before them, and that only a `Join` waits for.
    Beside(Vec<Step>),
    Join,
}

pub struct Launch {
    pub entry: &'static Entry,
    pub geometry: Geometry,
    pub args: ArgumentBytes,
    /// The memory that the kernel may touch. Only the CPU executor is told.
    pub regions: Vec<Region>,
}

/// Memory that the host lends for one call.
pub struct HostBytes(pub *mut [u8]);

// SAFETY: a recording refuses these transfers, so one never leaves its call's thread.
unsafe impl Send for HostBytes {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostBytes {}

/// A copy of a kernel's argument.
pub struct ArgumentBytes(Box<[MaybeUninit<u128>]>);

impl ArgumentBytes {
    pub fn new<T>(value: &T) -> Self {
        const {
            assert!(
                align_of::<T>() <= align_of::<u128>(),
                "a kernel's argument is aligned to 16 bytes at most"
            )
        };
        let mut copy = Box::new_uninit_slice(size_of::<T>().div_ceil(size_of::<u128>()));
        // SAFETY: the box is at least as large and as aligned, and the copy is only read, never dropped.
        unsafe { copy.as_mut_ptr().cast::<T>().copy_from_nonoverlapping(value, 1) };
        Self(copy)
    }

    pub fn as_ptr(&self) -> *const () {
        self.0.as_ptr().cast()
    }
}

impl Step {
    pub fn entry(&self) -> Option<&'static Entry> {
        if let Self::Launch(launch) = self { Some(launch.entry) } else { None }
    }

    /// # Safety
    ///
    /// All that it touches stays valid, and free of races with other queues, until it is done.
    pub unsafe fn enqueue(&self, queue: &dyn Queue) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match *self {
                Self::Launch(ref launch) => queue.launch(launch),
                Self::Copy { from, to, bytes } => queue.copy(from, to, bytes),
                Self::CopyFrom { ref source, from, to, bytes } => {
                    queue.copy_from(&*source.queue, from, to, bytes)
                }
                Self::Foreign { ref work, .. } => work(queue.handle()),
                Self::Upload(HostBytes(data), to) => queue.upload(&*data, to),
                Self::Download(from, HostBytes(data)) => queue.download(from, &mut *data),
                Self::Beside(ref steps) => steps.iter().try_for_each(|step| step.enqueue(queue)),
                Self::Join => Ok(()),
            }
        }
    }
}
