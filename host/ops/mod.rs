//! The ops. Each checks its arguments, picks a kernel and launches it, in a file named as its kernel's is.

mod fold;
mod transpose;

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

/// Declares each op's module, and exports what is public in it.
macro_rules! modules {
    ($($visibility:vis $op:ident,)*) => {$(
        $visibility mod $op;
        pub use $op::*;
    )*};
}

modules! {
    adamw,
    attention,
    cast,
    pub(crate) copy,
    cross_entropy,
    dropout,
    elementwise,
    embedding,
    im2col,
    masked_softmax,
    matmul,
    norm,
    philox,
    random,
    reduce,
    rope,
    softmax,
}
