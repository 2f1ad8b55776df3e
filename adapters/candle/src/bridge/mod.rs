//! Between the two libraries: warpsmith's view of candle's memory, and candle's view of warpsmith's gradients.
//!
//! An op makes its [`Output`]s, fills them inside [`call`], and hands one to candle with [`Output::track`].

mod autograd;
mod call;
#[cfg(feature = "cuda")]
mod cuda;
mod element;
mod error;
mod output;

pub use call::{Call, Input, call, call_updating};
pub(crate) use element::with_float;
pub use element::{Element, Float};
pub use error::{Fallible, invalid};
pub use output::Output;
