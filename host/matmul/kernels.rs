//! Which kernel, loaders and schedule each kind of product has.

use super::candidates::TileSet;
use super::choice::{Choice, Task, Tile};
use super::factor::Factor;
use super::groups::{Grouping, Groups};
use super::problem::{Formula, Problem};
use super::tiles::Launch;
use crate::{DType, Result};
use warpsmith_blocks::gemm::gated::{Halved, Paired};
use warpsmith_blocks::gemm::groups::{OverGroups, RowsOfGroup};
use warpsmith_blocks::gemm::scaled::{Scaled, Scales};
use warpsmith_blocks::gemm::{Tiled, hopper, portable, skinny};
use warpsmith_blocks::kernel::Family;
use warpsmith_blocks::tile::depth;
use warpsmith_kernels::matmul::linear::ADDEND;
use warpsmith_kernels::matmul::{
    HOPPER, HOPPER_DIRECT, HOPPER_F64, HOPPER_RESIDUAL, HOPPER_SKINNY, HOPPER_TF32, PORTABLE, PORTABLE_F32,
    PORTABLE_F64, RAGGED, SKINNY, gated, grouped, scaled,
};
use warpsmith_runtime::kit::Call;
use warpsmith_simt::Arch;
use warpsmith_simt::tma::TensorMap;

/// The scales of FP8 factors. They bring their launch, so that a program without FP8 does not link its kernels.
#[derive(Clone, Copy)]
pub struct Fp8Scales {
    pub of_factors: [Scales; 2],
    launch: fn(&Launch, &mut Call, [&Factor; 2], [Scales; 2]) -> Result<()>,
}

impl Fp8Scales {
    pub fn new(of_factors: [Scales; 2]) -> Self {
        Self { of_factors, launch: |launch, call, factors, scales| launch.scaled(call, factors, scales) }
    }
}

/// Groups bring these, for the same reason.
pub struct GroupKernels {
    pub tiles: fn(&Task) -> TileSet,
    launch: GroupedLaunch,
}

type GroupedLaunch = fn(&Launch, &mut Call, [&Factor; 2], Option<&Factor>, &Groups) -> Result<()>;

pub const GROUP_KERNELS: GroupKernels = GroupKernels {
    tiles: Task::tiles_for_groups,
    launch: |launch, call, factors, gate, groups| match groups.grouping {
        Grouping::Rows => launch.grouped(call, factors, gate, groups),
        Grouping::Sums => launch.over_groups(call, factors, groups),
    },
};

pub fn multiply(call: &mut Call, problem: &Problem, task: &Task, choice: &Choice) -> Result<()> {
    let launch = Launch { problem, task, choice };
    let [b, gate] = problem.weights();
    let is_alike = b.layout.strides == gate.layout.strides && b.is_aligned() == gate.is_aligned();
    let must_copy = !is_alike && matches!(choice.tile, Tile::Portable(_));
    let (a, b) = (launch.factor(call, 0, &problem.a, false)?, launch.factor(call, 1, b, must_copy)?);
    let is_gated = matches!(problem.formula, Formula::Gated(_));
    let gate = is_gated.then(|| launch.factor(call, 1, gate, must_copy)).transpose()?;
    match (problem.scales, problem.groups) {
        (Some(scales), _) => (scales.launch)(&launch, call, [&a, &b], scales.of_factors),
        (None, None) => launch.plain(call, [&a, &b], gate.as_ref()),
        (None, Some(groups)) => (groups.kernels.launch)(&launch, call, [&a, &b], gate.as_ref(), groups),
    }
}

/// The loader of `b` and `gate`, for tiles of this `shape`.
fn paired(
    call: &Call,
    [b, gate]: [&Factor; 2],
    shape: hopper::Shape,
    streams: bool,
) -> Result<(Paired<hopper::Dense>, [TensorMap; 2])> {
    let half = |factor: &Factor| factor.whole_for_hopper(call, shape.columns / 2, streams);
    let ((b, b_map), (gate, gate_map)) = (half(b)?, half(gate)?);
    Ok((Paired([b, gate]), [b_map, gate_map]))
}

impl<'a> Launch<'a> {
    fn plain(&self, call: &mut Call, [a, b]: [&Factor; 2], gate: Option<&Factor>) -> Result<()> {
        let (element, schedule) = (self.task.element, Tiled::new(&self.choice.tiling));
        let variant = |shape| (shape, a.transposed, b.transposed);
        match (self.choice.tile, gate) {
            (Tile::Hopper(shape, cluster), None) => {
                let b = |call: &Call, streams| b.for_hopper(call, shape.columns / cluster, streams);
                self.on_hopper(
                    call,
                    self.hopper_family().get(element, shape),
                    (self.rows(a, shape), b, schedule),
                    shape,
                )
            }
            (Tile::Hopper(shape, _), Some(gate)) => {
                let b = |call: &Call, streams| paired(call, [b, gate], shape, streams);
                self.on_hopper(
                    call,
                    gated::HOPPER.get(element, shape),
                    (self.rows(a, shape), b, Halved(schedule)),
                    shape,
                )
            }
            (Tile::Portable(shape), None) => {
                let kernel = self.portable_family(call, shape).get(element, variant(shape));
                self.portably(call, kernel, (a.for_portable(), b.for_portable(), schedule), shape)
            }
            (Tile::Portable(shape), Some(gate)) => {
                let kernel = gated::PORTABLE.get(element, (shape, b.transposed));
                let b = Paired([b, gate].map(Factor::for_portable));
                self.portably(call, kernel, (a.for_portable(), b, Halved(schedule)), shape)
            }
            (Tile::Ragged(shape), _) => {
                let kernel = RAGGED.get(element, variant(shape));
                let [a, b] = [a, b].map(|factor| portable::Ragged(factor.for_portable()));
                self.portably(call, kernel, (a, b, schedule), shape)
            }
            (Tile::Skinny(shape), _) => self.skinny(call, [a, b, gate.unwrap_or(b)], shape),
        }
    }

    fn scaled(&self, call: &mut Call, [a, b]: [&Factor; 2], scales: [Scales; 2]) -> Result<()> {
        let (Self { problem, choice: Choice { tile, tiling, .. }, .. }, element) =
            (*self, self.problem.element.on_device());
        let schedule = Groups::schedule(problem.groups, call, &problem.out, tile.size()[0], tiling)?;
        match *tile {
            Tile::Hopper(shape, cluster) => {
                let b = |call: &Call, streams| {
                    b.for_hopper(call, shape.columns / cluster, streams)
                        .map(|(b, maps)| (Scaled(b, scales), maps))
                };
                let (a, family) = (
                    self.rows(a, shape),
                    if problem.is_direct() { &scaled::DIRECT } else { &scaled::STAGED },
                );
                match problem.groups {
                    Some(_) => {
                        self.on_hopper(call, scaled::GROUPED.get(element, shape), (a, b, schedule.1), shape)
                    }
                    None => self.on_hopper(call, family.get(element, shape), (a, b, schedule.0), shape),
                }
            }
            Tile::Portable(shape) | Tile::Ragged(shape) => {
                let parts = (a.for_portable(), Scaled(b.for_portable(), scales), schedule);
                self.portably(call, scaled::PORTABLE.get(element, ()), parts, shape)
            }
            Tile::Skinny(shape) => {
                let (product, geometry) = self.skinny_with_tma(call, [a, b, b], shape)?;
                let args = skinny::hopper::ScaledArgs { product, scales, slices: tiling.steps as u32 };
                // SAFETY: the maps, the scales and the epilogue keep to the operands, and each element of a result is in one tile.
                unsafe { call.launch(scaled::SKINNY.get(element, shape), geometry, &args) }
            }
        }
    }

    fn grouped(
        &self,
        call: &mut Call,
        [a, b]: [&Factor; 2],
        gate: Option<&Factor>,
        groups: &Groups,
    ) -> Result<()> {
        let (element, tile) = (self.task.element, self.choice.tile);
        let schedule = groups.list(call, &self.problem.out, tile.size()[0], &self.choice.tiling)?;
        match (tile, gate) {
            (Tile::Hopper(shape, _), None) => {
                let b = |call: &Call, streams| b.for_hopper(call, shape.columns, streams);
                self.on_hopper(
                    call,
                    grouped::HOPPER.get(element, shape),
                    (self.rows(a, shape), b, schedule),
                    shape,
                )
            }
            (Tile::Hopper(shape, _), Some(gate)) => {
                let b = |call: &Call, streams| paired(call, [b, gate], shape, streams);
                self.on_hopper(
                    call,
                    grouped::HOPPER_GATED.get(element, shape),
                    (self.rows(a, shape), b, Halved(schedule)),
                    shape,
                )
            }
            (Tile::Portable(shape), None) => {
                let kernel = grouped::PORTABLE.get(element, (shape, b.transposed));
                self.portably(call, kernel, (a.for_portable(), b.for_portable(), schedule), shape)
            }
            (Tile::Portable(shape), Some(gate)) => {
                let kernel = grouped::PORTABLE_GATED.get(element, (shape, b.transposed));
                let b = Paired([b, gate].map(Factor::for_portable));
                self.portably(call, kernel, (a.for_portable(), b, Halved(schedule)), shape)
            }
            _ => unreachable!("groups have no {tile:?}"),
        }
    }

    fn over_groups(&self, call: &mut Call, [a, b]: [&Factor; 2], groups: &Groups) -> Result<()> {
        let (element, tiles, spans) =
            (self.task.element, Tiled::new(&self.choice.tiling), groups.spans(call)?);
        let schedule = OverGroups { tiles, spans, depth_log2: depth(element).ilog2(), fewest_steps: 0 };
        let Tile::Hopper(shape, _) = self.choice.tile else {
            let [a, b] = [a, b].map(|factor| RowsOfGroup(factor.for_portable()));
            return self.portably(
                call,
                grouped::GRADIENT.get(element, ()),
                (a, b, schedule),
                grouped::GRADIENT_TILE,
            );
        };
        let family =
            if self.problem.is_direct() { &grouped::DIRECT_GRADIENT } else { &grouped::STAGED_GRADIENT };
        let [a, b] = [a, b].map(|factor| |call: &Call, _| factor.ragged_for_hopper(call));
        self.on_hopper(
            call,
            family.get(element, shape),
            (a, b, OverGroups { fewest_steps: 1, ..schedule }),
            shape,
        )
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

    fn skinny(&self, call: &mut Call, [a, b, gate]: [&Factor; 3], shape: skinny::Shape) -> Result<()> {
        let task = self.task;
        if task.suits_skinny_tma(shape) {
            let family = if shape.is_gated { &gated::HOPPER_SKINNY } else { &HOPPER_SKINNY };
            let (args, geometry) = self.skinny_with_tma(call, [a, b, gate], shape)?;
            // SAFETY: the maps and the epilogue keep to the operands, and each element of a result is in one tile.
            return unsafe { call.launch(family.get(task.element, shape), geometry, &args) };
        }
        let (family, blocks) =
            (if shape.is_gated { &gated::SKINNY } else { &SKINNY }, self.choice.tiling.count());
        let (stages, schedule) = (task.skinny_stages(shape, blocks), Tiled::new(&self.choice.tiling));
        let (a, b) = (a.for_portable(), [b, gate].map(Factor::for_portable));
        let args =
            skinny::portable::Args { a, b, k: task.k, schedule, epilogue: self.problem.epilogue(), stages };
        let geometry = skinny::portable::geometry(shape, blocks as u32, stages);
        // SAFETY: copies and the epilogue stop at the problem's sizes, and each element of a result is in one block.
        unsafe { call.launch(family.get(task.element, shape), geometry, &args) }
    }
}
