//! Products of FP8 factors, each with a scale for all of it, for each line, or for blocks that are one step deep.
//!
//! Hopper's tensor cores keep only about 14 bits of an FP8 sum. So each step's product starts from 0, and is then added to
//! sums of f32, times its two scales.

use super::hopper::consumer::{MainLoop, Part};
use super::hopper::{self, Ending, Need};
use super::{Epilogue, Origin, Schedule, Tiled, Work, portable};
use crate::element::Float;
use crate::real::Real;
use crate::tile::warpgroup::start_product;
use crate::tile::{PATCH_COLUMNS, PATCH_ROWS, Patch, ROW_BYTES, Ring, Stage, Tile, TileCopy};
use core::ops::Range;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::float8::E4m3;
use warpsmith_simt::mbarrier::Mbarrier;
use warpsmith_simt::tma::TensorMap;
use warpsmith_simt::{Global, Shared, thread, warp, wgmma};

/// The lines of a block.
pub const BLOCK: u32 = 128;

/// The arguments on Hopper, where the scales of `B` do not vary both from line to line and along k.
pub type HopperArgs<S = Tiled> = hopper::Args<hopper::Dense, Scaled<hopper::Dense>, S>;
/// The arguments on any GPU.
pub type PortableArgs<S = Tiled> = portable::Args<portable::Dense, Scaled<portable::Dense>, S>;

/// The scales of one factor.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Scales {
    /// The first.
    pub start: Global<f32>,
    /// Scales between neighbours along the second batch axis, the lines or their blocks, and the steps.
    pub strides: [usize; 3],
    /// Whether each line has its own, and not each [`BLOCK`] of them.
    pub by_lines: bool,
    /// It stands in for those past it.
    pub last_line: u32,
}

impl Scales {
    /// Those of the factor without its first `lines`, which are whole blocks.
    pub fn skip(self, lines: u32) -> Self {
        let start = self.at(Origin { batch: [0; 2], line: 0 }, lines, 0);
        Self { start, last_line: self.last_line - lines, ..self }
    }

    /// The scale at a `step` of the line that is so many `further` on than `origin`.
    pub(super) fn at(&self, origin: Origin, further: u32, step: u32) -> Global<f32> {
        let line = (origin.line as u32 + further).min(self.last_line);
        let index = [origin.batch[1], if self.by_lines { line } else { line / BLOCK }, step];
        self.start.offset((0..3).map(|axis| index[axis] as usize * self.strides[axis]).sum())
    }
}

/// The loader of `B`, and the scales of both factors.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Scaled<L>(pub L, pub [Scales; 2]);

impl<L: hopper::Loader<E4m3>> hopper::Loader<E4m3> for Scaled<L> {
    fn is_transposed(&self) -> bool {
        false
    }

    fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    fn lines(&self, need: Need) -> u32 {
        self.0.lines(need)
    }

    fn start(&self, maps: [&TensorMap; 2], need: Need) -> impl FnMut(u32, Shared<E4m3>, Mbarrier) {
        self.0.start(maps, need)
    }
}

impl portable::Loader<E4m3, false> for Scaled<portable::Dense> {
    type Cursor = TileCopy<E4m3, false>;

    fn start(&self, origin: Origin, k: Range<usize>) -> Self::Cursor {
        self.0.start(origin, k)
    }

    fn fill(
        &self,
        cursor: &mut Self::Cursor,
        tile: Tile<E4m3, false>,
        lines: u32,
        threads: u32,
    ) -> impl Fn(u32) + use<> {
        cursor.next_into(tile, lines, threads)
    }
}

/// The body of a Hopper kernel with results of `T`. In its `shape`, each warp has one row of patches.
pub fn hopper<T, E: Ending<T>>(args: &HopperArgs<impl Schedule>, shape: hopper::Shape) {
    hopper::product_by::<E4m3, T, E, _>(args, shape, &args.b.1);
}

/// A lane's place among the scales. It needs those of two rows and of up to two blocks, as do the others of its quad, so
/// each loads one of the four, two steps ahead.
struct Factors {
    next: [f32; 2],
    at: Global<f32>,
    stride: usize,
    steps_left: i32,
}

const SCALES_A_SECTOR: i32 = 8;

impl Factors {
    fn new([of_a, of_b]: &[Scales; 2], work: &Work, top: u32) -> Self {
        let lane = warp::lane_id_x();
        let (is_of_a, second) = (lane % 4 < 2, lane % 2);
        let row = of_a.at(work.origins[0], top + lane / 4 + 8 * second, work.first_step);
        let block = of_b.at(work.origins[1], BLOCK * second, work.first_step);
        let (at, stride) = if is_of_a { (row, of_a.strides[2]) } else { (block, of_b.strides[2]) };
        let steps_left = if is_of_a || !of_b.by_lines { work.steps as i32 } else { 0 };
        let mut factors = Self { next: [1.0; 2], at, stride, steps_left };
        (0..2).for_each(|_| factors.load());
        // Two steps hide a load from L2, but not one from memory.
        let mut step = SCALES_A_SECTOR;
        while step < steps_left * i32::from(stride == 1) {
            at.offset(step as usize).prefetch_if(true);
            step += SCALES_A_SECTOR;
        }
        factors
    }

    fn load(&mut self) {
        self.next = [self.next[1], self.at.load_if(self.steps_left > 0, 1.0)];
        (self.at, self.steps_left) = (self.at.offset(self.stride), self.steps_left - 1);
    }

    /// Those of the next step, for each block and row.
    fn take(&mut self) -> [[f32; 2]; 2] {
        let quad = warp::lane_id_x() / 4 * 4;
        let all: [_; 4] = from_fn(|i| warp::shuffle(self.next[0], quad + i as u32));
        self.load();
        [2, 3].each(|block| [0, 1].each(|row| all[row] * all[block]))
    }
}

/// The patches of a block.
const ACROSS: usize = (BLOCK / PATCH_COLUMNS) as usize;

impl MainLoop for [Scales; 2] {
    fn run<R>(&self, mut part: Part, meanwhile: impl FnOnce() -> R) -> R {
        let factors = Factors::new(self, part.work, part.top);
        part.sums.fill([0.0; _]);
        if part.sums.len() > ACROSS {
            one_at_a_time(&mut part, factors)
        } else {
            in_pairs(&mut part, factors)
        }
        if self[1].by_lines {
            scale_columns(part.sums, &self[1], part.work.origins[1]);
        }
        meanwhile()
    }
}

fn tile(stage: Stage, line: u32) -> Tile<E4m3, false> {
    Tile::new(stage.buffer().offset(line * ROW_BYTES).cast())
}

fn add_scaled(sums: &mut [Patch<f32>], product: &mut [Patch<f32>], of_patch: impl Fn(usize) -> [f32; 2]) {
    wgmma::pin(product.as_flattened_mut());
    for (patch, (sums, terms)) in sums.iter_mut().zip(&*product).enumerate() {
        *sums = from_fn(|i| terms[i].fma(of_patch(patch)[i / 2 % 2], sums[i]));
    }
    // Otherwise this could wait until the next product has started, which would then need registers of its own.
    wgmma::pin(sums.as_flattened_mut());
}

/// For tiles of two blocks, or of one and a half. There are registers for one product, of two patches or all three, and the
/// tensor cores have the other warpgroup's while that is scaled. Taking turns is slower, and so is `A` in registers.
fn one_at_a_time(Part { shape, sums, ring, work, first_line, .. }: &mut Part, mut factors: Factors) {
    let across = if sums.len() == 2 * ACROSS { ACROSS } else { sums.len() };
    let (mut product, count) = ([[0.0; _]; ACROSS + 1], sums.len() / across);
    let starts_within = count == 1 && !work.origins[1].line.is_multiple_of(BLOCK as usize);
    for _ in 0..work.steps {
        // After the wait, ptxas would put off their load.
        let ([first, second], stage) = (factors.take(), ring.wait());
        let of_patches = [first, if starts_within { second } else { first }, second, second];
        for index in 0..count {
            let (product, b) = (&mut product[..across], tile(stage, shape.rows + index as u32 * BLOCK));
            start_product(product, across, tile(stage, *first_line), b, false);
            wgmma::wait::<0>();
            if index + 1 == count {
                ring.release(stage);
            }
            add_scaled(&mut sums[index * across..][..across], product, |patch| {
                of_patches[index * across + patch]
            });
        }
    }
}

/// For tiles within a block. There are registers for two products, so the first is scaled during the second.
fn in_pairs(Part { shape, sums, ring, work, first_line, .. }: &mut Part, mut factors: Factors) {
    let (across, [mut first, mut second]) = (sums.len(), [[[0.0; _]; ACROSS]; 2]);
    let mut start = |ring: &mut Ring, product: &mut [Patch<f32>]| {
        let ([of_rows, _], stage) = (factors.take(), ring.wait());
        start_product(product, across, tile(stage, *first_line), tile(stage, shape.rows), false);
        (stage, of_rows)
    };
    let mut add = |ring: &Ring, product: &mut [Patch<f32>], (stage, of_rows)| {
        ring.release(stage);
        add_scaled(sums, product, |_| of_rows);
    };
    let (first, second) = (&mut first[..across], &mut second[..across]);
    for _ in 0..work.steps / 2 {
        let started = [start(ring, first), start(ring, second)];
        wgmma::wait::<1>();
        add(ring, first, started[0]);
        wgmma::wait::<0>();
        add(ring, second, started[1]);
    }
    if work.steps % 2 == 1 {
        let started = start(ring, first);
        wgmma::wait::<0>();
        add(ring, first, started);
    }
}

/// Multiplies each column of a row of patches by the scale of its line.
fn scale_columns(sums: &mut [Patch<f32>], scales: &Scales, origin: Origin) {
    let lane = thread::opaque(warp::lane_id_x());
    let pairs: [_; 4] = from_fn(|patch| match patch < sums.len() {
        true => [0, 1].each(|i| scales.at(origin, patch as u32 * PATCH_COLUMNS + 2 * lane + i, 0).load()),
        false => [0.0; 2],
    });
    for (patch, sums) in sums.iter_mut().enumerate() {
        for (matrix, sums) in (0..).zip(sums.as_chunks_mut::<4>().0) {
            let pair = warp::shuffle(pairs[patch], 4 * matrix + lane % 4);
            *sums = from_fn(|i| sums[i] * pair[i % 2]);
        }
    }
}

/// The body of a portable kernel with results of `T`, and `P` patches for each warp.
pub fn portable<T: Float<Real = f32>, E: Epilogue, const P: usize>(
    args: &PortableArgs<impl Schedule>,
    shape: portable::Shape,
) {
    let [of_a, of_b] = &args.b.1;
    let add = |sums: &mut [Patch<f32>; P], product: &[Patch<f32>; P], work: &Work, corner: [u32; 2], step| {
        // Worked out ahead of the loop, the scales' addresses would fill the registers.
        let lane = thread::opaque(warp::lane_id_x());
        let (top, left) = (corner[0] + lane / 4, corner[1] + lane % 4 * 2);
        let of_rows: [_; P] = from_fn(|i| {
            [0, 8].each(|down| of_a.at(work.origins[0], top + i as u32 * PATCH_ROWS + down, step).load())
        });
        let of_columns: [_; 16] =
            from_fn(|i| of_b.at(work.origins[1], left + (i / 2 * 8 + i % 2) as u32, step).load());
        for patch in 0..P {
            let factor = |i: usize| of_rows[patch][i / 2 % 2] * of_columns[i / 4 * 2 + i % 2];
            sums[patch] = from_fn(|i| product[patch][i].fma(factor(i), sums[patch][i]));
        }
    };
    portable::product_with::<E4m3, T, E, _, P, false, false>(args, shape, Some(add), |_, _| true);
}
