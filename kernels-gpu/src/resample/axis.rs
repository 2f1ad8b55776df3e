//! Which pixels along one axis make each output, and the other way round.

use warpsmith_blocks::divisor::{Divisor, ShortDivisor};
use warpsmith_blocks::real::Real;
use warpsmith_simt::compact::Each;

/// `(index * factor + offset) / divisor`, or 0 where that would be less.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Line {
    factor: u32,
    offset: i64,
    divisor: Divisor,
}

impl Line {
    /// The three numbers are below 2^32.
    pub fn new(factor: i64, offset: i64, divisor: i64) -> Self {
        Self { factor: factor as u32, offset, divisor: Divisor::new(divisor as usize) }
    }

    /// Rounded down, and the remainder.
    fn at(&self, index: u32) -> (u32, u32) {
        let dividend = (i64::from(index) * i64::from(self.factor) + self.offset).max(0) as usize;
        let (quotient, remainder) = self.divisor.div_rem(dividend);
        (quotient.min(i32::MAX as usize) as u32, remainder as u32)
    }
}

/// How an output finds its pixels.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub enum Rule {
    /// Those of a window that are in the image.
    Window,
    /// From one of the [`bounds`](Axis::bounds) to the other.
    Adaptive,
    /// One, found in f32 as PyTorch finds it.
    Nearest,
    /// The two around the first of the bounds.
    Linear,
}

/// One axis of the images, with fewer than 2^30 pixels and outputs.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Axis {
    /// See [`Rule`].
    pub bounds: [Line; 2],
    /// The first output that may read a pixel, and the one after the last.
    pub readers: [Line; 2],
    /// Which of the other fields count.
    pub rule: Rule,
    /// Those of the input.
    pub pixels: u32,
    /// Those of the result.
    pub outputs: u32,
    /// The one over the other.
    pub scale: f32,
    /// A window's taps.
    pub kernel: u32,
    /// Pixels from one window to the next.
    pub stride: u32,
    /// Pixels from one tap to the next.
    pub dilation: ShortDivisor,
    /// What lies ahead of the first pixel.
    pub padding: u32,
    /// Whether an average counts the taps in the padding.
    pub counts_padding: bool,
}

/// The pixels of one output, or the outputs that may read one pixel.
#[derive(Clone, Copy)]
pub(super) struct Reach<R> {
    pub first: u32,
    pub count: u32,
    /// That of the first, and that of any other.
    pub weights: [R; 2],
    /// What their weighted sum is divided by.
    pub divisor: R,
}

impl<R: Real> Reach<R> {
    pub fn even(first: u32, count: u32, divisor: u32) -> Self {
        Self { first, count, weights: [R::ONE; 2], divisor: R::of(divisor.into()) }
    }

    pub fn weight(&self, tap: u32) -> R {
        if tap == 0 { self.weights[0] } else { self.weights[1] }
    }
}

impl Axis {
    pub(super) fn reach<R: Real>(&self, output: u32) -> Reach<R> {
        let even = Reach::even;
        match self.rule {
            Rule::Window => {
                // In the padded image.
                let (start, dilation) = (output * self.stride, self.dilation.divisor);
                let taps_before = |end: u32| {
                    self.dilation.div_rem(end.saturating_sub(start) + dilation - 1).0.min(self.kernel)
                };
                let skipped = taps_before(self.padding);
                let count = taps_before(self.padding + self.pixels) - skipped;
                let divisor =
                    if self.counts_padding { taps_before(2 * self.padding + self.pixels) } else { count };
                even((start + skipped * dilation).wrapping_sub(self.padding), count, divisor)
            }
            Rule::Adaptive => {
                let (first, end) = (self.bounds[0].at(output).0, self.bounds[1].at(output).0);
                even(first, end - first, end - first)
            }
            Rule::Nearest => even(self.nearest(output), 1, 1),
            Rule::Linear => {
                let (first, remainder) = self.bounds[0].at(output);
                let has_second = remainder > 0 && first + 1 < self.pixels;
                let whole = R::of((self.bounds[0].divisor.get() as u32).into());
                let second = if has_second { R::of(remainder.into()) * whole.recip() } else { R::ZERO };
                Reach { weights: [R::ONE - second, second], ..even(first, 1 + u32::from(has_second), 1) }
            }
        }
    }

    fn nearest(&self, output: u32) -> u32 {
        ((output as f32 * self.scale) as u32).min(self.pixels - 1)
    }

    /// The outputs that may read `pixel`.
    pub(super) fn readers<R: Real>(&self, pixel: u32) -> Reach<R> {
        let bound = |side: usize| {
            let mut output = self.readers[side].at(pixel).0.min(self.outputs);
            if self.rule == Rule::Nearest {
                // Rounding moves some outputs to a neighbouring pixel.
                let is_past = |output| self.nearest(output) >= pixel + side as u32;
                while output > 0 && is_past(output - 1) {
                    output -= 1;
                }
                while output < self.outputs && !is_past(output) {
                    output += 1;
                }
            }
            output
        };
        let first = bound(0);
        Reach::even(first, bound(1).saturating_sub(first), 1)
    }

    /// The [`reach`](Self::reach), with its divisor in its weights.
    pub(super) fn shares<R: Real>(&self, output: u32) -> Reach<R> {
        let reach = self.reach::<R>(output);
        Reach {
            weights: reach.weights.each(|weight| weight * reach.divisor.recip()),
            divisor: R::ONE,
            ..reach
        }
    }

    /// Which of the taps of a `reach` reads `pixel`, if one does.
    pub(super) fn tap<R>(&self, reach: &Reach<R>, pixel: u32) -> Option<u32> {
        let (tap, between) = self.dilation.div_rem(pixel.wrapping_sub(reach.first).min(i32::MAX as u32));
        (between == 0 && tap < reach.count).then_some(tap)
    }

    /// How many outputs read a pixel in the middle.
    pub fn usual_readers(&self) -> u32 {
        let middle = (self.pixels / 2).saturating_sub(1)..self.pixels.min(self.pixels / 2 + 1);
        middle.map(|pixel| self.readers::<f32>(pixel).count).max().unwrap_or(0)
    }
}
