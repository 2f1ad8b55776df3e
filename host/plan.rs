//! Asking what some calls would do, without running them.

use crate::{DType, Device, Result, Stream};
use warpsmith_simt::Entry;

/// What some calls would run. See [`Stream::plan`].
#[derive(Clone, Debug)]
pub struct Plan {
    device: Device,
    entries: Vec<&'static Entry>,
    scratch_bytes: usize,
    accumulator: Option<DType>,
}

impl Stream {
    /// Validates the ops that `calls` makes on this stream and says what they would run. Nothing is
    /// written and no memory is taken: tensors that `calls` creates have a shape but no contents.
    ///
    /// ```
    /// # use warpsmith::*;
    /// let stream = Device::cpu().stream()?;
    /// let plan = stream.plan(|| {
    ///     let x = stream.zeros::<bf16>([1 << 20, 4096])?;
    ///     RmsNorm::new(1e-6).forward(&stream, &x)
    /// })?;
    /// assert_eq!(plan.kernels().last(), Some("norm_bf16_packed"));
    /// assert_eq!((plan.scratch_bytes(), plan.accumulator()), (0, Some(DType::F32)));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn plan<R>(&self, calls: impl FnOnce() -> Result<R>) -> Result<Plan> {
        let (recording, _) = self.record_calls("plan", None, calls)?;
        Ok(Plan {
            device: self.device().clone(),
            entries: recording.launches.iter().map(|launch| launch.entry).collect(),
            scratch_bytes: recording.scratch_bytes,
            accumulator: recording.accumulator,
        })
    }
}

impl Plan {
    /// The kernel of each launch, in order. Names are for people and profilers, and change between releases.
    pub fn kernels(&self) -> impl Iterator<Item = &'static str> + '_ {
        self.entries.iter().map(|entry| entry.name)
    }

    /// The most scratch memory that any one of the calls takes from the stream's pool.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    /// The type that the last call on floats computes in, if there is one.
    pub fn accumulator(&self) -> Option<DType> {
        self.accumulator
    }

    /// Whether the same inputs give the same bits in every run on this device: whether each of its kernels does.
    pub fn is_bit_stable(&self) -> bool {
        self.entries.iter().all(|entry| entry.bounds.is_bit_stable)
    }

    /// Compiles the plan's kernels now, rather than at their first use.
    pub fn preload(&self) -> Result<()> {
        let mut entries = self.entries.clone();
        entries.sort_unstable_by_key(|entry| entry.name);
        entries.dedup_by_key(|entry| entry.name);
        self.device.load(&entries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use warpsmith_simt::{Arch, Bounds, entry};

    #[test]
    fn one_kernel_whose_bits_vary_makes_a_plan_unstable() -> Result<()> {
        const VARYING: Bounds = Bounds { is_bit_stable: false, ..Bounds::new(Arch::Sm80, 32, 1) };
        static ENTRY: Entry = entry!("varying", (), VARYING, |()| ());
        let stream = Device::cpu().stream()?;
        let mut plan = stream.plan(|| stream.zeros::<f32>([4]))?;
        assert!(plan.is_bit_stable());
        plan.entries.push(&ENTRY);
        assert!(!plan.is_bit_stable());
        Ok(())
    }
}
