//! Reading ids, and reporting those that are out of range.

use crate::element::Type;
use warpsmith_simt::Global;
use warpsmith_simt::compact::from_fn;

/// A dense vector of ids, each meant to be below `limit`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Ids {
    /// Null if the operand is absent.
    pub base: Global<u8>,
    /// Not 0.
    pub limit: usize,
    /// Host memory for an id that is out of range, and the limit.
    pub mailbox: Global<[i64; 2]>,
    /// `U32`, `I32` or `I64`.
    pub element: Type,
    /// Whether they may be read before the wait for the previous kernel.
    pub is_ready: bool,
}

warpsmith_simt::host_only! {
    impl Ids {
        /// An operand that is absent.
        pub const ABSENT: Self = Self { base: Global::NULL, limit: 1, mailbox: Global::NULL, element: Type::U32, is_ready: true };
    }
}

impl Ids {
    /// Whether the call has this operand.
    pub fn is_present(&self) -> bool {
        !self.base.is_null()
    }

    /// As [`get`](Self::get), or `absent` if the operand is.
    pub fn get_or(&self, index: usize, absent: usize, report: bool) -> Option<usize> {
        if self.base.is_null() { Some(absent) } else { self.get(index, report) }
    }

    /// The id at `index`, or `None` if it is out of range. One of the threads that read it should `report`.
    pub fn get(&self, index: usize, report: bool) -> Option<usize> {
        self.check(self.read(index), report)
    }

    /// The id at `index`, in range or not.
    pub fn read(&self, index: usize) -> i64 {
        self.read_all([index])[0]
    }

    /// The ids at `indices`, with all the loads in flight at once.
    pub fn read_all<const N: usize>(&self, indices: [usize; N]) -> [i64; N] {
        match self.element {
            Type::I64 => from_fn(|i| self.base.cast::<i64>().offset(indices[i]).load()),
            Type::I32 => from_fn(|i| self.base.cast::<i32>().offset(indices[i]).load().into()),
            _ => from_fn(|i| self.base.cast::<u32>().offset(indices[i]).load().into()),
        }
    }

    /// The id at `index` if it is from 0 to `i32::MAX`, and otherwise some greater number. It has no branch on the type.
    pub fn read_short(&self, index: usize) -> u32 {
        let is_wide = self.element == Type::I64;
        let low = self.base.cast::<u32>().offset(index << u32::from(is_wide));
        let (low, high) = (low.load(), low.offset(1).load_if(is_wide, 0));
        if high == 0 { low } else { u32::MAX }
    }

    /// `id`, or `None` if it is out of range, as in [`get`](Self::get).
    pub fn check(&self, id: i64, report: bool) -> Option<usize> {
        if (id as usize) < self.limit {
            return Some(id as usize);
        }
        if report {
            self.mailbox.store_contended([id, self.limit as i64]);
        }
        None
    }
}
