//! Moving 16 bytes that are off alignment, with aligned accesses.

use crate::element::PACK_BYTES;
use core::hint::select_unpredictable;
use core::ops::Range;
use warpsmith_simt::Global;
use warpsmith_simt::compact::from_fn;

/// Aligned bytes.
pub type Chunk = [u32; 4];
/// How many.
pub const CHUNK_BYTES: u32 = PACK_BYTES as u32;

/// The chunk that holds the byte `at`, and how far into it that is.
pub fn locate(at: Global<u8>) -> (Global<Chunk>, u32) {
    (at.with_address(at.address() & !u64::from(CHUNK_BYTES - 1)).cast(), at.address() as u32 % CHUNK_BYTES)
}

/// The 16 bytes that start `shift` bytes into `chunks`. Selecting keeps them in registers, where an index would not.
pub fn cut<const CHUNKS: usize>(chunks: [Chunk; CHUNKS], shift: u32) -> Chunk {
    if CHUNKS == 1 {
        return chunks[0];
    }
    let words = chunks.as_flattened();
    let words: [u32; 6] = from_fn(|i| select_unpredictable(shift & 8 == 0, words[i], words[i + 2]));
    let words: [u32; 5] = from_fn(|i| select_unpredictable(shift & 4 == 0, words[i], words[i + 1]));
    from_fn(|i| funnel([words[i], words[i + 1]], shift % 4))
}

/// The word that starts so many `bytes` into two.
pub(crate) fn funnel([low, high]: [u32; 2], bytes: u32) -> u32 {
    ((u64::from(high) << 32 | u64::from(low)) >> (bytes * 8)) as u32
}

/// The two chunks from which to [`cut`] the 16 bytes that start `shift` bytes into the `first`.
///
/// Only the `wanted` of those bytes need exist, and the rest are unspecified. With none, all are zeros.
pub fn load_both((first, shift): (Global<Chunk>, u32), wanted: Range<i32>) -> [Chunk; 2] {
    const BYTES: i32 = CHUNK_BYTES as i32;
    let (any, [start, end]) =
        (wanted.start < wanted.end, [wanted.start, wanted.end.min(BYTES)].map(|byte| byte + shift as i32));
    [
        first.load_part_if(any & (start < BYTES), start..end),
        first.offset(1).load_part_if(any & (end > BYTES), start - BYTES..end - BYTES),
    ]
}

/// Writes the `wanted` of the eight 16-bit halves of `chunk`. Unless that is all of them, they go one by one.
pub fn store_halves(at: Global<Chunk>, chunk: Chunk, wanted: Range<i32>) {
    if (wanted.start <= 0) & (wanted.end >= 8) {
        at.store(chunk);
    } else if wanted.start < wanted.end {
        for half in 0..8 {
            let value = (chunk[half / 2] >> (half % 2 * 16)) as u16;
            at.cast().offset(half).store_if(wanted.contains(&(half as i32)), value);
        }
    }
}

/// What one thread moves of a row that is copied between any even addresses: the bytes for one chunk of the destination.
#[derive(Clone, Copy)]
pub struct InTransit {
    loaded: [Chunk; 2],
    shift: u32,
    to: Global<Chunk>,
    wanted: [i32; 2],
}

impl InTransit {
    /// The most chunks that a row of so many `bytes` touches, if its address is a multiple of `alignment`.
    pub const fn chunks(bytes: usize, alignment: usize) -> usize {
        (bytes + PACK_BYTES.saturating_sub(alignment)).div_ceil(PACK_BYTES)
    }

    /// Loads the chunk with this `index`, if the row of so many `bytes` has one. With no source, it is zeros.
    pub fn load(from: Option<Global<u8>>, to: Global<u8>, bytes: usize, index: usize) -> Self {
        let (chunks, before) = locate(to);
        let offset = (index * PACK_BYTES).wrapping_sub(before as usize);
        let start = if index == 0 { before as i32 } else { 0 };
        let end = (bytes as isize - offset as isize).clamp(0, PACK_BYTES as isize) as i32;
        let source = locate(from.unwrap_or(to).offset(offset));
        let loaded = load_both(source, start..if from.is_some() { end } else { 0 });
        Self { loaded, shift: source.1, to: chunks.offset(index), wanted: [start, end] }
    }

    /// Writes it.
    pub fn store(self) {
        store_halves(self.to, cut(self.loaded, self.shift), self.wanted[0] / 2..self.wanted[1] / 2);
    }
}
