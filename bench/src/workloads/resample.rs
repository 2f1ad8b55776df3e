//! Pooling over 3 x 3 with a stride of 2 or over whole images, and upsampling to twice the size: `max_pool`, `avg_pool`,
//! `global_pool`, `upsample_nearest` and `upsample_bilinear`, then perhaps `_nhwc`, then perhaps `_backward`.

use super::{Layout, Workload, workload};
use crate::check::{Checker, Tolerance, samples};
use crate::data::Data;
use anyhow::Result;
use warpsmith::{AvgPool, Float, MaxPool, Tensor, Upsample, Window};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Maximum,
    Average,
    Global,
    Nearest,
    Bilinear,
}

const NAMES: [(&str, Kind); 5] = [
    ("max_pool", Kind::Maximum),
    ("avg_pool", Kind::Average),
    ("global_pool", Kind::Global),
    ("upsample_nearest", Kind::Nearest),
    ("upsample_bilinear", Kind::Bilinear),
];

impl Kind {
    fn outputs(self, side: usize) -> usize {
        match self {
            Self::Maximum | Self::Average => side.div_ceil(2),
            Self::Global => 1,
            Self::Nearest | Self::Bilinear => 2 * side,
        }
    }

    /// Along one axis, the pixels of an output and their weights.
    fn taps(self, output: usize, side: usize) -> Vec<(usize, f64)> {
        let (near, far) = (output / 2, (output / 2 + output % 2 * 2).saturating_sub(1).min(side - 1));
        match self {
            Self::Maximum | Self::Average => ((2 * output).saturating_sub(1)..side.min(2 * output + 2))
                .map(|pixel| (pixel, 1.0 / 3.0))
                .collect(),
            Self::Global => (0..side).map(|pixel| (pixel, 1.0 / side as f64)).collect(),
            Self::Nearest => vec![(near, 1.0)],
            Self::Bilinear => vec![(near, 0.75), (far, 0.25)],
        }
    }

    /// For a plane `x`, each output with each pixel that counts towards it, and the weight of that.
    fn terms(self, x: &[f64], [height, width]: [usize; 2]) -> Vec<(usize, usize, f64)> {
        let (across, mut all) = (self.outputs(width), Vec::new());
        for output in 0..self.outputs(height) * across {
            let (rows, columns) = (self.taps(output / across, height), self.taps(output % across, width));
            let terms = rows.iter().flat_map(|row| {
                columns.iter().map(|column| (output, row.0 * width + column.0, row.1 * column.1))
            });
            match self {
                Self::Maximum => all.extend(
                    terms.reduce(|a, b| if x[b.1] > x[a.1] { b } else { a }).map(|it| (output, it.1, 1.0)),
                ),
                _ => all.extend(terms),
            }
        }
        all
    }
}

/// `None` if `op` is none of these.
pub fn build<T: Float>(data: &mut Data, op: &str, shape: &[usize]) -> Option<Result<Workload>> {
    let (_, kind) = NAMES.into_iter().find(|(name, _)| op.starts_with(name))?;
    Some(pass::<T>(data, kind, Layout::of(op), op.ends_with("_backward"), shape))
}

fn pass<T: Float>(
    data: &mut Data,
    kind: Kind,
    layout: Layout,
    is_backward: bool,
    shape: &[usize],
) -> Result<Workload> {
    let (channels, size) = (shape[1], [shape[2], shape[3]]);
    let (outputs, planes) = (size.map(|side| kind.outputs(side)), shape[0] * channels);
    let mut shapes = [shape, &[shape[0], channels, outputs[0], outputs[1]]].map(|shape| layout.stored(shape));
    let x = (is_backward && kind == Kind::Maximum).then(|| data.input::<T>(&shapes[0])).transpose()?;
    shapes.rotate_left(usize::from(is_backward));
    let window = Window::new([3, 3]).stride([2, 2]).padding([1, 1]);
    let average = if kind == Kind::Global { AvgPool::adaptive(outputs) } else { AvgPool::new(window) };
    let upsample =
        if kind == Kind::Nearest { Upsample::nearest(outputs) } else { Upsample::bilinear(outputs) };
    workload(
        (data.input::<T>(&shapes[0])?, x, data.output::<T>(&shapes[1])?),
        move |stream, (from, x, to)| {
            let (from, to) = (layout.view(from), layout.view_mut(to));
            match (kind, x, is_backward) {
                (_, Some(x), _) => MaxPool::new(window).backward_into(stream, from, layout.view(x), to),
                (Kind::Maximum, ..) => MaxPool::new(window).forward_into(stream, from, to),
                (Kind::Average | Kind::Global, _, false) => average.forward_into(stream, from, to),
                (Kind::Average | Kind::Global, _, true) => average.backward_into(stream, from, to),
                (.., false) => upsample.forward_into(stream, from, to),
                (.., true) => upsample.backward_into(stream, from, to),
            }
        },
        move |checker: &mut Checker, (from, x, to)| {
            samples(planes).into_iter().try_for_each(|plane| {
                let read = |images: &Tensor<T>| {
                    checker
                        .read(layout.view(images).select(0, plane / channels)?.select(0, plane % channels)?)
                };
                let (source, found) = (read(from)?, read(to)?);
                let mut expected = vec![0.0; found.len()];
                for (output, pixel, weight) in kind.terms(&read(x.as_ref().unwrap_or(from))?, size) {
                    let (written, read) = if is_backward { (pixel, output) } else { (output, pixel) };
                    expected[written] += weight * source[read];
                }
                checker.compare(&format!("plane {plane}"), &found, &expected, Tolerance::of::<T>())
            })
        },
    )
}
