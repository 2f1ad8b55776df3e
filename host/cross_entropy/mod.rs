//! Cross-entropy from logits.

mod batch;
mod launch;
mod linear;

pub use linear::LinearCrossEntropy;

use crate::{Float, Gradient, Id, Input, Result, Stream, Tensor, View, ViewMut};
use batch::Batch;
use warpsmith_runtime::kit::{RawGradient, RawView, allocating};

const OP: &str = "cross_entropy";
const BACKWARD_OP: &str = "cross_entropy_backward";

/// How a loss combines its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Not at all: the loss has the shape of the targets.
    None,
    /// Their sum, of shape `[]`.
    Sum,
    /// Their sum over the number of rows that are not ignored, of shape `[]`. With no such row it is NaN.
    Mean,
}

/// `log(sum(exp(logits))) - logits[target]` for each row. `logits` is `[..., classes]`, and `targets` is `[...]`.
///
/// The loss and its gradient are f32, or f64 for f64 logits. An ignored row has a loss of 0 and a gradient of zeros,
/// whatever it holds. So has one whose target is out of range, and the stream's next wait returns
/// [`Error::IdOutOfRange`](crate::Error::IdOutOfRange).
///
/// Rows may have gaps between them, so a slice of a padded vocabulary needs no copy. The padding is left as it is.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let mut logits = stream.zeros::<f32>([3, 2])?;
/// let targets = stream.upload(&[1i64, -100, 0], [3])?;
/// let mut loss = stream.zeros::<f32>([])?;
/// CrossEntropy::new().ignore_index(-100).forward_backward_into(&stream, InPlace, &targets, &mut loss, &mut logits)?;
/// assert!((stream.download(&loss)?[0] - 2f32.ln()).abs() < 1e-6);
/// assert_eq!(stream.download(&logits)?, [0.25, -0.25, 0.0, 0.0, -0.25, 0.25]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct CrossEntropy {
    ignored: Option<i64>,
    reduction: Reduction,
    gradient_scale: f64,
    label_smoothing: f64,
}

/// A loss and its gradient.
#[derive(Debug)]
#[non_exhaustive]
pub struct CrossEntropyOutput<T: Float> {
    /// The loss.
    pub loss: Tensor<T::Accumulator>,
    /// The gradient of the logits.
    pub dlogits: Tensor<T>,
}

/// The operands of any pass.
struct Pass<'a> {
    logits: Option<RawView<'a>>,
    targets: RawView<'a>,
    loss: Option<RawView<'a>>,
    dloss: Option<RawView<'a>>,
    dlogits: Option<RawGradient<'a>>,
}

impl Default for CrossEntropy {
    fn default() -> Self {
        Self::new()
    }
}

impl CrossEntropy {
    /// The mean over all rows. Unlike PyTorch, whose default is -100, it ignores no target until
    /// [`ignore_index`](Self::ignore_index) names one.
    pub fn new() -> Self {
        Self { ignored: None, reduction: Reduction::Mean, gradient_scale: 1.0, label_smoothing: 0.0 }
    }

    /// Leaves out the rows whose target is `index`, which need not be a class.
    pub fn ignore_index(self, index: i64) -> Self {
        Self { ignored: Some(index), ..self }
    }

    /// Combines the rows' losses in another way.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// Multiplies the gradient, but not the loss, by `scale` before it is rounded: to keep f16 from
    /// underflowing, or to average several batches. It is finite in the loss's type.
    pub fn gradient_scale(self, scale: f64) -> Self {
        Self { gradient_scale: scale, ..self }
    }

    /// Spreads this `share` of each target's probability evenly over all classes, as PyTorch does. It is from 0 to 1. Above 0, a
    /// logit of -inf makes its row's loss infinite.
    pub fn label_smoothing(self, share: f64) -> Self {
        Self { label_smoothing: share, ..self }
    }

    /// This loss, of the logits that a linear layer gives.
    pub fn linear<'a>(self) -> LinearCrossEntropy<'a> {
        LinearCrossEntropy::new(self)
    }

    /// The loss, as a new tensor.
    pub fn forward<'a, T: Float, I: Id>(
        &self,
        stream: &Stream,
        logits: impl Into<View<'a, T>>,
        targets: impl Into<View<'a, I>>,
    ) -> Result<Tensor<T::Accumulator>> {
        let (logits, targets) = (logits.into(), targets.into());
        let shape = self.loss_shape(targets.shape());
        allocating(stream, OP, shape, |loss| self.forward_into(stream, logits, targets, loss))
    }

    /// Writes the loss into `loss`.
    pub fn forward_into<'a, T: Float, I: Id>(
        &self,
        stream: &Stream,
        logits: impl Into<View<'a, T>>,
        targets: impl Into<View<'a, I>>,
        loss: impl Into<ViewMut<'a, T::Accumulator>>,
    ) -> Result<()> {
        let (logits, targets, loss) =
            (Some(logits.into().raw()), targets.into().raw(), Some(loss.into().raw()));
        self.run(stream, OP, Pass { logits, targets, loss, dloss: None, dlogits: None })
    }

    /// The gradient of the logits, from that of the loss: `(softmax(logits) - one_hot(target)) * dloss` in each
    /// row, divided as the loss was.
    pub fn backward<'a, T: Float, I: Id>(
        &self,
        stream: &Stream,
        dloss: impl Into<View<'a, T::Accumulator>>,
        logits: impl Into<View<'a, T>>,
        targets: impl Into<View<'a, I>>,
    ) -> Result<Tensor<T>> {
        let (dloss, logits, targets) = (dloss.into(), logits.into(), targets.into());
        allocating(stream, BACKWARD_OP, logits.shape(), |dlogits| {
            self.backward_into(stream, dloss, logits, targets, dlogits)
        })
    }

    /// Writes the gradient of the logits into `dlogits`.
    pub fn backward_into<'a, T: Float, I: Id>(
        &self,
        stream: &Stream,
        dloss: impl Into<View<'a, T::Accumulator>>,
        logits: impl Into<Input<'a, T>>,
        targets: impl Into<View<'a, I>>,
        dlogits: impl Into<Gradient<'a, T>>,
    ) -> Result<()> {
        let (logits, targets) = (logits.into().raw(), targets.into().raw());
        let (dloss, dlogits) = (Some(dloss.into().raw()), Some(dlogits.into().raw()));
        self.run(stream, BACKWARD_OP, Pass { logits, targets, loss: None, dloss, dlogits })
    }

    /// The loss, and the gradient for a `dloss` of ones, in the time of the backward pass alone.
    pub fn forward_backward<'a, T: Float, I: Id>(
        &self,
        stream: &Stream,
        logits: impl Into<View<'a, T>>,
        targets: impl Into<View<'a, I>>,
    ) -> Result<CrossEntropyOutput<T>> {
        let (logits, targets) = (logits.into(), targets.into());
        let mut loss = stream.allocate(OP, self.loss_shape(targets.shape()))?;
        let dlogits = allocating(stream, OP, logits.shape(), |dlogits| {
            self.forward_backward_into(stream, logits, targets, &mut loss, dlogits)
        })?;
        Ok(CrossEntropyOutput { loss, dlogits })
    }

    /// Writes the loss into `loss`, and its gradient into `dlogits`. In place, that replaces the logits.
    pub fn forward_backward_into<'a, T: Float, I: Id>(
        &self,
        stream: &Stream,
        logits: impl Into<Input<'a, T>>,
        targets: impl Into<View<'a, I>>,
        loss: impl Into<ViewMut<'a, T::Accumulator>>,
        dlogits: impl Into<Gradient<'a, T>>,
    ) -> Result<()> {
        let (logits, targets) = (logits.into().raw(), targets.into().raw());
        let (loss, dlogits) = (Some(loss.into().raw()), Some(dlogits.into().raw()));
        self.run(stream, OP, Pass { logits, targets, loss, dloss: None, dlogits })
    }

    fn loss_shape<'s>(&self, targets: &'s [usize]) -> &'s [usize] {
        if self.reduction == Reduction::None { targets } else { &[] }
    }

    fn run(&self, stream: &Stream, op: &'static str, pass: Pass) -> Result<()> {
        stream.call(op, |call| {
            let dlogits = call.optional_gradient("dlogits", pass.dlogits)?;
            let logits = call.input_or_optional("logits", pass.logits, "dlogits", dlogits.as_ref())?;
            let targets = call.input("targets", pass.targets)?;
            let (loss, dloss) =
                (call.optional_output("loss", pass.loss)?, call.optional_input("dloss", pass.dloss)?);
            let [ref rows @ .., classes] = *logits.shape() else {
                return Err(call.invalid("logits", "an axis of classes", "shape []"));
            };
            call.expect_shapes([dlogits.as_ref()], &logits.shape())?;
            let batch = Batch::new(call, self, logits.dtype, (rows, classes), &targets, [loss, dloss])?;
            batch.run(call, 0, &logits, dlogits.as_ref())?;
            batch.finish(call)
        })
    }
}
