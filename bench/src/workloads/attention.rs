//! Attention. Its name says which kind: `attention`, `attention_causal_packed_dropout_backward`, `attention_decode`.

use super::{Workload, workload};
use crate::check::{Checker, Tolerance, dot, samples};
use crate::data::Data;
use anyhow::{Result, bail};
use std::ops::Range;
use warpsmith::{Attention, AttentionGradientsMut, Dropout, Float, Philox, Tensor, View, ViewMut};

/// The query heads for each key head, in decoding.
pub const GROUP: usize = 4;
/// Weights that keep 8 bits put an error of about 2^-9 of the typical size on each result.
const WEIGHT_ERROR: f64 = 1e-2;

/// Which weights count.
#[derive(Clone, Copy)]
pub struct Masks {
    pub causal: bool,
    /// Dropout's probability.
    pub p: f64,
}

impl Masks {
    fn dropout(self, offset: usize) -> Dropout {
        Dropout::new(self.p, Philox::new(1, 0).offset(offset as u64))
    }

    /// What the op `dropout` multiplies some `rows` of weights by, each of so many `keys`.
    fn factors(
        self,
        checker: &Checker,
        rows: Range<usize>,
        keys: usize,
    ) -> Result<impl Fn(usize, usize) -> f64 + use<>> {
        let ones = checker.stream.upload(&[1f32], [])?;
        let drop = || {
            checker.stream.download(
                &self
                    .dropout(rows.start * keys)
                    .forward(checker.stream, ones.broadcast([rows.len(), keys])?)?,
            )
        };
        let factors = (self.p > 0.0).then(drop).transpose()?;
        Ok(move |row: usize, key: usize| {
            factors.as_ref().map_or(1.0, |factors| f64::from(factors[row * keys + key]))
        })
    }
}

/// The axes that turn what is stored into `[parts, batch, heads, positions, size]`.
#[derive(Clone, Copy)]
struct Arrangement([usize; 5]);

impl Arrangement {
    const SEPARATE: Self = Self([0, 1, 2, 3, 4]);
    /// As a projection leaves them: `[batch, positions, parts, heads, size]`.
    const PACKED: Self = Self([2, 0, 3, 1, 4]);

    fn shape(self, parts: usize, [batch, heads, positions, size]: [usize; 4]) -> [usize; 5] {
        let mut stored = [0; 5];
        self.0.iter().zip([parts, batch, heads, positions, size]).for_each(|(&axis, len)| stored[axis] = len);
        stored
    }

    fn parts<T: Float, const N: usize>(self, stored: &Tensor<T>) -> [View<'_, T>; N] {
        std::array::from_fn(|part| {
            stored.permute(self.0).and_then(|all| all.select(0, part)).expect("it has N parts")
        })
    }

    fn parts_mut<T: Float, const N: usize>(self, stored: &mut Tensor<T>) -> [ViewMut<'_, T>; N] {
        let mut rest = stored.view_mut().permute(self.0).ok();
        std::array::from_fn(|_| {
            let (first, others) =
                rest.take().and_then(|rest| rest.split_at(0, 1).ok()).expect("it has N parts");
            rest = Some(others);
            first.select(0, 0).expect("the part is there")
        })
    }
}

/// `shape` is that of the keys.
pub fn build<T: Float>(data: &mut Data, op: &str, shape: &[usize]) -> Result<Workload> {
    let Ok(shape) = <[usize; 4]>::try_from(shape) else {
        bail!("attention has batches, heads, positions and a size")
    };
    if op.contains("_decode") {
        return decode::<T>(data, shape);
    }
    let (causal, rows) = (op.contains("_causal"), &shape[..3]);
    let layout = if op.contains("_packed") { Arrangement::PACKED } else { Arrangement::SEPARATE };
    let (attention, masks) = (
        Attention::new().causal(causal),
        Masks { causal, p: if op.contains("_dropout") { 0.1 } else { 0.0 } },
    );
    let qkv = data.input::<T>(&layout.shape(3, shape))?;
    let (mut y, mut lse) = (data.output::<T>(&layout.shape(1, shape))?, data.output::<f32>(rows)?);
    let forward = move |stream: &_, qkv: &Tensor<T>, y: &mut Tensor<T>, lse: &mut Tensor<f32>| {
        let ([q, k, v], [y]) = (layout.parts(qkv), layout.parts_mut(y));
        attention.dropout(&masks.dropout(0)).forward_saving_into(stream, q, k, v, y, lse)
    };
    if !op.contains("_backward") {
        return workload(
            (qkv, y, lse),
            move |stream, (qkv, y, lse)| forward(stream, qkv, y, lse),
            move |checker, (qkv, y, _)| {
                check_forward(checker, layout.parts(qkv), layout.parts::<T, 1>(y)[0], masks)
            },
        );
    }
    forward(data.stream, &qkv, &mut y, &mut lse)?;
    let (dy, dqkv) = (data.input::<T>(y.shape())?, data.output::<T>(qkv.shape())?);
    workload(
        (qkv, y, lse, dy, dqkv),
        move |stream, (qkv, y, lse, dy, dqkv)| {
            let ([q, k, v], [y], [dy]) = (layout.parts(qkv), layout.parts(y), layout.parts(dy));
            let [dq, dk, dv] = layout.parts_mut(dqkv);
            attention.dropout(&masks.dropout(0)).backward_into(
                stream,
                dy,
                q,
                k,
                v,
                y,
                &*lse,
                AttentionGradientsMut::new().dq(dq).dk(dk).dv(dv),
            )
        },
        move |checker, (qkv, y, lse, dy, dqkv)| {
            let ([q, k, v], [y], [dy]) = (layout.parts(qkv), layout.parts(y), layout.parts(dy));
            check_forward(checker, [q, k, v], y, masks)?;
            check_backward(checker, [q, k, v, y, dy], lse, layout.parts(dqkv), masks)
        },
    )
}

/// One query for each head, and a full cache whose lengths are on the device.
fn decode<T: Float>(data: &mut Data, cache @ [batch, key_heads, keys, size]: [usize; 4]) -> Result<Workload> {
    let queries = [batch, GROUP * key_heads, 1, size];
    let inputs = [data.input::<T>(&queries)?, data.input(&cache)?, data.input(&cache)?];
    workload(
        (inputs, data.upload(&vec![keys as u32; batch])?, data.output::<T>(&queries)?),
        |stream, ([q, k, v], lengths, y)| {
            Attention::new().key_lengths(&*lengths).forward_into(stream, &*q, &*k, &*v, y)
        },
        |checker, (inputs, _, y)| {
            check_forward(
                checker,
                inputs.each_ref().map(Tensor::view),
                y.view(),
                Masks { causal: false, p: 0.0 },
            )
        },
    )
}

/// The first head of the first batch, the last of the last, and two between.
fn sampled_heads(shape: &[usize]) -> impl Iterator<Item = [usize; 2]> {
    samples(shape[0] * shape[1]).into_iter().map(|index| [index / shape[1], index % shape[1]])
}

fn read_head<T: Float>(checker: &Checker, view: View<T>, [batch, head]: [usize; 2]) -> Result<Vec<Vec<f64>>> {
    Ok(checker
        .read(view.select(0, batch)?.select(0, head)?)?
        .chunks(view.shape()[3])
        .map(Vec::from)
        .collect())
}

/// Fails unless `found` is the sum of the `terms`: each a factor and a row.
fn expect_sum<'a, T: Float>(
    checker: &mut Checker,
    name: &str,
    found: &[f64],
    terms: impl Iterator<Item = (f64, &'a Vec<f64>)>,
) -> Result<()> {
    let mut sum = vec![0.0; found.len()];
    terms.for_each(|(factor, row)| sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += factor * value));
    let mut tolerance = Tolerance::of::<T>();
    tolerance.of_largest = WEIGHT_ERROR;
    checker.compare(name, found, &sum, tolerance)
}

pub fn check_forward<T: Float>(
    checker: &mut Checker,
    [q, k, v]: [View<T>; 3],
    y: View<T>,
    masks @ Masks { causal, .. }: Masks,
) -> Result<()> {
    let (group, scale) = (q.shape()[1] / k.shape()[1], (q.shape()[3] as f64).sqrt().recip());
    for at @ [batch, head] in sampled_heads(q.shape()) {
        let first_row = (batch * q.shape()[1] + head) * q.shape()[2];
        let (q, y) = (read_head(checker, q, at)?, read_head(checker, y, at)?);
        let (k, v) =
            (read_head(checker, k, [batch, head / group])?, read_head(checker, v, [batch, head / group])?);
        for query in samples(q.len()) {
            // Normal random numbers are too small to overflow.
            let seen = &k[..if causal { query + 1 } else { k.len() }];
            let weights: Vec<_> = seen.iter().map(|key| (scale * dot(&q[query], key)).exp()).collect();
            let total: f64 = weights.iter().sum();
            let kept = masks.factors(checker, first_row + query..first_row + query + 1, k.len())?;
            let terms = weights.iter().enumerate().map(|(key, weight)| kept(0, key) * weight / total).zip(&v);
            expect_sum::<T>(checker, &format!("y {at:?}, row {query}"), &y[query], terms)?;
        }
    }
    Ok(())
}

fn check_backward<T: Float>(
    checker: &mut Checker,
    inputs: [View<T>; 5],
    lse: &Tensor<f32>,
    gradients: [View<T>; 3],
    masks @ Masks { causal, .. }: Masks,
) -> Result<()> {
    let (positions, scale) = (lse.shape()[2], (inputs[0].shape()[3] as f64).sqrt().recip());
    for at @ [batch, head] in sampled_heads(lse.shape()) {
        let heads = inputs.iter().chain(&gradients).map(|view| read_head(checker, *view, at));
        let [q, k, v, y, dy, dq, dk, dv] = &heads.collect::<Result<Vec<_>>>()?[..] else { unreachable!() };
        let first_row = (batch * lse.shape()[1] + head) * positions;
        let kept = masks.factors(checker, first_row..first_row + positions, positions)?;
        let lse = checker.read(lse.select(0, batch)?.select(0, head)?)?;
        let weight = |i: usize, j: usize| {
            if causal && j > i { 0.0 } else { (scale * dot(&q[i], &k[j]) - lse[i]).exp() }
        };
        let gradient = |i: usize, j: usize| {
            scale * weight(i, j) * (kept(i, j) * dot(&dy[i], &v[j]) - dot(&dy[i], &y[i]))
        };
        for row in samples(positions) {
            let name = |name: &str| format!("{name} {at:?}, row {row}");
            // A query with one key has a gradient of 0, beside which any rounding is large.
            let query = row.max(1).min(positions - 1);
            expect_sum::<T>(
                checker,
                &name("dq"),
                &dq[query],
                (0..positions).map(|j| gradient(query, j)).zip(k),
            )?;
            expect_sum::<T>(checker, &name("dk"), &dk[row], (0..positions).map(|i| gradient(i, row)).zip(q))?;
            expect_sum::<T>(
                checker,
                &name("dv"),
                &dv[row],
                (0..positions).map(|i| kept(i, row) * weight(i, row)).zip(dy),
            )?;
        }
    }
    Ok(())
}
