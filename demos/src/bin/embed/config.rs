//! The encoder's `config.json`. Whatever would call for another computation is refused.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use std::path::Path;
use warpsmith::Activation;
use warpsmith_demos::model_files::{CONFIG, activation, expect_values, read_config, typed};

#[derive(Deserialize)]
pub struct Config {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_attention_heads: usize,
    pub num_hidden_layers: usize,
    pub layer_norm_eps: f64,
    /// Some models have -1 for "any number".
    pub max_position_embeddings: Option<i64>,
    hidden_act: String,
    /// The whole file.
    #[serde(skip)]
    pub json: Value,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        Self::from_json(read_config(folder, &["bert"])?).context(CONFIG)
    }

    pub fn activation(&self) -> Result<Activation> {
        activation(&self.hidden_act)
    }

    fn from_json(json: Value) -> Result<Self> {
        let implemented = [
            ("position_embedding_type", json!(["absolute", null])),
            ("is_decoder", json!([false])),
            ("is_causal", json!([false, null])),
            ("add_cross_attention", json!([false])),
        ];
        expect_values(&json, &implemented)?;
        let config @ Self { hidden_size: hidden, num_attention_heads: heads, layer_norm_eps: eps, .. } =
            typed(&json)?;
        config.activation()?;
        ensure!(
            hidden > 0 && hidden.is_multiple_of(heads),
            "num_attention_heads: {heads} heads cannot share a hidden_size of {hidden}"
        );
        ensure!(eps >= 0.0, "layer_norm_eps is {eps}, and must not be negative");
        Ok(Self { json, ..config })
    }
}
