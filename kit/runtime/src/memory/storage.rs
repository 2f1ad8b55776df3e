//! The memory behind a tensor. A borrow ends before its kernel does, so this is what tracks its users.

use super::loans::Loans;
use super::pool::Pool;
use super::{Access, Timeline, Uses};
use crate::backend::Owner;
use crate::backend::cpu::{Claim, History};
use crate::{DType, Device, Result};
use std::ops::Range;
use std::sync::Arc;

/// Stands in for the address of memory that no kernel will touch: aligned, and not null.
const NOWHERE: u64 = 1 << 12;

pub struct Storage {
    pub device: Device,
    pub dtype: DType,
    pub address: u64,
    pub bytes: usize,
    pub uses: Uses,
    pub loans: Loans,
    /// What the CPU executor checks the order of its uses against.
    history: Option<Arc<History>>,
    /// `None` if there are no bytes of ours, or if they were only planned.
    origin: Option<Origin>,
}

/// Who takes the memory back.
enum Origin {
    Pool(Arc<Pool>),
    /// Another library, in the order of this stream.
    Foreign(Arc<Timeline>, Owner),
}

impl Storage {
    /// Memory with unspecified contents, allocated as part of the call that the pool's stream is enqueuing.
    pub fn new(pool: &Arc<Pool>, dtype: DType, bytes: usize) -> Result<Arc<Self>> {
        let mut storage = Self::without_memory(&pool.timeline.device, dtype, bytes);
        if bytes > 0 {
            storage.address = pool.allocate(bytes)?;
            storage.origin = Some(Origin::Pool(pool.clone()));
            storage.history = pool.history.clone();
            // Earlier work on the pool's stream may still be using the memory.
            storage.uses.add(&pool.timeline, Access::Write)?;
        }
        Ok(Arc::new(storage))
    }

    /// Another library's memory, which `owner` keeps alive.
    pub fn foreign(timeline: &Arc<Timeline>, dtype: DType, address: u64, bytes: usize, owner: Owner) -> Self {
        let mut storage = Self::without_memory(&timeline.device, dtype, bytes);
        storage.origin = Some(Origin::Foreign(timeline.clone(), owner));
        storage.history = (!timeline.device.is_gpu()).then(Arc::default);
        // An empty buffer may be null, which kernels take for an operand that is absent.
        storage.address = if bytes > 0 { address } else { NOWHERE };
        storage
    }

    pub fn without_memory(device: &Device, dtype: DType, bytes: usize) -> Self {
        let (uses, loans, history, origin) = Default::default();
        Self { device: device.clone(), dtype, address: NOWHERE, bytes, uses, loans, history, origin }
    }

    /// A use of these `elements`, if the order of its uses is checked.
    pub fn claim(&self, elements: Range<usize>, access: Access) -> Option<Claim> {
        let address = |index: usize| self.address + (index * self.dtype.size()) as u64;
        Some(Claim {
            history: self.history.clone()?,
            bytes: address(elements.start)..address(elements.end),
            access,
        })
    }

    pub fn is_only_planned(&self) -> bool {
        self.origin.is_none() && self.bytes > 0
    }

    pub fn is_from(&self, pool: &Arc<Pool>) -> bool {
        matches!(&self.origin, Some(Origin::Pool(own)) if Arc::ptr_eq(own, pool))
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        match self.origin.take() {
            Some(Origin::Pool(pool)) if self.uses.hand_over(&pool.timeline).is_ok() => {
                pool.free(self.address, self.bytes)
            }
            Some(Origin::Foreign(timeline, owner)) if self.uses.hand_over(&timeline).is_ok() => {
                // The owner may write all of it.
                let claim = self.claim(0..self.bytes / self.dtype.size(), Access::Write);
                debug_assert!(timeline.queue.check_order(claim.as_slice()).is_ok());
                drop(owner)
            }
            // Memory that cannot be ordered is leaked rather than reused too early.
            origin => std::mem::forget(origin),
        }
    }
}
