//! The parameters of a GPT-2, and where each lies in one flat tensor.
//!
//! The master weights, their bf16 copy and AdamW's moments all have this layout, and the gradients have its parts. So one launch
//! updates each part.

use crate::config::Config;
use crate::layers::{Linear, Norm};
use anyhow::{Context, ensure};
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::Range;
use warpsmith::*;
use warpsmith_demos::HostTensor;

/// A `V` for each parameter: a view of its weights, say, or of its gradient.
pub struct Parameters<V> {
    /// `[padded vocabulary, width]`. The head has the same weights.
    pub tokens: V,
    /// `[positions, width]`.
    pub positions: V,
    pub blocks: Vec<Block<V>>,
    pub final_norm: Norm<V>,
}

pub struct Block<V> {
    pub attention_norm: Norm<V>,
    pub qkv: Linear<V>,
    pub projection: Linear<V>,
    pub mlp_norm: Norm<V>,
    pub up: Linear<V>,
    pub down: Linear<V>,
}

/// Named tensors, as a file has them.
pub type Named = BTreeMap<String, HostTensor>;

pub const TOKEN_TABLE: &str = "wte.weight";

impl<V> Parameters<V> {
    /// Calls `make` with each parameter's name in `transformers` and its shape, always in the same order.
    fn new(config: &Config, mut make: impl FnMut(String, &[usize]) -> Result<V>) -> Result<Self> {
        let (width, inner) = (config.width, config.inner_width());
        let tokens = make(TOKEN_TABLE.into(), &[config.padded_vocabulary(), width])?;
        let positions = make("wpe.weight".into(), &[config.positions, width])?;
        let mut layer = |name: String, shape: &[usize]| -> Result<[V; 2]> {
            Ok([
                make(format!("{name}.weight"), shape)?,
                make(format!("{name}.bias"), &shape[shape.len() - 1..])?,
            ])
        };
        let block = |i| {
            Ok(Block {
                attention_norm: Norm::new(layer(format!("h.{i}.ln_1"), &[width])?, config.eps),
                qkv: Linear::new(layer(format!("h.{i}.attn.c_attn"), &[width, 3 * width])?),
                projection: Linear::new(layer(format!("h.{i}.attn.c_proj"), &[width, width])?),
                mlp_norm: Norm::new(layer(format!("h.{i}.ln_2"), &[width])?, config.eps),
                up: Linear::new(layer(format!("h.{i}.mlp.c_fc"), &[width, inner])?),
                down: Linear::new(layer(format!("h.{i}.mlp.c_proj"), &[inner, width])?),
            })
        };
        let blocks = (0..config.layers).map(block).collect::<Result<_>>()?;
        Ok(Self {
            tokens,
            positions,
            blocks,
            final_norm: Norm::new(layer("ln_f".into(), &[width])?, config.eps),
        })
    }
}

/// The matrices come first, since only they decay, and then the vectors.
pub struct Layout<'a> {
    pub config: &'a Config,
    /// Of the tokens and the positions.
    pub tables: Range<usize>,
    /// The other matrices.
    pub blocks: Range<usize>,
    pub vectors: Range<usize>,
}

impl<'a> Layout<'a> {
    pub fn new(config: &'a Config) -> Result<Self> {
        let (mut vectors, mut matrices) = (0, 0);
        Parameters::new(config, |_, shape| {
            *if shape.len() == 1 { &mut vectors } else { &mut matrices } += shape.iter().product::<usize>();
            Ok(())
        })?;
        let tables = (config.padded_vocabulary() + config.positions) * config.width;
        Ok(Self {
            config,
            tables: 0..tables,
            blocks: tables..matrices,
            vectors: matrices..matrices + vectors,
        })
    }

    /// The number of parameters, without the token table's padding.
    pub fn count(&self) -> usize {
        self.vectors.end - (self.config.padded_vocabulary() - self.config.vocabulary) * self.config.width
    }

    pub fn zeros<T: Float>(&self, stream: &Stream) -> Result<Tensor<T>> {
        stream.zeros([self.vectors.end])
    }

    pub fn views<'t, T: Float>(&self, flat: &'t Tensor<T>) -> Result<Parameters<View<'t, T>>> {
        self.place(|_, shape, range| flat.slice(0, range)?.reshape(shape))
    }

    /// Of the `parts` that hold the tables, the blocks' matrices and the vectors.
    pub fn views_mut<'t, T: Float>(&self, parts: [ViewMut<'t, T>; 3]) -> Result<Parameters<ViewMut<'t, T>>> {
        let mut parts = parts.map(Some);
        self.place(|_, shape, range| {
            let rest =
                &mut parts[[self.tables.end, self.blocks.end].partition_point(|&end| end <= range.start)];
            let (own, others) = rest.take().expect("it is put back").split_at(0, range.len())?;
            *rest = Some(others);
            own.reshape(shape)
        })
    }

    /// GPT-2's initial weights.
    pub fn random(&self, stream: &Stream, seed: u64) -> Result<Tensor<f32>> {
        let mut flat = self.zeros(stream)?;
        for Slot { name, shape, range } in self.slots()? {
            // Dropout takes the seed's subsequences from 0 up.
            let philox = Philox::new(seed, u64::MAX).offset(range.start as u64);
            let weights = flat.view_mut().slice(0, range)?;
            if shape.len() == 2 {
                // The branches that the residual stream adds up share the variance of one.
                let branches = if name.ends_with("c_proj.weight") { 2 * self.config.layers } else { 1 };
                fill_normal(stream, 0.0, 0.02 / (branches as f64).sqrt(), &philox, weights)?;
            } else if name.ends_with(".weight") {
                fill(stream, 1.0, weights)?;
            }
        }
        Ok(flat)
    }

    /// The flat tensor of those `tensors` whose names are a parameter's after `prefix`.
    pub fn upload(&self, stream: &Stream, tensors: &Named, prefix: &str) -> anyhow::Result<Tensor<f32>> {
        let mut flat = self.zeros(stream)?;
        for Slot { name, shape, range } in self.slots()? {
            let name = format!("{prefix}{name}");
            let tensor = tensors.get(&name).with_context(|| format!("there is no tensor `{name}`"))?;
            ensure!(
                tensor.shape() == shape,
                "`{name}`: expected shape {shape:?}, found {:?}",
                tensor.shape()
            );
            let values = tensor.to_f32().with_context(|| format!("`{name}`"))?;
            stream.upload_into(&values, flat.view_mut().slice(0, range)?)?;
        }
        Ok(flat)
    }

    /// The names of those `tensors` that are no parameter's after any of the `prefixes`.
    pub fn unused<'t>(&self, tensors: &'t Named, prefixes: &[&str]) -> Result<Vec<&'t String>> {
        let used: BTreeSet<String> = self.slots()?.into_iter().map(|slot| slot.name).collect();
        let is_used = |name: &str| {
            prefixes.iter().filter_map(|prefix| name.strip_prefix(prefix)).any(|rest| used.contains(rest))
        };
        Ok(tensors.keys().filter(|name| !is_used(name)).collect())
    }

    /// The reverse of [`Self::upload`].
    pub fn download(&self, stream: &Stream, flat: &Tensor<f32>, prefix: &str) -> anyhow::Result<Named> {
        let download = |Slot { name, shape, range }| {
            let tensor = HostTensor::download(stream, flat.slice(0, range)?.reshape(shape)?)?;
            Ok((format!("{prefix}{name}"), tensor))
        };
        self.slots()?.into_iter().map(download).collect()
    }

    /// Calls `make` with each parameter's name, shape and place.
    fn place<V>(
        &self,
        mut make: impl FnMut(String, &[usize], Range<usize>) -> Result<V>,
    ) -> Result<Parameters<V>> {
        let (mut matrix, mut vector) = (self.tables.start, self.vectors.start);
        Parameters::new(self.config, |name, shape| {
            let next = if shape.len() == 1 { &mut vector } else { &mut matrix };
            let start = mem::replace(next, *next + shape.iter().product::<usize>());
            make(name, shape, start..*next)
        })
    }

    /// The parameters without the padding. That is 0, and since it gets no gradient, it stays so.
    fn slots(&self) -> Result<Vec<Slot>> {
        let mut slots = Vec::new();
        self.place(|name, shape, Range { start, .. }| {
            let shape =
                if name == TOKEN_TABLE { vec![self.config.vocabulary, shape[1]] } else { shape.to_vec() };
            slots.push(Slot { name, range: start..start + shape.iter().product::<usize>(), shape });
            Ok(())
        })?;
        Ok(slots)
    }
}

struct Slot {
    name: String,
    shape: Vec<usize>,
    range: Range<usize>,
}
