//! The passes on any GPU: a block for each tile, whose threads both copy the other side and multiply by it.

pub(super) mod backward;
mod decode;
pub(super) mod forward;
mod keys;
mod queries;

use super::gradients::InColumns;
use super::operands::Heads;
use super::{Half, plan};
use warpsmith_blocks::tile::{PATCH_ROWS, Panel, ROW_BYTES};
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Arch, Bounds, Plain, Shared, async_copy, thread};

/// The rows of a tile. A tall tile of the forward pass has twice as many.
pub const ROWS: u32 = 64;
/// A warp for each strip.
pub const THREADS: u32 = ROWS / PATCH_ROWS * WARP_SIZE;

pub(super) const fn bounds(blocks_per_sm: u32) -> Bounds {
    Bounds::new(Arch::Sm80, THREADS, blocks_per_sm)
}

/// The patches of the widest head that has two stages, and whose kept operands are held in registers or in a third.
const NARROW: usize = 2;

/// The most that the planned forward pass has. In decoding, only the bytes in flight decide its speed.
pub const MOST_STAGES: u32 = 4;

/// Shared memory for the forward pass, with keys of this `size`: its `stages` or, for the widest heads, one and the queries.
pub const fn forward_shared_bytes(patches: usize, size: usize, stages: u32) -> u32 {
    let stage = pair_bytes(tiles(patches, size));
    if patches > NARROW { stage + pair_bytes(patches) / 2 } else { stages * stage }
}

/// The same for the planned one, which also keeps its task and where its keys lie.
pub const fn planned_shared_bytes(patches: usize, size: usize, stages: u32) -> u32 {
    forward_shared_bytes(patches, size, stages) + keys::places_bytes(patches) + plan::TASK_BYTES
}

/// The tiles across a panel with elements of this `size`.
const fn tiles(patches: usize, size: usize) -> usize {
    (patches * size).div_ceil(2)
}

/// Shared memory for the first backward pass: its stages.
pub const fn query_pass_shared_bytes(patches: usize) -> u32 {
    stages(patches) * pair_bytes(patches)
}

/// Shared memory for the second: its stages, the keys and values if they are kept there, and each stage's statistics.
pub const fn key_pass_shared_bytes(patches: usize) -> u32 {
    key_pass_pairs(patches) * pair_bytes(patches) + stages(patches) * InColumns::bytes(ROWS)
}

const fn stages(patches: usize) -> u32 {
    if patches > NARROW { 1 } else { 2 }
}

const fn key_pass_pairs(patches: usize) -> u32 {
    if patches > NARROW { 1 } else { 3 }
}

const fn pair_bytes(patches: usize) -> u32 {
    2 * patches as u32 * ROWS * ROW_BYTES
}

/// The pair of panels with this `index`.
fn pair<T: Half, const P: usize, const S: usize>(index: u32) -> [Panel<T, P, S>; 2] {
    pair_of(index)
}

/// The same, where they hold `E`.
fn pair_of<T: Half, E: Plain, const P: usize, const S: usize>(index: u32) -> [Panel<T, P, S, E>; 2] {
    Panel::several(Shared::base().offset(index * pair_bytes(tiles(P, size_of::<E>()))), ROWS)
}

/// Starts copying one head of two `tensors` from row `first` on. `size` is its length and width.
fn copy_pair<T: Half, const P: usize, const S: usize>(
    index: u32,
    tensors: [&Heads; 2],
    [batch, head]: [u32; 2],
    size: [u32; 2],
    first: i32,
    thread: u32,
) {
    for (panel, tensor) in pair::<T, P, S>(index).iter().zip(&tensors) {
        panel.copy(tensor.row([batch, head, 0]), tensor.strides[2], size, first, [thread, THREADS]);
    }
}

/// Calls `visit` for each step and its stage. With two stages, the copies that `fill` starts for the next step are
/// under way meanwhile.
fn buffered<const P: usize>(steps: u32, fill: impl Fn(u32, u32), mut visit: impl FnMut(u32, u32)) {
    let is_double = stages(P) == 2;
    if is_double && steps > 0 {
        fill(0, 0);
    }
    for step in 0..steps {
        if !is_double {
            thread::sync_threads();
            fill(step, 0);
        }
        async_copy::commit();
        wait_for_copies();
        if is_double && step + 1 < steps {
            fill(step + 1, (step + 1) % 2);
        }
        visit(step, step % stages(P));
    }
}

fn wait_for_copies() {
    async_copy::wait::<0>();
    thread::sync_threads();
}

/// This thread's index, for a copy whose addresses should not hold registers throughout a loop.
fn fresh_thread() -> u32 {
    thread::opaque(thread::thread_idx_x())
}

/// This warp's first row in the block's tile.
fn strip_top() -> u32 {
    thread::thread_idx_x() / WARP_SIZE * PATCH_ROWS
}
