//! How a factor gets into the stages.

use crate::gemm::Origin;
use crate::tile::{Source, Tile, TileCopy};
use core::ops::Range;
use warpsmith_simt::{Global, Plain};

/// Fills one factor's [`Tile`]s of `T`, from memory of any type and layout. All threads of a block take part.
pub trait Loader<T, const TRANSPOSED: bool> {
    /// A thread's place in the factor.
    type Cursor;

    /// The place of the first tile of a piece of work: its lines start at `origin`, and it sums over `k`.
    fn start(&self, origin: Origin, k: Range<usize>) -> Self::Cursor;

    /// Moves on by a tile of so many `lines`, which the block's `threads` fill, with zeros beyond the end of k.
    ///
    /// It may store at once, or start `cp.async`s. The result is called with each of the [`PARTS`](crate::tile::PARTS), between products.
    /// It is also asked for tiles past the work's last, which nobody reads.
    fn fill(
        &self,
        cursor: &mut Self::Cursor,
        tile: Tile<T, TRANSPOSED>,
        lines: u32,
        threads: u32,
    ) -> impl Fn(u32) + use<Self, T, TRANSPOSED>;
}

/// A batch of matrices. Its start and strides are multiples of 16 bytes, unless its elements have at least 4.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Dense {
    /// The first element.
    pub start: Global<u8>,
    /// Elements between neighbours along the two batch axes, and between rows in memory.
    pub strides: [usize; 3],
    /// The lines of a matrix.
    pub lines: usize,
}

impl Dense {
    pub(in crate::gemm) fn source<T: Plain>(
        &self,
        transposed: bool,
        Origin { batch, line }: Origin,
        k: Range<usize>,
    ) -> Source<T> {
        let [outer, inner, stride] = self.strides;
        let (row, column) = if transposed { (k.start, line) } else { (line, k.start) };
        let first = batch[0] as usize * outer + batch[1] as usize * inner + row * stride + column;
        Source {
            start: self.start.cast().offset(first),
            stride,
            lines: self.lines - line,
            depth: k.end - k.start,
        }
    }
}

impl<T: Plain, const TRANSPOSED: bool> Loader<T, TRANSPOSED> for Dense {
    type Cursor = TileCopy<T, TRANSPOSED>;

    fn start(&self, origin: Origin, k: Range<usize>) -> Self::Cursor {
        TileCopy::new(self.source(TRANSPOSED, origin, k))
    }

    fn fill(
        &self,
        cursor: &mut Self::Cursor,
        tile: Tile<T, TRANSPOSED>,
        lines: u32,
        threads: u32,
    ) -> impl Fn(u32) + use<T, TRANSPOSED> {
        cursor.next_into(tile, lines, threads)
    }
}
