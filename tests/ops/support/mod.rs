//! What the tests share: devices, host arrays in f64, guarded placement on a device, and coverage.

mod array;
mod coverage;
mod placed;

pub use array::{Array, Tolerance};
pub use coverage::{Coverage, family_of};
pub use placed::{Placed, Placement};

use std::io::Write;
use std::sync::LazyLock;
use warpsmith::{Device, Stream};

/// Calls a generic function once for each float type.
macro_rules! for_each_float {
    ($test:ident($($argument:expr),*)) => {{
        $test::<warpsmith::f16>($($argument),*);
        $test::<warpsmith::bf16>($($argument),*);
        $test::<f32>($($argument),*);
        $test::<f64>($($argument),*);
    }};
}
pub(crate) use for_each_float;

/// The GPU, or `None` after saying that it was skipped. With `WARPSMITH_REQUIRE_GPU=1`, its absence fails.
pub fn gpu() -> Option<Device> {
    static GPU: LazyLock<Option<Device>> = LazyLock::new(|| {
        // Straight to the stream, since the test runner hides what a passing test prints.
        Device::cuda(0)
            .inspect_err(|error| _ = writeln!(std::io::stderr(), "\nSKIPPED on the GPU: {error}"))
            .ok()
    });
    assert!(GPU.is_some() || !is_set("WARPSMITH_REQUIRE_GPU"), "these tests need a GPU");
    GPU.clone()
}

/// A new stream on each device: the executor and the GPU, each with all its kernels and with the portable ones.
/// Where a GPU is required, the executor is left out.
pub fn streams() -> Vec<Stream> {
    let executor = (!is_set("WARPSMITH_REQUIRE_GPU")).then(Device::cpu);
    let mut devices: Vec<_> =
        executor.into_iter().chain(gpu()).flat_map(|device| [device.clone(), device.portable()]).collect();
    devices.dedup();
    devices.iter().map(|device| device.stream().unwrap()).collect()
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| value == "1")
}
