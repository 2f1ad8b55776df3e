//! A row that one block goes through again and again, and the order of its elements.

use warpsmith_blocks::block::{REDUCTION_BYTES, in_turns};
use warpsmith_blocks::chunk::Chunk;
use warpsmith_blocks::element::{Float, Type};
use warpsmith_blocks::real::Real;
use warpsmith_simt::async_copy::LINE_BYTES;
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::{Global, Plain, Shared, thread};

/// The packs that a thread has in flight.
pub const IN_FLIGHT: usize = 4;
/// Shared memory has three reductions, an announcement, and then a counter for each thread.
const ANNOUNCEMENT: u32 = 3 * REDUCTION_BYTES;
const COUNTERS: u32 = ANNOUNCEMENT + 16;

/// Shared memory for a block of so many `threads`.
pub const fn shared_bytes(threads: u32) -> u32 {
    COUNTERS + threads * size_of::<u32>() as u32
}

/// Contiguous rows.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Rows {
    /// The first element.
    pub start: Global<u8>,
    /// Elements from one row to the next.
    pub stride: usize,
    /// Elements in a row: fewer than 2^31.
    pub width: u32,
}

/// Dense ids to write.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Indices {
    /// The first.
    pub start: Global<u8>,
    /// Whether they have 64 bits.
    pub wide: bool,
}

impl Indices {
    pub(super) fn store(&self, at: usize, index: u32) {
        match self.wide {
            true => self.start.cast().offset(at).store(u64::from(index)),
            false => self.start.cast().offset(at).store(index),
        }
    }
}

/// Threads take its packs of `V` in turn, whether those are aligned or not.
#[derive(Clone, Copy)]
pub(super) struct Row<T, const V: usize> {
    pub start: Global<T>,
    pub width: u32,
}

impl<T: Float, const V: usize> Row<T, V> {
    pub fn new(rows: &Rows, index: usize) -> Self {
        Self { start: rows.start.cast().offset(index * rows.stride), width: rows.width }
    }

    /// Asks L2 for all of it. One block's registers hold too little for memory's latency.
    pub fn prefetch(&self) {
        let line = LINE_BYTES / size_of::<T>() as u32;
        in_turns(0..self.width.div_ceil(line), |index| {
            self.start.offset((index * line) as usize).prefetch_if(true)
        });
    }

    /// Calls `visit` with each of this thread's elements and its index, in order. Those past the end are -inf.
    pub fn for_each(&self, mut visit: impl FnMut(T::Real, u32)) {
        let (step, [lowest]) = (thread::block_dim_x() * V as u32, T::round([-T::Real::INFINITY]));
        let mut visit_pack = |first: u32, pack: [T; V]| {
            let values = T::widen(pack);
            (0..V).for_each(|i| visit(values[i], first + i as u32));
        };
        let at = |index: u32| self.start.offset(index as usize);
        let whole =
            if self.start.address().is_multiple_of(16) { self.width / V as u32 * V as u32 } else { 0 };
        let mut first = thread::thread_idx_x() * V as u32;
        while first + (IN_FLIGHT as u32 - 1) * step < whole {
            let packs: [Chunk; IN_FLIGHT] = from_fn(|i| at(first + i as u32 * step).cast().load());
            for pack in &packs {
                visit_pack(first, pack.cast());
                // Or the indices of all packs would be kept in registers.
                first = thread::opaque(first + step);
            }
        }
        while first < self.width {
            let element = |i: usize| at(first).offset(i).load_if(first + (i as u32) < self.width, lowest);
            visit_pack(first, if first < whole { at(first).cast().load() } else { from_fn(element) });
            first += step;
        }
    }

    /// The most elements that a thread has.
    pub fn share(&self) -> u32 {
        self.width.div_ceil(thread::block_dim_x() * V as u32) * V as u32
    }

    /// The `nth` of those of the thread `owner`, and its index.
    pub fn element(&self, owner: u32, nth: u32) -> (T::Real, u32) {
        let index = (nth / V as u32 * thread::block_dim_x() + owner) * V as u32 + nth % V as u32;
        let [lowest] = T::round([-T::Real::INFINITY]);
        (T::widen([self.start.offset(index as usize).load_if(index < self.width, lowest)])[0], index)
    }
}

/// The bits of the type that arithmetic is done in, and how many of the last of them no `T` has.
const fn format<T: Float>() -> (u32, u32) {
    match T::TYPE {
        Type::F16 => (32, 13),
        Type::Bf16 => (32, 16),
        Type::F32 => (32, 0),
        _ => (64, 0),
    }
}

/// An integer in the order of the numbers, in which the two zeros are equal and NaN is the greatest.
pub(super) fn key<T: Float>(value: T::Real) -> u64 {
    let ((width, unused), value) = (format::<T>(), value + T::Real::ZERO);
    let (bits, all) = (
        if width == 32 { value.cast::<u32>().into() } else { value.cast::<u64>() },
        u64::MAX >> (64 - width),
    );
    let flipped = bits ^ if bits >> (width - 1) == 1 { all } else { 1 << (width - 1) };
    (if value.is_nan() { all } else { flipped }) >> unused
}

/// The least number whose [`key`] is no less. That of -inf is at most `key`, and that of inf at least.
pub(super) fn number<T: Float>(key: u64) -> T::Real {
    let (width, unused) = format::<T>();
    let bits = match key >> (width - unused - 1) {
        1 => key << unused ^ 1 << (width - 1),
        _ => !key << unused,
    };
    if width == 32 { (bits as u32).cast() } else { bits.cast() }
}

/// Tells all threads the `value` of the one for which it `is_known`. It ends with a barrier.
pub(super) fn announce<X: Plain>(is_known: bool, value: X) -> X {
    let at = Shared::<u8>::base().offset(ANNOUNCEMENT).cast::<X>();
    if is_known {
        at.store(value);
    }
    thread::sync_threads();
    let value = at.load();
    thread::sync_threads();
    value
}

/// The counter with this `index`.
pub(super) fn counter(index: u32) -> Shared<u32> {
    Shared::<u8>::base().offset(COUNTERS).cast().offset(index)
}
