//! A model's `config.json`. Whatever would call for another computation is refused.

use crate::quantization::Quantization;
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use std::f64::consts::TAU;
use std::num::NonZero;
use std::path::Path;
use warpsmith::Activation;
use warpsmith_demos::model_files::{CONFIG, QUANTIZATION, expect_values, read_quantized_config, typed};

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    Llama,
    Qwen3,
    #[serde(rename = "qwen3_moe")]
    Qwen3Moe,
    Gemma2,
}

#[derive(Deserialize)]
pub struct Config {
    pub model_type: Family,
    pub vocab_size: NonZero<usize>,
    pub hidden_size: NonZero<usize>,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    num_attention_heads: NonZero<usize>,
    num_key_value_heads: Option<NonZero<usize>>,
    head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    pub tie_word_embeddings: bool,
    pub attention_bias: bool,
    query_pre_attn_scalar: Option<f64>,
    pub attn_logit_softcapping: Option<f64>,
    pub final_logit_softcapping: Option<f64>,
    sliding_window: Option<NonZero<usize>>,
    use_sliding_window: bool,
    max_window_layers: usize,
    layer_types: Option<Vec<LayerType>>,
    #[serde(skip)]
    experts: Option<Experts>,
    #[serde(skip)]
    pub quantization: Option<Quantization>,
    /// The whole file, over its family's defaults.
    #[serde(skip)]
    pub json: Value,
}

#[derive(Deserialize)]
pub struct Experts {
    pub num_experts: usize,
    pub num_experts_per_tok: usize,
    pub moe_intermediate_size: usize,
    pub norm_topk_prob: bool,
    decoder_sparse_step: NonZero<usize>,
    mlp_only_layers: Option<Vec<usize>>,
}

impl Experts {
    fn read(json: &Value) -> Result<Self> {
        let (mut json, [old, new]) = (json.clone(), ["num_experts", "num_local_experts"]);
        if let (Some(a), Some(b)) = (json.get(old), json.get(new)) {
            ensure!(a == b, "{old} is {a}, and {new} is {b}");
        }
        json[old] = json.get(old).or(json.get(new)).cloned().unwrap_or(128.into());
        let experts: Self = typed(&json)?;
        let (count, chosen) = (experts.num_experts, experts.num_experts_per_tok);
        ensure!(
            count == 0 || (1..=count.min(32)).contains(&chosen),
            "num_experts_per_tok is {chosen}, and only 1 to {} are implemented",
            count.min(32)
        );
        Ok(experts)
    }
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

#[derive(Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
enum Scaling {
    Default,
    Linear { factor: f64 },
    Llama3 { factor: f64, low_freq_factor: f64, high_freq_factor: f64, original_max_position_embeddings: f64 },
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        Self::from_json(read_quantized_config(folder, &["llama", "qwen3", "qwen3_moe", "gemma2"])?)
            .context(CONFIG)
    }

    fn from_json(given: Value) -> Result<Self> {
        // The defaults of `transformers`, and the keys that it reads for other families alone.
        let caps = ["attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"];
        let (class, defaults, foreign) = match typed(&given["model_type"])? {
            Family::Llama => ("Llama", json!({}), [&caps[..], &["sliding_window"]].concat()),
            Family::Qwen3 => {
                let defaults = json!({"num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32768, "sliding_window": 4096});
                ("Qwen3", defaults, caps.into())
            }
            Family::Qwen3Moe => {
                let defaults = json!({
                    "num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096, "num_experts_per_tok": 8,
                    "moe_intermediate_size": 768, "norm_topk_prob": false, "decoder_sparse_step": 1,
                });
                ("Qwen3Moe", defaults, caps.into())
            }
            Family::Gemma2 => {
                let defaults = json!({
                    "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": true,
                    "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50, "final_logit_softcapping": 30, "sliding_window": 4096,
                });
                ("Gemma2", defaults, vec![])
            }
        };
        let mut json = json!({
            "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "tie_word_embeddings": false, "attention_bias": false,
            "rope_theta": 1e4, "use_sliding_window": false, "max_window_layers": 28, "hidden_act": "silu",
            "hidden_activation": "gelu_pytorch_tanh",
        });
        for (key, value) in [defaults, given].iter().filter_map(Value::as_object).flatten() {
            json[key] = value.clone();
        }
        let implemented = [
            ("architectures", json!([[format!("{class}ForCausalLM")], null])),
            ("mlp_bias", json!([false, null])),
            ("is_causal", json!([true, null])),
            ("use_bidirectional_attention", json!([false, null])),
            ("rope_interleaved", json!([false, null])),
            ("partial_rotary_factor", json!([1.0, 1, null])),
        ];
        expect_values(&json, &implemented)?;
        expect_values(&json, &Vec::from_iter(foreign.into_iter().map(|key| (key, json!([null])))))?;

        let mut config = Self { json: json.clone(), ..typed(&json)? };
        config.experts = (config.model_type == Family::Qwen3Moe).then(|| Experts::read(&json)).transpose()?;
        config.quantization = Quantization::read(&json[QUANTIZATION]).context(QUANTIZATION)?;
        let [heads, key_heads, size] = config.heads();
        ensure!(
            heads.is_multiple_of(key_heads),
            "num_key_value_heads: {key_heads} does not divide the {heads} heads"
        );
        ensure!(
            (1..=256).contains(&size) && size.is_multiple_of(8),
            "head_dim is {size}, and only multiples of 8 up to 256 are implemented"
        );
        let layers = config.num_hidden_layers;
        ensure!(
            config.layer_types.as_ref().is_none_or(|types| types.len() == layers),
            "layer_types: expected {layers} of them"
        );
        (0..config.layer_types.as_ref().map_or(0, Vec::len))
            .try_for_each(|layer| config.window(layer).map(drop))?;
        for key in caps {
            ensure!(json[key].as_f64().is_none_or(|value| value > 0.0), "{key} must be positive");
        }
        ensure!(config.rms_norm_eps >= 0.0, "rms_norm_eps must not be negative");
        config.activation().and(config.frequencies())?;
        Ok(config)
    }

    /// Those of the queries, those of the keys, and their size.
    pub fn heads(&self) -> [usize; 3] {
        let (heads, hidden) = (self.num_attention_heads, self.hidden_size.get());
        [
            heads.get(),
            self.num_key_value_heads.unwrap_or(heads).get(),
            self.head_dim.unwrap_or(hidden / heads),
        ]
    }

    pub fn scale(&self) -> f64 {
        self.query_pre_attn_scalar.unwrap_or(self.heads()[2] as f64).sqrt().recip()
    }

    pub fn window(&self, layer: usize) -> Result<Option<usize>> {
        let window = self
            .sliding_window
            .filter(|_| self.model_type == Family::Gemma2 || self.use_sliding_window)
            .map(NonZero::get);
        Ok(match (&self.layer_types, self.model_type) {
            (Some(types), _) if types[layer] == LayerType::FullAttention => None,
            (Some(_), _) => {
                Some(window.context("layer_types has a sliding_attention, and no sliding_window is in use")?)
            }
            (None, Family::Gemma2) => window.filter(|_| layer.is_multiple_of(2)),
            (None, Family::Qwen3Moe) => window,
            (None, _) => window.filter(|_| layer >= self.max_window_layers),
        })
    }

    pub fn experts_in(&self, layer: usize) -> Option<&Experts> {
        self.experts.as_ref().filter(|experts| {
            experts.num_experts > 0
                && (layer + 1) % experts.decoder_sparse_step == 0
                && !experts.mlp_only_layers.iter().flatten().any(|&dense| dense == layer)
        })
    }

    pub fn activation(&self) -> Result<Activation> {
        let key = if self.model_type == Family::Gemma2 { "hidden_activation" } else { "hidden_act" };
        Ok(match self.json[key].as_str() {
            Some("silu" | "swish") => Activation::Silu,
            Some("gelu_pytorch_tanh" | "gelu_new") => Activation::GeluTanh,
            Some("gelu") => Activation::Gelu,
            Some("relu") => Activation::Relu,
            _ => bail!(
                "the {key} {} is not implemented: expected silu, gelu, gelu_pytorch_tanh or relu",
                self.json[key]
            ),
        })
    }

    /// The angle by which each pair of a head turns from one position to the next.
    pub fn frequencies(&self) -> Result<Vec<f64>> {
        let is_newer = [Value::Null, json!({})].contains(&self.json["rope_scaling"]);
        let key = if is_newer { "rope_parameters" } else { "rope_scaling" };
        let mut rope = typed::<Option<_>>(&self.json[key]).context(key)?.map_or(json!({}), Value::Object);
        expect_values(&rope, &[("partial_rotary_factor", json!([1.0, 1, null]))]).context(key)?;
        ensure!(
            rope.as_object().into_iter().flatten().all(|(_, value)| !value.is_object()),
            "{key} for each layer type are not implemented"
        );
        rope["rope_type"] = rope.get("rope_type").or(rope.get("type")).cloned().unwrap_or("default".into());
        let original = "original_max_position_embeddings";
        let given = self.json.get(original).or(rope.get(original)).cloned();
        rope[original] = given.unwrap_or(self.max_position_embeddings.into());
        let base: f64 =
            typed(rope.get("rope_theta").unwrap_or(&self.json["rope_theta"])).context("rope_theta")?;
        let (scaling, pairs) = (typed(&rope).context(key)?, self.heads()[2] / 2);
        let scaled = |plain: f64| match scaling {
            Scaling::Default => plain,
            Scaling::Linear { factor } => plain / factor,
            Scaling::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_max_position_embeddings: context,
            } => {
                // Fast pairs keep their frequency, slow ones are slowed by the factor, and those between are blended.
                let kept = ((context * plain / TAU - low) / (high - low)).clamp(0.0, 1.0);
                plain * (kept + (1.0 - kept) / factor)
            }
        };
        let frequencies =
            Vec::from_iter((0..pairs).map(|pair| scaled(base.powf(-(pair as f64) / pairs as f64))));
        ensure!(
            frequencies.iter().all(|frequency| frequency.is_finite()),
            "rope_theta and {key} give a frequency that is not finite"
        );
        Ok(frequencies)
    }
}
