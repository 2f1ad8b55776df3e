//! A tiny random BERT: its files, and its forward pass in f64.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Map, Value, json};
use std::fs;
use std::path::{Path, PathBuf};
use tempfile::{TempDir, tempdir};
use warpsmith_demos::{HostTensor, TensorFile};

pub const POSITIONS: usize = 12;
const HIDDEN: usize = 24;
const HEADS: usize = 3;
const WIDE: usize = 40;
const LAYERS: usize = 2;
const EPS: f64 = 1e-3;
/// The last has no row in the word table.
const TOKENS: [&str; 11] =
    ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "red", "fox", "saw", "the", "hen", "stray"];

type Rows = Vec<Vec<f64>>;

pub struct Model {
    folder: TempDir,
    pub weights: TensorFile,
}

impl Model {
    pub fn new() -> Self {
        let model = Self { folder: tempdir().unwrap(), weights: random_weights() };
        model.weights.write(&model.file("model.safetensors")).unwrap();
        model.write("config.json", &config());
        model.write("tokenizer.json", &tokenizer());
        model
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    pub fn write(&self, name: &str, json: &Value) {
        fs::create_dir_all(self.file(name).parent().unwrap()).unwrap();
        fs::write(self.file(name), json.to_string()).unwrap();
    }

    /// The embedding of one sentence, alone and with no padding.
    pub fn embed(&self, sentence: &str, activation: fn(f64) -> f64) -> Vec<f64> {
        let mean = self.mean(sentence, 0, activation);
        mean.iter().map(|value| value / dot(&mean, &mean).sqrt()).collect()
    }

    /// That of the last layer, from the `first` token on.
    pub fn mean(&self, sentence: &str, first: usize, activation: fn(f64) -> f64) -> Vec<f64> {
        let tokens = ["[CLS]"].into_iter().chain(sentence.split_whitespace()).chain(["[SEP]"]);
        let ids: Vec<_> =
            tokens.map(|token| TOKENS.iter().position(|&known| known == token).unwrap_or(1)).collect();
        let lookup = |name, row: &dyn Fn(usize) -> usize| -> Rows {
            let table = self.rows(&format!("embeddings.{name}_embeddings.weight"));
            (0..ids.len()).map(|place| table[row(place)].clone()).collect()
        };
        let tokens = add(&lookup("word", &|place| ids[place]), &lookup("token_type", &|_| 0));
        let mut x = self.norm("embeddings", add(&tokens, &lookup("position", &|place| place)));
        for layer in 0..LAYERS {
            let name = |part: &str| format!("encoder.layer.{layer}.{part}");
            let [q, k, v] = ["query", "key", "value"]
                .map(|part| self.linear(&name(&format!("attention.self.{part}")), &x));
            let attended = self.linear(&name("attention.output.dense"), &attention(&q, &k, &v));
            x = self.norm(&name("attention.output"), add(&attended, &x));
            let mut wide = self.linear(&name("intermediate.dense"), &x);
            wide.iter_mut().flatten().for_each(|value| *value = activation(*value));
            x = self.norm(&name("output"), add(&self.linear(&name("output.dense"), &wide), &x));
        }
        let x = &x[first..];
        (0..HIDDEN).map(|j| x.iter().map(|row| row[j]).sum::<f64>() / x.len() as f64).collect()
    }

    fn rows(&self, name: &str) -> Rows {
        let tensor = &self.weights.tensors[name];
        let elements = tensor.elements::<f32>().unwrap();
        elements
            .chunks(*tensor.shape().last().unwrap())
            .map(|row| row.iter().map(|&x| x.into()).collect())
            .collect()
    }

    fn parameters(&self, name: &str) -> (Rows, Vec<f64>) {
        (self.rows(&format!("{name}.weight")), self.rows(&format!("{name}.bias")).concat())
    }

    fn linear(&self, name: &str, x: &Rows) -> Rows {
        let (weight, bias) = self.parameters(name);
        x.iter()
            .map(|row| weight.iter().zip(&bias).map(|(weight, bias)| dot(row, weight) + bias).collect())
            .collect()
    }

    fn norm(&self, name: &str, mut x: Rows) -> Rows {
        let (weight, bias) = self.parameters(&format!("{name}.LayerNorm"));
        for row in &mut x {
            let mean = row.iter().sum::<f64>() / HIDDEN as f64;
            let deviation = (dot(row, row) / HIDDEN as f64 - mean * mean + EPS).sqrt();
            (0..HIDDEN).for_each(|j| row[j] = (row[j] - mean) / deviation * weight[0][j] + bias[j]);
        }
        x
    }
}

/// With the normal distribution's Taylor series, since `f64` has no erf.
pub fn gelu(x: f64) -> f64 {
    let terms =
        (1..200).scan(x, |term, n| Some(std::mem::replace(term, *term * x * x / f64::from(2 * n + 1))));
    x * (0.5 + terms.sum::<f64>() * (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt())
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add(a: &Rows, b: &Rows) -> Rows {
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(|(a, b)| a + b).collect()).collect()
}

fn attention(q: &Rows, k: &Rows, v: &Rows) -> Rows {
    let size = HIDDEN / HEADS;
    let element = |query: &[f64], j: usize| {
        let head = j / size * size..(j / size + 1) * size;
        let score = |key: &Vec<f64>| dot(&query[head.clone()], &key[head.clone()]) / (size as f64).sqrt();
        let highest = k.iter().map(score).fold(f64::MIN, f64::max);
        let shares: Vec<f64> = k.iter().map(|key| (score(key) - highest).exp()).collect();
        shares.iter().zip(v).map(|(share, value)| share * value[j]).sum::<f64>() / shares.iter().sum::<f64>()
    };
    q.iter().map(|query| (0..HIDDEN).map(|j| element(query, j)).collect()).collect()
}

fn random_weights() -> TensorFile {
    let (mut file, mut random) = (TensorFile::default(), SmallRng::seed_from_u64(7));
    let mut insert = |name: String, shape: &[usize], mean: f32| {
        let elements: Vec<f32> =
            (0..shape.iter().product()).map(|_| mean + random.random_range(-0.4..0.4)).collect();
        file.tensors.insert(name, HostTensor::new(&elements, shape));
    };
    for (name, rows) in [("word", TOKENS.len() - 1), ("token_type", 2), ("position", POSITIONS)] {
        insert(format!("embeddings.{name}_embeddings.weight"), &[rows, HIDDEN], 0.0);
    }
    let parts: [(&str, &[usize]); 8] = [
        ("attention.self.query", &[HIDDEN, HIDDEN]),
        ("attention.self.key", &[HIDDEN, HIDDEN]),
        ("attention.self.value", &[HIDDEN, HIDDEN]),
        ("attention.output.dense", &[HIDDEN, HIDDEN]),
        ("attention.output.LayerNorm", &[HIDDEN]),
        ("intermediate.dense", &[WIDE, HIDDEN]),
        ("output.dense", &[HIDDEN, WIDE]),
        ("output.LayerNorm", &[HIDDEN]),
    ];
    let layers = (0..LAYERS)
        .flat_map(|layer| parts.map(|(part, shape)| (format!("encoder.layer.{layer}.{part}"), shape)));
    for (name, shape) in layers.chain([("embeddings.LayerNorm".into(), &[HIDDEN][..])]) {
        insert(format!("{name}.weight"), shape, if shape.len() == 1 { 1.0 } else { 0.0 });
        insert(format!("{name}.bias"), &shape[..1], 0.0);
    }
    file
}

/// Its tables' sizes are not those of the weights.
pub fn config() -> Value {
    json!({
        "model_type": "bert", "hidden_act": "gelu", "layer_norm_eps": EPS, "hidden_size": HIDDEN,
        "intermediate_size": WIDE, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS,
        "vocab_size": 30522, "max_position_embeddings": 512,
    })
}

/// With padding and truncation that `embed` must ignore.
pub fn tokenizer() -> Value {
    let vocab: Map<_, _> = (0..).zip(TOKENS).map(|(id, token)| (token.into(), json!(id))).collect();
    json!({
        "version": "1.0",
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 10}, "direction": "Right",
            "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]",
        },
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": false,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {
            "type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100, "vocab": vocab,
        },
    })
}
