//! The CPU executor as a back end. Work runs as it is enqueued, and `order` checks that a GPU could not have run it
//! in another order.

mod order;

pub use order::{Claim, History};

use super::{
    Backend, Executable, ForeignModule, Launch, MappedWords, Marker, Owner, Properties, Queue, Step, downcast,
};
use crate::{DeviceMemory, Error, Result};
use order::{Clock, Order};
use std::alloc::{self, Layout};
use std::ffi::c_void;
use std::sync::atomic::AtomicI64;
use std::time::{Duration, Instant};
use warpsmith_simt::tma::{TensorLayout, TensorMap};
use warpsmith_simt::{Capabilities, Entry, Geometry};

/// Few, so that small problems send a persistent kernel round its loop.
const MULTIPROCESSORS: u32 = 4;
const ALIGNMENT: usize = 256;

#[derive(Clone, Copy)]
pub struct Executor(pub Capabilities);

impl Executor {
    pub fn properties(self) -> Properties {
        let name = "CPU executor".to_owned();
        Properties {
            name,
            ordinal: None,
            capabilities: self.0,
            multiprocessors: MULTIPROCESSORS,
            multiprocessor_shared_bytes: self.0.shared_bytes + (1 << 10),
            cache_bytes: 50 << 20,
            memory_bytes: 1 << 40,
        }
    }
}

impl Backend for Executor {
    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(Immediate { device: self.0, order: Order::default(), _owner: None }))
    }

    unsafe fn foreign_queue(&self, handle: *mut c_void, owner: Owner) -> Result<Box<dyn Queue>> {
        if !handle.is_null() {
            return Err(Error::invalid(
                "wrap_stream",
                "handle",
                "null, on the CPU executor",
                format!("{handle:p}"),
            ));
        }
        Ok(Box::new(Immediate { device: self.0, order: Order::default(), _owner: Some(owner) }))
    }

    fn memory(&self) -> Result<Option<DeviceMemory>> {
        Ok(None)
    }

    fn load(&self, _: &'static Entry) -> Result<()> {
        Ok(())
    }

    fn resident_blocks(&self, _: &'static Entry, geometry: Geometry) -> Result<u32> {
        Ok(MULTIPROCESSORS.next_multiple_of(geometry.cluster))
    }

    fn tensor_map(&self, layout: &TensorLayout) -> Result<TensorMap> {
        Ok(TensorMap::modelled(layout))
    }

    fn mapped_words(&self, count: usize) -> Result<Box<dyn MappedWords>> {
        let mut pairs = Vec::new();
        pairs
            .try_reserve_exact(count.div_ceil(2))
            .map_err(|_| Error::OutOfMemory { bytes: count * size_of::<i64>() })?;
        pairs.resize_with(count.div_ceil(2), WordPair::default);
        Ok(Box::new(WordPairs(pairs.into())))
    }

    fn compile_graph(&self, steps: Vec<Step>) -> Result<Box<dyn Executable>> {
        // As late as they may run, where a missing join would show.
        let (mut ordered, mut beside) = (Vec::new(), Vec::new());
        for step in steps.into_iter().chain([Step::Join]) {
            match step {
                Step::Beside(_) => beside.push(step),
                Step::Join => ordered.append(&mut beside),
                _ => ordered.push(step),
            }
        }
        Ok(Box::new(ordered))
    }

    unsafe fn foreign_module(&self, _: *const c_void) -> Result<Box<dyn ForeignModule>> {
        Err(Error::invalid("Module", "device", "a GPU, since the CPU executor runs no PTX", "cpu"))
    }
}

struct Immediate {
    device: Capabilities,
    order: Order,
    /// It is kept as long as a GPU would keep it.
    _owner: Option<Owner>,
}

impl Queue for Immediate {
    fn handle(&self) -> *mut c_void {
        std::ptr::null_mut()
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let layout = layout(bytes).ok_or(Error::OutOfMemory { bytes })?;
        // SAFETY: the size is not 0.
        let memory = unsafe { alloc::alloc(layout) };
        if memory.is_null() {
            return Err(Error::OutOfMemory { bytes });
        }
        // SAFETY: the memory was just allocated. All ones are NaN in every float type, so a missed write shows.
        unsafe { memory.write_bytes(0xff, layout.size()) };
        Ok(memory.expose_provenance() as u64)
    }

    unsafe fn free(&self, address: u64, bytes: usize) {
        // SAFETY: `allocate` returned this address for this layout.
        unsafe { alloc::dealloc(pointer(address), layout(bytes).expect("it was allocated")) }
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        // SAFETY: the caller vouches for the regions, and the executor keeps the kernel inside them.
        unsafe {
            warpsmith_simt::cpu::launch(
                launch.entry,
                launch.geometry,
                self.device,
                launch.args.as_ptr(),
                &launch.regions,
            )
        }
        .map_err(|fault| Error::KernelFault { message: fault.to_string() })
    }

    unsafe fn copy(&self, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both.
        unsafe { pointer(to).copy_from_nonoverlapping(pointer(from), bytes) };
        Ok(())
    }

    unsafe fn copy_from(&self, _: &dyn Queue, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise, and all executors have the host's memory.
        unsafe { self.copy(from, to, bytes) }
    }

    unsafe fn upload(&self, data: &[u8], to: u64) -> Result<()> {
        // SAFETY: the caller vouches for `to`, and no slice borrows memory that a tensor may write.
        unsafe { pointer(to).copy_from_nonoverlapping(data.as_ptr(), data.len()) };
        Ok(())
    }

    unsafe fn download(&self, from: u64, data: &mut [u8]) -> Result<()> {
        // SAFETY: as in `upload`.
        unsafe { pointer(from).copy_to_nonoverlapping(data.as_mut_ptr(), data.len()) };
        self.synchronize()
    }

    fn mark(&self, _: bool) -> Result<Box<dyn Marker>> {
        Ok(Box::new(Point { time: Instant::now(), clock: self.order.now() }))
    }

    fn wait_for(&self, marker: &dyn Marker) -> Result<()> {
        self.order.follow(&downcast::<Point>(marker).clock);
        Ok(())
    }

    fn is_idle(&self) -> bool {
        self.synchronize().is_ok()
    }

    fn synchronize(&self) -> Result<()> {
        self.order.now().finish();
        Ok(())
    }

    fn check_order(&self, claims: &[Claim]) -> Result<()> {
        self.order.check(claims)
    }
}

fn layout(bytes: usize) -> Option<Layout> {
    Some(Layout::from_size_align(bytes.max(1), ALIGNMENT).ok()?.pad_to_align())
}

fn pointer(address: u64) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

struct Point {
    time: Instant,
    clock: Clock,
}

impl Marker for Point {
    fn is_reached(&self) -> Result<bool> {
        self.synchronize().map(|()| true)
    }

    fn synchronize(&self) -> Result<()> {
        self.clock.finish();
        Ok(())
    }

    fn since(&self, earlier: &dyn Marker) -> Result<Duration> {
        Ok(self.time.saturating_duration_since(downcast::<Self>(earlier).time))
    }
}

#[derive(Default)]
#[repr(C, align(16))]
struct WordPair([AtomicI64; 2]);

struct WordPairs(Box<[WordPair]>);

impl MappedWords for WordPairs {
    fn words(&self) -> &[AtomicI64] {
        // SAFETY: each pair is two words with no padding.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), 2 * self.0.len()) }
    }
}

impl Executable for Vec<Step> {
    unsafe fn replay(&self, queue: &dyn Queue) -> Result<()> {
        // SAFETY: the caller's promise covers each step.
        self.iter().try_for_each(|step| unsafe { step.enqueue(queue) })
    }
}
