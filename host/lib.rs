//! Neural-network kernels for NVIDIA GPUs, written in Rust, behind a safe API.
//!
//! Open a [`Device`], make a [`Stream`] on it, and call ops on its [`Tensor`]s. Calls are enqueued, and a download waits.
//!
//! ```
//! use warpsmith::{Device, RmsNorm, matmul};
//!
//! let stream = Device::best()?.stream()?;
//! let x = stream.upload(&[1.0f32, 7.0], [1, 2])?;
//! let weight = stream.upload(&[5.0f32, 0.0, 0.0, 5.0], [2, 2])?;
//! let y = matmul(&stream, &RmsNorm::new(0.0).forward(&stream, &x)?, weight.t())?;
//! assert!((stream.download(&y)?[1] - 7.0).abs() < 1e-5);
//! # Ok::<(), warpsmith::Error>(())
//! ```
//!
//! # Features
//!
//! | feature | runs on |
//! |---|---|
//! | `cuda-dynamic` | a GPU, through a driver that is loaded at run time. Nothing is linked, and no toolkit is needed |
//! | `cuda` | a GPU, through a driver that is linked. The program cannot start without one |
//! | none | the CPU executor alone: [`Device::cpu`]. It runs the same kernels slowly, and checks every access |
//!
//! # Ops
//!
//! An op returns a new tensor, and its `_into` form writes a [`ViewMut`] or works [`InPlace`]. Most have a backward pass.
//!
//! | kind | start from |
//! |---|---|
//! | norms | [`RmsNorm`], [`LayerNorm`], [`GroupNorm`], [`BatchNorm`], [`ResidualNorm`], [`EmbeddingNorm`] |
//! | products | [`matmul()`], [`Matmul`], [`GatedMatmul`], [`Attention`], [`Rope`] |
//! | serving | [`Attention::page_table`], [`CacheWrite`], [`Sampler`], [`add_ids`] |
//! | narrow weights | [`quantize_fp8`], [`Matmul::forward_fp8`], [`QuantizedWeight`], [`Attention::forward_fp8`] |
//! | mixtures of experts | [`Router`], [`ExpertGroups`], [`GroupedMatmul`] |
//! | images | [`Conv1d`], [`Conv2d`], [`MaxPool`], [`AvgPool`], [`Upsample`] |
//! | softmax and losses | [`softmax()`], [`log_softmax`], [`MaskedSoftmax`], [`CrossEntropy`], [`LinearCrossEntropy`] |
//! | elementwise | [`add`], [`mul`], [`gelu`], [`gated_silu`], [`cast()`], [`copy()`] |
//! | reductions | [`sum`], [`mean`], [`max`], [`argmax`], [`top_k`], [`cumsum()`], [`GlobalNorm`] |
//! | lookups and windows | [`embedding()`], [`write_rows`], [`im2col()`] |
//! | random numbers | [`Dropout`], [`Generator`], [`fill_normal`] |
//! | optimisers | [`AdamW`] |
//!
//! # Around them
//!
//! | to | see |
//! |---|---|
//! | slice, transpose or reshape with no copy | [`View`] |
//! | replay many calls at once | [`Stream::capture`], [`Graph`] |
//! | learn a call's kernels, and compile them ahead | [`Stream::plan`], [`Plan::preload`] |
//! | share streams and memory with another library | [`Device::wrap_stream`], [`Loan`] |
//! | write a kernel in your own crate | [`kit`] |
//! | tell one failure from another | [`Error`] |
//!
//! The manual is the folder `docs` of this crate's source.

mod adamw;
mod attention;
mod cast;
mod cross_entropy;
mod cumsum;
mod dropout;
mod elementwise;
mod embedding;
mod experts;
mod im2col;
mod matmul;
mod norm;
mod quantize;
mod random;
mod reduce;
mod resample;
mod rope;
mod sample;
mod softmax;

pub use adamw::*;
pub use attention::*;
pub use cast::*;
pub use cross_entropy::*;
pub use cumsum::*;
pub use dropout::*;
pub use elementwise::*;
pub use embedding::*;
pub use experts::*;
pub use im2col::*;
pub use matmul::*;
pub use norm::*;
pub use quantize::*;
pub use random::*;
pub use reduce::*;
pub use resample::*;
pub use rope::*;
pub use sample::*;
pub use softmax::*;
pub use warpsmith_runtime::*;

/// The runtime knows no op, and finds these by the function's name, only in a program that calls [`Device::kernels`]
/// or [`Device::preload`].
// SAFETY: the name is this package's own, and its `links` keeps a second version out of the build.
#[unsafe(no_mangle)]
fn warpsmith_built_in_kernels() -> &'static dyn kit::blocks::kernel::Listed {
    &warpsmith_kernels::ALL
}

#[cfg(doctest)]
#[path = "../tests/doc/compile_fail.rs"]
mod compile_fail;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}

#[cfg(doctest)]
#[doc = include_str!("../docs/streams.md")]
mod streams_page {}

#[cfg(doctest)]
#[doc = include_str!("../docs/interop.md")]
mod interop_page {}

#[cfg(doctest)]
#[doc = include_str!("../docs/serving.md")]
mod serving_page {}

#[cfg(doctest)]
#[doc = include_str!("../docs/quantization.md")]
mod quantization_page {}

#[cfg(doctest)]
#[doc = include_str!("../docs/experts.md")]
mod experts_page {}

#[cfg(doctest)]
#[doc = include_str!("../docs/vision.md")]
mod vision_page {}
