//! The JSON files that describe a model. Whatever would call for another computation is refused.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};
use std::path::Path;
use warpsmith::Activation;
use warpsmith_demos::model_files::{CONFIG, read_json};

pub const MODULES_FILE: &str = "modules.json";
pub const POOLING_FILE: &str = "1_Pooling/config.json";

#[derive(Deserialize)]
pub struct Config {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_attention_heads: usize,
    pub num_hidden_layers: usize,
    pub layer_norm_eps: f64,
    hidden_act: String,
    position_embedding_type: Option<String>,
    #[serde(default)]
    is_decoder: bool,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let json: Value = read_json(folder, CONFIG)?.with_context(|| format!("{CONFIG} is missing"))?;
        let config = Self::from_json(json).context(CONFIG)?;
        expect_mean_pooling(folder)?;
        Ok(config)
    }

    pub fn activation(&self) -> Result<Activation> {
        Ok(match self.hidden_act.as_str() {
            "gelu" => Activation::Gelu,
            "gelu_new" | "gelu_pytorch_tanh" => Activation::GeluTanh,
            "relu" => Activation::Relu,
            "silu" | "swish" => Activation::Silu,
            other => {
                bail!("the activation `{other}` is not implemented: expected gelu, gelu_new, relu or silu")
            }
        })
    }

    fn from_json(json: Value) -> Result<Self> {
        // First, since other architectures have other fields.
        let model_type = &json["model_type"];
        ensure!(model_type == "bert", "the model_type {model_type} is not implemented: expected \"bert\"");
        let config = Self::deserialize(json)?;
        config.activation()?;
        let positions = config.position_embedding_type.as_deref().unwrap_or("absolute");
        ensure!(positions == "absolute", "the position_embedding_type `{positions}` is not implemented");
        ensure!(!config.is_decoder, "is_decoder is set, and only an encoder is implemented");
        let (hidden, heads) = (config.hidden_size, config.num_attention_heads);
        ensure!(
            hidden > 0 && hidden.is_multiple_of(heads),
            "{heads} heads cannot share a hidden_size of {hidden}"
        );
        Ok(config)
    }
}

/// sentence-transformers lists what follows the encoder in two files of its own.
fn expect_mean_pooling(folder: &Path) -> Result<()> {
    for module in read_json::<Vec<Value>>(folder, MODULES_FILE)?.unwrap_or_default() {
        let class = module["type"].as_str().and_then(|path| path.rsplit('.').next());
        let is_known = matches!(class, Some("Transformer" | "Pooling" | "Normalize"));
        ensure!(is_known, "{MODULES_FILE}: the module {} is not implemented", module["type"]);
    }
    for (key, value) in read_json::<Map<String, Value>>(folder, POOLING_FILE)?.unwrap_or_default() {
        let is_mean = match key.strip_prefix("pooling_mode") {
            None | Some("_mean_tokens") => true,
            Some("") => value == "mean",
            Some(_) => value == false,
        };
        ensure!(is_mean, "{POOLING_FILE}: {key} is {value}, and only mean pooling is implemented");
    }
    Ok(())
}
