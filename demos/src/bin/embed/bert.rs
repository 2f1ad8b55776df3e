//! A BERT encoder.

use crate::config::Config;
use crate::tokens::Limits;
use crate::weights::{Linear, Norm, Weights};
use warpsmith::*;

pub struct Bert<T> {
    words: Tensor<T>,
    types: Tensor<T>,
    positions: Tensor<T>,
    embedding_norm: Norm,
    layers: Vec<Layer<T>>,
}

struct Layer<T> {
    heads: usize,
    activation: Activation,
    query: Linear<T>,
    /// The keys' bias adds the same to all of a query's scores. Softmax cancels that, so it could only cost precision.
    key_weight: Tensor<T>,
    value: Linear<T>,
    attention_output: Linear<T>,
    attention_norm: Norm,
    up: Linear<T>,
    down: Linear<T>,
    output_norm: Norm,
}

impl<T: Float> Bert<T> {
    pub fn load(config: &Config, weights: Weights) -> anyhow::Result<Self> {
        let table = |name| weights.table(&format!("embeddings.{name}_embeddings"), config.hidden_size);
        let layers = (0..config.num_hidden_layers).map(|index| Layer::load(config, &weights, index));
        let bert = Self {
            words: table("word")?,
            types: table("token_type")?,
            positions: table("position")?,
            embedding_norm: weights.norm("embeddings.LayerNorm", config)?,
            layers: layers.collect::<anyhow::Result<_>>()?,
        };
        weights.warn_of_unused();
        Ok(bert)
    }

    /// What the tables can take. The config may say otherwise.
    pub fn limits(&self) -> Limits {
        Limits { words: self.words.shape()[0], positions: self.positions.shape()[0] }
    }

    /// From each sentence's token ids to the last layer: `[sentences, tokens, hidden]`, padded to the longest.
    pub fn encode(&self, stream: &Stream, sentences: &[Vec<u32>]) -> Result<Tensor<T>> {
        let (batch, longest) = (sentences.len(), sentences.iter().map(Vec::len).fold(1, usize::max));
        let slots = sentences.iter().flat_map(|ids| (0..longest).map(|position| ids.get(position)));
        let ids: Vec<u32> = slots.map(|id| id.copied().unwrap_or(0)).collect();
        let lengths: Vec<u32> = sentences.iter().map(|ids| ids.len() as u32).collect();
        let ids = stream.upload(&ids, [batch, longest])?;
        let lengths = stream.upload(&lengths, [batch])?;

        let embedding = self.embedding_norm.op().embedding(&self.words).types(&self.types);
        let mut x = embedding.positions(&self.positions).forward(stream, &ids)?;
        for layer in &self.layers {
            x = layer.forward(stream, &x, &lengths)?;
        }
        Ok(x)
    }
}

impl<T: Float> Layer<T> {
    fn load(config: &Config, weights: &Weights, index: usize) -> anyhow::Result<Self> {
        let (hidden, wide) = (config.hidden_size, config.intermediate_size);
        let linear = |name, shape| weights.linear(&format!("encoder.layer.{index}.{name}"), shape);
        let norm = |name| weights.norm(&format!("encoder.layer.{index}.{name}.LayerNorm"), config);
        Ok(Self {
            heads: config.num_attention_heads,
            activation: config.activation()?,
            query: linear("attention.self.query", [hidden, hidden])?,
            key_weight: linear("attention.self.key", [hidden, hidden])?.weight,
            value: linear("attention.self.value", [hidden, hidden])?,
            attention_output: linear("attention.output.dense", [hidden, hidden])?,
            attention_norm: norm("attention.output")?,
            up: linear("intermediate.dense", [wide, hidden])?,
            down: linear("output.dense", [hidden, wide])?,
            output_norm: norm("output")?,
        })
    }

    /// `x` is `[batch, tokens, hidden]`, and so is the result.
    fn forward(&self, stream: &Stream, x: &Tensor<T>, lengths: &Tensor<u32>) -> Result<Tensor<T>> {
        let attended = self.attention_output.forward(stream, &self.attend(stream, x, lengths)?)?;
        let x = self.attention_norm.op().residual().forward(stream, &attended, x)?;

        let wide = self.up.op().activation(self.activation).forward(stream, &x, self.up.weight.t())?;
        self.output_norm.op().residual().forward(stream, &self.down.forward(stream, &wide)?, &x)
    }

    /// Self-attention. The heads are views, so splitting and joining them moves no data.
    fn attend(&self, stream: &Stream, x: &Tensor<T>, lengths: &Tensor<u32>) -> Result<Tensor<T>> {
        let head_size = x.shape()[2] / self.heads;
        let by_head = [x.shape()[0], x.shape()[1], self.heads, head_size];
        // Softmax turns a score's absolute error into a relative one, so what leads to the scores stays in f32.
        let exact = |op: Matmul, weight: &Tensor<T>| {
            let mut y = stream.empty::<f32>(x.shape())?;
            op.forward_into(stream, x, weight.t(), &mut y)?;
            y.into_shape(by_head)
        };
        let (q, k) = (exact(self.query.op(), &self.query.weight)?, exact(Matmul::new(), &self.key_weight)?);
        let v = self.value.forward(stream, x)?.into_shape(by_head)?;

        let mut scores = matmul(stream, q.transpose(1, 2)?, k.transpose(1, 2)?.t())?;
        let softmax = MaskedSoftmax::new().scale((head_size as f64).sqrt().recip()).key_lengths(lengths);
        softmax.forward_into(stream, InPlace, &mut scores)?;
        let shares: Tensor<T> = cast(stream, &scores)?;

        let mut joined = stream.zeros(by_head)?;
        matmul_into(stream, &shares, v.transpose(1, 2)?, joined.view_mut().transpose(1, 2)?)?;
        joined.into_shape(x.shape())
    }
}
