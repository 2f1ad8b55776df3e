//! Hopper's tensor memory accelerator, which copies tiles between device memory and shared memory.

#[cfg(not(target_arch = "nvptx64"))]
use crate::cpu;
use crate::{Global, Plain, Shared, mbarrier::Mbarrier, warp};
#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

/// A tensor of four axes, and the tile that one copy moves.
///
/// In shared memory a tile has the 128-byte swizzle. Outside the tensor a load reads zeros, and a store
/// writes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorLayout {
    /// The first element. A GPU may fault if it is not mapped, even though no tile has it.
    pub address: u64,
    /// Bytes in an element: 1, 2, 4 or 8.
    pub element_bytes: u32,
    /// Elements along each axis, innermost first.
    pub sizes: [u64; 4],
    /// Bytes between neighbours along the three outer axes.
    pub strides: [u64; 3],
    /// The tile's elements along the three inner axes.
    pub tile: [u32; 3],
    /// With these, its axes are channels, columns, rows and images, and the map is for [`load_windows`](TensorMap::load_windows)
    /// and [`store_pixels`](TensorMap::store_pixels).
    pub windows: Option<Windows>,
}

/// Where the windows of a convolution start in an image. Each pair is across, and then down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Windows {
    /// The first, from the first pixel.
    pub first: [i8; 2],
    /// The last, from the last pixel.
    pub last: [i8; 2],
    /// From each to the next: up to [`MOST_STRIDE`](Self::MOST_STRIDE).
    pub strides: [u32; 2],
}

impl Windows {
    /// The most that the hardware steps.
    pub const MOST_STRIDE: u32 = 8;
    /// One at each pixel.
    pub const PIXELS: Self = Self { first: [0; 2], last: [0; 2], strides: [1; 2] };
}

impl TensorLayout {
    /// The most that a tile can have.
    pub const MOST_TILE_ROWS: u64 = 256;
}

/// A [`TensorLayout`], encoded for the hardware. It comes first in a kernel's arguments.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(16))]
pub struct TensorMap(
    #[cfg(target_arch = "nvptx64")] [u64; 16],
    #[cfg(not(target_arch = "nvptx64"))] pub [u64; 16],
);

/// A hint on how soon L2 evicts the lines that a copy touches. It changes no result.
#[derive(Clone, Copy, Debug)]
pub struct Eviction(#[cfg(target_arch = "nvptx64")] u64);

impl Eviction {
    /// Before other lines: for data that streams through, and should not displace what is used again.
    pub fn first() -> Self {
        forms!(ptx: Self(compute!("createpolicy.fractional.L2::evict_first.b64 {}, 1.0;", reg64)), cpu: Self())
    }
}

/// A copy with an optional [`Eviction`]. A neutral hint in place of none makes attention 3% slower.
#[cfg(target_arch = "nvptx64")]
macro_rules! hinted {
    ($eviction:expr, $opcode:expr, $operands:literal, $after:literal, $($registers:tt)*) => {
        match $eviction {
            None => asm!(concat!($opcode, " ", $operands, ";", $after), $($registers)* options(nostack)),
            Some(Eviction(policy)) => asm!(
                concat!($opcode, ".L2::cache_hint ", $operands, ", {policy};", $after),
                $($registers)* policy = in(reg64) policy, options(nostack),
            ),
        }
    };
}

/// The `maps` that start this kernel's arguments, at the address where the hardware can read them.
pub fn in_arguments<const N: usize>(maps: &[TensorMap; N]) -> &[TensorMap; N] {
    // SAFETY: any bits are tensor maps, which only an instruction of a launch can follow.
    unsafe { crate::thread::in_arguments(maps) }
}

/// Copies name a tile by the coordinates of its first element, innermost first, each below 2^31. Only the first
/// row of a load may be a negative `i32`. A tile's place in shared memory is aligned to 128 bytes, and the map is one
/// of those [`in_arguments`].
impl TensorMap {
    /// The encoding that the CPU executor reads.
    ///
    /// # Panics
    ///
    /// If the driver would refuse the layout.
    #[cfg(not(target_arch = "nvptx64"))]
    pub fn modelled(layout: &TensorLayout) -> Self {
        cpu::tma::encode(layout)
    }

    /// Starts fetching the map itself, which the first copy would otherwise wait for.
    pub fn prefetch(&self) {
        forms! {
            ptx: asm!("prefetch.tensormap [{}];", in(reg64) self, options(nostack)),
            cpu: _ = cpu::tma::decode(self),
        }
    }

    /// Starts loading a tile. All its bytes, zeros too, complete on `barrier`.
    pub fn load<T: Plain>(
        &self,
        at: [u32; 4],
        to: Shared<T>,
        barrier: Mbarrier,
        _eviction: Option<Eviction>,
    ) {
        let (to, barrier) = (to.address(), barrier.address());
        forms! {
            ptx: hinted!(
                _eviction,
                "cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes",
                "[{}], [{}, {{{}, {}, {}, {}}}], [{}]", "",
                in(reg32) to, in(reg64) self,
                in(reg32) at[0], in(reg32) at[1], in(reg32) at[2], in(reg32) at[3],
                in(reg32) barrier,
            ),
            cpu: cpu::tma::load(self, at, to, barrier, 1 << cpu::place().rank),
        }
    }

    /// Starts loading a tile that has a row for each window, from the one that starts `at` some pixel on, through rows and
    /// images. A row has the pixel that is so far from its window's start: at most 255 across and down.
    pub fn load_windows<T: Plain>(&self, at: [i32; 4], offset: [u16; 2], to: Shared<T>, barrier: Mbarrier) {
        let (to, barrier) = (to.address(), barrier.address());
        forms! {
            ptx: asm!(
                "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes",
                "[{}], [{}, {{{}, {}, {}, {}}}], [{}], {{{}, {}}};",
                in(reg32) to, in(reg64) self,
                in(reg32) at[0], in(reg32) at[1], in(reg32) at[2], in(reg32) at[3],
                in(reg32) barrier, in(reg16) offset[0], in(reg16) offset[1], options(nostack),
            ),
            cpu: cpu::tma::load_windows(self, at, offset, to, barrier),
        }
    }

    /// Loads a tile once, into each block of the cluster that has a bit in `ranks`, and completes on the
    /// `barrier` of each.
    pub fn multicast<T: Plain>(
        &self,
        at: [u32; 4],
        to: Shared<T>,
        barrier: Mbarrier,
        ranks: u16,
        _eviction: Option<Eviction>,
    ) {
        let (to, barrier) = (to.address(), barrier.address());
        forms! {
            ptx: hinted!(
                _eviction,
                "cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes.multicast::cluster",
                "[{}], [{}, {{{}, {}, {}, {}}}], [{}], {}", "",
                in(reg32) to, in(reg64) self,
                in(reg32) at[0], in(reg32) at[1], in(reg32) at[2], in(reg32) at[3],
                in(reg32) barrier, in(reg16) ranks,
            ),
            cpu: cpu::tma::load(self, at, to, barrier, ranks),
        }
    }

    /// Starts storing a tile, as a group of its own. A whole warp calls it, and it comes after the writes of every
    /// lane that has called [`fence_writes`].
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn store<T: Plain>(&self, at: [u32; 4], from: Shared<T>, _eviction: Option<Eviction>) {
        warp::sync_warp();
        forms! {
            // After a branch on the lane, ptxas would take the caller's loop to diverge. It is always the same lane.
            ptx: hinted!(
                _eviction,
                concat!(
                    "{{ .reg .pred p; elect.sync _|p, 0xffffffff;",
                    "@p cp.async.bulk.tensor.4d.global.shared::cta.tile.bulk_group",
                ),
                "[{}, {{{}, {}, {}, {}}}], [{}]", "cp.async.bulk.commit_group; }}",
                in(reg64) self, in(reg32) at[0], in(reg32) at[1], in(reg32) at[2], in(reg32) at[3],
                in(reg32) from.address(),
            ),
            cpu: if warp::lane_id() == 0 {
                cpu::tma::store(self, at, from.address())
            },
        }
    }

    /// Like [`store`](Self::store), for a tile that has a row for each window. It goes to the pixels at which they start.
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn store_pixels<T: Plain>(&self, at: [u32; 4], from: Shared<T>) {
        warp::sync_warp();
        forms! {
            ptx: asm!(
                "{{ .reg .pred p; elect.sync _|p, 0xffffffff;",
                "@p cp.async.bulk.tensor.4d.global.shared::cta.im2col_no_offs.bulk_group [{}, {{{}, {}, {}, {}}}], [{}];",
                "cp.async.bulk.commit_group; }}",
                in(reg64) self, in(reg32) at[0], in(reg32) at[1], in(reg32) at[2], in(reg32) at[3],
                in(reg32) from.address(), options(nostack),
            ),
            cpu: if warp::lane_id() == 0 {
                cpu::tma::store_pixels(self, at, from.address())
            },
        }
    }
}

/// Starts loading contiguous `bytes`, which complete on `barrier`. They and both addresses are multiples of 16.
pub fn load_bytes<T: Plain>(from: Global<T>, to: Shared<T>, bytes: u32, barrier: Mbarrier) {
    let (from, to, barrier) = (from.address(), to.address(), barrier.address());
    forms! {
        ptx: asm!(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{}], [{}], {}, [{}];",
            in(reg32) to, in(reg64) from, in(reg32) bytes, in(reg32) barrier, options(nostack),
        ),
        cpu: cpu::tma::load_bytes(from, to, bytes, barrier),
    }
}

/// Waits until all of this warp's stores but the newest `PENDING` have read their shared memory.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn wait_for_reads<const PENDING: u32>() {
    forms! {
        ptx: asm!("cp.async.bulk.wait_group.read {};", const PENDING, options(nostack)),
        cpu: cpu::wait_groups(cpu::Queue::Store, PENDING),
    }
    warp::sync_warp();
}

/// Lets TMA and `wgmma` see this thread's writes to shared memory, after the next barrier.
pub fn fence_writes() {
    forms! {
        ptx: asm!("fence.proxy.async.shared::cta;", options(nostack)),
        cpu: cpu::require_arch(crate::Arch::Sm90, "fence.proxy.async"),
    }
}
