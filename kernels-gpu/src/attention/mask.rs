//! Which keys a query sees: as the tiles to sweep over, and as a mask for the tiles at an edge.

use core::ops::Range;
use warpsmith_blocks::tile::strip::{self, Strip};
use warpsmith_blocks::tile::{PATCH_COLUMNS, PATCH_ROWS};
use warpsmith_simt::compact::Each;
use warpsmith_simt::warp;

/// One batch's lengths and mask.
#[derive(Clone, Copy)]
pub struct Mask {
    pub queries: i32,
    pub keys: i32,
    /// Query `i` sees no key from `i + lead` on.
    lead: i32,
}

/// Tiles that go back from `end`.
///
/// The tile that is not whole is thus the one at the start, where it is padded with zeros. What lies past a length
/// is never loaded: it may be NaN, which a weight of 0 would not hide.
#[derive(Clone, Copy)]
pub struct Sweep {
    end: i32,
    rows: u32,
    pub steps: u32,
}

impl Sweep {
    fn new(range: Range<i32>, rows: u32) -> Self {
        Self { end: range.end, rows, steps: ((range.end - range.start).max(0) as u32).div_ceil(rows) }
    }

    /// The first row of a step's tile, which may be negative.
    pub fn first(&self, step: u32) -> i32 {
        self.end - ((step + 1) * self.rows) as i32
    }

    /// The part with this `index`, out of so many `parts`.
    pub fn part(self, index: u32, parts: u32) -> Self {
        let most = self.steps.div_ceil(parts);
        let before = self.steps.min(index * most);
        Self { end: self.end - (before * self.rows) as i32, steps: most.min(self.steps - before), ..self }
    }

    /// Itself if it is `wanted`, or else no steps.
    pub fn only_if(self, wanted: bool) -> Self {
        Self { steps: if wanted { self.steps } else { 0 }, ..self }
    }
}

impl Mask {
    pub fn new(queries: i32, keys: i32, causal: bool) -> Self {
        Self { queries, keys, lead: if causal { keys - queries + 1 } else { keys } }
    }

    /// The same. After a shuffle, ptxas knows that all lanes agree, and keeps what follows in uniform registers.
    pub fn uniform(self) -> Self {
        let [queries, keys, lead] = warp::shuffle([self.queries, self.keys, self.lead], 0);
        Self { queries, keys, lead }
    }

    /// Whether `query` sees any key.
    pub fn sees(&self, query: u32) -> bool {
        (query as i32) < self.queries && self.keys.min(query as i32 + self.lead) > 0
    }

    /// Whether `key` is within the length.
    pub fn has_key(&self, key: u32) -> bool {
        (key as i32) < self.keys
    }

    /// The tiles of so many `rows` with the keys that any of these `queries` sees.
    pub fn keys_seen_by(&self, queries: Range<u32>, rows: u32) -> Sweep {
        let last = self.queries.min(queries.end as i32) - 1;
        Sweep::new(0..self.keys.min(last + self.lead), rows).only_if(queries.start as i32 <= last)
    }

    /// The tiles of so many `rows` with the queries that see `key` or a later one.
    pub fn queries_seeing(&self, key: u32, rows: u32) -> Sweep {
        Sweep::new((key as i32 + 1 - self.lead).max(0)..self.queries, rows).only_if(self.has_key(key))
    }

    /// Whether [`mask_keys`](Self::mask_keys) has anything to hide.
    pub fn hides_keys<const N: usize>(&self, least: u32, first: i32) -> bool {
        self.has_later_keys::<N>(least, first) | (first < 0)
    }

    fn has_later_keys<const N: usize>(&self, least: u32, first: i32) -> bool {
        first + (N as u32 * PATCH_COLUMNS) as i32 > least as i32 + self.lead
    }

    /// Whether [`mask_queries`](Self::mask_queries) has anything to hide.
    pub fn hides_queries(&self, top: u32, first: i32) -> bool {
        first + self.lead < (top + PATCH_ROWS) as i32
    }

    /// Masks a strip that has a column for each key from `first` on. Its rows are this lane's `queries`, and no
    /// query of the warp is before `least`.
    pub fn mask_keys<const N: usize>(
        &self,
        strip: &mut Strip<N>,
        queries: [u32; 2],
        least: u32,
        first: i32,
        hidden: f32,
    ) {
        let own = first + strip::first_column() as i32;
        if self.has_later_keys::<N>(least, first) {
            let ends = queries.each(|query| query as i32 + self.lead - own);
            strip::update(
                strip,
                |value, row, column| if (column as i32) < ends[row] { value } else { hidden },
            );
        }
        if first < 0 {
            strip::update(strip, |value, _, column| if column as i32 >= -own { value } else { hidden });
        }
    }

    /// Masks a strip of weights that has a row for each key from `top` on, and a column for each query from `first` on.
    pub fn mask_queries<const N: usize>(&self, weights: &mut Strip<N>, top: u32, first: i32) {
        if self.hides_queries(top, first) {
            let own = first + strip::first_column() as i32;
            let lasts = strip::rows(top).each(|key| key as i32 - self.lead - own);
            strip::update(
                weights,
                |weight, row, column| if column as i32 > lasts[row] { weight } else { 0.0 },
            );
        }
    }
}
