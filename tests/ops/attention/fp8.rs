//! Caches of FP8, beside the same numbers in 16 bits.

use crate::support::{
    Array, Coverage, Families, Placed, Placement, Tolerance, assert_refused, bits, cover_on_each_device,
    streams,
};
use warpsmith::*;

pub const FAMILIES: &[&str] = &["attention_planned_fp8", "cache_write_fp8"];

/// Each e4m3 times these is a bf16.
const SCALES: [f32; 2] = [0.75, 1.5];
const PAGES: usize = 40;

fn random<T: Float>(stream: &Stream, shape: &[usize], seed: u64) -> Tensor<T> {
    stream.upload(&Array::random::<T>(shape, seed).elements(), shape).unwrap()
}

fn check_attention<T: Float>(coverage: &Coverage, width: usize, is_invariant: bool) -> Result<()> {
    let (stream, q) = (coverage.stream, random::<T>(coverage.stream, &[45, 6, width], 1));
    let cache = cast::<f32, F8E4M3>(stream, &random(stream, &[PAGES, 2, 16, 2, width], 2))?;
    let table = Vec::from_iter((0..3 * PAGES).map(|i| (i * 7 % PAGES) as u32));
    let (table, lengths) = (stream.upload(&table, [3, PAGES])?, stream.upload(&[600, 70, 5], [3])?);
    let offsets = stream.upload(&[0, 1, 43, 45], [4])?;
    let op = Attention::new().causal(true).query_offsets(&offsets).page_table(&table).key_lengths(&lengths);
    let (k, v) = (cache.select(1, 0)?, cache.select(1, 1)?);
    let got = coverage.run(|| op.batch_invariant(is_invariant).forward_fp8(stream, &q, k, v, SCALES));

    let widened = |side, scale: f32| mul_scalar(stream, &cast::<_, T>(stream, side)?, scale.into());
    let want = op.forward(stream, &q, &widened(k, SCALES[0])?, &widened(v, SCALES[1])?)?;
    // Each side rounds its weights and its result.
    let rounding = 2.0 * Tolerance::of::<T>(0.0).relative;
    let (tolerance, context) = (
        Tolerance { relative: rounding, absolute: 2.0 * rounding },
        format!("{width} on {}", stream.device()),
    );
    Array::download(stream, &got).assert_close(&Array::download(stream, &want), tolerance, &context);
    Ok(())
}

fn check_write<T: Float>(coverage: &Coverage, width: usize, interleaved: bool) -> Result<()> {
    let (stream, shape) = (coverage.stream, [2, 3, 2, width]);
    let [q, k, v] = [1, 2, 3].map(|seed| random::<T>(stream, &[4, 2, width], seed));
    let (slots, weight) = (stream.upload(&[5, -1, 0, 3], [4])?, random::<f32>(stream, &[width], 4));
    let op = CacheWrite::new(&slots)
        .rope(Rope::new(100.0).interleaved(interleaved))
        .qk_norm(1e-5, &weight, &weight);
    let blank = vec![F8E4M3::default(); shape.iter().product()];
    let ([mut keys, mut values], scales) =
        ([(); 2].map(|()| Placed::holding(stream, &shape, &blank, Placement::Padded)), [0.75, 1.0 / 256.0]);
    let y = coverage.run(|| op.forward_fp8(stream, &q, &k, &v, (keys.view_mut(), values.view_mut()), scales));

    let (mut wide_keys, mut wide_values) = (stream.zeros::<f32>(shape)?, stream.zeros(shape)?);
    let [q, k, v] = [&q, &k, &v].map(|rows| cast(stream, rows).unwrap());
    let want = op.forward(stream, &q, &k, &v, (&mut wide_keys, &mut wide_values))?;
    Array::download(stream, &y).assert_close(&Array::download(stream, &want), Tolerance::of::<T>(4.0), "q");
    for ((got, want), scale) in [(keys, wide_keys), (values, wide_values)].into_iter().zip(scales) {
        for (got, want) in got.elements(stream).into_iter().zip(stream.download(&want)?) {
            let nearest = [-1e-5, 1e-5].map(|error| F8E4M3::from_f32((want + error) / scale));
            assert!((nearest[0]..=nearest[1]).contains(&got), "{want} over {scale} became {got:?}");
        }
    }
    Ok(())
}

#[test]
fn every_kernel_matches_the_reference() {
    cover_on_each_device(&Families(FAMILIES), |coverage| {
        for (narrow, full) in [(48, 64), (80, 128), (144, 256)] {
            check_attention::<f16>(coverage, narrow, true)
                .and(check_attention::<bf16>(coverage, full, false))
                .unwrap();
        }
        for (width, interleaved) in [(48, false), (32, true), (10, false)] {
            check_write::<f16>(coverage, width, interleaved)
                .and(check_write::<bf16>(coverage, width, interleaved))
                .unwrap();
        }
    });
}

#[test]
fn with_batch_invariance_decoding_gives_the_bits_of_the_prompt() -> Result<()> {
    for (stream, width) in streams().iter().flat_map(|stream| [(stream, 32), (stream, 128)]) {
        let (q, cache) = (
            random::<bf16>(stream, &[1, 2, 70, width], 1),
            cast(stream, &random::<f32>(stream, &[1, 1, 150, width], 2))?,
        );
        let attend = |q| {
            Attention::new().causal(true).batch_invariant(true).forward_fp8(
                stream,
                q,
                &cache,
                &cache,
                [0.3, 0.7],
            )
        };
        assert!(bits(stream, attend(q.view())?.slice(2, 69..)?) == bits(stream, &attend(q.slice(2, 69..)?)?));
    }
    Ok(())
}

#[test]
fn bad_arguments_are_refused() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let (q, mut cache) = (stream.zeros::<f16>([1, 1, 1, 16])?, stream.zeros::<F8E4M3>([2, 1, 1, 16])?);
    let k = cache.slice(0, ..1)?;
    for scale in [0.0, -1.0, f32::NAN, f32::INFINITY] {
        assert_refused(Attention::new().forward_fp8(&stream, &q, k, k, [1.0, scale]), "attention", "scales");
    }
    let narrow = k.slice(3, ..8)?;
    assert_refused(
        Attention::new().forward_fp8(&stream, q.slice(3, ..8)?, narrow, narrow, SCALES),
        "attention",
        "q",
    );
    let (slots, x, wide) = (stream.zeros::<u32>([1])?, q.select(0, 0)?, stream.zeros::<f32>([1, 1, 16])?);
    let op = CacheWrite::new(&slots);
    assert_refused(
        op.forward_fp8(&stream, x, x, x, cache.view_mut().split_at(0, 1)?, [0.0; 2]),
        "cache_write",
        "scales",
    );
    assert_refused(
        op.forward_fp8(&stream, &wide, &wide, &wide, cache.view_mut().split_at(0, 1)?, SCALES),
        "cache_write",
        "q",
    );
    Ok(())
}
