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
use warpsmith_blocks::gemm::quantized::{CELL_DEPTH, Cells, hopper};
use warpsmith_blocks::tile::{depth, specialized};
use warpsmith_kernels::matmul::quantized::{HOPPER, PORTABLE_BLOCKS, PORTABLE_TILE, SKINNY};
use warpsmith_runtime::kit::Call;

const MOST_SKINNY_ROWS: usize = 32;
/// A skinny block's step, what each row of its tile adds, and its start and end.
const SKINNY_STEP: [f64; 2] = [330.0, 10.0];
const SKINNY_START: f64 = 700.0;
/// How much longer such a block takes with no others to hide its waits.
const ALONE: f64 = 1.45;
/// Its wait for each window, and the bytes of `A` that it loads in a cycle.
const WINDOW_WAIT: f64 = 150.0;
const WINDOW_RATE: f64 = 20.0;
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
    Skinny(Division),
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
                let bytes = self.m as f64 * (self.n * tiling.splits() * size_of::<f32>()) as f64;
                let fold = if tiling.splits() > 1 {
                    fold_time(tiling.splits(), bytes, self.multiprocessors)
                } else {
                    0.0
                };
                Choice {
                    kernel,
                    rows,
                    tiling,
                    time: overlapped([waves as f64 * tile, self.reading()]) + fold,
                }
            })
        })
    }

    /// The skinny kernel, with each division of k.
    fn skinny(&self, call: &Call, is_gated: bool) -> impl Iterator<Item = Choice> {
        // Groups differ, and a second tile would read its weight again.
        let wanted = (if self.is_grouped { 2 * self.m } else { self.m }).min(MOST_SKINNY_ROWS);
        let fitting =
            SKINNY.variants().filter(|&&(code, rows)| code == self.b.format.code && rows as usize >= wanted);
        let rows = fitting.map(|&(_, rows)| rows).min().expect("each code has the largest tile");
        let divisions =
            if self.is_invariant || self.m > MOST_SKINNY_ROWS { 0 } else { 4 - u32::from(is_gated) };
        (0..divisions).filter_map(move |slices_log2| {
            let least = Division {
                slices_log2,
                rows: self.all_rows.min(rows as usize) as u32,
                window_log2: 0,
                is_gated,
            };
            let (tiling, steps) =
                (self.tiling([rows, least.columns()], CELL_DEPTH, 1), least.steps(self.b.along));
            let together = (self.matrices * tiling.count()) as f64 / self.multiprocessors as f64;
            let resident = |division: Division| {
                call.resident_by_shared_bytes(division.shared_bytes(&self.b))
                    .min(skinny::bounds(rows).blocks_per_sm)
            };
            // It leaves room for a block of the next launch.
            let wanted =
                Some(resident(least).min(together.ceil().max(2.0) as u32)).filter(|&blocks| blocks > 0)?;
            let windows =
                (0..=steps.next_power_of_two().ilog2()).map(|window_log2| Division { window_log2, ..least });
            let division = windows.take_while(|&division| resident(division) >= wanted).last()?;

            let loading = (2 * self.m * self.k) as f64 / WINDOW_RATE
                + WINDOW_WAIT * f64::from(steps.div_ceil(1 << division.window_log2));
            let block = f64::from(steps) * (SKINNY_STEP[0] + SKINNY_STEP[1] * f64::from(rows))
                + SKINNY_START
                + loading;
            let computing = block * together.hypot(ALONE);
            let time = overlapped([computing, self.reading() * if is_gated { 2.0 } else { 1.0 }]);
            Some(Choice { kernel: Kernel::Skinny(division), rows, tiling, time })
        })
    }
}
