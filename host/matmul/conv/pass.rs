//! A convolution's three computations, and which kernels each goes to.

use super::depthwise::rolling::Rolling;
use super::depthwise::{self, strips};
use super::layouts::{groups_in_packs, in_packs, rows_to_read, rows_to_write, subsampled};
use super::products;
use super::shapes::{forward, phases};
use crate::Result;
use crate::matmul::launch;
use crate::matmul::problem::{Problem, as_matrices};
use warpsmith_blocks::activation::Activation;
use warpsmith_blocks::formula::Kind;
use warpsmith_blocks::gemm::conv::Axis;
use warpsmith_kernels::matmul::linear::{ADDEND, BIAS};
use warpsmith_runtime::kit::{Call, Layout, Operand, Slide};

/// What all three have in common. Operands have their [channels last](super::layouts).
#[derive(Clone, Copy)]
pub struct Pass {
    pub slides: [Slide; 2],
    pub groups: usize,
    pub tf32: bool,
}

/// A result, and what is fused into it.
#[derive(Clone, Copy)]
pub struct Ending {
    pub out: Operand,
    /// Dense and aligned.
    pub bias: Option<Operand>,
    pub residual: Option<Operand>,
    pub activation: Activation,
}

/// One sweep of windows over some images.
#[derive(Clone, Copy)]
pub struct Windows {
    pub images: Operand,
    pub axes: [Axis; 2],
}

impl Ending {
    pub fn bare(out: Operand) -> Self {
        Self { out, bias: None, residual: None, activation: Activation::Identity }
    }

    /// The product of `a` and `b`, whose result is this one's `out` as it is shaped now.
    pub fn of(&self, a: Operand, b: Operand) -> Problem<'static> {
        let mut problem = Problem { activation: self.activation, ..Problem::new(a, b, self.out) };
        problem.inputs[BIAS] = self.bias.map(|bias| (Kind::Columns, bias));
        problem.inputs[ADDEND] =
            self.residual.or(self.out.accumulate.then_some(self.out)).map(|addend| (Kind::Rows, addend));
        problem
    }

    /// The same as a matrix for each of so many `groups`.
    pub fn in_rows(&self, call: &mut Call, groups: usize) -> Result<Self> {
        let each = self.out.shape()[3] / groups;
        let by_groups = |bias: Operand| {
            bias.with(Layout { shape: [groups, 1, each].into(), strides: [each, 0, 1].into(), ..bias.layout })
        };
        Ok(Self {
            out: rows_to_write(call, &self.out, groups)?,
            bias: if groups > 1 { self.bias.map(by_groups) } else { self.bias },
            residual: self.residual.map(|residual| rows_to_read(call, &residual, groups)).transpose()?,
            ..*self
        })
    }

    /// Where the sums have no terms. `like` has the factors' type.
    fn of_nothing(&self, call: &mut Call, like: &Operand) -> Result<()> {
        if self.bias.or(self.residual).is_none() {
            // Each activation of 0 is 0.
            return if self.out.accumulate { Ok(()) } else { call.fill(0u8, &self.out) };
        }
        let ending = self.in_rows(call, 1)?;
        let [a, b] = [2, 3].map(|axis| imagined(like, [1, 1, ending.out.shape()[axis], 0]));
        launch::run(call, &ending.of(a, b), false)
    }
}

/// A factor of this `shape` that is not stored.
pub fn imagined(like: &Operand, shape: [usize; 4]) -> Operand {
    like.with(Layout { shape: shape.into(), strides: [0; 4].into(), ..like.layout })
}

impl Windows {
    /// Whether each is one pixel, and each pixel one of them.
    fn are_pixels(&self) -> bool {
        self.axes.iter().all(|axis| {
            (axis.taps.divisor, axis.first, axis.stride, axis.windows.divisor) == (1, 0, 1, axis.size)
        })
    }

    /// The images as a matrix, with aligned rows.
    fn matrix(&self, call: &mut Call) -> Result<Operand> {
        let packed = in_packs(call, &self.images)?;
        let rows = rows_to_read(call, &packed, 1)?;
        Ok(rows.with(rows.layout.slice(3, ..self.images.shape()[3])?))
    }
}

fn transposed(matrices: Operand) -> Operand {
    matrices.with(matrices.layout.t())
}

/// A `weight` of one tap, as `[1, 1, K, C]`.
fn one_tap(weight: &Operand) -> Result<Operand> {
    Ok(as_matrices(weight.with(weight.layout.permute(&[1, 2, 0, 3])?)))
}

impl Pass {
    fn is_depthwise(&self, weight: &Operand) -> bool {
        self.groups > 1 && weight.shape()[0] == self.groups && weight.shape()[3] == 1
    }

    fn rolling(&self, images: &Operand, weight: &Operand, is_transposed: bool) -> Option<Rolling> {
        Rolling::of(self.slides, images, is_transposed).filter(|_| self.is_depthwise(weight))
    }

    pub fn convolve(&self, call: &mut Call, x: &Operand, weight: &Operand, y: Ending) -> Result<()> {
        let windows = Windows { images: *x, axes: self.slides.map(forward) };
        match () {
            _ if y.out.is_empty() => Ok(()),
            _ if weight.is_empty() => y.of_nothing(call, x),
            _ if let Some(rolling) = self.rolling(x, weight, false)
                && Rolling::can_end(&y, x) =>
            {
                rolling.convolve(call, x, weight, y)
            }
            _ if self.is_depthwise(weight) => {
                let weight = depthwise::by_taps(call, weight)?;
                strips::convolve(call, windows, &weight, y)
            }
            _ if self.groups == 1 && windows.are_pixels() => {
                self.pointwise(call, windows, one_tap(weight)?, y)
            }
            _ => products::convolve(call, self, windows, (weight, None), y),
        }
    }

    /// The gradient of that `x`, which is also the transposed convolution.
    pub fn scatter(&self, call: &mut Call, dy: &Operand, weight: &Operand, dx: Ending) -> Result<()> {
        match () {
            _ if dx.out.is_empty() => return Ok(()),
            _ if weight.is_empty() => return dx.of_nothing(call, dy),
            _ if let Some(rolling) = self.rolling(dy, weight, true)
                && Rolling::can_end(&dx, dy) =>
            {
                return rolling.convolve(call, dy, weight, dx);
            }
            _ => {}
        }
        let (is_depthwise, channels) = (self.is_depthwise(weight), weight.shape()[0] / self.groups);
        let (images, weight) = match is_depthwise {
            true => (in_packs(call, dy)?, depthwise::by_taps(call, weight)?),
            false => (groups_in_packs(call, dy, self.groups)?, *weight),
        };
        for (down, across) in phases(self.slides[0])
            .flat_map(|down| phases(self.slides[1]).map(move |across| (down.clone(), across)))
        {
            let own = |images: Operand| subsampled(&images, [&down.pixels, &across.pixels]);
            let (ending, taps) = (
                Ending { out: own(dx.out), residual: dx.residual.map(own), ..dx },
                subsampled(&weight, [&down.taps, &across.taps]),
            );
            let windows = Windows { images, axes: [down.axis, across.axis] };
            match () {
                _ if taps.is_empty() => ending.of_nothing(call, dy),
                _ if is_depthwise => strips::convolve(call, windows, &taps, ending),
                _ if self.groups == 1 && windows.are_pixels() && ending.out.len() == dx.out.len() => {
                    let images = images.with(images.layout.slice(3, ..channels)?);
                    self.pointwise(call, Windows { images, ..windows }, transposed(one_tap(&taps)?), ending)
                }
                _ => products::convolve(call, self, windows, (&taps, Some(channels)), ending),
            }?;
        }
        Ok(())
    }

    fn pointwise(&self, call: &mut Call, windows: Windows, b: Operand, ending: Ending) -> Result<()> {
        let problem = ending.in_rows(call, 1)?.of(windows.matrix(call)?, b);
        launch::run(call, &problem, self.tf32)
    }

    pub fn weight_gradient(
        &self,
        call: &mut Call,
        dy: &Operand,
        x: &Operand,
        dweight: &Operand,
    ) -> Result<()> {
        let windows = Windows { images: *x, axes: self.slides.map(forward) };
        match () {
            _ if dweight.is_empty() || dy.is_empty() => Ending::bare(*dweight).of_nothing(call, x),
            _ if let Some(rolling) = self.rolling(x, dweight, false) => {
                rolling.weight_gradient(call, dy, x, dweight)
            }
            _ if self.is_depthwise(dweight) => strips::weight_gradient(call, dy, windows, dweight),
            _ if self.groups == 1 && windows.are_pixels() => {
                let (a, b) = (Windows { images: *dy, ..windows }.matrix(call)?, windows.matrix(call)?);
                let out = rows_to_write(call, dweight, 1)?;
                launch::run(call, &Ending::bare(out).of(transposed(a), transposed(b)), self.tf32)
            }
            _ => products::weight_gradient(call, self, dy, windows, dweight),
        }
    }
}

/// The sums of `dy` over its pixels, as the product of a row of ones.
pub fn bias_gradient(call: &mut Call, dy: &Operand, dbias: &Operand) -> Result<()> {
    if dy.is_empty() {
        return Ending::bare(*dbias).of_nothing(call, dy);
    }
    let b = transposed(rows_to_read(call, dy, 1)?);
    let ones = call.ones(dy.dtype, &[1, 1, 1, b.shape()[3]])?;
    let out = rows_to_write(call, &call.broadcast(dbias, &[1, 1, 1, dbias.len()])?, 1)?;
    launch::run(call, &Ending::bare(out).of(as_matrices(ones), b), false)
}
