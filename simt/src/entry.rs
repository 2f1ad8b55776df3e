//! Kernel entries: what a launch names.

/// The instruction set that an entry needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arch {
    /// Ampere and every later GPU.
    Sm80,
    /// Hopper alone (`sm_90a`): clusters, TMA and `wgmma`.
    Sm90,
}

/// What the compiler may assume about every launch of an entry.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// The entry is compiled for this target only.
    pub arch: Arch,
    /// The most threads in a block.
    pub threads: u32,
    /// How many such blocks must fit on a multiprocessor, which caps the registers.
    pub blocks_per_sm: u32,
}

/// The shape of one launch. Grids have one axis, because the others stop at 65535.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// Blocks in the grid: a multiple of `cluster`.
    pub blocks: u32,
    /// Threads in a block: a multiple of 32.
    pub threads: u32,
    /// Blocks in a cluster.
    pub cluster: u32,
    /// Shared memory for each block.
    pub shared_bytes: u32,
}

impl Geometry {
    /// A launch with no clusters and no shared memory.
    pub const fn new(blocks: u32, threads: u32) -> Self {
        Self { blocks, threads, cluster: 1, shared_bytes: 0 }
    }
}

/// One compiled kernel, as [`entry!`](crate::entry!) declares it.
#[derive(Debug)]
pub struct Entry {
    /// Its symbol in the PTX.
    pub name: &'static str,
    /// Its launch bounds.
    pub bounds: Bounds,
    /// One thread's work, given the address of the argument struct.
    #[cfg(not(target_arch = "nvptx64"))]
    #[doc(hidden)]
    pub thread: unsafe fn(*const ()),
}

/// Declares an [`Entry`] called `$name` that runs `$body`, a function of `&$args`, on every thread.
#[cfg(not(target_arch = "nvptx64"))]
#[macro_export]
macro_rules! entry {
    ($name:expr, $args:ty, $bounds:expr, $body:expr) => {{
        unsafe fn thread(args: *const ()) {
            let body: fn(&$args) = $body;
            // SAFETY: a launch passes the argument struct that its entry was declared with.
            body(unsafe { &*args.cast() })
        }
        $crate::Entry { name: $name, bounds: $bounds, thread }
    }};
}

/// Declares an [`Entry`] called `$name` that runs `$body`, a function of `&$args`, on every thread.
#[cfg(target_arch = "nvptx64")]
#[macro_export]
macro_rules! entry {
    ($name:expr, $args:ty, $bounds:expr, $body:expr) => {{
        const ENTRY_BOUNDS: $crate::Bounds = $bounds;
        #[unsafe(export_name = $name)]
        extern "ptx-kernel" fn thread(args: $args) {
            // The other target's entries stay empty and unmarked, and the build drops them.
            if const { ENTRY_BOUNDS.arch as u8 == $crate::support::TARGET as u8 } {
                $crate::support::mark_bounds::<{ ENTRY_BOUNDS.threads }, { ENTRY_BOUNDS.blocks_per_sm }>();
                let body: fn(&$args) = $body;
                body(&args)
            }
        }
        $crate::Entry { name: $name, bounds: ENTRY_BOUNDS }
    }};
}

/// What [`entry!`](crate::entry!) expands to on the device.
pub mod support {
    /// The target being compiled.
    #[cfg(target_arch = "nvptx64")]
    pub const TARGET: super::Arch = if cfg!(hopper) { super::Arch::Sm90 } else { super::Arch::Sm80 };

    /// Leaves a comment that the build turns into `.maxntid` and `.minnctapersm`.
    #[cfg(target_arch = "nvptx64")]
    pub fn mark_bounds<const THREADS: u32, const BLOCKS: u32>() {
        // SAFETY: the text is a comment.
        unsafe {
            core::arch::asm!("// launch bounds {} {}", const THREADS, const BLOCKS, options(nomem, nostack))
        }
    }
}
