//! What each kind of pool and upsampling makes of the axes of an image.

use crate::{Error, Result, Window};
use warpsmith_blocks::divisor::ShortDivisor;
use warpsmith_kernels::resample::axis::{Axis, Line, Rule};
use warpsmith_runtime::kit::Slide;

/// Below it, no arithmetic on coordinates overflows.
const MOST_PIXELS: usize = 1 << 29;

#[derive(Clone, Copy, Debug)]
pub enum Sampling {
    Window(Window),
    Adaptive([usize; 2]),
    Nearest([usize; 2]),
    Linear([usize; 2]),
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub sampling: Sampling,
    pub ceil_mode: bool,
    pub counts_padding: bool,
    pub aligns_corners: bool,
}

impl Settings {
    pub fn new(sampling: Sampling) -> Self {
        Self { sampling, ceil_mode: false, counts_padding: true, aligns_corners: false }
    }

    /// Down and across an image of `size`.
    pub fn axes(&self, op: &'static str, size: [usize; 2]) -> Result<[Axis; 2]> {
        let expect_sides =
            |name, sides: [usize; 2]| match sides.iter().all(|side| (1..MOST_PIXELS).contains(side)) {
                true => Ok(()),
                false => {
                    Err(Error::invalid(op, name, "sizes of at least 1, and below 2^29", format!("{sides:?}")))
                }
            };
        expect_sides("image", size)?;
        match self.sampling {
            Sampling::Window(window) => {
                let slides = Slide::of(op, window, size)?;
                if slides.iter().any(|slide| 2 * slide.padding > slide.reach()) {
                    let [padding, reach] =
                        [slides.map(|slide| slide.padding), slides.map(|slide| slide.reach())];
                    return Err(Error::invalid(
                        op,
                        "padding",
                        format!("at most half of the window's {reach:?}"),
                        format!("{padding:?}"),
                    ));
                }
                expect_sides("image", slides.map(|slide| slide.size + 2 * slide.padding))?;
                if u32::try_from(slides[0].kernel * slides[1].kernel).is_err() {
                    return Err(Error::invalid(
                        op,
                        "window",
                        "fewer than 2^32 taps",
                        slides[0].kernel * slides[1].kernel,
                    ));
                }
                Ok(slides.map(|slide| self.windowed(slide)))
            }
            Sampling::Nearest(_) if self.aligns_corners => {
                Err(Error::invalid(op, "align_corners", "false, since it takes the nearest pixel", true))
            }
            Sampling::Adaptive(outputs) | Sampling::Nearest(outputs) | Sampling::Linear(outputs) => {
                expect_sides("size", outputs)?;
                Ok([0, 1].map(|axis| self.scaled(size[axis] as i64, outputs[axis] as i64)))
            }
        }
    }

    fn windowed(&self, slide: Slide) -> Axis {
        let Slide { size, kernel, stride, padding, dilation, windows } = slide;
        // A window that runs over the end must start before the padding there.
        let has_rest =
            !(size + 2 * padding - slide.reach()).is_multiple_of(stride) && windows * stride < size + padding;
        let readers = [stride as i64 - slide.reach() as i64, stride as i64]
            .map(|ahead| Line::new(1, padding as i64 + ahead, stride as i64));
        Axis {
            readers,
            rule: Rule::Window,
            kernel: kernel as u32,
            stride: stride as u32,
            dilation: ShortDivisor::of(dilation),
            padding: padding as u32,
            counts_padding: self.counts_padding,
            ..adaptive(size as i64, (windows + usize::from(self.ceil_mode && has_rest)) as i64)
        }
    }

    fn scaled(&self, pixels: i64, outputs: i64) -> Axis {
        let adaptive = adaptive(pixels, outputs);
        match self.sampling {
            Sampling::Nearest(_) => Axis {
                rule: Rule::Nearest,
                readers: [Line::new(outputs, pixels - 1, pixels), adaptive.readers[1]],
                ..adaptive
            },
            Sampling::Linear(_) => {
                let [step, offset, unit] = if self.aligns_corners {
                    [pixels - 1, 0, (outputs - 1).max(1)]
                } else {
                    [2 * pixels, pixels - outputs, 2 * outputs]
                };
                // Those that lie less than a pixel from it.
                let readers = match step {
                    0 => [0, outputs].map(|output| Line::new(0, output, 1)),
                    _ => [step - unit, step + unit - 1].map(|ahead| Line::new(unit, ahead - offset, step)),
                };
                Axis { rule: Rule::Linear, bounds: [Line::new(step, offset, unit); 2], readers, ..adaptive }
            }
            _ => adaptive,
        }
    }
}

/// With as many `outputs` as `pixels`, it changes nothing.
pub fn adaptive(pixels: i64, outputs: i64) -> Axis {
    let covering = |from: i64, to: i64| [0, from + to - 1].map(|offset| Line::new(to, offset, from));
    Axis {
        bounds: covering(outputs, pixels),
        readers: covering(pixels, outputs),
        rule: Rule::Adaptive,
        pixels: pixels as u32,
        outputs: outputs as u32,
        scale: pixels as f32 / outputs as f32,
        kernel: (pixels as u32).div_ceil(outputs as u32),
        stride: 1,
        dilation: ShortDivisor::of(1),
        padding: 0,
        counts_padding: false,
    }
}
