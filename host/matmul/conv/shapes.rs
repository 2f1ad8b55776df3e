//! The shapes of a convolution's operands, and the windows of each of its products.

use super::Conv;
use crate::matmul::candidates::TMA_LIMIT;
use crate::{Error, Result, Window};
use std::iter::StepBy;
use std::ops::Range;
use warpsmith_blocks::divisor::ShortDivisor;
use warpsmith_blocks::gemm::conv::Axis;
use warpsmith_runtime::kit::{Dims, Slide};

/// Below it, a coordinate in the padded image fits an `i32`.
const MOST_PIXELS: usize = 1 << 30;
/// A loader pads the channels of a tap to a multiple of no more.
const MOST_PADDING: usize = 64;

pub struct Shapes {
    /// That of the result.
    pub y: Dims,
    /// The windows, down and across, over `x` or, if it is transposed, over the result.
    pub slides: [Slide; 2],
}

/// With one axis, the images are one pixel high.
fn pair(values: &[usize], height: usize) -> [usize; 2] {
    [if values.len() > 1 { values[0] } else { height }, values[values.len() - 1]]
}

impl<const D: usize> Conv<'_, D> {
    pub(super) fn shapes(&self, op: &'static str, x: &[usize], weight: &[usize]) -> Result<Shapes> {
        const { assert!(D == 1 || D == 2, "a convolution has one axis, or two") };
        let (groups, is_transposed) = (self.groups, self.output_padding.is_some());
        let [of_x, of_kernel] = if D == 1 { ["L", "length"] } else { ["H, W", "height, width"] };
        let (&[batch, channels, ref size @ ..], true) = (x, x.len() == D + 2) else {
            return Err(Error::invalid(op, "x", format!("a shape [N, C, {of_x}]"), Dims::from(x)));
        };
        if groups == 0 || !channels.is_multiple_of(groups) {
            return Err(Error::invalid(
                op,
                "groups",
                format!("a divisor of the {channels} channels of x"),
                groups,
            ));
        }
        let (outputs, kernel) = match *weight {
            [inputs, each, ref kernel @ ..] if is_transposed && inputs == channels && kernel.len() == D => {
                (each.saturating_mul(groups), kernel)
            }
            [outputs, each, ref kernel @ ..]
                if !is_transposed && each == channels / groups && kernel.len() == D =>
            {
                (outputs, kernel)
            }
            _ => {
                let leading = if is_transposed {
                    format!("{channels}, outputs / groups")
                } else {
                    format!("outputs, {}", channels / groups)
                };
                let expected =
                    format!("a shape [{leading}, {of_kernel}], since x has {x:?} in {groups} groups");
                return Err(Error::invalid(op, "weight", expected, Dims::from(weight)));
            }
        };
        if !outputs.is_multiple_of(groups) {
            return Err(Error::invalid(
                op,
                "groups",
                format!("a divisor of the weight's {outputs} outputs"),
                groups,
            ));
        }

        let window = Window::new(pair(kernel, 1))
            .stride(pair(&self.stride, 1))
            .padding(pair(&self.padding, 0))
            .dilation(pair(&self.dilation, 1));
        let larger = if is_transposed { self.transposed_size(op, size, kernel)? } else { size.into() };
        let mut slides = Slide::of(op, window, pair(&larger, 1))?;
        if is_transposed {
            // The output's padding may make room for more.
            (0..2).for_each(|axis| slides[axis].windows = pair(size, 1)[axis]);
        }
        if slides.iter().any(|slide| slide.size + 2 * slide.padding >= MOST_PIXELS) {
            return Err(Error::invalid(
                op,
                "image",
                "fewer than 2^30 pixels a side, with its padding",
                larger,
            ));
        }
        let product =
            |first: usize, of: fn(&Slide) -> usize| slides.iter().map(of).fold(first, usize::saturating_mul);
        if product(batch, |slide| slide.size.max(slide.windows)) >= TMA_LIMIT {
            return Err(Error::invalid(
                op,
                "x",
                "fewer than 2^31 pixels, and so in the result",
                Dims::from(x),
            ));
        }
        if product(channels.max(outputs).saturating_add(MOST_PADDING), |slide| slide.kernel) >= TMA_LIMIT {
            return Err(Error::invalid(
                op,
                "weight",
                "fewer than 2^31 channels in all taps",
                Dims::from(weight),
            ));
        }
        let sides =
            slides[2 - D..].iter().map(|slide| if is_transposed { slide.size } else { slide.windows });
        Ok(Shapes { y: [batch, outputs].into_iter().chain(sides).collect(), slides })
    }

    fn transposed_size(&self, op: &'static str, size: &[usize], kernel: &[usize]) -> Result<Dims> {
        let extra = self.output_padding.unwrap_or([0; D]);
        for (name, sizes) in
            [("image", size), ("kernel", kernel), ("stride", &self.stride), ("dilation", &self.dilation)]
        {
            if sizes.contains(&0) {
                return Err(Error::invalid(op, name, "sizes of at least 1", Dims::from(sizes)));
            }
        }
        if (0..D).any(|axis| extra[axis] >= self.stride[axis].max(self.dilation[axis])) {
            return Err(Error::invalid(
                op,
                "output_padding",
                "less than the stride or the dilation",
                Dims::from(extra),
            ));
        }
        let side = |axis: usize| {
            let spans = [(size, self.stride), (kernel, self.dilation)]
                .map(|(count, step)| (count[axis] - 1).saturating_mul(step[axis]));
            let padded = spans.into_iter().fold(extra[axis] + 1, usize::saturating_add);
            let side = padded.checked_sub(self.padding[axis].saturating_mul(2)).filter(|&side| side > 0);
            side.ok_or_else(|| {
                Error::invalid(
                    op,
                    "padding",
                    format!("less than half of the result's {padded} pixels"),
                    self.padding[axis],
                )
            })
        };
        (0..D).map(side).collect()
    }
}

/// The windows of the convolution itself.
pub fn forward(slide: Slide) -> Axis {
    Axis {
        size: slide.size as u32,
        windows: ShortDivisor::of(slide.windows),
        taps: ShortDivisor::of(slide.kernel),
        first: -(slide.padding as i32),
        stride: slide.stride as u32,
        spacing: slide.dilation as u32,
        is_reversed: false,
    }
}

/// The pixels along one axis that are a stride apart. The same taps read them, so their gradient is a convolution too.
#[derive(Clone)]
pub struct Phase {
    pub pixels: StepBy<Range<usize>>,
    /// There may be none.
    pub taps: StepBy<Range<usize>>,
    /// Its windows, over `dy`.
    pub axis: Axis,
}

pub fn phases(slide: Slide) -> impl Iterator<Item = Phase> {
    let (Slide { size, kernel, stride, padding, dilation, windows }, [period, spacing]) =
        (slide, slide.period());
    (0..stride.min(size)).map(move |pixel| {
        let reads = |tap: &usize| (pixel + padding) % stride == tap * dilation % stride;
        let (pixels, taps) = (
            (pixel..size).step_by(stride),
            ((0..period.min(kernel)).find(reads).unwrap_or(kernel)..kernel).step_by(period),
        );
        let farthest = taps.clone().next_back().unwrap_or(0) * dilation;
        let axis = Axis {
            size: windows as u32,
            windows: ShortDivisor::of(pixels.len()),
            taps: ShortDivisor::of(taps.len()),
            first: ((pixel + padding) as i32 - farthest as i32) / stride as i32,
            stride: 1,
            spacing: spacing as u32,
            is_reversed: true,
        };
        Phase { pixels, taps, axis }
    })
}
