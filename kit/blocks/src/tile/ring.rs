//! Hopper's hand-over between threads that load and warps that multiply.

use super::arena::{Arena, Region};
use super::swizzle::TILE_ALIGNMENT;
use warpsmith_simt::mbarrier::Mbarrier;
use warpsmith_simt::{Shared, cluster, warp};

/// What a [`Ring`] is to hold, and who uses it.
#[derive(Clone, Copy, Debug)]
pub struct Stages {
    /// The size of each.
    pub bytes: u32,
    /// How many there are if there is room, up to [`Ring::MOST_STAGES`].
    pub most: u32,
    /// The threads of a block that fill each: 1 to 4.
    pub producers: u32,
    /// The warps of a block that read each.
    pub readers: u32,
    /// How they free it.
    pub release: Release,
}

/// Who tells the producers that a stage has been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Release {
    /// One lane for its warp.
    ByWarp,
    /// Each lane for itself. That is for what `tma::load_bytes` fills: racecheck reports the reads of all lanes that did not arrive.
    ByLane,
    /// Each warp, to all blocks of its cluster, if it has one. Those may fill each other's stages.
    InCluster,
}

/// Buffers that are filled by TMA and read in turn, and one thread's place among them.
#[derive(Clone, Copy)]
pub struct Ring {
    stages: Stages,
    count: u32,
    barriers: Region,
    buffers: Region,
    /// The buffer that is next.
    index: u32,
    /// Whether the ring has been gone round an odd number of times.
    parity: u32,
}

/// One of a ring's buffers, in one round.
#[derive(Clone, Copy)]
pub struct Stage {
    index: u32,
    parity: u32,
    buffer: Shared<u8>,
}

impl Stage {
    /// Its memory.
    pub fn buffer(self) -> Shared<u8> {
        self.buffer
    }
}

impl Ring {
    /// More would hide no more latency.
    pub const MOST_STAGES: u32 = 16;
    pub(crate) const BARRIER_BYTES: u32 = 2 * Self::MOST_STAGES * size_of::<u64>() as u32;

    /// Takes as many buffers from `arena` as end within its `capacity`.
    pub(crate) const fn new(stages: Stages, barriers: Region, arena: &mut Arena, capacity: u32) -> Self {
        let room = (capacity - arena.used().next_multiple_of(TILE_ALIGNMENT)) / stages.pitch();
        let count = if room < stages.most { room } else { stages.most };
        assert!(0 < count && count <= Self::MOST_STAGES, "a ring has 1 to 16 stages");
        let buffers = arena.take(count * stages.pitch(), TILE_ALIGNMENT);
        Self { stages, count, barriers, buffers, index: 0, parity: 0 }
    }

    /// One thread calls it, before a fence and a barrier of the cluster.
    pub(crate) fn init(&self) {
        let arrivals = match self.stages.release {
            Release::ByWarp => 1,
            Release::ByLane => warp::WARP_SIZE,
            Release::InCluster => cluster::size(),
        };
        // Spread over lanes, these would still run one by one, each behind a fence.
        for index in 0..self.count {
            self.filled(index).init(self.stages.producers);
            self.emptied(index).init(self.stages.readers * arrivals);
        }
    }

    /// Waits until the next buffer is free. The loads that fill it complete on the barrier.
    pub fn fill(&mut self) -> (Shared<u8>, Mbarrier) {
        self.fill_part(self.stages.bytes)
    }

    /// The same, for one of several producers, whose part has so many `bytes`.
    pub fn fill_part(&mut self, bytes: u32) -> (Shared<u8>, Mbarrier) {
        let stage = self.advance();
        self.emptied(stage.index).wait(stage.parity ^ 1);
        self.filled(stage.index).arrive_expecting(bytes);
        (stage.buffer, self.filled(stage.index))
    }

    /// A producer's last call. It keeps the block alive while others may still release stages to it.
    pub(super) fn drain(&mut self) {
        if self.stages.release == Release::InCluster && cluster::size() > 1 {
            for _ in 0..self.count {
                let stage = self.advance();
                self.emptied(stage.index).wait(stage.parity ^ 1);
            }
        }
    }

    /// Waits until the next stage can be read.
    pub fn wait(&mut self) -> Stage {
        let stage = self.advance();
        self.filled(stage.index).wait(stage.parity);
        stage
    }

    /// Likewise, but leaves it to be taken by the next [`wait`](Self::wait).
    pub fn look_ahead(&self) {
        self.filled(self.index).wait(self.parity);
    }

    /// Takes the stage that [`look_ahead`](Self::look_ahead) has waited for.
    pub fn take(&mut self) -> Stage {
        self.advance()
    }

    /// Passes over `count` stages that other warps read.
    pub fn skip(&mut self, count: u32) {
        let (laps, index) = ((self.index + count) / self.count, (self.index + count) % self.count);
        (self.index, self.parity) = (index, self.parity ^ laps & 1);
    }

    /// The stage that the next [`wait`](Self::wait) gives.
    pub(crate) fn upcoming(&self) -> Stage {
        Stage {
            index: self.index,
            parity: self.parity,
            buffer: self.buffers.at(self.index * self.stages.pitch()),
        }
    }

    /// Tells all who fill `stage` that this warp has read it.
    pub fn release(&self, stage: Stage) {
        let (emptied, rank) = (self.emptied(stage.index), warp::lane_id_x());
        match self.stages.release {
            Release::ByWarp => emptied.arrive_as_warp(),
            Release::ByLane => emptied.arrive(),
            Release::InCluster if rank < cluster::size() => emptied.arrive_in(rank),
            Release::InCluster => {}
        }
    }

    fn advance(&mut self) -> Stage {
        let (stage, wraps) = (self.upcoming(), self.index + 1 == self.count);
        (self.index, self.parity) = (if wraps { 0 } else { self.index + 1 }, self.parity ^ u32::from(wraps));
        stage
    }

    fn filled(&self, index: u32) -> Mbarrier {
        Mbarrier::at(self.barriers.at::<u64>(0).offset(index))
    }

    fn emptied(&self, index: u32) -> Mbarrier {
        Mbarrier::at(self.barriers.at::<u64>(0).offset(self.count + index))
    }
}

impl Stages {
    pub(crate) const fn pitch(self) -> u32 {
        self.bytes.next_multiple_of(TILE_ALIGNMENT)
    }
}
