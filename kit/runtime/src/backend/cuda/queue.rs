//! A CUDA stream as a queue.

use super::Gpu;
use super::driver::{Event, Graph, Pinned, Stream};
use crate::backend::{Executable, Launch, Marker, Owner, Queue, Step, downcast};
use crate::{Result, lock};
use std::ffi::c_void;
use std::ops::RangeInclusive;
use std::sync::Mutex;
use std::thread::{self, ThreadId};
use std::time::Duration;

/// The driver makes an upload from pageable memory wait for a busy stream, unless it is small. Uploads of
/// these sizes go through pinned memory instead; pinning more would cost more than the wait.
const STAGED_SIZES: RangeInclusive<usize> = (64 << 10) + 1..=32 << 20;
const MOST_STAGED_BYTES: usize = 256 << 20;

const LEGACY_STREAM: *mut c_void = std::ptr::without_provenance_mut(1);
const PER_THREAD_STREAM: *mut c_void = std::ptr::without_provenance_mut(2);

pub struct GpuQueue {
    gpu: &'static Gpu,
    stream: Stream,
    /// Where `stream` is a thread's default one: that thread, and the legacy stream for all others. They cannot name
    /// it, but the driver orders the two.
    home: Option<(ThreadId, Stream)>,
    staging: Mutex<Vec<Staging>>,
    _owner: Option<Owner>,
}

struct Staging {
    memory: Pinned,
    bytes: usize,
    copied: Event,
}

impl GpuQueue {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        Ok(Self {
            gpu,
            stream: Stream::new(&gpu.context)?,
            home: None,
            staging: Mutex::default(),
            _owner: None,
        })
    }

    /// # Safety
    ///
    /// `handle` is a stream that stays valid until `owner` is dropped.
    pub unsafe fn foreign(gpu: &'static Gpu, handle: *mut c_void, owner: Owner) -> Result<Self> {
        // SAFETY: the caller vouches for `handle`, and the legacy stream always exists.
        let borrow = |handle| unsafe { Stream::borrow(&gpu.context, handle) };
        let legacy = (handle == PER_THREAD_STREAM).then(|| borrow(LEGACY_STREAM)).transpose()?;
        let home = legacy.map(|legacy| (thread::current().id(), legacy));
        Ok(Self { gpu, stream: borrow(handle)?, home, staging: Mutex::default(), _owner: Some(owner) })
    }

    pub fn stream(&self) -> &Stream {
        match &self.home {
            Some((home, legacy)) if *home != thread::current().id() => legacy,
            _ => &self.stream,
        }
    }

    /// Pinned memory for `bytes` that no copy is reading, and its size, unless too much is pinned already.
    fn take_staging(&self, staging: &mut Vec<Staging>, bytes: usize) -> Option<(Pinned, usize)> {
        let bytes = bytes.next_power_of_two();
        let is_free = |buffer: &Staging| buffer.bytes >= bytes && buffer.copied.is_reached().unwrap_or(false);
        if let Some(index) = staging.iter().position(is_free) {
            let Staging { memory, bytes, .. } = staging.swap_remove(index);
            return Some((memory, bytes));
        }
        let pinned: usize = staging.iter().map(|buffer| buffer.bytes).sum();
        (pinned + bytes <= MOST_STAGED_BYTES)
            .then(|| Pinned::new(&self.gpu.context, bytes).ok())?
            .zip(Some(bytes))
    }
}

impl Drop for GpuQueue {
    fn drop(&mut self) {
        for buffer in lock(&self.staging).iter() {
            _ = buffer.copied.synchronize();
        }
    }
}

impl Queue for GpuQueue {
    fn handle(&self) -> *mut c_void {
        self.stream().bound().cast()
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        self.stream().allocate(bytes)
    }

    unsafe fn free(&self, address: u64, _: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.stream().free(address) }
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.stream().launch(self.gpu.function(launch.entry)?, launch) }
    }

    unsafe fn copy(&self, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.stream().copy(from, to, bytes) }
    }

    unsafe fn copy_from(&self, source: &dyn Queue, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.stream().copy_from(&downcast::<Self>(source).gpu.context, from, to, bytes) }
    }

    unsafe fn upload(&self, data: &[u8], to: u64) -> Result<()> {
        let mut staging = lock(&self.staging);
        let would_wait = STAGED_SIZES.contains(&data.len()) && !self.is_idle();
        let Some((memory, bytes)) = would_wait.then(|| self.take_staging(&mut staging, data.len())).flatten()
        else {
            // SAFETY: the caller vouches for `to`, and pageable memory is read before the call returns.
            return unsafe { self.stream().upload(data.as_ptr(), to, data.len()) };
        };
        let pinned = memory.as_ptr().cast::<u8>();
        // SAFETY: the buffer is large enough and idle, and is kept until the event after the copy.
        unsafe {
            pinned.copy_from_nonoverlapping(data.as_ptr(), data.len());
            self.stream().upload(pinned, to, data.len())?;
        }
        staging.push(Staging { memory, bytes, copied: self.stream().record(false)? });
        Ok(())
    }

    unsafe fn download(&self, from: u64, data: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.stream().download(from, data) }
    }

    fn mark(&self, timed: bool) -> Result<Box<dyn Marker>> {
        Ok(Box::new(self.stream().record(timed)?))
    }

    fn wait_for(&self, marker: &dyn Marker) -> Result<()> {
        self.stream().wait_for(downcast(marker))
    }

    fn is_idle(&self) -> bool {
        // Another thread's default stream cannot be asked, and a stream that has failed runs nothing more.
        std::ptr::eq(self.stream(), &self.stream) && self.stream.is_idle().unwrap_or(true)
    }

    fn synchronize(&self) -> Result<()> {
        self.stream().synchronize()
    }
}

impl Marker for Event {
    fn is_reached(&self) -> Result<bool> {
        Event::is_reached(self)
    }

    fn synchronize(&self) -> Result<()> {
        Event::synchronize(self)
    }

    fn since(&self, earlier: &dyn Marker) -> Result<Duration> {
        let milliseconds = self.milliseconds_since(downcast(earlier))?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}

pub struct GpuGraph {
    pub graph: Graph,
    /// Foreign work may own what its part of the graph needs.
    pub _steps: Vec<Step>,
}

impl Executable for GpuGraph {
    unsafe fn replay(&self, queue: &dyn Queue) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.graph.replay(downcast::<GpuQueue>(queue).stream()) }
    }
}
