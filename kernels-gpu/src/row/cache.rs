//! A wide row's residence in shared memory, which has room for several times what registers can keep in flight.
//!
//! Each warp copies the columns of its own packs, 16 aligned bytes at a time, and only it reads them back. A row
//! that starts off alignment lands shifted by as much. Zeros follow it, to the end of the warp's last pack.

use super::access::Rows;
use super::reduce::reduction_shared_bytes;
use super::share::{Array, Share, Slot};
use super::team::Row;
use crate::chunk::{CHUNK_BYTES, Chunk, cut};
use core::ops::Range;
use warpsmith_simt::async_copy::{self, SECTOR_BYTES};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Global, Plain, Shared, thread};

/// One pack for each lane.
const WARP_BYTES: u32 = WARP_SIZE * CHUNK_BYTES;
/// What a warp copies after the packs of a spread row, which are shifted by up to a sector and skewed by up to a chunk.
const EXTRA_CHUNKS: u32 = 2 * SECTOR_BYTES / CHUNK_BYTES;

/// The shared memory in which a block of `threads` caches `slots` packs for each.
pub const fn cache_bytes(threads: u32, slots: u32, packed: bool) -> u32 {
    threads / WARP_SIZE * slots * (WARP_BYTES + if packed { 0 } else { EXTRA_CHUNKS * CHUNK_BYTES })
}

/// One row in a cache. Its team is whole warps.
#[derive(Clone, Copy)]
pub(super) struct Cached<S: Share> {
    /// The start of this warp's part, at a sector.
    own: Shared<u8>,
    /// Bytes from each of its packs to the next.
    stride: u32,
    /// The row.
    start: Global<S::Element>,
}

impl<S: Share> Cached<S> {
    /// The place of `row` of `rows` in this warp's `own` area.
    pub fn new(own: Shared<u8>, row: Row<S>, rows: Rows) -> Self {
        Self { own, stride: cache_bytes(WARP_SIZE, 1, S::PACKED), start: rows.at(row.index) }
    }

    /// Copies the only row that the block caches, and waits for it.
    pub fn load(row: Row<S>, rows: Rows) -> Self {
        let own = reduction_shared_bytes(S::MOST_WARPS) + cache_bytes(thread::thread_idx_x(), 1, S::PACKED);
        let stride = cache_bytes(thread::block_dim_x(), 1, S::PACKED);
        let cached = Self { stride, ..Self::new(Shared::base().offset(own), row, rows) };
        row.team.cached.set(cached.start.address());
        cached.request(row, rows);
        async_copy::commit();
        row.prefetch(rows, row.ahead());
        async_copy::wait::<0>();
        warp::sync_warp();
        cached
    }

    /// Starts copying the row, or zeros if it does not exist.
    pub fn request(self, row: Row<S>, rows: Rows) {
        let (lane, shift) = (warp::lane_id(), self.shift());
        // Offsets count bytes from `aligned`.
        let aligned = Global::<u8>::at(self.start.address() - u64::from(shift));
        let end = if row.exists() { shift + (row.width() * size_of::<S::Element>()) as u32 } else { 0 };
        let (first, step) = ((row.team.member - lane) * CHUNK_BYTES, row.team.members * CHUNK_BYTES);
        let has =
            |slot: u32| if S::HELD { slot < S::SLOTS as u32 } else { first + slot * step + shift < end };
        let offset = |slot: u32, chunk: u32| first + slot * step + chunk * CHUNK_BYTES;
        let place = |slot: u32, chunk: u32| self.own.offset(slot * self.stride).cast::<Chunk>().offset(chunk);
        let source = |offset: u32| aligned.offset(offset as usize).cast::<Chunk>();
        // What comes before the row is its neighbour's.
        let stray = |slot: u32, chunk: u32| shift.saturating_sub(offset(slot, chunk));
        let copy = |slot: u32| {
            async_copy::copy_tail(place(slot, lane), source(offset(slot, lane)), stray(slot, lane))
        };
        // Trimming takes several instructions.
        let copy_trimmed = |wanted: bool, slot: u32, chunk: u32| {
            let valid = end.saturating_sub(offset(slot, chunk)).min(CHUNK_BYTES);
            async_copy::copy_tail_if(
                wanted,
                place(slot, chunk),
                source(offset(slot, chunk)),
                stray(slot, chunk),
                valid,
            );
        };
        // Bytes before all the rows may not exist.
        let too_early = !S::PACKED && source(offset(0, lane)).address() < rows.base.address();
        let (mut extra_slot, extra_chunk) = (lane / EXTRA_CHUNKS, WARP_SIZE + lane % EXTRA_CHUNKS);

        if S::HELD && !too_early && offset(S::SLOTS as u32 - 2, lane + 1) <= end {
            // The usual case, with no loop.
            (0..S::SLOTS as u32 - 1).for_each(copy);
            copy_trimmed(true, S::SLOTS as u32 - 1, lane);
            return copy_trimmed(has(extra_slot), extra_slot, extra_chunk);
        }
        if too_early {
            let (to, offset) = (place(0, lane).cast(), offset(0, lane));
            Self::copy_elements(to, source(offset).cast(), shift - offset..end.saturating_sub(offset));
        }
        let mut slot = u32::from(too_early);
        // The shift can push a whole chunk past the last slot. It is one of the extra chunks of that slot's last warp.
        while !S::HELD && offset(slot, lane + 1) + shift <= end {
            copy(slot);
            slot += 1;
        }
        while !S::PACKED && has(slot) {
            copy_trimmed(true, slot, lane);
            slot = thread::opaque(slot + 1);
        }
        while !S::PACKED && has(extra_slot) {
            copy_trimmed(true, extra_slot, extra_chunk);
            extra_slot += WARP_SIZE / EXTRA_CHUNKS;
        }
    }

    /// Copies the bytes of a chunk that are `inside`, with zeros for the others.
    fn copy_elements(to: Shared<u8>, from: Global<u8>, inside: Range<u32>) {
        to.cast().store(Chunk::ZEROED);
        let mut byte = inside.start;
        while byte < inside.end.min(CHUNK_BYTES) {
            to.offset(byte).cast::<S::Element>().store(from.offset(byte as usize).cast().load());
            byte += size_of::<S::Element>() as u32;
        }
    }

    pub fn pack(self, slot: Slot) -> S::Pack<S::Element> {
        let (area, lane) = (self.own.offset(slot.index as u32 * self.stride), warp::lane_id());
        if S::PACKED {
            return area.cast().offset(lane).load();
        }
        if let Some(skew) = slot.skew {
            let shift = self.shift() + skew.columns * size_of::<S::Element>() as u32;
            let chunks = area.cast::<Chunk>().offset(lane + shift / CHUNK_BYTES);
            let both = || cut([0, 1].map(|next| chunks.offset(next).load()), shift);
            return if skew.in_step { chunks.load() } else { both() }.cast();
        }
        let first = area.offset(self.shift()).cast::<S::Element>().offset(lane);
        Array::from_fn(|lane| first.offset(slot.distance(lane) as u32).load())
    }

    fn shift(self) -> u32 {
        if S::PACKED { 0 } else { self.start.address() as u32 % SECTOR_BYTES }
    }
}
