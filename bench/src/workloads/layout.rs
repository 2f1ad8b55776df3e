//! How images lie in memory.

use warpsmith::{Float, Tensor, View, ViewMut};

/// Permutes `[N, H, W, C]` into the shape that ops take.
pub const CHANNELS_FIRST: [usize; 4] = [0, 3, 1, 2];

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Dense,
    ChannelsLast,
}

impl Layout {
    pub fn of(op: &str) -> Self {
        if op.contains("_nhwc") { Self::ChannelsLast } else { Self::Dense }
    }

    pub fn stored(self, shape: &[usize]) -> Vec<usize> {
        if self == Self::Dense { shape.into() } else { [0, 2, 3, 1].map(|axis| shape[axis]).into() }
    }

    pub fn view<T: Float>(self, stored: &Tensor<T>) -> View<'_, T> {
        if self == Self::Dense {
            stored.view()
        } else {
            stored.permute(CHANNELS_FIRST).expect("images have four axes")
        }
    }

    pub fn view_mut<T: Float>(self, stored: &mut Tensor<T>) -> ViewMut<'_, T> {
        let view = stored.view_mut();
        if self == Self::Dense { view } else { view.permute(CHANNELS_FIRST).expect("images have four axes") }
    }
}
