//! Streams, events and pinned memory. Each binds its context before a call, so any thread may use it.

use super::context::{Context, LAUNCH_OVERLAPS_PREVIOUS};
use super::module::Function;
use super::table::{Handle, LaunchAttribute, LaunchConfig, OUT_OF_MEMORY, checked};
use crate::backend::Launch;
use crate::{Error, Result};
use std::ffi::c_void;
use std::ptr::null_mut;

const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
const HOST_PORTABLE_AND_MAPPED: u32 = 3;

/// A driver object that is destroyed on drop. The driver defers that until its work is done.
pub(super) struct Owned {
    pub context: &'static Context,
    pub handle: Handle,
    destroy: unsafe extern "C" fn(Handle) -> u32,
}

impl Owned {
    pub fn create(
        context: &'static Context,
        create: impl FnOnce(&mut Handle) -> Result<()>,
        destroy: unsafe extern "C" fn(Handle) -> u32,
    ) -> Result<Self> {
        context.bind();
        let mut handle = null_mut();
        create(&mut handle)?;
        Ok(Self { context, handle, destroy })
    }

    /// The handle, ready for a call on this thread.
    pub fn bound(&self) -> Handle {
        self.context.bind();
        self.handle
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and this is its only owner.
        unsafe { (self.destroy)(self.bound()) };
    }
}

// SAFETY: the driver's objects are thread-safe, but for a graph's replays, which the device's lock orders.
unsafe impl Send for Owned {}
// SAFETY: as for `Send`.
unsafe impl Sync for Owned {}

pub struct Stream(Owned);

impl Stream {
    pub fn new(context: &'static Context) -> Result<Self> {
        // SAFETY: the call writes one handle.
        let create =
            |new: &mut _| unsafe { checked!(context.driver, cuStreamCreate(new, STREAM_NON_BLOCKING)) };
        Owned::create(context, create, context.driver.cuStreamDestroy_v2).map(Self)
    }

    /// A stream that its drop leaves alone.
    ///
    /// # Safety
    ///
    /// `handle` is a stream that outlives the result.
    pub unsafe fn borrow(context: &'static Context, handle: *mut c_void) -> Result<Self> {
        extern "C" fn keep(_: Handle) -> u32 {
            0
        }
        let (stream, mut its_context) = (Self(Owned { context, handle, destroy: keep }), null_mut());
        // SAFETY: the stream is live, and the call writes one handle.
        unsafe { checked!(context.driver, cuStreamGetCtx(stream.bound(), &mut its_context))? };
        if its_context != context.handle {
            let expected = "a stream of this GPU's primary context";
            return Err(Error::invalid("wrap_stream", "handle", expected, "one of another context"));
        }
        Ok(stream)
    }

    /// The handle, ready for a call on this thread.
    pub fn bound(&self) -> *mut c_void {
        self.0.bound()
    }

    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        let (mut address, driver, stream) = (0, self.0.context.driver, self.bound());
        // SAFETY: the stream is live, and either call writes one address.
        let (call, status) = unsafe {
            match self.0.context.has_memory_pools {
                true => ("cuMemAllocAsync", (driver.cuMemAllocAsync)(&mut address, bytes, stream)),
                false => ("cuMemAlloc", (driver.cuMemAlloc_v2)(&mut address, bytes)),
            }
        };
        if status == OUT_OF_MEMORY {
            return Err(Error::OutOfMemory { bytes });
        }
        driver.check(call, status).map(|()| address)
    }

    /// It fails only with a context that is already lost.
    ///
    /// # Safety
    ///
    /// `allocate` returned `address`, and no later work uses it.
    pub unsafe fn free(&self, address: u64) {
        let driver = self.0.context.driver;
        // SAFETY: the caller's promise. Where the driver does not keep the stream's order, the wait does.
        unsafe {
            if self.0.context.has_memory_pools {
                (driver.cuMemFreeAsync)(address, self.bound());
            } else if self.synchronize().is_ok() {
                (driver.cuMemFree_v2)(address);
            }
        }
    }

    /// # Safety
    ///
    /// `function` is the launch's entry, and the addresses in its arguments stay valid while it runs.
    pub unsafe fn launch(&self, function: Function, launch: &Launch) -> Result<()> {
        let (context, cluster) = (self.0.context, launch.geometry.cluster);
        let attributes =
            [LaunchAttribute::new(LAUNCH_OVERLAPS_PREVIOUS, &[1]), LaunchAttribute::cluster(cluster)];
        let wanted = usize::from(!context.overlaps_launches)..1 + usize::from(cluster > 1);
        let config = LaunchConfig::new(launch.geometry, &attributes[wanted], self.bound());
        // SAFETY: the caller's promise.
        unsafe {
            checked!(
                context.driver,
                cuLaunchKernelEx(&config, function.handle, &mut launch.args.as_ptr(), null_mut())
            )
        }
    }

    /// # Safety
    ///
    /// Both ranges, of device memory or pinned memory, stay valid during the copy.
    pub unsafe fn copy(&self, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { checked!(self.0.context.driver, cuMemcpyAsync(to, from, bytes, self.bound())) }
    }

    /// A plain copy cannot reach another GPU's pool, unless that has granted access.
    ///
    /// # Safety
    ///
    /// `from` is in the memory of `source`, and both ranges stay valid during the copy.
    pub unsafe fn copy_from(&self, source: &Context, from: u64, to: u64, bytes: usize) -> Result<()> {
        let own = self.0.context;
        // SAFETY: the caller's promise.
        unsafe {
            checked!(own.driver, cuMemcpyPeerAsync(to, own.handle, from, source.handle, bytes, self.bound()))
        }
    }

    /// # Safety
    ///
    /// Both ranges stay valid during the copy. Pageable memory is read before this returns.
    pub unsafe fn upload(&self, from: *const u8, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { checked!(self.0.context.driver, cuMemcpyHtoDAsync_v2(to, from, bytes, self.bound())) }
    }

    /// # Safety
    ///
    /// `from` holds `data.len()` bytes.
    pub unsafe fn download(&self, from: u64, data: &mut [u8]) -> Result<()> {
        let driver = self.0.context.driver;
        // SAFETY: the caller's promise; the wait ends the copy before the borrow ends.
        unsafe { checked!(driver, cuMemcpyDtoHAsync_v2(data.as_mut_ptr(), from, data.len(), self.bound()))? };
        self.synchronize()
    }

    pub fn record(&self, timed: bool) -> Result<Event> {
        let (context, flags) = (self.0.context, if timed { 0 } else { EVENT_DISABLE_TIMING });
        // SAFETY: the call writes one handle.
        let create = |new: &mut _| unsafe { checked!(context.driver, cuEventCreate(new, flags)) };
        let event = Owned::create(context, create, context.driver.cuEventDestroy_v2)?;
        // SAFETY: both handles are live.
        unsafe { checked!(context.driver, cuEventRecord(event.handle, self.0.handle)) }.map(|()| Event(event))
    }

    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { checked!(self.0.context.driver, cuStreamWaitEvent(self.bound(), event.0.handle, 0)) }
    }

    pub fn is_idle(&self) -> Result<bool> {
        let driver = self.0.context.driver;
        // SAFETY: the handle is live.
        driver.check_ready("cuStreamQuery", unsafe { (driver.cuStreamQuery)(self.bound()) })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { checked!(self.0.context.driver, cuStreamSynchronize(self.bound())) }
    }
}

pub struct Event(Owned);

impl Event {
    pub fn is_reached(&self) -> Result<bool> {
        let driver = self.0.context.driver;
        // SAFETY: the handle is live.
        driver.check_ready("cuEventQuery", unsafe { (driver.cuEventQuery)(self.0.bound()) })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { checked!(self.0.context.driver, cuEventSynchronize(self.0.bound())) }
    }

    pub fn milliseconds_since(&self, earlier: &Self) -> Result<f32> {
        let (mut elapsed, driver) = (0.0, self.0.context.driver);
        // SAFETY: both handles are live.
        unsafe { checked!(driver, cuEventElapsedTime(&mut elapsed, earlier.0.handle, self.0.bound())) }
            .map(|()| elapsed)
    }
}

/// Page-locked host memory, at the same address on the device.
pub struct Pinned(Owned);

impl Pinned {
    pub fn new(context: &'static Context, bytes: usize) -> Result<Self> {
        let driver = context.driver;
        // SAFETY: the call writes one address.
        let create =
            |new: &mut _| unsafe { checked!(driver, cuMemHostAlloc(new, bytes, HOST_PORTABLE_AND_MAPPED)) };
        Owned::create(context, create, driver.cuMemFreeHost).map(Self)
    }

    pub fn as_ptr(&self) -> *mut c_void {
        self.0.handle
    }
}
