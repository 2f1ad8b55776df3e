//! Writing what a reduction found.

use super::Kind;
use warpsmith_blocks::element::Float;
use warpsmith_blocks::output::{Output, store_pack};
use warpsmith_blocks::real::Real;
use warpsmith_simt::Global;
use warpsmith_simt::compact::Each;

/// The dense outputs of a launch.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Results {
    /// What the inputs of a maximum are multiplied by.
    pub sign: f64,
    /// What the values are divided by.
    pub divisor: f64,
    /// The values. Its base is null if they are not wanted.
    pub values: Output,
    /// Where argmax writes its indices.
    pub indices: Global<u8>,
    /// Whether those have 64 bits rather than 32.
    pub wide_indices: bool,
}

impl Results {
    /// Writes the aligned pack that starts at element `at`.
    pub(super) fn store<R: Real + Float<Real = R>, const V: usize>(
        &self,
        kind: Kind,
        at: usize,
        values: [R; V],
        indices: impl FnOnce() -> [u64; V],
    ) {
        if !self.values.base.is_null() {
            let divisor = R::of(self.divisor);
            // Only a mean needs a division. Any other divisor is its own reciprocal.
            let is_mean = kind == Kind::Sum && divisor != R::ONE;
            self.values
                .store(at, values.each(|value| if is_mean { value / divisor } else { value * divisor }));
        }
        if kind == Kind::Argmax {
            match (indices(), self.wide_indices) {
                (indices, true) => store_pack(self.indices.cast().offset(at), indices),
                (indices, false) => {
                    store_pack(self.indices.cast().offset(at), indices.each(|index| index as u32))
                }
            }
        }
    }
}
