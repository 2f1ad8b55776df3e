//! The launch of each kind of tile.

use super::choice::{Choice, Task, Tile};
use super::factor::Factor;
use super::problem::{Formula, Problem};
use crate::{DType, Result};
use warpsmith_blocks::element::Type;
use warpsmith_blocks::formula::Kind;
use warpsmith_blocks::gemm::gated::{Halved, Paired};
use warpsmith_blocks::gemm::{Tiled, hopper, portable, skinny};
use warpsmith_blocks::kernel::{Family, Kernel};
use warpsmith_blocks::tile::{PATCH_ROWS, specialized};
use warpsmith_kernels::matmul::linear::ADDEND;
use warpsmith_kernels::matmul::{
    HOPPER, HOPPER_DIRECT, HOPPER_F64, HOPPER_RESIDUAL, HOPPER_SKINNY, HOPPER_TF32, PORTABLE, PORTABLE_F32,
    PORTABLE_F64, RAGGED, SKINNY, gated,
};
use warpsmith_runtime::kit::{Call, Operand};
use warpsmith_simt::tma::TensorMap;
use warpsmith_simt::{Arch, Geometry};

/// Beyond this, a problem overflows Hopper's L2 cache, and its factors would push out its partial sums.
const STREAMED_PROBLEM_BYTES: usize = 40 << 20;
/// A result of this size would not stay there for the next kernel, so it should not displace the factors.
const STREAMED_RESULT_BYTES: usize = 32 << 20;

/// A problem, and how it is to be computed.
struct Launch<'a> {
    problem: &'a Problem<'a>,
    task: &'a Task,
    choice: &'a Choice,
}

pub fn multiply(call: &mut Call, problem: &Problem, task: &Task, choice: &Choice) -> Result<()> {
    let (launch, schedule) = (Launch { problem, task, choice }, Tiled::new(&choice.tiling));
    let [b, gate] = problem.weights();
    let is_alike = b.layout.strides == gate.layout.strides && b.is_aligned() == gate.is_aligned();
    let must_copy = !is_alike && matches!(choice.tile, Tile::Portable(_));
    let (a, b) = (launch.factor(call, 0, &problem.a, false)?, launch.factor(call, 1, b, must_copy)?);
    let is_gated = matches!(problem.formula, Formula::Gated(_));
    let gate = is_gated.then(|| launch.factor(call, 1, gate, must_copy)).transpose()?;
    let variant = |shape| (shape, a.transposed, b.transposed);
    match (choice.tile, &gate) {
        (Tile::Hopper(shape, cluster), None) => {
            let b = |call: &Call, streams| b.for_hopper(call, shape.columns / cluster, streams);
            launch.on_hopper(
                call,
                launch.hopper_family().get(task.element, shape),
                (&a, b, schedule),
                shape,
                cluster,
            )
        }
        (Tile::Hopper(shape, cluster), Some(gate)) => {
            let paired = |call: &Call, streams| {
                let half = |factor: &Factor| factor.whole_for_hopper(call, shape.columns / 2, streams);
                let ((b, b_map), (gate, gate_map)) = (half(&b)?, half(gate)?);
                Ok((Paired([b, gate]), [b_map, gate_map]))
            };
            launch.on_hopper(
                call,
                gated::HOPPER.get(task.element, shape),
                (&a, paired, Halved(schedule)),
                shape,
                cluster,
            )
        }
        (Tile::Portable(shape), None) => {
            let kernel = launch.portable_family(call, shape).get(task.element, variant(shape));
            launch.portably(call, kernel, (a.for_portable(), b.for_portable(), schedule), shape)
        }
        (Tile::Portable(shape), Some(gate)) => {
            let (kernel, b) = (
                gated::PORTABLE.get(task.element, (shape, b.transposed)),
                [&b, gate].map(Factor::for_portable),
            );
            launch.portably(call, kernel, (a.for_portable(), Paired(b), Halved(schedule)), shape)
        }
        (Tile::Ragged(shape), _) => {
            let [a, b] = [&a, &b].map(|factor| portable::Ragged(factor.for_portable()));
            launch.portably(call, RAGGED.get(task.element, variant(shape)), (a, b, schedule), shape)
        }
        (Tile::Skinny(shape), _) => launch.skinny(call, [&a, &b, gate.as_ref().unwrap_or(&b)], shape),
    }
}

impl<'a> Launch<'a> {
    /// `operand` as the factor with this `index`, or a copy that the tile can read.
    fn factor(&self, call: &mut Call, index: usize, operand: &Operand, must_copy: bool) -> Result<Factor> {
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

    fn hopper_family(&self) -> &'a Family<hopper::Args, hopper::Shape> {
        let problem = self.problem;
        match problem.formula {
            Formula::Own(kernels) if problem.is_direct() => &kernels.direct,
            Formula::Own(kernels) => &kernels.staged,
            Formula::Dact(kernels) => &kernels.direct,
            _ if problem.a.dtype == DType::F32 => &HOPPER_TF32,
            _ if !problem.is_direct() => &HOPPER,
            _ if problem.inputs[ADDEND].is_some() => &HOPPER_RESIDUAL,
            _ => &HOPPER_DIRECT,
        }
    }

    /// `b` gives the second loader and its maps, given whether it streams.
    fn on_hopper<B, S>(
        &self,
        call: &mut Call,
        kernel: Kernel<hopper::Args<hopper::Dense, B, S>>,
        (a, b, schedule): (&Factor, impl Fn(&Call, bool) -> Result<(B, [TensorMap; 2])>, S),
        shape: hopper::Shape,
        cluster: u32,
    ) -> Result<()> {
        let (problem, pieces) = (self.problem, self.choice.tiling.count());
        let geometry = specialized::geometry(0).with_cluster(cluster);
        let clusters = (call.persistent_grid(&kernel, geometry)? / cluster).min(pieces as u32);

        let bytes = |operand: &Operand| operand.len() * operand.dtype.size();
        let weights = bytes(&problem.b) * (self.task.n / problem.out.shape()[3]);
        // In one wave, all blocks that need a tile read it at about one time.
        let streams_factors = pieces <= clusters as usize
            && bytes(&problem.a) + weights + bytes(&problem.out) > STREAMED_PROBLEM_BYTES;
        let ((a, a_maps), (b, b_maps)) = (
            a.for_hopper(call, shape.rows, streams_factors)?,
            b(call, streams_factors || self.streams_weights(call))?,
        );
        let is_direct = problem.is_direct();
        let mut result = |operand: Option<&Operand>| match operand {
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

    fn portable_family(
        &self,
        call: &Call,
        shape: portable::Shape,
    ) -> &'a Family<portable::Args, portable::Variant> {
        match (self.problem.formula, self.problem.a.dtype) {
            (Formula::Own(kernels), _) => &kernels.portable,
            (_, DType::F32) => &PORTABLE_F32,
            (_, DType::F64) if call.capabilities().arch >= Arch::Sm90 && shape == portable::Shape::SQUARE => {
                &HOPPER_F64
            }
            (_, DType::F64) => &PORTABLE_F64,
            _ => &PORTABLE,
        }
    }

    fn portably<A, B, S>(
        &self,
        call: &mut Call,
        kernel: Kernel<portable::Args<A, B, S>>,
        (a, b, schedule): (A, B, S),
        shape: portable::Shape,
    ) -> Result<()> {
        let Self { problem, task, choice } = *self;
        let (k, stages, epilogue) = (task.k, task.stages(choice.tile), problem.epilogue());
        let geometry = shape
            .geometry(task.element, choice.tiling.count() as u32, stages)
            .with_shared_bytes(task.shared_bytes(shape, choice));
        // SAFETY: copies and the epilogue stop at the problem's sizes, and each element of a result is in one block.
        unsafe { call.launch(kernel, geometry, &portable::Args { a, b, k, schedule, epilogue, stages }) }
    }

    fn skinny(&self, call: &mut Call, [a, b, gate]: [&Factor; 3], shape: skinny::Shape) -> Result<()> {
        let (task, epilogue) = (self.task, self.problem.epilogue());
        if task.suits_skinny_tma(shape) {
            let family = if shape.is_gated { &gated::HOPPER_SKINNY } else { &HOPPER_SKINNY };
            let (blocks, stages) = (task.skinny_tma_blocks()[1] as u32, task.skinny_tma_stages(shape));
            let (rows, lines) = (task.m as u32, skinny::hopper::LINES);
            let args = skinny::hopper::Args {
                maps: [a.by_slices(call, rows)?, b.by_slices(call, lines)?, gate.by_slices(call, lines)?],
                epilogue,
                steps: task.k.div_ceil(skinny::hopper::DEPTH as usize) as u32,
                stages,
                is_ready: b.is_ready() && gate.is_ready(),
                streams: self.streams_weights(call),
            };
            let geometry = Geometry::new(blocks, skinny::hopper::BOUNDS.threads)
                .with_shared_bytes(skinny::hopper::shared_bytes(shape, rows, stages));
            // SAFETY: the maps and the epilogue keep to the operands, and each element of a result is in one tile.
            return unsafe { call.launch(family.get(task.element, shape), geometry, &args) };
        }
        let (family, blocks) =
            (if shape.is_gated { &gated::SKINNY } else { &SKINNY }, self.choice.tiling.count());
        let (stages, schedule) = (task.skinny_stages(shape, blocks), Tiled::new(&self.choice.tiling));
        let (a, b) = (a.for_portable(), [b, gate].map(Factor::for_portable));
        let args = skinny::portable::Args { a, b, k: task.k, schedule, epilogue, stages };
        let geometry = skinny::portable::geometry(shape, blocks as u32, stages);
        // SAFETY: copies and the epilogue stop at the problem's sizes, and each element of a result is in one block.
        unsafe { call.launch(family.get(task.element, shape), geometry, &args) }
    }
}
