//! How a quantised weight lies in memory. This is not stable: a weight is packed each time that it is loaded.
//!
//! A cell has 16 lines by 128 of k. Eight, one below the other, make a panel, and the panels of those lines follow one
//! another. A cell holds, in this order:
//!
//! | part | in pieces of | where lane `4 g + t` has |
//! |---|---|---|
//! | the codes | 512 bytes | 16 bytes, of left factors whose rows `g` and `g + 8` are the lines `2 g` and `2 g + 1` |
//! | a scale for each of its groups | 32 bytes | the word of those two lines |
//! | what cancels each group's zero point, if it has those | 32 bytes | the same |

use crate::element::Float;
use crate::tile::e4m3;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::float::{add_pairs, fma_pairs, mul_pairs, twice};
use warpsmith_simt::integer::and_xor;
use warpsmith_simt::mma::{self, Factor};
use warpsmith_simt::{Global, Plain, warp};

/// The lines of a cell.
pub const CELL_LINES: u32 = 16;
/// Its elements of k.
pub const CELL_DEPTH: u32 = 128;
/// The cells of a panel.
pub const PANEL_CELLS: u32 = 8;
/// The least group.
const QUARTER: u32 = CELL_DEPTH / 4;
/// What a warp moves with one access.
pub(super) const PIECE_BYTES: u32 = 512;
const GROUP_BYTES: u32 = 2 * CELL_LINES;

/// What stands for a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[allow(missing_docs)]
pub enum Code {
    Int4,
    Int8,
    E4m3,
}

impl Code {
    /// Its width.
    pub const fn bits(self) -> u32 {
        if matches!(self, Self::Int4) { 4 } else { 8 }
    }

    /// The zero point of a weight that has none of its own.
    pub const fn middle(self) -> u32 {
        1 << (self.bits() - 1)
    }

    /// The pieces of codes in a cell.
    pub(super) const fn pieces(self) -> u32 {
        CELL_LINES * CELL_DEPTH * self.bits() / 8 / PIECE_BYTES
    }

    /// What [`centred`](Self::centred) falls short by, in the first or the second `line` of a lane.
    fn shortfall<T: Factor>(self, line: u32) -> f32 {
        // A `match` would become a table.
        let of_int4 =
            if (self == Self::Int4) & (T::FORMAT == mma::Format::Bf16) & (line == 1) { 4.0 } else { 1.0 };
        of_int4 * if self == Self::E4m3 { e4m3::SHORTFALL } else { 1.0 }
    }

    /// What that adds to cancel a `zero` point.
    fn cancelling<T: Factor>(self, line: u32, zero: u32) -> f32 {
        let bias = match (self, T::FORMAT, line) {
            (Self::Int4, mma::Format::F16, 1) => 64.0,
            (_, mma::Format::F16, _) => 1024.0,
            (Self::Int4, _, 0) => 128.0,
            (Self::Int4, ..) => 0.0,
            _ => -128.0,
        };
        (-bias - zero as f32) / self.shortfall::<T>(line)
    }

    /// The pair with this `index` in a `word` of codes, less its zero point: exactly, but for the shortfall.
    ///
    /// An integer is masked into a number in which its last place is 1. Those of 8 bits have their first flipped.
    fn centred<T: Factor>(self, word: u32, index: u32, cancelling: u32) -> u32 {
        const TWO_TO_THE_127: u32 = 0x7f00_7f00;
        let low = word >> (self.bits() * index / 8 * 8);
        let biased = match (self, T::FORMAT, index % 2) {
            (Self::Int4, mma::Format::F16, 0) => and_xor(low, 0x000f_000f, 0x6400_6400),
            (Self::Int4, mma::Format::F16, _) => and_xor(low, 0x00f0_00f0, 0x5400_5400),
            (Self::Int4, _, 0) => and_xor(low, 0x000f_000f, 0x4300_4300),
            // It reaches into the exponent, but the subnormal numbers and the first normal ones are evenly spaced.
            (Self::Int4, ..) => return fma_pairs::<T>(low & 0x00f0_00f0, TWO_TO_THE_127, cancelling),
            (Self::Int8, mma::Format::F16, _) => and_xor(low, 0x00ff_00ff, 0x6480_6480),
            // There is room for seven bits, and the eighth chooses between -128 and -256.
            (Self::Int8, ..) => {
                add_pairs::<T>(and_xor(low, 0x007f_007f, 0x4300_4300), and_xor(low, 0x0080_0080, 0xc300_c300))
            }
            (Self::E4m3, ..) => return e4m3::widen::<T>(word, index == 1),
        };
        add_pairs::<T>(biased, cancelling)
    }

    /// What cancels the usual zero point in a lane's two lines. Unlike a conversion, this folds to a constant.
    fn cancelling_middle<T: Factor>(self) -> u32 {
        let [first, second] = [0, 1].each(|line| {
            let bits = self.cancelling::<T>(line, self.middle()).to_bits();
            if T::FORMAT == mma::Format::F16 { bits >> 16 & 0xc000 | bits >> 13 & 0x3fff } else { bits >> 16 }
        });
        first | second << 16
    }
}

/// What a cell holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(8))]
pub struct Format {
    /// Its codes.
    pub code: Code,
    /// The log2 of its groups: 0 to 2. A longer group is repeated in each of its cells.
    pub groups_log2: u32,
    /// Whether they have zero points.
    pub has_zeros: bool,
}

impl Format {
    /// The largest cells of a `code`.
    pub const fn largest(code: Code) -> Self {
        Self { code, groups_log2: 2, has_zeros: true }
    }

    /// The size of a cell: whole sectors.
    pub const fn bytes(self) -> u32 {
        self.code.pieces() * PIECE_BYTES + (GROUP_BYTES << self.groups_log2 << self.has_zeros as u32)
    }

    /// Where this lane's scales lie for a `group`, and what cancels their zero points, or else the scales again.
    fn places(self, group: u32) -> [u32; 2] {
        let scales = self.code.pieces() * PIECE_BYTES + group * GROUP_BYTES + warp::lane_id_x() / 4 * 4;
        [scales, scales + if self.has_zeros { GROUP_BYTES << self.groups_log2 } else { 0 }]
    }

    /// Loads this lane's share of one `half` of a cell's depth. `pack` and `word` read at a byte of the cell.
    pub(super) fn load<T: Factor + Float<Real = f32>>(
        self,
        half: u32,
        pack: impl Fn(u32) -> [u32; 4],
        word: impl Fn(u32) -> u32,
    ) -> Half {
        let (pieces, usual) = (self.code.pieces() / 2, self.code.cancelling_middle::<T>());
        let piece = |index: u32| pack((half * pieces + index) * PIECE_BYTES + warp::lane_id_x() * 16);
        let places = [0, 1].each(|quarter| self.places((2 * half + quarter) << self.groups_log2 >> 2));
        let has_zeros = self.has_zeros && self.code != Code::E4m3;
        Half {
            code: self.code,
            words: [piece(0), if pieces > 1 { piece(1) } else { [0; 4] }].cast(),
            scales: places.each(|[scales, _]| word(scales)),
            zeros: from_fn(|quarter| if has_zeros { word(places[quarter][1]) } else { usual }),
        }
    }

    /// Has a warp fill a `cell`. For a line and a k in it, `code` gives the code, and `group` the scale and the zero point.
    pub fn store<T: Factor + Float<Real = f32>>(
        self,
        cell: Global<u8>,
        code: impl Fn(u32, u32) -> u32,
        group: impl Fn(u32, u32) -> (f32, u32),
    ) {
        let (lane, bits, mut nans) = (warp::lane_id_x(), self.code.bits(), 0u32);
        let (first_line, pairs_a_word) = (lane / 4 * 2, 16 / bits);
        for index in 0..4 * self.code.pieces() {
            let mut word = 0;
            for place in 0..2 * pairs_a_word {
                let pair = index * pairs_a_word + place % pairs_a_word;
                let code = code(first_line + pair % 2, pair / 2 * 8 + lane % 4 * 2 + place / pairs_a_word);
                nans |= u32::from(self.code == Code::E4m3 && code & 0x7f == 0x7f) << (pair % 2);
                word |= (if self.code == Code::Int8 { code ^ 0x80 } else { code }) << (place * bits);
            }
            cell.offset((index / 4 * PIECE_BYTES + lane * 16 + index % 4 * 4) as usize).cast().store(word);
        }
        // Widening knows no NaN, so its line's scale becomes one.
        let nans = [1, 2].iter().fold(nans, |nans, &mask| nans | warp::shuffle_xor(nans, mask));
        if lane % 4 < 1 << self.groups_log2 {
            let groups =
                [0, 1].each(|line| group(first_line + line, lane % 4 * (CELL_DEPTH >> self.groups_log2)));
            let scales = [0, 1].each(|line| match nans >> line & 1 {
                0 => groups[line as usize].0 * self.code.shortfall::<T>(line),
                _ => f32::NAN,
            });
            let zeros = [0, 1].each(|line| self.code.cancelling::<T>(line, groups[line as usize].1));
            let [of_scales, of_zeros] = self.places(lane % 4).each(|byte| cell.offset(byte as usize).cast());
            of_scales.store(T::round(scales));
            of_zeros.store_if(self.has_zeros, T::round(zeros));
        }
    }
}

/// A lane's share of 64 of a cell's k.
#[derive(Clone, Copy)]
pub(super) struct Half {
    code: Code,
    words: [u32; 8],
    scales: [u32; 2],
    zeros: [u32; 2],
}

impl Half {
    /// The left factor of the `slice` of 16 with this index.
    pub fn unpack<T: Factor>(&self, slice: usize) -> [u32; 4] {
        let quarter = slice * 16 / QUARTER as usize;
        from_fn(|i| {
            let [scale, zero] = [self.scales, self.zeros].each(|words| twice(words[quarter], i % 2 == 1));
            let (word, index) = if self.code == Code::Int4 { (slice, i) } else { (2 * slice + i / 2, i % 2) };
            mul_pairs::<T>(self.code.centred::<T>(self.words[word], index as u32, zero), scale)
        })
    }
}

/// A batch of quantised matrices. What their last cells have beyond them is finite.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Cells {
    /// The first cell.
    pub start: Global<u8>,
    /// What each holds.
    pub format: Format,
    /// The cells of a matrix, along its lines: whole panels.
    pub down: u32,
    /// And along k.
    pub along: u32,
    /// Whether they may be read before the wait for the previous kernel.
    pub is_ready: bool,
}

impl Cells {
    /// The same, in a kernel that is compiled for their `code`.
    pub fn of(self, code: Code) -> Self {
        Self { format: Format { code, ..self.format }, ..self }
    }

    /// The bytes ahead of the cell with these indices in a `matrix`.
    pub fn offset(&self, matrix: u32, down: u32, along: u32) -> usize {
        let top = matrix as usize * self.down as usize + (down / PANEL_CELLS * PANEL_CELLS) as usize;
        let in_lines = along * PANEL_CELLS + down % PANEL_CELLS;
        (top * self.along as usize + in_lines as usize) * self.format.bytes() as usize
    }
}
