//! The product of a few rows, whose time is that of reading `B` once: a layer's projections in decoding.
//!
//! Its tiles have so few columns that all multiprocessors get some with k whole, which saves the fold's launch. `B` is the
//! tensor cores' left factor, so that 8 rows fill the right one. A stage has a [`Tile`] of each factor for each warp, one
//! after another along k. [`hopper`] and [`portable`] fill the stages, and share the rest.

pub mod hopper;
pub mod portable;

use super::epilogue::staged::{Run, finish_groups};
use super::epilogue::{self, Epilogue};
use super::gated;
use crate::element::Float;
use crate::tile::Tile;
use warpsmith_simt::compact::Each;
use warpsmith_simt::mma::{self, Factor};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Shared, thread};

/// The columns of a tile: one left factor of the tensor cores.
pub const COLUMNS: u32 = 16;

/// A block's tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// 8 or 16. With more, copying `A` into each block costs more than the large tiles' fold.
    pub rows: u32,
    /// Whether one warp adds up all of k for each sum, as the large tiles do. Otherwise each has a part, which is sooner done.
    pub sums_in_order: bool,
    /// Whether the product is [gated](mod@gated). Its first scalar is then 1, and its epilogue only scales.
    pub is_gated: bool,
}

impl Shape {
    /// The right factors that its rows fill.
    pub const fn octets(self) -> usize {
        self.rows as usize / 8
    }

    /// Those of its result.
    pub const fn columns(self) -> u32 {
        if self.is_gated { COLUMNS / 2 } else { COLUMNS }
    }
}

/// A warp's part in the sums of a tile with `R` octets, among so many `WARPS`.
struct Sums<const R: usize, const WARPS: u32> {
    shape: Shape,
    warp: u32,
    values: [[f32; 4]; R],
}

impl<const R: usize, const WARPS: u32> Sums<R, WARPS> {
    fn new(shape: Shape) -> Self {
        Self { shape, warp: thread::thread_idx_x() / WARP_SIZE, values: [[0.0; 4]; R] }
    }

    /// This warp's first row, its octets, and its slice of k.
    fn part(&self) -> (u32, usize, u32) {
        if self.shape.sums_in_order { (8 * self.warp, 1, 0) } else { (0, R, self.warp) }
    }

    fn has_part(&self) -> bool {
        self.part().0 < self.shape.rows
    }

    /// Adds this warp's part of a stage. For a slice of k and a column of `B` or a row of `A`, `b` and `a` give a tile and
    /// the line in it.
    fn add<T: Factor>(
        &mut self,
        b: impl Fn(u32, u32) -> (Tile<T, false>, u32),
        a: impl Fn(u32, u32) -> (Tile<T, false>, u32),
    ) {
        let ((top, octets, first), lane) = (self.part(), warp::lane_id_x());
        let depth = Tile::<T, false>::DEPTH;
        let load = |(tile, line): (Tile<T, false>, u32), own: u32, k: u32| {
            mma::load_matrices::<false>(tile.at([line, depth / 8 * own], [0, k]))
        };
        for index in 0..if self.shape.sums_in_order { WARPS } else { 1 } {
            for k in (0..2).map(|half| half * depth / 2) {
                let columns =
                    [0, depth / 4].each(|half| load(b(first + index, lane % 16), lane / 16, k + half));
                for (octet, sums) in self.values.iter_mut().enumerate() {
                    if octet < octets {
                        let rows = load(a(first + index, top + 8 * octet as u32 + lane % 8), lane / 8, k);
                        (0..2).for_each(|half| {
                            mma::multiply::<T>(sums, columns[half], rows.as_chunks().0[half])
                        });
                    }
                }
            }
        }
    }

    /// Joins all warps' sums in the `room`, by slice, row and column, and finishes the tile whose `corner` has these four
    /// indices. `meet` is a barrier of the warps.
    fn finish<T: Float<Real = f32>, E: Epilogue, const G: usize>(
        self,
        args: &epilogue::Args,
        corner: [usize; 4],
        room: Shared<f32>,
        meet: impl Fn(),
    ) {
        let (shape, (top, octets, slice)) = (self.shape, self.part());
        let at =
            |slice: u32, row: u32, column: u32| room.offset((slice * shape.rows + row) * COLUMNS + column);
        meet();
        if self.has_part() {
            let own = at(slice, top + warp::lane_id_x() % 4 * 2, warp::lane_id_x() / 4);
            for i in 0..4 * R {
                let (row, column) = (i / 4 * 8 + i % 2, i / 2 % 2 * 8);
                if i / 4 < octets {
                    own.offset(row as u32 * COLUMNS + column as u32).store(self.values[i / 4][i % 4]);
                }
            }
        }
        meet();
        // A thread has `G` rows of one column, so that what the epilogue reads is in flight together.
        let (columns, thread) = (shape.columns(), thread::thread_idx_x());
        let (row, column, down) = (thread / columns, thread % columns, WARPS * WARP_SIZE / columns);
        let first = [corner[0], corner[1], corner[2] + row as usize, corner[3] + column as usize];
        let rows = (args.size[0] - corner[2]).min(shape.rows as usize) as u32;
        if row >= rows || first[3] >= args.size[1] {
            return;
        }
        let run = Run { first, step: down as usize, count: (rows - row).div_ceil(down) };
        finish_groups::<T, E, 1, G, G>(args, run, |group| {
            let (row, slices) =
                ((row + group as u32 * down) % shape.rows, if shape.sums_in_order { 1 } else { WARPS });
            let sum = |column| {
                (1..slices).fold(at(0, row, column).load(), |sum, slice| sum + at(slice, row, column).load())
            };
            match shape.is_gated {
                true => [sum(column) * gated::activated(args, [sum(columns + column)])[0]],
                false => [sum(column)],
            }
        });
    }
}
