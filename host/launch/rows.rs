//! Launching a kernel that reduces along rows.
//!
//! How a row is laid over threads depends on its width alone, never on its address or on the number of rows.
//! So a row gives the same bits in any view and in any batch.

use crate::call::{Call, Operand};
use crate::{DType, Result};
use warpsmith_kernels::element::Type;
use warpsmith_kernels::kernel::{Family, Kernel};
use warpsmith_kernels::row::{
    Budget, CACHE_THREADS, Form, GradientRows, MAX_CLUSTER, Mapping, Parameter, Residence, Rows, RowsMut,
    Teams, cache_bytes, column_sums_bytes, lookahead_bytes, squad_log2,
};
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Arch, Geometry, Global};

/// Small teams share a block of about this many threads.
const BLOCK_THREADS: u32 = 128;
/// The most scratch for one gradient's partial sums, unless a single row is larger.
const MOST_PARTIAL_BYTES: usize = 128 << 20;

/// A problem seen as rows.
#[derive(Clone, Copy)]
pub struct RowShape {
    pub dtype: DType,
    pub rows: usize,
    pub width: usize,
    /// Whether accesses are 16 bytes wide.
    pub packed: bool,
}

impl RowShape {
    pub fn new(dtype: DType, rows: usize, width: usize) -> Self {
        Self { dtype, rows, width, packed: width.is_multiple_of(dtype.lanes()) }
    }

    /// `operand` as rows of its last `axes` axes.
    pub fn of(operand: &Operand, axes: usize) -> Self {
        let shape = operand.shape();
        let (outer, inner) = shape.split_at(shape.len() - axes);
        Self::new(operand.dtype, outer.iter().product(), inner.iter().product())
    }

    /// `operand` as it is, if a kernel can take it so. It has rows of this width, but any number of them.
    fn direct(&self, operand: &Operand) -> Option<Rows> {
        let rows = operand.len().checked_div(self.width).unwrap_or(0);
        let stride = if operand.is_dense() {
            self.width
        } else {
            let strides = operand.layout.reshape(&[rows, self.width]).ok()?.strides;
            (strides[1] == 1 || self.width == 1).then_some(strides[0])?
        };
        let aligned = operand.is_aligned() && (rows <= 1 || stride.is_multiple_of(self.dtype.lanes()));
        (aligned || !self.packed).then(|| Rows { base: operand.pointer(), stride })
    }

    fn dense(&self, operand: &Operand) -> Rows {
        Rows { base: operand.pointer(), stride: self.width }
    }

    pub fn input(&self, call: &mut Call, input: &Operand) -> Result<Rows> {
        self.direct(input).map_or_else(|| Ok(self.dense(&call.dense_copy(input)?)), Ok)
    }

    pub fn optional_input(&self, call: &mut Call, input: Option<&Operand>) -> Result<Rows> {
        input.map_or(Ok(Rows::ABSENT), |input| self.input(call, input))
    }

    pub fn output(&self, call: &mut Call, output: &Operand) -> Result<RowsMut> {
        self.direct(output).map_or_else(|| Ok(self.dense(&call.staged(output, false)?)), Ok).map(RowsMut)
    }

    pub fn optional_output(&self, call: &mut Call, output: Option<&Operand>) -> Result<RowsMut> {
        output.map_or(Ok(RowsMut(Rows::ABSENT)), |output| self.output(call, output))
    }

    pub fn gradient(&self, call: &mut Call, gradient: Option<&Operand>) -> Result<GradientRows> {
        let RowsMut(rows) = self.optional_output(call, gradient)?;
        Ok(GradientRows { rows, accumulate: gradient.is_some_and(|gradient| gradient.accumulate) })
    }

    /// A weight or a bias, whose type has been checked.
    pub fn parameter(&self, call: &mut Call, parameter: Option<&Operand>) -> Result<Parameter> {
        let Some(parameter) = parameter.filter(|parameter| !parameter.is_empty()) else {
            return Ok(Parameter { base: Global::NULL, form: Form::Absent });
        };
        let usable = parameter.is_dense() && (parameter.is_aligned() || !self.packed);
        let dense = if usable { *parameter } else { call.dense_copy(parameter)? };
        Ok(dense_parameter(&dense, self.dtype))
    }

    /// The kernel of `family` for this shape, and its grid.
    pub fn grid<Args>(&self, call: &Call, family: &Family<Args, Mapping>) -> Result<RowGrid<Args>> {
        let budget = family.variants().next().expect("a row kernel has mappings").budget;
        let element = self.dtype.on_device();
        let Team { mapping, threads, blocks } =
            Team::choose(self.width, self.packed, element, budget, call.arch());
        let kernel = family.get(element, mapping);

        let persistent = budget == Budget::COLUMN_SUMS;
        let per_block = if mapping.is_clustered() {
            1
        } else if persistent {
            // Large blocks leave fewer partial sums, but the rows should still reach every multiprocessor.
            self.rows.div_ceil(call.multiprocessors() as usize).clamp(1, (budget.threads / threads) as usize)
                as u32
        } else {
            (BLOCK_THREADS / threads).max(1)
        };
        // A block is whole warps.
        let per_block = per_block.next_multiple_of(WARP_SIZE >> squad_log2(threads));
        let mut geometry = Geometry {
            blocks: 0,
            threads: threads * per_block,
            cluster: blocks,
            shared_bytes: mapping.reduction_bytes(),
        };
        let mut groups = self.rows.div_ceil(per_block as usize);
        if mapping.is_cached() {
            let slots = self.width.div_ceil((blocks * threads) as usize * element.lanes());
            geometry.shared_bytes += cache_bytes(threads, slots as u32);
        }
        if persistent {
            geometry.shared_bytes += column_sums_bytes(geometry.threads, element)
                + lookahead_bytes(geometry.threads, mapping, element);
            let affordable = MOST_PARTIAL_BYTES / (self.width * element.real().size()).max(1);
            groups = groups
                .min((call.resident_blocks(&kernel, geometry)? / blocks) as usize)
                .min(affordable.max(1));
        }
        geometry.blocks = call.blocks(groups * blocks as usize)?;
        let teams = Teams::new(self.rows, self.width, threads, per_block, groups as u32);
        Ok(RowGrid { kernel, geometry, mapping, teams, groups })
    }
}

/// A dense `operand` beside `activations`, whose type has been checked.
pub fn dense_parameter(operand: &Operand, activations: DType) -> Parameter {
    Parameter {
        base: operand.pointer(),
        form: if operand.dtype == activations { Form::Narrow } else { Form::Wide },
    }
}

pub struct RowGrid<Args> {
    kernel: Kernel<Args>,
    geometry: Geometry,
    pub mapping: Mapping,
    pub teams: Teams,
    /// Blocks, or clusters: each leaves one row of column sums.
    pub groups: usize,
}

impl<Args> RowGrid<Args> {
    /// # Safety
    ///
    /// `args` holds this grid's teams, and operands of this call that have the shape's rows and type.
    pub unsafe fn launch(self, call: &mut Call, args: &Args) -> Result<()> {
        // SAFETY: each row goes to one team, which keeps inside its width.
        unsafe { call.launch(self.kernel, self.geometry, args) }
    }
}

/// The threads that share a row: `threads` in each of `blocks`.
#[derive(Debug, PartialEq)]
struct Team {
    mapping: Mapping,
    threads: u32,
    blocks: u32,
}

impl Team {
    fn choose(width: usize, packed: bool, element: Type, budget: Budget, arch: Arch) -> Self {
        /// Fewer neighbours than this would leave most of each memory transaction unused.
        const FEWEST_THREADS: usize = 4;
        /// Below this width, the slots of a whole warp would be nearly all empty.
        const NARROWEST_SPREAD_WARP: usize = 128;
        /// Blocks of this size share a multiprocessor, so that one loads while another waits for its cluster.
        const CLUSTER_BLOCK_THREADS: usize = 256;
        /// A block's part of a cached row. Several such blocks share a multiprocessor.
        const USUAL_CACHED_BYTES: usize = 32 << 10;
        const MOST_CACHED_BYTES: usize = 64 << 10;
        /// Packs for each thread, over which its reductions are amortised.
        const CACHED_SLOTS: usize = 8;

        let team = |residence, threads: usize, blocks: usize| {
            let threads = if threads < WARP_SIZE as usize {
                threads.next_power_of_two()
            } else if packed && residence == Residence::Block && threads < BLOCK_THREADS as usize {
                // Whole warps would leave a quarter of the threads idle at a width such as 768.
                threads.next_multiple_of(16)
            } else {
                threads.next_multiple_of(32)
            };
            Self {
                mapping: Mapping { packed, residence, budget },
                threads: threads as u32,
                blocks: blocks as u32,
            }
        };
        let (packs, most) = (width.div_ceil(element.lanes()), budget.threads as usize);
        let needed = packs.div_ceil(budget.slots(element, packed));
        let persistent = budget == Budget::COLUMN_SUMS;
        let (caches, bytes) =
            (Mapping { packed, residence: Residence::Cluster, budget }.is_cached(), width * element.size());
        if !packed && width < NARROWEST_SPREAD_WARP && !persistent {
            team(Residence::Streamed, packs, 1)
        } else if needed <= most {
            team(
                Residence::Block,
                needed.max(if packed { packs.min(FEWEST_THREADS) } else { WARP_SIZE as usize }),
                1,
            )
        } else if arch == Arch::Sm90 && caches && bytes <= MOST_CACHED_BYTES * MAX_CLUSTER as usize {
            let blocks =
                bytes.div_ceil(USUAL_CACHED_BYTES).next_power_of_two().clamp(2, MAX_CLUSTER as usize);
            team(
                Residence::Cluster,
                packs.div_ceil(blocks * CACHED_SLOTS).min(CACHE_THREADS as usize),
                blocks,
            )
        } else if arch == Arch::Sm90 && !caches && needed <= most * MAX_CLUSTER as usize {
            let preferred =
                if persistent { 1 } else { needed.div_ceil(CLUSTER_BLOCK_THREADS).min(MAX_CLUSTER as usize) };
            let blocks = needed.div_ceil(most).max(preferred).next_power_of_two();
            team(Residence::Cluster, needed.div_ceil(blocks), blocks)
        } else {
            team(Residence::Streamed, most, 1)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_team_that_holds_its_row_has_room_for_it() {
        let widths =
            (0..600).chain((600..600_000).step_by(97)).chain((10..20).flat_map(|n| [1 << n, (1 << n) + 8]));
        for (width, element) in
            widths.flat_map(|width| [Type::Bf16, Type::F32, Type::F64].map(|t| (width, t)))
        {
            for budget in
                [Budget::ONE_ROW, Budget::SUM_OF_ROWS, Budget::TWO_ROWS, Budget::FUSED, Budget::COLUMN_SUMS]
            {
                let team = Team::choose(width, width % element.lanes() == 0, element, budget, Arch::Sm90);
                let room = (team.threads * team.blocks) as usize
                    * budget.slots(element, team.mapping.packed)
                    * element.lanes();
                assert!(room >= width || team.mapping.held_slots(element) == 0, "{width}: {team:?}");
                let first_packs = (team.threads * team.blocks) as usize * element.lanes();
                assert!(first_packs <= width || !team.mapping.is_cached(), "{width}: {team:?}");
                assert!(team.threads <= budget.threads && team.blocks <= MAX_CLUSTER, "{width}: {team:?}");
            }
        }
    }
}
