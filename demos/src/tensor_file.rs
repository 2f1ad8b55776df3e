//! Safetensors files, held in host memory.

use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;
use warpsmith::{DType, Element, Stream, Tensor, View, bf16, f16};

const DTYPES: [(Dtype, DType); 10] = [
    (Dtype::F8_E4M3, DType::F8E4M3),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::Bf16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::U8, DType::U8),
    (Dtype::U32, DType::U32),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
];

/// A dense tensor whose element type is known only at run time.
pub struct HostTensor {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl HostTensor {
    /// `elements` are in row-major order.
    pub fn new<T: Element>(elements: &[T], shape: &[usize]) -> Self {
        let (dtype, _) =
            DTYPES.into_iter().find(|&(_, ours)| ours == T::DTYPE).expect("every type is listed");
        Self { dtype, shape: shape.to_vec(), bytes: bytemuck::cast_slice(elements).to_vec() }
    }

    /// Waits for the stream, and copies `view` to the host.
    pub fn download<T: Element>(stream: &Stream, view: View<T>) -> Result<Self> {
        Ok(Self::new(&stream.download(view)?, view.shape()))
    }

    /// Copies it to the stream's device. `T` must be its element type.
    pub fn upload<T: Element>(&self, stream: &Stream) -> Result<Tensor<T>> {
        Ok(stream.upload(&self.elements()?, &self.shape)?)
    }

    /// The element type, if it is one of warpsmith's.
    pub fn dtype(&self) -> Result<DType> {
        match DTYPES.into_iter().find(|&(theirs, _)| theirs == self.dtype) {
            Some((_, ours)) => Ok(ours),
            None => bail!("the type {} is not supported", self.dtype),
        }
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements as a file stores them.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The elements, in row-major order. `T` must be their type.
    pub fn elements<T: Element>(&self) -> Result<Vec<T>> {
        let dtype = self.dtype()?;
        ensure!(dtype == T::DTYPE, "expected the type {}, found {dtype}", T::DTYPE);
        Ok(bytemuck::pod_collect_to_vec(&self.bytes))
    }

    /// The elements of a type that f32 holds exactly.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        Ok(match self.dtype()? {
            DType::F16 => self.elements()?.into_iter().map(f16::to_f32).collect(),
            DType::Bf16 => self.elements()?.into_iter().map(bf16::to_f32).collect(),
            DType::F32 => self.elements()?,
            other => bail!("expected f32, f16 or bf16, found {other}"),
        })
    }
}

/// The contents of a safetensors file.
#[derive(Default)]
pub struct TensorFile {
    /// The strings in its header.
    pub metadata: HashMap<String, String>,
    /// Its tensors, by name.
    pub tensors: BTreeMap<String, HostTensor>,
}

impl TensorFile {
    /// Reads the whole file.
    pub fn read(path: &Path) -> Result<Self> {
        ensure!(fs::metadata(path)?.is_file(), "not a file");
        let bytes = fs::read(path)?;
        let (_, header) = SafeTensors::read_metadata(&bytes).context("not a valid safetensors file")?;
        let tensors = SafeTensors::deserialize(&bytes)?.tensors().into_iter().map(|(name, view)| {
            (name, HostTensor { dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() })
        });
        Ok(Self { metadata: header.metadata().clone().unwrap_or_default(), tensors: tensors.collect() })
    }

    /// Writes a file, replacing any that is there.
    pub fn write(&self, path: &Path) -> Result<()> {
        let mut views = Vec::new();
        for (name, HostTensor { dtype, shape, bytes }) in &self.tensors {
            views.push((name, TensorView::new(*dtype, shape.clone(), bytes)?));
        }
        let metadata = (!self.metadata.is_empty()).then(|| self.metadata.clone());
        safetensors::serialize_to_file(views, metadata, path)
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
