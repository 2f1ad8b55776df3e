//! Reductions and scans over a whole block or cluster, for kernels that give it one job.

use core::ops::Range;
use warpsmith_simt::mbarrier::{self, Mbarrier};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Plain, Shared, cluster, thread};

/// The shared memory that each of a kernel's reductions takes, from its start on.
pub const REDUCTION_BYTES: u32 = WARP_SIZE * size_of::<u64>() as u32;

/// Every thread's `value`, combined in a fixed order, after a barrier. `turn` counts the reductions before this one.
///
/// With `N` values each, the bits are those of a block `N` times as large, whose threads have one.
pub fn reduce<X: Plain, const N: usize>(
    turn: u32,
    values: [X; N],
    identity: X,
    combine: impl Fn(X, X) -> X,
) -> X {
    let (partials, lane) =
        (Shared::<u8>::base().offset(turn * REDUCTION_BYTES).cast::<X>(), warp::lane_id_x());
    let (warp, warps) = (thread::thread_idx_x() / WARP_SIZE, thread::block_dim_x() / WARP_SIZE);
    let of_warp = values.map(|value| over_warp(value, &combine));
    if lane == 0 {
        (0..N).for_each(|i| partials.offset(i as u32 * warps + warp).store(of_warp[i]));
    }
    thread::sync_threads();
    over_warp(if lane < N as u32 * warps { partials.offset(lane).load() } else { identity }, combine)
}

/// The first call of a short kernel. If it has few blocks, the next kernel starts as soon as they have, and can load its
/// weights while the one before still runs.
pub fn make_way() {
    const FEW_BLOCKS: u32 = 128;
    thread::start_next_kernel_if(thread::grid_dim_x() <= FEW_BLOCKS);
}

/// Has the block's threads `visit` the `indices` between them.
pub fn in_turns(indices: Range<u32>, mut visit: impl FnMut(u32)) {
    let mut index = indices.start + thread::thread_idx_x();
    while index < indices.end {
        visit(index);
        index += thread::block_dim_x();
    }
}

/// Every lane's `value`, combined in a fixed order.
pub fn over_warp<X: Plain>(value: X, combine: impl Fn(X, X) -> X) -> X {
    (0..WARP_SIZE.ilog2()).fold(value, |all, step| combine(all, warp::shuffle_xor(all, 1 << step)))
}

/// The `value`s of the threads before this one, combined, and then those of all. `turn` is as in [`reduce`].
pub fn scan<X: Plain>(turn: u32, value: X, identity: X, combine: impl Fn(X, X) -> X) -> [X; 2] {
    let (partials, lane) =
        (Shared::<u8>::base().offset(turn * REDUCTION_BYTES).cast::<X>(), warp::lane_id_x());
    let (warp, warps) = (thread::thread_idx_x() / WARP_SIZE, thread::block_dim_x() / WARP_SIZE);
    let [in_warp, of_warp] = scan_lanes(WARP_SIZE, value, identity, &combine);
    if lane == 0 {
        partials.offset(warp).store(of_warp);
    }
    thread::sync_threads();
    let of_warp = if lane < warps { partials.offset(lane).load() } else { identity };
    let [warps_before, all] = scan_lanes(WARP_SIZE, of_warp, identity, &combine);
    [combine(warp::shuffle(warps_before, warp), in_warp), all]
}

/// The same within each team of so many adjacent `lanes`, which is a power of two.
pub fn scan_lanes<X: Plain>(lanes: u32, value: X, identity: X, combine: impl Fn(X, X) -> X) -> [X; 2] {
    let rank = warp::lane_id_x() & (lanes - 1);
    let so_far = (0..WARP_SIZE.ilog2()).fold(value, |so_far, step| {
        let earlier = warp::shuffle_up(so_far, 1 << step);
        if rank >= 1 << step { combine(earlier, so_far) } else { so_far }
    });
    let (before, all) = (warp::shuffle_up(so_far, 1), warp::shuffle(so_far, warp::lane_id_x() | (lanes - 1)));
    [if rank == 0 { identity } else { before }, all]
}

/// Shows each block of a cluster one value from every block, once.
#[derive(Clone, Copy)]
pub struct Gather(Shared<u8>);

impl Gather {
    /// The most blocks.
    pub const BLOCKS: u32 = 8;
    const VALUES_BYTES: u32 = Self::BLOCKS * 16;
    /// Its shared memory.
    pub const BYTES: u32 = Self::VALUES_BYTES + size_of::<u64>() as u32;

    /// The one at this `offset` in shared memory.
    pub fn at(offset: u32) -> Self {
        Self(Shared::base().offset(offset))
    }

    fn barrier(self) -> Mbarrier {
        Mbarrier::at(self.0.offset(Self::VALUES_BYTES).cast())
    }

    /// Every thread calls this first, and early enough to hide its latency.
    pub fn open(self) {
        if thread::thread_idx_x() == 0 {
            self.barrier().init(1);
            mbarrier::fence_init();
        }
        cluster::arrive_relaxed();
    }

    /// The `value` of the block whose rank is this thread's lane, or `otherwise`.
    pub fn by_lane<X: Plain>(self, value: X, otherwise: X) -> X {
        let (values, thread) = (self.0.cast::<X>(), thread::thread_idx_x());
        cluster::wait();
        if thread == 0 {
            self.barrier().arrive_expecting(cluster::size() * size_of::<X>() as u32);
        }
        if thread < cluster::size() {
            cluster::send(thread, values.offset(cluster::block_rank()), value, self.barrier());
        }
        self.barrier().wait(0);
        if warp::lane_id_x() < cluster::size() { values.offset(warp::lane_id_x()).load() } else { otherwise }
    }
}
