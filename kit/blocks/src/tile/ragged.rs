//! Tensor maps whose tiles can end at any row: for sequences of unequal lengths, and for pages.
//!
//! The axis of the rows has [`ROWS`] of them, and a tile starts as many before its end as are wanted, so TMA takes the rest
//! to be outside. The next axis is an offset into the whole tensor. The last takes those `ROWS` off again, by a product
//! that wraps around in 64 bits.

/// The length of the axis of the rows, and the coordinate along the last.
pub const ROWS: u32 = 1 << 30;
/// That times this many bytes is 2^64.
pub const WRAPPING_STRIDE: u64 = 1 << 34;

/// What a step along each axis of the tensor adds to the offset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Steps {
    pub batch: u32,
    pub matrix: u32,
    pub row: u32,
}

impl Steps {
    /// Those of any tensor that has one matrix.
    pub const ONE_MATRIX: Self = Self { batch: 0, matrix: 0, row: 1 };

    /// The outer coordinates of a tile of so many `rows`, from `[batch, matrix, row]` on, of which only those `left` exist.
    pub fn place(&self, [batch, matrix, row]: [u32; 3], left: i32, rows: u32) -> [u32; 3] {
        let count = rows.min(left.max(0) as u32);
        [ROWS - count, batch * self.batch + matrix * self.matrix + (row + count) * self.row, ROWS]
    }
}
