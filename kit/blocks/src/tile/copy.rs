//! Filling tiles with `cp.async`.

use super::swizzle::{ROW_BYTES, Tile};
use crate::chunk::Chunk;
use crate::element::PACK_BYTES;
use warpsmith_simt::compact::Each;
use warpsmith_simt::{Global, Plain, async_copy, thread};

/// The parts in which a tile is copied. All at once, the copies would hold up the loads of the product.
pub const PARTS: u32 = 4;
const THREADS_A_ROW: u32 = ROW_BYTES / PACK_BYTES as u32;

/// A factor in global memory, from some line and k on. Its start and stride are multiples of 16 bytes,
/// unless its elements have at least 4: those can be copied one by one.
#[derive(Clone, Copy)]
pub struct Source<T> {
    /// The first element.
    pub start: Global<T>,
    /// Elements between lines or, if it is transposed, between steps of k.
    pub stride: usize,
    /// The lines that exist.
    pub lines: usize,
    /// The steps of k that exist.
    pub depth: usize,
}

/// One thread's part in copying a factor, tile after tile along k. What lies beyond k becomes 0. Lines that do not
/// exist are unspecified, as their sums are dropped.
#[derive(Clone, Copy)]
pub struct TileCopy<T, const TRANSPOSED: bool> {
    /// What is left, with `start` at this thread's first element.
    rest: Source<T>,
    lane: [u32; 2],
    by_elements: bool,
}

impl<T: Plain, const TRANSPOSED: bool> TileCopy<T, TRANSPOSED> {
    const DEPTH: u32 = Tile::<T, TRANSPOSED>::DEPTH;
    const PACK: u32 = Self::DEPTH / THREADS_A_ROW;
    const SIZE: u32 = size_of::<T>() as u32;

    /// Starts at the beginning of `source`.
    pub fn new(source: Source<T>) -> Self {
        let (thread, bits) = (
            thread::thread_idx_x(),
            source.start.address() as u32 | (source.stride as u32).wrapping_mul(Self::SIZE),
        );
        let by_elements = Self::SIZE >= 4 && !bits.is_multiple_of(PACK_BYTES as u32);
        let lane = match by_elements {
            true => Tile::<T, TRANSPOSED>::place(thread / Self::DEPTH, thread % Self::DEPTH),
            false => {
                Tile::<T, TRANSPOSED>::place(thread / THREADS_A_ROW, thread % THREADS_A_ROW * Self::PACK)
            }
        };
        let mut copy = Self { rest: source, lane, by_elements };
        copy.rest.start = copy.address(lane);
        copy
    }

    /// The same place in a factor of the same layout, which starts so many `bytes` further on. They are a multiple of 16.
    pub fn moved(mut self, bytes: u64) -> Self {
        self.rest.start = self.rest.start.with_address(self.rest.start.address().wrapping_add(bytes));
        self
    }

    /// Starts on the next tile, if there is one. It has so many `lines`, and the block so many `threads`.
    ///
    /// The result starts each of the copy's [`PARTS`], unless the tile had to be copied at once.
    pub fn next_into(
        &mut self,
        tile: Tile<T, TRANSPOSED>,
        lines: u32,
        threads: u32,
    ) -> impl Fn(u32) + use<T, TRANSPOSED> {
        let (this, rows_a_pass) = (*self, threads / THREADS_A_ROW);
        let left = [self.rest.lines.min(lines as usize), self.rest.depth.min(Self::DEPTH as usize)];
        // What exists from this thread's first element on.
        let room = [0, 1].each(|i| left[i] as i32 - self.lane[i] as i32);
        let ends_in_a_pack = !TRANSPOSED && !(left[1] as u32).is_multiple_of(Self::PACK);
        if self.by_elements & (left[1] > 0) {
            self.copy_elements(tile, lines, threads, room);
        } else if ends_in_a_pack {
            self.copy_trimmed(tile, lines, room);
        }
        self.rest.start = self.address([0, Self::DEPTH]);
        self.rest.depth = self.rest.depth.saturating_sub(Self::DEPTH as usize);
        let (passes, is_left) = (lines / rows_a_pass, !(this.by_elements | ends_in_a_pack) & (left[1] > 0));
        move |part| {
            for pass in passes * part / PARTS..passes * (part + 1) / PARTS {
                let place = Tile::<T, TRANSPOSED>::place(pass * rows_a_pass, 0);
                let needed = if TRANSPOSED {
                    (room[0] - place[0] as i32).min(Self::PACK as i32) as u32
                } else {
                    Self::PACK
                };
                let (to, from) = (tile.at::<Chunk>(this.lane, place), this.address(place).cast());
                async_copy::copy_or_zero_if(
                    is_left,
                    to,
                    from,
                    is_inside(place, room),
                    needed.wrapping_mul(Self::SIZE),
                );
            }
        }
    }

    fn copy_elements(&self, tile: Tile<T, TRANSPOSED>, lines: u32, threads: u32, room: [i32; 2]) {
        let (rows_a_pass, mut from) = (threads / Self::DEPTH, self.rest.start);
        for row in (0..lines / rows_a_pass).map(|pass| pass * rows_a_pass) {
            let place = Tile::<T, TRANSPOSED>::place(row, 0);
            if TRANSPOSED && place[1] == 0 {
                from = self.address(place);
            }
            let (to, exists) = (tile.at::<T>(self.lane, place), is_inside(place, room));
            match Self::SIZE {
                4 => async_copy::copy_or_zero_if::<u32>(true, to.cast(), from.cast(), exists, 4),
                _ => async_copy::copy_or_zero_if::<u64>(true, to.cast(), from.cast(), exists, 8),
            }
            // Worked out ahead of the product's loop, every row's offset would hold two registers.
            from = from.offset(rows_a_pass as usize * self.rest.stride).settled();
        }
    }

    /// A last tile whose lines end within a pack.
    fn copy_trimmed(&self, tile: Tile<T, TRANSPOSED>, lines: u32, room: [i32; 2]) {
        // With a constant count, ptxas would unroll this and run it, masked, for every tile.
        let mut line = 0;
        while line < lines {
            let valid = if is_inside([line, 0], room) { (room[1] as u32).min(Self::PACK) } else { 0 };
            let (to, from) = (tile.at(self.lane, [line, 0]), self.address([line, 0]).cast());
            async_copy::copy::<Chunk>(to, from, valid * Self::SIZE);
            line += thread::block_dim_x() / THREADS_A_ROW;
        }
    }

    fn address(&self, [line, k]: [u32; 2]) -> Global<T> {
        let (row, column) = if TRANSPOSED { (k, line) } else { (line, k) };
        self.rest.start.offset(row as usize * self.rest.stride).offset(column as usize)
    }
}

fn is_inside(place: [u32; 2], room: [i32; 2]) -> bool {
    ((place[0] as i32) < room[0]) & ((place[1] as i32) < room[1])
}
