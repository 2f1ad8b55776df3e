//! RMSNorm with a weight, and LayerNorm and GroupNorm with a weight and a bias.
//!
//! The reference takes each as a GroupNorm of `[N, C, ...]`: the other two have one group and no further axes.

pub mod batch;
pub mod fused;

use super::{Layout, Workload, workload};
use crate::check::{Checker, Tolerance, dot, samples, zip_with};
use crate::data::{Data, bytes};
use anyhow::Result;
use std::ops::Range;
use warpsmith::{Float, GroupNorm, LayerNorm, NormGradientsMut, NormStatistics, RmsNorm, Tensor};

const EPS: f64 = 1e-5;
const GROUPS: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Rms,
    Layer,
    Group,
    /// GroupNorm, of images that lie in memory with their channels last.
    GroupNhwc,
}

impl Kind {
    fn is_group(self) -> bool {
        matches!(self, Self::Group | Self::GroupNhwc)
    }

    fn layout(self) -> Layout {
        if self == Self::GroupNhwc { Layout::ChannelsLast } else { Layout::Dense }
    }
}

struct Norm<T> {
    kind: Kind,
    groups: usize,
    /// The elements in one channel of one sample.
    area: usize,
    weight: Tensor<T>,
    bias: Option<Tensor<T>>,
}

/// Evaluates `$body` with the library's builder for `$norm`.
macro_rules! with_builder {
    ($norm:expr, |$builder:ident| $body:expr) => {
        match (&$norm.bias, $norm.kind) {
            (None, _) => {
                let $builder = RmsNorm::new(EPS).weight(&$norm.weight);
                $body
            }
            (Some(bias), Kind::Group | Kind::GroupNhwc) => {
                let $builder = GroupNorm::new($norm.groups, EPS).weight(&$norm.weight).bias(bias);
                let $builder =
                    if $norm.kind == Kind::GroupNhwc { $builder.channels_last() } else { $builder };
                $body
            }
            (Some(bias), _) => {
                let $builder = LayerNorm::new(EPS).weight(&$norm.weight).bias(bias);
                $body
            }
        }
    };
}

impl<T: Float> Norm<T> {
    fn new(data: &mut Data, shape: &[usize], kind: Kind) -> Result<Self> {
        Ok(Self {
            kind,
            groups: if kind.is_group() { GROUPS.min(shape[1] / 2) } else { 1 },
            area: shape[2..].iter().product(),
            weight: data.input(&shape[1..2])?,
            bias: (kind != Kind::Rms).then(|| data.input(&shape[1..2])).transpose()?,
        })
    }

    /// Some samples, each with one of its groups.
    fn sampled_groups(&self, batch: usize) -> impl Iterator<Item = [usize; 2]> {
        samples(batch * self.groups).into_iter().map(|index| [index / self.groups, index % self.groups])
    }

    fn read_group(
        &self,
        checker: &Checker,
        stored: &Tensor<T>,
        [sample, group]: [usize; 2],
    ) -> Result<Vec<f64>> {
        checker.read(self.kind.layout().view(stored).select(0, sample)?.slice(0, self.channels(group))?)
    }

    fn expect_group(
        &self,
        checker: &mut Checker,
        name: &str,
        stored: &Tensor<T>,
        at: [usize; 2],
        expected: &[f64],
    ) -> Result<()> {
        let found = self.read_group(checker, stored, at)?;
        checker.compare(&format!("{name}, sample and group {at:?}"), &found, expected, Tolerance::of::<T>())
    }

    fn channels(&self, group: usize) -> Range<usize> {
        let count = self.weight.len() / self.groups;
        group * count..(group + 1) * count
    }

    /// A weight or a bias, for each element of a `group`.
    fn spread(&self, checker: &Checker, parameter: Option<&Tensor<T>>, group: usize) -> Result<Vec<f64>> {
        let values =
            parameter.map_or(Ok(vec![0.0; self.weight.len()]), |values| checker.read(values.view()))?;
        Ok(values[self.channels(group)]
            .iter()
            .flat_map(|value| std::iter::repeat_n(*value, self.area))
            .collect())
    }

    /// The mean, unless this norm leaves it in.
    fn centre(&self, group: &[f64]) -> f64 {
        if self.kind == Kind::Rms { 0.0 } else { group.iter().sum::<f64>() / group.len() as f64 }
    }

    /// The normalised group, and its `rstd`.
    fn normalise(&self, group: &[f64]) -> (Vec<f64>, f64) {
        let centre = self.centre(group);
        let variance = group.iter().map(|x| (x - centre).powi(2)).sum::<f64>() / group.len() as f64;
        let rstd = 1.0 / (variance + EPS).sqrt();
        (group.iter().map(|x| (x - centre) * rstd).collect(), rstd)
    }

    /// The output for one `group` of a sample.
    fn output(&self, checker: &Checker, group: usize, x: &[f64]) -> Result<Vec<f64>> {
        let weight = self.spread(checker, Some(&self.weight), group)?;
        let scaled = zip_with(&self.normalise(x).0, &weight, |unit, weight| unit * weight);
        Ok(zip_with(&scaled, &self.spread(checker, self.bias.as_ref(), group)?, |scaled, bias| scaled + bias))
    }

    /// The gradient of the input for one `group` of a sample.
    fn input_gradient(&self, checker: &Checker, group: usize, dy: &[f64], x: &[f64]) -> Result<Vec<f64>> {
        let dunit = zip_with(dy, &self.spread(checker, Some(&self.weight), group)?, |dy, weight| dy * weight);
        let (unit, rstd) = self.normalise(x);
        let (centre, slope) = (self.centre(&dunit), dot(&dunit, &unit) / x.len() as f64);
        Ok(zip_with(&dunit, &unit, |dunit, unit| (dunit - centre - unit * slope) * rstd))
    }
}

/// What a backward pass reads and writes for the weight and the bias.
struct Parameters<T: Float> {
    statistics: NormStatistics<T>,
    dweight: Tensor<T>,
    dbias: Option<Tensor<T>>,
}

impl<T: Float> Parameters<T> {
    fn new(data: &mut Data, norm: &Norm<T>, x: &Tensor<T>) -> Result<Self> {
        let (_, statistics) = with_builder!(norm, |builder| builder.forward_saving(data.stream, x))?;
        data.bytes_read += bytes(&statistics.rstd) + statistics.mean.as_ref().map_or(0, bytes);
        data.bytes_read -= norm.bias.as_ref().map_or(0, bytes);
        let dbias = norm.bias.as_ref().map(|bias| data.output(bias.shape())).transpose()?;
        Ok(Self { statistics, dweight: data.output(norm.weight.shape())?, dbias })
    }

    /// The saved statistics, and `gradients` with these two.
    fn split<'a>(
        &'a mut self,
        gradients: NormGradientsMut<'a, T>,
    ) -> (&'a NormStatistics<T>, NormGradientsMut<'a, T>) {
        let gradients = gradients.dweight(&mut self.dweight);
        (&self.statistics, self.dbias.iter_mut().fold(gradients, NormGradientsMut::dbias))
    }

    /// Sums some channels on the host, with the saved statistics.
    fn check(&self, checker: &mut Checker, norm: &Norm<T>, dy: &Tensor<T>, x: &Tensor<T>) -> Result<()> {
        let rstd = checker.read(self.statistics.rstd.view())?;
        let mean = self
            .statistics
            .mean
            .as_ref()
            .map_or(Ok(vec![0.0; rstd.len()]), |mean| checker.read(mean.view()))?;
        let (channels, [dy, x]) =
            (samples(norm.weight.len()), [dy, x].map(|stored| norm.kind.layout().view(stored)));
        let (mut dweight, mut dbias) = (Vec::new(), Vec::new());
        for &channel in &channels {
            let (dy, x) = (checker.read(dy.select(1, channel)?)?, checker.read(x.select(1, channel)?)?);
            let rows = (channel * norm.groups / norm.weight.len()..).step_by(norm.groups);
            let by_sample = dy.chunks(norm.area).zip(x.chunks(norm.area)).zip(rows);
            let terms =
                by_sample.map(|((dy, x), row)| (dot(dy, x) - dy.iter().sum::<f64>() * mean[row]) * rstd[row]);
            dweight.push(terms.sum());
            dbias.push(dy.iter().sum());
        }
        for (name, found, expected) in
            [("dweight", Some(&self.dweight), dweight), ("dbias", self.dbias.as_ref(), dbias)]
        {
            let Some(found) = found.map(|found| checker.read(found.view())).transpose()? else { continue };
            let found: Vec<f64> = channels.iter().map(|&channel| found[channel]).collect();
            checker.compare(&format!("{name} at {channels:?}"), &found, &expected, Tolerance::of::<T>())?;
        }
        Ok(())
    }
}

pub fn forward<T: Float>(data: &mut Data, shape: &[usize], kind: Kind) -> Result<Workload> {
    let stored = &kind.layout().stored(shape);
    workload(
        (Norm::<T>::new(data, shape, kind)?, data.input::<T>(stored)?, data.output::<T>(stored)?),
        move |stream, (norm, x, y)| with_builder!(norm, |builder| builder.forward_into(stream, &*x, y)),
        |checker, (norm, x, y)| {
            norm.sampled_groups(x.shape()[0]).try_for_each(|at| {
                let expected = norm.output(checker, at[1], &norm.read_group(checker, x, at)?)?;
                norm.expect_group(checker, "y", y, at, &expected)
            })
        },
    )
}

pub fn backward<T: Float>(data: &mut Data, shape: &[usize], kind: Kind) -> Result<Workload> {
    let stored = &kind.layout().stored(shape);
    let (norm, x) = (Norm::<T>::new(data, shape, kind)?, data.input::<T>(stored)?);
    workload(
        (Parameters::new(data, &norm, &x)?, norm, data.input::<T>(stored)?, x, data.output::<T>(stored)?),
        |stream, (parameters, norm, dy, x, dx)| {
            let (statistics, gradients) = parameters.split(NormGradientsMut::new().dx(dx));
            with_builder!(norm, |builder| builder.backward_into(stream, &*dy, &*x, statistics, gradients))
        },
        |checker, (parameters, norm, dy, x, dx)| {
            for at in norm.sampled_groups(x.shape()[0]) {
                let (dy, x) = (norm.read_group(checker, dy, at)?, norm.read_group(checker, x, at)?);
                norm.expect_group(checker, "dx", dx, at, &norm.input_gradient(checker, at[1], &dy, &x)?)?;
            }
            parameters.check(checker, norm, dy, x)
        },
    )
}
