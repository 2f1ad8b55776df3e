//! Matmul. Its name says how A and B are laid out, and perhaps more: `matmul_nn`, `matmul_nt_bias_gelu`.

use super::elementwise::{gelu, silu, slope};
use super::{Workload, workload};
use crate::check::{Checker, Tolerance, dot, samples};
use crate::data::Data;
use anyhow::{Result, bail};
use warpsmith::{Activation, Float, GatedMatmul, Matmul, Tensor, View};

/// Factors that keep 10 bits put an error of about 2^-11 of the typical size on each result.
const TF32_ERROR: f64 = 3e-3;

struct Factor<T> {
    stored: Tensor<T>,
    transposed: bool,
}

impl<T: Float> Factor<T> {
    fn new(data: &mut Data, batch: &[usize], [rows, columns]: [usize; 2], transposed: bool) -> Result<Self> {
        let matrix = if transposed { [columns, rows] } else { [rows, columns] };
        Ok(Self { stored: data.input(&[batch, &matrix].concat())?, transposed })
    }

    fn view(&self) -> View<'_, T> {
        if self.transposed { self.stored.t() } else { self.stored.view() }
    }
}

/// One matrix of a batch, or the only one.
fn matrix<T: Float>(view: View<T>, index: usize) -> Result<View<T>> {
    Ok(if view.shape().len() > 2 { view.select(0, index)? } else { view })
}

fn sampled_rows<T: Float>(checker: &Checker, matrix: View<T>) -> Result<Vec<Vec<f64>>> {
    samples(matrix.shape()[0]).into_iter().map(|row| checker.read(matrix.select(0, row)?)).collect()
}

pub fn build<T: Float>(data: &mut Data, op: &str, shape: &[usize]) -> Result<Workload> {
    let [ref batch @ .., m, n, k] = *shape else { bail!("a matmul has m, n and k") };
    let (activation, activate): (_, fn(f64) -> f64) = match op.split_once("_bias_") {
        None => (None, |x| x),
        Some((_, "relu")) => (Some(Activation::Relu), |x| x.max(0.0)),
        Some((_, "gelu")) => (Some(Activation::Gelu), gelu),
        Some((_, "silu")) => (Some(Activation::Silu), silu),
        Some((_, other)) => bail!("there is no activation {other}"),
    };
    let (tf32, batches) = (op.ends_with("_tf32"), batch.iter().product());
    let (is_invariant, mut tolerance) = (op.ends_with("_invariant"), Tolerance::of::<T>());
    if tf32 {
        tolerance.of_largest = TF32_ERROR;
    }
    let a = Factor::<T>::new(data, batch, [m, k], op.starts_with("matmul_t"))?;
    let b = Factor::<T>::new(data, batch, [k, n], op["matmul_n".len()..].starts_with('t'))?;
    let bias = op.contains("_bias").then(|| data.input::<T>(&[n])).transpose()?;
    // What is added to the result, or where the derivative is taken.
    let adds = op.ends_with("_residual");
    let x = (adds || op.ends_with("_gelu_backward")).then(|| data.input::<T>(&[m, n])).transpose()?;
    workload(
        (a, b, bias, x, data.output::<T>(&[batch, &[m, n]].concat())?),
        move |stream, (a, b, bias, x, out)| {
            let matmul =
                bias.iter().fold(Matmul::new().tf32(tf32).batch_invariant(is_invariant), Matmul::bias);
            let matmul = x.iter().fold(matmul, |matmul, x| match adds {
                true => matmul.add(1.0, x),
                false => matmul.activation_backward(Activation::Gelu, x),
            });
            activation.into_iter().fold(matmul, Matmul::activation).forward_into(
                stream,
                a.view(),
                b.view(),
                out,
            )
        },
        move |checker, (a, b, bias, x, out)| {
            let bias = bias.as_ref().map_or(Ok(vec![0.0; n]), |bias| checker.read(bias.view()))?;
            let (mut found, mut expected) = (Vec::new(), Vec::new());
            for index in samples(batches) {
                let rows = sampled_rows(checker, matrix(a.view(), index)?)?;
                let columns = sampled_rows(checker, matrix(b.view(), index)?.t())?;
                for (row, results) in rows.iter().zip(sampled_rows(checker, matrix(out.view(), index)?)?) {
                    for (column, place) in columns.iter().zip(samples(n)) {
                        found.push(results[place]);
                        expected.push(activate(dot(row, column) + bias[place]));
                    }
                }
            }
            if let Some(x) = x {
                let rows = sampled_rows(checker, x.view())?;
                let xs = rows.iter().flat_map(|row| samples(n).into_iter().map(|place| row[place]));
                for (sum, x) in expected.iter_mut().zip(xs) {
                    *sum = if adds { *sum + x } else { *sum * slope(gelu, x) };
                }
            }
            checker.compare("the samples of out", &found, &expected, tolerance)
        },
    )
}

/// n counts the values and the gates, so the plain product has the same work.
pub fn gated<T: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    let &[m, both, k] = shape else { bail!("a gated matmul has m, n and k") };
    let n = both / 2;
    workload(
        (data.input::<T>(&[m, k])?, data.input::<T>(&[2, n, k])?, data.output::<T>(&[m, n])?),
        |stream, (a, b, out)| {
            GatedMatmul::new(Activation::Silu).forward_into(
                stream,
                &*a,
                b.select(0, 0)?.t(),
                b.select(0, 1)?.t(),
                out,
            )
        },
        move |checker, (a, b, out)| {
            let [values, gates] =
                [sampled_rows(checker, b.select(0, 0)?)?, sampled_rows(checker, b.select(0, 1)?)?];
            let (mut found, mut expected) = (Vec::new(), Vec::new());
            for (row, results) in
                sampled_rows(checker, a.view())?.iter().zip(sampled_rows(checker, out.view())?)
            {
                found.extend(samples(n).into_iter().map(|place| results[place]));
                expected.extend(
                    values.iter().zip(&gates).map(|(value, gate)| dot(row, value) * silu(dot(row, gate))),
                );
            }
            checker.compare("the samples of out", &found, &expected, Tolerance::of::<T>())
        },
    )
}
