//! A thread's share of a row: a few packs, each of as many elements as fill 16 bytes.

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

/// Where one of a thread's packs lies in the row.
#[derive(Clone, Copy)]
pub struct Slot {
    /// Which of the thread's packs it is.
    pub index: usize,
    /// The column of its first element.
    pub column: usize,
    /// Columns from one of its elements to the next.
    pub spacing: u32,
    /// Columns from the first element to the row's end, capped so as to fit.
    pub room: i32,
}

impl Slot {
    /// Whether the pack's element `lane` is inside the row.
    pub fn has(self, lane: usize) -> bool {
        ((lane as u32 * self.spacing) as i32) < self.room
    }

    /// The column of the pack's element `lane`.
    pub fn column_of(self, lane: usize) -> usize {
        self.column + lane * self.spacing as usize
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
    /// One `X` for each pack that is held in registers: none, if rows are streamed.
    type Held<X: Plain>: Array<X>;

    /// Whether a pack's elements are adjacent, and either all inside the row or all outside.
    const PACKED: bool;
    /// Whether a team is a cluster of blocks.
    const CLUSTERED: bool;
    /// Elements in a pack.
    const LANES: usize = Self::Pack::<u8>::LEN;
    /// Packs that are held.
    const SLOTS: usize = Self::Held::<u8>::LEN;
    /// Whether each pass reads the row from memory again.
    const STREAMED: bool = Self::SLOTS == 0;

    /// A stored pack's values.
    fn widen<T: Float<Real = Self::Real>>(pack: Self::Pack<T>) -> Self::Pack<Self::Real>;

    /// Values as they are stored.
    fn round<T: Float<Real = Self::Real>>(values: Self::Pack<Self::Real>) -> Self::Pack<T>;

    /// Whether the pack's element `lane` is inside the row, given that its first is.
    fn also_has(slot: Slot, lane: usize) -> bool {
        Self::PACKED || slot.has(lane)
    }

    /// A pack of `row`, with zeros outside it. `CONSTANT` says that the kernel never writes the row.
    fn load<T: Plain, const CONSTANT: bool>(row: Global<T>, slot: Slot) -> Self::Pack<T> {
        fn read<X: Plain, const CONSTANT: bool>(at: Global<X>) -> X {
            if CONSTANT { at.load_constant() } else { at.load() }
        }
        let first = row.offset(slot.column);
        if !Self::PACKED {
            let element = |lane| read::<T, CONSTANT>(first.offset(lane * slot.spacing as usize));
            Array::from_fn(|lane| if slot.has(lane) { element(lane) } else { T::ZEROED })
        } else if !slot.has(0) {
            Plain::ZEROED
        } else if size_of::<Self::Pack<T>>() > PACK_BYTES {
            let halves = first.cast::<[u32; 4]>();
            [read::<_, CONSTANT>(halves), read::<_, CONSTANT>(halves.offset(1))].cast()
        } else {
            read::<_, CONSTANT>(first.cast())
        }
    }

    /// Writes the part of `pack` that is inside `row`, which its first element is.
    fn store<T: Plain>(row: Global<T>, slot: Slot, pack: Self::Pack<T>) {
        let first = row.offset(slot.column);
        if !Self::PACKED {
            for lane in 0..Self::LANES {
                if slot.has(lane) {
                    first.offset(lane * slot.spacing as usize).store(pack[lane]);
                }
            }
        } else if size_of::<Self::Pack<T>>() > PACK_BYTES {
            let [low, high] = pack.cast::<[[u32; 4]; 2]>();
            first.cast().store(low);
            first.cast().offset(1).store(high);
        } else {
            first.cast().store(pack);
        }
    }
}

/// The [`Share`] with `N` packs of `V` elements of `T`.
#[derive(Clone, Copy)]
pub struct ShareOf<T, const V: usize, const N: usize, const PACKED: bool, const CLUSTERED: bool>(
    PhantomData<T>,
);

impl<T: Float, const V: usize, const N: usize, const PACKED: bool, const CLUSTERED: bool> Share
    for ShareOf<T, V, N, PACKED, CLUSTERED>
{
    type Element = T;
    type Real = T::Real;
    type Pack<X: Plain> = [X; V];
    type Held<X: Plain> = [X; N];

    const PACKED: bool = PACKED;
    const CLUSTERED: bool = CLUSTERED;

    fn widen<U: Float<Real = T::Real>>(pack: [U; V]) -> [T::Real; V] {
        // Elements that were loaded one by one are not in pairs.
        if PACKED { U::widen(pack) } else { Array::from_fn(|lane| U::widen([pack[lane]])[0]) }
    }

    fn round<U: Float<Real = T::Real>>(values: [T::Real; V]) -> [U; V] {
        U::round(values)
    }
}
