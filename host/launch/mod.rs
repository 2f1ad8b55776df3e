//! The host's half of the kernels' building blocks: choosing a variant and a geometry, and filling in operands.

pub mod ids;
pub mod output;
pub mod rows;
mod team;
pub mod walk;
