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
    /// Null if the operand is absent.
    pub base: Global<u8>,
    /// Whether it holds the type that the kernel computes in, rather than the element type.
    pub wide: bool,
}

impl Rows {
    /// An operand that is absent.
    pub const ABSENT: Self = Self { base: Global::NULL, stride: 0 };

    /// Whether the operand is there.
    pub fn is_present(self) -> bool {
        !self.base.is_null()
    }

    fn at<T: Plain>(self, index: usize) -> Global<T> {
        self.base.cast::<T>().offset(index * self.stride).settled()
    }
}

impl Parameter {
    /// Whether it holds `T::Real` and that is not `T`.
    pub fn is_wider_than<T: Float>(self) -> bool {
        size_of::<T::Real>() > size_of::<T>() && self.wide
    }

    /// Whether it is present with `T`, and whether with `T::Real`.
    fn forms<T: Float>(self) -> (bool, bool) {
        (!self.base.is_null() && !self.is_wider_than::<T>(), self.is_wider_than::<T>())
    }

    /// One element if `wanted`, or `absent`, which `T` holds exactly.
    pub fn get<T: Float>(self, index: usize, wanted: bool, absent: T::Real) -> T::Real {
        let (narrow, wide) = self.forms::<T>();
        let stored = self.base.cast().offset(index).load_constant_if(wanted & narrow, T::round([absent])[0]);
        let [value] = T::widen([stored]);
        if wide { self.base.cast().offset(index).load_constant_if(wanted, value) } else { value }
    }

    /// Its values as a row, or `absent` in each column. They are read where they are used, from the cache.
    pub fn or<S: Share>(self, absent: S::Real) -> Fragment<S, impl Expression<S>> {
        let (narrow, wide) = self.forms::<S::Element>();
        Fragment::new(move |slot: Slot| {
            let absent = S::round::<S::Element>(Array::from_fn(|_| absent));
            let values = S::widen(S::load_over::<_, true>(absent, self.base.cast(), slot.only_if(narrow)));
            if wide { S::load_over::<_, true>(values, self.base.cast(), slot) } else { values }
        })
    }
}

impl<S: Share> Row<'_, S> {
    /// This row of `rows`.
    pub fn load(self, rows: Rows) -> Fragment<S, impl Expression<S> + use<S>> {
        self.load_if(rows, true)
    }

    /// This row of `rows`, or zeros if the operand is absent.
    pub fn load_optional(self, rows: Rows) -> Fragment<S, impl Expression<S> + use<S>> {
        self.load_if(rows, rows.is_present())
    }

    fn load_if(self, rows: Rows, present: bool) -> Fragment<S, impl Expression<S> + use<S>> {
        let values = self.gather(rows, present.then_some(self.index));
        if present && self.ahead > 0 && !S::STREAMED {
            let next = rows.at::<S::Element>(self.index + self.ahead);
            self.for_each(|slot| next.offset(self.prefetched_column(slot)).prefetch());
        }
        values
    }

    /// Row `index` of `rows`, or zeros for none.
    pub fn gather(self, rows: Rows, index: Option<usize>) -> Fragment<S, impl Expression<S> + use<S>> {
        let (start, present) = (rows.at::<S::Element>(index.unwrap_or(0)), index.is_some());
        let read = move |slot: Slot| S::load(start, slot.only_if(present));
        // Nothing is widened until all loads are on their way.
        let held: S::Held<_> = Array::from_fn(|index| read(self.slot(index)));
        Fragment::new(move |slot| S::widen(if S::STREAMED { read(slot) } else { held[slot.index] }))
    }

    /// Writes this row of `to`, if that is present.
    pub fn store(self, to: impl Into<GradientRows>, values: impl Expression<S>) {
        let write = self.writer(to.into());
        self.for_all(|slot| write(slot, values.pack(slot)));
    }

    /// Writes two outputs in one pass, so that each may overwrite an input that the other is made from.
    pub fn store_both<T: Into<GradientRows>>(
        self,
        first: (T, impl Expression<S>),
        second: (T, impl Expression<S>),
    ) {
        let (write_first, write_second) = (self.writer(first.0.into()), self.writer(second.0.into()));
        self.for_all(|slot| {
            let packs = (first.1.pack(slot), second.1.pack(slot));
            write_first(slot, packs.0);
            write_second(slot, packs.1);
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

    fn writer(self, to: GradientRows) -> impl Fn(Slot, S::Pack<S::Real>) {
        let start = to.rows.at::<S::Element>(self.index);
        move |slot, mut values| {
            if to.accumulate {
                let old = S::widen(S::load(start, slot));
                values = Array::from_fn(|lane| old[lane] + values[lane]);
            }
            S::store(start, slot.only_if(to.rows.is_present()), S::round(values));
        }
    }

    /// A column for this thread to prefetch, such that a warp covers all of its packs in `slot`.
    fn prefetched_column(self, slot: Slot) -> usize {
        let lane = (self.team.member & (slot.spacing - 1)) as usize;
        if S::PACKED { slot.column } else { (slot.column + lane * (S::LANES - 1)).min(self.width() - 1) }
    }
}
