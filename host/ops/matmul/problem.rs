//! A checked product, and its rearrangement into what the kernels take.

use crate::Result;
use crate::call::{Call, Operand};
use crate::tensor::{Dims, Layout};
use std::ops::Range;
use warpsmith_kernels::matmul::epilogue::{Activation, Epilogue, Matrix, PACK};

/// Its result is not empty, and all operands but the bias have the same batch axes: after
/// [`simplify`](Self::simplify), two.
#[derive(Clone, Copy)]
pub struct Problem {
    /// `[batch.., m, k]`.
    pub a: Operand,
    /// `[batch.., n, k]`.
    pub b: Operand,
    pub out: Operand,
    pub addend: Option<Operand>,
    pub pre_activation: Option<Operand>,
    /// Where the slope that multiplies the result is taken.
    pub x: Option<Operand>,
    pub bias: Option<Operand>,
    pub alpha: f64,
    pub beta: f64,
    pub activation: Activation,
}

impl Problem {
    /// Gives the operands two batch axes, and as few and as large matrices as their layouts allow.
    pub fn simplify(&mut self, call: &mut Call) -> Result<()> {
        let row_axis = self.out.rank() - 2;
        // The kernels write along rows, and the transposed product has the same sums.
        if self.bias.is_none() && self.out.shape()[row_axis] > 1 && self.out.layout.strides[row_axis] == 1 {
            (self.a, self.b) = (self.b, self.a);
            self.results_mut().for_each(|operand| operand.layout = operand.layout.t());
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
        for input in [&mut self.a, &mut self.b].into_iter().chain(&mut self.addend).chain(&mut self.x) {
            if !fits(input, cut) {
                *input = call.dense_copy(input)?;
            }
        }
        for output in [&mut self.out].into_iter().chain(&mut self.pre_activation) {
            if !fits(output, cut) {
                *output = call.staged(output, false)?;
            }
        }

        let groups = [0..cut, cut..batch_rank, batch_rank..row_axis + 1, row_axis + 1..row_axis + 2];
        for factor in [&mut self.a, &mut self.b] {
            factor.layout = merged(factor.layout, &groups);
        }
        self.results_mut().for_each(|operand| operand.layout = merged(operand.layout, &groups));
        Ok(())
    }

    /// The same product, with its bare sums going to `out`.
    pub fn bare(&self, out: Operand) -> Self {
        let (addend, pre_activation, bias) = (None, None, None);
        Self { out, addend, pre_activation, bias, alpha: 1.0, activation: Activation::Identity, ..*self }
    }

    /// Whether the sums are only scaled.
    pub fn is_plain(&self) -> bool {
        self.addend.or(self.bias).or(self.pre_activation).is_none() && self.activation == Activation::Identity
    }

    /// Whether Hopper's direct epilogue will do: nothing but a bias is added, and TMA can write the 16-bit results.
    pub fn is_direct(&self) -> bool {
        self.addend.is_none()
            && self
                .results()
                .all(|result| result.dtype.size() == 2 && has_whole_packs(result, result.dtype.lanes()))
            && self.bias.is_none_or(|bias| has_whole_packs(&bias, 2))
    }

    /// Whether the epilogue can move whole packs.
    pub fn is_packed(&self) -> bool {
        self.a.dtype.real().lanes() >= PACK
            && self.results().chain(&self.bias).all(|operand| has_whole_packs(operand, PACK))
    }

    pub fn epilogue(&self) -> Epilogue {
        let matrix = |operand: Option<Operand>| {
            let Some(operand) = operand else { return Matrix::NONE };
            let mut strides = [0; 4];
            strides[4 - operand.rank()..].copy_from_slice(&operand.layout.strides);
            Matrix { start: operand.pointer(), strides, wide: operand.dtype != self.a.dtype }
        };
        Epilogue {
            alpha: self.alpha,
            beta: self.beta,
            addend: matrix(self.addend),
            bias: matrix(self.bias),
            pre_activation: matrix(self.pre_activation.or(self.x)),
            out: matrix(Some(self.out)),
            size: [self.out.shape()[2], self.out.shape()[3]],
            activation: self.activation,
            packed: self.is_packed(),
        }
    }

    /// The operands that have the result's shape.
    fn results(&self) -> impl Iterator<Item = &Operand> {
        [&self.out].into_iter().chain(&self.addend).chain(&self.pre_activation).chain(&self.x)
    }

    fn results_mut(&mut self) -> impl Iterator<Item = &mut Operand> {
        [&mut self.out].into_iter().chain(&mut self.addend).chain(&mut self.pre_activation).chain(&mut self.x)
    }
}

/// One axis for each of the `groups`, which merge. An axis of size 1 gets stride 0.
fn merged(layout: Layout, groups: &[Range<usize>; 4]) -> Layout {
    let shape: Dims = groups.iter().map(|axes| layout.shape[axes.clone()].iter().product()).collect();
    let stride =
        |(axes, size): (&Range<usize>, &usize)| layout.merged_stride(axes.clone()).filter(|_| *size > 1);
    let strides = groups.iter().zip(&*shape).map(|group| stride(group).unwrap_or(0)).collect();
    Layout { shape, strides, ..layout }
}

/// Whether every row consists of aligned groups of so many neighbours.
fn has_whole_packs(operand: &Operand, pack: usize) -> bool {
    let mut axes = operand.layout.axes();
    axes.next_back().is_some_and(|(size, stride)| stride == 1 && size.is_multiple_of(pack))
        && axes.all(|(_, stride)| stride.is_multiple_of(pack))
        && operand.address().is_multiple_of((pack * operand.dtype.size()) as u64)
}
