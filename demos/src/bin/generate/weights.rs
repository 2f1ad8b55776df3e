//! A model's parameters: from one safetensors file, or from its shards, to the device.

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::Path;
use warpsmith::{
    DType, Element, Float, Generator, Stream, Tensor, ViewMut, bf16, cast_into, f16, fill_normal,
};
use warpsmith_demos::model_files::{WEIGHTS, read_json, warn_of_unused};

pub const INDEX: &str = "model.safetensors.index.json";

/// A name, and a size along the axis on which it is joined to others.
pub type Part = (String, usize);

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The names of the files that hold the weights.
pub fn file_names(folder: &Path) -> Result<BTreeSet<String>> {
    let index = if folder.join(WEIGHTS).exists() { None } else { read_json::<Index>(folder, INDEX)? };
    let names: BTreeSet<_> =
        index.map_or([WEIGHTS.into()].into(), |index| index.weight_map.into_values().collect());
    for name in &names {
        ensure!(
            Path::new(name).file_name() == Some(name.as_ref()),
            "{INDEX}: `{name}` is not a file of the model's folder"
        );
    }
    Ok(names)
}

/// The files, by name.
pub fn map(folder: &Path) -> Result<Vec<(String, Mmap)>> {
    // SAFETY: the files are only read, and nobody is expected to rewrite a model while it loads.
    let map = |name: &String| unsafe { Mmap::map(&File::open(folder.join(name))?) };
    file_names(folder)?.into_iter().map(|name| Ok((name.clone(), map(&name).context(name)?))).collect()
}

pub enum Weights<'a> {
    /// The tensors that have not been taken yet.
    Stored(BTreeMap<String, TensorView<'a>>),
    Random(Generator),
}

impl<'a> Weights<'a> {
    pub fn stored(files: &'a [(String, Mmap)]) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for (file, bytes) in files {
            for (name, tensor) in SafeTensors::deserialize(bytes)
                .with_context(|| format!("{file} is not a valid safetensors file"))?
                .tensors()
            {
                ensure!(
                    tensors.insert(name.clone(), tensor).is_none(),
                    "{file}: `{name}` is in another shard too"
                );
            }
        }
        Ok(Self::Stored(tensors))
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// Whether there is such a tensor, in 16 bits or more.
    pub fn has_floats(&self, name: &str) -> bool {
        self.get(name).is_some_and(|tensor| [Dtype::F16, Dtype::BF16, Dtype::F32].contains(&tensor.dtype()))
    }

    pub fn bytes(&self, name: &str) -> Option<&[u8]> {
        self.get(name).map(TensorView::data)
    }

    fn get(&self, name: &str) -> Option<&TensorView<'a>> {
        if let Self::Stored(tensors) = self { tensors.get(name) } else { None }
    }

    /// The `parts`, joined along an `axis` and cast to `T`. Their other axes have the sizes of the `rest`.
    pub fn take<T: Float>(
        &mut self,
        stream: &Stream,
        parts: &[Part],
        rest: &[usize],
        axis: usize,
    ) -> Result<Tensor<T>> {
        let Self::Random(generator) = self else {
            return self.join(stream, parts, (rest, axis), |stored, to| upload(stream, stored, to));
        };
        let mut tensor = stream.empty(inserted(parts.iter().map(|(_, size)| size).sum(), (rest, axis)))?;
        fill_normal(stream, 0.0, 0.02, &generator.draw(stream)?, &mut tensor)?;
        Ok(tensor)
    }

    /// The same for parts of i32 or e4m3, as they are.
    pub fn take_exactly<E: Element>(
        &mut self,
        stream: &Stream,
        parts: &[Part],
        rest: &[usize],
        axis: usize,
    ) -> Result<Tensor<E>> {
        let dtype = if E::DTYPE == DType::I32 { Dtype::I32 } else { Dtype::F8_E4M3 };
        self.join(stream, parts, (rest, axis), |stored, to| {
            ensure!(stored.dtype() == dtype, "expected {dtype}, found {}", stored.dtype());
            Ok(stream.upload_into(&bytemuck::pod_collect_to_vec(stored.data()), to)?)
        })
    }

    fn join<E: Element>(
        &mut self,
        stream: &Stream,
        parts: &[Part],
        place @ (_, axis): (&[usize], usize),
        upload: impl Fn(&TensorView, ViewMut<E>) -> Result<()>,
    ) -> Result<Tensor<E>> {
        let Self::Stored(tensors) = self else {
            bail!("--random-weights are not stored quantised: give --quantize instead")
        };
        // A config's sizes may be wrong, so nothing is allocated until they are known to fit.
        for (name, size) in parts {
            let found =
                tensors.get(name).with_context(|| format!("the weights have no tensor `{name}`"))?.shape();
            let shape = inserted(*size, place);
            ensure!(found == shape, "the tensor `{name}`: expected shape {shape:?}, found {found:?}");
        }
        let (mut tensor, mut first) =
            (stream.empty(inserted(parts.iter().map(|(_, size)| size).sum(), place))?, 0);
        for (name, size) in parts {
            upload(&tensors[name], tensor.view_mut().slice(axis, first..first + size)?)
                .with_context(|| format!("the tensor `{name}`"))?;
            tensors.remove(name);
            first += size;
        }
        Ok(tensor)
    }

    pub fn warn_of_unused(&self) {
        if let Self::Stored(tensors) = self {
            warn_of_unused(tensors.keys().filter(|name| !name.ends_with("rotary_emb.inv_freq")));
        }
    }
}

fn inserted(size: usize, (rest, axis): (&[usize], usize)) -> Vec<usize> {
    [&rest[..axis], &[size], &rest[axis..]].concat()
}

fn upload<T: Float>(stream: &Stream, stored: &TensorView, to: ViewMut<T>) -> Result<()> {
    fn from<S: Float, T: Float>(stream: &Stream, bytes: &[u8], to: ViewMut<T>) -> warpsmith::Result<()> {
        match S::DTYPE == T::DTYPE {
            true => stream.upload_into(&bytemuck::pod_collect_to_vec(bytes), to),
            false => {
                cast_into(stream, &stream.upload::<S>(&bytemuck::pod_collect_to_vec(bytes), to.shape())?, to)
            }
        }
    }
    Ok(match stored.dtype() {
        Dtype::F16 => from::<f16, T>(stream, stored.data(), to),
        Dtype::BF16 => from::<bf16, T>(stream, stored.data(), to),
        Dtype::F32 => from::<f32, T>(stream, stored.data(), to),
        other => bail!("expected f32, f16 or bf16, found {other}"),
    }?)
}
