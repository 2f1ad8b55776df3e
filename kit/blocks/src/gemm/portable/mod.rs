//! The product on any GPU: a block for each tile, whose threads both copy the factors and multiply them.

mod loader;
mod ragged;
mod shape;

pub use loader::{Dense, Loader};
pub use ragged::Ragged;
pub use shape::{Shape, Variant};

use super::epilogue::{self, Epilogue, staged};
use super::{Schedule, Tiled, Work};
use crate::element::Float;
use crate::tile::{PARTS, PATCH_COLUMNS, PATCH_ROWS, Patch, Portion, Product, ROW_BYTES, Staging, Tile};
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Plain, Shared, async_copy, thread};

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
    /// As many as the launch has [shared memory](Shape::shared_bytes) for, within [`Shape::STAGES`].
    pub stages: u32,
}

/// The body of a kernel with tiles of this `shape`, `P` patches for each warp, and `A` and `B` transposed or not.
pub fn product<T: Product, E: Epilogue, const P: usize, const A: bool, const B: bool>(
    args: &Args<impl Loader<T, A>, impl Loader<T, B>, impl Schedule>,
    shape: Shape,
) {
    product_and::<T, E, P, A, B>(args, shape, |_, _| true);
}

/// [`product`], in which each warp's sums are `reworked`, given their first row and column in the tile. The stages' memory
/// is free by then. A warp for which that gives `false` has no results.
pub(super) fn product_and<T: Product, E: Epilogue, const P: usize, const A: bool, const B: bool>(
    args: &Args<impl Loader<T, A>, impl Loader<T, B>, impl Schedule>,
    shape: Shape,
    reworked: impl FnOnce(&mut [Patch<T::Real>; P], [u32; 2]) -> bool,
) {
    product_with::<T, T, E, _, P, A, B>(args, shape, None::<fn(&mut _, &_, &_, _, _)>, reworked);
}

/// The same for factors of `F`. With `add_step`, each step's product starts from 0. That adds it to the sums, given the
/// work, the warp's first row and column in the tile, and the step.
pub(super) fn product_with<
    F: Product<Real = T::Real>,
    T: Float,
    E: Epilogue,
    S: Schedule,
    const P: usize,
    const A: bool,
    const B: bool,
>(
    args: &Args<impl Loader<F, A>, impl Loader<F, B>, S>,
    shape: Shape,
    add_step: Option<impl Fn(&mut [Patch<T::Real>; P], &[Patch<T::Real>; P], &Work, [u32; 2], u32)>,
    reworked: impl FnOnce(&mut [Patch<T::Real>; P], [u32; 2]) -> bool,
) {
    if thread::block_idx_x() >= args.schedule.count() {
        return;
    }
    let (Shape { rows, columns, .. }, threads, slices) =
        (shape, shape.threads(F::TYPE), shape.slices(F::TYPE));
    let work = args.schedule.work(thread::block_idx_x(), [rows, columns]);
    let (warp, across) = (thread::thread_idx_x() / WARP_SIZE, columns / PATCH_COLUMNS);
    let (place, slice) = (warp / slices, warp % slices);
    let (top, left) = (place / across * P as u32 * PATCH_ROWS, place % across * PATCH_COLUMNS);
    let corner =
        |patch| [work.corner[0] + (top + patch * PATCH_ROWS) as usize, work.corner[1] + left as usize];
    let portion =
        Portion { slice, slices, rows: args.epilogue.size[0].saturating_sub(corner(0)[0]).min(64) as u32 };

    let tiles = |stage: u32| {
        let line = |line| Shared::<u8>::base().offset(stage * shape.stage_bytes() + line * ROW_BYTES).cast();
        (Tile::<F, A>::new(line(0)), Tile::<F, B>::new(line(rows)))
    };
    let k = |step: u32| args.k.min(step as usize * Tile::<F, A>::DEPTH as usize);
    let k = k(work.first_step)..k(work.first_step + work.steps);
    let (mut in_a, mut in_b) = (args.a.start(work.origins[0], k.clone()), args.b.start(work.origins[1], k));
    let mut start_filling = |stage| {
        let (a, b) = tiles(stage);
        let (a, b) = (args.a.fill(&mut in_a, a, rows, threads), args.b.fill(&mut in_b, b, columns, threads));
        // The largest tiles may have only two stages, and then their copies need the rest of the step to land.
        let start = move |part| {
            a(part);
            b(part);
        };
        move |turn: u32| match rows == Shape::SQUARE.rows {
            false => start(turn),
            true if turn < PARTS / 2 => (0..2).for_each(|half| start(2 * turn + half)),
            true => {}
        }
    };

    for stage in 0..args.stages - 1 {
        (0..PARTS).for_each(start_filling(thread::opaque(stage)));
        async_copy::commit();
    }
    let (mut sums, mut held) = ([Plain::ZEROED; P], Plain::ZEROED);
    let (mut stage, mut spent) = (0, args.stages - 1);
    for step in 0..work.steps {
        match args.stages {
            2 => async_copy::wait::<0>(),
            3 => async_copy::wait::<1>(),
            _ => async_copy::wait::<2>(),
        }
        thread::sync_threads();
        let (a, b) = tiles(stage);
        let (tiles, copy) = ((a.skip(top), b.skip(left)), start_filling(spent));
        if let Some(add_step) = &add_step {
            let (mut product, mut held) = ([Plain::ZEROED; P], Plain::ZEROED);
            F::accumulate(&mut product, &mut held, tiles, portion, copy);
            F::flush(&mut product, &held);
            add_step(&mut sums, &product, &work, [top, left], work.first_step + step);
        } else {
            F::accumulate(&mut sums, &mut held, tiles, portion, copy);
        }
        async_copy::commit();
        (stage, spent) = (if stage + 1 == args.stages { 0 } else { stage + 1 }, stage);
    }
    if add_step.is_none() {
        F::flush(&mut sums, &held);
    }

    // The stages' memory now serves for staging.
    async_copy::wait::<0>();
    thread::sync_threads();
    if !reworked(&mut sums, [top, left]) {
        return;
    }
    let staging =
        |index: u32| Staging::new(Shared::<T::Real>::base().offset(index * Staging::<T::Real>::LEN));
    let stage = |patch, staging| F::stage::<P, A, B>(&sums, patch, staging);
    if slices == 1 {
        let stage = |patch| stage(patch, staging(warp));
        return args.epilogue.for_piece::<S, _>(&work, |epilogue| {
            staged::finish::<T, E, 2, 8>(epilogue, work.result, P as u32, staging(warp), corner, stage)
        });
    }
    // Each patch goes to one of the warps that have a slice of it.
    (0..P as u32).for_each(|patch| stage(patch, staging(warp * P as u32 + patch)));
    thread::sync_threads();
    let of_slice = |other: u32| staging((warp - slice + other) * P as u32 + slice);
    let (count, add) = (u32::from(slice < P as u32), |_| of_slice(0).add((1..slices).map(of_slice)));
    args.epilogue.for_piece::<S, _>(&work, |epilogue| {
        staged::finish::<T, E, 2, 8>(epilogue, work.result, count, of_slice(0), |_| corner(slice), add)
    });
}
