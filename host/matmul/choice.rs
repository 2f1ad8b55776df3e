//! Which kernel computes a product, and how its work is cut up: whatever the [model](super::cost) says is fastest.

use super::candidates::TileSet;
use super::cost::LAUNCH_TIME;
use super::factor::Alignment;
use super::groups::Grouping;
use std::ops::Range;
use warpsmith_blocks::element::Type;
use warpsmith_blocks::gemm::hopper::Shape;
use warpsmith_blocks::gemm::{Tiling, portable, scaled, skinny};
use warpsmith_blocks::tile::{PATCH_ROWS, depth};
use warpsmith_simt::Capabilities;

/// The rows of the result in a band of tiles. 132 wide tiles then cover a square.
pub const BAND_ROWS: usize = 2048;
/// A `B` of up to this size stays in Hopper's L2 cache, whatever the order of the tiles.
const CACHED_BYTES: usize = 16 << 20;
/// The shared memory that the driver keeps for each block.
pub const RESERVED_BYTES: u32 = 1 << 10;
/// The multiplications of a block from which it gains little by setting up beside the last launch's.
const LONG_BLOCK: usize = 1 << 21;
/// The model is not so exact that a smaller gain is worth another launch.
const WORTH_A_CUT: f64 = 0.95;

/// How much work the epilogue is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    Direct,
    /// Direct, with a bias, an addend or ReLU.
    DirectBiased,
    /// Direct, with an activation that takes an exponential.
    DirectActivated,
    /// Direct, times an activation's derivative.
    Derivative,
    Packed,
    /// Packed, with such an activation.
    Activated,
    Unpacked,
}

/// Which tiles an epilogue has kernels for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernels {
    All,
    /// Neither ragged nor skinny ones.
    Usual,
    /// Those of a gated product, whose `n` counts the gates too.
    Gated,
    /// Those of a convolution, and those of them that can leave bare sums.
    Conv {
        tiles: TileSet,
        bare: TileSet,
    },
    /// Those of its weight's gradient.
    ConvGradient(TileSet),
}

/// All that the choice depends on. Pairs give `A`, then `B`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Task {
    /// That of the factors.
    pub element: Type,
    pub tf32: bool,
    pub batch: [usize; 2],
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub transposed: [bool; 2],
    pub alignment: [Alignment; 2],
    pub finish: Finish,
    pub kernels: Kernels,
    /// Whether each sum must be added up in the one order that all sizes can have.
    pub is_invariant: bool,
    /// Whether Hopper's kernels can take its operands.
    pub suits_hopper: bool,
    /// With groups, the sizes are those of an average one.
    pub grouping: Option<Grouping>,
    /// With one, the tiles that have a kernel.
    pub grouped_tiles: TileSet,
    pub device: Capabilities,
    pub multiprocessors: usize,
    pub multiprocessor_shared_bytes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tile {
    /// With the blocks in a cluster.
    Hopper(Shape, u32),
    Portable(portable::Shape),
    /// A portable tile that reads 16-bit rows at any alignment.
    Ragged(portable::Shape),
    Skinny(skinny::Shape),
}

#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub tile: Tile,
    pub tiling: Tiling,
    /// The factors that are copied although the tile could read them, and the 16-bit ones that it cannot.
    pub copies: [bool; 2],
    /// If two products are sooner done, each with a choice of its own.
    pub parts: Option<Parts>,
}

/// The result's rows (`side` 0) or its columns, as the `first` ones and the rest.
#[derive(Clone, Copy, Debug)]
pub struct Parts {
    pub side: usize,
    first: usize,
    len: usize,
}

impl Parts {
    pub fn ranges(self) -> [Range<usize>; 2] {
        [0..self.first, self.first..self.len]
    }
}

impl Tile {
    /// The rows and columns of one piece of work.
    pub fn size(self) -> [usize; 2] {
        let size = match self {
            Self::Hopper(shape, cluster) => [shape.rows * cluster, shape.columns],
            Self::Portable(shape) | Self::Ragged(shape) => [shape.rows, shape.columns],
            Self::Skinny(shape) => [shape.rows, skinny::COLUMNS],
        };
        size.map(|size| size as usize)
    }
}

impl Task {
    pub fn choose(&self) -> Choice {
        let (time, choice) = self.fastest();
        let has_waves = choice.tiling.count() > self.room(choice.tile);
        let may_be_cut = has_waves && self.is_divisible();
        Choice { parts: if may_be_cut { self.whole_waves_and_rest(time) } else { None }, ..choice }
    }

    fn is_divisible(&self) -> bool {
        self.kernels != Kernels::Gated && self.grouping.is_none()
    }

    /// Whether `tile` reads `A` with a row for each k.
    pub fn takes_a_transposed(&self, tile: Tile) -> bool {
        tile.size()[0] > PATCH_ROWS as usize
            && !matches!(tile, Tile::Skinny(_))
            && self.kernels != Kernels::Gated
    }

    /// Where a last wave would be mostly empty, its part of the result can have other tiles. That must beat the `time`
    /// of one product.
    fn whole_waves_and_rest(&self, time: f64) -> Option<Parts> {
        // The model does not know of other factors' copies, which would be made twice.
        if self.tf32 || self.alignment.iter().any(|&alignment| alignment < Alignment::Pack) {
            return None;
        }
        let in_whole_waves = |tile: Tile, side: usize| {
            let (tiling, room) = (self.cut(tile, 1).tiling, self.room(tile));
            let tiles = tiling.count() / room * room / (tiling.count() / tiling.tiles[side]);
            Parts { side, first: tiles * tile.size()[side], len: [self.m, self.n][side] }
        };
        let time_of = |side: usize, len: usize| {
            let task = if side == 0 { Self { m: len, ..*self } } else { Self { n: len, ..*self } };
            task.fastest().0
        };
        self.tiles()
            .filter(|(tile, _)| tile.size()[0] >= 128)
            .flat_map(|(tile, _)| [0, 1].map(|side| in_whole_waves(tile, side)))
            .filter(|parts| (1..parts.len).contains(&parts.first))
            .filter(|parts| self.element != Type::E4m3 || parts.first.is_multiple_of(scaled::BLOCK as usize))
            .map(|parts| (parts.ranges().map(|part| time_of(parts.side, part.len())), parts))
            .map(|([first, rest], parts)| (first + rest + LAUNCH_TIME, parts))
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .and_then(|(best, parts)| (best < WORTH_A_CUT * time).then_some(parts))
    }

    /// The best choice for one product, and its time.
    fn fastest(&self) -> (f64, Choice) {
        let mut best = (f64::INFINITY, self.cut(Tile::Portable(portable::Shape::SQUARE), 1));
        for (tile, step) in self.tiles() {
            let whole = self.cut(tile, 1).tiling;
            // A split pays by filling the device, or half of it, or the last of a few waves.
            let fills =
                [self.room(tile), self.multiprocessors, self.room(tile) / 2].map(|room| room / whole.count());
            let few = (2..=4).filter(|splits| splits * whole.count() <= 4 * self.room(tile));
            let may_split =
                whole.steps > 1 && !self.is_invariant && self.is_divisible() && self.has_bare_sums(tile);
            for splits in (1..2).chain(fills.into_iter().chain(few).filter(|&splits| splits > 1 && may_split))
            {
                for copies in self
                    .copies(tile, 0)
                    .iter()
                    .flat_map(|&a| self.copies(tile, 1).iter().map(move |&b| [a, b]))
                {
                    let choice = Choice { copies, ..self.cut(tile, splits) };
                    let time = self.time(&choice, step);
                    if time < best.0 {
                        best = (time, choice);
                    }
                }
            }
        }
        best
    }

    /// The ways to give `tile` a factor: as it lies, or as a copy.
    fn copies(&self, tile: Tile, factor: usize) -> &'static [bool] {
        match (self.alignment[factor], tile) {
            _ if factor == 0 && self.transposed[0] && !self.takes_a_transposed(tile) => &[true],
            (_, Tile::Ragged(_)) => &[false],
            (Alignment::Element, _) if self.element.size() == 2 => &[true],
            (Alignment::Pack, _) => &[false, true],
            (Alignment::Sector, Tile::Hopper(..)) if self.ends_within_a_panel(factor) => &[false, true],
            _ => &[false],
        }
    }

    /// Whether the factor is transposed, and its lines do not fill their last panel.
    pub fn ends_within_a_panel(&self, factor: usize) -> bool {
        self.transposed[factor] && ![self.m, self.n][factor].is_multiple_of(depth(self.element) as usize)
    }

    /// The work of `tile`, with k in at most so many `splits`.
    fn cut(&self, tile: Tile, splits: usize) -> Choice {
        let ([rows, columns], steps) = (tile.size(), self.k.div_ceil(depth(self.element) as usize));
        let b_bytes = self.n.saturating_mul(self.k).saturating_mul(self.element.size());
        // Row by row, the result is written in longer runs.
        let goes_by_rows = matches!(tile, Tile::Hopper(..)) && b_bytes <= CACHED_BYTES;
        let tiling = Tiling {
            batch: self.batch,
            tiles: [self.m.div_ceil(rows), self.n.div_ceil(columns)],
            steps,
            steps_a_split: steps.div_ceil(splits),
            band: if goes_by_rows { 1 } else { BAND_ROWS / rows },
        };
        Choice { tile, tiling, copies: [false; 2], parts: None }
    }

    /// The pieces of work that the device runs at once.
    pub fn room(&self, tile: Tile) -> usize {
        match tile {
            Tile::Hopper(_, cluster) => (self.multiprocessors / cluster as usize).max(1),
            Tile::Portable(shape) | Tile::Ragged(shape) => {
                self.multiprocessors * self.resident(shape, self.stages(tile)) as usize
            }
            Tile::Skinny(shape) => {
                self.multiprocessors * self.skinny_resident(shape, skinny::portable::STAGES[0])
            }
        }
    }

    /// Of a portable or ragged tile. Two keep up with the products of wider elements. Otherwise they are as many as cost
    /// no resident block.
    pub fn stages(&self, tile: Tile) -> u32 {
        let [fewest, most] = portable::Shape::STAGES;
        let Tile::Portable(shape) = tile else { return fewest };
        let is_free = |&stages: &u32| self.resident(shape, stages) == self.resident(shape, fewest);
        (fewest..=most).rev().find(is_free).filter(|_| self.element.size() == 2).unwrap_or(fewest)
    }

    /// The shared memory to ask for. Blocks that start while the last launch is ending go wherever there is room, so
    /// they take enough that no multiprocessor gets more than its share of a wave.
    pub fn shared_bytes(&self, shape: portable::Shape, Choice { tile, tiling, .. }: &Choice) -> u32 {
        let waves = tiling.count().div_ceil(self.room(*tile));
        let share = tiling.count().div_ceil(waves * self.multiprocessors) as u32;
        let is_long =
            (shape.rows * shape.columns * depth(self.element)) as usize * tiling.steps_a_split >= LONG_BLOCK;
        let crowding = self.multiprocessor_shared_bytes / (share.max(if is_long { 1 } else { 2 }) + 1);
        crowding.min(self.device.shared_bytes).max(shape.shared_bytes(self.element, self.stages(*tile)))
    }

    /// The blocks that a multiprocessor holds.
    fn resident(&self, shape: portable::Shape, stages: u32) -> u32 {
        let bytes = shape.shared_bytes(self.element, stages);
        let fitting = self.multiprocessor_shared_bytes / (bytes + RESERVED_BYTES);
        if bytes <= self.device.shared_bytes { fitting.min(shape.blocks_per_sm(self.element)) } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn h100_task(element: Type, [m, n, k]: [usize; 3], finish: Finish) -> Task {
        let (device, multiprocessors) = (Capabilities::HOPPER, 132);
        Task {
            element,
            tf32: false,
            batch: [1, 1],
            m,
            n,
            k,
            transposed: [false; 2],
            alignment: [Alignment::Sector; 2],
            finish,
            kernels: Kernels::All,
            is_invariant: false,
            suits_hopper: true,
            grouping: None,
            grouped_tiles: TileSet::EMPTY,
            device,
            multiprocessors,
            multiprocessor_shared_bytes: 228 << 10,
        }
    }

    fn on_h100(element: Type, size: [usize; 3], finish: Finish) -> (Tile, usize) {
        let Choice { tile, tiling, .. } = h100_task(element, size, finish).choose();
        (tile, tiling.splits())
    }

    #[test]
    fn fp8_is_cut_only_between_blocks_of_scales() {
        let sizes =
            (1..24).flat_map(|m| (1..24).flat_map(move |n| [1024, 4096].map(|k| [m * 264, n * 200, k])));
        let cuts =
            Vec::from_iter(sizes.filter_map(|size| {
                Some((size, h100_task(Type::E4m3, size, Finish::Direct).choose().parts?))
            }));
        assert!(
            !cuts.is_empty() && cuts.iter().all(|(_, parts)| parts.first % scaled::BLOCK as usize == 0),
            "{cuts:?}"
        );
    }

    #[test]
    fn large_products_take_the_largest_tile_whole() {
        for size in [2048, 4096, 8192] {
            assert_eq!(on_h100(Type::Bf16, [size; 3], Finish::Direct), (Tile::Hopper(Shape::WIDE, 2), 1));
            assert_eq!(
                on_h100(Type::F32, [size; 3], Finish::Packed),
                (Tile::Portable(portable::Shape::SQUARE), 1)
            );
        }
    }

    #[test]
    fn a_long_epilogue_is_hidden_behind_a_short_product() {
        for finish in [Finish::DirectBiased, Finish::DirectActivated] {
            let (tile, _) = on_h100(Type::Bf16, [8192, 3072, 768], finish);
            assert!(matches!(tile, Tile::Hopper(shape, _) if shape.is_ping_pong()), "{tile:?}");
        }
    }

    #[test]
    fn the_tile_suits_the_rows_and_fills_the_last_wave() {
        assert_eq!(
            on_h100(Type::Bf16, [32, 14336, 4096], Finish::Direct),
            (Tile::Hopper(Shape::SMALL, 1), 1)
        );
        assert_eq!(on_h100(Type::Bf16, [3072; 3], Finish::Direct), (Tile::Hopper(Shape::MEDIUM, 2), 1));
    }

    #[test]
    fn a_few_rows_are_skinny_unless_there_are_too_few_tiles_or_too_short_ones() {
        let is_skinny = |size| matches!(on_h100(Type::Bf16, size, Finish::Direct).0, Tile::Skinny(_));
        assert!([[1, 3072, 2048], [16, 768, 768], [1, 128_256, 2048]].into_iter().all(is_skinny));
        assert!(![[12, 152, 16000], [8, 18432, 128], [17, 768, 768]].into_iter().any(is_skinny));
    }

    #[test]
    fn a_half_empty_last_wave_is_a_product_of_its_own() {
        let cut =
            |size| h100_task(Type::Bf16, size, Finish::Direct).choose().parts.map(|it| (it.side, it.first));
        assert_eq!([[11456, 320, 11136], [4096; 3], [8192; 3]].map(cut), [Some((0, 66 * 128)), None, None]);
        assert_eq!(cut([256, 18000, 8192]), Some((1, 66 * 256)));
    }

    #[test]
    fn a_small_result_of_long_sums_is_split() {
        assert!(on_h100(Type::Bf16, [768, 768, 16384], Finish::Direct).1 > 1);
        let (tile, splits) = on_h100(Type::F32, [1, 4096, 4096], Finish::Packed);
        assert!(tile == Tile::Portable(portable::Shape::THIN) && splits > 1, "{tile:?} in {splits}");
    }

    #[test]
    fn a_misaligned_factor_is_copied_only_if_it_is_read_often() {
        let copies = |size| {
            Task {
                alignment: [Alignment::Sector, Alignment::Pack],
                ..h100_task(Type::Bf16, size, Finish::Direct)
            }
            .choose()
            .copies
        };
        assert_eq!([copies([16384, 1024, 4104]), copies([64, 1024, 4104])], [[false, true], [false; 2]]);
    }

    #[test]
    fn unaligned_factors_are_read_in_place_unless_they_are_read_often() {
        let choice = |size| {
            Task { alignment: [Alignment::Element; 2], ..h100_task(Type::F16, size, Finish::Unpacked) }
                .choose()
        };
        for size in [[44, 527, 71], [3, 50_257, 769]] {
            assert!(
                matches!(choice(size), Choice { tile: Tile::Ragged(_), copies: [false, false], .. }),
                "{size:?}"
            );
        }
        assert!(matches!(choice([4095; 3]), Choice { tile: Tile::Hopper(..), copies: [true, true], .. }));
    }

    #[test]
    fn the_largest_portable_tile_has_the_stages_that_a_gpu_has_room_for() {
        for (kibibytes, stages) in [(99, 2), (163, 3)] {
            let device = Capabilities { shared_bytes: kibibytes << 10, ..Capabilities::PORTABLE };
            let multiprocessor_shared_bytes = (kibibytes + 1) << 10;
            let task = Task {
                device,
                multiprocessor_shared_bytes,
                ..h100_task(Type::Bf16, [8192; 3], Finish::Packed)
            };
            assert_eq!(task.choose().tile, Tile::Portable(portable::Shape::WIDE));
            assert_eq!(task.stages(Tile::Portable(portable::Shape::WIDE)), stages);
        }
    }

    #[test]
    fn tiles_go_row_by_row_while_b_stays_in_the_cache() {
        let band = |size| h100_task(Type::Bf16, size, Finish::Direct).choose().tiling.band;
        assert_eq!([band([8192, 3072, 768]), band([8192; 3])], [1, 8]);
    }

    #[test]
    fn sizes_that_tma_cannot_address_take_the_portable_kernel() {
        for size in [[1 << 31, 128, 64], [128, 1 << 31, 64], [128, 128, 1 << 31], [128, 128, 0]] {
            assert!(!matches!(on_h100(Type::F16, size, Finish::Direct).0, Tile::Hopper(..)), "{size:?}");
        }
    }
}
