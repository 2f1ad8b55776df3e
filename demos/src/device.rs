//! The option `--device`.

use crate::note;
use anyhow::{Context, Result, bail};
use warpsmith::{Device, Error};

/// Where a program runs its kernels.
#[derive(clap::Args)]
pub struct DeviceOption {
    /// cpu, cuda or cuda:N; add -sm80 to keep to the portable kernels [default: the GPU if there is one]
    #[arg(long)]
    device: Option<String>,
}

impl DeviceOption {
    /// The device that was named. Otherwise the first GPU or, if there is none, the CPU executor.
    pub fn open(&self) -> Result<Device> {
        let Some(name) = &self.device else { return Device::cuda(0).or_else(fall_back) };
        let portable = name.strip_suffix("-sm80");
        let place = portable.unwrap_or(name);
        let device = match (place, place.strip_prefix("cuda:").map(str::parse)) {
            ("cpu", _) => Device::cpu(),
            ("cuda", _) => Device::cuda(0)?,
            (_, Some(Ok(ordinal))) => Device::cuda(ordinal)?,
            _ => bail!("unknown device `{name}`: expected cpu, cpu-sm80, cuda, cuda:N or cuda-sm80"),
        };
        Ok(if portable.is_some() { device.portable() } else { device })
    }
}

/// A GPU that is there but does not open is for the user to mend, so it is not hidden behind the slow executor.
fn fall_back(error: Error) -> Result<Device> {
    // The library's own messages end by advising the CPU executor, which is already being done.
    let reason = match error {
        Error::CudaNotBuilt => "no GPU, since this build lacks the cargo feature `cuda`".into(),
        Error::NoGpu { reason, .. } => format!("no GPU ({reason})"),
        other => return Err(other).context("cannot use the GPU (--device cpu runs without it)"),
    };
    note(format!("Using the CPU executor: {reason}."));
    Ok(Device::cpu())
}
