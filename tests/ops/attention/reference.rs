//! Attention in f64, with a bound on each element's error.

use super::case::{Case, Inputs};
use crate::support::{Array, Tolerance};
use warpsmith::Float;

/// Sums whose terms each have one factor that was rounded to the element type.
pub struct Bounded {
    pub values: Array,
    errors: Vec<f64>,
    rounding: Tolerance,
}

impl Bounded {
    fn zeros<T: Float>(shape: &[usize]) -> Self {
        let zeros = vec![0.0; shape.iter().product()];
        Self { values: Array::new(shape, zeros.clone()), errors: zeros, rounding: Tolerance::of::<T>(0.0) }
    }

    /// Adds `scale * factor * terms` to a `row`. Before it is rounded, `factor` is off by up to `noise`.
    fn add(&mut self, row: usize, scale: f64, (factor, noise): (f64, f64), terms: &[f64]) {
        let error = self.rounding.relative * factor.abs() + self.rounding.absolute + noise;
        for (at, term) in (row * terms.len()..).zip(terms) {
            self.values.values[at] += scale * factor * term;
            self.errors[at] += (scale * error * term).abs();
        }
    }

    /// `got` is these sums plus `old`, rounded once. Where there are no terms, it is exact.
    #[track_caller]
    pub fn assert_matches(&self, got: &Array, old: Option<&Array>, context: &str) {
        assert_eq!(got.shape, self.values.shape, "{context}");
        for (at, (&got, &error)) in got.values.iter().zip(&self.errors).enumerate() {
            let want = self.values.values[at] + old.map_or(0.0, |old| old.values[at]);
            let rounding = self.rounding.relative * (want.abs() + error) + self.rounding.absolute;
            let bound = if error == 0.0 { 0.0 } else { error + rounding };
            assert!(
                (got - want).abs() <= bound,
                "{context}: element {at} is {got:e}, expected {want:e} ± {bound:e}"
            );
        }
    }
}

pub struct Reference {
    pub y: Bounded,
    pub lse: Array,
    /// Of `q`, `k` and `v`, for the rounded `y`.
    pub gradients: [Bounded; 3],
}

pub fn reference<T: Float>(case: &Case, Inputs { q, k, v, dy, bias }: &Inputs) -> Reference {
    let (width, scale) = (case.width, case.scale.unwrap_or((case.width as f64).powf(-0.5)));
    let row = |array: &Array, index: usize| array.values[index * width..][..width].to_vec();
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let mut y = Bounded::zeros::<T>(&q.shape);
    let [mut dq, mut dk, mut dv] = [q, k, v].map(|input| Bounded::zeros::<T>(&input.shape));
    let (mut lse, dropout) = (Vec::new(), case.dropout_factors());

    for query in 0..q.values.len() / width {
        let (head, position) = (query / case.queries, query % case.queries);
        let (heads, first_key) = (case.key_heads * case.group, head / case.group * case.keys);
        let seen = case.keys_seen(head / heads, position);
        let (keys, q, dy) = (first_key + seen.start..first_key + seen.end, row(q, query), row(dy, query));
        let bias = |key: usize| {
            let Some(bias) = bias else { return 0.0 };
            let at = [head / heads, head % heads, position, key - first_key].into_iter().zip(&bias.shape);
            bias.values[at.fold(0, |flat, (index, size)| flat * size + index % size)]
        };
        let capped = |key: usize| match (scale * dot(&q, &row(k, key)), case.soft_cap) {
            (score, None) => (score, 1.0),
            (score, Some(cap)) => (cap * (score / cap).tanh(), (score / cap).cosh().powi(-2)),
        };
        let scores: Vec<_> = keys.clone().map(|key| capped(key).0 + bias(key)).collect();
        let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let level = max + scores.iter().map(|score| (score - max).exp()).sum::<f64>().ln();
        lse.push(level);

        // What f32 does to a weight, relative to it.
        let noise = 1e-5 * (1.0 + level.abs());
        let weights: Vec<_> = scores.iter().map(|score| (score - level).exp()).collect();
        let kept = |key: usize| dropout([head / heads, head % heads, position, key - first_key]);
        for (key, &weight) in keys.clone().zip(&weights) {
            y.add(query, kept(key), (weight, weight * noise), &row(v, key));
        }
        let rounded = Array::new(&[width], row(&y.values, query)).rounded::<T>();
        let mean = dot(&dy, &rounded.values);
        for (key, &weight) in keys.zip(&weights) {
            let gradient = (
                weight * capped(key).1 * (kept(key) * dot(&dy, &row(v, key)) - mean),
                weight * noise * width as f64,
            );
            dq.add(query, scale, gradient, &row(k, key));
            dk.add(key, scale, gradient, &q);
            dv.add(key, kept(key), (weight, weight * noise), &dy);
        }
    }
    Reference { y, lse: Array::new(&q.shape[..3], lse), gradients: [dq, dk, dv] }
}
