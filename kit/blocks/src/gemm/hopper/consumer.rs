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
use crate::gemm::{Work, epilogue};
use crate::tile::specialized::{Consumer, GROUP_WARPS};
use crate::tile::warpgroup::{SLAB_ROWS, start_product};
use crate::tile::{MOST_PATCHES, PATCH_ROWS, Patch, ROW_BYTES, Ring, Stage, Tile};
use warpsmith_simt::compact::Each;
use warpsmith_simt::mma::Factor;
use warpsmith_simt::tma::TensorMap;
use warpsmith_simt::wgmma;

/// What a consumer warp keeps from one tile to the next.
pub(super) struct Multiplier<'a> {
    shape: Shape,
    /// For `A` and `B`.
    transposed: [bool; 2],
    /// A product overwrites them, so that no tile spends instructions on zeros.
    sums: &'a mut [Patch<f32>],
    tiles_seen: u32,
}

impl<'a> Multiplier<'a> {
    pub fn new(shape: Shape, transposed: [bool; 2], sums: &'a mut [Patch<f32>; MOST_PATCHES]) -> Self {
        let [down, across] = shape.patches();
        Self { shape, transposed, sums: &mut sums[..(down * across) as usize], tiles_seen: 0 }
    }

    /// Does this warp's part of `work`. `maps` are those of the epilogue.
    pub fn consume<T: Factor, E: Ending<T>>(
        &mut self,
        Consumer { warp, rings: [ring], ping_pong, outgoing }: &mut Consumer<1>,
        work: &Work,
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
        let last_stage = self.start_products::<T>(ring, first_line, work.steps);
        if shape.is_ping_pong() {
            ping_pong.pass();
        }
        let loaded = loaded.unwrap_or_else(|| E::load(epilogue, patches));
        wgmma::finish(self.sums.as_flattened_mut());
        ring.release(last_stage);

        if has_rows {
            E::finish(epilogue, patches, self.sums, loaded, maps, outgoing);
        }
    }

    /// Multiplies `steps` stages into the sums. It returns the last stage, whose product is still under way.
    fn start_products<T: Factor>(&mut self, ring: &mut Ring, first_line: u32, steps: u32) -> Stage {
        // Transposing is part of the instruction, for 16-bit types. The loops are short, so one entry has all four.
        let [a, b] = self.transposed.each(|transposed| size_of::<T>() == 2 && transposed);
        match (a, b) {
            (false, false) => self.main_loop::<T, false, false>(ring, first_line, steps),
            (false, true) => self.main_loop::<T, false, true>(ring, first_line, steps),
            (true, false) => self.main_loop::<T, true, false>(ring, first_line, steps),
            (true, true) => self.main_loop::<T, true, true>(ring, first_line, steps),
        }
    }

    fn main_loop<T: Factor, const A: bool, const B: bool>(
        &mut self,
        ring: &mut Ring,
        first_line: u32,
        steps: u32,
    ) -> Stage {
        let (shape, mut last) = (self.shape, ring.upcoming());
        for step in 0..steps {
            let stage = ring.wait();
            let [a, b] = [first_line, shape.rows].each(|line| stage.buffer().offset(line * ROW_BYTES).cast());
            start_product::<T, A, B>(
                self.sums,
                shape.patches()[1] as usize,
                Tile::new(a),
                Tile::new(b),
                step > 0,
            );
            // This product is queued before the last is waited for, so the tensor cores never run dry.
            wgmma::wait::<1>();
            if step > 0 {
                ring.release(last);
            }
            last = stage;
        }
        last
    }
}
