//! The launches that compute a simplified problem.

use super::candidates::TileSet;
use super::choice::{Choice, Finish, Kernels, Task, Tile};
use super::factor::Factor;
use super::fold;
use super::groups::Grouping;
use super::kernels::multiply;
use super::problem::{Formula, Problem};
use crate::Result;
use warpsmith_blocks::activation::Activation;
use warpsmith_blocks::formula::{Elementwise, Kind, elementwise};
use warpsmith_kernels::matmul::dact;
use warpsmith_runtime::kit::{Call, Operand, Operands, Order, Recent};

thread_local! {
    static CHOICES: Recent<Task, Choice> = const { Recent::new() };
}

pub fn run(call: &mut Call, problem: &Problem, tf32: bool) -> Result<()> {
    let task = describe(call, problem, tf32);
    let choice = choose(task)?;
    let Some(parts) = choice.parts else { return run_as(call, problem, &task, &choice) };
    parts.ranges().into_iter().try_for_each(|part| run(call, &problem.slice(parts.side, part)?, tf32))
}

pub fn choose(task: Task) -> Result<Choice> {
    Recent::get(&CHOICES, task, || Ok(task.choose()))
}

fn run_as(call: &mut Call, problem: &Problem, task: &Task, choice: &Choice) -> Result<()> {
    call.blocks(choice.tiling.count().max(choice.tiling.steps))?;
    let splits = choice.tiling.splits();
    let is_fused = !matches!(problem.formula, Formula::Own(_)) || task.element.size() == 2;
    if splits == 1 && is_fused {
        return multiply(call, problem, task, choice);
    }
    in_splits(call, problem, splits, |call, bare| multiply(call, bare, task, choice))
}

/// Has `multiply` leave the bare sums of so many `splits` in scratch, and finishes them.
pub fn in_splits(
    call: &mut Call,
    problem: &Problem,
    splits: usize,
    multiply: impl FnOnce(&mut Call, &Problem) -> Result<()>,
) -> Result<()> {
    let mut shape = problem.out.shape();
    shape[1] *= splits;
    let partials = call.scratch(problem.element.real(), &shape)?;
    multiply(call, &problem.bare(partials))?;
    fold::launch(call, problem, &partials, splits)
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
    let (kernels, _) = derivative(activation);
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
        if matches!(choice.tile, Tile::Hopper(..)) && task.suits_hopper || choice.tiling.splits() > 1 {
            return run_as(call, &problem, &task, &choice);
        }
    }
    run(call, product, tf32)?;
    times_derivative(call, activation, &problem.out, x)
}

/// The kernels that multiply a product by the derivative of `activation`, and the pass that does so alone.
fn derivative(activation: crate::Activation) -> (&'static dact::Kernels, &'static Elementwise<2, 1>) {
    match activation.on_device() {
        Activation::Relu => (&dact::TIMES_DRELU, &dact::DRELU),
        Activation::Gelu => (&dact::TIMES_DGELU, &dact::DGELU),
        Activation::GeluTanh => (&dact::TIMES_DGELU_TANH, &dact::DGELU_TANH),
        Activation::Silu => (&dact::TIMES_DSILU, &dact::DSILU),
        Activation::Identity => unreachable!("no public activation is the identity"),
    }
}

/// Multiplies `out` by the derivative of `activation` at `x`.
pub fn times_derivative(
    call: &mut Call,
    activation: crate::Activation,
    out: &Operand,
    x: &Operand,
) -> Result<()> {
    let (_, pass) = derivative(activation);
    let args = |walk| elementwise::Args { walk, scalars: Default::default() };
    let operands = Operands { inputs: [out, x], outputs: [Some(out)], order: Order::Fastest };
    // SAFETY: both operands have the kernel's type.
    unsafe { operands.launch(call, pass, out.dtype.on_device(), args) }
}

pub fn describe(call: &Call, problem: &Problem, tf32: bool) -> Task {
    let is_long = matches!(problem.formula, Formula::Own(_)) || problem.has_exponential();
    let kernels = match problem.formula {
        Formula::Own(_) => Kernels::Usual,
        Formula::Gated(_) => Kernels::Gated,
        _ => Kernels::All,
    };
    let is_gated = kernels == Kernels::Gated;
    let finish = match (problem.is_direct(), is_long) {
        // Half of its sums get an activation, and half are stored.
        (true, _) if is_gated => Finish::DirectBiased,
        (true, false) if problem.is_plain() => Finish::Direct,
        (true, false) => Finish::DirectBiased,
        (true, true) => Finish::DirectActivated,
        _ if !problem.is_packed() => Finish::Unpacked,
        (false, false) => Finish::Packed,
        (false, true) => Finish::Activated,
    };
    let (shape, scales) = (problem.out.shape(), problem.scales.map(|scales| scales.of_factors));
    let mut task = Task {
        element: problem.a.dtype.on_device(),
        tf32,
        batch: [shape[0], shape[1]],
        m: shape[2],
        n: shape[3] << u32::from(is_gated),
        k: problem.a.shape()[3],
        transposed: [&problem.a, &problem.b]
            .map(|factor| scales.is_none() && Factor::lies_transposed(factor)),
        grouping: problem.groups.map(|groups| groups.grouping),
        grouped_tiles: TileSet::EMPTY,
        alignment: [&problem.a, &problem.b].map(Factor::alignment),
        finish,
        kernels,
        is_invariant: problem.is_invariant,
        suits_hopper: problem.fits_tensor_maps()
            && (problem.is_direct() || !is_gated)
            && scales.is_none_or(|[_, of_b]| !of_b.by_lines || of_b.strides[2] == 0),
        device: call.capabilities(),
        multiprocessors: call.multiprocessors() as usize,
        multiprocessor_shared_bytes: call.multiprocessor_shared_bytes(),
    };
    let Some(groups) = problem.groups else { return task };
    task.grouped_tiles = (groups.kernels.tiles)(&task);
    // The choice is that for groups of one size.
    let [active, rows] = groups.evenly();
    if task.grouping == Some(Grouping::Rows) {
        (task.batch[1], task.m, task.transposed[0]) = (active, rows, false);
        task.suits_hopper &= problem.is_direct() && fits_ragged_map(&problem.out);
    } else {
        (task.k, task.transposed) = (rows, [true; 2]);
        task.suits_hopper &= [&problem.a, &problem.b].into_iter().all(fits_ragged_map);
    }
    task
}

/// Whether a matrix of 16 bits, or its padded copy, has rows that are near enough for a ragged tensor map.
fn fits_ragged_map(matrix: &Operand) -> bool {
    matrix.layout.axes().all(|(size, stride)| size.max(stride) < u32::MAX as usize)
}
