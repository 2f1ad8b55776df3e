//! From the last layer to one vector for each sentence: the mean over its tokens.

use anyhow::ensure;
use serde::Deserialize;
use serde_json::json;
use warpsmith::*;
use warpsmith_demos::model_files::{Object, typed};

#[derive(Deserialize)]
pub struct Pooling {
    /// Whether the prompt's tokens count. They do unless it is `false`.
    include_prompt: Option<bool>,
    /// Whether the vector is then scaled to unit length.
    #[serde(skip)]
    normalizes: bool,
}

impl Pooling {
    /// `config` names its mode, or in old files has a flag for each mode.
    pub fn new(config: Object, normalizes: bool) -> anyhow::Result<Self> {
        for (key, value) in &config {
            let is_mean = match key.strip_prefix("pooling_mode") {
                None | Some("_mean_tokens") => true,
                Some("") => value == "mean" || *value == json!(["mean"]),
                Some(_) => value == false,
            };
            ensure!(is_mean, "{key} is {value}, and only mean pooling is implemented");
        }
        Ok(Self { normalizes, ..typed(&config.into())? })
    }

    /// From `[sentences, tokens, hidden]` to `[sentences, hidden]`. A sentence with no token to count gets zeros.
    pub fn pool<T: Float>(
        &self,
        stream: &Stream,
        x: &Tensor<T>,
        sentences: &[Vec<u32>],
        prompt_length: usize,
    ) -> Result<Tensor<f32>> {
        let [batch, longest, hidden] = [0, 1, 2].map(|axis| x.shape()[axis]);
        let first = if self.include_prompt == Some(false) { prompt_length } else { 0 };
        let counted = || sentences.iter().map(|ids| first..ids.len());
        let is_counted =
            counted().flat_map(|range| (0..longest).map(move |position| range.contains(&position)));
        let is_counted: Vec<T> = is_counted.map(|is_counted| T::from_f64(is_counted.into())).collect();
        let mut sums = stream.zeros::<f32>([batch, 1, hidden])?;
        matmul_into(stream, &stream.upload(&is_counted, [batch, 1, longest])?, x, &mut sums)?;
        let sums = sums.select(1, 0)?;

        if self.normalizes {
            // The sum points the same way as the mean.
            let unit_mean_square = RmsNorm::new(1e-24).forward(stream, sums)?;
            return mul_scalar(stream, &unit_mean_square, (hidden as f64).sqrt().recip());
        }
        let counts: Vec<f32> = counted().map(|range| range.len().max(1) as f32).collect();
        div(stream, sums, &stream.upload(&counts, [batch, 1])?)
    }
}
