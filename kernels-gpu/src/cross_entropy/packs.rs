//! A block's passes over a row that may start at any element, all with aligned 16-byte accesses.
//!
//! A pack that is off alignment is cut out of the two chunks that it lies in. Those must be inside the row, so a pass
//! leaves out the packs at both ends. The last part of the row waits between passes in shared memory.

use warpsmith_blocks::block::{Gather, REDUCTION_BYTES};
use warpsmith_blocks::chunk::{Chunk, cut, locate};
use warpsmith_blocks::element::PACK_BYTES;
use warpsmith_simt::async_copy::{self, LINE_BYTES};
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::{Global, Plain, Shared, thread};

/// A thread of the loss alone, which is short, does the work of this many of the gradient's, to the same bits.
pub const LOSS_SHARES: usize = 2;
/// The first pack of a pass, which may start up to a pack early.
pub const FIRST: u32 = 2;
/// Where a cluster's two results are in shared memory: after three reductions.
pub const GATHERS: [u32; 2] = [3 * REDUCTION_BYTES, 3 * REDUCTION_BYTES + Gather::BYTES.next_multiple_of(16)];
const CACHE_START: u32 = (GATHERS[1] + Gather::BYTES).next_multiple_of(LINE_BYTES);
/// Shared memory besides the cached chunks, which start at the same place in a line as in the row.
const OTHER_BYTES: u32 = CACHE_START + LINE_BYTES;

/// Which packs of a row a pass visits, and where it finds them.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Packs {
    /// The first that is in shared memory.
    first_cached: u32,
    /// The one after the last.
    pub(super) end: u32,
}

impl Packs {
    /// For a row of so many `whole` packs, and a block of `threads` that may have `shared_bytes`.
    pub fn new(whole: u32, threads: u32, shared_bytes: u32) -> Self {
        let (end, room) = (whole - 1, shared_bytes.saturating_sub(OTHER_BYTES) / PACK_BYTES as u32);
        // In whole trips, so that no pack moves to another thread.
        let streamed = end.saturating_sub(room).next_multiple_of(threads);
        Self { first_cached: (FIRST + streamed).min(end), end }
    }

    /// The shared memory that the block needs.
    pub fn shared_bytes(self) -> u32 {
        OTHER_BYTES + self.cached_chunks() * PACK_BYTES as u32
    }

    /// One more than the cached packs on either side, for a pass that starts early or late.
    fn cached_chunks(self) -> u32 {
        if self.first_cached < self.end { self.end - self.first_cached + 2 } else { 0 }
    }

    /// The first cached chunk of the row at `start`, and its place.
    fn cache(self, start: Global<u8>) -> (Global<Chunk>, Shared<Chunk>) {
        let first = aligned(start).offset(self.first_cached as usize - 1);
        (first, Shared::<u8>::base().offset(CACHE_START + first.address() as u32 % LINE_BYTES).cast())
    }

    /// Starts filling the cache from the row at `start`.
    pub(super) fn request(self, start: Global<u8>) {
        let (chunks, cache) = self.cache(start);
        let mut chunk = thread::thread_idx_x();
        while chunk < self.cached_chunks() {
            async_copy::copy(cache.offset(chunk), chunks.offset(chunk as usize), PACK_BYTES as u32);
            chunk += thread::block_dim_x();
        }
        async_copy::commit();
    }

    /// Shows `visit` this thread's packs in ascending order, each with the one of its [`LOSS_SHARES`] that it is in.
    /// None is cached, and there are registers to spare for more loads in flight.
    pub(super) fn read_once(self, start: Global<u8>, mut visit: impl FnMut(usize, Chunk)) {
        let mut visit = |slot, _, pack| visit(slot % LOSS_SHARES, pack);
        match locate(start) {
            (chunks, 0) => self.stream::<1, 8>(chunks, 0, &mut visit),
            (chunks, shift) => self.stream::<2, 4>(chunks, shift, &mut visit),
        }
    }

    /// Shows `visit` this thread's packs in ascending order, each with its index. Pack 0 would start `early` bytes
    /// before the row's `start`. `between` runs before the first that is cached.
    pub(super) fn for_each(
        self,
        (start, early): (Global<u8>, u32),
        between: impl FnOnce(),
        mut visit: impl FnMut(u32, Chunk),
    ) {
        let origin = start.with_address(start.address() - u64::from(early)).cast();
        let (chunks, shift) = (aligned(origin), origin.address() as u32 % PACK_BYTES as u32);
        match shift {
            0 => self.stream::<1, 4>(chunks, 0, &mut |_, index, pack| visit(index, pack)),
            _ => self.stream::<2, 3>(chunks, shift, &mut |_, index, pack| visit(index, pack)),
        }
        between();
        let cached = self.cache(start).1.offset(u32::from(chunks.address() == aligned(start).address()));
        match shift {
            0 => self.read_cache::<1>(cached, 0, &mut visit),
            _ => self.read_cache::<2>(cached, shift, &mut visit),
        }
    }

    /// `visit` gets each pack's slot, its index and the pack.
    fn stream<const CHUNKS: usize, const SLOTS: usize>(
        self,
        chunks: Global<Chunk>,
        shift: u32,
        visit: &mut impl FnMut(usize, u32, Chunk),
    ) {
        let (threads, end) = (thread::block_dim_x(), self.first_cached);
        let nth = |first: u32, slot: usize| first + slot as u32 * threads;
        let load = |first: u32| -> [[Chunk; CHUNKS]; SLOTS] {
            let at = |slot: usize| chunks.offset(nth(first, slot) as usize).settled();
            from_fn(|slot| {
                from_fn(|next| at(slot).offset(next).load_if(nth(first, slot) < end, Plain::ZEROED))
            })
        };
        // With the loop's end between the loads and their uses, ptxas cannot wait for one before issuing the next.
        let mut first = FIRST + thread::thread_idx_x();
        let mut slots = load(first);
        while first < end {
            for (slot, &chunks) in slots.iter().enumerate() {
                if nth(first, slot) < end {
                    visit(slot, nth(first, slot), cut(chunks, shift));
                }
            }
            first = nth(first, SLOTS);
            slots = load(first);
        }
    }

    fn read_cache<const CHUNKS: usize>(
        self,
        chunks: Shared<Chunk>,
        shift: u32,
        visit: &mut impl FnMut(u32, Chunk),
    ) {
        let mut pack = self.first_cached + thread::thread_idx_x();
        while pack < self.end {
            let at = chunks.offset(pack - self.first_cached);
            visit(pack, cut::<CHUNKS>(from_fn(|next| at.offset(next as u32).load()), shift));
            pack += thread::block_dim_x();
        }
    }
}

/// The chunk that holds the byte `at`.
fn aligned(at: Global<u8>) -> Global<Chunk> {
    locate(at).0
}
