//! The memory behind a tensor. A borrow ends before its kernel does, so this is what tracks its users.

use super::pool::Pool;
use super::{Access, Uses};
use crate::{DType, Device, Result};
use std::sync::Arc;

/// Stands in for the address of memory that no kernel will touch: aligned, and not null.
const NOWHERE: u64 = 1 << 12;

pub struct Storage {
    pub device: Device,
    pub dtype: DType,
    pub address: u64,
    pub bytes: usize,
    pub uses: Uses,
    /// `None` if there are no bytes, or if they were only planned.
    pool: Option<Arc<Pool>>,
}

impl Storage {
    /// Memory with unspecified contents, allocated as part of the call that the pool's stream is enqueuing.
    pub fn new(pool: &Arc<Pool>, dtype: DType, bytes: usize) -> Result<Arc<Self>> {
        let mut storage = Self::without_memory(&pool.timeline.device, dtype, bytes);
        if bytes > 0 {
            storage.address = pool.allocate(bytes)?;
            storage.pool = Some(pool.clone());
            // Earlier work on the pool's stream may still be using the memory.
            storage.uses.add(&pool.timeline, Access::Write)?;
        }
        Ok(Arc::new(storage))
    }

    pub fn without_memory(device: &Device, dtype: DType, bytes: usize) -> Self {
        Self { device: device.clone(), dtype, address: NOWHERE, bytes, uses: Uses::default(), pool: None }
    }

    pub fn is_only_planned(&self) -> bool {
        self.pool.is_none() && self.bytes > 0
    }

    pub fn is_from(&self, pool: &Arc<Pool>) -> bool {
        self.pool.as_ref().is_some_and(|own| Arc::ptr_eq(own, pool))
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        // Memory that cannot be ordered is leaked rather than reused too early.
        if let Some(pool) = &self.pool
            && self.uses.hand_over(&pool.timeline).is_ok()
        {
            pool.free(self.address, self.bytes);
        }
    }
}
