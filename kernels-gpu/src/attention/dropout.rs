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
use warpsmith_simt::{Plain, thread, warp};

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

    fn for_each_run(&self, index: usize, runs: u32, visit: impl FnMut(u16)) {
        self.rule.for_each_run(&self.rule.random.open(), index, runs, visit);
    }

    /// A lane's part of the flags of a strip whose rows are queries. It takes the first words of its own two rows.
    pub(super) fn flags_by_rows<const N: usize>(&self, [upper, lower]: [usize; 2]) -> ByRows<N> {
        let (lane, runs, mut flags) = (warp::lane_id_x(), 2 * N as u32, [0; N]);
        let first = if lane % 4 < 2 { upper } else { lower }.wrapping_add((lane % 2 * runs * RUN) as usize);
        self.for_each_run(first, runs, |run| push(&mut flags, run));
        ByRows(flags)
    }

    /// The same where the columns are, with the word of a column's first weight.
    pub(super) fn flags_by_columns<const N: usize>(&self, index: impl Fn(u32) -> usize) -> ByColumns<N> {
        let (mut flags, mut turn) = ([0; N], 2 * N as u32);
        while turn > 0 {
            turn = thread::opaque(turn - 1);
            let column = turn / 2 * PATCH_COLUMNS + 2 * warp::lane_id_x() + turn % 2;
            self.for_each_run(index(column), 1, |run| push(&mut flags, run));
        }
        ByColumns(flags)
    }
}

/// Puts a `run` in front of the others.
fn push<const N: usize>(flags: &mut [u32; N], run: u16) {
    *flags = from_fn(|i| flags[i] << RUN | if i == 0 { u32::from(run) } else { flags[i - 1] >> RUN });
}

/// The flags of half a row of `N` patches.
#[derive(Clone, Copy)]
pub(super) struct ByRows<const N: usize>([u32; N]);

impl<const N: usize> Default for ByRows<N> {
    fn default() -> Self {
        Self([0; N])
    }
}

impl<const N: usize> ByRows<N> {
    pub fn kept(self) -> impl Kept {
        let word = |row: u32, index: usize| {
            let owner = warp::lane_id_x() / 4 * 4 + 2 * row + (index / N) as u32;
            warp::shuffle(self.0[index % N], owner) << (6 - strip::first_column())
        };
        InRows::<N>([0, 1].each(|row| from_fn(|patch| from_fn(|half| word(row, 2 * patch + half)))))
    }
}

/// The flags of two columns of each of `N` patches.
#[derive(Clone, Copy)]
pub(super) struct ByColumns<const N: usize>([u32; N]);

impl<const N: usize> Default for ByColumns<N> {
    fn default() -> Self {
        Self([0; N])
    }
}

impl<const N: usize> ByColumns<N> {
    pub fn kept(self) -> impl Kept {
        let word = |flags: u32, matrix: u32| {
            warp::shuffle(flags, 4 * matrix + strip::first_column() / 2) << (7 - strip::rows(0)[0])
        };
        InColumns(self.0.each(|flags| from_fn(|matrix| word(flags, matrix as u32))))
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

impl<const N: usize> Kept for InRows<N> {
    fn mask(&self, index: usize, row: usize, columns: [u32; 2]) -> u32 {
        let word = self.0[row].as_flattened()[index / 4];
        spread_signs([word << 1, word], columns.each(|column| 4 * column + index as u32 % 4))
    }
}

/// For each 8 columns, the runs of the lane's two, in which its rows are at the top of the bytes.
struct InColumns<const N: usize>([[u32; 8]; N]);

impl<const N: usize> Kept for InColumns<N> {
    fn mask(&self, index: usize, row: usize, columns: [u32; 2]) -> u32 {
        spread_signs([self.0.as_flattened()[index], 0], columns.each(|column| 2 * column + row as u32))
    }
}

const _: () = assert!(PATCH_ROWS == RUN && PATCH_COLUMNS == 4 * RUN);
