//! All that is not an op: devices, views, transfers, the order of streams, graphs, plans, memory and other libraries.

mod devices;
mod graphs;
mod interop;
mod memory;
mod order;
mod plans;
mod transfers;
mod views;

use crate::support::{is_unpooled, skip};
use warpsmith::*;

/// Enqueues tens of milliseconds of work that takes one block at a time. The rest of the GPU stays free, so
/// another stream that should have waited runs ahead, and shows it.
fn keep_busy(stream: &Stream) -> Result<()> {
    let width = if stream.device().is_gpu() && !is_unpooled() { 1 << 22 } else { 1 };
    let mut row = stream.zeros::<f32>([width])?;
    (0..32).try_for_each(|_| softmax_into(stream, InPlace, 0, &mut row))
}

/// Whether a test that counts on pooled memory can run.
fn is_pooled_or_skipped() -> bool {
    if is_unpooled() {
        skip("WARPSMITH_NO_POOL turns pooling off");
    }
    !is_unpooled()
}
