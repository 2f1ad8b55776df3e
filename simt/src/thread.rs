//! A thread's place in its launch, and block-wide barriers.

#[cfg(not(target_arch = "nvptx64"))]
use crate::cpu;
#[cfg(target_arch = "nvptx64")]
use core::arch::nvptx;

/// This thread's index in its block.
pub fn thread_idx_x() -> u32 {
    forms!(ptx: nvptx::_thread_idx_x() as u32, cpu: cpu::place().thread)
}

/// This block's index in the grid.
pub fn block_idx_x() -> u32 {
    forms!(ptx: nvptx::_block_idx_x() as u32, cpu: cpu::place().block)
}

/// Threads in a block.
pub fn block_dim_x() -> u32 {
    forms!(ptx: nvptx::_block_dim_x() as u32, cpu: cpu::place().geometry.threads)
}

/// Blocks in the grid.
pub fn grid_dim_x() -> u32 {
    forms!(ptx: nvptx::_grid_dim_x() as u32, cpu: cpu::place().geometry.blocks)
}

/// Waits for every thread of the block, and orders their shared-memory accesses.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn sync_threads() {
    forms!(ptx: nvptx::_syncthreads(), cpu: cpu::sync_threads())
}
