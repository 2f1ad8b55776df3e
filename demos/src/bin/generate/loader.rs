//! Layers from the tensors of a folder.

use crate::config::{Config, Family};
use crate::layers::{FeedForward, Linear, Norm, NormWeight, Weight};
use crate::quantization::{Integers, Quantization, Rounding};
use crate::weights::{Part, Weights};
use anyhow::{Context, Result, bail, ensure};
use warpsmith::{
    Element, Float, Fp8Tensor, IntFormat, PackedWeight, QuantizedWeight, Router, Scaling, Stream, Tensor,
    add_scalar, quantize_fp8,
};

pub struct Loader<'a, 'w> {
    pub stream: &'a Stream,
    pub config: &'a Config,
    pub weights: Weights<'w>,
    pub rounding: Option<Rounding>,
}

/// The tensor of this `kind` in each of some layers, with a size that follows from their outputs.
fn tensors(layers: &[Part], kind: &str, size: impl Fn(usize) -> usize) -> Vec<Part> {
    layers.iter().map(|(name, outputs)| (format!("{name}.{kind}"), size(*outputs))).collect()
}

/// Matrices that lie one below the other get an axis of their own, if they are so many `experts`.
fn stacked<E: Element>(tensor: Tensor<E>, experts: Option<usize>) -> Result<Tensor<E>> {
    let [rows, columns] = [0, 1].map(|axis| tensor.shape()[axis]);
    Ok(match experts {
        Some(experts) => tensor.into_shape([experts, rows / experts, columns])?,
        None => tensor,
    })
}

impl Loader<'_, '_> {
    /// One that is never quantised.
    pub fn matrix<T: Float>(&mut self, name: &str, rows: usize) -> Result<Tensor<T>> {
        self.weights.take(
            self.stream,
            &[(format!("{name}.weight"), rows)],
            &[self.config.hidden_size.get()],
            0,
        )
    }

    pub fn vector<T: Float>(&mut self, name: &str, len: usize) -> Result<Tensor<T>> {
        self.weights.take(self.stream, &[(format!("{name}.weight"), len)], &[], 0)
    }

    pub fn norm<T: Float>(&mut self, name: &str) -> Result<Norm<T>> {
        let width = self.config.hidden_size.get();
        let weight = match self.config.model_type {
            Family::Gemma2 => NormWeight::PlusOne(add_scalar(self.stream, &self.vector(name, width)?, 1.0)?),
            _ => NormWeight::Plain(self.vector(name, width)?),
        };
        Ok(Norm { eps: self.config.rms_norm_eps, weight })
    }

    /// The `layers` with these names and outputs, as one.
    pub fn linear<T: Float>(&mut self, layers: &[Part], inputs: usize, has_bias: bool) -> Result<Linear<T>> {
        let (storage, order) = (self.storage(layers)?, |name| self.weights.bytes(&format!("{name}.g_idx")));
        let lines_up = layers.iter().all(|(name, outputs)| match storage {
            Some(Quantization::BlockFp8) => outputs.is_multiple_of(Scaling::BLOCK),
            _ => order(name) == order(&layers[0].0),
        });
        let together = if lines_up { layers.len() } else { 1 };
        let parts =
            layers.chunks(together).map(|layers| self.weight(layers, inputs, None)).collect::<Result<_>>()?;
        let bias = has_bias
            .then(|| self.weights.take(self.stream, &tensors(layers, "bias", |n| n), &[], 0))
            .transpose()?;
        Ok(Linear { parts, bias })
    }

    pub fn feed_forward<T: Float>(&mut self, prefix: &str, layer: usize) -> Result<FeedForward<T>> {
        let (hidden, experts) = (self.config.hidden_size.get(), self.config.experts_in(layer));
        let (count, inner) = (
            experts.map(|it| it.num_experts),
            experts.map_or(self.config.intermediate_size, |it| it.moe_intermediate_size),
        );
        let routing = experts.map(|experts| {
            let router = Router::new(experts.num_experts_per_tok).renormalize(experts.norm_topk_prob);
            self.matrix(&format!("{prefix}.gate"), experts.num_experts).map(|chooser| (router, chooser))
        });
        let routing = routing.transpose()?;
        let [up, gate, down] =
            [("up", inner), ("gate", inner), ("down", hidden)].map(|(name, outputs)| match count {
                Some(count) => (0..count)
                    .map(|expert| (format!("{prefix}.experts.{expert}.{name}_proj"), outputs))
                    .collect(),
                None => vec![(format!("{prefix}.{name}_proj"), outputs)],
            });
        let is_fp8 = match self.storage(&[&up[..], &gate, &down].concat())? {
            Some(storage) => matches!(storage, Quantization::BlockFp8),
            None => matches!(self.rounding, Some(Rounding::Fp8)),
        };
        let widening =
            match is_fp8 && self.stream.device().multiplies_fp8() && inner.is_multiple_of(Scaling::BLOCK) {
                true => vec![up.into_iter().zip(gate).flat_map(<[_; 2]>::from).collect()],
                false => vec![up, gate],
            };
        let widening =
            widening.iter().map(|layers| self.weight(layers, hidden, count)).collect::<Result<_>>()?;
        let down = self.weight(&down, inner, count)?;
        Ok(FeedForward { widening, down, activation: self.config.activation()?, routing })
    }

    /// How all these `layers` are stored. A quantised folder may leave some in 16 bits.
    fn storage(&self, layers: &[Part]) -> Result<Option<Quantization>> {
        let of = |(name, _): &Part| {
            self.config.quantization.filter(|_| !self.weights.has_floats(&format!("{name}.weight")))
        };
        for layer in layers {
            let (name, first) = (&layer.0, &layers[0].0);
            ensure!(
                of(layer).is_some() == of(&layers[0]).is_some(),
                "`{first}` and `{name}` must both be quantised, or neither"
            );
        }
        Ok(of(&layers[0]))
    }

    /// The `layers` one below the other or, if they are so many `experts`, as a batch.
    fn weight<T: Float>(
        &mut self,
        layers: &[Part],
        inputs: usize,
        experts: Option<usize>,
    ) -> Result<Weight<T>> {
        let (stream, names) = (self.stream, tensors(layers, "weight", |outputs| outputs));
        let in_fp8 = |weight: Fp8Tensor| match stream.device().multiplies_fp8() {
            true => Ok(Weight::Fp8(weight)),
            false => QuantizedWeight::from_fp8(stream, &weight).map(Weight::Quantized),
        };
        let weight = match self.storage(layers)? {
            Some(Quantization::Integers(integers)) => {
                return self.integers(layers, inputs, experts, integers);
            }
            Some(Quantization::BlockFp8) => {
                let (values, blocks) =
                    (self.weights.take_exactly(stream, &names, &[inputs], 0)?, |size: usize| {
                        size.div_ceil(Scaling::BLOCK)
                    });
                let scales = self.weights.take(
                    stream,
                    &tensors(layers, "weight_scale_inv", blocks),
                    &[blocks(inputs)],
                    0,
                )?;
                in_fp8(Fp8Tensor {
                    values: stacked(values, experts)?,
                    scales: stacked(scales, experts)?,
                    scaling: Scaling::Blocks,
                })
            }
            None => {
                let weight = stacked(self.weights.take(stream, &names, &[inputs], 0)?, experts)?;
                let rounded =
                    |format| QuantizedWeight::quantize(stream, &weight, format).map(Weight::Quantized);
                match self.rounding {
                    None => Ok(Weight::Plain(weight)),
                    Some(Rounding::Fp8) => quantize_fp8(stream, &weight, Scaling::Blocks).and_then(in_fp8),
                    Some(Rounding::Int8) => rounded(IntFormat::int8().group(128)),
                    Some(Rounding::Int4) => rounded(IntFormat::int4().group(64).zero_points(true)),
                }
            }
        };
        weight.with_context(|| format!("the tensor `{}`", names[0].0))
    }

    fn integers<T: Float>(
        &mut self,
        layers: &[Part],
        inputs: usize,
        experts: Option<usize>,
        integers: Integers,
    ) -> Result<Weight<T>> {
        let (stream, each, first) = (self.stream, integers.in_a_word(), &layers[0].0);
        let is_whole = |size: usize| size > 0 && size.is_multiple_of(each);
        ensure!(
            layers.iter().all(|(_, outputs)| is_whole(*outputs))
                && (integers.gptq.is_none() || is_whole(inputs)),
            "the tensor `{first}.qweight`: its sizes must be multiples of {each}"
        );
        let names = tensors(layers, "g_idx", |_| inputs);
        let has_order = integers.gptq.is_some()
            && (integers.is_reordered || names.iter().any(|(name, _)| self.weights.has(name)));
        let g_idx =
            has_order.then(|| self.weights.take_exactly::<i32>(stream, &names, &[], 0)).transpose()?;
        let g_idx = g_idx.map(|g_idx| stream.download(&g_idx)).transpose()?;
        if let Some(other) =
            g_idx.as_ref().and_then(|all| all.chunks(inputs).position(|own| own != &all[..inputs]))
        {
            bail!("the tensor `{}`: experts whose groups are reordered are not implemented", names[other].0);
        }

        // A layer's outputs are along the second axis of its tensors.
        let (groups, axis) =
            (integers.group.map_or(1, |group| inputs.div_ceil(group)), usize::from(experts.is_none()));
        let parts = |kind, rows: usize, in_a_column: usize| match experts {
            Some(_) => (tensors(layers, kind, |_| rows), [layers[0].1 / in_a_column]),
            None => (tensors(layers, kind, |outputs| outputs / in_a_column), [rows]),
        };
        let mut words = |(parts, rest): (Vec<Part>, [usize; 1])| {
            stacked(self.weights.take_exactly(stream, &parts, &rest, axis)?, experts)
        };
        let qweight = words(if integers.gptq.is_some() {
            parts("qweight", inputs / each, 1)
        } else {
            parts("qweight", inputs, each)
        })?;
        let qzeros = integers.has_zeros.then(|| words(parts("qzeros", groups, each))).transpose()?;
        let (scales, rest) = parts("scales", groups, 1);
        let scales = stacked(self.weights.take::<f32>(stream, &scales, &rest, axis)?, experts)?;
        let tensors = PackedWeight {
            qweight: qweight.view(),
            qzeros: qzeros.as_ref().map(Tensor::view),
            scales: scales.view(),
        };
        let weight = match integers.gptq {
            Some(zeros) => QuantizedWeight::from_gptq(
                stream,
                tensors,
                g_idx.as_ref().map(|all| &all[..inputs]),
                integers.format(),
                zeros,
            ),
            None => QuantizedWeight::from_awq(stream, tensors, integers.format()),
        };
        weight.map(Weight::Quantized).with_context(|| format!("the tensors of `{first}`"))
    }
}
