//! The sliding window of a convolution or a pool.

use crate::{Error, Result};

/// Below it, no arithmetic on coordinates overflows.
const MAX_PADDED: usize = 1 << 56;

/// The window that `im2col` or a pool slides over an image. Each pair is height, then width.
///
/// ```
/// # use warpsmith_runtime::*;
/// let window = Window::new([3, 3]).stride([2, 2]).padding([1, 1]);
/// assert_eq!(window.output_size([56, 28])?, [28, 14]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Window {
    kernel: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
}

impl Window {
    /// A window of `kernel` adjacent pixels that moves one pixel at a time, with no padding.
    pub fn new(kernel: [usize; 2]) -> Self {
        Self { kernel, stride: [1; 2], padding: [0; 2], dilation: [1; 2] }
    }

    /// Pixels from one position of the window to the next.
    pub fn stride(self, stride: [usize; 2]) -> Self {
        Self { stride, ..self }
    }

    /// Zeros on both sides of the image.
    pub fn padding(self, padding: [usize; 2]) -> Self {
        Self { padding, ..self }
    }

    /// Pixels from one element of the window to the next.
    pub fn dilation(self, dilation: [usize; 2]) -> Self {
        Self { dilation, ..self }
    }

    /// The window's positions down and across an image of `size`.
    ///
    /// # Errors
    ///
    /// If the image is empty, the kernel, stride or dilation has a 0, or the window is larger than the padded image.
    pub fn output_size(&self, size: [usize; 2]) -> Result<[usize; 2]> {
        Ok(Slide::of("output_size", *self, size)?.map(|slide| slide.windows))
    }
}

/// A [`Window`] along one axis of an image.
#[derive(Clone, Copy, Debug)]
pub struct Slide {
    /// Pixels.
    pub size: usize,
    /// Taps in a window.
    pub kernel: usize,
    /// Pixels from one window to the next.
    pub stride: usize,
    /// Zeros at either end.
    pub padding: usize,
    /// Pixels from one tap to the next.
    pub dilation: usize,
    /// The number of windows.
    pub windows: usize,
}

impl Slide {
    /// Down and across an image of `size`. The errors are those of [`Window::output_size`], for `op`.
    pub fn of(op: &'static str, window: Window, size: [usize; 2]) -> Result<[Self; 2]> {
        let named = [
            ("kernel", window.kernel),
            ("stride", window.stride),
            ("dilation", window.dilation),
            ("image", size),
        ];
        if let Some((name, pair)) = named.into_iter().find(|(_, pair)| pair.contains(&0)) {
            return Err(Error::invalid(op, name, "sizes of at least 1", format!("{pair:?}")));
        }
        let padded = [0, 1].map(|axis| window.padding[axis].saturating_mul(2).saturating_add(size[axis]));
        if padded.iter().any(|&padded| padded > MAX_PADDED) {
            let found = format!("{size:?} with padding {:?}", window.padding);
            return Err(Error::invalid(op, "image", "at most 2^56 pixels a side", found));
        }
        let reach = [0, 1]
            .map(|axis| (window.kernel[axis] - 1).saturating_mul(window.dilation[axis]).saturating_add(1));
        if reach[0] > padded[0] || reach[1] > padded[1] {
            let expected = format!("one within the padded image's {padded:?}");
            return Err(Error::invalid(op, "window", expected, format!("one that spans {reach:?}")));
        }
        Ok([0, 1].map(|axis| {
            // A step that is too long to be taken can be any such step.
            let [stride, dilation] =
                [window.stride, window.dilation].map(|step| step[axis].min(padded[axis]));
            let (size, kernel, padding) = (size[axis], window.kernel[axis], window.padding[axis]);
            Self {
                size,
                kernel,
                stride,
                padding,
                dilation,
                windows: (padded[axis] - reach[axis]) / stride + 1,
            }
        }))
    }

    /// The pixels from a window's first tap to its last.
    pub fn reach(&self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    /// From one tap that reads a pixel to the next that does: how many taps on, and how many windows back.
    pub fn period(&self) -> [usize; 2] {
        let common = greatest_common_divisor(self.stride, self.dilation);
        [self.stride / common, self.dilation / common]
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
