//! A thread's place in its launch, its registers, barriers within a block, and fences.

#[cfg(not(target_arch = "nvptx64"))]
use crate::cpu;
#[cfg(target_arch = "nvptx64")]
use core::arch::nvptx;

pub use crate::position::*;

#[cfg(target_arch = "nvptx64")]
unsafe extern "C" {
    #[link_name = "llvm.nvvm.barrier.cta.sync.aligned.count"]
    fn bar_sync(barrier: u32, threads: u32);
    #[link_name = "llvm.nvvm.barrier.cta.arrive.aligned.count"]
    fn bar_arrive(barrier: u32, threads: u32);
    #[link_name = "llvm.nvvm.barrier.cta.red.or.aligned.all"]
    fn bar_red_or(barrier: u32, vote: bool) -> bool;
    #[link_name = "llvm.nvvm.barrier.cta.red.and.aligned.all"]
    fn bar_red_and(barrier: u32, vote: bool) -> bool;
    #[link_name = "llvm.nvvm.barrier.cta.red.popc.aligned.all"]
    fn bar_red_popc(barrier: u32, vote: bool) -> u32;
    #[link_name = "llvm.nvvm.nanosleep"]
    fn sleep(nanoseconds: u32);
    #[link_name = "llvm.nvvm.setmaxnreg.dec.sync.aligned.u32"]
    fn setmaxnreg_dec(registers: u32);
    #[link_name = "llvm.nvvm.setmaxnreg.inc.sync.aligned.u32"]
    fn setmaxnreg_inc(registers: u32);
}

/// Waits for every thread of the block, and orders their accesses.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn sync_threads() {
    forms!(ptx: nvptx::_syncthreads(), cpu: cpu::sync_threads())
}

/// [`sync_threads`], which also tells whether any thread's `vote` is true.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn sync_threads_or(vote: bool) -> bool {
    forms!(ptx: bar_red_or(0, vote), cpu: cpu::count_votes("sync_threads_or", vote) != 0)
}

/// [`sync_threads`], which also tells whether every thread's `vote` is true.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn sync_threads_and(vote: bool) -> bool {
    forms!(ptx: bar_red_and(0, vote), cpu: cpu::count_votes("sync_threads_and", !vote) == 0)
}

/// [`sync_threads`], which also counts the threads whose `vote` is true.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn sync_threads_count(vote: bool) -> u32 {
    forms!(ptx: bar_red_popc(0, vote), cpu: cpu::count_votes("sync_threads_count", vote))
}

/// Waits until `threads` threads, in whole warps, have reached the barrier, and orders their accesses.
///
/// A block has barriers 0 to 15, and [`sync_threads`] uses 0. A partial warp counts as 32 threads.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn sync_group(barrier_id: u32, threads: u32) {
    forms!(ptx: bar_sync(barrier_id, threads), cpu: cpu::sync_group(barrier_id, threads))
}

/// Counts this warp among the `threads` of a [`sync_group`], and goes on without waiting.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn arrive_group(barrier_id: u32, threads: u32) {
    forms!(ptx: bar_arrive(barrier_id, threads), cpu: cpu::arrive_group(barrier_id, threads))
}

/// Orders this thread's earlier accesses before its later ones, for the threads of its block.
///
/// It is CUDA's `__threadfence_block`. See [`device_fence`].
pub fn block_fence() {
    forms!(ptx: core::arch::asm!("fence.sc.cta;", options(nostack)), cpu: cpu::fence(cpu::Scope::Block))
}

/// Orders this thread's earlier accesses before its later ones, for the whole device. It waits for no other thread.
///
/// It is CUDA's `__threadfence`. Both sides need one: the writer before its relaxed [atomic](crate::atomic), and the
/// reader after its own. A fence also covers the accesses of other threads that a barrier has ordered with it.
pub fn device_fence() {
    forms!(ptx: core::arch::asm!("fence.sc.gpu;", options(nostack)), cpu: cpu::fence(cpu::Scope::Device))
}

/// [`device_fence`], as PTX has no scope for one grid.
pub fn grid_fence() {
    device_fence();
}

/// [`device_fence`] for the host and other devices too. It is CUDA's `__threadfence_system`.
pub fn system_fence() {
    forms!(ptx: core::arch::asm!("fence.sc.sys;", options(nostack)), cpu: cpu::fence(cpu::Scope::Device))
}

/// Gives up all but `N` registers a thread. Hopper only; all four warps of a warpgroup call it.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn keep_registers<const N: u32>() {
    const { assert!(is_register_count(N)) };
    forms!(ptx: setmaxnreg_dec(N), cpu: cpu::set_registers())
}

/// Waits until this warpgroup can have `N` registers a thread, out of those that others gave up.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn claim_registers<const N: u32>() {
    const { assert!(is_register_count(N)) };
    forms!(ptx: setmaxnreg_inc(N), cpu: cpu::set_registers())
}

const fn is_register_count(count: u32) -> bool {
    matches!(count, 24..=256) && count.is_multiple_of(8)
}

/// Pauses this thread for up to twice `nanoseconds`, and a millisecond at most. It orders nothing.
pub fn nanosleep(nanoseconds: u32) {
    forms!(ptx: sleep(nanoseconds), cpu: _ = nanoseconds)
}

/// `value`, hidden from LLVM: a loop over it is not unrolled, and what depends on it is not moved out of a loop.
pub fn opaque(value: u32) -> u32 {
    forms! {
        ptx: {
            let hidden;
            core::arch::asm!("mov.u32 {}, {};", out(reg32) hidden, in(reg32) value, options(nomem, nostack));
            hidden
        },
        cpu: value,
    }
}

/// Waits until the stream's previous kernel has finished, and lets the next one start setting up.
///
/// From sm_90 on, a launch overlaps the end of the one before it. The build puts this wait before every entry's first access,
/// unless its bounds have [`waits_itself`](crate::Bounds::waits_itself). Such a body may prefetch and prepare shared
/// memory first, and read the operands that its call has found *ready*: no kernel that may still run writes those.
/// A thread touches no other global memory before its own call.
pub fn wait_for_previous_kernel() {
    forms! {
        ptx: core::arch::asm!("griddepcontrol.wait; griddepcontrol.launch_dependents;", options(nostack)),
        cpu: cpu::wait_for_previous_kernel(),
    }
}

/// Lets the next kernel start setting up ahead of this one's own wait, if `condition` holds. It comes first in a body.
///
/// The next one's wait still covers all earlier kernels. Its blocks take the room that is free by then, however uneven.
pub fn start_next_kernel_if(_condition: bool) {
    forms! {
        ptx: core::arch::asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p griddepcontrol.launch_dependents; }}",
            in(reg32) u32::from(_condition), options(nostack),
        ),
        cpu: (),
    }
}

/// The `first` field of this kernel's arguments, where they lie. Indexing it at run time would otherwise copy them all to
/// local memory.
///
/// # Safety
///
/// The arguments start with a `T`.
pub unsafe fn in_arguments<T>(first: &T) -> &T {
    forms! {
        // The build fills in the name.
        ptx: {
            let _ = first;
            let address: *const T = compute!("cvta.param.u64 {}, entry_parameter;", reg64);
            &*address
        },
        cpu: {
            assert_eq!(core::ptr::from_ref(first).addr() as u64, cpu::args_address(), "what is read in place comes first");
            first
        },
    }
}
