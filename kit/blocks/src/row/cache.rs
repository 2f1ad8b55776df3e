//! A wide row's residence in shared memory, which has room for several times what registers can keep in flight.
//!
//! Each warp copies the columns of its own packs, an aligned chunk of 16 bytes for each lane and slot, and only it reads
//! them back. So no barrier is needed. For a team of two warps:
//!
//! ```text
//!          sector
//!          |<shift>| the row                                          |
//! global   | warp 0, slot 0 | warp 1, slot 0 | warp 0, slot 1 | warp 1, slot 1 |
//!           \                  \              \                  \
//! shared    | 32 chunks | extra |     ...      | 32 chunks | extra |     ...         warp 0's part
//!           |<-------------- stride ---------->|
//! ```
//!
//! A packed row has no shift. A spread row lands shifted, so a warp's last packs reach past its 32 chunks: the extra
//! chunks repeat the start of the next warp's. Zeros follow the row, to the end of the warp's last pack.

use super::access::Rows;
use super::reduce::reduction_shared_bytes;
use super::share::{Array, Share, Slot};
use super::team::Row;
use crate::chunk::{CHUNK_BYTES, Chunk, cut};
use warpsmith_simt::async_copy::{self, SECTOR_BYTES};
use warpsmith_simt::compact::Each;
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
        cached.request(row);
        async_copy::commit();
        row.prefetch(rows, row.ahead());
        async_copy::wait::<0>();
        warp::sync_warp();
        cached
    }

    /// Starts copying the row, or zeros if it does not exist.
    pub fn request(self, row: Row<S>) {
        let copy = LaneCopy::new(self, row);
        if S::HELD && copy.is_whole_up_to_last_slot() {
            return copy.unrolled();
        }
        let slot = if S::HELD { 0 } else { copy.whole_chunks() };
        if !S::PACKED {
            copy.trimmed_chunks_from(slot);
            copy.extra_chunks();
        }
    }

    pub fn pack(self, slot: Slot) -> S::Pack<S::Element> {
        let (area, lane) = (self.own.offset(slot.index as u32 * self.stride), warp::lane_id_x());
        if S::PACKED {
            return area.cast().offset(lane).load();
        }
        if let Some(skew) = slot.skew {
            let shift = self.shift() + skew.columns * size_of::<S::Element>() as u32;
            let chunks = area.cast::<Chunk>().offset(lane + shift / CHUNK_BYTES);
            let both = || cut([0, 1].each(|next| chunks.offset(next).load()), shift);
            return if skew.in_step { chunks.load() } else { both() }.cast();
        }
        let first = area.offset(self.shift()).cast::<S::Element>().offset(lane);
        Array::from_fn(|lane| first.offset(slot.distance(lane) as u32).load())
    }

    fn shift(self) -> u32 {
        if S::PACKED { 0 } else { self.start.address() as u32 % SECTOR_BYTES }
    }
}

/// One lane's part in copying a row. In each slot it has the chunk with its own number, and extra chunks are dealt out.
#[derive(Clone, Copy)]
struct LaneCopy<S: Share> {
    to: Cached<S>,
    lane: u32,
    /// The start of the row's first sector, from which the other fields count bytes.
    aligned: Global<u8>,
    /// Where the row starts and ends.
    shift: u32,
    end: u32,
    /// Where the warp's first slot starts, and the step to its next.
    first: u32,
    step: u32,
}

impl<S: Share> LaneCopy<S> {
    fn new(to: Cached<S>, row: Row<S>) -> Self {
        let (lane, shift) = (warp::lane_id_x(), to.shift());
        let aligned = to.start.with_address(to.start.address() - u64::from(shift)).cast();
        let end = if row.exists() { shift + (row.width() * size_of::<S::Element>()) as u32 } else { 0 };
        let (first, step) = ((row.team.member - lane) * CHUNK_BYTES, row.team.members * CHUNK_BYTES);
        Self { to, lane, aligned, shift, end, first, step }
    }

    fn is_whole_up_to_last_slot(self) -> bool {
        self.offset(S::SLOTS as u32 - 2, self.lane + 1) <= self.end
    }

    /// The usual case of a row that will be held in registers: its slots are few and known, so there is no loop.
    fn unrolled(self) {
        let last = S::SLOTS as u32 - 1;
        (0..last).for_each(|slot| self.whole(slot));
        self.trimmed_if(true, last, self.lane);
        let (slot, chunk) = self.first_extra();
        self.trimmed_if(self.has(slot), slot, chunk);
    }

    /// The bulk of a streamed row. It returns the first slot that it has left.
    fn whole_chunks(self) -> u32 {
        let mut slot = 0;
        // The shift can push a whole chunk past the last slot. It is one of the extra chunks of that slot's last warp.
        while self.offset(slot, self.lane + 1) + self.shift <= self.end {
            self.whole(slot);
            slot += 1;
        }
        slot
    }

    /// The row's end, and the zeros after it.
    fn trimmed_chunks_from(self, mut slot: u32) {
        while self.has(slot) {
            self.trimmed_if(true, slot, self.lane);
            slot = thread::opaque(slot + 1);
        }
    }

    fn extra_chunks(self) {
        let (mut slot, chunk) = self.first_extra();
        while self.has(slot) {
            self.trimmed_if(true, slot, chunk);
            slot += WARP_SIZE / EXTRA_CHUNKS;
        }
    }

    fn whole(self, slot: u32) {
        let chunk = self.lane;
        async_copy::copy_tail(self.place(slot, chunk), self.source(slot, chunk), self.stray(slot, chunk));
    }

    /// With zeros past the row's end, which takes several more instructions.
    fn trimmed_if(self, wanted: bool, slot: u32, chunk: u32) {
        let valid = self.end.saturating_sub(self.offset(slot, chunk)).min(CHUNK_BYTES);
        let (to, from) = (self.place(slot, chunk), self.source(slot, chunk));
        async_copy::copy_tail_if(wanted, to, from, self.stray(slot, chunk), valid);
    }

    /// Whether the warp has packs in `slot`.
    fn has(self, slot: u32) -> bool {
        if S::HELD { slot < S::SLOTS as u32 } else { self.offset(slot, 0) + self.shift < self.end }
    }

    /// The slot and the number of this lane's first extra chunk.
    fn first_extra(self) -> (u32, u32) {
        (self.lane / EXTRA_CHUNKS, WARP_SIZE + self.lane % EXTRA_CHUNKS)
    }

    /// A chunk's bytes before the row, which are its neighbour's.
    fn stray(self, slot: u32, chunk: u32) -> u32 {
        self.shift.saturating_sub(self.offset(slot, chunk))
    }

    fn offset(self, slot: u32, chunk: u32) -> u32 {
        self.first + slot * self.step + chunk * CHUNK_BYTES
    }

    fn source(self, slot: u32, chunk: u32) -> Global<Chunk> {
        self.aligned.offset(self.offset(slot, chunk) as usize).cast()
    }

    fn place(self, slot: u32, chunk: u32) -> Shared<Chunk> {
        self.to.own.offset(slot * self.to.stride).cast::<Chunk>().offset(chunk)
    }
}
