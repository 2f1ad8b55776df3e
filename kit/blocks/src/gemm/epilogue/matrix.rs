//! An epilogue's accesses to global memory.

use crate::element::Float;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::{Global, Plain};

/// An operand, broadcast to the result's shape.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Matrix {
    /// The first element, or null if the operand is absent.
    pub start: Global<u8>,
    /// Elements between neighbours along the two batch axes, the rows and the columns.
    pub strides: [usize; 4],
    /// Whether it holds the type of the sums, and not that of the factors.
    pub wide: bool,
}

/// The places of one thread's groups of neighbours, which lie one below the other.
#[derive(Clone, Copy)]
pub(in crate::gemm) struct Run {
    /// The index of the first.
    pub first: [usize; 4],
    /// The rows from each to the next.
    pub step: usize,
    /// How many are inside the result.
    pub count: u32,
}

warpsmith_simt::host_only! {
    impl Matrix {
        /// An operand that is absent.
        pub const NONE: Self = Self { start: Global::NULL, strides: [0; 4], wide: false };
    }
}

impl Matrix {
    /// Whether the call has this operand.
    pub fn is_present(&self) -> bool {
        !self.start.is_null()
    }

    /// `G` groups of `W` neighbours, in a kernel for `T`. Those outside the result are 0.
    pub(in crate::gemm) fn get<T: Float, const W: usize, const G: usize>(
        &self,
        run: Run,
    ) -> [[T::Real; W]; G] {
        if self.is_wide::<T>() { self.load::<T::Real, W, G>(run) } else { self.load::<T, W, G>(run) }
    }

    /// The same, where it is known to hold `E`.
    pub(super) fn load<E: Float, const W: usize, const G: usize>(&self, run: Run) -> [[E::Real; W]; G] {
        let addresses = self.addresses::<E, W, G>(run);
        // All loads are under way before the first is widened.
        from_fn(|i| if (i as u32) < run.count { addresses[i].load() } else { Plain::ZEROED }).each(E::widen)
    }

    pub(super) fn put<T: Float, const W: usize, const G: usize>(&self, values: &[[T::Real; W]; G], run: Run) {
        if self.is_wide::<T>() {
            self.store::<T::Real, W, G>(values, run)
        } else {
            self.store::<T, W, G>(values, run)
        }
    }

    pub(super) fn store<E: Float, const W: usize, const G: usize>(
        &self,
        values: &[[E::Real; W]; G],
        run: Run,
    ) {
        let addresses = self.addresses::<E, W, G>(run);
        for i in 0..G {
            let rounded = E::round(values[i]);
            if (i as u32) < run.count {
                addresses[i].store(rounded);
            }
        }
    }

    fn addresses<E: Plain, const W: usize, const G: usize>(&self, run: Run) -> [Global<[E; W]>; G] {
        // Neighbours that are moved together lie together.
        let stride = |axis| if axis == 3 && W > 1 { 1 } else { self.strides[axis] };
        let mut next = self.start.cast::<E>().offset((0..4).map(|axis| run.first[axis] * stride(axis)).sum());
        let step = run.step * self.strides[2];
        from_fn(|_| {
            let address = next.cast();
            next = next.offset(step);
            address
        })
    }

    fn is_wide<T: Float>(&self) -> bool {
        size_of::<T>() < size_of::<T::Real>() && self.wide
    }
}
