//! A view that a call has registered.

use crate::DType;
use crate::tensor::{Dims, Layout};
use warpsmith_kernels::element::PACK_BYTES;
use warpsmith_simt::{Global, Plain};

/// Valid until its call ends. Rearranging its layout is free, as long as it reaches no new elements.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    /// What errors call it.
    pub name: &'static str,
    pub dtype: DType,
    pub layout: Layout,
    /// Whether results are added to its contents.
    pub accumulate: bool,
    /// The address of the storage.
    pub(super) base: u64,
    /// The storage's size.
    pub(super) storage_bytes: usize,
}

impl Operand {
    pub fn with(&self, layout: Layout) -> Self {
        Self { layout, ..*self }
    }

    pub fn shape(&self) -> Dims {
        self.layout.shape
    }

    pub fn rank(&self) -> usize {
        self.layout.rank()
    }

    pub fn len(&self) -> usize {
        self.layout.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn is_dense(&self) -> bool {
        self.layout.is_dense()
    }

    /// The address of the first element.
    pub fn address(&self) -> u64 {
        self.base + (self.layout.offset * self.dtype.size()) as u64
    }

    /// The first element, as kernels take it.
    pub fn pointer<T: Plain>(&self) -> Global<T> {
        Global::at(self.address())
    }

    /// Whether the storage has all of the 16 aligned bytes that hold the last element.
    pub fn last_pack_is_in_storage(&self) -> bool {
        let end = || self.address() + (self.layout.span() * self.dtype.size()) as u64;
        self.storage_bytes.is_multiple_of(PACK_BYTES) && self.base.is_multiple_of(PACK_BYTES as u64)
            || end().next_multiple_of(PACK_BYTES as u64) <= self.base + self.storage_bytes as u64
    }

    /// Whether the first element can start a 16-byte access.
    pub fn is_aligned(&self) -> bool {
        self.address().is_multiple_of(PACK_BYTES as u64)
    }
}
