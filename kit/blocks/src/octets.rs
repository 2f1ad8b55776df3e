//! Rows in any layout, which a thread takes eight elements at a time.

use crate::element::Float;
use crate::output::{load_pack, store_pack};
use core::ops::Range;
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::{Global, Plain, thread};

/// The elements that a thread takes together.
pub const OCTET: usize = 8;
/// What each thread prefetches.
const PREFETCHED_BYTES: usize = 64;

/// A batch of matrices.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Octets {
    /// The first element, or null if the operand is absent.
    pub start: Global<u8>,
    /// Elements between neighbouring matrices, rows and columns.
    pub strides: [usize; 3],
    /// The columns.
    pub width: usize,
    /// Whether each row consists of whole, aligned octets.
    pub is_packed: bool,
}

warpsmith_simt::host_only! {
    impl Octets {
        /// An operand that is absent.
        pub const ABSENT: Self = Self { start: Global::NULL, strides: [0; 3], width: 0, is_packed: true };

        /// The threads of a block that shares a row: one for each octet, in whole warps, up to the `most`.
        pub fn threads(&self, most: u32) -> u32 {
            (self.width.div_ceil(OCTET).clamp(1, most as usize) as u32).next_multiple_of(warpsmith_simt::warp::WARP_SIZE)
        }
    }
}

impl Octets {
    /// The element at an `index` of matrix, row and column.
    pub fn at<T: Plain>(&self, index: [usize; 3]) -> Global<T> {
        self.start.cast().offset((0..3).map(|axis| index[axis] * self.strides[axis]).sum())
    }

    /// The octet that starts at `index`, with zeros past the end of its row.
    pub fn load<T: Float<Real = f32>>(&self, index: [usize; 3]) -> [f32; OCTET] {
        let (first, left) = (self.at::<T>(index), self.width.saturating_sub(index[2]));
        match self.is_packed {
            true if left == 0 => [0.0; _],
            true => T::widen(load_pack(first)),
            false => {
                let mut next = self.stepping(first);
                T::widen(from_fn(|i| next().load_if(i < left, T::ZEROED)))
            }
        }
    }

    /// Has the block bring these `columns` of a `row` of a matrix into L2, if they are present and packed.
    pub fn prefetch<T: Plain>(&self, [matrix, row]: [usize; 2], columns: Range<usize>) {
        let column = columns.start + thread::thread_idx_x() as usize * (PREFETCHED_BYTES / size_of::<T>());
        self.at::<T>([matrix, row, column])
            .prefetch_if(self.is_packed & (column < columns.end.min(self.width)));
    }

    /// Rounds `values` into what the row has of that octet.
    pub fn store<T: Float<Real = f32>>(&self, index: [usize; 3], values: [f32; OCTET]) {
        let (first, left, values) =
            (self.at::<T>(index), self.width.saturating_sub(index[2]), T::round(values));
        match self.is_packed {
            true if left == 0 => {}
            true => store_pack(first, values),
            false => {
                let mut next = self.stepping(first);
                (0..OCTET).for_each(|i| next().store_if(i < left, values[i]));
            }
        }
    }

    /// Gives each element from `next` on. Worked out ahead of a loop, their offsets would fill the registers.
    fn stepping<T: Plain>(&self, mut next: Global<T>) -> impl FnMut() -> Global<T> {
        move || {
            let this = next.settled();
            next = this.offset(self.strides[2]);
            this
        }
    }
}

/// Calls `visit` with the first column of each of this thread's octets, in a row of this `width` that its block shares.
/// All threads have equally many, so some lie past the end.
pub fn for_own(width: usize, mut visit: impl FnMut(usize)) {
    let mut first = 0;
    while first < width {
        visit(first + OCTET * thread::thread_idx_x() as usize);
        first += OCTET * thread::block_dim_x() as usize;
    }
}
