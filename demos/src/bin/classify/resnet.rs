//! The network. Images lie with their channels last, and each convolution takes its norm, residual and activation with it.

use crate::config::{Config, LayerType};
use crate::pixels::CHANNELS;
use crate::weights::{Affine, Weights};
use std::path::Path;
use warpsmith::{Activation, AvgPool, Conv2d, Float, Matmul, MaxPool, Result, Stream, Tensor, Window};
use warpsmith_demos::model_files::activation;

/// Permutes `[N, H, W, C]` into the shape that ops take.
const CHANNELS_FIRST: [usize; 4] = [0, 3, 1, 2];
/// How much narrower a bottleneck is inside.
const REDUCTION: usize = 4;

struct Layer<T> {
    parameters: Affine<T>,
    op: Conv2d<'static>,
}

impl<T: Float> Layer<T> {
    fn load(
        weights: &mut Weights,
        name: &str,
        [inputs, outputs, window, stride]: [usize; 4],
    ) -> anyhow::Result<Self> {
        let op = Conv2d::new().stride([stride; 2]).padding([window / 2; 2]);
        Ok(Self { parameters: weights.convolution(name, [outputs, inputs, window, window])?, op })
    }

    fn then(self, activation: Activation) -> Self {
        Self { op: self.op.activation(activation), ..self }
    }

    fn forward(&self, stream: &Stream, x: &Tensor<T>, residual: Option<&Tensor<T>>) -> Result<Tensor<T>> {
        let (x, weight) = (x.permute(CHANNELS_FIRST)?, self.parameters.weight.permute(CHANNELS_FIRST)?);
        let residual = residual.map(|residual| residual.permute(CHANNELS_FIRST)).transpose()?;
        let op = residual.into_iter().fold(self.op.bias(&self.parameters.bias), Conv2d::residual);
        let shape = op.output_shape(x.shape(), weight.shape())?;
        let mut y = stream.empty([shape[0], shape[2], shape[3], shape[1]])?;
        op.forward_into(stream, x, weight, y.view_mut().permute(CHANNELS_FIRST)?)?;
        Ok(y)
    }
}

struct Block<T> {
    shortcut: Option<Layer<T>>,
    inner: Vec<Layer<T>>,
    last: Layer<T>,
}

impl<T: Float> Block<T> {
    fn load(
        weights: &mut Weights,
        config: &Config,
        name: &str,
        [inputs, outputs, stride]: [usize; 3],
    ) -> anyhow::Result<Self> {
        let narrow = outputs / REDUCTION;
        let [first, second] = if config.downsample_in_bottleneck { [stride, 1] } else { [1, stride] };
        let sizes = match config.layer_type {
            LayerType::Basic => vec![[inputs, outputs, 3, stride], [outputs, outputs, 3, 1]],
            LayerType::Bottleneck => {
                vec![[inputs, narrow, 1, first], [narrow, narrow, 3, second], [narrow, outputs, 1, 1]]
            }
        };
        let layers = sizes
            .iter()
            .enumerate()
            .map(|(index, sizes)| Layer::load(weights, &format!("{name}.layer.{index}"), *sizes));
        let mut layers = layers.collect::<anyhow::Result<Vec<_>>>()?;
        let shortcut = (inputs != outputs || stride != 1)
            .then(|| Layer::load(weights, &format!("{name}.shortcut"), [inputs, outputs, 1, stride]));
        Ok(Self {
            shortcut: shortcut.transpose()?,
            last: layers.pop().expect("a block has layers").then(activation(&config.hidden_act)?),
            // In `transformers`, `hidden_act` does not reach these.
            inner: layers.into_iter().map(|layer| layer.then(Activation::Relu)).collect(),
        })
    }

    fn forward(&self, stream: &Stream, x: &Tensor<T>) -> Result<Tensor<T>> {
        let shortcut = self.shortcut.as_ref().map(|layer| layer.forward(stream, x, None)).transpose()?;
        let first = self.inner[0].forward(stream, x, None)?;
        let hidden = self.inner[1..].iter().try_fold(first, |x, layer| layer.forward(stream, &x, None))?;
        self.last.forward(stream, &hidden, Some(shortcut.as_ref().unwrap_or(x)))
    }
}

pub struct ResNet<T> {
    stem: Layer<T>,
    blocks: Vec<Block<T>>,
    classifier: Affine<T>,
}

impl<T: Float> ResNet<T> {
    pub fn load(stream: &Stream, config: &Config, folder: &Path) -> anyhow::Result<Self> {
        let (weights, mut width, mut blocks) =
            (&mut Weights::read(stream, folder)?, config.embedding_size, Vec::new());
        let stem = Layer::load(weights, "resnet.embedder.embedder", [CHANNELS, width, 7, 2])?;
        for (stage, (&outputs, &depth)) in config.hidden_sizes.iter().zip(&config.depths).enumerate() {
            for index in 0..depth {
                let stride =
                    if index == 0 && (stage > 0 || config.downsample_in_first_stage) { 2 } else { 1 };
                let name = format!("resnet.encoder.stages.{stage}.layers.{index}");
                blocks.push(Block::load(weights, config, &name, [width, outputs, stride])?);
                width = outputs;
            }
        }
        let classifier = weights.linear("classifier.1", [config.labels.len(), width])?;
        weights.warn_of_unused();
        Ok(Self { stem: stem.then(activation(&config.hidden_act)?), blocks, classifier })
    }

    /// The logits of `images`, `[N, H, W, 3]`.
    pub fn forward(&self, stream: &Stream, images: &Tensor<T>) -> Result<Tensor<f32>> {
        let (count, Affine { weight, bias }) = (images.shape()[0], &self.classifier);
        let features =
            self.blocks.iter().try_fold(self.embed(stream, images)?, |x, block| block.forward(stream, &x))?;
        let means = AvgPool::adaptive([1, 1]).forward(stream, features.permute(CHANNELS_FIRST)?)?;
        let mut logits = stream.empty([count, bias.len()])?;
        Matmul::new().bias(bias).forward_into(
            stream,
            means.reshape([count, weight.shape()[1]])?,
            weight.t(),
            &mut logits,
        )?;
        Ok(logits)
    }

    fn embed(&self, stream: &Stream, images: &Tensor<T>) -> Result<Tensor<T>> {
        let x = self.stem.forward(stream, images, None)?;
        let (pool, shape) = (MaxPool::new(Window::new([3, 3]).stride([2, 2]).padding([1, 1])), x.shape());
        let [height, width] = pool.output_size([shape[1], shape[2]])?;
        let mut y = stream.empty([shape[0], height, width, shape[3]])?;
        pool.forward_into(stream, x.permute(CHANNELS_FIRST)?, y.view_mut().permute(CHANNELS_FIRST)?)?;
        Ok(y)
    }
}
