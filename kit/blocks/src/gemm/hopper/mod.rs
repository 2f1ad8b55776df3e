//! The product on Hopper, in a [warp-specialized block](crate::tile::specialized).
//!
//! A stage has a tile of `A`, and after it one of `B`. Each has a producer of its own, since one thread for both could
//! not keep up with the products of a small tile. The two blocks of a cluster have tiles one below the other, and so
//! their `B` in common.

pub(super) mod consumer;
mod ending;
mod loader;
mod shape;

pub use ending::{Bare, Direct, Ending, Staged};
pub use loader::{Dense, Loader, Need};
pub use shape::Shape;

use super::{Schedule, Tiled, Work, epilogue};
use crate::element::Float;
use crate::tile::specialized::Block;
use crate::tile::{ROW_BYTES, Ring};
use consumer::{Accumulating, MainLoop, Multiplier};
use core::marker::PhantomData;
use warpsmith_simt::mma::Factor;
use warpsmith_simt::tma::{self, TensorMap};
use warpsmith_simt::{cluster, thread};

/// The kernel's arguments.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args<A = Dense, B = Dense, S = Tiled> {
    /// Two for the loader of `A`, and two for that of `B`. Then, for a [`Direct`] epilogue, its result and what it saves, in patches.
    pub maps: [TensorMap; 6],
    /// The loader of `A`.
    pub a: A,
    /// The loader of `B`.
    pub b: B,
    /// Its tiles are those of whole clusters. One that cuts rows has no clusters.
    pub schedule: S,
    /// Whether L2 should give the results of a [`Direct`] epilogue up first.
    pub streams_results: bool,
    /// What becomes of the sums.
    pub epilogue: epilogue::Args,
}

/// The body of a kernel whose blocks have tiles of this `shape`.
pub fn product<T: Factor + Float<Real = f32>, E: Ending<T>>(
    args: &Args<impl Loader<T>, impl Loader<T>, impl Schedule>,
    shape: Shape,
) {
    let transposed = [args.a.is_transposed(), args.b.is_transposed()];
    product_by::<T, T, E, _>(args, shape, &Accumulating::<T> { transposed, factors: PhantomData });
}

/// [`product`] of factors of `F`, by any `main_loop`.
pub(super) fn product_by<F: Factor, T, E: Ending<T>, S: Schedule>(
    args: &Args<impl Loader<F>, impl Loader<F>, S>,
    shape: Shape,
    main_loop: &impl MainLoop,
) {
    let maps = tma::in_arguments(&args.maps);
    let mut sums = [[0.0; _]; _];
    let mut multiplier = Multiplier::new(shape, &mut sums);
    Block::new([shape.stages()], shape.slots)
        .with_producer_registers(if S::CUTS_ROWS { 40 } else { 24 })
        .streaming_results(E::IS_DIRECT && args.streams_results)
        .run_early(
            &maps[..if E::IS_DIRECT { 5 } else { 4 }],
            || share(&args.schedule, [shape.rows, shape.columns]),
            |factor, [ring], work| {
                let need = |lines, blocks| Need { origin: work.origins[factor as usize], lines, blocks };
                match factor {
                    0 => produce(
                        &args.a,
                        [&maps[0], &maps[1]],
                        need(rows_of::<S>(&work, shape), 1),
                        0,
                        ring,
                        &work,
                    ),
                    _ => produce(
                        &args.b,
                        [&maps[2], &maps[3]],
                        need(shape.columns, cluster::size()),
                        shape.rows,
                        ring,
                        &work,
                    ),
                }
            },
            |consumer, work| {
                args.epilogue.for_piece::<S, _>(&work, |epilogue| {
                    multiplier.consume::<T, E, S>(
                        consumer,
                        (&work, main_loop),
                        epilogue,
                        [&maps[4], &maps[5]],
                    )
                })
            },
        );
}

/// The rows of `A` that `work` needs.
fn rows_of<S: Schedule>(work: &Work, shape: Shape) -> u32 {
    let left = if S::CUTS_ROWS { work.rows_end - work.corner[0] } else { usize::MAX };
    (left.min(shape.rows as usize) as u32).next_multiple_of(shape.cut_lines())
}

/// This block's part of each of its cluster's pieces, for a block's tile of this size.
pub(super) fn share(schedule: &impl Schedule, [rows, columns]: [u32; 2]) -> impl Iterator<Item = Work> {
    if schedule.reads_memory() {
        thread::wait_for_previous_kernel();
    }
    // A cluster has 1 or 2 blocks.
    let paired = cluster::size() - 1;
    let (mut next, clusters) = (thread::block_idx_x() >> paired, thread::grid_dim_x() >> paired);
    let indices = core::iter::from_fn(move || {
        let index = next;
        next += clusters;
        (index < schedule.count()).then_some(index)
    });
    indices.map(move |index| {
        let mut work = schedule.work(index, [rows << paired, columns]);
        let down = (cluster::block_rank() * rows) as usize;
        work.origins[0].line += down;
        work.corner[0] += down;
        work
    })
}

/// Loads a factor into each stage of `work`, from the stage's `first_line` on.
fn produce<T: Factor>(
    loader: &impl Loader<T>,
    maps: [&TensorMap; 2],
    need: Need,
    first_line: u32,
    ring: &mut Ring,
    work: &Work,
) {
    if !loader.is_ready() {
        thread::wait_for_previous_kernel();
    }
    let need = Need { lines: loader.lines(need), ..need };
    let mut load = loader.start(maps, need);
    for step in work.first_step..work.first_step + work.steps {
        let (buffer, filled) = ring.fill_part(need.lines * ROW_BYTES);
        load(step, buffer.offset(first_line * ROW_BYTES).cast(), filled);
    }
}
