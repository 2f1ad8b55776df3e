//! Launching the norms that read their input twice.

use super::fold::PartialSums;
use super::problem::{Backward, Kind, Problem};
use crate::Result;
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::kernel::Family;
use warpsmith_blocks::row::{Mapping, PART_BYTES, Parameter, Rows, Teams};
use warpsmith_kernels::norm::split::{Args, MERGED, Split, columns, merge, rows};
use warpsmith_kernels::norm::{BackwardArgs, ForwardArgs, Norm};
use warpsmith_runtime::kit::{Call, Operand, RowShape};
use warpsmith_simt::{Geometry, Global};

/// With channels last: the rows that a thread sums, at least if there are enough, and at most.
const ROWS_A_THREAD: [usize; 2] = [16, 32];
/// The most threads that share a part there. The other threads of the block then read whole lines.
const MOST_DOWN: usize = 16;
/// Small teams that merge share a block of so many threads.
const MERGING_THREADS: usize = 128;

/// A problem that is not empty, cut up for its launches.
pub struct Launcher {
    /// The operands as rows: channels, or with channels last the places in them.
    shape: RowShape,
    /// The same as groups.
    groups: RowShape,
    split: Split,
    /// It has the weight and the bias only if they go by column.
    norm: Norm,
    /// With channels last.
    tiles: Option<columns::Tiles>,
    has_silu: bool,
}

impl Launcher {
    pub fn new(problem: &Problem) -> Self {
        let (groups, mut norm, mut by_channel) = (problem.shape, problem.norm, [Parameter::ABSENT; 2]);
        let (mut channels, mut len) = (1, groups.width);
        if let Kind::Group { .. } = problem.kind {
            (channels, len) = (problem.sizes.parameter[0], problem.sizes.channel_len);
            by_channel =
                [&mut norm.weight, &mut norm.bias].map(|it| std::mem::replace(it, Parameter::ABSENT));
        }
        let (dtype, samples) = (groups.dtype, groups.rows * groups.width / (channels * len));
        let (shape, part_len, tiles) = if problem.has_channels_in_packs() {
            let down = 1 << (len / ROWS_A_THREAD[0]).clamp(1, MOST_DOWN).ilog2();
            let part_len = len.div_ceil(len.div_ceil(down * ROWS_A_THREAD[1]));
            let (packs, across_log2) = (channels / dtype.lanes(), (columns::THREADS / down as u32).ilog2());
            let items = samples * len.div_ceil(part_len) * packs;
            let tiles = columns::Tiles { packs: Divisor::new(packs), items, across_log2 };
            (RowShape::new(dtype, samples * len, channels), part_len, Some(tiles))
        } else {
            let shape = RowShape::new(dtype, samples * channels, len);
            (shape, shape.part_width(PART_BYTES), None)
        };
        let [channels, group_channels, channel_len, parts] =
            [channels, groups.width / len, len, len.div_ceil(part_len)].map(Divisor::new);
        let (partials, merged) = ([Global::NULL; 2], Global::NULL);
        let split =
            Split { channels, group_channels, channel_len, parts, part_len, by_channel, partials, merged };
        Self { shape, groups, split, norm, tiles, has_silu: problem.has_silu }
    }

    pub fn forward(mut self, call: &mut Call, x: &Operand, y: &Operand) -> Result<()> {
        self.make_room_to_merge(call)?;
        let (x, y, norm) = (self.shape.input(call, x)?, self.shape.output(call, y)?, self.norm);
        let pass = |teams| ForwardArgs { teams, norm, x, y };
        // SAFETY: the operands have the shape's rows, and each launch writes all that the next one reads.
        unsafe {
            self.sweep(call, &rows::MOMENTS, &columns::MOMENTS, pass)?;
            self.merge(call, &merge::FORWARD, x, pass)?;
            self.sweep(
                call,
                if self.has_silu { &rows::FORWARD_SILU } else { &rows::FORWARD },
                &columns::FORWARD,
                pass,
            )
        }
    }

    /// All gradients of a norm whose weight goes by channel. Without `with_dx`, only the weight's and the bias's.
    pub fn backward_by_channel(mut self, call: &mut Call, backward: &Backward, with_dx: bool) -> Result<()> {
        let (dtype, channels) = (self.groups.dtype, self.split.channels.get());
        let sums =
            PartialSums::new(call, dtype, self.partials_len() / channels, channels, backward.parameters)?;
        self.split.partials = sums.rows().map(|rows| rows.base);
        let dx = backward.dx.filter(|_| with_dx);
        let pass = self.backward_pass(call, backward, dx.as_ref())?;
        if dx.is_some() {
            self.make_room_to_merge(call)?;
        }
        let [first, last] = if self.has_silu {
            [&rows::SUMS_SILU, &rows::BACKWARD_SILU]
        } else {
            [&rows::SUMS, &rows::BACKWARD_BY_CHANNEL]
        };
        // SAFETY: the operands have the shape's rows, and each launch writes all that the next one reads.
        unsafe {
            self.sweep(call, first, &columns::SUMS, pass)?;
            if dx.is_some() {
                self.merge(call, &merge::BACKWARD, Rows::ABSENT, pass)?;
                self.sweep(call, last, &columns::BACKWARD, pass)?;
            }
        }
        sums.fold(call)
    }

    /// Those of one whose weight goes by column.
    pub fn backward_by_column(mut self, call: &mut Call, backward: &Backward) -> Result<()> {
        let pass = self.backward_pass(call, backward, backward.dx.as_ref())?;
        if backward.dx.is_some() {
            self.make_room_to_merge(call)?;
            // SAFETY: the operands have the shape's rows, and the first launch writes all that the second reads.
            unsafe {
                self.sweep(call, &rows::SUMS, &columns::SUMS, pass)?;
                self.merge(call, &merge::BACKWARD, Rows::ABSENT, pass)?;
            }
        }
        // These threads hold half as much.
        let (grid, cut) = self.shape.split_grid(call, &rows::BACKWARD_BY_COLUMN, PART_BYTES / 2)?;
        let sums =
            PartialSums::new(call, self.shape.dtype, grid.groups, self.shape.width, backward.parameters)?;
        let pass = BackwardArgs { partials: sums.rows(), ..pass(grid.teams) };
        // SAFETY: likewise, and each group of blocks has a row of partial sums.
        unsafe { grid.launch(call, &Args { pass, split: self.split, cut })? };
        sums.fold(call)
    }

    fn backward_pass(
        &self,
        call: &mut Call,
        backward: &Backward,
        dx: Option<&Operand>,
    ) -> Result<impl Fn(Teams) -> BackwardArgs + Copy + use<>> {
        let (x, dy) = (self.shape.input(call, &backward.x)?, self.shape.input(call, &backward.dy)?);
        let (dx, norm) = (self.shape.gradient(call, dx)?, self.norm);
        Ok(move |teams| BackwardArgs { teams, norm, x, dy, dx, partials: [Rows::ABSENT; 2] })
    }

    fn partials_len(&self) -> usize {
        self.groups.rows * self.split.items()
    }

    fn make_room_to_merge(&mut self, call: &mut Call) -> Result<()> {
        let (dtype, len) = (self.groups.dtype.real(), self.partials_len());
        for partials in self.split.partials.iter_mut().filter(|partials| partials.is_null()) {
            *partials = call.scratch(dtype, &[len])?.pointer();
        }
        self.split.merged = call.scratch(dtype, &[self.groups.rows, MERGED])?.pointer();
        Ok(())
    }

    /// Launches whichever of two kernels suits the layout, over all elements.
    ///
    /// # Safety
    ///
    /// `pass` has operands of this call with the shape's rows, and what the kernel reads of the split has been written.
    unsafe fn sweep<Pass>(
        &self,
        call: &mut Call,
        by_rows: &Family<rows::Args<Pass>, Mapping>,
        by_columns: &Family<columns::Args<Pass>, bool>,
        pass: impl Fn(Teams) -> Pass,
    ) -> Result<()> {
        let (split, element) = (self.split, self.shape.dtype.on_device());
        let Some(cut) = self.tiles else {
            let (grid, cut) = self.shape.split_grid(call, by_rows, PART_BYTES)?;
            let args = Args { pass: pass(grid.teams), split, cut };
            // SAFETY: the grid's parts are those of the split, and the caller vouches for the rest.
            return unsafe { grid.launch(call, &args) };
        };
        let geometry =
            Geometry::new(call.blocks(cut.items.div_ceil(1 << cut.across_log2))?, columns::THREADS);
        let args = Args { pass: pass(self.merging_teams().0), split, cut };
        // The moments are the same with SiLU.
        let is_fused = self.has_silu && by_columns.variants().any(|&is_fused| is_fused);
        // SAFETY: each row of each item goes to one thread, and the caller vouches for the rest.
        unsafe {
            call.launch(
                by_columns.get(element, is_fused),
                geometry.with_shared_bytes(columns::SHARED_BYTES),
                &args,
            )
        }
    }

    /// A team for each group, with a pack of items for each thread if it can, and the threads of a block.
    fn merging_teams(&self) -> (Teams, [usize; 2]) {
        let (RowShape { dtype, rows, width, .. }, most) =
            (self.groups, merge::MAPPING.bounds().threads as usize);
        let threads = self.split.items().div_ceil(dtype.lanes()).next_power_of_two().min(most);
        let per_block = (MERGING_THREADS / threads).max(1);
        let blocks = rows.div_ceil(per_block);
        let teams = Teams::new(rows, width, [threads, per_block, blocks].map(|n| n as u32), 0);
        (teams, [blocks, threads * per_block])
    }

    /// # Safety
    ///
    /// As for [`sweep`](Self::sweep), and `x` is that of the pass if the kernel reads it.
    unsafe fn merge<Pass>(
        &self,
        call: &mut Call,
        family: &Family<merge::Args<Pass>>,
        x: Rows,
        pass: impl Fn(Teams) -> Pass,
    ) -> Result<()> {
        let (split, (teams, [blocks, threads])) = (self.split, self.merging_teams());
        let cut = match self.tiles {
            Some(_) => [split.channel_len.get() * x.stride, 1, x.stride],
            None => [split.channels.get() * x.stride, x.stride, 1],
        };
        let geometry = Geometry::new(call.blocks(blocks)?, threads as u32)
            .with_shared_bytes(merge::MAPPING.reduction_bytes());
        let kernel = family.get(self.shape.dtype.on_device(), ());
        // SAFETY: each group goes to one team, which keeps to that group's items and elements.
        unsafe { call.launch(kernel, geometry, &Args { pass: pass(teams), split, cut }) }
    }
}
