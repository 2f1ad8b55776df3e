#![doc = include_str!("../README.md")]

mod attention;
mod bridge;
mod dropout;
pub mod layer_norm;
pub mod loss;
mod norm;
pub mod ops;
mod quantized;
mod softmax;

pub use attention::flash_attn;
pub use dropout::set_seed;
pub use layer_norm::{LayerNorm, LayerNormConfig, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use ops::Dropout;
pub use quantized::{PackedTensors, QuantizedLinear};
pub use warpsmith::{GptqZeros, IntFormat};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
mod manual_page {}
