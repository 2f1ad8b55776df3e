//! Convolution with the channels last, and a padding of half the window: `conv`, `conv_dx`, `conv_dweight`, and the same after
//! `depthwise_`.

use super::{CHANNELS_FIRST, Workload, workload};
use crate::check::{Checker, Tolerance, dot, samples};
use crate::data::Data;
use anyhow::{Result, bail};
use warpsmith::{Conv2d, Float, LinearGradientsMut, Tensor};

#[derive(Clone, Copy)]
pub struct Layer {
    /// `[N, H, W, C]`, as all three are stored.
    x: [usize; 4],
    weight: [usize; 4],
    y: [usize; 4],
    stride: usize,
    is_depthwise: bool,
}

impl Layer {
    /// From `[N, C, H, W, outputs, window, stride]`. A depthwise one has no `outputs`.
    pub fn new(shape: &[usize]) -> Result<Self> {
        let (&[n, c, h, w, .., window, stride], 6 | 7) = (shape, shape.len()) else {
            bail!("a convolution has images, outputs, a window and a stride")
        };
        let (is_depthwise, positions) =
            (shape.len() == 6, |side| (side + window / 2 * 2 - window) / stride + 1);
        let [outputs, inputs] = if is_depthwise { [c, 1] } else { [shape[4], c] };
        let y = [n, positions(h), positions(w), outputs];
        Ok(Self { x: [n, h, w, c], weight: [outputs, window, window, inputs], y, stride, is_depthwise })
    }

    pub fn multiplications(&self) -> usize {
        self.y.iter().chain(&self.weight[1..]).product()
    }

    /// In the larger of `x` and `y`.
    pub fn most_elements(&self) -> usize {
        self.x.iter().product::<usize>().max(self.y.iter().product())
    }

    fn op(&self) -> Conv2d<'static> {
        let groups = if self.is_depthwise { self.x[3] } else { 1 };
        Conv2d::new().stride([self.stride; 2]).padding([self.weight[1] / 2; 2]).groups(groups)
    }

    /// Along `axis`, each position of the window with each of its taps, and the pixel under that.
    fn taps(self, axis: usize) -> impl Iterator<Item = [usize; 3]> + Clone {
        let window = self.weight[1];
        (0..self.y[axis] * window).filter_map(move |index| {
            let (position, tap) = (index / window, index % window);
            let pixel = (position * self.stride + tap).checked_sub(window / 2)?;
            (pixel < self.x[axis]).then_some([position, tap, pixel])
        })
    }

    /// Those of both axes that have the row and the column `at` in this `place` of their three.
    fn terms(self, place: usize, at: [usize; 2]) -> Vec<[[usize; 2]; 3]> {
        let [down, across] =
            [0, 1].map(|axis| Vec::from_iter(self.taps(axis + 1).filter(|it| it[place] == at[axis])));
        down.iter()
            .flat_map(|down| across.iter().map(|across| [0, 1, 2].map(|i| [down[i], across[i]])))
            .collect()
    }

    /// Checks some pixels of `y`, or of `dx` if `source` is `dy`.
    fn check_pixels<T: Float>(
        self,
        checker: &mut Checker,
        is_forward: bool,
        tensors: [&Tensor<T>; 3],
    ) -> Result<()> {
        let ([source, weight, result], place) = (tensors, if is_forward { 0 } else { 2 });
        let &[images, height, width, channels] = result.shape() else { unreachable!() };
        let (mut found, mut expected) = (Vec::new(), Vec::new());
        for pixel in samples(images * height * width) {
            let (image, at) = (pixel / (height * width), [pixel / width % height, pixel % width]);
            let read = |tensor: &Tensor<T>, [row, column]: [usize; 2]| {
                checker.read(tensor.select(0, image)?.select(0, row)?.select(0, column)?)
            };
            let (results, mut sums) = (read(result, at)?, vec![0.0; samples(channels).len()]);
            for term in self.terms(place, at) {
                let (values, tap) =
                    (read(source, term[2 - place])?, weight.select(1, term[1][0])?.select(1, term[1][1])?);
                for (sum, channel) in sums.iter_mut().zip(samples(channels)) {
                    let weights =
                        checker.read(tap.select(usize::from(!is_forward && !self.is_depthwise), channel)?)?;
                    *sum += dot(&weights, &values[if self.is_depthwise { channel } else { 0 }..]);
                }
            }
            found.extend(samples(channels).into_iter().map(|channel| results[channel]));
            expected.extend(sums);
        }
        checker.compare("the samples of the result", &found, &expected, Tolerance::of::<T>())
    }

    fn check_weights<T: Float>(self, checker: &mut Checker, [dy, x, dweight]: [&Tensor<T>; 3]) -> Result<()> {
        let (mut found, mut expected, window) = (Vec::new(), Vec::new(), self.weight[1]);
        for output in samples(self.weight[0]) {
            let input = output % self.weight[3];
            let dy = checker.read(dy.select(3, output)?)?;
            let x = checker.read(x.select(3, if self.is_depthwise { output } else { input })?)?;
            let taps = checker.read(dweight.select(0, output)?.select(2, input)?)?;
            for tap in samples(window * window) {
                let place = |shape: [usize; 4], image, [row, column]: [usize; 2]| {
                    (image * shape[1] + row) * shape[2] + column
                };
                let terms = self.terms(1, [tap / window, tap % window]);
                let terms = (0..self.x[0]).flat_map(|image| terms.iter().map(move |term| (image, term)));
                found.push(taps[tap]);
                expected.push(
                    terms
                        .map(|(image, term)| {
                            dy[place(self.y, image, term[0])] * x[place(self.x, image, term[2])]
                        })
                        .sum(),
                );
            }
        }
        checker.compare("the samples of dweight", &found, &expected, Tolerance::of::<T>())
    }
}

pub fn build<T: Float>(data: &mut Data, op: &str, shape: &[usize]) -> Result<Workload> {
    let layer = Layer::new(shape)?;
    if op.ends_with("conv") {
        return workload(
            (data.input::<T>(&layer.x)?, data.input::<T>(&layer.weight)?, data.output::<T>(&layer.y)?),
            move |stream, (x, weight, y)| {
                let (x, weight) = (x.permute(CHANNELS_FIRST)?, weight.permute(CHANNELS_FIRST)?);
                layer.op().forward_into(stream, x, weight, y.view_mut().permute(CHANNELS_FIRST)?)
            },
            move |checker, (x, weight, y)| layer.check_pixels(checker, true, [x, weight, y]),
        );
    }
    let is_dx = op.ends_with("_dx");
    let [read, written] = if is_dx { [layer.weight, layer.x] } else { [layer.x, layer.weight] };
    // The input whose gradient is asked for gives only its shape.
    let unread = data.stream.zeros::<T>([])?;
    workload(
        (data.input::<T>(&layer.y)?, data.input::<T>(&read)?, data.output::<T>(&written)?),
        move |stream, (dy, read, gradient)| {
            let (read, unread) =
                (read.permute(CHANNELS_FIRST)?, unread.broadcast(written)?.permute(CHANNELS_FIRST)?);
            let (none, gradient) = (LinearGradientsMut::new(), gradient.view_mut().permute(CHANNELS_FIRST)?);
            let (x, weight, wanted) = if is_dx {
                (unread, read, none.dx(gradient))
            } else {
                (read, unread, none.dweight(gradient))
            };
            layer.op().backward_into(stream, dy.permute(CHANNELS_FIRST)?, x, weight, wanted)
        },
        move |checker, (dy, read, gradient)| match is_dx {
            true => layer.check_pixels(checker, false, [dy, read, gradient]),
            false => layer.check_weights(checker, [dy, read, gradient]),
        },
    )
}
