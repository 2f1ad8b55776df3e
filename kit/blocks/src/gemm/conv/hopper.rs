//! Hopper's loaders, for which a piece is a tile's depth of channels. TMA finds the pixels, and makes up the padding.

use super::Windows;
use crate::gemm::Origin;
use crate::gemm::hopper::{self, Dense, Loader, Need};
use crate::tile::Tile;
use warpsmith_simt::mbarrier::Mbarrier;
use warpsmith_simt::tma::TensorMap;
use warpsmith_simt::{Plain, Shared, thread};

/// The arguments of a convolution, or of its input's gradient.
pub type Args = hopper::Args<Im2col<false>, Taps>;
/// Those of its weight's gradient.
pub type GradientArgs = hopper::Args<Dense, Im2col<true>>;

/// The windows as `A` or, if they are `TRANSPOSED`, as `B`. The first map has them, in tiles of the lines or of a step.
/// With several groups, their channels are whole pieces.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Im2col<const TRANSPOSED: bool>(pub Windows);

impl<T: Plain, const TRANSPOSED: bool> Loader<T> for Im2col<TRANSPOSED> {
    fn is_transposed(&self) -> bool {
        TRANSPOSED
    }

    fn lines(&self, Need { origin, lines, .. }: Need) -> u32 {
        let Windows { axes: [down, across], count, pieces, .. } = &self.0;
        if TRANSPOSED {
            let all = down.taps.divisor * across.taps.divisor * pieces.divisor * Tile::<T, true>::DEPTH;
            return lines.min(all - origin.line as u32);
        }
        if (origin.line as u32) < *count { lines } else { 0 }
    }

    fn start(
        &self,
        [map, _]: [&TensorMap; 2],
        Need { origin, lines, .. }: Need,
    ) -> impl FnMut(u32, Shared<T>, Mbarrier) {
        let (windows, depth, first) = (&self.0, Tile::<T, false>::DEPTH, origin.line as u32);
        let load = move |(image, [y, x]): (u32, [i32; 2]), index: u32, to: Shared<T>, filled| {
            let (tap, piece) = windows.piece(index);
            let (channel, [down, across]) =
                (origin.batch[1] * windows.channels + piece * depth, windows.offsets(tap));
            map.load_windows([channel as i32, x, y, image as i32], [across as u16, down as u16], to, filled);
        };
        move |step, tile, filled| {
            if TRANSPOSED {
                let (start, mut line) = (windows.start(step * depth), 0);
                while line < lines {
                    load(start, (first + line) / depth, tile.offset(line * depth), filled);
                    // Unrolled, it would not fit in a producer's registers.
                    line = thread::opaque(line + depth);
                }
            } else if lines > 0 {
                load(windows.start(first), step, tile, filled);
            }
        }
    }
}

/// A weight as `B`: a matrix for each tap, along the two batch axes. The groups follow one another along its lines, or
/// along k.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Taps {
    /// The loader of those matrices.
    pub matrices: Dense,
    /// What it multiplies.
    pub windows: Windows,
    /// The lines and the steps from one group to the next.
    pub group: [u32; 2],
}

impl Taps {
    fn of_tap(&self, need: Need, batch: [u32; 2]) -> Need {
        let line = need.origin.line + (need.origin.batch[1] * self.group[0]) as usize;
        Need { origin: Origin { batch, line }, ..need }
    }
}

impl<T: Plain> Loader<T> for Taps {
    fn is_transposed(&self) -> bool {
        self.matrices.transposed
    }

    fn is_ready(&self) -> bool {
        self.matrices.is_ready
    }

    fn lines(&self, need: Need) -> u32 {
        Loader::<T>::lines(&self.matrices, self.of_tap(need, [0; 2]))
    }

    fn start(&self, maps: [&TensorMap; 2], need: Need) -> impl FnMut(u32, Shared<T>, Mbarrier) {
        move |step, tile, filled| {
            let (tap, piece) = self.windows.piece(step);
            self.matrices.start(maps, self.of_tap(need, tap))(
                need.origin.batch[1] * self.group[1] + piece,
                tile,
                filled,
            );
        }
    }
}
