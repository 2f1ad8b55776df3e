//! A stable radix sort of ids, which brings the positions of equal ids together, in ascending order.
//!
//! Each pass takes one digit, from the lowest up. Every block counts the digits in its chunk of the ids, and in
//! a second launch works out from all the counts where its own ids go. It sorts them a tile at a time in shared
//! memory, so that they leave in runs. Each warp has one span of a tile, in strips of an id for each lane.

use super::{THREADS, thread_in_grid};
use core::sync::atomic::Ordering;
use warpsmith_blocks::ids::Ids;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::warp::{self, WARP_SIZE, lane_id_x};
use warpsmith_simt::{Global, Shared, thread};

/// Bits in a digit. Two digits cover nearly every vocabulary.
pub const DIGIT_BITS: u32 = 9;
/// A digit's values. A block has a thread for each.
pub const DIGITS: u32 = 1 << DIGIT_BITS;
/// Ids in a tile.
const TILE: usize = DIGITS as usize * SLOTS;
/// A block's shared memory: a tile, for each digit a counter for each warp and a shift, and a total for each warp.
pub const SHARED_BYTES: u32 = TILE as u32 * 16 + DIGITS * (WARPS * 2 + 8) + WARPS * 8;

/// A position that no entry has.
pub(super) const NOWHERE: usize = usize::MAX;

/// Strips in a span.
const SLOTS: usize = 6;
const WARPS: u32 = DIGITS / WARP_SIZE;
const COUNTS_IN_FLIGHT: usize = 48;
/// The most ids in a chunk. The counts in flight then add up in 32 bits.
pub const LONGEST_CHUNK: usize = (u32::MAX as usize + 1) / COUNTS_IN_FLIGHT.next_power_of_two();

/// Entries of an id and its position. Ids that are out of range stand as the limit, and so sort last.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Sorted(pub Global<[usize; 2]>);

warpsmith_simt::host_only! {
    impl Sorted {
        /// No entries.
        pub const ABSENT: Self = Self(Global::NULL);
    }
}

impl Sorted {
    /// The entry if `condition` holds, or else one whose id no entry has.
    pub(super) fn get_if(self, condition: bool, index: usize) -> [usize; 2] {
        self.0.offset(index).load_if(condition, [usize::MAX, 0])
    }

    /// The entry's position alone, if `condition` holds, or else [`NOWHERE`].
    pub(super) fn position_if(self, condition: bool, index: usize) -> usize {
        self.0.offset(index).settled().cast().offset(1).load_if(condition, NOWHERE)
    }

    /// The id at `index`, if that is below `len` and the id below `limit`, and whether the entry `distance` before
    /// has it too.
    pub(super) fn id_and_repeat(
        self,
        index: usize,
        distance: usize,
        len: usize,
        limit: usize,
    ) -> Option<(usize, bool)> {
        let [id, _] = self.get_if(index < len, index);
        let [earlier, _] = self.get_if((distance..len).contains(&index), index.saturating_sub(distance));
        (id < limit).then_some((id, earlier == id))
    }
}

/// The two launches of a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Step {
    Count,
    Place,
}

/// The arguments of both, in which a block takes one chunk, and of finding the starts.
#[repr(C)]
pub struct Args {
    /// What the first pass reads.
    pub ids: Ids,
    /// What the other launches read.
    pub from: Sorted,
    /// What the pass writes.
    pub to: Sorted,
    /// How often each digit occurs in each chunk.
    pub counts: Global<u32>,
    /// For each id below the limit, its first entry, or the number of ids if it has none. Null if unwanted.
    pub starts: Global<usize>,
    /// The number of ids.
    pub len: usize,
    /// Ids in a chunk.
    pub chunk_len: usize,
    /// The digit's lowest bit.
    pub shift: u32,
}

pub(super) fn pass(args: &Args, step: Step) {
    match step {
        Step::Count => count(args),
        Step::Place => place_all(args),
    }
}

fn count(args: &Args) {
    let counter = |digit| Shared::<u32>::base().offset(digit);
    counter(thread::thread_idx_x()).store(0);
    thread::sync_threads();
    for_each_tile(args, args.from.0.is_null(), |_, digits, _| {
        for &digit in &digits {
            if digit < DIGITS {
                counter(digit).fetch_add(1, Ordering::Relaxed);
            }
        }
    });
    thread::sync_threads();
    args.counts.offset(thread_in_grid(DIGITS)).store(counter(thread::thread_idx_x()).load());
    if args.from.0.is_null() && !args.starts.is_null() {
        clear_starts(args);
    }
}

fn place_all(args: &Args) {
    let (own_digit, own_warp) = (thread::thread_idx_x(), thread::thread_idx_x() / WARP_SIZE);
    // This chunk's ids go after all smaller digits, and after the same digit in earlier chunks.
    let [in_earlier_chunks, in_all] = tally(args);
    let mut next = in_earlier_chunks + sum_of_earlier_threads(in_all);
    for_each_tile(args, false, |entries, digits, len| {
        (0..WARPS).for_each(|warp| counter(warp, own_digit).store(0));
        thread::sync_threads();
        let ranks = digits.each(|digit| rank_in_span(own_warp, digit));
        thread::sync_threads();

        let counts: [_; WARPS as usize] = from_fn(|warp| counter(warp as u32, own_digit).load());
        let count = usize::from(counts.iter().sum::<u16>());
        let mut start = sum_of_earlier_threads(count);
        shift(own_digit).store(next.wrapping_sub(start));
        next += count;
        for warp in 0..WARPS {
            counter(warp, own_digit).store(start as u16);
            start += usize::from(counts[warp as usize]);
        }
        thread::sync_threads();

        for slot in 0..SLOTS {
            if digits[slot] < DIGITS {
                staged(u32::from(counter(own_warp, digits[slot]).load()) + ranks[slot]).store(entries[slot]);
            }
        }
        thread::sync_threads();
        for slot in 0..SLOTS as u32 {
            let index = slot * DIGITS + thread::thread_idx_x();
            if index < len {
                let entry = staged(index).load();
                args.to
                    .0
                    .offset(shift(args.digit(entry[0])).load().wrapping_add(index as usize))
                    .store(entry);
            }
        }
    });
}

impl Args {
    fn digit(&self, id: usize) -> u32 {
        (id >> self.shift) as u32 % DIGITS
    }
}

/// How many entries of its `warp`'s span have this lane's `digit` before it. It counts the strip.
fn rank_in_span(warp: u32, digit: u32) -> u32 {
    let (peers, counter) = (warp::lanes_with::<{ DIGIT_BITS + 1 }>(digit), counter(warp, digit % DIGITS));
    let (before, rank) = (u32::from(counter.load()), (peers & ((1 << lane_id_x()) - 1)).count_ones());
    warp::sync_warp();
    if digit < DIGITS && rank == 0 {
        counter.store((before + peers.count_ones()) as u16);
    }
    warp::sync_warp();
    before + rank
}

/// Shows `visit` this thread's entries in each tile, their digits or [`DIGITS`] past the last, and the tile's length.
fn for_each_tile(args: &Args, report: bool, mut visit: impl FnMut([[usize; 2]; SLOTS], [u32; SLOTS], u32)) {
    let mut first = thread::block_idx_x() as usize * args.chunk_len;
    let end = args.len.min(first + args.chunk_len);
    let strip = |slot: usize| thread::thread_idx_x() / WARP_SIZE * SLOTS as u32 + slot as u32;
    let index = |first: usize, slot: usize| first + (strip(slot) * WARP_SIZE + lane_id_x()) as usize;
    let load = |first: usize| match from_fn(|slot| index(first, slot)) {
        _ if first >= end => [[0; 2]; SLOTS],
        indices if args.from.0.is_null() => {
            let ids = args.ids.read_all(indices.each(|index| index.min(end - 1)));
            from_fn(|slot| [ids[slot] as usize, indices[slot]])
        }
        indices => indices.each(|index| args.from.get_if(index < end, index)),
    };
    let mut loaded = load(first);
    while first < end {
        let entries = loaded
            .each(|[id, position]| [args.ids.check(id as i64, report).unwrap_or(args.ids.limit), position]);
        loaded = load(first + TILE);
        let digits =
            from_fn(|slot| if index(first, slot) < end { args.digit(entries[slot][0]) } else { DIGITS });
        visit(entries, digits, (end - first).min(TILE) as u32);
        first += TILE;
    }
}

/// The sum of the `value`s of the block's threads before this one. A barrier must come between two calls.
fn sum_of_earlier_threads(value: usize) -> usize {
    let (thread, mut before, mut total) = (thread::thread_idx_x(), 0, value);
    for bit in 0..WARP_SIZE.ilog2() {
        let other_half = warp::shuffle_xor(total, 1 << bit);
        before += if thread & 1 << bit != 0 { other_half } else { 0 };
        total += other_half;
    }
    if lane_id_x() == 0 {
        warp_total(thread / WARP_SIZE).store(total);
    }
    thread::sync_threads();
    let totals: [_; WARPS as usize] = from_fn(|warp| warp_total(warp as u32).load());
    (0..WARPS)
        .fold(before, |sum, warp| sum + if warp < thread / WARP_SIZE { totals[warp as usize] } else { 0 })
}

/// How often this thread's digit occurs in the chunks before this one, and in all.
fn tally(args: &Args) -> [usize; 2] {
    let (mut tally, mut first) = ([0; 2], 0);
    while first < thread::grid_dim_x() {
        let at =
            args.counts.offset(first as usize * DIGITS as usize + thread::thread_idx_x() as usize).settled();
        let is_below = |i: usize, end: u32| first + (i as u32) < end;
        let counts: [u32; COUNTS_IN_FLIGHT] =
            from_fn(|i| at.offset(i * DIGITS as usize).load_if(is_below(i, thread::grid_dim_x()), 0));
        let before =
            (0..COUNTS_IN_FLIGHT).map(|i| if is_below(i, thread::block_idx_x()) { counts[i] } else { 0 });
        tally = [tally[0] + before.sum::<u32>() as usize, tally[1] + counts.iter().sum::<u32>() as usize];
        first += COUNTS_IN_FLIGHT as u32;
    }
    tally
}

fn clear_starts(args: &Args) {
    let mut id = thread_in_grid(DIGITS);
    while id < args.ids.limit {
        args.starts.offset(id).store(args.len);
        id += thread::grid_dim_x() as usize * DIGITS as usize;
    }
}

/// A thread takes one sorted entry, and records it if it is the first of its id. The first pass cleared the rest.
pub(super) fn find_starts(args: &Args) {
    let entry = thread_in_grid(THREADS);
    if let Some((id, false)) = args.from.id_and_repeat(entry, 1, args.len, args.ids.limit) {
        args.starts.offset(id).store(entry);
    }
}

fn staged(index: u32) -> Shared<[usize; 2]> {
    Shared::base().offset(index)
}

fn counter(warp: u32, digit: u32) -> Shared<u16> {
    staged(TILE as u32).cast().offset(warp * DIGITS + digit)
}

/// From a staged entry's index to its place.
fn shift(digit: u32) -> Shared<usize> {
    counter(WARPS, 0).cast().offset(digit)
}

fn warp_total(warp: u32) -> Shared<usize> {
    shift(DIGITS).offset(warp)
}
