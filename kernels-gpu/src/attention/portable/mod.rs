//! The passes on any GPU: a block for each tile, whose threads both copy the other side and multiply by it.

pub(super) mod backward;
pub(super) mod forward;

use super::Half;
use super::gradients::InColumns;
use super::mask::Sweep;
use super::operands::Heads;
use warpsmith_blocks::tile::{PATCH_ROWS, Panel, ROW_BYTES};
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Arch, Bounds, Shared, async_copy, thread};

/// The rows of a tile. A tall tile of the forward pass has twice as many.
pub const ROWS: u32 = 64;
/// A warp for each strip.
pub const THREADS: u32 = ROWS / PATCH_ROWS * WARP_SIZE;

pub(super) const fn bounds(blocks_per_sm: u32) -> Bounds {
    Bounds::new(Arch::Sm80, THREADS, blocks_per_sm)
}

/// Shared memory for a pass that sweeps over keys: two stages.
pub const fn shared_bytes(patches: usize) -> u32 {
    2 * pair_bytes(patches)
}

/// Shared memory for the pass that sweeps over queries: two stages, the keys and values, and each stage's statistics.
pub const fn key_pass_shared_bytes(patches: usize) -> u32 {
    3 * pair_bytes(patches) + 2 * InColumns::bytes(ROWS)
}

const fn pair_bytes(patches: usize) -> u32 {
    2 * patches as u32 * ROWS * ROW_BYTES
}

/// The pair of panels with this `index`.
fn pair<T: Half, const P: usize, const S: usize>(index: u32) -> [Panel<T, P, S>; 2] {
    Panel::several(Shared::base().offset(index * pair_bytes(P)), ROWS)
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

/// Calls `visit` for each step and its stage, while the copies that `fill` starts for the next step are under way.
fn double_buffered(steps: u32, fill: impl Fn(u32, u32), mut visit: impl FnMut(u32, u32)) {
    if steps > 0 {
        fill(0, 0);
    }
    for step in 0..steps {
        async_copy::commit();
        async_copy::wait::<0>();
        thread::sync_threads();
        if step + 1 < steps {
            fill(step + 1, (step + 1) % 2);
        }
        visit(step, step % 2);
    }
}

/// Calls `visit` with each tile of keys and values, and its first key.
fn sweep_keys<T: Half, const P: usize, const S: usize>(
    sweep: Sweep,
    tensors: [&Heads; 2],
    head: [u32; 2],
    size: [u32; 2],
    mut visit: impl FnMut([Panel<T, P, S>; 2], i32),
) {
    double_buffered(
        sweep.steps,
        |step, stage| copy_pair::<T, P, S>(stage, tensors, head, size, sweep.first(step), fresh_thread()),
        |step, stage| visit(pair(stage), sweep.first(step)),
    );
}

/// This thread's index, for a copy whose addresses should not hold registers throughout a loop.
fn fresh_thread() -> u32 {
    thread::opaque(thread::thread_idx_x())
}

/// This warp's first row in the block's tile.
fn strip_top() -> u32 {
    thread::thread_idx_x() / WARP_SIZE * PATCH_ROWS
}
