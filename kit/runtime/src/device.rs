//! Devices: a GPU, or the CPU executor.

use crate::backend::cpu::Executor;
use crate::backend::{Backend, Properties};
use crate::memory::Timeline;
use crate::{Result, Stream, lock};
use std::fmt;
use std::sync::{Mutex, RwLock};
use warpsmith_blocks::tile::specialized;
use warpsmith_simt::{Arch, Capabilities, Entry};

/// Where kernels run. Opening one device twice gives equal handles, which share their compiled kernels.
#[derive(Clone)]
pub struct Device(&'static Shared);

pub(crate) struct Shared {
    pub backend: Box<dyn Backend>,
    pub properties: Properties,
    /// A graph writes tensors that it does not borrow, so a replay excludes all other calls as it is enqueued.
    /// No kernel is compiled under this lock.
    pub enqueuing: RwLock<()>,
}

/// A GPU's memory, as its driver counts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceMemory {
    /// What no process holds. A stream [keeps](Stream::memory_usage) the memory of dropped tensors, which is not free.
    pub free_bytes: usize,
    /// All of it.
    pub total_bytes: usize,
}

impl Device {
    /// The GPU with the most multiprocessors, or the first of several such. It is the CPU executor only where there is
    /// no GPU at all: with no driver, with a driver that finds none, or in a build with no GPU support.
    /// [`Device::cuda`] then says which.
    ///
    /// # Errors
    ///
    /// With a driver that is too old or fails, or if every GPU is too old. The executor would hide that, and crawl.
    pub fn best() -> Result<Self> {
        #[cfg(feature = "gpu")]
        if let Some(machine) = crate::backend::cuda::machine()?
            && let Some(ordinal) = machine.best()?
        {
            return Self::cuda(ordinal);
        }
        Ok(Self::cpu())
    }

    /// How many GPUs the driver sees. It is 0 with no driver, and in a build with no GPU support.
    ///
    /// # Errors
    ///
    /// With a driver that is too old or fails.
    pub fn count() -> Result<usize> {
        cfg_select! {
            feature = "gpu" => Ok(crate::backend::cuda::machine()?.map_or(0, |machine| machine.gpu_count)),
            _ => Ok(0),
        }
    }

    /// The NVIDIA GPU with this ordinal, through its primary context.
    ///
    /// # Errors
    ///
    /// [`CudaNotBuilt`](crate::Error::CudaNotBuilt), [`NoDriver`](crate::Error::NoDriver), [`DriverTooOld`](crate::Error::DriverTooOld),
    /// [`NoGpu`](crate::Error::NoGpu) or [`GpuTooOld`](crate::Error::GpuTooOld). Each says what to do.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::gpu(ordinal, None)
    }

    /// The CPU executor, posing as a Hopper GPU. It runs the same kernel source, slowly, and checks every
    /// access: it is for tests and for trying the library.
    pub fn cpu() -> Self {
        Self::executor(Capabilities::HOPPER)
    }

    /// This device, keeping to the kernels that every GPU from sm_80 runs. Where that changes anything, it
    /// counts as another device, with its own tensors.
    pub fn portable(&self) -> Self {
        match self.0.properties.capabilities.arch {
            Arch::Sm80 => self.clone(),
            _ => self.with(Capabilities::PORTABLE, self.0.properties.multiprocessor_shared_bytes),
        }
    }

    /// This device, posing as one that can do no more than `limits`. It is for the project's tests, and not promised.
    #[doc(hidden)]
    pub fn limited_to(&self, limits: Capabilities) -> Self {
        self.with(limits, self.0.properties.multiprocessor_shared_bytes.min(limits.shared_bytes + (1 << 10)))
    }

    fn with(&self, limits: Capabilities, multiprocessor_shared_bytes: u32) -> Self {
        let limits = limits.intersection(self.0.properties.capabilities);
        match self.0.properties.ordinal {
            Some(ordinal) => Self::gpu(ordinal, Some((limits, multiprocessor_shared_bytes)))
                .expect("the GPU is already open"),
            None => Self::executor(limits),
        }
    }

    /// A new stream.
    pub fn stream(&self) -> Result<Stream> {
        Ok(Stream::new(Timeline::new(self, self.0.backend.queue()?)))
    }

    /// The GPU's name, or "CPU executor".
    pub fn name(&self) -> &str {
        &self.0.properties.name
    }

    /// Whether this is a GPU rather than the CPU executor.
    pub fn is_gpu(&self) -> bool {
        self.0.properties.ordinal.is_some()
    }

    /// The GPU's ordinal, with which other libraries open it too. The CPU executor has none.
    pub fn ordinal(&self) -> Option<usize> {
        self.0.properties.ordinal
    }

    /// How many streaming multiprocessors (SMs) it has. The CPU executor poses as a GPU with a few.
    #[doc(alias = "sm_count")]
    pub fn multiprocessors(&self) -> u32 {
        self.0.properties.multiprocessors
    }

    /// The GPU's free and total memory, now. The CPU executor has none of its own, and takes the host's.
    pub fn memory(&self) -> Result<Option<DeviceMemory>> {
        self.0.backend.memory()
    }

    /// Its instructions, its largest cluster and its shared memory.
    #[inline]
    pub fn capabilities(&self) -> Capabilities {
        self.0.properties.capabilities
    }

    /// Whether products of FP8 run on FP8 tensor cores. Elsewhere they work, but 16-bit rows are faster.
    pub fn multiplies_fp8(&self) -> bool {
        self.capabilities().admit(specialized::BOUNDS, specialized::SHARED_BYTES)
    }

    pub(crate) fn load(&self, entries: &[&'static Entry]) -> Result<()> {
        // Threads would gain nothing: the driver compiles one module at a time.
        entries.iter().try_for_each(|entry| self.0.backend.load(entry))
    }

    #[inline]
    pub(crate) fn shared(&self) -> &'static Shared {
        self.0
    }

    fn executor(capabilities: Capabilities) -> Self {
        Self::intern(Executor(capabilities), Executor(capabilities).properties())
    }

    #[cfg(feature = "gpu")]
    fn gpu(ordinal: usize, limits: Option<(Capabilities, u32)>) -> Result<Self> {
        let gpu = crate::backend::cuda::Gpu::open(ordinal)?;
        let properties = gpu.properties().clone();
        let (capabilities, multiprocessor_shared_bytes) =
            limits.unwrap_or((properties.capabilities, properties.multiprocessor_shared_bytes));
        Ok(Self::intern(gpu, Properties { capabilities, multiprocessor_shared_bytes, ..properties }))
    }

    #[cfg(not(feature = "gpu"))]
    fn gpu(_: usize, _: Option<(Capabilities, u32)>) -> Result<Self> {
        Err(crate::Error::CudaNotBuilt)
    }

    pub(crate) fn intern(backend: impl Backend + 'static, properties: Properties) -> Self {
        static OPEN: Mutex<Vec<&'static Shared>> = Mutex::new(Vec::new());
        let identity = |properties: &Properties| {
            (properties.ordinal, properties.capabilities, properties.multiprocessor_shared_bytes)
        };
        let mut open = lock(&OPEN);
        if let Some(shared) = open.iter().find(|shared| identity(&shared.properties) == identity(&properties))
        {
            return Self(shared);
        }
        let shared = Shared { backend: Box::new(backend), properties, enqueuing: RwLock::new(()) };
        let shared = Box::leak(Box::new(shared));
        open.push(shared);
        Self(shared)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Device {}

/// `cpu` or `cuda:N`, followed by `-sm80` where only the portable kernels run.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Properties { ordinal, capabilities: Capabilities { arch, .. }, .. } = self.0.properties;
        let place = ordinal.map_or("cpu".to_owned(), |ordinal| format!("cuda:{ordinal}"));
        f.pad(&(place + if arch == Arch::Sm80 { "-sm80" } else { "" }))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self}, {})", self.name())
    }
}
