#![doc = include_str!("../README.md")]

mod attention;
pub mod batch_norm;
mod bridge;
pub mod conv;
mod convolution;
mod dropout;
pub mod layer_norm;
pub mod loss;
mod norm;
pub mod ops;
pub mod optim;
pub mod pool;
mod quantized;
mod softmax;

pub use attention::{flash_attn, flash_attn_dropout, flash_attn_varlen, flash_attn_varlen_dropout};
pub use batch_norm::{BatchNorm, BatchNormConfig, batch_norm};
pub use conv::{
    Conv1d, Conv1dConfig, Conv2d, Conv2dConfig, ConvTranspose1d, ConvTranspose1dConfig, ConvTranspose2d,
    ConvTranspose2dConfig, conv_transpose1d, conv_transpose1d_no_bias, conv_transpose2d,
    conv_transpose2d_no_bias, conv1d, conv1d_no_bias, conv2d, conv2d_no_bias,
};
pub use dropout::set_seed;
pub use layer_norm::{LayerNorm, LayerNormConfig, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use ops::Dropout;
pub use optim::{AdamW, ParamsAdamW};
pub use quantized::{PackedTensors, QuantizedLinear};
pub use warpsmith::{GptqZeros, IntFormat};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
mod manual_page {}
