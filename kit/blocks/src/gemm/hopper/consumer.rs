//! The loop of the eight warps that multiply.
//!
//! A tile that is too large for one warpgroup's registers is cooperative: each has 64 of its rows. Other tiles go to the
//! two in ping-pong, so that the tensor cores never wait for an epilogue:
//!
//! ```text
//! cooperative   warpgroup 0 | product 0, top    | epilogue | product 1, top    | epilogue |
//!               warpgroup 1 | product 0, bottom | epilogue | product 1, bottom | epilogue |
//!
//! ping-pong     warpgroup 0 | product 0 | epilogue  | product 2 | epilogue  |
//!               warpgroup 1             | product 1 | epilogue  | product 3 | epilogue |
//! ```

use super::{Ending, Shape};
use crate::gemm::epilogue::direct::Patches;
use crate::gemm::{Schedule, Work, epilogue};
use crate::tile::specialized::{Consumer, GROUP_WARPS};
use crate::tile::warpgroup::{SLAB_ROWS, start_product};
use crate::tile::{MOST_PATCHES, PATCH_ROWS, Patch, ROW_BYTES, Ring, Stage, Tile};
use core::marker::PhantomData;
use warpsmith_simt::compact::Each;
use warpsmith_simt::mma::Factor;
use warpsmith_simt::tma::TensorMap;
use warpsmith_simt::{warp, wgmma};

/// What a consumer warp keeps from one tile to the next.
pub(super) struct Multiplier<'a> {
    shape: Shape,
    /// A product overwrites them, so that no tile spends instructions on zeros.
    sums: &'a mut [Patch<f32>],
    tiles_seen: u32,
}

/// A warp's part in a piece of work.
pub(in crate::gemm) struct Part<'a> {
    pub shape: Shape,
    pub sums: &'a mut [Patch<f32>],
    pub ring: &'a mut Ring,
    pub work: &'a Work,
    /// Its warpgroup's first row in the tile.
    pub first_line: u32,
    /// Its own.
    pub top: u32,
}

/// How the stages become sums.
pub(in crate::gemm) trait MainLoop {
    /// Overwrites the sums, and releases the stages. `meanwhile` is called once the last product has started.
    fn run<R>(&self, part: Part, meanwhile: impl FnOnce() -> R) -> R;
}

impl<'a> Multiplier<'a> {
    pub fn new(shape: Shape, sums: &'a mut [Patch<f32>; MOST_PATCHES]) -> Self {
        let [down, across] = shape.patches();
        Self { shape, sums: &mut sums[..(down * across) as usize], tiles_seen: 0 }
    }

    /// Does this warp's part of `work`. `maps` are those of the epilogue.
    pub fn consume<T, E: Ending<T>, S: Schedule>(
        &mut self,
        Consumer { warp, rings: [ring], ping_pong, outgoing }: &mut Consumer<1>,
        (work, main_loop): (&Work, &impl MainLoop),
        epilogue: &epilogue::Args,
        maps: [&TensorMap; 2],
    ) {
        let (shape, group, row_in_slab) = (self.shape, *warp / GROUP_WARPS, *warp % GROUP_WARPS * PATCH_ROWS);
        let is_turn = self.tiles_seen % 2 == group;
        self.tiles_seen += 1;
        if shape.is_ping_pong() && !is_turn {
            return ring.skip(work.steps);
        }
        let first_line = if shape.is_ping_pong() { 0 } else { group * SLAB_ROWS };
        // With no rows here, the other warpgroup has the tensor cores to itself.
        if S::CUTS_ROWS && !shape.is_ping_pong() && work.corner[0] + first_line as usize >= work.rows_end {
            return (0..work.steps).for_each(|_| {
                let stage = ring.wait();
                // A lane that lagged could miss the stage's phase.
                warp::sync_warp();
                ring.release(stage);
            });
        }
        let ([top, left], [down, across]) = (work.corner.each(|index| index as u32), shape.patches());
        let patches =
            Patches { result: work.result, top: top + first_line + row_in_slab, left, across, down };
        // With a few rows, the other warps only lend their tensor cores.
        let has_rows = shape.rows > SLAB_ROWS || (patches.top as usize) < epilogue.size[0];
        if has_rows {
            E::before_product(epilogue, patches, outgoing);
        }
        // A small tile's last step is too short to hide a load, and it has registers to spare.
        let loaded = (self.sums.len() <= 2).then(|| E::load(epilogue, patches));

        if shape.is_ping_pong() {
            ping_pong.take();
        }
        let part = Part { shape, sums: self.sums, ring, work, first_line, top: first_line + row_in_slab };
        let loaded = main_loop.run(part, || {
            if shape.is_ping_pong() {
                ping_pong.pass();
            }
            loaded.unwrap_or_else(|| E::load(epilogue, patches))
        });
        if has_rows {
            E::finish(epilogue, patches, self.sums, loaded, maps, outgoing);
        }
    }
}

/// The loop in which the tensor cores add up all of k, for factors of `T`.
pub(super) struct Accumulating<T> {
    /// For `A` and `B`.
    pub transposed: [bool; 2],
    pub factors: PhantomData<T>,
}

impl<T: Factor> MainLoop for Accumulating<T> {
    fn run<R>(&self, mut part: Part, meanwhile: impl FnOnce() -> R) -> R {
        // Transposing is part of the instruction, for 16-bit types. The loops are short, so one entry has all four.
        let last_stage = match self.transposed.each(|transposed| size_of::<T>() == 2 && transposed) {
            [false, false] => start_products::<T, false, false>(&mut part),
            [false, true] => start_products::<T, false, true>(&mut part),
            [true, false] => start_products::<T, true, false>(&mut part),
            [true, true] => start_products::<T, true, true>(&mut part),
        };
        let result = meanwhile();
        wgmma::finish(part.sums.as_flattened_mut());
        part.ring.release(last_stage);
        result
    }
}

/// Multiplies the stages into the sums. It returns the last stage, whose product is still under way.
fn start_products<T: Factor, const A: bool, const B: bool>(part: &mut Part) -> Stage {
    let (shape, mut last) = (part.shape, part.ring.upcoming());
    for step in 0..part.work.steps {
        let stage = part.ring.wait();
        let [a, b] =
            [part.first_line, shape.rows].each(|line| stage.buffer().offset(line * ROW_BYTES).cast());
        start_product::<T, A, B>(
            part.sums,
            shape.patches()[1] as usize,
            Tile::new(a),
            Tile::new(b),
            step > 0,
        );
        // This product is queued before the last is waited for, so the tensor cores never run dry.
        wgmma::wait::<1>();
        if step > 0 {
            part.ring.release(last);
        }
        last = stage;
    }
    last
}
