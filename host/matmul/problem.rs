//! A checked product, and its rearrangement into what the kernels take.

use super::groups::Groups;
use super::kernels::Fp8Scales;
use std::ops::Range;
use warpsmith_blocks::activation::Activation;
use warpsmith_blocks::divisor::ShortDivisor;
use warpsmith_blocks::formula::product::Kernels;
use warpsmith_blocks::formula::{Kind, SCALARS};
use warpsmith_blocks::gemm::epilogue::{self, INPUTS, Matrix, PACK};
use warpsmith_kernels::matmul::dact;
use warpsmith_kernels::matmul::linear::ADDEND;
use warpsmith_runtime::kit::{Call, Dims, Layout, Operand};
use warpsmith_runtime::{DType, Result};

/// Which epilogue a product has.
#[derive(Clone, Copy)]
pub enum Formula<'a> {
    Linear,
    Dact(&'a dact::Kernels),
    Own(&'a Kernels),
    /// With the gate's factor, which is shaped as `b`.
    Gated(&'a Operand),
}

/// It starts as the caller's operands. After [`simplify`](Self::simplify) or [`flatten`](Self::flatten) its result is not
/// empty, and all operands but `Columns` have two batch axes.
#[derive(Clone, Copy)]
pub struct Problem<'a> {
    /// `[batch.., m, k]`.
    pub a: Operand,
    /// `[batch.., k, n]`, and `[batch.., n, k]` once it is simplified.
    pub b: Operand,
    pub out: Operand,
    /// In a convolution, images whose pixels are the result's rows. Then `out` gives only their shape.
    pub pixels: Option<Operand>,
    pub saved: Option<Operand>,
    /// All but `Columns` are broadcast to the result's shape. Those are vectors or, in a convolution, `[groups, 1, n]`.
    pub inputs: [Option<(Kind, Operand)>; INPUTS],
    pub scalars: [f64; SCALARS],
    pub activation: Activation,
    pub formula: Formula<'a>,
    /// Whether a row's bits must not depend on the others.
    pub is_invariant: bool,
    /// The kernels' type: that of the factors or, for FP8, of the results.
    pub element: DType,
    pub scales: Option<Fp8Scales>,
    pub groups: Option<&'a Groups>,
}

impl Problem<'_> {
    /// The plain product.
    pub fn new(a: Operand, b: Operand, out: Operand) -> Self {
        Self {
            a,
            b,
            out,
            pixels: None,
            saved: None,
            inputs: [None; _],
            scalars: [1.0; _],
            activation: Activation::Identity,
            formula: Formula::Linear,
            is_invariant: false,
            element: a.dtype,
            scales: None,
            groups: None,
        }
    }

    /// Makes one matrix of `a`, and of each result, for a `b` that is [`as_batch`] already.
    pub fn flatten(&mut self, call: &mut Call) -> Result<()> {
        for input in [&mut self.a].into_iter().chain(matrices(&mut self.inputs)) {
            *input = input_matrix(call, input)?;
        }
        for output in [&mut self.out].into_iter().chain(&mut self.saved) {
            *output = as_matrix(if output.rows_merge() { *output } else { call.staged(output, false)? });
        }
        Ok(())
    }

    /// Gives both factors the result's batch axes, and k as their last.
    fn broadcast_factors(&mut self, call: &Call) -> Result<()> {
        self.b.layout.swap_last_axes();
        let (mut shape, row_axis) = (self.out.shape(), self.out.rank() - 2);
        for factor in [&mut self.a, &mut self.b] {
            shape[row_axis..].copy_from_slice(&factor.layout.shape[factor.rank() - 2..]);
            call.broadcast_in_place(factor, &shape)?;
        }
        Ok(())
    }

    /// Gives the operands two batch axes, and as few and as large matrices as their layouts allow.
    pub fn simplify(&mut self, call: &mut Call) -> Result<()> {
        self.broadcast_factors(call)?;
        let row_axis = self.out.rank() - 2;
        let has_vectors = self.inputs.iter().flatten().any(|(kind, _)| *kind != Kind::Rows);
        // The kernels write along rows, and the transposed product has the same sums.
        if !has_vectors && self.out.shape()[row_axis] > 1 && self.out.layout.strides[row_axis] == 1 {
            (self.a, self.b) = (self.b, self.a);
            self.results_mut().for_each(|operand| operand.layout.swap_last_axes());
        }

        // Matrices that share their `b` are one taller matrix.
        let stacks = |first: &usize| {
            let merges = |operand: &Operand| operand.layout.merged_stride(*first..row_axis + 1).is_some();
            self.b.layout.axes().take(row_axis).skip(*first).all(|(size, stride)| size == 1 || stride == 0)
                && self.results().chain([&self.a]).all(merges)
        };
        let batch_rank = (0..row_axis).find(stacks).unwrap_or(row_axis);

        let fits = |operand: &Operand, cut: usize| {
            [0..cut, cut..batch_rank].into_iter().all(|axes| operand.layout.merged_stride(axes).is_some())
        };
        let misfits =
            |cut| self.results().chain([&self.a, &self.b]).filter(|operand| !fits(operand, cut)).count();
        let cut = (0..batch_rank).min_by_key(|&cut| misfits(cut)).unwrap_or(0);
        // `b` has one matrix for the whole stack.
        self.b.layout.shape[batch_rank..row_axis].fill(1);
        for input in [&mut self.a, &mut self.b].into_iter().chain(matrices(&mut self.inputs)) {
            if !fits(input, cut) {
                *input = call.dense_copy(input)?;
            }
        }
        for output in [&mut self.out].into_iter().chain(&mut self.saved) {
            if !fits(output, cut) {
                *output = call.staged(output, false)?;
            }
        }

        let groups = [0..cut, cut..batch_rank, batch_rank..row_axis + 1, row_axis + 1..row_axis + 2];
        for factor in [&mut self.a, &mut self.b] {
            merge(&mut factor.layout, &groups);
        }
        self.results_mut().for_each(|operand| merge(&mut operand.layout, &groups));
        Ok(())
    }

    /// The simplified product that gives a `part` of the result's rows (`side` 0), or of its columns.
    pub fn slice(mut self, side: usize, part: Range<usize>) -> Result<Self> {
        let slice = |operand: &mut Operand, axis| {
            operand.layout.slice(axis, part.clone()).map(|it| operand.layout = it)
        };
        slice(if side == 0 { &mut self.a } else { &mut self.b }, 2)?;
        self.results_mut().try_for_each(|operand| slice(operand, 2 + side))?;
        let mut vectors =
            self.inputs.iter_mut().flatten().filter(|(kind, _)| side == 1 && *kind == Kind::Columns);
        vectors.try_for_each(|(_, vector)| slice(vector, 0))?;
        if let Some(Fp8Scales { of_factors: scales, .. }) = &mut self.scales {
            scales[side] = scales[side].skip(part.start as u32);
        }
        Ok(self)
    }

    /// The same product, with its bare sums going to `out`.
    pub fn bare(&self, out: Operand) -> Self {
        let Self { is_invariant, element, scales, groups, .. } = *self;
        Self { is_invariant, element, scales, groups, ..Self::new(self.a, self.b, out) }
    }

    /// Whether the sums are only scaled.
    pub fn is_plain(&self) -> bool {
        matches!(self.formula, Formula::Linear)
            && self.inputs.iter().all(Option::is_none)
            && self.saved.is_none()
            && self.activation == Activation::Identity
    }

    /// Whether Hopper's direct epilogue will do: 16 bytes of 16-bit elements can be moved at a time.
    pub fn is_direct(&self) -> bool {
        // Its activations are shorter forms, with other bits than the rest of the kernels give.
        let rounds_otherwise = matches!(self.formula, Formula::Linear) && self.has_exponential();
        // Only 16-bit factors, without groups, have kernels that add a matrix this way.
        let lacks_kernel = self.inputs[ADDEND].is_some() && (self.scales.is_some() || self.groups.is_some());
        !(self.is_invariant && rounds_otherwise || lacks_kernel)
            && self.rows().all(|rows| rows.dtype.size() == 2 && has_whole_packs(rows, rows.dtype.lanes()))
            && self.inputs_of(Kind::Columns).all(|columns| columns.rank() == 1 && has_whole_packs(columns, 2))
    }

    pub fn has_exponential(&self) -> bool {
        !matches!(self.activation, Activation::Identity | Activation::Relu)
    }

    /// The second factor, and then the gate's or the second again.
    pub fn weights(&self) -> [&Operand; 2] {
        [&self.b, if let Formula::Gated(gate) = self.formula { gate } else { &self.b }]
    }

    /// Whether TMA can reach all operands.
    pub fn fits_tensor_maps(&self) -> bool {
        self.rows().chain([&self.a]).chain(self.weights()).all(Operand::fits_tensor_map)
    }

    /// Whether the epilogue can move whole packs.
    pub fn is_packed(&self) -> bool {
        self.element.real().lanes() >= PACK
            && self.rows().chain(self.inputs_of(Kind::Columns)).all(|operand| has_whole_packs(operand, PACK))
    }

    pub fn epilogue(&self) -> epilogue::Args {
        let matrix =
            |operand: Option<&Operand>| operand.map_or(Matrix::NONE, |operand| operand.matrix(self.element));
        epilogue::Args {
            inputs: self.inputs.each_ref().map(|input| matrix(input.as_ref().map(|(_, operand)| operand))),
            out: matrix(Some(&self.out)),
            saved: matrix(self.saved.as_ref()),
            size: [self.out.layout.shape[2], self.out.layout.shape[3]],
            scalars: self.scalars,
            activation: self.activation,
            packed: self.is_packed(),
            is_scattered: self.pixels.is_some(),
            image: [1, 2].map(|axis| ShortDivisor::of(self.pixels.map_or(1, |pixels| pixels.shape()[axis]))),
        }
    }

    pub fn inputs_of(&self, kind: Kind) -> impl Iterator<Item = &Operand> {
        self.inputs.iter().flatten().filter(move |input| input.0 == kind).map(|(_, operand)| operand)
    }

    /// The operands that have an element for each sum.
    fn rows(&self) -> impl Iterator<Item = &Operand> {
        [&self.out].into_iter().chain(&self.saved).chain(self.inputs_of(Kind::Rows))
    }

    /// The operands that have the result's shape.
    fn results(&self) -> impl Iterator<Item = &Operand> {
        self.rows().chain(self.inputs_of(Kind::PerRow))
    }

    fn results_mut(&mut self) -> impl Iterator<Item = &mut Operand> {
        [&mut self.out].into_iter().chain(&mut self.saved).chain(matrices(&mut self.inputs))
    }
}

/// Those of `inputs` that have the result's shape.
fn matrices(inputs: &mut [Option<(Kind, Operand)>]) -> impl Iterator<Item = &mut Operand> {
    inputs.iter_mut().flatten().filter(|(kind, _)| *kind != Kind::Columns).map(|(_, operand)| operand)
}

/// `input`, or a copy, as one matrix.
pub fn input_matrix(call: &mut Call, input: &Operand) -> Result<Operand> {
    Ok(as_matrix(if input.rows_merge() { *input } else { call.dense_copy(input)? }))
}

/// An `operand` whose leading axes merge, as a simplified product's one matrix.
pub fn as_matrix(mut operand: Operand) -> Operand {
    let last = operand.rank() - 1;
    merge(&mut operand.layout, &[0..0, 0..0, 0..last, last..last + 1]);
    operand
}

/// An `operand` of two or three axes, with its matrices along the second batch axis.
pub fn as_batch(mut operand: Operand) -> Operand {
    let rows = operand.rank() - 2;
    merge(&mut operand.layout, &[0..0, 0..rows, rows..rows + 1, rows + 1..rows + 2]);
    operand
}

/// An `operand` of four axes, with stride 0 along those of size 1.
pub fn as_matrices(mut operand: Operand) -> Operand {
    merge(&mut operand.layout, &[0..1, 1..2, 2..3, 3..4]);
    operand
}

/// Leaves one axis for each of the `groups`, which merge. An axis of size 1 gets stride 0.
fn merge(layout: &mut Layout, groups: &[Range<usize>; 4]) {
    let (mut shape, mut strides) = ([1; 4], [0; 4]);
    for (group, axes) in groups.iter().enumerate() {
        for axis in axes.clone().filter(|&axis| layout.shape[axis] != 1) {
            // The innermost axis that moves comes last, and has the group's stride.
            (shape[group], strides[group]) = (shape[group] * layout.shape[axis], layout.strides[axis]);
        }
        if shape[group] == 0 {
            strides[group] = 0;
        }
    }
    (layout.shape, layout.strides) = (Dims::from(shape), Dims::from(strides));
}

/// Whether every row consists of aligned groups of so many neighbours, which is a power of two.
fn has_whole_packs(operand: &Operand, pack: usize) -> bool {
    let (&[.., size], [outer @ .., 1]) = (&*operand.layout.shape, &*operand.layout.strides) else {
        return false;
    };
    let divides = |unit: usize, number: usize| number.trailing_zeros() >= unit.trailing_zeros();
    divides(pack, size)
        && outer.iter().all(|&stride| divides(pack, stride))
        && divides(pack * operand.dtype.size(), operand.address() as usize)
}
