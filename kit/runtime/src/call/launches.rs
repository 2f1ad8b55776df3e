//! What a call knows of its device, and how it launches kernels there.

use super::Call;
use crate::backend::{ArgumentBytes, Launch, Step};
use crate::{DType, Result};
use warpsmith_blocks::kernel::Kernel;
use warpsmith_simt::tma::{TensorLayout, TensorMap};
use warpsmith_simt::{Arch, Bounds, Capabilities, Geometry};

impl Call<'_> {
    /// What the device can run.
    #[inline]
    pub fn capabilities(&self) -> Capabilities {
        self.device.properties.capabilities
    }

    /// The device's SMs.
    #[inline]
    pub fn multiprocessors(&self) -> u32 {
        self.device.properties.multiprocessors
    }

    /// The shared memory that a multiprocessor has for all its blocks, each of which takes 1 KiB more than it asks for.
    #[inline]
    pub fn multiprocessor_shared_bytes(&self) -> u32 {
        self.device.properties.multiprocessor_shared_bytes
    }

    /// How many blocks with so many `bytes` of shared memory a multiprocessor has that memory for.
    pub fn resident_by_shared_bytes(&self, bytes: u32) -> u32 {
        let fits = bytes <= self.capabilities().shared_bytes;
        if fits { self.multiprocessor_shared_bytes() / (bytes + (1 << 10)) } else { 0 }
    }

    /// How far ahead of its reads a kernel prefetches into L2, in bytes.
    /// Four times as far is slower than not at all, so a GPU with a smaller cache does not, nor one before Hopper.
    pub fn prefetch_bytes(&self) -> usize {
        let bytes = self.multiprocessors() as usize * (32 << 10);
        let has_room = 8 * bytes <= self.device.properties.cache_bytes;
        if has_room && self.capabilities().arch >= Arch::Sm90 { bytes } else { 0 }
    }

    /// Whether so many `bytes` of inputs are sure to have left L2 when the call is next made: if they overflow it, or if
    /// the graph so far does.
    pub fn outruns_cache(&self, bytes: usize) -> bool {
        let graph = self.recording.as_ref().and_then(|recording| recording.memory.as_ref());
        bytes.max(graph.map_or(0, |graph| graph.outside_bytes)) > self.device.properties.cache_bytes
    }

    /// How many blocks shaped like `geometry`'s run at once: the size of a persistent grid.
    pub fn resident_blocks<Args>(&self, kernel: &Kernel<Args>, geometry: Geometry) -> Result<u32> {
        let geometry = geometry.with_grid(geometry.cluster);
        self.expect_geometry(geometry, kernel.entry().bounds)?;
        Ok(self.device.backend.resident_blocks(kernel.entry(), geometry)?.max(geometry.cluster))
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
    #[inline]
    pub fn blocks(&self, count: usize) -> Result<u32> {
        let blocks = i32::try_from(count)
            .map_err(|_| self.invalid("shape", "work for fewer than 2^31 blocks", count))?;
        Ok(blocks as u32)
    }

    /// `layout`, encoded for TMA.
    pub fn tensor_map(&self, layout: &TensorLayout) -> Result<TensorMap> {
        self.device.backend.tensor_map(layout)
    }

    /// Has `kernel` enqueued as the call ends, unless its grid is empty.
    ///
    /// # Errors
    ///
    /// If the kernel's bounds or the device do not allow `geometry`.
    ///
    /// # Safety
    ///
    /// With these arguments and this geometry, the kernel touches only this call's operands, writes only its
    /// outputs and scratch, and has no race. Before its wait for the previous kernel it reads only those that are
    /// [ready](super::Operand::is_ready).
    pub unsafe fn launch<Args>(
        &mut self,
        kernel: Kernel<Args>,
        geometry: Geometry,
        args: &Args,
    ) -> Result<()> {
        const { assert!(!std::mem::needs_drop::<Args>(), "a kernel's arguments are plain data") };
        if geometry.grid.count() == 0 {
            return Ok(());
        }
        let (entry, args, regions) = (kernel.entry(), ArgumentBytes::new(args), self.regions.clone());
        self.expect_geometry(geometry, entry.bounds)?;
        self.steps.push(Step::Launch(Launch { entry, geometry, args, regions }));
        if let Some(recording) = &mut self.recording {
            recording.accumulator =
                kernel.element().and_then(DType::accumulator_of).or(recording.accumulator);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn expect_geometry(&self, geometry: Geometry, bounds: Bounds) -> Result<()> {
        let checked = geometry.check(bounds, self.capabilities());
        checked.map_err(|refusal| self.invalid(refusal.part, refusal.expected, refusal.found))
    }
}
