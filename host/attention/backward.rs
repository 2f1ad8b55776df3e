//! The backward pass: one launch for the queries' gradients, and one for those of the keys and values.

use super::Attention;
use super::problem::{
    FEW_ROWS, Problem, heads, hopper_geometry, mapped, portable_geometry, readable, writable,
};
use crate::{DType, Result, Stream};
use warpsmith_blocks::tile::{PATCH_COLUMNS, PATCH_ROWS};
use warpsmith_kernels::attention::{Backward, Heads, Statistics, Target, hopper, portable};
use warpsmith_kernels::attention::{
    HOPPER_KEY_GRADIENTS, HOPPER_QUERY_GRADIENTS, KEY_GRADIENTS, QUERY_GRADIENTS,
};
use warpsmith_runtime::kit::{Operand, RawGradient, RawView};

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
        let problem = Problem::new(call, attention, inputs)?;
        let [q, k, v] = &problem.inputs;
        call.expect_shapes([Some(&dy), Some(&y), dq.as_ref()], &q.shape())?;
        call.expect_shapes([dk.as_ref(), dv.as_ref()], &k.shape())?;
        call.expect_shape(&lse, &q.shape()[..3])?;
        let [dq, dk, dv] = [dq, dk, dv].map(|gradient| gradient.filter(|gradient| !gradient.is_empty()));
        let has_second_pass = dk.or(dv).is_some();
        if dq.is_none() && !has_second_pass {
            return Ok(());
        }

        let on_hopper = problem.suits_hopper(call, &[Some(dy), Some(y), dq, dk, dv])
            && problem.queries.max(problem.keys) > FEW_ROWS;
        let rows = if on_hopper { hopper::ROWS } else { portable::ROWS };
        let tiles = |positions: usize| positions.div_ceil(rows as usize);
        let by_queries = problem.order(call, problem.heads, tiles(problem.queries), k)?;
        let by_keys = problem.order(call, problem.key_heads, tiles(problem.keys), q)?;
        let places = tiles(problem.queries) * rows as usize;
        let statistics = call.scratch(DType::F32, &[problem.batches, problem.heads, places, 2])?;

        let mut read = |input| readable(call, input, on_hopper);
        let (q, k, v, y, dy) = (read(q)?, read(k)?, read(v)?, read(&y)?, read(&dy)?);
        let mut write =
            |gradient: Option<Operand>| gradient.map(|it| writable(call, &it, on_hopper)).transpose();
        let (dq, dk, dv) = (write(dq)?, write(dk)?, write(dv)?);
        let first = Backward {
            problem: problem.on_device,
            order: by_queries,
            q: heads(&q),
            k: heads(&k),
            v: heads(&v),
            y: heads(&y),
            dy: heads(&dy),
            lse: heads(&lse),
            statistics: Statistics { start: statistics.pointer(), places: places as u32 },
            dq: target(dq),
            dk: target(dk),
            dv: target(dv),
        };
        let second = Backward { order: by_keys, ..first };

        if on_hopper {
            let swept = hopper::backward_patches(problem.patches()) as u32 * PATCH_COLUMNS;
            // The map of an absent gradient is never used, so its input stands in.
            let (dq, dk, dv) = (dq.unwrap_or(q), dk.unwrap_or(k), dv.unwrap_or(v));
            let tiles = [(&q, rows), (&dy, rows), (&y, rows), (&k, swept), (&v, swept), (&dq, PATCH_ROWS)];
            let first = mapped(call, tiles, first)?;
            let tiles =
                [(&k, rows), (&v, rows), (&q, swept), (&dy, swept), (&dk, PATCH_ROWS), (&dv, PATCH_ROWS)];
            let second = mapped(call, tiles, second)?;
            // SAFETY: the maps keep to the operands, each row of a gradient is in one tile, and the first launch
            // writes all the statistics that the second reads.
            unsafe {
                call.launch(
                    problem.kernel(&HOPPER_QUERY_GRADIENTS),
                    hopper_geometry(call, &by_queries),
                    &first,
                )?;
                if has_second_pass {
                    call.launch(
                        problem.kernel(&HOPPER_KEY_GRADIENTS),
                        hopper_geometry(call, &by_keys),
                        &second,
                    )?;
                }
            }
        } else {
            let geometry = portable_geometry(&by_queries, portable::shared_bytes(problem.patches()));
            // SAFETY: accesses stop at the problem's sizes, and each query is in one block.
            unsafe { call.launch(problem.kernel(&QUERY_GRADIENTS), geometry, &first)? };
            if has_second_pass {
                let geometry =
                    portable_geometry(&by_keys, portable::key_pass_shared_bytes(problem.patches()));
                // SAFETY: likewise for each key, and the first launch wrote all the statistics.
                unsafe { call.launch(problem.kernel(&KEY_GRADIENTS), geometry, &second)? };
            }
        }
        Ok(())
    })
}

fn target(gradient: Option<Operand>) -> Target {
    let accumulate = gradient.is_some_and(|gradient| gradient.accumulate);
    Target { heads: gradient.as_ref().map_or(Heads::ABSENT, heads), accumulate }
}
