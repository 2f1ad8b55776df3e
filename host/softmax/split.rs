//! Launching the softmaxes that read their input twice.

use crate::Result;
use warpsmith_blocks::kernel::Family;
use warpsmith_blocks::row::{Mapping, PART_BYTES, Rows, Teams};
use warpsmith_kernels::softmax::split::{self, Args, MERGE, MERGING, MergeArgs, Sums};
use warpsmith_kernels::softmax::{BackwardArgs, ForwardArgs};
use warpsmith_runtime::kit::{Call, RowShape};
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Geometry, Global};

/// The arguments of a pass that can be split.
pub trait Pass: Sized + 'static {
    /// The kernel that sums each part, and the one that writes it.
    const KERNELS: [&Family<Args<Self>, Mapping>; 2];
    /// Whether a sum is relative to a largest value.
    const HAS_LARGEST: bool;
}

impl Pass for ForwardArgs {
    const KERNELS: [&Family<Args<Self>, Mapping>; 2] = [&split::SUMS, &split::FORWARD];
    const HAS_LARGEST: bool = true;
}

impl Pass for BackwardArgs {
    const KERNELS: [&Family<Args<Self>, Mapping>; 2] = [&split::BACKWARD_SUMS, &split::BACKWARD];
    const HAS_LARGEST: bool = false;
}

/// # Safety
///
/// `pass` has operands of this call with the shape's rows, which are not empty.
pub unsafe fn launch<P: Pass>(
    call: &mut Call,
    shape: RowShape,
    is_log: bool,
    pass: impl Fn(Teams) -> P,
) -> Result<()> {
    let (real, count) = (shape.dtype.real(), shape.width.div_ceil(shape.part_width(PART_BYTES)));
    let mut sums = Sums { of_parts: [Rows::ABSENT; 2], of_rows: [Global::NULL; 2] };
    for which in usize::from(!P::HAS_LARGEST)..2 {
        sums.of_parts[which] =
            Rows { base: call.scratch(real, &[shape.rows, count])?.pointer(), stride: count };
        sums.of_rows[which] = call.scratch(real, &[shape.rows])?.pointer();
    }
    let sweep = |call: &mut Call, family| {
        let (grid, parts) = shape.split_grid(call, family, PART_BYTES)?;
        let args = Args { pass: pass(grid.teams), parts, sums, is_log };
        // SAFETY: each part has its sums, a launch writes all that the next one reads, and the caller vouches for the rest.
        unsafe { grid.launch(call, &args) }
    };
    sweep(call, P::KERNELS[0])?;

    let threads = count.div_ceil(real.lanes()).min(MERGING.bounds().threads as usize) as u32;
    let (blocks, threads) = (call.blocks(shape.rows)?, threads.next_multiple_of(WARP_SIZE));
    let teams = Teams::new(shape.rows, count, [threads, 1, blocks], 0);
    let geometry = Geometry::new(blocks, threads).with_shared_bytes(MERGING.reduction_bytes());
    // SAFETY: each row of sums goes to one block.
    unsafe { call.launch(MERGE.get(real.on_device(), ()), geometry, &MergeArgs { teams, sums })? };
    sweep(call, P::KERNELS[1])
}
