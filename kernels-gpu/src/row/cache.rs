//! A wide row's residence in shared memory, which has room for several times what registers can keep in flight.
//!
//! Each warp copies the columns of its own packs, 16 aligned bytes at a time, and only it reads them back. A row
//! that starts off alignment lands shifted by as much.

use super::reduce::reduction_shared_bytes;
use super::share::{Array, Share, Slot};
use super::team::Row;
use crate::element::PACK_BYTES;
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Global, Shared, async_copy, thread};

const CHUNK: u32 = PACK_BYTES as u32;
/// One pack for each lane, and a chunk more for the shift.
const WARP_BYTES: u32 = (WARP_SIZE + 1) * CHUNK;

/// The shared memory in which a block of `threads` caches `slots` packs for each.
pub const fn cache_bytes(threads: u32, slots: u32) -> u32 {
    threads / WARP_SIZE * slots * WARP_BYTES
}

/// One row in the cache, which has room for no other.
#[derive(Clone, Copy)]
pub(super) struct Cached<S: Share> {
    /// This thread's first element.
    first: Shared<S::Element>,
    /// Bytes from each of its packs to the next.
    stride: u32,
}

impl<S: Share> Cached<S> {
    /// Copies the row at `start`, and waits for it.
    pub fn load(row: Row<S>, start: Global<S::Element>) -> Self {
        let (size, lane) = (size_of::<S::Element>() as u32, warp::lane_id());
        let warps = Shared::<u8>::base().offset(reduction_shared_bytes(S::MOST_WARPS));
        let own = warps.offset(thread::thread_idx_x() / WARP_SIZE * WARP_BYTES);
        let stride = thread::block_dim_x() / WARP_SIZE * WARP_BYTES;
        let shift = if S::PACKED { 0 } else { start.address() as u32 % CHUNK };
        let (aligned, end) =
            (Global::<u8>::at(start.address() - u64::from(shift)), shift + row.width() as u32 * size);

        // Offsets count bytes from `aligned`.
        let copy = |to: Shared<u8>, offset: u32| {
            if offset < end && (offset > 0 || shift == 0) {
                let valid = if S::PACKED { CHUNK } else { (end - offset).min(CHUNK) };
                async_copy::copy::<[u32; 4]>(to.cast(), aligned.offset(offset as usize).cast(), valid);
            }
        };
        let (mut to, mut offset) = (own.offset(lane * CHUNK), row.team.member * CHUNK);
        while offset - lane * CHUNK + shift < end {
            copy(to, offset);
            if shift > 0 && lane == 0 {
                copy(to.offset(WARP_SIZE * CHUNK), offset + WARP_SIZE * CHUNK);
            }
            (to, offset) = (to.offset(stride), offset + row.team.members * CHUNK);
        }
        async_copy::commit();

        let first = own.offset(shift + lane * if S::PACKED { CHUNK } else { size }).cast();
        // The first chunk starts before the row.
        if shift > 0 && row.team.member < (CHUNK - shift) / size {
            first.store(start.offset(lane as usize).load());
        }
        async_copy::wait::<0>();
        warp::sync_warp();
        Self { first, stride }
    }

    pub fn pack(self, slot: Slot) -> S::Pack<S::Element> {
        let first = self.first.cast::<u8>().offset(slot.index as u32 * self.stride).cast::<S::Element>();
        if S::PACKED {
            return first.cast().load();
        }
        let element = |lane| first.offset(slot.distance(lane) as u32).load();
        Array::from_fn(|lane| if slot.has(lane) { element(lane) } else { warpsmith_simt::Plain::ZEROED })
    }
}
