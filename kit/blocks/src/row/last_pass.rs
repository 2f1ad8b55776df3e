//! The pass that writes a row.
//!
//! Only sums depend on which thread has which columns. So a cached, spread row of 16-bit elements is written in
//! packs that are aligned in the output, where single elements would take about three times the requests to L2.

use super::fragment::Expression;
use super::share::{Share, Skew, Slot};
use super::team::Row;
use crate::element::PACK_BYTES;
use warpsmith_simt::compact::repeat;
use warpsmith_simt::{Global, Plain, thread};

/// The most packs whose loads overlap.
const MOST_TOGETHER: usize = 4;

impl<S: Share> Row<'_, S> {
    const SKEWED: bool = S::CACHED && !S::PACKED && size_of::<S::Element>() == 2;

    /// Has each pack of `values` written to the row at `output`.
    pub(super) fn last_pass(
        self,
        output: Global<S::Element>,
        values: impl Expression<S>,
        write: impl Fn(Slot, S::Pack<S::Real>),
    ) {
        let visit = |slot| write(slot, values.pack(slot));
        if S::HELD {
            // A spread pack has a load, and so a register, for each element.
            let most = if S::PACKED { MOST_TOGETHER } else { 2 };
            let count = S::SLOTS / S::SLOTS.div_ceil(most);
            const { assert!(S::SLOTS < 4 || S::SLOTS.is_multiple_of(2)) };
            let visit_group = |group| {
                self.write_together(count, |next| self.held_slot(group * count + next), values, &write)
            };
            return repeat(S::SLOTS / count, visit_group);
        }
        if !S::CACHED && !S::PACKED {
            return self.for_all(visit);
        }
        let head = (output.address() as usize).wrapping_neg() % PACK_BYTES / size_of::<S::Element>();
        // Worked out ahead, the shifts for every form of weight and bias would spill.
        let columns =
            |in_step| if in_step || self.loads_first { head as u32 } else { thread::opaque(head as u32) };
        let slot = |index, in_step| match Self::SKEWED {
            true => self.skewed_slot(index, Skew { columns: columns(in_step), in_step }),
            false => self.slot(index),
        };
        let last_needed = if S::PACKED { 0 } else { S::LANES * (1 + usize::from(Self::SKEWED)) - 1 };
        let mut index = 0;
        let mut take_whole = |together: usize, in_step: bool| {
            while slot(index + together - 1, in_step).has(last_needed) {
                self.write_together(
                    together,
                    |next| Slot { whole: true, ..slot(index + next, in_step) },
                    values,
                    &write,
                );
                index += together;
            }
        };
        if !Self::SKEWED {
            take_whole(MOST_TOGETHER, false);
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

    /// Writes the `nth` packs up to `count`, which is a constant.
    fn write_together(
        self,
        count: usize,
        nth: impl Fn(usize) -> Slot,
        values: impl Expression<S>,
        write: &impl Fn(Slot, S::Pack<S::Real>),
    ) {
        if !self.loads_first && (S::HELD || S::CACHED) {
            return repeat(count, |next| write(nth(next), values.pack(nth(next))));
        }
        let mut packs = <[S::Pack<S::Real>; MOST_TOGETHER]>::ZEROED;
        repeat(count, |next| packs[next] = values.pack(nth(next)));
        repeat(count, |next| write(nth(next), packs[next]));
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
