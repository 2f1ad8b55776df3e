//! Pools of device memory. What a pool takes back is reused in its own stream's order, with no wait.

use super::free_list::FreeList;
use super::{Access, Timeline};
use crate::backend::cpu::{Claim, History};
use crate::{Error, Result, is_switched_on, lock};
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, Weak};
use warpsmith_blocks::element::PACK_BYTES;

/// Every tensor from a pool starts at a multiple of this.
const ALIGNMENT: usize = 256;
/// The driver's own page size.
const SEGMENT_BYTES: usize = 2 << 20;
/// What a pool may hold, however little of it is ever used.
const FREE_ALLOWANCE: usize = 16 << 20;

/// Gives each tensor a driver allocation of its exact size, so that a memory checker sees its bounds.
pub static UNPOOLED: LazyLock<bool> = LazyLock::new(|| is_switched_on("WARPSMITH_NO_POOL"));

/// By address.
static STREAM_POOLS: Mutex<BTreeMap<usize, Weak<Pool>>> = Mutex::new(BTreeMap::new());

/// What a request takes from a pool.
pub fn rounded_size(bytes: usize) -> usize {
    bytes.next_multiple_of(ALIGNMENT)
}

/// The state of a stream's or a graph's pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUsage {
    /// Bytes in live tensors.
    pub used_bytes: usize,
    /// Bytes that the pool holds, used or free.
    pub held_bytes: usize,
    /// How often the pool has asked the driver for memory.
    pub driver_allocations: usize,
}

pub struct Pool {
    pub timeline: Arc<Timeline>,
    /// What the CPU executor checks the order of its memory's uses against.
    pub(super) history: Option<Arc<History>>,
    /// A graph's temporaries live in the free memory of its pool.
    keeps_free_memory: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    segments: BTreeMap<u64, Segment>,
    free: FreeList,
    usage: MemoryUsage,
    most_used_bytes: usize,
    /// Whether a segment goes back to the driver as soon as it is empty.
    draining: bool,
}

struct Segment {
    bytes: usize,
    /// Asked for by the user, so kept when another pool runs short.
    reserved: bool,
}

impl State {
    fn give(&mut self, address: u64, bytes: usize) {
        self.free.give(address, bytes, |address| self.segments.contains_key(&address));
    }

    /// What the pool would hold with a new segment of `bytes`, beyond half as much again as it has ever needed.
    fn excess_with(&self, bytes: usize) -> usize {
        let needed = self.most_used_bytes.max(self.usage.used_bytes + bytes);
        (self.usage.held_bytes + bytes).saturating_sub(needed + needed / 2 + FREE_ALLOWANCE)
    }
}

impl Pool {
    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        let size = rounded_size(bytes);
        let mut state = lock(&self.state);
        // Even a graph's temporaries are not reused then: the driver's allocation may be short of `size`.
        let reused = if *UNPOOLED { None } else { state.free.take(size) };
        let address = match reused {
            Some(address) => address,
            None => {
                // Kernels read whole packs.
                let needed = if *UNPOOLED {
                    bytes.next_multiple_of(PACK_BYTES)
                } else {
                    size.next_multiple_of(SEGMENT_BYTES)
                };
                // Ever larger requests would each leave a segment behind that suits none of the later ones.
                let excess = if *UNPOOLED { 0 } else { state.excess_with(needed) };
                let generous = if self.keeps_free_memory && excess > 0 { 2 * needed } else { needed };
                if !self.keeps_free_memory {
                    self.release_empty(&mut state, false, excess);
                }
                // Growing may empty this pool and others, which takes their locks.
                drop(state);
                let (address, segment) = match self.grow(generous, false) {
                    Err(Error::OutOfMemory { .. }) if generous > needed => {
                        (self.grow(needed, false)?, needed)
                    }
                    grown => (grown?, generous),
                };
                if *UNPOOLED && needed > bytes {
                    // SAFETY: the padding is part of the new allocation. initcheck would report reading it unwritten.
                    unsafe {
                        self.timeline
                            .queue
                            .upload(&[0; PACK_BYTES][..needed - bytes], address + bytes as u64)?
                    };
                }
                state = lock(&self.state);
                if segment > size {
                    state.give(address + size as u64, segment - size);
                }
                address
            }
        };
        state.usage.used_bytes += size;
        state.most_used_bytes = state.most_used_bytes.max(state.usage.used_bytes);
        Ok(address)
    }

    /// Takes back an allocation whose last use is ordered before this pool's later work.
    pub fn free(&self, address: u64, bytes: usize) {
        let mut state = lock(&self.state);
        state.usage.used_bytes -= rounded_size(bytes);
        state.give(address, rounded_size(bytes));
        if state.draining
            && let Some((&start, &Segment { bytes, .. })) = state.segments.range(..=address).next_back()
        {
            self.release_if_empty(&mut state, start, bytes);
        }
    }

    /// Makes sure that one free range has `bytes`.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        let size = bytes.checked_next_multiple_of(SEGMENT_BYTES).ok_or(Error::OutOfMemory { bytes })?;
        if size == 0 {
            return Ok(());
        }
        let found = lock(&self.state).free.take(size);
        let address = found.map_or_else(|| self.grow(size, true), Ok)?;
        let mut state = lock(&self.state);
        state.give(address, size);
        if let Some((_, segment)) = state.segments.range_mut(..=address).next_back() {
            segment.reserved = true;
        }
        Ok(())
    }

    pub fn release(&self) {
        let mut state = lock(&self.state);
        self.release_empty(&mut state, true, usize::MAX);
        state.most_used_bytes = state.usage.used_bytes;
    }

    pub fn usage(&self) -> MemoryUsage {
        lock(&self.state).usage
    }

    /// Adds a segment, all of it taken.
    fn grow(&self, bytes: usize, reserved: bool) -> Result<u64> {
        let (device, queue) = (self.timeline.device.shared(), &self.timeline.queue);
        if bytes > device.properties.memory_bytes {
            return Err(Error::OutOfMemory { bytes });
        }
        let address = queue.allocate(bytes).or_else(|error| match error {
            Error::OutOfMemory { .. } => {
                release_spare(device.properties.ordinal).and_then(|()| queue.allocate(bytes))
            }
            _ => Err(error),
        })?;
        let (mut state, bytes) = (lock(&self.state), rounded_size(bytes));
        queue.check_order(self.claim(address, bytes).as_slice())?;
        state.segments.insert(address, Segment { bytes, reserved });
        state.usage.held_bytes += bytes;
        state.usage.driver_allocations += 1;
        Ok(address)
    }

    /// The driver's own use of a segment, as it comes or goes.
    fn claim(&self, address: u64, bytes: usize) -> Option<Claim> {
        Some(Claim {
            history: self.history.clone()?,
            bytes: address..address + bytes as u64,
            access: Access::Write,
        })
    }

    /// Returns empty segments to the driver, the smallest first, until `wanted` bytes have gone. Says whether any have.
    fn release_empty(&self, state: &mut State, even_reserved: bool, wanted: usize) -> bool {
        if wanted == 0 {
            return false;
        }
        let candidates = state.segments.iter().filter(|(_, segment)| even_reserved || !segment.reserved);
        let mut by_size: Vec<_> = candidates.map(|(&address, segment)| (segment.bytes, address)).collect();
        by_size.sort_unstable();
        let held = state.usage.held_bytes;
        for (bytes, address) in by_size {
            if held - state.usage.held_bytes < wanted {
                self.release_if_empty(state, address, bytes);
            }
        }
        state.usage.held_bytes < held
    }

    fn release_if_empty(&self, state: &mut State, address: u64, bytes: usize) {
        if !state.free.remove(address, bytes) {
            return;
        }
        state.segments.remove(&address);
        state.usage.held_bytes -= bytes;
        if let Some(claim) = self.claim(address, bytes) {
            debug_assert!(self.timeline.queue.check_order(std::slice::from_ref(&claim)).is_ok());
            claim.history.forget(claim.bytes);
        }
        // SAFETY: the whole segment is free, so every use of it is ordered before this.
        unsafe { self.timeline.queue.free(address, bytes) };
    }
}

/// The handle that a stream or a graph has on its pool. Once it is gone, memory drains back to the driver.
pub struct PoolOwner(pub Arc<Pool>);

impl PoolOwner {
    /// A pool that gives up its spare memory when the device runs out.
    pub fn for_stream(timeline: &Arc<Timeline>) -> Self {
        let owner = Self::new(timeline, false);
        lock(&owner.0.state).draining = *UNPOOLED;
        lock(&STREAM_POOLS).insert(Arc::as_ptr(&owner.0).addr(), Arc::downgrade(&owner.0));
        owner
    }

    /// A pool that keeps its free memory, which holds the graph's temporaries.
    pub fn for_graph(timeline: &Arc<Timeline>) -> Self {
        Self::new(timeline, true)
    }

    fn new(timeline: &Arc<Timeline>, keeps_free_memory: bool) -> Self {
        let history = (!timeline.device.is_gpu()).then(Arc::default);
        Self(Arc::new(Pool {
            timeline: timeline.clone(),
            history,
            keeps_free_memory,
            state: Mutex::default(),
        }))
    }
}

impl Drop for PoolOwner {
    fn drop(&mut self) {
        lock(&STREAM_POOLS).remove(&Arc::as_ptr(&self.0).addr());
        lock(&self.0.state).draining = true;
        self.0.release();
    }
}

/// Frees what the streams of one GPU, or of the executor, do not use. A portable device shares its memory.
fn release_spare(ordinal: Option<usize>) -> Result<()> {
    let pools: Vec<_> = lock(&STREAM_POOLS).values().filter_map(Weak::upgrade).collect();
    for pool in pools.iter().filter(|pool| pool.timeline.device.shared().properties.ordinal == ordinal) {
        let released = pool.release_empty(&mut lock(&pool.state), false, usize::MAX);
        if released {
            // The driver has the memory back only once the stream reaches the free.
            pool.timeline.queue.synchronize()?;
        }
    }
    Ok(())
}
