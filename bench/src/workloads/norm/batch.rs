//! BatchNorm in training, with vectors in f32: `batch_norm`, then perhaps `_nhwc`, then perhaps `_backward`.

use super::EPS;
use crate::check::{Checker, Tolerance, dot, samples, zip_with};
use crate::data::Data;
use crate::workloads::{Layout, Workload, workload};
use anyhow::Result;
use warpsmith::{BatchNorm, Float, NormGradientsMut, NormStatistics, Tensor};

const MOMENTUM: f64 = 0.1;

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The normalised channel, and its `rstd`.
fn normalise(x: &[f64]) -> (Vec<f64>, f64) {
    let (centre, len) = (mean(x), x.len() as f64);
    let centred = Vec::from_iter(x.iter().map(|x| x - centre));
    let rstd = 1.0 / (dot(&centred, &centred) / len + EPS).sqrt();
    (centred.into_iter().map(|x| x * rstd).collect(), rstd)
}

pub fn build<T: Float>(data: &mut Data, op: &str, shape: &[usize]) -> Result<Workload> {
    let (layout, channels) = (Layout::of(op), shape[1]);
    let (stored, read) = (layout.stored(shape), move |checker: &Checker, images: &Tensor<T>, channel| {
        checker.read(layout.view(images).select(1, channel)?)
    });
    let [weight, bias] = [data.input::<T::Accumulator>(&[channels])?, data.input(&[channels])?];
    // The running statistics, or the gradients of those two.
    let vectors = [data.stream.zeros::<T::Accumulator>([channels])?, data.stream.zeros([channels])?];
    let (x, result) = (data.input::<T>(&stored)?, data.output::<T>(&stored)?);
    let dy = op.ends_with("_backward").then(|| data.input::<T>(&stored)).transpose()?;
    let mut statistics = NormStatistics::new(Some(data.output(&[channels])?), data.output(&[channels])?);
    if dy.is_some() {
        (_, statistics) = BatchNorm::training(EPS).forward_saving(data.stream, layout.view(&x))?;
    }
    workload(
        (x, dy, weight, bias, statistics, vectors, result),
        move |stream, (x, dy, weight, bias, statistics, [first, second], result)| {
            let norm = BatchNorm::training(EPS).weight(&*weight).bias(&*bias);
            let (x, result) = (layout.view(x), layout.view_mut(result));
            let Some(dy) = dy else {
                return norm
                    .running(MOMENTUM, first, second)
                    .forward_saving_into(stream, x, result, statistics);
            };
            let gradients = NormGradientsMut::new().dx(result).dweight(first).dbias(second);
            norm.backward_into(stream, layout.view(dy), x, statistics, gradients)
        },
        move |checker, (x, dy, weight, bias, _, _, result)| {
            let (weight, bias) = (checker.read(weight.view())?, checker.read(bias.view())?);
            samples(channels).into_iter().try_for_each(|channel| {
                let ((unit, rstd), weight) = (normalise(&read(checker, x, channel)?), weight[channel]);
                let expected = match dy {
                    None => unit.iter().map(|unit| unit * weight + bias[channel]).collect(),
                    Some(dy) => {
                        let dy = read(checker, dy, channel)?;
                        let (centre, slope) = (mean(&dy), dot(&dy, &unit) / dy.len() as f64);
                        zip_with(&dy, &unit, |dy, unit| (dy - centre - unit * slope) * weight * rstd)
                    }
                };
                let found = read(checker, result, channel)?;
                checker.compare(&format!("channel {channel}"), &found, &expected, Tolerance::of::<T>())
            })
        },
    )
}
