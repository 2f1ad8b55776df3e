//! Products of 16-bit rows and a weight of 4 or 8 bits, which is unpacked on its way to the tensor cores.
//!
//! The weight is their left factor, which they take from registers. It is stored in [`Cells`], in the order of those
//! registers, so unpacking it moves nothing between lanes. All three kernels round each weight to 16 bits, alike.
//!
//! | kernel | is for | the weight is unpacked |
//! |---|---|---|
//! | [`skinny`] | up to 32 rows, on any GPU | in registers |
//! | [`hopper`] | any rows, on Hopper | in registers |
//! | [`gemm::portable`](super::portable), with `Cells` as its loader | any rows, on any GPU | into the stages |

mod cells;
pub mod hopper;
mod loader;
pub mod skinny;

pub use cells::{CELL_DEPTH, CELL_LINES, Cells, Code, Format, PANEL_CELLS};
