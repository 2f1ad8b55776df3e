//! Stands in for the cross-entropy of `candle_nn::loss`, and adds label smoothing and a fused linear layer.

mod linear;

use crate::bridge::{Element, Float, Output, call, invalid, with_float};
use candle_core::{DType, Result, Tensor, WithDType};
use candle_nn::Linear;
use warpsmith::{CrossEntropy, Id, Reduction};

const OP: &str = "cross_entropy";

/// Evaluates `$body` with `$targets` in a type `$I` that warpsmith has, and `$loss` as the sum over the rows that count.
macro_rules! with_targets {
    ($op:expr, $target:expr, $smoothing:expr, |$I:ident, $targets:ident, $loss:ident| $body:expr) => {
        with_targets!(@among [U8 = u8 as u32, U32 = u32 as u32, I32 = i32 as i32, I64 = i64 as i64], $op, $target, $smoothing, $I, $targets, $loss, $body)
    };
    (@among [$($dtype:ident = $given:ty as $id:ty),*], $op:expr, $target:expr, $smoothing:expr, $I:ident, $targets:ident, $loss:ident, $body:expr) => {
        match $target.dtype() {
            $(DType::$dtype => {
                type $I = $id;
                let $targets = &$target.to_dtype(<$id as WithDType>::DTYPE)?;
                // warpsmith's own mean would leave the ignored rows out of the count.
                let $loss = CrossEntropy::new().reduction(Reduction::Sum).ignore_index(<$given>::MAX.into()).label_smoothing($smoothing);
                $body
            })*
            other => Err(invalid($op, "targets", "u8, u32, i32 or i64", other.as_str())),
        }
    };
}

/// The mean over the rows of `log(sum(exp(inp))) - inp[target]`, as a scalar of the type of `inp`.
///
/// `inp` is `(rows, classes)`, and `target` is `(rows,)` in u8, u32, i32 or i64. As in candle, a row whose target is
/// the largest number of that type adds nothing to the loss, yet counts in the mean.
///
/// # Errors
///
/// If any other target is not a class. To find that out, this waits for the GPU, which most ops never do.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, Var};
/// use warpsmith_candle::loss::cross_entropy;
///
/// let logits = Var::zeros((2, 2), DType::F32, &Device::Cpu)?;
/// let loss = cross_entropy(&logits, &Tensor::new(&[1u32, 0], &Device::Cpu)?)?;
/// assert!((loss.to_scalar::<f32>()? - 2f32.ln()).abs() < 1e-6);
/// let gradients = loss.backward()?;
/// assert_eq!(gradients.get(&logits).unwrap().to_vec2::<f32>()?, [[0.25, -0.25], [-0.25, 0.25]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn cross_entropy(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    smoothed_cross_entropy(inp, target, 0.)
}

/// [`cross_entropy`], with this share of each target's probability spread evenly over all classes.
pub fn smoothed_cross_entropy(inp: &Tensor, target: &Tensor, label_smoothing: f64) -> Result<Tensor> {
    let [rows, _] = *inp.dims() else {
        return Err(invalid(OP, "logits", "shape [rows, classes]", format!("{:?}", inp.dims())));
    };
    let sum = with_float!(OP, "logits", inp, |T| with_targets!(
        OP,
        target,
        label_smoothing,
        |I, targets, loss| forward::<T, I>(loss, inp, targets)
    ))?;
    (sum / rows as f64)?.to_dtype(inp.dtype())
}

/// [`smoothed_cross_entropy`] of `head.forward(xs)`, where `xs` is `(rows, width)`. It holds the logits of a few thousand rows at a
/// time, and none for the backward pass.
///
/// But for f16, whose loss may be scaled first, the gradients are worked out now, and `backward` only multiplies them.
///
/// ```
/// # use candle_core::{DType, Device, Tensor, Var};
/// let weight = Var::zeros((2, 2), DType::F32, &Device::Cpu)?;
/// let (head, xs) = (candle_nn::Linear::new(weight.as_tensor().clone(), None), Tensor::new(&[[1f32, 2.]], &Device::Cpu)?);
/// let loss = warpsmith_candle::loss::linear_cross_entropy(&xs, &head, &Tensor::new(&[1u32], &Device::Cpu)?, 0.)?;
/// assert_eq!(loss.backward()?.get(&weight).unwrap().to_vec2::<f32>()?, [[0.5, 1.], [-0.5, -1.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear_cross_entropy(
    xs: &Tensor,
    head: &Linear,
    target: &Tensor,
    label_smoothing: f64,
) -> Result<Tensor> {
    let [rows, _] = *xs.dims() else {
        return Err(invalid(linear::OP, "x", "shape [rows, width]", format!("{:?}", xs.dims())));
    };
    let sum = with_float!(linear::OP, "x", xs, |T| with_targets!(
        linear::OP,
        target,
        label_smoothing,
        |I, targets, loss| linear::Problem::new(loss, xs, head, targets).forward::<T, I>()
    ))?;
    (sum / rows as f64)?.to_dtype(xs.dtype())
}

/// The sum of the rows' losses, in f32 or f64.
fn forward<T: Float, I: Element + Id>(
    loss: CrossEntropy,
    logits: &Tensor,
    targets: &Tensor,
) -> Result<Tensor> {
    let mut sum = Output::<T::Accumulator>::new(OP, logits.device(), &[])?;
    call(OP, &[logits, targets], |call| {
        let (logits, targets) = (call.input::<T>("logits", logits)?, call.input::<I>("targets", targets)?);
        loss.forward_into(call.stream, logits.view()?, targets.view()?, &mut call.output(&mut sum)?)?;
        // Only a wait on this stream reports a target out of range, and candle's waits go past it.
        Ok(call.stream.synchronize()?)
    })?;
    let saved = [logits, targets].map(Tensor::clone);
    sum.track(OP, &[logits], move |_, dsum| Ok(vec![Some(backward::<T, I>(loss, dsum, &saved)?)]))
}

fn backward<T: Float, I: Element + Id>(
    loss: CrossEntropy,
    dsum: &Tensor,
    [logits, targets]: &[Tensor; 2],
) -> Result<Tensor> {
    let mut dlogits = Output::<T>::like(OP, logits)?;
    call(OP, &[dsum, logits, targets], |call| {
        let (dsum, mut dlogits) = (call.input("dloss", dsum)?, call.output(&mut dlogits)?);
        let (logits, targets) = (call.input::<T>("logits", logits)?, call.input::<I>("targets", targets)?);
        Ok(loss.backward_into(call.stream, dsum.view()?, logits.view()?, targets.view()?, &mut dlogits)?)
    })?;
    Ok(dlogits.finish())
}
