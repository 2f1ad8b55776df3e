//! One call of an op: its operands, its scratch memory and its launches.
//!
//! An op registers each view with the [`Call`], which checks its device.
//! It then checks shapes, picks a kernel and launches it. The same code runs, captures and plans.
//!
//! Nothing reaches the device until the op has finished. Then its kernels are compiled, and only then are its operands
//! ordered and its launches enqueued, together.

mod checks;
mod launches;
mod operand;
mod submit;

pub use operand::Operand;

use crate::backend::cpu::Claim;
use crate::device::Shared;
use crate::graph::Recording;
use crate::memory::{Access, Storage, rounded_size};
use crate::tensor::{Layout, RawGradient, RawView};
use crate::{DType, Element, Result, Stream, Tensor};
use std::sync::Arc;
use submit::Step;
use warpsmith_simt::Global;
use warpsmith_simt::cpu::Region;

pub struct Call<'a> {
    pub op: &'static str,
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
    /// Scratch that stands in for an output, and that output.
    write_backs: Vec<(Operand, Operand)>,
}

impl Stream {
    pub(crate) fn call<R>(&self, op: &'static str, body: impl FnOnce(&mut Call) -> Result<R>) -> Result<R> {
        let mut recording = self.recording.borrow_mut();
        let (device, recording) = (self.device().shared(), recording.as_mut());
        let (uses, steps, regions, claims, scratch, write_backs) = Default::default();
        let mut call =
            Call { op, stream: self, device, recording, uses, steps, regions, claims, scratch, write_backs };
        let result = body(&mut call)?;
        call.write_back()?;
        call.submit()?;
        Ok(result)
    }

    /// A tensor with unspecified contents, for an op to fill.
    pub(crate) fn allocate<T: Element>(&self, op: &'static str, shape: &[usize]) -> Result<Tensor<T>> {
        let layout = Layout::dense(op, shape)?;
        Ok(Tensor::new(self.call(op, |call| call.storage(T::DTYPE, layout.len()))?, layout))
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.stream.timeline.end_call();
        if let Some(recording) = &mut self.recording {
            let bytes = self.scratch.iter().map(|storage| rounded_size(storage.bytes)).sum();
            recording.scratch_bytes = recording.scratch_bytes.max(bytes);
        }
    }
}

impl Call<'_> {
    #[inline]
    pub fn input(&mut self, name: &'static str, view: RawView) -> Result<Operand> {
        self.register(name, &view, Access::Read)
    }

    #[inline]
    pub fn output(&mut self, name: &'static str, view: RawView) -> Result<Operand> {
        self.register(name, &view, Access::Write)
    }

    #[inline]
    pub fn gradient(&mut self, name: &'static str, gradient: RawGradient) -> Result<Operand> {
        Ok(Operand { accumulate: gradient.accumulate, ..self.output(name, gradient.view)? })
    }

    /// An [`Input`](crate::Input): `view`, or in place the `output`.
    #[inline]
    pub fn input_or(
        &mut self,
        name: &'static str,
        view: Option<RawView>,
        output: &Operand,
    ) -> Result<Operand> {
        view.map_or(Ok(Operand { name, accumulate: false, ..*output }), |view| self.input(name, view))
    }

    /// As [`Call::input_or`], where the output, called `output_name`, may be absent.
    pub fn input_or_optional(
        &mut self,
        name: &'static str,
        view: Option<RawView>,
        output_name: &str,
        output: Option<&Operand>,
    ) -> Result<Operand> {
        match (view, output) {
            (Some(view), _) => self.input(name, view),
            (None, Some(output)) => self.input_or(name, None, output),
            (None, None) => {
                Err(self.invalid(name, format!("a view, since there is no `{output_name}`"), "`InPlace`"))
            }
        }
    }

    #[inline]
    pub fn optional_input(&mut self, name: &'static str, view: Option<RawView>) -> Result<Option<Operand>> {
        view.map(|view| self.input(name, view)).transpose()
    }

    #[inline]
    pub fn optional_output(&mut self, name: &'static str, view: Option<RawView>) -> Result<Option<Operand>> {
        view.map(|view| self.output(name, view)).transpose()
    }

    #[inline]
    pub fn optional_gradient(
        &mut self,
        name: &'static str,
        gradient: Option<RawGradient>,
    ) -> Result<Option<Operand>> {
        gradient.map(|gradient| self.gradient(name, gradient)).transpose()
    }

    /// Dense memory with unspecified contents, which lasts until the call ends.
    pub fn scratch(&mut self, dtype: DType, shape: &[usize]) -> Result<Operand> {
        let layout = Layout::dense(self.op, shape)?;
        let storage = self.storage(dtype, layout.len())?;
        let operand = self.output("scratch", RawView { storage: &storage, layout });
        self.scratch.push(storage);
        operand
    }

    /// A dense copy of `input` in scratch, for a layout that no kernel reads.
    pub fn dense_copy(&mut self, input: &Operand) -> Result<Operand> {
        let dense = Operand { name: input.name, ..self.scratch(input.dtype, &input.shape())? };
        crate::ops::copy::run(self, input, &dense)?;
        Ok(dense)
    }

    /// Dense scratch that is copied to `output` as the call ends, for a layout that no kernel writes. It
    /// starts with the output's contents if they are accumulated into, or if `keep` asks for them.
    pub fn staged(&mut self, output: &Operand, keep: bool) -> Result<Operand> {
        let dense = match keep || output.accumulate {
            true => self.dense_copy(output)?,
            false => self.scratch(output.dtype, &output.shape())?,
        };
        self.write_backs.push((dense, Operand { accumulate: false, ..*output }));
        Ok(Operand { name: output.name, accumulate: output.accumulate, ..dense })
    }

    /// Runs a `part` of the op whose own operands and scratch no later launch touches. An op of many such parts would
    /// otherwise have the CPU executor search them all at each access.
    pub fn apart<R>(&mut self, part: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        let (shared, result) = (self.regions.len(), part(self));
        self.regions.truncate(shared);
        result
    }

    /// Where this op's kernels report an id of `operand` out of range, as the id and then the limit, which is not 0.
    pub fn id_mailbox(&mut self, operand: &'static str) -> Result<Global<[i64; 2]>> {
        let mailbox = match self.recording.as_ref().map(|recording| &recording.memory) {
            Some(None) => return Ok(Global::NULL),
            Some(Some(graph)) => &graph.mailbox,
            None => &self.stream.mailbox,
        };
        let address = mailbox.slot(self.op, operand)?.as_ptr().expose_provenance() as u64;
        self.allow(address, size_of::<[i64; 2]>(), Access::Write);
        Ok(Global::at(address))
    }

    fn register(&mut self, name: &'static str, view: &RawView, access: Access) -> Result<Operand> {
        let storage = view.storage;
        self.stream.expect_device(self.op, name, &storage.device)?;
        match self.recording.as_mut().map(|recording| &mut recording.memory) {
            Some(None) => {}
            _ if storage.is_only_planned() => {
                return Err(self.invalid(name, "a tensor with contents", "one made inside `Stream::plan`"));
            }
            Some(Some(graph)) => graph.touch(storage, view.layout.reach(), access),
            None => self.uses.push((storage.clone(), access)),
        }
        let (base, dtype, layout) = (storage.address, storage.dtype, view.layout);
        let operand = Operand { name, base, storage_bytes: storage.bytes, dtype, layout, accumulate: false };
        if self.device.properties.ordinal.is_none() {
            self.allow(operand.address(), layout.span() * dtype.size(), access);
            self.claims.extend(storage.claim(layout.first_run(), access));
        }
        Ok(operand)
    }

    fn allow(&mut self, start: u64, len: usize, access: Access) {
        self.regions.push(Region { start, len, writable: access == Access::Write });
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

    fn write_back(&mut self) -> Result<()> {
        while let Some((dense, output)) = self.write_backs.pop() {
            crate::ops::copy::run(self, &dense, &output)?;
        }
        Ok(())
    }
}
