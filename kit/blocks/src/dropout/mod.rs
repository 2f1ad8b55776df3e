//! Which elements dropout keeps, for any kernel that drops some.

mod rows;

pub use rows::{Mask, OnRows};

use crate::philox::{Source, Words};
use crate::real::{Real, Scalar};
use warpsmith_simt::float::add_if_f32;
use warpsmith_simt::integer::permute;
use warpsmith_simt::{thread, warp};

/// Which elements are kept, and how they are scaled.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Rule {
    /// A word for each element.
    pub random: Source,
    /// `1 / (1 - p)`.
    pub scale: Scalar,
    /// The least word that keeps its element.
    pub threshold: u32,
    /// Whether the threshold is really 2^32.
    pub drops_all: bool,
    /// Whether `p` is neither 0 nor 1, and the operand's words are [plain](Source::is_plain).
    pub is_plain: bool,
}

warpsmith_simt::host_only! {
    impl Rule {
        /// No dropout.
        pub const KEEP_ALL: Self = Self {
            random: Source::new(0, 0, warpsmith_simt::Global::NULL, 0),
            scale: Scalar::new(1.0),
            threshold: 0,
            drops_all: false,
            is_plain: false,
        };
    }
}

impl Rule {
    /// Whether each of the `N` elements from `index` on is kept.
    pub fn keeps<const N: usize>(&self, words: &Words, index: usize) -> [bool; N] {
        words.at(index).map(|word| (word >= self.threshold) & !self.drops_all)
    }

    /// Shows `visit` each of so many `runs` of 16 elements from `index` on, from the last one back: a bit for each element that
    /// is kept. If `p` is 1 one in 2^32 has its bit, and its scale is 0. A whole warp calls it.
    pub fn for_each_run(&self, words: &Words, index: usize, runs: u32, mut visit: impl FnMut(u16)) {
        // Adding to this float sets bits of its fraction, with a pipe that Philox leaves idle.
        const NO_BITS: f32 = (1 << 23) as f32;
        let skipped = words.place_in_sixteen(index);
        let (mut run, mut bits) = (runs + u32::from(warp::any(skipped != 0)), 0u32);
        while run > 0 {
            run = thread::opaque(run - 1);
            let (blocks, mut flags) = (words.sixteen_with(index.wrapping_add(16 * run as usize)), NO_BITS);
            for (bit, &word) in blocks.as_flattened().iter().enumerate() {
                flags = add_if_f32(word >= self.threshold, flags, (1 << bit) as f32);
            }
            bits = permute(flags.to_bits(), bits, 0x5410);
            if run < runs {
                visit((bits >> skipped) as u16);
            }
        }
    }

    /// Whether `p` is as good as 0.
    pub fn changes_nothing(&self) -> bool {
        self.threshold == 0 && !self.drops_all && self.scale.get::<f64>() == 1.0
    }

    /// A dropped element is 0 even if it was NaN.
    pub fn apply<R: Real>(&self, value: R, kept: bool) -> R {
        if kept { value * self.scale.get() } else { R::ZERO }
    }
}
