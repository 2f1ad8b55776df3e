//! Launching the reduction of many short rows.

use crate::Result;
use warpsmith_blocks::divisor::ShortDivisor;
use warpsmith_blocks::element::PACK_BYTES;
use warpsmith_kernels::reduce::short::{Args, pitch};
use warpsmith_kernels::reduce::{Kind, Results, SHORT_ROWS};
use warpsmith_runtime::kit::{Call, Operand};
use warpsmith_simt::Geometry;
use warpsmith_simt::warp::WARP_SIZE;

/// With longer rows, a multiprocessor has shared memory for too few warps.
const MOST_ROW_BYTES: usize = 1024;
/// What a thread reads if there are rows enough, so that blocks are not started faster than a GPU can.
const BYTES_A_THREAD: usize = 256;
/// Fewer rows for each multiprocessor are sooner done by teams.
const FEWEST_ROWS: usize = 8 * WARP_SIZE as usize;

/// Whether so many `rows` of so many `bytes` go to a thread each.
pub fn suits(call: &Call, rows: usize, bytes: usize) -> bool {
    (1..=MOST_ROW_BYTES).contains(&bytes) && rows >= FEWEST_ROWS * call.multiprocessors() as usize
}

/// Whether the kernel can read rows of `len` elements that are `stride` apart in `x`.
pub fn can_read(x: &Operand, len: usize, stride: usize) -> bool {
    x.is_aligned() && (stride == len || (len | stride).is_multiple_of(x.dtype.lanes()))
}

/// # Safety
///
/// `x` has such rows, which the kernel [can read](can_read), and `results` an element for each.
pub unsafe fn launch(
    call: &mut Call,
    kind: Kind,
    x: &Operand,
    [rows, len, stride]: [usize; 3],
    results: Results,
) -> Result<()> {
    let [row_bytes, stride] = [len, stride].map(|elements| elements * x.dtype.size());
    let turns =
        BYTES_A_THREAD.div_ceil(row_bytes).min(rows / (FEWEST_ROWS * call.multiprocessors() as usize));
    let (packs, is_packed) = (ShortDivisor::of(row_bytes / PACK_BYTES), row_bytes.is_multiple_of(PACK_BYTES));
    let (row_bytes, rows_a_block) = (row_bytes as u32, turns as u32 * WARP_SIZE);
    let geometry = Geometry::new(call.blocks(rows.div_ceil(rows_a_block as usize))?, WARP_SIZE)
        .with_shared_bytes(rows_a_block * pitch(row_bytes));
    let args = Args { x: x.pointer(), stride, rows, results, packs, row_bytes, rows_a_block };
    // SAFETY: each row goes to one thread, and the caller vouches for the rest.
    unsafe { call.launch(SHORT_ROWS.get(x.dtype.on_device(), (kind, is_packed)), geometry, &args) }
}
