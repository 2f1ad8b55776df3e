//! The source of warpsmith's kernels: building blocks, and a module for each op.
//!
//! This crate is internal to `warpsmith` and changes without notice.
#![no_std]

pub mod activation;
pub mod adamw;
pub mod attention;
pub mod block;
pub mod cast;
pub mod copy;
pub mod cross_entropy;
pub mod divisor;
pub mod dropout;
pub mod element;
pub mod elementwise;
pub mod embedding;
pub mod embedding_norm;
pub mod fold;
pub mod group_norm;
pub mod ids;
pub mod im2col;
pub mod kernel;
pub mod masked_softmax;
pub mod matmul;
pub mod nest;
pub mod norm;
pub mod output;
pub mod philox;
pub mod random;
pub mod real;
pub mod reduce;
pub mod residual_norm;
pub mod rope;
pub mod row;
pub mod short_pow;
pub mod softmax;
pub mod tile;
pub mod transpose;
pub mod walk;

/// The kernel families of each op.
#[rustfmt::skip]
static OPS: &[&[&dyn kernel::Listed]] = &[
    adamw::FAMILIES,
    attention::FAMILIES,
    cast::FAMILIES,
    copy::FAMILIES,
    cross_entropy::FAMILIES,
    dropout::FAMILIES,
    elementwise::FAMILIES,
    embedding::FAMILIES,
    fold::FAMILIES,
    group_norm::FAMILIES,
    im2col::FAMILIES,
    matmul::FAMILIES,
    norm::FAMILIES,
    random::FAMILIES,
    reduce::FAMILIES,
    embedding_norm::FAMILIES,
    masked_softmax::FAMILIES,
    residual_norm::FAMILIES,
    rope::FAMILIES,
    short_pow::FAMILIES,
    softmax::FAMILIES,
    transpose::FAMILIES,
];

/// Every entry of every op.
pub fn entries() -> impl Iterator<Item = &'static warpsmith_simt::Entry> {
    OPS.iter().copied().flatten().flat_map(|family| (0..).map_while(|index| family.entry(index)))
}
