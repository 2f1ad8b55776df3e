//! An epilogue's way for any layouts and types.
//!
//! The sums pass through shared memory, a patch at a time. So one short loop serves every kernel and formula, and
//! neighbouring lanes reach neighbouring addresses.

pub(in crate::gemm) use super::matrix::Run;

use super::{Args, Epilogue, Lane, PACK};
use crate::element::Float;
use crate::formula::Kind;
use crate::real::Real;
use crate::tile::{PATCH_COLUMNS, PATCH_ROWS, Staging};
use core::marker::PhantomData;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::{thread, warp};

/// Finishes a warp's `patches` of the `result` with these batch indices. For each patch's index, `corner` gives its
/// first row and column, and `stage` stores it in `staging`.
///
/// A lane works on `N` sums at a time, in `PACKS` packs: more hide more latency, and take more registers and code.
pub(in crate::gemm) fn finish<T: Float, E: Epilogue, const PACKS: usize, const N: usize>(
    args: &Args,
    result: [u32; 2],
    patches: u32,
    staging: Staging<T::Real>,
    corner: impl Fn(u32) -> [usize; 2],
    stage: impl Fn(u32),
) {
    for patch in 0..thread::opaque(patches) {
        let [row, column] = corner(patch);
        if row < args.size[0] && column < args.size[1] {
            let corner = [result[0] as usize, result[1] as usize, row, column];
            stage(patch);
            warp::sync_warp();
            if E::only_scales(args) && args.moves_packs::<T>() {
                finish_patch::<T, Scale, PACK, 8, 32>(args, staging, corner);
            } else if E::only_scales(args) {
                finish_patch::<T, Scale, 1, 8, 8>(args, staging, corner);
            } else if args.moves_packs::<T>() {
                finish_patch::<T, E, PACK, PACKS, N>(args, staging, corner);
            } else if size_of::<T>() < size_of::<f64>() {
                finish_patch::<T, E, 1, 4, 4>(args, staging, corner);
            } else {
                // An f64 activation is long.
                finish_patch::<T, E, 1, 2, 2>(args, staging, corner);
            }
            warp::sync_warp();
        }
    }
}

/// The sums times the first scalar. So short a formula has registers for more of them at a time.
pub struct Scale;

impl Epilogue for Scale {
    const INPUTS: &'static [Kind] = &[];

    fn apply<T: Float, const N: usize>(args: &Args, lane: &mut impl Lane<T::Real, N>) -> [T::Real; N] {
        lane.sums(|_, sum| T::Real::of(args.scalars[0]) * sum)
    }
}

/// Each lane goes down the patch, with `G` groups of `W` columns in a pass.
fn finish_patch<T: Float, E: Epilogue, const W: usize, const G: usize, const N: usize>(
    args: &Args,
    staging: Staging<T::Real>,
    [outer, inner, top, left]: [usize; 4],
) {
    let lanes_a_row = warp::WARP_SIZE.min(PATCH_COLUMNS / W as u32);
    let (down, across) = (warp::WARP_SIZE / lanes_a_row, lanes_a_row * W as u32);
    let (passes_a_row, pass_rows) = (PATCH_COLUMNS / across, down * G as u32);
    let lane = warp::lane_id_x();
    let rows = (args.size[0] - top).min(PATCH_ROWS as usize) as u32;
    for pass in 0..thread::opaque(PATCH_ROWS / pass_rows * passes_a_row) {
        let row = pass / passes_a_row * pass_rows + lane / lanes_a_row;
        let column = pass % passes_a_row * across + lane % lanes_a_row * W as u32;
        let first = [outer, inner, top + row as usize, left + column as usize];
        let count = if first[3] < args.size[1] { rows.saturating_sub(row).div_ceil(down) } else { 0 };
        // The staging's swizzle repeats every four rows.
        let place =
            |down: u32| staging.at::<T::Real>(row + down % 4, column).offset(down / 4 * 4 * PATCH_COLUMNS);
        // Computed ahead, every operand's step would hold registers all through the product.
        let run = Run { first, step: thread::opaque(down) as usize, count };
        finish_groups::<T, E, W, G, N>(args, run, |group| place(group as u32 * down).cast().load());
    }
}

/// Finishes `G` groups of `W` neighbouring `sums`, which are `N` in all.
pub(in crate::gemm) fn finish_groups<
    T: Float,
    E: Epilogue,
    const W: usize,
    const G: usize,
    const N: usize,
>(
    args: &Args,
    run: Run,
    sums: impl Fn(usize) -> [T::Real; W],
) {
    const { assert!(N == W * G) };
    let results = E::apply::<T, N>(
        args,
        &mut Groups::<T, _, W, G> { args, kinds: E::INPUTS, run, sums, element: PhantomData },
    );
    args.out.put::<T, W, G>(&grouped(&results), run);
}

fn grouped<R: Copy, const W: usize, const G: usize>(values: &[R]) -> [[R; W]; G] {
    from_fn(|group| from_fn(|i| values[group * W + i]))
}

struct Groups<'a, T, Sums, const W: usize, const G: usize> {
    args: &'a Args,
    kinds: &'static [Kind],
    run: Run,
    sums: Sums,
    element: PhantomData<T>,
}

impl<T: Float, Sums: Fn(usize) -> [T::Real; W], const W: usize, const G: usize, const N: usize>
    Lane<T::Real, N> for Groups<'_, T, Sums, W, G>
{
    fn rounds_to_16_bits(&self) -> bool {
        false
    }

    fn input(&self, index: usize) -> [T::Real; N] {
        let (input, run) = (&self.args.inputs[index], self.run);
        let groups = match self.kinds[index] {
            Kind::Rows => input.get::<T, W, G>(run),
            Kind::Columns if input.is_present() => {
                [input.get::<T, W, 1>(Run { first: [0, run.first[1], 0, run.first[3]], ..run })[0]; G]
            }
            Kind::Columns => [[-T::Real::ZERO; W]; G],
            Kind::PerRow => input.load::<T::Real, 1, G>(run).each(|[value]| [value; W]),
        };
        from_fn(|i| groups[i / W][i % W])
    }

    fn sums(&mut self, first_step: impl Fn(usize, T::Real) -> T::Real) -> [T::Real; N] {
        let mut values = [T::Real::ZERO; N];
        for group in 0..G {
            let sums = (self.sums)(group);
            (0..W).for_each(|i| values[group * W + i] = first_step(group * W + i, sums[i]));
        }
        values
    }

    fn save(&mut self, values: &[T::Real; N]) {
        if self.args.saved.is_present() {
            self.args.saved.put::<T, W, G>(&grouped(values), self.run);
        }
    }
}
