//! The source of warpsmith's kernels: building blocks, and a module for each op.
//!
//! This crate is internal to `warpsmith` and changes without notice.
#![no_std]

pub mod activation;
pub mod divisor;
pub mod element;
pub mod kernel;
pub mod real;

/// Every entry of every op.
pub fn entries() -> impl Iterator<Item = &'static warpsmith_simt::Entry> {
    let ops: &[&[&dyn kernel::Listed]] = &[];
    ops.iter().copied().flatten().flat_map(|family| (0..).map_while(|index| family.entry(index)))
}
