//! GPT-2: the forward pass, the backward pass, and the forward pass again with a cache, for sampling.
//!
//! A tensor that is dropped leaves its memory to the next, in a captured graph too. So the backward pass consumes
//! what the forward pass saved, and needs little memory of its own.

use crate::buckets::Buckets;
use crate::config::Config;
use crate::layers::{Attended, Normed, SelfAttention, Weights};
use crate::parameters::{Block, Parameters};
use warpsmith::*;

/// The tokens whose logits are held at once. They would otherwise be by far the largest tensor.
const LOSS_ROWS: usize = 4096;

pub struct Gpt2<'a> {
    pub stream: &'a Stream,
    pub config: &'a Config,
    pub weights: Parameters<Weights<'a>>,
}

/// What the forward pass saves for the backward pass.
pub struct Activations {
    blocks: Vec<BlockActivations>,
    head_input: Normed,
}

struct BlockActivations {
    attention_input: Normed,
    qkv: Tensor<bf16>,
    attended: Attended,
    mlp_input: Normed,
    before_gelu: Tensor<bf16>,
    hidden: Tensor<bf16>,
}

impl Gpt2<'_> {
    /// From `[sequences, length]` tokens to the input of the head. `dropout` gives the mask of each branch, by its number.
    pub fn forward(
        &self,
        tokens: View<u32>,
        dropout: impl Fn(usize) -> Option<Dropout>,
    ) -> Result<Activations> {
        let Self { stream, weights, .. } = self;
        let (attention, length) = (self.attention(tokens.shape()[0]), tokens.shape()[1]);
        let mut blocks = Vec::<BlockActivations>::new();

        // Each norm first adds the branch before it to the residual stream. The first adds tokens to positions.
        let (mut branch, positions) = self.embed(tokens, 0)?;
        let mut mask = None;
        for (i, block) in weights.blocks.iter().enumerate() {
            let residual = blocks.last().map_or(&positions, |last| &last.mlp_input.sum);
            let attention_input = block.attention_norm.forward(stream, branch, mask, residual)?;
            let qkv = block.qkv.forward(stream, &attention_input.y)?;
            let attended = attention.forward(stream, qkv.view(), length)?;
            branch = block.projection.forward(stream, &attended.y)?;

            let mlp_input = block.mlp_norm.forward(stream, branch, dropout(2 * i), &attention_input.sum)?;
            let (hidden, before_gelu) = up(block).forward_saving(stream, &mlp_input.y, block.up.weight)?;
            (branch, mask) = (block.down.forward(stream, &hidden)?, dropout(2 * i + 1));
            blocks.push(BlockActivations { attention_input, qkv, attended, mlp_input, before_gelu, hidden });
        }
        let residual = blocks.last().map_or(&positions, |last| &last.mlp_input.sum);
        let head_input = weights.final_norm.forward(stream, branch, mask, residual)?;
        Ok(Activations { blocks, head_input })
    }

    /// The head with its `criterion`. It overwrites the `loss` and the token table's gradient, with which the flat `dtables`
    /// starts, and returns the gradient of its input.
    pub fn head(
        &self,
        Activations { head_input: Normed { y, .. }, .. }: &Activations,
        targets: View<u32>,
        criterion: CrossEntropy,
        loss: ViewMut<f32>,
        dtables: &mut Tensor<f32>,
    ) -> Result<Tensor<bf16>> {
        let table = self.weights.tokens.slice(0, ..self.config.vocabulary)?;
        let dtable = dtables.view_mut().slice(0, ..table.len())?.reshape(table.shape())?;
        let (mut dy, targets) = (self.stream.empty(y.shape())?, targets.reshape([targets.len()])?);
        let gradients = LinearGradientsMut::new().dx(&mut dy).dweight(dtable);
        let head = criterion.linear().chunk_rows(LOSS_ROWS);
        head.forward_backward_into(self.stream, y, table, targets, loss, gradients)?;
        Ok(dy)
    }

    /// The way back from the head's `dy`. It adds to the token table's gradient, and overwrites the other `gradients` but those of
    /// positions past the tokens.
    pub fn backward(
        &self,
        tokens: View<u32>,
        Activations { blocks, head_input }: Activations,
        dy: Tensor<bf16>,
        gradients: &mut Buckets,
    ) -> Result<()> {
        let Self { stream, weights, config } = self;
        let (sequences, length) = (tokens.shape()[0], tokens.shape()[1]);

        let (dresidual, mut d) = (&mut stream.zeros(dy.shape())?, gradients.views()?);
        let mut dbranch =
            weights.final_norm.backward(stream, dy, head_input, dresidual, &mut d.final_norm)?;

        for (i, (block, saved)) in weights.blocks.iter().zip(blocks).enumerate().rev() {
            let d = &mut gradients.views()?.blocks[i];
            let gelu = Matmul::new().activation_backward(Activation::GeluTanh, &saved.before_gelu);
            d.down.find(stream, &dbranch, &saved.hidden)?;
            drop(saved.hidden);
            let dhidden = gelu.forward(stream, &dbranch, block.down.weight.t())?;
            drop(saved.before_gelu);
            let dy = block.up.backward(stream, &dhidden, &saved.mlp_input.y, &mut d.up)?;
            dbranch = block.mlp_norm.backward(stream, dy, saved.mlp_input, dresidual, &mut d.mlp_norm)?;

            let dy = block.projection.backward(stream, &dbranch, &saved.attended.y, &mut d.projection)?;
            let dqkv = self.attention(sequences).backward(stream, &dy, &saved.qkv, saved.attended)?;
            let input = saved.attention_input;
            let dy = block.qkv.backward(stream, &dqkv, &input.y, &mut d.qkv)?;
            dbranch = block.attention_norm.backward(stream, dy, input, dresidual, &mut d.attention_norm)?;
            gradients.finish_block(i)?;
        }

        let (dembedded, d) = (dbranch.reshape([sequences, length, config.width])?, gradients.views()?);
        embedding_backward_into(stream, dembedded, tokens, Accumulate(d.tokens))?;
        sum_into(stream, dembedded, 0, d.positions.slice(0, ..length)?)
    }

    /// Room for the keys and values of one sequence. Each block's lie as its matmul writes them, beside the queries.
    pub fn new_cache(&self) -> Result<Tensor<bf16>> {
        self.stream.zeros([self.config.layers, self.config.positions, 3 * self.config.width])
    }

    /// Continues the sequence whose first `start` tokens are in the `cache` with `[1, length]` more. It returns the
    /// input of the head for each.
    pub fn extend(&self, cache: &mut Tensor<bf16>, start: usize, tokens: View<u32>) -> Result<Tensor<bf16>> {
        let Self { stream, weights, .. } = self;
        let (mut branch, mut residual) = self.embed(tokens, start)?;
        for (i, block) in weights.blocks.iter().enumerate() {
            let mut qkv = cache.view_mut().select(0, i)?.slice(0, ..start + tokens.len())?;
            let input = block.attention_norm.forward(stream, branch, None, &residual)?;
            block.qkv.op().forward_into(
                stream,
                &input.y,
                block.qkv.weight,
                qkv.view_mut().slice(0, start..)?,
            )?;
            let attended = self.attention(1).forward(stream, qkv.view(), tokens.len())?;
            branch = block.projection.forward(stream, &attended.y)?;

            let input = block.mlp_norm.forward(stream, branch, None, &input.sum)?;
            let hidden = up(block).forward(stream, &input.y, block.up.weight)?;
            (branch, residual) = (block.down.forward(stream, &hidden)?, input.sum);
        }
        Ok(weights.final_norm.forward(stream, branch, None, &residual)?.y)
    }

    /// The head, for sampling. A trained model's logits are near -100, where bf16 would round them by up to 0.25.
    pub fn exact_logits(&self, head_input: View<bf16>) -> Result<Tensor<f32>> {
        let mut logits = self.stream.empty([head_input.shape()[0], self.config.vocabulary])?;
        let table = self.weights.tokens.slice(0, ..self.config.vocabulary)?;
        matmul_into(self.stream, head_input, table.t(), &mut logits)?;
        Ok(logits)
    }

    /// The embeddings of `tokens`, and of their positions from `start` on.
    fn embed(&self, tokens: View<u32>, start: usize) -> Result<(Tensor<bf16>, Tensor<bf16>)> {
        let embedded = embedding(self.stream, self.weights.tokens, tokens)?;
        let positions = self.weights.positions.slice(0, start..start + tokens.shape()[1])?;
        let positions = copy(self.stream, positions.broadcast(embedded.shape())?)?;
        let rows = [tokens.len(), self.config.width];
        Ok((embedded.into_shape(rows)?, positions.into_shape(rows)?))
    }

    fn attention(&self, sequences: usize) -> SelfAttention {
        SelfAttention { sequences, heads: self.config.heads, head_size: self.config.head_size() }
    }
}

/// The first layer of a block's MLP, with its GELU.
fn up<'a>(block: &'a Block<Weights>) -> Matmul<'a> {
    block.up.op().activation(Activation::GeluTanh)
}
