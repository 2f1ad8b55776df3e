//! On Hopper, in a [warp-specialized block](crate::tile::specialized). Each consumer warp has a cell in each step, and all
//! of the tile's rows. A stage has two tiles of `A`, one after the other along k, and then a panel.

use super::{CELL_DEPTH, CELL_LINES, Cells, Code, Format, PANEL_CELLS};
use crate::element::Float;
use crate::gemm::epilogue::Scale;
use crate::gemm::epilogue::staged::{Run, finish_groups};
use crate::gemm::groups::MaybeGrouped;
use crate::gemm::{Epilogue, Work, epilogue, hopper};
use crate::tile::specialized::{Block, CONSUMER_WARPS};
use crate::tile::{ROW_BYTES, Release, Ring, Stage, Stages, Tile, with_nth};
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::mma::Factor;
use warpsmith_simt::tma::{self, TensorMap};
use warpsmith_simt::{thread, warp, wgmma};

/// The columns of a tile.
pub const COLUMNS: u32 = PANEL_CELLS * CELL_LINES;

/// A kernel's code, and the rows of its tiles: a multiple of 32 up to 192 or, for 4 bits, 256.
pub type Variant = (Code, u32);

/// The kernel's arguments.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// Of `A`.
    pub maps: [TensorMap; 1],
    /// The rows of its tile: no more than the kernel's.
    pub loaded_rows: u32,
    /// The weight.
    pub b: Cells,
    /// Its steps are cells.
    pub schedule: MaybeGrouped,
    /// What becomes of the sums.
    pub epilogue: epilogue::Args,
}

/// The body of a kernel whose lanes have `N` sums, for half as many as its tiles have rows.
pub fn product<T: Factor + Float<Real = f32>, E: Epilogue, const N: usize>(args: &Args, code: Code) {
    let (maps, rows) = (tma::in_arguments(&args.maps), 2 * N as u32);
    let (b, tile_bytes) = (args.b.of(code), rows * ROW_BYTES);
    let stages = Stages {
        bytes: 2 * tile_bytes + PANEL_CELLS * Format::largest(code).bytes(),
        most: Ring::MOST_STAGES,
        producers: 2,
        readers: CONSUMER_WARPS,
        release: Release::ByLane,
    };
    let mut sums = [0.0; N];
    Block::new([stages], 0).with_producer_registers(40).run_early(
        maps,
        || hopper::share(&args.schedule, [rows, COLUMNS]),
        |factor, [ring], work| match factor {
            0 => load_rows(&maps[0], args.loaded_rows, tile_bytes, ring, &work),
            _ => load_cells(&b, 2 * tile_bytes, ring, &work),
        },
        |consumer, work| {
            let cell = 2 * tile_bytes + consumer.warp * b.format.bytes();
            multiply::<T, N>(&mut sums, &mut consumer.rings[0], b.format, cell, work.steps);
            finish::<T, E, N>(&args.epilogue, &work, consumer.warp * CELL_LINES, &sums);
        },
    );
}

fn load_rows(map: &TensorMap, rows: u32, tile_bytes: u32, ring: &mut Ring, work: &Work) {
    thread::wait_for_previous_kernel();
    for step in work.first_step..work.first_step + work.steps {
        let (stage, filled) = ring.fill_part(2 * rows * ROW_BYTES);
        for half in 0..2 {
            let at = [step * CELL_DEPTH + half * CELL_DEPTH / 2, work.corner[0] as u32, 0, 0];
            map.load(at, stage.offset(half * tile_bytes), filled, None);
        }
    }
}

fn load_cells(b: &Cells, first_byte: u32, ring: &mut Ring, work: &Work) {
    if !b.is_ready {
        thread::wait_for_previous_kernel();
    }
    let (down, bytes) = (work.corner[1] as u32 / CELL_LINES, PANEL_CELLS * b.format.bytes());
    let mut panel = b.start.offset(b.offset(work.origins[1].batch[1], down, work.first_step));
    for _ in 0..work.steps {
        let (stage, filled) = ring.fill_part(bytes);
        tma::load_bytes(panel, stage.offset(first_byte), bytes, filled);
        panel = panel.offset(bytes as usize);
    }
}

/// Half a cell is unpacked while the tensor cores work on the half before it. `cell` is this warp's byte in a stage.
fn multiply<T: Factor + Float<Real = f32>, const N: usize>(
    sums: &mut [f32; N],
    ring: &mut Ring,
    format: Format,
    cell: u32,
    steps: u32,
) {
    let load = |stage: Stage, index: u32| {
        let at = |byte: u32| stage.buffer().offset(cell + byte);
        format.load::<T>(index, |byte| at(byte).cast().load(), |byte| at(byte).cast().load())
    };
    let mut last = ring.upcoming();
    ring.look_ahead();
    let mut half = load(last, 0);
    for step in 0..steps {
        let stage = ring.take();
        for index in 0..2 {
            let a = Tile::<T, false>::new(stage.buffer().cast()).skip(index * 2 * N as u32);
            let mut weights: [_; 4] = from_fn(|slice| half.unpack::<T>(slice));
            wgmma::pin(weights.as_flattened_mut());
            // A warp stalls while it issues products from registers, and these loads are done by then.
            if index == 0 {
                half = load(stage, 1);
            } else if step + 1 < steps {
                ring.look_ahead();
                half = load(ring.upcoming(), 0);
            }
            wgmma::begin();
            for (slice, &weights) in (0..).zip(&weights) {
                let accumulate = step > 0 || index > 0 || slice > 0;
                wgmma::multiply_held::<T, false>(sums, weights, a.descriptor([0, 16 * slice]), accumulate);
            }
            wgmma::commit();
            wgmma::wait::<1>();
            if index == 0 && step > 0 {
                ring.release(last);
            }
        }
        last = stage;
    }
    wgmma::finish(sums);
    ring.release(last);
}

/// The sums are transposed: a lane has two neighbouring columns, from the `left` of the tile on, and two rows in eight.
fn finish<T: Float<Real = f32>, E: Epilogue, const N: usize>(
    args: &epilogue::Args,
    work: &Work,
    left: u32,
    sums: &[f32; N],
) {
    let (lane, end) = (thread::opaque(warp::lane_id_x()), work.rows_end.min(args.size[0]));
    let run = |down: u32, across: u32| {
        let row = work.corner[0] + (lane % 4 * 2 + down) as usize;
        let column = work.corner[1] + (left + lane / 4 * 2 + across) as usize;
        let count = if column < args.size[1] { (end.saturating_sub(row) as u32).div_ceil(8) } else { 0 };
        Run { first: [work.result[0] as usize, work.result[1] as usize, row, column], step: 8, count }
    };
    let (parts, mut part) = (sums.as_chunks::<16>().0, [0.0; 16]);
    // Unrolled, a formula would take long to compile.
    for index in 0..thread::opaque(parts.len() as u32) {
        with_nth(parts, index, |nth| part = *nth);
        let pair = |octet: usize, down: u32| match down {
            0 => [part[4 * octet], part[4 * octet + 2]],
            _ => [part[4 * octet + 1], part[4 * octet + 3]],
        };
        if args.packed && E::only_scales(args) {
            (0..2).for_each(|down| {
                finish_groups::<T, Scale, 2, 4, 8>(args, run(32 * index + down, 0), |octet| pair(octet, down))
            });
        } else if args.packed {
            for down in 0..thread::opaque(2) {
                finish_groups::<T, E, 2, 4, 8>(args, run(32 * index + down, 0), |octet| pair(octet, down));
            }
        } else {
            for turn in 0..thread::opaque(4) {
                let one = |[a, b]: [f32; 2]| [if turn < 2 { a } else { b }];
                let run = run(32 * index + turn % 2, turn / 2);
                finish_groups::<T, E, 1, 4, 4>(args, run, |octet| one(pair(octet, turn % 2)));
            }
        }
    }
}
