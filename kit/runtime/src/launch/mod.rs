//! The host's half of the kernels' building blocks: choosing a variant and a geometry, and filling in operands.

mod ids;
mod octets;
mod operands;
pub mod ragged;
pub mod rows;
pub(crate) mod team;
pub mod transpose;
pub mod walk;
