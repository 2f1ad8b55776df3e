//! Asynchronous operations that are committed in groups and waited for by count.
//!
//! Their data moves at once. What lasts is their claim on shared memory, which makes an early access a race.

use super::LANES;
use super::access::Access;
use super::fault::{Checked, ensure};
use super::memory::{check_aligned, read_global};
use super::order::Stamp;
use super::scheduler::{Cluster, checked, with_cluster};
use std::collections::VecDeque;
use std::ops::Range;

/// The kinds of operation, each with groups of its own.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Queue {
    /// A thread's `cp.async` writes.
    Copy,
    /// The reads of a thread's bulk stores.
    Store,
    /// The reads of a warp's `wgmma`s. Use it inside a `warp_collective`, so once for the warp.
    Mma,
}

struct Claim {
    group: u32,
    address: u32,
    len: usize,
}

#[derive(Default)]
pub(super) struct Groups {
    claims: VecDeque<Claim>,
    committed: u32,
}

impl Groups {
    fn add(&mut self, address: u32, len: usize) {
        self.claims.push_back(Claim { group: self.committed, address, len });
    }

    /// The oldest claim outside the open group and the newest `pending` committed ones.
    fn retire(&mut self, pending: u32) -> Option<Claim> {
        self.claims.pop_front_if(|claim| self.committed - claim.group > pending)
    }
}

impl Cluster<'_> {
    fn groups(&mut self, queue: Queue) -> &mut Groups {
        match queue {
            Queue::Copy => &mut self.threads[self.current].copies,
            Queue::Store => &mut self.threads[self.current].stores,
            Queue::Mma => &mut self.warps[self.current / LANES].mmas,
        }
    }

    /// Shared memory goes to another block after an exit, so nothing may still be reading it.
    pub(super) fn check_reads_retired(&mut self) -> Checked {
        for (queue, name) in [(Queue::Store, "a bulk store"), (Queue::Mma, "a `wgmma`")] {
            let retired = self.groups(queue).claims.is_empty();
            ensure!(
                retired,
                ExitedBlock,
                "the thread exits while {name} of its own still reads shared memory"
            );
        }
        Ok(())
    }
}

/// `cp.async`: copies the `used` bytes, and fills the rest of `size` with `after`. Those before them are not read, and become NaN.
pub(crate) fn copy_async(to: u32, from: u64, size: usize, used: Range<u32>, after: u8) {
    let (valid, stray) = (used.end, used.start.min(used.end) as usize);
    checked(|_| {
        ensure!(valid as usize <= size, Misuse, "a {size}-byte `cp.async` with {valid} valid bytes");
        check_aligned(to.into(), size)?;
        check_aligned(from, size)
    });
    let bytes = &mut [after; 16][..size];
    bytes[..stray].fill(u8::MAX);
    read_global(from + stray as u64, &mut bytes[stray..valid as usize]);
    checked(|cluster| {
        cluster.groups(Queue::Copy).add(to, size);
        let stamp = Stamp { agent: cluster.current as u32, time: Stamp::IN_FLIGHT };
        cluster.write_shared(cluster.rank, to, bytes, stamp)
    });
}

/// Fills `bytes` from this block's shared memory. A write to the range is a race until [`wait_groups`]
/// retires the read, and after that unless it is ordered after the wait.
pub(crate) fn read_shared_async(queue: Queue, address: u32, bytes: &mut [u8]) {
    checked(|cluster| {
        let (view, len) = (cluster.order.view(cluster.current), bytes.len());
        // A product takes whole tiles, also where the sums of some lines are dropped.
        match cluster.blocks[cluster.rank].shared.begin_read(address, len, &view, matches!(queue, Queue::Mma))
        {
            Ok(source) => bytes.copy_from_slice(source),
            Err(hazard) => return Err(cluster.explain(hazard, Access::Read, address, len)),
        }
        cluster.groups(queue).add(address, len);
        Ok(())
    });
}

/// Closes the open group, even if it is empty.
pub(crate) fn commit_group(queue: Queue) {
    with_cluster(|cluster| cluster.groups(queue).committed += 1);
}

/// Completes all committed groups but the newest `pending`.
pub(crate) fn wait_groups(queue: Queue, pending: u32) {
    with_cluster(|cluster| {
        while let Some(Claim { address, len, .. }) = cluster.groups(queue).retire(pending) {
            let (shared, view) =
                (&mut cluster.blocks[cluster.rank].shared, cluster.order.view(cluster.current));
            match queue {
                Queue::Copy => shared.end_write(address, len, view.now),
                Queue::Store | Queue::Mma => shared.end_read(address, len, &view),
            }
        }
    });
}
