//! What the host can say of a plan that is made on the device: how its tasks are cut, and how many there can be.

use super::operands::Form;
use super::problem::Problem;
use crate::{DType, Result};
use std::ops::RangeInclusive;
use warpsmith_blocks::divisor::ShortDivisor;
use warpsmith_blocks::element::Type;
use warpsmith_kernels::attention::{Cut, PLAN, plan};
use warpsmith_runtime::kit::Call;
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Geometry, Global};

/// For so many sequences, each block plans sooner than it would wait for a list.
const FEW_SEQUENCES: usize = 96;

/// The tiles of one launch.
pub struct Tiles {
    pub of_keys: bool,
    pub heads: usize,
    pub rows_a_position: usize,
    pub rows: u32,
    /// The launch has the sequences of these lengths.
    pub positions: RangeInclusive<usize>,
}

/// Into how many parts a tile's keys are split.
#[derive(Clone, Copy)]
pub enum Splits {
    Fixed(usize),
    /// Enough for so many blocks to work on each head.
    ForWorkers(usize),
}

impl Tiles {
    /// All of one side's, with a row for each position.
    pub fn all(of_keys: bool, heads: usize, rows: u32) -> Self {
        Self { of_keys, heads, rows_a_position: 1, rows, positions: 0..=u32::MAX as usize }
    }

    /// The most that a head can have.
    pub fn most(&self, problem: &Problem) -> usize {
        let covering = |positions: usize| (positions * self.rows_a_position).div_ceil(self.rows as usize);
        let positions = if self.of_keys { problem.keys } else { problem.queries };
        if problem.forms[usize::from(self.of_keys)] != Form::Packed {
            return problem.batches * covering(positions);
        }
        let sequences = (problem.batches + 2).min(positions / self.positions.start().max(&1));
        let longest = positions.min(*self.positions.end());
        let most = (covering(positions) + sequences.saturating_sub(1)).min(sequences * covering(longest));
        most.min(positions * covering(1))
    }

    /// The cut, with no list yet.
    pub fn cut(&self, call: &Call, problem: &Problem, splits: Splits) -> Result<Cut> {
        let (capacity, workers, splits) = match splits {
            Splits::Fixed(splits) => (self.most(problem).saturating_mul(splits), 0, splits),
            Splits::ForWorkers(workers) => (self.most(problem) + plan::ROUNDS as usize * workers, workers, 1),
        };
        call.blocks(capacity.saturating_mul(self.heads))?;
        Ok(Cut {
            list: Global::NULL,
            capacity: capacity as u32,
            heads: ShortDivisor::of(self.heads),
            rows_a_position: self.rows_a_position as u32,
            tile_log2: self.rows.ilog2(),
            fewest: *self.positions.start() as u32,
            most: *self.positions.end() as u32,
            workers: workers as u32,
            splits: splits as u32,
        })
    }

    /// The cut for a portable kernel, with a list if that pays.
    pub fn plan(&self, call: &mut Call, problem: &Problem, splits: Splits) -> Result<Cut> {
        let cut = self.cut(call, problem, splits)?;
        if problem.batches <= FEW_SEQUENCES { Ok(cut) } else { self.list(call, problem, cut, Global::NULL) }
    }

    /// `cut`, after a launch that lists its tasks. That also clears the `places` of packed queries, unless they are null.
    pub fn list(
        &self,
        call: &mut Call,
        problem: &Problem,
        cut: Cut,
        places: Global<[u32; 2]>,
    ) -> Result<Cut> {
        let cut = Cut {
            list: call.scratch(DType::U32, &[cut.capacity as usize, plan::TASK_LEN])?.pointer(),
            ..cut
        };
        let busiest = (problem.batches + 2).max(if places.is_null() { 0 } else { problem.queries / 4 });
        let threads = (busiest as u32).next_multiple_of(WARP_SIZE).min(plan::BOUNDS.threads);
        let geometry = Geometry::new(1, threads).with_shared_bytes(plan::SHARED_BYTES);
        let args = plan::Args { problem: problem.on_device, cut, places };
        // SAFETY: it checks the offsets, writes no task past the capacity, and has a place for each query.
        unsafe { call.launch(PLAN.get(Type::U32, self.of_keys), geometry, &args)? };
        Ok(cut)
    }
}

/// The cut of a launch that is not planned.
pub fn no_cut() -> Cut {
    let (list, heads) = (Global::NULL, ShortDivisor::of(1));
    Cut {
        list,
        heads,
        capacity: 0,
        rows_a_position: 1,
        tile_log2: 0,
        fewest: 0,
        most: 0,
        workers: 0,
        splits: 1,
    }
}
