//! Ids as kernels take them.

use crate::call::{Call, Operand};
use crate::tensor::RawView;
use crate::{DType, Result};
use warpsmith_blocks::ids::Ids;

impl Call<'_> {
    /// `ids` in row-major order, each to be checked against `limit` on the device. The stream's next wait reports
    /// one that is out of range.
    pub fn ids(&mut self, ids: &Operand, limit: usize) -> Result<Ids> {
        if !matches!(ids.dtype, DType::U32 | DType::I32 | DType::I64) {
            return Err(self.invalid(ids.name, "u32, i32 or i64", ids.dtype));
        }
        if limit == 0 && !ids.is_empty() {
            return Err(self.invalid(ids.name, "none, since there are no rows to choose from", ids.shape()));
        }
        let dense = if ids.is_dense() { *ids } else { self.dense_copy(ids)? };
        Ok(Ids {
            base: dense.pointer(),
            limit,
            mailbox: self.id_mailbox(ids.name)?,
            element: ids.dtype.on_device(),
            is_ready: dense.is_ready(),
        })
    }

    /// Each batch's length, from 0 to `most`, if they are given.
    pub fn lengths(
        &mut self,
        name: &'static str,
        view: Option<RawView>,
        batches: usize,
        most: usize,
    ) -> Result<Ids> {
        let Some(lengths) = self.optional_input(name, view)? else { return Ok(Ids::ABSENT) };
        self.expect_shape(&lengths, &[batches])?;
        self.ids(&lengths, most + 1)
    }
}
