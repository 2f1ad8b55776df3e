//! The layers of a GPT-2, each with its backward pass. Activations are `[tokens, channels]`.

use warpsmith::*;

/// A parameter as the model reads it.
pub type Weights<'a> = View<'a, bf16>;
/// Where its gradient goes.
pub type Gradients<'a> = ViewMut<'a, f32>;

/// `y = x @ weight + bias`.
pub struct Linear<V> {
    pub weight: V,
    bias: V,
}

impl<V> Linear<V> {
    pub fn new([weight, bias]: [V; 2]) -> Self {
        Self { weight, bias }
    }
}

impl Linear<Weights<'_>> {
    pub fn op(&self) -> Matmul<'_> {
        Matmul::new().bias(self.bias)
    }

    pub fn forward(&self, stream: &Stream, x: &Tensor<bf16>) -> Result<Tensor<bf16>> {
        self.op().forward(stream, x, self.weight)
    }

    /// Writes the parameters' gradients, and returns that of `x`.
    pub fn backward(
        &self,
        stream: &Stream,
        dy: &Tensor<bf16>,
        x: &Tensor<bf16>,
        gradients: &mut Linear<Gradients>,
    ) -> Result<Tensor<bf16>> {
        gradients.find(stream, dy, x)?;
        matmul(stream, dy, self.weight.t())
    }
}

impl Linear<Gradients<'_>> {
    /// Writes them, for a layer that took `x`.
    pub fn find(&mut self, stream: &Stream, dy: &Tensor<bf16>, x: &Tensor<bf16>) -> Result<()> {
        // The sum comes first, while part of `dy` is still in the L2 cache.
        sum_into(stream, dy, 0, &mut self.bias)?;
        matmul_into(stream, x.t(), dy, &mut self.weight)
    }
}

/// Adds a branch to the residual stream, and normalises the sum for the next branch, in one pass.
pub struct Norm<V> {
    weight: V,
    bias: V,
    eps: f64,
}

/// What [`Norm::forward`] gives.
pub struct Normed {
    /// The input of the next branch.
    pub y: Tensor<bf16>,
    /// The residual stream.
    pub sum: Tensor<bf16>,
    statistics: NormStatistics<bf16>,
    dropout: Option<Dropout>,
}

impl<V> Norm<V> {
    pub fn new([weight, bias]: [V; 2], eps: f64) -> Self {
        Self { weight, bias, eps }
    }
}

impl Norm<Weights<'_>> {
    fn op(&self, dropout: Option<Dropout>) -> ResidualNorm<'_> {
        let norm = LayerNorm::new(self.eps).weight(self.weight).bias(self.bias).residual();
        dropout.into_iter().fold(norm, ResidualNorm::dropout)
    }

    pub fn forward(
        &self,
        stream: &Stream,
        branch: Tensor<bf16>,
        dropout: Option<Dropout>,
        residual: &Tensor<bf16>,
    ) -> Result<Normed> {
        let ResidualNormOutput { y, sum, statistics, .. } =
            self.op(dropout.clone()).forward_saving(stream, &branch, residual)?;
        Ok(Normed { y, sum, statistics, dropout })
    }

    /// Writes the parameters' gradients, adds to that of the residual stream, and returns that of the branch.
    pub fn backward(
        &self,
        stream: &Stream,
        mut dy: Tensor<bf16>,
        Normed { sum, statistics, dropout, .. }: Normed,
        dresidual: &mut Tensor<bf16>,
        Norm { weight, bias, .. }: &mut Norm<Gradients>,
    ) -> Result<Tensor<bf16>> {
        let gradients = NormGradientsMut::new().dx(&mut dy).dresidual(dresidual).dweight(weight).dbias(bias);
        self.op(dropout).backward_into(
            stream,
            InPlace,
            Some(InPlace.into()),
            &sum,
            &statistics,
            gradients,
        )?;
        Ok(dy)
    }
}

/// Causal self-attention over a packed `qkv`. The heads are views, so splitting and joining them moves no data.
#[derive(Clone, Copy)]
pub struct SelfAttention {
    pub sequences: usize,
    pub heads: usize,
    pub head_size: usize,
}

/// What [`SelfAttention::forward`] gives.
pub struct Attended {
    pub y: Tensor<bf16>,
    log_sum_exp: Tensor<f32>,
}

impl SelfAttention {
    /// The result for the last `queries` tokens of each sequence.
    pub fn forward(self, stream: &Stream, qkv: View<bf16>, queries: usize) -> Result<Attended> {
        let [q, k, v] = self.split(qkv)?;
        let q = q.slice(2, q.shape()[2] - queries..)?;
        let mut y = stream.empty([self.sequences * queries, self.heads * self.head_size])?;
        let mut log_sum_exp = stream.empty([self.sequences, self.heads, queries])?;
        let by_head = self.by_head_mut(&mut y)?;
        Attention::new().causal(true).forward_saving_into(stream, q, k, v, by_head, &mut log_sum_exp)?;
        Ok(Attended { y, log_sum_exp })
    }

    /// The gradient of `qkv`.
    pub fn backward(
        self,
        stream: &Stream,
        dy: &Tensor<bf16>,
        qkv: &Tensor<bf16>,
        Attended { y, log_sum_exp }: Attended,
    ) -> Result<Tensor<bf16>> {
        let ([q, k, v], dy, y) = (self.split(qkv.view())?, self.by_head(dy.view())?, self.by_head(y.view())?);
        let mut dqkv = stream.empty(qkv.shape())?;
        let (dq, dkv) = self.by_head_mut(&mut dqkv)?.split_at(1, self.heads)?;
        let (dk, dv) = dkv.split_at(1, self.heads)?;
        let gradients = AttentionGradientsMut::new().dq(dq).dk(dk).dv(dv);
        Attention::new().causal(true).backward_into(stream, dy, q, k, v, y, &log_sum_exp, gradients)?;
        Ok(dqkv)
    }

    fn split(self, qkv: View<bf16>) -> Result<[View<bf16>; 3]> {
        let (q, kv) = self.by_head(qkv)?.split_at(1, self.heads)?;
        let (k, v) = kv.split_at(1, self.heads)?;
        Ok([q, k, v])
    }

    /// `[sequences, heads, tokens, head size]`.
    fn by_head(self, x: View<bf16>) -> Result<View<bf16>> {
        x.reshape(self.unfolded(x.shape()))?.transpose(1, 2)
    }

    fn by_head_mut(self, x: &mut Tensor<bf16>) -> Result<ViewMut<'_, bf16>> {
        let shape = self.unfolded(x.shape());
        x.view_mut().reshape(shape)?.transpose(1, 2)
    }

    fn unfolded(self, shape: &[usize]) -> [usize; 4] {
        [self.sequences, shape[0] / self.sequences, shape[1] / self.head_size, self.head_size]
    }
}
