//! All that is not an op: devices, views, transfers, the order of streams, graphs, plans, memory and other libraries.
//!
//! A test with `pooled` in its name cannot pass under `WARPSMITH_NO_POOL`, where the bundle's runner leaves it out.

mod beside;
mod devices;
mod foreign;
mod graphs;
mod interop;
mod lesser_devices;
mod memory;
mod order;
#[cfg(any(feature = "cuda", feature = "cuda-dynamic"))]
mod packs;
mod pinned;
mod plans;
mod sizes;
mod transfers;
mod views;

use crate::support::is_unpooled;
use warpsmith::*;

const SLOW_WIDTH: usize = 1 << 22;

/// Enqueues tens of milliseconds of work that takes one block at a time. The rest of the GPU stays free, so
/// another stream that should have waited runs ahead, and shows it.
fn keep_busy(stream: &Stream) -> Result<()> {
    let width = if stream.device().is_gpu() && !is_unpooled() { SLOW_WIDTH } else { 1 };
    let mut row = stream.zeros::<f32>([1, width])?;
    (0..32).try_for_each(|_| slow_step(stream, &mut row))
}

/// A plain softmax would split so wide a row among all multiprocessors.
fn slow_step(stream: &Stream, row: &mut Tensor<f32>) -> Result<()> {
    MaskedSoftmax::new().forward_into(stream, InPlace, row)
}

#[test]
fn a_busy_stream_s_row_goes_through_one_block() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let plan = stream.plan(|| slow_step(&stream, &mut stream.empty([1, SLOW_WIDTH])?))?;
    let kernels = Vec::from_iter(plan.kernels());
    assert!(matches!(kernels[..], [kernel] if kernel.ends_with("_streamed")), "{kernels:?}");
    Ok(())
}
