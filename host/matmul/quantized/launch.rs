//! The launches that multiply by a quantised weight.

use super::Registered;
use super::choice::{Choice, Kernel, Task};
use crate::Result;
use crate::matmul::factor::Factor;
use crate::matmul::groups::Groups;
use crate::matmul::launch::in_splits;
use crate::matmul::problem::{Problem, as_matrix};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::gemm::portable;
use warpsmith_blocks::gemm::quantized::{Cells, hopper, skinny};
use warpsmith_blocks::tile::specialized;
use warpsmith_kernels::matmul::packing::{self, REORDER, ReorderArgs};
use warpsmith_kernels::matmul::quantized::{HOPPER, PORTABLE, PORTABLE_TILE, SKINNY};
use warpsmith_runtime::kit::{Call, Operand};
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Geometry, Global};

pub fn run(call: &mut Call, problem: &Problem, weight: &Registered) -> Result<()> {
    let a = weight.order.map_or(Ok(problem.a), |order| reordered(call, &problem.a, &order))?;
    let (choice, a) = (Task::new(call, problem, weight.cells).choose(call), factor(call, &a)?);
    let multiply =
        |call: &mut Call, problem: &Problem| multiply(call, problem, &a, weight.cells, Global::NULL, &choice);
    match choice.tiling.splits() {
        1 => multiply(call, problem),
        splits => in_splits(call, problem, splits, multiply),
    }
}

/// Computes a gated product if one launch can, and sooner than two. It says whether it has.
pub fn run_gated(call: &mut Call, problem: &Problem, [value, gate]: &[Registered; 2]) -> Result<bool> {
    let cells = Cells { is_ready: value.cells.is_ready && gate.cells.is_ready, ..value.cells };
    let are_alike = cells.format == gate.cells.format && value.order.or(gate.order).is_none();
    let Some(choice) = Task::new(call, problem, cells).choose_gated(call).filter(|_| are_alike) else {
        return Ok(false);
    };
    let a = factor(call, &problem.a)?;
    multiply(call, problem, &a, cells, gate.cells.start, &choice).map(|()| true)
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

fn multiply(
    call: &mut Call,
    problem: &Problem,
    a: &Factor,
    b: Cells,
    gate: Global<u8>,
    choice: &Choice,
) -> Result<()> {
    let (Choice { rows, tiling, .. }, Problem { groups, out, .. }) = (*choice, problem);
    let (element, code, epilogue, k) =
        (problem.element.on_device(), b.format.code, problem.epilogue(), problem.a.shape()[3]);
    let pieces = call
        .blocks(groups.map_or(tiling.count(), |groups| groups.most_pieces(rows as usize, tiling.tiles[1])))?;
    let schedule = Groups::schedule(*groups, call, out, rows as usize, &tiling)?;
    match choice.kernel {
        Kernel::Hopper => {
            let loaded_rows = epilogue.size[0].min(rows as usize) as u32;
            let maps = [a.whole_for_hopper(call, loaded_rows, false)?.1];
            let args = hopper::Args { maps, loaded_rows, b, schedule, epilogue };
            let geometry = specialized::geometry(pieces.min(call.multiprocessors()));
            // SAFETY: the map, the cells and the epilogue keep to the operands, and each element of a result is in one piece.
            unsafe { call.launch(HOPPER.get(element, (code, rows)), geometry, &args) }
        }
        Kernel::Portable { stages } => {
            let args = portable::Args { a: a.for_portable(), b, k, schedule, epilogue, stages };
            // SAFETY: copies, the cells and the epilogue stop at the problem's sizes, and each element of a result is in one block.
            unsafe {
                call.launch(
                    PORTABLE.get(element, code),
                    PORTABLE_TILE.geometry(element, pieces, stages),
                    &args,
                )
            }
        }
        Kernel::Skinny { division, shared_bytes } => {
            let geometry = Geometry::new(pieces, division.warps * WARP_SIZE).with_shared_bytes(shared_bytes);
            let args =
                skinny::Args { a: a.for_portable(), b, gate, k: k as u32, division, schedule, epilogue };
            // SAFETY: as for the portable kernel. A gate is like the weight.
            unsafe { call.launch(SKINNY.get(element, (code, rows)), geometry, &args) }
        }
    }
}
