//! Cutting sequences into tasks on the device, since only there are their lengths known.
//!
//! One block goes through all sequences twice: to check their offsets and add up the work, and then to number the tasks.
//! With few sequences every block does so for itself. Otherwise a launch of one block leaves a list.

use super::problem::{Problem, Task};
use core::ops::Range;
use warpsmith_blocks::block::{self, REDUCTION_BYTES, in_turns};
use warpsmith_blocks::divisor::ShortDivisor;
use warpsmith_blocks::tile::PATCH_ROWS;
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::{Arch, Bounds, Global, Plain, Shared, thread};

/// The launch bounds.
pub const BOUNDS: Bounds = Bounds::new(Arch::Sm80, 512, 1);
/// Shared memory for the launch that leaves a list.
pub const SHARED_BYTES: u32 = 3 * REDUCTION_BYTES;
/// What a planned portable kernel needs after its own shared memory.
pub const TASK_BYTES: u32 = size_of::<Task>() as u32;
/// The `u32`s of a task in a list.
pub const TASK_LEN: usize = size_of::<Task>() / size_of::<u32>();
/// The most tasks that share a tile's keys.
pub const MOST_SPLITS: u32 = 128;
/// Long work is split into so many tasks for each worker, so that the last ones end at about one time.
pub const ROUNDS: u32 = 4;
/// The steps from which a task's set-up matters little.
const LONG_TASK: u32 = 16;

type Stored = [[u32; 4]; TASK_LEN / 4];

/// How one launch cuts its side of the sequences into tasks.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Cut {
    /// Room for `capacity` tasks, or null if each block plans for itself.
    pub list: Global<[u32; 4]>,
    /// No fewer than a head has tasks.
    pub capacity: u32,
    /// The heads that have tiles of their own.
    pub heads: ShortDivisor,
    /// A position has so many rows of a tile.
    pub rows_a_position: u32,
    /// The log2 of a tile's rows, and of a step's keys.
    pub tile_log2: u32,
    /// The launch has only the sequences with at least so many positions.
    pub fewest: u32,
    /// And at most so many.
    pub most: u32,
    /// If it is not 0, the keys are split to keep so many blocks busy with each head.
    pub workers: u32,
    /// Otherwise they are split into so many parts.
    pub splits: u32,
}

/// The arguments of the launch that leaves a list.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Args {
    pub problem: Problem,
    pub cut: Cut,
    /// The places of [`Partials`](super::Partials), if they are to be cleared.
    pub places: Global<[u32; 2]>,
}

pub(super) fn list<const KEYS: bool>(Args { problem, cut, places }: &Args) {
    let store = |index: u32, task: Task| {
        let stored: Stored = task.cast();
        (0..stored.len()).for_each(|i| cut.list.offset(index as usize * stored.len() + i).store(stored[i]));
    };
    let count = cut.plan::<KEYS>(problem, 0..cut.capacity, store);
    in_turns(count..cut.capacity, |index| store(index, Task::ZEROED));
    let tokens = if places.is_null() { 0 } else { problem.queries.positions };
    in_turns(0..tokens, |token| places.offset(token as usize).store([0; 2]));
}

/// A block's task. A loop has no registers to keep it in, so it is loaded where it is needed.
#[derive(Clone, Copy)]
pub(super) struct Current(Shared<[u32; 4]>);

impl Current {
    /// The one in the [`TASK_BYTES`] from `room` on.
    pub fn at(room: u32) -> Self {
        Self(Shared::<u8>::base().offset(room).cast())
    }

    pub fn load(self) -> Task {
        from_fn::<_, { TASK_LEN / 4 }, _>(|i| self.0.offset(i as u32).load()).cast()
    }

    fn store(self, task: Task) {
        let stored: Stored = task.cast();
        (0..stored.len()).for_each(|i| self.0.offset(i as u32).store(stored[i]));
    }
}

impl Cut {
    /// Has the whole block `visit` each of its tasks, which wait in the [`TASK_BYTES`] from `room` on. The start of its
    /// shared memory is used in between.
    pub(super) fn for_each_task<const KEYS: bool>(
        &self,
        problem: &Problem,
        room: u32,
        visit: impl Fn(Current),
    ) {
        let (current, mut turn) = (Current::at(room), thread::block_idx_x());
        while turn < self.capacity * self.heads.divisor {
            let (index, head) = self.heads.div_rem(turn);
            let publish = |task: Task| current.store(Task { head, ..task });
            let count = match self.list.is_null() {
                true => self.plan::<KEYS>(problem, index..index + 1, |_, task| publish(task)),
                false => {
                    let task = self.listed(turn);
                    if thread::thread_idx_x() == 0 {
                        publish(task);
                    }
                    if thread::sync_threads_or(task.positions > 0) { self.capacity } else { 0 }
                }
            };
            if index >= count {
                return;
            }
            turn += thread::grid_dim_x();
            turn = if turn < count * self.heads.divisor { turn } else { u32::MAX };
            visit(current);
            thread::sync_threads();
        }
    }

    /// The task of this `turn`, from the list.
    pub(super) fn listed(&self, turn: u32) -> Task {
        let (index, head) = self.heads.div_rem(turn);
        let stored: Stored = from_fn(|i| self.list.offset(index as usize * (TASK_LEN / 4) + i).load());
        Task { head, ..stored.cast() }
    }

    /// Has some thread `emit` each task whose index is `wanted`, ahead of a barrier. It returns how many a head has.
    fn plan<const KEYS: bool>(&self, problem: &Problem, wanted: Range<u32>, emit: impl Fn(u32, Task)) -> u32 {
        let (sequences, mut work, mut is_bad) = (problem.sequences::<KEYS>(), 0, false);
        let (report, mut tiles, mut longest) = (thread::block_idx_x() == 0, 0, 0);
        in_turns(0..sequences, |batch| match problem.sequence::<KEYS>(batch, report) {
            (sequence, true) => {
                let (own, steps) = (self.tiles(&sequence), self.steps(problem, &sequence));
                work += u64::from(own) * u64::from(steps);
                (tiles, longest) = (tiles + own, longest.max(if own > 0 { steps } else { 0 }));
            }
            _ => is_bad = true,
        });
        let is_bad = thread::sync_threads_or(is_bad);
        let work = block::reduce(0, [work], 0, |a, b| a + b);
        let [tiles, longest] =
            block::reduce(2, [[tiles, longest]], [0; 2], |a, b| [a[0] + b[0], a[1].max(b[1])]);
        let task_steps = self.task_steps(work, tiles, longest);

        let (mut first, mut so_far) = (0, [0; 2]);
        while first < sequences {
            let batch = first + thread::thread_idx_x();
            let sequence = match batch < sequences {
                true if is_bad => problem.void::<KEYS>(batch),
                true => problem.sequence::<KEYS>(batch, false).0,
                false => Task::ZEROED,
            };
            let (tiles, splits) = (self.tiles(&sequence), self.splits(problem, &sequence, task_steps));
            let own = [tiles * splits, if tiles > 0 && splits > 1 { sequence.positions * splits } else { 0 }];
            let add = |a: [u32; 2], b: [u32; 2]| [a[0] + b[0], a[1] + b[1]];
            let [before, all] = block::scan(1, own, [0; 2], add);
            let [start, first_partial] = add(so_far, before);
            // The heaviest tile is first in the last sequence, and last in the one before: neighbours cost about the same.
            let goes_up = KEYS != (problem.batches ^ batch).is_multiple_of(2);
            for index in start.max(wanted.start)..(start + own[0]).min(wanted.end) {
                let (rank, split) = ((index - start) / splits, (index - start) % splits);
                let tile = if goes_up { rank } else { tiles - 1 - rank };
                emit(index, Task { tiles, splits, first_partial, tile, split, ..sequence });
            }
            (first, so_far) = (first + thread::block_dim_x(), add(so_far, all));
            thread::sync_threads();
        }
        so_far[0]
    }

    /// The most steps in a task, for so much `work` in so many `tiles`, of which the `longest` has so many steps.
    fn task_steps(&self, work: u64, tiles: u32, longest: u32) -> u32 {
        let share = work.div_ceil(self.workers.max(1).into()).min(i32::MAX as u64) as u32;
        // With no more tasks than workers, none waits for another. A block is fast enough to take more than its share.
        let in_one_round = match self.workers / tiles.max(1) {
            0 => u32::MAX,
            splits => longest.div_ceil(splits),
        };
        match in_one_round <= share + share.min(LONG_TASK).max(share / 3) {
            true => in_one_round,
            false => share.min(LONG_TASK).max(share.div_ceil(ROUNDS)),
        }
    }

    fn tiles(&self, sequence: &Task) -> u32 {
        let is_own = self.fewest <= sequence.positions && sequence.positions <= self.most;
        if is_own { self.covering(sequence.positions * self.rows_a_position) } else { 0 }
    }

    /// About how many a tile of queries takes.
    fn steps(&self, problem: &Problem, &Task { lengths: [queries, keys], .. }: &Task) -> u32 {
        self.covering(keys.min(problem.window + queries))
    }

    fn covering(&self, rows: u32) -> u32 {
        (rows + (1 << self.tile_log2) - 1) >> self.tile_log2
    }

    fn splits(&self, problem: &Problem, sequence: &Task, task_steps: u32) -> u32 {
        // Each strip of rows has partial sums to write, which takes about as long as a step.
        let strips =
            (sequence.positions * self.rows_a_position).min(1 << self.tile_log2).div_ceil(PATCH_ROWS);
        match self.workers {
            0 => self.splits,
            _ => self.steps(problem, sequence).div_ceil(task_steps.max(strips).max(1)).clamp(1, MOST_SPLITS),
        }
    }
}
