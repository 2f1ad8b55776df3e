//! Which threads have which columns of a row.
//!
//! | mapping | a pack's elements | a thread's next pack |
//! |---|---|---|
//! | packed | are adjacent | follows those of the team |
//! | spread | are a warp apart | likewise |
//! | ragged | are adjacent | comes before those of the warp, so that a warp has one span of the row |
//!
//! A ragged row's packs are counted from its end. The only one that can be partial is then in slot 0, and no other slot
//! needs a mask for each element. The first warp has the places that are left over.

use super::share::{Share, Slot};
use super::team::Row;
use core::ops::Range;
use warpsmith_simt::warp::WARP_SIZE;

impl<S: Share> Row<'_, S> {
    /// Where the thread's pack `index` lies.
    pub(super) fn slot(self, index: usize) -> Slot {
        let (member, members, lanes) = (self.team.member, self.team.members, S::LANES as u32);
        let slot =
            Slot { index, column: 0, spacing: 1, room: 0, whole: false, streams: self.streams, skew: None };
        if S::RAGGED {
            let column = self.last_ragged_column() - (index as u32 * members.min(WARP_SIZE) * lanes) as i32;
            let room = if column < 0 { 0 } else { self.end as i32 - column };
            return Slot { column: column as usize, room, ..slot };
        }
        let streamed = !S::HELD && !S::CACHED;
        // A constant spacing makes each element's address an immediate offset.
        let spacing = match (S::PACKED, streamed) {
            (true, _) => 1,
            (false, false) => WARP_SIZE,
            (false, true) => members.min(WARP_SIZE),
        };
        let first = (member & !(spacing - 1)) * lanes + (member & (spacing - 1));
        let (column, room) = if streamed {
            let column = first as usize + index * (members * lanes) as usize;
            (column, Slot::room(column, self.end))
        } else {
            let column = first + index as u32 * members * lanes;
            (column as usize, self.end as i32 - column as i32)
        };
        Slot { column, spacing, room, ..slot }
    }

    /// Whether this is the one thread that may touch `column` with no barrier, before the row is stored and after.
    pub fn owns(self, column: u32) -> bool {
        if S::RAGGED {
            return self.columns_of_warp().contains(&column) & self.team.member.is_multiple_of(WARP_SIZE);
        }
        let (first, lanes) = (self.slot(0), S::LANES as u32);
        let distance = (column % (self.team.members * lanes)).wrapping_sub(first.column as u32);
        (distance & (first.spacing - 1) == 0) & (distance < lanes * first.spacing)
    }

    /// The columns of a ragged row that the team's lanes in this warp have.
    pub(super) fn columns_of_warp(self) -> Range<u32> {
        let (lanes, end) = (self.team.members.min(WARP_SIZE), self.end_of_warp());
        let start = end - (lanes * (S::SLOTS * S::LANES) as u32) as i32;
        start.max(0) as u32..end.clamp(0, self.width() as i32) as u32
    }

    /// The column of this thread's slot 0.
    fn last_ragged_column(self) -> i32 {
        let packs_to_end = self.team.members.min(WARP_SIZE) - self.team.member % WARP_SIZE;
        self.end_of_warp() - (packs_to_end * S::LANES as u32) as i32
    }

    fn end_of_warp(self) -> i32 {
        let later_threads = (self.team.members - 1 - self.team.member) & !(WARP_SIZE - 1);
        let later_columns = later_threads * (S::SLOTS * S::LANES) as u32;
        (self.width() as u32).next_multiple_of(S::LANES as u32) as i32 - later_columns as i32
    }
}
