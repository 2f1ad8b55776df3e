//! A model's sizes, as `config.json` has them. Whatever would call for another computation is refused.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use std::path::Path;
use warpsmith_demos::model_files::{CONFIG, read_json};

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
    fields: Map<String, Value>,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let json = read_json(folder, CONFIG)?.with_context(|| format!("{CONFIG} is missing"))?;
        Self::from_json(json).context(CONFIG)
    }

    pub fn from_json(json: Value) -> Result<Self> {
        // First, since other architectures have other fields.
        let model_type = &json["model_type"];
        ensure!(model_type == "gpt2", "the model_type {model_type} is not implemented: expected \"gpt2\"");
        for (key, implemented) in [
            ("activation_function", json!(["gelu_new", "gelu_pytorch_tanh", "gelu_fast"])),
            ("add_cross_attention", json!([false])),
            ("scale_attn_by_inverse_layer_idx", json!([false])),
            ("scale_attn_weights", json!([true])),
            ("tie_word_embeddings", json!([true])),
        ] {
            let (value, usual) = (&json[key], &implemented[0]);
            let is_known = value.is_null() || implemented.as_array().is_some_and(|all| all.contains(value));
            ensure!(is_known, "{key} is {value}, and only {usual} is implemented");
        }
        let config = Self { fields: Map::deserialize(&json)?, ..Self::deserialize(&json)? };
        config.check_sizes()?;
        Ok(config)
    }

    /// The file for a model that was trained with this `dropout`.
    pub fn to_json(&self, dropout: f64) -> Value {
        let mut json = Value::Object(self.fields.clone());
        json["architectures"] = json!(["GPT2LMHeadModel"]);
        for (key, p) in [("resid_pdrop", dropout), ("embd_pdrop", 0.0), ("attn_pdrop", 0.0)] {
            json[key] = p.into();
        }
        for key in ["dtype", "torch_dtype"].into_iter().filter(|key| self.fields.contains_key(*key)) {
            json[key] = "float32".into();
        }
        json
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
        let Self { layers, width, heads, positions, vocabulary, .. } = *self;
        for (name, size, most) in [
            ("layers", layers, MOST_LAYERS),
            ("channels", width, LARGEST_SIZE),
            ("channels in an MLP", self.inner_width(), LARGEST_SIZE),
            ("positions", positions, LARGEST_SIZE),
            ("tokens in the vocabulary", vocabulary, LARGEST_SIZE),
        ] {
            ensure!((1..=most).contains(&size), "expected 1 to {most} {name}, found {size}");
        }
        ensure!(
            width.is_multiple_of(heads) && HEAD_SIZES.contains(&self.head_size()),
            "a width of {width} does not give each of {heads} heads 32, 64 or 128 channels"
        );
        Ok(())
    }
}

fn usual_eps() -> f64 {
    1e-5
}
