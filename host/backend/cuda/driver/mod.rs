//! Every direct call into the CUDA driver.

mod context;
#[cfg(test)]
pub mod fake;
mod graph;
mod handles;
mod table;

pub use context::{Context, Function};
pub use graph::Graph;
pub use handles::{Event, Pinned, Stream};
pub use table::Driver;
