//! The operands of row kernels, and reading and writing them.

use super::cache::Cached;
use super::fragment::{Expression, Fragment, outlined};
use super::share::{Array, Share, Slot};
use super::team::Row;
use super::window::Window;
use crate::chunk::{self, Chunk};
use crate::element::{Float, PACK_BYTES};
use crate::real::Real;
use warpsmith_simt::async_copy::LINE_BYTES;
use warpsmith_simt::compact::{Each, repeat};
use warpsmith_simt::{Global, Plain, thread};

/// Rows to read. Each row's elements are adjacent.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Rows {
    /// Null if the operand is absent.
    pub base: Global<u8>,
    /// Elements from one row to the next.
    pub stride: usize,
}

/// Rows to write.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RowsMut(pub Rows);

/// Rows of a gradient, to write or to add to.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct GradientRows {
    /// Where they are.
    pub rows: Rows,
    /// Whether results are added to their contents.
    pub accumulate: bool,
}

impl From<RowsMut> for GradientRows {
    fn from(RowsMut(rows): RowsMut) -> Self {
        Self { rows, accumulate: false }
    }
}

/// A dense vector of weights, or of their gradients.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Parameter {
    /// Its first element.
    pub base: Global<u8>,
    /// What it holds.
    pub form: Form,
}

/// What a [`Parameter`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Form {
    /// Nothing.
    Absent,
    /// The element type.
    Narrow,
    /// f32, beside 16-bit elements.
    Wide,
}

warpsmith_simt::host_only! {
    impl Rows {
        /// An operand that is absent.
        pub const ABSENT: Self = Self { base: Global::NULL, stride: 0 };
    }

    impl Parameter {
        /// A vector that is absent.
        pub const ABSENT: Self = Self { base: Global::NULL, form: Form::Absent };
    }
}

impl Rows {
    /// Whether the operand is there.
    pub fn is_present(self) -> bool {
        !self.base.is_null()
    }

    /// The same rows of `T`, from `column` on.
    pub fn skip<T: Plain>(self, column: usize) -> Self {
        let base = if self.is_present() { self.base.cast::<T>().offset(column).cast() } else { self.base };
        Self { base, ..self }
    }

    pub(super) fn at<T: Plain>(self, index: usize) -> Global<T> {
        self.base.cast::<T>().offset(index.wrapping_mul(self.stride)).settled()
    }
}

impl Parameter {
    /// Whether it holds `T::Real` and that is not `T`.
    pub fn is_wider_than<T: Float>(self) -> bool {
        size_of::<T::Real>() > size_of::<T>() && self.form == Form::Wide
    }

    /// Its elements from `index` on.
    pub fn skip<T: Float>(self, index: usize) -> Self {
        let size = if self.is_wider_than::<T>() { size_of::<T::Real>() } else { size_of::<T>() };
        Self { base: self.base.offset(index * size).settled(), ..self }
    }

    /// Has the first block ask L2 for the start of its `len` elements, a line for each thread.
    pub fn prefetch<T: Float>(self, len: usize) {
        let size = if self.is_wider_than::<T>() { size_of::<T::Real>() } else { size_of::<T>() };
        let byte = (thread::thread_idx_x() * LINE_BYTES) as usize;
        let is_wanted = (thread::block_idx_x() == 0) & (self.form != Form::Absent) & (byte < len * size);
        self.base.offset(byte).prefetch_if(is_wanted);
    }

    /// One element if `wanted`, or `absent`, which `T` holds exactly.
    pub fn get<T: Float>(self, index: usize, wanted: bool, absent: T::Real) -> T::Real {
        // With no branch, nothing waits for the load until the value is used.
        let (is_narrow, is_wide) = (self.form == Form::Narrow, self.is_wider_than::<T>());
        let narrow = self.base.cast().offset(index).load_if(wanted & is_narrow, T::round([absent])[0]);
        if size_of::<T>() == size_of::<T::Real>() {
            return T::widen([narrow])[0];
        }
        let wide = self.base.cast().offset(index).load_if(wanted & is_wide, absent);
        core::hint::select_unpredictable(is_wide, wide, T::widen([narrow])[0])
    }

    /// Its values as a row, or `absent` in each column. They are read where they are used, from the cache.
    #[inline]
    pub fn or<S: Share>(self, absent: S::Real) -> Fragment<S, impl Expression<S>> {
        Fragment::new(move |slot: Slot| {
            // Reading the first pack in place of one outside the row is cheaper than not reading.
            let first = Slot { column: if slot.has(0) { slot.column } else { 0 }, whole: true, ..slot };
            let slot = Slot { streams: false, ..if S::PACKED { first } else { slot } };
            if self.form == Form::Absent {
                Array::from_fn(|_| absent)
            } else if self.is_wider_than::<S::Element>() {
                S::load_aligned(self.base.cast(), slot)
            } else {
                S::widen(slot, S::load_aligned::<S::Element>(self.base.cast(), slot))
            }
        })
    }
}

impl<S: Share> Row<'_, S> {
    /// This row of `rows`.
    #[inline]
    pub fn load(self, rows: Rows) -> Fragment<S, impl Expression<S> + use<S>> {
        self.load_if(rows, true)
    }

    /// This row of `rows`, or zeros if the operand is absent.
    #[inline]
    pub fn load_optional(self, rows: Rows) -> Fragment<S, impl Expression<S> + use<S>> {
        self.load_if(rows, rows.is_present())
    }

    fn load_if(self, rows: Rows, present: bool) -> Fragment<S, impl Expression<S> + use<S>> {
        let values = self.read(rows, self.index, present);
        if S::HELD {
            let (index, exists) = self.ahead();
            self.prefetch(rows, (index, exists & present));
        }
        values
    }

    /// Starts moving row `index` of `rows` into the L2 cache, if it is `wanted`, and rows are held or cached.
    pub fn prefetch(self, rows: Rows, (index, wanted): (usize, bool)) {
        // One prefetch fetches a whole line, so a thread covers its share of a held row with one.
        const { assert!(S::SLOTS * PACK_BYTES <= LINE_BYTES as usize) };
        let step = if S::HELD { (S::SLOTS * PACK_BYTES) as u32 } else { LINE_BYTES };
        let start = rows.at::<S::Element>(index).cast::<u8>();
        let end = (self.width() * size_of::<S::Element>()) as u32;
        let mut offset = self.team.member * step;
        if S::HELD {
            start.offset(offset as usize).prefetch_if(wanted & (offset < end));
        }
        while S::CACHED && wanted && offset < end {
            start.offset(offset as usize).prefetch_if(true);
            offset += self.team.members * step;
        }
    }

    /// Row `index` of `rows`, or zeros for none. A kernel that caches its row takes only that.
    #[inline]
    pub fn gather(self, rows: Rows, index: Option<usize>) -> Fragment<S, impl Expression<S> + use<S>> {
        self.read(rows, index.unwrap_or(0), index.is_some())
    }

    fn read(self, rows: Rows, index: usize, present: bool) -> Fragment<S, impl Expression<S> + use<S>> {
        let start = rows.at::<S::Element>(index);
        let read = move |slot: Slot| S::load(start, slot.only_if(present));
        // Nothing is widened until all loads are on their way.
        let held = if S::RAGGED { self.read_ragged(start, present) } else { self.held(read) };
        let cached = S::CACHED.then(|| Cached::load(self, rows));
        Fragment::new(move |slot: Slot| {
            S::widen(
                slot,
                if S::HELD {
                    held[slot.index]
                } else {
                    cached.map_or_else(|| read(slot), |row| row.pack(slot))
                },
            )
        })
    }

    /// Each pack is cut from two chunks. Its neighbour needs one of those too, and finds it in the L1 cache.
    fn read_ragged(self, start: Global<S::Element>, present: bool) -> S::Held<S::Pack<S::Element>> {
        let (chunks, shift) = chunk::locate(start.cast());
        let loaded: S::Held<[Chunk; 2]> = Array::from_fn(|index| {
            let slot = self.slot(index).only_if(present);
            let len = match S::is_whole_if_inside(slot) {
                true => i32::from(slot.has(0)) * PACK_BYTES as i32,
                false => slot.room * size_of::<S::Element>() as i32,
            };
            chunk::load_both((chunks.cast::<S::Element>().offset(slot.column).cast(), shift), 0..len)
        });
        self.held(|slot| chunk::cut(loaded[slot.index], shift).cast())
    }

    /// Writes this row of `to`. All teams of a warp do so together.
    #[inline]
    pub fn store(self, to: impl Into<GradientRows>, values: impl Expression<S>) {
        self.store_values(to.into(), outlined!(values));
    }

    fn store_values(self, to: GradientRows, values: impl Expression<S>) {
        if S::RAGGED {
            return self.store_ragged(to, values);
        }
        let store = |row: Self, accumulate| {
            let write = row.writer(GradientRows { accumulate, ..to }, false);
            row.last_pass(to.rows.at(row.index), values, write);
        };
        // The usual case has no branch for each pack, and only its last spread pack has a predicate for each element.
        let whole_slots = if S::HELD && S::CLUSTERED && !S::PACKED { S::SLOTS - 1 } else { 0 };
        if !to.accumulate && (whole_slots == 0 || self.slot(whole_slots - 1).has(S::LANES - 1)) {
            store(self.with_whole(whole_slots), false);
        } else {
            store(self, whole_slots == 0 || to.accumulate);
        }
    }

    fn store_ragged(self, to: GradientRows, values: impl Expression<S>) {
        let window = Window::new(self.team.outgoing_area(), self, to.rows);
        let start = to.rows.at::<S::Element>(self.index);
        self.for_all(|slot| {
            let mut values = values.pack(slot);
            if to.accumulate {
                let at = chunk::locate(start.offset(slot.column).cast());
                let both = chunk::load_both(at, 0..slot.room * size_of::<S::Element>() as i32);
                let old = S::widen::<S::Element>(slot, chunk::cut(both, at.1).cast());
                values = Array::from_fn(|lane| old[lane] + values[lane]);
            }
            window.put(slot, S::round(values));
        });
        window.flush();
    }

    /// Writes those of two outputs that are present, in one pass: each may overwrite an input of the other.
    #[inline]
    pub fn store_both<T: Into<GradientRows>>(
        self,
        first: (T, impl Expression<S>),
        second: (T, impl Expression<S>),
    ) {
        self.store_pair([first.0.into(), second.0.into()], outlined!(first.1), outlined!(second.1));
    }

    fn store_pair(self, to: [GradientRows; 2], first: impl Expression<S>, second: impl Expression<S>) {
        if S::RAGGED {
            // The inputs are in registers by now.
            if to[0].rows.is_present() {
                self.store_ragged(to[0], first);
            }
            if to[1].rows.is_present() {
                self.store_ragged(to[1], second);
            }
            return;
        }
        let store = |accumulates: bool| {
            let writer = |to: GradientRows| {
                self.writer(GradientRows { accumulate: accumulates && to.accumulate, ..to }, true)
            };
            let write = [writer(to[0]), writer(to[1])];
            self.for_all(|slot| {
                let packs = [first.pack(slot), second.pack(slot)];
                repeat(2, |i| write[i](slot, packs[i]));
            });
        };
        if !S::HELD || to[0].accumulate || to[1].accumulate { store(true) } else { store(false) }
    }

    /// The same for any outputs, of which `packs` gives a pack each. Which are `None` is a constant.
    #[inline]
    pub(crate) fn store_all<const N: usize>(
        self,
        to: [Option<RowsMut>; N],
        packs: impl Fn(Slot) -> [S::Pack<S::Real>; N],
    ) {
        if S::RAGGED {
            let store = |i: usize, to: RowsMut| self.store(to, Fragment::new(|slot| packs(slot)[i]));
            return (0..N).for_each(|i| to[i].iter().for_each(|&to| store(i, to)));
        }
        let writers = to.each(|to| to.map(|to| self.writer(to.into(), false)));
        self.for_all(|slot| {
            let packs = packs(slot);
            (0..N).for_each(|i| writers[i].iter().for_each(|write| write(slot, packs[i])));
        });
    }

    /// This row's element of a vector with one for each row, or 0 if that is absent.
    pub fn load_scalar(self, vector: Global<S::Real>) -> S::Real {
        let present = !vector.is_null() & self.exists();
        vector.offset(self.index).load_if(present, S::Real::ZERO)
    }

    /// Writes this row's element of a vector with one for each row, if that is present.
    pub fn store_scalar<X: Plain>(self, vector: Global<X>, value: X) {
        if self.is_leader() && !vector.is_null() {
            vector.offset(self.index).store(value);
        }
    }

    /// Whether this is the one thread that acts for the row.
    pub fn is_leader(self) -> bool {
        self.team.member == 0 && self.exists()
    }

    fn writer(self, to: GradientRows, optional: bool) -> impl Fn(Slot, S::Pack<S::Real>) {
        let start = to.rows.at::<S::Element>(self.index);
        move |slot, mut values| {
            if to.accumulate {
                let old = S::widen(slot, S::load(start, slot));
                values = Array::from_fn(|lane| old[lane] + values[lane]);
            }
            S::store(
                start,
                if optional { slot.only_if(to.rows.is_present()) } else { slot },
                S::round(values),
            );
        }
    }
}
