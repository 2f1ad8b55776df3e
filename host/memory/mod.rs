//! Device memory: where it comes from, and the order in which streams may touch it.

mod free_list;
mod pool;
mod storage;
mod timeline;

pub use pool::MemoryUsage;
pub(crate) use pool::{PoolOwner, UNPOOLED, rounded_size};
pub(crate) use storage::Storage;
pub(crate) use timeline::{Access, Timeline, Uses};
