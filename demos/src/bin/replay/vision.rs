//! Convolution, BatchNorm, pooling and upsampling.

use crate::case::Case;
use crate::norms::output_gradients;
use anyhow::{Result, bail};
use warpsmith::*;

pub fn conv<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let conv = Conv2d::new().stride(case.arg("stride")?).padding(case.arg("padding")?);
    let conv = conv.dilation(case.arg("dilation")?).groups(case.arg("groups")?);
    let conv = if case.op == "conv2d" { conv } else { conv.transposed(case.arg("output_padding")?) };
    let conv = case.optional("bias")?.map_or(conv, |bias| conv.bias(bias));
    let (x, weight) = (case.input("x")?, case.input("weight")?);
    let y = conv.forward(stream, x, weight)?;
    case.output("y", &y)?;

    let Some(dy) = case.dy(&y)? else { return Ok(()) };
    let gradients = conv.backward(stream, dy, x, weight)?;
    case.output("dx", &gradients.dx)?;
    case.output("dweight", &gradients.dweight)?;
    gradients.dbias.map_or(Ok(()), |dbias| case.output("dbias", &dbias))
}

pub fn batch_norm<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let running = |name| anyhow::Ok(copy(stream, case.input(name)?)?);
    let (mut mean, mut variance) = (running("running_mean")?, running("running_var")?);
    let (x, eps, momentum) = (case.input("x")?, case.arg("eps")?, case.arg("momentum")?);
    let norm = match case.arg("training")? {
        true => BatchNorm::training(eps).running(momentum, &mut mean, &mut variance),
        false => BatchNorm::inference(eps, &mean, &variance),
    };
    let norm = case.optional("weight")?.into_iter().fold(norm, BatchNorm::weight);
    let mut norm = case.optional("bias")?.into_iter().fold(norm, BatchNorm::bias);
    let (y, statistics) = norm.forward_saving(stream, x)?;
    case.output("y", &y)?;
    if let Some(dy) = case.dy(&y)? {
        output_gradients(case, norm.backward(stream, dy, x, &statistics)?)?;
    }
    case.output("running_mean", &mean)?;
    case.output("running_var", &variance)
}

pub fn max_pool<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let pool = MaxPool::new(window(case)?);
    case.with_gradient(|x| pool.forward(stream, x), |dy, x, _| pool.backward(stream, dy, x))
}

pub fn avg_pool<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let is_adaptive = case.op == "adaptive_avg_pool2d";
    let pool = if is_adaptive { AvgPool::adaptive(case.arg("size")?) } else { AvgPool::new(window(case)?) };
    case.with_gradient(|x| pool.forward(stream, x), |dy, x, _| pool.backward(stream, dy, size(x)))
}

pub fn upsample<T: Float>(stream: &Stream, case: &Case<T>) -> Result<()> {
    let op = match case.arg::<String>("mode")?.as_str() {
        "nearest" => Upsample::nearest(case.arg("size")?),
        "bilinear" => Upsample::bilinear(case.arg("size")?),
        other => bail!("argument `mode`: expected nearest or bilinear, found {other}"),
    };
    case.with_gradient(|x| op.forward(stream, x), |dy, x, _| op.backward(stream, dy, size(x)))
}

pub fn window<T: Float>(case: &Case<T>) -> Result<Window> {
    Ok(Window::new(case.arg("kernel")?).stride(case.arg("stride")?).padding(case.arg("padding")?))
}

pub fn size<T: Float>(images: View<T>) -> [usize; 2] {
    *images.shape().last_chunk().expect("the forward pass has taken these images")
}
