//! A small GPT-2 with random weights: its files, and its results in f64.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::f64::consts::FRAC_2_PI;
use std::fs;
use std::path::Path;
use tempfile::TempDir;
use warpsmith::bf16;
use warpsmith_demos::{HostTensor, TensorFile};

pub const LAYERS: usize = 2;
pub const WIDTH: usize = 64;
pub const POSITIONS: usize = 12;
/// Not a multiple of 8, so that it is padded.
pub const WORDS: usize = 11;
const HEADS: usize = 2;
const INNER: usize = 48;
const EPS: f64 = 1e-2;

type Rows = Vec<Vec<f64>>;

#[derive(Clone)]
pub struct Model {
    /// Shapes and values, by name.
    pub weights: BTreeMap<String, (Vec<usize>, Vec<f64>)>,
}

pub fn config() -> Value {
    json!({
        "model_type": "gpt2", "n_layer": LAYERS, "n_embd": WIDTH, "n_head": HEADS, "n_inner": INNER,
        "n_positions": POSITIONS, "vocab_size": WORDS, "layer_norm_epsilon": EPS, "eos_token_id": 7,
    })
}

/// Each word is its token's number.
pub fn spell(tokens: &[usize]) -> String {
    tokens.iter().map(usize::to_string).collect::<Vec<_>>().join(" ")
}

pub fn random_tokens(count: usize) -> Vec<usize> {
    let mut random = SmallRng::seed_from_u64(1);
    (0..count).map(|_| random.random_range(0..WORDS)).collect()
}

impl Model {
    /// bf16 holds each weight exactly.
    pub fn new() -> Self {
        let (mut random, mut weights) = (SmallRng::seed_from_u64(0), BTreeMap::new());
        let mut add = |name: String, shape: &[usize], mean: f64| {
            let value = |_| bf16::from_f64(mean + random.random_range(-0.25..0.25)).to_f64();
            weights.insert(name, (shape.to_vec(), (0..shape.iter().product()).map(value).collect()));
        };
        add("wte.weight".into(), &[WORDS, WIDTH], 0.0);
        add("wpe.weight".into(), &[POSITIONS, WIDTH], 0.0);
        let block: [(&str, &[usize]); 6] = [
            ("ln_1", &[WIDTH]),
            ("attn.c_attn", &[WIDTH, 3 * WIDTH]),
            ("attn.c_proj", &[WIDTH, WIDTH]),
            ("ln_2", &[WIDTH]),
            ("mlp.c_fc", &[WIDTH, INNER]),
            ("mlp.c_proj", &[INNER, WIDTH]),
        ];
        let blocks = (0..LAYERS).flat_map(|i| block.map(|(name, shape)| (format!("h.{i}.{name}"), shape)));
        for (name, shape) in blocks.chain([("ln_f".into(), &[WIDTH][..])]) {
            add(format!("{name}.weight"), shape, f64::from(shape.len() == 1));
            add(format!("{name}.bias"), &shape[shape.len() - 1..], 0.0);
        }
        Self { weights }
    }

    /// The tensors of a file whose names start with `prefix`.
    pub fn read(path: &Path, prefix: &str) -> Self {
        let tensors = TensorFile::read(path).unwrap().tensors.into_iter().filter_map(|(name, tensor)| {
            let values = tensor.elements::<f32>().unwrap().into_iter().map(f64::from).collect();
            Some((name.strip_prefix(prefix)?.to_owned(), (tensor.shape().to_vec(), values)))
        });
        Self { weights: tensors.collect() }
    }

    /// A folder with the model's files, and a `text.txt` of these `tokens`.
    pub fn save(&self, tokens: &[usize]) -> TempDir {
        let folder = TempDir::new().unwrap();
        let vocabulary: BTreeMap<_, _> = (0..=WORDS).map(|word| (word.to_string(), word)).collect();
        let tokenizer = json!({
            "version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "0"},
        });
        fs::write(folder.path().join("config.json"), config().to_string()).unwrap();
        fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
        fs::write(folder.path().join("text.txt"), spell(tokens)).unwrap();
        let tensors = self.weights.iter().map(|(name, (shape, values))| {
            (
                name.clone(),
                HostTensor::new(&values.iter().map(|&x| bf16::from_f64(x)).collect::<Vec<_>>(), shape),
            )
        });
        let file = TensorFile { tensors: tensors.collect(), ..Default::default() };
        file.write(&folder.path().join("model.safetensors")).unwrap();
        folder
    }

    /// The logits after each token. `mask` gives dropout's factor for a branch and an element of this sequence.
    pub fn logits(&self, tokens: &[usize], mask: impl Fn(usize, usize) -> f64) -> Rows {
        let [words, positions] =
            ["wte.weight", "wpe.weight"].map(|name| self.get(name).chunks(WIDTH).collect::<Vec<_>>());
        let embed = |(&token, position): (&usize, &[f64])| {
            words[token].iter().zip(position).map(|(a, b)| a + b).collect()
        };
        let mut x: Rows = tokens.iter().zip(positions).map(embed).collect();
        for branch in 0..2 * LAYERS {
            let name = |part| format!("h.{}.{part}", branch / 2);
            let y = if branch % 2 == 0 {
                let qkv = self.linear(&name("attn.c_attn"), &self.norm(&name("ln_1"), &x));
                self.linear(&name("attn.c_proj"), &attend(&qkv))
            } else {
                let mut hidden = self.linear(&name("mlp.c_fc"), &self.norm(&name("ln_2"), &x));
                hidden.iter_mut().flatten().for_each(|x| *x = gelu(*x));
                self.linear(&name("mlp.c_proj"), &hidden)
            };
            x.iter_mut()
                .flatten()
                .zip(y.concat())
                .enumerate()
                .for_each(|(i, (x, y))| *x += y * mask(branch, i));
        }
        self.norm("ln_f", &x).iter().map(|x| words.iter().map(|word| dot(x, word)).collect()).collect()
    }

    fn get(&self, name: &str) -> &[f64] {
        &self.weights[name].1
    }

    fn parts(&self, name: &str) -> [&[f64]; 2] {
        ["weight", "bias"].map(|part| self.get(&format!("{name}.{part}")))
    }

    fn linear(&self, name: &str, x: &Rows) -> Rows {
        let [weight, bias] = self.parts(name);
        x.iter().map(|x| mix(bias.to_vec(), x, weight.chunks(bias.len()))).collect()
    }

    fn norm(&self, name: &str, x: &Rows) -> Rows {
        let [weight, bias] = self.parts(name);
        let row = |x: &Vec<f64>| {
            let mean = x.iter().sum::<f64>() / WIDTH as f64;
            let deviation = (dot(x, x) / WIDTH as f64 - mean * mean + EPS).sqrt();
            (0..WIDTH).map(|i| (x[i] - mean) / deviation * weight[i] + bias[i]).collect()
        };
        x.iter().map(row).collect()
    }
}

fn attend(qkv: &Rows) -> Rows {
    const SIZE: usize = WIDTH / HEADS;
    let part = |token: usize, part: usize, head: usize| &qkv[token][part * WIDTH + head * SIZE..][..SIZE];
    let head = |query: usize, head: usize| {
        let score = |key| dot(part(query, 0, head), part(key, 1, head)) / (SIZE as f64).sqrt();
        let shares = softmax(&(0..=query).map(score).collect::<Vec<_>>());
        mix(vec![0.0; SIZE], &shares, (0..=query).map(|key| part(key, 2, head)))
    };
    (0..qkv.len()).map(|query| (0..HEADS).flat_map(|i| head(query, i)).collect()).collect()
}

/// `sum`, plus each of the `rows` times its factor.
fn mix<'a>(mut sum: Vec<f64>, factors: &[f64], rows: impl Iterator<Item = &'a [f64]>) -> Vec<f64> {
    for (factor, row) in factors.iter().zip(rows) {
        let mut i = 0;
        // Without optimisation, this is several times faster than iterators.
        while i < row.len() {
            sum[i] += factor * row[i];
            i += 1;
        }
    }
    sum
}

fn gelu(x: f64) -> f64 {
    0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}

pub fn softmax(scores: &[f64]) -> Vec<f64> {
    let total: f64 = scores.iter().map(|score| score.exp()).sum();
    scores.iter().map(|score| score.exp() / total).collect()
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
