//! A model's parameters: from `model.safetensors` to the device.

use crate::config::Config;
use anyhow::{Context, Result, bail, ensure};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use warpsmith::{DType, Float, LayerNorm, Matmul, Stream, Tensor, bf16, cast, f16};
use warpsmith_demos::model_files::{WEIGHTS, warn_of_unused};
use warpsmith_demos::{HostTensor, TensorFile};

/// What a BERT's file may hold besides the encoder: the heads of tasks, and constants.
const BESIDE_THE_ENCODER: [&str; 6] =
    ["pooler.", "cls.", "classifier.", "qa_outputs.", "embeddings.position_ids", "embeddings.token_type_ids"];

/// `x @ weight.t() + bias`. Parameters with one axis are small, so they stay in f32.
pub struct Linear<T> {
    pub weight: Tensor<T>,
    bias: Tensor<f32>,
}

impl<T: Float> Linear<T> {
    pub fn op(&self) -> Matmul<'_> {
        Matmul::new().bias(&self.bias)
    }

    pub fn forward(&self, stream: &Stream, x: &Tensor<T>) -> warpsmith::Result<Tensor<T>> {
        self.op().forward(stream, x, self.weight.t())
    }
}

pub struct Norm {
    weight: Tensor<f32>,
    bias: Tensor<f32>,
    eps: f64,
}

impl Norm {
    pub fn op(&self) -> LayerNorm<'_> {
        LayerNorm::new(self.eps).weight(&self.weight).bias(&self.bias)
    }
}

pub struct Weights<'a> {
    stream: &'a Stream,
    tensors: BTreeMap<String, HostTensor>,
    unused: RefCell<BTreeSet<String>>,
}

impl<'a> Weights<'a> {
    pub fn read(stream: &'a Stream, folder: &Path) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for (name, tensor) in TensorFile::read(&folder.join(WEIGHTS)).context(WEIGHTS)?.tensors {
            let name = usual_name(&name);
            ensure!(!tensors.contains_key(&name), "{WEIGHTS} has `{name}` under two names");
            tensors.insert(name, tensor);
        }
        let is_encoders = |name: &&String| !BESIDE_THE_ENCODER.iter().any(|start| name.starts_with(start));
        let unused = RefCell::new(tensors.keys().filter(is_encoders).cloned().collect());
        Ok(Self { stream, tensors, unused })
    }

    pub fn warn_of_unused(&self) {
        warn_of_unused(self.unused.borrow().iter());
    }

    /// `shape` is `[outputs, inputs]`.
    pub fn linear<T: Float>(&self, name: &str, shape: [usize; 2]) -> Result<Linear<T>> {
        let weight = self.upload(&format!("{name}.weight"), &shape)?;
        Ok(Linear { weight, bias: self.upload(&format!("{name}.bias"), &shape[..1])? })
    }

    pub fn norm(&self, name: &str, config: &Config) -> Result<Norm> {
        let upload = |part| self.upload(&format!("{name}.{part}"), &[config.hidden_size]);
        Ok(Norm { weight: upload("weight")?, bias: upload("bias")?, eps: config.layer_norm_eps })
    }

    /// An embedding table, with as many rows as the file has.
    pub fn table<T: Float>(&self, name: &str, width: usize) -> Result<Tensor<T>> {
        let name = format!("{name}.weight");
        let rows = self.find(&name)?.shape().first().map_or(1, |&rows| rows.max(1));
        self.upload(&name, &[rows, width])
    }

    fn find(&self, name: &str) -> Result<&HostTensor> {
        self.unused.borrow_mut().remove(name);
        self.tensors.get(name).with_context(|| format!("{WEIGHTS} has no tensor `{name}`"))
    }

    fn upload<T: Float>(&self, name: &str, shape: &[usize]) -> Result<Tensor<T>> {
        let (stream, tensor) = (self.stream, self.find(name)?);
        let convert = || {
            ensure!(tensor.shape() == shape, "expected shape {shape:?}, found {:?}", tensor.shape());
            Ok(match tensor.dtype()? {
                same if same == T::DTYPE => tensor.upload(stream)?,
                DType::F16 => cast(stream, &tensor.upload::<f16>(stream)?)?,
                DType::Bf16 => cast(stream, &tensor.upload::<bf16>(stream)?)?,
                DType::F32 => cast(stream, &tensor.upload::<f32>(stream)?)?,
                other => bail!("expected f32, f16 or bf16, found {other}"),
            })
        };
        convert().with_context(|| format!("{WEIGHTS}: `{name}`"))
    }
}

/// Checkpoints with a task's head have a prefix, and old ones have other words for a norm's parameters.
fn usual_name(name: &str) -> String {
    name.trim_start_matches("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")
}
