//! Neural-network GPU kernels written in Rust, behind a safe API.
