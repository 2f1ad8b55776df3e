//! The text to learn, and the batches that are drawn from it.

use crate::options::Settings;
use anyhow::{Result, ensure};
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use std::ops::Range;

pub const BUILT_IN: &str = include_str!("lighthouse.txt");

pub struct Text {
    pub tokens: Vec<u32>,
}

/// Windows of a text, each as long as the context.
pub struct Batch {
    /// Where each starts in the text, for all ranks.
    pub starts: Vec<usize>,
    /// The tokens of this rank's windows, and then the token after each of those.
    pub tokens_and_targets: Vec<u32>,
}

impl Text {
    pub fn expect_room(&self, context: usize) -> Result<()> {
        let length = self.tokens.len();
        ensure!(length > context, "the text has {length} tokens, and a --context of {context} needs more");
        Ok(())
    }

    /// A batch depends on the seed and the step alone, so a checkpoint needs no place in the text.
    pub fn batch(
        &self,
        &Settings { seed, batch, context, .. }: &Settings,
        step: u64,
        own: Range<usize>,
    ) -> Batch {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(step);
        let choices = (self.tokens.len() - context) as u64;
        let starts: Vec<usize> = (0..batch).map(|_| (random.next_u64() % choices) as usize).collect();
        let windows = [0, 1].map(|shift| {
            starts[own.clone()].iter().map(move |start| &self.tokens[start + shift..][..context])
        });
        Batch { tokens_and_targets: windows.into_iter().flatten().collect::<Vec<_>>().concat(), starts }
    }

    /// FNV-1a, a token at a time.
    pub fn fingerprint(&self) -> String {
        let mix = |hash: u64, &token: &u32| (hash ^ u64::from(token)).wrapping_mul(0x100_0000_01b3);
        format!("{:016x}", self.tokens.iter().fold(0xcbf2_9ce4_8422_2325, mix))
    }
}
