//! The network's parameters: from `model.safetensors` to the device.

use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;
use std::path::Path;
use warpsmith::{Float, Stream, Tensor, cast, mul};
use warpsmith_demos::model_files::{WEIGHTS, warn_of_unused};
use warpsmith_demos::{HostTensor, TensorFile};

/// PyTorch's default, which the config cannot change.
const EPS: f32 = 1e-5;

/// A bias is small, so it stays in f32.
pub struct Affine<T> {
    pub weight: Tensor<T>,
    pub bias: Tensor<f32>,
}

pub struct Weights<'a> {
    stream: &'a Stream,
    /// Those that have not been taken.
    tensors: BTreeMap<String, HostTensor>,
}

impl<'a> Weights<'a> {
    pub fn read(stream: &'a Stream, folder: &Path) -> Result<Self> {
        Ok(Self { stream, tensors: TensorFile::read(&folder.join(WEIGHTS)).context(WEIGHTS)?.tensors })
    }

    pub fn warn_of_unused(&self) {
        warn_of_unused(self.tensors.keys().filter(|name| !name.ends_with(".num_batches_tracked")));
    }

    /// `shape` is `[outputs, inputs]`.
    pub fn linear<T: Float>(&mut self, name: &str, shape: [usize; 2]) -> Result<Affine<T>> {
        let weight = self.stream.upload(&self.take(&format!("{name}.weight"), &shape)?, shape)?;
        let bias = self.stream.upload(&self.take(&format!("{name}.bias"), &shape[..1])?, &shape[..1])?;
        Ok(Affine { weight: cast(self.stream, &weight)?, bias })
    }

    /// A convolution with the BatchNorm after it folded in. `shape` is PyTorch's, and the weight comes with its channels last.
    pub fn convolution<T: Float>(&mut self, name: &str, shape: [usize; 4]) -> Result<Affine<T>> {
        let (stream, outputs) = (self.stream, shape[0]);
        let weight = stream.upload(&self.take(&format!("{name}.convolution.weight"), &shape)?, shape)?;
        let mut norm = |part| self.take(&format!("{name}.normalization.{part}"), &[outputs]);
        let (mut scale, mut shift) = (norm("weight")?, norm("bias")?);
        for (output, (mean, variance)) in
            norm("running_mean")?.into_iter().zip(norm("running_var")?).enumerate()
        {
            scale[output] /= (variance + EPS).sqrt();
            shift[output] -= mean * scale[output];
        }
        let scaled = mul(stream, weight.permute([0, 2, 3, 1])?, &stream.upload(&scale, [outputs, 1, 1, 1])?)?;
        Ok(Affine { weight: cast(stream, &scaled)?, bias: stream.upload(&shift, [outputs])? })
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor =
            self.tensors.remove(name).with_context(|| format!("{WEIGHTS} has no tensor `{name}`"))?;
        ensure!(
            tensor.shape() == shape,
            "{WEIGHTS}: `{name}`: expected shape {shape:?}, found {:?}",
            tensor.shape()
        );
        tensor.to_f32().with_context(|| format!("{WEIGHTS}: `{name}`"))
    }
}
