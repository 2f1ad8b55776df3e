//! Convolution as a product, one of whose factors is never stored: the *windows* have a row for each pixel of the result,
//! and in it the channels of each tap. A group of channels is a product of its own, along the second batch axis.
//!
//! | product | `A` | `B` |
//! |---|---|---|
//! | the result | the windows of `x` | the weight |
//! | the gradient of `x`, for the pixels that have the same taps | the windows of `dy` | those taps, reversed and transposed |
//! | the weight's gradient | `dy`, transposed | the windows of `x`, transposed |
//!
//! With one channel in each group there is no product, and [`depthwise`] has kernels of its own.

pub mod depthwise;
pub mod hopper;
pub mod portable;

use crate::divisor::ShortDivisor;

/// The windows along one axis of an image. All their pixels fit an `i32`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Axis {
    /// The image's pixels.
    pub size: u32,
    /// How many windows there are.
    pub windows: ShortDivisor,
    /// The taps of each.
    pub taps: ShortDivisor,
    /// Where the first starts.
    pub first: i32,
    /// Pixels from one to the next.
    pub stride: u32,
    /// Pixels from one tap to the next.
    pub spacing: u32,
    /// Whether the weight's first tap is the window's last.
    pub is_reversed: bool,
}

impl Axis {
    fn start(&self, window: u32) -> i32 {
        self.first.wrapping_add_unsigned(window.wrapping_mul(self.stride))
    }

    /// A tap's place in the window from that in the weight, or the other way round.
    fn mirrored(&self, tap: u32) -> u32 {
        if self.is_reversed { (self.taps.divisor - 1).wrapping_sub(tap) } else { tap }
    }
}

/// The windows of a batch of images.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(8))]
pub struct Windows {
    /// Down and across.
    pub axes: [Axis; 2],
    /// Those of all images: fewer than 2^31.
    pub count: u32,
    /// The channels of a group.
    pub channels: u32,
    /// The pieces that a loader cuts them into, the last of which is padded with zeros.
    pub pieces: ShortDivisor,
}

impl Windows {
    /// The image of a `window`, and where it starts, down and across.
    fn start(&self, window: u32) -> (u32, [i32; 2]) {
        let [down, across] = &self.axes;
        let (row, x) = across.windows.div_rem(window);
        let (image, y) = down.windows.div_rem(row);
        (image, [down.start(y), across.start(x)])
    }

    /// For the piece of a row with this `index`: its tap in the weight, and which of that tap's pieces it is.
    fn piece(&self, index: u32) -> ([u32; 2], u32) {
        let (tap, piece) = self.pieces.div_rem(index);
        (self.axes[1].taps.div_rem(tap).into(), piece)
    }

    /// How far a `tap` is from its window's start.
    fn offsets(&self, tap: [u32; 2]) -> [u32; 2] {
        [0, 1].map(|axis| self.axes[axis].mirrored(tap[axis]).wrapping_mul(self.axes[axis].spacing))
    }
}
