//! Sorting ids on the device.

use crate::{DType, Result};
use warpsmith_blocks::element::Type;
use warpsmith_blocks::ids::Ids;
use warpsmith_kernels::embedding::sort::{
    Args, DIGIT_BITS, DIGITS, LONGEST_CHUNK, SHARED_BYTES, Sorted, Step,
};
use warpsmith_kernels::embedding::{SORT, STARTS, THREADS};
use warpsmith_runtime::kit::Call;
use warpsmith_simt::{Geometry, Global};

/// Shorter chunks would each take as long, and leave more counts to read.
const SHORTEST_CHUNK: usize = 2048;

/// Sorts `len` ids, at least one, into scratch, and reports any that are out of range. Unless `starts` is null, it
/// gets the first entry of each id below the limit, or `len` for one that does not occur.
pub fn sort(call: &mut Call, ids: Ids, len: usize, starts: Global<usize>) -> Result<Sorted> {
    // Each block reads the counts of all, so their number does not grow with the ids'.
    let chunk_len = len.div_ceil(call.multiprocessors() as usize).clamp(SHORTEST_CHUNK, LONGEST_CHUNK);
    let chunks = len.div_ceil(chunk_len);
    let geometry = Geometry::new(call.blocks(chunks)?, DIGITS).with_shared_bytes(SHARED_BYTES);
    let counts = call.scratch(DType::U32, &[chunks, DIGITS as usize])?.pointer();
    let buffers = call.scratch(DType::I64, &[2, len, 2])?.pointer();

    let mut args =
        Args { ids, from: Sorted::ABSENT, to: Sorted::ABSENT, counts, starts, len, chunk_len, shift: 0 };
    for (pass, shift) in (0..=ids.limit.ilog2()).step_by(DIGIT_BITS as usize).enumerate() {
        (args.to, args.shift) = (Sorted(buffers.offset(pass % 2 * len)), shift);
        for step in [Step::Count, Step::Place] {
            // SAFETY: the counts give each of the `len` entries a place of its own in the other buffer.
            unsafe { call.launch(SORT.get(Type::U64, step), geometry, &args)? };
        }
        args.from = args.to;
    }
    if !starts.is_null() {
        let geometry = Geometry::new(call.blocks(len.div_ceil(THREADS as usize))?, THREADS);
        // SAFETY: only the first entry of an id that is in range writes its start.
        unsafe { call.launch(STARTS.get(Type::U64, ()), geometry, &args)? };
    }
    Ok(args.from)
}
