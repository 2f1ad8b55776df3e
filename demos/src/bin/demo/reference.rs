//! The ops as plain loops in f64, with nothing from the library.

use crate::op::{DROPOUT_P, DROPOUT_SEED, EPS, Inputs, Op};

/// The result, and the gradients in the order of [`Op::backward`].
type Passes = (Vec<f64>, Vec<Vec<f64>>);

pub fn run(op: Op, inputs: &Inputs<Vec<f64>>) -> Passes {
    match op {
        Op::RmsNorm => norm(inputs, false),
        Op::LayerNorm => norm(inputs, true),
        Op::Dropout => (dropout(&inputs.x), vec![dropout(&inputs.dy)]),
        Op::Softmax => softmax(inputs),
        Op::Matmul => matmul(inputs),
    }
}

/// LayerNorm if it `is_centred`, and otherwise RMSNorm with no bias.
fn norm(Inputs { x, dy, gain, bias, .. }: &Inputs<Vec<f64>>, is_centred: bool) -> Passes {
    let width = gain.len();
    let mean = |term: &dyn Fn(usize) -> f64| (0..width).map(term).sum::<f64>() / width as f64;
    let if_centred = |value| if is_centred { value } else { 0.0 };
    let (mut y, mut dx, mut dgain, mut dbias) = (vec![], vec![], vec![0.0; width], vec![0.0; width]);
    for (x, dy) in x.chunks(width).zip(dy.chunks(width)) {
        let centre = if_centred(mean(&|j| x[j]));
        let deviation = (mean(&|j| (x[j] - centre).powi(2)) + EPS).sqrt();
        let (normal, dnormal) = (|j: usize| (x[j] - centre) / deviation, |j: usize| dy[j] * gain[j]);
        let (shift, stretch) = (if_centred(mean(&dnormal)), mean(&|j| dnormal(j) * normal(j)));
        for j in 0..width {
            y.push(normal(j) * gain[j] + if_centred(bias[j]));
            dx.push((dnormal(j) - shift - normal(j) * stretch) / deviation);
            dgain[j] += dy[j] * normal(j);
            dbias[j] += dy[j];
        }
    }
    (y, [dx, dgain].into_iter().chain(is_centred.then_some(dbias)).collect())
}

fn softmax(Inputs { x, dy, gain, .. }: &Inputs<Vec<f64>>) -> Passes {
    let (mut y, mut dx) = (vec![], vec![]);
    for (x, dy) in x.chunks(gain.len()).zip(dy.chunks(gain.len())) {
        let total: f64 = x.iter().map(|x| x.exp()).sum();
        let shares = x.iter().map(|x| x.exp() / total);
        let dot: f64 = shares.clone().zip(dy).map(|(y, dy)| y * dy).sum();
        dx.extend(shares.clone().zip(dy).map(|(y, dy)| y * (dy - dot)));
        y.extend(shares);
    }
    (y, vec![dx])
}

fn matmul(Inputs { x, dy, gain, matrix, .. }: &Inputs<Vec<f64>>) -> Passes {
    let width = gain.len();
    let (mut y, mut dx, mut dmatrix) = (vec![0.0; x.len()], vec![0.0; x.len()], vec![0.0; matrix.len()]);
    for row in (0..x.len()).step_by(width) {
        for (index, weight) in matrix.iter().enumerate() {
            let (output, input) = (row + index / width, row + index % width);
            y[output] += x[input] * weight;
            dx[input] += dy[output] * weight;
            dmatrix[index] += dy[output] * x[input];
        }
    }
    (y, vec![dx, dmatrix])
}

fn dropout(values: &[f64]) -> Vec<f64> {
    let threshold = (DROPOUT_P * 2f64.powi(32)) as u32;
    let words = (0..).flat_map(|block| philox([block, 0, 0, 0], [DROPOUT_SEED, 0]));
    let keep = |(value, word)| if word >= threshold { value / (1.0 - DROPOUT_P) } else { 0.0 };
    values.iter().zip(words).map(keep).collect()
}

/// Philox4x32-10.
fn philox(mut words: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..10 {
        let (low_0, high_0) = words[0].carrying_mul(0xD251_1F53, 0);
        let (low_2, high_2) = words[2].carrying_mul(0xCD9E_8D57, 0);
        words = [high_2 ^ words[1] ^ key[0], low_2, high_0 ^ words[3] ^ key[1], low_0];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    words
}
