//! Summing the rows of `dy` over each run of equal ids, once those are sorted.
//!
//! So that one frequent id does not leave a thread with all the work, the sorted entries form levels. Level 0
//! is the entries themselves. Each item of a higher level stands for a group of the level below, and holds the
//! sum of that group's leading items, if they continue a run that began at least `LEAD` entries before it. A
//! run's total is then what comes before its first such group at each level, going up.
//!
//! An access is an aligned pack of the gradient's row. If rows are ragged, the first may start before the row, and `dy`'s
//! values are cut from the chunks that hold them.

use super::sort::{NOWHERE, Sorted};
use super::thread_in_grid;
use core::ops::Range;
use warpsmith_blocks::chunk;
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::element::Float;
use warpsmith_blocks::output::Output;
use warpsmith_blocks::real::{Real, select};
use warpsmith_blocks::row::Rows;
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::{Global, Plain, thread};

/// Threads in a block. They are few, because a block holds its registers until its longest run is summed.
pub const THREADS: u32 = 64;
/// Accesses in a row of the gradient that one thread sums.
pub const SLOTS: usize = 3;

const GROUP_LOG2: u32 = 5;
const GROUP: usize = 1 << GROUP_LOG2;
/// A run of up to this many entries has no items in the higher levels, wherever it lies.
pub const LEAD: usize = 12;

/// Blocks that a multiprocessor holds.
pub const fn blocks_per_sm(ragged: bool) -> u32 {
    if ragged { 8 } else { 12 }
}

/// Items in `level`, for `len` ids.
pub const fn items(len: usize, level: u32) -> usize {
    (len + (1 << (GROUP_LOG2 * level)) - 1) >> (GROUP_LOG2 * level)
}

/// The arguments of one launch, which makes a level or else the gradient.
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
    /// Elements in a row.
    pub width: usize,
    /// Where row 0 of the gradient starts in a pack, and how much later each next row does, in elements.
    pub skew: [u32; 2],
    /// The most accesses in a row.
    pub accesses: usize,
    /// Threads that share an item, and take its accesses in turn.
    pub threads: Divisor,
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
    /// How many entries on the row to prefetch is, or 0.
    pub ahead: usize,
}

pub(super) fn sum_runs<T: Float, const V: usize, const RAGGED: bool>(args: &Args) {
    let (item, member) = args.threads.div_rem(thread_in_grid(THREADS));
    let id_and_repeat = |entry, distance| args.sorted.id_and_repeat(entry, distance, args.len, args.limit);
    if args.making > 0 {
        if let Some((id, true)) = id_and_repeat(item << (GROUP_LOG2 * args.making), LEAD) {
            sum_group::<T, V, RAGGED>(args, item, id, member);
        }
        return;
    }
    let run = match args.starts.is_null() {
        true => id_and_repeat(item, 1).and_then(|(id, repeats)| (!repeats).then_some((item, id))),
        false => (item < args.limit).then(|| (args.starts.offset(item).load(), item)),
    };
    if let Some((start, id)) = run {
        sum_run::<T, V, RAGGED>(args, start, id, member);
    }
}

/// Makes an item of a level. Few have work and it is long, so a thread has several rows of one access in flight.
fn sum_group<T: Float, const V: usize, const RAGGED: bool>(
    args: &Args,
    item: usize,
    id: usize,
    mut access: usize,
) {
    let group = item * GROUP..(item + 1) * GROUP;
    while access < args.accesses {
        let mut sum = Sum::<T::Real, V, 1, RAGGED>::new(args, id, access);
        match args.making - 1 {
            0 if RAGGED => sum.add_entries::<T, 5>(group.clone()),
            0 => sum.add_entries::<T, 4>(group.clone()),
            level => sum.add_sums::<4>(level, args.first_row, group.clone()),
        };
        sum.store(item);
        access += args.threads.get();
    }
}

/// Makes a row of the gradient. Most runs are short, so a thread has several accesses of few rows in flight.
fn sum_run<T: Float, const V: usize, const RAGGED: bool>(
    args: &Args,
    start: usize,
    id: usize,
    access: usize,
) {
    let mut sum = Sum::<T::Real, V, SLOTS, RAGGED>::new(args, id, access);
    if start < args.len {
        sum.prefetch_output(id);
        let end_at =
            |level, item: usize| if level == args.top { args.len } else { item.next_multiple_of(GROUP) };
        let (mut level, mut first_row, mut end) = (0, 0, end_at(0, start + LEAD));
        let mut goes_on = sum.add_entries::<T, 2>(start..end);
        while goes_on && level < args.top {
            let first = end / GROUP;
            level += 1;
            end = end_at(level, first);
            goes_on = sum.add_sums::<1>(level, first_row, first..end);
            first_row += items(args.len, level);
        }
    }
    sum.store(id);
}

#[derive(Clone, Copy, PartialEq)]
enum Level {
    Entries,
    Sums(u32),
}

/// A thread's `N` accesses of the sum of one id's rows.
struct Sum<'a, R, const V: usize, const N: usize, const RAGGED: bool> {
    args: &'a Args,
    id: usize,
    first_access: usize,
    /// How long before the row its first access starts.
    before: usize,
    totals: [[R; V]; N],
}

impl<'a, R: Real + Float<Real = R>, const V: usize, const N: usize, const RAGGED: bool>
    Sum<'a, R, V, N, RAGGED>
{
    fn new(args: &'a Args, id: usize, first_access: usize) -> Self {
        let [first, step] = args.skew;
        let before = if RAGGED { first.wrapping_add(step.wrapping_mul(id as u32)) as usize % V } else { 0 };
        Self { args, id, first_access, before, totals: [[R::ZERO; V]; N] }
    }

    /// Whether the row reaches as far as `slot`.
    fn has(&self, slot: usize) -> bool {
        self.first_access + slot * self.args.threads.get() < self.args.accesses
    }

    /// The lanes of `slot` that are inside a ragged row.
    fn inside(&self, slot: usize) -> Range<i32> {
        let column =
            ((self.first_access + slot * self.args.threads.get()) * V) as isize - self.before as isize;
        (-column).max(0) as i32..(self.args.width as isize - column).clamp(0, V as isize) as i32
    }

    /// Reads `slot` of a row of `level` if that is `wanted`, or gives zeros, with no branch.
    fn load<X: Plain>(&self, wanted: bool, level: Level, at: Global<X>, slot: usize) -> [X; V] {
        if RAGGED && level == Level::Entries {
            let (Range { start, end }, size, at) =
                (self.inside(slot), size_of::<X>() as i32, chunk::locate(at.cast()));
            return chunk::cut(chunk::load_both(at, start * size..if wanted { end * size } else { 0 }), at.1)
                .cast();
        }
        let wanted = wanted & self.has(slot);
        match size_of::<[X; V]>() {
            32 => from_fn::<_, 2, _>(|i| at.cast::<[u32; 4]>().offset(i).load_if(wanted, [0; 4])).cast(),
            _ => at.cast().load_if(wanted, Plain::ZEROED),
        }
    }

    /// Where `slot` is in a row, counting from slot 0.
    fn in_row<X: Plain>(&self, slot_0: Global<X>, slot: usize) -> Global<X> {
        slot_0.offset(slot * self.args.threads.get() * V)
    }

    fn add_entries<T: Float<Real = R>, const ROWS: usize>(&mut self, entries: Range<usize>) -> bool {
        let Rows { base, stride } = self.args.dy;
        let dy = base.cast::<T>().offset((self.first_access * V).wrapping_sub(self.before)).settled();
        self.add::<T, ROWS>(Level::Entries, entries, |_, position| dy.offset(position.wrapping_mul(stride)))
    }

    fn add_sums<const ROWS: usize>(&mut self, level: u32, first_row: usize, items: Range<usize>) -> bool {
        let width = self.args.accesses * V;
        let sums = self.args.levels.cast::<R>().offset(first_row * width + self.first_access * V).settled();
        self.add::<R, ROWS>(Level::Sums(level), items, |item, _| sums.offset(item * width))
    }

    /// Adds the leading `items` of `level` that have this id, in order, and says whether all do. `locate` finds an
    /// item's values, given the item and the position of its first entry.
    fn add<X: Float<Real = R>, const ROWS: usize>(
        &mut self,
        level: Level,
        items: Range<usize>,
        locate: impl Fn(usize, usize) -> Global<X>,
    ) -> bool {
        let height = if let Level::Sums(height) = level { height } else { 0 };
        let (sorted, end) = (self.args.sorted, items.end.min(self::items(self.args.len, height)));
        let entries_from = |first: usize| -> [_; ROWS] {
            from_fn(|i| sorted.get_if(first + i < end, (first + i) << (GROUP_LOG2 * height)))
        };
        let (mut next, mut entries) = (items.start, entries_from(items.start));
        // Only the entries of a row of the gradient, which are nearly all the work.
        let prefetches = N > 1 && ROWS > 1;
        while entries[0][0] == self.id {
            let belongs: [_; ROWS] = from_fn(|i| entries[i][0] == self.id);
            let rows: [[[X; V]; N]; ROWS] = from_fn(|i| {
                let row = locate(next + i, entries[i][1]).settled();
                from_fn(|slot| self.load(belongs[i], level, self.in_row(row, slot), slot))
            });
            // The next entries arrive while the rows do.
            entries = entries_from(next + ROWS);
            let later: [_; ROWS] =
                from_fn(|i| if prefetches { self.later_position(belongs[i], next + i) } else { NOWHERE });
            for i in 0..ROWS {
                self.totals = from_fn(|slot| {
                    let values = X::widen(rows[i][slot]);
                    from_fn(|lane| self.totals[slot][lane] + values[lane])
                });
                next += usize::from(belongs[i]);
                if prefetches {
                    // Each thread prefetches as many adjacent accesses as it reads.
                    let at = locate(0, later[i]).offset(self.first_access * (N - 1) * V + self.before);
                    at.prefetch_if((later[i] != NOWHERE) & (self.first_access * N * V < self.args.width));
                }
            }
        }
        next == items.end
    }

    /// The position of the entry that is prefetched while `entry` is added, or [`NOWHERE`].
    fn later_position(&self, wanted: bool, entry: usize) -> usize {
        let later = entry + self.args.ahead;
        self.args.sorted.position_if(wanted & (self.args.ahead > 0) & (later < self.args.len), later)
    }

    /// The element of the output at which `slot` of `row` starts.
    fn output_index(&self, row: usize, slot: usize) -> usize {
        row * self.args.output_stride + (self.first_access + slot * self.args.threads.get()) * V
    }

    /// Accumulating would otherwise wait for memory once for each slot.
    fn prefetch_output(&self, row: usize) {
        let Output { base, element, accumulate } = self.args.output;
        if accumulate {
            let size = if element == R::TYPE { size_of::<R>() } else { size_of::<u16>() };
            // A thread's share is less than a line.
            let column = self.first_access * N * V;
            base.offset((row * self.args.output_stride + column) * size)
                .prefetch_if(column < self.args.width);
        }
    }

    fn store(&self, row: usize) {
        for slot in 0..N {
            // A level's rows have room for whole accesses.
            let is_ragged = RAGGED && N > 1;
            let index = self.output_index(row, slot).wrapping_sub(if is_ragged { self.before } else { 0 });
            if if is_ragged { self.inside(slot) == (0..V as i32) } else { self.has(slot) } {
                self.args.output.store(index, self.totals[slot]);
            } else if is_ragged {
                self.store_edge(index, slot);
            }
        }
    }

    fn store_edge(&self, index: usize, slot: usize) {
        let Range { start: mut lane, end } = self.inside(slot);
        while lane < end {
            let pick = |value, i| select(lane == i as i32, self.totals[slot][i], value);
            self.args
                .output
                .store(index.wrapping_add(lane as usize), [(1..V).fold(self.totals[slot][0], pick)]);
            lane = thread::opaque(lane as u32 + 1) as i32;
        }
    }
}
