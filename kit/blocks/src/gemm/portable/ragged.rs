//! A loader for 16-bit factors whose rows start anywhere, which neither `cp.async` nor TMA can read.

use super::{Dense, Loader};
use crate::chunk::{self, CHUNK_BYTES, Chunk};
use crate::gemm::Origin;
use crate::tile::{PARTS, ROW_BYTES, Source, Tile};
use core::ops::Range;
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::{Plain, thread};

const THREADS_A_ROW: u32 = ROW_BYTES / CHUNK_BYTES;
/// The most packs of a tile that a thread has.
const MOST_PASSES: usize = 4;

/// Such a batch of matrices, for tiles of at most half a line for each thread. Packs are cut from aligned chunks,
/// which wait in registers during a step's products. So two stages are enough.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Ragged(pub Dense);

impl<T: Plain, const TRANSPOSED: bool> Loader<T, TRANSPOSED> for Ragged {
    type Cursor = Source<T>;

    fn start(&self, origin: Origin, k: Range<usize>) -> Source<T> {
        self.0.source(TRANSPOSED, origin, k)
    }

    fn fill(
        &self,
        rest: &mut Source<T>,
        tile: Tile<T, TRANSPOSED>,
        lines: u32,
        threads: u32,
    ) -> impl Fn(u32) + use<T, TRANSPOSED> {
        const { assert!(size_of::<T>() == 2) };
        let (depth, thread, rows_a_pass) =
            (Tile::<T, TRANSPOSED>::DEPTH, thread::thread_idx_x(), threads / THREADS_A_ROW);
        assert!(lines <= rows_a_pass * MOST_PASSES as u32 && (lines <= depth || !TRANSPOSED));
        let (row, column) = (thread / THREADS_A_ROW, thread % THREADS_A_ROW * (depth / THREADS_A_ROW));
        // What the tile has of the rows in memory, and of each.
        let left = [rest.lines.min(lines as usize) as u32, rest.depth.min(depth as usize) as u32];
        let (rows, columns) = if TRANSPOSED { (left[1], left[0]) } else { (left[0], left[1]) };
        let bytes = 2 * (columns as i32 - column as i32);

        let first = rest.start.offset(row as usize * rest.stride + column as usize).settled();
        let mut next = first;
        let rows_before = move |pass: usize| pass as u32 * rows_a_pass;
        let loaded: [_; MOST_PASSES] = from_fn(|pass| {
            let row_start =
                if TRANSPOSED { next } else { first.offset(rows_before(pass) as usize * rest.stride) };
            let at = chunk::locate(row_start.cast());
            // Worked out ahead of the product's loop, two transposed factors' offsets would not fit in the registers.
            next = next.offset(rows_a_pass as usize * rest.stride).settled();
            let exists = rows_before(pass) < lines && row + rows_before(pass) < rows;
            (chunk::load_both(at, 0..if exists { bytes } else { 0 }), at.1)
        });
        rest.start = rest.start.offset(depth as usize * if TRANSPOSED { rest.stride } else { 1 });
        rest.depth = rest.depth.saturating_sub(depth as usize);

        let (place, kept) = (Tile::<T, TRANSPOSED>::place, leading_bytes(bytes));
        move |part| {
            for (pass, &(chunks, shift)) in loaded.iter().enumerate() {
                if part == PARTS - 1 && rows_before(pass) < lines {
                    let pack = chunk::cut(chunks, shift);
                    let pack: Chunk = if TRANSPOSED { pack } else { from_fn(|word| pack[word] & kept[word]) };
                    tile.at(place(row, column), place(rows_before(pass), 0)).store(pack);
                }
            }
        }
    }
}

/// The mask of a chunk's first `bytes`, which are even.
fn leading_bytes(bytes: i32) -> Chunk {
    from_fn(|word| match bytes - 4 * word as i32 {
        ..=0 => 0,
        2 => u16::MAX.into(),
        _ => u32::MAX,
    })
}
