//! The options `--device` and `--dtype`.

use crate::note;
use anyhow::{Result, bail};
use warpsmith::Device;

/// The type of a model's weights and activations.
#[derive(Clone, Copy, clap::ValueEnum)]
#[allow(missing_docs, reason = "clap would print each as help")]
pub enum Precision {
    F32,
    F16,
    Bf16,
}

/// Where a program runs its kernels.
#[derive(clap::Args)]
pub struct DeviceOption {
    /// cpu, cuda or cuda:N; add -sm80 to keep to the portable kernels [default: the GPU if there is one]
    #[arg(long)]
    device: Option<String>,
}

impl DeviceOption {
    /// The device that was named. Otherwise the first GPU or, after saying why, the CPU executor.
    pub fn open(&self) -> Result<Device> {
        self.open_preferring(0)
    }

    /// The same, where the GPU is that with this `ordinal` unless the name has one.
    pub fn open_preferring(&self, ordinal: usize) -> Result<Device> {
        let Some(name) = &self.device else {
            return Ok(Device::cuda(ordinal).unwrap_or_else(|error| {
                note(format!("Using the CPU executor: {}.", why_no_gpu(&error)));
                Device::cpu()
            }));
        };
        let portable = name.strip_suffix("-sm80");
        let place = portable.unwrap_or(name);
        let device = match (place, place.strip_prefix("cuda:").map(str::parse)) {
            ("cpu", _) => Device::cpu(),
            ("cuda", _) => Device::cuda(ordinal)?,
            (_, Some(Ok(ordinal))) => Device::cuda(ordinal)?,
            _ => bail!("unknown device `{name}`: expected cpu, cpu-sm80, cuda, cuda:N or cuda-sm80"),
        };
        Ok(if portable.is_some() { device.portable() } else { device })
    }
}

/// The library's own messages end by advising the CPU executor, which is already being done.
fn why_no_gpu(error: &warpsmith::Error) -> String {
    match error {
        warpsmith::Error::CudaNotBuilt => {
            "no GPU, since this build lacks the cargo feature `cuda` or `cuda-dynamic`".into()
        }
        warpsmith::Error::NoDriver { reason, .. } => format!("no NVIDIA driver ({reason})"),
        warpsmith::Error::NoGpu { reason, .. } => format!("no GPU ({reason})"),
        other => other.to_string(),
    }
}
