//! What a mixture of experts needs around its [grouped products](crate::GroupedMatmul).

mod groups;
mod router;

pub use groups::ExpertGroups;
pub use router::{Router, Routing};
