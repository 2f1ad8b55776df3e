//! A linear layer whose weight has 4 or 8 bits.

use crate::bridge::{Call, Fallible, Float, Output, call, invalid};
use candle_core::{DType, Device, Module, Result, Tensor};
use std::sync::Arc;
use warpsmith::{
    GptqZeros, IntFormat, Matmul, PackedWeight, QuantizedWeight, Scaling, bf16, f16, quantize_fp8,
};

const OP: &str = "quantized_linear";

/// Stands in for a `candle_nn::Linear` of f16 or bf16 in inference. A backward pass through it is an error.
///
/// It computes in the type of the weight, or of a checkpoint's scales. Its clones share their weight.
///
/// ```
/// # use candle_core::{DType, Device, Module, Tensor};
/// use warpsmith_candle::{IntFormat, QuantizedLinear};
///
/// let half = |values: &[[f32; 2]; 1]| Tensor::new(values, &Device::Cpu)?.to_dtype(DType::F16);
/// let layer = QuantizedLinear::new(&half(&[[4., 30.]])?, None, IntFormat::int4().zero_points(true))?;
/// assert_eq!(layer.forward(&half(&[[1., 2.]])?)?.to_dtype(DType::F32)?.to_vec2::<f32>()?, [[64.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct QuantizedLinear {
    weight: Arc<Weight>,
    bias: Option<Tensor>,
    device: Device,
}

#[derive(Debug)]
enum Weight {
    F16(QuantizedWeight<f16>),
    Bf16(QuantizedWeight<bf16>),
}

/// The tensors of a GPTQ or AWQ layer, with the shapes of [`PackedWeight`].
#[derive(Clone, Copy, Debug)]
pub struct PackedTensors<'a> {
    /// Of i32.
    pub qweight: &'a Tensor,
    /// Of i32, if the format has zero points.
    pub qzeros: Option<&'a Tensor>,
    /// Of f16 or bf16.
    pub scales: &'a Tensor,
}

enum Source<'a> {
    /// To integers, or else to FP8.
    Rounded(&'a Tensor, Option<IntFormat>),
    Gptq(PackedTensors<'a>, IntFormat, Option<Vec<i32>>, GptqZeros),
    Awq(PackedTensors<'a>, IntFormat),
}

impl Source<'_> {
    fn pack<T: Float>(&self, call: &Call) -> Fallible<QuantizedWeight<T>> {
        let stream = call.stream;
        let (tensors, format) = match self {
            Self::Gptq(tensors, format, ..) | Self::Awq(tensors, format) => (tensors, *format),
            Self::Rounded(weight, format) => {
                let weight = call.input::<T>("weight", weight)?;
                return Ok(match format {
                    Some(format) => QuantizedWeight::quantize(stream, weight.view()?, *format),
                    None => QuantizedWeight::from_fp8(
                        stream,
                        &quantize_fp8(stream, weight.view()?, Scaling::Blocks)?,
                    ),
                }?);
            }
        };
        let (qweight, scales) =
            (call.input("qweight", tensors.qweight)?, call.input::<T>("scales", tensors.scales)?);
        let qzeros = tensors.qzeros.map(|qzeros| call.input("qzeros", qzeros)).transpose()?;
        let qzeros = qzeros.as_ref().map(|qzeros| qzeros.view()).transpose()?;
        let tensors = PackedWeight { qweight: qweight.view()?, qzeros, scales: scales.view()? };
        Ok(match self {
            Self::Gptq(.., g_idx, zeros) => {
                QuantizedWeight::from_gptq(stream, tensors, g_idx.as_deref(), format, *zeros)
            }
            _ => QuantizedWeight::from_awq(stream, tensors, format),
        }?)
    }
}

impl QuantizedLinear {
    /// Rounds a `weight` of `(out, in)` to integers. The `bias` has its type.
    pub fn new(weight: &Tensor, bias: Option<Tensor>, format: IntFormat) -> Result<Self> {
        Self::of(&Source::Rounded(weight, Some(format)), bias)
    }

    /// Rounds it to FP8, in blocks of 128 x 128. Inputs stay in 16 bits.
    pub fn fp8(weight: &Tensor, bias: Option<Tensor>) -> Result<Self> {
        Self::of(&Source::Rounded(weight, None), bias)
    }

    /// As [`QuantizedWeight::from_gptq`]. `g_idx` is of i32.
    pub fn from_gptq(
        tensors: PackedTensors,
        g_idx: Option<&Tensor>,
        bias: Option<Tensor>,
        format: IntFormat,
        zeros: GptqZeros,
    ) -> Result<Self> {
        Self::of(&Source::Gptq(tensors, format, g_idx.map(Tensor::to_vec1).transpose()?, zeros), bias)
    }

    /// As [`QuantizedWeight::from_awq`].
    pub fn from_awq(tensors: PackedTensors, bias: Option<Tensor>, format: IntFormat) -> Result<Self> {
        Self::of(&Source::Awq(tensors, format), bias)
    }

    fn of(source: &Source, bias: Option<Tensor>) -> Result<Self> {
        let (name, inputs) = match *source {
            Source::Rounded(weight, _) => ("weight", vec![weight]),
            Source::Gptq(tensors, ..) | Source::Awq(tensors, _) => {
                ("scales", [tensors.scales, tensors.qweight].into_iter().chain(tensors.qzeros).collect())
            }
        };
        let (floats, mut weight) = (inputs[0], None);
        if floats.rank() != 2 {
            return Err(invalid(OP, name, "two axes", format!("{:?}", floats.dims())));
        }
        call(OP, &inputs, |call| {
            weight = Some(match floats.dtype() {
                DType::F16 => Weight::F16(source.pack(call)?),
                DType::BF16 => Weight::Bf16(source.pack(call)?),
                other => return Err(invalid(OP, name, "f16 or bf16", other.as_str()).into()),
            });
            // A model is packed once, so its pool need not keep the scratch.
            call.stream.release_memory();
            Ok(())
        })?;
        Ok(Self {
            weight: Arc::new(weight.expect("the call has run")),
            bias,
            device: floats.device().clone(),
        })
    }

    fn multiply<T: Float>(&self, x: &Tensor, weight: &QuantizedWeight<T>) -> Result<Tensor> {
        if !x.device().same_device(&self.device) {
            let [theirs, ours] = [x.device(), &self.device].map(|device| format!("{:?}", device.location()));
            return Err(invalid(OP, "x", ours, theirs));
        }
        let [n, k] = [0, 1].map(|axis| weight.shape()[axis]);
        let (true, [leading @ .., _]) = (x.rank() >= 2 && x.dims().ends_with(&[k]), x.dims()) else {
            return Err(invalid(OP, "x", format!("a shape [.., rows, {k}]"), format!("{:?}", x.dims())));
        };
        let (mut y, inputs) = (
            Output::<T>::new(OP, x.device(), &[leading, &[n]].concat())?,
            Vec::from_iter([x].into_iter().chain(&self.bias)),
        );
        call(OP, &inputs, |call| {
            let (x, bias) = (
                call.input("x", x)?,
                self.bias.as_ref().map(|bias| call.input::<T>("bias", bias)).transpose()?,
            );
            let op = bias.iter().try_fold(Matmul::new(), |op, bias| bias.view().map(|bias| op.bias(bias)))?;
            Ok(op.forward_quantized_into(call.stream, x.view()?, weight, &mut call.output(&mut y)?)?)
        })?;
        y.track(OP, &inputs, |_, _| {
            Err(invalid(OP, "x", "no gradient, since the layer is for inference", "a backward pass"))
        })
    }
}

impl Module for QuantizedLinear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match &*self.weight {
            Weight::F16(weight) => self.multiply(x, weight),
            Weight::Bf16(weight) => self.multiply(x, weight),
        }
    }
}
