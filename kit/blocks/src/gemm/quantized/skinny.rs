//! For a few rows, whose time is that of reading the weight once.
//!
//! A block has some *strips*, each a cell wide, and keeps their part of `A` in shared memory. Unpacking leaves few instructions
//! to spare, so a warp has stages of its own. The strips' cells are counted through, and each warp takes an equal run of them:
//!
//! ```text
//! strip   |      0       |      1       |      2       |
//! warp    |    0     |    1     |    2     |     3     |
//! slot    |    0     | 1 |  2   |   3   |4 |     5     |      the warp and the strip, added
//! ```

use super::cells::PIECE_BYTES;
use super::{CELL_DEPTH, CELL_LINES, Cells, Code, Format, PANEL_CELLS};
use crate::block::in_turns;
use crate::element::{Float, PACK_BYTES};
use crate::gemm::epilogue::staged::{Run, Scale, finish_groups};
use crate::gemm::groups::MaybeGrouped;
use crate::gemm::portable::Dense;
use crate::gemm::{Epilogue, Schedule, Work, epilogue, gated};
use warpsmith_simt::compact::Each;
use warpsmith_simt::mma::{self, Factor};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Arch, Bounds, Global, Shared, async_copy, thread};

/// Those of a block.
pub const MOST_WARPS: u32 = 16;
/// Those of a warp. More are slower.
const STAGES: u32 = 3;
const PACK: u32 = PACK_BYTES as u32;
/// The packs of a row of `A` that go with a cell.
const PACKS_A_CELL: u32 = 2 * CELL_DEPTH / PACK;

/// The launch bounds, for tiles of so many `rows`.
pub const fn bounds(rows: u32) -> Bounds {
    Bounds {
        waits_itself: true,
        ..Bounds::new(Arch::Sm80, MOST_WARPS * WARP_SIZE, if rows <= 8 { 2 } else { 1 })
    }
}

/// How a block divides its work, and its shared memory.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(8))]
pub struct Division {
    /// Up to [`MOST_WARPS`].
    pub warps: u32,
    /// The most rows that a tile has.
    pub rows: u32,
    /// Those across a tile's result.
    pub strips: u32,
    /// The first so many tiles have that many strips, and the others one less.
    pub wide_tiles: u32,
    /// The most cells that a strip has.
    pub cells: u32,
    /// Whether each strip is followed by that of its [gate](mod@gated). The epilogue then only scales, by 1.
    pub is_gated: bool,
}

impl Division {
    /// So many `strips` of the result, and their gates.
    pub const fn with_gates(self, strips: u32) -> u32 {
        strips << self.is_gated as u32
    }

    /// Shared memory for a block: each warp's stages, the rows of `A`, and the slots.
    pub fn shared_bytes(self, format: Format) -> u32 {
        self.slot(format, self.warps + self.with_gates(self.strips) - 1)
    }

    fn stages(self, format: Format, warp: u32) -> u32 {
        warp * STAGES * format.bytes()
    }

    /// One pack more puts eight rows in different banks.
    fn row(self, format: Format, row: u32) -> u32 {
        self.stages(format, self.warps) + row * (PACKS_A_CELL * self.cells + 1) * PACK
    }

    fn slot(self, format: Format, slot: u32) -> u32 {
        self.row(format, self.rows) + slot * self.rows * CELL_LINES * size_of::<f32>() as u32
    }
}

/// The kernel's arguments.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// The first factor, which is contiguous along k.
    pub a: Dense,
    /// The weight.
    pub b: Cells,
    /// If it is gated, the first cell of the gate, which is like the weight.
    pub gate: Global<u8>,
    /// The length of the sums.
    pub k: u32,
    /// The block's parts.
    pub division: Division,
    /// A piece for each block, whose steps are cells.
    pub schedule: MaybeGrouped,
    /// What becomes of the sums.
    pub epilogue: epilogue::Args,
}

/// A block's work.
struct Piece<'a> {
    args: &'a Args,
    b: Cells,
    work: Work,
    /// The rows and the columns that exist.
    size: [u32; 2],
    /// The cells of each warp's run.
    run: u32,
}

/// A place in a warp's run.
#[derive(Clone, Copy)]
struct Cursor {
    strip: u32,
    cell: u32,
    /// The cells from there to the end.
    left: i32,
}

/// The body of a kernel for weights of this `code`, and tiles of `R` octets of rows.
pub fn product<T: Factor + Float<Real = f32>, E: Epilogue, const R: usize>(args: &Args, code: Code) {
    let (division, b) = (args.division, args.b.of(code));
    let starts_early = b.is_ready && !args.schedule.reads_memory();
    thread::start_next_kernel_if(starts_early);
    if !starts_early {
        thread::wait_for_previous_kernel();
    }
    if thread::block_idx_x() >= args.schedule.count() {
        return;
    }
    let mut work = args.schedule.work(thread::block_idx_x(), [8 * R as u32, 1]);
    let tile = work.corner[1] as u32;
    let strips = division.strips - u32::from(tile >= division.wide_tiles);
    work.corner[1] =
        (tile * (division.strips - 1) + tile.min(division.wide_tiles)) as usize * CELL_LINES as usize;
    let size = [
        (work.rows_end.min(args.epilogue.size[0]) - work.corner[0]).min(8 * R) as u32,
        (args.epilogue.size[1] - work.corner[1]).min((strips * CELL_LINES) as usize) as u32,
    ];
    let cells = division.with_gates(strips) * work.steps;
    let piece = Piece { args, b, work, size, run: cells.div_ceil(division.warps.max(1)) };
    // After a shuffle, ptxas keeps the stages' addresses in uniform registers.
    let warp = warp::shuffle(thread::thread_idx_x() / WARP_SIZE, 0);
    let (first, steps) = (warp * piece.run, work.steps.max(1));
    let mut own = Cursor {
        strip: first / steps,
        cell: first % steps,
        left: (cells as i32 - first as i32).min(piece.run as i32),
    };

    let (ring, cell_bytes) = (Shared::<u8>::base().offset(division.stages(b.format, warp)), b.format.bytes());
    let (mut copy_next, last) = (piece.copies(own), (STAGES - 1) * cell_bytes);
    (0..thread::opaque(STAGES - 1)).for_each(|stage| copy_next(ring.offset(stage * cell_bytes)));
    if starts_early {
        thread::wait_for_previous_kernel();
    }
    piece.load_rows::<T>();
    thread::sync_threads();

    let (lane, mut stage, mut spent) = (warp::lane_id_x(), 0, last);
    while own.left > 0 {
        let (mut sums, end) = ([[0.0; 4]; R], work.steps.min(own.cell + own.left as u32));
        for cell in own.cell..end {
            async_copy::wait::<{ STAGES - 2 }>();
            warp::sync_warp();
            copy_next(ring.offset(spent));
            // The last row stands in for those that are missing.
            let row = |octet: usize| {
                piece
                    .row((8 * octet as u32 + lane % 8).min(size[0] - 1))
                    .offset(cell * PACKS_A_CELL + lane / 8)
            };
            add_cell::<T, R>(&mut sums, b.format, ring.offset(stage), row);
            (stage, spent) = (if stage == last { 0 } else { stage + cell_bytes }, stage);
        }
        piece.keep(warp + own.strip, sums);
        own = Cursor { strip: own.strip + 1, cell: 0, left: own.left - (end - own.cell) as i32 };
    }
    thread::sync_threads();
    piece.finish::<T, E>();
}

impl Piece<'_> {
    fn row(&self, row: u32) -> Shared<[u32; 4]> {
        Shared::<u8>::base().offset(self.args.division.row(self.b.format, row)).cast()
    }

    fn sum(&self, slot: u32, row: u32, line: u32) -> Shared<f32> {
        Shared::<u8>::base()
            .offset(self.args.division.slot(self.b.format, slot))
            .cast()
            .offset(row * CELL_LINES + line)
    }

    /// This lane's first pack of a cell.
    fn source(&self, Cursor { strip, cell, .. }: Cursor) -> Global<u8> {
        let (Self { args, b, work, .. }, gated) = (self, u32::from(self.args.division.is_gated));
        let down = (work.corner[1] / CELL_LINES as usize) as u32 + (strip >> gated);
        let offset = b.offset(work.origins[1].batch[1], down, work.first_step + cell);
        (if strip & gated == 0 { b.start } else { args.gate })
            .offset(offset + (warp::lane_id_x() * PACK) as usize)
            .settled()
    }

    /// Each call starts copying a cell into a stage, from the `next` one on, as a group of its own.
    fn copies(&self, mut next: Cursor) -> impl FnMut(Shared<u8>) {
        let (mut from, format, own) = (self.source(next), self.b.format, warp::lane_id_x() * PACK);
        move |stage| {
            for piece in 0..format.code.pieces() + 1 {
                let (byte, is_whole) = (piece * PIECE_BYTES, piece < format.code.pieces());
                let is_needed = (next.left > 0) & (is_whole || byte + own < format.bytes());
                async_copy::copy_if(
                    is_needed,
                    stage.offset(byte + own).cast(),
                    from.offset(byte as usize).cast(),
                    PACK,
                );
            }
            async_copy::commit();
            (from, next.cell, next.left) =
                (from.offset((PANEL_CELLS * format.bytes()) as usize), next.cell + 1, next.left - 1);
            if next.cell == self.work.steps {
                next = Cursor { strip: thread::opaque(next.strip + 1), cell: 0, ..next };
                from = self.source(next);
            }
        }
    }

    /// Loads this thread's share of `A`.
    fn load_rows<T: Factor>(&self) {
        let Self { args: Args { a, k, .. }, work, .. } = self;
        in_turns(0..PACKS_A_CELL * work.steps, |pack| {
            let first = work.first_step * CELL_DEPTH + pack * (PACK / 2);
            let valid_bytes = 2 * k.saturating_sub(first).min(PACK / 2);
            let mut from = a.start.cast::<T>().offset(work.corner[0] * a.strides[2] + first as usize);
            for row in 0..self.size[0] {
                async_copy::copy::<[u32; 4]>(self.row(row).offset(pack), from.cast(), valid_bytes);
                from = from.offset(a.strides[2]);
            }
        });
        async_copy::commit();
        async_copy::wait::<0>();
    }

    /// Stores a warp's `sums` in a `slot`, by row and line.
    fn keep<const R: usize>(&self, slot: u32, sums: [[f32; 4]; R]) {
        let lane = thread::opaque(warp::lane_id_x());
        for i in 0..2 * R {
            let (row, sums) = ((i / 2 * 8 + i % 2) as u32 + lane % 4 * 2, sums[i / 2]);
            if row < self.size[0] {
                self.sum(slot, row, lane / 4 * 2).cast().store([sums[i % 2], sums[i % 2 + 2]]);
            }
        }
    }

    /// Adds up each strip's slots, and finishes the sums.
    fn finish<T: Float<Real = f32>, E: Epilogue>(&self) {
        let Self { args: Args { division, epilogue, .. }, work, size: [rows, columns], run, .. } = *self;
        in_turns(0..rows * columns, |index| {
            let (row, column) = (index / columns.max(1), index % columns.max(1));
            let sum = |strip: u32| {
                let (mut warp, mut sum) = (strip * work.steps / run.max(1), 0.0);
                while warp * run < (strip + 1) * work.steps {
                    sum += self.sum(warp + strip, row, column % CELL_LINES).load();
                    warp += 1;
                }
                sum
            };
            let [outer, inner] = work.result.each(|index| index as usize);
            let first = [outer, inner, work.corner[0] + row as usize, work.corner[1] + column as usize];
            let (run, strip) = (Run { first, step: 0, count: 1 }, division.with_gates(column / CELL_LINES));
            let value = sum(strip);
            if division.is_gated {
                let [gate] = gated::activated(epilogue, [sum(strip + 1)]);
                finish_groups::<T, Scale, 1, 1, 1>(epilogue, run, |_| [value * gate]);
            } else {
                finish_groups::<T, E, 1, 1, 1>(epilogue, run, |_| [value]);
            }
        });
    }
}

/// Adds the product of a `cell` and each octet of `A`, of which this lane names a `row` as `ldmatrix` takes it.
fn add_cell<T: Factor + Float<Real = f32>, const R: usize>(
    sums: &mut [[f32; 4]; R],
    format: Format,
    cell: Shared<u8>,
    row: impl Fn(usize) -> Shared<[u32; 4]>,
) {
    for index in 0..2 {
        let half =
            format.load::<T>(index, |at| cell.offset(at).cast().load(), |at| cell.offset(at).cast().load());
        for quarter in 0..2 {
            let weights = [half.unpack::<T>(2 * quarter), half.unpack::<T>(2 * quarter + 1)];
            for (octet, sums) in sums.iter_mut().enumerate() {
                let rows = mma::load_matrices::<false>(row(octet).offset(8 * index + 4 * quarter as u32));
                (0..2).for_each(|slice| mma::multiply::<T>(sums, weights[slice], rows.as_chunks().0[slice]));
            }
        }
    }
}
