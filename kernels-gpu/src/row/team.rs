//! Which threads take which rows, and which columns of them.

use super::fragment::{Expression, Fragment};
use super::reduce::Exchange;
use super::share::{Array, Share, Slot};
use crate::real::Scalar;
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Plain, cluster, thread};

/// The logarithm of the size of a squad: the neighbouring lanes of a warp that are sure to be in one team.
pub const fn squad_log2(team_threads: u32) -> u32 {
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
    pub(super) squad_log2: u32,
    per_block: u32,
    /// Blocks or clusters in the grid.
    groups: u32,
}

impl Teams {
    /// A team has `threads` in each of its blocks: a power of two below a warp, or whole warps. A packed row
    /// in one block may also have up to 16 half warps.
    pub fn new(rows: usize, width: usize, threads: u32, per_block: u32, groups: u32) -> Self {
        let (columns, per_column) = (Scalar::new(width as f64), Scalar::new(1.0 / width as f64));
        let threads_inverse = (1u32 << 20).div_ceil(threads);
        let squad_log2 = squad_log2(threads);
        Self { rows, width, columns, per_column, threads, threads_inverse, squad_log2, per_block, groups }
    }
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
    pub(super) exchange: Exchange<S>,
}

impl<S: Share> Team<S> {
    /// This thread's team.
    pub fn new(teams: &Teams) -> Self {
        let (thread, threads) = (thread::thread_idx_x(), teams.threads);
        let (group, in_block, member, members) = if S::CLUSTERED {
            (cluster::index(), 0, cluster::block_rank() * threads + thread, cluster::size() * threads)
        } else {
            let in_block = (thread * teams.threads_inverse) >> 20;
            (thread::block_idx_x(), in_block, thread - in_block * threads, threads)
        };
        let exchange = Exchange::new(threads, teams.squad_log2, in_block);
        Self { teams: *teams, group, in_block, member, members, exchange }
    }

    /// The team's row, in a grid with a team for each.
    pub fn row(&self) -> Row<'_, S> {
        self.row_at(self.first_row_of_block() + self.in_block as usize, None)
    }

    /// Runs `visit` on the team's rows, in a persistent grid. Loads also prefetch the next row. All teams of a
    /// block make the same number of trips, so that none misses a barrier; a row past the last has no columns.
    #[inline]
    pub fn for_each_row(&self, mut visit: impl FnMut(Row<S>)) {
        let stride = self.stride();
        let (mut first, mut trips) = (self.first_row_of_block(), 0);
        while first < self.teams.rows {
            let index = first + self.in_block as usize;
            visit(self.row_at(index, Some(if index + stride < self.teams.rows { stride } else { 0 })));
            // Otherwise each operand's address would become a counter, with two registers of its own.
            trips += 1;
            first = self.first_row_of_block() + thread::opaque(trips) as usize * stride;
        }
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
        Row { team: self, index: self.group as usize, width: self.teams.width, ahead: None, padded: false }
    }

    /// Teams in the grid.
    fn stride(&self) -> usize {
        self.teams.groups as usize * self.teams.per_block as usize
    }

    fn first_row_of_block(&self) -> usize {
        self.group as usize * self.teams.per_block as usize
    }

    fn row_at(&self, index: usize, ahead: Option<usize>) -> Row<'_, S> {
        Row {
            team: self,
            index,
            width: if index < self.teams.rows { self.teams.width } else { 0 },
            ahead,
            padded: false,
        }
    }
}

/// One row, as one thread of its team sees it.
#[derive(Clone, Copy)]
pub struct Row<'a, S: Share> {
    pub(super) team: &'a Team<S>,
    pub(super) index: usize,
    /// 0 past the last row.
    width: usize,
    /// In a persistent grid, how many rows on the team's next one is, or 0 after its last.
    pub(super) ahead: Option<usize>,
    /// A constant that says that the held packs count as whole.
    padded: bool,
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
        self.index < self.team.teams.rows
    }

    /// The same row, without the packs that start at column `end` or later.
    pub fn until(self, end: usize) -> Self {
        Self { width: self.width.min(end), ..self }
    }

    /// The same row, for values in registers that are harmless outside it, and so need no masks.
    pub(super) fn padded(self) -> Self {
        Self { padded: true, ..self }
    }

    /// The row that a persistent team takes after this one.
    pub(super) fn next(self) -> Self {
        self.team.row_at(self.index + self.team.stride(), None)
    }

    /// Where the thread's pack `index` lies.
    pub(super) fn slot(self, index: usize) -> Slot {
        let (member, members, lanes) = (self.team.member, self.team.members, S::LANES as u32);
        let streamed = !S::HELD && !S::CACHED;
        // A constant spacing makes each element's address an immediate offset.
        let spacing = match (S::PACKED, streamed) {
            (true, _) => 1,
            (false, false) => WARP_SIZE,
            (false, true) => members.min(WARP_SIZE),
        };
        let first = (member & !(spacing - 1)) * lanes + (member & (spacing - 1));
        if streamed {
            let column = first as usize + index * (members * lanes) as usize;
            Slot { index, column, spacing, room: Slot::room(column, self.width), whole: false }
        } else {
            let column = first + index as u32 * members * lanes;
            Slot {
                index,
                column: column as usize,
                spacing,
                room: self.width as i32 - column as i32,
                whole: false,
            }
        }
    }

    /// Runs `visit` on each of the thread's packs that starts inside the row.
    #[inline]
    pub(super) fn for_each(self, mut visit: impl FnMut(Slot)) {
        self.for_all(|slot| {
            if slot.has(0) {
                visit(slot);
            }
        });
    }

    /// May also visit held packs that are outside the row. With no branches, the compiler overlaps the packs, and
    /// frees each one's registers as soon as it is used.
    #[inline]
    pub(super) fn for_all(self, mut visit: impl FnMut(Slot)) {
        if S::HELD {
            return (0..S::SLOTS).for_each(|index| self.with_slot(index, || (), &mut visit));
        }
        // Whole packs need no predicates.
        let mut index = 0;
        while self.slot(index).has(if S::PACKED { 0 } else { S::LANES - 1 }) {
            visit(Slot { whole: true, ..self.slot(index) });
            index += 1;
        }
        if !S::PACKED && self.slot(index).has(0) {
            visit(self.slot(index));
        }
    }

    /// `pack` of each held slot. Those outside the row are unspecified, or zeros.
    #[inline]
    pub(super) fn held<X: Plain>(self, mut pack: impl FnMut(Slot) -> X) -> S::Held<X> {
        Array::from_fn(|index| self.with_slot(index, || X::ZEROED, &mut pack))
    }

    /// `visit` of one held slot. A predicate for each element of a spread pack costs more than the work on it, so
    /// a wide row, of which nearly all packs are whole or `outside`, branches instead.
    #[inline]
    fn with_slot<R>(self, index: usize, outside: impl Fn() -> R, visit: &mut impl FnMut(Slot) -> R) -> R {
        match self.slot(index) {
            slot if self.padded => visit(Slot { whole: true, ..slot }),
            slot if S::PACKED || !S::CLUSTERED => visit(slot),
            slot if slot.has(S::LANES - 1) => visit(Slot { whole: true, ..slot }),
            slot if slot.has(0) => visit(slot),
            _ => outside(),
        }
    }

    /// Works `values` out now and holds them, so that later passes do not repeat the work. For a row that is
    /// not in registers, they do.
    #[inline]
    pub fn hold<E: Expression<S>>(self, values: E) -> Fragment<S, impl Expression<S> + use<S, E>> {
        let held = self.held(|slot| values.pack(slot));
        Fragment::new(move |slot| if S::HELD { held[slot.index] } else { values.pack(slot) })
    }

    /// `value(column, inside)` in each column, where that is the same throughout an aligned pack.
    #[inline]
    pub fn by_pack<F: Fn(usize, bool) -> S::Real + Copy>(
        self,
        value: F,
    ) -> Fragment<S, impl Expression<S> + use<S, F>> {
        Fragment::new(move |slot: Slot| {
            let at = |lane| value(slot.column + slot.distance(lane), slot.has(lane));
            let first = at(0);
            Array::from_fn(|lane| if S::PACKED || lane == 0 { first } else { at(lane) })
        })
    }
}
