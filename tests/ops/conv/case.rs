//! One convolution, and its check against sums in f64.

use crate::support::{Array, CHANNELS_LAST, Coverage, Placed, Placement, Tolerance, target};
use warpsmith::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Plain,
    /// With a bias and SiLU. Backward, `dx` alone is added to.
    Biased,
    /// With a bias, a residual and ReLU. Backward, all gradients are added to.
    Residual,
}

/// The sizes are those of the plain convolution. Transposed, it goes from that one's result to its input.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// `[N, C, H, W]`, with the channels of one group.
    pub images: [usize; 4],
    /// Those of one group.
    pub outputs: usize,
    pub groups: usize,
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    pub is_transposed: bool,
    pub ending: Ending,
    pub tf32: bool,
    pub placement: Placement,
}

impl Case {
    pub fn new(images: [usize; 4], outputs: usize, kernel: [usize; 2]) -> Self {
        Self {
            images,
            outputs,
            groups: 1,
            kernel,
            stride: [1; 2],
            padding: kernel.map(|side| side / 2),
            dilation: [1; 2],
            is_transposed: false,
            ending: Ending::Plain,
            tf32: false,
            placement: CHANNELS_LAST,
        }
    }

    /// How far its window moves along an `axis`, if that fits.
    pub fn room(&self, axis: usize) -> Option<usize> {
        (self.images[2 + axis] + 2 * self.padding[axis])
            .checked_sub((self.kernel[axis] - 1) * self.dilation[axis] + 1)
    }

    /// Those of `x`, the weight and `y`.
    pub fn shapes(&self) -> [[usize; 4]; 3] {
        let ([batch, channels, height, width], [down, across]) =
            (self.images, [0, 1].map(|axis| self.room(axis).unwrap() / self.stride[axis] + 1));
        let (larger, smaller) = (
            [batch, self.groups * channels, height, width],
            [batch, self.groups * self.outputs, down, across],
        );
        let weight = [smaller[1], channels, self.kernel[0], self.kernel[1]];
        if self.is_transposed { [smaller, weight, larger] } else { [larger, weight, smaller] }
    }

    pub fn op<'a>(&self) -> Conv2d<'a> {
        let op = Conv2d::new()
            .stride(self.stride)
            .padding(self.padding)
            .dilation(self.dilation)
            .groups(self.groups)
            .tf32(self.tf32);
        if self.is_transposed {
            op.transposed([0, 1].map(|axis| self.room(axis).unwrap() % self.stride[axis]))
        } else {
            op
        }
    }

    /// Shows `visit` the indices in `x`, the weight and `y` of each term.
    fn for_each_term(&self, mut visit: impl FnMut([usize; 3])) {
        let ([larger, weight, smaller], channels) =
            (Self { is_transposed: false, ..*self }.shapes(), self.images[1]);
        let (taps, pixels) = (weight[2] * weight[3], larger[2] * larger[3]);
        for result in 0..smaller.iter().product() {
            let (plane, window) =
                (result / (smaller[2] * smaller[3]), [result / smaller[3] % smaller[2], result % smaller[3]]);
            let (image, output) = (plane / smaller[1], plane % smaller[1]);
            for tap in 0..taps {
                let pixel = |axis: usize| {
                    let padded = window[axis] * self.stride[axis]
                        + [tap / weight[3], tap % weight[3]][axis] * self.dilation[axis];
                    padded.checked_sub(self.padding[axis]).filter(|&pixel| pixel < larger[2 + axis])
                };
                let Some((y, x)) = pixel(0).zip(pixel(1)) else { continue };
                let first =
                    (image * larger[1] + output / self.outputs * channels) * pixels + y * larger[3] + x;
                for channel in 0..channels {
                    let (read, weight) =
                        (first + channel * pixels, (output * channels + channel) * taps + tap);
                    visit(if self.is_transposed { [result, weight, read] } else { [read, weight, result] });
                }
            }
        }
    }

    /// With TF32 they have few digits, so that nothing is cut.
    fn arrays<T: Float>(&self) -> [Array; 3] {
        let (shapes, random) =
            (self.shapes(), if self.tf32 { Array::random::<bf16> } else { Array::random::<T> });
        [0, 1, 2].map(|index| random(&shapes[index], index as u64))
    }

    fn fused<'a, O: Float>(&self, bias: View<'a, O>, residual: View<'a, O>) -> Conv2d<'a> {
        match self.ending {
            Ending::Plain => self.op(),
            Ending::Biased => self.op().bias(bias).activation(Activation::Silu),
            Ending::Residual => self.op().bias(bias).residual(residual).activation(Activation::Relu),
        }
    }

    /// The kernels of its forward pass, or else of its weight's gradient.
    pub fn kernels<T: Float, O: Float>(&self, stream: &Stream, is_forward: bool) -> Vec<&'static str> {
        let calls = || {
            let last = |[n, c, h, w]: [usize; 4]| stream.empty::<T>([n, h, w, c]);
            let ([x, weight, y @ [n, c, h, w]], second) = (self.shapes(), [0, 3, 1, 2]);
            let (x, mut dweight, weight, dy) = (last(x)?, last(weight)?, last(weight)?, last(y)?);
            let (x, weight) = (x.permute(second)?, weight.permute(second)?);
            if !is_forward {
                let wanted = LinearGradientsMut::new().dweight(dweight.view_mut().permute(second)?);
                return self.op().backward_into(stream, dy.permute(second)?, x, weight, wanted);
            }
            let (bias, residual, mut y) =
                (stream.empty::<O>([c])?, stream.empty([n, h, w, c])?, stream.empty::<O>([n, h, w, c])?);
            self.fused(bias.view(), residual.permute(second)?).forward_into(
                stream,
                x,
                weight,
                y.view_mut().permute(second)?,
            )
        };
        stream.plan(calls).unwrap().kernels().collect()
    }

    /// The bias, the residual and the result are of `O`. It returns the result.
    pub fn check_forward<T: Float, O: Float>(&self, coverage: &Coverage) -> Array {
        let (stream, [x, weight, residual]) = (coverage.stream, self.arrays::<T>());
        let (shape, bias) = (&residual.shape, Array::random::<T>(&residual.shape[1..2], 4));
        let factors = [&x, &weight].map(|array| Placed::<T>::new(stream, array, self.placement));
        let terms = [&bias, &residual].map(|array| Placed::<O>::new(stream, array, self.placement));
        let mut y = Placed::<O>::output(stream, shape, self.placement);
        let op = self.fused(terms[0].view(), terms[1].view());
        coverage.run(|| op.forward_into(stream, factors[0].view(), factors[1].view(), y.view_mut()));

        let mut want = residual.map(|_| 0.0);
        self.for_each_term(|[i, j, k]| want.values[k] += x.values[i] * weight.values[j]);
        for (index, sum) in want.values.iter_mut().enumerate() {
            let biased = *sum + bias.values[index / (shape[2] * shape[3]) % shape[1]];
            *sum = match self.ending {
                Ending::Plain => *sum,
                Ending::Biased => biased / (1.0 + (-biased).exp()),
                Ending::Residual => (biased + residual.values[index]).max(0.0),
            };
        }
        let (y, terms) = (y.read(stream), self.kernel[0] * self.kernel[1] * self.images[1].max(self.outputs));
        y.assert_close(
            &want,
            Tolerance::of::<O>((terms as f64).sqrt() + 1.0),
            &self.context::<T>(stream, "y"),
        );
        y
    }

    /// The gradients of the weight and the bias are of `W`. It returns all three.
    pub fn check_backward<T: Float, W: Float>(&self, coverage: &Coverage) -> [Array; 3] {
        let (stream, [x, weight, dy]) = (coverage.stream, self.arrays::<T>());
        let inputs = [&dy, &x, &weight].map(|array| Placed::<T>::new(stream, array, self.placement));
        let old = [&x.shape[..], &weight.shape, &dy.shape[1..2]].map(|shape| Array::random::<T>(shape, 5));
        let mut dx = Placed::<T>::new(stream, &old[0], self.placement);
        let [mut dweight, mut dbias] =
            [1, 2].map(|index| Placed::<W>::new(stream, &old[index], self.placement));
        let adds =
            [self.ending != Ending::Plain, self.ending == Ending::Residual, self.ending == Ending::Residual];
        coverage.run(|| {
            let wanted = LinearGradientsMut::new().dx(target(&mut dx, adds[0]));
            let wanted = wanted.dweight(target(&mut dweight, adds[1])).dbias(target(&mut dbias, adds[2]));
            self.op().backward_into(stream, inputs[0].view(), inputs[1].view(), inputs[2].view(), wanted)
        });

        let mut want = [0, 1, 2].map(|index| old[index].map(|old| if adds[index] { old } else { 0.0 }));
        self.for_each_term(|[i, j, k]| {
            want[0].values[i] += dy.values[k] * weight.values[j];
            want[1].values[j] += dy.values[k] * x.values[i];
        });
        for (index, value) in dy.values.iter().enumerate() {
            want[2].values[index / (dy.shape[2] * dy.shape[3]) % dy.shape[1]] += value;
        }
        let (found, scale) = ([dx.read(stream), dweight.read(stream), dbias.read(stream)], |terms: usize| {
            (terms as f64).sqrt() + 1.0
        });
        let of_dx =
            Tolerance::of::<T>(scale(self.kernel[0] * self.kernel[1] * self.images[1].max(self.outputs)));
        let of_others = Tolerance::of::<W>(scale(self.images[0] * self.images[2] * self.images[3]));
        for (index, (name, tolerance)) in
            [("dx", of_dx), ("dweight", of_others), ("dbias", of_others)].into_iter().enumerate()
        {
            found[index].assert_close(&want[index], tolerance, &self.context::<T>(stream, name));
        }
        found
    }

    /// The weight's gradient for so many `copies` of its one image, where the reference would take too long for a batch.
    pub fn check_copies<T: Float>(&self, coverage: &Coverage, copies: usize) {
        let (stream, [x, weight, dy]) = (coverage.stream, self.arrays::<T>());
        let repeated = |array: &Array| Array {
            shape: [&[copies], &array.shape[1..]].concat(),
            values: array.values.repeat(copies),
        };
        let inputs = [&repeated(&dy), &repeated(&x), &weight]
            .map(|array| Placed::<T>::new(stream, array, self.placement));
        let mut dweight = Placed::<T>::output(stream, &weight.shape, self.placement);
        coverage.run(|| {
            let wanted = LinearGradientsMut::new().dweight(dweight.view_mut());
            self.op().backward_into(stream, inputs[0].view(), inputs[1].view(), inputs[2].view(), wanted)
        });
        let mut want = weight.map(|_| 0.0);
        self.for_each_term(|[i, j, k]| want.values[j] += dy.values[k] * x.values[i]);
        let tolerance = Tolerance::of::<T>(((self.images[2] * self.images[3]) as f64).sqrt() + 1.0);
        let found = dweight.read(stream).map(|sum| sum / copies as f64);
        found.assert_close(&want, tolerance, &self.context::<T>(stream, "dweight"));
    }

    pub fn check<T: Float>(&self, coverage: &Coverage) {
        self.check_forward::<T, T>(coverage);
        self.check_backward::<T, T>(coverage);
    }

    fn context<T: Float>(&self, stream: &Stream, name: &str) -> String {
        format!("{name} in {} on {}: {self:?}", T::DTYPE, stream.device())
    }
}
