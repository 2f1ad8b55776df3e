//! Factors as the kernels read them: in contiguous rows that start at multiples of 16 bytes.

use warpsmith_blocks::gemm::groups::RowsOfGroup;
use warpsmith_blocks::gemm::{hopper, portable, skinny};
use warpsmith_blocks::tile::{ROW_BYTES, depth, ragged};
use warpsmith_runtime::Result;
use warpsmith_runtime::kit::{Call, Layout, Operand};
use warpsmith_simt::async_copy::SECTOR_BYTES;
use warpsmith_simt::tma::TensorMap;

/// The multiplications that are slowed by as much as copying one element takes, and starting a launch.
const USES_FOR_A_COPY: usize = 800;
const USES_FOR_A_LAUNCH: usize = 500_000_000;

/// What the rows of a factor start at multiples of.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Alignment {
    /// It has no contiguous rows.
    Scattered,
    Element,
    Pack,
    Sector,
}

pub struct Factor {
    /// Two batch axes, then the rows and columns as they lie in memory.
    rows: Operand,
    /// Whether there is a row for each k.
    pub transposed: bool,
}

impl Factor {
    /// Whether a `[batch, batch, lines, k]` is best read with a row for each k.
    pub fn lies_transposed(operand: &Operand) -> bool {
        let strides = &operand.layout.strides;
        !is_readable(operand)
            && (is_readable(&operand.with(operand.layout.t())) || strides[2] == 1 && strides[3] > 1)
    }

    /// Whether a portable kernel reads `operand` element by element in less time than a padded copy takes, when it
    /// multiplies each element so many times.
    pub fn goes_by_elements(operand: &Operand, uses: usize) -> bool {
        let copy = USES_FOR_A_COPY.saturating_mul(operand.len()).saturating_add(USES_FOR_A_LAUNCH);
        operand.dtype.size() >= 4 && uses.saturating_mul(operand.len()) < copy
    }

    pub fn alignment(operand: &Operand) -> Alignment {
        let rows = rows_of(operand, Self::lies_transposed(operand));
        match is_readable(&rows) {
            true if (rows.layout.strides[2] * rows.dtype.size()).is_multiple_of(SECTOR_BYTES as usize) => {
                Alignment::Sector
            }
            true => Alignment::Pack,
            false if is_in_rows(&rows) => Alignment::Element,
            false => Alignment::Scattered,
        }
    }

    /// `operand`, if its rows can be read. `by_elements`, they need not be aligned.
    pub fn in_place(operand: &Operand, transposed: bool, by_elements: bool) -> Option<Self> {
        let rows = rows_of(operand, transposed);
        (is_readable(&rows) || by_elements && is_in_rows(&rows)).then_some(Self { rows, transposed })
    }

    /// A copy of `operand`, whose rows are padded to whole sectors. A transposed one gains lines up to whole panels,
    /// whose sums are dropped.
    pub fn copy_of(call: &mut Call, operand: &Operand, transposed: bool) -> Result<Self> {
        let rows = rows_of(operand, transposed);
        // A matrix that is repeated is copied once.
        let mut distinct = rows.layout;
        (0..2).filter(|&axis| rows.layout.strides[axis] == 0).for_each(|axis| distinct.shape[axis] = 1);
        let mut padded = distinct.shape;
        let unit = if transposed { ROW_BYTES } else { SECTOR_BYTES } as usize / operand.dtype.size();
        padded[3] = padded[3].next_multiple_of(unit);
        let mut copy = call.scratch(operand.dtype, &padded)?;
        call.prefill_for_initcheck(&copy)?;
        copy.layout.shape = distinct.shape;
        call.copy(&rows.with(distinct), &copy)?;
        if transposed {
            copy.layout.shape = padded;
        }
        (0..2).filter(|&axis| distinct.shape[axis] == 1).for_each(|axis| copy.layout.strides[axis] = 0);
        Ok(Self { rows: copy, transposed })
    }

    pub fn for_portable(&self) -> portable::Dense {
        let Layout { shape, strides, .. } = &self.rows.layout;
        let lines = shape[if self.transposed { 3 } else { 2 }];
        portable::Dense { start: self.rows.pointer(), strides: [strides[0], strides[1], strides[2]], lines }
    }

    /// For tiles of which each block loads so many `lines`: the loader, and its two maps.
    pub fn for_hopper(
        &self,
        call: &Call,
        lines: u32,
        streams: bool,
    ) -> Result<(hopper::Dense, [TensorMap; 2])> {
        let (loader, map) =
            (self.hopper_loader(lines, streams), |lines| call.tensor_map(&self.rows.tensor_layout(lines)));
        let maps = match loader.size % loader.lines {
            last if self.transposed || last == 0 => [map(loader.lines)?; 2],
            last if last == loader.size => [map(last)?; 2],
            last => [map(loader.lines)?, map(last)?],
        };
        Ok((loader, maps))
    }

    /// The same, with one map, which makes up the lines past the end.
    pub fn whole_for_hopper(
        &self,
        call: &Call,
        lines: u32,
        streams: bool,
    ) -> Result<(hopper::Dense, TensorMap)> {
        let loader = self.hopper_loader(lines, streams);
        Ok((loader, call.tensor_map(&self.rows.tensor_layout(loader.lines))?))
    }

    /// For a schedule that cuts rows, whose loads have so many `lines` wherever they start.
    pub fn cut_for_hopper(
        &self,
        call: &Call,
        lines: u32,
        streams: bool,
    ) -> Result<(hopper::Dense, [TensorMap; 2])> {
        let (loader, map) = self.whole_for_hopper(call, lines, streams)?;
        Ok((hopper::Dense { size: u32::MAX, ..loader }, [map; 2]))
    }

    /// For a transposed factor whose rows are in groups.
    pub fn ragged_for_hopper(&self, call: &Call) -> Result<(RowsOfGroup<ragged::Steps>, [TensorMap; 2])> {
        let rows = depth(self.rows.dtype.on_device());
        let (layout, steps) = self.rows.ragged_tensor_layout(rows).expect("its stride has been checked");
        Ok((RowsOfGroup(steps), [call.tensor_map(&layout)?; 2]))
    }

    /// The map of one matrix, for [`skinny::hopper`], whose loads have so many `lines`.
    pub fn by_slices(&self, call: &Call, lines: u32) -> Result<TensorMap> {
        let (Layout { shape, strides, offset }, slice) =
            (self.rows.layout, depth(self.rows.dtype.on_device()) as usize);
        let (shape, strides) =
            ([1, shape[3] / slice, shape[2], slice].into(), [0, slice, strides[2], 1].into());
        let mut layout = self.rows.with(Layout { shape, strides, offset }).tensor_layout(lines);
        layout.tile[2] = skinny::hopper::WARPS;
        call.tensor_map(&layout)
    }

    pub fn is_ready(&self) -> bool {
        self.rows.is_ready()
    }

    fn hopper_loader(&self, lines: u32, streams: bool) -> hopper::Dense {
        let (Layout { shape, strides, .. }, transposed) = (&self.rows.layout, self.transposed);
        let (batch_steps, size) =
            ([0, 1].map(|axis| u32::from(strides[axis] != 0)), shape[2 + usize::from(transposed)] as u32);
        // A transposed tile comes panel by panel.
        let lines = if transposed { depth(self.rows.dtype.on_device()) } else { lines };
        hopper::Dense { size, lines, batch_steps, transposed, streams, is_ready: self.is_ready() }
    }
}

fn rows_of(operand: &Operand, transposed: bool) -> Operand {
    if transposed { operand.with(operand.layout.t()) } else { *operand }
}

fn is_in_rows(rows: &Operand) -> bool {
    let Layout { shape, strides, .. } = &rows.layout;
    (shape[3] == 1 || strides[3] == 1) && (shape[2] == 1 || strides[2] >= shape[3])
}

fn is_readable(rows: &Operand) -> bool {
    let strides = &rows.layout.strides;
    // One test does for the three strides, since the lanes are a power of two.
    is_in_rows(rows)
        && rows.is_aligned()
        && (strides[0] | strides[1] | strides[2]).is_multiple_of(rows.dtype.lanes())
        || rows.is_empty()
}
