//! The launches of a reduction, each of which shortens the reduced axis.

use super::teams::Work;
use crate::{DType, Result};
use std::ops::Range;
use warpsmith_blocks::output::Output;
use warpsmith_blocks::walk::Width;
use warpsmith_kernels::reduce::{Args, COLUMNS, Kind, ROWS, THREADS, Teams, slots};
use warpsmith_runtime::kit::{Call, Operand};
use warpsmith_simt::{Geometry, Global};

/// The input of one launch: `[outer, len, inner]`, to be reduced over `len`.
pub struct Stage {
    kind: Kind,
    sign: f64,
    x: Operand,
    sizes: [usize; 3],
    /// Those of `outer` and `len`.
    strides: [usize; 2],
    /// The indices of the elements, where an earlier argmax chose them.
    chosen: Option<Operand>,
}

impl Stage {
    /// The reduction of `sign * x` over `axes`.
    pub fn first(call: &mut Call, kind: Kind, sign: f64, x: &Operand, axes: Range<usize>) -> Result<Self> {
        let dense = Self::as_if_dense(kind, sign, x, axes.clone());
        match dense.readable_strides(groups(x, axes).map(|group| x.layout.merged_stride(group))) {
            Some(strides) => Ok(Self { strides, ..dense }),
            None => Ok(Self { x: call.dense_copy(x)?, ..dense }),
        }
    }

    fn as_if_dense(kind: Kind, sign: f64, x: &Operand, axes: Range<usize>) -> Self {
        let sizes = groups(x, axes).map(|group| x.shape()[group].iter().product());
        Self { kind, sign, x: *x, sizes, strides: dense_strides(sizes), chosen: None }
    }

    /// Runs this stage and all after it, and writes the results into `y`, divided by `count`.
    pub fn finish(mut self, call: &mut Call, count: f64, y: &Operand) -> Result<()> {
        let [outer, _, inner] = self.sizes;
        let y = if y.is_dense() && (inner == 1 || y.is_aligned()) { *y } else { call.staged(y, false)? };
        let is_argmax = self.kind == Kind::Argmax;
        loop {
            let teams = self.work().divide(call.multiprocessors());
            if teams.parts == 1 {
                return self.launch(call, teams, count, (!is_argmax).then_some(y), is_argmax.then_some(y));
            }
            let sizes = [outer, teams.parts, inner];
            let x = call.scratch(self.x.dtype.real(), &sizes)?;
            let chosen = is_argmax.then(|| call.scratch(DType::I64, &sizes)).transpose()?;
            self.launch(call, teams, 1.0, Some(x), chosen)?;
            self = Self { x, sizes, strides: dense_strides(sizes), chosen, ..self };
        }
    }

    /// Into how many parts the first stage of a reduction of all of `x` cuts it.
    pub fn parts(call: &Call, x: &Operand) -> usize {
        Self::as_if_dense(Kind::Sum, 1.0, x, 0..x.rank()).work().divide(call.multiprocessors()).parts
    }

    /// Runs this stage alone, and writes the result of each of its [`parts`](Self::parts) into the dense `y`.
    pub fn write_parts(&self, call: &mut Call, y: &Operand) -> Result<()> {
        self.launch(call, self.work().divide(call.multiprocessors()), 1.0, Some(*y), None)
    }

    /// The strides to read a view with, if it gives the bits of the dense stage that `self` describes.
    fn readable_strides(&self, merged: [Option<usize>; 3]) -> Option<[usize; 2]> {
        let ([outer, len, inner], lanes) = (self.sizes, self.x.dtype.lanes());
        let strides = [merged[0]?, merged[1]?];
        let is_contiguous = if inner == 1 { strides[1] == 1 } else { merged[2]? == 1 };
        let keeps_alignment =
            |size: usize, axis: usize| size == 1 || strides[axis] % lanes == self.strides[axis] % lanes;
        let is_aligned_as_dense = self.x.is_aligned() && keeps_alignment(outer, 0) && keeps_alignment(len, 1);
        // Where a row's packs begin decides the order of its terms. That shows in a sum, and in which of
        // two zeros an f64 maximum takes.
        let shows_order = self.kind.is_sum() || (self.kind == Kind::Max && self.x.dtype == DType::F64);
        let needs_alignment = if inner == 1 { shows_order } else { self.width() == Width::Packed };
        (is_contiguous && (is_aligned_as_dense || !needs_alignment)).then_some(strides)
    }

    fn width(&self) -> Width {
        let inner = self.sizes[2];
        if inner == 1 || inner.is_multiple_of(self.x.dtype.lanes()) { Width::Packed } else { Width::Single }
    }

    fn work(&self) -> Work {
        let ([outer, len, inner], element) = (self.sizes, self.x.dtype.on_device());
        let (lanes, slots) = (self.width().lanes(element), slots(self.width(), element));
        match inner {
            1 => {
                // A sum reads a copy if its input is not aligned.
                let starts_aligned = (self.kind.is_sum() || self.x.is_aligned())
                    && (outer == 1 || self.strides[0].is_multiple_of(lanes));
                let accesses = if starts_aligned || len == 0 { len } else { len + lanes - 1 }.div_ceil(lanes);
                Work { outer, inner_items: 1, accesses, slots }
            }
            _ => Work { outer, inner_items: inner / lanes, accesses: len, slots },
        }
    }

    fn launch(
        &self,
        call: &mut Call,
        teams: Teams,
        count: f64,
        values: Option<Operand>,
        indices: Option<Operand>,
    ) -> Result<()> {
        let ([_, len, inner], element) = (self.sizes, self.x.dtype.on_device());
        let (kernel, results) = match inner {
            1 => (ROWS.get(element, self.kind), 1),
            _ => (COLUMNS.get(element, (self.kind, self.width())), self.width().lanes(element)),
        };
        let threads = (teams.tiles.get() * teams.parts) << (teams.across_log2 + teams.down_log2);
        let geometry = Geometry::new(call.blocks(threads.div_ceil(THREADS as usize))?, THREADS)
            .with_shared_bytes(self.kind.shared_bytes(results, element.real().size()));
        let args = Args {
            teams,
            x: self.x.pointer(),
            outer_stride: self.strides[0],
            stride: self.strides[1],
            len,
            sign: self.sign,
            divisor: self.sign * count,
            values: values
                .as_ref()
                .map_or(Output { base: Global::NULL, element, accumulate: false }, Operand::as_output),
            indices: indices.map_or(Global::NULL, |indices| indices.pointer()),
            wide_indices: indices.is_some_and(|indices| indices.dtype == DType::I64),
            chosen: self.chosen.map_or(Global::NULL, |chosen| chosen.pointer()),
        };
        // SAFETY: the input has these sizes and strides, and the outputs are dense, with an element for each
        // part. All are aligned where the kernel takes packs of columns.
        unsafe { call.launch(kernel, geometry, &args) }
    }
}

fn dense_strides([_, len, inner]: [usize; 3]) -> [usize; 2] {
    [len * inner, inner]
}

/// The axes before, in and after a reduction over `axes`.
fn groups(x: &Operand, axes: Range<usize>) -> [Range<usize>; 3] {
    [0..axes.start, axes.clone(), axes.end..x.rank()]
}
