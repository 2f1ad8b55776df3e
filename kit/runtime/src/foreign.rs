//! Kernels and work that are not ours, as steps of a call.

use crate::backend::{ArgumentBytes, ForeignKernel, ForeignModule, Step};
use crate::call::Call;
use crate::{Device, Error, Result};
use std::ffi::{CString, c_void};
use std::fmt::{self, Display};
use std::sync::Arc;
use warpsmith_simt::{Bounds, Geometry};

const MOST_THREADS: u32 = 1024;

/// PTX or a cubin from another compiler. Like our own kernels, it stays loaded until the process ends.
pub struct Module {
    device: Device,
    loaded: Box<dyn ForeignModule>,
}

/// A kernel of a [`Module`], for [`Call::launch_foreign`]. Look it up once, and keep it.
#[derive(Clone)]
pub struct Function {
    device: Device,
    name: &'static str,
    kernel: Arc<dyn ForeignKernel>,
}

/// The values of a [`Function`]'s parameters, in order.
#[derive(Default)]
#[must_use]
pub struct Parameters {
    values: Vec<ArgumentBytes>,
    sizes: Vec<usize>,
}

impl Module {
    /// Compiles `ptx` for a GPU.
    ///
    /// # Errors
    ///
    /// With the driver's log if it refuses the text, and on the CPU executor.
    pub fn from_ptx(device: &Device, ptx: &str) -> Result<Self> {
        // nvrtc's text ends in a NUL. The driver would take some other control characters for the start of a cubin.
        let ptx = ptx.trim_end_matches('\0');
        if let Some(stray) = ptx.chars().find(|letter| letter.is_control() && !letter.is_whitespace()) {
            return Err(Error::invalid("Module", "ptx", "text", format!("the character {stray:?}")));
        }
        let text = CString::new(ptx).expect("NUL is a control character");
        // SAFETY: it is text, and ends in NUL.
        unsafe { Self::load(device, text.as_ptr().cast()) }
    }

    /// Loads a cubin or a fatbin.
    ///
    /// # Errors
    ///
    /// As [`Module::from_ptx`], and for an image that is cut short.
    ///
    /// # Safety
    ///
    /// No offset in `image` points outside it. The driver is not told its length, and only its header is checked here.
    pub unsafe fn from_cubin(device: &Device, image: &[u8]) -> Result<Self> {
        let len = stated_len(image);
        if len > image.len() as u64 {
            return Err(Error::invalid(
                "Module",
                "image",
                format!("the {len} bytes that its header states"),
                image.len(),
            ));
        }
        // The driver reads it in place, and takes what has no header for text.
        let mut aligned = vec![0u64; image.len() / size_of::<u64>() + 1];
        bytemuck::cast_slice_mut(&mut aligned)[..image.len()].copy_from_slice(image);
        // SAFETY: the caller's promise, and a NUL follows it.
        unsafe { Self::load(device, aligned.as_ptr().cast()) }
    }

    unsafe fn load(device: &Device, image: *const c_void) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(Self { device: device.clone(), loaded: unsafe { device.shared().backend.foreign_module(image)? } })
    }

    /// The entry called `name`, which for C++ is its mangled name.
    pub fn function(&self, name: &str) -> Result<Function> {
        let kernel = self.loaded.kernel(name)?.into();
        Ok(Function { device: self.device.clone(), name: name.to_owned().leak(), kernel })
    }
}

/// Where a cubin's two tables end, or a fatbin's contents.
fn stated_len(image: &[u8]) -> u64 {
    let field = |at: usize, bytes: usize| {
        (0..bytes)
            .map(|byte| u64::from(image.get(at + byte).copied().unwrap_or(0)) << (8 * byte))
            .sum::<u64>()
    };
    let table_end = |start, entry_bytes| {
        field(start, 8).saturating_add(field(entry_bytes, 2) * field(entry_bytes + 2, 2))
    };
    match image {
        [0x7f, b'E', b'L', b'F', ..] => table_end(0x20, 0x36).max(table_end(0x28, 0x3a)).max(0x40),
        [0x50, 0xed, 0x55, 0xba, ..] => field(6, 2).saturating_add(field(8, 8)).max(16),
        _ => 0,
    }
}

impl Parameters {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a number, an operand's [`pointer`](crate::kit::Operand::pointer), or a `#[repr(C)]` struct of those. A Rust
    /// kernel takes a slice as two parameters: its pointer, and its length as a `usize`.
    pub fn with<T: Copy + Send + Sync + 'static>(mut self, value: T) -> Self {
        self.values.push(ArgumentBytes::new(&value));
        self.sizes.push(size_of::<T>());
        self
    }
}

impl Call<'_> {
    /// As [`Call::launch`], for a kernel of a [`Module`].
    ///
    /// # Errors
    ///
    /// If `geometry` is beyond the device. With a driver of CUDA 12.4 or later, also if the parameters differ from the
    /// kernel's in number or size.
    ///
    /// # Safety
    ///
    /// As [`Call::launch`], and `parameters` are of the kernel's types.
    pub unsafe fn launch_foreign(
        &mut self,
        function: &Function,
        geometry: Geometry,
        parameters: Parameters,
    ) -> Result<()> {
        let (Function { device, name, kernel }, Parameters { values, sizes }) =
            (function.clone(), parameters);
        self.expect_device("function", &device)?;
        if let Some(expected) = kernel.parameter_sizes().filter(|expected| *expected != sizes) {
            return Err(self.invalid(
                "parameters",
                format!("sizes {expected:?} for `{name}`"),
                format!("{sizes:?}"),
            ));
        }
        if geometry.grid.count() == 0 {
            return Ok(());
        }
        self.expect_geometry(geometry, Bounds::new(self.capabilities().arch, MOST_THREADS, 1))?;
        let work = Box::new(move |stream| {
            let mut addresses: Vec<_> = values.iter().map(ArgumentBytes::as_ptr).collect();
            // SAFETY: the promise of this function's caller.
            unsafe { kernel.launch(stream, geometry, &mut addresses) }
        });
        // SAFETY: likewise.
        unsafe { self.push(Step::Foreign { name, work }) };
        Ok(())
    }

    /// Has another library enqueue `work` in this place among the call's launches, on the `CUstream` that it is given.
    ///
    /// It runs as the call ends, and never in a plan. In a capture it runs once, on a stream that the driver is
    /// capturing, and becomes a child graph. The graph keeps `work`, and so what that owns. On the CPU executor the
    /// stream is null, pointers are to host memory, and each replay runs `work` again.
    ///
    /// # Errors
    ///
    /// The call or the capture ends with [`Error::Foreign`] if `work` fails. What was enqueued before it still runs.
    ///
    /// # Safety
    ///
    /// What `work` enqueues meets the terms of [`Call::launch`], and is all on that stream, or is joined to it. `work`
    /// does not call warpsmith.
    pub unsafe fn enqueue<E: Display>(
        &mut self,
        work: impl Fn(*mut c_void) -> Result<(), E> + Send + Sync + 'static,
    ) {
        let op = self.op();
        let work = Box::new(move |stream| work(stream).map_err(|error| Error::foreign(op, error)));
        // SAFETY: the caller's promise.
        unsafe { self.push(Step::Foreign { name: op, work }) };
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Module({})", self.device)
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Function({}, {})", self.name, self.device)
    }
}
