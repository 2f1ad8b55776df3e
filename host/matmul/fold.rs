//! The launch that adds up a split product.

use super::problem::{Formula, Problem};
use crate::Result;
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::gemm::epilogue::PACK;
use warpsmith_blocks::gemm::fold::{Args, BOUNDS, IN_FLIGHT, TALL};
use warpsmith_kernels::matmul::FOLD;
use warpsmith_runtime::kit::{Call, Operand};
use warpsmith_simt::Geometry;

/// The threads that a multiprocessor holds. Up to so many, a fold's time is that of one thread.
const RESIDENT_THREADS: usize = 768;
/// With more, neighbouring lanes would read less than a sector.
const MOST_SHARERS: usize = 16;
/// With more, a thread has work enough in one row.
const MOST_TALL_SPLITS: usize = 4;

pub fn launch(call: &mut Call, problem: &Problem, partials: &Operand, splits: usize) -> Result<()> {
    let (shape, group) = (problem.out.shape(), if problem.is_packed() { PACK } else { 1 });
    let (groups, room) = (shape.product() / group, RESIDENT_THREADS * call.multiprocessors() as usize);
    let is_tall = group == PACK && groups >= 2 * room && shape[2] >= TALL && splits <= MOST_TALL_SPLITS;
    let sharers =
        splits.div_ceil(IN_FLIGHT).next_power_of_two().min(room / groups.max(1)).clamp(1, MOST_SHARERS);
    let bands = shape[2].div_ceil(if is_tall { TALL } else { 1 });
    let args = Args {
        partials: partials.pointer(),
        splits,
        groups: shape[0] * shape[1] * bands * (shape[3] / group),
        groups_a_row: Divisor::new(shape[3] / group),
        bands: Divisor::new(bands),
        inner_batch: Divisor::new(shape[1]),
        sharers_log2: if is_tall { 0 } else { sharers.ilog2() },
        is_tall,
        epilogue: problem.epilogue(),
    };
    let blocks = call.blocks((args.groups << args.sharers_log2).div_ceil(BOUNDS.threads as usize))?;
    let family = match problem.formula {
        Formula::Own(kernels) => &kernels.fold,
        Formula::Dact(kernels) => &kernels.fold,
        Formula::Linear | Formula::Gated(_) => &FOLD,
    };
    let kernel = family.get(problem.element.on_device(), ());
    // SAFETY: `partials` has so many splits of each result, and one thread finishes each group.
    unsafe { call.launch(kernel, Geometry::new(blocks, BOUNDS.threads), &args) }
}
