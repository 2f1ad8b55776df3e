//! The table's calls with FP8, quantised weights and experts. They take 16-bit types, so each starts from bf16.

use super::table::Output;
use warpsmith::*;

/// `x` as 16 rows of 32 columns.
fn matrix<T: Float>(stream: &Stream, x: &Tensor<T>) -> Result<Tensor<bf16>> {
    cast(stream, x.reshape([x.len()])?.slice(0, ..512)?.reshape([16, 32])?)
}

/// That, repeated to so many rows and columns.
fn tiled<T: Float>(stream: &Stream, x: &Tensor<T>, [m, k]: [usize; 2]) -> Result<Tensor<bf16>> {
    copy(stream, matrix(stream, x)?.reshape([1, 16, 1, 32])?.broadcast([m / 16, 16, k / 32, 32])?)?
        .into_shape([m, k])
}

/// The square of `x` in FP8, for so many `rows` of `k`.
pub fn fp8_product<T: Float, O: Float>(
    stream: &Stream,
    x: &Tensor<T>,
    [rows, k]: [usize; 2],
    scaling: Scaling,
) -> Result<Tensor<O>> {
    let x = tiled(stream, x, [32, k])?;
    let a = QuantizeFp8::rms_norm(1e-5, x.select(0, 0)?).forward(
        stream,
        x.slice(0, ..rows)?,
        Scaling::RowBlocks,
    )?;
    Matmul::new().forward_fp8(stream, &a, &quantize_fp8(stream, &x, scaling)?)
}

/// The same in int4.
pub fn int4_product<T: Float>(stream: &Stream, x: &Tensor<T>, rows: usize) -> Result<Tensor<bf16>> {
    let x = tiled(stream, x, [48, 64])?;
    let weight = QuantizedWeight::quantize(stream, &x, IntFormat::int4().group(32).zero_points(true))?;
    Matmul::new().forward_quantized(stream, x.slice(0, ..rows)?, &weight)
}

/// A GPTQ weight whose groups are reordered.
pub fn reordered_weight(stream: &Stream) -> Result<QuantizedWeight<bf16>> {
    let (words, scales) = (
        stream.upload(&Vec::from_iter((0..64).map(|i| i * 0x0123_4567)), [8, 8])?,
        stream.upload(&[0.5f32; 16], [2, 8])?,
    );
    let (tensors, g_idx) =
        (PackedWeight { qweight: words.view(), qzeros: None, scales: scales.view() }, [0, 1].repeat(32));
    QuantizedWeight::from_gptq(stream, tensors, Some(&g_idx), IntFormat::int4().group(32), GptqZeros::Exact)
}

pub fn product_with<T: Float>(
    stream: &Stream,
    x: &Tensor<T>,
    weight: &QuantizedWeight<bf16>,
) -> Result<Tensor<bf16>> {
    Matmul::new().forward_quantized(stream, &tiled(stream, x, [16, 64])?, weight)
}

/// Both passes of a layer of two experts, whose results have so many `columns`.
pub fn experts<T: Float>(stream: &Stream, x: &Tensor<T>, columns: usize) -> Result<impl Output + use<T>> {
    let (x, router) = (matrix(stream, x)?, Router::new(1));
    let (logits, weights) = (x.slice(1, ..2)?, x.reshape([2, 8, 32])?.slice(1, ..columns)?);
    let routing = router.forward(stream, logits)?;
    let groups = ExpertGroups::new(stream, &routing.experts, 2)?;
    let (rows, op) = (embedding(stream, &x, groups.tokens())?, GroupedMatmul::new(groups.offsets()));
    let hidden = op.gated(Activation::Silu).forward(stream, &rows, weights.t(), weights.t())?;
    let y = groups.combine(stream, &hidden, &routing.weights)?;
    let (dhidden, dweights) = groups.combine_backward(stream, &y, &hidden, &routing.weights)?;
    let in_fp8 = |x| quantize_fp8(stream, x, Scaling::Row);
    let fp8 = op.forward_fp8::<bf16>(stream, &in_fp8(rows.view())?, &in_fp8(weights)?)?;
    let gradients =
        (op.backward(stream, &dhidden, &rows, weights.t())?, router.backward(stream, &dweights, logits)?);
    Ok((gradients, (op.forward(stream, &rows, weights.t())?, fp8)))
}

/// Attention over a cache of FP8 that `x` has just filled.
pub fn fp8_cache<T: Float>(stream: &Stream, x: &Tensor<T>, slots: &Tensor<u32>) -> Result<Tensor<bf16>> {
    let (x, mut cache) = (matrix(stream, x)?.into_shape([16, 1, 32])?, stream.zeros([2, 16, 1, 32])?);
    let write = CacheWrite::new(slots.slice(0, ..1)?.broadcast([16])?);
    let q = write.forward_fp8(stream, &x, &x, &x, cache.view_mut().split_at(0, 1)?, [0.5; 2])?;
    let (k, v) = cache.transpose(1, 2)?.split_at(0, 1)?;
    Attention::new().forward_fp8(stream, q.reshape([1, 1, 16, 32])?, k, v, [0.5; 2])
}
