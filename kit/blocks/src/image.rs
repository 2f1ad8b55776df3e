//! Batches of images in any layout, and a thread for each place in one.

use crate::divisor::Divisor;
use warpsmith_simt::{Global, Plain, thread};

/// A batch of images.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Images {
    /// The first element.
    pub start: Global<u8>,
    /// Elements between neighbouring images, rows, columns and channels.
    pub strides: [usize; 4],
}

impl Images {
    /// The elements ahead of the one at `index`. A coordinate in the padding wraps around.
    pub fn offset(&self, index: [u32; 4]) -> usize {
        (0..4).fold(0, |sum, axis| sum.wrapping_add((index[axis] as usize).wrapping_mul(self.strides[axis])))
    }

    /// That element.
    pub fn at<T: Plain>(&self, index: [u32; 4]) -> Global<T> {
        self.start.cast().offset(self.offset(index))
    }
}

/// Gives each thread of a grid an index along `N` axes and then an outermost one, each below 2^31.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sweep<const N: usize> {
    inner: [Divisor; N],
    count: usize,
}

impl<const N: usize> Sweep<N> {
    /// For `inner` axes of these sizes, the fastest first.
    pub fn new(inner: [usize; N], outermost: usize) -> Self {
        Self { inner: inner.map(Divisor::new), count: inner.iter().product::<usize>() * outermost }
    }

    /// The threads that it takes.
    pub fn count(&self) -> usize {
        self.count
    }

    /// This thread's indices, if it has any.
    pub fn own(&self) -> Option<([u32; N], u32)> {
        let index =
            thread::block_idx_x() as usize * thread::block_dim_x() as usize + thread::thread_idx_x() as usize;
        (index < self.count).then(|| self.nth(index))
    }

    /// Those of the thread with this `index`.
    pub fn nth(&self, index: usize) -> ([u32; N], u32) {
        let (mut rest, mut inner) = (index, [0; N]);
        if self.count < 1 << 31 {
            let mut rest = rest as u32;
            (0..N).for_each(|axis| (rest, inner[axis]) = self.inner[axis].div_rem_short(rest));
            return (inner, rest);
        }
        for (size, own) in self.inner.iter().zip(&mut inner) {
            let (quotient, remainder) = size.div_rem(rest);
            (rest, *own) = (quotient, remainder as u32);
        }
        (inner, rest as u32)
    }
}
