//! Fused attention.

mod backward;
mod forward;
mod gradients;
mod operands;
mod plan;
mod planned;
mod problem;

pub use gradients::{AttentionGradients, AttentionGradientsMut};

use crate::{Dropout, F8E4M3, Float, Id, Result, Stream, Tensor, View, ViewMut};
use warpsmith_runtime::kit::{RawView, allocating};

/// `y = softmax(scale * q k^T) v` over the keys that each query sees, with no matrix of scores in memory.
///
/// `q` and `y` are `[batch, heads, queries, size]`, and `k` and `v` are `[batch, key heads, keys, size]`. They are
/// `f16` or `bf16`, and `size` is a multiple of 8 up to 256. The key heads divide the heads (GQA): head `h` uses key head
/// `h / (heads / key heads)`. Views of a packed QKV tensor or of a KV cache are read and written where they lie.
///
/// Either side may be laid out otherwise. Lengths, offsets and pages are read on the device, so one graph serves any mix:
///
/// | with | its tensors are |
/// |---|---|
/// | [`query_offsets`](Self::query_offsets), [`key_offsets`](Self::key_offsets) | `[tokens, heads, size]`: sequence after sequence |
/// | [`page_table`](Self::page_table) | `[pages, page size, key heads, size]` |
///
/// With a batch's lengths `q` and `k`, query `i` sees key `j` when `i < q`, `j < k` and, if causal,
/// `j <= i + k - q`. A query that sees no key gives 0, with a log-sum-exp of -inf. Rows past a length have no
/// effect, even NaN, and their gradients are 0.
///
/// Scores, the softmax and all sums are in f32. The weights and the scores' gradients are rounded to the element
/// type before they are multiplied. Both passes give the same bits in every run.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// // A batch of 2 tokens, each with the q, k and v of one head of size 32.
/// let values = [0.0, 0.0, 1.0, 0.0, 0.0, 3.0].map(|value| [bf16::from_f32(value); 32]);
/// let qkv = stream.upload(values.as_flattened(), [1, 2, 3, 32])?;
/// let [q, k, v] = [0, 1, 2].map(|part| qkv.slice(2, part..=part)?.transpose(1, 2));
/// let (q, k, v) = (q?, k?, v?);
///
/// let attention = Attention::new().causal(true);
/// let (y, lse) = attention.forward_saving(&stream, q, k, v)?;
/// assert_eq!(stream.download(y.select(3, 0)?)?, [1.0, 2.0].map(bf16::from_f32));
///
/// let dy = stream.upload(&[bf16::ONE; 64], [1, 1, 2, 32])?;
/// let gradients = attention.backward(&stream, &dy, q, k, v, &y, &lse)?;
/// assert_eq!(stream.download(gradients.dv.select(3, 0)?)?, [1.5, 0.5].map(bf16::from_f32));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Attention<'a> {
    scale: Option<f64>,
    causal: bool,
    query_lengths: Option<RawView<'a>>,
    key_lengths: Option<RawView<'a>>,
    query_offsets: Option<RawView<'a>>,
    key_offsets: Option<RawView<'a>>,
    page_table: Option<RawView<'a>>,
    window: Option<usize>,
    soft_cap: Option<f64>,
    bias: Option<RawView<'a>>,
    dropout: Option<&'a Dropout>,
    batch_invariant: bool,
    /// Those of keys and values, during a call with FP8.
    fp8_scales: Option<[f32; 2]>,
}

impl<'a> Attention<'a> {
    /// With a scale of `1 / sqrt(size)`, and every key visible.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies the scores by `scale`, which is finite in f32.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Hides later keys from each query. The last query lines up with the last key.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// How many queries each batch has, as `[batch]`. One out of range counts as 0, and is an error at the next wait.
    pub fn query_lengths<I: Id>(self, lengths: impl Into<View<'a, I>>) -> Self {
        Self { query_lengths: Some(lengths.into().raw()), ..self }
    }

    /// How many keys each batch has, likewise.
    pub fn key_lengths<I: Id>(self, lengths: impl Into<View<'a, I>>) -> Self {
        Self { key_lengths: Some(lengths.into().raw()), ..self }
    }

    /// Packs the queries: sequence `b` has the tokens from `offsets[b]` to `offsets[b + 1]`, so there are `[batch + 1]`.
    /// Tokens before the first and after the last get 0.
    ///
    /// An offset that is out of range, or greater than the next, makes all results 0, and is an error at the next wait.
    pub fn query_offsets<I: Id>(self, offsets: impl Into<View<'a, I>>) -> Self {
        Self { query_offsets: Some(offsets.into().raw()), ..self }
    }

    /// Packs the keys and the values, likewise.
    pub fn key_offsets<I: Id>(self, offsets: impl Into<View<'a, I>>) -> Self {
        Self { key_offsets: Some(offsets.into().raw()), ..self }
    }

    /// Reads the keys and the values from pages of any size, which sequences may share. Key `j` of sequence `b` is in the
    /// page `table[b, j / page size]`. It needs [`key_lengths`](Self::key_lengths), and has no backward pass.
    ///
    /// Only the pages of keys that some query sees are looked up. One that is out of range is not read, and is an error
    /// at the next wait.
    ///
    /// ```
    /// # use warpsmith::*;
    /// let stream = Device::cpu().stream()?;
    /// // Two pages of 16 keys, whose values are 1 and 3.
    /// let values = [1.0, 3.0].map(|value| [bf16::from_f32(value); 16 * 8]);
    /// let (k, v) = (stream.zeros([2, 16, 1, 8])?, stream.upload(values.as_flattened(), [2, 16, 1, 8])?);
    /// // One sequence decodes after 32 keys, and one that shares its second page has a prompt of 2.
    /// let (table, lengths) = (stream.upload(&[0, 1, 1, -1], [2, 2])?, stream.upload(&[32, 2], [2])?);
    /// let (q, offsets) = (stream.zeros([3, 1, 8])?, stream.upload(&[0, 1, 3], [3])?);
    /// let attention = Attention::new().causal(true).query_offsets(&offsets).page_table(&table).key_lengths(&lengths);
    /// let y = attention.forward(&stream, &q, &k, &v)?;
    /// assert_eq!(stream.download(y.select(2, 0)?)?, [2.0, 3.0, 3.0].map(bf16::from_f32));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn page_table<I: Id>(self, table: impl Into<View<'a, I>>) -> Self {
        Self { page_table: Some(table.into().raw()), ..self }
    }

    /// Hides the keys that are `window` or more before a query's own: it sees key `j` only if `j > i + k - q - window`.
    pub fn window(self, window: usize) -> Self {
        Self { window: Some(window), ..self }
    }

    /// Turns each scaled score into `cap * tanh(score / cap)`.
    pub fn soft_cap(self, cap: f64) -> Self {
        Self { soft_cap: Some(cap), ..self }
    }

    /// Adds `bias` to the scores, after the scale and the cap. It broadcasts to `[batch, heads, queries, keys]`, has the
    /// type of `q` or f32, and gets no gradient. A packed or paged sequence that is longer than it is out of range.
    pub fn bias<B: Float>(self, bias: impl Into<View<'a, B>>) -> Self {
        Self { bias: Some(bias.into().raw()), ..self }
    }

    /// Drops weights after the softmax, just as `dropout` would in a tensor of them: `[batch, heads, queries, keys]`. No mask
    /// is stored, so give the backward pass the same one.
    ///
    /// Packed queries are one batch with all their tokens. Packed keys are all their tokens too, and paged ones all that a row of
    /// the table has room for. Keys of FP8 are refused.
    pub fn dropout(self, dropout: &'a Dropout) -> Self {
        Self { dropout: Some(dropout), ..self }
    }

    /// Whether the bits of a query's result depend on nothing but that query and the keys and values that it sees: not on
    /// the rest of the batch, the layout, the pages, or how a prompt is cut into chunks. Long prompts then take longer.
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }

    /// The result, as a new tensor.
    pub fn forward<'x, T: Float>(
        &self,
        stream: &Stream,
        q: impl Into<View<'x, T>>,
        k: impl Into<View<'x, T>>,
        v: impl Into<View<'x, T>>,
    ) -> Result<Tensor<T>> {
        let (q, k, v) = (q.into(), k.into(), v.into());
        allocating(stream, forward::OP, q.shape(), |y| self.forward_into(stream, q, k, v, y))
    }

    /// Writes the result into `y`.
    pub fn forward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        q: impl Into<View<'x, T>>,
        k: impl Into<View<'x, T>>,
        v: impl Into<View<'x, T>>,
        y: impl Into<ViewMut<'x, T>>,
    ) -> Result<()> {
        forward::run(stream, self, [q.into().raw(), k.into().raw(), v.into().raw()], y.into().raw(), None)
    }

    /// The result for keys and values in FP8, such as the caches that [`CacheWrite::forward_fp8`](crate::CacheWrite::forward_fp8)
    /// fills. Each stands for itself times its entry in `scales`. The head size is a multiple of 16.
    ///
    /// They are widened exactly, except that a NaN counts as 480. Decoding reads half the bytes, but prompts take the portable
    /// kernel on every GPU.
    pub fn forward_fp8<'x, T: Float>(
        &self,
        stream: &Stream,
        q: impl Into<View<'x, T>>,
        k: impl Into<View<'x, F8E4M3>>,
        v: impl Into<View<'x, F8E4M3>>,
        scales: [f32; 2],
    ) -> Result<Tensor<T>> {
        let (q, k, v) = (q.into(), k.into(), v.into());
        allocating(stream, forward::OP, q.shape(), |y| self.forward_fp8_into(stream, q, k, v, scales, y))
    }

    /// Writes that into `y`.
    pub fn forward_fp8_into<'x, T: Float>(
        &self,
        stream: &Stream,
        q: impl Into<View<'x, T>>,
        k: impl Into<View<'x, F8E4M3>>,
        v: impl Into<View<'x, F8E4M3>>,
        scales: [f32; 2],
        y: impl Into<ViewMut<'x, T>>,
    ) -> Result<()> {
        let attention = Self { fp8_scales: Some(scales), ..*self };
        forward::run(
            stream,
            &attention,
            [q.into().raw(), k.into().raw(), v.into().raw()],
            y.into().raw(),
            None,
        )
    }

    /// The result, and the log-sum-exp of each query's scaled scores, which the backward pass needs. That has the
    /// shape of `q` without its last axis.
    pub fn forward_saving<'x, T: Float>(
        &self,
        stream: &Stream,
        q: impl Into<View<'x, T>>,
        k: impl Into<View<'x, T>>,
        v: impl Into<View<'x, T>>,
    ) -> Result<(Tensor<T>, Tensor<f32>)> {
        let (q, k, v) = (q.into(), k.into(), v.into());
        let mut lse = stream.allocate(forward::OP, &q.shape()[..q.shape().len().saturating_sub(1)])?;
        let y = allocating(stream, forward::OP, q.shape(), |y| {
            self.forward_saving_into(stream, q, k, v, y, &mut lse)
        })?;
        Ok((y, lse))
    }

    /// Writes the result into `y`, and the log-sum-exp into `lse`.
    pub fn forward_saving_into<'x, T: Float>(
        &self,
        stream: &Stream,
        q: impl Into<View<'x, T>>,
        k: impl Into<View<'x, T>>,
        v: impl Into<View<'x, T>>,
        y: impl Into<ViewMut<'x, T>>,
        lse: impl Into<ViewMut<'x, f32>>,
    ) -> Result<()> {
        forward::run(
            stream,
            self,
            [q.into().raw(), k.into().raw(), v.into().raw()],
            y.into().raw(),
            Some(lse.into().raw()),
        )
    }

    /// The gradients of `q`, `k` and `v`. `y` and `lse` are what [`forward_saving`](Self::forward_saving) gave.
    #[expect(clippy::too_many_arguments, reason = "each is an operand of the formula")]
    pub fn backward<'x, T: Float>(
        &self,
        stream: &Stream,
        dy: impl Into<View<'x, T>>,
        q: impl Into<View<'x, T>>,
        k: impl Into<View<'x, T>>,
        v: impl Into<View<'x, T>>,
        y: impl Into<View<'x, T>>,
        lse: impl Into<View<'x, f32>>,
    ) -> Result<AttentionGradients<T>> {
        let (q, k, v) = (q.into(), k.into(), v.into());
        let like = |input: View<T>| stream.allocate(backward::OP, input.shape());
        let (mut dq, mut dk, mut dv) = (like(q)?, like(k)?, like(v)?);
        let targets = AttentionGradientsMut::new().dq(&mut dq).dk(&mut dk).dv(&mut dv);
        self.backward_into(stream, dy, q, k, v, y, lse, targets)?;
        Ok(AttentionGradients { dq, dk, dv })
    }

    /// Writes the gradients that `gradients` asks for.
    #[expect(clippy::too_many_arguments, reason = "each is an operand of the formula")]
    pub fn backward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        dy: impl Into<View<'x, T>>,
        q: impl Into<View<'x, T>>,
        k: impl Into<View<'x, T>>,
        v: impl Into<View<'x, T>>,
        y: impl Into<View<'x, T>>,
        lse: impl Into<View<'x, f32>>,
        gradients: AttentionGradientsMut<'_, T>,
    ) -> Result<()> {
        let inputs = [q.into().raw(), k.into().raw(), v.into().raw()];
        backward::run(
            stream,
            self,
            inputs,
            [dy.into().raw(), y.into().raw(), lse.into().raw()],
            gradients.raw,
        )
    }
}
