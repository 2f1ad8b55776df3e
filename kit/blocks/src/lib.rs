//! The building blocks of warpsmith's kernels, and the macros that declare one.
//!
//! | to write | declare it with | on |
//! |---|---|---|
//! | an elementwise formula | [`formulas!`] | [`real`], [`activation`] |
//! | a formula of rows | [`row_formulas!`] | [`row::Row`], [`row::Fragment`] |
//! | a formula of a product's sums | [`matmul_formulas!`] | [`real`], [`activation`] |
//! | a product with a schedule or a loader of its own | [`kernels!`] | [`gemm`] |
//! | any kernel | [`kernel!`], or [`kernels!`] for several types and variants | [`simt`], [`walk`], [`octets`], [`block`], [`tile`] |
//! | a row kernel with operands of its own | [`row_kernels!`] | [`row`] |
#![no_std]

#[allow(unused_imports, reason = "`dbg!` is there for whoever debugs a kernel")]
#[macro_use(dbg)]
pub extern crate warpsmith_simt as simt;

pub mod activation;
pub mod block;
pub mod chunk;
pub mod divisor;
pub mod dropout;
pub mod element;
pub mod formula;
pub mod gemm;
pub mod ids;
pub mod image;
pub mod kernel;
pub mod nest;
pub mod octets;
pub mod output;
pub mod philox;
pub mod real;
pub mod rms;
pub mod row;
pub mod tile;
pub mod walk;
