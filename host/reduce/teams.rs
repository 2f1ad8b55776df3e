//! Dividing a reduction among threads, so that any shape fills the device.

use warpsmith_blocks::divisor::Divisor;
use warpsmith_kernels::reduce::{THREADS, Teams};
use warpsmith_simt::warp::WARP_SIZE;

const BLOCK: usize = THREADS as usize;
const WARP: usize = WARP_SIZE as usize;
/// Blocks for each multiprocessor that keep it busy, and make the last wave a small share of the time.
const BLOCKS_TO_FILL: usize = 16;
/// A trip is a thread's loads in flight and the wait for them. This many take about as long as a launch.
const TRIPS_IN_A_LAUNCH: usize = 4;
/// After this many trips, merging a team's results costs next to nothing.
const TRIPS_IN_A_PART: usize = 8;
/// So many threads read a line of a row.
const ROW_NEIGHBOURS: usize = 8;
/// Bounds the chain of additions in a thread.
const MOST_TRIPS: usize = 16;

/// `outer * inner_items` independent items, each of which takes `accesses`, `slots` at a time.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub outer: usize,
    pub inner_items: usize,
    pub accesses: usize,
    pub slots: usize,
}

impl Work {
    pub fn divide(self, multiprocessors: u32) -> Teams {
        let Self { outer, inner_items, accesses, slots } = self;
        let (items, trips) = (outer * inner_items, accesses.div_ceil(slots).max(1));
        let threads_to_fill = multiprocessors as usize * BLOCKS_TO_FILL * BLOCK;
        // Rounding up cuts the usual sizes evenly, and leaves the next launch fewer parts.
        let trips_wanted = (items * trips / threads_to_fill).min(TRIPS_IN_A_PART).next_power_of_two();

        // Narrow tiles leave more of a block to share the axis, which is what a small problem needs.
        let widest = if trips_wanted == 1 && slots < WARP / 4 { WARP / 4 } else { WARP };
        let across = inner_items.next_power_of_two().min(widest);
        // A warp reads adjacent memory if it can. Many short rows do better with a few threads each, and more trips.
        let neighbours = if across == 1 && trips_wanted == TRIPS_IN_A_PART { ROW_NEIGHBOURS } else { WARP };
        let fewest = trips.next_power_of_two().min(neighbours / across);
        let down = trips.div_ceil(trips_wanted).next_power_of_two().clamp(fewest, BLOCK / across);

        let (tiles, trips) = (items.div_ceil(across), trips.div_ceil(down));
        let fills = 2 * tiles * across * down >= threads_to_fill;
        let is_whole = trips <= if fills { MOST_TRIPS } else { TRIPS_IN_A_LAUNCH };
        let parts = if is_whole { 1 } else { trips.div_ceil(trips_wanted) };
        Teams {
            items,
            inner_items: Divisor::new(inner_items),
            tiles: Divisor::new(tiles),
            parts,
            part_len: trips.div_ceil(parts) * down * slots,
            across_log2: across.ilog2(),
            down_log2: down.ilog2(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MULTIPROCESSORS: u32 = 132;

    fn works() -> impl Iterator<Item = Work> {
        let sizes = || [1usize, 2, 3, 9, 33, 500, 4096, 70_001, 1 << 24].into_iter();
        let shapes = sizes().flat_map(move |a| sizes().flat_map(move |b| sizes().map(move |c| [a, b, c])));
        shapes.filter(|shape| shape.iter().map(|size| size.ilog2()).sum::<u32>() < 40).flat_map(
            |[outer, inner_items, accesses]| {
                [4, 16].map(|slots| Work { outer, inner_items, accesses, slots })
            },
        )
    }

    #[test]
    fn parts_cover_the_axis_in_short_chains() {
        for work in works() {
            let teams = work.divide(MULTIPROCESSORS);
            assert_eq!(teams.parts, work.accesses.div_ceil(teams.part_len), "{work:?}");
            assert!(teams.part_len >> teams.down_log2 <= MOST_TRIPS * work.slots, "{work:?}");
            assert!(1 << (teams.across_log2 + teams.down_log2) <= THREADS, "{work:?}");
        }
    }

    #[test]
    fn large_problems_fill_the_device_at_any_aspect_ratio() {
        for work in works().filter(|work| work.outer * work.inner_items * work.accesses >= 1 << 24) {
            let teams = work.divide(MULTIPROCESSORS);
            let threads = (teams.items * teams.parts) << teams.down_log2;
            assert!(threads >= MULTIPROCESSORS as usize * 1024, "{work:?}: {teams:?}");
        }
    }
}
