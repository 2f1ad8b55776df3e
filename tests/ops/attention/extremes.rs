//! The backward pass where its intermediate values leave the range of f16, or the precision of f32.

use super::case::{Case, Inputs};
use super::on_each_device;
use crate::support::{Array, Tolerance, streams};
use warpsmith::*;

/// `dq`, `dk` and `dv`.
fn gradients(stream: &Stream, op: Attention, inputs: &Inputs) -> [Array; 3] {
    let [q, k, v, dy] = [&inputs.q, &inputs.k, &inputs.v, &inputs.dy]
        .map(|it| stream.upload(&it.elements::<f16>(), &it.shape).unwrap());
    let (y, lse) = op.forward_saving(stream, &q, &k, &v).unwrap();
    let found = op.backward(stream, &dy, &q, &k, &v, &y, &lse).unwrap();
    [found.dq, found.dk, found.dv].map(|gradient| Array::download(stream, &gradient))
}

#[test]
fn a_score_s_gradient_may_pass_f16_s_range() {
    for (stream, queries) in streams().iter().flat_map(|stream| [(stream, 1), (stream, 40)]) {
        // Each score's gradient is 1024 dy before the scale, and 128 dy after it.
        for (key, dy, want) in [(0.25, 64.0, 4096.0), (2f64.powi(-14), 32768.0, 512.0)] {
            let opposed = |value: f64| Array::new(&[1, 1, 2, 64], [[value; 64], [-value; 64]].concat());
            let all = |value: f64| Array::new(&[1, 1, queries, 64], vec![value; queries * 64]);
            let inputs = Inputs { q: all(0.0), k: opposed(key), v: opposed(32.0), dy: all(dy), bias: None };
            let [dq, dk, _] = gradients(stream, Attention::new(), &inputs);
            dq.assert_close(&all(want), Tolerance::of::<f16>(0.0), "dq");
            assert!(dk.values.iter().all(|&dk| dk == 0.0));
        }
    }
}

/// The gradients are linear in `dy` and `v`, so powers of two may move the scores' gradients anywhere.
#[test]
fn rows_that_pass_the_range_at_any_step_match_those_that_do_not() {
    for (stream, width) in streams().iter().flat_map(|stream| [(stream, 16), (stream, 72)]) {
        let mut tame = Case::new(140, 150, width).inputs::<f16>();
        // The first rows come last in a sweep, and the other queries never pass the range.
        tame.v.values[..8 * width].iter_mut().for_each(|v| *v *= 16.0);
        tame.dy.values[20 * width..].iter_mut().for_each(|dy| *dy = f16::from_f64(*dy / 256.0).to_f64());
        let [q, k] = [&tame.q, &tame.k].map(|input| input.map(|x| x / 64.0).rounded::<f16>());
        let tame = Inputs { q, k, ..tame };
        let wild = Inputs {
            bias: None,
            v: tame.v.map(|v| v * 512.0),
            dy: tame.dy.map(|dy| dy * 2048.0),
            q: tame.q.clone(),
            k: tame.k.clone(),
        };
        let [want, found] =
            [&tame, &wild].map(|inputs| gradients(stream, Attention::new().scale(0.03125), inputs));
        for (found, want) in found.iter().zip(&want).take(2) {
            let largest = want.values.iter().fold(0.0, |largest, x| x.abs().max(largest));
            let tolerance = Tolerance { relative: 2e-3, absolute: 1e-3 * largest };
            found.map(|x| x / 512.0 / 2048.0).assert_close(want, tolerance, "a gradient");
        }
    }
}

#[test]
fn a_large_scale_brings_back_gradients_that_f16_would_lose() {
    for (stream, queries) in streams().iter().flat_map(|stream| [(stream, 1), (stream, 40)]) {
        let opposed = |value: f64| Array::new(&[1, 1, 2, 8], [[value; 8], [-value; 8]].concat());
        let all = |value: f64| Array::new(&[1, 1, queries, 8], vec![value; queries * 8]);
        let tiny = 2f64.powi(-14);
        let inputs = Inputs { q: all(0.0), k: opposed(64.0), v: opposed(tiny), dy: all(tiny), bias: None };
        let [dq, ..] = gradients(stream, Attention::new().scale(4096.0), &inputs);
        dq.assert_close(&all(2f64.powi(-7)), Tolerance::of::<f16>(0.0), "dq");
    }
}

#[test]
fn no_weight_passes_one_however_large_the_scores() {
    on_each_device(|coverage| {
        for (positions, size) in [(8, 3e4), (70, 3e4), (70, 1000.0), (70, 100.0)] {
            let mut inputs = Case::new(positions, positions, 32).inputs::<f16>();
            [inputs.q, inputs.k] =
                [&inputs.q, &inputs.k].map(|it| it.map(|x| x.tanh() * size).rounded::<f16>());
            // Each query has a channel of `dy` to itself, so `dv` shows its weights.
            inputs.dy.values = (0..positions * 32).map(|at| f64::from(at / 32 == at % 32)).collect();
            let found = gradients(coverage.stream, Attention::new(), &inputs);
            assert!(found.iter().flat_map(|it| &it.values).all(|value| value.is_finite()), "{size}");
            assert!(found[2].values.iter().all(|weight| (0.0..=1.0).contains(weight)), "{size}");
            for query in (0..positions.min(32)).filter(|_| size == 3e4) {
                assert_eq!(found[2].values.iter().skip(query).step_by(32).sum::<f64>(), 1.0);
            }
        }
    });
}
