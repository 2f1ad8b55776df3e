//! Cells as a loader of the portable skeleton, for tiles with two of them for each warp.

use super::{CELL_DEPTH, CELL_LINES, Cells};
use crate::element::Float;
use crate::gemm::Origin;
use crate::gemm::portable::Loader;
use crate::tile::{PARTS, Tile};
use core::ops::Range;
use warpsmith_simt::compact::Each;
use warpsmith_simt::mma::Factor;
use warpsmith_simt::thread;
use warpsmith_simt::warp::WARP_SIZE;

impl<T: Factor + Float<Real = f32>> Loader<T, false> for Cells {
    /// Where the lines start, and the next half of a cell along k.
    type Cursor = (Origin, u32);

    fn start(&self, origin: Origin, k: Range<usize>) -> Self::Cursor {
        (origin, (k.start / (CELL_DEPTH as usize / 2)) as u32)
    }

    fn fill(
        &self,
        (origin, next): &mut Self::Cursor,
        tile: Tile<T, false>,
        lines: u32,
        threads: u32,
    ) -> impl Fn(u32) + use<T> {
        assert!(lines == threads / WARP_SIZE * 2 * CELL_LINES);
        let (first, half) = (thread::thread_idx_x() / WARP_SIZE * 2, (*next).min(2 * self.along - 1));
        *next += 1;
        // They wait in registers during a step's products.
        let halves = [0, 1].each(|cell| {
            let down = origin.line as u32 / CELL_LINES + first + cell;
            let cell = self.start.offset(self.offset(origin.batch[1], down, half / 2));
            let at = |byte: u32| cell.offset(byte as usize);
            self.format.load::<T>(half % 2, |byte| at(byte).cast().load(), |byte| at(byte).cast().load())
        });
        move |part| {
            // Worked out ahead of the loop, the addresses would fill the registers.
            let thread = thread::opaque(thread::thread_idx_x());
            let lane = [thread / WARP_SIZE * 2 * CELL_LINES + thread % WARP_SIZE / 4 * 2, thread % 4 * 2];
            for index in 0..if part == PARTS - 1 { 8 } else { 0 } {
                let (cell, slice) = (index / 4, index % 4);
                for (i, &pair) in (0..).zip(&halves[cell as usize].unpack::<T>(slice as usize)) {
                    tile.at(lane, [cell * CELL_LINES + i % 2, 16 * slice + i / 2 * 8]).store(pair);
                }
            }
        }
    }
}
