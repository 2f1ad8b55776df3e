//! Philox4x32-10 (Salmon et al., 2011), laid out as cuRAND's streams are.

use warpsmith_simt::Global;
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::integer::mul_wide;

const MULTIPLIERS: [u32; 2] = [0xD251_1F53, 0xCD9E_8D57];
const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];
const ROUNDS: usize = 10;

/// The key of each round. From the host, they are operands that cost no instruction and no register.
type Keys = [[u32; 2]; ROUNDS];

const fn schedule(seed: u64) -> Keys {
    let (mut keys, mut round) = ([halves(seed); ROUNDS], 1);
    while round < ROUNDS {
        let [low, high] = keys[round - 1];
        keys[round] = [low.wrapping_add(KEY_STEPS[0]), high.wrapping_add(KEY_STEPS[1])];
        round += 1;
    }
    keys
}

fn philox(mut counter: [u32; 4], keys: &Keys) -> [u32; 4] {
    for key in keys {
        let [a_low, a_high] = mul_wide(counter[0], MULTIPLIERS[0]);
        let [b_low, b_high] = mul_wide(counter[2], MULTIPLIERS[1]);
        counter = [b_high ^ counter[1] ^ key[0], b_low, a_high ^ counter[3] ^ key[1], a_low];
    }
    counter
}

const fn halves(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}

/// Which random words a kernel uses.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Source {
    keys: Keys,
    subsequence: u64,
    drawn: Global<u64>,
    /// The position of word 0.
    pub offset: u64,
}

impl Source {
    /// The words from position `offset` on. The subsequence is the one at `drawn`, unless that is null.
    pub const fn new(seed: u64, subsequence: u64, drawn: Global<u64>, offset: u64) -> Self {
        Self { keys: schedule(seed), subsequence, drawn, offset }
    }

    /// Whether the first `len` words start a block of four, and share the high word of their counters.
    pub fn is_plain(&self, len: usize) -> bool {
        const RUN: u64 = 4 << 32;
        self.offset.is_multiple_of(4) && len as u64 <= RUN - self.offset % RUN
    }

    /// The same positions, under the seed with every bit flipped.
    pub fn complement(&self) -> Self {
        let [low, high] = self.keys[0].map(u64::from);
        Self { keys: schedule(!(high << 32 | low)), ..*self }
    }

    /// Reads the subsequence, if it is on the device.
    pub fn open(&self) -> Words {
        let subsequence = if self.drawn.is_null() { self.subsequence } else { self.drawn.load() };
        Words { keys: self.keys, subsequence: halves(subsequence), offset: self.offset }
    }
}

/// A sequence of random words, with random access.
#[derive(Clone, Copy)]
pub struct Words {
    keys: Keys,
    subsequence: [u32; 2],
    offset: u64,
}

impl Words {
    pub(crate) const UNUSED: Self = Self { keys: schedule(0), subsequence: [0; 2], offset: 0 };

    /// Those of a seed that is known only on the device, from position 0 on.
    pub fn new(seed: u64, subsequence: u64) -> Self {
        Self { keys: schedule(seed), subsequence: halves(subsequence), offset: 0 }
    }

    fn block(&self, [low, high]: [u32; 2]) -> [u32; 4] {
        philox([low, high, self.subsequence[0], self.subsequence[1]], &self.keys)
    }

    /// The block of four that has word `index`, and how many come before that.
    pub fn block_with(&self, index: usize) -> ([u32; 4], u32) {
        let position = self.offset.wrapping_add(index as u64);
        (self.block(halves(position / 4)), position as u32 % 4)
    }

    /// [`at`](Self::at) a multiple of 4, among words that are [plain](Source::is_plain). All blocks then share two of
    /// their twenty multiplications.
    pub fn at_plain<const N: usize>(&self, index: usize) -> [u32; N] {
        let [first, high] = halves(self.offset / 4);
        let blocks = [0, 1]
            .map(|number| self.block([first.wrapping_add((index / 4) as u32).wrapping_add(number), high]));
        from_fn(|i| blocks[i / 4][i % 4])
    }

    /// How many words lie before word `index` in its aligned run of 16.
    pub(crate) fn place_in_sixteen(&self, index: usize) -> u32 {
        self.offset.wrapping_add(index as u64) as u32 % 16
    }

    /// The four blocks of that run.
    pub(crate) fn sixteen_with(&self, index: usize) -> [[u32; 4]; 4] {
        let [first, high] = halves(self.offset.wrapping_add(index as u64) / 16 * 4);
        from_fn(|number| self.block([first | number as u32, high]))
    }

    /// The `N` words from `index` on, for `N` up to 8.
    pub fn at<const N: usize>(&self, index: usize) -> [u32; N] {
        let position = self.offset.wrapping_add(index as u64);
        let skipped = position as usize % 4;
        let block = |number: usize| self.block(halves(position.wrapping_add(4 * number as u64) / 4));
        let whole = N.div_ceil(4);
        let mut blocks: [[u32; 4]; 3] = from_fn(|number| if number < whole { block(number) } else { [0; 4] });
        if skipped == 0 {
            return from_fn(|i| blocks[i / 4][i % 4]);
        }
        if skipped + N > 4 * whole {
            blocks[whole] = block(whole);
        }
        // Two conditional shifts, because a run-time index would put the words in local memory.
        let words = blocks.as_flattened_mut();
        for shift in [2, 1] {
            if skipped & shift != 0 {
                (0..=N).for_each(|i| words[i] = words[i + shift]);
            }
        }
        from_fn(|i| words[i])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_published_vectors() {
        assert_eq!(philox([0; 4], &schedule(0)), [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]);
        assert_eq!(philox([!0; 4], &schedule(!0)), [0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd]);
        assert_eq!(
            philox([0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344], &schedule(0x299f31d0_a4093822)),
            [0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1]
        );
    }

    fn words(seed: u64, subsequence: u64, offset: u64) -> Words {
        Source::new(seed, subsequence, Global::NULL, offset).open()
    }

    #[test]
    fn matches_curand() {
        assert_eq!(words(42, 0, 0).at(0), [0x9ceaf053, 0x77f5493b, 0x12bf50ad, 0x5742b3d7]);
        assert_eq!(words(42, 1, 6).at(0), [0x1b0af4ec, 0x39c6bd08, 0x36794079, 0x1f70ab07]);
    }

    #[test]
    fn plain_words_end_where_the_counter_carries() {
        let source = Source::new(7, 3, Global::NULL, (5 << 34) - 16);
        assert!(source.is_plain(16) && !source.is_plain(17));
        assert!(!Source::new(7, 3, Global::NULL, 2).is_plain(1));
        for index in [0, 4, 8] {
            assert_eq!(source.open().at_plain::<8>(index), source.open().at::<8>(index));
        }
    }

    #[test]
    fn a_run_is_its_single_words_at_every_phase_and_carry() {
        for offset in [0, (1 << 34) - 6, u64::MAX - 5] {
            let words = words(7, 3, offset);
            for index in 0..8 {
                let singles: [u32; 8] = from_fn(|i| words.at::<1>(index + i)[0]);
                assert_eq!(words.at::<8>(index), singles);
                assert_eq!(words.at::<4>(index), singles[..4]);
                assert_eq!(words.at::<2>(index), singles[..2]);
            }
        }
    }
}
