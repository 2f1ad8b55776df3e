//! Choosing among the elements of each row: at random, or the greatest.

mod sampler;
mod top_k;

pub use sampler::Sampler;
pub use top_k::{top_k, top_k_into};

use crate::Result;
use warpsmith_kernels::sample::THREADS;
use warpsmith_kernels::sample::row::{self, IN_FLIGHT, Indices, Rows};
use warpsmith_runtime::kit::{Call, Operand};
use warpsmith_simt::Geometry;
use warpsmith_simt::warp::WARP_SIZE;

/// The rows along the last axis of `x`, and a block for each. Its size depends on their width alone.
fn rows(call: &mut Call, x: &Operand) -> Result<(Rows, Geometry)> {
    let (last, width) = (x.rank() - 1, x.shape()[x.rank() - 1]);
    if width > i32::MAX as usize {
        return Err(call.invalid(x.name, "rows of fewer than 2^31 elements", x.shape()));
    }
    let stride = x.layout.merged_stride(0..last).filter(|_| width == 1 || x.layout.strides[last] == 1);
    let (x, stride) = match stride {
        Some(stride) => (*x, stride),
        None => (call.dense_copy(x)?, width),
    };
    let threads =
        (width.div_ceil(IN_FLIGHT * x.dtype.lanes()).next_power_of_two() as u32).clamp(WARP_SIZE, THREADS);
    let geometry =
        Geometry::new(call.blocks(x.len() / width)?, threads).with_shared_bytes(row::shared_bytes(threads));
    Ok((Rows { start: x.pointer(), stride, width: width as u32 }, geometry))
}

/// `output`, or dense scratch in its place.
fn dense(call: &mut Call, output: &Operand) -> Result<Operand> {
    if output.is_dense() { Ok(*output) } else { call.staged(output, false) }
}

fn indices(call: &mut Call, output: &Operand) -> Result<Indices> {
    Ok(Indices { start: dense(call, output)?.pointer(), wide: output.dtype.size() == size_of::<i64>() })
}
