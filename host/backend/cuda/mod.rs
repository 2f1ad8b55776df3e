//! An NVIDIA GPU as a back end.

mod driver;
mod modules;
mod queue;

use super::{Backend, Executable, MappedWords, Owner, Properties, Queue, Recorded};
use crate::recent::Recent;
use crate::{Error, Result, lock};
use cust::device::{Device, DeviceAttribute};
use cust::error::CudaResult;
use modules::Modules;
use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::AtomicI64;
use warpsmith_simt::tma::{TensorLayout, TensorMap};
use warpsmith_simt::{Arch, Entry, Geometry};

/// CUDA 12.1, the first to compile PTX 8.1.
const OLDEST_DRIVER: u32 = 12010;

// The driver's answers. Each key has the GPU's ordinal, and an entry is known by its address.
thread_local! {
    static TENSOR_MAPS: Recent<(TensorLayout, Option<usize>), TensorMap> = const { Recent::new() };
    static RESIDENT_BLOCKS: Recent<(*const Entry, Geometry, Option<usize>), u32> = const { Recent::new() };
}

/// A GPU stays open until the process ends, so its kernels are compiled once.
pub struct Gpu {
    pub properties: Properties,
    context: driver::Context,
    modules: Modules,
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        if let Some(gpu) = open.iter().find(|gpu| gpu.properties.ordinal == Some(ordinal)) {
            return Ok(gpu);
        }
        let gpu = Box::leak(Box::new(Self::new(ordinal)?));
        open.push(gpu);
        Ok(gpu)
    }

    fn new(ordinal: usize) -> Result<Self> {
        let version = driver::start().map_err(|error| Error::NoGpu { ordinal, reason: error.to_string() })?;
        check_driver(version)?;
        let count = named("cuDeviceGetCount", Device::num_devices())?;
        if ordinal >= count as usize {
            return Err(Error::NoGpu { ordinal, reason: format!("the driver sees {count}") });
        }
        let device = named("cuDeviceGet", Device::get_device(ordinal as u32))?;
        let attribute = |which| named("cuDeviceGetAttribute", device.get_attribute(which)).map(|n| n as u32);
        let name = named("cuDeviceGetName", device.name())?;
        let major = attribute(DeviceAttribute::ComputeCapabilityMajor)?;
        let properties = Properties {
            arch: arch_of(&name, major, attribute(DeviceAttribute::ComputeCapabilityMinor)?)?,
            name,
            ordinal: Some(ordinal),
            multiprocessors: attribute(DeviceAttribute::MultiprocessorCount)?,
            memory_bytes: named("cuDeviceTotalMem", device.total_memory())?,
        };
        let primary = named("cuDevicePrimaryCtxRetain", cust::context::Context::new(device))?;
        let context = driver::Context::new(primary, version, major >= 9)?;
        Ok(Self { properties, context, modules: Modules::new(driver::shared_memory_limit(device)?) })
    }

    fn function(&self, entry: &'static Entry) -> Result<driver::Function> {
        self.modules.function(&self.context, entry)
    }
}

fn check_driver(version: u32) -> Result<()> {
    if version < OLDEST_DRIVER {
        return Err(Error::DriverTooOld { major: version / 1000, minor: version % 1000 / 10 });
    }
    Ok(())
}

fn arch_of(name: &str, major: u32, minor: u32) -> Result<Arch> {
    match (major, minor) {
        (..=7, _) => Err(Error::GpuTooOld { name: name.to_owned(), major, minor }),
        // Code for sm_90a runs on no later GPU.
        (9, 0) => Ok(Arch::Sm90),
        _ => Ok(Arch::Sm80),
    }
}

/// `cust`'s error as ours. Its `Display` can fail, so this uses `Debug`.
fn named<T>(call: &'static str, result: CudaResult<T>) -> Result<T> {
    result.map_err(|error| Error::Driver { call, message: format!("{error:?}") })
}

impl Backend for &'static Gpu {
    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::GpuQueue::new(self)?))
    }

    unsafe fn foreign_queue(&self, handle: *mut c_void, owner: Owner) -> Result<Box<dyn Queue>> {
        // SAFETY: the caller's promise.
        Ok(Box::new(unsafe { queue::GpuQueue::foreign(self, handle, owner)? }))
    }

    fn load(&self, entry: &'static Entry) -> Result<()> {
        self.function(entry).map(drop)
    }

    fn resident_blocks(&self, entry: &'static Entry, geometry: Geometry) -> Result<u32> {
        let Properties { ordinal, multiprocessors, .. } = self.properties;
        let ask = || self.context.resident_blocks(self.function(entry)?, geometry, multiprocessors);
        Recent::get(&RESIDENT_BLOCKS, (entry, geometry, ordinal), ask)
    }

    fn tensor_map(&self, layout: &TensorLayout) -> Result<TensorMap> {
        Recent::get(&TENSOR_MAPS, (*layout, self.properties.ordinal), || self.context.tensor_map(layout))
    }

    fn mapped_words(&self, count: usize) -> Result<Box<dyn MappedWords>> {
        let memory = driver::Pinned::new(&self.context, count * size_of::<i64>())?;
        // SAFETY: the memory was just allocated, with room for the words.
        unsafe { memory.bound().cast::<i64>().write_bytes(0, count) };
        Ok(Box::new(PinnedWords { memory, count }))
    }

    fn compile_graph(&self, launches: Vec<Recorded>) -> Result<Box<dyn Executable>> {
        let nodes = launches.iter().map(Recorded::launch);
        let nodes = nodes.map(|launch| Ok((self.function(launch.entry)?, launch.geometry, launch.args)));
        let nodes = nodes.collect::<Result<Vec<_>>>()?;
        // SAFETY: a recorded launch holds a copy of its entry's argument struct.
        Ok(Box::new(unsafe { driver::Graph::chain(&self.context, &nodes)? }))
    }
}

struct PinnedWords {
    memory: driver::Pinned,
    count: usize,
}

impl MappedWords for PinnedWords {
    fn words(&self) -> &[AtomicI64] {
        // SAFETY: the words are initialised, and pinned memory is page-aligned.
        unsafe { std::slice::from_raw_parts(self.memory.bound().cast(), self.count) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_driver_is_refused_with_the_version_to_install() {
        let message = check_driver(11080).unwrap_err().to_string();
        assert!(message.contains("CUDA 11.8") && message.contains("install driver 530"), "{message}");
        assert!(check_driver(12000).is_err() && check_driver(12010).is_ok());
    }

    #[test]
    fn only_hopper_gets_hopper_kernels() {
        let message = arch_of("Tesla T4", 7, 5).unwrap_err().to_string();
        assert!(message.contains("Tesla T4 is sm_75") && message.contains("sm_80 or later"), "{message}");
        let archs = [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)]
            .map(|(major, minor)| arch_of("", major, minor).unwrap());
        assert_eq!(archs, [Arch::Sm80, Arch::Sm80, Arch::Sm90, Arch::Sm80, Arch::Sm80]);
    }
}
