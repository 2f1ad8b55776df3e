//! The source of warpsmith's kernels: building blocks, and a module for each op.
//!
//! This crate is internal to `warpsmith` and changes without notice.
#![no_std]

#[allow(unused_imports, reason = "`dbg!` is there for whoever debugs a kernel")]
#[macro_use(dbg)]
extern crate warpsmith_simt;

pub mod activation;
pub mod block;
mod chunk;
pub mod divisor;
pub mod element;
pub mod ids;
pub mod kernel;
pub mod nest;
pub mod output;
pub mod philox;
pub mod real;
pub mod row;
pub mod tile;
pub mod walk;

/// Declares each op's module, and lists its kernels.
macro_rules! ops {
    ($($op:ident,)*) => {
        $(pub mod $op;)*

        /// Every entry of every op.
        pub fn entries() -> impl Iterator<Item = &'static warpsmith_simt::Entry> {
            static OPS: &[&[&dyn kernel::Listed]] = &[$($op::FAMILIES),*];
            OPS.iter().copied().flatten().flat_map(|family| (0..).map_while(|index| family.entry(index)))
        }
    };
}

ops! {
    adamw,
    attention,
    cast,
    copy,
    cross_entropy,
    dropout,
    elementwise,
    embedding,
    embedding_norm,
    fold,
    group_norm,
    im2col,
    masked_softmax,
    matmul,
    norm,
    random,
    reduce,
    residual_norm,
    rope,
    short_pow,
    softmax,
    transpose,
}
