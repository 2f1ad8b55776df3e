//! The last step of a weight's and a bias's gradients: adding up the partial sums that a kernel left.

use crate::{DType, Result};
use warpsmith_blocks::row::Rows;
use warpsmith_kernels::norm::fold::{Args, FOLD, LOADS_IN_FLIGHT, SHARED_BYTES, Sum, THREADS};
use warpsmith_runtime::kit::{Call, Operand};
use warpsmith_simt::Geometry;
use warpsmith_simt::warp::WARP_SIZE;

/// Where few warps share a column, a block takes more columns.
const FEWEST_THREADS: u32 = 256;
/// The rows that a block loads at once.
const ROWS_A_TRIP: usize = (THREADS / WARP_SIZE) as usize * LOADS_IN_FLIGHT;
/// More trips than this take longer than a launch that adds the rows up in parts first.
const MOST_TRIPS: usize = 8;
const MOST_PARTS: usize = 4 * ROWS_A_TRIP;

pub struct PartialSums {
    dtype: DType,
    rows: usize,
    width: usize,
    sums: [Option<Sum>; 2],
}

impl PartialSums {
    /// Scratch of `rows` by `width` for each gradient that is wanted. Those have `width` elements, of `dtype`
    /// or of the type that it is computed in.
    pub fn new(
        call: &mut Call,
        dtype: DType,
        rows: usize,
        width: usize,
        gradients: [Option<Operand>; 2],
    ) -> Result<Self> {
        let mut sum = |gradient: Operand| {
            let dense = if gradient.is_dense() { gradient } else { call.staged(&gradient, false)? };
            let partials = call.scratch(dtype.real(), &[rows, width])?.pointer();
            let target = dense.as_parameter(dtype);
            Result::Ok(Sum { partials, gradient: target, accumulate: gradient.accumulate })
        };
        let sums = [gradients[0].map(&mut sum).transpose()?, gradients[1].map(&mut sum).transpose()?];
        Ok(Self { dtype, rows, width, sums })
    }

    /// Where a kernel writes the partial sums. They are absent for a gradient that is not wanted.
    pub fn rows(&self) -> [Rows; 2] {
        self.sums.map(|sum| sum.map_or(Rows::ABSENT, |sum| Rows { base: sum.partials, stride: self.width }))
    }

    pub fn fold(mut self, call: &mut Call) -> Result<()> {
        if self.rows > MOST_TRIPS * ROWS_A_TRIP {
            let part_rows = self.rows.div_ceil(MOST_PARTS).next_multiple_of(ROWS_A_TRIP);
            let (parts, mut first) = (self.rows.div_ceil(part_rows), self.sums);
            for (first, last) in first.iter_mut().flatten().zip(self.sums.iter_mut().flatten()) {
                let between = call.scratch(self.dtype.real(), &[parts, self.width])?;
                (first.gradient, first.accumulate) = (between.as_parameter(self.dtype), false);
                last.partials = between.pointer();
            }
            Self { sums: first, ..self }.launch(call, part_rows)?;
            self.rows = parts;
        }
        self.launch(call, self.rows.max(1))
    }

    fn launch(&self, call: &mut Call, part_rows: usize) -> Result<()> {
        let (sums, count) = match self.sums {
            [None, None] => return Ok(()),
            [Some(sum), None] | [None, Some(sum)] => ([sum; 2], 1),
            [Some(weight), Some(bias)] => ([weight, bias], 2),
        };
        let down = (part_rows.div_ceil(LOADS_IN_FLIGHT).next_power_of_two() as u32).min(THREADS / WARP_SIZE);
        let threads = (down * WARP_SIZE).max(FEWEST_THREADS);
        let blocks = call.blocks(count * self.width.div_ceil((threads / down) as usize))?;
        let (rows, width, blocks_per_sum) = (self.rows, self.width, blocks / count as u32);
        let args = Args { sums, rows, part_rows, down_log2: down.ilog2(), width, blocks_per_sum };
        let geometry = Geometry::new((blocks, rows.div_ceil(part_rows).max(1) as u32), threads);
        // SAFETY: the partials have these sizes, and the dense gradients a row for each part.
        unsafe {
            call.launch(FOLD.get(self.dtype.on_device(), ()), geometry.with_shared_bytes(SHARED_BYTES), &args)
        }
    }
}
