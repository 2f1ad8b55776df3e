//! Which kernel multiplies by a quantised weight, and its launch.
//!
//! Times are in the cycles of the [model](crate::matmul::cost). They are estimates from the instructions, and not fitted.

use super::Registered;
use crate::Result;
use crate::matmul::candidates::TMA_LIMIT;
use crate::matmul::choice::BAND_ROWS;
use crate::matmul::cost::fold_time;
use crate::matmul::factor::Factor;
use crate::matmul::groups::Groups;
use crate::matmul::launch::in_splits;
use crate::matmul::problem::{Problem, as_matrix};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::gemm::groups::MaybeGrouped;
use warpsmith_blocks::gemm::quantized::skinny::{self, Division};
use warpsmith_blocks::gemm::quantized::{CELL_DEPTH, CELL_LINES, Cells, Code, hopper};
use warpsmith_blocks::gemm::{Tiling, portable};
use warpsmith_blocks::tile::{depth, specialized};
use warpsmith_kernels::matmul::packing::{self, REORDER, ReorderArgs};
use warpsmith_kernels::matmul::quantized::{HOPPER, PORTABLE, PORTABLE_BLOCKS, PORTABLE_TILE, SKINNY};
use warpsmith_runtime::kit::{Call, Operand};
use warpsmith_simt::{Geometry, Global};

/// Up to so many rows, the skinny kernel does no more than read the weight.
const FEW_ROWS: usize = 8;
const MOST_SKINNY_ROWS: usize = 32;
/// The most rows of `A`, times slices of k, that its stages have room for.
const MOST_STAGED_ROWS: u32 = 64;
/// The skinny blocks that keep a multiprocessor's share of memory busy.
const SKINNY_BLOCKS: usize = 2;
/// A step on Hopper: for each row, besides, and at least.
const HOPPER_STEP: [f64; 3] = [4.0, 100.0, 300.0];
const PORTABLE_STEP: f64 = 1100.0;
/// What a tile's start and its epilogue take, and the latter for each row.
const TILE_TIME: [f64; 2] = [1200.0, 12.0];
const MOST_SPLITS: usize = 16;

/// A flattened problem, and its weight.
#[derive(Clone, Copy)]
struct Product<'a> {
    problem: &'a Problem<'a>,
    cells: Cells,
    /// The groups that would have rows if those were spread evenly, or else 1.
    matrices: usize,
    /// The rows of each.
    m: usize,
    n: usize,
    k: usize,
    has_hopper: bool,
    multiprocessors: usize,
}

pub fn run(call: &mut Call, problem: &Problem, weight: &Registered) -> Result<()> {
    let a = weight.order.map_or(Ok(problem.a), |order| reordered(call, &problem.a, &order))?;
    let (product, a) = (Product::new(call, problem, weight.cells), factor(call, &a)?);
    if product.is_skinny() {
        return product.skinny(call, &a, None);
    }
    let (rows, tiling) = product.fastest_tiling(call);
    let multiply =
        |call: &mut Call, problem: &Problem| Product { problem, ..product }.tiled(call, &a, rows, &tiling);
    match tiling.splits() {
        1 => multiply(call, problem),
        splits => in_splits(call, problem, splits, multiply),
    }
}

/// Computes a gated product if one launch can, and says whether it has.
pub fn run_gated(call: &mut Call, problem: &Problem, [value, gate]: &[Registered; 2]) -> Result<bool> {
    let cells = Cells { is_ready: value.cells.is_ready && gate.cells.is_ready, ..value.cells };
    let product = Product::new(call, problem, cells);
    if !product.is_skinny() || cells.format != gate.cells.format || value.order.or(gate.order).is_some() {
        return Ok(false);
    }
    let a = factor(call, &problem.a)?;
    product.skinny(call, &a, Some(gate.cells.start)).map(|()| true)
}

fn factor(call: &mut Call, a: &Operand) -> Result<Factor> {
    Factor::in_place(a, false, false).map_or_else(|| Factor::copy_of(call, a, false), Ok)
}

/// A copy of `a` with its columns in this `order`.
fn reordered(call: &mut Call, a: &Operand, order: &Operand) -> Result<Operand> {
    let (rows, k, strides) = (a.shape()[2], a.shape()[3], a.layout.strides);
    let pitch = k.next_multiple_of(2 * a.dtype.lanes());
    let copy = call.scratch(a.dtype, &[rows, pitch])?;
    call.prefill_for_initcheck(&copy)?;
    let args = ReorderArgs {
        from: a.pointer(),
        strides: [strides[2], strides[3]],
        to: copy.pointer(),
        pitch,
        order: order.pointer(),
        k: Divisor::new(k),
        len: a.len(),
    };
    let threads = packing::BOUNDS.threads;
    let geometry = Geometry::new(call.blocks(a.len().div_ceil(threads as usize))?, threads);
    // SAFETY: the order is a permutation of the columns, and each thread has an element of the copy.
    unsafe { call.launch(REORDER.get(a.dtype.on_device().bits(), ()), geometry, &args)? };
    Ok(as_matrix(copy.with(copy.layout.slice(1, ..k)?)))
}

impl<'a> Product<'a> {
    fn new(call: &Call, problem: &'a Problem, cells: Cells) -> Self {
        let (rows, n, k) = (problem.out.shape()[2], problem.out.shape()[3], problem.a.shape()[3]);
        let [matrices, m] = problem.groups.map_or([1, rows], Groups::evenly);
        let has_hopper = call.capabilities().admit(specialized::BOUNDS, specialized::SHARED_BYTES)
            && problem.a.fits_tensor_map()
            && rows < TMA_LIMIT;
        Self {
            problem,
            cells,
            matrices,
            m,
            n,
            k,
            has_hopper,
            multiprocessors: call.multiprocessors() as usize,
        }
    }

    fn code(&self) -> Code {
        self.cells.format.code
    }

    fn is_skinny(&self) -> bool {
        let fills_hopper =
            2 * self.matrices * self.n.div_ceil(hopper::COLUMNS as usize) >= self.multiprocessors;
        !self.problem.is_invariant
            && self.m <= if self.has_hopper && fills_hopper { FEW_ROWS } else { MOST_SKINNY_ROWS }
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

    /// The schedule of tiles of so many `rows`, and its most pieces.
    fn schedule(&self, call: &mut Call, rows: u32, tiling: &Tiling) -> Result<(MaybeGrouped, u32)> {
        let Problem { groups, out, .. } = self.problem;
        let pieces = call.blocks(
            groups.map_or(tiling.count(), |groups| groups.most_pieces(rows as usize, tiling.tiles[1])),
        )?;
        Ok((Groups::schedule(*groups, call, out, rows as usize, tiling)?, pieces))
    }

    /// The rows of the best tile that sums in order, and its tiling.
    fn fastest_tiling(&self, call: &Call) -> (u32, Tiling) {
        let element = self.problem.element.on_device();
        let on_hopper = HOPPER.variants().filter(|(code, _)| self.has_hopper && *code == self.code()).map(
            |&(_, rows)| {
                let [a_row, besides, least] = HOPPER_STEP;
                ([rows, hopper::COLUMNS], CELL_DEPTH, least.max(a_row * f64::from(rows) + besides), 1)
            },
        );
        let portable = (!self.has_hopper).then(|| {
            (
                [PORTABLE_TILE.rows, PORTABLE_TILE.columns],
                depth(element),
                PORTABLE_STEP,
                self.portable_blocks(call, 2),
            )
        });
        let may_split = !self.problem.is_invariant && self.problem.groups.is_none();
        let timed = on_hopper.chain(portable).flat_map(|(size @ [rows, _], depth, step, resident)| {
            (1..=if may_split { MOST_SPLITS } else { 1 }).map(move |splits| {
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
                (waves as f64 * tile + fold, rows, tiling)
            })
        });
        let (_, rows, tiling) =
            timed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("each code has a tile on each device");
        (rows, tiling)
    }

    /// The portable blocks that share a multiprocessor, with so many `stages`.
    fn portable_blocks(&self, call: &Call, stages: u32) -> u32 {
        let element = self.problem.element.on_device();
        call.resident_by_shared_bytes(PORTABLE_TILE.shared_bytes(element, stages)).clamp(1, PORTABLE_BLOCKS)
    }

    fn tiled(&self, call: &mut Call, a: &Factor, rows: u32, tiling: &Tiling) -> Result<()> {
        let (element, b, epilogue) = (self.problem.element.on_device(), self.cells, self.problem.epilogue());
        let (schedule, pieces) = self.schedule(call, rows, tiling)?;
        if self.has_hopper {
            let loaded_rows = epilogue.size[0].min(rows as usize) as u32;
            let maps = [a.whole_for_hopper(call, loaded_rows, false)?.1];
            let (args, geometry) = (
                hopper::Args { maps, loaded_rows, b, schedule, epilogue },
                specialized::geometry(pieces.min(call.multiprocessors())),
            );
            // SAFETY: the map, the cells and the epilogue keep to the operands, and each element of a result is in one piece.
            return unsafe { call.launch(HOPPER.get(element, (self.code(), rows)), geometry, &args) };
        }
        let stages = if self.portable_blocks(call, 3) == PORTABLE_BLOCKS { 3 } else { 2 };
        let args = portable::Args { a: a.for_portable(), b, k: self.k, schedule, epilogue, stages };
        // SAFETY: copies, the cells and the epilogue stop at the problem's sizes, and each element of a result is in one block.
        unsafe {
            call.launch(
                PORTABLE.get(element, self.code()),
                PORTABLE_TILE.geometry(element, pieces, stages),
                &args,
            )
        }
    }

    fn skinny(&self, call: &mut Call, a: &Factor, gate: Option<Global<u8>>) -> Result<()> {
        let (b, epilogue) = (self.cells, self.problem.epilogue());
        // Groups differ, and a second tile would read its weight again.
        let wanted = (if self.problem.groups.is_some() { 2 * self.m } else { self.m }).min(MOST_SKINNY_ROWS);
        let fitting =
            SKINNY.variants().filter(|&&(code, rows)| code == b.format.code && rows as usize >= wanted);
        let tile_rows = fitting.map(|&(_, rows)| rows).min().expect("each code has the largest tile");

        let (rows, bounds) = (epilogue.size[0].min(tile_rows as usize) as u32, skinny::bounds(tile_rows));
        let mut division =
            Division { slices_log2: 0, rows, stages: skinny::STAGES[0], is_gated: gate.is_some() };
        let blocks = |division: Division| self.matrices * self.n.div_ceil(division.columns() as usize);
        while blocks(division) < SKINNY_BLOCKS * self.multiprocessors
            && division.columns() > CELL_LINES
            && rows << division.slices_log2 <= MOST_STAGED_ROWS / 2
            && division.steps(b.along) > 1
        {
            division.slices_log2 += 1;
        }
        let shared_bytes =
            |stages| Division { stages, ..division }.shared_bytes(b.format, division.steps(b.along));
        // They leave room for the blocks of the next launch.
        let together =
            (blocks(division).div_ceil(self.multiprocessors) as u32).clamp(2, bounds.blocks_per_sm);
        let fits = |&stages: &u32| {
            call.resident_by_shared_bytes(shared_bytes(stages)) >= together
                && call.capabilities().admit(bounds, shared_bytes(stages))
        };
        let stages = skinny::STAGES.into_iter().rfind(fits).unwrap_or(division.stages);

        let (schedule, pieces) =
            self.schedule(call, tile_rows, &self.tiling([tile_rows, division.columns()], CELL_DEPTH, 1))?;
        let geometry = Geometry::new(pieces, bounds.threads).with_shared_bytes(shared_bytes(stages));
        let (gate, division) = (gate.unwrap_or(b.start), Division { stages, ..division });
        let args =
            skinny::Args { a: a.for_portable(), b, gate, k: self.k as u32, division, schedule, epilogue };
        // SAFETY: copies, the cells and the epilogue stop at the problem's sizes, and each element of a result is in one block.
        unsafe {
            call.launch(
                SKINNY.get(self.problem.element.on_device(), (self.code(), tile_rows)),
                geometry,
                &args,
            )
        }
    }
}
