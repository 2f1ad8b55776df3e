//! What a language model's server calls: attention over pages, the write into them, and sampling.

use super::attention::{GROUP, Masks, check_forward};
use super::{Workload, workload};
use crate::check::{Checker, Tolerance, samples};
use crate::data::Data;
use anyhow::{Result, bail, ensure};
use warpsmith::*;

const PAGE: usize = 16;
/// It is prime, so stepping by it scatters the pages.
const SCATTER: usize = 1_000_003;
const TOP_K: usize = 50;
const TOP_P: f64 = 0.9;
/// That of the logits, which then have a nucleus of a few thousand classes.
const DEVIATION: f64 = 3.0;
const ROPE_BASE: f64 = 500_000.0;

/// Mixed lengths go from the `longest` down to 1/128 of it, evenly in their logarithm and in no order.
fn lengths(op: &str, batch: usize, longest: usize) -> Vec<usize> {
    let shrunk = |index: usize| {
        (longest as f64 / 128f64.powf((index * 37 % batch) as f64 / batch as f64)).ceil() as usize
    };
    (0..batch).map(|index| if op.contains("_mixed") { shrunk(index) } else { longest }).collect()
}

fn offsets(lengths: impl IntoIterator<Item = usize>) -> Vec<usize> {
    lengths
        .into_iter()
        .fold(vec![0], |offsets, length| [&offsets[..], &[offsets[offsets.len() - 1] + length]].concat())
}

fn ids(data: &mut Data, values: &[usize]) -> Result<Tensor<u32>> {
    data.upload(&Vec::from_iter(values.iter().map(|&value| value as u32)))
}

/// Packed rows as a batch of one.
fn as_dense<T: Float>(rows: View<T>) -> Result<View<T>> {
    Ok(rows.reshape([&[1], rows.shape()].concat())?.transpose(1, 2)?)
}

/// `paged_decode` has one query for each sequence, `paged_prefill` all, and `packed_prefill` has no pages. `_fp8` names the cache's type.
pub fn attention<T: Float>(data: &mut Data, op: &str, shape: &[usize]) -> Result<Workload> {
    let &[batch, key_heads, longest, size] = shape else {
        bail!("a cache has sequences, heads, keys and a size")
    };
    let (keys, is_paged, is_decoding) =
        (lengths(op, batch, longest), op.starts_with("paged"), op.contains("_decode"));
    let starts = offsets(keys.iter().map(|&keys| if is_decoding { 1 } else { keys }));
    let (first_pages, row) = (offsets(keys.iter().map(|keys| keys.div_ceil(PAGE))), longest.div_ceil(PAGE));
    let pages = first_pages[batch];
    let table = Vec::from_iter(
        (0..batch * row).map(|entry| (first_pages[entry / row] + entry % row) * SCATTER % pages),
    );
    let cache =
        if is_paged { vec![pages, PAGE, key_heads, size] } else { vec![starts[batch], key_heads, size] };
    let queries = [starts[batch], GROUP * key_heads, size];
    let mut inputs = [data.input::<T>(&queries)?, data.input(&cache)?, data.input(&cache)?];
    // The check reads the same numbers in 16 bits.
    let mut in_fp8 = Vec::new();
    for cache in inputs[1..].iter_mut().filter(|_| op.ends_with("_fp8")) {
        let narrow = cast::<T, F8E4M3>(data.stream, &*cache)?;
        data.bytes_read -= narrow.len();
        cast_into(data.stream, &narrow, cache)?;
        in_fp8.push(narrow);
    }
    let ids = [ids(data, &starts)?, ids(data, &keys)?, ids(data, &table)?.into_shape([batch, row])?];
    let attention = Attention::new().causal(true).batch_invariant(op.contains("_invariant"));
    workload(
        (inputs, ids, data.output::<T>(&queries)?),
        move |stream, ([q, k, v], [offsets, lengths, table], y)| {
            let packed = attention.query_offsets(&*offsets);
            let op = if is_paged {
                packed.page_table(&*table).key_lengths(&*lengths)
            } else {
                packed.key_offsets(&*offsets)
            };
            match &in_fp8[..] {
                [k, v] => op.forward_fp8_into(stream, &*q, k, v, [1.0; 2], y),
                _ => op.forward_into(stream, &*q, &*k, &*v, y),
            }
        },
        move |checker, ([q, k, v], [.., table], y)| {
            for sequence in samples(batch) {
                let own = starts[sequence]..starts[sequence + 1];
                let [k, v] = [k, v].map(|all| match is_paged {
                    true => embedding(checker.stream, all, table.select(0, sequence)?)?.into_shape([
                        row * PAGE,
                        key_heads,
                        size,
                    ]),
                    false => copy(checker.stream, all.slice(0, own.clone())?),
                });
                let (k, v) = (k?, v?);
                let [q, k, v, y] = [
                    q.slice(0, own.clone())?,
                    k.slice(0, ..keys[sequence])?,
                    v.slice(0, ..keys[sequence])?,
                    y.slice(0, own)?,
                ];
                check_forward(
                    checker,
                    [as_dense(q)?, as_dense(k)?, as_dense(v)?],
                    as_dense(y)?,
                    Masks { causal: !is_decoding, p: 0.0 },
                )?;
            }
            Ok(())
        },
    )
}

/// `shape` is that of the keys, as `[tokens, heads, size]`.
pub fn cache_write<T: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    let &[tokens, key_heads, size] = shape else { bail!("keys have tokens, heads and a size") };
    let (heads, slot) = (GROUP * key_heads, move |token: usize| token * SCATTER % tokens);
    let (qkv, slots) = (
        data.input::<T>(&[tokens, heads + 2 * key_heads, size])?,
        ids(data, &Vec::from_iter((0..tokens).map(slot)))?,
    );
    let cache = [tokens.div_ceil(PAGE), PAGE, key_heads, size];
    workload(
        (qkv, slots, [data.output::<T>(&[tokens, heads, size])?, data.output(&cache)?, data.output(&cache)?]),
        move |stream, (qkv, slots, [y, keys, values])| {
            let (q, kv) = qkv.split_at(1, heads)?;
            let (k, v) = kv.split_at(1, key_heads)?;
            CacheWrite::new(&*slots).rope(Rope::new(ROPE_BASE)).forward_into(
                stream,
                q,
                k,
                v,
                y,
                (keys, values),
            )
        },
        move |checker, (qkv, _, [y, keys, values])| {
            for token in samples(tokens) {
                let (x, half) = (checker.row(qkv, token)?, size / 2);
                let turned = |at: usize| {
                    let (sin, cos) =
                        (token as f64 * ROPE_BASE.powf(-((at % half) as f64) / half as f64)).sin_cos();
                    if at % size < half {
                        x[at] * cos - x[at + half] * sin
                    } else {
                        x[at] * cos + x[at - half] * sin
                    }
                };
                let expected = Vec::from_iter(
                    (0..x.len()).map(|at| if at < (heads + key_heads) * size { turned(at) } else { x[at] }),
                );
                let cached = |cache: &Tensor<T>| {
                    checker.read(cache.select(0, slot(token) / PAGE)?.select(0, slot(token) % PAGE)?)
                };
                let found = [checker.row(y, token)?, cached(keys)?, cached(values)?].concat();
                checker.compare(&format!("token {token}"), &found, &expected, Tolerance::of::<T>())?;
            }
            Ok(())
        },
    )
}

/// `sample_top_p`, or `sample_top_k_top_p`. The check is that the filters allow the class: the tests have its distribution.
pub fn sample<T: Float>(data: &mut Data, op: &str, shape: &[usize]) -> Result<Workload> {
    let (rows, top_k) = (shape[0], if op.contains("_top_k") { TOP_K } else { shape[1] });
    let mut logits = data.input::<T>(shape)?;
    mul_scalar_into(data.stream, InPlace, DEVIATION, &mut logits)?;
    let seeds = ids(data, &Vec::from_iter(0..rows))?;
    // Rounds of rejection are a matter of luck, so each call has its own.
    let steps = (0..10).map(|step| ids(data, &vec![step; rows])).collect::<Result<Vec<_>>>()?;
    workload(
        (logits, seeds, steps, data.output_of(u32::MAX, &[rows])?),
        move |stream, (logits, seeds, steps, classes)| {
            steps.rotate_left(1);
            Sampler::new(&*seeds, &steps[0]).top_k(top_k).top_p(TOP_P).forward_into(stream, &*logits, classes)
        },
        move |checker: &mut Checker, (logits, .., classes)| {
            let classes = checker.stream.download(classes)?;
            for row in samples(rows) {
                let (mut logits, class) = (checker.row(logits, row)?, classes[row] as usize);
                let drawn = logits.get(class).copied().unwrap_or(f64::NEG_INFINITY);
                logits.sort_by(|a, b| b.total_cmp(a));
                let weight = |least: f64| {
                    logits
                        .iter()
                        .take(top_k)
                        .filter(|&&logit| logit > least)
                        .map(|logit| logit.exp())
                        .sum::<f64>()
                };
                ensure!(
                    weight(drawn) < TOP_P * weight(f64::NEG_INFINITY),
                    "wrong result: row {row} drew {class}"
                );
            }
            Ok(())
        },
    )
}
