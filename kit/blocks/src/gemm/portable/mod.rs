//! The product on any GPU: a block for each tile, whose threads both copy the factors and multiply them.

use super::epilogue::{self, Epilogue, staged};
use super::{Origin, Schedule, Tiled};
use crate::element::{Element, Type};
use crate::tile::{
    Arena, PARTS, PATCH_COLUMNS, PATCH_ROWS, Product, ROW_BYTES, Region, Source, Staging, TILE_ALIGNMENT,
    Tile, TileCopy,
};
use core::ops::Range;
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Arch, Bounds, Global, Plain, async_copy, thread};

/// The columns of every tile: two warps' patches.
pub const COLUMNS: u32 = 2 * PATCH_COLUMNS;
/// Three square stages fit the 99 KiB that the smallest GPUs give a block.
const STAGES: u32 = 3;

/// A tile's height, and which factors are transposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Variant {
    pub rows: u32,
    pub a: bool,
    pub b: bool,
}

impl Variant {
    /// The tile that reuses its factors most.
    pub const fn square(a: bool, b: bool) -> Self {
        Self { rows: COLUMNS, a, b }
    }

    /// The tile for a few rows, whose speed is that of reading `B`.
    pub const fn thin(b: bool) -> Self {
        Self { rows: PATCH_ROWS, a: false, b }
    }

    /// Threads in a block.
    pub const fn threads(self, element: Type) -> u32 {
        self.rows / self.warp_rows(element) * (COLUMNS / PATCH_COLUMNS) * WARP_SIZE
    }

    /// Shared memory for a block.
    pub const fn shared_bytes(self) -> u32 {
        self.stages().1
    }

    /// Blocks that a multiprocessor has registers for, at 255 a thread.
    pub const fn blocks_per_sm(self, element: Type) -> u32 {
        256 / self.threads(element)
    }

    /// The rows whose sums fill 128 registers.
    const fn warp_rows(self, element: Type) -> u32 {
        let most = 256 / element.real().size() as u32;
        if self.rows < most { self.rows } else { most }
    }

    /// The patches of each warp.
    pub const fn patches<T: Element>(self) -> usize {
        (self.warp_rows(T::TYPE) / PATCH_ROWS) as usize
    }

    /// The launch bounds.
    pub const fn bounds<T: Element>(self, arch: Arch) -> Bounds {
        Bounds::new(arch, self.threads(T::TYPE), self.blocks_per_sm(T::TYPE))
    }

    /// The stages, each a tile of `A` and then one of `B`, and the end of shared memory.
    const fn stages(self) -> (Region, u32) {
        let mut arena = Arena::EMPTY;
        (arena.take(STAGES * (self.rows + COLUMNS) * ROW_BYTES, TILE_ALIGNMENT), arena.used())
    }
}

/// Fills one factor's [`Tile`]s of `T`, from memory of any type and layout. All threads of a block take part.
pub trait Loader<T, const TRANSPOSED: bool> {
    /// A thread's place in the factor.
    type Cursor;

    /// The place of the first tile of a piece of work: its lines start at `origin`, and it sums over `k`.
    fn start(&self, origin: Origin, k: Range<usize>) -> Self::Cursor;

    /// Moves on by a tile of so many `lines`, which the block's `threads` fill, with zeros beyond the end of k.
    ///
    /// It may store at once, or start `cp.async`s. The result is called with each of the [`PARTS`], between products.
    /// It is also asked for tiles past the work's last, which nobody reads.
    fn fill(
        &self,
        cursor: &mut Self::Cursor,
        tile: Tile<T, TRANSPOSED>,
        lines: u32,
        threads: u32,
    ) -> impl Fn(u32) + use<Self, T, TRANSPOSED>;
}

/// A batch of matrices. Its start and strides are multiples of 16 bytes.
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

impl<T: Plain, const TRANSPOSED: bool> Loader<T, TRANSPOSED> for Dense {
    type Cursor = TileCopy<T, TRANSPOSED>;

    fn start(&self, Origin { batch, line }: Origin, k: Range<usize>) -> Self::Cursor {
        let [outer, inner, stride] = self.strides;
        let (row, column) = if TRANSPOSED { (k.start, line) } else { (line, k.start) };
        TileCopy::new(Source {
            start: self
                .start
                .cast()
                .offset(batch[0] as usize * outer + batch[1] as usize * inner + row * stride + column),
            stride,
            lines: self.lines - line,
            depth: k.end - k.start,
        })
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

/// The kernel's arguments.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args<A = Dense, B = Dense, S = Tiled> {
    /// The loader of `A`.
    pub a: A,
    /// The loader of `B`.
    pub b: B,
    /// The length of the sums.
    pub k: usize,
    /// A piece of work for each block. Blocks beyond the last piece do nothing.
    pub schedule: S,
    /// What becomes of the sums.
    pub epilogue: epilogue::Args,
}

/// The body of a kernel whose [`Variant`] has these `rows`, `P` patches for each warp, and `A` and `B` transposed or not.
pub fn product<T: Product, E: Epilogue, const P: usize, const A: bool, const B: bool>(
    args: &Args<impl Loader<T, A>, impl Loader<T, B>, impl Schedule>,
    rows: u32,
) {
    if thread::block_idx_x() >= args.schedule.count() {
        return;
    }
    let work = args.schedule.work(thread::block_idx_x(), [rows, COLUMNS]);
    let variant = Variant { rows, a: A, b: B };
    let (threads, (stages, _)) = (variant.threads(T::TYPE), variant.stages());
    let warp = thread::thread_idx_x() / WARP_SIZE;
    let (top, left) = (warp / 2 * P as u32 * PATCH_ROWS, warp % 2 * PATCH_COLUMNS);

    let tiles = |stage: u32| {
        let line = |line| stages.at((stage * (rows + COLUMNS) + line) * ROW_BYTES);
        (Tile::<T, A>::new(line(0)), Tile::<T, B>::new(line(rows)))
    };
    let k = |step: u32| args.k.min(step as usize * Tile::<T, A>::DEPTH as usize);
    let k = k(work.first_step)..k(work.first_step + work.steps);
    let (mut in_a, mut in_b) = (args.a.start(work.origins[0], k.clone()), args.b.start(work.origins[1], k));
    let mut start_filling = |stage| {
        let (a, b) = tiles(stage);
        let (a, b) = (args.a.fill(&mut in_a, a, rows, threads), args.b.fill(&mut in_b, b, COLUMNS, threads));
        move |part| {
            a(part);
            b(part);
        }
    };

    for stage in 0..thread::opaque(STAGES - 1) {
        (0..PARTS).for_each(start_filling(stage));
        async_copy::commit();
    }
    let (mut sums, mut held) = ([Plain::ZEROED; P], Plain::ZEROED);
    let (mut stage, mut spent) = (0, STAGES - 1);
    for _ in 0..work.steps {
        async_copy::wait::<{ STAGES - 2 }>();
        thread::sync_threads();
        let (a, b) = tiles(stage);
        T::accumulate(&mut sums, &mut held, a.skip(top), b.skip(left), start_filling(spent));
        async_copy::commit();
        (stage, spent) = (if stage + 1 == STAGES { 0 } else { stage + 1 }, stage);
    }
    T::flush(&mut sums, &held);

    // The stages' memory now serves for staging.
    async_copy::wait::<0>();
    thread::sync_threads();
    let staging = Staging::new(stages.at::<T::Real>(0).offset(warp * Staging::<T::Real>::LEN));
    let corner =
        |patch| [work.corner[0] + (top + patch * PATCH_ROWS) as usize, work.corner[1] + left as usize];
    let stage = |patch| T::stage::<P, A, B>(&sums, patch, staging);
    staged::finish::<T, E, 2, 8>(&args.epilogue, work.result, P as u32, staging, corner, stage);
}
