//! Choosing among the elements of each row: at random, or the greatest. A block has a row, which stays in the L2 cache.

pub mod draw;
pub mod row;
mod select;
pub mod top_k;

use warpsmith_blocks::element::Element;
use warpsmith_blocks::kernels;
use warpsmith_simt::{Arch, Bounds};

/// The most threads in a block. They are a power of two.
pub const THREADS: u32 = 1024;

kernels! {
    #![list(FAMILIES)]

    /// Draws a class from each row of logits.
    SAMPLE = "sample": Family<draw::Args, ()> {
        types: [f16, bf16, f32, f64],
        variants: [rows = ()],
        bounds: Bounds::new(Arch::Sm80, THREADS, 1),
        body: draw::sample::<T, { T::TYPE.lanes() }>,
    }

    /// Gathers the greatest elements of each row.
    TOP_K = "top_k": Family<top_k::Args, ()> {
        types: [f16, bf16, f32, f64],
        variants: [rows = ()],
        bounds: Bounds::new(Arch::Sm80, THREADS, 1),
        body: top_k::gather::<T, { T::TYPE.lanes() }>,
    }

    /// Puts them in order, with a thread for each.
    RANK = "top_k_rank": Family<top_k::Args, ()> {
        types: [f16, bf16, f32, f64],
        variants: [counting = ()],
        bounds: Bounds::new(Arch::Sm80, 128, 1),
        body: top_k::rank::<T>,
    }
}
