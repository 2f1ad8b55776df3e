//! The CPU executor passes correct kernels, and names each kind of fault in a kernel that has it planted.

mod atomics;
mod clusters;
mod global;
mod launches;
mod memory;
mod ordering;
mod pipelines;
mod shapes;
mod spins;
mod synchronisation;

use warpsmith_simt::cpu::{self, Fault, FaultKind, Region};
use warpsmith_simt::{Arch, Bounds, Capabilities, Dim3, Entry, Geometry, Global, Shared, entry, thread};

/// Words in each operand.
const LEN: usize = 1024;
/// The word of the input that may be read before the wait for the previous kernel.
const READY: usize = 500;
const SHARED_BYTES: u32 = 4096;

struct Args<'a> {
    /// Read-only. Each word is its own index.
    input: Global<u32>,
    output: Global<u32>,
    body: &'a (dyn Fn(&Args) + Sync),
}

static AMPERE: Entry = entry!("ampere", Args, bounds(Arch::Sm80), |args| (args.body)(args));
static HOPPER: Entry = entry!("hopper", Args, bounds(Arch::Sm90a), |args| (args.body)(args));
static EARLY: Entry =
    entry!("early", Args, Bounds { waits_itself: true, ..bounds(Arch::Sm90) }, |args| (args.body)(args));

const fn bounds(arch: Arch) -> Bounds {
    Bounds::new(arch, 512, 1)
}

#[allow(unused_unsafe)]
fn at(address: u64) -> Global<u32> {
    // SAFETY: only the executor uses the pointer, and it checks every access.
    unsafe { Global::at(address) }
}

#[repr(align(16))]
struct Operand([u32; LEN]);

/// The output, or the fault, and the entry that gave it.
struct Outcome(Result<Vec<u32>, Fault>, &'static Entry);

fn launch(
    entry: &'static Entry,
    geometry: Geometry,
    device: Capabilities,
    body: impl Fn(&Args) + Sync,
) -> Outcome {
    // The gap keeps a stray access to one operand out of the other.
    let mut memory = [0, 1, 2].map(|_| Operand(std::array::from_fn(|i| i as u32)));
    memory[2].0.fill(0);
    let [input, _, output] = memory.each_mut().map(|operand| operand.0.as_mut_ptr() as u64);
    let regions = [(input, false), (output, true)].map(|(start, writable)| Region {
        start,
        len: 4 * LEN,
        writable,
        is_ready: false,
    });
    let ready = Region { start: input + 4 * READY as u64, len: 4, writable: false, is_ready: true };
    let regions = [regions[0], regions[1], ready];
    let args = Args { input: at(input), output: at(output), body: &body };
    // SAFETY: both entries take an `Args`, and the regions are this function's own arrays.
    let result = unsafe { cpu::launch(entry, geometry, device, (&raw const args).cast(), &regions) };
    Outcome(result.map(|()| memory[2].0.to_vec()), entry)
}

/// Runs an sm_80 kernel.
fn run(blocks: impl Into<Dim3>, threads: impl Into<Dim3>, body: impl Fn(&Args) + Sync) -> Outcome {
    launch(
        &AMPERE,
        Geometry::new(blocks, threads).with_shared_bytes(SHARED_BYTES),
        Capabilities::PORTABLE,
        body,
    )
}

/// Runs a Hopper kernel on one cluster.
fn run_cluster(blocks: u32, threads: u32, body: impl Fn(&Args) + Sync) -> Outcome {
    launch(
        &HOPPER,
        Geometry::new(blocks, threads).with_cluster(blocks).with_shared_bytes(SHARED_BYTES),
        Capabilities::HOPPER,
        body,
    )
}

impl Outcome {
    #[track_caller]
    fn gives(self, expected: impl IntoIterator<Item = u32>) {
        let mut expected = Vec::from_iter(expected);
        expected.resize(LEN, 0);
        assert_eq!(self.0.expect("the kernel is correct"), expected);
    }

    /// Asserts the fault, and that its message names the kernel and has `words`.
    #[track_caller]
    fn fails(self, kind: FaultKind, (block, thread): (u32, u32), words: &str) {
        let Err(fault) = self.0 else { panic!("the planted fault went unnoticed") };
        let message = fault.to_string();
        let found = (fault.kind, fault.kernel, fault.block, fault.thread);
        assert_eq!(found, (kind, self.1.name, block, thread), "{message}");
        assert!(message.contains(self.1.name) && message.contains(words), "{message}");
    }

    /// As [`fails`](Self::fails), where the order of the blocks decides who is blamed.
    #[track_caller]
    fn fails_somewhere(self, kind: FaultKind, words: &str) {
        let place = self.0.as_ref().err().map_or((0, 0), |fault| (fault.block, fault.thread));
        self.fails(kind, place, words);
    }
}

fn me() -> u32 {
    thread::thread_idx_x()
}

/// Whether the running thread is this one.
fn is(block: u32, thread: u32) -> bool {
    (thread::block_idx_x(), me()) == (block, thread)
}

fn slot(index: u32) -> Shared<u32> {
    Shared::base().offset(index)
}

impl Args<'_> {
    fn word(&self, index: u32) -> Global<u32> {
        self.output.offset(index as usize)
    }

    /// Writes the running thread's word of the output.
    fn emit(&self, value: u32) {
        self.output.offset(thread::index() as usize).store(value);
    }
}
