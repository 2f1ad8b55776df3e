//! The launches for one channel in each group.

pub mod rolling;
pub mod strips;

use super::layouts::in_packs;
use super::pass::{Ending, imagined};
use crate::Result;
use crate::matmul::launch::in_splits;
use crate::matmul::problem::as_matrix;
use warpsmith_blocks::gemm::conv::depthwise::Partials;
use warpsmith_runtime::kit::{Call, Operand};

/// With more, a block would have too few places to share their pixels.
const MOST_PACKS_TOGETHER: usize = 32;

/// A `weight` as one image, in packs.
pub fn by_taps(call: &mut Call, weight: &Operand) -> Result<Operand> {
    in_packs(call, &weight.with(weight.layout.transpose(0, 3)?))
}

/// The sets that so many `channels` make, in packs of so many `lanes`, and the packs of each.
fn sets_of(channels: usize, lanes: usize) -> (usize, u32) {
    let sets = channels.div_ceil(lanes * MOST_PACKS_TOGETHER);
    (sets, channels.div_ceil(lanes * sets) as u32)
}

/// Has `launch` leave so many `splits` of partial sums, and adds them up in `dweight`.
fn in_partials(
    call: &mut Call,
    [dy, dweight]: [&Operand; 2],
    (splits, packs_together): (usize, u32),
    launch: impl FnOnce(&mut Call, Partials) -> Result<()>,
) -> Result<()> {
    let (by_taps, unread) = (dweight.with(dweight.layout.transpose(0, 3)?), imagined(dy, [1; 4]));
    let [channels, down, across] = [0, 1, 2].map(|axis| dweight.shape()[axis] as u32);
    let is_matrix = by_taps.layout.merged_stride(0..3).is_some();
    let out = as_matrix(if is_matrix { by_taps } else { call.staged(&by_taps, false)? });
    in_splits(call, &Ending::bare(out).of(unread, unread), splits, |call, bare| {
        launch(call, Partials { start: bare.out.pointer(), taps: [down, across], channels, packs_together })
    })
}
