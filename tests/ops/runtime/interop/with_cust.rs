//! With the streams and buffers of `cust`.

use super::{LEN, keep_busy};
use crate::support::required_gpu;
use cust::memory::{AsyncCopyDestination, CopyDestination, DeviceBuffer, DevicePointer, DeviceSlice};
use cust::stream::StreamFlags;
use std::sync::Arc;
use warpsmith::{mul_scalar, sqrt_into};

#[test]
#[ignore = "needs a GPU"]
fn both_libraries_take_turns_on_one_stream() -> Result<(), Box<dyn std::error::Error>> {
    let device = required_gpu();
    let _context = cust::context::Context::new(cust::device::Device::get_device(0)?)?;
    let theirs = Arc::new(cust::stream::Stream::new(StreamFlags::DEFAULT, None)?);
    // SAFETY: the `Arc` keeps the stream alive.
    let stream = unsafe { device.wrap_stream(theirs.as_inner().cast(), theirs.clone())? };
    // Twice, since compiling a kernel may wait for the stream.
    for square in [9.0f32, 16.0] {
        let [input, mut middle, output] =
            [square, 0.0, 0.0].map(|x| DeviceBuffer::from_slice(&[x; LEN]).unwrap());
        let pointer = |buffer: &DeviceBuffer<f32>| buffer.as_device_ptr().as_raw() as *mut f32;
        keep_busy(&stream)?;
        // SAFETY: all the work is on one stream, which is waited for before a buffer is read or freed.
        unsafe {
            let x = stream.wrap_memory(pointer(&input), [LEN], ())?;
            let scaled = mul_scalar(&stream, &x, 4.0)?;
            let loan = stream.lend(&scaled)?;
            let lent = DeviceSlice::from_raw_parts(DevicePointer::<f32>::from_raw(loan.as_ptr() as u64), LEN);
            middle.async_copy_from(&lent, &theirs)?;
            drop(loan);
            let middle = stream.wrap_memory(pointer(&middle), [LEN], ())?;
            sqrt_into(&stream, &middle, &mut stream.wrap_memory(pointer(&output), [LEN], ())?)?;
        }
        theirs.synchronize()?;
        let mut roots = [0.0; LEN];
        output.copy_to(&mut roots[..])?;
        assert_eq!(roots, [2.0 * square.sqrt(); LEN]);
    }
    Ok(())
}
