//! Checks a launch against the hardware's limits, and spreads its clusters over the cores.

use super::fault::{Checked, Fault, ensure};
use super::scheduler;
use super::stacks::Stacks;
use crate::warp::WARP_SIZE;
use crate::{Arch, Entry, Geometry};
use rayon::{ThreadPool, ThreadPoolBuilder};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, PoisonError};

pub(super) const MAX_THREADS: u32 = 1024;
pub(super) const MAX_CLUSTER: u32 = 16;
const MAX_BLOCKS: u32 = i32::MAX as u32;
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
}

/// What all clusters of a launch share.
pub(super) struct Launch<'a> {
    pub entry: &'a Entry,
    pub geometry: Geometry,
    pub args: *const (),
    pub regions: &'a [Region],
}

// SAFETY: `args` is only read, and the caller of `launch` keeps it valid until every worker is done.
unsafe impl Sync for Launch<'_> {}

/// Runs `entry` to its end, posing as a GPU of `arch`. Several threads may launch at once.
///
/// # Errors
///
/// The launch does not suit `arch`, or the kernel has a fault. Its writes up to the fault remain.
///
/// # Safety
///
/// `args` points to the entry's argument struct. Each region is valid for reads, and for writes if it is
/// writable. Nothing else writes what the kernel reads or touches what it writes, other blocks included.
pub unsafe fn launch(
    entry: &Entry,
    geometry: Geometry,
    arch: Arch,
    args: *const (),
    regions: &[Region],
) -> Result<(), Fault> {
    if let Err(refusal) = admit(entry, geometry, arch) {
        return Err(Fault {
            kernel: entry.name,
            block: 0,
            thread: 0,
            kind: refusal.kind,
            detail: refusal.detail,
        });
    }
    let launch = Launch { entry, geometry, args, regions };
    let clusters = geometry.blocks / geometry.cluster;
    let (next, faults) = (AtomicU32::new(0), Mutex::new(Vec::new()));
    let work = || {
        let mut stacks = None;
        // Clusters start in order and run to their end, so the first faulty one is always found.
        while let index = next.fetch_add(1, Relaxed)
            && index < clusters
        {
            let stacks = stacks.get_or_insert_with(|| Stacks::reserve(geometry.threads * geometry.cluster));
            if let Err(fault) = scheduler::run(&launch, index, stacks) {
                next.store(clusters, Relaxed);
                faults.lock().unwrap_or_else(PoisonError::into_inner).push(fault);
            }
        }
    };
    if geometry.blocks.saturating_mul(geometry.threads) > INLINE_THREADS
        && let Some(workers) = &*WORKERS
    {
        workers.in_place_scope(|scope| {
            for _ in 1..workers.current_num_threads().min(clusters as usize) {
                scope.spawn(|_| work());
            }
            work();
        });
    } else {
        work();
    }
    let faults = faults.into_inner().unwrap_or_else(PoisonError::into_inner);
    faults.into_iter().min_by_key(|fault| fault.block).map_or(Ok(()), Err)
}

fn admit(
    entry: &Entry,
    Geometry { blocks, threads, cluster, shared_bytes }: Geometry,
    arch: Arch,
) -> Checked {
    let (max_shared, max_cluster) = match arch {
        // The least of any GPU that runs sm_80 code.
        Arch::Sm80 => (99 << 10, 1),
        Arch::Sm90 => (227 << 10, MAX_CLUSTER),
    };
    let max_threads = entry.bounds.threads.min(MAX_THREADS);
    ensure!(
        entry.bounds.arch <= arch,
        Refused,
        "it needs {:?}, and the device is {arch:?}",
        entry.bounds.arch
    );
    ensure!(
        (1..=max_threads).contains(&threads) && threads.is_multiple_of(WARP_SIZE),
        Refused,
        "a block has whole warps and at most {max_threads} threads, not {threads}"
    );
    ensure!(
        (1..=max_cluster).contains(&cluster),
        Refused,
        "a cluster on {arch:?} has 1 to {max_cluster} blocks, not {cluster}"
    );
    ensure!(
        (1..=MAX_BLOCKS).contains(&blocks) && blocks.is_multiple_of(cluster),
        Refused,
        "a grid has 1 to {MAX_BLOCKS} blocks in whole clusters of {cluster}, not {blocks}"
    );
    ensure!(
        shared_bytes <= max_shared,
        Refused,
        "a block on {arch:?} has at most {max_shared} bytes of shared memory, not {shared_bytes}"
    );
    Ok(())
}
