//! Launching a kernel that reduces along rows.

use super::team::Team;
use crate::call::{Call, Operand};
use crate::{DType, Result};
use warpsmith_blocks::divisor::ShortDivisor;
use warpsmith_blocks::kernel::{Family, Kernel};
use warpsmith_blocks::row::{GradientRows, Mapping, Parameter, Parts, Residence, Rows, RowsMut, Teams};
use warpsmith_simt::Geometry;
use warpsmith_simt::async_copy::LINE_BYTES;

/// Up to this width, the later passes over a streamed row find it in the L2 cache.
const WIDEST_STREAMED: usize = 1 << 16;
/// The most scratch for one gradient's partial sums, unless a single row is larger.
const MOST_PARTIAL_BYTES: usize = 128 << 20;
const WAVES_OF_PARTS: usize = 8;
/// A row of partial sums adds a twentieth to the traffic of so many rows.
const ROWS_A_PARTIAL: usize = 24;

/// A problem seen as rows.
#[derive(Clone, Copy)]
pub struct RowShape {
    /// What the rows hold.
    pub dtype: DType,
    /// How many there are.
    pub rows: usize,
    /// The elements in each.
    pub width: usize,
    /// Whether accesses are 16 bytes wide.
    pub packed: bool,
}

impl RowShape {
    /// Rows that are packed if their width allows.
    #[inline]
    pub fn new(dtype: DType, rows: usize, width: usize) -> Self {
        Self { dtype, rows, width, packed: width.is_multiple_of(dtype.lanes()) }
    }

    /// `operand` as rows of its last `axes` axes.
    #[inline]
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

    /// Rows to read: `input`, or a copy if a kernel cannot take it as it lies.
    pub fn input(&self, call: &mut Call, input: &Operand) -> Result<Rows> {
        self.direct(input).map_or_else(|| Ok(self.dense(&call.dense_copy(input)?)), Ok)
    }

    /// The same, if there is an `input`.
    pub fn optional_input(&self, call: &mut Call, input: Option<&Operand>) -> Result<Rows> {
        input.map_or(Ok(Rows::ABSENT), |input| self.input(call, input))
    }

    /// Rows to write: `output`, or scratch that is copied there.
    pub fn output(&self, call: &mut Call, output: &Operand) -> Result<RowsMut> {
        self.direct(output).map_or_else(|| Ok(self.dense(&call.staged(output, false)?)), Ok).map(RowsMut)
    }

    /// The same, if there is an `output`.
    pub fn optional_output(&self, call: &mut Call, output: Option<&Operand>) -> Result<RowsMut> {
        output.map_or(Ok(RowsMut(Rows::ABSENT)), |output| self.output(call, output))
    }

    /// The same, for rows that may be added to.
    pub fn gradient(&self, call: &mut Call, gradient: Option<&Operand>) -> Result<GradientRows> {
        let RowsMut(rows) = self.optional_output(call, gradient)?;
        Ok(GradientRows { rows, accumulate: gradient.is_some_and(|gradient| gradient.accumulate) })
    }

    /// A weight or a bias, whose type has been checked.
    pub fn parameter(&self, call: &mut Call, parameter: Option<&Operand>) -> Result<Parameter> {
        let Some(parameter) = parameter.filter(|parameter| !parameter.is_empty()) else {
            return Ok(Parameter::ABSENT);
        };
        let usable = parameter.is_dense() && parameter.is_aligned();
        let dense = if usable { *parameter } else { call.dense_copy(parameter)? };
        Ok(dense.as_parameter(self.dtype))
    }

    /// Whether `family` can keep these rows on the chip between its passes.
    pub fn is_resident<Args>(&self, call: &Call, family: &Family<Args, Mapping>) -> bool {
        self.team(call, family).mapping.residence != Residence::Streamed
    }

    /// Whether these rows are sooner done in parts, read twice, than whole by `family`. That can cache rows of so many
    /// bytes and stay ahead: if they are spread, and if they are packed.
    pub fn is_better_split<Args>(
        &self,
        call: &Call,
        family: &Family<Args, Mapping>,
        most_bytes: [usize; 2],
    ) -> bool {
        let is_too_large = self.width * self.dtype.size() > most_bytes[usize::from(self.packed)];
        self.width > WIDEST_STREAMED && (is_too_large || !self.is_resident(call, family))
    }

    fn team<Args>(&self, call: &Call, family: &Family<Args, Mapping>) -> Team {
        Team::choose(
            self.width,
            self.packed,
            self.dtype.on_device(),
            family.variants().copied(),
            call.capabilities(),
        )
    }

    /// The kernel of `family` for this shape, and its grid.
    pub fn grid<Args>(&self, call: &Call, family: &Family<Args, Mapping>) -> Result<RowGrid<Args>> {
        self.grid_of_parts(call, family, 1)
    }

    /// The same, for a kernel whose teams take [`Parts`] of each row, of at most `most_bytes`.
    pub fn split_grid<Args>(
        &self,
        call: &Call,
        family: &Family<Args, Mapping>,
        most_bytes: usize,
    ) -> Result<(RowGrid<Args>, Parts)> {
        let width = self.part_width(most_bytes);
        let count = self.width.div_ceil(width);
        let grid = Self { width, ..*self }.grid_of_parts(call, family, count)?;
        Ok((grid, Parts { count: ShortDivisor::of(count), width: self.width }))
    }

    /// The width of all but the last of the fewest and most even parts that have at most so many bytes.
    pub fn part_width(&self, most_bytes: usize) -> usize {
        match (self.width * self.dtype.size()).div_ceil(most_bytes) {
            0 | 1 => self.width.max(1),
            count => self.width.div_ceil(count).next_multiple_of(LINE_BYTES as usize / self.dtype.size()),
        }
    }

    /// This shape is one of so many `parts`.
    fn grid_of_parts<Args>(
        &self,
        call: &Call,
        family: &Family<Args, Mapping>,
        parts: usize,
    ) -> Result<RowGrid<Args>> {
        let team @ Team { mapping, threads, blocks } = self.team(call, family);
        let (budget, element) = (mapping.budget, self.dtype.on_device());
        // Parts are enough blocks to go round, and small ones share them out evenly.
        let rows = if parts > 1 { 1 } else { self.rows };
        let (kernel, per_block) =
            (family.get(element, mapping), team.per_block(rows, call.multiprocessors()));
        let geometry = Geometry::new(0, threads * per_block)
            .with_cluster(blocks)
            .with_shared_bytes(team.shared_bytes(self.width, element, per_block));
        // Rows of nothing are no work, however many there are.
        let mut groups = if self.width == 0 { 0 } else { self.rows.div_ceil(per_block as usize) };
        if budget.persistent && groups > 0 {
            let affordable = MOST_PARTIAL_BYTES / (parts * self.width * element.real().size());
            let resident = (call.resident_blocks(&kernel, geometry)? / blocks) as usize;
            // Parts that fill one wave badly get several, as far as the rows repay their partial sums.
            let waves = if parts > 1 {
                (WAVES_OF_PARTS * resident / parts).min(self.rows / ROWS_A_PARTIAL)
            } else {
                0
            };
            groups = groups.min((resident / parts).max(waves).min(affordable).max(1));
        }
        let geometry = geometry.with_grid(call.blocks(groups.saturating_mul(parts * blocks as usize))?);
        let rows_in = |bytes: usize| bytes.div_ceil((parts * self.width * element.size()).max(1));
        let ahead = match call.prefetch_bytes() {
            0 => 0,
            _ if budget.persistent => groups * per_block as usize,
            bytes if budget.prefetches => rows_in(bytes),
            // A cluster also waits for its slowest load, so it gains even with two inputs.
            bytes if mapping.is_clustered() => rows_in(bytes / 2),
            _ => 0,
        };
        let teams = Teams::new(self.rows, self.width, [threads, per_block, groups as u32], ahead as u32);
        Ok(RowGrid { kernel, geometry, mapping, teams, groups })
    }
}

/// A kernel for a [`RowShape`], and its grid.
pub struct RowGrid<Args> {
    kernel: Kernel<Args>,
    geometry: Geometry,
    /// How the kernel lays a row over threads.
    pub mapping: Mapping,
    /// For the kernel's arguments.
    pub teams: Teams,
    /// Blocks, or clusters: each leaves one row of column sums.
    pub groups: usize,
}

impl<Args> RowGrid<Args> {
    /// Launches the kernel.
    ///
    /// # Safety
    ///
    /// `args` holds this grid's teams, and operands of this call that have the shape's rows and type.
    pub unsafe fn launch(self, call: &mut Call, args: &Args) -> Result<()> {
        // SAFETY: each row goes to one team, which keeps inside its width.
        unsafe { call.launch(self.kernel, self.geometry, args) }
    }
}
