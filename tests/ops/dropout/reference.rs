//! Philox4x32-10 and dropout's rule, written from their definitions, one word at a time.

use crate::support::Array;
use warpsmith::Philox;

#[derive(Clone, Copy, Debug)]
pub struct Sequence {
    pub seed: u64,
    pub subsequence: u64,
    pub offset: u64,
}

impl Sequence {
    pub fn philox(self) -> Philox {
        Philox::new(self.seed, self.subsequence).offset(self.offset)
    }

    pub fn word(self, index: usize) -> u32 {
        let n = self.offset.wrapping_add(index as u64);
        block(u128::from(self.subsequence) << 64 | u128::from(n / 4), self.seed)[n as usize % 4]
    }

    pub fn mask(self, p: f64, len: usize) -> Vec<u8> {
        let threshold = (p * 2f64.powi(32)).floor() as u64;
        (0..len).map(|index| u8::from(u64::from(self.word(index)) >= threshold)).collect()
    }

    pub fn dropout(self, p: f64, x: &Array) -> Array {
        let kept = x.values.iter().zip(self.mask(p, x.values.len()));
        Array::new(&x.shape, kept.map(|(x, kept)| if kept == 1 { x / (1.0 - p) } else { 0.0 }).collect())
    }
}

fn block(counter: u128, key: u64) -> [u32; 4] {
    let start = [0, 32, 64, 96].map(|shift| (counter >> shift) as u32);
    (0..10u32).fold(start, |[a, b, c, d], round| {
        let low_key = (key as u32).wrapping_add(round.wrapping_mul(0x9e3779b9));
        let high_key = ((key >> 32) as u32).wrapping_add(round.wrapping_mul(0xbb67ae85));
        let (first, second) = (0xd2511f53 * u64::from(a), 0xcd9e8d57 * u64::from(c));
        [
            (second >> 32) as u32 ^ b ^ low_key,
            second as u32,
            (first >> 32) as u32 ^ d ^ high_key,
            first as u32,
        ]
    })
}

#[test]
fn the_reference_gives_the_published_vectors() {
    assert_eq!(block(0, 0), [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]);
    assert_eq!(block(u128::MAX, u64::MAX), [0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd]);
    assert_eq!(
        block(0x03707344_13198a2e_85a308d3_243f6a88, 0x299f31d0_a4093822),
        [0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1]
    );
}
