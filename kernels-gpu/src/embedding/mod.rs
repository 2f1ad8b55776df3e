//! Reading and writing the rows of a table at ids, and the gradient of reading them.

pub mod backward;
pub mod rows;
pub mod sort;

use rows::Access::{self, Bytes, Ragged};
use sort::Step;
use warpsmith_blocks::element::Element;
use warpsmith_blocks::kernels;
use warpsmith_simt::{Arch, Bounds, thread};

/// Threads in a block.
pub const THREADS: u32 = 256;
const BOUNDS: Bounds = Bounds::new(Arch::Sm80, THREADS, 4);

fn thread_in_grid(threads: u32) -> usize {
    thread::block_idx_x() as usize * threads as usize + thread::thread_idx_x() as usize
}

/// A ragged row has twice the chunks in flight.
const fn moving(access: Access) -> Bounds {
    Bounds { blocks_per_sm: if matches!(access, Ragged) { 3 } else { BOUNDS.blocks_per_sm }, ..BOUNDS }
}

kernels! {
    #![list(FAMILIES)]

    /// `rows[i] = table[ids[i]]`.
    READ = "embedding": Family<rows::Args, Access> {
        types: [u8],
        variants: [by1 = Bytes(1), by2 = Bytes(2), by4 = Bytes(4), by8 = Bytes(8), by16 = Bytes(16), ragged = Ragged],
        bounds: moving(VARIANT),
        body: |args| rows::read(args, VARIANT),
    }

    /// `table[ids[i]] = rows[i]`, for the last `i` of each id.
    WRITE = "write_rows": Family<rows::Args, Access> {
        types: [u8],
        variants: [by1 = Bytes(1), by2 = Bytes(2), by4 = Bytes(4), by8 = Bytes(8), by16 = Bytes(16), ragged = Ragged],
        bounds: moving(VARIANT),
        body: |args| rows::write(args, VARIANT),
    }

    /// Half of a pass that sorts ids by one digit.
    SORT = "sort_ids": Family<sort::Args, Step> {
        types: [u64],
        variants: [count = Step::Count, place = Step::Place],
        bounds: Bounds::new(Arch::Sm80, sort::DIGITS, 1),
        body: |args| sort::pass(args, VARIANT),
    }

    /// Where each id's run starts among the sorted ones.
    STARTS = "sort_ids": Family<sort::Args, ()> {
        types: [u64],
        variants: [starts = ()],
        bounds: BOUNDS,
        body: sort::find_starts,
    }

    /// Sums the rows of `dy` that have the same id. A variant says whether rows are ragged.
    BACKWARD = "embedding_backward": Family<backward::Args, bool> {
        types: [f16, bf16, f32, f64],
        variants: [packed = false, ragged = true],
        bounds: Bounds { threads: backward::THREADS, blocks_per_sm: backward::blocks_per_sm(VARIANT), ..BOUNDS },
        body: backward::sum_runs::<T, { T::TYPE.lanes() }, VARIANT>,
    }
}
