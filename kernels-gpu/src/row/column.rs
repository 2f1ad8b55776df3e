//! Single elements of a row, for the thread that has them in its share.

use super::access::Rows;
use super::share::Share;
use super::team::Row;
use warpsmith_simt::Global;

impl<S: Share> Row<'_, S> {
    /// Whether this thread is the one that stores `column`, and so may touch it with no barrier.
    pub fn owns(self, column: usize) -> bool {
        let (first, period) = (self.slot(0), self.team.members * S::LANES as u32);
        // Only a streamed row can be wide enough to need the slow 64-bit division.
        let phase =
            if S::HELD || S::CACHED { column as u32 % period } else { (column % period as usize) as u32 };
        let distance = phase.wrapping_sub(first.column as u32);
        (distance & (first.spacing - 1) == 0) & (distance < S::LANES as u32 * first.spacing)
    }

    /// Where this row of `rows` has `column`.
    pub fn element(self, rows: Rows, column: usize) -> Global<S::Element> {
        rows.at::<S::Element>(self.index).offset(column)
    }
}
