//! One call into warpsmith, during which it borrows candle's memory and stream.

#[cfg(feature = "cuda")]
use super::cuda;
use super::error::unsupported;
use super::output::Memory;
use super::{Element, Fallible, Output, invalid};
use candle_core::{
    CpuStorage, Device, Error, Layout, Result, Storage, StorageRef, Tensor, TensorId, WithDType,
};
use std::cell::RefCell;
use std::collections::HashMap;
use std::marker::PhantomData;
use std::rc::Rc;
use warpsmith::{MAX_RANK, Stream, View};

/// Lends inputs for `'i` and outputs for `'o`. What it wraps must be dropped before it is.
pub struct Call<'i, 'o> {
    op: &'static str,
    pub stream: &'i Stream,
    inputs: &'i HashMap<TensorId, StorageRef<'i>>,
    /// Those that have not been lent yet.
    variables: RefCell<HashMap<TensorId, &'i mut Storage>>,
    /// Present on a GPU.
    #[cfg(feature = "cuda")]
    uses: Option<cuda::Uses<'i, 'o>>,
    outputs: PhantomData<fn(&'o ()) -> &'o ()>,
}

/// Runs `body` on the device of the `inputs`, which are all the tensors that it reads. There is at least one.
pub fn call<'o>(
    op: &'static str,
    inputs: &[&Tensor],
    body: impl FnOnce(&Call<'_, 'o>) -> Fallible<()>,
) -> Result<()> {
    call_updating(op, inputs, &[], body)
}

/// The same, where it also writes `variables`. No two of those share their storage.
pub fn call_updating<'o>(
    op: &'static str,
    inputs: &[&Tensor],
    variables: &[&Tensor],
    body: impl FnOnce(&Call<'_, 'o>) -> Fallible<()>,
) -> Result<()> {
    let device = inputs[0].device();
    if let Some(other) = inputs.iter().chain(variables).find(|input| !input.device().same_device(device)) {
        let (lhs, rhs) = (device.location(), other.device().location());
        return Err(Error::DeviceMismatchBinaryOp { lhs, rhs, op }.bt());
    }
    let stream = stream_of(op, device).map_err(|failure| failure.0)?;
    #[cfg(feature = "cuda")]
    let theirs = if let Device::Cuda(device) = device { Some(device.cuda_stream()) } else { None };
    // Inputs may share their storage, and a second plain lock would wait for ever behind another thread's `Var::set`.
    // So each lock is found while none is held, and then taken recursively.
    let [to_read, to_write] = [inputs, variables]
        .map(|all| Vec::from_iter(all.iter().map(|it| StorageRef::rwlock(&it.storage_and_layout().0))));
    if to_write.iter().any(|&written| to_read.iter().any(|&read| std::ptr::eq(read, written))) {
        return Err(invalid(
            op,
            "inputs",
            "tensors with storage of their own",
            "one that lies in a variable",
        ));
    }
    let reading =
        inputs.iter().zip(to_read).map(|(input, lock)| (input.id(), lock.read_recursive())).collect();
    // All or none, since another thread may hold one while it waits for the next.
    let mut writing: Vec<_> = loop {
        match to_write.iter().map(|lock| lock.try_write()).collect() {
            Some(all) => break all,
            None => std::thread::yield_now(),
        }
    };
    let call = Call {
        op,
        stream: &stream,
        inputs: &reading,
        variables: RefCell::new(
            variables.iter().zip(&mut writing).map(|(it, guard)| (it.id(), &mut **guard)).collect(),
        ),
        #[cfg(feature = "cuda")]
        uses: theirs.as_deref().map(cuda::Uses::on),
        outputs: PhantomData,
    };
    body(&call).map_err(|failure| failure.0)
}

fn stream_of(op: &str, device: &Device) -> Fallible<Rc<Stream>> {
    match device {
        // Not kept: while a rayon worker waits for the executor, it may take up a job that calls here again.
        Device::Cpu => Ok(Rc::new(warpsmith::Device::cpu().stream()?)),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::stream_of(op, device),
        other => Err(unsupported(op, other).into()),
    }
}

impl<'i, 'o> Call<'i, 'o> {
    /// One of the call's inputs, as it lies.
    pub fn input<'t, T: Element>(&self, name: &str, tensor: &'t Tensor) -> Fallible<Input<'t, T>> {
        if tensor.rank() > MAX_RANK {
            return Err(invalid(self.op, name, format!("at most {MAX_RANK} axes"), tensor.rank()).into());
        }
        Ok(Input { storage: self.wrap_storage(name, tensor)?, layout: tensor.layout() })
    }

    /// An input that an earlier call wrote, and which therefore is the whole of its storage.
    pub fn saved<T: Element>(&self, name: &str, tensor: &Tensor) -> Fallible<warpsmith::Tensor<T>> {
        Ok(self.wrap_storage(name, tensor)?.into_shape(tensor.dims())?)
    }

    /// `output`, to write.
    pub fn output<T: Element>(&self, output: &'o mut Output<T>) -> Fallible<warpsmith::Tensor<T>> {
        let pointer = match &mut output.memory {
            Memory::Cpu(elements) => elements.as_mut_ptr(),
            #[cfg(feature = "cuda")]
            Memory::Cuda(buffer) => self.uses().write(buffer),
        };
        // SAFETY: the memory has the shape's elements, and is borrowed alone for longer than the call lasts. On a GPU,
        // candle frees it in the order of this stream.
        Ok(unsafe { self.stream.wrap_memory(pointer, output.shape.dims(), ())? })
    }

    /// One of the call's variables, which is contiguous, to read and write.
    pub fn variable<T: Element>(&self, name: &str, tensor: &Tensor) -> Fallible<warpsmith::Tensor<T>> {
        if tensor.dtype() != <T as WithDType>::DTYPE || !tensor.is_contiguous() {
            return Err(invalid(self.op, name, "contiguous floats", format!("{:?}", tensor.layout())).into());
        }
        let start: *mut T =
            match self.variables.borrow_mut().remove(&tensor.id()).expect("an op lends each variable once") {
                Storage::Cpu(CpuStorage::F16(all)) => all.as_mut_ptr().cast(),
                Storage::Cpu(CpuStorage::BF16(all)) => all.as_mut_ptr().cast(),
                Storage::Cpu(CpuStorage::F32(all)) => all.as_mut_ptr().cast(),
                Storage::Cpu(CpuStorage::F64(all)) => all.as_mut_ptr().cast(),
                #[cfg(feature = "cuda")]
                Storage::Cuda(storage) => self.uses().update(storage)?,
                _ => return Err(unsupported(self.op, tensor.device()).into()),
            };
        // SAFETY: these are the tensor's elements, of type `T`, which their lock keeps alive and to this call. On a GPU, candle
        // uses and frees them in the order of this stream.
        Ok(unsafe {
            self.stream.wrap_memory(start.wrapping_add(tensor.layout().start_offset()), tensor.dims(), ())?
        })
    }

    pub fn optional_output<T: Element>(
        &self,
        output: &'o mut Option<Output<T>>,
    ) -> Fallible<Option<warpsmith::Tensor<T>>> {
        output.as_mut().map(|output| self.output(output)).transpose()
    }

    #[cfg(feature = "cuda")]
    fn uses(&self) -> &cuda::Uses<'i, 'o> {
        self.uses.as_ref().expect("CUDA memory is on a GPU")
    }

    fn wrap_storage<T: Element>(&self, name: &str, tensor: &Tensor) -> Fallible<warpsmith::Tensor<T>> {
        let dtype = <T as WithDType>::DTYPE;
        if tensor.dtype() != dtype {
            return Err(invalid(self.op, name, dtype.as_str(), tensor.dtype().as_str()).into());
        }
        let (pointer, len) =
            match &**self.inputs.get(&tensor.id()).expect("an op lists every tensor that it reads") {
                Storage::Cpu(storage) => {
                    T::cpu_storage_as_slice(storage).map(|all| (all.as_ptr(), all.len()))?
                }
                #[cfg(feature = "cuda")]
                Storage::Cuda(storage) => self.uses().read(storage)?,
                _ => return Err(unsupported(self.op, tensor.device()).into()),
            };
        // SAFETY: these are the storage's elements, which its lock keeps alive and unwritten for the call. On a GPU,
        // candle writes and frees them in the order of this stream. They are never an output, so inputs may share them.
        Ok(unsafe { self.stream.wrap_memory(pointer.cast_mut(), [len], ())? })
    }
}

/// A tensor's whole storage, and where its elements lie in it.
pub struct Input<'t, T> {
    storage: warpsmith::Tensor<T>,
    layout: &'t Layout,
}

impl<T: Element> Input<'_, T> {
    pub fn view(&self) -> warpsmith::Result<View<'_, T>> {
        // candle lets an empty tensor start past the end of its storage.
        let offset = if self.layout.dims().contains(&0) { 0 } else { self.layout.start_offset() };
        self.storage.strided(self.layout.dims(), self.layout.stride(), offset)
    }
}
