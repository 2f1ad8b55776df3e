//! Adds rows of partial sums, in a fixed order, into the gradients of a weight and a bias.

use core::hint::select_unpredictable;
use warpsmith_blocks::element::Float;
use warpsmith_blocks::kernels;
use warpsmith_blocks::real::Real;
use warpsmith_blocks::row::Parameter;
use warpsmith_simt::warp::{WARP_SIZE, lane_id_x};
use warpsmith_simt::{Arch, Bounds, Global, Shared, thread};

/// The most threads in a block. A lane takes a column, and a warp some of the rows.
pub const THREADS: u32 = 1024;
/// A block's shared memory.
pub const SHARED_BYTES: u32 = THREADS * size_of::<f64>() as u32;

/// The rows that a thread loads at once.
pub const LOADS_IN_FLIGHT: usize = 9;

const WARPS: u32 = THREADS / WARP_SIZE;

/// One gradient and what it is summed from.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Sum {
    /// Dense rows, in the type that kernels compute in.
    pub partials: Global<u8>,
    /// Receives the sums.
    pub gradient: Parameter,
    /// Whether they are added to its contents.
    pub accumulate: bool,
}

/// The arguments of [`FOLD`]. Its grid has `blocks_per_sum` blocks for each of the sums that it is to take.
/// Along y it has parts of the rows, each of which gives a row of the gradient.
#[repr(C)]
pub struct Args {
    /// The sums.
    pub sums: [Sum; 2],
    /// Rows of partial sums.
    pub rows: usize,
    /// Those in each part but the last.
    pub part_rows: usize,
    /// The log2 of the warps that share a column.
    pub down_log2: u32,
    /// Columns.
    pub width: usize,
    /// Blocks that cover the columns.
    pub blocks_per_sum: u32,
}

fn fold<T: Float>(args: &Args) {
    let (block, warp) = (thread::block_idx_x(), thread::thread_idx_x() / WARP_SIZE);
    // A branch would choose between two addresses, and so put the arguments in local memory.
    let (sum, block) = select_unpredictable(
        block < args.blocks_per_sum,
        (args.sums[0], block),
        (args.sums[1], block.wrapping_sub(args.blocks_per_sum)),
    );
    let (down, part) = (1 << args.down_log2, thread::block_idx_y() as usize);
    let (member, columns) = (warp & (down - 1), thread::block_dim_x() >> args.down_log2);
    let column =
        block as usize * columns as usize + ((warp >> args.down_log2) * WARP_SIZE + lane_id_x()) as usize;
    let top = part * args.part_rows;
    let rows = if column < args.width { args.part_rows.min(args.rows - top) } else { 0 };

    let (mut total, mut left) = (T::Real::ZERO, (rows + (down - 1 - member) as usize) >> args.down_log2);
    let mut next = sum.partials.cast::<T::Real>().offset((top + member as usize) * args.width + column);
    while left > 0 {
        let count = left.min(LOADS_IN_FLIGHT) as u32;
        let loaded: [T::Real; LOADS_IN_FLIGHT] = warpsmith_simt::compact::from_fn(|i| {
            let value = next.load_if((i as u32) < count, T::Real::ZERO);
            next = next.offset(args.width << args.down_log2).settled();
            value
        });
        total = loaded.iter().fold(total, |total, &value| total + value);
        left -= count as usize;
    }

    let own = Shared::<T::Real>::base().offset(thread::thread_idx_x());
    own.store(total);
    thread::sync_threads();
    if member == 0 && column < args.width {
        let total = (1..WARPS).fold(total, |total, other| {
            if other < down { total + own.offset(other * WARP_SIZE).load() } else { total }
        });
        let column = part * args.width + column;
        match sum.gradient.is_wider_than::<T>() {
            true => write::<T::Real>(sum, column, total),
            false => write::<T>(sum, column, total),
        }
    }
}

fn write<T: Float>(sum: Sum, column: usize, total: T::Real) {
    let at = sum.gradient.base.cast::<T>().offset(column);
    let total = if sum.accumulate { T::widen([at.load()])[0] + total } else { total };
    at.store(T::round([total])[0]);
}

kernels! {
    #![list(FAMILIES)]

    /// Sums the partials' columns.
    FOLD = "fold": Family<Args, ()> {
        types: [f16, bf16, f32, f64],
        variants: [columns = ()],
        bounds: Bounds::new(Arch::Sm80, THREADS, 2),
        body: fold::<T>,
    }
}
