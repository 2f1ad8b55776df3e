//! Adds the partial sums of a split product, always in the same order, and finishes them.

use super::epilogue::staged::{Run, finish_groups};
use super::epilogue::{self, Epilogue, PACK};
use crate::divisor::Divisor;
use crate::element::Float;
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::{Arch, Bounds, Global, Plain, thread};

/// The launch bounds. Each thread has one group: a pack if the epilogue moves packs, or else one sum.
pub const BOUNDS: Bounds = Bounds::new(Arch::Sm80, 256, 1);
/// The partial sums whose loads are under way together.
const IN_FLIGHT: usize = 8;

/// The arguments of the fold.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// The sums, dense by batch, split, row and column.
    pub partials: Global<u8>,
    /// The pieces that k was cut into.
    pub splits: usize,
    /// Groups in all results.
    pub groups: usize,
    /// Groups in a result.
    pub groups_a_matrix: Divisor,
    /// Groups in a row.
    pub groups_a_row: Divisor,
    /// The length of the second batch axis.
    pub inner_batch: Divisor,
    /// What becomes of the sums.
    pub epilogue: epilogue::Args,
}

/// The kernel's body, for factors of the type `T`.
pub fn fold<T: Float, E: Epilogue>(args: &Args) {
    crate::block::make_way();
    let index = thread::block_idx_x() as usize * BOUNDS.threads as usize + thread::thread_idx_x() as usize;
    if index >= args.groups {
        return;
    }
    if args.epilogue.moves_packs::<T>() {
        fold_group::<T, E, PACK>(args, index)
    } else {
        fold_group::<T, E, 1>(args, index)
    }
}

fn fold_group<T: Float, E: Epilogue, const W: usize>(args: &Args, index: usize) {
    let (matrix, group) = args.groups_a_matrix.div_rem(index);
    let partial = |split| {
        args.partials.cast().offset((matrix * args.splits + split) * args.groups_a_matrix.get() + group)
    };
    let mut sums: [T::Real; W] = Plain::ZEROED;
    for first in (0..args.splits.div_ceil(IN_FLIGHT)).map(|round| round * IN_FLIGHT) {
        let terms: [[T::Real; W]; IN_FLIGHT] =
            from_fn(|i| if first + i < args.splits { partial(first + i).load() } else { Plain::ZEROED });
        sums = terms.iter().fold(sums, |sums, terms| from_fn(|j| sums[j] + terms[j]));
    }
    let ((outer, inner), (row, group)) = (args.inner_batch.div_rem(matrix), args.groups_a_row.div_rem(group));
    let run = Run { first: [outer, inner, row, group * W], step: 0, count: 1 };
    finish_groups::<T, E, W, 1, W>(&args.epilogue, run, |_| sums);
}
