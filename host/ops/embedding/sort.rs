//! Sorting ids on the device.

use crate::call::Call;
use crate::{DType, Result};
use warpsmith_kernels::element::Type;
use warpsmith_kernels::embedding::sort::{Args, DIGIT_BITS, SHARED_BYTES, Sorted, Step};
use warpsmith_kernels::embedding::{SORT, THREADS};
use warpsmith_kernels::ids::Ids;
use warpsmith_simt::Geometry;

/// Sorts `len` ids, at least one, into scratch, and reports any that are out of range.
pub fn sort(call: &mut Call, ids: Ids, len: usize) -> Result<Sorted> {
    // Each block reads the counts of all, so their number does not grow with the ids'.
    let chunk_len = len.div_ceil(call.multiprocessors() as usize).next_multiple_of(THREADS as usize);
    let chunks = len.div_ceil(chunk_len);
    let geometry = Geometry { shared_bytes: SHARED_BYTES, ..Geometry::new(call.blocks(chunks)?, THREADS) };
    let counts = call.scratch(DType::U32, &[chunks, THREADS as usize])?.pointer();
    let buffers = call.scratch(DType::I64, &[2, len, 2])?.pointer();

    let mut from = Sorted::ABSENT;
    for (pass, shift) in (0..=ids.limit.ilog2()).step_by(DIGIT_BITS as usize).enumerate() {
        let to = Sorted(buffers.offset(pass % 2 * len));
        for step in [Step::Count, Step::Place] {
            let args = Args { ids, from, to, counts, len, chunk_len, shift };
            // SAFETY: the counts give each of the `len` entries a place of its own in the other buffer.
            unsafe { call.launch(SORT.get(Type::U64, step), geometry, &args)? };
        }
        from = to;
    }
    Ok(from)
}
