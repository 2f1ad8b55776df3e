//! How long a product takes with some tile: a small model, fitted to an H100 and an H200.
//!
//! Times are in cycles of a multiprocessor, and only their ratios matter. Rates are bytes in a cycle, for each one.

use super::choice::{Choice, Finish, Task, Tile};
use super::factor::Alignment;
use super::groups::Grouping;
use warpsmith_blocks::gemm::{hopper, portable, skinny};
use warpsmith_blocks::tile::{PATCH_ROWS, depth};
use warpsmith_kernels::matmul::scaled;

/// Hopper's tiles, with the blocks in a cluster and the time of one step along k.
pub const HOPPER_STEPS: [(hopper::Shape, u32, f64); 10] = [
    (hopper::Shape::WIDE, 2, 1020.0),
    (hopper::Shape::WIDE, 1, 1030.0),
    (hopper::Shape::MEDIUM, 2, 780.0),
    (hopper::Shape::MEDIUM, 1, 785.0),
    (hopper::Shape::SQUARE, 2, 545.0),
    (hopper::Shape::SQUARE, 1, 520.0),
    (hopper::Shape::SMALL, 1, 300.0),
    (hopper::Shape::TALL, 2, 335.0),
    (hopper::Shape::TALL, 1, 330.0),
    (hopper::Shape::TINY, 1, 245.0),
];

/// The same for FP8, whose steps are twice as deep.
pub const FP8_STEPS: [(hopper::Shape, u32, f64); 8] = [
    (hopper::Shape::WIDE, 2, 1040.0),
    (hopper::Shape::WIDE, 1, 1060.0),
    (hopper::Shape::MEDIUM, 2, 850.0),
    (hopper::Shape::MEDIUM, 1, 855.0),
    (hopper::Shape::COOPERATIVE_SQUARE, 2, 535.0),
    (hopper::Shape::COOPERATIVE_SQUARE, 1, 540.0),
    (hopper::Shape::SMALL, 1, 385.0),
    (hopper::Shape::TINY, 1, 255.0),
];

/// The portable tiles for each size of element, with the time of a step.
pub const PORTABLE_STEPS: [(usize, portable::Shape, f64); 13] = [
    (1, scaled::PORTABLE_TILE, 900.0),
    (2, portable::Shape::WIDE, 1460.0),
    (2, portable::Shape::SQUARE, 850.0),
    (2, portable::Shape::MEDIUM, 480.0),
    (2, portable::Shape::SMALL, 290.0),
    (2, portable::Shape::THIN, 130.0),
    (4, portable::Shape::SQUARE, 4900.0),
    (4, portable::Shape::MEDIUM, 2700.0),
    (4, portable::Shape::SMALL, 1400.0),
    (4, portable::Shape::TINY, 730.0),
    (4, portable::Shape::THIN, 540.0),
    (8, portable::Shape::SQUARE, 1700.0),
    (8, portable::Shape::THIN, 230.0),
];
/// The ragged tiles, likewise.
pub const RAGGED_STEPS: [(portable::Shape, f64); 2] =
    [(portable::Shape::SMALL, 850.0), (portable::Shape::THIN, 450.0)];
/// The skinny tiles' rows, likewise.
pub const SKINNY_STEPS: [(u32, f64); 2] = [(8, 56.0), (16, 60.0)];
/// What one of their steps also waits, with k in quarters and in order. The blocks of a multiprocessor hide each other's.
const SKINNY_WAITS: [f64; 2] = [65.0, 110.0];
/// How much longer their step takes if the lines of `B` start in the middle of a sector.
const SKINNY_MISALIGNED: f64 = 1.7;
const SKINNY_START: f64 = 1100.0;
/// A step of theirs with TMA, what each row adds, and the least that it takes with k in order.
const TMA_SKINNY_STEP: f64 = 240.0;
const TMA_SKINNY_ROW: f64 = 9.0;
const TMA_SKINNY_CHAIN: f64 = 800.0;
/// What their start takes where they leave no room to set up beside the last launch.
const TMA_SKINNY_CROWDED: f64 = 1800.0;
/// Their copies are long runs, which memory gives sooner.
const SKINNY_MEMORY_RATE: f64 = 15.0;
/// What they gain by setting up beside the previous kernel.
const HEAD_START: f64 = 350.0;
/// What a portable block's step takes however few others share its multiprocessor: this share of its time, and a wait
/// that is longer for wider elements.
const ALONE: f64 = 0.75;
const WAIT_A_BYTE: f64 = 100.0;
/// How much longer a 16-bit step takes if only the next stage is on its way.
const TWO_STAGES: f64 = 1.08;
const BLOCK_START: f64 = 1400.0;

/// The time that four warps take over each sum, for each kind of [`Finish`].
const FINISH_TIMES: [f64; 7] = [0.09, 0.13, 0.25, 0.27, 0.12, 0.35, 0.33];
/// What an unpacked epilogue takes besides, for each of Hopper's tiles.
const UNPACKED_START: f64 = 900.0;
/// How much sooner eight warps are done.
const TWO_CONSUMERS: f64 = 0.62;

/// What TMA takes over a line of a tile.
const LINE_TIME: f64 = 1.6;
/// What the whole device takes over each line that ends within a tile.
const SHORT_LINE_TIME: f64 = 0.08;
/// What a convolution's multiprocessor takes over a line that ends within a sector, or lies past the end.
const RAGGED_LINE_TIME: f64 = 6.5;
/// How much more a line costs if it starts in the middle of a sector.
const MISALIGNED: f64 = 2.1;
/// How much longer a step of the widest tile takes in groups of up to two tiles. Then `B` mostly comes from memory, and four
/// stages do not hide the wait.
const FEW_STAGES: f64 = 1.2;
const CACHE_RATE: f64 = 50.0;
pub const MEMORY_RATE: f64 = 14.0;

pub const LAUNCH_TIME: f64 = 2600.0;
const FOLD_RATE: f64 = 10.0;
const FOLD_TIME_A_SPLIT: f64 = 65.0;

/// The time of the launch that folds so many `splits`, where each of the `multiprocessors` gets its share of their `bytes`.
pub fn fold_time(splits: usize, bytes: f64, multiprocessors: usize) -> f64 {
    LAUNCH_TIME + bytes / (FOLD_RATE * multiprocessors as f64) + FOLD_TIME_A_SPLIT * splits as f64
}

/// Whether to pad an operand with so many `launches`, which move so many `bytes`, to spare TMA so many ragged `lines`.
pub fn padding_pays(lines: f64, launches: u32, bytes: usize, multiprocessors: u32) -> bool {
    let gain = lines * RAGGED_LINE_TIME - bytes as f64 / MEMORY_RATE;
    gain / f64::from(multiprocessors) > f64::from(launches) * LAUNCH_TIME
}

/// The time of things that overlap, though not fully.
pub fn overlapped<const N: usize>(times: [f64; N]) -> f64 {
    times.iter().map(|time| time.powi(4)).sum::<f64>().sqrt().sqrt()
}

impl Task {
    /// The time of all launches of `choice`, whose tile takes so long over a `step`.
    pub fn time(&self, choice: &Choice, step: f64) -> f64 {
        let ([m, n, k], tiling) = ([self.m, self.n, self.k].map(|size| size as f64), &choice.tiling);
        let (matrices, size) = ((self.batch[0] * self.batch[1]) as f64, self.element.size() as f64);
        let moving = |bytes: f64, rate: f64| matrices * bytes / (rate * self.multiprocessors as f64);
        let is_misaligned = |i: usize| self.alignment[i] == Alignment::Pack && !choice.copies[i];
        let weights = [0, 1].map(|i| if is_misaligned(i) { MISALIGNED } else { 1.0 });
        // Each tile across reads all of `A`, and each one down all of `B`.
        let lines = [m * tiling.tiles[1] as f64, n * self.tiles_down(choice)];

        let finish = FINISH_TIMES[if tiling.splits() > 1 { Finish::Packed } else { self.finish } as usize];
        let computing = match choice.tile {
            Tile::Hopper(shape, cluster) => {
                let short_lines = [0, 1].map(|i| match self.transposed[i] {
                    false if !self.k.is_multiple_of(depth(self.element) as usize) => lines[i],
                    true if self.ends_within_a_panel(i) && !choice.copies[i] => {
                        k * tiling.tiles[1 - i] as f64
                    }
                    _ => 0.0,
                });
                let own = [m.min(shape.rows.into()), n.min(shape.columns.into()) / f64::from(cluster)];
                let step = step.max(LINE_TIME * (own[0] * weights[0] + own[1] * weights[1]));
                let are_short = self.grouping == Some(Grouping::Rows) && m <= f64::from(2 * shape.rows);
                let step = if are_short && shape == hopper::Shape::WIDE { step * FEW_STAGES } else { step };
                let making_up = SHORT_LINE_TIME * matrices * (short_lines[0] + short_lines[1]);
                self.on_hopper(choice, shape, step, finish) + making_up
            }
            Tile::Portable(shape) | Tile::Ragged(shape) => self.portably(choice, shape, step, finish),
            Tile::Skinny(shape) if self.suits_skinny_tma(shape) => {
                let ([share, blocks], steps) = (self.skinny_tma_blocks(), self.skinny_tma_steps());
                let together = blocks.div_ceil(self.multiprocessors) as f64;
                let step = together * weights[1] * (TMA_SKINNY_STEP + TMA_SKINNY_ROW * m);
                let step = step.max(if shape.sums_in_order { TMA_SKINNY_CHAIN } else { 0.0 });
                let tile = steps as f64 * step + SKINNY_START * (together / 2.0).max(1.0);
                share as f64 * tile + if together > 1.0 { TMA_SKINNY_CROWDED } else { 0.0 }
            }
            Tile::Skinny(shape) => {
                let together = tiling.count().div_ceil(self.multiprocessors) as f64;
                let steps =
                    self.k.next_multiple_of(skinny::portable::DEPTH as usize) / depth(self.element) as usize;
                let step = if is_misaligned(1) { step * SKINNY_MISALIGNED } else { step };
                let wait = SKINNY_WAITS[usize::from(shape.sums_in_order)];
                steps as f64 * (together * step + wait / together) + together * SKINNY_START
            }
        };
        let from_cache = moving((lines[0] * weights[0] + lines[1] * weights[1]) * k * size, CACHE_RATE);
        let is_skinny = matches!(choice.tile, Tile::Skinny(_));
        let from_memory =
            moving((m + n) * k * size, if is_skinny { SKINNY_MEMORY_RATE } else { MEMORY_RATE });
        let mut time = overlapped([computing, from_cache, from_memory]);

        if is_skinny {
            time -= HEAD_START;
        }
        if let splits @ 2.. = tiling.splits() {
            let bytes = m * n * (splits * self.element.real().size()) as f64;
            time += fold_time(splits, matrices * bytes, self.multiprocessors);
        }
        for (lines, _) in [m, n].into_iter().zip(choice.copies).filter(|(_, is_copied)| *is_copied) {
            time += LAUNCH_TIME + moving(2.0 * lines * k * size, MEMORY_RATE);
        }
        time
    }

    /// Groups of rows are uneven, so for them it is an average over some sizes.
    fn tiles_down(&self, Choice { tile, tiling, .. }: &Choice) -> f64 {
        const QUARTERS: [usize; 5] = [2, 3, 4, 5, 6];
        match self.grouping {
            Some(Grouping::Rows) => {
                let tiles = QUARTERS.map(|quarters| (self.m * quarters).div_ceil(4 * tile.size()[0]));
                tiles.iter().sum::<usize>() as f64 / tiles.len() as f64
            }
            _ => tiling.tiles[0] as f64,
        }
    }

    fn on_hopper(
        &self,
        choice @ Choice { tile, tiling, .. }: &Choice,
        shape: hopper::Shape,
        step: f64,
        finish: f64,
    ) -> f64 {
        let pieces = (tiling.count() / tiling.tiles[0]) as f64 * self.tiles_down(choice);
        let waves = (pieces / self.room(*tile) as f64).ceil();
        let (product, finish) =
            (tiling.steps_a_split as f64 * step, f64::from(shape.rows * shape.columns) * finish);
        let finish = finish + if self.finish == Finish::Unpacked { UNPACKED_START } else { 0.0 };
        match shape.is_ping_pong() {
            true => (waves - 1.0) * product.max((product + finish) / 2.0) + product + finish,
            false => waves * (product + finish * TWO_CONSUMERS),
        }
    }

    fn portably(
        &self,
        Choice { tile, tiling, .. }: &Choice,
        shape: portable::Shape,
        mut step: f64,
        finish: f64,
    ) -> f64 {
        let waves = tiling.count().div_ceil(self.room(*tile)) as f64;
        let together = tiling.count().div_ceil(self.multiprocessors) as f64 / waves;
        if self.element.size() == 2 && self.stages(*tile) == 2 {
            step *= TWO_STAGES;
        }
        if shape.rows == PATCH_ROWS && self.element.size() == size_of::<f32>() {
            // It multiplies only the rows that exist, four at a time.
            step *= 0.25 + 0.75 * self.m.min(PATCH_ROWS as usize).div_ceil(4) as f64 / 4.0;
        }
        let step = (step * together).hypot(ALONE * step + WAIT_A_BYTE * self.element.size() as f64);
        let rows = self.m.next_multiple_of(PATCH_ROWS as usize).min(shape.rows as usize);
        let finish = rows as f64 * f64::from(shape.columns) * finish + BLOCK_START;
        waves * (tiling.steps_a_split as f64 * step + finish * together.sqrt())
    }
}
