//! The layout of a factor in shared memory.

use crate::element::{PACK_BYTES, Type};
use warpsmith_simt::wgmma::Descriptor;
use warpsmith_simt::{Plain, Shared};

/// Bytes in a row of a tile: one word in every bank.
pub const ROW_BYTES: u32 = 128;
/// A tile starts at a multiple of these bytes: the 8 rows after which the swizzle repeats.
pub const TILE_ALIGNMENT: u32 = 8 * ROW_BYTES;
/// The bits of an address that say which 16 bytes of its row it is in.
const CHUNK_BITS: u32 = ROW_BYTES - PACK_BYTES as u32;

/// The elements of k that one tile covers.
pub const fn depth(element: Type) -> u32 {
    ROW_BYTES / element.size() as u32
}

/// `DEPTH` steps of k for some rows of `A` or columns of `B`, which are both called its *lines*.
///
/// A row in memory is one line. If the tile is `TRANSPOSED`, it is one k of `DEPTH` lines, and further lines are
/// in further square panels. In row `r`, the 16-byte chunk `c` lies at `c ^ r % 8`, so that neither a row nor
/// a column of chunks meets a bank twice. TMA and `wgmma` call that the 128-byte swizzle.
#[derive(Clone, Copy)]
pub struct Tile<T, const TRANSPOSED: bool> {
    start: Shared<T>,
    /// The bytes of each row that have been skipped.
    skipped: u32,
}

impl<T: Plain, const TRANSPOSED: bool> Tile<T, TRANSPOSED> {
    /// Elements in a row.
    pub const DEPTH: u32 = ROW_BYTES / size_of::<T>() as u32;

    /// The tile at `start`, which is a multiple of [`TILE_ALIGNMENT`].
    pub fn new(start: Shared<T>) -> Self {
        Self { start, skipped: 0 }
    }

    /// The tile without its first `lines`: whole groups of 8. Of a part of a panel, [`at`](Self::at) then finds only
    /// as many further lines, and there is no descriptor.
    pub fn skip(self, lines: u32) -> Self {
        let in_panel = if TRANSPOSED { lines % Self::DEPTH } else { 0 };
        Self {
            start: self.start.offset((lines - in_panel) * Self::DEPTH),
            skipped: in_panel * size_of::<T>() as u32,
        }
    }

    /// The element at `lane + constant`, each a `[line, k]`. The two have no bit in common.
    ///
    /// The swizzle is applied to each, so that most of the constant ends up in the instruction's offset.
    pub fn at<U: Plain>(self, lane: [u32; 2], constant: [u32; 2]) -> Shared<U> {
        let [lane, constant] = [lane, constant].map(|place| {
            let bytes = Self::unswizzled(place);
            bytes ^ (bytes >> 3 & CHUNK_BITS)
        });
        self.start
            .cast::<u8>()
            .offset(lane ^ self.skipped ^ constant & CHUNK_BITS)
            .offset(constant & !CHUNK_BITS)
            .cast()
    }

    /// For `wgmma`: the part of the tile from `[line, k]` on.
    pub fn descriptor(self, place: [u32; 2]) -> Descriptor {
        Descriptor::new(self.start, Self::DEPTH * ROW_BYTES).offset(Self::unswizzled(place))
    }

    /// The `[line, k]` at a `row` and `column` of the memory.
    pub(crate) fn place(row: u32, column: u32) -> [u32; 2] {
        if TRANSPOSED { [row / Self::DEPTH * Self::DEPTH + column, row % Self::DEPTH] } else { [row, column] }
    }

    fn unswizzled([line, k]: [u32; 2]) -> u32 {
        // Each panel is transposed in place, so the mapping is its own inverse.
        let [row, column] = Self::place(line, k);
        row * ROW_BYTES + column * size_of::<T>() as u32
    }
}
