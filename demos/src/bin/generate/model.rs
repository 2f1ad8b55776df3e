//! The decoder that Llama, Qwen3 and Gemma 2 have in common.

use crate::batch::Batch;
use crate::config::{Config, Family};
use crate::weights::Weights;
use warpsmith::*;

struct Linear<T> {
    weight: Tensor<T>,
    bias: Option<Tensor<T>>,
}

enum Norm<T> {
    Plain(Tensor<T>),
    /// Gemma's, which `T` would round.
    PlusOne(Tensor<f32>),
}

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
    up: Tensor<T>,
    gate: Tensor<T>,
    down: Linear<T>,
}

pub struct Model<'a, T> {
    pub config: &'a Config,
    embedding: Tensor<T>,
    layers: Vec<Layer<T>>,
    norm: Norm<T>,
    head: Option<Tensor<T>>,
    frequencies: Tensor<f64>,
    activation: Activation,
    batch_invariant: bool,
}

struct Loader<'a, 'w> {
    stream: &'a Stream,
    config: &'a Config,
    weights: Weights<'w>,
}

impl Loader<'_, '_> {
    fn matrix<T: Float>(&mut self, name: &str, rows: usize) -> anyhow::Result<Tensor<T>> {
        Ok(self.linear("", &[(name, rows)], self.config.hidden_size.get(), false)?.weight)
    }

    /// The layers with these names and outputs, as one.
    fn linear<T: Float>(
        &mut self,
        prefix: &str,
        parts: &[(&str, usize)],
        inputs: usize,
        has_bias: bool,
    ) -> anyhow::Result<Linear<T>> {
        let named =
            |kind| Vec::from_iter(parts.iter().map(|(name, rows)| (format!("{prefix}{name}.{kind}"), *rows)));
        let bias = has_bias.then(|| self.weights.take(self.stream, &named("bias"), &[])).transpose()?;
        Ok(Linear { weight: self.weights.take(self.stream, &named("weight"), &[inputs])?, bias })
    }

    fn vector<T: Float>(&mut self, name: &str, len: usize) -> anyhow::Result<Tensor<T>> {
        self.weights.take(self.stream, &[(format!("{name}.weight"), len)], &[])
    }

    fn norm<T: Float>(&mut self, name: &str) -> anyhow::Result<Norm<T>> {
        let width = self.config.hidden_size.get();
        Ok(match self.config.model_type {
            Family::Gemma2 => Norm::PlusOne(add_scalar(self.stream, &self.vector(name, width)?, 1.0)?),
            _ => Norm::Plain(self.vector(name, width)?),
        })
    }

    fn layer<T: Float>(&mut self, index: usize) -> anyhow::Result<Layer<T>> {
        let (config, prefix) = (self.config, format!("model.layers.{index}."));
        let ([heads, key_heads, size], hidden, inner) =
            (config.heads(), config.hidden_size.get(), config.intermediate_size);
        let mut norms = |[a, b]: [&str; 2]| {
            anyhow::Ok([self.norm(&format!("{prefix}{a}"))?, self.norm(&format!("{prefix}{b}"))?])
        };
        let (is_gemma, is_qwen) = (config.model_type == Family::Gemma2, config.model_type == Family::Qwen3);
        let qkv = [
            ("self_attn.q_proj", heads * size),
            ("self_attn.k_proj", key_heads * size),
            ("self_attn.v_proj", key_heads * size),
        ];
        Ok(Layer {
            norms: norms([
                "input_layernorm",
                if is_gemma { "pre_feedforward_layernorm" } else { "post_attention_layernorm" },
            ])?,
            post_norms: is_gemma
                .then(|| norms(["post_attention_layernorm", "post_feedforward_layernorm"]))
                .transpose()?,
            head_norms: is_qwen
                .then(|| {
                    let mut weight = |side| self.vector(&format!("{prefix}self_attn.{side}_norm"), size);
                    anyhow::Ok([weight("q")?, weight("k")?])
                })
                .transpose()?,
            qkv: self.linear(&prefix, &qkv, hidden, config.attention_bias)?,
            out: self.linear(
                &prefix,
                &[("self_attn.o_proj", hidden)],
                heads * size,
                config.attention_bias,
            )?,
            window: config.window(index)?,
            up: self.matrix(&format!("{prefix}mlp.up_proj"), inner)?,
            gate: self.matrix(&format!("{prefix}mlp.gate_proj"), inner)?,
            down: self.linear(&prefix, &[("mlp.down_proj", hidden)], inner, false)?,
        })
    }
}

impl<'a, T: Float> Model<'a, T> {
    pub fn load(
        stream: &Stream,
        config: &'a Config,
        weights: Weights,
        batch_invariant: bool,
    ) -> anyhow::Result<Self> {
        let (frequencies, words) = (config.frequencies()?, config.vocab_size.get());
        // As in `transformers`, a head that the file has is used even if the config ties it.
        let has_head = !config.tie_word_embeddings || weights.has("lm_head.weight");
        let mut loader = Loader { stream, config, weights };
        let model = Self {
            config,
            embedding: loader.matrix("model.embed_tokens", words)?,
            layers: (0..config.num_hidden_layers)
                .map(|index| loader.layer(index))
                .collect::<anyhow::Result<_>>()?,
            norm: loader.norm("model.norm")?,
            head: has_head.then(|| loader.matrix("lm_head", words)).transpose()?,
            frequencies: stream.upload(&frequencies, [frequencies.len()])?,
            activation: config.activation()?,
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
        let gated = GatedMatmul::new(self.activation).batch_invariant(self.batch_invariant);
        for (index, layer) in self.layers.iter().enumerate() {
            let post_norm = |which: usize| layer.post_norms.as_ref().map(|norms| &norms[which]);
            let normed = self.norm(&layer.norms[0]).forward(stream, &x)?;
            let attended = self.attend(stream, layer, &normed, batch, cache.view_mut().select(0, index)?)?;
            self.add(stream, &layer.out, &attended, post_norm(0), &mut x)?;
            let normed = self.norm(&layer.norms[1]).forward(stream, &x)?;
            self.add(
                stream,
                &layer.down,
                &gated.forward(stream, &normed, layer.up.t(), layer.gate.t())?,
                post_norm(1),
                &mut x,
            )?;
        }
        let last = self.norm(&self.norm).forward(stream, &embedding(stream, &x, batch.last_tokens)?)?;
        let (head, cap) =
            (self.head.as_ref().unwrap_or(&self.embedding), self.config.final_logit_softcapping);
        let mut logits = stream.empty([last.shape()[0], head.shape()[0]])?;
        self.matmul(None).alpha(cap.map_or(1.0, f64::recip)).forward_into(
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
        x: &Tensor<T>,
        batch: &Batch,
        cache: ViewMut<T>,
    ) -> Result<Tensor<T>> {
        let ([heads, key_heads, size], tokens) = (self.config.heads(), x.shape()[0]);
        let qkv = self.matmul(layer.qkv.bias.as_ref()).forward(stream, x, layer.qkv.weight.t())?;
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

    /// `sum += norm(linear(x))`, or with no norm.
    fn add(
        &self,
        stream: &Stream,
        linear: &Linear<T>,
        x: &Tensor<T>,
        norm: Option<&Norm<T>>,
        sum: &mut Tensor<T>,
    ) -> Result<()> {
        let (matmul, weight) = (self.matmul(linear.bias.as_ref()), linear.weight.t());
        match norm {
            None => matmul.accumulate(1.0).forward_into(stream, x, weight, sum),
            Some(norm) => add_into(
                stream,
                InPlace,
                &self.norm(norm).forward(stream, &matmul.forward(stream, x, weight)?)?,
                sum,
            ),
        }
    }

    fn matmul<'b>(&self, bias: Option<&'b Tensor<T>>) -> Matmul<'b> {
        bias.into_iter().fold(Matmul::new().batch_invariant(self.batch_invariant), Matmul::bias)
    }

    fn norm<'b>(&self, norm: &'b Norm<T>) -> RmsNorm<'b> {
        let op = RmsNorm::new(self.config.rms_norm_eps);
        match norm {
            Norm::Plain(weight) => op.weight(weight),
            Norm::PlusOne(weight) => op.weight(weight),
        }
    }
}
