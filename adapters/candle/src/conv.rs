//! Stands in for the layers of `candle_nn::conv`. They load the same parameters, by the same names.
//!
//! ```
//! # use candle_core::{Device, Module, Tensor, Var};
//! let weight = Var::new(&[[[1f32, 10.]]], &Device::Cpu)?;
//! let layer = warpsmith_candle::Conv1d::new(weight.as_tensor().clone(), None, Default::default());
//! let ys = layer.forward(&Tensor::new(&[[[1f32, 2., 3.]]], &Device::Cpu)?)?;
//! assert_eq!(ys.to_vec3::<f32>()?, [[[21., 32.]]]);
//! assert_eq!(ys.backward()?.get(&weight).unwrap().to_vec3::<f32>()?, [[[3., 5.]]]);
//! # Ok::<(), candle_core::Error>(())
//! ```

use crate::BatchNorm;
use crate::convolution::Convolution;
use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
use warpsmith::Conv;

pub use candle_nn::{Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig};

macro_rules! layers {
    ($($(#[$doc:meta])* $layer:ident($config:ident), $load:ident, $load_no_bias:ident, $axes:literal: |$it:ident| $op:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $layer(candle_nn::$layer);

        impl $layer {
            /// With this weight, and perhaps a bias.
            pub fn new(weight: Tensor, bias: Option<Tensor>, config: $config) -> Self {
                Self(candle_nn::$layer::new(weight, bias, config))
            }

            /// How the window moves.
            pub fn config(&self) -> &$config {
                self.0.config()
            }

            /// The window's weights.
            pub fn weight(&self) -> &Tensor {
                self.0.weight()
            }

            /// What is added to each output, if anything is.
            pub fn bias(&self) -> Option<&Tensor> {
                self.0.bias()
            }
        }

        impl Module for $layer {
            fn forward(&self, xs: &Tensor) -> Result<Tensor> {
                let $it = self.config();
                let op: Conv<$axes> = $op;
                let op = op.stride([$it.stride; _]).padding([$it.padding; _]).dilation([$it.dilation; _]);
                Convolution { op, x: xs.clone(), weight: self.weight().clone(), bias: self.bias().cloned() }.apply()
            }
        }

        #[doc = concat!("A [`", stringify!($layer), "`] with the `weight` and `bias` of `vb`.")]
        pub fn $load(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: $config, vb: VarBuilder) -> Result<$layer> {
            candle_nn::$load(in_channels, out_channels, kernel_size, cfg, vb).map($layer)
        }

        #[doc = concat!("A [`", stringify!($layer), "`] with the `weight` of `vb` and no bias.")]
        pub fn $load_no_bias(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: $config, vb: VarBuilder) -> Result<$layer> {
            candle_nn::$load_no_bias(in_channels, out_channels, kernel_size, cfg, vb).map($layer)
        }
    )*};
}

layers! {
    /// A convolution of `[N, C, L]`.
    Conv1d(Conv1dConfig), conv1d, conv1d_no_bias, 1: |config| Conv::new().groups(config.groups);
    /// A convolution of `[N, C, H, W]`.
    Conv2d(Conv2dConfig), conv2d, conv2d_no_bias, 2: |config| Conv::new().groups(config.groups);
    /// A transposed convolution of `[N, C, L]`.
    ConvTranspose1d(ConvTranspose1dConfig), conv_transpose1d, conv_transpose1d_no_bias, 1:
        |config| Conv::new().groups(config.groups).transposed([config.output_padding]);
    /// A transposed convolution of `[N, C, H, W]`.
    ConvTranspose2d(ConvTranspose2dConfig), conv_transpose2d, conv_transpose2d_no_bias, 2:
        |config| Conv::new().transposed([config.output_padding; 2]);
}

impl Conv2d {
    /// One that also does what `bn` does in inference.
    pub fn absorb_bn(&self, bn: &BatchNorm) -> Result<Self> {
        self.0.absorb_bn(&bn.0).map(Self)
    }
}
