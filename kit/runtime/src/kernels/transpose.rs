//! Copies whose source has adjacent columns and whose destination has adjacent rows.
//!
//! A block moves a tile through shared memory, so that both its reads and its writes are contiguous. A tile is
//! made of square cells, one access wide, which a thread transposes in its registers.

use core::array::from_fn;
use warpsmith_blocks::chunk::{self, CHUNK_BYTES, Chunk};
use warpsmith_blocks::element::{Element, Type};
use warpsmith_blocks::nest::Nest;
use warpsmith_blocks::walk::Width;
use warpsmith_blocks::{kernel, kernels};
use warpsmith_simt::{Arch, Bounds, Global, Plain, Shared, thread};

/// Threads in a block.
pub const THREADS: u32 = 256;
const BYTES_IN_FLIGHT: usize = 64;
const MOST_PER_THREAD: usize = 16;
const BANK_BYTES: usize = 4;
/// What shared memory serves at once, if no two words are in the same bank.
const ALL_BANKS_BYTES: usize = 32 * BANK_BYTES;

/// The tiles of one kernel.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    /// Elements along the side of a cell.
    pub side: usize,
    /// Cells that a thread moves.
    per_thread: usize,
    /// Shared memory for one access. None shares a bank's word with another.
    slot_bytes: usize,
}

impl Tiling {
    /// The tiles for an element type and an access width.
    pub const fn new(element: Type, width: Width) -> Self {
        // A cell of 16 by 16 bytes would not fit in registers.
        let side = if width.lanes(element) > 8 { 8 } else { width.lanes(element) };
        let access_bytes = side * element.size();
        let per_thread = BYTES_IN_FLIGHT.div_ceil(side * access_bytes);
        Self {
            side,
            per_thread: if per_thread > MOST_PER_THREAD { MOST_PER_THREAD } else { per_thread },
            slot_bytes: access_bytes.next_multiple_of(BANK_BYTES),
        }
    }

    /// Cells in a tile: a power of two.
    pub const fn cells(self) -> usize {
        THREADS as usize * self.per_thread
    }

    /// A block's shared memory.
    pub const fn shared_bytes(self) -> u32 {
        (self.cells() * self.side * self.slot_bytes) as u32
    }

    /// Where a cell is among those in shared memory. Its row is mixed into its low bits, so that threads meet
    /// different banks whether they run along a row or down a column, in a tile of any shape.
    fn slot(self, [rows_log2, columns_log2]: [u32; 2], [row, column]: [u32; 2]) -> u32 {
        let served_log2 = (ALL_BANKS_BYTES / self.slot_bytes).ilog2();
        let index = row << columns_log2 | column;
        let twist = index >> columns_log2.max(served_log2) << served_log2.saturating_sub(rows_log2);
        index ^ (twist & ((1 << served_log2) - 1))
    }
}

/// The arguments of [`TRANSPOSE`]. Pairs give the rows, then the columns.
#[repr(C)]
pub struct Args {
    /// The source.
    pub from: Global<u8>,
    /// The destination.
    pub to: Global<u8>,
    /// For each block: its tile's offsets in those two, and its first cell's row and column.
    pub tiles: Nest<4>,
    /// Cells in a matrix, or for [`RAGGED`] elements.
    pub cells: [usize; 2],
    /// Elements from one row to the next in the source, and from one column to the next in the destination.
    pub strides: [usize; 2],
    /// The log2 of the cells in a tile.
    pub tile_log2: [u32; 2],
    /// Whether the cells' columns are whole chunks of the destination, so that the tiles of [`RAGGED`] do not overlap.
    pub writes_cells: bool,
}

/// A thread's cells on one side of the copy. Pairs give the axis that is strided there, then the adjacent one.
///
/// Neighbouring threads take adjacent cells, and each turn moves them all by one step, so addresses cost an addition.
struct Sweep {
    first: [u32; 2],
    step: [u32; 2],
    /// The turns that stay inside the matrix.
    turns: u32,
}

impl Sweep {
    /// For a tile of `1 << log2` cells, of which `cells` are inside the matrix.
    fn new(thread: u32, log2: [u32; 2], cells: [u32; 2]) -> Self {
        let is_thin = log2[1] > THREADS.ilog2();
        let across_log2 = if is_thin { THREADS.ilog2() - log2[0] } else { log2[1] };
        let first = [thread >> across_log2, thread & ((1 << across_log2) - 1)];
        let left = [cells[0].saturating_sub(first[0]), cells[1].saturating_sub(first[1])];
        let (step_log2, ahead, beside) = match is_thin {
            true => (across_log2, left[1], left[0]),
            false => (THREADS.ilog2() - across_log2, left[0], left[1]),
        };
        let turns = if beside == 0 { 0 } else { (ahead + (1 << step_log2) - 1) >> step_log2 };
        Self { first, step: if is_thin { [0, 1 << step_log2] } else { [1 << step_log2, 0] }, turns }
    }

    fn offset(&self, turn: usize, stride: usize) -> usize {
        let offset = |cell: [u32; 2]| cell[0] as usize * stride + cell[1] as usize;
        offset(self.first) + turn * offset(self.step)
    }

    /// `slot` of a turn's cell. It is linear under exclusive or, so turns share most of the work.
    fn slot(&self, turn: usize, slot: impl Fn([u32; 2]) -> u32) -> u32 {
        let term = |bit: u32| if turn >> bit & 1 == 1 { slot(self.step.map(|step| step << bit)) } else { 0 };
        (0..MOST_PER_THREAD.ilog2()).fold(slot(self.first), |sum, bit| sum ^ term(bit))
    }
}

fn swapped([a, b]: [u32; 2]) -> [u32; 2] {
    [b, a]
}

fn transpose<T: Element, const SIDE: usize, const PER_THREAD: usize>(args: &Args, tiling: Tiling) {
    let [from, to, first_row, first_column] = args.tiles.offsets(thread::block_idx_x() as usize);
    let (from, to) = (args.from.cast::<T>().offset(from), args.to.cast::<T>().offset(to));
    let (log2, [row_stride, column_stride]) = (args.tile_log2, args.strides);
    let left = [args.cells[0] - first_row, args.cells[1] - first_column];
    let inside = left.map(|left| left.min(tiling.cells()) as u32);
    let slot = |cell| tiling.slot(log2, cell) * tiling.slot_bytes as u32;
    let staged = |slot: u32, line: usize| {
        Shared::<u8>::base()
            .offset(slot + (line * tiling.cells() * tiling.slot_bytes) as u32)
            .cast::<[T; SIDE]>()
    };

    let reads = Sweep::new(thread::thread_idx_x(), log2, inside);
    let cells: [[[T; SIDE]; SIDE]; PER_THREAD] = from_fn(|turn| {
        let corner = from.offset(reads.offset(turn, row_stride) * SIDE);
        let load = |line: usize| corner.offset(line * row_stride).cast().load();
        if (turn as u32) < reads.turns { from_fn(load) } else { Plain::ZEROED }
    });
    for (turn, cell) in cells.iter().enumerate() {
        (0..SIDE).for_each(|line| staged(reads.slot(turn, slot), line).store(from_fn(|i| cell[i][line])));
    }
    thread::sync_threads();

    let writes = Sweep::new(thread::thread_idx_x(), swapped(log2), swapped(inside));
    let cells: [[_; SIDE]; PER_THREAD] =
        from_fn(|turn| from_fn(|line| staged(writes.slot(turn, |cell| slot(swapped(cell))), line).load()));
    for (turn, cell) in cells.iter().enumerate() {
        let corner = to.offset(writes.offset(turn, column_stride) * SIDE);
        if (turn as u32) < writes.turns {
            (0..SIDE).for_each(|line| corner.offset(line * column_stride).cast().store(cell[line]));
        }
    }
}

/// The tiles of [`RAGGED`].
pub const RAGGED_TILING: Tiling = Tiling::new(Type::U16, Width::Packed);

/// A thread cuts its cell's rows from the aligned chunks that hold them. It writes, of each column, the aligned chunk that
/// starts in its cell and ends in the one below, so a tile's last row of cells is only read.
///
/// If the destination is dense, each column runs on into the next, and only a matrix's two ends are partial chunks.
fn ragged(args: &Args) {
    const SIDE: usize = RAGGED_TILING.side;
    let [from, to, first_row, first_column] = args.tiles.offsets(thread::block_idx_x() as usize);
    let (from, to) = (args.from.cast::<u16>().offset(from), args.to.cast::<u16>().offset(to));
    let (thread, log2, [row_stride, column_stride]) = (thread::thread_idx_x(), args.tile_log2, args.strides);
    let runs_on = column_stride == args.cells[0];
    // What the matrix has from a cell's corner on.
    let left = |cell: [u32; 2]| -> [i32; 2] {
        let firsts = [first_row, first_column];
        from_fn(|i| (args.cells[i] - firsts[i] * SIDE).min(1 << 20) as i32 - (cell[i] as usize * SIDE) as i32)
    };
    let staged = |cell, line: usize| {
        Shared::<Chunk>::base().offset(RAGGED_TILING.slot(log2, cell) + line as u32 * THREADS)
    };

    let cell = [thread >> log2[1], thread & ((1 << log2[1]) - 1)];
    let ([rows, columns], corner) =
        (left(cell), from.offset((cell[0] as usize * row_stride + cell[1] as usize) * SIDE));
    let line_at = |line: usize| corner.offset(line * row_stride);
    let lines: [[u16; SIDE]; SIDE] = if rows < SIDE as i32 {
        cut_lines(|line| match line as i32 - rows {
            ..0 => (line_at(line), columns),
            beyond if runs_on && beyond < SIDE as i32 => {
                (line_at(line).offset(1usize.wrapping_sub(args.cells[0] * row_stride)), columns - 1)
            }
            _ => (corner, 0),
        })
    } else if is_aligned(from, row_stride) {
        from_fn(|line| line_at(line).cast::<Chunk>().load_part_if(columns > 0, 0..2 * columns).cast())
    } else {
        cut_lines(|line| (line_at(line), columns))
    };
    (0..SIDE).for_each(|line| staged(cell, line).store(from_fn::<_, SIDE, _>(|i| lines[i][line]).cast()));
    thread::sync_threads();

    let cell = [thread & ((1 << log2[0]) - 1), thread >> log2[0]];
    let ([rows, columns], corner) =
        (left(cell), to.offset((cell[1] as usize * column_stride + cell[0] as usize) * SIDE));
    if args.writes_cells {
        for line in 0..SIDE {
            let exists = (rows > 0) & ((line as i32) < columns);
            corner.offset(line * column_stride).cast().store_if(exists, staged(cell, line).load());
        }
        return;
    }
    if cell[0] + 1 == 1 << log2[0] {
        return;
    }
    // Where a column's chunk goes, how far into the cell that is, and the two cells' parts of the column.
    let column = |line: usize| {
        let start = corner.offset(line * column_stride).cast::<u8>();
        let head = (start.address() as u32).wrapping_neg() % CHUNK_BYTES;
        let parts = [cell[0], cell[0] + 1].map(|row| staged([row, cell[1]], line).load());
        (start.offset(head as usize).cast::<Chunk>(), head, parts)
    };
    if first_row > 0 && left([1 << log2[0], 0])[0] >= 0 {
        for line in 0..SIDE {
            let (at, head, parts) = column(line);
            at.store_if((line as i32) < columns, chunk::cut(parts, head));
        }
        return;
    }
    for line in (0..SIDE).filter(|&line| (line as i32) < columns) {
        let (at, head, [own, below]) = column(line);
        let room = rows - head as i32 / 2;
        let is_continued = runs_on & (room > 0) & (line as i32 + 1 < columns);
        chunk::store_halves(
            at,
            chunk::cut([own, below], head),
            0..if is_continued { SIDE as i32 } else { room },
        );
        let continues = runs_on & (first_column + cell[1] as usize + line > 0);
        if first_row + cell[0] as usize == 0 && !continues {
            let before = at.offset(usize::MAX);
            chunk::store_halves(
                before,
                chunk::cut([own; 2], head),
                (CHUNK_BYTES - head) as i32 / 2..SIDE as i32,
            );
        }
    }
}

/// Whether lines that are `stride` apart from `start` on start at chunks.
fn is_aligned(start: Global<u16>, stride: usize) -> bool {
    (start.address() as u32 | (stride as u32) << 1).is_multiple_of(CHUNK_BYTES)
}

/// The packs that start where `locate` says, of which so many elements exist.
fn cut_lines<const SIDE: usize>(locate: impl Fn(usize) -> (Global<u16>, i32)) -> [[u16; SIDE]; SIDE] {
    let loaded: [_; SIDE] = from_fn(|line| {
        let (start, len) = locate(line);
        let at = chunk::locate(start.cast());
        (chunk::load_both(at, 0..2 * len), at.1)
    });
    from_fn(|line| chunk::cut(loaded[line].0, loaded[line].1).cast())
}

kernel! {
    /// Transposes a batch of 16-bit matrices of at least 8 rows, at any alignment.
    RAGGED = "transpose_u16_ragged": ragged(Args) within Bounds::new(Arch::Sm80, THREADS, 3),
}

kernels! {
    /// Transposes a batch of matrices.
    TRANSPOSE = "transpose": Family<Args, Width> {
        types: [u8, u16, u32, u64],
        variants: [packed = Width::Packed, single = Width::Single],
        bounds: Bounds::new(Arch::Sm80, THREADS, 4),
        body: |args| {
            const TILING: Tiling = Tiling::new(T::TYPE, VARIANT);
            transpose::<T, { TILING.side }, { TILING.per_thread }>(args, TILING)
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_tile_has_a_bank_conflict() {
        let types = [Type::U8, Type::U16, Type::U32, Type::U64];
        for tiling in
            types.into_iter().flat_map(|t| [Width::Packed, Width::Single].map(|w| Tiling::new(t, w)))
        {
            let (cells, served) = (tiling.cells() as u32, (ALL_BANKS_BYTES / tiling.slot_bytes) as u32);
            for rows_log2 in 0..=cells.ilog2() {
                let (rows, columns) = (1 << rows_log2, cells >> rows_log2);
                let slot = |cell| tiling.slot([rows_log2, columns.ilog2()], cell);
                for first in (0..cells).step_by(served as usize) {
                    let banks = |cell: &dyn Fn(u32) -> [u32; 2]| {
                        (first..first + served).fold(0u32, |banks, i| banks | 1 << (slot(cell(i)) % served))
                    };
                    assert_eq!(banks(&|i| [i / columns, i % columns]).count_ones(), served, "{tiling:?}");
                    assert_eq!(banks(&|i| [i % rows, i / rows]).count_ones(), served, "{tiling:?}");
                }
            }
        }
    }
}
