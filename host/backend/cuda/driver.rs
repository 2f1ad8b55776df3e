//! Every direct call into the CUDA driver: what `cust` lacks, or wraps too narrowly.
//!
//! Handles are owned, and bind their context before each use, so any thread may use them.

use crate::{Error, Result};
use cust::context::{Context as PrimaryContext, CurrentContext};
use cust::sys;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute;
use std::ptr::{self, null_mut};
use warpsmith_simt::Geometry;
use warpsmith_simt::tma::{TensorLayout, TensorMap};

const OUT_OF_MEMORY: u32 = 2;
const NOT_READY: u32 = 600;
const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
const HOST_PORTABLE_AND_MAPPED: u32 = 3;
const FUNCTION_MAX_DYNAMIC_SHARED: c_int = 8;
const FUNCTION_LARGE_CLUSTERS: c_int = 14;
const LAUNCH_CLUSTER_DIMENSION: u32 = 4;
const LAUNCH_OVERLAPS_PREVIOUS: u32 = 6;
/// `CUgraphEdgeData` for a programmatic edge from a kernel's trigger.
const OVERLAPPING_EDGE: [u8; 8] = [1, 0, 1, 0, 0, 0, 0, 0];

/// Calls a function that `cust` links, and checks its status.
macro_rules! checked {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), sys::$function($($argument),*) as u32)
    };
}

fn check(call: &'static str, status: u32) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::Driver { call, message: describe(status) }) }
}

/// Whether a query found the work done.
fn check_ready(call: &'static str, status: u32) -> Result<bool> {
    if status == NOT_READY { Ok(false) } else { check(call, status).map(|()| true) }
}

#[cold]
fn describe(status: u32) -> String {
    type Lookup<Status> = unsafe extern "C" fn(Status, *mut *const c_char) -> Status;
    let look_up = |function: Lookup<sys::CUresult>| {
        let mut text = ptr::null();
        // SAFETY: `CUresult` is passed as a u32, and as one it can hold codes that are newer than `cust`.
        // The driver answers with a static string, or leaves the null.
        unsafe {
            transmute::<Lookup<sys::CUresult>, Lookup<u32>>(function)(status, &mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
        }
    };
    match look_up(sys::cuGetErrorName).zip(look_up(sys::cuGetErrorString)) {
        Some((name, text)) => format!("{name}: {text}"),
        None => format!("CUDA error {status}"),
    }
}

/// Starts the driver, and returns its CUDA version as 1000 * major + 10 * minor.
pub fn start() -> Result<u32> {
    let mut version = 0;
    // SAFETY: neither call has a precondition.
    unsafe {
        checked!(cuInit(0))?;
        checked!(cuDriverGetVersion(&mut version))?;
    }
    Ok(version as u32)
}

/// The most shared memory that a block can ask for.
pub fn shared_memory_limit(device: cust::device::Device) -> Result<i32> {
    let (mut bytes, key) =
        (0, sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    // SAFETY: the call writes one integer.
    unsafe { checked!(cuDeviceGetAttribute(&mut bytes, key, device.as_raw())) }.map(|()| bytes)
}

/// `CUlaunchAttribute`.
#[repr(C)]
struct LaunchAttribute {
    id: u32,
    value: AttributeValue,
}

#[repr(C, align(8))]
struct AttributeValue([u32; 16]);

impl LaunchAttribute {
    fn new(id: u32, words: &[u32]) -> Self {
        let mut value = AttributeValue([0; 16]);
        value.0[..words.len()].copy_from_slice(words);
        Self { id, value }
    }

    fn cluster(blocks: u32) -> Self {
        Self::new(LAUNCH_CLUSTER_DIMENSION, &[blocks, 1, 1])
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: sys::CUstream,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

impl LaunchConfig {
    fn new(geometry: Geometry, attributes: &[LaunchAttribute], stream: sys::CUstream) -> Self {
        let (grid, block) = ([geometry.blocks, 1, 1], [geometry.threads, 1, 1]);
        let (attributes, attribute_count) = (attributes.as_ptr(), attributes.len() as u32);
        Self { grid, block, shared_bytes: geometry.shared_bytes, stream, attributes, attribute_count }
    }
}

type AddEdges = unsafe extern "C" fn(
    sys::CUgraph,
    *const sys::CUgraphNode,
    *const sys::CUgraphNode,
    *const [u8; 8],
    usize,
) -> u32;

#[rustfmt::skip]
type EncodeTiled = unsafe extern "C" fn(
    *mut c_void, u32, u32, u64, *const u64, *const u64, *const u32, *const u32, u32, u32, u32, u32,
) -> u32;

/// A GPU's primary context, and the functions that are newer than `cust`. Those are looked up, because a
/// linked symbol that an old driver lacks would stop the program before it could say why.
pub struct Context {
    primary: PrimaryContext,
    launch: unsafe extern "C" fn(*const LaunchConfig, sys::CUfunction, *mut *const (), *mut c_void) -> u32,
    set_function_attribute: unsafe extern "C" fn(sys::CUfunction, c_int, c_int) -> u32,
    set_node_attribute: unsafe extern "C" fn(sys::CUgraphNode, u32, *const AttributeValue) -> u32,
    resident_clusters: unsafe extern "C" fn(*mut c_int, sys::CUfunction, *const LaunchConfig) -> u32,
    encode_tiled: EncodeTiled,
    /// Whether a kernel starts before the previous one ends, and waits for it on the device.
    pub overlaps_launches: bool,
    /// Where graphs can do the same.
    add_overlapping_edges: Option<AddEdges>,
}

/// # Safety
///
/// `F` is the type that the function has in CUDA `version`.
unsafe fn look_up<F>(name: &CStr, version: u32) -> Result<F> {
    let mut function = null_mut();
    // SAFETY: the driver writes a function pointer, whose type the caller vouches for.
    unsafe {
        checked!(cuGetProcAddress(name.as_ptr(), &mut function, version as c_int, 0))?;
        Ok(std::mem::transmute_copy(&function))
    }
}

/// A loaded kernel. Its module is never unloaded.
#[derive(Clone, Copy)]
pub struct Function(pub sys::CUfunction);

impl Context {
    pub fn new(primary: PrimaryContext, version: u32, overlaps_launches: bool) -> Result<Self> {
        const EDGE_DATA: u32 = 12030;
        // SAFETY: the fields' types follow `cuda.h`.
        unsafe {
            Ok(Self {
                primary,
                launch: look_up(c"cuLaunchKernelEx", 12000)?,
                set_function_attribute: look_up(c"cuFuncSetAttribute", 12000)?,
                set_node_attribute: look_up(c"cuGraphKernelNodeSetAttribute", 12000)?,
                resident_clusters: look_up(c"cuOccupancyMaxActiveClusters", 12000)?,
                encode_tiled: look_up(c"cuTensorMapEncodeTiled", 12000)?,
                overlaps_launches,
                add_overlapping_edges: (overlaps_launches && version >= EDGE_DATA)
                    .then(|| look_up(c"cuGraphAddDependencies", EDGE_DATA))
                    .transpose()?,
            })
        }
    }

    /// Makes this the calling thread's context. A failure shows in the call that follows.
    pub fn bind(&self) {
        _ = CurrentContext::set_current(&self.primary);
    }

    /// Lifts the default caps on a kernel's shared memory and cluster size.
    pub fn lift_limits(&self, function: Function, shared_bytes: i32, clusters: bool) -> Result<()> {
        let set = |key, value| {
            // SAFETY: the function is loaded.
            check("cuFuncSetAttribute", unsafe { (self.set_function_attribute)(function.0, key, value) })
        };
        set(FUNCTION_MAX_DYNAMIC_SHARED, shared_bytes)?;
        if clusters { set(FUNCTION_LARGE_CLUSTERS, 1) } else { Ok(()) }
    }

    pub fn resident_blocks(
        &self,
        function: Function,
        geometry: Geometry,
        multiprocessors: u32,
    ) -> Result<u32> {
        self.bind();
        let (mut count, cluster) = (0, [LaunchAttribute::cluster(geometry.cluster)]);
        // SAFETY: the function is loaded, and each call writes one integer.
        unsafe {
            if geometry.cluster > 1 {
                let config = LaunchConfig::new(geometry, &cluster, null_mut());
                check(
                    "cuOccupancyMaxActiveClusters",
                    (self.resident_clusters)(&mut count, function.0, &config),
                )?;
                return Ok(count as u32 * geometry.cluster);
            }
            let (threads, shared) = (geometry.threads as c_int, geometry.shared_bytes as usize);
            checked!(cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut count, function.0, threads, shared))?;
        }
        Ok(count as u32 * multiprocessors)
    }

    pub fn tensor_map(&self, layout: &TensorLayout) -> Result<TensorMap> {
        const NO_INTERLEAVE: u32 = 0;
        const SWIZZLE_128_BYTES: u32 = 3;
        const L2_PROMOTION_256_BYTES: u32 = 3;
        const FILL_ZEROS: u32 = 0;
        #[repr(C, align(128))]
        struct Aligned(TensorMap);

        self.bind();
        // Copies only move bits, and the unsigned types of 1, 2 and 4 bytes are numbered 0, 1 and 2.
        let element = layout.element_bytes.ilog2();
        let (tile, steps) = ([layout.tile[0], layout.tile[1], 1, 1], [1; 4]);
        let mut map = Aligned(TensorMap([0; 16]));
        // SAFETY: the arrays have the lengths that rank 4 asks for, and the map is aligned.
        let status = unsafe {
            (self.encode_tiled)(
                (&raw mut map).cast(),
                element,
                4,
                layout.address,
                layout.sizes.as_ptr(),
                layout.strides.as_ptr(),
                tile.as_ptr(),
                steps.as_ptr(),
                NO_INTERLEAVE,
                SWIZZLE_128_BYTES,
                L2_PROMOTION_256_BYTES,
                FILL_ZEROS,
            )
        };
        check("cuTensorMapEncodeTiled", status).map(|()| map.0)
    }
}

/// A driver object that is destroyed on drop. The driver defers that until its work is done.
pub struct Owned<Object> {
    context: &'static Context,
    handle: *mut Object,
    destroy: unsafe extern "C" fn(*mut Object) -> sys::CUresult,
}

pub type Stream = Owned<sys::CUstream_st>;
pub type Event = Owned<sys::CUevent_st>;
pub type Graph = Owned<sys::CUgraphExec_st>;
/// Page-locked host memory, at the same address on the device.
pub type Pinned = Owned<c_void>;

impl<Object> Owned<Object> {
    fn create(
        context: &'static Context,
        create: impl FnOnce(&mut *mut Object) -> Result<()>,
        destroy: unsafe extern "C" fn(*mut Object) -> sys::CUresult,
    ) -> Result<Self> {
        context.bind();
        let mut handle = null_mut();
        create(&mut handle)?;
        Ok(Self { context, handle, destroy })
    }

    /// The handle, ready for a call on this thread.
    pub fn bound(&self) -> *mut Object {
        self.context.bind();
        self.handle
    }
}

impl<Object> Drop for Owned<Object> {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and this is its only owner.
        unsafe { (self.destroy)(self.bound()) };
    }
}

// SAFETY: the driver's objects are thread-safe, but for a graph's replays, which the device's lock orders.
unsafe impl<Object> Send for Owned<Object> {}
// SAFETY: as for `Send`.
unsafe impl<Object> Sync for Owned<Object> {}
// SAFETY: the handle is only ever read.
unsafe impl Send for Function {}
// SAFETY: as for `Send`.
unsafe impl Sync for Function {}

impl Stream {
    pub fn new(context: &'static Context) -> Result<Self> {
        // SAFETY: the call writes one handle.
        Self::create(
            context,
            |new| unsafe { checked!(cuStreamCreate(new, STREAM_NON_BLOCKING)) },
            sys::cuStreamDestroy_v2,
        )
    }

    /// A stream that its drop leaves alone.
    ///
    /// # Safety
    ///
    /// `handle` is a stream that outlives the result.
    pub unsafe fn borrow(context: &'static Context, handle: *mut c_void) -> Result<Self> {
        extern "C" fn keep(_: sys::CUstream) -> sys::CUresult {
            sys::CUresult::CUDA_SUCCESS
        }
        let (stream, mut its_context) = (Self { context, handle: handle.cast(), destroy: keep }, null_mut());
        // SAFETY: the stream is live, and the call writes one handle.
        unsafe { checked!(cuStreamGetCtx(stream.bound(), &mut its_context))? };
        if its_context != context.primary.as_raw() {
            let expected = "a stream of this GPU's primary context";
            return Err(Error::invalid("wrap_stream", "handle", expected, "one of another context"));
        }
        Ok(stream)
    }

    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the stream is live, and the call writes one address.
        match unsafe { sys::cuMemAllocAsync(&mut address, bytes, self.bound()) } as u32 {
            OUT_OF_MEMORY => Err(Error::OutOfMemory { bytes }),
            status => check("cuMemAllocAsync", status).map(|()| address),
        }
    }

    /// # Safety
    ///
    /// `allocate` returned `address`, and no later work uses it.
    pub unsafe fn free(&self, address: u64) {
        // SAFETY: the caller's promise. It fails only with a context that is already lost.
        unsafe { sys::cuMemFreeAsync(address, self.bound()) };
    }

    /// # Safety
    ///
    /// `args` is the function's argument struct, and the addresses in it stay valid while it runs.
    pub unsafe fn launch(&self, function: Function, geometry: Geometry, mut args: *const ()) -> Result<()> {
        let attributes = [
            LaunchAttribute::new(LAUNCH_OVERLAPS_PREVIOUS, &[1]),
            LaunchAttribute::cluster(geometry.cluster),
        ];
        // Every GPU that has clusters overlaps launches.
        let count = usize::from(self.context.overlaps_launches) + usize::from(geometry.cluster > 1);
        let config = LaunchConfig::new(geometry, &attributes[..count], self.bound());
        // SAFETY: the caller's promise.
        check("cuLaunchKernelEx", unsafe {
            (self.context.launch)(&config, function.0, &mut args, null_mut())
        })
    }

    /// # Safety
    ///
    /// Both ranges stay valid during the copy. Pageable memory is read before this returns.
    pub unsafe fn upload(&self, from: *const u8, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { checked!(cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, self.bound())) }
    }

    /// # Safety
    ///
    /// `from` holds `data.len()` bytes.
    pub unsafe fn download(&self, from: u64, data: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise; the wait ends the copy before the borrow ends.
        unsafe { checked!(cuMemcpyDtoHAsync_v2(data.as_mut_ptr().cast(), from, data.len(), self.bound()))? };
        self.synchronize()
    }

    pub fn record(&self, timed: bool) -> Result<Event> {
        let flags = if timed { 0 } else { EVENT_DISABLE_TIMING };
        // SAFETY: the call writes one handle.
        let event = Event::create(
            self.context,
            |new| unsafe { checked!(cuEventCreate(new, flags)) },
            sys::cuEventDestroy_v2,
        )?;
        // SAFETY: both handles are live.
        unsafe { checked!(cuEventRecord(event.handle, self.handle)) }.map(|()| event)
    }

    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { checked!(cuStreamWaitEvent(self.bound(), event.handle, 0)) }
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the handle is live.
        check_ready("cuStreamQuery", unsafe { sys::cuStreamQuery(self.bound()) } as u32)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { checked!(cuStreamSynchronize(self.bound())) }
    }
}

impl Event {
    pub fn is_reached(&self) -> Result<bool> {
        // SAFETY: the handle is live.
        check_ready("cuEventQuery", unsafe { sys::cuEventQuery(self.bound()) } as u32)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { checked!(cuEventSynchronize(self.bound())) }
    }

    pub fn milliseconds_since(&self, earlier: &Self) -> Result<f32> {
        let mut elapsed = 0.0;
        // SAFETY: both handles are live.
        unsafe { checked!(cuEventElapsedTime(&mut elapsed, earlier.handle, self.bound())) }.map(|()| elapsed)
    }
}

impl Pinned {
    pub fn new(context: &'static Context, bytes: usize) -> Result<Self> {
        // SAFETY: the call writes one address.
        Self::create(
            context,
            |new| unsafe { checked!(cuMemHostAlloc(new, bytes, HOST_PORTABLE_AND_MAPPED)) },
            sys::cuMemFreeHost,
        )
    }
}

impl Graph {
    /// A chain of kernel nodes. Building it by hand leaves no stream in capture mode for another thread's
    /// calls to upset.
    ///
    /// # Safety
    ///
    /// Each pointer is to its function's argument struct.
    pub unsafe fn chain(
        context: &'static Context,
        launches: &[(Function, Geometry, *const ())],
    ) -> Result<Self> {
        // SAFETY: the calls write handles, and copy the arguments that the caller vouches for.
        unsafe {
            let graph = Owned::create(context, |new| checked!(cuGraphCreate(new, 0)), sys::cuGraphDestroy)?;
            let mut last: sys::CUgraphNode = null_mut();
            for &(function, geometry, mut args) in launches {
                let kernel = sys::CUDA_KERNEL_NODE_PARAMS {
                    func: function.0,
                    gridDimX: geometry.blocks,
                    gridDimY: 1,
                    gridDimZ: 1,
                    blockDimX: geometry.threads,
                    blockDimY: 1,
                    blockDimZ: 1,
                    sharedMemBytes: geometry.shared_bytes,
                    kernelParams: (&raw mut args).cast(),
                    extra: null_mut(),
                };
                let before = last;
                checked!(cuGraphAddKernelNode(&mut last, graph.handle, ptr::null(), 0, &kernel))?;
                match context.add_overlapping_edges {
                    _ if before.is_null() => {}
                    Some(add) => check(
                        "cuGraphAddDependencies",
                        add(graph.handle, &before, &last, &OVERLAPPING_EDGE, 1),
                    )?,
                    None => checked!(cuGraphAddDependencies(graph.handle, &before, &last, 1))?,
                }
                if geometry.cluster > 1 {
                    let LaunchAttribute { id, value } = LaunchAttribute::cluster(geometry.cluster);
                    check("cuGraphKernelNodeSetAttribute", (context.set_node_attribute)(last, id, &value))?;
                }
            }
            Self::create(
                context,
                |new| checked!(cuGraphInstantiateWithFlags(new, graph.handle, 0)),
                sys::cuGraphExecDestroy,
            )
        }
    }

    /// # Safety
    ///
    /// The addresses in the kernels' arguments stay valid while they run.
    pub unsafe fn replay(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { checked!(cuGraphLaunch(self.handle, stream.bound())) }
    }
}
