//! The one error type.

use std::fmt::Display;

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. A call that is refused writes nothing, and its stream stays usable.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument's shape, type, device or value does not fit the op.
    #[error("{op}: {operand}: expected {expected}, found {found}")]
    #[non_exhaustive]
    InvalidArgument {
        /// The op or method that was called.
        op: &'static str,
        /// The argument at fault.
        operand: &'static str,
        /// What would have been accepted.
        expected: String,
        /// What was given.
        found: String,
    },

    /// A kernel met an id outside its table, or a length beyond its axis. Reported by the next wait on the stream.
    #[error("{op}: id {id} is out of range: expected 0..{limit} in {operand}")]
    #[non_exhaustive]
    IdOutOfRange {
        /// The op that read the id.
        op: &'static str,
        /// The argument that held it.
        operand: &'static str,
        /// One of the ids that were out of range.
        id: i64,
        /// The number of valid ids.
        limit: usize,
    },

    /// The call cannot be part of a graph or a plan.
    #[error("{op} cannot run inside `Stream::capture` or `Stream::plan`: call it before or after")]
    #[non_exhaustive]
    NotCapturable {
        /// The method that was called.
        op: &'static str,
    },

    /// The device has too little free memory.
    #[error(
        "out of device memory for {bytes} more bytes: drop tensors and graphs that are not needed, or use smaller ones"
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The size of the request.
        bytes: usize,
    },

    /// The crate was built without GPU support.
    #[error(
        "warpsmith was built without GPU support: enable its cargo feature `cuda` or `cuda-dynamic`, or use `Device::cpu()`"
    )]
    CudaNotBuilt,

    /// The NVIDIA driver is not installed. With the feature `cuda` alone, the program does not start instead.
    #[error(
        "no NVIDIA driver ({reason}): install driver 530 or later, give a container the host's with `--gpus all`, \
         or use `Device::cpu()`"
    )]
    #[non_exhaustive]
    NoDriver {
        /// Why its library could not be loaded.
        reason: String,
    },

    /// There is no such GPU, or the driver cannot start.
    #[error(
        "no GPU {ordinal} ({reason}): check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use `Device::cpu()`"
    )]
    #[non_exhaustive]
    NoGpu {
        /// The ordinal that was asked for.
        ordinal: usize,
        /// What the driver said.
        reason: String,
    },

    /// The GPU is older than Ampere.
    #[error(
        "{name} is sm_{major}{minor}, and warpsmith needs sm_80 or later: choose another GPU, or use `Device::cpu()`"
    )]
    #[non_exhaustive]
    GpuTooOld {
        /// The GPU's name.
        name: String,
        /// Its major compute capability.
        major: u32,
        /// Its minor compute capability.
        minor: u32,
    },

    /// The driver cannot compile the kernels' PTX.
    #[error(
        "the NVIDIA driver supports CUDA {major}.{minor}, and warpsmith needs 12.1: install driver 530 or later"
    )]
    #[non_exhaustive]
    DriverTooOld {
        /// The driver's major CUDA version.
        major: u32,
        /// The driver's minor CUDA version.
        minor: u32,
    },

    /// A call into the CUDA driver failed.
    #[error("{call} failed: {message}")]
    #[non_exhaustive]
    Driver {
        /// The driver function.
        call: &'static str,
        /// The driver's name and text for the error.
        message: String,
    },

    /// The CPU executor caught a kernel misbehaving or two streams racing, which is a bug in that kernel or its launch.
    #[error("{message}")]
    #[non_exhaustive]
    KernelFault {
        /// The kernel, block and thread, and what they did.
        message: String,
    },

    /// Another library failed.
    #[error("{op}: {message}")]
    #[non_exhaustive]
    Foreign {
        /// The op that called it.
        op: &'static str,
        /// What it said.
        message: String,
    },
}

impl Error {
    /// An [`Error::InvalidArgument`], for an op of one's own.
    #[cold]
    pub fn invalid(
        op: &'static str,
        operand: &'static str,
        expected: impl Display,
        found: impl Display,
    ) -> Self {
        Self::InvalidArgument { op, operand, expected: expected.to_string(), found: found.to_string() }
    }

    /// An [`Error::Foreign`], for an adapter to another library.
    #[cold]
    pub fn foreign(op: &'static str, message: impl Display) -> Self {
        Self::Foreign { op, message: message.to_string() }
    }
}
