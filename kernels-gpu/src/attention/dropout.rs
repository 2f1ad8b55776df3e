//! Dropout of the weights, with the words that the op `dropout` would give a tensor of them.
//!
//! A block of Philox covers four keys of one query, which no lane has together. So threads work out *flags*, a bit for each
//! weight, along rows, and hand them to the lanes that have those weights. Sums take the kept weights as they are, and are
//! scaled at the end.

use warpsmith_blocks::dropout::Rule;
use warpsmith_blocks::tile::strip::{self, Packed, Strip};
use warpsmith_blocks::tile::{PATCH_COLUMNS, PATCH_ROWS};
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::integer::permute;
use warpsmith_simt::wgmma::WARPGROUP_SIZE;
use warpsmith_simt::{Plain, Shared, thread, warp};

/// The keys in a run of flags.
const RUN: u32 = 16;

/// Which weights are dropped.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Dropout {
    /// Which words keep a weight.
    pub rule: Rule,
    /// Words between neighbours: origins of the queries, heads, queries, and origins of the keys.
    pub strides: [usize; 4],
    /// `1 / (1 - p)`, or 0 if none is kept.
    pub scale: f32,
    /// `1 - p`.
    pub kept_share: f32,
    /// If not, both are 1.
    pub is_applied: bool,
}

impl Dropout {
    /// The word of one weight. Past the ends of the sequences, it is any.
    pub(super) fn index(&self, origins: [u32; 2], head: u32, query: i32, key: i32) -> usize {
        let at = [origins[0] as usize, head as usize, query as usize, origins[1] as usize];
        (0..4).fold(key as usize, |index, axis| index.wrapping_add(at[axis].wrapping_mul(self.strides[axis])))
    }

    fn for_each_run(&self, index: usize, runs: u32, visit: impl FnMut(u32, u16)) {
        self.rule.for_each_run(&self.rule.random.open(), index, runs, visit);
    }

    /// A lane's part of a warp's flags, where the rows of a strip are queries. It takes the first words of its own two rows.
    pub(super) fn flags_by_rows(&self, [upper, lower]: [usize; 2]) -> ByRows {
        let (lane, mut flags) = (warp::lane_id_x(), 0);
        let first = if lane % 4 < 2 { upper } else { lower }.wrapping_add((lane % 2 * 2 * RUN) as usize);
        self.for_each_run(first, 2, |_, run| flags = flags << RUN | u32::from(run));
        ByRows(flags)
    }

    /// The same where the columns are, with the word of a column's first weight.
    pub(super) fn flags_by_columns(&self, index: impl Fn(u32) -> usize) -> ByColumns {
        let mut flags = 0;
        for column in (0..thread::opaque(2)).map(|turn| 2 * warp::lane_id_x() + 1 - turn) {
            self.for_each_run(index(column), 1, |_, run| flags = flags << RUN | u32::from(run));
        }
        ByColumns(flags)
    }
}

/// The flags of half a row of a patch.
#[derive(Clone, Copy, Default)]
pub(super) struct ByRows(u32);

impl ByRows {
    pub fn kept(self) -> impl Kept {
        InRows::<1>::new([0, 2].each(|row| {
            [from_fn(|half| warp::shuffle(self.0, warp::lane_id_x() / 4 * 4 + row + half as u32))]
        }))
    }
}

/// The flags of two columns of a patch.
#[derive(Clone, Copy, Default)]
pub(super) struct ByColumns(u32);

impl ByColumns {
    pub fn kept(self) -> impl Kept {
        InColumns::<1>::new(|matrix| warp::shuffle(self.0, 4 * matrix + strip::first_column() / 2))
    }
}

/// A tile's flags in shared memory, from a warpgroup that has no weights.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub start: Shared<u16>,
    pub queries: u32,
    pub keys: u32,
}

impl Tile {
    pub const fn bytes(queries: u32, keys: u32) -> u32 {
        queries * keys / u8::BITS
    }

    /// `index` gives the word of a query's first weight. The flags are laid out for readers whose rows are `KEYS`, or queries.
    pub fn fill<const KEYS: bool>(self, dropout: &Dropout, thread: u32, index: impl Fn(u32) -> usize) {
        let (query, runs) = (thread % self.queries, self.keys / RUN * self.queries / WARPGROUP_SIZE);
        let first = thread / self.queries * runs;
        let (start, stride) = if KEYS { (query, self.queries) } else { (query * self.keys / RUN, 1) };
        let own = self.start.offset(start + first * stride);
        let store = |run: u32, flags| own.offset(run * stride).store(flags);
        dropout.for_each_run(index(query).wrapping_add((first * RUN) as usize), runs, store);
    }

    /// Those of the strip from the query `top` on.
    pub fn of_queries<const N: usize>(self, top: u32) -> impl Kept {
        InRows::<N>::new(strip::rows(top).each(|row| self.start.cast().offset(row).load()))
    }

    /// Those of the strip from the key `top` on.
    pub fn of_keys<const N: usize>(self, top: u32) -> impl Kept {
        let own = self.start.offset(top / PATCH_ROWS * self.queries + strip::first_column());
        InColumns::<N>::new(|matrix| own.offset(8 * matrix).cast().load())
    }
}

/// The flags of a lane's elements in a strip. Each is the highest bit of a byte, which one instruction spreads into a mask.
pub(super) trait Kept {
    /// For one `row` of the 8 columns with this `index`: 16 copies of the flag of each of two `columns`.
    fn mask(&self, index: usize, row: usize, columns: [u32; 2]) -> u32;

    fn zero_dropped<const N: usize>(&self, strip: &mut Strip<N>) {
        for (i, value) in strip.as_flattened_mut().iter_mut().enumerate() {
            *value = (value.to_bits() & self.mask(i / 4, i / 2 % 2, [i as u32 % 2; 2])).cast();
        }
    }

    fn zero_dropped_pairs<const N: usize>(&self, packed: &mut Packed<N>) {
        for (i, pair) in packed.as_flattened_mut().iter_mut().enumerate() {
            *pair &= self.mask(i / 2, i % 2, [0, 1]);
        }
    }
}

fn spread_signs(words: [u32; 2], [low, high]: [u32; 2]) -> u32 {
    permute(words[0], words[1], 0x8888 | (low * 0x11) | (high * 0x1100))
}

/// For each of the two rows, a word for 32 keys, in which the lane's second column is at the top of each byte.
struct InRows<const N: usize>([[[u32; 2]; N]; 2]);

impl<const N: usize> InRows<N> {
    fn new(rows: [[[u32; 2]; N]; 2]) -> Self {
        Self(
            rows.each(|patches| patches.each(|words| words.each(|word| word << (6 - strip::first_column())))),
        )
    }
}

impl<const N: usize> Kept for InRows<N> {
    fn mask(&self, index: usize, row: usize, columns: [u32; 2]) -> u32 {
        let word = self.0[row].as_flattened()[index / 4];
        spread_signs([word << 1, word], columns.each(|column| 4 * column + index as u32 % 4))
    }
}

/// For each 8 columns, the runs of the lane's two, in which its rows are at the top of the bytes.
struct InColumns<const N: usize>([[u32; 8]; N]);

impl<const N: usize> InColumns<N> {
    fn new(word: impl Fn(u32) -> u32) -> Self {
        Self(from_fn(|patch| from_fn(|matrix| word((8 * patch + matrix) as u32) << (7 - strip::rows(0)[0]))))
    }
}

impl<const N: usize> Kept for InColumns<N> {
    fn mask(&self, index: usize, row: usize, columns: [u32; 2]) -> u32 {
        spread_signs([self.0.as_flattened()[index], 0], columns.each(|column| 2 * column + row as u32))
    }
}

const _: () = assert!(PATCH_ROWS == RUN && PATCH_COLUMNS == 4 * RUN);
