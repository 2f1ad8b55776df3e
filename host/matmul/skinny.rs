//! Which of the two skinny kernels a product gets, and with how many blocks and stages.

use super::choice::{Kernels, RESERVED_BYTES, Task};
use warpsmith_blocks::element::Type;
use warpsmith_blocks::gemm::skinny::{COLUMNS, Shape, hopper, portable};
use warpsmith_blocks::tile::{Ring, depth};
use warpsmith_kernels::matmul::gated;

/// The portable blocks that are worth sharing a multiprocessor, with fewer stages each.
const MOST_PORTABLE_BLOCKS: usize = 4;
/// The same with TMA. With one, the blocks that start early would crowd some multiprocessors and leave out others.
const TMA_BLOCKS: usize = 2;
const FEWEST_TMA_STAGES: u32 = 3;
/// Some multiprocessors get their data sooner than others. So a product of several waves has blocks of about so many bytes of k,
/// which go wherever there is room.
const SHORT_SHARE: usize = 16384;
const FEWEST_WAVES: usize = 3;

impl Task {
    /// Whether it has a kernel of this `shape`.
    pub fn has_skinny(&self, shape: Shape) -> bool {
        match self.kernels {
            Kernels::All if self.element == Type::E4m3 => {
                self.suits_skinny_tma(shape) && !shape.sums_in_order
            }
            Kernels::All => true,
            Kernels::Usual | Kernels::Conv { .. } | Kernels::ConvGradient(_) => false,
            Kernels::Gated => self.suits_skinny_tma(shape) || gated::SKINNY.variants().any(|&it| it == shape),
        }
    }

    pub fn suits_skinny_tma(&self, shape: Shape) -> bool {
        self.batch == [1, 1]
            && self.k >= self.skinny_tma_depth()
            && self.k.is_multiple_of(depth(self.element) as usize)
            && self.suits_hopper
            && self.tma_stages_fit(shape, FEWEST_TMA_STAGES, TMA_BLOCKS)
    }

    /// The elements of k in a stage with TMA.
    fn skinny_tma_depth(&self) -> usize {
        (hopper::WARPS * depth(self.element)) as usize
    }

    pub fn skinny_tma_steps(&self) -> usize {
        self.k.div_ceil(self.skinny_tma_depth())
    }

    /// The tiles that each block with TMA has, and those blocks.
    pub fn skinny_tma_blocks(&self) -> [usize; 2] {
        let tiles = self.n.div_ceil(COLUMNS as usize);
        let (even, short) = (
            tiles.div_ceil(TMA_BLOCKS * self.multiprocessors),
            (SHORT_SHARE / self.element.size() / self.k).max(1),
        );
        let share = if even >= FEWEST_WAVES * short { short } else { even };
        [share, tiles.div_ceil(share)]
    }

    /// Their stages, which are no more than their steps. If there are multiprocessors enough, a long block takes one whole.
    pub fn skinny_tma_stages(&self, shape: Shape) -> u32 {
        let [share, blocks] = self.skinny_tma_blocks();
        let steps = (share * self.skinny_tma_steps()).min(Ring::MOST_STAGES as usize) as u32;
        let together =
            if blocks <= self.multiprocessors && steps == Ring::MOST_STAGES { 1 } else { TMA_BLOCKS };
        (1..=steps).rfind(|&stages| self.tma_stages_fit(shape, stages, together)).unwrap_or(1)
    }

    fn tma_stages_fit(&self, shape: Shape, stages: u32, together: usize) -> bool {
        let bytes = hopper::shared_bytes(shape, self.m as u32, stages);
        self.device.admit(hopper::BOUNDS, bytes)
            && together as u32 * (bytes + RESERVED_BYTES) <= self.multiprocessor_shared_bytes
    }

    /// The stages of so many portable `blocks`. They leave room for those of the next launch, and for as many of their own
    /// as go round.
    pub fn skinny_stages(&self, shape: Shape, blocks: usize) -> u32 {
        let wanted = blocks.div_ceil(self.multiprocessors).clamp(2, MOST_PORTABLE_BLOCKS);
        let fits = |&stages: &u32| self.skinny_resident(shape, stages) >= wanted;
        portable::STAGES.into_iter().rfind(fits).unwrap_or(portable::STAGES[0])
    }

    pub fn skinny_resident(&self, shape: Shape, stages: u32) -> usize {
        let bytes = portable::shared_bytes(shape, stages);
        let fitting = self.multiprocessor_shared_bytes / (bytes + RESERVED_BYTES);
        if bytes <= self.device.shared_bytes { fitting as usize } else { 0 }
    }
}
