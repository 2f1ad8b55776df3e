//! The kernels that the runtime itself launches.

pub mod copy;
pub mod draw;
pub mod transpose;

use warpsmith_blocks::kernel::Listed;

/// All of them.
pub static ALL: &[&dyn Listed] =
    &[&copy::COPY, &copy::RAGGED_COPY, &copy::FILL, &draw::DRAW, &transpose::TRANSPOSE, &transpose::RAGGED];
