//! The operands of row kernels, and reading and writing them.

use super::fragment::{Expression, Fragment};
use super::share::{Array, Share, Slot};
use super::team::Row;
use crate::element::Float;
use crate::real::Real;
use warpsmith_simt::{Global, Plain};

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
pub struct RowsMut {
    /// Where they are.
    pub rows: Rows,
    /// Whether results are added to their contents.
    pub accumulate: bool,
}

/// A dense vector of weights, or of their gradients.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Parameter {
    /// Null if the operand is absent.
    pub base: Global<u8>,
    /// Whether it holds the type that the kernel computes in, rather than the element type.
    pub wide: bool,
}

impl Rows {
    /// An operand that is absent.
    pub const ABSENT: Self = Self { base: Global::NULL, stride: 0 };

    fn at<T: Plain>(self, index: usize) -> Global<T> {
        self.base.cast::<T>().offset(index * self.stride)
    }
}

impl Parameter {
    /// Whether it holds `T::Real` and that is not `T`.
    pub fn is_wider_than<T: Float>(self) -> bool {
        size_of::<T::Real>() > size_of::<T>() && self.wide
    }

    /// One element, or `absent`.
    pub fn get<T: Float>(self, index: usize, absent: T::Real) -> T::Real {
        if self.base.is_null() {
            absent
        } else if self.is_wider_than::<T>() {
            self.base.cast().offset(index).load_constant()
        } else {
            T::widen([self.base.cast().offset(index).load_constant()])[0]
        }
    }

    /// Its values as a row, or `absent` in each column. They are read where they are used, from the cache.
    pub fn or<S: Share>(self, absent: S::Real) -> Fragment<S, impl Expression<S>> {
        Fragment::new(move |slot| {
            if self.base.is_null() {
                Array::from_fn(|_| absent)
            } else if self.is_wider_than::<S::Element>() {
                S::load::<S::Real, true>(self.base.cast(), slot)
            } else {
                S::widen(S::load::<S::Element, true>(self.base.cast(), slot))
            }
        })
    }
}

impl<S: Share> Row<'_, S> {
    /// This row of `rows`.
    pub fn load(self, rows: Rows) -> Fragment<S, impl Expression<S> + use<S>> {
        let values = self.gather(rows, self.index, true);
        if self.ahead > 0 && !S::STREAMED {
            let next = rows.at::<S::Element>(self.index + self.ahead);
            self.for_each(|slot| next.offset(self.prefetched_column(slot)).prefetch());
        }
        values
    }

    /// This row of `rows`, or zeros if the operand is absent.
    pub fn load_optional(self, rows: Rows) -> Fragment<S, impl Expression<S> + use<S>> {
        self.gather(rows, self.index, !rows.base.is_null())
    }

    /// Row `index` of `rows` if `present`, or zeros.
    pub fn gather(self, rows: Rows, index: usize, present: bool) -> Fragment<S, impl Expression<S> + use<S>> {
        let start = rows.at::<S::Element>(index);
        let read = move |slot: Slot| {
            S::load::<_, false>(start, Slot { room: if present { slot.room } else { 0 }, ..slot })
        };
        // Nothing is widened until all loads are on their way.
        let held: S::Held<_> = Array::from_fn(|index| read(self.slot(index)));
        Fragment::new(move |slot| S::widen(if S::STREAMED { read(slot) } else { held[slot.index] }))
    }

    /// Writes this row of `to`.
    pub fn store(self, to: RowsMut, values: impl Expression<S>) {
        self.for_each(|slot| self.store_pack(to, slot, values.pack(slot)));
    }

    /// Writes two outputs, either of which may be absent, in one pass: each may overwrite an input that the
    /// other is made from.
    pub fn store_both(self, first: (RowsMut, impl Expression<S>), second: (RowsMut, impl Expression<S>)) {
        self.for_each(|slot| {
            for (to, values) in [(first.0, first.1.pack(slot)), (second.0, second.1.pack(slot))] {
                if !to.rows.base.is_null() {
                    self.store_pack(to, slot, values);
                }
            }
        });
    }

    /// This row's element of a vector with one for each row, or 0 if that is absent.
    pub fn load_scalar(self, vector: Global<S::Real>) -> S::Real {
        if vector.is_null() || !self.exists() {
            return S::Real::ZERO;
        }
        if self.ahead > 0 {
            vector.offset(self.index + self.ahead).prefetch();
        }
        vector.offset(self.index).load_constant()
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

    fn store_pack(self, to: RowsMut, slot: Slot, mut values: S::Pack<S::Real>) {
        let start = to.rows.at::<S::Element>(self.index);
        if to.accumulate {
            let old = S::widen(S::load::<_, false>(start, slot));
            values = Array::from_fn(|lane| old[lane] + values[lane]);
        }
        S::store(start, slot, S::round(values));
    }

    /// A column for this thread to prefetch, such that a warp covers all of its packs in `slot`.
    fn prefetched_column(self, slot: Slot) -> usize {
        let lane = (self.team.member & (slot.spacing - 1)) as usize;
        if S::PACKED { slot.column } else { (slot.column + lane * (S::LANES - 1)).min(self.width() - 1) }
    }
}
