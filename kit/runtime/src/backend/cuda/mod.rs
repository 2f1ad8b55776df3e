//! An NVIDIA GPU as a back end.

mod driver;
mod modules;
mod queue;
#[cfg(test)]
mod tests;

use super::{Backend, Executable, ForeignModule, MappedWords, Owner, Properties, Queue, Step};
use crate::recent::Recent;
use crate::{DeviceMemory, Error, Result, is_switched_on, lock};
use driver::{Driver, Machine};
use modules::Modules;
use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::AtomicI64;
use warpsmith_simt::tma::{TensorLayout, TensorMap};
use warpsmith_simt::{Entry, Geometry};

// The driver's answers. Each key has the GPU's ordinal, and an entry is known by its address.
thread_local! {
    static TENSOR_MAPS: Recent<(TensorLayout, Option<usize>), TensorMap> = const { Recent::new() };
    static RESIDENT_BLOCKS: Recent<(*const Entry, Geometry, Option<usize>), u32> = const { Recent::new() };
}

/// The installed driver's view of this machine, or `None` with no driver.
pub fn machine() -> Result<Option<Machine>> {
    Driver::installed().ok().map(Machine::start).transpose()
}

/// A GPU stays open until the process ends, so its kernels are compiled once.
pub struct Gpu {
    context: driver::Context,
    modules: Modules,
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        if let Some(gpu) = open.iter().find(|gpu| gpu.properties().ordinal == Some(ordinal)) {
            return Ok(gpu);
        }
        let gpu = Box::leak(Box::new(Self::new(
            Driver::installed()?,
            ordinal,
            !is_switched_on("WARPSMITH_NO_OVERLAP"),
        )?));
        open.push(gpu);
        Ok(gpu)
    }

    fn new(driver: &'static Driver, ordinal: usize, may_overlap: bool) -> Result<Self> {
        let machine = Machine::start(driver).map_err(|error| match error {
            Error::Driver { call: "cuInit", .. } => Error::NoGpu { ordinal, reason: error.to_string() },
            other => other,
        })?;
        Ok(Self {
            context: driver::Context::new(&machine, ordinal, may_overlap)?,
            modules: Modules::default(),
        })
    }

    pub fn properties(&self) -> &Properties {
        &self.context.properties
    }

    fn function(&self, entry: &'static Entry) -> Result<driver::Function> {
        self.modules.function(&self.context, entry)
    }

    fn extend(&'static self, chain: &mut driver::Chain, steps: &[Step]) -> Result<()> {
        for step in steps {
            match step {
                // SAFETY: the function is that of the launch's entry.
                Step::Launch(launch) => unsafe { chain.push_kernel(self.function(launch.entry)?, launch)? },
                Step::Beside(steps) => chain.beside(|chain| self.extend(chain, steps))?,
                Step::Join => chain.join(),
                other => {
                    // Its own stream, so that no other thread's call can end up in the capture.
                    let queue = queue::GpuQueue::new(self)?;
                    // SAFETY: a capture runs nothing.
                    chain.push_captured(queue.stream(), || unsafe { other.enqueue(&queue) })?;
                }
            }
        }
        Ok(())
    }
}

impl Backend for &'static Gpu {
    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::GpuQueue::new(self)?))
    }

    unsafe fn foreign_queue(&self, handle: *mut c_void, owner: Owner) -> Result<Box<dyn Queue>> {
        // SAFETY: the caller's promise.
        Ok(Box::new(unsafe { queue::GpuQueue::foreign(self, handle, owner)? }))
    }

    fn memory(&self) -> Result<Option<DeviceMemory>> {
        self.context.memory().map(Some)
    }

    fn load(&self, entry: &'static Entry) -> Result<()> {
        self.function(entry).map(drop)
    }

    fn resident_blocks(&self, entry: &'static Entry, geometry: Geometry) -> Result<u32> {
        let ask = || self.context.resident_blocks(self.function(entry)?, geometry);
        Recent::get(&RESIDENT_BLOCKS, (entry, geometry, self.properties().ordinal), ask)
    }

    fn tensor_map(&self, layout: &TensorLayout) -> Result<TensorMap> {
        Recent::get(&TENSOR_MAPS, (*layout, self.properties().ordinal), || self.context.tensor_map(layout))
    }

    fn mapped_words(&self, count: usize) -> Result<Box<dyn MappedWords>> {
        let memory = driver::Pinned::new(&self.context, count * size_of::<i64>())?;
        // SAFETY: the memory was just allocated, with room for the words.
        unsafe { memory.as_ptr().cast::<i64>().write_bytes(0, count) };
        Ok(Box::new(PinnedWords { memory, count }))
    }

    fn compile_graph(&self, steps: Vec<Step>) -> Result<Box<dyn Executable>> {
        let mut chain = driver::Chain::new(&self.context)?;
        self.extend(&mut chain, &steps)?;
        Ok(Box::new(queue::GpuGraph { graph: chain.instantiate()?, _steps: steps }))
    }

    unsafe fn foreign_module(&self, image: *const c_void) -> Result<Box<dyn ForeignModule>> {
        // SAFETY: the caller's promise.
        Ok(Box::new(unsafe { driver::Module::load(&self.context, image)? }))
    }
}

struct PinnedWords {
    memory: driver::Pinned,
    count: usize,
}

impl MappedWords for PinnedWords {
    fn words(&self) -> &[AtomicI64] {
        // SAFETY: the words are initialised, and pinned memory is page-aligned.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.count) }
    }
}
