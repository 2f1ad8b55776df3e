//! The driver's functions, in one table that tests can replace.

use super::library::{Library, exported};
use crate::{Error, Result};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, null_mut};
use std::sync::LazyLock;

/// A context, module, function, stream, event, graph or node.
pub type Handle = *mut c_void;

pub const INVALID_VALUE: u32 = 1;
pub const OUT_OF_MEMORY: u32 = 2;
const NOT_FOUND: u32 = 500;
const NOT_READY: u32 = 600;

/// `CUlaunchAttribute`.
#[repr(C)]
pub struct LaunchAttribute {
    pub id: u32,
    pub value: AttributeValue,
}

#[repr(C, align(8))]
pub struct AttributeValue(pub [u32; 16]);

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

/// `CUDA_KERNEL_NODE_PARAMS_v1`.
#[repr(C)]
pub struct KernelNode {
    pub function: Handle,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub args: *mut *const (),
    pub extra: *mut c_void,
}

/// Declares the table. A function with a CUDA version is looked up, because a linked symbol that an old driver lacks
/// would stop the program before it could say why.
macro_rules! table {
    ($($name:ident($($type:ty),*) $(= $symbol:literal in $version:literal)?;)*) => {
        #[derive(Clone, Copy)]
        #[expect(non_snake_case, reason = "the driver's own names")]
        pub struct Driver {
            $(pub $name: unsafe extern "C" fn($($type),*) -> u32,)*
        }

        impl Driver {
            /// Every function gives `CUDA_ERROR_NOT_FOUND`.
            pub const MISSING: Self = Self {$(
                $name: {
                    extern "C" fn missing($(_: $type),*) -> u32 {
                        NOT_FOUND
                    }
                    missing
                },
            )*};

            fn load(library: Library) -> Self {
                let mut driver = Self::MISSING;
                $(
                    let address: *mut c_void = table!(@address driver, library, $name $(, $symbol, $version)?);
                    if !address.is_null() {
                        // SAFETY: the types follow `cuda.h`, where an enum is passed as an integer.
                        driver.$name = unsafe { std::mem::transmute_copy(&address) };
                    }
                )*
                driver
            }
        }
    };
    (@address $driver:ident, $library:ident, $name:ident) => { exported!($library, $name) };
    (@address $driver:ident, $library:ident, $name:ident, $symbol:literal, $version:literal) => {
        $driver.look_up($symbol, $version)
    };
}

table! {
    cuGetProcAddress(*const c_char, *mut *mut c_void, c_int, u64);
    cuGetErrorName(u32, *mut *const c_char);
    cuGetErrorString(u32, *mut *const c_char);
    cuInit(u32);
    cuDriverGetVersion(*mut c_int);

    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, u32, c_int);
    cuDeviceTotalMem_v2(*mut usize, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuCtxSetCurrent(Handle);

    cuModuleLoadDataEx(*mut Handle, *const c_char, u32, *const u32, *mut *mut c_void);
    cuModuleUnload(Handle);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuFuncGetAttribute(*mut c_int, u32, Handle);
    cuFuncGetParamInfo(Handle, usize, *mut usize, *mut usize) = c"cuFuncGetParamInfo" in 12040;
    cuFuncSetAttribute(Handle, u32, c_int);
    cuOccupancyMaxActiveBlocksPerMultiprocessor(*mut c_int, Handle, c_int, usize);
    cuOccupancyMaxActiveClusters(*mut c_int, Handle, *const LaunchConfig) = c"cuOccupancyMaxActiveClusters" in 12000;
    cuLaunchKernelEx(*const LaunchConfig, Handle, *mut *const (), *mut c_void) = c"cuLaunchKernelEx" in 12000;
    cuTensorMapEncodeTiled(*mut c_void, u32, u32, u64, *const u64, *const u64, *const u32, *const u32, u32, u32, u32, u32)
        = c"cuTensorMapEncodeTiled" in 12000;
    cuTensorMapEncodeIm2col(
        *mut c_void, u32, u32, u64, *const u64, *const u64, *const c_int, *const c_int, u32, u32, *const u32, u32, u32, u32, u32
    ) = c"cuTensorMapEncodeIm2col" in 12000;

    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAllocAsync(*mut u64, usize, Handle);
    cuMemFreeAsync(u64, Handle);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemFree_v2(u64);
    cuMemHostAlloc(*mut *mut c_void, usize, u32);
    cuMemFreeHost(*mut c_void);
    cuMemcpyAsync(u64, u64, usize, Handle);
    cuMemcpyPeerAsync(u64, Handle, u64, Handle, usize, Handle);
    cuMemcpyHtoDAsync_v2(u64, *const u8, usize, Handle);
    cuMemcpyDtoHAsync_v2(*mut u8, u64, usize, Handle);

    cuStreamCreate(*mut Handle, u32);
    cuStreamDestroy_v2(Handle);
    cuStreamGetCtx(Handle, *mut Handle);
    cuStreamWaitEvent(Handle, Handle, u32);
    cuStreamQuery(Handle);
    cuStreamSynchronize(Handle);
    cuStreamBeginCapture_v2(Handle, u32);
    cuStreamEndCapture(Handle, *mut Handle);
    cuEventCreate(*mut Handle, u32);
    cuEventDestroy_v2(Handle);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventSynchronize(Handle);
    cuEventElapsedTime(*mut f32, Handle, Handle);

    cuGraphCreate(*mut Handle, u32);
    cuGraphDestroy(Handle);
    cuGraphAddKernelNode(*mut Handle, Handle, *const Handle, usize, *const KernelNode);
    cuGraphAddChildGraphNode(*mut Handle, Handle, *const Handle, usize, Handle);
    cuGraphKernelNodeSetAttribute(Handle, u32, *const AttributeValue) = c"cuGraphKernelNodeSetAttribute" in 12000;
    cuGraphAddDependencies(Handle, *const Handle, *const Handle, usize);
    cuGraphAddDependencies_v2(Handle, *const Handle, *const Handle, *const [u8; 8], usize)
        = c"cuGraphAddDependencies" in 12030;
    cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    cuGraphExecDestroy(Handle);
    cuGraphLaunch(Handle, Handle);
}

/// Calls a function of a [`Driver`], and checks its status.
macro_rules! checked {
    ($driver:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $driver.check(stringify!($function), ($driver.$function)($($argument),*))
    };
}
pub(super) use checked;

impl Driver {
    /// The one that is installed.
    pub fn installed() -> Result<&'static Self> {
        static INSTALLED: LazyLock<Result<Driver, String>> =
            LazyLock::new(|| Library::open().map(Driver::load));
        INSTALLED.as_ref().map_err(|reason| Error::NoDriver { reason: reason.clone() })
    }

    /// The function as CUDA `version` has it, or null.
    fn look_up(&self, symbol: &CStr, version: c_int) -> *mut c_void {
        let mut address = null_mut();
        // SAFETY: the call writes one address.
        let status = unsafe { (self.cuGetProcAddress)(symbol.as_ptr(), &mut address, version, 0) };
        if status == 0 { address } else { null_mut() }
    }

    pub(super) fn check(&self, call: &'static str, status: u32) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(Error::Driver { call, message: self.describe(status) }) }
    }

    /// Whether a query found the work done.
    pub(super) fn check_ready(&self, call: &'static str, status: u32) -> Result<bool> {
        if status == NOT_READY { Ok(false) } else { self.check(call, status).map(|()| true) }
    }

    #[cold]
    pub(super) fn describe(&self, status: u32) -> String {
        let [name, text] = [self.cuGetErrorName, self.cuGetErrorString].map(|look_up| {
            let mut text = ptr::null();
            // SAFETY: the driver answers with a static string, or leaves the null.
            unsafe {
                look_up(status, &mut text);
                (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
            }
        });
        name.zip(text)
            .map_or_else(|| format!("CUDA error {status}"), |(name, text)| format!("{name}: {text}"))
    }
}
