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
use crate::tile::{PATCH_COLUMNS, PATCH_ROWS, Patch, ROW_BYTES, Tile, TileCopy};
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

/// While one warpgroup scales a product, the tensor cores work on the other's.
impl MainLoop for [Scales; 2] {
    fn run<R>(
        &self,
        Part { shape, sums, ring, work, first_line, top }: Part,
        meanwhile: impl FnOnce() -> R,
    ) -> R {
        let ([of_a, of_b], [a_origin, b_origin], lane) = (self, work.origins, warp::lane_id_x());
        // A product is one block wide, which leaves registers for the sums of two.
        let across = sums.len().min((BLOCK / PATCH_COLUMNS) as usize);
        let blocks = sums.len() / across;
        let mut rows = [0, 8].each(|down| of_a.at(a_origin, top + lane / 4 + down, work.first_step));
        let mut columns = [0, BLOCK].each(|left| of_b.at(b_origin, left, work.first_step));
        let mut load_next = |exists: bool| {
            let of_rows = rows.each(|scale| scale.load_if(exists, 1.0));
            let of_blocks: [_; 2] =
                from_fn(|i| if i < blocks { columns[i].load_if(exists & !of_b.by_lines, 1.0) } else { 1.0 });
            rows = rows.each(|scale| scale.offset(of_a.strides[2]));
            columns = columns.each(|scale| scale.offset(of_b.strides[2]));
            (of_rows, of_blocks)
        };

        let (mut next, mut product) = (load_next(true), [[0.0; _]; 2]);
        sums.fill([0.0; _]);
        for step in 0..work.steps {
            let factors = next.1.each(|of_block| next.0.each(|of_row| of_row * of_block));
            let stage = ring.wait();
            let tile = |line: u32| Tile::<E4m3, false>::new(stage.buffer().offset(line * ROW_BYTES).cast());
            for block in 0..blocks {
                let product: &mut [Patch<f32>] = &mut product[..across];
                wgmma::pin(product.as_flattened_mut());
                start_product(
                    product,
                    across,
                    tile(first_line),
                    tile(shape.rows + block as u32 * BLOCK),
                    false,
                );
                if block == 0 {
                    next = load_next(step + 1 < work.steps);
                }
                wgmma::finish(product.as_flattened_mut());
                if block + 1 == blocks {
                    ring.release(stage);
                }
                let sums = sums[block * across..][..across].as_flattened_mut();
                for (i, &term) in product.as_flattened().iter().enumerate() {
                    sums[i] = term.fma(factors[block][i / 2 % 2], sums[i]);
                }
                // Otherwise this could wait until the next product has started, which would then need registers of its own.
                wgmma::pin(sums);
            }
        }
        if of_b.by_lines {
            scale_columns(sums, of_b, b_origin);
        }
        meanwhile()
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
