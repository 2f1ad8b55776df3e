//! With the streams and buffers of `cudarc`.

use super::{LEN, keep_busy};
use crate::support::{assert_refused, required_gpu};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtrMut, result};
use std::sync::Arc;
use warpsmith::{Device, InPlace, Stream, Tensor, copy, fill, sqrt_into};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Runs `test` on each kind of cudarc's streams, its wrapper, and another stream. It runs twice, since compiling a
/// kernel may wait for them all.
fn on_each_kind_of_stream(test: impl Fn(&Arc<CudaStream>, &Stream, &Stream) -> Result<()>) -> Result<()> {
    let device = required_gpu();
    let context = CudaContext::new(0)?;
    for theirs in [context.new_stream()?, context.default_stream(), context.per_thread_stream()] {
        let (wrapper, other) = (wrap(&device, &theirs)?, device.stream()?);
        (0..2).try_for_each(|_| test(&theirs, &wrapper, &other))?;
    }
    Ok(())
}

fn wrap(device: &Device, theirs: &Arc<CudaStream>) -> warpsmith::Result<Stream> {
    // SAFETY: the `Arc` keeps the stream alive.
    unsafe { device.wrap_stream(theirs.cu_stream().cast(), theirs.clone()) }
}

/// # Safety
///
/// The buffer outlives the tensor, and is left alone meanwhile.
unsafe fn borrow(stream: &Stream, theirs: &CudaStream, buffer: &mut CudaSlice<f32>) -> Result<Tensor<f32>> {
    // SAFETY: the caller's promise.
    Ok(unsafe { stream.wrap_memory(buffer.device_ptr_mut(theirs).0 as *mut f32, [LEN], ())? })
}

#[test]
#[ignore = "needs a GPU"]
fn their_buffer_changes_hands_in_the_order_of_their_stream() -> Result<()> {
    on_each_kind_of_stream(|theirs, wrapper, other| {
        let (nines, mut buffer) = (theirs.clone_htod(&[9.0f32; LEN])?, theirs.alloc_zeros::<f32>(LEN)?);
        keep_busy(wrapper)?;
        theirs.memcpy_dtod(&nines, &mut buffer)?;
        // SAFETY: the tensor is dropped before the buffer is used again.
        let mut x = unsafe { borrow(wrapper, theirs, &mut buffer)? };
        assert_eq!(other.download(&x)?, [9.0; LEN]);

        keep_busy(other)?;
        sqrt_into(other, InPlace, &mut x)?;
        // On another thread, where `0x2` names another stream.
        std::thread::spawn(move || drop(x)).join().unwrap();
        assert_eq!(theirs.clone_dtoh(&buffer)?, [3.0; LEN]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn their_buffer_is_freed_after_our_last_use() -> Result<()> {
    on_each_kind_of_stream(|theirs, wrapper, other| {
        let mut buffer = theirs.clone_htod(&[1.0f32; LEN])?;
        let address = buffer.device_ptr_mut(theirs).0;
        // SAFETY: the tensor owns the buffer, which frees its memory in the order of this stream.
        let x = unsafe { wrapper.wrap_memory(address as *mut f32, [LEN], buffer)? };
        keep_busy(other)?;
        let late = copy(other, &x)?;
        drop(x);
        let reused = theirs.alloc_zeros::<f32>(LEN)?;
        assert_eq!([other.download(&late)?, theirs.clone_dtoh(&reused)?], [[1.0; LEN], [0.0; LEN]]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn they_read_and_write_what_we_lend() -> Result<()> {
    on_each_kind_of_stream(|theirs, wrapper, other| {
        let (mut x, mut read) = (other.zeros::<f32>([2, LEN])?, [0.0f32; LEN]);
        keep_busy(other)?;
        fill(other, 5.0, &mut x)?;
        let loan = wrapper.lend_mut(x.view_mut().select(0, 1)?)?;
        // SAFETY: the row is dense, and all the work is on the lending stream.
        unsafe {
            result::memcpy_dtoh_async(&mut read, loan.as_ptr() as u64, theirs.cu_stream())?;
            theirs.synchronize()?;
            keep_busy(wrapper)?;
            result::memset_d8_async(loan.as_ptr() as u64, 0, size_of_val(&read), theirs.cu_stream())?;
        }
        drop(loan);
        assert_eq!((read, other.download(&x)?), ([5.0; LEN], [[5.0; LEN], [0.0; LEN]].concat()));
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_stream_of_another_context_is_refused() -> Result<()> {
    let device = required_gpu();
    assert_refused(
        wrap(&device, &CudaContext::new_non_primary(0, 0)?.new_stream()?),
        "wrap_stream",
        "handle",
    );
    Ok(())
}
