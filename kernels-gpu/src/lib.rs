//! The device half of each of warpsmith's ops.
//!
//! This crate is internal to `warpsmith` and changes without notice.
#![no_std]

#[allow(unused_imports, reason = "`dbg!` is there for whoever debugs a kernel")]
#[macro_use(dbg)]
extern crate warpsmith_simt;

pub mod adamw;
pub mod attention;
pub mod cast;
pub mod cross_entropy;
pub mod cumsum;
pub mod dropout;
pub mod elementwise;
pub mod embedding;
pub mod experts;
pub mod im2col;
pub mod matmul;
pub mod norm;
pub mod quantize;
pub mod random;
pub mod reduce;
pub mod resample;
pub mod rope;
pub mod sample;
pub mod softmax;

/// Every op's kernels.
pub static ALL: &[&dyn warpsmith_blocks::kernel::Listed] = &[
    &adamw::FAMILIES,
    &attention::FAMILIES,
    &cast::FAMILIES,
    &cross_entropy::FAMILIES,
    &cumsum::FAMILIES,
    &dropout::FAMILIES,
    &elementwise::FAMILIES,
    &elementwise::ids::FAMILIES,
    &elementwise::short_pow::FAMILIES,
    &embedding::FAMILIES,
    &experts::FAMILIES,
    &im2col::FAMILIES,
    &matmul::FAMILIES,
    &matmul::dact::PASSES,
    &matmul::gated::PASSES,
    &norm::FAMILIES,
    &norm::batch::FAMILIES,
    &norm::embedding::FAMILIES,
    &norm::fold::FAMILIES,
    &norm::group::FAMILIES,
    &norm::residual::FAMILIES,
    &norm::split::FAMILIES,
    &quantize::FAMILIES,
    &random::FAMILIES,
    &reduce::FAMILIES,
    &resample::FAMILIES,
    &rope::FAMILIES,
    &rope::cache::FAMILIES,
    &sample::FAMILIES,
    &softmax::FAMILIES,
    &softmax::masked::FAMILIES,
    &softmax::split::FAMILIES,
];
