//! The pass that writes a row.
//!
//! Only sums depend on which thread has which columns. So a cached, spread row of 16-bit elements is written in
//! packs that are aligned in the output, where single elements would take about three times the requests to L2.

use super::share::{Share, Skew, Slot};
use super::team::Row;
use crate::element::PACK_BYTES;
use warpsmith_simt::{Global, thread};

impl<S: Share> Row<'_, S> {
    const SKEWED: bool = S::CACHED && !S::PACKED && size_of::<S::Element>() == 2;

    /// [`for_all`](Self::for_all), for a pass that writes the row at `output`.
    #[inline]
    pub(super) fn last_pass(self, output: Global<S::Element>, mut visit: impl FnMut(Slot)) {
        if !S::CACHED {
            return self.for_all(visit);
        }
        let head = (output.address() as usize).wrapping_neg() % PACK_BYTES / size_of::<S::Element>();
        let slot = |index, in_step| match Self::SKEWED {
            true => self.skewed_slot(index, Skew { columns: head as u32, in_step }),
            false => self.slot(index),
        };
        let last_needed = if S::PACKED { 0 } else { S::LANES * (1 + usize::from(Self::SKEWED)) - 1 };
        let mut index = 0;
        let mut take_whole = |together: usize, in_step: bool| {
            while slot(index + together - 1, in_step).has(last_needed) {
                (0..together).for_each(|next| visit(Slot { whole: true, ..slot(index + next, in_step) }));
                index += together;
            }
        };
        // A few packs at a time, so that the loads of their weights overlap.
        if !Self::SKEWED {
            take_whole(4, false);
        } else if (self.team.cached.get() ^ output.address()).is_multiple_of(PACK_BYTES as u64) {
            take_whole(2, true);
        }
        take_whole(1, false);

        // The pack at the end and then the head, in a loop that keeps the code short.
        let (mut edge, mut left) = (slot(index, false), u32::from(!S::PACKED) + u32::from(Self::SKEWED));
        while left > 0 {
            if edge.has(0) {
                visit(edge);
            }
            edge = self.until(head).skewed_slot(0, Skew { columns: 0, in_step: false });
            left = if Self::SKEWED { thread::opaque(left - 1) } else { 0 };
        }
    }

    fn skewed_slot(self, index: usize, skew: Skew) -> Slot {
        let column = (index as u32 * self.team.members + self.team.member) * S::LANES as u32 + skew.columns;
        let room = self.end as i32 - column as i32;
        Slot {
            index,
            column: column as usize,
            spacing: 1,
            room,
            whole: false,
            streams: false,
            skew: Some(skew),
        }
    }
}
