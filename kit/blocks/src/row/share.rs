//! A thread's share of a row: a few packs, each of as many elements as fill 16 bytes.

use crate::chunk::{Chunk, cut, locate};
use crate::element::{Float, PACK_BYTES};
use crate::real::Real;
use core::marker::PhantomData;
use core::ops::IndexMut;
use warpsmith_simt::{Global, Plain};

/// An array whose length is a constant of some trait, which array types cannot name yet.
pub trait Array<X>: Plain + IndexMut<usize, Output = X> {
    /// Its length.
    const LEN: usize;

    /// The array of `element(0)`, `element(1)` and so on.
    fn from_fn(element: impl FnMut(usize) -> X) -> Self;
}

impl<X: Plain, const N: usize> Array<X> for [X; N] {
    const LEN: usize = N;

    #[inline]
    fn from_fn(mut element: impl FnMut(usize) -> X) -> Self {
        // `core::array::from_fn` has drop guards that take several times as long to compile.
        let mut array = Self::ZEROED;
        let mut index = 0;
        while index < N {
            array[index] = element(index);
            index += 1;
        }
        array
    }
}

/// Where one of a thread's packs lies in the row. Only a row's passes make one, so it never leads outside the row.
#[derive(Clone, Copy)]
pub struct Slot {
    /// Which of the thread's packs it is.
    pub(crate) index: usize,
    /// The column of its first element.
    pub(crate) column: usize,
    /// Columns from one of its elements to the next.
    pub(super) spacing: u32,
    /// Columns from the first element to the row's end, capped so as to fit.
    pub(super) room: i32,
    /// A constant that says, if set, that all of the pack is inside the row.
    pub(super) whole: bool,
    /// A constant that says, if set, that the caches should give the pack up first.
    pub(super) streams: bool,
    /// Set for a pack of a spread row whose elements are adjacent after all. If it is whole, it is aligned in the
    /// output, and the row goes on for another pack.
    pub(super) skew: Option<Skew>,
}

/// How a pack differs from that of a packed row.
#[derive(Clone, Copy)]
pub(super) struct Skew {
    /// How much later it starts.
    pub columns: u32,
    /// A constant that says, if set, that it is aligned in the cache too.
    pub in_step: bool,
}

impl Slot {
    /// The column of the pack's element `lane`.
    pub fn column(self, lane: usize) -> usize {
        self.column + self.distance(lane)
    }

    /// Whether the pack's element `lane` is inside the row.
    pub fn has(self, lane: usize) -> bool {
        self.whole || ((lane as u32 * self.spacing) as i32) < self.room
    }

    /// Columns from the pack's first element to its element `lane`.
    pub(crate) fn distance(self, lane: usize) -> usize {
        lane * self.spacing as usize
    }

    /// The same pack, in a row that ends at column `end`.
    pub fn until(self, end: usize) -> Self {
        Self { room: self.room.min(Self::room(self.column, end)), whole: false, ..self }
    }

    /// The skew's columns, if the pack can move 16 bytes at a time.
    fn whole_skew(self) -> Option<u32> {
        self.skew.filter(|_| self.whole).map(|skew| skew.columns)
    }

    pub(super) fn room(column: usize, end: usize) -> i32 {
        end.saturating_sub(column).min(1 << 20) as i32
    }

    /// The same pack if `condition` holds, or one that is outside the row.
    pub fn only_if(self, condition: bool) -> Self {
        let room = if self.whole { i32::MAX } else { self.room };
        Self { room: if condition { room } else { 0 }, whole: false, ..self }
    }
}

/// The constants that a row kernel is compiled for.
pub trait Share: Copy {
    /// What rows hold.
    type Element: Float<Real = Self::Real>;
    /// What the kernel computes in.
    type Real: Real + Float<Real = Self::Real>;
    /// One `X` for each element of a pack.
    type Pack<X: Plain>: Array<X>;
    /// One `X` for each pack that is held in registers: none, unless the row is.
    type Held<X: Plain>: Array<X>;

    /// Whether a pack's elements are adjacent, and either all inside the row or all outside.
    const PACKED: bool;
    /// Whether a team is a cluster of blocks.
    const CLUSTERED: bool;
    /// Elements in a pack.
    const LANES: usize = Self::Pack::<u8>::LEN;
    /// Packs that are held.
    const SLOTS: usize = Self::Held::<u8>::LEN;
    /// Whether the row stays in registers. Otherwise each pass is a loop that reads it again.
    const HELD: bool = Self::SLOTS > 0;
    /// Whether a pack's elements are adjacent, though rows start and end anywhere. Such rows are held by one block.
    const RAGGED: bool;
    /// Whether each pass reads the row from shared memory.
    const CACHED: bool = Self::CLUSTERED && !Self::HELD;
    /// The most warps in a team.
    const MOST_WARPS: u32 = super::mapping::most_warps(Self::CLUSTERED, Self::CACHED);

    /// The values of the pack that is stored in `slot`.
    fn widen<T: Float<Real = Self::Real>>(slot: Slot, pack: Self::Pack<T>) -> Self::Pack<Self::Real>;

    /// Values as they are stored.
    fn round<T: Float<Real = Self::Real>>(values: Self::Pack<Self::Real>) -> Self::Pack<T>;

    /// Whether the pack's element `lane` is inside the row, given that its first is.
    fn also_has(slot: Slot, lane: usize) -> bool {
        Self::is_whole_if_inside(slot) || slot.has(lane)
    }

    /// A constant that says, if set, that the row does not end within the pack.
    fn is_whole_if_inside(slot: Slot) -> bool {
        Self::PACKED || Self::RAGGED && slot.index > 0
    }

    /// [`load`](Self::load), from a `row` that starts at a multiple of 16 bytes.
    fn load_aligned<T: Plain>(row: Global<T>, slot: Slot) -> Self::Pack<T> {
        if !Self::RAGGED {
            return Self::load(row, slot);
        }
        let chunk = |index: usize| {
            let at = row.offset(slot.column).cast::<Chunk>().offset(index);
            let bytes = slot.room * size_of::<T>() as i32 - (index * PACK_BYTES) as i32;
            at.load_part_if(if Self::is_whole_if_inside(slot) { slot.room > 0 } else { bytes > 0 }, 0..bytes)
        };
        if size_of::<Self::Pack<T>>() > PACK_BYTES { [chunk(0), chunk(1)].cast() } else { chunk(0).cast() }
    }

    /// A pack of `row`, with zeros outside it.
    fn load<T: Plain>(row: Global<T>, slot: Slot) -> Self::Pack<T> {
        fn read<X: Plain>(at: Global<X>, slot: Slot, lane: usize) -> X {
            match (slot.whole, slot.streams) {
                (true, _) => at.load(),
                (false, true) => at.load_streaming_if(slot.has(lane), X::ZEROED),
                (false, false) => at.load_if(slot.has(lane), X::ZEROED),
            }
        }
        let first = row.offset(slot.column);
        if let Some(skew) = slot.whole_skew() {
            let (chunks, shift) = locate(row.offset(skew as usize).cast());
            let chunks = chunks.cast::<T>().offset((slot.column as u32 - skew) as usize).cast::<Chunk>();
            let chunk = |index| read::<Chunk>(chunks.offset(index), slot, 0);
            let (first, second) = (chunk(0), chunk(1));
            let low = cut([first, second], shift);
            if size_of::<Self::Pack<T>>() > PACK_BYTES {
                [low, cut([second, chunk(2)], shift)].cast()
            } else {
                low.cast()
            }
        } else if !Self::PACKED {
            let first = first.settled();
            Array::from_fn(|lane| read(first.offset(slot.distance(lane)), slot, lane))
        } else if size_of::<Self::Pack<T>>() > PACK_BYTES {
            <[[u32; 4]; 2]>::from_fn(|half| read(first.cast().offset(half), slot, 0)).cast()
        } else {
            read(first.cast(), slot, 0)
        }
    }

    /// Writes the part of `pack` that is inside `row`.
    fn store<T: Plain>(row: Global<T>, slot: Slot, pack: Self::Pack<T>) {
        let first = row.offset(slot.column);
        if !Self::PACKED && slot.whole_skew().is_none() {
            let first = first.settled();
            (0..Self::LANES)
                .for_each(|lane| first.offset(slot.distance(lane)).store_if(slot.has(lane), pack[lane]));
        } else if size_of::<Self::Pack<T>>() > PACK_BYTES {
            let [low, high] = pack.cast::<[[u32; 4]; 2]>();
            first.cast().store_if(slot.has(0), low);
            first.cast().offset(1).store_if(slot.has(0), high);
        } else if slot.streams {
            first.cast().store_streaming_if(slot.has(0), pack);
        } else {
            first.cast().store_if(slot.has(0), pack);
        }
    }
}

/// The [`Share`] with `N` packs of `V` elements of `T`.
#[derive(Clone, Copy)]
pub struct ShareOf<
    T,
    const V: usize,
    const N: usize,
    const PACKED: bool,
    const RAGGED: bool,
    const CLUSTERED: bool,
>(PhantomData<T>);

impl<T: Float, const V: usize, const N: usize, const PACKED: bool, const RAGGED: bool, const CLUSTERED: bool>
    Share for ShareOf<T, V, N, PACKED, RAGGED, CLUSTERED>
{
    type Element = T;
    type Real = T::Real;
    type Pack<X: Plain> = [X; V];
    type Held<X: Plain> = [X; N];

    const PACKED: bool = PACKED;
    const RAGGED: bool = RAGGED;
    const CLUSTERED: bool = CLUSTERED;

    fn widen<U: Float<Real = T::Real>>(slot: Slot, pack: [U; V]) -> [T::Real; V] {
        // Elements that were loaded one by one are not in pairs.
        if PACKED || RAGGED || slot.whole_skew().is_some() {
            U::widen(pack)
        } else {
            Array::from_fn(|lane| U::widen([pack[lane]])[0])
        }
    }

    fn round<U: Float<Real = T::Real>>(values: [T::Real; V]) -> [U; V] {
        U::round(values)
    }
}
