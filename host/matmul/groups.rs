//! Rows in groups whose sizes only the device knows, and the launch that plans their product.

use super::kernels::{GROUP_KERNELS, GroupKernels};
use crate::{DType, Result};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::gemm::epilogue::Matrix;
use warpsmith_blocks::gemm::groups::{Grouped, MaybeGrouped, PLAN_BOUNDS, PLAN_SHARED_BYTES, PlanArgs};
use warpsmith_blocks::gemm::{Tiled, Tiling};
use warpsmith_blocks::ids::Ids;
use warpsmith_kernels::matmul::grouped::PLAN;
use warpsmith_runtime::Error;
use warpsmith_runtime::kit::{Call, Operand, RawView};
use warpsmith_simt::{Geometry, Global};

const MOST_ROWS: usize = 1 << 30;
/// Mostly no row is outside all groups, and then these blocks have nothing to clear.
const MOST_CLEARING_BLOCKS: usize = 64;
const ELEMENTS_A_BLOCK: usize = 1 << 16;

/// What a product's groups divide.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Grouping {
    /// The rows of `A`, and of the result.
    Rows,
    /// k, with a result for each group.
    Sums,
}

pub struct Groups {
    offsets: Ids,
    count: usize,
    rows: usize,
    pub grouping: Grouping,
    pub kernels: GroupKernels,
}

impl Groups {
    /// How many groups there are, if there are `offsets`.
    pub fn count(op: &'static str, offsets: Option<RawView>) -> Result<Option<usize>> {
        let count = |offsets: RawView| match *offsets.layout().shape {
            [len @ 2..=MOST_ROWS] => Ok(len - 1),
            _ => Err(Error::invalid(
                op,
                "offsets",
                "a shape [groups + 1], with at least one group",
                offsets.layout().shape,
            )),
        };
        offsets.map(count).transpose()
    }

    /// The groups of the rows of `a`, if there are `offsets`. Both shapes have been checked.
    pub fn of(
        call: &mut Call,
        offsets: Option<RawView>,
        a: &Operand,
        grouping: Grouping,
    ) -> Result<Option<Self>> {
        let (Some(offsets), rows) = (call.optional_input("offsets", offsets)?, a.shape()[0]) else {
            return Ok(None);
        };
        if rows > MOST_ROWS {
            return Err(call.invalid(a.name, "at most 2^30 rows", rows));
        }
        Ok(Some(Self {
            offsets: call.ids(&offsets, rows + 1)?,
            count: offsets.len() - 1,
            rows,
            grouping,
            kernels: GROUP_KERNELS,
        }))
    }

    /// The groups that would have rows if those were spread evenly, and the rows of each.
    pub fn evenly(&self) -> [usize; 2] {
        let active = self.count.min(self.rows).max(1);
        [active, self.rows.div_ceil(active)]
    }

    /// The most pieces of work that tiles of so many `rows` can make, with so many `across`.
    pub fn most_pieces(&self, rows: usize, across: usize) -> usize {
        let active = self.count.min(self.rows);
        (active + (self.rows - active) / rows) * across
    }

    /// Lists the tiles of so many `rows`, which otherwise have this `tiling`, and clears what no group has of `out`.
    pub fn list(&self, call: &mut Call, out: &Operand, rows: usize, tiling: &Tiling) -> Result<Grouped> {
        call.blocks(self.most_pieces(rows, tiling.tiles[1]))?;
        call.prefill_for_initcheck(out)?;
        let list = call.scratch(DType::U32, &[1 + self.most_pieces(rows, 1), 4])?.pointer();
        let (matrix, columns) = (out.matrix(out.dtype), Divisor::new(out.shape()[3]));
        let args = PlanArgs { list, out: matrix, columns, tile_rows: rows as u32, ..self.checking() };
        plan(call, &args, out.len().div_ceil(ELEMENTS_A_BLOCK).min(MOST_CLEARING_BLOCKS))?;
        Ok(Grouped { list, across: tiling.tiles[1] as u32, steps: tiling.steps as u32 })
    }

    /// The schedule of a kernel that takes `groups` or none.
    pub fn schedule(
        groups: Option<&Self>,
        call: &mut Call,
        out: &Operand,
        rows: usize,
        tiling: &Tiling,
    ) -> Result<MaybeGrouped> {
        let none = Grouped { list: Global::NULL, across: 1, steps: 0 };
        Ok(MaybeGrouped(
            Tiled::new(tiling),
            groups.map_or(Ok(none), |groups| groups.list(call, out, rows, tiling))?,
        ))
    }

    /// Each group's first row and its end.
    pub fn spans(&self, call: &mut Call) -> Result<Global<[u32; 2]>> {
        let spans = call.scratch(DType::U32, &[self.count, 2])?.pointer();
        plan(call, &PlanArgs { spans, ..self.checking() }, 1).map(|()| spans)
    }

    fn checking(&self) -> PlanArgs {
        PlanArgs {
            offsets: self.offsets,
            spans: Global::NULL,
            list: Global::NULL,
            out: Matrix::NONE,
            columns: Divisor::new(1),
            groups: self.count as u32,
            tile_rows: MOST_ROWS as u32,
        }
    }
}

fn plan(call: &mut Call, args: &PlanArgs, blocks: usize) -> Result<()> {
    let geometry = Geometry::new(blocks as u32, PLAN_BOUNDS.threads).with_shared_bytes(PLAN_SHARED_BYTES);
    // SAFETY: the kernel keeps the groups in order and within the rows, so their tiles are no more than the list holds.
    unsafe { call.launch(PLAN.get(DType::U32.on_device(), ()), geometry, args) }
}
