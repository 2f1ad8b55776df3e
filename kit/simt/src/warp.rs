//! Exchanges among the 32 lanes of a warp. Every lane must take part.
//!
//! A block's threads fill its warps along x first, then y, then z. If the last warp is partial, the lanes that it
//! lacks have no vote, and a shuffle from one of them is undefined.
//!
//! These functions take no mask and no width, so most have shorter names than their kin in `cuda_std`.

#[cfg(not(target_arch = "nvptx64"))]
use crate::cpu;
use crate::{Plain, plain::Words};

/// Lanes in a warp.
pub const WARP_SIZE: u32 = 32;

// LLVM knows not to duplicate its own intrinsics into the arms of a branch; it would duplicate `asm!`.
#[cfg(target_arch = "nvptx64")]
unsafe extern "C" {
    #[link_name = "llvm.nvvm.shfl.sync.bfly.i32"]
    fn shfl_bfly(members: u32, value: u32, mask: u32, last_lane: u32) -> u32;
    #[link_name = "llvm.nvvm.shfl.sync.idx.i32"]
    fn shfl_idx(members: u32, value: u32, lane: u32, last_lane: u32) -> u32;
    #[link_name = "llvm.nvvm.shfl.sync.up.i32"]
    fn shfl_up(members: u32, value: u32, delta: u32, first_lane: u32) -> u32;
    #[link_name = "llvm.nvvm.shfl.sync.down.i32"]
    fn shfl_down(members: u32, value: u32, delta: u32, last_lane: u32) -> u32;
    #[link_name = "llvm.nvvm.vote.all.sync"]
    fn vote_all(members: u32, vote: bool) -> bool;
    #[link_name = "llvm.nvvm.vote.ballot.sync"]
    fn vote_ballot(members: u32, vote: bool) -> u32;
    #[link_name = "llvm.nvvm.vote.any.sync"]
    fn vote_any(members: u32, vote: bool) -> bool;
    #[link_name = "llvm.nvvm.bar.warp.sync"]
    fn bar_warp_sync(members: u32);
    #[link_name = "llvm.nvvm.read.ptx.sreg.laneid"]
    fn laneid() -> u32;
}

/// This thread's lane in its warp.
pub fn lane_id() -> u32 {
    forms!(ptx: laneid(), cpu: cpu::lane_id())
}

/// [`lane_id`] from the thread's index, which is cheaper. It is for blocks whose x is a multiple of 32.
pub fn lane_id_x() -> u32 {
    forms!(ptx: crate::thread::thread_idx_x() % WARP_SIZE, cpu: cpu::lane_id_x())
}

/// Waits for the warp, and orders its accesses.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn sync_warp() {
    forms!(ptx: bar_warp_sync(u32::MAX), cpu: cpu::sync_warp())
}

/// Whether this is the one lane of its warp that is picked, which is always the same. Hopper only.
///
/// ptxas knows that one lane runs what follows. After a test of the lane, it wraps each TMA copy in a slow loop.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn elect() -> bool {
    forms! {
        ptx: {
            let elected: u32;
            core::arch::asm!(
                "{{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 {}, 1, 0, p; }}",
                out(reg32) elected, options(nostack),
            );
            elected != 0
        },
        cpu: {
            cpu::require_arch(crate::Arch::Sm90, "elect");
            cpu::sync_warp();
            lane_id() == 0
        },
    }
}

/// Whether any lane's `vote` is true. In `cuda_std` it is `warp_vote_any`.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn any(vote: bool) -> bool {
    forms!(ptx: vote_any(u32::MAX, vote), cpu: cpu::ballot("any", vote) != 0)
}

/// Whether every lane's `vote` is true. In `cuda_std` it is `warp_vote_all`.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn all(vote: bool) -> bool {
    forms!(ptx: vote_all(u32::MAX, vote), cpu: cpu::ballot("all", !vote) == 0)
}

/// The mask of the lanes whose `vote` is true. In `cuda_std` it is `warp_vote_ballot`.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn ballot(vote: bool) -> u32 {
    forms!(ptx: vote_ballot(u32::MAX, vote), cpu: cpu::ballot("ballot", vote))
}

/// The `value` of lane `lane_id() ^ mask`. In `cuda_std` it is `warp_shuffle_xor`.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn shuffle_xor<T: Plain>(value: T, mask: u32) -> T {
    let words = to_shuffle(value);
    let theirs: Words<T> = forms! {
        ptx: words.map(|word| shfl_bfly(u32::MAX, word, mask, WARP_SIZE - 1)),
        cpu: Words::new(cpu::shuffle(words.bits, lane_id() ^ mask)),
    };
    theirs.value()
}

/// The `value` of `lane`. In `cuda_std` it is `warp_shuffle_idx`.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn shuffle<T: Plain>(value: T, lane: u32) -> T {
    let words = to_shuffle(value);
    let theirs: Words<T> = forms! {
        ptx: words.map(|word| shfl_idx(u32::MAX, word, lane, WARP_SIZE - 1)),
        cpu: Words::new(cpu::shuffle(words.bits, lane % WARP_SIZE)),
    };
    theirs.value()
}

/// The `value` of lane `lane_id() - delta % 32`, or this lane's own if that is below 0. In `cuda_std` it is
/// `warp_shuffle_up`.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn shuffle_up<T: Plain>(value: T, delta: u32) -> T {
    let words = to_shuffle(value);
    let theirs: Words<T> = forms! {
        ptx: words.map(|word| shfl_up(u32::MAX, word, delta, 0)),
        cpu: {
            let (lane, delta) = (lane_id(), delta % WARP_SIZE);
            Words::new(cpu::shuffle(words.bits, lane.checked_sub(delta).unwrap_or(lane)))
        },
    };
    theirs.value()
}

/// The `value` of lane `lane_id() + delta % 32`, or this lane's own if that is above 31. In `cuda_std` it is
/// `warp_shuffle_down`.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn shuffle_down<T: Plain>(value: T, delta: u32) -> T {
    let words = to_shuffle(value);
    let theirs: Words<T> = forms! {
        ptx: words.map(|word| shfl_down(u32::MAX, word, delta, WARP_SIZE - 1)),
        cpu: {
            let (lane, delta) = (lane_id(), delta % WARP_SIZE);
            Words::new(cpu::shuffle(words.bits, if lane + delta < WARP_SIZE { lane + delta } else { lane }))
        },
    };
    theirs.value()
}

/// The mask of the lanes whose `value` has the same lowest `BITS` bits as this lane's. It takes a vote on each.
///
/// The warp must be whole.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn lanes_with<const BITS: u32>(value: u32) -> u32 {
    forms! {
        ptx: (0..BITS).fold(u32::MAX, |lanes, bit| {
            let is_set = value & 1 << bit != 0;
            lanes & (vote_ballot(u32::MAX, is_set) ^ if is_set { 0 } else { u32::MAX })
        }),
        cpu: cpu::lanes_with(value & u32::MAX >> (u32::BITS - BITS)),
    }
}

fn to_shuffle<T: Plain>(value: T) -> Words<T> {
    const { assert!(size_of::<T>() <= 16, "a shuffle moves at most 16 bytes") };
    Words::of(value)
}
