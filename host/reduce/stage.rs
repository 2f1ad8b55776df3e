//! The launches of a reduction, each of which shortens the reduced axis.

use super::short;
use super::teams::Work;
use crate::{DType, Result};
use std::ops::Range;
use warpsmith_blocks::output::Output;
use warpsmith_kernels::reduce::{Access, Args, COLUMNS, Kind, ROWS, Results, THREADS, Teams};
use warpsmith_runtime::kit::{Call, Layout, Operand};
use warpsmith_simt::{Geometry, Global};

/// From so many columns on, packs of them are mostly full.
const FEWEST_RAGGED: usize = 8;
/// From so many rows on, and so many elements for each multiprocessor, joining rows repays its launch and its sums.
const FEWEST_JOINED: [usize; 2] = [2048, 1 << 17];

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
        match dense.readable_strides(call, groups(x, axes).map(|group| x.layout.merged_stride(group))) {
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
        let [outer, len, inner] = self.sizes;
        let y = if y.is_dense() && (inner == 1 || y.is_aligned()) { *y } else { call.staged(y, false)? };
        let is_argmax = self.kind == Kind::Argmax;
        let results = self.results(count, (!is_argmax).then_some(y), is_argmax.then_some(y));
        if self.has_short_rows(call) && short::can_read(&self.x, len, self.strides[0]) {
            // SAFETY: the input has these rows, and `y` is dense.
            return unsafe {
                short::launch(call, self.kind, &self.x, [outer, len, self.strides[0]], results)
            };
        }
        if self.is_tall_and_unaligned(call) {
            self = self.with_rows_joined(call)?;
        }
        loop {
            let teams = self.work().divide(call.multiprocessors());
            if teams.parts == 1 {
                return self.launch(call, teams, results);
            }
            let sizes = [outer, teams.parts, inner];
            let x = call.scratch(self.x.dtype.real(), &sizes)?;
            let chosen = is_argmax.then(|| call.scratch(DType::I64, &sizes)).transpose()?;
            self.launch(call, teams, self.results(1.0, Some(x), chosen))?;
            self = Self { x, sizes, strides: dense_strides(sizes), chosen, ..self };
        }
    }

    /// The first stage of a dense matrix, as one of packs: as many rows as a pack has lanes make one that is aligned.
    fn with_rows_joined(self, call: &mut Call) -> Result<Self> {
        let ([_, len, inner], lanes) = (self.sizes, self.x.dtype.lanes());
        let stage = |x, sizes| Self { x, sizes, strides: dense_strides(sizes), ..self };
        let from =
            |x: &Operand, row: usize| x.with(Layout { offset: x.layout.offset + row * inner, ..x.layout });
        let joined = stage(self.x, [1, len / lanes, lanes * inner]);
        let teams = joined.work().divide(call.multiprocessors());
        let sizes = [1, teams.parts * lanes + 1, inner];
        let partials = call.scratch(self.x.dtype.real(), &sizes)?;
        joined.launch(call, teams, self.results(1.0, Some(partials), None))?;
        // So few rows are one part.
        stage(from(&self.x, len - len % lanes), [1, len % lanes, inner])
            .write_parts(call, &from(&partials, sizes[1] - 1))?;
        Ok(stage(partials, sizes))
    }

    /// Into how many parts the first stage of a reduction of all of `x` cuts it.
    pub fn parts(call: &Call, x: &Operand) -> usize {
        Self::as_if_dense(Kind::Sum, 1.0, x, 0..x.rank()).work().divide(call.multiprocessors()).parts
    }

    /// Runs this stage alone, and writes the result of each of its [`parts`](Self::parts) into the dense `y`.
    pub fn write_parts(&self, call: &mut Call, y: &Operand) -> Result<()> {
        self.launch(call, self.work().divide(call.multiprocessors()), self.results(1.0, Some(*y), None))
    }

    /// The strides to read a view with, if it gives the bits of the dense stage that `self` describes.
    fn readable_strides(&self, call: &Call, merged: [Option<usize>; 3]) -> Option<[usize; 2]> {
        let ([outer, len, inner], lanes) = (self.sizes, self.x.dtype.lanes());
        let strides = [merged[0]?, merged[1]?];
        let is_contiguous = if inner == 1 { strides[1] == 1 } else { merged[2]? == 1 };
        let keeps_alignment =
            |size: usize, axis: usize| size == 1 || strides[axis] % lanes == self.strides[axis] % lanes;
        let is_aligned_as_dense = match self.has_short_rows(call) {
            true => short::can_read(&self.x, len, strides[0]),
            false if self.is_tall_and_unaligned(call) => self.x.is_aligned() && strides[1] == inner,
            false => self.x.is_aligned() && keeps_alignment(outer, 0) && keeps_alignment(len, 1),
        };
        // Where a row's packs begin decides the order of its terms. That shows in a sum, and in which of
        // two zeros an f64 maximum takes.
        let shows_order = self.kind.is_sum() || (self.kind == Kind::Max && self.x.dtype == DType::F64);
        let needs_alignment = if inner == 1 {
            shows_order
        } else {
            self.access() == Access::Packed || self.is_tall_and_unaligned(call)
        };
        (is_contiguous && (is_aligned_as_dense || !needs_alignment)).then_some(strides)
    }

    fn has_short_rows(&self, call: &Call) -> bool {
        let [outer, len, inner] = self.sizes;
        inner == 1 && short::suits(call, outer, len * self.x.dtype.size())
    }

    fn is_tall_and_unaligned(&self, call: &Call) -> bool {
        let [outer, len, inner] = self.sizes;
        let is_large =
            len >= FEWEST_JOINED[0] && len * inner >= FEWEST_JOINED[1] * call.multiprocessors() as usize;
        outer == 1 && is_large && self.access() != Access::Packed && self.kind != Kind::Argmax
    }

    fn access(&self) -> Access {
        match self.sizes[2] {
            inner if inner == 1 || inner.is_multiple_of(self.x.dtype.lanes()) => Access::Packed,
            FEWEST_RAGGED.. => Access::Ragged,
            _ => Access::Single,
        }
    }

    fn work(&self) -> Work {
        let ([outer, len, inner], element) = (self.sizes, self.x.dtype.on_device());
        let (lanes, slots) = (self.access().lanes(element), self.access().slots(element));
        match inner {
            1 => {
                // A sum reads a copy if its input is not aligned.
                let starts_aligned = (self.kind.is_sum() || self.x.is_aligned())
                    && (outer == 1 || self.strides[0].is_multiple_of(lanes));
                let accesses = if starts_aligned || len == 0 { len } else { len + lanes - 1 }.div_ceil(lanes);
                Work { outer, inner_items: 1, accesses, slots }
            }
            _ => Work { outer, inner_items: inner.div_ceil(lanes), accesses: len, slots },
        }
    }

    fn results(&self, count: f64, values: Option<Operand>, indices: Option<Operand>) -> Results {
        let unwanted = Output { base: Global::NULL, element: self.x.dtype.on_device(), accumulate: false };
        Results {
            sign: self.sign,
            divisor: self.sign * count,
            values: values.as_ref().map_or(unwanted, Operand::as_output),
            indices: indices.map_or(Global::NULL, |indices| indices.pointer()),
            wide_indices: indices.is_some_and(|indices| indices.dtype == DType::I64),
        }
    }

    fn launch(&self, call: &mut Call, teams: Teams, results: Results) -> Result<()> {
        let ([_, len, inner], element) = (self.sizes, self.x.dtype.on_device());
        let (kernel, lanes) = match inner {
            1 => (ROWS.get(element, self.kind), 1),
            _ => (COLUMNS.get(element, (self.kind, self.access())), self.access().lanes(element)),
        };
        let threads = (teams.tiles.get() * teams.parts) << (teams.across_log2 + teams.down_log2);
        let geometry = Geometry::new(call.blocks(threads.div_ceil(THREADS as usize))?, THREADS)
            .with_shared_bytes(self.kind.shared_bytes(lanes, element.real().size()));
        let args = Args {
            teams,
            x: self.x.pointer(),
            outer_stride: self.strides[0],
            stride: self.strides[1],
            len,
            inner,
            results,
            chosen: self.chosen.map_or(Global::NULL, |chosen| chosen.pointer()),
        };
        // SAFETY: the input has these sizes and strides, and the outputs are dense, with an element for each
        // part. All are aligned where the kernel takes aligned packs of columns.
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
