//! Which threads take which rows.

use super::reduce::{Exchange, reduction_shared_bytes};
use super::share::Share;
use super::window::window_bytes;
use crate::divisor::ShortDivisor;
use crate::real::Scalar;
use core::cell::Cell;
use core::marker::PhantomData;
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Shared, cluster, thread};

/// The logarithm of the size of a subwarp: the neighbouring lanes of a warp that are sure to be in one team.
pub const fn subwarp_log2(team_threads: u32) -> u32 {
    (team_threads | WARP_SIZE).trailing_zeros()
}

/// The rows of a launch, and the size of the teams that take them.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Teams {
    pub(super) rows: usize,
    width: usize,
    pub(super) columns: Scalar,
    pub(super) per_column: Scalar,
    threads: u32,
    /// `2^20 / threads`, rounded up, which divides every thread index exactly.
    threads_inverse: u32,
    pub(super) subwarp_log2: u32,
    per_block: u32,
    /// Blocks or clusters in the grid.
    groups: u32,
    ahead: i32,
}

// A formula that could make teams of its own could stray from its row.
warpsmith_simt::host_only! {
    impl Teams {
        /// A team has `threads` in each of its blocks: a power of two below a warp, or whole warps. A packed row
        /// in one block may also have up to 16 half warps, or three quarters of a warp.
        ///
        /// Loads prefetch the row so many `ahead`, unless that is 0.
        pub fn new(rows: usize, width: usize, [threads, per_block, groups]: [u32; 3], ahead: u32) -> Self {
            let (columns, per_column) = (Scalar::new(width as f64), Scalar::new(1.0 / width as f64));
            let threads_inverse = (1u32 << 20).div_ceil(threads);
            let subwarp_log2 = subwarp_log2(threads);
            Self { rows, width, columns, per_column, threads, threads_inverse, subwarp_log2, per_block, groups, ahead: ahead as i32 }
        }
    }
}

impl Teams {
    /// Columns in every row.
    pub fn width(&self) -> usize {
        self.width
    }
}

/// The most bytes in one of the [`Parts`] of a row, which four warps hold.
pub const PART_BYTES: usize = 8 << 10;

/// How rows that are too wide for a team are cut up. All parts but the last have the width of the [`Teams`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Parts {
    /// Parts in a row.
    pub count: ShortDivisor,
    /// Columns in all of them.
    pub width: usize,
}

/// One of the [`Parts`] of each row.
#[derive(Clone, Copy)]
pub struct Part {
    /// Which it is.
    pub index: usize,
    /// Its first column.
    pub first: usize,
}

/// The threads that share a row, as one of them sees it.
pub struct Team<S: Share> {
    pub(super) teams: Teams,
    /// Which block or cluster of the grid has the team.
    pub(super) group: u32,
    /// Which of its block's teams it is.
    pub(super) in_block: u32,
    /// This thread's rank in the team.
    pub(super) member: u32,
    /// Threads in the team.
    pub(super) members: u32,
    pub(super) exchange: Exchange,
    share: PhantomData<S>,
    /// The address of the row that it caches.
    pub(super) cached: Cell<u64>,
}

impl<S: Share> Team<S> {
    /// This thread's team.
    pub fn new(teams: &Teams) -> Self {
        Self::in_group(teams, if S::CLUSTERED { cluster::index() } else { thread::block_idx_x() })
    }

    /// The same, where `teams` describes one of the `parts` of wider rows, and the grid has its blocks for each part.
    /// The team's rows are the [`Part`] that is returned.
    pub fn of_part(teams: &Teams, parts: &Parts) -> (Self, Part) {
        Self::of_part_in_block(teams, parts, thread::block_idx_x())
    }

    /// The same, for a second pass. It starts with what the first read last, which is still in the L2 cache.
    pub fn of_part_in_reverse(teams: &Teams, parts: &Parts) -> (Self, Part) {
        let teams = Teams { ahead: -teams.ahead, ..*teams };
        Self::of_part_in_block(&teams, parts, thread::grid_dim_x() - 1 - thread::block_idx_x())
    }

    fn of_part_in_block(teams: &Teams, parts: &Parts, block: u32) -> (Self, Part) {
        let (group, index) = parts.count.div_rem(block);
        let first = index as usize * teams.width;
        let teams = Teams { width: teams.width.min(parts.width - first), ..*teams };
        (Self::in_group(&teams, group), Part { index: index as usize, first })
    }

    fn in_group(teams: &Teams, group: u32) -> Self {
        let (thread, threads) = (thread::thread_idx_x(), teams.threads);
        let (in_block, member, members) = if S::CLUSTERED {
            (0, cluster::block_rank() * threads + thread, cluster::size() * threads)
        } else {
            let in_block = (thread * teams.threads_inverse) >> 20;
            (in_block, thread - in_block * threads, threads)
        };
        let exchange = Exchange::new::<S>(threads, teams.subwarp_log2, in_block);
        Self {
            teams: *teams,
            group,
            in_block,
            member,
            members,
            exchange,
            share: PhantomData,
            cached: Cell::new(0),
        }
    }

    /// The team's row, in a grid with a team for each.
    pub fn row(&self) -> Row<'_, S> {
        self.own_row(self.first_row_of_block() + self.in_block as usize)
    }

    /// Runs `visit` on the team's rows, in a persistent grid. All teams of a block
    /// make the same number of trips, so that none misses a barrier; a row past the last has no columns.
    #[inline]
    pub fn for_each_row(&self, mut visit: impl FnMut(Row<S>)) {
        let stride = self.stride();
        let (mut first, mut trips) = (self.first_row_of_block(), 0);
        while first < self.teams.rows {
            visit(self.own_row(first + self.in_block as usize));
            // Otherwise each operand's address would become a counter, with two registers of its own.
            trips += 1;
            first = self.first_row_of_block() + thread::opaque(trips) as usize * stride;
        }
    }

    /// This warp's room for ragged rows on their way out, which follows that of the reductions.
    pub(super) fn outgoing_area(&self) -> Shared<u8> {
        let before = thread::thread_idx_x() / WARP_SIZE * window_bytes(S::SLOTS);
        Shared::base().offset(reduction_shared_bytes(S::MOST_WARPS) + before)
    }

    /// Teams in a block.
    pub(super) fn per_block(&self) -> u32 {
        self.teams.per_block
    }

    /// A team's threads in a block.
    pub(super) fn threads(&self) -> u32 {
        self.teams.threads
    }

    /// A row that stands for the columns alone.
    pub fn columns(&self) -> Row<'_, S> {
        self.row_at(self.group as usize, true)
    }

    /// Teams in the grid.
    fn stride(&self) -> usize {
        self.teams.groups as usize * self.teams.per_block as usize
    }

    fn first_row_of_block(&self) -> usize {
        self.group as usize * self.teams.per_block as usize
    }

    /// A cluster is one team, so it has no others to keep company.
    fn own_row(&self, index: usize) -> Row<'_, S> {
        self.row_at(index, S::CLUSTERED || index < self.teams.rows)
    }

    fn row_at(&self, index: usize, exists: bool) -> Row<'_, S> {
        Row {
            team: self,
            index,
            end: if exists { self.teams.width } else { 0 },
            exists,
            whole_slots: 0,
            streams: false,
            loads_first: false,
        }
    }
}

/// One row, as one thread of its team sees it.
#[derive(Clone, Copy)]
pub struct Row<'a, S: Share> {
    pub(super) team: &'a Team<S>,
    pub(super) index: usize,
    /// The column at which passes end: 0 past the last row.
    pub(super) end: usize,
    exists: bool,
    /// A constant that says that so many held packs count as whole.
    pub(super) whole_slots: usize,
    /// A constant that [`streaming`](Self::streaming) sets.
    pub(super) streams: bool,
    /// A constant that [`loading_first`](Self::loading_first) sets.
    pub(super) loads_first: bool,
}

impl<S: Share> Row<'_, S> {
    /// Which row this is.
    pub fn index(self) -> usize {
        self.index
    }

    /// Columns in every row.
    pub fn width(self) -> usize {
        self.team.teams.width
    }

    /// Whether this is one of the launch's rows, rather than a trip made to keep barriers company.
    pub fn exists(self) -> bool {
        self.exists
    }

    /// The row that loads prefetch, and whether there is one.
    pub fn ahead(self) -> (usize, bool) {
        let Teams { ahead, rows, .. } = self.team.teams;
        let index = self.index.wrapping_add(ahead as usize);
        (index, (ahead != 0) & (index < rows))
    }

    /// The same row, without the packs that start at column `end` or later.
    pub fn until(self, end: usize) -> Self {
        Self { end: self.end.min(end), ..self }
    }

    /// The same row, for loads and stores that the caches should give up first. Only a packed row takes the hint.
    pub fn streaming(self) -> Self {
        Self { streams: S::PACKED, ..self }
    }

    /// The same row, for a store of values that load, such as weights. No load passes a store, so a few packs are
    /// worked out before any is written. With branches in the values, that takes too many registers.
    pub fn loading_first(self) -> Self {
        Self { loads_first: true, ..self }
    }

    /// The same row, for values in registers that are harmless outside it, and so need no masks.
    pub(super) fn padded(self) -> Self {
        self.with_whole(S::SLOTS)
    }

    /// The same row, whose first `slots` count as whole.
    pub(super) fn with_whole(self, slots: usize) -> Self {
        Self { whole_slots: slots, ..self }
    }

    /// The row that a persistent team takes after this one.
    pub(super) fn next(self) -> Self {
        let index = self.index + self.team.stride();
        self.team.row_at(index, index < self.team.teams.rows)
    }
}
