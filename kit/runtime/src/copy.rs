//! Copies, within a device and between two, and fills.

use crate::backend::Step;
use crate::tensor::RawView;
use crate::transfer::allocating;
use crate::{Element, Error, Result, Stream, Tensor, View, ViewMut};

/// A dense copy of `x`. Given a transposed, permuted or broadcast view, this is what moves the data.
///
/// Where source and destination are contiguous along different axes, it goes in tiles through shared memory.
///
/// ```
/// # use warpsmith_runtime::*;
/// let stream = Device::cpu().stream()?;
/// let x = stream.upload(&[1, 2, 3, 4, 5, 6], [2, 3])?;
/// assert_eq!(stream.download(&copy(&stream, x.t())?)?, [1, 4, 2, 5, 3, 6]);
/// # Ok::<(), Error>(())
/// ```
pub fn copy<'a, T: Element>(stream: &Stream, x: impl Into<View<'a, T>>) -> Result<Tensor<T>> {
    let x = x.into();
    allocating(stream, "copy", x.shape(), |y| copy_into(stream, x, y))
}

/// Copies `x` into the view `y`, broadcasting it to `y`'s shape.
pub fn copy_into<'a, T: Element>(
    stream: &Stream,
    x: impl Into<View<'a, T>>,
    y: impl Into<ViewMut<'a, T>>,
) -> Result<()> {
    copy_views(stream, x.into().raw, y.into().raw)
}

fn copy_views(stream: &Stream, x: RawView, y: RawView) -> Result<()> {
    stream.call("copy", |call| {
        let (x, y) = (call.input("x", x)?, call.output("y", y)?);
        call.copy(&call.broadcast(&x, &y.shape())?, &y)
    })
}

const BETWEEN: &str = "copy_between";

/// A dense copy, on the device of `to`, of an `x` on the device of `from`.
///
/// Between two GPUs the host does not wait: the copy follows the work so far on both streams, and their later work follows
/// it. Between a GPU and the CPU executor it is a download and an upload. Neither can be captured.
///
/// ```
/// # use warpsmith_runtime::*;
/// let (from, to) = (Device::cpu().stream()?, Device::cpu().portable().stream()?);
/// let x = from.upload(&[1, 2, 3, 4], [2, 2])?;
/// assert_eq!(to.download(&copy_between(&from, x.t(), &to)?)?, [1, 3, 2, 4]);
/// # Ok::<(), Error>(())
/// ```
pub fn copy_between<'a, T: Element>(
    from: &Stream,
    x: impl Into<View<'a, T>>,
    to: &Stream,
) -> Result<Tensor<T>> {
    let x = x.into();
    allocating(to, BETWEEN, x.shape(), |y| copy_between_into(from, x, to, y))
}

/// Writes that copy into `y`, which has the shape of `x`.
pub fn copy_between_into<'a, T: Element>(
    from: &Stream,
    x: impl Into<View<'a, T>>,
    to: &Stream,
    y: impl Into<ViewMut<'a, T>>,
) -> Result<()> {
    let (x, y) = (x.into(), y.into());
    for (stream, name, device) in [(from, "x", x.device()), (to, "y", y.device())] {
        stream.refuse_recording(BETWEEN)?;
        stream.expect_device(BETWEEN, name, device)?;
    }
    if x.shape() != y.shape() {
        return Err(Error::invalid(BETWEEN, "y", format!("shape {:?}", x.shape()), y.raw.layout.shape));
    }
    if x.is_empty() {
        return Ok(());
    }
    if from.device().is_gpu() != to.device().is_gpu() {
        return to.upload_into(&from.download(x)?, y);
    }
    let dense = (!x.raw.layout.is_dense()).then(|| copy(from, x)).transpose()?;
    // The other device's copy counts as work on `from`, which waits for it before the loan ends.
    let loan = from.lend(dense.as_ref().map_or(x, Tensor::view))?;
    let follow = |later: &Stream, earlier: &Stream| {
        later.timeline.queue.wait_for(&*earlier.timeline.queue.mark(false)?)
    };
    follow(to, from)?;
    let copied = to.call(BETWEEN, |call| {
        let y = call.output("y", y)?;
        let y = if y.is_dense() { y } else { call.staged(&y, false)? };
        let (source, bytes) = (from.timeline.clone(), y.len() * size_of::<T>());
        // SAFETY: both are dense and as long, and the loan lasts until `from` follows the copy.
        unsafe {
            call.push(Step::CopyFrom { source, from: loan.as_ptr().addr() as u64, to: y.address(), bytes })
        };
        Ok(())
    });
    follow(from, to).and(copied)
}

/// Sets every element of `y` to `value`.
///
/// ```
/// # use warpsmith_runtime::*;
/// let stream = Device::cpu().stream()?;
/// let mut y = stream.zeros::<f32>([2, 2])?;
/// fill(&stream, 7.0, y.view_mut().select(1, 0)?)?;
/// assert_eq!(stream.download(&y)?, [7.0, 0.0, 7.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn fill<'a, T: Element>(stream: &Stream, value: T, y: impl Into<ViewMut<'a, T>>) -> Result<()> {
    stream.call("fill", |call| call.output("y", y.into()).and_then(|y| call.fill(value, &y)))
}
