//! `(A B) * activation(A G)` as one product, whose tiles have lines of `B` in their left half and of `G` in their right.
//!
//! It is a schedule with results half as wide as its tiles, a loader of two factors, and an ending that joins the halves.
//! The activation is that of the epilogue's arguments.

use super::epilogue::direct::Patches;
use super::epilogue::staged::Scale;
use super::hopper::{self, Ending, Need};
use super::{Origin, Schedule, Tiled, Work, epilogue, portable};
use crate::element::Float;
use crate::tile::{PATCH_COLUMNS, PATCH_ROWS, Patch, Product, Tile, TileCopy, TmaStaging};
use core::ops::Range;
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::mbarrier::Mbarrier;
use warpsmith_simt::tma::TensorMap;
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Plain, Shared, cluster, thread, wgmma};

/// The arguments on Hopper. The two maps of the second factor are those of `B` and of `G`.
pub type HopperArgs<S = Tiled> = hopper::Args<hopper::Dense, Paired<hopper::Dense>, Halved<S>>;
/// The arguments on any GPU. The first scalar is 1.
pub type PortableArgs<S = Tiled> = portable::Args<portable::Dense, Paired<portable::Dense>, Halved<S>>;

/// A schedule whose pieces have half as many columns as the tiles.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Halved<S>(pub S);

impl<S: Schedule> Schedule for Halved<S> {
    const CUTS_ROWS: bool = S::CUTS_ROWS;

    fn reads_memory(&self) -> bool {
        self.0.reads_memory()
    }

    fn count(&self) -> u32 {
        self.0.count()
    }

    fn work(&self, index: u32, [rows, columns]: [u32; 2]) -> Work {
        self.0.work(index, [rows, columns / 2])
    }
}

/// The loaders of `B` and of `G`, which have one layout. Each fills half a tile.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Paired<L>(pub [L; 2]);

impl<T: Plain> hopper::Loader<T> for Paired<hopper::Dense> {
    fn is_transposed(&self) -> bool {
        self.0[0].transposed
    }

    fn is_ready(&self) -> bool {
        self.0[0].is_ready & self.0[1].is_ready
    }

    fn start(
        &self,
        maps: [&TensorMap; 2],
        Need { origin, lines, blocks }: Need,
    ) -> impl FnMut(u32, Shared<T>, Mbarrier) {
        let (step_lines, load) = (self.0[0].lines, self.0[0].loading(origin, blocks));
        move |step, tile, filled| {
            // The two blocks of a cluster load a factor each.
            for factor in 0..2 {
                let (half, mut line) = (tile.offset(factor * lines / 2 * Tile::<T, false>::DEPTH), 0);
                while line < lines / 2 && (blocks == 1 || cluster::block_rank() == factor) {
                    load(maps[factor as usize], [line, step], half, filled);
                    line += step_lines;
                }
            }
        }
    }
}

impl<T: Plain, const TRANSPOSED: bool> portable::Loader<T, TRANSPOSED> for Paired<portable::Dense> {
    /// That of `B`. The largest tile has no registers for a second.
    type Cursor = TileCopy<T, TRANSPOSED>;

    fn start(&self, origin: Origin, k: Range<usize>) -> Self::Cursor {
        self.0[0].start(origin, k)
    }

    fn fill(
        &self,
        cursor: &mut Self::Cursor,
        tile: Tile<T, TRANSPOSED>,
        lines: u32,
        threads: u32,
    ) -> impl Fn(u32) + use<T, TRANSPOSED> {
        let mut gate = cursor.moved(self.0[1].start.address().wrapping_sub(self.0[0].start.address()));
        let (value, gate) = (
            cursor.next_into(tile, lines / 2, threads),
            gate.next_into(tile.skip(lines / 2), lines / 2, threads),
        );
        move |part| {
            value(part);
            gate(part);
        }
    }
}

/// The activation of some `gates`. Every kernel has this one, so all give the same bits.
pub(in crate::gemm) fn activated<const N: usize>(args: &epilogue::Args, gates: [f32; N]) -> [f32; N] {
    args.activation.apply(gates, true)
}

/// The ending on Hopper, where a warp has both halves. The result is as [`hopper::Direct`] needs it. `CUTS` is as for
/// [`hopper::Bare`].
pub struct Gated<const CUTS: bool>;

impl<T: Float<Real = f32>, const CUTS: bool> Ending<T> for Gated<CUTS> {
    const IS_DIRECT: bool = true;
    type Loaded = ();

    fn load(_: &epilogue::Args, _: Patches) {}

    fn finish(
        args: &epilogue::Args,
        patches: Patches,
        sums: &[Patch<f32>],
        (): (),
        [out, _]: [&TensorMap; 2],
        outgoing: &mut TmaStaging,
    ) {
        let half = patches.across / 2;
        for patch in (0..patches.down * half).map(|index| index / half * patches.across + index % half) {
            let (values, gates) = (&sums[patch as usize], activated(args, sums[(patch + half) as usize]));
            patches.store::<T, CUTS>(args, (patch, from_fn(|i| values[i] * gates[i])), out, outgoing);
        }
    }
}

/// The body of a portable kernel, for a `shape` that [sums in order](portable::Shape::sums_in_order). The warps with
/// gates hand them to the others through shared memory.
pub fn portable<T: Product + Float<Real = f32>, const P: usize, const B: bool>(
    args: &PortableArgs<impl Schedule>,
    shape: portable::Shape,
) {
    portable::product_and::<T, Scale, P, false, B>(args, shape, |sums, [top, left]| {
        let (half, fours) = (shape.columns / 2, sums.as_flattened_mut().as_chunks_mut::<4>().0);
        let pair = top / (P as u32 * PATCH_ROWS) * (half / PATCH_COLUMNS) + left % half / PATCH_COLUMNS;
        let (count, has_gates) = (fours.len() as u32, left >= half);
        let cell = |index: u32| {
            Shared::<[f32; 4]>::base().offset((pair * count + index) * WARP_SIZE + warp::lane_id_x())
        };
        if has_gates {
            (0..count).for_each(|index| cell(index).store(fours[index as usize]));
            // Unrolled, the activations would take long to compile.
            for first in (0..thread::opaque(count / 4)).map(|turn| 4 * turn) {
                let gates: [[f32; 4]; 4] = from_fn(|i| cell(first + i as u32).load());
                let gates: [[f32; 4]; 4] = activated::<16>(&args.epilogue, gates.cast()).cast();
                (0..4).for_each(|i| cell(first + i as u32).store(gates[i]));
            }
        }
        thread::sync_threads();
        for (index, four) in (0..).zip(fours) {
            let gates = cell(index).load();
            *four = from_fn(|i| four[i] * gates[i]);
            // Otherwise the products wait for the staging, and the gates in registers with them.
            wgmma::pin(four);
        }
        thread::sync_threads();
        !has_gates
    });
}
