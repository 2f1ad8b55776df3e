//! Dropout, with and without a saved mask.

use super::{Workload, workload};
use crate::check::{Checker, Tolerance, samples, zip_with};
use crate::data::{Data, bytes};
use anyhow::Result;
use std::ops::Range;
use warpsmith::{Dropout, Float, Philox, Tensor};

const P: f64 = 0.1;
const SEED: u32 = 42;

pub fn dropout() -> Dropout {
    Dropout::new(P, Philox::new(SEED.into(), 0))
}

/// The factor of each element of a row: 0 if it is dropped.
pub fn factors(row: usize, width: usize) -> Vec<f64> {
    let factor = |word| if f64::from(word) >= (P * 2f64.powi(32)).floor() { 1.0 / (1.0 - P) } else { 0.0 };
    words(row * width..(row + 1) * width).map(factor).collect()
}

/// Philox4x32-10, written apart from the kernels' own so as to check it.
fn words(places: Range<usize>) -> impl Iterator<Item = u32> {
    places.map(|place| {
        let block = place as u64 / 4;
        let start = [block as u32, (block >> 32) as u32, 0, 0];
        let words = (0..10u32).fold(start, |[a, b, c, d], round| {
            let keys = [SEED.wrapping_add(round.wrapping_mul(0x9E37_79B9)), round.wrapping_mul(0xBB67_AE85)];
            let (a, c) = (u64::from(a) * 0xD251_1F53, u64::from(c) * 0xCD9E_8D57);
            [(c >> 32) as u32 ^ b ^ keys[0], c as u32, (a >> 32) as u32 ^ d ^ keys[1], a as u32]
        });
        words[place % 4]
    })
}

fn check<T: Float>(checker: &mut Checker, x: &Tensor<T>, y: &Tensor<T>) -> Result<()> {
    samples(x.shape()[0]).into_iter().try_for_each(|row| {
        let expected = zip_with(&checker.row(x, row)?, &factors(row, x.shape()[1]), |x, factor| x * factor);
        checker.expect_row("output", y, row, &expected)
    })
}

pub fn unmasked<T: Float>(data: &mut Data, shape: &[usize], backward: bool) -> Result<Workload> {
    workload(
        (data.input::<T>(shape)?, data.output::<T>(shape)?),
        move |stream, (x, y)| {
            if backward {
                dropout().backward_into(stream, &*x, y)
            } else {
                dropout().forward_into(stream, &*x, y)
            }
        },
        |checker, (x, y)| check(checker, x, y),
    )
}

pub fn saving_mask<T: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    workload(
        (data.input::<T>(shape)?, data.output::<T>(shape)?, data.output_of(u8::MAX, shape)?),
        |stream, (x, y, mask)| dropout().forward_saving_into(stream, &*x, y, mask),
        |checker, (x, y, mask)| {
            for row in samples(x.shape()[0]) {
                let found: Vec<f64> =
                    checker.stream.download(mask.select(0, row)?)?.into_iter().map(f64::from).collect();
                let kept: Vec<f64> =
                    factors(row, x.shape()[1]).iter().map(|factor| factor.min(1.0)).collect();
                checker.compare(&format!("mask, row {row}"), &found, &kept, Tolerance::EXACT)?;
            }
            check(checker, x, y)
        },
    )
}

pub fn from_mask<T: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    let dy = data.input::<T>(shape)?;
    let (_, mask) = dropout().forward_saving(data.stream, &dy)?;
    data.bytes_read += bytes(&mask);
    workload(
        (dy, mask, data.output::<T>(shape)?),
        |stream, (dy, mask, dx)| dropout().backward_masked_into(stream, &*dy, &*mask, dx),
        |checker, (dy, _, dx)| check(checker, dy, dx),
    )
}
