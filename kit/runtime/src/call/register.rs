//! How views become a call's operands.

use super::{Call, Operand};
use crate::Result;
use crate::memory::Access;
use crate::tensor::{RawGradient, RawView};
use warpsmith_simt::Global;
use warpsmith_simt::cpu::Region;

impl Call<'_> {
    /// Registers a tensor or a view to read, which errors call `name`.
    #[inline]
    pub fn input<'v>(&mut self, name: &'static str, view: impl Into<RawView<'v>>) -> Result<Operand> {
        self.register(name, &view.into(), Access::Read)
    }

    /// Registers `&mut Tensor` or a [`ViewMut`](crate::ViewMut), to read and write.
    #[inline]
    pub fn output<'v>(&mut self, name: &'static str, view: impl Into<RawView<'v>>) -> Result<Operand> {
        self.register(name, &view.into(), Access::Write)
    }

    /// Registers an output that may be [accumulated](Operand::accumulate) into.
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

    /// [`Call::input`], if there is one.
    #[inline]
    pub fn optional_input(&mut self, name: &'static str, view: Option<RawView>) -> Result<Option<Operand>> {
        view.map(|view| self.input(name, view)).transpose()
    }

    /// [`Call::output`], if there is one.
    #[inline]
    pub fn optional_output(&mut self, name: &'static str, view: Option<RawView>) -> Result<Option<Operand>> {
        view.map(|view| self.output(name, view)).transpose()
    }

    /// [`Call::gradient`], if there is one.
    #[inline]
    pub fn optional_gradient(
        &mut self,
        name: &'static str,
        gradient: Option<RawGradient>,
    ) -> Result<Option<Operand>> {
        gradient.map(|gradient| self.gradient(name, gradient)).transpose()
    }

    /// Where this op's kernels report an id of `operand` out of range, as the id and then the limit, which is not 0.
    pub(crate) fn id_mailbox(&mut self, operand: &'static str) -> Result<Global<[i64; 2]>> {
        let mailbox = match self.recording.as_ref().map(|recording| &recording.memory) {
            Some(None) => return Ok(Global::NULL),
            Some(Some(graph)) => &graph.mailbox,
            None => &self.stream.mailbox,
        };
        let address = mailbox.slot(self.op, operand)?;
        // No kernel reads it, and any report may be the one that stays.
        self.regions.push(Region {
            start: address,
            len: size_of::<[i64; 2]>(),
            writable: true,
            is_ready: true,
        });
        // SAFETY: only an unsafe launch can take it to a kernel.
        Ok(unsafe { Global::at(address) })
    }

    fn register(&mut self, name: &'static str, view: &RawView, access: Access) -> Result<Operand> {
        let storage = view.storage;
        self.expect_device(name, &storage.device)?;
        if access > view.access {
            return Err(self.invalid(name, "`&mut Tensor` or a `ViewMut`", "a view to read"));
        }
        let mut is_ready = false;
        match self.recording.as_mut().map(|recording| &mut recording.memory) {
            Some(None) => {}
            _ if storage.is_only_planned() => {
                return Err(self.invalid(name, "a tensor with contents", "one made inside `Stream::plan`"));
            }
            Some(Some(graph)) => {
                is_ready = access == Access::Read && !graph.writes(storage, view.layout.reach());
                graph.touch(storage, view.layout.reach(), access);
            }
            None => self.uses.push((storage.clone(), access)),
        }
        let operand = Operand {
            name,
            dtype: storage.dtype,
            layout: view.layout,
            accumulate: false,
            base: storage.address,
            storage_bytes: storage.bytes,
            call: self.id,
            access,
            is_ready,
        };
        if self.device.properties.ordinal.is_none() {
            let (start, len) = (operand.address(), view.layout.span() * storage.dtype.size());
            self.regions.push(Region { start, len, writable: access == Access::Write, is_ready });
            self.claims.extend(storage.claim(view.layout.first_run(), access));
        }
        Ok(operand)
    }
}
