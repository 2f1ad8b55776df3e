//! How a factor gets into the stages.

use crate::gemm::Origin;
use crate::tile::Tile;
use warpsmith_simt::mbarrier::Mbarrier;
use warpsmith_simt::tma::{Eviction, TensorMap};
use warpsmith_simt::{Plain, Shared, cluster};

/// What one block needs of a factor, for one piece of work.
#[derive(Clone, Copy)]
pub struct Need {
    /// Its first line.
    pub origin: Origin,
    /// The lines of a tile.
    pub lines: u32,
    /// The blocks of the cluster that need the same: 1 or 2. A loader may have each load a part for both.
    pub blocks: u32,
}

/// Loads one factor's [`Tile`]s of `T`. It runs on one thread, which has 24 registers.
pub trait Loader<T> {
    /// Whether its tiles are transposed. Only 16-bit ones can be.
    fn is_transposed(&self) -> bool;

    /// Whether all that it reads is ready. It then starts while the previous kernel runs.
    fn is_ready(&self) -> bool {
        false
    }

    /// How many of the lines that are needed it fills. TMA is slow to make up lines that do not exist, and their sums
    /// are dropped anyway.
    fn lines(&self, need: Need) -> u32 {
        need.lines
    }

    /// A function that starts filling the tile of a step along k, with copies that complete on a barrier. They write
    /// every byte of those lines once, with zeros beyond the end of k.
    fn start(&self, maps: [&TensorMap; 2], need: Need) -> impl FnMut(u32, Shared<T>, Mbarrier);
}

/// A batch of matrices. The axes of its tensor maps are k and the lines, then the second and first batch axes.
/// Unless it is transposed, the second map loads just the lines that are left at the end of a matrix.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct Dense {
    /// 1 for each batch axis that the factor has, and 0 where it is broadcast.
    pub batch_steps: [u32; 2],
    /// The lines of a matrix.
    pub size: u32,
    /// The lines that one load moves.
    pub lines: u32,
    /// Whether the lines come before k.
    pub transposed: bool,
    /// Whether L2 should give it up first.
    pub streams: bool,
    /// Whether it may be read before the wait for the previous kernel.
    pub is_ready: bool,
}

impl<T: Plain> Loader<T> for Dense {
    fn is_transposed(&self) -> bool {
        self.transposed
    }

    fn is_ready(&self) -> bool {
        self.is_ready
    }

    fn lines(&self, need: Need) -> u32 {
        let left = self.size.saturating_sub(need.origin.line as u32).min(need.lines);
        if self.transposed { left.next_multiple_of(Tile::<T, true>::DEPTH) } else { left }
    }

    fn start(
        &self,
        [whole, last]: [&TensorMap; 2],
        Need { origin, lines, blocks }: Need,
    ) -> impl FnMut(u32, Shared<T>, Mbarrier) {
        let (this, first) = (*self, cluster::block_rank() * (blocks - 1) * self.lines);
        let load = this.loading(origin, blocks);
        move |step, tile, filled| {
            let mut line = first;
            while line < lines {
                load(if line + this.lines > lines { last } else { whole }, [line, step], tile, filled);
                line += blocks * this.lines;
            }
        }
    }
}

impl Dense {
    /// A function that starts one load for so many `blocks`: of a map, from a line of the tile at `origin`, and for a step.
    pub(in crate::gemm) fn loading<T: Plain>(
        self,
        origin: Origin,
        blocks: u32,
    ) -> impl Fn(&TensorMap, [u32; 2], Shared<T>, Mbarrier) {
        let [outer, inner] = [0, 1].map(|axis| origin.batch[axis] * self.batch_steps[axis]);
        let (depth, eviction) = (Tile::<T, false>::DEPTH, self.streams.then(Eviction::first));
        move |map, [line, step], tile, filled| {
            let (from, k, to) = (origin.line as u32 + line, step * depth, tile.offset(line * depth));
            let at = if self.transposed { [from, k, inner, outer] } else { [k, from, inner, outer] };
            if blocks == 1 {
                map.load(at, to, filled, eviction)
            } else {
                map.multicast(at, to, filled, 0b11, eviction)
            }
        }
    }
}
