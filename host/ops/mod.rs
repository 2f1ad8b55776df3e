//! The ops. Each checks its arguments, picks a kernel and launches it, in a file named as its kernel's is.

mod adamw;
mod attention;
mod cast;
pub(crate) mod copy;
mod cross_entropy;
mod dropout;
mod elementwise;
mod embedding;
mod fold;
mod im2col;
mod masked_softmax;
mod matmul;
mod norm;
mod philox;
mod random;
mod reduce;
mod rope;
mod softmax;
mod transpose;

pub use adamw::*;
pub use attention::*;
pub use cast::*;
pub use copy::*;
pub use cross_entropy::*;
pub use dropout::*;
pub use elementwise::*;
pub use embedding::*;
pub use im2col::*;
pub use masked_softmax::*;
pub use matmul::*;
pub use norm::*;
pub use philox::*;
pub use random::*;
pub use reduce::*;
pub use rope::*;
pub use softmax::*;

use crate::{Element, Result, Stream, Tensor};

/// The allocating form of an op, given the form that writes into the caller's memory.
fn allocating<T: Element>(
    stream: &Stream,
    op: &'static str,
    shape: &[usize],
    write: impl FnOnce(&mut Tensor<T>) -> Result<()>,
) -> Result<Tensor<T>> {
    let mut output = stream.allocate(op, shape)?;
    write(&mut output)?;
    Ok(output)
}
