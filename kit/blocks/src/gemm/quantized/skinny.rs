//! For a few rows, whose time is that of reading the weight once.
//!
//! Each of a block's eight warps has one cell in each step. They divide k among as many of them as it takes to give every
//! multiprocessor some blocks, and the tile's columns among the rest. A stage has their cells, and then the rows of `A`.

use super::cells::PIECE_BYTES;
use super::{CELL_DEPTH, CELL_LINES, Cells, Code, Format};
use crate::block::in_turns;
use crate::element::{Float, PACK_BYTES};
use crate::gemm::epilogue::staged::{Run, Scale, finish_groups};
use crate::gemm::groups::MaybeGrouped;
use crate::gemm::portable::Dense;
use crate::gemm::{Epilogue, Schedule, Work, epilogue, gated};
use warpsmith_simt::mma::{self, Factor};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Arch, Bounds, Global, Shared, async_copy, thread};

const WARPS: u32 = 8;
/// Those of a block.
pub const THREADS: u32 = WARPS * WARP_SIZE;
/// The numbers of stages that a block can have.
pub const STAGES: [u32; 4] = [2, 3, 5, 9];
const PACK: u32 = PACK_BYTES as u32;
/// The packs of a row of `A` that go with a cell.
const PACKS_A_CELL: u32 = 2 * CELL_DEPTH / PACK;

/// The launch bounds, for tiles of so many `rows`.
pub const fn bounds(rows: u32) -> Bounds {
    Bounds { waits_itself: true, ..Bounds::new(Arch::Sm80, THREADS, if rows > 16 { 2 } else { 3 }) }
}

/// How a block divides its work, and its shared memory.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(8))]
pub struct Division {
    /// The log2 of the warps that share k: up to 3, or 2 if it is gated.
    pub slices_log2: u32,
    /// The most rows that a tile has.
    pub rows: u32,
    /// One of [`STAGES`].
    pub stages: u32,
    /// Whether half of the warps have [gates](mod@gated). The epilogue then only scales, by 1.
    pub is_gated: bool,
}

impl Division {
    /// Those of a tile's result.
    pub const fn columns(self) -> u32 {
        (CELL_LINES * WARPS) >> self.slices_log2 >> self.is_gated as u32
    }

    /// The steps that a row of so many `cells` takes.
    pub const fn steps(self, cells: u32) -> u32 {
        (cells + (1 << self.slices_log2) - 1) >> self.slices_log2
    }

    /// Shared memory for a block with `steps`. It serves the sums afterwards.
    pub fn shared_bytes(self, format: Format, steps: u32) -> u32 {
        let sums = WARPS * self.rows * CELL_LINES * size_of::<f32>() as u32;
        sums.max(self.stages.min(steps) * self.stage_bytes(format))
    }

    /// One pack more puts eight rows in different banks.
    fn row_pitch(self) -> u32 {
        ((PACKS_A_CELL << self.slices_log2) + 1) * PACK
    }

    fn stage_bytes(self, format: Format) -> u32 {
        (WARPS * format.bytes() + self.rows * self.row_pitch()).next_multiple_of(async_copy::LINE_BYTES)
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
    /// If it is gated, the first cell of the gate, which is otherwise like the weight.
    pub gate: Global<u8>,
    /// The length of the sums.
    pub k: u32,
    /// The block's parts.
    pub division: Division,
    /// A piece for each block, with k whole.
    pub schedule: MaybeGrouped,
    /// What becomes of the sums.
    pub epilogue: epilogue::Args,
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
    let work = args.schedule.work(thread::block_idx_x(), [8 * R as u32, division.columns()]);
    let rows = (work.rows_end.min(args.epilogue.size[0]) - work.corner[0]).min(8 * R) as u32;
    let (warp, lane, slices) =
        (thread::thread_idx_x() / WARP_SIZE, warp::lane_id_x(), 1 << division.slices_log2);
    let (part, slice, parts) =
        (warp >> division.slices_log2, warp & (slices - 1), division.columns() / CELL_LINES);
    let (steps, cell_bytes) = (division.steps(b.along), b.format.bytes());
    let stage_at = |stage: u32| Shared::<u8>::base().offset(stage * division.stage_bytes(b.format));

    let down = work.origins[1].line as u32 / CELL_LINES + (part & (parts - 1));
    let own = b.offset(work.origins[1].batch[1], down, slice) + (lane * PACK) as usize;
    let cells = (if part < parts { b.start } else { args.gate }).offset(own).settled();
    let copy_cell = |step: u32, stage: u32| {
        let from = cells.offset(step as usize * (cell_bytes * slices) as usize);
        let (to, exists) =
            (stage_at(stage).offset(warp * cell_bytes + lane * PACK), step * slices + slice < b.along);
        for piece in 0..code.pieces() + 1 {
            let (byte, is_whole) = (piece * PIECE_BYTES, piece < code.pieces());
            let is_needed = exists & (is_whole || byte + lane * PACK < cell_bytes);
            async_copy::copy_if(is_needed, to.offset(byte).cast(), from.offset(byte as usize).cast(), PACK);
        }
    };
    let copy_rows = |step: u32, stage: u32| {
        let to = stage_at(stage).offset(WARPS * cell_bytes);
        copy_rows::<T>(args, work.corner[0], if step < steps { rows } else { 0 }, step, to);
        async_copy::commit();
    };
    if starts_early {
        (0..division.stages - 1).for_each(|step| copy_cell(thread::opaque(step), step));
        thread::wait_for_previous_kernel();
    }
    for step in 0..division.stages - 1 {
        if !starts_early {
            copy_cell(thread::opaque(step), step);
        }
        copy_rows(step, step);
    }

    let (mut sums, mut stage, mut spent) = ([[0.0; 4]; R], 0, division.stages - 1);
    for step in 0..steps {
        // A `match` would be a jump through a table in each step.
        async_copy::wait::<7>();
        (division.stages <= 5).then(async_copy::wait::<3>);
        (division.stages <= 3).then(async_copy::wait::<1>);
        (division.stages <= 2).then(async_copy::wait::<0>);
        thread::sync_threads();
        copy_cell(step + division.stages - 1, spent);
        copy_rows(step + division.stages - 1, spent);
        if step * slices + slice < b.along {
            let a = stage_at(stage).offset(WARPS * cell_bytes + (slice * PACKS_A_CELL + lane / 8) * PACK);
            // The last row stands in for those that are missing.
            let row =
                |octet: usize| a.offset((8 * octet as u32 + lane % 8).min(rows - 1) * division.row_pitch());
            add_cell::<T, R>(&mut sums, b.format, stage_at(stage).offset(warp * cell_bytes), row);
        }
        (stage, spent) = (if stage + 1 == division.stages { 0 } else { stage + 1 }, stage);
    }
    finish::<T, E, R>(args, &work, rows, sums);
}

/// Starts copying a `step` of so many `rows` of `A`, from the `top` one on.
fn copy_rows<T: Factor>(args: &Args, top: usize, rows: u32, step: u32, to: Shared<u8>) {
    let (division, stride) = (args.division, args.a.strides[2]);
    let packs_log2 = PACKS_A_CELL.ilog2() + division.slices_log2;
    let (mut row, pack) =
        (thread::thread_idx_x() >> packs_log2, thread::thread_idx_x() & ((1 << packs_log2) - 1));
    let k = ((step << packs_log2) + pack) * (PACK / 2);
    let valid_bytes = 2 * args.k.saturating_sub(k).min(PACK / 2);
    while row < rows {
        let from = args.a.start.cast::<T>().offset((top + row as usize) * stride + k as usize);
        let to = to.offset(row * division.row_pitch() + pack * PACK);
        async_copy::copy::<[u32; 4]>(to.cast(), from.cast(), valid_bytes);
        row += THREADS >> packs_log2;
    }
}

/// Adds the product of a `cell` and each octet of `A`, of which this lane names a `row` as `ldmatrix` takes it.
fn add_cell<T: Factor + Float<Real = f32>, const R: usize>(
    sums: &mut [[f32; 4]; R],
    format: Format,
    cell: Shared<u8>,
    row: impl Fn(usize) -> Shared<u8>,
) {
    for index in 0..2 {
        let half =
            format.load::<T>(index, |at| cell.offset(at).cast().load(), |at| cell.offset(at).cast().load());
        for quarter in 0..2 {
            let weights = [half.unpack::<T>(2 * quarter), half.unpack::<T>(2 * quarter + 1)];
            for (octet, sums) in sums.iter_mut().enumerate() {
                let rows =
                    mma::load_matrices::<false>(row(octet).cast().offset(8 * index + 4 * quarter as u32));
                (0..2).for_each(|slice| mma::multiply::<T>(sums, weights[slice], rows.as_chunks().0[slice]));
            }
        }
    }
}

/// Joins the warps' `sums` in the stages' memory, by warp, row and line, and finishes them.
fn finish<T: Float<Real = f32>, E: Epilogue, const R: usize>(
    args: &Args,
    work: &Work,
    rows: u32,
    sums: [[f32; 4]; R],
) {
    let (division, lane) = (args.division, warp::lane_id_x());
    let at = |warp: u32, row: u32, line: u32| {
        Shared::<f32>::base().offset((warp * rows + row) * CELL_LINES + line)
    };
    thread::sync_threads();
    for i in 0..2 * R {
        let (row, sums) = ((i / 2 * 8 + i % 2) as u32 + lane % 4 * 2, sums[i / 2]);
        if row < rows {
            at(thread::thread_idx_x() / WARP_SIZE, row, lane / 4 * 2)
                .cast()
                .store([sums[i % 2], sums[i % 2 + 2]]);
        }
    }
    thread::sync_threads();
    let columns = division.columns();
    in_turns(0..rows * columns, |index| {
        let (row, column) = (index >> columns.trailing_zeros(), index & (columns - 1));
        let sum = |column: u32| {
            let first = (column / CELL_LINES) << division.slices_log2;
            let slices = first..first + (1 << division.slices_log2);
            slices.fold(0.0, |sum, warp| sum + at(warp, row, column % CELL_LINES).load())
        };
        let first = [0, 0, work.corner[0] + row as usize, work.corner[1] + column as usize];
        let run = Run { first, step: 0, count: u32::from(first[3] < args.epilogue.size[1]) };
        let value = sum(column);
        if division.is_gated {
            let [gate] = gated::activated(&args.epilogue, [sum(columns + column)]);
            finish_groups::<T, Scale, 1, 1, 1>(&args.epilogue, run, |_| [value * gate]);
        } else {
            finish_groups::<T, E, 1, 1, 1>(&args.epilogue, run, |_| [value]);
        }
    });
}
