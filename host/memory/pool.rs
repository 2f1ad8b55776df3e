//! Pools of device memory. What a pool takes back is reused in its own stream's order, with no wait.

use super::Timeline;
use super::free_list::FreeList;
use crate::{Error, Result, lock};
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, Weak};

/// Every tensor from a pool starts at a multiple of this.
const ALIGNMENT: usize = 256;
/// The driver's own page size.
const SEGMENT_BYTES: usize = 2 << 20;

/// Gives each tensor a driver allocation of its exact size, so that a memory checker sees its bounds.
pub static UNPOOLED: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("WARPSMITH_NO_POOL").is_some_and(|v| v == "1"));

static STREAM_POOLS: Mutex<Vec<Weak<Pool>>> = Mutex::new(Vec::new());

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
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    segments: BTreeMap<u64, Segment>,
    free: FreeList,
    usage: MemoryUsage,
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
                // Growing may empty this pool and others, which takes their locks.
                drop(state);
                let segment = if *UNPOOLED { bytes } else { size.next_multiple_of(SEGMENT_BYTES) };
                let address = self.grow(segment, false)?;
                state = lock(&self.state);
                if segment > size {
                    state.give(address + size as u64, segment - size);
                }
                address
            }
        };
        state.usage.used_bytes += size;
        Ok(address)
    }

    /// Takes back an allocation whose last use is ordered before this pool's later work.
    pub fn free(&self, address: u64, bytes: usize) {
        let mut state = lock(&self.state);
        state.usage.used_bytes -= rounded_size(bytes);
        state.give(address, rounded_size(bytes));
        if state.draining {
            self.release_empty(&mut state, true);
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
        self.release_empty(&mut lock(&self.state), true);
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
        state.segments.insert(address, Segment { bytes, reserved });
        state.usage.held_bytes += bytes;
        state.usage.driver_allocations += 1;
        Ok(address)
    }

    /// Returns empty segments to the driver, and says whether there were any.
    fn release_empty(&self, state: &mut State, even_reserved: bool) -> bool {
        let State { segments, free, usage, .. } = state;
        let held = usage.held_bytes;
        segments.retain(|&address, segment| {
            let release = (even_reserved || !segment.reserved) && free.remove(address, segment.bytes);
            if release {
                usage.held_bytes -= segment.bytes;
                // SAFETY: the whole segment is free, so every use of it is ordered before this.
                unsafe { self.timeline.queue.free(address, segment.bytes) };
            }
            !release
        });
        usage.held_bytes < held
    }
}

/// The handle that a stream or a graph has on its pool. Once it is gone, memory drains back to the driver.
pub struct PoolOwner(pub Arc<Pool>);

impl PoolOwner {
    /// A pool that gives up its spare memory when the device runs out.
    pub fn for_stream(timeline: &Arc<Timeline>) -> Self {
        let owner = Self::for_graph(timeline);
        lock(&owner.0.state).draining = *UNPOOLED;
        let mut pools = lock(&STREAM_POOLS);
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(Arc::downgrade(&owner.0));
        owner
    }

    /// A pool that keeps its free memory, which holds the graph's temporaries.
    pub fn for_graph(timeline: &Arc<Timeline>) -> Self {
        Self(Arc::new(Pool { timeline: timeline.clone(), state: Mutex::default() }))
    }
}

impl Drop for PoolOwner {
    fn drop(&mut self) {
        lock(&self.0.state).draining = true;
        self.0.release();
    }
}

/// Frees what the streams of one GPU, or of the executor, do not use. A portable device shares its memory.
fn release_spare(ordinal: Option<usize>) -> Result<()> {
    let pools: Vec<_> = lock(&STREAM_POOLS).iter().filter_map(Weak::upgrade).collect();
    for pool in pools.iter().filter(|pool| pool.timeline.device.shared().properties.ordinal == ordinal) {
        let released = pool.release_empty(&mut lock(&pool.state), false);
        if released {
            // The driver has the memory back only once the stream reaches the free.
            pool.timeline.queue.synchronize()?;
        }
    }
    Ok(())
}
