//! What a call knows of its device, and how it launches kernels there.

use super::{Call, Operand, Step};
use crate::backend::Launch;
use crate::memory::UNPOOLED;
use crate::ops::copy::fill_bits;
use crate::{DType, Result};
use warpsmith_kernels::kernel::Kernel;
use warpsmith_simt::tma::{TensorLayout, TensorMap};
use warpsmith_simt::{Arch, Capabilities, Geometry};

impl Call<'_> {
    pub fn capabilities(&self) -> Capabilities {
        self.device.properties.capabilities
    }

    pub fn multiprocessors(&self) -> u32 {
        self.device.properties.multiprocessors
    }

    /// How far ahead of its reads a kernel prefetches into L2, in bytes.
    /// Four times as far is slower than not at all, so a GPU with a smaller cache does not, nor one before Hopper.
    pub fn prefetch_bytes(&self) -> usize {
        let bytes = self.multiprocessors() as usize * (32 << 10);
        let has_room = 8 * bytes <= self.device.properties.cache_bytes;
        if has_room && self.capabilities().arch >= Arch::Sm90 { bytes } else { 0 }
    }

    /// How many blocks shaped like `geometry`'s run at once: the size of a persistent grid.
    pub fn resident_blocks<Args>(&self, kernel: &Kernel<Args>, geometry: Geometry) -> Result<u32> {
        let geometry = Geometry { blocks: geometry.cluster, ..geometry };
        Ok(self.device.backend.resident_blocks(kernel.entry, geometry)?.max(geometry.cluster))
    }

    /// [`Self::resident_blocks`], where it decides nothing but the size of the grid. A plan does not report that,
    /// so it need not compile the kernel.
    pub fn persistent_grid<Args>(&self, kernel: &Kernel<Args>, geometry: Geometry) -> Result<u32> {
        match &self.recording {
            Some(recording) if recording.memory.is_none() => Ok(geometry.cluster),
            _ => self.resident_blocks(kernel, geometry),
        }
    }

    /// `count` as the size of a grid.
    pub fn blocks(&self, count: usize) -> Result<u32> {
        let blocks = i32::try_from(count)
            .map_err(|_| self.invalid("shape", "work for fewer than 2^31 blocks", count))?;
        Ok(blocks as u32)
    }

    pub fn tensor_map(&self, layout: &TensorLayout) -> Result<TensorMap> {
        self.device.backend.tensor_map(layout)
    }

    /// In a run that is set up for compute-sanitizer, fills `output` with NaN. Its initcheck does not see TMA's
    /// stores, and takes a `cp.async` of part of a pack for a read of all of it.
    pub fn prefill_for_initcheck(&mut self, output: &Operand) -> Result<()> {
        let is_plan = self.recording.as_ref().is_some_and(|recording| recording.memory.is_none());
        if *UNPOOLED && !is_plan { fill_bits(self, u64::MAX, output) } else { Ok(()) }
    }

    /// Has `kernel` enqueued as the call ends, unless its grid is empty.
    ///
    /// # Safety
    ///
    /// With these arguments and this geometry, the kernel touches only this call's operands, writes only its
    /// outputs and scratch, and has no race.
    pub unsafe fn launch<Args>(
        &mut self,
        kernel: Kernel<Args>,
        geometry: Geometry,
        args: &Args,
    ) -> Result<()> {
        if geometry.blocks == 0 {
            return Ok(());
        }
        self.steps.push(Step::Launch(Launch::new(kernel.entry, geometry, args, self.regions.clone())));
        if let Some(recording) = &mut self.recording {
            recording.accumulator = DType::accumulator_of(kernel.element).or(recording.accumulator);
        }
        Ok(())
    }
}
