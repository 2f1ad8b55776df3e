//! The forward pass: its choice of kernel, and its launches.

use super::operands::{Form, mapped, readable, writable};
use super::plan::no_cut;
use super::problem::{FEW_ROWS, Problem, hopper_geometry, portable_geometry};
use super::{Attention, planned};
use crate::{DType, Result, Stream};
use warpsmith_blocks::divisor::ShortDivisor;
use warpsmith_blocks::tile::PATCH_ROWS;
use warpsmith_kernels::attention::{
    COMBINE, DROPOUT_FORWARD, FORWARD, Forward, HOPPER_FORWARD, Heads, Order, Partials, combine, hopper,
    portable,
};
use warpsmith_runtime::kit::{Call, Operand, RawView};
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Geometry, Global};

pub const OP: &str = "attention";

/// About twice the blocks of `combine` that a multiprocessor holds.
const COMBINING_BLOCKS: usize = 8;
/// Keys are split until there are so many blocks for each multiprocessor: a few waves, so that the last one, and
/// batches of unequal length, cost little.
const BLOCKS_WANTED: usize = 12;
/// The fewest keys that are worth a block, and the fewest for each row whose partial sums it must write.
const KEYS_A_SPLIT: usize = 256;
const KEYS_A_ROW: usize = 4;
const MOST_SPLITS: usize = 128;
/// The time of a tall tile's step, and of loading and storing a short tile, where a short tile's step takes 1.
const TALL_STEP: f64 = 1.72;
const TILE_TIME: f64 = 2.0;

pub fn run(
    stream: &Stream,
    attention: &Attention,
    inputs: [RawView; 3],
    y: RawView,
    lse: Option<RawView>,
) -> Result<()> {
    stream.call(OP, |call| {
        let (y, lse) = (call.output("y", y)?, call.optional_output("lse", lse)?);
        let mut problem = Problem::new(call, attention, inputs)?;
        call.expect_shape(&y, &problem.given[0].shape())?;
        problem.expect_lse(call, lse.as_ref())?;
        let (y, lse) = (problem.forms[0].arrange(&y), lse.map(|lse| problem.forms[0].arrange(&lse)));
        if y.is_empty() {
            return Ok(());
        }
        problem.is_planned |= problem.drops() && choose(call, &problem, y).tile != Tile::Hopper;
        match problem.is_planned {
            true => planned::run(call, &problem, attention.batch_invariant, y, lse),
            false => run_regular(call, &problem, y, lse),
        }
    })
}

fn run_regular(call: &mut Call, problem: &Problem, y: Operand, lse: Option<Operand>) -> Result<()> {
    let Choice { tile, heads: tiled_heads, tiles, splits } = choose(call, problem, y);
    let (on_hopper, queries) = (tile == Tile::Hopper, problem.batches * problem.queries);
    let order = problem.order(call, tiled_heads, tiles * splits, &problem.inputs[1])?;
    let mut read = |index: usize| readable(call, &problem.inputs[index], on_hopper);
    let operands = [read(0)?, read(1)?, read(2)?, writable(call, &y, on_hopper)?];
    let mut args = Forward { order, ..forward_args(problem, &operands, lse) };
    if on_hopper {
        let [q, k, v, y] = &operands;
        let tiles = [(q, hopper::ROWS), (k, hopper::ROWS), (v, hopper::ROWS), (y, PATCH_ROWS)];
        let (geometry, args) = (hopper_geometry(call, order.turns()), mapped(call, tiles, args)?);
        let family = if problem.drops() { &DROPOUT_FORWARD } else { &HOPPER_FORWARD };
        // SAFETY: the maps keep to the operands, and each query is in one tile.
        return unsafe { call.launch(problem.kernel(family), geometry, &args) };
    }
    if splits > 1 {
        let partials =
            call.scratch(DType::F32, &[queries, splits, problem.heads, Partials::len(problem.width)])?;
        (args.partials.start, args.partials.splits) = (partials.pointer(), splits as u32);
    }
    let kernel = FORWARD.get(y.dtype.on_device(), (problem.slices(), tile == Tile::Tall));
    let geometry = portable_geometry(
        order.turns(),
        portable::forward_shared_bytes(problem.patches(), problem.key_size(), args.stages),
    );
    // SAFETY: accesses stop at the problem's sizes, and each split of each query is in one block.
    unsafe { call.launch(kernel, geometry, &args)? };
    if splits > 1 { combine(call, problem, &args, queries) } else { Ok(()) }
}

/// The arguments for `q`, `k`, `v` and `y`, with no tiles and no splits yet.
pub fn forward_args(problem: &Problem, [q, k, v, y]: &[Operand; 4], lse: Option<Operand>) -> Forward {
    let [queries, keys] = problem.forms;
    Forward {
        problem: problem.on_device,
        order: Order::new([0; 3], 1),
        cut: no_cut(),
        q: queries.heads(q),
        k: keys.heads(k),
        v: keys.heads(v),
        y: queries.heads(y),
        lse: lse.map_or(Heads::ABSENT, |lse| queries.heads(&lse)),
        partials: Partials {
            start: Global::NULL,
            places: Global::NULL,
            splits: 1,
            queries: (y.len() / problem.heads / problem.width) as u32,
            per_batch: ShortDivisor::of(if queries == Form::Packed { 1 } else { problem.queries }),
        },
        stages: 2,
        task_room: 0,
        value_scale: problem.value_scale,
    }
}

/// Joins the splits of so many `queries`, which a launch with the same `args` has left.
pub fn combine(call: &mut Call, problem: &Problem, args: &Forward, queries: usize) -> Result<()> {
    let most =
        (problem.heads * problem.width.div_ceil(combine::COLUMNS as usize)).div_ceil(combine::WARPS as usize);
    // A block that finds nothing to do still takes time.
    let room = COMBINING_BLOCKS * call.multiprocessors() as usize;
    let across = (call.blocks(queries)? as usize).min(room).max(queries.div_ceil(WARP_SIZE as usize));
    let geometry =
        Geometry::new((across as u32, (room / across).clamp(1, most) as u32), combine::BOUNDS.threads);
    // SAFETY: that launch wrote every partial result and place, and each warp has columns of its own.
    unsafe { call.launch(COMBINE.get(problem.inputs[0].dtype.on_device(), ()), geometry, args) }
}

#[derive(PartialEq)]
enum Tile {
    Hopper,
    Short,
    Tall,
}

/// A kernel, and how it cuts up a batch.
struct Choice {
    tile: Tile,
    heads: usize,
    /// The tiles of each of those heads.
    tiles: usize,
    splits: usize,
}

fn choose(call: &Call, problem: &Problem, y: Operand) -> Choice {
    let &Problem { batches, heads, key_heads, queries, keys, .. } = problem;
    let multiprocessors = call.multiprocessors() as usize;
    let rows = heads / key_heads * queries;
    let tiles = rows.div_ceil(portable::ROWS as usize);
    let wanted = (BLOCKS_WANTED * multiprocessors).div_ceil(batches * key_heads * tiles);
    let splits = wanted.min(keys / KEYS_A_SPLIT.max(KEYS_A_ROW * rows)).clamp(1, MOST_SPLITS);

    // Hopper's kernel is about three times as fast, but splits nothing.
    let hopper_tiles = queries.div_ceil(hopper::ROWS as usize);
    let is_busy = splits == 1 || 3 * batches * heads * hopper_tiles >= multiprocessors;
    if problem.suits_hopper(call, &[Some(y)]) && queries > FEW_ROWS && is_busy {
        return Choice { tile: Tile::Hopper, heads, tiles: hopper_tiles, splits: 1 };
    }

    // That of the busiest multiprocessor. Under a mask tiles differ, and it has about half a tile more than its share.
    let time = |height: usize, step: f64| {
        let blocks = (batches * key_heads * tiles.div_ceil(height)).div_ceil(multiprocessors).max(2) as f64;
        let (rows, half) = (portable::ROWS as usize, if problem.causal { 0.5 } else { 0.0 });
        let hidden = queries.min(keys) as f64 / rows as f64 - height as f64;
        (blocks + half) * ((keys.div_ceil(rows) as f64 - half * hidden) * step + TILE_TIME * height as f64)
    };
    // With narrower heads a multiprocessor holds more short tiles, which gains as much.
    let is_tall = problem.patches() > 1 && splits == 1 && time(2, TALL_STEP) < time(1, 1.0);
    match is_tall {
        true => Choice { tile: Tile::Tall, heads: key_heads, tiles: tiles.div_ceil(2), splits },
        false => Choice { tile: Tile::Short, heads: key_heads, tiles, splits },
    }
}
