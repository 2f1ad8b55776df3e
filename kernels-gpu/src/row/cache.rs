//! A wide row's residence in shared memory, which has room for several times what registers can keep in flight.
//!
//! Each warp copies the columns of its own packs, 16 aligned bytes at a time, and only it reads them back. A row
//! that starts off alignment lands shifted by as much, between bytes of its neighbours.

use super::access::Rows;
use super::reduce::reduction_shared_bytes;
use super::share::{Array, Share, Slot};
use super::team::Row;
use crate::element::PACK_BYTES;
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Global, Plain, Shared, async_copy, thread};

const CHUNK: u32 = PACK_BYTES as u32;
/// One pack for each lane, and a chunk more for the shift.
const WARP_BYTES: u32 = (WARP_SIZE + 1) * CHUNK;

/// The shared memory in which a block of `threads` caches `slots` packs for each.
pub const fn cache_bytes(threads: u32, slots: u32) -> u32 {
    threads / WARP_SIZE * slots * WARP_BYTES
}

/// One row in a cache. Its team is whole warps.
#[derive(Clone, Copy)]
pub(super) struct Cached<S: Share> {
    /// The start of this warp's part.
    own: Shared<u8>,
    /// Bytes from each of its packs to the next.
    stride: u32,
    /// The row.
    start: Global<S::Element>,
}

impl<S: Share> Cached<S> {
    /// The place of `row` of `rows` in this warp's `own` area.
    pub fn new(own: Shared<u8>, row: Row<S>, rows: Rows) -> Self {
        Self { own, stride: WARP_BYTES, start: rows.at(row.index) }
    }

    /// Copies the only row that the block caches, and waits for it.
    pub fn load(row: Row<S>, rows: Rows) -> Self {
        let own = reduction_shared_bytes(S::MOST_WARPS) + thread::thread_idx_x() / WARP_SIZE * WARP_BYTES;
        let stride = thread::block_dim_x() / WARP_SIZE * WARP_BYTES;
        let cached = Self { stride, ..Self::new(Shared::base().offset(own), row, rows) };
        cached.request(row, rows);
        async_copy::commit();
        async_copy::wait::<0>();
        warp::sync_warp();
        cached
    }

    /// Starts copying the row, if it exists.
    pub fn request(self, row: Row<S>, rows: Rows) {
        let (size, lane, shift) = (size_of::<S::Element>() as u32, warp::lane_id(), self.shift());
        // Offsets count bytes from `aligned`.
        let aligned = Global::<u8>::at(self.start.address() - u64::from(shift));
        let end = if row.exists() { shift + row.width() as u32 * size } else { 0 };
        let last_row = rows.at::<S::Element>(row.team.teams.rows - 1);
        let after = last_row.address().saturating_sub(self.start.address()).min(CHUNK.into()) as u32;
        let readable = if aligned.address() < rows.base.address() { CHUNK } else { 0 }..end + after;

        let copy = |to: Shared<u8>, offset: u32| {
            let from = aligned.offset(offset as usize);
            if offset >= end {
            } else if S::PACKED || offset >= readable.start && offset + CHUNK <= readable.end {
                async_copy::copy::<[u32; 4]>(to.cast(), from.cast(), CHUNK);
            } else {
                // The chunk is at one end of all the rows, where other bytes may not exist.
                let mut byte = shift.saturating_sub(offset);
                while byte < (end - offset).min(CHUNK) {
                    to.offset(byte).cast::<S::Element>().store(from.offset(byte as usize).cast().load());
                    byte += size;
                }
            }
        };
        let (mut to, mut offset) = (self.own.offset(lane * CHUNK), row.team.member * CHUNK);
        while offset - lane * CHUNK + shift < end {
            copy(to, offset);
            if shift > 0 && lane == 0 {
                copy(to.offset(WARP_SIZE * CHUNK), offset + WARP_SIZE * CHUNK);
            }
            (to, offset) = (to.offset(self.stride), offset + row.team.members * CHUNK);
        }
    }

    pub fn pack(self, slot: Slot) -> S::Pack<S::Element> {
        let (area, lane) = (self.own.offset(slot.index as u32 * self.stride), warp::lane_id());
        if S::PACKED {
            return area.cast().offset(lane).load();
        }
        let first = area.offset(self.shift()).cast::<S::Element>().offset(lane);
        let element = |lane| first.offset(slot.distance(lane) as u32).load();
        Array::from_fn(|lane| if slot.has(lane) { element(lane) } else { Plain::ZEROED })
    }

    fn shift(self) -> u32 {
        if S::PACKED { 0 } else { self.start.address() as u32 % CHUNK }
    }
}
