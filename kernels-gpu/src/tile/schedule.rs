//! The order in which the tiles of a batch of products are computed.

use crate::divisor::Divisor;

/// How a batch of products is cut into pieces of [`Work`].
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    /// The two batch axes.
    pub batch: [usize; 2],
    /// Tiles down and across one result.
    pub tiles: [usize; 2],
    /// Tiles along k.
    pub steps: usize,
    /// Tiles along k in each piece but the last.
    pub steps_a_split: usize,
    /// The rows of tiles in a band. A band is walked column by column, so the tiles that are computed together
    /// are near a square, and their factors stay in the L2 cache.
    pub band: usize,
}

impl Tiling {
    /// The pieces that k is cut into.
    pub fn splits(&self) -> usize {
        self.steps.div_ceil(self.steps_a_split.max(1)).max(1)
    }

    /// All pieces of work.
    pub fn count(&self) -> usize {
        [self.batch, self.tiles].as_flattened().iter().product::<usize>() * self.splits()
    }
}

/// A [`Tiling`] of fewer than 2^31 pieces and steps, prepared for the device.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Schedule {
    inner_batch: Divisor,
    splits: Divisor,
    tiles_a_matrix: Divisor,
    tiles_a_band: Divisor,
    band: Divisor,
    last_band: Divisor,
    whole_bands: u32,
    steps: u32,
    steps_a_split: u32,
    count: u32,
}

/// One tile of one result, for a range of k.
#[derive(Clone, Copy)]
pub struct Work {
    /// The indices on the two batch axes.
    pub batch: [u32; 2],
    /// The same, with each split of k as a result of its own along the second axis.
    pub result: [u32; 2],
    /// The tile's row and column, counted in tiles.
    pub tile: [u32; 2],
    /// Its first tile along k.
    pub first_step: u32,
    /// Its tiles along k.
    pub steps: u32,
}

impl Schedule {
    /// Prepares `tiling`.
    pub fn new(tiling: &Tiling) -> Self {
        let [down, across] = tiling.tiles;
        let band = tiling.band.min(down).max(1);
        Self {
            inner_batch: Divisor::new(tiling.batch[1]),
            splits: Divisor::new(tiling.splits()),
            tiles_a_matrix: Divisor::new(down * across),
            tiles_a_band: Divisor::new(band * across),
            band: Divisor::new(band),
            last_band: Divisor::new(down % band),
            whole_bands: (down / band) as u32,
            steps: tiling.steps as u32,
            steps_a_split: tiling.steps_a_split as u32,
            count: tiling.count() as u32,
        }
    }

    /// The piece with this `index`.
    pub fn work(&self, index: u32) -> Work {
        let divide = |n: u32, divisor: Divisor| {
            let (quotient, remainder) = divisor.div_rem(n as usize);
            (quotient as u32, remainder as u32)
        };
        let (result, tile) = divide(index, self.tiles_a_matrix);
        let (matrix, split) = divide(result, self.splits);
        let (outer, inner) = divide(matrix, self.inner_batch);
        let (band, tile) = divide(tile, self.tiles_a_band);
        let (column, row) =
            if band < self.whole_bands { divide(tile, self.band) } else { divide(tile, self.last_band) };
        let first_step = split * self.steps_a_split;
        Work {
            batch: [outer, inner],
            result: [outer, inner * self.splits.get() as u32 + split],
            tile: [band * self.band.get() as u32 + row, column],
            first_step,
            steps: self.steps_a_split.min(self.steps - first_step),
        }
    }

    /// The pieces of one `worker` among so many `workers` that stay for the whole launch.
    pub fn share(&self, worker: u32, workers: u32) -> impl Iterator<Item = Work> {
        let mut next = worker;
        core::iter::from_fn(move || {
            let index = next;
            next += workers;
            (index < self.count).then(|| self.work(index))
        })
    }
}
