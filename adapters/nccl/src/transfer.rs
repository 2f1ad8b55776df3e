//! One call's traffic, as NCCL and its stand-in on the host both take it.

use std::ffi::c_void;
use warpsmith::DType;
use warpsmith::kit::Operand;

/// How the ranks' elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduce {
    /// Their sum. Integers wrap around.
    Sum,
    /// Their sum over the number of ranks, for floats.
    Mean,
    /// The least. What a NaN gives is not specified.
    Min,
    /// The greatest, likewise.
    Max,
}

/// Adjacent elements on the device.
#[derive(Clone, Copy)]
pub struct Buffer {
    address: u64,
    pub len: usize,
    pub dtype: DType,
}

impl Buffer {
    /// Of an `operand` that is dense.
    pub fn of(operand: &Operand) -> Self {
        Self { address: operand.address(), len: operand.len(), dtype: operand.dtype }
    }

    pub fn pointer(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    pub fn bytes(self) -> usize {
        self.len * self.dtype.size()
    }
}

/// Where there are two buffers, the second is written.
#[derive(Clone, Copy)]
pub enum Transfer {
    AllReduce(Reduce, Buffer, Buffer),
    ReduceScatter(Reduce, Buffer, Buffer),
    AllGather(Buffer, Buffer),
    Broadcast {
        root: usize,
        buffer: Buffer,
    },
    /// Each with the other side's rank.
    Exchange {
        sent: Option<(Buffer, usize)>,
        received: Option<(Buffer, usize)>,
    },
}
