//! The backward pass: one launch for the queries' gradients, and one for those of the keys and values.

use super::Attention;
use super::operands::{Form, mapped, readable, writable};
use super::plan::{Splits, Tiles, no_cut};
use super::problem::{FEW_ROWS, Problem, hopper_geometry, portable_geometry};
use crate::{DType, Result, Stream};
use warpsmith_blocks::tile::{PATCH_COLUMNS, PATCH_ROWS};
use warpsmith_kernels::attention::{Backward, Heads, Order, Statistics, Target, hopper, plan, portable};
use warpsmith_kernels::attention::{
    DROPOUT_KEY_GRADIENTS, DROPOUT_QUERY_GRADIENTS, HOPPER_KEY_GRADIENTS, HOPPER_QUERY_GRADIENTS,
    KEY_GRADIENTS, PLANNED_KEY_GRADIENTS, PLANNED_QUERY_GRADIENTS, QUERY_GRADIENTS,
};
use warpsmith_runtime::kit::{Call, Operand, RawGradient, RawView};

pub const OP: &str = "attention_backward";

pub fn run(
    stream: &Stream,
    attention: &Attention,
    inputs: [RawView; 3],
    [dy, y, lse]: [RawView; 3],
    [dq, dk, dv]: [Option<RawGradient>; 3],
) -> Result<()> {
    stream.call(OP, |call| {
        let (dy, y, lse) = (call.input("dy", dy)?, call.input("y", y)?, call.input("lse", lse)?);
        let dq = call.optional_gradient("dq", dq)?;
        let (dk, dv) = (call.optional_gradient("dk", dk)?, call.optional_gradient("dv", dv)?);
        if attention.page_table.is_some() {
            return Err(call.invalid("page_table", "none, since a paged cache has no gradient", "one"));
        }
        let mut problem = Problem::new(call, attention, inputs)?;
        call.expect_shapes([Some(&dy), Some(&y), dq.as_ref()], &problem.given[0].shape())?;
        call.expect_shapes([dk.as_ref(), dv.as_ref()], &problem.given[1].shape())?;
        problem.expect_lse(call, Some(&lse))?;
        let [queries, keys] = problem.forms;
        let [dy, y, lse] = [dy, y, lse].map(|operand| queries.arrange(&operand));
        let [dq, dk, dv] = [(queries, dq), (keys, dk), (keys, dv)]
            .map(|(form, gradient)| gradient.filter(|it| !it.is_empty()).map(|it| form.arrange(&it)));
        let passes = if dk.or(dv).is_some() { 2 } else { usize::from(dq.is_some()) };
        if passes == 0 {
            return Ok(());
        }

        let on_hopper = !problem.is_planned
            && problem.suits_hopper(call, &[Some(dy), Some(y), dq, dk, dv])
            && problem.queries.max(problem.keys) > FEW_ROWS;
        problem.is_planned |= problem.drops() && !on_hopper;
        let statistics = statistics(call, &problem, if on_hopper { hopper::ROWS } else { portable::ROWS })?;
        let [q, k, v] = &problem.inputs;
        let mut read = |input| readable(call, input, on_hopper);
        let (q, k, v, y, dy) = (read(q)?, read(k)?, read(v)?, read(&y)?, read(&dy)?);
        let mut write =
            |gradient: Option<Operand>| gradient.map(|it| writable(call, &it, on_hopper)).transpose();
        let (dq, dk, dv) = (write(dq)?, write(dk)?, write(dv)?);
        let args = Backward {
            problem: problem.on_device,
            order: Order::new([0; 3], 1),
            cut: no_cut(),
            q: queries.heads(&q),
            k: keys.heads(&k),
            v: keys.heads(&v),
            y: queries.heads(&y),
            dy: queries.heads(&dy),
            lse: queries.heads(&lse),
            statistics,
            dq: target(queries, dq),
            dk: target(keys, dk),
            dv: target(keys, dv),
        };
        if !on_hopper {
            return (0..passes).try_for_each(|pass| portably(call, &problem, pass == 1, args));
        }

        let (rows, swept) =
            (hopper::ROWS, hopper::backward_patches(problem.patches()) as u32 * PATCH_COLUMNS);
        // The map of an absent gradient is never used, so its input stands in.
        let (dq, dk, dv) = (dq.unwrap_or(q), dk.unwrap_or(k), dv.unwrap_or(v));
        let launches = [
            (
                if problem.drops() { &DROPOUT_QUERY_GRADIENTS } else { &HOPPER_QUERY_GRADIENTS },
                [(&q, rows), (&dy, rows), (&y, rows), (&k, swept), (&v, swept), (&dq, PATCH_ROWS)],
            ),
            (
                if problem.drops() { &DROPOUT_KEY_GRADIENTS } else { &HOPPER_KEY_GRADIENTS },
                [(&k, rows), (&v, rows), (&q, swept), (&dy, swept), (&dk, PATCH_ROWS), (&dv, PATCH_ROWS)],
            ),
        ];
        for (pass, (family, tiles)) in launches.into_iter().enumerate().take(passes) {
            let order = order(call, &problem, pass == 1, rows)?;
            let args = mapped(call, tiles, Backward { order, ..args })?;
            // SAFETY: the maps keep to the operands, each row of a gradient is in one tile, and the first launch
            // writes all the statistics that the second reads.
            unsafe { call.launch(problem.kernel(family), hopper_geometry(call, order.turns()), &args)? };
        }
        Ok(())
    })
}

/// Launches the pass that has tiles `of_keys`, or of queries.
fn portably(call: &mut Call, problem: &Problem, of_keys: bool, mut args: Backward) -> Result<()> {
    let (families, heads, shared_bytes) = match of_keys {
        false => (
            [&QUERY_GRADIENTS, &PLANNED_QUERY_GRADIENTS],
            problem.heads,
            portable::query_pass_shared_bytes(problem.patches()),
        ),
        true => (
            [&KEY_GRADIENTS, &PLANNED_KEY_GRADIENTS],
            problem.key_heads,
            portable::key_pass_shared_bytes(problem.patches()),
        ),
    };
    let geometry = if problem.is_planned {
        args.cut = Tiles::all(of_keys, heads, portable::ROWS).plan(call, problem, Splits::Fixed(1))?;
        portable_geometry(args.cut.capacity * heads as u32, shared_bytes + plan::TASK_BYTES)
    } else {
        args.order = order(call, problem, of_keys, portable::ROWS)?;
        portable_geometry(args.order.turns(), shared_bytes)
    };
    let kernel = problem.kernel(families[usize::from(problem.is_planned)]);
    // SAFETY: accesses stop at the problem's sizes and at checked offsets, each row of a gradient is in one block, and the
    // first launch writes all the statistics that the second reads.
    unsafe { call.launch(kernel, geometry, &args) }
}

fn order(call: &Call, problem: &Problem, of_keys: bool, rows: u32) -> Result<Order> {
    let [q, k, _] = &problem.inputs;
    match of_keys {
        false => problem.order(call, problem.heads, problem.queries.div_ceil(rows as usize), k),
        true => problem.order(call, problem.key_heads, problem.keys.div_ceil(rows as usize), q),
    }
}

/// Room for those of tiles of so many `rows`.
fn statistics(call: &mut Call, problem: &Problem, rows: u32) -> Result<Statistics> {
    let places = problem.queries.next_multiple_of(rows as usize);
    let all = match problem.forms[0] {
        Form::Packed => places + problem.batches * rows as usize,
        _ => places * problem.batches,
    };
    Ok(Statistics {
        start: call.scratch(DType::F32, &[all, problem.heads, 2])?.pointer(),
        places: places as u32,
    })
}

fn target(form: Form, gradient: Option<Operand>) -> Target {
    let accumulate = gradient.is_some_and(|gradient| gradient.accumulate);
    Target { heads: gradient.map_or(Heads::ABSENT, |gradient| form.heads(&gradient)), accumulate }
}
