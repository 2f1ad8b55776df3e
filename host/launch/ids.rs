//! Ids as kernels take them.

use crate::Result;
use crate::call::{Call, Operand};
use crate::tensor::RawView;
use warpsmith_kernels::ids::Ids;

/// `ids` in row-major order, each to be checked against `limit` on the device.
pub fn ids(call: &mut Call, ids: &Operand, limit: usize) -> Result<Ids> {
    if limit == 0 && !ids.is_empty() {
        return Err(call.invalid(ids.name, "none, since there are no rows to choose from", ids.shape()));
    }
    let dense = if ids.is_dense() { *ids } else { call.dense_copy(ids)? };
    Ok(Ids {
        base: dense.pointer(),
        limit,
        mailbox: call.id_mailbox(ids.name)?,
        element: ids.dtype.on_device(),
    })
}

/// Each batch's length, from 0 to `most`, if they are given.
pub fn lengths(
    call: &mut Call,
    name: &'static str,
    view: Option<RawView>,
    batches: usize,
    most: usize,
) -> Result<Ids> {
    let Some(lengths) = call.optional_input(name, view)? else { return Ok(Ids::ABSENT) };
    call.expect_shape(&lengths, &[batches])?;
    ids(call, &lengths, most + 1)
}
