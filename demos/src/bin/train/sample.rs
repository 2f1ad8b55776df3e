//! Continuing a prompt, a token at a time.

use crate::gpt2::Gpt2;
use crate::options::Sampling;
use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish};
use rand::SeedableRng;
use rand::distr::Distribution;
use rand::distr::weighted::WeightedIndex;
use rand_chacha::ChaCha8Rng;
use warpsmith::{Tensor, bf16};

/// Only so many of the likeliest tokens are drawn from.
const TOP_K: usize = 40;

pub struct Sample {
    /// The prompt, and what follows it.
    pub tokens: Vec<u32>,
    /// Those after each token, if they were asked for.
    pub logits: Vec<Vec<f32>>,
}

/// The `prompt` is not empty.
pub fn sample(model: &Gpt2, prompt: Vec<u32>, options: &Sampling, seed: u64) -> Result<Sample> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut reader = Reader { model, cache: model.new_cache()?, first: 0, read: 0 };
    let length = prompt.len().saturating_add(options.sample);
    let (mut tokens, mut logits) = (prompt, Vec::new());
    let bar = ProgressBar::new(options.sample as u64).with_finish(ProgressFinish::AndClear);
    while tokens.len() < length || options.logits && reader.read < length {
        let rows = reader.read(&tokens, options.logits)?;
        if let Some(last) = rows.last().filter(|_| reader.read == tokens.len() && tokens.len() < length) {
            tokens.push(choose(last, options.temperature, &mut random)?);
            bar.inc(1);
        }
        if options.logits {
            logits.extend(rows);
        }
    }
    Ok(Sample { tokens, logits })
}

/// Runs the model on a growing text, of which the cache holds the tokens `first..read`.
struct Reader<'a> {
    model: &'a Gpt2<'a>,
    cache: Tensor<bf16>,
    first: usize,
    read: usize,
}

impl Reader<'_> {
    /// Reads as many of the new `tokens` as fit. It returns the logits after `each` of them, or else the last.
    fn read(&mut self, tokens: &[u32], each: bool) -> Result<Vec<Vec<f32>>> {
        let (Gpt2 { stream, config, .. }, mut start) = (self.model, self.read);
        if self.read - self.first == config.positions {
            // Keys depend on their positions, so a full cache cannot slide. It starts again from its newer half.
            self.first = self.read + 1 - config.positions.div_ceil(2);
            start = self.first;
        }
        let end = tokens.len().min(self.first + config.positions);
        let ids = stream.upload(&tokens[start..end], [1, end - start])?;
        let hidden = self.model.extend(&mut self.cache, start - self.first, ids.view())?;
        let first_wanted = if each { self.read } else { end - 1 };
        self.read = end;

        let logits = stream.download(&self.model.exact_logits(hidden.slice(0, first_wanted - start..)?)?)?;
        ensure!(logits.iter().all(|logit| logit.is_finite()), "the model's logits are not finite");
        Ok(logits.chunks(config.vocabulary).map(<[f32]>::to_vec).collect())
    }
}

fn choose(logits: &[f32], temperature: f64, random: &mut ChaCha8Rng) -> Result<u32> {
    let mut likeliest: Vec<(u32, f32)> = (0..).zip(logits.iter().copied()).collect();
    let order = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    if likeliest.len() > TOP_K {
        likeliest.select_nth_unstable_by(TOP_K, order);
        likeliest.truncate(TOP_K);
    }
    likeliest.sort_unstable_by(order);
    let (best, highest) = likeliest[0];
    if temperature == 0.0 {
        return Ok(best);
    }
    let odds = likeliest.iter().map(|(_, logit)| (f64::from(logit - highest) / temperature).exp());
    Ok(likeliest[WeightedIndex::new(odds)?.sample(random)].0)
}
