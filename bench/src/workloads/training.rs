//! Cross-entropy, RoPE, AdamW and the global norm.

use super::{Workload, workload};
use crate::check::{Tolerance, dot, samples};
use crate::data::{Data, bytes};
use anyhow::Result;
use warpsmith::{
    AdamW, AdamWTensors, CrossEntropy, Float, GlobalNorm, LinearGradientsMut, Reduction, Rope, Tensor, bf16,
    matmul, mul_scalar,
};

const ROPE_BASE: f64 = 10_000.0;

/// The mean, with an index to ignore, on `[rows, classes]`. The name says which pass, and whether rows are padded
/// to a multiple of 64.
pub fn cross_entropy<T: Float>(data: &mut Data, op: &str, shape: &[usize]) -> Result<Workload> {
    let (rows, classes) = (shape[0], shape[1]);
    let (has_loss, has_gradient) =
        (!op.contains("backward"), op.contains("backward") || op.contains("fused"));
    let stored = [rows, if op.ends_with("padded") { classes.next_multiple_of(64) } else { classes }];
    let (logits, padding) = (data.input::<T>(&stored)?, rows * (stored[1] - classes) * size_of::<T>());
    let dlogits = has_gradient.then(|| data.output::<T>(&stored)).transpose()?;
    data.bytes_read -= padding;
    data.bytes_written -= if has_gradient { padding } else { 0 };
    let target = move |row: usize| row * 7919 % classes;
    let targets = data.upload(&Vec::from_iter((0..rows).map(|row| target(row) as i64)))?;
    let (loss, dloss) = (data.output::<T::Accumulator>(&[])?, data.upload(&[T::Accumulator::from_f64(1.0)])?);
    // Scaled, the gradient does not underflow f16.
    let smoothing = if op.contains("smoothed") { 0.1 } else { 0.0 };
    let mean = CrossEntropy::new().ignore_index(-100).gradient_scale(rows as f64).label_smoothing(smoothing);
    workload(
        (logits, targets, loss, dlogits),
        move |stream, (logits, targets, loss, dlogits)| {
            let logits = logits.slice(1, ..classes)?;
            match dlogits.as_mut().map(|dlogits| dlogits.view_mut().slice(1, ..classes)).transpose()? {
                None => mean.forward_into(stream, logits, &*targets, loss),
                Some(dlogits) if has_loss => {
                    mean.forward_backward_into(stream, logits, &*targets, loss, dlogits)
                }
                Some(dlogits) => mean.backward_into(stream, dloss.select(0, 0)?, logits, &*targets, dlogits),
            }
        },
        move |checker, (logits, targets, loss, dlogits)| {
            // The mean is checked against the rows' losses, of which some are checked against the reference.
            let logits = logits.slice(1, ..classes)?;
            let losses = mean.reduction(Reduction::None).forward(checker.stream, logits, targets)?;
            if has_loss {
                let expected = checker.read(losses.view())?.iter().sum::<f64>() / rows as f64;
                checker.compare(
                    "loss",
                    &checker.read(loss.view())?,
                    &[expected],
                    Tolerance::of::<T::Accumulator>(),
                )?;
            }
            samples(rows).into_iter().try_for_each(|row| {
                let mut y = super::softmax::reference(&checker.read(logits.select(0, row)?)?);
                let floor = smoothing / classes as f64;
                let spread: f64 = y.iter().map(|y| floor * y.ln()).sum();
                checker.expect_row(
                    "losses",
                    &losses,
                    row,
                    &[(smoothing - 1.0) * y[target(row)].ln() - spread],
                )?;
                y.iter_mut().for_each(|y| *y -= floor);
                let Some(dlogits) = dlogits else { return Ok(()) };
                let mut found = checker.row(dlogits, row)?;
                // On its own, since the target's gradient would hide any error in the others.
                let at_target = ([found.remove(target(row))], [y.remove(target(row)) - 1.0 + smoothing]);
                checker.compare("the target's gradient", &at_target.0, &at_target.1, Tolerance::of::<T>())?;
                checker.compare("dlogits", &found[..classes - 1], &y, Tolerance::of::<T>())
            })
        },
    )
}

/// The sum and both gradients, on `[tokens, width, classes]`. They are checked against the separate ops, which have cases of their own.
pub fn linear_cross_entropy<T: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    let (rows, width, classes, sum) =
        (shape[0], shape[1], shape[2], CrossEntropy::new().reduction(Reduction::Sum));
    let inputs = [
        mul_scalar(data.stream, &data.input::<T>(&[rows, width])?, (width as f64).powf(-0.5))?,
        data.input(&[classes, width])?,
    ];
    let targets = data.upload(&Vec::from_iter((0..rows).map(|row| (row * 7919 % classes) as i64)))?;
    let gradients = [data.output::<T>(&[rows, width])?, data.output(&[classes, width])?];
    workload(
        (inputs, targets, data.output::<T::Accumulator>(&[])?, gradients),
        move |stream, ([x, weight], targets, loss, [dx, dweight])| {
            let wanted = LinearGradientsMut::new().dx(dx).dweight(dweight);
            sum.linear().forward_backward_into(stream, &*x, &*weight, &*targets, loss, wanted)
        },
        move |checker, ([x, weight], targets, loss, [dx, dweight])| {
            let (stream, mut tolerance) = (checker.stream, Tolerance::of::<T>());
            let apart = sum.forward_backward(stream, &matmul(stream, x, weight.t())?, targets)?;
            checker.compare(
                "loss",
                &checker.read(loss.view())?,
                &checker.read(apart.loss.view())?,
                tolerance,
            )?;
            // Each chunk rounds the weight's gradient.
            tolerance.of_largest = 1e-2;
            for (name, found, left, right) in
                [("dx", dx, apart.dlogits.view(), weight), ("dweight", dweight, apart.dlogits.t(), x)]
            {
                for row in samples(found.shape()[0]) {
                    let expected = matmul(stream, left.slice(0, row..=row)?, right)?;
                    checker.compare(
                        name,
                        &checker.row(found, row)?,
                        &checker.row(&expected, 0)?,
                        tolerance,
                    )?;
                }
            }
            Ok(())
        },
    )
}

/// On `[batch, tokens, heads, width]`. The name says which pairing and which pass.
pub fn rope<T: Float>(data: &mut Data, op: &str, shape: &[usize]) -> Result<Workload> {
    let (interleaved, backward) = (op.contains("interleaved"), op.contains("backward"));
    let (rope, tokens, width) = (Rope::new(ROPE_BASE).interleaved(interleaved), shape[1], shape[3]);
    let by_token = [shape[0] * tokens, shape[2] * width];
    workload(
        (data.input::<T>(shape)?, data.output::<T>(shape)?),
        move |stream, (x, y)| {
            if backward { rope.backward_into(stream, &*x, y) } else { rope.forward_into(stream, &*x, y) }
        },
        move |checker, (x, y)| {
            samples(by_token[0]).into_iter().try_for_each(|token| {
                let mut expected = checker.read(x.reshape(by_token)?.select(0, token)?)?;
                let position = (token % tokens) as f64 * if backward { -1.0 } else { 1.0 };
                for head in expected.chunks_mut(width) {
                    for j in 0..width / 2 {
                        let (a, b) = if interleaved { (2 * j, 2 * j + 1) } else { (j, j + width / 2) };
                        let (sin, cos) =
                            (position * ROPE_BASE.powf(-2.0 * j as f64 / width as f64)).sin_cos();
                        (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[b] * cos + head[a] * sin);
                    }
                }
                let found = checker.read(y.reshape(by_token)?.select(0, token)?)?;
                checker.compare(&format!("y, token {token}"), &found, &expected, Tolerance::of::<T>())
            })
        },
    )
}

/// From a gradient of type `G`, to f32 weights and, as the name says, their bf16 copy. In `adamw_many`, each row is a tensor.
pub fn adamw<G: Float<Accumulator = f32>>(data: &mut Data, op: &str, shape: &[usize]) -> Result<Workload> {
    let (rounds, is_many) = (op == "adamw_rounding", op == "adamw_many");
    let gradient = data.input::<G>(shape)?;
    let state = [data.output_of(7.0f32, shape)?, data.output_of(7.0, shape)?, data.output_of(7.0, shape)?];
    data.bytes_read += state.iter().map(bytes).sum::<usize>();
    let rounded = rounds.then(|| data.output::<bf16>(shape)).transpose()?;
    // The work is the same for any settings. These keep nothing of the last step, so any number of calls can be checked.
    let adamw = AdamW::new().rate(1.0).weight_decay(1.0).betas(0.0, 0.0).eps(1.0);
    workload(
        (gradient, state, rounded),
        move |stream, (gradient, [weights, m, v], rounded)| match rounded {
            Some(rounded) => adamw.update_rounding(stream, &*gradient, weights, m, v, rounded),
            None if is_many => {
                let (mut rest, mut tensors) = ([weights, m, v].map(Tensor::view_mut), AdamWTensors::new());
                for row in 0..gradient.shape()[0] {
                    let [weights, m, v] = rest.map(|rest| rest.split_at(0, 1));
                    let [weights, m, v] = [weights?, m?, v?];
                    tensors = tensors.include(gradient.slice(0, row..=row)?, weights.0, m.0, v.0);
                    rest = [weights.1, m.1, v.1];
                }
                adamw.update_all(stream, tensors)
            }
            None => adamw.update(stream, &*gradient, weights, m, v),
        },
        |checker, (gradient, [weights, m, v], rounded)| {
            samples(gradient.shape()[0]).into_iter().try_for_each(|row| {
                let gradient = checker.row(gradient, row)?;
                let expected = Vec::from_iter(gradient.iter().map(|g| -g / (g.abs() + 1.0)));
                checker.expect_row("weights", weights, row, &expected)?;
                checker.expect_row("m", m, row, &gradient)?;
                checker.expect_row("v", v, row, &Vec::from_iter(gradient.iter().map(|g| g * g)))?;
                rounded.iter().try_for_each(|rounded| checker.expect_row("rounded", rounded, row, &expected))
            })
        },
    )
}

pub fn global_norm<T: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    workload(
        (data.input::<T>(shape)?, data.output::<T::Accumulator>(&[])?),
        |stream, (x, norm)| GlobalNorm::new().include(&*x).forward_into(stream, norm),
        |checker, (x, norm)| {
            let (x, found) = (checker.read(x.view())?, checker.read(norm.view())?);
            checker.compare("norm", &found, &[dot(&x, &x).sqrt()], Tolerance::of::<T::Accumulator>())
        },
    )
}
