//! All that is particular to CUDA: candle's stream, its allocator, and the events that cudarc keeps on its memory.

use super::{Fallible, invalid};
use candle_core::cuda::cudarc::cublas::CudaBlas;
use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureStatus;
use candle_core::cuda::cudarc::driver::{
    CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, SyncOnDrop,
};
use candle_core::cuda::{CudaDType, DeviceId, WrapErr};
use candle_core::{CudaDevice, CudaStorage, Result};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use warpsmith::Stream;

pub trait Element: CudaDType + DeviceRepr {}
impl<T: CudaDType + DeviceRepr> Element for T {}

/// A device's stream, kept for its pool of scratch memory.
struct Wrapped {
    device: DeviceId,
    /// A candle device has no weak handle, but this dies with its last clone.
    life: Weak<CudaBlas>,
    stream: Rc<Stream>,
}

thread_local! {
    /// candle's usual stream is the default one of whichever thread calls, so each thread wraps its own. Nothing of
    /// warpsmith's outlives a call, so tensors move between threads just as they do under candle's ops.
    static WRAPPED: RefCell<Vec<Wrapped>> = const { RefCell::new(Vec::new()) };
}

/// The stream that candle's own ops would use for `device` on this thread.
pub fn stream_of(op: &str, device: &CudaDevice) -> Fallible<Rc<Stream>> {
    // A graph would go on using scratch memory that the pool has since given to other calls.
    if device.cuda_stream().capture_status().w()? != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
        return Err(invalid(op, "stream", "one that is running", "one that is capturing a CUDA graph").into());
    }
    let kept = WRAPPED.try_with(|wrapped| {
        let mut wrapped = wrapped.borrow_mut();
        if let Some(found) = wrapped.iter().find(|found| found.device == device.id()) {
            return Ok(found.stream.clone());
        }
        wrapped.retain(|other| other.life.strong_count() > 0);
        let (stream, life) = (wrap(device)?, Arc::downgrade(&device.cublas_handle()));
        wrapped.push(Wrapped { device: device.id(), life, stream: stream.clone() });
        Ok(stream)
    });
    // The list is gone if this thread is ending.
    kept.unwrap_or_else(|_| wrap(device))
}

fn wrap(device: &CudaDevice) -> Fallible<Rc<Stream>> {
    let theirs = device.cuda_stream();
    let gpu = warpsmith::Device::cuda(theirs.context().ordinal())?;
    // SAFETY: the `Arc` keeps the stream alive, and `stream_of` lets nothing be enqueued during a capture.
    Ok(Rc::new(unsafe { gpu.wrap_stream(theirs.cu_stream().cast(), theirs)? }))
}

/// Memory from candle's allocator, which is not cleared.
pub struct Buffer<T> {
    slice: CudaSlice<T>,
    stream: Arc<CudaStream>,
    device: CudaDevice,
}

impl<T: Element> Buffer<T> {
    pub fn new(device: &CudaDevice, len: usize) -> Result<Self> {
        // SAFETY: candle gets the memory only after an op has written all of it.
        let slice = unsafe { device.alloc(len)? };
        Ok(Self { slice, stream: device.cuda_stream(), device: device.clone() })
    }

    pub fn into_storage(self) -> CudaStorage {
        CudaStorage::wrap_cuda_slice(self.slice, self.device)
    }
}

/// Where a context has several streams, cudarc waits for a slice's events as it gives out the address, and records
/// them as the guard is dropped. This holds the guards until the kernels are enqueued.
pub struct Uses<'i, 'o> {
    /// The stream that the kernels run on. A slice's own may be another: the one that allocated it.
    stream: &'i CudaStream,
    of_tensors: RefCell<Vec<SyncOnDrop<'i>>>,
    of_outputs: RefCell<Vec<SyncOnDrop<'o>>>,
}

impl<'i, 'o> Uses<'i, 'o> {
    pub fn on(stream: &'i CudaStream) -> Self {
        Self { stream, of_tensors: RefCell::default(), of_outputs: RefCell::default() }
    }

    /// The address of `storage`, and its length.
    pub fn read<T: Element + 'i>(&self, storage: &'i CudaStorage) -> Result<(*const T, usize)> {
        let slice = storage.as_cuda_slice::<T>()?;
        let (address, guard) = slice.device_ptr(self.stream);
        self.of_tensors.borrow_mut().push(guard);
        Ok((address as *const T, slice.len()))
    }

    /// The address of `storage`, to write as well.
    pub fn update<T: Element + 'i>(&self, storage: &'i mut CudaStorage) -> Result<*mut T> {
        let (address, guard) = storage.as_cuda_slice_mut::<T>()?.device_ptr_mut(self.stream);
        self.of_tensors.borrow_mut().push(guard);
        Ok(address as *mut T)
    }

    pub fn write<T>(&self, buffer: &'o mut Buffer<T>) -> *mut T {
        let (address, guard) = buffer.slice.device_ptr_mut(&buffer.stream);
        self.of_outputs.borrow_mut().push(guard);
        address as *mut T
    }
}
