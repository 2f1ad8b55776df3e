//! A stable radix sort of ids, which brings the positions of equal ids together, in ascending order.
//!
//! Each pass takes one digit, from the lowest up. Every block counts the digits in its chunk of the ids, and in
//! a second launch works out from all the counts where its own ids go. It takes its chunk a tile at a time. A
//! tile is made of strips, each of which has an id for every lane of a warp.

use super::{THREADS, thread_in_grid};
use warpsmith_blocks::ids::Ids;
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::warp::{self, WARP_SIZE, lane_id_x};
use warpsmith_simt::{Global, Shared, thread};

/// Bits in a digit. Each thread of a block looks after one of its values.
pub const DIGIT_BITS: u32 = THREADS.ilog2();
/// Ids in a tile.
pub const TILE: usize = THREADS as usize * SLOTS;
/// A block's shared memory. For each digit: a counter for each strip, a place, and a tally for each team.
pub const SHARED_BYTES: u32 = THREADS * (STRIPS * 4 + 8 + TEAMS * size_of::<Tally>() as u32);

/// A position that no entry has.
pub(super) const NOWHERE: usize = usize::MAX;

/// Ids that a thread has in a tile.
const SLOTS: usize = 4;
const WARPS: u32 = THREADS / WARP_SIZE;
const STRIPS: u32 = WARPS * SLOTS as u32;
/// A thread reads the counts of four digits at once, so a block is four teams, which take the chunks in turn.
const TEAMS: u32 = 4;
const COUNTS_IN_FLIGHT: usize = 33;
/// The most ids in a chunk. The counts in flight then add up in 32 bits.
pub const LONGEST_CHUNK: usize = (u32::MAX as usize + 1) / COUNTS_IN_FLIGHT.next_power_of_two();

/// How often a digit occurs in the chunks before this one, and in all.
type Tally = [usize; 2];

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
    pub(super) fn get(self, index: usize) -> [usize; 2] {
        self.0.offset(index).load()
    }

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
    let thread = thread::thread_idx_x();
    let strip = |slot: usize| slot as u32 * WARPS + thread / WARP_SIZE;
    let mut first = thread::block_idx_x() as usize * args.chunk_len;
    let end = args.len.min(first + args.chunk_len);
    let mut entries = load_tile(args, first, end, step);
    let mut next = if step == Step::Place { first_place(args) } else { 0 };
    while first < end {
        let later = if first + TILE < end { load_tile(args, first + TILE, end, step) } else { entries };
        (0..STRIPS).for_each(|strip| counter(strip, thread).store(0));
        let present = indices(first).map(|index| index < end);
        let digits = entries.map(|[id, _]| (id >> args.shift) as u32 % THREADS);
        let peers: [_; SLOTS] = from_fn(|slot| {
            warp::lanes_with::<{ DIGIT_BITS + 1 }>(if present[slot] { digits[slot] } else { THREADS })
        });
        let ranks = peers.map(|peers| (peers & ((1 << lane_id_x()) - 1)).count_ones());
        thread::sync_threads();

        for slot in 0..SLOTS {
            if present[slot] && ranks[slot] == 0 {
                counter(strip(slot), digits[slot]).store(peers[slot].count_ones());
            }
        }
        thread::sync_threads();

        let counts: [_; STRIPS as usize] = from_fn(|strip| counter(strip as u32, thread).load());
        if step == Step::Place {
            place(thread).store(next);
            let mut before = 0;
            for strip in 0..STRIPS {
                counter(strip, thread).store(before);
                before += counts[strip as usize];
            }
            thread::sync_threads();
            let places: [_; SLOTS] = from_fn(|slot| {
                place(digits[slot]).load()
                    + (counter(strip(slot), digits[slot]).load() + ranks[slot]) as usize
            });
            (0..SLOTS).for_each(|slot| args.to.0.offset(places[slot]).store_if(present[slot], entries[slot]));
            thread::sync_threads();
        }
        next += counts.iter().sum::<u32>() as usize;
        (first, entries) = (first + TILE, later);
    }
    if step == Step::Count {
        args.counts.offset(thread_in_grid(THREADS)).store(next as u32);
        if args.from.0.is_null() && !args.starts.is_null() {
            clear_starts(args);
        }
    }
}

/// Where this thread's ids are, in the tile that starts at `first`.
fn indices(first: usize) -> [usize; SLOTS] {
    from_fn(|slot| first + slot * THREADS as usize + thread::thread_idx_x() as usize)
}

/// This thread's entries in a tile. Those from `end` on repeat the last.
fn load_tile(args: &Args, first: usize, end: usize, step: Step) -> [[usize; 2]; SLOTS] {
    let indices = indices(first).map(|index| index.min(end - 1));
    if !args.from.0.is_null() {
        return indices.map(|index| args.from.get(index));
    }
    let ids = args.ids.read_all(indices);
    from_fn(|slot| [args.ids.check(ids[slot], step == Step::Count).unwrap_or(args.ids.limit), indices[slot]])
}

/// Where this chunk's first id with this thread's digit goes: after all smaller digits, and after the same
/// digit in earlier chunks.
fn first_place(args: &Args) -> usize {
    let digit = thread::thread_idx_x();
    tally_chunks(args);
    thread::sync_threads();
    let [mut before, mut total] = (0..TEAMS).fold([0; 2], |sum, team| {
        let part = tally(team, digit).load();
        from_fn(|i| sum[i] + part[i])
    });

    for bit in 0..WARP_SIZE.ilog2() {
        let other_half = warp::shuffle_xor(total, 1 << bit);
        before += if digit & 1 << bit != 0 { other_half } else { 0 };
        total += other_half;
    }
    place(digit).store(total);
    thread::sync_threads();
    let totals: [_; WARPS as usize] = from_fn(|warp| place(warp as u32 * WARP_SIZE).load());
    (0..WARPS)
        .fold(before, |sum, warp| sum + if warp < digit / WARP_SIZE { totals[warp as usize] } else { 0 })
}

/// Adds up the counts of this team's chunks, into its tallies.
fn tally_chunks(args: &Args) {
    const QUADS: u32 = THREADS / TEAMS;
    let (team, quad) = (thread::thread_idx_x() / QUADS, thread::thread_idx_x() % QUADS);
    let (mut tallies, mut first) = ([[0; 2]; 4], team);
    while first < thread::grid_dim_x() {
        let chunk = |i: usize| first + i as u32 * TEAMS;
        let at = args.counts.cast::<[u32; 4]>().offset((first * QUADS + quad) as usize).settled();
        let counts: [_; COUNTS_IN_FLIGHT] =
            from_fn(|i| at.offset(i * THREADS as usize).load_if(chunk(i) < thread::grid_dim_x(), [0; 4]));
        tallies = from_fn(|digit| {
            let sum_below = |end: u32| {
                (0..COUNTS_IN_FLIGHT).map(|i| counts[i][digit] * u32::from(chunk(i) < end)).sum::<u32>()
            };
            let (before, total) = (sum_below(thread::block_idx_x()), counts.iter().map(|quad| quad[digit]));
            [tallies[digit][0] + before as usize, tallies[digit][1] + total.sum::<u32>() as usize]
        });
        first = chunk(COUNTS_IN_FLIGHT);
    }
    (0..4).for_each(|digit| tally(team, 4 * quad + digit).store(tallies[digit as usize]));
}

fn clear_starts(args: &Args) {
    let mut id = thread_in_grid(THREADS);
    while id < args.ids.limit {
        args.starts.offset(id).store(args.len);
        id += thread::grid_dim_x() as usize * THREADS as usize;
    }
}

/// A thread takes one sorted entry, and records it if it is the first of its id. The first pass cleared the rest.
pub(super) fn find_starts(args: &Args) {
    let entry = thread_in_grid(THREADS);
    if let Some((id, false)) = args.from.id_and_repeat(entry, 1, args.len, args.ids.limit) {
        args.starts.offset(id).store(entry);
    }
}

fn counter(strip: u32, digit: u32) -> Shared<u32> {
    Shared::base().offset(strip * THREADS + digit)
}

fn place(digit: u32) -> Shared<usize> {
    counter(STRIPS, 0).cast().offset(digit)
}

fn tally(team: u32, digit: u32) -> Shared<Tally> {
    place(THREADS).cast().offset(team * THREADS + digit)
}
