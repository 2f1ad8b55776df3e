//! Which kernel multiplies by a quantised weight. Times are in the cycles of the [model](crate::matmul::cost), and fitted
//! to an H200.

use crate::matmul::candidates::TMA_LIMIT;
use crate::matmul::choice::BAND_ROWS;
use crate::matmul::cost::{LAUNCH_TIME, MEMORY_RATE, fold_time, overlapped};
use crate::matmul::groups::Groups;
use crate::matmul::problem::Problem;
use warpsmith_blocks::element::Type;
use warpsmith_blocks::gemm::Tiling;
use warpsmith_blocks::gemm::quantized::skinny::{self, Division};
use warpsmith_blocks::gemm::quantized::{CELL_DEPTH, CELL_LINES, Cells, hopper};
use warpsmith_blocks::tile::{depth, specialized};
use warpsmith_kernels::matmul::quantized::{HOPPER, PORTABLE_BLOCKS, PORTABLE_TILE, SKINNY};
use warpsmith_runtime::kit::Call;

const MOST_SKINNY_ROWS: usize = 32;
/// What a multiprocessor takes over a skinny block's cell, and what each row of its tile adds.
const SKINNY_CELL: [f64; 2] = [34.0, 1.8];
/// How much longer that is with half of its warps.
const FEW_WARPS: f64 = 1.4;
/// Such a block's start and end, and the bytes of `A` that it loads in a cycle.
const SKINNY_START: f64 = 2400.0;
const ROWS_RATE: f64 = 16.0;
const SKINNY_SPLITS: [usize; 6] = [1, 2, 3, 4, 8, 16];
/// A tile with more would take long over its slots.
const MOST_STRIPS: usize = 32;
/// With up to so many cells a block mostly waits, and loses nothing if it shares its multiprocessor.
const SHORT_BLOCK: u32 = 32;
/// A step on Hopper: for each row, besides, and at least for each row.
const HOPPER_STEP: [f64; 3] = [4.15, 575.0, 7.8];
const PORTABLE_STEP: f64 = 1100.0;
/// What a tile's start and its epilogue take, and the latter for each row.
const TILE_TIME: [f64; 2] = [1200.0, 24.0];
const MOST_SPLITS: usize = 16;

/// All that the choice depends on, besides the device.
pub struct Task {
    element: Type,
    b: Cells,
    /// The groups that would have rows if those were spread evenly, or else 1.
    matrices: usize,
    /// The rows of each.
    m: usize,
    n: usize,
    k: usize,
    all_rows: usize,
    is_grouped: bool,
    is_invariant: bool,
    has_hopper: bool,
    multiprocessors: usize,
}

#[derive(Clone, Copy)]
pub enum Kernel {
    Hopper,
    Portable { stages: u32 },
    Skinny { division: Division, shared_bytes: u32 },
}

#[derive(Clone, Copy)]
pub struct Choice {
    pub kernel: Kernel,
    /// Those of its tile.
    pub rows: u32,
    pub tiling: Tiling,
    time: f64,
}

fn fastest(choices: impl Iterator<Item = Choice>) -> Option<Choice> {
    choices.min_by(|a, b| a.time.total_cmp(&b.time))
}

impl Task {
    /// That of a flattened `problem`.
    pub fn new(call: &Call, problem: &Problem, b: Cells) -> Self {
        let (all_rows, n, k) = (problem.out.shape()[2], problem.out.shape()[3], problem.a.shape()[3]);
        let [matrices, m] = problem.groups.map_or([1, all_rows], Groups::evenly);
        Self {
            element: problem.element.on_device(),
            b,
            matrices,
            m,
            n,
            k,
            all_rows,
            is_grouped: problem.groups.is_some(),
            is_invariant: problem.is_invariant,
            has_hopper: call.capabilities().admit(specialized::BOUNDS, specialized::SHARED_BYTES)
                && problem.a.fits_tensor_map()
                && all_rows < TMA_LIMIT,
            multiprocessors: call.multiprocessors() as usize,
        }
    }

    pub fn choose(&self, call: &Call) -> Choice {
        fastest(self.tiled(call).chain(self.skinny(call, false)))
            .expect("each code has a tile on each device")
    }

    /// One launch for a gated product, if that beats two products and the gate's pass.
    pub fn choose_gated(&self, call: &Call) -> Option<Choice> {
        fastest(self.skinny(call, true)).filter(|it| it.time < 2.0 * (self.choose(call).time + LAUNCH_TIME))
    }

    /// That of one of the matrices, in tiles of this size, with k in steps of this `depth` and at most so many `splits`.
    fn tiling(&self, [rows, columns]: [u32; 2], depth: u32, splits: usize) -> Tiling {
        let (tiles, steps) = (
            [self.m.div_ceil(rows as usize), self.n.div_ceil(columns as usize)],
            self.k.div_ceil(depth as usize),
        );
        Tiling {
            batch: [1; 2],
            tiles,
            steps,
            steps_a_split: steps.div_ceil(splits),
            band: BAND_ROWS / rows as usize,
        }
    }

    /// The time of reading the weight once.
    fn reading(&self) -> f64 {
        let cells = self.matrices as f64 * f64::from(self.b.down) * f64::from(self.b.along);
        cells * f64::from(self.b.format.bytes()) / (MEMORY_RATE * self.multiprocessors as f64)
    }

    /// The time of adding up the splits of a `tiling`.
    fn folding(&self, tiling: &Tiling) -> f64 {
        let (splits, bytes) = (tiling.splits(), self.m as f64 * (self.n * size_of::<f32>()) as f64);
        if splits > 1 { fold_time(splits, bytes * splits as f64, self.multiprocessors) } else { 0.0 }
    }

    /// The kernels that sum in order, with each number of splits.
    fn tiled(&self, call: &Call) -> impl Iterator<Item = Choice> {
        let on_hopper = HOPPER
            .variants()
            .filter(|(code, _)| self.has_hopper && *code == self.b.format.code)
            .map(|&(_, rows)| {
                let ([a_row, besides, least], count) = (HOPPER_STEP, f64::from(rows));
                (
                    Kernel::Hopper,
                    [rows, hopper::COLUMNS],
                    CELL_DEPTH,
                    (a_row * count + besides).max(least * count),
                    1,
                )
            });
        let portable = (!self.has_hopper).then(|| {
            let resident = |stages| {
                call.resident_by_shared_bytes(PORTABLE_TILE.shared_bytes(self.element, stages))
                    .clamp(1, PORTABLE_BLOCKS)
            };
            let kernel = Kernel::Portable { stages: if resident(3) == PORTABLE_BLOCKS { 3 } else { 2 } };
            (
                kernel,
                [PORTABLE_TILE.rows, PORTABLE_TILE.columns],
                depth(self.element),
                PORTABLE_STEP,
                resident(2),
            )
        });
        let most_splits = if self.is_invariant || self.is_grouped { 1 } else { MOST_SPLITS };
        on_hopper.chain(portable).flat_map(move |(kernel, size @ [rows, _], depth, step, resident)| {
            (1..=most_splits).map(move |splits| {
                let tiling = self.tiling(size, depth, splits);
                let waves =
                    (self.matrices * tiling.count()).div_ceil(self.multiprocessors * resident as usize);
                let tile = tiling.steps_a_split as f64 * step + TILE_TIME[0] + TILE_TIME[1] * f64::from(rows);
                let time = overlapped([waves as f64 * tile, self.reading()]) + self.folding(&tiling);
                Choice { kernel, rows, tiling, time }
            })
        })
    }

    /// The skinny kernel, with each number of splits and of warps.
    fn skinny(&self, call: &Call, is_gated: bool) -> impl Iterator<Item = Choice> {
        // Groups differ, and a second tile would read its weight again.
        let wanted = (if self.is_grouped { 2 * self.m } else { self.m }).min(MOST_SKINNY_ROWS);
        let fitting =
            SKINNY.variants().filter(|&&(code, rows)| code == self.b.format.code && rows as usize >= wanted);
        let rows = fitting.map(|&(_, rows)| rows).min().expect("each code has the largest tile");
        let splits = match self.is_invariant || self.m > MOST_SKINNY_ROWS {
            true => &[],
            false => &SKINNY_SPLITS[..if is_gated || self.is_grouped { 1 } else { SKINNY_SPLITS.len() }],
        };
        splits.iter().flat_map(move |&splits| {
            [skinny::MOST_WARPS, skinny::MOST_WARPS / 2]
                .into_iter()
                .filter_map(move |warps| self.in_strips(call, rows, splits, warps, is_gated))
        })
    }

    /// With tiles of as few strips as fill whole waves of blocks, if those fit.
    fn in_strips(&self, call: &Call, rows: u32, splits: usize, warps: u32, is_gated: bool) -> Option<Choice> {
        let narrowest = self.tiling([rows, CELL_LINES], CELL_DEPTH, splits);
        let (columns_of_tiles, strips) = (self.matrices * narrowest.splits(), narrowest.tiles[1]);
        let waves = (columns_of_tiles * strips.div_ceil(MOST_STRIPS >> u32::from(is_gated)))
            .div_ceil(self.multiprocessors);
        let tiles = strips.min(waves * self.multiprocessors / columns_of_tiles);
        let division = Division {
            warps,
            rows: self.all_rows.min(rows as usize) as u32,
            strips: strips.div_ceil(tiles) as u32,
            wide_tiles: ((strips - 1) % tiles + 1) as u32,
            // More would not fit, and could overflow.
            cells: narrowest.steps_a_split.min(1 << 12) as u32,
            is_gated,
        };
        let needed = division.shared_bytes(self.b.format);
        let resident = call.resident_by_shared_bytes(needed);
        let tiling = Tiling { tiles: [narrowest.tiles[0], tiles], ..narrowest };
        let waves = (self.matrices * tiling.count()).div_ceil(self.multiprocessors);

        let has_few_warps = warps * resident.min(waves as u32) < skinny::MOST_WARPS;
        let cell =
            (SKINNY_CELL[0] + SKINNY_CELL[1] * f64::from(rows)) * if has_few_warps { FEW_WARPS } else { 1.0 };
        let loading = (2 * self.m) as f64 * f64::from(division.cells * CELL_DEPTH) / ROWS_RATE;
        let cells = division.with_gates(division.strips) * division.cells;
        let block = f64::from(cells) * cell + loading + SKINNY_START;
        let reading = self.reading() * if is_gated { 2.0 } else { 1.0 };
        let time = overlapped([waves as f64 * block, reading]) + self.folding(&tiling);
        // Blocks that start while the last launch is ending go wherever there is room, so these take too much for a second.
        let crowding =
            if waves == 1 && cells > SHORT_BLOCK { call.multiprocessor_shared_bytes() / 2 } else { 0 };
        let kernel = Kernel::Skinny {
            division,
            shared_bytes: needed.max(crowding.min(call.capabilities().shared_bytes)),
        };
        (resident > 0).then_some(Choice { kernel, rows, tiling, time })
    }
}
