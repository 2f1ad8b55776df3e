//! A thread's passes over its packs of a row.

use super::fragment::{Expression, Fragment};
use super::share::{Array, Share, Slot};
use super::team::Row;
use warpsmith_simt::compact::outlined_mut;
use warpsmith_simt::{Plain, thread};

/// The packs of a streamed row whose loads can overlap. A block is then enough to keep its multiprocessor busy.
const STREAMED_TOGETHER: usize = 4;

impl<S: Share> Row<'_, S> {
    /// Runs `visit` on each of the thread's packs that starts inside the row.
    #[inline]
    pub(super) fn for_each(self, mut visit: impl FnMut(Slot)) {
        self.for_all(|slot| {
            if slot.has(0) {
                visit(slot);
            }
        });
    }

    /// May also visit held packs that are outside the row. With no branches, the compiler overlaps the packs, and
    /// frees each one's registers as soon as it is used.
    #[inline]
    pub(super) fn for_all(self, mut visit: impl FnMut(Slot)) {
        self.visit_all(outlined_mut(&mut visit));
    }

    fn visit_all(self, mut visit: impl FnMut(Slot)) {
        if S::HELD {
            return (0..S::SLOTS).for_each(|index| visit(self.held_slot(index)));
        }
        // Whole packs need no predicates.
        let mut index = 0;
        while S::PACKED && !S::CACHED && self.slot(index + STREAMED_TOGETHER - 1).has(0) {
            (0..STREAMED_TOGETHER).for_each(|next| visit(Slot { whole: true, ..self.slot(index + next) }));
            index += STREAMED_TOGETHER;
        }
        while self.slot(index).has(if S::PACKED { 0 } else { S::LANES - 1 }) {
            visit(Slot { whole: true, ..self.slot(index) });
            index += 1;
        }
        if !S::PACKED && self.slot(index).has(0) {
            visit(self.slot(index));
        }
    }

    /// `pack` of each held slot. Those outside the row are unspecified, or zeros.
    #[inline]
    pub(super) fn held<X: Plain>(self, mut pack: impl FnMut(Slot) -> X) -> S::Held<X> {
        if S::HELD { self.each_held(outlined_mut(&mut pack)) } else { Plain::ZEROED }
    }

    fn each_held<X: Plain>(self, mut pack: impl FnMut(Slot) -> X) -> S::Held<X> {
        // Without these branches ptxas starts on the first elements of a wide, spread row before it has loaded the rest.
        Array::from_fn(|index| match self.held_slot(index) {
            slot if S::PACKED || !S::CLUSTERED => pack(slot),
            slot if slot.has(S::LANES - 1) => pack(Slot { whole: true, ..slot }),
            slot if slot.has(0) => pack(slot),
            _ => X::ZEROED,
        })
    }

    pub(super) fn held_slot(self, index: usize) -> Slot {
        Slot { whole: index < self.whole_slots, ..self.slot(index) }
    }

    /// Works `values` out now and holds them, so that later passes do not repeat the work. For a row that is
    /// not in registers, they do.
    #[inline]
    pub fn hold<E: Expression<S>>(self, values: E) -> Fragment<S, impl Expression<S> + use<S, E>> {
        let held = self.held(|slot| values.pack(slot));
        Fragment::new(move |slot| if S::HELD { held[slot.index] } else { values.pack(slot) })
    }

    /// The flags of all held packs in one word, from `of_pack`, which gives a bit for each element.
    #[inline]
    pub fn flags(self, of_pack: impl Fn(Slot) -> u32) -> u32 {
        const { assert!(S::SLOTS * S::LANES <= u32::BITS as usize) };
        let (mut flags, mut index) = (0, 0);
        while index < S::SLOTS && self.slot(index).has(0) {
            flags |= of_pack(self.slot(index)) << (index * S::LANES);
            // Unrolled, the work on a long share would overlap, and take the row's registers.
            index = if S::SLOTS > 2 { thread::opaque(index as u32 + 1) as usize } else { index + 1 };
        }
        flags
    }

    /// `value(column)` in each column.
    #[inline]
    pub fn by_column<F: Fn(usize) -> S::Real + Copy>(
        self,
        value: F,
    ) -> Fragment<S, impl Expression<S> + use<S, F>> {
        Fragment::new(move |slot: Slot| Array::from_fn(|lane| value(slot.column(lane))))
    }

    /// `value(column, inside)` in each column, where that is the same throughout an aligned pack.
    #[inline]
    pub fn by_pack<F: Fn(usize, bool) -> S::Real + Copy>(
        self,
        value: F,
    ) -> Fragment<S, impl Expression<S> + use<S, F>> {
        Fragment::new(move |slot: Slot| {
            let at = |lane| value(slot.column(lane), slot.has(lane));
            let first = at(0);
            Array::from_fn(|lane| if S::PACKED || lane == 0 { first } else { at(lane) })
        })
    }
}
