//! Dropout inside a row kernel.

use super::Rule;
use crate::philox::Words;
use crate::row::{Array, Expression, Fragment, Row, Share, Slot};
use warpsmith_simt::thread;

/// Dropout on the rows of a dense tensor, unless `DROPS` is off.
#[derive(Clone, Copy)]
pub struct OnRows<const DROPS: bool> {
    rule: Rule,
    words: Words,
}

/// Which elements of one row are kept.
#[derive(Clone, Copy)]
pub struct Mask<const DROPS: bool> {
    dropout: OnRows<DROPS>,
    /// The index of the row's first element.
    first: usize,
    /// A bit for each element that the thread holds.
    held: u32,
}

impl<const DROPS: bool> OnRows<DROPS> {
    /// Reads the subsequence.
    pub fn new(rule: &Rule) -> Self {
        Self { rule: *rule, words: if DROPS { rule.random.open() } else { Words::UNUSED } }
    }

    /// The mask of a held row is worked out now. That needs none of its values, so it overlaps their loads.
    pub fn mask<S: Share>(self, row: Row<S>) -> Mask<DROPS> {
        let first = row.index() * row.width();
        let held = match DROPS {
            false => 0,
            true if self.is_plain::<S>() => row.flags(|slot| self.plain_flags::<S>(first, slot)),
            true => row.flags(|slot| self.flags::<S>(first, slot)),
        };
        Mask { dropout: self, first, held }
    }

    fn is_plain<S: Share>(&self) -> bool {
        S::PACKED && S::LANES >= 4 && self.rule.is_plain
    }

    /// A bit for each of the `words` that keeps its element.
    fn flags_of(&self, words: &[u32]) -> u32 {
        (0..words.len()).map(|i| u32::from(words[i] >= self.rule.threshold) << i).sum()
    }

    fn plain_flags<S: Share>(&self, first: usize, slot: Slot) -> u32 {
        // Words that go unused cost nothing.
        self.flags_of(&self.words.at_plain::<8>(first + slot.column)[..S::LANES])
    }

    /// The loop stays rolled, to leave the row its registers.
    fn flags<S: Share>(&self, first: usize, slot: Slot) -> u32 {
        let (mut flags, mut lane) = (0, 0);
        while lane < S::LANES as u32 && !self.rule.drops_all {
            let (block, skipped) = self.words.block_with(first + slot.column + slot.distance(lane as usize));
            let used = if S::PACKED || S::RAGGED { (4 - skipped).min(S::LANES as u32 - lane) } else { 1 };
            flags |= (self.flags_of(&block) >> skipped & ((1 << used) - 1)) << lane;
            lane = thread::opaque(lane + used);
        }
        flags
    }
}

impl<const DROPS: bool> Mask<DROPS> {
    /// The row's `values` after dropout.
    #[inline]
    pub fn apply<S: Share, E: Expression<S>>(
        self,
        values: E,
    ) -> Fragment<S, impl Expression<S> + use<DROPS, S, E>> {
        let Self { dropout, first, held } = self;
        Fragment::new(move |slot: Slot| {
            let pack = values.pack(slot);
            if !DROPS {
                return pack;
            }
            let kept =
                if S::HELD { held >> (slot.index * S::LANES) } else { dropout.flags::<S>(first, slot) };
            Array::from_fn(|lane| dropout.rule.apply(pack[lane], kept >> lane & 1 != 0))
        })
    }
}
