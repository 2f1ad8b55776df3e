//! The portable loader, for which a piece is a pack of 16 bytes. So a step can have several taps of a small group.

use super::Windows;
use crate::chunk::Chunk;
use crate::element::PACK_BYTES;
use crate::gemm::Origin;
use crate::gemm::portable::{self, Dense, Loader};
use crate::image::Images;
use crate::tile::{PARTS, ROW_BYTES, Tile};
use core::ops::Range;
use warpsmith_simt::{Plain, async_copy, thread};

const THREADS_A_ROW: u32 = ROW_BYTES / PACK_BYTES as u32;

/// The arguments of a convolution, or of its input's gradient.
pub type Args = portable::Args<Im2col, Dense>;
/// Those of its weight's gradient.
pub type GradientArgs = portable::Args<Dense, Im2col>;

/// The windows as `A` or, transposed, as `B`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Im2col {
    /// Each group's channels are whole, aligned packs.
    pub images: Images,
    /// Theirs.
    pub windows: Windows,
}

/// A block's next tile.
#[derive(Clone, Copy)]
pub struct Cursor {
    first_channel: u32,
    /// Its first line and k.
    corner: [u32; 2],
    /// Where the lines and k end.
    ends: [u32; 2],
}

impl<T: Plain, const TRANSPOSED: bool> Loader<T, TRANSPOSED> for Im2col {
    type Cursor = Cursor;

    fn start(&self, origin: Origin, k: Range<usize>) -> Cursor {
        let Windows { axes: [down, across], count, channels, .. } = &self.windows;
        let lines = if TRANSPOSED { down.taps.divisor * across.taps.divisor * channels } else { *count };
        Cursor {
            first_channel: origin.batch[1] * channels,
            corner: [origin.line as u32, k.start as u32],
            ends: [lines, k.end as u32],
        }
    }

    fn fill(
        &self,
        cursor: &mut Cursor,
        tile: Tile<T, TRANSPOSED>,
        lines: u32,
        threads: u32,
    ) -> impl Fn(u32) + use<T, TRANSPOSED> {
        let (Self { images, windows }, Cursor { first_channel, corner, ends }) = (*self, *cursor);
        let (place, pack, rows_a_pass) =
            (Tile::<T, TRANSPOSED>::place, (PACK_BYTES / size_of::<T>()) as u32, threads / THREADS_A_ROW);
        cursor.corner[1] += Tile::<T, TRANSPOSED>::DEPTH;
        // Worked out ahead of the product's loop, each row's pixel would hold three registers.
        let (thread, passes) = (thread::opaque(thread::thread_idx_x()), lines / rows_a_pass);
        let lane = place(thread / THREADS_A_ROW, thread % THREADS_A_ROW * pack);
        move |part| {
            for pass in passes * part / PARTS..passes * (part + 1) / PARTS {
                let constant = place(pass * rows_a_pass, 0);
                let [line, k] = [0, 1].map(|i| corner[i] + lane[i] + constant[i]);
                let (window, column) = if TRANSPOSED { (k, line) } else { (line, k) };
                let ((image, start), (tap, piece)) = (windows.start(window), windows.piece(column / pack));
                let [y, x] = [0, 1].map(|axis| windows.offsets(tap)[axis].wrapping_add_signed(start[axis]));
                let exists = (line < ends[0])
                    & (k < ends[1])
                    & (y < windows.axes[0].size)
                    & (x < windows.axes[1].size);
                let from = images.at::<T>([image, y, x, 0]).offset((first_channel + piece * pack) as usize);
                async_copy::copy_or_zero_if(
                    true,
                    tile.at::<Chunk>(lane, constant),
                    from.cast(),
                    exists,
                    PACK_BYTES as u32,
                );
            }
        }
    }
}
