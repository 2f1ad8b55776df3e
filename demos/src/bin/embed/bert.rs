//! A BERT encoder with mean pooling.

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
    key: Linear<T>,
    value: Linear<T>,
    attention_output: Linear<T>,
    attention_norm: Norm,
    up: Linear<T>,
    down: Linear<T>,
    output_norm: Norm,
}

impl<T: Float> Bert<T> {
    pub fn load(config: &Config, weights: &Weights) -> anyhow::Result<Self> {
        let table = |name| weights.table(&format!("embeddings.{name}_embeddings"), config.hidden_size);
        let layers = (0..config.num_hidden_layers).map(|index| Layer::load(config, weights, index));
        Ok(Self {
            words: table("word")?,
            types: table("token_type")?,
            positions: table("position")?,
            embedding_norm: weights.norm("embeddings.LayerNorm", config)?,
            layers: layers.collect::<anyhow::Result<_>>()?,
        })
    }

    /// What the tables can take. The config may say otherwise.
    pub fn limits(&self) -> Limits {
        Limits { words: self.words.shape()[0], positions: self.positions.shape()[0] }
    }

    /// From each sentence's token ids to its embedding: `[sentences, hidden]`, with rows of unit length.
    pub fn embed(&self, stream: &Stream, sentences: &[Vec<u32>]) -> Result<Tensor<f32>> {
        let (batch, longest) = (sentences.len(), sentences.iter().map(Vec::len).max().unwrap_or(0));
        let slots = || sentences.iter().flat_map(|ids| (0..longest).map(|position| ids.get(position)));
        let ids: Vec<u32> = slots().map(|id| id.copied().unwrap_or(0)).collect();
        let is_token: Vec<T> = slots().map(|id| T::from_f64(id.is_some().into())).collect();
        let lengths: Vec<u32> = sentences.iter().map(|ids| ids.len() as u32).collect();
        let ids = stream.upload(&ids, [batch, longest])?;
        let is_token = stream.upload(&is_token, [batch, 1, longest])?;
        let lengths = stream.upload(&lengths, [batch])?;

        let embedding = self.embedding_norm.op().embedding(&self.words).types(&self.types);
        let mut x = embedding.positions(&self.positions).forward(stream, &ids)?;
        for layer in &self.layers {
            x = layer.forward(stream, &x, &lengths)?;
        }

        // The sum over the tokens points the same way as their mean, and only the direction is kept.
        let hidden = self.words.shape()[1];
        let mut sums = stream.zeros::<f32>([batch, 1, hidden])?;
        matmul_into(stream, &is_token, &x, &mut sums)?;
        let unit_mean_square = RmsNorm::new(1e-24).forward(stream, sums.select(1, 0)?)?;
        mul_scalar(stream, &unit_mean_square, (hidden as f64).sqrt().recip())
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
            key: linear("attention.self.key", [hidden, hidden])?,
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
        let project = |linear: &Linear<T>| linear.forward(stream, x)?.into_shape(by_head);
        let (q, k, v) = (project(&self.query)?, project(&self.key)?, project(&self.value)?);

        let scores = matmul(stream, q.transpose(1, 2)?, k.transpose(1, 2)?.t())?;
        let softmax = MaskedSoftmax::new().scale((head_size as f64).sqrt().recip()).key_lengths(lengths);
        let shares = softmax.forward(stream, &scores)?;

        let mut joined = stream.zeros(by_head)?;
        matmul_into(stream, &shares, v.transpose(1, 2)?, joined.view_mut().transpose(1, 2)?)?;
        joined.into_shape(x.shape())
    }
}
