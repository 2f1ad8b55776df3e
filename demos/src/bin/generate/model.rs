//! The decoder that Llama, Qwen3, Qwen3-MoE and Gemma 2 have in common.

use crate::batch::Batch;
use crate::config::{Config, Family};
use crate::layers::{FeedForward, Linear, Norm, Rows};
use crate::loader::Loader;
use crate::quantization::Rounding;
use crate::weights::Weights;
use warpsmith::*;

struct Layer<T> {
    /// Before attention, and before the feed-forward network.
    norms: [Norm<T>; 2],
    /// Gemma's, after each of those.
    post_norms: Option<[Norm<T>; 2]>,
    /// Qwen's, for each head of the queries and of the keys.
    head_norms: Option<[Tensor<T>; 2]>,
    qkv: Linear<T>,
    out: Linear<T>,
    window: Option<usize>,
    feed_forward: FeedForward<T>,
}

pub struct Model<'a, T> {
    pub config: &'a Config,
    embedding: Tensor<T>,
    layers: Vec<Layer<T>>,
    norm: Norm<T>,
    head: Option<Tensor<T>>,
    frequencies: Tensor<f64>,
    batch_invariant: bool,
}

impl<T: Float> Layer<T> {
    fn load(loader: &mut Loader, index: usize) -> anyhow::Result<Self> {
        let (config, name) = (loader.config, |part: &str| format!("model.layers.{index}.{part}"));
        let ([heads, key_heads, size], hidden) = (config.heads(), config.hidden_size.get());
        let mut norms = |[a, b]: [&str; 2]| anyhow::Ok([loader.norm(&name(a))?, loader.norm(&name(b))?]);
        let (is_gemma, is_qwen) = (
            config.model_type == Family::Gemma2,
            matches!(config.model_type, Family::Qwen3 | Family::Qwen3Moe),
        );
        let qkv = [("q", heads), ("k", key_heads), ("v", key_heads)]
            .map(|(side, heads)| (name(&format!("self_attn.{side}_proj")), heads * size));
        Ok(Self {
            norms: norms([
                "input_layernorm",
                if is_gemma { "pre_feedforward_layernorm" } else { "post_attention_layernorm" },
            ])?,
            post_norms: is_gemma
                .then(|| norms(["post_attention_layernorm", "post_feedforward_layernorm"]))
                .transpose()?,
            head_norms: is_qwen
                .then(|| {
                    let mut weight = |side| loader.vector(&name(&format!("self_attn.{side}_norm")), size);
                    anyhow::Ok([weight("q")?, weight("k")?])
                })
                .transpose()?,
            qkv: loader.linear(&qkv, hidden, config.attention_bias)?,
            out: loader.linear(&[(name("self_attn.o_proj"), hidden)], heads * size, config.attention_bias)?,
            window: config.window(index)?,
            feed_forward: loader.feed_forward(&name("mlp"), index)?,
        })
    }
}

impl<'a, T: Float> Model<'a, T> {
    pub fn load(
        stream: &Stream,
        config: &'a Config,
        weights: Weights,
        rounding: Option<Rounding>,
        batch_invariant: bool,
    ) -> anyhow::Result<Self> {
        let (frequencies, words) = (config.frequencies()?, config.vocab_size.get());
        // As in `transformers`, a head that the file has is used even if the config ties it.
        let has_head = !config.tie_word_embeddings || weights.has("lm_head.weight");
        let mut loader = Loader { stream, config, weights, rounding };
        let model = Self {
            config,
            embedding: loader.matrix("model.embed_tokens", words)?,
            layers: (0..config.num_hidden_layers)
                .map(|index| Layer::load(&mut loader, index))
                .collect::<anyhow::Result<_>>()?,
            norm: loader.norm("model.norm")?,
            head: has_head.then(|| loader.matrix("lm_head", words)).transpose()?,
            frequencies: stream.upload(&frequencies, [frequencies.len()])?,
            batch_invariant,
        };
        loader.weights.warn_of_unused();
        Ok(model)
    }

    /// The logits of each sequence's last token. `cache` is `[layers, 2, pages, page size, key heads, size]`.
    pub fn forward(&self, stream: &Stream, batch: &Batch, cache: &mut Tensor<T>) -> Result<Tensor<f32>> {
        let mut x = embedding(stream, &self.embedding, batch.ids)?;
        if self.config.model_type == Family::Gemma2 {
            // `transformers` rounds this factor too.
            mul_scalar_into(
                stream,
                InPlace,
                T::from_f64((self.config.hidden_size.get() as f64).sqrt()).to_f64(),
                &mut x,
            )?;
        }
        for (index, layer) in self.layers.iter().enumerate() {
            let post_norm = |which: usize| layer.post_norms.as_ref().map(|norms| &norms[which]);
            let normed = layer.qkv.parts[0].normed_rows(stream, &layer.norms[0], &x)?;
            let attended = self.attend(stream, layer, &normed, batch, cache.view_mut().select(0, index)?)?;
            let attended = layer.out.parts[0].rows(stream, attended)?;
            add_branch(stream, post_norm(0), &mut x, |x, apart| {
                layer.out.forward_into(
                    stream,
                    self.matmul().accumulate(f64::from(apart.is_none())),
                    &attended,
                    apart.unwrap_or(x),
                )
            })?;
            add_branch(stream, post_norm(1), &mut x, |x, apart| {
                layer.feed_forward.forward(stream, self.batch_invariant, &layer.norms[1], x, apart)
            })?;
        }
        let last = self.norm.forward(stream, &embedding(stream, &x, batch.last_tokens)?)?;
        let (head, cap) =
            (self.head.as_ref().unwrap_or(&self.embedding), self.config.final_logit_softcapping);
        let mut logits = stream.empty([last.shape()[0], head.shape()[0]])?;
        self.matmul().alpha(cap.map_or(1.0, f64::recip)).forward_into(
            stream,
            &last,
            head.t(),
            &mut logits,
        )?;
        cap.map_or(Ok(()), |cap| {
            tanh_into(stream, InPlace, &mut logits)?;
            mul_scalar_into(stream, InPlace, cap, &mut logits)
        })?;
        Ok(logits)
    }

    fn attend(
        &self,
        stream: &Stream,
        layer: &Layer<T>,
        x: &Rows<T>,
        batch: &Batch,
        cache: ViewMut<T>,
    ) -> Result<Tensor<T>> {
        let ([heads, key_heads, size], tokens) = (self.config.heads(), x.count());
        let mut qkv = stream.empty([tokens, (heads + 2 * key_heads) * size])?;
        layer.qkv.forward_into(stream, self.matmul(), x, &mut qkv)?;
        let (q, kv) = qkv.reshape([tokens, heads + 2 * key_heads, size])?.split_at(1, heads)?;
        let ((k, v), (keys, values)) = (kv.split_at(1, key_heads)?, cache.split_at(0, 1)?);
        let (mut keys, mut values) = (keys.select(0, 0)?, values.select(0, 0)?);
        let write = CacheWrite::new(batch.slots)
            .rope(Rope::with_frequencies(&self.frequencies).positions(batch.positions));
        let write = layer
            .head_norms
            .iter()
            .fold(write, |write, [q, k]| write.qk_norm(self.config.rms_norm_eps, q, k));
        let q = write.forward(stream, q, k, v, (keys.view_mut(), values.view_mut()))?;

        let attention =
            Attention::new().causal(true).scale(self.config.scale()).batch_invariant(self.batch_invariant);
        let attention =
            attention.query_offsets(batch.offsets).page_table(batch.page_table).key_lengths(batch.lengths);
        let attention = layer.window.into_iter().fold(attention, Attention::window);
        let attention = self.config.attn_logit_softcapping.into_iter().fold(attention, Attention::soft_cap);
        attention.forward(stream, &q, keys.view(), values.view())?.into_shape([tokens, heads * size])
    }

    fn matmul(&self) -> Matmul<'static> {
        Matmul::new().batch_invariant(self.batch_invariant)
    }
}

/// Has `branch` add its result to `x`. With a `norm`, it writes that apart, and the norm of it is added.
fn add_branch<T: Float>(
    stream: &Stream,
    norm: Option<&Norm<T>>,
    x: &mut Tensor<T>,
    branch: impl FnOnce(&mut Tensor<T>, Option<&mut Tensor<T>>) -> Result<()>,
) -> Result<()> {
    let Some(norm) = norm else { return branch(x, None) };
    let mut y = stream.empty(x.shape())?;
    branch(x, Some(&mut y))?;
    add_into(stream, InPlace, &norm.forward(stream, &y)?, x)
}
