//! Batches of more than 2^32 elements, whose last sample can be compared with that sample alone.

use super::{Array, bits};
use warpsmith::{Stream, Tensor, copy_into, f16};

/// So many samples of 4096 elements pass 2^32.
pub const HUGE_BATCH: usize = 1_048_641;

/// A random batch of one sample of `shape`.
pub fn lone_sample(stream: &Stream, shape: &[usize]) -> Tensor<f16> {
    stream.upload(&Array::random::<f16>(shape, 1).elements(), [&[1], shape].concat()).unwrap()
}

/// Zeros, and then `sample`.
pub fn huge_batch_ending_in(stream: &Stream, sample: &Tensor<f16>) -> Tensor<f16> {
    let mut batch = stream.zeros([&[HUGE_BATCH], &sample.shape()[1..]].concat()).unwrap();
    copy_into(stream, sample, batch.view_mut().slice(0, HUGE_BATCH - 1..).unwrap()).unwrap();
    batch
}

#[track_caller]
pub fn assert_ends_in(stream: &Stream, batch: &Tensor<f16>, sample: &Tensor<f16>) {
    let last = batch.select(0, HUGE_BATCH - 1).unwrap();
    assert!(bits(stream, last) == bits(stream, sample), "the last sample differs from that sample alone");
}
