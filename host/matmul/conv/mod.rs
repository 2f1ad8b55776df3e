//! Convolution: the builder, which checks a call and hands it to a [`Pass`].

mod depthwise;
mod layouts;
mod pass;
mod products;
mod shapes;
mod source;

use super::{LinearGradients, LinearGradientsMut};
use crate::{Activation, Float, Result, Stream, Tensor, View, ViewMut};
use layouts::channels_last;
use pass::{Ending, Pass};
use warpsmith_blocks::activation;
use warpsmith_runtime::kit::{Call, Dims, Operand, RawView, allocating};

const OP: &str = "conv";
const BACKWARD_OP: &str = "conv_backward";

/// A [`Conv`] along one axis, of an `[N, C, L]`.
pub type Conv1d<'a> = Conv<'a, 1>;
/// A [`Conv`] of images, `[N, C, H, W]`. Each pair is height, then width.
pub type Conv2d<'a> = Conv<'a, 2>;

/// `y = activation(conv(x, weight) + bias + residual)` along `D` axes, with PyTorch's shapes: the weight is
/// `[outputs, C / groups, kernel..]`.
///
/// Sums are kept in f32, or f64 for f64, and rounded once. Beside a 16-bit `x`, the bias, the residual and the result may be f32.
///
/// It is fastest where the channels of `x`, of the weight and of the result lie last in memory, so pass such views to the
/// `_into` forms. Any other layout goes through a copy, and gives the same result.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let pixels = stream.upload(&[1.0f32, 10.0, 2.0, 20.0, 3.0, 30.0], [1, 1, 3, 2])?; // [N, H, W, C]
/// let weight = stream.upload(&[1.0f32, 0.0, 0.0, 1.0], [1, 1, 2, 2])?;
/// let (mut y, channels_second) = (stream.empty::<f32>([1, 1, 2, 1])?, [0, 3, 1, 2]);
/// let (x, weight) = (pixels.permute(channels_second)?, weight.permute(channels_second)?);
/// Conv2d::new().forward_into(&stream, x, weight, y.view_mut().permute(channels_second)?)?;
/// assert_eq!(stream.download(&y)?, [21.0, 32.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Conv<'a, const D: usize> {
    stride: [usize; D],
    padding: [usize; D],
    dilation: [usize; D],
    groups: usize,
    /// If it is transposed.
    output_padding: Option<[usize; D]>,
    bias: Option<RawView<'a>>,
    residual: Option<RawView<'a>>,
    activation: Option<Activation>,
    tf32: bool,
}

impl<const D: usize> Default for Conv<'_, D> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a, const D: usize> Conv<'a, D> {
    /// With adjacent taps that move one pixel at a time, no padding, and one group.
    pub fn new() -> Self {
        Self {
            stride: [1; D],
            padding: [0; D],
            dilation: [1; D],
            groups: 1,
            output_padding: None,
            bias: None,
            residual: None,
            activation: None,
            tf32: false,
        }
    }

    /// Pixels from one position of the window to the next.
    pub fn stride(self, stride: [usize; D]) -> Self {
        Self { stride, ..self }
    }

    /// Zeros on both sides of the image.
    pub fn padding(self, padding: [usize; D]) -> Self {
        Self { padding, ..self }
    }

    /// Pixels from one tap to the next.
    pub fn dilation(self, dilation: [usize; D]) -> Self {
        Self { dilation, ..self }
    }

    /// Divides the channels and the outputs into so many convolutions. With one of each in a group, it is depthwise.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Makes it the transposed convolution, whose weight is `[C, outputs / groups, kernel..]`. The result gains
    /// `output_padding` pixels at its end, fewer than the stride or the dilation.
    ///
    /// ```
    /// # use warpsmith::*;
    /// let stream = Device::cpu().stream()?;
    /// let (x, weight) = (stream.upload(&[1.0f32, 2.0], [1, 1, 2])?, stream.upload(&[1.0f32, 2.0, 3.0], [1, 1, 3])?);
    /// let y = Conv1d::new().stride([2]).padding([1]).transposed([1]).forward(&stream, &x, &weight)?;
    /// assert_eq!(stream.download(&y)?, [2.0, 5.0, 4.0, 6.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn transposed(self, output_padding: [usize; D]) -> Self {
        Self { output_padding: Some(output_padding), ..self }
    }

    /// Adds `bias`, of shape `[outputs]`, to every pixel.
    pub fn bias<B: Float>(self, bias: impl Into<View<'a, B>>) -> Self {
        Self { bias: Some(bias.into().raw()), ..self }
    }

    /// Adds `residual`, which broadcasts to the result's shape.
    pub fn residual<R: Float>(self, residual: impl Into<View<'a, R>>) -> Self {
        Self { residual: Some(residual.into().raw()), ..self }
    }

    /// Applies `activation` last. The backward pass refuses it: give that the gradient of the activation's input.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    /// Whether f32 may be cut to TF32, as in [`Matmul::tf32`](super::Matmul::tf32).
    pub fn tf32(self, allow: bool) -> Self {
        Self { tf32: allow, ..self }
    }

    /// The shape of the result, for those of `x` and the weight.
    ///
    /// # Errors
    ///
    /// If the channels do not divide into the groups, the window is larger than the padded image, or a shape does not fit.
    pub fn output_shape(&self, x: &[usize], weight: &[usize]) -> Result<Vec<usize>> {
        Ok(self.shapes(OP, x, weight)?.y.to_vec())
    }

    /// The result, as a new tensor.
    pub fn forward<'x, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<View<'x, T>>,
        weight: impl Into<View<'x, T>>,
    ) -> Result<Tensor<T>> {
        let (x, weight) = (x.into(), weight.into());
        allocating(stream, OP, &self.shapes(OP, x.shape(), weight.shape())?.y, |y| {
            self.forward_into(stream, x, weight, y)
        })
    }

    /// Writes the result into `y`.
    pub fn forward_into<'x, T: Float, O: Float>(
        &self,
        stream: &Stream,
        x: impl Into<View<'x, T>>,
        weight: impl Into<View<'x, T>>,
        y: impl Into<ViewMut<'x, O>>,
    ) -> Result<()> {
        let (x, weight, y) = (x.into().raw(), weight.into().raw(), y.into().raw());
        stream.call(OP, |call| self.run(call, [x, weight, y]))
    }

    /// The gradients of `x`, the weight and any bias, as new tensors of the type of `x`.
    pub fn backward<'x, T: Float>(
        &self,
        stream: &Stream,
        dy: impl Into<View<'x, T>>,
        x: impl Into<View<'x, T>>,
        weight: impl Into<View<'x, T>>,
    ) -> Result<LinearGradients<T>> {
        let (x, weight, allocate) =
            (x.into(), weight.into(), |shape: &[usize]| stream.allocate::<T>(BACKWARD_OP, shape));
        let dbias = self.bias.map(|bias| allocate(&bias.layout().shape)).transpose()?;
        let mut gradients =
            LinearGradients { dx: allocate(x.shape())?, dweight: allocate(weight.shape())?, dbias };
        self.backward_into(stream, dy.into(), x, weight, gradients.all()).map(|()| gradients)
    }

    /// Writes the gradients that `gradients` asks for. Their bits are the same in every run.
    pub fn backward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        dy: impl Into<View<'x, T>>,
        x: impl Into<View<'x, T>>,
        weight: impl Into<View<'x, T>>,
        gradients: LinearGradientsMut<'_, T>,
    ) -> Result<()> {
        let (dy, x, weight) = (dy.into().raw(), x.into().raw(), weight.into().raw());
        stream.call(BACKWARD_OP, |call| {
            let (dy, x, weight) = (call.input("dy", dy)?, call.input("x", x)?, call.input("weight", weight)?);
            let (dx, dweight) = (
                call.optional_gradient("dx", gradients.dx)?,
                call.optional_gradient("dweight", gradients.dweight)?,
            );
            let dbias = call.optional_gradient("dbias", gradients.dbias)?;
            self.run_backward(call, [dy, x, weight], [dx, dweight, dbias])
        })
    }

    /// And the shape of the result.
    fn pass(&self, call: &Call, x: &Operand, weight: &Operand) -> Result<(Pass, Dims)> {
        let shapes = self.shapes(call.op(), &x.shape(), &weight.shape())?;
        Ok((Pass { slides: shapes.slides, groups: self.groups, tf32: self.tf32 }, shapes.y))
    }

    fn run(&self, call: &mut Call, [x, weight, y]: [RawView; 3]) -> Result<()> {
        let (x, weight, y) = (call.input("x", x)?, call.input("weight", weight)?, call.output("y", y)?);
        let (bias, residual) =
            (call.optional_input("bias", self.bias)?, call.optional_input("residual", self.residual)?);
        let (pass, shape) = self.pass(call, &x, &weight)?;
        call.expect_shape(&y, &shape)?;
        call.expect_shapes([bias.as_ref()], &shape[1..2])?;
        [Some(y), bias, residual]
            .iter()
            .flatten()
            .try_for_each(|operand| call.expect_type_or_wider(operand, x.dtype))?;
        let ending = Ending {
            out: channels_last(&y),
            residual: residual
                .map(|residual| call.broadcast(&residual, &shape).map(|it| channels_last(&it)))
                .transpose()?,
            bias: bias
                .map(
                    |bias| {
                        if bias.is_dense() && bias.is_aligned() { Ok(bias) } else { call.dense_copy(&bias) }
                    },
                )
                .transpose()?,
            activation: self.activation.map_or(activation::Activation::Identity, Activation::on_device),
        };
        let run = if self.output_padding.is_some() { Pass::scatter } else { Pass::convolve };
        run(&pass, call, &channels_last(&x), &channels_last(&weight), ending)
    }

    fn run_backward(
        &self,
        call: &mut Call,
        inputs: [Operand; 3],
        [dx, dweight, dbias]: [Option<Operand>; 3],
    ) -> Result<()> {
        if let Some(activation) = self.activation {
            return Err(call.invalid(
                "activation",
                "none, and as `dy` the gradient of its input",
                format!("{activation:?}"),
            ));
        }
        let [dy, x, weight] = &inputs;
        let (pass, shape) = self.pass(call, x, weight)?;
        call.expect_shape(dy, &shape)?;
        call.expect_shapes([dx.as_ref()], &x.shape())?;
        call.expect_shapes([dweight.as_ref()], &weight.shape())?;
        call.expect_shapes([dbias.as_ref()], &shape[1..2])?;
        [dweight, dbias]
            .iter()
            .flatten()
            .try_for_each(|gradient| call.expect_type_or_wider(gradient, x.dtype))?;

        let ([mut dy, x, weight], is_transposed) =
            (inputs.each_ref().map(channels_last), self.output_padding.is_some());
        if dy.layout.strides[3] != 1 && dy.shape()[3] > 1 {
            // Each gradient would make this copy.
            dy = call.dense_copy(&dy)?;
        }
        if let Some(dx) = dx {
            let run = if is_transposed { Pass::convolve } else { Pass::scatter };
            run(&pass, call, &dy, &weight, Ending::bare(channels_last(&dx)))?;
        }
        if let Some(dweight) = dweight {
            let [smaller, larger] = if is_transposed { [x, dy] } else { [dy, x] };
            pass.weight_gradient(call, &smaller, &larger, &channels_last(&dweight))?;
        }
        dbias.map_or(Ok(()), |dbias| pass::bias_gradient(call, &dy, &dbias))
    }
}
