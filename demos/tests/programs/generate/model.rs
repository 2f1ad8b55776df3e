//! Tiny random decoders: their files, and their forward pass in f64.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use tempfile::{TempDir, tempdir};
use warpsmith::f16;
use warpsmith_demos::{HostTensor, TensorFile};

const HIDDEN: usize = 32;
const INNER: usize = 40;
const HEADS: usize = 4;
const KEY_HEADS: usize = 2;
const SIZE: usize = 8;
const LAYERS: usize = 2;
const EXPERTS: usize = 5;
const EPS: f64 = 1e-3;
const BASE: f64 = 50.0;
pub const WINDOW: usize = 5;
pub const WORDS: [&str; 12] =
    ["<s>", "</s>", "user", "system", "bot", "a", "red", "fox", "saw", "the", "hen", "?"];

pub struct Model {
    folder: TempDir,
    pub config: Value,
    pub weights: BTreeMap<String, (Vec<usize>, Vec<f64>)>,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn capped(x: f64, cap: &Value) -> f64 {
    cap.as_f64().map_or(x, |cap| cap * (x / cap).tanh())
}

impl Model {
    /// Each family has the settings that set it apart. The Llama has two shards.
    pub fn new(family: &str) -> Self {
        let mut config = json!({
            "model_type": family, "dtype": "float16", "vocab_size": WORDS.len(), "hidden_size": HIDDEN, "intermediate_size": INNER,
            "num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS, "head_dim": SIZE,
            "rms_norm_eps": EPS, "max_position_embeddings": 100, "rope_parameters": {"rope_theta": BASE},
        });
        let (own, norms): (_, &[_]) = match family {
            "llama" => (
                json!({"attention_bias": true, "rope_theta": BASE, "rope_scaling": {"type": "linear", "factor": 2}}),
                &[],
            ),
            "qwen3" => (
                json!({"use_sliding_window": true, "sliding_window": WINDOW, "max_window_layers": 1}),
                &[("self_attn.q_norm", SIZE), ("self_attn.k_norm", SIZE)],
            ),
            "qwen3_moe" => (
                json!({
                    "use_sliding_window": true, "sliding_window": WINDOW, "num_local_experts": EXPERTS, "num_experts_per_tok": 2,
                    "moe_intermediate_size": INNER, "mlp_only_layers": [0],
                }),
                &[("self_attn.q_norm", SIZE), ("self_attn.k_norm", SIZE)],
            ),
            _ => (
                json!({"sliding_window": WINDOW, "query_pre_attn_scalar": 3, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 4}),
                &[("pre_feedforward_layernorm", HIDDEN), ("post_feedforward_layernorm", HIDDEN)],
            ),
        };
        own.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());

        let mut shapes = vec![
            ("model.embed_tokens.weight".to_owned(), vec![WORDS.len(), HIDDEN]),
            ("model.norm.weight".into(), vec![HIDDEN]),
        ];
        shapes.extend((family != "gemma2").then(|| ("lm_head.weight".into(), vec![WORDS.len(), HIDDEN])));
        for layer in 0..LAYERS {
            let mut add = |name: String, shape: &[usize]| {
                shapes.push((format!("model.layers.{layer}.{name}"), shape.into()))
            };
            for (name, width) in
                [("input_layernorm", HIDDEN), ("post_attention_layernorm", HIDDEN)].iter().chain(norms)
            {
                add(format!("{name}.weight"), &[*width]);
            }
            for (name, rows) in
                [("q", HEADS * SIZE), ("k", KEY_HEADS * SIZE), ("v", KEY_HEADS * SIZE), ("o", HIDDEN)]
            {
                add(format!("self_attn.{name}_proj.weight"), &[rows, HIDDEN]);
                (family == "llama").then(|| add(format!("self_attn.{name}_proj.bias"), &[rows]));
            }
            for (name, shape) in
                [("up", [INNER, HIDDEN]), ("gate", [INNER, HIDDEN]), ("down", [HIDDEN, INNER])]
            {
                if family == "qwen3_moe" && layer == 1 {
                    (0..EXPERTS)
                        .for_each(|expert| add(format!("mlp.experts.{expert}.{name}_proj.weight"), &shape));
                    (name == "gate").then(|| add("mlp.gate.weight".into(), &[EXPERTS, HIDDEN]));
                } else {
                    add(format!("mlp.{name}_proj.weight"), &shape);
                }
            }
        }
        let mut random = SmallRng::seed_from_u64(1);
        let weights = shapes.into_iter().map(|(name, shape)| {
            let range = if shape.len() == 1 { 0.5..1.5 } else { -0.4..0.4 };
            let values = (0..shape.iter().product())
                .map(|_| f16::from_f64(random.random_range(range.clone())).to_f64())
                .collect();
            (name, (shape, values))
        });
        let model = Self { folder: tempdir().unwrap(), config, weights: weights.collect() };
        model.write("config.json", &model.config);
        model.write_weights(if family == "llama" {
            &["one.safetensors", "two.safetensors"]
        } else {
            &["model.safetensors"]
        });
        model
    }

    fn write_weights(&self, names: &[&str]) {
        let (mut files, mut index) =
            (Vec::from_iter(names.iter().map(|_| TensorFile::default())), Map::new());
        for (number, (name, (shape, values))) in self.weights.iter().enumerate() {
            let elements = Vec::from_iter(values.iter().map(|&value| f16::from_f64(value)));
            files[number % names.len()].tensors.insert(name.clone(), HostTensor::new(&elements, shape));
            index.insert(name.clone(), names[number % names.len()].into());
        }
        files.iter().zip(names).for_each(|(file, name)| file.write(&self.file(name)).unwrap());
        if names.len() > 1 {
            self.write("model.safetensors.index.json", &json!({"weight_map": index}));
        }
    }

    pub fn with_weights_times(mut self, factor: f64) -> Self {
        self.weights.values_mut().flat_map(|(_, values)| values).for_each(|value| *value *= factor);
        self.write_weights(&["model.safetensors"]);
        self
    }

    /// With a token for each word, and `<s>` before a text.
    pub fn with_tokenizer(self) -> Self {
        let special = |id: usize| json!({"id": id, "content": WORDS[id], "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
        let first = json!({"SpecialToken": {"id": "<s>", "type_id": 0}});
        let text = |id| json!({"Sequence": {"id": id, "type_id": 0}});
        let tokenizer = json!({
            "version": "1.0", "added_tokens": [special(0), special(1)], "pre_tokenizer": {"type": "WhitespaceSplit"},
            "post_processor": {
                "type": "TemplateProcessing", "single": [first, text("A")], "pair": [text("A"), text("B")],
                "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
            },
            "model": {"type": "WordLevel", "unk_token": "?", "vocab": Map::from_iter((0..WORDS.len()).map(|id| (WORDS[id].into(), id.into())))},
        });
        self.write("tokenizer.json", &tokenizer);
        self
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    pub fn write(&self, name: &str, json: &Value) {
        fs::write(self.file(name), json.to_string()).unwrap();
    }

    /// Those that follow each of `ids`.
    pub fn logits(&self, ids: &[u32]) -> Vec<Vec<f64>> {
        let (is_gemma, table) =
            (self.config["model_type"] == "gemma2", &self.weights["model.embed_tokens.weight"].1);
        let factor = if is_gemma { f16::from_f64((HIDDEN as f64).sqrt()).to_f64() } else { 1.0 };
        let mut xs =
            Vec::from_iter(ids.iter().map(|&id| {
                Vec::from_iter(table[id as usize * HIDDEN..][..HIDDEN].iter().map(|x| x * factor))
            }));
        for layer in 0..LAYERS {
            let name = |part: &str| format!("model.layers.{layer}.{part}");
            let add = |x: &mut Vec<f64>, y: Vec<f64>, norm: &str| {
                let y = if is_gemma { self.norm(&name(norm), &y) } else { y };
                x.iter_mut().zip(y).for_each(|(x, y)| *x += y);
            };
            let attended = self
                .attend(layer, &Vec::from_iter(xs.iter().map(|x| self.norm(&name("input_layernorm"), x))));
            for (x, attended) in xs.iter_mut().zip(attended) {
                add(x, self.linear(&name("self_attn.o_proj"), &attended), "post_attention_layernorm");
                let normed = self.norm(
                    &name(if is_gemma { "pre_feedforward_layernorm" } else { "post_attention_layernorm" }),
                    x,
                );
                add(x, self.feed_forward(&name("mlp"), &normed), "post_feedforward_layernorm");
            }
        }
        let logits = |x: &Vec<f64>| {
            self.linear(if is_gemma { "model.embed_tokens" } else { "lm_head" }, &self.norm("model.norm", x))
        };
        xs.iter()
            .map(|x| {
                logits(x)
                    .into_iter()
                    .map(|logit| capped(logit, &self.config["final_logit_softcapping"]))
                    .collect()
            })
            .collect()
    }

    fn feed_forward(&self, name: &str, x: &[f64]) -> Vec<f64> {
        if self.weights.contains_key(&format!("{name}.gate.weight")) {
            let scores = Vec::from_iter(self.linear(&format!("{name}.gate"), x).into_iter().map(f64::exp));
            let mut experts = Vec::from_iter(0..EXPERTS);
            experts.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            let [first, second] = [0, 1].map(|choice| {
                let (y, weight) = (
                    self.feed_forward(&format!("{name}.experts.{}", experts[choice]), x),
                    scores[experts[choice]],
                );
                Vec::from_iter(y.iter().map(|y| y * weight / scores.iter().sum::<f64>()))
            });
            return first.iter().zip(second).map(|(a, b)| a + b).collect();
        }
        let [up, gate] = ["up", "gate"].map(|part| self.linear(&format!("{name}.{part}_proj"), x));
        let rate = |x: f64| match self.config["model_type"] == "gemma2" {
            true => (8.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3)),
            false => x,
        };
        let gated =
            Vec::from_iter(up.iter().zip(gate).map(|(up, gate)| up * gate / (1.0 + (-rate(gate)).exp())));
        self.linear(&format!("{name}.down_proj"), &gated)
    }

    fn attend(&self, layer: usize, xs: &[Vec<f64>]) -> Vec<Vec<f64>> {
        let (family, slowing) =
            (&self.config["model_type"], self.config["rope_scaling"]["factor"].as_f64().unwrap_or(1.0));
        let heads = |part: &str, position: usize| {
            let name = |kind| format!("model.layers.{layer}.self_attn.{part}_{kind}");
            let turn = |head: &[f64]| {
                let head = if self.weights.contains_key(&name("norm.weight")) {
                    self.norm(&name("norm"), head)
                } else {
                    head.into()
                };
                Vec::from_iter((0..SIZE).map(|i| {
                    let (sin, cos) = (position as f64 / slowing
                        * BASE.powf(-2.0 * (i % (SIZE / 2)) as f64 / SIZE as f64))
                    .sin_cos();
                    head[i] * cos + head[(i + SIZE / 2) % SIZE] * if i < SIZE / 2 { -sin } else { sin }
                }))
            };
            Vec::from_iter(
                self.linear(&name("proj"), &xs[position])
                    .chunks(SIZE)
                    .map(|head| if part == "v" { head.into() } else { turn(head) }),
            )
        };
        let [q, k, v] =
            ["q", "k", "v"].map(|part| Vec::from_iter((0..xs.len()).map(|position| heads(part, position))));
        let window =
            if family == "qwen3_moe" || family == ["gemma2", "qwen3"][layer] { WINDOW } else { usize::MAX };
        let scale = self.config["query_pre_attn_scalar"].as_f64().unwrap_or(SIZE as f64).sqrt().recip();
        let attend = |query: usize, at: usize| {
            let (keys, head) = ((query + 1).saturating_sub(window)..=query, at / SIZE * KEY_HEADS / HEADS);
            let weight = |key: usize| {
                capped(
                    scale * dot(&q[query][at / SIZE], &k[key][head]),
                    &self.config["attn_logit_softcapping"],
                )
                .exp()
            };
            keys.clone().map(|key| weight(key) * v[key][head][at % SIZE]).sum::<f64>()
                / keys.map(weight).sum::<f64>()
        };
        (0..xs.len()).map(|query| (0..HEADS * SIZE).map(|at| attend(query, at)).collect()).collect()
    }

    fn linear(&self, name: &str, x: &[f64]) -> Vec<f64> {
        let bias = |row: usize| self.weights.get(&format!("{name}.bias")).map_or(0.0, |(_, bias)| bias[row]);
        self.weights[&format!("{name}.weight")]
            .1
            .chunks(x.len())
            .enumerate()
            .map(|(row, weights)| dot(weights, x) + bias(row))
            .collect()
    }

    fn norm(&self, name: &str, x: &[f64]) -> Vec<f64> {
        let (rms, one) =
            ((dot(x, x) / x.len() as f64 + EPS).sqrt(), f64::from(self.config["model_type"] == "gemma2"));
        x.iter()
            .zip(&self.weights[&format!("{name}.weight")].1)
            .map(|(x, weight)| x / rms * (one + weight))
            .collect()
    }
}
