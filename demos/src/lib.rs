//! What the programs share: naming a device, finding a model, reading its files, and reporting errors.

mod device;
#[cfg(feature = "hub")]
pub mod hub;
#[cfg(feature = "hub")]
pub mod model_files;
mod tensor_file;

pub use device::DeviceOption;
pub use tensor_file::{HostTensor, TensorFile};

use std::process::ExitCode;

/// Prints `error` and its causes on one line, and gives the status to exit with.
pub fn report(error: anyhow::Error) -> ExitCode {
    eprintln!("error: {}", format!("{error:#}").replace('\n', " "));
    ExitCode::FAILURE
}
