//! For a few rows, whose time is that of reading the weight once.
//!
//! Each of a block's eight warps has one cell in each step. They divide k among as many of them as it takes to give every
//! multiprocessor some blocks, and the tile's columns among the rest. Unpacking leaves few instructions to spare, so a warp
//! has stages of its own, and meets the others only where they all load a window of `A`. Mostly that is all of it.

use super::cells::PIECE_BYTES;
use super::{CELL_DEPTH, CELL_LINES, Cells, Code, Format, PANEL_CELLS};
use crate::block::in_turns;
use crate::element::{Float, PACK_BYTES};
use crate::gemm::epilogue::staged::{Run, Scale, finish_groups};
use crate::gemm::groups::MaybeGrouped;
use crate::gemm::portable::Dense;
use crate::gemm::{Epilogue, Schedule, Work, epilogue, gated};
use warpsmith_simt::mma::{self, Factor};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Arch, Bounds, Global, Shared, async_copy, thread};

const WARPS: u32 = PANEL_CELLS;
/// Those of a block.
pub const THREADS: u32 = WARPS * WARP_SIZE;
const PACK: u32 = PACK_BYTES as u32;
/// The packs of a row of `A` that go with a cell.
const PACKS_A_CELL: u32 = 2 * CELL_DEPTH / PACK;

/// The launch bounds, for tiles of so many `rows`.
pub const fn bounds(rows: u32) -> Bounds {
    Bounds {
        waits_itself: true,
        ..Bounds::new(
            Arch::Sm80,
            THREADS,
            match rows {
                ..=8 => 4,
                9..=16 => 3,
                _ => 2,
            },
        )
    }
}

const fn stages(code: Code) -> u32 {
    if code.bits() == 4 { 6 } else { 4 }
}

/// How a block divides its work, and its shared memory.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(8))]
pub struct Division {
    /// The log2 of the warps that share k: up to 3, or 2 if it is gated.
    pub slices_log2: u32,
    /// The most rows that a tile has.
    pub rows: u32,
    /// The log2 of the steps in a window.
    pub window_log2: u32,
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

    /// Shared memory for a block: each warp's stages, and then the window. It serves the sums afterwards.
    pub fn shared_bytes(self, b: &Cells) -> u32 {
        let sums = WARPS * self.rows * CELL_LINES * size_of::<f32>() as u32;
        sums.max(WARPS * self.bytes_a_warp(b) + self.rows * self.row_pitch(b))
    }

    fn bytes_a_warp(self, b: &Cells) -> u32 {
        stages(b.format.code).min(self.steps(b.along)) * b.format.bytes()
    }

    /// One pack more puts eight rows in different banks.
    fn row_pitch(self, b: &Cells) -> u32 {
        (PACKS_A_CELL * b.along.min(1 << self.window_log2 << self.slices_log2) + 1) * PACK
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
    // After a shuffle, ptxas keeps the stages' addresses in uniform registers.
    let (warp, lane) = (warp::shuffle(thread::thread_idx_x() / WARP_SIZE, 0), warp::lane_id_x());
    let (part, slice) = (warp >> division.slices_log2, warp & ((1 << division.slices_log2) - 1));
    let (parts, steps) = (division.columns() / CELL_LINES, division.steps(b.along.saturating_sub(slice)));
    let (ring, cell_bytes) =
        (Shared::<u8>::base().offset(warp * division.bytes_a_warp(&b)), b.format.bytes());

    let down = work.origins[1].line as u32 / CELL_LINES + (part & (parts - 1));
    let own = b.offset(work.origins[1].batch[1], down, slice) + (lane * PACK) as usize;
    let (mut from, mut left) =
        ((if part < parts { b.start } else { args.gate }).offset(own).settled(), steps as i32);
    let mut copy_next = |stage: Shared<u8>| {
        for piece in 0..code.pieces() + 1 {
            let (byte, is_whole) = (piece * PIECE_BYTES, piece < code.pieces());
            let is_needed = (left > 0) & (is_whole || byte + lane * PACK < cell_bytes);
            async_copy::copy_if(
                is_needed,
                stage.offset(byte + lane * PACK).cast(),
                from.offset(byte as usize).cast(),
                PACK,
            );
        }
        async_copy::commit();
        (from, left) = (from.offset(((PANEL_CELLS * cell_bytes) << division.slices_log2) as usize), left - 1);
    };
    (0..stages(code) - 1).for_each(|stage| copy_next(ring.offset(stage * cell_bytes)));
    if starts_early {
        thread::wait_for_previous_kernel();
    }

    let (window, pitch) =
        (Shared::<u8>::base().offset(WARPS * division.bytes_a_warp(&b)), division.row_pitch(&b));
    let (mut sums, mut stage, last) = ([[0.0; 4]; R], 0, (stages(code) - 1) * cell_bytes);
    let (mut step, mut spent, mut window_start) = (0, last, 0);
    while window_start < division.steps(b.along) {
        thread::sync_threads();
        load_window::<T>(args, work.corner[0], rows, window_start, window, pitch);
        thread::sync_threads();
        window_start += 1 << division.window_log2;
        let mut a = window.offset(slice * PACKS_A_CELL * PACK);
        while step < steps.min(window_start) {
            if code.bits() == 4 {
                async_copy::wait::<{ stages(Code::Int4) - 2 }>()
            } else {
                async_copy::wait::<{ stages(Code::Int8) - 2 }>()
            }
            warp::sync_warp();
            copy_next(ring.offset(spent));
            // The last row stands in for those that are missing.
            let row = |octet: usize| {
                a.offset((8 * octet as u32 + lane % 8).min(rows - 1) * pitch + lane / 8 * PACK)
            };
            add_cell::<T, R>(&mut sums, b.format, ring.offset(stage), row);
            (step, a) = (step + 1, a.offset((PACKS_A_CELL * PACK) << division.slices_log2));
            (stage, spent) = (if stage == last { 0 } else { stage + cell_bytes }, stage);
        }
    }
    finish::<T, E, R>(args, &work, rows, sums);
}

/// Loads this thread's share of the window that starts at a `step`, for so many `rows` of `A` from the `top` one on.
fn load_window<T: Factor>(args: &Args, top: usize, rows: u32, step: u32, window: Shared<u8>, pitch: u32) {
    let Division { slices_log2, window_log2, .. } = args.division;
    let (first, stride) = (step << slices_log2, args.a.strides[2]);
    in_turns(0..PACKS_A_CELL * (args.b.along - first).min(1 << slices_log2 << window_log2), |pack| {
        let k = first * CELL_DEPTH + pack * (PACK / 2);
        let valid_bytes = 2 * args.k.saturating_sub(k).min(PACK / 2);
        let (mut to, mut from) =
            (window.offset(pack * PACK), args.a.start.cast::<T>().offset(top * stride + k as usize));
        for _ in 0..rows {
            async_copy::copy::<[u32; 4]>(to.cast(), from.cast(), valid_bytes);
            (to, from) = (to.offset(pitch), from.offset(stride));
        }
    });
    async_copy::commit();
    async_copy::wait::<0>();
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
