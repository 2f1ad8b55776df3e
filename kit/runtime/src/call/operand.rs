//! A view that a call has registered.

use crate::DType;
use crate::memory::Access;
use crate::tensor::{Dims, Layout};
use warpsmith_blocks::element::PACK_BYTES;
use warpsmith_simt::{Global, Plain};

/// A view that a [`Call`](super::Call) has registered, valid until that ends. Rearranging its layout is free, as long as
/// it reaches no new elements.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    /// What errors call it.
    pub name: &'static str,
    /// Its elements' type.
    pub dtype: DType,
    /// Where they lie.
    pub layout: Layout,
    /// Whether results are added to its contents.
    pub accumulate: bool,
    /// The address of the storage.
    pub(super) base: u64,
    /// The storage's size.
    pub(super) storage_bytes: usize,
    pub(super) call: u64,
    pub(super) access: Access,
    pub(super) is_ready: bool,
}

impl Operand {
    /// The same memory, with another layout.
    #[inline]
    pub fn with(&self, layout: Layout) -> Self {
        Self { layout, ..*self }
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> Dims {
        self.layout.shape
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.layout.rank()
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.layout.len()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether its elements are adjacent, in row-major order.
    #[inline]
    pub fn is_dense(&self) -> bool {
        self.layout.is_dense()
    }

    /// Whether all its axes but the last merge into one.
    pub fn rows_merge(&self) -> bool {
        self.layout.merged_stride(0..self.rank().saturating_sub(1)).is_some()
    }

    /// Whether a kernel may read it before its [wait](warpsmith_simt::thread::wait_for_previous_kernel). That is so
    /// for an input in a graph, unless an earlier call of that graph writes it: a replay starts when all before it is done.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    /// The address of the first element.
    #[inline]
    pub fn address(&self) -> u64 {
        self.base + (self.layout.offset * self.dtype.size()) as u64
    }

    /// The first element, as kernels take it.
    #[inline]
    pub fn pointer<T: Plain>(&self) -> Global<T> {
        // SAFETY: only an unsafe launch can take it to a kernel.
        unsafe { Global::at(self.address()) }
    }

    /// Whether the first element can start a 16-byte access.
    #[inline]
    pub fn is_aligned(&self) -> bool {
        self.address().is_multiple_of(PACK_BYTES as u64)
    }
}
