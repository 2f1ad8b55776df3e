//! The forward pass over planned tasks. Only its loads differ: a tile of keys comes in pieces that each lie in one page,
//! and its tensor maps are ragged, so that a piece can end at a length.

use super::forward::consume;
use super::{Loads, Mapped, ROWS, Rings, SLOTS, panel_bytes};
use crate::attention::Half;
use crate::attention::mask::Sweep;
use crate::attention::operands::Forward;
use crate::attention::order::deal;
use crate::attention::problem::{NOWHERE, Task};
use warpsmith_blocks::tile::ragged::Steps;
use warpsmith_blocks::tile::specialized::Block;
use warpsmith_blocks::tile::{PATCH_COLUMNS, PATCH_ROWS, Panel, ROW_BYTES, Stages};
use warpsmith_simt::{thread, tma, warp};

/// One thread could not look up and load all the pages of a tile in time, so each has a part.
pub const PRODUCERS: u32 = 4;

/// The patches of keys in a step, for a head of so many: what the registers have room for.
pub const fn key_patches(head_patches: usize) -> usize {
    if head_patches > 2 { 1 } else { 2 }
}

/// The arguments, after the ragged maps of `q`, `k`, `v` and `y`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// Its cut has a list.
    pub forward: Forward,
    /// Those of `q`, of `k` and `v`, and of `y`.
    pub steps: [Steps; 3],
    /// The keys in a piece. They divide a page, and a producer's part.
    pub piece: u32,
}

pub(in crate::attention) fn forward<T: Half, const P: usize, const S: usize, const N: usize>(
    Mapped { maps, args }: &Mapped<Args, 4>,
) {
    let (maps, cut) = (tma::in_arguments(maps), &args.forward.cut);
    let [kept, swept] = Loads::forward(P, N as u32 * PATCH_COLUMNS).rings();
    let share = || {
        thread::wait_for_previous_kernel();
        let (turns, worker) = (cut.capacity * cut.heads.divisor, thread::block_idx_x());
        deal(turns, worker, thread::grid_dim_x(), |turn| cut.listed(turn))
            .take_while(|task| task.positions > 0)
    };
    Block::new([kept, Stages { producers: PRODUCERS, ..swept }], SLOTS).with_producer_registers(56).run(
        maps,
        share,
        |producer, rings, task| produce::<T, P, S, N>(maps, args, producer, rings, &task),
        |consumer, task| {
            // ptxas then knows that all lanes agree.
            let [tile, origin, positions] = warp::shuffle([task.tile, task.origins[0], task.positions], 0);
            let task = Task { tile, origins: [origin, 0], positions, ..task };
            let place = |top| {
                args.steps[2].place([origin, task.head, top], positions as i32 - top as i32, PATCH_ROWS)
            };
            consume::<T, P, S, N, true, false>(&args.forward, consumer, &task, &maps[3], place);
        },
    );
}

fn produce<T: Half, const P: usize, const S: usize, const N: usize>(
    [q, k, v, _]: &[tma::TensorMap; 4],
    Args { forward: Forward { problem, .. }, steps, piece }: &Args,
    producer: u32,
    [kept, swept]: &mut Rings,
    task: &Task,
) {
    let (mask, tile, keys) =
        (problem.mask_of::<true>(task.lengths), task.tile * ROWS, N as u32 * PATCH_COLUMNS);
    if producer == 0 {
        let (start, filled) = kept.fill();
        let at = steps[0].place([task.origins[0], task.head, tile], mask.queries - tile as i32, ROWS);
        Panel::<T, P, S>::new(start, ROWS).load(q, at, filled);
    }
    let (seen, head, part) =
        (mask.keys_seen(tile..tile + ROWS), problem.group.div_rem(task.head).0, keys / PRODUCERS);
    let sweep = Sweep::forwards(seen.clone(), keys);
    let mut load = |tensor, step| {
        let (start, filled) = swept.fill_part(panel_bytes(part, P));
        let mut row = producer * part;
        while row < (producer + 1) * part {
            let key = sweep.first(step) + row as i32;
            let is_seen = key < seen.end && key + *piece as i32 > seen.start;
            let (place, left) =
                match if is_seen { problem.locate(task, [key as u32])[0] } else { [NOWHERE, 0] } {
                    [NOWHERE, _] => ([0, head, 0], 0),
                    [batch, position] => ([batch, head, position], seen.end - key),
                };
            let at = steps[1].place(place, left, *piece);
            Panel::<T, P, S>::new(start.offset(row * ROW_BYTES), keys).load(tensor, at, filled);
            row += piece;
        }
    };
    // The values of each step follow the keys of the next.
    for turn in 0..2 * sweep.steps + 2 {
        let (step, is_values) = ((turn / 2).wrapping_sub(turn % 2), turn % 2 == 1);
        if step < sweep.steps {
            load(if is_values { v } else { k }, step);
        }
    }
}
