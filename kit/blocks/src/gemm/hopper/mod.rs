//! The product on Hopper, in a [warp-specialized block](crate::tile::specialized).
//!
//! A stage has a tile of `A`, and after it one of `B`. Each has a producer of its own, since one thread for both could
//! not keep up with the products of a small tile. The two blocks of a cluster have tiles one below the other, and so
//! their `B` in common.

mod consumer;
mod ending;
mod loader;
mod shape;

pub use ending::{Direct, Ending, Staged};
pub use loader::{Dense, Loader, Need};
pub use shape::Shape;

use super::{Schedule, Tiled, Work, epilogue};
use crate::element::Float;
use crate::tile::specialized::Block;
use crate::tile::{ROW_BYTES, Ring};
use consumer::Multiplier;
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
    /// Its tiles are those of whole clusters.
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
    let maps = tma::in_arguments(&args.maps);
    let transposed = [args.a.is_transposed(), args.b.is_transposed()];
    let mut sums = [[0.0; _]; _];
    let mut multiplier = Multiplier::new(shape, transposed, &mut sums);
    Block::new([shape.stages()], shape.slots)
        .streaming_results(E::IS_DIRECT && args.streams_results)
        .run_early(
            &maps[..if E::IS_DIRECT { 5 } else { 4 }],
            || share(&args.schedule, shape),
            |factor, [ring], work| {
                let need = |lines, blocks| Need { origin: work.origins[factor as usize], lines, blocks };
                match factor {
                    0 => produce(&args.a, [&maps[0], &maps[1]], need(shape.rows, 1), 0, ring, &work),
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
                multiplier.consume::<T, E>(consumer, &work, &args.epilogue, [&maps[4], &maps[5]])
            },
        );
}

/// This block's part of each of its cluster's pieces.
fn share<S: Schedule>(schedule: &S, shape: Shape) -> impl Iterator<Item = Work> {
    if S::READS_MEMORY {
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
        let mut work = schedule.work(index, [shape.rows << paired, shape.columns]);
        let down = (cluster::block_rank() * shape.rows) as usize;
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
