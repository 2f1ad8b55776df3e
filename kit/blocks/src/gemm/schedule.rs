//! The order in which the tiles of a batch of products are computed.

use crate::divisor::ShortDivisor;

/// Cuts a launch's products into pieces of [`Work`], which it numbers from 0.
pub trait Schedule {
    /// Whether its pieces have a [`rows_end`](Work::rows_end). On Hopper it then takes an ending that can stop
    /// there: [`Bare`](super::hopper::Bare), or `Staged`.
    const CUTS_ROWS: bool = false;

    /// Whether it reads global memory, such as sizes that an earlier kernel left.
    fn reads_memory(&self) -> bool {
        false
    }

    /// How many pieces there are.
    fn count(&self) -> u32;

    /// The piece with this `index`, for tiles of so many rows and columns.
    fn work(&self, index: u32, tile: [u32; 2]) -> Work;
}

/// One tile of one result, for a range of k.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// Where its lines of `A` and of `B` start.
    pub origins: [Origin; 2],
    /// The result's indices on the two batch axes.
    pub result: [u32; 2],
    /// The tile's first row and column in the result.
    pub corner: [usize; 2],
    /// The row from which the result is another piece's, or `usize::MAX`.
    pub rows_end: usize,
    /// Its first step along k, of a [`Tile`](crate::tile::Tile)'s depth each.
    pub first_step: u32,
    /// Its steps. On Hopper there is at least one.
    pub steps: u32,
}

/// A row of `A`, or a column of `B`.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    /// The matrix's indices on the two batch axes.
    pub batch: [u32; 2],
    /// The index in the matrix.
    pub line: usize,
}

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

/// The schedule of a [`Tiling`] of fewer than 2^31 pieces and steps. Each split of k is a result of its own, along the
/// second batch axis.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Tiled {
    inner_batch: ShortDivisor,
    splits: ShortDivisor,
    tiles_a_matrix: ShortDivisor,
    tiles_a_band: ShortDivisor,
    band: ShortDivisor,
    last_band: ShortDivisor,
    whole_bands: u32,
    steps: u32,
    steps_a_split: u32,
    count: u32,
}

impl Tiled {
    /// Prepares `tiling`.
    pub fn new(tiling: &Tiling) -> Self {
        let [down, across] = tiling.tiles;
        let band = tiling.band.min(down).max(1);
        Self {
            inner_batch: ShortDivisor::of(tiling.batch[1]),
            splits: ShortDivisor::of(tiling.splits()),
            tiles_a_matrix: ShortDivisor::of(down * across),
            tiles_a_band: ShortDivisor::of(band * across),
            band: ShortDivisor::of(band),
            last_band: ShortDivisor::of(down % band),
            whole_bands: (down / band) as u32,
            steps: tiling.steps as u32,
            steps_a_split: tiling.steps_a_split as u32,
            count: tiling.count() as u32,
        }
    }
}

impl Schedule for Tiled {
    fn count(&self) -> u32 {
        self.count
    }

    fn work(&self, index: u32, [rows, columns]: [u32; 2]) -> Work {
        let (result, tile) = self.tiles_a_matrix.div_rem(index);
        let (matrix, split) = self.splits.div_rem(result);
        let (outer, inner) = self.inner_batch.div_rem(matrix);
        let (band, tile) = self.tiles_a_band.div_rem(tile);
        let (column, row) =
            if band < self.whole_bands { self.band.div_rem(tile) } else { self.last_band.div_rem(tile) };
        let first_step = split * self.steps_a_split;
        let corner =
            [(band * self.band.divisor + row) as usize * rows as usize, column as usize * columns as usize];
        Work {
            origins: corner.map(|line| Origin { batch: [outer, inner], line }),
            result: [outer, inner * self.splits.divisor + split],
            corner,
            rows_end: usize::MAX,
            first_step,
            steps: self.steps_a_split.min(self.steps - first_step),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_step_of_every_tile_is_done_once() {
        for (band, steps_a_split) in [(1, 7), (2, 3), (5, 1), (16, 4)] {
            let tiling = Tiling { batch: [2, 3], tiles: [5, 4], steps: 7, steps_a_split, band };
            let (schedule, mut done) = (Tiled::new(&tiling), [[[[[0; 7]; 4]; 5]; 3]; 2]);
            for work in (0..schedule.count()).map(|index| schedule.work(index, [1, 1])) {
                let ([outer, inner], [row, column]) =
                    (work.origins[0].batch.map(|i| i as usize), work.corner);
                let steps = &mut done[outer][inner][row][column][work.first_step as usize..];
                steps[..work.steps as usize].iter_mut().for_each(|count| *count += 1);
            }
            assert_eq!(done, [[[[[1; 7]; 4]; 5]; 3]; 2]);
        }
    }
}
