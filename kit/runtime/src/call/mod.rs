//! One call of an op: its operands, its scratch memory and its launches.

mod checks;
mod copies;
mod launches;
mod operand;
mod register;
mod submit;

pub use operand::Operand;

use crate::backend::Step;
use crate::backend::cpu::Claim;
use crate::device::Shared;
use crate::graph::Recording;
use crate::memory::{Access, Storage, rounded_size};
use crate::tensor::{Layout, RawView};
use crate::{DType, Element, Result, Stream, Tensor};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use warpsmith_simt::cpu::Region;

/// One call of an op, inside [`Stream::call`].
///
/// The op registers each view, checks shapes and types, and launches. Nothing reaches the device until it has
/// finished, so a call that is refused writes nothing. The same code runs, captures and plans.
pub struct Call<'a> {
    op: &'static str,
    /// Tells this call's operands from those of any other.
    id: u64,
    stream: &'a Stream,
    device: &'static Shared,
    recording: Option<&'a mut Recording>,
    /// The memory to order against other streams, unless the call is being recorded.
    uses: Vec<(Arc<Storage>, Access)>,
    steps: Vec<Step>,
    /// What the CPU executor lets kernels touch, and whose order it checks.
    regions: Vec<Region>,
    claims: Vec<Claim>,
    scratch: Vec<Arc<Storage>>,
    /// That of parts which have ended, for later ones to use again.
    spare: Vec<Arc<Storage>>,
    /// Scratch that stands in for an output, and that output.
    write_backs: Vec<(Operand, Operand)>,
}

impl Stream {
    /// Makes one call of the op called `op`. Its operands are then ordered against other streams and kept alive, and
    /// its launches are enqueued, captured or planned.
    ///
    /// # Errors
    ///
    /// That of `body`. It cannot use this stream itself: make tensors before, and temporaries with [`Call::scratch`].
    pub fn call<R>(&self, op: &'static str, body: impl FnOnce(&mut Call) -> Result<R>) -> Result<R> {
        static CALLS: AtomicU64 = AtomicU64::new(0);
        let mut recording = self.recording(op)?;
        let (id, device, recording) =
            (CALLS.fetch_add(1, Ordering::Relaxed), self.device().shared(), recording.as_mut());
        let (uses, steps, regions, claims, scratch, spare, write_backs) = Default::default();
        let mut call = Call {
            op,
            id,
            stream: self,
            device,
            recording,
            uses,
            steps,
            regions,
            claims,
            scratch,
            spare,
            write_backs,
        };
        let result = body(&mut call)?;
        call.submit()?;
        Ok(result)
    }

    /// As [`Stream::empty`], for the output of `op`, which an error names.
    pub fn allocate<T: Element>(&self, op: &'static str, shape: &[usize]) -> Result<Tensor<T>> {
        let layout = Layout::dense(op, shape)?;
        Ok(Tensor::new(self.call(op, |call| call.storage(T::DTYPE, layout.len()))?, layout))
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.stream.timeline.end_call();
        if let Some(recording) = &mut self.recording {
            let bytes =
                self.scratch.iter().chain(&self.spare).map(|storage| rounded_size(storage.bytes)).sum();
            recording.scratch_bytes = recording.scratch_bytes.max(bytes);
        }
    }
}

impl Call<'_> {
    /// The op's name.
    #[inline]
    pub fn op(&self) -> &'static str {
        self.op
    }

    /// Dense memory with unspecified contents, which lasts until the call's work is done.
    pub fn scratch(&mut self, dtype: DType, shape: &[usize]) -> Result<Operand> {
        let layout = Layout::dense(self.op, shape)?;
        let fits = |spare: &Arc<Storage>| spare.dtype == dtype && spare.bytes == layout.len() * dtype.size();
        let storage = match self.spare.iter().position(fits) {
            Some(index) => self.spare.swap_remove(index),
            None => self.storage(dtype, layout.len())?,
        };
        let operand = self.output("scratch", RawView { storage: &storage, layout, access: Access::Write });
        self.scratch.push(storage);
        operand
    }

    /// Runs a `part` of the op whose own operands and scratch no later launch touches. Later parts then use that scratch
    /// again, and the CPU executor need not search them all at each access.
    pub fn apart<R>(&mut self, part: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        let (regions, scratch, write_backs) =
            (self.regions.len(), self.scratch.len(), self.write_backs.len());
        let result = part(self).and_then(|result| self.write_back(write_backs).map(|()| result));
        self.regions.truncate(regions);
        self.spare.extend(self.scratch.drain(scratch..));
        result
    }

    fn storage(&mut self, dtype: DType, len: usize) -> Result<Arc<Storage>> {
        let bytes = len * dtype.size();
        match self.recording.as_mut().map(|recording| &mut recording.memory) {
            Some(None) => Ok(Arc::new(Storage::without_memory(self.stream.device(), dtype, bytes))),
            Some(Some(graph)) => Storage::new(&graph.pool.0, dtype, bytes)
                .inspect(|new| graph.touch(new, 0..len, Access::Write)),
            None => Storage::new(&self.stream.pool.0, dtype, bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::backend::Step;
    use crate::{Device, Result};

    #[test]
    fn a_launch_is_not_told_of_the_parts_before_it() -> Result<()> {
        let stream = Device::cpu().stream()?;
        let x = stream.zeros::<f32>([3, 2])?;
        let steps = stream.call("op", |call| {
            for _ in 0..100 {
                call.apart(|call| call.input("x", x.t()).and_then(|x| call.dense_copy(&x)))?;
            }
            Ok(std::mem::take(&mut call.steps))
        })?;
        assert_eq!(steps.len(), 100);
        assert!(steps.iter().all(|step| matches!(step, Step::Launch(launch) if launch.regions.len() == 2)));
        Ok(())
    }
}
