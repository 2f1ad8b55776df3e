//! A softmax that sees its rows one tile at a time.

use super::operands::Rows;
use core::f32::consts::LN_2;
use warpsmith_blocks::tile::strip::{self, Strip};
use warpsmith_simt::compact::Each;
use warpsmith_simt::float::{exp2_flushed_f32 as exp2, fma_f32, log2_f32, max_f32, recip_flushed_f32};

/// The score of a key that is not seen.
pub const HIDDEN: f32 = f32::NEG_INFINITY;
/// Below this, rounding a scaled maximum moves it by at most 1/8.
const LARGE: f32 = (1 << 22) as f32;

/// What the weights of a row with this `max` are relative to. A row that has seen nothing must not get NaN.
pub fn origin(max: f32) -> f32 {
    if max == HIDDEN { 0.0 } else { max }
}

/// The factor that normalises a row, and its log-sum-exp.
pub fn conclude(max: f32, total: f32) -> (f32, f32) {
    if total == 0.0 { (0.0, HIDDEN) } else { (recip_flushed_f32(total), (max + log2_f32(total)) * LN_2) }
}

/// The state of a lane's two rows. Exponents are of 2.
#[derive(Clone, Copy)]
pub struct Softmax {
    scale: f32,
    /// The largest scaled score so far.
    pub max: [f32; 2],
    /// This lane's part of the sum of the weights so far.
    total: [f32; 2],
}

impl Softmax {
    pub fn new(binary_scale: f32) -> Self {
        Self { scale: binary_scale, max: [HIDDEN; 2], total: [0.0; 2] }
    }

    /// Turns the next `scores` into weights, after `mask` has [`HIDDEN`] some. It returns the factors that bring
    /// sums over earlier weights into line with these.
    pub fn weigh<const N: usize>(
        &mut self,
        scores: &mut Strip<N>,
        mask: impl FnOnce(&mut Strip<N>),
    ) -> [f32; 2] {
        let factors = self.exponentiate(scores, mask, |largest| largest);
        self.add(scores, factors);
        factors
    }

    /// The first half of that, for a warp that may have only some of the scores. It gets to `join` their largest with
    /// those of the others.
    pub fn exponentiate<const N: usize, const W: usize>(
        &mut self,
        scores: &mut [[f32; W]; N],
        mask: impl FnOnce(&mut [[f32; W]; N]),
        join: impl FnOnce([f32; 2]) -> [f32; 2],
    ) -> [f32; 2] {
        // Scaling is part of the subtraction below, except in two rare cases.
        let mut scale = self.scale;
        let scale_now = |scores: &mut [[f32; W]; N], scale: &mut f32| {
            strip::update(scores, |score, _, _| score * *scale);
            *scale = 1.0;
        };
        // It would not keep the order of the scores.
        if scale <= 0.0 {
            scale_now(scores, &mut scale);
        }
        mask(scores);
        let largest = join(strip::across_lanes(strip::fold(scores, max_f32), max_f32));
        let max = [0, 1].each(|row| max_f32(self.max[row], largest[row] * scale));
        let origins = max.each(origin);
        // The largest score would be so far from its own rounded value that its weight could overflow.
        if max_f32(origins[0].abs(), origins[1].abs()) > LARGE {
            scale_now(scores, &mut scale);
        }
        strip::update(scores, |score, row, _| exp2(fma_f32(score, scale, -origins[row])));

        let factors = [0, 1].each(|row| exp2(self.max[row] - origins[row]));
        self.max = max;
        factors
    }

    /// The second half, with all the `weights`.
    pub fn add<const N: usize>(&mut self, weights: &Strip<N>, factors: [f32; 2]) {
        let sums = strip::fold(weights, |a, b| a + b);
        self.total = [0, 1].each(|row| fma_f32(self.total[row], factors[row], sums[row]));
    }

    /// The sum of each row's weights.
    pub fn totals(&self) -> [f32; 2] {
        strip::across_lanes(self.total, |a, b| a + b)
    }

    /// Normalises the weighted `sums`, and returns each row's log-sum-exp.
    pub fn finish<const N: usize, const W: usize>(&self, sums: &mut [[f32; W]; N], rows: &Rows) -> [f32; 2] {
        let totals = self.totals();
        let ends = [0, 1].each(|row| conclude(self.max[row], if rows.live[row] { totals[row] } else { 0.0 }));
        strip::update(sums, |sum, row, _| if rows.live[row] { sum * ends[row].0 } else { 0.0 });
        ends.each(|(_, lse)| lse)
    }
}
