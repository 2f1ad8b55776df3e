//! Adds the partial sums of a split product, always in the same order, and finishes them.
//!
//! A *group* is a pack of a row if the epilogue moves packs, or else one sum. Finding it takes a thread more instructions than
//! adding a few splits, and many splits take it several round trips. So a thread may have several rows, or share one group.

use super::epilogue::staged::{Run, finish_groups};
use super::epilogue::{self, Epilogue, PACK};
use crate::divisor::Divisor;
use crate::element::Float;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Arch, Bounds, Global, Plain, thread};

/// The launch bounds.
pub const BOUNDS: Bounds = Bounds::new(Arch::Sm80, 256, 1);
/// The groups whose loads are under way together.
pub const IN_FLIGHT: usize = 8;
/// The rows of a tall band.
pub const TALL: usize = 4;

/// The arguments of the fold.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// The sums, dense by batch, split, row and column.
    pub partials: Global<u8>,
    /// The pieces that k was cut into.
    pub splits: usize,
    /// The groups across all bands of all results. A band is one row, unless it `is_tall`.
    pub groups: usize,
    /// Groups in a row.
    pub groups_a_row: Divisor,
    /// Bands in a result.
    pub bands: Divisor,
    /// The length of the second batch axis.
    pub inner_batch: Divisor,
    /// The log2 of the lanes that take a group's splits in turn.
    pub sharers_log2: u32,
    /// Only packs can be.
    pub is_tall: bool,
    /// What becomes of the sums.
    pub epilogue: epilogue::Args,
}

/// The kernel's body, for factors of the type `T`.
pub fn fold<T: Float, E: Epilogue>(args: &Args) {
    crate::block::make_way();
    match (args.epilogue.moves_packs::<T>(), args.is_tall) {
        (true, true) => fold_band::<T, E, PACK, TALL, { PACK * TALL }>(args),
        (true, false) => fold_band::<T, E, PACK, 1, PACK>(args),
        (false, _) => fold_band::<T, E, 1, 1, 1>(args),
    }
}

/// For groups of `W` sums in `G` rows, which are `N` in all.
fn fold_band<T: Float, E: Epilogue, const W: usize, const G: usize, const N: usize>(args: &Args) {
    let warps = (BOUNDS.threads / WARP_SIZE) as usize;
    let warp = thread::block_idx_x() as usize * warps + (thread::thread_idx_x() / WARP_SIZE) as usize;
    let (lane, sharers_log2) = (warp::lane_id_x(), if G == 1 { args.sharers_log2 } else { 0 });
    let (together, sharer) = (WARP_SIZE >> sharers_log2, (lane << sharers_log2) / WARP_SIZE);
    let index = warp * together as usize + (lane & (together - 1)) as usize;
    let (band, group) = args.groups_a_row.div_rem(index);
    let ((matrix, band), [rows, _]) = (args.bands.div_rem(band), args.epilogue.size);
    let count = if index < args.groups { (rows - band * G).min(G) } else { 0 };

    let (pitch, sharers) = (args.groups_a_row.get(), 1 << sharers_log2);
    let first_row = (matrix * args.splits + sharer as usize) * rows + band * G;
    let mut next = args.partials.cast::<[T::Real; W]>().offset(first_row * pitch + group);
    let (mut sums, mut left): ([[T::Real; W]; G], _) = (Plain::ZEROED, args.splits as i32 - sharer as i32);
    while left > 0 {
        let terms: [_; IN_FLIGHT] = from_fn(|i| {
            let term = next.offset(i % G * pitch).load_if((left > 0) & (i % G < count), Plain::ZEROED);
            if i % G == G - 1 {
                (next, left) = (next.offset(rows * pitch * sharers).settled(), left - sharers as i32);
            }
            term
        });
        (0..IN_FLIGHT).for_each(|i| sums[i % G] = from_fn(|j| sums[i % G][j] + terms[i][j]));
    }
    for step in 0..sharers_log2 {
        sums[0] = sums[0].each(|sum| sum + warp::shuffle_xor(sum, together << step));
    }
    if count > 0 && sharer == 0 {
        let (outer, inner) = args.inner_batch.div_rem(matrix);
        let run = Run { first: [outer, inner, band * G, group * W], step: 1, count: count as u32 };
        finish_groups::<T, E, W, G, N>(&args.epilogue, run, |row| sums[row]);
    }
}
