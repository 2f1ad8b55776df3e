//! The keys and values that a block of the forward pass sweeps over, and where they lie.
//!
//! A load waits for the copies that were started before it. So the pages of several steps are looked up at once, and kept
//! in shared memory.

use super::{MOST_STAGES, NARROW, ROWS, THREADS, buffered, fresh_thread, pair_of};
use crate::attention::Half;
use crate::attention::mask::Sweep;
use crate::attention::operands::{Forward, Heads};
use crate::attention::plan::Current;
use crate::attention::problem::{NOWHERE, Task};
use core::ops::Range;
use warpsmith_blocks::tile::Panel;
use warpsmith_blocks::tile::strip::Packed;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::{Plain, Shared, async_copy, thread};

const LONGEST_RUN: u32 = 8;

/// The steps that are looked up together. The widest heads leave little of 99 KiB.
const fn run(patches: usize) -> u32 {
    if patches > NARROW { LONGEST_RUN / 4 } else { LONGEST_RUN }
}

/// The addresses of each of their keys and of its value, or nulls.
pub(super) const fn places_bytes(patches: usize) -> u32 {
    run(patches) * ROWS * size_of::<[u64; 2]>() as u32
}

pub(super) struct Keys<'a, const P: usize, const PLANNED: bool> {
    pub args: &'a Forward,
    pub task: Task,
    pub seen: Range<i32>,
    pub sweep: Sweep,
}

impl<const P: usize, const PLANNED: bool> Keys<'_, P, PLANNED> {
    /// The places come last in shared memory, but for the task.
    fn place(&self, index: u32) -> Shared<[u64; 2]> {
        Shared::<u8>::base().offset(self.args.task_room - places_bytes(P)).cast().offset(index)
    }

    /// Calls `visit` with the `queries`, each step, and the stage with its keys and values.
    ///
    /// In a planned kernel, all up to the first copy may overlap the previous kernel. One loop both starts the pipeline and
    /// keeps it going: code that runs for the first time is fetched behind all the copies.
    pub fn for_each_step<T: Half, E: Plain, const S: usize>(
        &self,
        queries: impl Fn() -> Packed<P>,
        mut visit: impl FnMut(&Packed<P>, u32, u32),
    ) {
        let (steps, fill) =
            (self.sweep.steps, |step, stage| self.copy(step, pair_of::<T, E, P, S>(stage).each(Some)));
        if !PLANNED {
            let queries = queries();
            return buffered::<P>(steps, fill, |step, stage| visit(&queries, step, stage));
        }
        let (stages, mut held, mut filling) = (self.args.stages, Packed::ZEROED, 0);
        for turn in (0..steps + stages - 1).map(thread::opaque) {
            async_copy::wait::<{ MOST_STAGES - 2 }>();
            (stages <= 3).then(async_copy::wait::<1>);
            (stages <= 2).then(async_copy::wait::<0>);
            thread::sync_threads();
            if turn.is_multiple_of(run(P)) {
                self.look_up::<E>(turn);
                if turn == 0 {
                    thread::wait_for_previous_kernel();
                    held = queries();
                }
            }
            if turn < steps {
                fill(turn, filling);
            }
            async_copy::commit();
            filling = if filling + 1 == stages { 0 } else { filling + 1 };
            if turn + 1 >= stages {
                visit(&held, turn + 1 - stages, filling);
            }
        }
    }

    /// The whole block calls it before it copies a `step`, and a barrier after the last copy.
    pub fn look_up<E: Plain>(&self, step: u32) {
        if !PLANNED || !step.is_multiple_of(run(P)) || step >= self.sweep.steps {
            return;
        }
        let indices: [_; (LONGEST_RUN * ROWS / THREADS) as usize] =
            from_fn(|i| fresh_thread() + i as u32 * THREADS % (run(P) * ROWS));
        let last = self.sweep.steps - 1;
        let keys =
            indices.each(|index| self.sweep.first(last.min(step + index / ROWS)) + (index % ROWS) as i32);
        // The page of a key that is not seen may have been freed.
        let nearest = keys.each(|key| key.max(self.seen.start).min(self.seen.end - 1));
        let task = Current::at(self.args.task_room).load();
        let places = self.args.problem.locate(&task, nearest.each(|key| key as u32));
        for (i, &[batch, position]) in places[..(run(P) * ROWS / THREADS) as usize].iter().enumerate() {
            let address = |tensor: &Heads| tensor.row::<E>([batch, task.head, position]).address();
            let exists = keys[i] == nearest[i] && batch != NOWHERE;
            self.place(indices[i]).store(if exists {
                [address(&self.args.k), address(&self.args.v)]
            } else {
                [0; 2]
            });
        }
        thread::sync_threads();
    }

    /// Starts copying the keys and the values of a `step`, each if it has a panel.
    pub fn copy<T: Half, E: Plain, const S: usize>(&self, step: u32, panels: [Option<Panel<T, P, S, E>>; 2]) {
        let (Task { batch, head, lengths, .. }, width, thread) =
            (self.task, self.args.problem.width, fresh_thread());
        let places: [_; (ROWS / (THREADS / 8)) as usize] = from_fn(|pass| match PLANNED {
            true => self.place(step % run(P) * ROWS + thread / 8).offset(pass as u32 * THREADS / 8).load(),
            false => [0; 2],
        });
        for (side, panel) in panels.iter().enumerate() {
            let (Some(panel), tensor) = (panel, [&self.args.k, &self.args.v][side]) else { continue };
            if PLANNED {
                panel.gather(width, [thread, THREADS], |pass| {
                    let row = tensor.start.with_address(places[pass as usize][side]);
                    (row.cast(), !row.is_null())
                });
            } else {
                let (matrix, first) = (tensor.row([batch, head, 0]).settled(), self.sweep.first(step));
                panel.copy(matrix, tensor.strides[2], [lengths[1], width], first, [thread, THREADS]);
            }
        }
    }
}
