//! Choosing the threads that share a row.
//!
//! On one device that depends on the row's width alone, never on its address or on the number of rows. So a row gives the same bits
//! in any view and in any batch.

use warpsmith_blocks::element::Type;
use warpsmith_blocks::row::{
    CACHE_THREADS, MAX_CLUSTER, Mapping, Residence, cache_bytes, column_sums_bytes, lookahead_bytes,
    subwarp_log2, window_bytes,
};
use warpsmith_simt::Capabilities;
use warpsmith_simt::warp::WARP_SIZE;

/// Small teams share a block of about this many threads.
const BLOCK_THREADS: u32 = 128;
/// What a thread spends on a row besides its packs, as a number of those.
const SETUP_PACKS: usize = 3;
/// A packed team that is larger than this wastes little of the usual share, which needs the fewest registers.
const MOST_RESIZED_THREADS: u32 = 16;
/// A ragged row that needs more threads leaves its multiprocessor too few blocks, and a cluster does better:
/// one that holds it in registers, and one that caches it.
const MOST_RAGGED_THREADS: [u32; 2] = [256, 160];
/// Blocks of this size share a multiprocessor, so that one loads while another waits for its cluster.
const CLUSTER_BLOCK_THREADS: usize = 256;
/// A block's part of a cached row. Several such blocks share a multiprocessor.
const USUAL_CACHED_BYTES: usize = 32 << 10;
/// Packs for each thread, over which its reductions are amortised: of a spread row, and of a packed one.
const CACHED_SLOTS: [usize; 2] = [10, 8];

/// `threads` in each of `blocks`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Team {
    pub mapping: Mapping,
    pub threads: u32,
    pub blocks: u32,
}

impl Team {
    /// Among a kernel's `mappings`, the first of which is its usual packed one. It may lack the one for a streamed row.
    pub fn choose(
        width: usize,
        packed: bool,
        element: Type,
        mappings: impl Iterator<Item = Mapping>,
        device: Capabilities,
    ) -> Self {
        let mut mappings = mappings.peekable();
        let budget = mappings.peek().expect("a row kernel has mappings").budget;
        let [cluster, streamed] =
            [Residence::Cluster, Residence::Streamed].map(|at| Mapping::new(packed, at, budget));
        let in_block = mappings
            .filter(|mapping| mapping.packed == packed && mapping.residence == Residence::Block)
            .filter_map(|mapping| Self::in_block(mapping, width.div_ceil(element.lanes()), element))
            .min_by_key(|team| {
                let is_spread = !packed && !team.mapping.is_ragged();
                (!is_spread, team.threads as usize * (SETUP_PACKS + team.mapping.slots(element)))
            });
        let in_cluster = || {
            Self::clustered(cluster, width, element, device.cluster_blocks.min(MAX_CLUSTER) as usize)
                .filter(|team| device.admit(cluster.bounds(), team.shared_bytes(width, element, 1)))
        };
        match in_block {
            Some(team)
                if packed
                    || budget.persistent
                    || team.threads <= MOST_RAGGED_THREADS[usize::from(cluster.is_cached())] =>
            {
                team
            }
            _ => in_cluster()
                .or(in_block)
                .unwrap_or_else(|| Self::rounded(streamed, streamed.budget.threads as usize, 1)),
        }
    }

    /// The team within a block that holds so many `packs`, if there is one.
    fn in_block(mapping: Mapping, packs: usize, element: Type) -> Option<Self> {
        // Neighbours move whole sectors, and fewer lines at a time. Ragged rows get there through their window.
        let neighbours = match packs {
            _ if !mapping.packed => 1,
            ..=4 if mapping.budget.persistent => packs.max(1),
            ..=2 => 1,
            3..=7 => 2,
            _ => 4,
        };
        let needed = packs.div_ceil(mapping.slots(element)).max(neighbours);
        let most = if mapping.packed && mapping.is_resized() {
            MOST_RESIZED_THREADS
        } else {
            mapping.budget.threads
        };
        // A spread team is whole warps, which a narrower row would leave mostly idle.
        let is_spread = !mapping.packed && !mapping.is_ragged();
        let fewest = if is_spread { WARP_SIZE as usize / 2 + 1 } else { 0 };
        (fewest..=most as usize).contains(&needed).then(|| Self::rounded(mapping, needed, 1))
    }

    /// The team of up to `most_blocks` that keeps the whole row, if there is one.
    fn clustered(mapping: Mapping, width: usize, element: Type, most_blocks: usize) -> Option<Self> {
        let (packs, bytes) = (width.div_ceil(element.lanes()), width * element.size());
        if most_blocks < 2 {
            None
        } else if mapping.is_cached() {
            let blocks = bytes.div_ceil(USUAL_CACHED_BYTES).next_power_of_two().clamp(2, most_blocks);
            let threads = packs.div_ceil(blocks * CACHED_SLOTS[usize::from(mapping.packed)]);
            (bytes <= Capabilities::HOPPER.shared_bytes as usize * blocks)
                .then(|| Self::rounded(mapping, threads.min(CACHE_THREADS as usize), blocks))
        } else {
            let needed = packs.div_ceil(mapping.slots(element));
            let preferred = needed.div_ceil(CLUSTER_BLOCK_THREADS).min(most_blocks);
            let blocks = needed.div_ceil(mapping.budget.threads as usize).max(preferred).next_power_of_two();
            (blocks <= most_blocks).then(|| Self::rounded(mapping, needed.div_ceil(blocks), blocks))
        }
    }

    /// The shared memory of a block with so many `teams`.
    pub fn shared_bytes(&self, width: usize, element: Type, teams: u32) -> u32 {
        let &Self { mapping, threads, blocks } = self;
        let warps = threads * teams / WARP_SIZE;
        let outgoing = if mapping.is_ragged() { warps * window_bytes(mapping.slots(element)) } else { 0 };
        let rows = if mapping.is_cached() {
            let slots = width.div_ceil((blocks * threads) as usize * element.lanes());
            cache_bytes(threads, slots as u32, mapping.packed)
        } else if mapping.budget.persistent {
            lookahead_bytes(threads * teams, mapping, element)
                .max(column_sums_bytes(threads * teams, element))
        } else {
            0
        };
        mapping.reduction_bytes() + outgoing + rows
    }

    /// The smallest team that a kernel can have, with at least so many `threads`.
    fn rounded(mapping: Mapping, threads: usize, blocks: usize) -> Self {
        // Whole warps would leave a quarter of the threads idle at a width such as 768.
        let splits_warps = mapping.packed && mapping.residence == Residence::Block;
        let threads = match threads as u32 {
            17..=24 if splits_warps && !mapping.budget.persistent => 24,
            threads @ ..WARP_SIZE => threads.next_power_of_two(),
            threads @ ..BLOCK_THREADS if splits_warps => threads.next_multiple_of(WARP_SIZE / 2),
            threads => threads.next_multiple_of(WARP_SIZE),
        };
        Self { mapping, threads, blocks: blocks as u32 }
    }

    /// How many teams a block has, which is whole warps.
    pub fn per_block(&self, rows: usize, multiprocessors: u32) -> u32 {
        let (budget, fewest) = (self.mapping.budget, WARP_SIZE >> subwarp_log2(self.threads));
        if self.mapping.is_clustered() {
            1
        } else if budget.persistent {
            // Large blocks leave fewer partial sums, but the rows should still reach every multiprocessor.
            let teams =
                rows.div_ceil(multiprocessors as usize).clamp(1, (budget.threads / self.threads) as usize);
            (teams as u32).next_multiple_of(fewest)
        } else {
            (BLOCK_THREADS / (fewest * self.threads)).max(1) * fewest
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use warpsmith_blocks::row::Budget;
    use warpsmith_simt::Arch;

    #[test]
    fn a_team_that_holds_its_row_has_room_for_it() {
        let widths =
            (0..600).chain((600..600_000).step_by(97)).chain((10..20).flat_map(|n| [1 << n, (1 << n) + 8]));
        let lesser =
            |cluster_blocks| Capabilities { arch: Arch::Sm90, cluster_blocks, ..Capabilities::PORTABLE };
        let devices = [Capabilities::HOPPER, lesser(8), lesser(2), Capabilities::PORTABLE];
        let rows = widths.flat_map(|width| [Type::Bf16, Type::F32, Type::F64].map(|t| (width, t)));
        for ((width, element), device) in rows.flat_map(|row| devices.map(|device| (row, device))) {
            for budget in [
                Budget::ONE_ROW,
                Budget::SUM_OF_ROWS,
                Budget::TWO_ROWS,
                Budget::FUSED,
                Budget::TWO_LONG_ROWS,
                Budget::COLUMN_SUMS,
            ] {
                let usual = [true, false].map(|packed| Mapping::new(packed, Residence::Block, budget));
                let resized =
                    usual.into_iter().flat_map(|mapping| [2, 6].map(|slots| mapping.with_slots(slots)));
                let spread = budget.persistent.then_some(Mapping::spread(budget));
                let mappings =
                    usual.into_iter().chain(resized.filter(|_| budget == Budget::ONE_ROW)).chain(spread);
                let team = Team::choose(width, width % element.lanes() == 0, element, mappings, device);
                let room =
                    (team.threads * team.blocks) as usize * team.mapping.slots(element) * element.lanes();
                assert!(room >= width || team.mapping.held_slots(element) == 0, "{width}: {team:?}");
                let first_packs = (team.threads * team.blocks) as usize * element.lanes();
                assert!(first_packs <= width || !team.mapping.is_cached(), "{width}: {team:?}");
                assert!(
                    team.threads <= team.mapping.bounds().threads && team.blocks <= device.cluster_blocks,
                    "{width}: {team:?}"
                );
                for rows in [1, 3, 1000, 1 << 20] {
                    let teams = team.per_block(rows, 132);
                    assert!(
                        team.shared_bytes(width, element, teams) <= device.shared_bytes,
                        "{width}: {team:?}"
                    );
                    let block = teams * team.threads;
                    assert!(
                        block.is_multiple_of(WARP_SIZE) && block <= team.mapping.bounds().threads,
                        "{width}: {team:?}"
                    );
                }
            }
        }
    }
}
