//! A warp's window on unaligned rows: their image in shared memory, at the alignment that they have in global memory.
//!
//! Threads put their packs there wherever those fall, and the warp writes the image in aligned chunks:
//!
//! ```text
//! packs    |  row 0, pack 0  | 1 |  row 1, pack 0  | 1 |  row 2, pack 0  | 1 |
//! chunks  ...head |      chunk      |      chunk      |      chunk      | tail...
//! ```
//!
//! Dense rows of teams within a warp make one span, so that only its two ends move element by element. Otherwise each
//! team's lanes in the warp have a span of their own.

use super::access::Rows;
use super::share::{Share, Slot};
use super::team::Row;
use crate::chunk::{CHUNK_BYTES, Chunk, funnel};
use crate::element::PACK_BYTES;
use core::hint::select_unpredictable;
use warpsmith_simt::compact::Each;
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Global, Plain, Shared, thread};

/// A warp's shared memory for rows of which a thread has so many `slots`. Each span has a chunk to spare.
pub const fn window_bytes(slots: usize) -> u32 {
    (slots as u32 + 1) * WARP_SIZE * CHUNK_BYTES
}

/// One lane's view of its span.
#[derive(Clone, Copy)]
pub(super) struct Window<'a, S: Share> {
    row: Row<'a, S>,
    /// The span's first element, and how many it has.
    start: Global<S::Element>,
    len: u32,
    /// The image of that element.
    image: Shared<S::Element>,
    /// Where the span would have this row's column 0.
    origin: i32,
    /// This lane's rank among those that move the span, and their number.
    lane: u32,
    lanes: u32,
}

impl<'a, S: Share> Window<'a, S> {
    const SIZE: u32 = size_of::<S::Element>() as u32;

    /// The window on `row` of `rows`, in the warp's `area`.
    pub fn new(area: Shared<u8>, row: Row<'a, S>, rows: Rows) -> Self {
        let (team, lane, width) = (row.team, warp::lane_id_x(), row.width() as u32);
        let (lanes, first_row, len, origin) = if (team.members < WARP_SIZE) & (rows.stride == row.width()) {
            let [before, all] = [lane, WARP_SIZE].each(|lanes| lanes >> team.teams.subwarp_log2);
            let first_row = row.index - before as usize;
            let count = team.teams.rows.saturating_sub(first_row).min(all as usize) as u32;
            (WARP_SIZE, first_row, count * width, (before * width) as i32)
        } else {
            let columns = row.columns_of_warp();
            let len = if row.exists() { columns.end - columns.start } else { 0 };
            (team.members.min(WARP_SIZE), row.index, len, -(columns.start as i32))
        };
        let start = rows.at::<S::Element>(first_row).offset((-origin).max(0) as usize);
        let shift = start.address() as u32 % CHUNK_BYTES;
        let area = area.offset((lane & !(lanes - 1)) * (window_bytes(S::SLOTS) / WARP_SIZE));
        Self { row, start, len, image: area.offset(shift).cast(), origin, lane: lane & (lanes - 1), lanes }
    }

    /// Puts the part of `pack` that is inside the row into the image.
    pub fn put(self, slot: Slot, pack: S::Pack<S::Element>) {
        if !slot.has(0) {
            return;
        }
        let at = self.image.offset(self.origin.wrapping_add(slot.column as i32) as u32);
        if Self::SIZE > 2 || !S::is_whole_if_inside(slot) {
            for lane in (0..S::LANES).filter(|&lane| S::also_has(slot, lane)) {
                at.offset(lane as u32).store(pack[lane]);
            }
            return;
        }
        // Neighbours' packs are four banks apart, so each store takes four turns. Three words and two halves do.
        let (words, odd, at) = (pack.cast::<Chunk>(), at.address() & 2, at.cast::<u8>());
        (0..3)
            .for_each(|i| at.offset(odd + 4 * i as u32).cast().store(funnel([words[i], words[i + 1]], odd)));
        let (byte, word) = select_unpredictable(odd == 0, (12, words[3]), (0, words[0]));
        at.offset(byte).cast().store(word as u16);
        at.offset(14).cast().store((words[3] >> 16) as u16);
    }

    /// Writes the image, once every lane of the warp has put its packs. All lanes then see the result.
    pub fn flush(self) {
        warp::sync_warp();
        let lanes = S::LANES as u32;
        let head = ((self.start.address() as usize).wrapping_neg() % PACK_BYTES) as u32 / Self::SIZE;
        let head = head.min(self.len);
        let (whole, edges) = ((self.len - head) / lanes, head + (self.len - head) % lanes);
        let from = self.image.offset(head).cast::<Chunk>().offset(self.lane);
        let to = self.start.offset(head as usize).cast::<Chunk>().offset(self.lane as usize).settled();
        self.row.for_all(|slot| {
            let chunk = slot.index as u32 * self.lanes;
            if chunk + self.lane < whole {
                to.offset(chunk as usize).store(from.offset(chunk).load());
            }
        });
        let mut edge = self.lane;
        while edge < edges {
            let element = if edge < head { edge } else { edge + whole * lanes };
            self.start.offset(element as usize).store(self.image.offset(element).load());
            edge = thread::opaque(edge + self.lanes);
        }
        warp::sync_warp();
    }
}
