//! The planned forward pass. Only the device knows the lengths, so on Hopper a batch may get both kernels: one takes the
//! sequences with many queries, and the other those that are decoding.

use super::forward::{combine, forward_args};
use super::operands::{Form, readable, writable};
use super::plan::{Splits, Tiles};
use super::problem::{FEW_ROWS, Problem, hopper_geometry, portable_geometry};
use crate::{DType, Result};
use warpsmith_blocks::tile::ragged::Steps;
use warpsmith_blocks::tile::{PATCH_COLUMNS, PATCH_ROWS};
use warpsmith_kernels::attention::hopper::{self, Mapped, planned};
use warpsmith_kernels::attention::{
    FP8_FORWARD, Forward, HOPPER_PLANNED_FORWARD, PLANNED_FORWARD, Partials, plan, portable,
};
use warpsmith_runtime::kit::{Call, Operand};
use warpsmith_simt::Global;
use warpsmith_simt::tma::TensorMap;

/// With batch invariance the splits cannot follow the batch. They give each sequence about so many blocks.
const INVARIANT_BLOCKS: usize = 32;
const MOST_INVARIANT_SPLITS: usize = 16;
/// TMA is too slow over smaller pieces of pages.
const SMALLEST_PIECE: u32 = 8;
/// With fewer keys, splitting them gains less than Hopper's kernel does.
const FEW_KEYS: usize = 512;

pub fn run(
    call: &mut Call,
    problem: &Problem,
    is_invariant: bool,
    y: Operand,
    lse: Option<Operand>,
) -> Result<()> {
    let is_fp8 = problem.key_size() == 1;
    let wants_hopper = !is_invariant && !is_fp8 && !problem.drops() && wants_hopper(call, problem, y);
    let mut read = |index: usize| readable(call, &problem.inputs[index], wants_hopper);
    let operands = [read(0)?, read(1)?, read(2)?, writable(call, &y, wants_hopper)?];
    let mut args = forward_args(problem, &operands, lse);
    let ragged = if wants_hopper { Ragged::of(call, problem, &operands)? } else { None };
    let (is_packed, all) = (problem.forms[0] == Form::Packed, u32::MAX as usize);
    if let (Some(ragged), false) = (&ragged, is_packed) {
        return ragged.launch(call, problem, &args);
    }

    let (group, queries) = (problem.heads / problem.key_heads, y.len() / problem.heads / problem.width);
    let tiles = Tiles {
        rows_a_position: group,
        positions: 0..=if ragged.is_some() { FEW_ROWS } else { all },
        ..Tiles::all(false, problem.key_heads, portable::ROWS)
    };
    let kernel = problem.kernel(if is_fp8 { &FP8_FORWARD } else { &PLANNED_FORWARD });
    let blocks_per_sm =
        blocks_per_sm(call, problem, &tiles, kernel.entry().bounds.blocks_per_sm, is_invariant);
    let resident = (call.multiprocessors() * blocks_per_sm) as usize;
    let (splits, partial_rows) = splits(problem, &tiles, resident, queries, is_invariant);
    if partial_rows > 0 {
        call.blocks(partial_rows)?;
        let start =
            call.scratch(DType::F32, &[partial_rows, problem.heads, Partials::len(problem.width)])?.pointer();
        args.partials =
            Partials { start, places: call.scratch(DType::U32, &[queries, 2])?.pointer(), ..args.partials };
    }
    if let Some(ragged) = &ragged {
        ragged.launch(call, problem, &args)?;
    }
    args.cut = tiles.plan(call, problem, splits)?;
    // Blocks beyond these would mostly find no task, so those that do go round again.
    let blocks = match splits {
        Splits::Fixed(_) => args.cut.capacity as usize,
        Splits::ForWorkers(workers) if tiles.most(problem) <= workers => workers,
        Splits::ForWorkers(workers) => tiles.most(problem) + workers,
    };
    let shared_bytes = |stages| portable::planned_shared_bytes(problem.patches(), problem.key_size(), stages);
    let costs_no_block = |&stages: &u32| call.resident_by_shared_bytes(shared_bytes(stages)) >= blocks_per_sm;
    args.stages = (2..=portable::MOST_STAGES).rfind(costs_no_block).unwrap_or(2);
    args.task_room = shared_bytes(args.stages) - plan::TASK_BYTES;
    let crowding =
        (call.multiprocessor_shared_bytes() / (blocks_per_sm + 1)).min(call.capabilities().shared_bytes);
    let geometry = portable_geometry((blocks * tiles.heads) as u32, shared_bytes(args.stages).max(crowding));
    // SAFETY: the plan checks offsets and lengths, and the kernel pages. Each split of each query is in one task, and
    // the partial sums have room for all.
    unsafe { call.launch(kernel, geometry, &args)? };
    if partial_rows > 0 { combine(call, problem, &args, queries) } else { Ok(()) }
}

/// The blocks that are to share a multiprocessor, of the `most` that their registers allow. They start wherever there is
/// room, so more than the tiles can use would only crowd those on a part of the device.
fn blocks_per_sm(call: &Call, problem: &Problem, tiles: &Tiles, most: u32, is_invariant: bool) -> u32 {
    let most = call
        .resident_by_shared_bytes(portable::planned_shared_bytes(problem.patches(), problem.key_size(), 2))
        .clamp(1, most);
    let splits =
        |blocks: u32| (call.multiprocessors() * blocks) as usize / tiles.heads / tiles.most(problem).max(1);
    if !is_invariant && most > 2 && splits(most) > 0 && splits(most - 1) == splits(most) {
        most - 1
    } else {
        most
    }
}

/// How the keys are split among `resident` blocks, and the most splits that all so many `queries` can have together.
fn splits(
    problem: &Problem,
    tiles: &Tiles,
    resident: usize,
    queries: usize,
    is_invariant: bool,
) -> (Splits, usize) {
    if is_invariant {
        let splits = (INVARIANT_BLOCKS / problem.key_heads).clamp(1, MOST_INVARIANT_SPLITS);
        return (Splits::Fixed(splits), if splits > 1 { queries * splits } else { 0 });
    }
    let steps = problem.keys.div_ceil(tiles.rows as usize).min(plan::MOST_SPLITS as usize);
    if steps < 2 {
        return (Splits::Fixed(1), 0);
    }
    // Rounding up at most doubles the tasks of the sequences that are split.
    let workers = (resident / problem.key_heads).max(1);
    let rows = 2 * plan::ROUNDS as usize * workers * tiles.rows as usize;
    (Splits::ForWorkers(workers), (queries * steps).min(rows.div_ceil(tiles.rows_a_position)))
}

fn wants_hopper(call: &Call, problem: &Problem, y: Operand) -> bool {
    // So few queries for each sequence are mostly decoding.
    let has_prompts = problem.queries > FEW_ROWS
        && (problem.forms[0] == Form::Dense || problem.queries > 2 * problem.batches);
    // Hopper's kernel is about three times as fast, but splits nothing.
    let tiles = y.shape()[0] * problem.heads * problem.queries.div_ceil(hopper::ROWS as usize);
    let is_busy = 3 * tiles >= call.multiprocessors() as usize || problem.keys < FEW_KEYS;
    has_prompts
        && is_busy
        && !problem.on_device.scoring.bias.is_present()
        && problem.suits_hopper(call, &[Some(y)])
}

/// What Hopper's kernel needs of `q`, `k`, `v` and `y`.
struct Ragged {
    maps: [TensorMap; 4],
    steps: [Steps; 3],
    piece: u32,
}

impl Ragged {
    /// `None` if their strides or pages do not allow it.
    fn of(call: &Call, problem: &Problem, operands: &[Operand; 4]) -> Result<Option<Self>> {
        let part = planned::key_patches(problem.patches()) as u32 * PATCH_COLUMNS / planned::PRODUCERS;
        let piece = match problem.forms[1] {
            Form::Paged => part.min(1 << problem.on_device.pages.size.divisor.trailing_zeros()),
            _ => part,
        };
        let (mut maps, mut steps) = ([TensorMap([0; _]); 4], [Steps::default(); 4]);
        for (index, rows) in [hopper::ROWS, piece, piece, PATCH_ROWS].into_iter().enumerate() {
            let Some((layout, own)) = operands[index].ragged_tensor_layout(rows) else { return Ok(None) };
            let is_packed = problem.forms[usize::from(matches!(index, 1 | 2))] == Form::Packed;
            // A packed sequence is named by its first row.
            let batch = if is_packed { own.row } else { own.batch };
            (maps[index], steps[index]) = (call.tensor_map(&layout)?, Steps { batch, ..own });
        }
        let [q, k, v, y] = steps;
        Ok((piece >= SMALLEST_PIECE && k == v).then_some(Self { maps, steps: [q, k, y], piece }))
    }

    /// For all sequences or, if they are packed, those with more than a few queries.
    fn launch(&self, call: &mut Call, problem: &Problem, args: &Forward) -> Result<()> {
        let all = Tiles::all(false, problem.heads, hopper::ROWS);
        let tiles = Tiles { positions: FEW_ROWS + 1..=*all.positions.end(), ..all };
        let cut =
            tiles.list(call, problem, tiles.cut(call, problem, Splits::Fixed(1))?, args.partials.places)?;
        let partials = Partials { start: Global::NULL, places: Global::NULL, ..args.partials };
        let args = planned::Args {
            forward: Forward { cut, partials, ..*args },
            steps: self.steps,
            piece: self.piece,
        };
        let geometry = hopper_geometry(call, cut.capacity * problem.heads as u32);
        // SAFETY: the plan checks offsets and lengths, and the kernel pages. Its copies name only rows within those,
        // and each query is in one task.
        unsafe {
            call.launch(problem.kernel(&HOPPER_PLANNED_FORWARD), geometry, &Mapped { maps: self.maps, args })
        }
    }
}
