//! What the programs share: naming a device, finding a model, reading its files, and reporting errors.

mod device;
#[cfg(feature = "hub")]
pub mod hub;
#[cfg(feature = "hub")]
pub mod model_files;
mod tensor_file;
#[cfg(feature = "hub")]
pub mod tokenizer_files;

pub use device::{DeviceOption, Precision};
pub use tensor_file::{HostTensor, TensorFile};

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

/// Prints a line on stderr. If nobody reads that any more, the work goes on.
pub fn note(line: impl Display) {
    _ = writeln!(io::stderr(), "{line}");
}

/// Prints `error` and its causes on one line, and gives the status to exit with.
pub fn report(error: anyhow::Error) -> ExitCode {
    note(format!("error: {error:#}").replace('\n', " "));
    ExitCode::FAILURE
}
