//! The launches that compute a simplified problem.

use super::choice::{Choice, Finish, Task, Tile};
use super::factor::Factor;
use super::problem::{Formula, Problem};
use crate::{DType, Result};
use warpsmith_blocks::activation::Activation;
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::element::Type;
use warpsmith_blocks::formula::{Kind, elementwise};
use warpsmith_blocks::gemm::epilogue::PACK;
use warpsmith_blocks::gemm::hopper::{self, Shape};
use warpsmith_blocks::gemm::{Tiled, Tiling, fold, portable};
use warpsmith_blocks::kernel::Family;
use warpsmith_blocks::tile::{PATCH_ROWS, specialized};
use warpsmith_kernels::matmul::linear::ADDEND;
use warpsmith_kernels::matmul::{
    FOLD, HOPPER, HOPPER_DIRECT, HOPPER_F64, HOPPER_RESIDUAL, HOPPER_TF32, PORTABLE, PORTABLE_F32,
    PORTABLE_F64, RAGGED, dact,
};
use warpsmith_runtime::kit::{Call, Operand, Operands, Order, Recent};
use warpsmith_simt::tma::TensorMap;
use warpsmith_simt::{Arch, Geometry};

/// Beyond this, a problem overflows Hopper's L2 cache, and its factors would push out its partial sums.
const STREAMED_PROBLEM_BYTES: usize = 40 << 20;
/// A result of this size would not stay there for the next kernel, so it should not displace the factors.
const STREAMED_RESULT_BYTES: usize = 32 << 20;

thread_local! {
    static CHOICES: Recent<Task, Choice> = const { Recent::new() };
}

pub fn run(call: &mut Call, problem: &Problem, tf32: bool) -> Result<()> {
    let task = describe(call, problem, tf32);
    let choice = choose(task)?;
    let Some(parts) = choice.parts else { return run_as(call, problem, &task, &choice) };
    parts.ranges().into_iter().try_for_each(|part| run(call, &problem.slice(parts.side, part)?, tf32))
}

fn choose(task: Task) -> Result<Choice> {
    Recent::get(&CHOICES, task, || Ok(task.choose()))
}

fn run_as(call: &mut Call, problem: &Problem, task: &Task, choice: &Choice) -> Result<()> {
    call.blocks(choice.tiling.count().max(choice.tiling.steps))?;
    let splits = choice.tiling.splits();
    let is_fused = !matches!(problem.formula, Formula::Own(_)) || task.element.size() == 2;
    if splits == 1 && is_fused {
        return multiply(call, problem, task, choice);
    }
    let partials =
        call.scratch(problem.a.dtype.real(), &[task.batch[0], task.batch[1] * splits, task.m, task.n])?;
    multiply(call, &problem.bare(partials), task, choice)?;
    fold(call, problem, &partials, splits)
}

/// [`run`], and then the derivative of `activation` at `x`: in one launch if that is possible.
pub fn run_dact(
    call: &mut Call,
    product: &Problem,
    tf32: bool,
    activation: crate::Activation,
    x: &Operand,
) -> Result<()> {
    let usual = choose(describe(call, product, tf32))?;
    if let Some(parts) = usual.parts {
        return parts.ranges().into_iter().try_for_each(|part| {
            let x = x.with(x.layout.slice(2 + parts.side, part.clone())?);
            run_dact(call, &product.slice(parts.side, part)?, tf32, activation, &x)
        });
    }
    let (kernels, pass) = match activation {
        crate::Activation::Relu => (&dact::TIMES_DRELU, &dact::DRELU),
        crate::Activation::Gelu => (&dact::TIMES_DGELU, &dact::DGELU),
        crate::Activation::GeluTanh => (&dact::TIMES_DGELU_TANH, &dact::DGELU_TANH),
        crate::Activation::Silu => (&dact::TIMES_DSILU, &dact::DSILU),
    };
    let mut problem =
        Problem { activation: activation.on_device(), formula: Formula::Dact(kernels), ..*product };
    problem.inputs[0] = Some((Kind::Rows, *x));
    if product.is_plain() && problem.is_direct() {
        let task = Task { finish: Finish::Derivative, ..describe(call, &problem, tf32) };
        let choice = choose(task)?;
        // Hopper's tiles all give the bits of the product alone, if they split it alike.
        let is_alike = matches!((choice.tile, usual.tile), (Tile::Hopper(..), Tile::Hopper(..)))
            && choice.tiling.steps_a_split == usual.tiling.steps_a_split;
        let choice = if is_alike { choice } else { usual };
        if matches!(choice.tile, Tile::Hopper(..)) && task.fits_tensor_maps || choice.tiling.splits() > 1 {
            return run_as(call, &problem, &task, &choice);
        }
    }
    run(call, product, tf32)?;
    let (out, args) = (&problem.out, |walk| elementwise::Args { walk, scalars: Default::default() });
    let operands = Operands { inputs: [out, x], outputs: [Some(out)], order: Order::Fastest };
    // SAFETY: both operands have the kernel's type.
    unsafe { operands.launch(call, pass, out.dtype.on_device(), args) }
}

fn describe(call: &Call, problem: &Problem, tf32: bool) -> Task {
    let is_long = matches!(problem.formula, Formula::Own(_))
        || !matches!(problem.activation, Activation::Identity | Activation::Relu);
    let finish = match (problem.is_direct(), is_long) {
        (true, false) if problem.is_plain() => Finish::Direct,
        (true, false) => Finish::DirectBiased,
        (true, true) => Finish::DirectActivated,
        _ if !problem.is_packed() => Finish::Unpacked,
        (false, false) => Finish::Packed,
        (false, true) => Finish::Activated,
    };
    let shape = problem.out.shape();
    Task {
        element: problem.a.dtype.on_device(),
        tf32,
        batch: [shape[0], shape[1]],
        m: shape[2],
        n: shape[3],
        k: problem.a.shape()[3],
        transposed: [&problem.a, &problem.b].map(Factor::lies_transposed),
        alignment: [&problem.a, &problem.b].map(Factor::alignment),
        finish,
        has_ragged_kernels: !matches!(problem.formula, Formula::Own(_)),
        fits_tensor_maps: problem.fits_tensor_maps(),
        device: call.capabilities(),
        multiprocessors: call.multiprocessors() as usize,
        multiprocessor_shared_bytes: call.multiprocessor_shared_bytes(),
    }
}

fn multiply(
    call: &mut Call,
    problem: &Problem,
    task: &Task,
    choice @ Choice { tile, tiling, copies, .. }: &Choice,
) -> Result<()> {
    let is_tf32 = matches!(tile, Tile::Hopper(..)) && task.element == Type::F32;
    let mut factor = |index: usize, operand: &Operand, uses: usize| {
        let transposed = task.transposed[index] && !is_tf32 && (index == 1 || tile.takes_a_transposed());
        let by_elements = match tile {
            Tile::Hopper(..) => false,
            Tile::Portable(_) => Factor::goes_by_elements(operand, uses),
            Tile::Ragged(_) => true,
        };
        match Factor::in_place(operand, transposed, by_elements).filter(|_| !copies[index]) {
            Some(factor) => Ok(factor),
            None => Factor::copy_of(call, operand, transposed),
        }
    };
    let (a, b) = (factor(0, &problem.a, task.n)?, factor(1, &problem.b, task.m)?);
    match *tile {
        Tile::Hopper(shape, cluster) => on_hopper(call, problem, [&a, &b], tiling, shape, cluster),
        Tile::Portable(shape) => {
            let family = portable_family(call, problem, shape);
            portably(call, problem, (family, |dense| dense), [&a, &b], (task, choice, shape))
        }
        Tile::Ragged(shape) => {
            portably(call, problem, (&RAGGED, portable::Ragged), [&a, &b], (task, choice, shape))
        }
    }
}

fn on_hopper(
    call: &mut Call,
    problem: &Problem,
    [a, b]: [&Factor; 2],
    tiling: &Tiling,
    shape: Shape,
    cluster: u32,
) -> Result<()> {
    let (dtype, direct) = (problem.a.dtype, problem.is_direct());
    let element = dtype.on_device();
    let kernel = match problem.formula {
        Formula::Own(kernels) if direct => kernels.direct.get(element, shape),
        Formula::Own(kernels) => kernels.staged.get(element, shape),
        Formula::Dact(kernels) => kernels.direct.get(element, shape),
        Formula::Linear if dtype == DType::F32 => HOPPER_TF32.get(element, shape),
        Formula::Linear if !direct => HOPPER.get(element, shape),
        Formula::Linear if problem.inputs[ADDEND].is_some() => HOPPER_RESIDUAL.get(element, shape),
        Formula::Linear => HOPPER_DIRECT.get(element, shape),
    };
    let geometry = specialized::geometry(0).with_cluster(cluster);
    let clusters = (call.persistent_grid(&kernel, geometry)? / cluster).min(tiling.count() as u32);

    let bytes = |operand: &Operand| operand.len() * operand.dtype.size();
    // In one wave, all blocks that need a tile read it at about one time.
    let streams_factors = tiling.count() <= clusters as usize
        && bytes(&problem.a) + bytes(&problem.b) + bytes(&problem.out) > STREAMED_PROBLEM_BYTES;
    let (a, a_maps) = a.for_hopper(call, shape.rows, streams_factors)?;
    let (b, b_maps) = b.for_hopper(call, shape.columns / cluster, streams_factors)?;
    let mut result = |operand: Option<&Operand>| match operand {
        Some(operand) if direct => {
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
        schedule: Tiled::new(tiling),
        streams_results: bytes(&problem.out) >= STREAMED_RESULT_BYTES,
        epilogue: problem.epilogue(),
    };
    // SAFETY: the maps and the epilogue keep to the operands, and each element of a result is in one piece of work.
    unsafe { call.launch(kernel, geometry.with_grid(clusters * cluster), &args) }
}

type PortableFamily<Loader> = Family<portable::Args<Loader, Loader>, portable::Variant>;

fn portable_family<'a>(
    call: &Call,
    problem: &Problem<'a>,
    shape: portable::Shape,
) -> &'a PortableFamily<portable::Dense> {
    match (problem.formula, problem.a.dtype) {
        (Formula::Own(kernels), _) => &kernels.portable,
        (_, DType::F32) => &PORTABLE_F32,
        (_, DType::F64) if call.capabilities().arch >= Arch::Sm90 && shape == portable::Shape::SQUARE => {
            &HOPPER_F64
        }
        (_, DType::F64) => &PORTABLE_F64,
        _ => &PORTABLE,
    }
}

fn portably<Loader>(
    call: &mut Call,
    problem: &Problem,
    (family, loader): (&PortableFamily<Loader>, fn(portable::Dense) -> Loader),
    [a, b]: [&Factor; 2],
    (task, choice, shape): (&Task, &Choice, portable::Shape),
) -> Result<()> {
    let kernel = family.get(task.element, (shape, a.transposed, b.transposed));
    let args = portable::Args {
        a: loader(a.for_portable()),
        b: loader(b.for_portable()),
        k: problem.a.shape()[3],
        stages: task.stages(choice.tile),
        schedule: Tiled::new(&choice.tiling),
        epilogue: problem.epilogue(),
    };
    let geometry = shape
        .geometry(task.element, choice.tiling.count() as u32, args.stages)
        .with_shared_bytes(task.shared_bytes(shape, choice));
    // SAFETY: copies and the epilogue stop at the problem's sizes, and each element of a result is in one block.
    unsafe { call.launch(kernel, geometry, &args) }
}

fn fold(call: &mut Call, problem: &Problem, partials: &Operand, splits: usize) -> Result<()> {
    let (shape, group) = (problem.out.shape(), if problem.is_packed() { PACK } else { 1 });
    let args = fold::Args {
        partials: partials.pointer(),
        splits,
        groups: shape.product() / group,
        groups_a_matrix: Divisor::new(shape[2] * shape[3] / group),
        groups_a_row: Divisor::new(shape[3] / group),
        inner_batch: Divisor::new(shape[1]),
        epilogue: problem.epilogue(),
    };
    let threads = fold::BOUNDS.threads;
    let geometry = Geometry::new(call.blocks(args.groups.div_ceil(threads as usize))?, threads);
    let family = match problem.formula {
        Formula::Own(kernels) => &kernels.fold,
        Formula::Dact(kernels) => &kernels.fold,
        Formula::Linear => &FOLD,
    };
    // SAFETY: `partials` has so many splits of each result, and each thread has a group of its own.
    unsafe { call.launch(family.get(problem.a.dtype.on_device(), ()), geometry, &args) }
}
