//! Which keys a query sees: as the tiles to sweep over, and as a mask for the tiles at an edge.

use core::ops::Range;
use warpsmith_blocks::tile::strip::{self, Strip};
use warpsmith_blocks::tile::{PATCH_COLUMNS, PATCH_ROWS};
use warpsmith_simt::compact::Each;
use warpsmith_simt::warp;

/// One sequence's lengths and mask.
#[derive(Clone, Copy)]
pub struct Mask {
    pub queries: i32,
    pub keys: i32,
    /// Query `i` sees no key from `i + lead` on.
    lead: i32,
    /// Nor any before `i + trail`, in a kernel that has windows.
    trail: Option<i32>,
}

/// The tiles of the other side that a block goes through.
///
/// What lies past a length is never loaded: it may be NaN, which a weight of 0 would not hide.
#[derive(Clone, Copy)]
pub struct Sweep {
    /// The first row of the tile that would come before the first.
    before: i32,
    stride: i32,
    pub steps: u32,
}

impl Sweep {
    /// Back from the end, so that the tile that is not whole starts below row 0, where any tensor map gives zeros.
    pub fn backwards(range: Range<i32>, rows: u32) -> Self {
        let steps = ((range.end - range.start).max(0) as u32).div_ceil(rows);
        Self { before: range.end, stride: -(rows as i32), steps }
    }

    /// Through tiles that start at multiples of `rows`. They then line up with pages, and do not depend on the length.
    pub fn forwards(range: Range<i32>, rows: u32) -> Self {
        let first = (range.start as u32 / rows * rows) as i32;
        let steps = ((range.end - first) as u32).div_ceil(rows);
        Self { before: first - rows as i32, stride: rows as i32, steps }.only_if(range.start < range.end)
    }

    /// The first row of a step's tile, which may be negative.
    pub fn first(&self, step: u32) -> i32 {
        self.before + (step + 1) as i32 * self.stride
    }

    /// The part with this `index`, out of so many `parts`.
    pub fn part(self, index: u32, parts: u32) -> Self {
        let most = self.steps.div_ceil(parts);
        let skipped = self.steps.min(index * most);
        Self {
            before: self.before + skipped as i32 * self.stride,
            steps: most.min(self.steps - skipped),
            ..self
        }
    }

    /// The same going forwards, but the parts take the tiles in turn. A tile's part then depends on its place alone.
    pub fn interleaved_part(self, index: u32, parts: u32) -> Self {
        let starting = self.first(0) as u32 / self.stride as u32 % parts;
        let skipped = if index >= starting { index - starting } else { index + parts - starting };
        let steps = self.steps.saturating_sub(skipped).div_ceil(parts);
        let stride = self.stride * parts as i32;
        Self { before: self.first(skipped) - stride, stride, steps }
    }

    /// Itself if it is `wanted`, or else no steps.
    pub fn only_if(self, wanted: bool) -> Self {
        Self { steps: if wanted { self.steps } else { 0 }, ..self }
    }
}

impl Mask {
    pub fn new([queries, keys]: [i32; 2], causal: bool, window: Option<i32>) -> Self {
        let next = keys - queries + 1;
        Self {
            queries,
            keys,
            lead: if causal { next } else { keys },
            trail: window.map(|window| next - window),
        }
    }

    /// The same. After a shuffle, ptxas knows that all lanes agree, and keeps what follows in uniform registers.
    pub fn uniform(self) -> Self {
        let [queries, keys, lead] = warp::shuffle([self.queries, self.keys, self.lead], 0);
        Self { queries, keys, lead, trail: self.trail.map(|trail| warp::shuffle(trail, 0)) }
    }

    /// Whether `query` sees any key.
    pub fn sees(&self, query: u32) -> bool {
        (query as i32) < self.queries && self.keys.min(query as i32 + self.lead) > 0
    }

    /// Whether `key` is within the length.
    pub fn has_key(&self, key: u32) -> bool {
        (key as i32) < self.keys
    }

    /// The keys that any of these `queries` sees.
    pub fn keys_seen(&self, queries: Range<u32>) -> Range<i32> {
        let (first, last) = (queries.start as i32, self.queries.min(queries.end as i32) - 1);
        self.first_key(first)..if first <= last { self.keys.min(last + self.lead) } else { 0 }
    }

    /// The tiles of so many `rows` that hold those, from the last one back.
    pub fn keys_seen_by(&self, queries: Range<u32>, rows: u32) -> Sweep {
        Sweep::backwards(self.keys_seen(queries), rows)
    }

    /// The tiles of so many `rows` with the queries that see any of these `keys`. They are counted back from the length.
    pub fn queries_seeing(&self, keys: Range<u32>, rows: u32) -> Sweep {
        let passed = self.trail.map_or(0, |trail| (self.queries - (keys.end as i32 - trail)).max(0) as u32);
        let queries =
            (keys.start as i32 + 1 - self.lead).max(0)..self.queries - (passed / rows * rows) as i32;
        Sweep::backwards(queries, rows).only_if(self.has_key(keys.start))
    }

    fn first_key(&self, query: i32) -> i32 {
        self.trail.map_or(0, |trail| (query + trail).max(0))
    }

    /// Whether [`mask_keys`](Self::mask_keys) has anything to hide.
    pub fn hides_keys<const N: usize>(&self, least: u32, first: i32) -> bool {
        self.has_later_keys(least, first + (N as u32 * PATCH_COLUMNS) as i32)
            | self.has_earlier_keys(least, first)
    }

    fn has_later_keys(&self, least: u32, end: i32) -> bool {
        end > self.end_of_keys(least)
    }

    fn has_earlier_keys(&self, least: u32, first: i32) -> bool {
        first < self.first_key((least + PATCH_ROWS - 1) as i32)
    }

    /// Only the kernels that have windows also have tiles that pass the length.
    fn end_of_keys(&self, query: u32) -> i32 {
        let end = query as i32 + self.lead;
        if self.trail.is_some() { end.min(self.keys) } else { end }
    }

    /// Whether [`mask_queries`](Self::mask_queries) has anything to hide.
    pub fn hides_queries<const N: usize>(&self, top: u32, first: i32) -> bool {
        let last = first + (N as u32 * PATCH_COLUMNS) as i32 - 1;
        (first + self.lead < (top + PATCH_ROWS) as i32) | (self.first_key(last) > top as i32)
    }

    /// Masks a strip that has a column for each key from `first` on. Its rows are this lane's `queries`, and no
    /// query of the warp is before `least`.
    pub fn mask_keys<const N: usize, const W: usize>(
        &self,
        strip: &mut [[f32; W]; N],
        queries: [u32; 2],
        least: u32,
        first: i32,
        hidden: f32,
    ) {
        let own = first + strip::first_column() as i32;
        if self.has_later_keys(least, first + (2 * W * N) as i32) {
            let ends = queries.each(|query| self.end_of_keys(query) - own);
            strip::update(
                strip,
                |value, row, column| if (column as i32) < ends[row] { value } else { hidden },
            );
        }
        if self.has_earlier_keys(least, first) {
            let starts = queries.each(|query| self.first_key(query as i32) - own);
            strip::update(
                strip,
                |value, row, column| if column as i32 >= starts[row] { value } else { hidden },
            );
        }
    }

    /// Masks a strip of weights that has a row for each key from `top` on, and a column for each query from `first` on.
    pub fn mask_queries<const N: usize>(&self, weights: &mut Strip<N>, top: u32, first: i32) {
        if self.hides_queries::<N>(top, first) {
            let keys = strip::rows(top).each(|key| key as i32 - first - strip::first_column() as i32);
            let sees = |query: i32, key: i32| {
                query > key - self.lead && self.trail.is_none_or(|trail| query <= key - trail)
            };
            strip::update(
                weights,
                |weight, row, column| if sees(column as i32, keys[row]) { weight } else { 0.0 },
            );
        }
    }
}
