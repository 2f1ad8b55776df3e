//! Filling tiles with `cp.async`.

use super::swizzle::{ROW_BYTES, Tile};
use crate::element::PACK_BYTES;
use warpsmith_simt::{Global, Plain, async_copy, thread};

const THREADS_A_ROW: u32 = ROW_BYTES / PACK_BYTES as u32;

/// A factor in global memory, from some line and k on. Its start and stride are multiples of 16 bytes.
#[derive(Clone, Copy)]
pub struct Source<T> {
    /// The first element.
    pub start: Global<T>,
    /// Elements between lines or, if it is transposed, between steps of k.
    pub stride: usize,
    /// The lines that exist.
    pub lines: usize,
    /// The steps of k that exist.
    pub depth: usize,
}

/// One thread's part in copying a factor, tile after tile along k. What lies outside the factor becomes 0.
pub struct TileCopy<T, const TRANSPOSED: bool> {
    /// What is left, with `start` at this thread's first element.
    rest: Source<T>,
    lane: [u32; 2],
}

impl<T: Plain, const TRANSPOSED: bool> TileCopy<T, TRANSPOSED> {
    const DEPTH: u32 = Tile::<T, TRANSPOSED>::DEPTH;
    const PACK: u32 = Self::DEPTH / THREADS_A_ROW;

    /// Starts at the beginning of `source`.
    pub fn new(source: Source<T>) -> Self {
        let thread = thread::thread_idx_x();
        let lane = Tile::<T, TRANSPOSED>::place(thread / THREADS_A_ROW, thread % THREADS_A_ROW * Self::PACK);
        let mut copy = Self { rest: source, lane };
        copy.rest.start = copy.address(lane);
        copy
    }

    /// Starts copying the next tile, if there is one. It has so many `lines`, and the block so many `threads`.
    pub fn next_into(&mut self, tile: Tile<T, TRANSPOSED>, lines: u32, threads: u32) {
        let rows_a_pass = threads / THREADS_A_ROW;
        let place = |pass: u32| Tile::<T, TRANSPOSED>::place(pass * rows_a_pass, 0);
        let copy = |place, valid: u32| {
            let (to, from) = (tile.at(self.lane, place), self.address(place).cast());
            async_copy::copy::<[u32; 4]>(to, from, valid * size_of::<T>() as u32);
        };
        let left = [self.rest.lines.min(lines as usize), self.rest.depth.min(Self::DEPTH as usize)]
            .map(|n| n as u32);
        if left[0] == lines && left[1] == Self::DEPTH {
            (0..lines / rows_a_pass).map(place).for_each(|place| copy(place, Self::PACK));
        } else if left[1] > 0 {
            let valid = |place: [u32; 2]| {
                let [lines, depth] = [0, 1].map(|i| left[i].saturating_sub(self.lane[i] + place[i]));
                let (rows, columns) = if TRANSPOSED { (depth, lines) } else { (lines, depth) };
                if rows > 0 { columns.min(Self::PACK) } else { 0 }
            };
            // Unrolled, the edges' masks would take the registers of the product.
            (0..thread::opaque(lines / rows_a_pass)).map(place).for_each(|place| copy(place, valid(place)));
        }
        self.rest.start = self.address([0, Self::DEPTH]);
        self.rest.depth = self.rest.depth.saturating_sub(Self::DEPTH as usize);
    }

    fn address(&self, [line, k]: [u32; 2]) -> Global<T> {
        let (row, column) = if TRANSPOSED { (k, line) } else { (line, k) };
        self.rest.start.offset(row as usize * self.rest.stride).offset(column as usize)
    }
}
