//! Keeps the scores' gradients inside f16's range, which they can pass while `dq` and `dk` do not.
//!
//! Each row has a power of two that its gradients are multiplied by before they are rounded. Where a tile would
//! overflow, that factor falls, and the row's sums so far fall with it. bf16 has the range of f32, and needs none.

use super::Half;
use core::marker::PhantomData;
use warpsmith_blocks::element::Type;
use warpsmith_blocks::real::Real;
use warpsmith_blocks::tile::strip::{self, Packed, Strip};
use warpsmith_simt::compact::Each;
use warpsmith_simt::float::{abs_f32, max_f32};
use warpsmith_simt::{warp, wgmma};

/// Half of what f16 rounds to infinity.
const LIMIT: f32 = (1 << 15) as f32;

/// The factors of a lane's two rows.
pub(super) struct Headroom<T> {
    factors: [f32; 2],
    element: PhantomData<T>,
}

impl<T: Half> Headroom<T> {
    const IS_NEEDED: bool = matches!(T::TYPE, Type::F16);

    /// A `scale` above 1 is applied early, lest gradients underflow that it would bring back.
    pub fn new(scale: f32) -> Self {
        let factor = if Self::IS_NEEDED { max_f32(scale.binade(), 1.0) } else { 1.0 };
        Self { factors: [factor; 2], element: PhantomData }
    }

    /// Rounds `gradients`, whose products will be added to `sums`. No product may be under way into those.
    pub fn round<const N: usize, const P: usize>(
        &mut self,
        mut gradients: Strip<N>,
        sums: &mut Strip<P>,
    ) -> Packed<N> {
        if Self::IS_NEEDED {
            let largest = strip::fold(&gradients, |a, b| max_f32(abs_f32(a), abs_f32(b)));
            let is_plain = |row: usize| (largest[row] <= LIMIT) & (self.factors[row] == 1.0);
            if warp::any(!(is_plain(0) & is_plain(1))) {
                let largest = strip::across_lanes(largest, max_f32);
                let steps = [0, 1].each(|row| match largest[row] * self.factors[row] {
                    size if size > LIMIT => LIMIT * Real::recip(size.binade()) * 0.5,
                    _ => 1.0,
                });
                self.factors = [0, 1].each(|row| self.factors[row] * steps[row]);
                strip::update(&mut gradients, |gradient, row, _| gradient * self.factors[row]);
                strip::update(sums, |sum, row, _| sum * steps[row]);
            }
        }
        strip::pack::<T, N>(&gradients)
    }

    /// [`round`](Self::round), kept after the wait for Hopper's last product and before the start of its next.
    pub fn round_between_products<const N: usize, const P: usize, const S: usize>(
        &mut self,
        gradients: Strip<N>,
        sums: &mut Strip<P>,
    ) -> Packed<N> {
        let pin = |sums: &mut Strip<P>| _ = Self::IS_NEEDED.then(|| wgmma::pin(strip::leading::<P, S>(sums)));
        pin(sums);
        let mut rounded = self.round(gradients, sums);
        pin(sums);
        wgmma::pin(rounded.as_flattened_mut());
        rounded
    }

    /// What each row's sums are multiplied by in the end, to give them this `scale`.
    pub fn scales(&self, scale: f32) -> [f32; 2] {
        self.factors.each(|factor| if Self::IS_NEEDED { scale * Real::recip(factor) } else { scale })
    }
}
