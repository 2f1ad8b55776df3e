//! Products whose rows are in groups, each with a `B` of its own: the experts of a mixture.
//!
//! Only the device knows how large the groups are. So a short kernel, [`plan`], checks their offsets and lists their tiles,
//! and the schedules read that.

use super::epilogue::Matrix;
use super::hopper::{self, Need};
use super::{Origin, Schedule, Tiled, Work, portable};
use crate::block::{self, REDUCTION_BYTES};
use crate::divisor::Divisor;
use crate::ids::Ids;
use crate::tile::{Tile, TileCopy, ragged};
use core::ops::Range;
use warpsmith_simt::mbarrier::Mbarrier;
use warpsmith_simt::tma::TensorMap;
use warpsmith_simt::{Arch, Bounds, Global, Plain, Shared, thread};

/// The launch bounds of [`plan`].
pub const PLAN_BOUNDS: Bounds = Bounds::new(Arch::Sm80, 256, 1);
/// Its shared memory.
pub const PLAN_SHARED_BYTES: u32 = 2 * REDUCTION_BYTES;
/// The rows of tiles in a band, as in [`Tiling`](super::Tiling).
const BAND: u32 = 16;

/// For a row of tiles: its group, the row at which that ends, and the first row and first row of tiles of its band.
type Listed = [u32; 4];

/// The arguments of [`plan`], for fewer than 2^31 rows.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PlanArgs {
    /// Where each group starts, and where the last ends. Their limit is one more than the rows.
    pub offsets: Ids,
    /// Receives each group's first row and its end, unless it is null. They never overlap, whatever the offsets.
    pub spans: Global<[u32; 2]>,
    /// Receives the count of the rows of tiles and then each of them, unless it is null.
    pub list: Global<Listed>,
    /// A 16-bit result, whose rows outside all groups become 0.
    pub out: Matrix,
    /// Its columns, if it is present.
    pub columns: Divisor,
    /// How many there are.
    pub groups: u32,
    /// The rows of a tile.
    pub tile_rows: u32,
}

/// The kernel's body. Every block goes through all groups, and the first writes what it finds.
pub fn plan(args: &PlanArgs) {
    block::make_way();
    let (offsets, writes) = (&args.offsets, thread::block_idx_x() == 0);
    let offset = |index: u32| offsets.get(index as usize, writes).map(|row| row as u32);
    let first_row = offset(0).unwrap_or(0);
    let (mut rows_so_far, mut tiles_so_far) = (first_row, 0);
    for round in 0..args.groups.div_ceil(PLAN_BOUNDS.threads) {
        let group = round * PLAN_BOUNDS.threads + thread::thread_idx_x();
        let given = if group < args.groups { offset(group + 1) } else { None };
        let [start, last_end] =
            block::scan(0, given.unwrap_or(0), 0, u32::max).map(|row| row.max(rows_so_far));
        if let Some(end) = given {
            Ids { limit: end as usize + 1, ..*offsets }.check(start.into(), writes);
        }
        let end = given.unwrap_or(0).max(start);
        let tiles = (end - start).div_ceil(args.tile_rows);
        let [before, all] = block::scan(1, tiles, 0, |a, b| a + b);
        if writes && group < args.groups && !args.spans.is_null() {
            args.spans.offset(group as usize).store([start, end]);
        }
        for tile in 0..if writes && !args.list.is_null() { tiles } else { 0 } {
            let (first, band) = (tiles_so_far + before, tile / BAND * BAND);
            let listed = [group, end, start + band * args.tile_rows, first + band];
            args.list.offset((1 + first + tile) as usize).store(listed);
        }
        (rows_so_far, tiles_so_far) = (last_end, tiles_so_far + all);
    }
    if writes && thread::thread_idx_x() == 0 && !args.list.is_null() {
        args.list.store([tiles_so_far; 4]);
    }
    if args.out.is_present() {
        clear(args, 0..first_row as usize);
        clear(args, rows_so_far as usize..offsets.limit - 1);
    }
}

fn clear(PlanArgs { out, columns, .. }: &PlanArgs, rows: Range<usize>) {
    let mut index = rows.start * columns.get() + thread::index_1d() as usize;
    while index < rows.end * columns.get() {
        let (row, column) = columns.div_rem(index);
        out.start.cast().offset(row * out.strides[2] + column * out.strides[3]).store(0u16);
        index += (thread::grid_dim_x() * PLAN_BOUNDS.threads) as usize;
    }
}

/// The schedule of the tiles that [`plan`] lists. A group's `B` is the matrix with its index on the second batch axis.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Grouped {
    /// What the plan left.
    pub list: Global<Listed>,
    /// Tiles across the result.
    pub across: u32,
    /// Tiles along k.
    pub steps: u32,
}

impl Schedule for Grouped {
    const CUTS_ROWS: bool = true;

    fn reads_memory(&self) -> bool {
        true
    }

    fn count(&self) -> u32 {
        self.list.cast::<u32>().load() * self.across
    }

    fn work(&self, index: u32, [rows, columns]: [u32; 2]) -> Work {
        let [group, end, top, first] = self.list.offset(1 + (index / self.across.max(1)) as usize).load();
        let (in_band, band) = (index - first * self.across, (end - top).div_ceil(rows.max(1)).clamp(1, BAND));
        let corner = [top + in_band % band * rows, in_band / band * columns].map(|line| line as usize);
        Work {
            origins: [
                Origin { batch: [0, 0], line: corner[0] },
                Origin { batch: [0, group], line: corner[1] },
            ],
            result: [0, 0],
            corner,
            rows_end: end as usize,
            first_step: 0,
            steps: self.steps,
        }
    }
}

/// [`Tiled`] if the list is null, and otherwise [`Grouped`]: one entry for both, where a branch for each tile costs little.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct MaybeGrouped(pub Tiled, pub Grouped);

impl Schedule for MaybeGrouped {
    const CUTS_ROWS: bool = true;

    fn reads_memory(&self) -> bool {
        !self.1.list.is_null()
    }

    fn count(&self) -> u32 {
        if self.reads_memory() { self.1.count() } else { self.0.count() }
    }

    fn work(&self, index: u32, tile: [u32; 2]) -> Work {
        if self.reads_memory() { self.1.work(index, tile) } else { self.0.work(index, tile) }
    }
}

/// The schedule of the weights' gradients: each group has a result of its own, and k goes over its rows.
///
/// In place of batch indices, its origins have the group's first row and its end, for [`RowsOfGroup`].
#[derive(Clone, Copy)]
#[repr(C)]
pub struct OverGroups {
    /// Its second batch axis is the groups.
    pub tiles: Tiled,
    /// What the plan left.
    pub spans: Global<[u32; 2]>,
    /// The log2 of the rows in a step.
    pub depth_log2: u32,
    /// The steps of an empty group: 1 on Hopper, and otherwise 0.
    pub fewest_steps: u32,
}

impl Schedule for OverGroups {
    fn reads_memory(&self) -> bool {
        true
    }

    fn count(&self) -> u32 {
        self.tiles.count()
    }

    fn work(&self, index: u32, tile: [u32; 2]) -> Work {
        let work = self.tiles.work(index, tile);
        let span @ [start, end] = self.spans.offset(work.result[1] as usize).load();
        let steps = ((end - start + (1 << self.depth_log2) - 1) >> self.depth_log2).max(self.fewest_steps);
        Work { origins: work.corner.map(|line| Origin { batch: span, line }), first_step: 0, steps, ..work }
    }
}

/// The loader of a transposed factor for [`OverGroups`]. On Hopper its first map is a [`ragged`] one.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct RowsOfGroup<L>(pub L);

impl<T: Plain> hopper::Loader<T> for RowsOfGroup<ragged::Steps> {
    fn is_transposed(&self) -> bool {
        true
    }

    fn start(&self, [map, _]: [&TensorMap; 2], need: Need) -> impl FnMut(u32, Shared<T>, Mbarrier) {
        let (steps, [start, end], depth) = (self.0, need.origin.batch, Tile::<T, true>::DEPTH);
        move |step, tile, filled| {
            let row = start + step * depth;
            let [y, z, w] = steps.place([0, 0, row], (end - row) as i32, depth);
            for line in (0..need.lines / depth).map(|panel| panel * depth) {
                map.load([need.origin.line as u32 + line, y, z, w], tile.offset(line * depth), filled, None);
            }
        }
    }
}

impl<T: Plain> portable::Loader<T, true> for RowsOfGroup<portable::Dense> {
    type Cursor = TileCopy<T, true>;

    fn start(&self, Origin { batch: [start, end], line }: Origin, _: Range<usize>) -> Self::Cursor {
        self.0.start(Origin { batch: [0, 0], line }, start as usize..end as usize)
    }

    fn fill(
        &self,
        cursor: &mut Self::Cursor,
        tile: Tile<T, true>,
        lines: u32,
        threads: u32,
    ) -> impl Fn(u32) + use<T> {
        cursor.next_into(tile, lines, threads)
    }
}
