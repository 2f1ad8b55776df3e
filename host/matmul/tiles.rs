//! The launch of each kind of tile.

use super::choice::{Choice, Task, Tile};
use super::factor::Factor;
use super::groups::{Grouping, Groups};
use super::problem::Problem;
use crate::Result;
use warpsmith_blocks::element::Type;
use warpsmith_blocks::formula::Kind;
use warpsmith_blocks::gemm::{hopper, portable, skinny};
use warpsmith_blocks::kernel::Kernel;
use warpsmith_blocks::tile::{PATCH_ROWS, specialized};
use warpsmith_runtime::kit::{Call, Operand};
use warpsmith_simt::Geometry;
use warpsmith_simt::tma::{TensorLayout, TensorMap, Windows};

/// Beyond this, a problem overflows Hopper's L2 cache, and its factors would push out its partial sums.
const STREAMED_PROBLEM_BYTES: usize = 40 << 20;
/// A result of this size would not stay there for the next kernel, so it should not displace the factors.
const STREAMED_RESULT_BYTES: usize = 32 << 20;

/// Gives one of Hopper's loaders and its maps, given whether it streams.
pub trait Loading<L>: Fn(&Call, bool) -> Result<(L, [TensorMap; 2])> {}

impl<L, F: Fn(&Call, bool) -> Result<(L, [TensorMap; 2])>> Loading<L> for F {}

/// A problem, and how it is to be computed.
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub problem: &'a Problem<'a>,
    pub task: &'a Task,
    pub choice: &'a Choice,
}

impl Launch<'_> {
    /// `operand` as the factor with this `index`, or a copy that the tile can read.
    pub fn factor(
        &self,
        call: &mut Call,
        index: usize,
        operand: &Operand,
        must_copy: bool,
    ) -> Result<Factor> {
        let (task, tile) = (self.task, self.choice.tile);
        let is_tf32 = matches!(tile, Tile::Hopper(..)) && task.element == Type::F32;
        let transposed = task.transposed[index] && !is_tf32 && (index == 1 || task.takes_a_transposed(tile));
        let by_elements = match tile {
            Tile::Hopper(..) | Tile::Skinny(_) => false,
            Tile::Portable(_) => Factor::goes_by_elements(operand, [task.n, task.m][index]),
            Tile::Ragged(_) => true,
        };
        match Factor::in_place(operand, transposed, by_elements)
            .filter(|_| !self.choice.copies[index] && !must_copy)
        {
            Some(factor) => Ok(factor),
            None => Factor::copy_of(call, operand, transposed),
        }
    }

    /// Weights that are read once, and will not last until the next time, should not push out what a step uses again.
    fn streams_weights(&self, call: &Call) -> bool {
        let Task { batch, n, k, element, .. } = *self.task;
        batch == [1, 1] && self.choice.tiling.tiles[0] == 1 && call.outruns_cache(n * k * element.size())
    }

    /// The groups that cut its rows.
    fn row_groups(&self) -> Option<&Groups> {
        self.problem.groups.filter(|groups| groups.grouping == Grouping::Rows)
    }

    /// The most pieces of work.
    fn pieces(&self) -> usize {
        let Choice { tile, tiling, .. } = self.choice;
        self.row_groups().map_or(tiling.count(), |groups| groups.most_pieces(tile.size()[0], tiling.tiles[1]))
    }

    /// The loader of `a`, for tiles of this `shape`.
    pub fn rows(&self, a: &Factor, shape: hopper::Shape) -> impl Loading<hopper::Dense> {
        move |call: &Call, streams| match self.row_groups() {
            Some(_) => a.cut_for_hopper(call, shape.cut_lines(), streams),
            None => a.for_hopper(call, shape.rows, streams),
        }
    }

    pub fn on_hopper<A, B, S>(
        &self,
        call: &mut Call,
        kernel: Kernel<hopper::Args<A, B, S>>,
        (a, b, schedule): (impl Loading<A>, impl Loading<B>, S),
        shape: hopper::Shape,
    ) -> Result<()> {
        let (problem, pieces, cluster) =
            (self.problem, self.pieces(), self.choice.tile.size()[0] as u32 / shape.rows);
        let geometry = specialized::geometry(0).with_cluster(cluster);
        let clusters = (call.persistent_grid(&kernel, geometry)? / cluster).min(pieces as u32);

        let bytes = |operand: &Operand| operand.len() * operand.dtype.size();
        let weights = bytes(&problem.b) * (self.task.n / problem.out.shape()[3]);
        // In one wave, all blocks that need a tile read it at about one time.
        let streams_factors = pieces <= clusters as usize
            && bytes(&problem.a) + weights + bytes(&problem.out) > STREAMED_PROBLEM_BYTES;
        let ((a, a_maps), (b, b_maps)) =
            (a(call, streams_factors)?, b(call, streams_factors || self.streams_weights(call))?);
        let is_direct = problem.is_direct();
        let mut result = |operand: Option<&Operand>| match operand {
            Some(operand) if self.row_groups().is_some() => call.tensor_map(
                &operand.ragged_tensor_layout(PATCH_ROWS).expect("its stride has been checked").0,
            ),
            Some(_) if let Some(pixels) = &problem.pixels => {
                call.prefill_for_initcheck(pixels)?;
                call.tensor_map(&TensorLayout {
                    windows: Some(Windows::PIXELS),
                    ..pixels.tensor_layout(PATCH_ROWS)
                })
            }
            Some(operand) if is_direct => {
                if problem.inputs_of(Kind::Rows).all(|input| input.address() != operand.address()) {
                    call.prefill_for_initcheck(operand)?;
                }
                call.tensor_map(&operand.tensor_layout(PATCH_ROWS))
            }
            _ => Ok(TensorMap([0; _])),
        };
        let (out, saved) = (result(Some(&problem.out))?, result(problem.saved.as_ref())?);
        let args = hopper::Args {
            maps: [a_maps[0], a_maps[1], b_maps[0], b_maps[1], out, saved],
            a,
            b,
            schedule,
            streams_results: bytes(&problem.out) >= STREAMED_RESULT_BYTES,
            epilogue: problem.epilogue(),
        };
        // SAFETY: the maps and the epilogue keep to the operands, and each element of a result is in one piece of work.
        unsafe { call.launch(kernel, geometry.with_grid(clusters * cluster), &args) }
    }

    pub fn portably<A, B, S>(
        &self,
        call: &mut Call,
        kernel: Kernel<portable::Args<A, B, S>>,
        (a, b, schedule): (A, B, S),
        shape: portable::Shape,
    ) -> Result<()> {
        let Self { problem, task, choice } = *self;
        let (k, stages, epilogue) = (problem.a.shape()[3], task.stages(choice.tile), problem.epilogue());
        let geometry = shape
            .geometry(task.element, self.pieces() as u32, stages)
            .with_shared_bytes(task.shared_bytes(shape, choice));
        // SAFETY: copies and the epilogue stop at the problem's sizes, and each element of a result is in one block.
        unsafe { call.launch(kernel, geometry, &portable::Args { a, b, k, schedule, epilogue, stages }) }
    }

    pub fn skinny_with_tma(
        &self,
        call: &Call,
        [a, b, gate]: [&Factor; 3],
        shape: skinny::Shape,
    ) -> Result<(skinny::hopper::Args, Geometry)> {
        let (task, epilogue) = (self.task, self.problem.epilogue());
        let (blocks, stages) = (task.skinny_tma_blocks()[1] as u32, task.skinny_tma_stages(shape));
        let (rows, lines) = (task.m as u32, skinny::hopper::LINES);
        let args = skinny::hopper::Args {
            maps: [a.by_slices(call, rows)?, b.by_slices(call, lines)?, gate.by_slices(call, lines)?],
            epilogue,
            steps: task.skinny_tma_steps() as u32,
            stages,
            is_ready: b.is_ready() && gate.is_ready(),
            streams: self.streams_weights(call),
        };
        let geometry = Geometry::new(blocks, skinny::hopper::BOUNDS.threads)
            .with_shared_bytes(skinny::hopper::shared_bytes(shape, rows, stages));
        Ok((args, geometry))
    }
}
