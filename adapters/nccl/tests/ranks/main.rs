//! Each test runs again as several processes: on the CPU executor, and as ranks that share the GPU if there is one.

mod collectives;
mod failures;
mod support;
