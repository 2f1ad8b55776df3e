//! The activations that ops fuse.

use warpsmith_blocks::activation;

/// A function that an op, such as `Matmul`, applies before it rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `max(x, 0)`.
    Relu,
    /// `x * normal_cdf(x)`.
    Gelu,
    /// GELU's approximation by tanh.
    GeluTanh,
    /// `x * sigmoid(x)`.
    Silu,
}

impl Activation {
    /// As kernels take it.
    pub fn on_device(self) -> activation::Activation {
        match self {
            Self::Relu => activation::Activation::Relu,
            Self::Gelu => activation::Activation::Gelu,
            Self::GeluTanh => activation::Activation::GeluTanh,
            Self::Silu => activation::Activation::Silu,
        }
    }
}
