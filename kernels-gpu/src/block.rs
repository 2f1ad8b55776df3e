//! A reduction over a whole block, for kernels that give a block one job.

use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Plain, Shared, thread};

/// The shared memory that each of a kernel's reductions takes, from its start on.
pub const REDUCTION_BYTES: u32 = WARP_SIZE * size_of::<u64>() as u32;

/// Every thread's `value`, combined in a fixed order, after a barrier. `turn` counts the reductions before this one.
pub fn reduce<X: Plain>(turn: u32, value: X, identity: X, combine: impl Fn(X, X) -> X) -> X {
    let over_warp = |own: X| {
        (0..WARP_SIZE.ilog2()).fold(own, |all, step| combine(all, warp::shuffle_xor(all, 1 << step)))
    };
    let (partials, lane) = (Shared::<u8>::base().offset(turn * REDUCTION_BYTES).cast::<X>(), warp::lane_id());
    let partial = over_warp(value);
    if lane == 0 {
        partials.offset(thread::thread_idx_x() / WARP_SIZE).store(partial);
    }
    thread::sync_threads();
    over_warp(if lane < thread::block_dim_x() / WARP_SIZE { partials.offset(lane).load() } else { identity })
}
