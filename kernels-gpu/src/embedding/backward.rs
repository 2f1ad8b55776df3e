//! Summing the rows of `dy` over each run of equal ids, once those are sorted.
//!
//! So that one frequent id does not leave a thread with all the work, the sorted entries form levels. Level 0
//! is the entries themselves. Each item of a higher level stands for a group of the level below, and holds the
//! sum of that group's leading items, if they continue a run that began before it. A run's total is then the
//! rest of its first group at each level, going up.

use super::sort::Sorted;
use super::thread_in_grid;
use crate::divisor::Divisor;
use crate::element::Float;
use crate::output::{Output, load_pack};
use crate::real::Real;
use crate::row::Rows;
use core::array::from_fn;
use core::ops::Range;
use warpsmith_simt::{Global, Plain};

const GROUP_LOG2: u32 = 5;
const ROWS_IN_FLIGHT: usize = 4;

/// Items in `level`, for `len` ids.
pub const fn items(len: usize, level: u32) -> usize {
    (len + (1 << (GROUP_LOG2 * level)) - 1) >> (GROUP_LOG2 * level)
}

/// The arguments of one launch, which makes a level or else the gradient. A thread sums one access of one item.
#[repr(C)]
pub struct Args {
    /// The ids.
    pub sorted: Sorted,
    /// Their number.
    pub len: usize,
    /// Each row's first entry, or null. With it the gradient's items are the table's rows, which are all written.
    pub starts: Global<usize>,
    /// Rows in the table.
    pub limit: usize,
    /// A row for each id.
    pub dy: Rows,
    /// Accesses in a row.
    pub accesses: Divisor,
    /// The dense rows of levels 1 and up, one level after another, in the type that the kernel computes in.
    pub levels: Global<u8>,
    /// The first row there of the level that is read, unless that is level 0.
    pub first_row: usize,
    /// The highest level.
    pub top: u32,
    /// The level to make, or 0 for the gradient.
    pub making: u32,
    /// Its rows.
    pub output: Output,
    /// Elements from one to the next.
    pub output_stride: usize,
}

impl Args {
    /// The entry from which `item` sums and the id, unless it has nothing to write.
    fn work_of(&self, item: usize) -> Option<(usize, usize)> {
        if !self.starts.is_null() {
            return (item < self.limit).then(|| (self.starts.offset(item).load_constant(), item));
        }
        let entry = Some(item << (GROUP_LOG2 * self.making)).filter(|&entry| entry < self.len)?;
        let ([id, _], [previous, _]) = (self.sorted.get(entry), self.sorted.get(entry.saturating_sub(1)));
        let continues = entry > 0 && previous == id;
        (id < self.limit && continues == (self.making > 0)).then_some((entry, id))
    }
}

/// Finds each row's first entry by bisection, or writes the number of entries where it has none.
pub(super) fn find_starts(args: &Args) {
    let (row, mut low, mut high, mut found) = (thread_in_grid(), 0, args.len, args.len);
    while low < high {
        let middle = (low + high) / 2;
        let [id, _] = args.sorted.get(middle);
        found = if id == row { middle } else { found };
        (low, high) = if id < row { (middle + 1, high) } else { (low, middle) };
    }
    args.starts.offset(row).store_if(row < args.limit, found);
}

pub(super) fn sum_runs<T: Float, const V: usize>(args: &Args) {
    let (item, access) = args.accesses.div_rem(thread_in_grid());
    let Some((entry, id)) = args.work_of(item) else { return };
    let (column, is_gradient) = (access * V, args.making == 0);

    let mut run = Run { args, id, total: [T::Real::ZERO; V] };
    let (mut level, mut first) = if is_gradient { (0, entry) } else { (args.making - 1, item << GROUP_LOG2) };
    let mut first_row = args.first_row;
    let mut has_more = entry < args.len;
    while has_more {
        let next_group = (first >> GROUP_LOG2) + 1;
        let rest = first..if level == args.top { args.len } else { next_group << GROUP_LOG2 };
        let goes_on = if level == 0 {
            let dy = args.dy.base.cast::<T>().offset(column);
            run.add(level, rest, |_, position| dy.offset(position * args.dy.stride))
        } else {
            let (sums, width) = (args.levels.cast::<T::Real>().offset(column), args.accesses.get() * V);
            let goes_on = run.add(level, rest, |item, _| sums.offset((first_row + item) * width));
            first_row += items(args.len, level);
            goes_on
        };
        has_more = goes_on && is_gradient && level != args.top;
        (level, first) = (level + 1, next_group);
    }
    let row = if is_gradient { id } else { item };
    args.output.store(row * args.output_stride + column, run.total);
}

/// Some columns of the sum of one id's rows.
struct Run<'a, R, const V: usize> {
    args: &'a Args,
    id: usize,
    total: [R; V],
}

impl<R: Real, const V: usize> Run<'_, R, V> {
    /// Adds the leading `items` of `level` that have this id, and says whether all do. `locate` finds an item's
    /// values, given the item and the position of its first entry.
    fn add<X: Float<Real = R>>(
        &mut self,
        level: u32,
        mut items: Range<usize>,
        locate: impl Fn(usize, usize) -> Global<X>,
    ) -> bool {
        loop {
            let entries: [_; ROWS_IN_FLIGHT] = from_fn(|i| {
                self.args.sorted.get(((items.start + i) << (GROUP_LOG2 * level)).min(self.args.len - 1))
            });
            let end = items.end.min(self::items(self.args.len, level));
            let belongs: [_; ROWS_IN_FLIGHT] =
                from_fn(|i| (items.start + i < end) & (entries[i][0] == self.id));
            let rows: [[X; V]; ROWS_IN_FLIGHT] = from_fn(|i| {
                if belongs[i] { load_pack(locate(items.start + i, entries[i][1])) } else { Plain::ZEROED }
            });
            for i in 0..ROWS_IN_FLIGHT {
                let values = X::widen(rows[i]);
                self.total = from_fn(|lane| self.total[lane] + values[lane]);
                items.start += usize::from(belongs[i]);
            }
            if !belongs[ROWS_IN_FLIGHT - 1] || items.is_empty() {
                return items.is_empty();
            }
        }
    }
}
