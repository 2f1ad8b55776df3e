//! A stable radix sort of ids, which brings the positions of equal ids together, in ascending order.
//!
//! Each pass takes one digit, from the lowest up. Every block counts the digits in its chunk of the ids, and in
//! a second launch works out from all the counts where its own ids go.

use super::THREADS;
use crate::ids::Ids;
use core::array::from_fn;
use warpsmith_simt::warp::{self, WARP_SIZE, lane_id};
use warpsmith_simt::{Global, Shared, thread};

/// Bits in a digit. Each thread of a block looks after one of its values.
pub const DIGIT_BITS: u32 = THREADS.ilog2();
/// A block's shared memory: a counter for each warp and digit, and each thread's digit.
pub const SHARED_BYTES: u32 = THREADS * (WARPS * size_of::<usize>() as u32 + size_of::<u32>() as u32);

const WARPS: u32 = THREADS / WARP_SIZE;
const COUNTS_IN_FLIGHT: u32 = 44;
const NO_DIGIT: u32 = THREADS;

/// Entries of an id and its position. Ids that are out of range stand as the limit, and so sort last.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Sorted(pub Global<[usize; 2]>);

impl Sorted {
    /// No entries.
    pub const ABSENT: Self = Self(Global::NULL);

    pub(super) fn get(self, index: usize) -> [usize; 2] {
        self.0.offset(index).load_constant()
    }
}

/// The two launches of a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Step {
    Count,
    Place,
}

/// The arguments of both. A block takes one chunk.
#[repr(C)]
pub struct Args {
    /// What the first pass reads.
    pub ids: Ids,
    /// What the others read.
    pub from: Sorted,
    /// What the pass writes.
    pub to: Sorted,
    /// How often each digit occurs in each chunk.
    pub counts: Global<u32>,
    /// The number of ids.
    pub len: usize,
    /// Ids in a chunk.
    pub chunk_len: usize,
    /// The digit's lowest bit.
    pub shift: u32,
}

pub(super) fn pass(args: &Args, step: Step) {
    let (thread, chunk) = (thread::thread_idx_x(), thread::block_idx_x() as usize);
    let warp = thread / WARP_SIZE;
    let mut next = if step == Step::Place { first_place(args) } else { 0 };
    let mut first = chunk * args.chunk_len;
    let end = args.len.min(first + args.chunk_len);
    while first < end {
        let index = first + thread as usize;
        let entry = if index < end { entry(args, index, step) } else { [0; 2] };
        let digit = if index < end { (entry[0] >> args.shift) as u32 % THREADS } else { NO_DIGIT };
        digits().offset(thread).store(digit);
        (0..WARPS).for_each(|warp| counter(warp, thread).store(0));
        thread::sync_threads();

        let peers = lanes_with(digit, digits().offset(warp * WARP_SIZE));
        let rank = (peers & ((1 << lane_id()) - 1)).count_ones() as usize;
        if index < end && rank == 0 {
            counter(warp, digit).store(peers.count_ones() as usize);
        }
        thread::sync_threads();

        for warp in 0..WARPS {
            let count = counter(warp, thread).load();
            counter(warp, thread).store(next);
            next += count;
        }
        if step == Step::Place {
            thread::sync_threads();
            if index < end {
                args.to.0.offset(counter(warp, digit).load() + rank).store(entry);
            }
            thread::sync_threads();
        }
        first += THREADS as usize;
    }
    if step == Step::Count {
        args.counts.offset(super::thread_in_grid()).store(next as u32);
    }
}

fn entry(args: &Args, index: usize, step: Step) -> [usize; 2] {
    match args.from.0.is_null() {
        true => [args.ids.get(index, step == Step::Count).unwrap_or(args.ids.limit), index],
        false => args.from.get(index),
    }
}

/// Where this chunk's first id with this thread's digit goes: after all smaller digits, and after the same
/// digit in earlier chunks.
fn first_place(args: &Args) -> usize {
    let (digit, chunks) = (thread::thread_idx_x(), thread::grid_dim_x());
    let (mut before, mut total, mut first) = (0, 0, 0);
    while first < chunks {
        let counts: [u32; COUNTS_IN_FLIGHT as usize] = from_fn(|i| match first + i as u32 {
            chunk if chunk < chunks => args.counts.offset((chunk * THREADS + digit) as usize).load_constant(),
            _ => 0,
        });
        for (i, &count) in counts.iter().enumerate() {
            before += if first + (i as u32) < thread::block_idx_x() { count as usize } else { 0 };
            total += count as usize;
        }
        first += COUNTS_IN_FLIGHT;
    }

    for bit in 0..WARP_SIZE.ilog2() {
        let other_half = warp::shuffle_xor(total, 1 << bit);
        before += if digit & 1 << bit != 0 { other_half } else { 0 };
        total += other_half;
    }
    counter(0, digit).store(total);
    thread::sync_threads();
    for warp in 0..WARPS {
        before += if warp < digit / WARP_SIZE { counter(0, warp * WARP_SIZE).load() } else { 0 };
    }
    thread::sync_threads();
    before
}

/// The mask of the lanes whose entry in a warp's `digits` is `digit`.
fn lanes_with(digit: u32, digits: Shared<u32>) -> u32 {
    (0..WARP_SIZE / 4).fold(0, |lanes, quad| {
        let others = digits.cast::<[u32; 4]>().offset(quad).load();
        (0..4).fold(lanes, |lanes, i| lanes | u32::from(others[i as usize] == digit) << (4 * quad + i))
    })
}

fn counter(warp: u32, digit: u32) -> Shared<usize> {
    Shared::base().offset(warp * THREADS + digit)
}

fn digits() -> Shared<u32> {
    counter(WARPS, 0).cast()
}
