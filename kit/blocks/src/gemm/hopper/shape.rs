//! The tiles that a block can have.

use crate::tile::specialized::{CONSUMER_WARPS, GROUP_WARPS};
use crate::tile::warpgroup::SLAB_ROWS;
use crate::tile::{PATCH_COLUMNS, ROW_BYTES, Release, Ring, Stages};

/// A block's tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// 64 or 128.
    pub rows: u32,
    /// 64, 128, 192 or 256.
    pub columns: u32,
    /// The rounded patches that a warp can have on their way out: 2 or 4. They compete with the stages for room.
    pub slots: u32,
    is_ping_pong: bool,
}

impl Shape {
    /// Loads the least for each product, but leaves the tensor cores idle during its epilogue.
    pub const WIDE: Self = Self { rows: 128, columns: 256, slots: 2, is_ping_pong: false };
    /// For results whose wide tiles would leave much of the last wave empty.
    pub const MEDIUM: Self = Self { rows: 128, columns: 192, slots: 4, is_ping_pong: false };
    /// The largest that hides its epilogue.
    pub const SQUARE: Self = Self { rows: 128, columns: 128, slots: 4, is_ping_pong: true };
    /// For FP8, where one consumer alone would leave the tensor cores idle between its steps.
    pub const COOPERATIVE_SQUARE: Self = Self { is_ping_pong: false, ..Self::SQUARE };
    /// For results with too few squares to go round.
    pub const SMALL: Self = Self { rows: 64, columns: 128, slots: 2, is_ping_pong: true };
    /// For many rows of few columns.
    pub const TALL: Self = Self { rows: 128, columns: 64, slots: 2, is_ping_pong: true };
    /// For the smallest results.
    pub const TINY: Self = Self { rows: 64, columns: 64, slots: 2, is_ping_pong: true };

    /// Whether each consumer has tiles of its own.
    pub const fn is_ping_pong(self) -> bool {
        self.is_ping_pong
    }

    /// Where a schedule cuts rows, those of `A` are loaded in multiples of so many.
    pub const fn cut_lines(self) -> u32 {
        self.rows / 4
    }

    /// A warp's patches, down and across.
    pub(super) const fn patches(self) -> [u32; 2] {
        [if self.is_ping_pong() { self.rows / SLAB_ROWS } else { 1 }, self.columns / PATCH_COLUMNS]
    }

    pub(super) const fn stages(self) -> Stages {
        Stages {
            bytes: (self.rows + self.columns) * ROW_BYTES,
            most: Ring::MOST_STAGES,
            producers: 2,
            readers: if self.is_ping_pong() { GROUP_WARPS } else { CONSUMER_WARPS },
            release: Release::InCluster,
        }
    }
}
