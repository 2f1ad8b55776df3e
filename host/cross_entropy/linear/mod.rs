//! A linear layer and its cross-entropy, with no matrix of all the logits.

mod chunks;

use super::CrossEntropy;
use crate::{Float, Id, LinearGradients, LinearGradientsMut, Result, Stream, Tensor, View, ViewMut};
use chunks::Pass;
use warpsmith_runtime::kit::{RawView, allocating};

const OP: &str = "linear_cross_entropy";
const BACKWARD_OP: &str = "linear_cross_entropy_backward";

/// The [`CrossEntropy`] of the logits `x @ weight^T + bias`, from [`CrossEntropy::linear`]. `x` is `[..., width]`, `weight` is
/// `[classes, width]`, and `targets` is `[...]`.
///
/// It takes the rows in [chunks](Self::chunk_rows), and holds the logits of one at a time. Those and their gradient are rounded
/// to the type of `x`, as they would be between two ops. A row that is ignored must still be finite.
///
/// A 16-bit `dweight` is summed in f32 and rounded once, unless that takes more than 256 MiB. Then it is rounded after each
/// chunk, so give a batch of many chunks an f32 one.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let (x, weight) = (stream.upload(&[1.0f32, 2.0], [1, 2])?, stream.zeros([2, 2])?);
/// let targets = stream.upload(&[1u32], [1])?;
/// let (loss, gradients) = CrossEntropy::new().linear().forward_backward(&stream, &x, &weight, &targets)?;
/// assert!((stream.download(&loss)?[0] - 2f32.ln()).abs() < 1e-6);
/// assert_eq!(stream.download(&gradients.dweight)?, [0.5, 1.0, -0.5, -1.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct LinearCrossEntropy<'a> {
    loss: CrossEntropy,
    bias: Option<RawView<'a>>,
    chunk_rows: Option<usize>,
}

impl<'a> LinearCrossEntropy<'a> {
    pub(super) fn new(loss: CrossEntropy) -> Self {
        Self { loss, bias: None, chunk_rows: None }
    }

    /// Adds `bias`, of shape `[classes]`, to every row of logits. It has the type of `x` or, if that is 16 bits wide, f32.
    pub fn bias<B: Float>(self, bias: impl Into<View<'a, B>>) -> Self {
        Self { bias: Some(bias.into().raw()), ..self }
    }

    /// The most rows in a chunk. Fewer take less memory, and more time below about 2048, since each chunk adds to all of `dweight`.
    ///
    /// Otherwise a chunk has a quarter of the rows, but from 512 to 4096, and no more than keep the scratch within 1 GiB.
    pub fn chunk_rows(self, rows: usize) -> Self {
        Self { chunk_rows: Some(rows), ..self }
    }

    /// The loss, as a new tensor.
    pub fn forward<'x, T: Float, I: Id>(
        &self,
        stream: &Stream,
        x: impl Into<View<'x, T>>,
        weight: impl Into<View<'x, T>>,
        targets: impl Into<View<'x, I>>,
    ) -> Result<Tensor<T::Accumulator>> {
        let (x, weight, targets) = (x.into(), weight.into(), targets.into());
        allocating(stream, OP, self.loss.loss_shape(targets.shape()), |loss| {
            self.forward_into(stream, x, weight, targets, loss)
        })
    }

    /// Writes the loss into `loss`.
    pub fn forward_into<'x, T: Float, I: Id>(
        &self,
        stream: &Stream,
        x: impl Into<View<'x, T>>,
        weight: impl Into<View<'x, T>>,
        targets: impl Into<View<'x, I>>,
        loss: impl Into<ViewMut<'x, T::Accumulator>>,
    ) -> Result<()> {
        self.forward_backward_into(stream, x, weight, targets, loss, LinearGradientsMut::new())
    }

    /// The gradients of `x`, the weight and any bias, from that of the loss, as new tensors of the type of `x`.
    pub fn backward<'x, T: Float, I: Id>(
        &self,
        stream: &Stream,
        dloss: impl Into<View<'x, T::Accumulator>>,
        x: impl Into<View<'x, T>>,
        weight: impl Into<View<'x, T>>,
        targets: impl Into<View<'x, I>>,
    ) -> Result<LinearGradients<T>> {
        let (x, weight) = (x.into(), weight.into());
        let mut gradients = self.new_gradients(stream, BACKWARD_OP, x, weight)?;
        self.backward_into(stream, dloss, x, weight, targets, gradients.all()).map(|()| gradients)
    }

    /// Writes the gradients that `gradients` asks for.
    pub fn backward_into<'x, T: Float, I: Id>(
        &self,
        stream: &Stream,
        dloss: impl Into<View<'x, T::Accumulator>>,
        x: impl Into<View<'x, T>>,
        weight: impl Into<View<'x, T>>,
        targets: impl Into<View<'x, I>>,
        gradients: LinearGradientsMut<'_, T>,
    ) -> Result<()> {
        let (inputs, LinearGradientsMut { dx, dweight, dbias, .. }) =
            ([x.into().raw(), weight.into().raw(), targets.into().raw()], gradients);
        let pass =
            Pass { inputs, loss: None, dloss: Some(dloss.into().raw()), gradients: [dx, dweight, dbias] };
        pass.run(stream, BACKWARD_OP, self)
    }

    /// The loss, and the gradients for a `dloss` of ones, in the time of the backward pass alone.
    pub fn forward_backward<'x, T: Float, I: Id>(
        &self,
        stream: &Stream,
        x: impl Into<View<'x, T>>,
        weight: impl Into<View<'x, T>>,
        targets: impl Into<View<'x, I>>,
    ) -> Result<(Tensor<T::Accumulator>, LinearGradients<T>)> {
        let (x, weight, targets) = (x.into(), weight.into(), targets.into());
        let mut gradients = self.new_gradients(stream, OP, x, weight)?;
        let loss = allocating(stream, OP, self.loss.loss_shape(targets.shape()), |loss| {
            self.forward_backward_into(stream, x, weight, targets, loss, gradients.all())
        })?;
        Ok((loss, gradients))
    }

    /// Writes the loss into `loss`, and the gradients that `gradients` asks for.
    pub fn forward_backward_into<'x, T: Float, I: Id>(
        &self,
        stream: &Stream,
        x: impl Into<View<'x, T>>,
        weight: impl Into<View<'x, T>>,
        targets: impl Into<View<'x, I>>,
        loss: impl Into<ViewMut<'x, T::Accumulator>>,
        gradients: LinearGradientsMut<'_, T>,
    ) -> Result<()> {
        let (inputs, LinearGradientsMut { dx, dweight, dbias, .. }) =
            ([x.into().raw(), weight.into().raw(), targets.into().raw()], gradients);
        Pass { inputs, loss: Some(loss.into().raw()), dloss: None, gradients: [dx, dweight, dbias] }
            .run(stream, OP, self)
    }

    fn new_gradients<T: Float>(
        &self,
        stream: &Stream,
        op: &'static str,
        x: View<T>,
        weight: View<T>,
    ) -> Result<LinearGradients<T>> {
        let dbias = self.bias.map(|bias| stream.allocate(op, &bias.layout().shape)).transpose()?;
        Ok(LinearGradients {
            dx: stream.allocate(op, x.shape())?,
            dweight: stream.allocate(op, weight.shape())?,
            dbias,
        })
    }
}
