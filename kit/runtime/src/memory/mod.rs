//! Device memory: where it comes from, and the order in which streams may touch it.

mod free_list;
mod loans;
mod pool;
mod storage;
mod timeline;
mod uses;

pub(crate) use loans::Touched;
pub use pool::MemoryUsage;
pub(crate) use pool::{PoolOwner, UNPOOLED, rounded_size};
pub(crate) use storage::Storage;
pub(crate) use timeline::Timeline;
pub(crate) use uses::{Access, Uses};
