//! NCCL's functions and constants, as `nccl.h` has them.
//!
//! `cudarc` binds them too, but its features name one CUDA release and one way of linking for the whole program, and candle
//! chooses both otherwise.

use crate::{Failure, Reduce};
use std::error::Error;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;
use warpsmith::DType;

const NAME: &str = "libnccl.so.2";
/// 2.14.0, the first whose calls need not block.
const OLDEST_VERSION: u32 = 21400;

pub const SUCCESS: c_int = 0;
pub const IN_PROGRESS: c_int = 7;
pub const BYTE: c_int = 1;

pub type Comm = *mut c_void;
type Buffer = *mut c_void;
type Stream = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// The start of `ncclConfig_t`. NCCL goes by its size and version, and has defaults for the rest.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cluster_size: c_int,
}

impl Config {
    pub const NON_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: OLDEST_VERSION,
        blocking: 0,
        cluster_size: c_int::MIN,
    };
}

macro_rules! table {
    ($($name:ident($($type:ty),*) -> $result:ty;)*) => {
        #[expect(non_snake_case, reason = "NCCL's own names")]
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($type),*) -> $result,)*
        }

        impl Library {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: NCCL's initialisers may run at any time. The types follow `nccl.h`, where an enum is passed as
                // an integer, and the library is never closed.
                unsafe {
                    let library = Box::leak(Box::new(libloading::Library::new(NAME)?));
                    Ok(Self { $($name: *library.get(stringify!($name))?,)* })
                }
            }
        }
    };
}

table! {
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetLastError(Comm) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> c_int;
    ncclCommInitRankConfig(*mut Comm, c_int, UniqueId, c_int, *mut Config) -> c_int;
    ncclCommGetAsyncError(Comm, *mut c_int) -> c_int;
    ncclCommFinalize(Comm) -> c_int;
    ncclCommDestroy(Comm) -> c_int;
    ncclCommAbort(Comm) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclAllReduce(Buffer, Buffer, usize, c_int, c_int, Comm, Stream) -> c_int;
    ncclReduceScatter(Buffer, Buffer, usize, c_int, c_int, Comm, Stream) -> c_int;
    ncclAllGather(Buffer, Buffer, usize, c_int, Comm, Stream) -> c_int;
    ncclBroadcast(Buffer, Buffer, usize, c_int, c_int, Comm, Stream) -> c_int;
    ncclSend(Buffer, usize, c_int, c_int, Comm, Stream) -> c_int;
    ncclRecv(Buffer, usize, c_int, c_int, Comm, Stream) -> c_int;
}

impl Library {
    pub fn installed() -> Result<&'static Self, Failure> {
        static INSTALLED: LazyLock<Result<Library, libloading::Error>> = LazyLock::new(Library::load);
        INSTALLED.as_ref().map_err(|error| {
            let reason = error.source().unwrap_or(error);
            format!(
                "no NCCL ({reason}): install 2.14 or later, and name the folder of {NAME} in LD_LIBRARY_PATH"
            )
        })
    }

    /// Whether a call with this `status` has finished.
    pub fn is_done(&self, status: c_int) -> Result<bool, Failure> {
        if matches!(status, SUCCESS | IN_PROGRESS) {
            return Ok(status == SUCCESS);
        }
        // SAFETY: both give static strings, and the second takes null for a communicator.
        let [name, detail] = unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(std::ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(format!("NCCL: {name}. {detail}").trim_end().into())
    }
}

/// The `ncclDataType_t` and the `ncclRedOp_t`.
pub fn reduction(dtype: DType, reduce: Reduce) -> [c_int; 2] {
    let dtype = match dtype {
        DType::U8 => BYTE,
        DType::I32 => 2,
        DType::U32 => 3,
        DType::I64 => 4,
        DType::F16 => 6,
        DType::F32 => 7,
        DType::F64 => 8,
        DType::Bf16 => 9,
        _ => unreachable!("the call has refused other types"),
    };
    let reduce = match reduce {
        Reduce::Sum => 0,
        Reduce::Max => 2,
        Reduce::Min => 3,
        Reduce::Mean => 4,
    };
    [dtype, reduce]
}
