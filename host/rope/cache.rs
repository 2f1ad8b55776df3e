//! A norm of each head, RoPE, and the write into a paged cache, in one launch.

use super::Rope;
use crate::{DType, F8E4M3, Float, Id, Input, Result, Stream, Tensor, View, ViewMut};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::gemm::epilogue::Matrix;
use warpsmith_kernels::rope::cache::{Args, CACHE_WRITE, FP8_CACHE_WRITE, THREADS};
use warpsmith_runtime::kit::{Call, RawView, allocating};
use warpsmith_simt::Geometry;
use warpsmith_simt::warp::WARP_SIZE;

const OP: &str = "cache_write";
/// The angles of a wider head would not fit in shared memory.
const WIDEST_HEAD: usize = 4096;
const MOST_HEADS: usize = 1 << 29;

/// What lies between a QKV projection and [paged attention](crate::Attention::page_table), in one launch: an RMSNorm of
/// each head of `q` and `k`, their [`Rope`], and the write of `k` and `v` into a cache. Only the results are rounded.
///
/// `q` is `[tokens, heads, size]`, `k` and `v` are `[tokens, key heads, size]`, and each cache is
/// `[pages, page size, key heads, size]`. Any view is taken where it lies.
///
/// A token's slot is `page * page size + place`. The slot -1, or `u32::MAX`, is padding, and is skipped. Any other that is
/// out of range is skipped too, and is an error at the next wait. Of tokens with one slot, the last stays.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// // Two tokens, each with one head of q, of k and of v. The second is padding.
/// let mut qkv = stream.upload(&[1.0f32, 0.0].repeat(6), [2, 3, 2])?;
/// let (slots, positions) = (stream.upload(&[17, -1], [2])?, stream.upload(&[1, 0], [2])?);
/// let (mut keys, mut values) = (stream.zeros([2, 16, 1, 2])?, stream.zeros([2, 16, 1, 2])?);
///
/// let (q, kv) = qkv.view_mut().split_at(1, 1)?;
/// let (k, v) = kv.view().split_at(1, 1)?;
/// let write = CacheWrite::new(&slots).rope(Rope::new(10_000.0).positions(&positions));
/// write.forward_into(&stream, InPlace, k, v, q, (&mut keys, &mut values))?;
/// let key = stream.download(keys.select(0, 1)?.select(0, 1)?)?;
/// assert!((key[0] - 1f32.cos()).abs() < 1e-6 && (key[1] - 1f32.sin()).abs() < 1e-6);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct CacheWrite<'a> {
    slots: RawView<'a>,
    rope: Rope<'a>,
    eps: f64,
    weights: Option<[RawView<'a>; 2]>,
}

impl<'a> CacheWrite<'a> {
    /// With a slot for each token, no norm and no RoPE.
    pub fn new<I: Id>(slots: impl Into<View<'a, I>>) -> Self {
        Self { slots: slots.into().raw(), rope: Rope::new(1.0).rotary_width(0), eps: 0.0, weights: None }
    }

    /// Turns `q` and `k`, after their norms.
    pub fn rope(self, rope: Rope<'a>) -> Self {
        Self { rope, ..self }
    }

    /// Normalises each head of `q` and of `k`, as `RmsNorm::new(eps).weight(..)` does. The weights are `[size]`.
    pub fn qk_norm<W: Float>(
        self,
        eps: f64,
        q_weight: impl Into<View<'a, W>>,
        k_weight: impl Into<View<'a, W>>,
    ) -> Self {
        Self { eps, weights: Some([q_weight.into().raw(), k_weight.into().raw()]), ..self }
    }

    /// Writes the `caches` of keys and of values, and gives the queries as a new tensor.
    pub fn forward<'x, T: Float>(
        &self,
        stream: &Stream,
        q: impl Into<View<'x, T>>,
        k: impl Into<View<'x, T>>,
        v: impl Into<View<'x, T>>,
        caches: (impl Into<ViewMut<'x, T>>, impl Into<ViewMut<'x, T>>),
    ) -> Result<Tensor<T>> {
        let (q, k, v, caches) = (q.into(), k.into(), v.into(), (caches.0.into(), caches.1.into()));
        allocating(stream, OP, q.shape(), |y| self.forward_into(stream, q, k, v, y, caches))
    }

    /// The same, with the queries written into `y`.
    pub fn forward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        q: impl Into<Input<'x, T>>,
        k: impl Into<View<'x, T>>,
        v: impl Into<View<'x, T>>,
        y: impl Into<ViewMut<'x, T>>,
        caches: (impl Into<ViewMut<'x, T>>, impl Into<ViewMut<'x, T>>),
    ) -> Result<()> {
        let outputs = [y.into().raw(), caches.0.into().raw(), caches.1.into().raw()];
        self.run(stream, q.into().raw(), [k.into().raw(), v.into().raw()], outputs, [1.0; 2])
    }

    /// As [`forward`](Self::forward) of f16 or bf16, into the caches that [`Attention::forward_fp8`](crate::Attention::forward_fp8)
    /// reads. Keys and values are divided by their entries in `scales`, and saturate at 448.
    pub fn forward_fp8<'x, T: Float>(
        &self,
        stream: &Stream,
        q: impl Into<View<'x, T>>,
        k: impl Into<View<'x, T>>,
        v: impl Into<View<'x, T>>,
        caches: (impl Into<ViewMut<'x, F8E4M3>>, impl Into<ViewMut<'x, F8E4M3>>),
        scales: [f32; 2],
    ) -> Result<Tensor<T>> {
        let (q, k, v, caches) = (q.into(), k.into(), v.into(), (caches.0.into(), caches.1.into()));
        allocating(stream, OP, q.shape(), |y| self.forward_fp8_into(stream, q, k, v, y, caches, scales))
    }

    /// The same, with the queries written into `y`.
    #[expect(clippy::too_many_arguments, reason = "each is an operand of the formula")]
    pub fn forward_fp8_into<'x, T: Float>(
        &self,
        stream: &Stream,
        q: impl Into<Input<'x, T>>,
        k: impl Into<View<'x, T>>,
        v: impl Into<View<'x, T>>,
        y: impl Into<ViewMut<'x, T>>,
        caches: (impl Into<ViewMut<'x, F8E4M3>>, impl Into<ViewMut<'x, F8E4M3>>),
        scales: [f32; 2],
    ) -> Result<()> {
        let outputs = [y.into().raw(), caches.0.into().raw(), caches.1.into().raw()];
        self.run(stream, q.into().raw(), [k.into().raw(), v.into().raw()], outputs, scales)
    }

    fn run(
        &self,
        stream: &Stream,
        q: Option<RawView>,
        [k, v]: [RawView; 2],
        [y, keys, values]: [RawView; 3],
        scales: [f32; 2],
    ) -> Result<()> {
        stream.call(OP, |call| {
            let (y, keys, values) =
                (call.output("y", y)?, call.output("key_cache", keys)?, call.output("value_cache", values)?);
            let (q, k, v) = (call.input_or("q", q, &y)?, call.input("k", k)?, call.input("v", v)?);
            let [tokens, heads @ ..=MOST_HEADS, width @ ..=WIDEST_HEAD] = *q.shape() else {
                return Err(call.invalid(
                    "q",
                    "a shape [tokens, heads, size], with a size of at most 4096",
                    q.shape(),
                ));
            };
            let [pages, page_size, key_heads @ ..=MOST_HEADS, _] = *keys.shape() else {
                return Err(call.invalid(
                    keys.name,
                    "a shape [pages, page size, key heads, size]",
                    keys.shape(),
                ));
            };
            let family = if keys.dtype == q.dtype { &CACHE_WRITE } else { &FP8_CACHE_WRITE };
            if keys.dtype != q.dtype && q.dtype.size() != 2 {
                return Err(call.invalid("q", "f16 or bf16, for caches of FP8", q.dtype));
            }
            call.expect_shape(&y, &q.shape())?;
            call.expect_shapes([Some(&keys), Some(&values)], &[pages, page_size, key_heads, width])?;
            call.expect_shapes([Some(&k), Some(&v)], &[tokens, key_heads, width])?;
            let slots = call.input("slots", self.slots)?;
            call.expect_shape(&slots, &[tokens])?;

            let (rope, dtype) = (&self.rope, q.dtype);
            let rotary_width = rope.checked_rotary_width(call, &q, width)?;
            let (positions, position_strides) = rope.token_positions(call, &[tokens])?;
            let packing = rope.packing(&[q, k, v, y, keys, values], rotary_width);
            let shares = width.div_ceil(2 * packing.lanes(dtype.on_device()));
            let lanes = shares.next_power_of_two().min(WARP_SIZE as usize);
            let args = Args {
                inputs: [q, k, v].map(|input| input.matrix(dtype)),
                outputs: [y, keys, values].map(|output| output.matrix(dtype)),
                scales: call.expect_cache_scales(scales)?,
                weights: self.checked_weights(call, dtype, width)?,
                eps: self.eps,
                slots: call.ids(&slots, pages * page_size)?,
                padding: if slots.dtype == DType::U32 { u32::MAX.into() } else { -1 },
                page_size: Divisor::new(page_size),
                positions,
                position_stride: position_strides[0],
                start: rope.start as f64,
                frequencies: rope.frequencies(call, rotary_width / 2)?,
                heads: heads as u32,
                key_heads: key_heads as u32,
                width: width as u32,
                rotary_width: rotary_width as u32,
                interleaved: rope.interleaved,
                lanes_log2: lanes.ilog2(),
            };
            let threads = ((heads + 2 * key_heads) * lanes)
                .clamp(1, THREADS as usize)
                .next_multiple_of(WARP_SIZE as usize);
            let angles = rotary_width * dtype.real().size();
            let geometry =
                Geometry::new(call.blocks(tokens)?, threads as u32).with_shared_bytes(angles as u32);
            // SAFETY: the operands have these strides, and the alignment that the packing needs. A slot is checked, and
            // written by one block. Each element of `y` goes to one thread, which reads it before it writes it.
            unsafe { call.launch(family.get(dtype.on_device(), packing), geometry, &args) }
        })
    }

    fn checked_weights(&self, call: &mut Call, dtype: DType, width: usize) -> Result<[Matrix; 2]> {
        let Some([q, k]) = self.weights else { return Ok([Matrix::NONE; 2]) };
        call.expect_eps(self.eps)?;
        call.expect_in_range("eps", self.eps, dtype)?;
        let mut checked = |name, view| {
            let weight = call.input(name, view)?;
            call.expect_shape(&weight, &[width])?;
            call.expect_type_or_wider(&weight, dtype)?;
            let is_usable = weight.is_dense() && weight.is_aligned();
            Ok(if is_usable { weight } else { call.dense_copy(&weight)? }.matrix(dtype))
        };
        Ok([checked("q_weight", q)?, checked("k_weight", k)?])
    }
}
