//! The forward pass over planned tasks. Only its loads differ: a tile of keys comes in pieces that each lie in one page,
//! and its tensor maps are ragged, so that a piece can end at a length.

use super::forward::consume;
use super::{Loads, Mapped, ROWS, Rings, SLOTS, panel_bytes};
use crate::attention::Half;
use crate::attention::mask::Sweep;
use crate::attention::operands::Forward;
use crate::attention::order::deal;
use crate::attention::problem::{NOWHERE, Task};
use warpsmith_blocks::tile::specialized::Block;
use warpsmith_blocks::tile::{PATCH_COLUMNS, PATCH_ROWS, Panel, ROW_BYTES, Stages};
use warpsmith_simt::{thread, tma, warp};

/// One thread could not look up and load all the pages of a tile in time, so each has a part.
pub const PRODUCERS: u32 = 2;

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
    /// The rows from one batch or page to the next: in `q`, in `k` and `v`, and in `y`.
    pub pitches: [u32; 3],
    /// The keys in a piece. They divide a page, and a producer's part.
    pub piece: u32,
}

/// The coordinates of up to so many `rows`, from `first` on, of which only those `left` exist.
fn ragged(first: u32, left: i32, rows: u32, head: u32) -> [u32; 3] {
    let count = left.clamp(0, rows as i32) as u32;
    [rows - count, head, first + count]
}

pub(in crate::attention) fn forward<T: Half, const P: usize, const S: usize, const N: usize>(
    Mapped { maps, args }: &Mapped<Args, 4>,
) {
    let (maps, cut) = (tma::in_arguments(maps), &args.forward.cut);
    let [kept, swept] =
        Loads { patches: P, kept: 1, stage_bytes: panel_bytes(N as u32 * PATCH_COLUMNS, P) }.rings();
    let share = || {
        thread::wait_for_previous_kernel();
        let (turns, worker) = (cut.capacity * cut.heads.divisor, thread::block_idx_x());
        deal(turns, worker, thread::grid_dim_x(), |turn| cut.listed(turn))
            .take_while(|task| task.positions > 0)
    };
    Block::new([kept, Stages { producers: PRODUCERS, ..swept }], SLOTS).with_roomy_producers().run(
        maps,
        share,
        |producer, rings, task| produce::<T, P, S, N>(maps, args, producer, rings, &task),
        |consumer, task| {
            // ptxas then knows that all lanes agree.
            let [tile, origin, positions] = warp::shuffle([task.tile, task.origins[0], task.positions], 0);
            let task = Task { tile, origins: [origin, 0], positions, ..task };
            let place = |top| {
                ragged(origin * args.pitches[2] + top, positions as i32 - top as i32, PATCH_ROWS, task.head)
            };
            consume::<T, P, S, N, true>(&args.forward, consumer, &task, &maps[3], place);
        },
    );
}

fn produce<T: Half, const P: usize, const S: usize, const N: usize>(
    [q, k, v, _]: &[tma::TensorMap; 4],
    Args { forward: Forward { problem, .. }, pitches, piece }: &Args,
    producer: u32,
    [kept, swept]: &mut Rings,
    task: &Task,
) {
    let (mask, tile, keys) =
        (problem.mask_of::<true>(task.lengths), task.tile * ROWS, N as u32 * PATCH_COLUMNS);
    if producer == 0 {
        let (start, filled) = kept.fill();
        let at = ragged(task.origins[0] * pitches[0] + tile, mask.queries - tile as i32, ROWS, task.head);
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
            let at = match if is_seen { problem.locate(task, [key as u32])[0] } else { [NOWHERE, 0] } {
                [NOWHERE, _] => ragged(0, 0, *piece, head),
                [batch, position] => ragged(batch * pitches[1] + position, seen.end - key, *piece, head),
            };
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
