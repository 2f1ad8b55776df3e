//! A model's sizes, as `config.json` has them. Whatever would call for another computation is refused.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::Path;
use warpsmith_demos::model_files::{CONFIG, expect_values, read_config, typed};

/// The sizes of head that attention has kernels for.
const HEAD_SIZES: [usize; 3] = [32, 64, 128];
/// Below these, no count of parameters overflows.
const MOST_LAYERS: usize = 1 << 10;
const LARGEST_SIZE: usize = 1 << 24;

#[derive(Deserialize)]
pub struct Config {
    #[serde(rename = "n_layer")]
    pub layers: usize,
    #[serde(rename = "n_embd")]
    pub width: usize,
    #[serde(rename = "n_head")]
    pub heads: usize,
    #[serde(rename = "n_positions")]
    pub positions: usize,
    #[serde(rename = "vocab_size")]
    pub vocabulary: usize,
    #[serde(rename = "layer_norm_epsilon", default = "usual_eps")]
    pub eps: f64,
    n_inner: Option<usize>,
    /// The whole file, so that saving keeps what only other programs read.
    #[serde(skip)]
    pub json: Value,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        Self::from_json(read_config(folder, &["gpt2"])?).context(CONFIG)
    }

    pub fn from_json(json: Value) -> Result<Self> {
        let implemented = [
            ("activation_function", json!(["gelu_new", "gelu_pytorch_tanh", "gelu_fast"])),
            ("add_cross_attention", json!([false, null])),
            ("is_causal", json!([true])),
            ("scale_attn_by_inverse_layer_idx", json!([false, null])),
            ("scale_attn_weights", json!([true])),
            ("tie_word_embeddings", json!([true])),
        ];
        expect_values(&json, &implemented)?;
        let config: Self = typed(&json)?;
        // In `transformers`, these names overrule GPT-2's own.
        for (alias, key) in [
            ("hidden_size", "n_embd"),
            ("max_position_embeddings", "n_positions"),
            ("num_attention_heads", "n_head"),
            ("num_hidden_layers", "n_layer"),
        ] {
            let (other, own) = (json.get(alias).unwrap_or(&json[key]), &json[key]);
            ensure!(other == own, "{alias} is {other}, but {key} is {own}");
        }
        config.check_sizes()?;
        Ok(Self { json, ..config })
    }

    /// The file for a model that was trained with this `dropout`.
    pub fn to_json(&self, dropout: f64) -> Value {
        let mut json = self.json.clone();
        json["architectures"] = json!(["GPT2LMHeadModel"]);
        for (key, p) in [("resid_pdrop", dropout), ("embd_pdrop", 0.0), ("attn_pdrop", 0.0)] {
            json[key] = p.into();
        }
        for key in ["dtype", "torch_dtype"].into_iter().filter(|key| self.json.get(key).is_some()) {
            json[key] = "float32".into();
        }
        json
    }

    /// All that decides what the weights compute, by its key.
    pub fn sizes(&self) -> BTreeMap<String, Value> {
        let sizes = [
            ("n_layer", json!(self.layers)),
            ("n_embd", json!(self.width)),
            ("n_head", json!(self.heads)),
            ("n_inner", json!(self.inner_width())),
            ("n_positions", json!(self.positions)),
            ("vocab_size", json!(self.vocabulary)),
            ("layer_norm_epsilon", json!(self.eps)),
        ];
        sizes.map(|(key, value)| (key.into(), value)).into()
    }

    pub fn head_size(&self) -> usize {
        self.width / self.heads
    }

    /// The width inside an MLP.
    pub fn inner_width(&self) -> usize {
        self.n_inner.unwrap_or(self.width.saturating_mul(4))
    }

    /// The rows of the token table on the device, which keep each row of logits aligned.
    pub fn padded_vocabulary(&self) -> usize {
        self.vocabulary.next_multiple_of(64)
    }

    fn check_sizes(&self) -> Result<()> {
        let Self { layers, width, heads, positions, vocabulary, eps, .. } = *self;
        for (key, name, size, most) in [
            ("n_layer", "layers", layers, MOST_LAYERS),
            ("n_embd", "channels", width, LARGEST_SIZE),
            ("n_inner", "channels in an MLP", self.inner_width(), LARGEST_SIZE),
            ("n_positions", "positions", positions, LARGEST_SIZE),
            ("vocab_size", "tokens in the vocabulary", vocabulary, LARGEST_SIZE),
        ] {
            ensure!((1..=most).contains(&size), "expected 1 to {most} {name}, found {size} ({key})");
        }
        ensure!(
            width.is_multiple_of(heads) && HEAD_SIZES.contains(&self.head_size()),
            "a width of {width} does not give each of {heads} heads 32, 64 or 128 channels (n_embd, n_head)"
        );
        ensure!(eps >= 0.0, "layer_norm_epsilon is {eps}, and must not be negative");
        Ok(())
    }
}

fn usual_eps() -> f64 {
    1e-5
}
