//! The warp-specialized block of every Hopper kernel: one to a multiprocessor, working through its share of the tiles.
//!
//! ```text
//! warpgroup 0       producers: single threads   -- TMA -->  Ring  -- wgmma -->  consumers: warpgroups 1 and 2
//! 24 registers      load as far ahead as there is room                          240 registers; store by TMA
//! ```

use super::arena::{Arena, Region};
use super::patch::TmaStaging;
use super::ring::{Release, Ring, Stages};
use super::swizzle::TILE_ALIGNMENT;
use warpsmith_simt::mbarrier::{self, Mbarrier};
use warpsmith_simt::tma::{Eviction, TensorMap};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::wgmma::WARPGROUP_SIZE;
use warpsmith_simt::{Arch, Bounds, Geometry, cluster, thread};

/// The launch bounds.
pub const BOUNDS: Bounds = Bounds { waits_itself: true, ..Bounds::new(Arch::Sm90a, 3 * WARPGROUP_SIZE, 1) };
/// Shared memory for a block: all that Hopper gives one.
pub const SHARED_BYTES: u32 = 227 * 1024;
/// The warps of one consumer.
pub const GROUP_WARPS: u32 = WARPGROUP_SIZE / WARP_SIZE;
/// The warps of both.
pub const CONSUMER_WARPS: u32 = 2 * GROUP_WARPS;

/// The geometry of a launch of so many `blocks`.
pub fn geometry(blocks: u32) -> Geometry {
    Geometry::new(blocks, BOUNDS.threads).with_shared_bytes(SHARED_BYTES)
}

/// A block's shared memory.
#[derive(Clone, Copy)]
pub struct Block<const RINGS: usize> {
    rings: [Ring; RINGS],
    producers: u32,
    in_clusters: bool,
    turns: Region,
    outgoing: Region,
    slots: u32,
    streams_results: bool,
    producer_registers: u32,
}

/// One of the warps that multiply.
pub struct Consumer<const RINGS: usize> {
    /// Its index, below [`CONSUMER_WARPS`].
    pub warp: u32,
    /// What the producers fill.
    pub rings: [Ring; RINGS],
    /// Its warpgroup's turns.
    pub ping_pong: PingPong,
    /// Its results' way out.
    pub outgoing: TmaStaging,
}

impl<const RINGS: usize> Block<RINGS> {
    /// Each consumer warp gets 2 or 4 `slots` for patches on their way out, and the `rings` the rest, in their order.
    pub fn new(rings: [Stages; RINGS], slots: u32) -> Self {
        let mut arena = Arena::EMPTY;
        let barriers = rings.map(|_| arena.take(Ring::BARRIER_BYTES, 8));
        let turns = arena.take(2 * size_of::<u64>() as u32, 8);
        let outgoing = arena.take(CONSUMER_WARPS * slots * TmaStaging::SLOT_BYTES, TILE_ALIGNMENT);
        Self {
            producers: rings.iter().fold(0, |most, stages| most.max(stages.producers)),
            in_clusters: rings.iter().any(|stages| stages.release == Release::InCluster),
            rings: core::array::from_fn(|i| Ring::new(rings[i], barriers[i], &mut arena, SHARED_BYTES)),
            turns,
            outgoing,
            slots,
            streams_results: false,
            producer_registers: 24,
        }
    }

    /// Whether L2 should give the results up first. Unless that is a constant, it takes two registers.
    pub(crate) fn streaming_results(self, streams_results: bool) -> Self {
        Self { streams_results, ..self }
    }

    /// Gives the producers 24, 40 or 56 registers, which leaves the consumers 240, 232 or 224.
    pub fn with_producer_registers(self, producer_registers: u32) -> Self {
        Self { producer_registers, ..self }
    }

    /// Has each piece of the block's `share` `produce`d by each producer, which is told its index, and `consume`d by
    /// each consumer warp. Both may touch global memory. `maps` are the tensor maps worth prefetching.
    pub fn run<Piece, Share: Iterator<Item = Piece>>(
        self,
        maps: &[TensorMap],
        share: impl Fn() -> Share,
        produce: impl Fn(u32, &mut [Ring; RINGS], Piece),
        consume: impl FnMut(&mut Consumer<RINGS>, Piece),
    ) {
        let produce_after_wait = |producer, rings: &mut _, piece| {
            // Not before the first piece is found, so that this too overlaps the previous kernel.
            thread::wait_for_previous_kernel();
            produce(producer, rings, piece);
        };
        self.run_early(maps, share, produce_after_wait, consume);
    }

    /// The same, where each producer waits for the previous kernel itself, unless all that it reads is ready.
    pub(crate) fn run_early<Piece, Share: Iterator<Item = Piece>>(
        self,
        maps: &[TensorMap],
        share: impl Fn() -> Share,
        produce: impl Fn(u32, &mut [Ring; RINGS], Piece),
        mut consume: impl FnMut(&mut Consumer<RINGS>, Piece),
    ) {
        // After a shuffle, ptxas knows that all lanes agree, and keeps descriptors in uniform registers.
        let warp = warp::shuffle(thread::thread_idx_x() / WARP_SIZE, 0);
        self.init(warp, maps);
        if warp < GROUP_WARPS {
            match self.producer_registers {
                ..=24 => thread::keep_registers::<24>(),
                25..=40 => thread::keep_registers::<40>(),
                _ => thread::keep_registers::<56>(),
            }
            let produce_share = |producer| {
                let mut rings = self.rings;
                // In a `for`, each piece would pass through an `Option`, and leave the uniform registers.
                share().for_each(|piece| produce(producer, &mut rings, piece));
                if producer + 1 == self.producers {
                    rings.iter_mut().for_each(Ring::drain);
                }
            };
            if warp < self.producers && warp::elect() {
                // One body for all would spill.
                if warp == 0 {
                    produce_share(0)
                } else {
                    produce_share(if self.producers > 2 { warp } else { 1 })
                }
            }
        } else {
            match self.producer_registers {
                ..=24 => thread::claim_registers::<240>(),
                25..=40 => thread::claim_registers::<232>(),
                _ => thread::claim_registers::<224>(),
            }
            let mut consumer = self.consumer(warp - GROUP_WARPS);
            thread::wait_for_previous_kernel();
            share().for_each(|piece| {
                consume(&mut consumer, piece);
                // Unless the lanes meet here, ptxas takes the whole loop to diverge.
                warp::sync_warp();
            });
            consumer.outgoing.drain();
        }
    }

    fn init(&self, warp: u32, maps: &[TensorMap]) {
        if warp == 0 && warp::elect() {
            maps.iter().for_each(TensorMap::prefetch);
            self.rings.iter().for_each(Ring::init);
            (0..2).for_each(|group| PingPong::turn(self.turns, group).init(GROUP_WARPS));
            mbarrier::fence_init();
        }
        if self.in_clusters && cluster::size() > 1 {
            cluster::arrive_relaxed();
            cluster::wait();
        } else {
            thread::sync_threads();
        }
    }

    fn consumer(&self, warp: u32) -> Consumer<RINGS> {
        let (group, room) =
            (warp / GROUP_WARPS, self.outgoing.at(warp * self.slots * TmaStaging::SLOT_BYTES));
        Consumer {
            warp,
            rings: self.rings,
            ping_pong: PingPong { turns: self.turns, group, parity: group ^ 1 },
            outgoing: TmaStaging::new(room, self.slots, self.streams_results.then(Eviction::first)),
        }
    }
}

/// Two warpgroups that take turns at the tensor cores, so that each does its other work in the other's turn.
/// The first warpgroup starts.
pub struct PingPong {
    turns: Region,
    group: u32,
    parity: u32,
}

impl PingPong {
    /// Waits for this warpgroup's turn.
    pub fn take(&mut self) {
        Self::turn(self.turns, self.group).wait(self.parity);
        self.parity ^= 1;
    }

    /// Ends this warp's part in the turn.
    pub fn pass(&self) {
        if warp::lane_id_x() == 0 {
            Self::turn(self.turns, self.group ^ 1).arrive();
        }
    }

    fn turn(turns: Region, group: u32) -> Mbarrier {
        Mbarrier::at(turns.at::<u64>(0).offset(group))
    }
}
