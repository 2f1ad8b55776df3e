//! Checks a launch against the hardware's limits, and spreads its clusters over the cores.

use super::fault::{Fault, FaultKind};
use super::footprint::{Footprints, Race};
use super::ledger::Ledger;
use super::stacks::Stacks;
use super::workers::Workers;
use super::{lock, scheduler};
use crate::{Capabilities, Entry, Geometry};
use rayon::{ThreadPool, ThreadPoolBuilder};
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::{mem, thread};

pub(super) const MAX_CLUSTER: u32 = Capabilities::HOPPER.cluster_blocks;
/// Blocks are numbered in 32 bits. So many would take hours.
const MAX_BLOCKS: u64 = i32::MAX as u64;
/// A launch of no more threads is over before another core would wake.
const INLINE_THREADS: u32 = 256;

/// Private, because a worker may block on the stack pool. If it cannot start, callers do all the work.
static WORKERS: LazyLock<Option<ThreadPool>> =
    LazyLock::new(|| ThreadPoolBuilder::new().thread_name(|i| format!("warpsmith-cpu-{i}")).build().ok());

/// A range of host memory that a launch may touch. Regions may overlap, and an access must lie within one.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    /// The address of its first byte.
    pub start: u64,
    /// Its length in bytes.
    pub len: usize,
    /// Whether the launch may store to it.
    pub writable: bool,
    /// Whether a thread may touch it before its wait for the previous kernel.
    pub is_ready: bool,
}

/// What all clusters of a launch share.
pub(super) struct Launch<'a> {
    pub entry: &'a Entry,
    pub geometry: Geometry,
    pub args: *const (),
    pub regions: &'a [Region],
    /// The global accesses of the clusters that use atomics.
    pub ledger: Mutex<Ledger>,
    pub workers: Workers,
    clusters: u32,
    /// The next cluster to start.
    next: AtomicU32,
    faults: Mutex<Vec<Fault>>,
    footprints: Mutex<Footprints>,
}

// SAFETY: `args` is only read, and the caller of `launch` keeps it valid until every worker is done.
// The other fields are `Sync`.
unsafe impl Sync for Launch<'_> {}

impl Launch<'_> {
    /// Whether any byte of `range` is in a writable region. Only those can be raced on.
    #[inline]
    pub fn may_write(&self, range: &Range<u64>) -> bool {
        let overlaps =
            |region: &Region| range.start < region.start + region.len as u64 && region.start < range.end;
        self.regions.iter().any(|region| region.writable && overlaps(region))
    }

    /// An address in a writable region, as a message names it.
    pub fn place_in_output(&self, address: u64) -> String {
        let holds =
            |region: &&Region| region.writable && address.wrapping_sub(region.start) < region.len as u64;
        let offset = self.regions.iter().find(holds).map_or(0, |region| address - region.start);
        format!("{address:#x}, offset {offset} in an output,")
    }

    /// Runs clusters until none is left.
    fn work<'s>(&'s self, spares: &'s thread::Scope<'s, '_>, is_spare: bool) {
        let has_more = || self.next.load(Relaxed) < self.clusters;
        if !is_spare && !has_more() {
            return;
        }
        let recruit =
            || has_more() && thread::Builder::new().spawn_scoped(spares, || self.work(spares, true)).is_ok();
        // Stacks come before a cluster: those that hold the stacks may be spinning until that cluster runs.
        let threads = self.geometry.block.count() as u32 * self.geometry.cluster;
        let mut stacks = if is_spare { Stacks::spare() } else { Stacks::reserve(threads) };
        self.workers.join(is_spare);
        let (mut own, mut has_fault) = (Footprints::default(), false);
        // Clusters start in order and run to their end unless they spin, so the first faulty one is found.
        while let index = self.next.fetch_add(1, Relaxed)
            && index < self.clusters
        {
            if let Err(fault) = scheduler::run(self, index, &mut stacks, &mut own, &recruit) {
                self.next.store(self.clusters, Relaxed);
                lock(&self.faults).push(fault);
                has_fault = true;
            }
        }
        drop(stacks);
        self.workers.leave(has_fault);
        lock(&self.footprints).append(own);
    }

    /// A race in global memory of a cluster that uses no atomics.
    fn race(&self) -> Option<Fault> {
        let footprints = mem::take(&mut *lock(&self.footprints));
        let (block, access, address, other) = match footprints.race_with(&lock(&self.ledger)) {
            Some((block, access, theirs)) => {
                let other = theirs.cluster * self.geometry.cluster;
                (
                    block,
                    access,
                    theirs.address,
                    format!("nothing orders the {} by block {other}", theirs.access),
                )
            }
            None => {
                let Race { block, access, address, writer } = footprints.race()?;
                (block, access, address, format!("block {writer} writes"))
            }
        };
        let detail = format!("a {access} at {} where {other}", self.place_in_output(address));
        Some(Fault { kernel: self.entry.name, block, thread: 0, kind: FaultKind::GlobalRace, detail })
    }
}

/// Runs `entry` to its end, posing as a `device` that can do no more. Several threads may launch at once.
///
/// # Errors
///
/// The launch does not suit the device, or the kernel has a fault. Its writes up to the fault remain.
///
/// # Safety
///
/// `args` points to the entry's argument struct. Each region is valid for reads, and for writes if it is
/// writable. Nothing else writes what the kernel reads or touches what it writes, and its blocks do not race.
pub unsafe fn launch(
    entry: &Entry,
    geometry: Geometry,
    device: Capabilities,
    args: *const (),
    regions: &[Region],
) -> Result<(), Fault> {
    if let Err(detail) = admit(entry, geometry, device) {
        return Err(Fault { kernel: entry.name, block: 0, thread: 0, kind: FaultKind::Refused, detail });
    }
    let (blocks, threads) = (geometry.grid.count() as u32, geometry.block.count() as u32);
    let clusters = blocks / geometry.cluster;
    let (ledger, next, faults, footprints) = Default::default();
    let workers = Workers::new(threads * geometry.cluster);
    let launch =
        Launch { entry, geometry, args, regions, ledger, workers, clusters, next, faults, footprints };
    thread::scope(|spares| {
        if blocks.saturating_mul(threads) > INLINE_THREADS
            && let Some(pool) = &*WORKERS
        {
            pool.in_place_scope(|scope| {
                for _ in 1..pool.current_num_threads().min(clusters as usize) {
                    scope.spawn(|_| launch.work(spares, false));
                }
                launch.work(spares, false);
            });
        } else {
            launch.work(spares, false);
        }
    });
    let first = lock(&launch.faults).drain(..).min_by_key(|fault| fault.block);
    first.or_else(|| launch.race()).map_or(Ok(()), Err)
}

fn admit(entry: &Entry, geometry: Geometry, device: Capabilities) -> Result<(), String> {
    geometry.check(entry.bounds, device).map_err(|refusal| refusal.to_string())?;
    match geometry.grid.count() {
        ..=MAX_BLOCKS => Ok(()),
        blocks => Err(format!("the CPU executor runs at most {MAX_BLOCKS} blocks, not {blocks}")),
    }
}
