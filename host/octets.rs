//! Operands for kernels that take rows eight elements at a time.

use crate::{DType, Result};
use warpsmith_blocks::element::PACK_BYTES;
use warpsmith_kernels::octets::{OCTET, Octets};
use warpsmith_runtime::kit::{Call, Operand};
use warpsmith_simt::warp::WARP_SIZE;

/// The stride from one matrix to the next, if the leading axes merge.
fn batch_stride(operand: &Operand) -> Option<usize> {
    operand.layout.merged_stride(0..operand.rank().saturating_sub(2))
}

/// An `operand` of at least one axis, whose leading axes merge.
pub fn of(operand: &Operand) -> Octets {
    let mut axes =
        operand.layout.axes().rev().map(|(size, stride)| (size, if size > 1 { stride } else { 0 }));
    let [(width, column), (_, row)] = [(); 2].map(|()| axes.next().unwrap_or((1, 0)));
    let (matrix, size) = (batch_stride(operand).unwrap_or(0), operand.dtype.size());
    let offsets = operand.address() as usize | ((matrix | row) * size);
    let is_packed =
        column == 1 && width.is_multiple_of(OCTET) && offsets.is_multiple_of(PACK_BYTES.min(OCTET * size));
    Octets { start: operand.pointer(), strides: [matrix, row, column], width, is_packed }
}

/// `input`, or a copy if its leading axes do not merge.
pub fn read(call: &mut Call, input: &Operand) -> Result<Octets> {
    Ok(of(&if batch_stride(input).is_some() { *input } else { call.dense_copy(input)? }))
}

/// `output`, or scratch in its place.
pub fn written(call: &mut Call, output: &Operand) -> Result<Octets> {
    Ok(of(&if batch_stride(output).is_some() { *output } else { call.staged(output, false)? }))
}

/// The threads of a block that has a row of this `width`.
pub fn threads(width: usize, most: u32) -> u32 {
    (width.div_ceil(OCTET).clamp(1, most as usize) as u32).next_multiple_of(WARP_SIZE)
}

pub fn expect_f32_or_narrower(call: &Call, operand: &Operand) -> Result<()> {
    match operand.dtype {
        DType::F64 => Err(call.invalid(operand.name, "f16, bf16 or f32", DType::F64)),
        _ => Ok(()),
    }
}
