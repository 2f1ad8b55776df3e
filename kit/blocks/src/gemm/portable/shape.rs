//! The tiles that a block can have.

use crate::element::{Element, Type};
use crate::tile::{PATCH_COLUMNS, PATCH_ROWS, ROW_BYTES, Staging};
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Arch, Bounds, Geometry};

/// A block's tile, and how its warps divide it. Each has some rows of 64 columns, and a slice of each stage's depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// 16, 32, 64 or 128.
    pub rows: u32,
    /// 64, 128 or 256.
    pub columns: u32,
    warp_rows: u32,
    slices: u32,
}

impl Shape {
    /// Loads the least for each product. 16-bit factors need that to keep the tensor cores busy.
    pub const WIDE: Self = Self { rows: 128, columns: 256, warp_rows: 64, slices: 1 };
    /// Two blocks share a multiprocessor, so that one multiplies while the other finishes.
    pub const SQUARE: Self = Self { rows: 128, columns: 128, warp_rows: 64, slices: 1 };
    /// For results with too few squares to go round.
    pub const MEDIUM: Self = Self { rows: 64, columns: 128, warp_rows: 32, slices: 1 };
    /// For small results.
    pub const SMALL: Self = Self { rows: 64, columns: 64, warp_rows: 32, slices: 2 };
    /// For the smallest results of f32, which takes so much longer.
    pub const TINY: Self = Self { rows: 32, columns: 64, warp_rows: 32, slices: 4 };
    /// For a few rows, whose speed is that of reading `B`. `A` cannot be transposed.
    pub const THIN: Self = Self { rows: 16, columns: 64, warp_rows: 16, slices: 4 };

    /// The fewest and the most stages that a block can have.
    pub const STAGES: [u32; 2] = [2, 4];

    /// Whether one warp adds up all of k for each sum, in order.
    pub const fn sums_in_order(self) -> bool {
        self.slices == 1
    }

    /// Threads in a block.
    pub const fn threads(self, element: Type) -> u32 {
        self.rows / self.warp_rows(element)
            * (self.columns / PATCH_COLUMNS)
            * self.slices(element)
            * WARP_SIZE
    }

    /// Shared memory for a block with so many `stages`. It serves the sums afterwards.
    pub const fn shared_bytes(self, element: Type, stages: u32) -> u32 {
        let patches = if self.slices > 1 { self.warp_rows / PATCH_ROWS } else { 1 };
        let sums =
            self.threads(element) / WARP_SIZE * patches * Staging::<u8>::LEN * element.real().size() as u32;
        if stages * self.stage_bytes() > sums { stages * self.stage_bytes() } else { sums }
    }

    /// The geometry of a launch of so many `blocks`.
    pub fn geometry(self, element: Type, blocks: u32, stages: u32) -> Geometry {
        Geometry::new(blocks, self.threads(element)).with_shared_bytes(self.shared_bytes(element, stages))
    }

    /// Blocks that a multiprocessor has registers for.
    pub const fn blocks_per_sm(self, element: Type) -> u32 {
        // FP8 has a step's product beside the sums.
        let copies = if element.size() == 1 { 2 } else { 1 };
        let threads = match copies * self.warp_rows(element) * element.real().size() as u32 {
            256.. => 256,
            128.. => 384,
            _ => 512,
        };
        threads / self.threads(element)
    }

    /// The patches of each warp.
    pub const fn patches<T: Element>(self) -> usize {
        (self.warp_rows(T::TYPE) / PATCH_ROWS) as usize
    }

    /// The launch bounds.
    pub const fn bounds<T: Element>(self, arch: Arch) -> Bounds {
        Bounds::new(arch, self.threads(T::TYPE), self.blocks_per_sm(T::TYPE))
    }

    /// A tile of `A`, and then one of `B`.
    pub(super) const fn stage_bytes(self) -> u32 {
        (self.rows + self.columns) * ROW_BYTES
    }

    /// A stage of f64 has only two instructions' depth.
    pub(super) const fn slices(self, element: Type) -> u32 {
        if element.size() == size_of::<f64>() && self.slices > 2 { 2 } else { self.slices }
    }

    /// No more than the rows whose sums fill 128 registers.
    const fn warp_rows(self, element: Type) -> u32 {
        let most = 256 / element.real().size() as u32;
        if self.warp_rows < most { self.warp_rows } else { most }
    }
}

/// A tile's shape, and whether `A` and `B` are transposed.
pub type Variant = (Shape, bool, bool);
