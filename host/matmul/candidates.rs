//! The tiles that have a kernel for a task, on its device.

use super::choice::{Finish, Kernels, Task, Tile};
use super::cost::{FP8_STEPS, HOPPER_STEPS, PORTABLE_STEPS, RAGGED_STEPS, SKINNY_STEPS};
use super::factor::Alignment;
use super::groups::Grouping;
use warpsmith_blocks::element::Type;
use warpsmith_blocks::gemm::{hopper, portable, skinny};
use warpsmith_blocks::tile::specialized;
use warpsmith_kernels::matmul::{gated, grouped, scaled};

/// Below it, no coordinate of a tile is too large for TMA.
pub const TMA_LIMIT: usize = (1 << 31) - 512;

/// Some of the tiles that the model knows. It stands in for families that a program with only plain products must not link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TileSet(u64);

impl TileSet {
    pub const EMPTY: Self = Self(0);

    pub fn of<'a>(
        hopper: impl IntoIterator<Item = &'a hopper::Shape>,
        portable: impl IntoIterator<Item = &'a portable::Shape>,
    ) -> Self {
        let hopper = hopper.into_iter().map(|&shape| Tile::Hopper(shape, 1));
        let tiles = hopper.chain(portable.into_iter().map(|&shape| Tile::Portable(shape)));
        Self(tiles.fold(0, |set, tile| set | Self::bit(tile)))
    }

    fn has(self, tile: Tile) -> bool {
        self.0 & Self::bit(tile) != 0
    }

    fn bit(tile: Tile) -> u64 {
        let hopper = HOPPER_STEPS
            .iter()
            .chain(&FP8_STEPS)
            .map(|step| matches!(tile, Tile::Hopper(shape, _) if shape == step.0));
        let portable = PORTABLE_STEPS.iter().map(|step| tile == Tile::Portable(step.1));
        hopper.chain(portable).position(|is_it| is_it).map_or(0, |index| 1 << index)
    }
}

const _: () = assert!(HOPPER_STEPS.len() + FP8_STEPS.len() + PORTABLE_STEPS.len() <= u64::BITS as usize);

impl Task {
    /// Each comes with the time of a step.
    pub fn tiles(&self) -> impl Iterator<Item = (Tile, f64)> {
        let is_below = |limit| [self.m, self.n, self.k].iter().all(|size| (1..limit).contains(size));
        let suits_hopper = self.device.admit(specialized::BOUNDS, specialized::SHARED_BYTES)
            && self.suits_hopper
            && (self.element.size() <= 2 || self.element == Type::F32 && self.tf32)
            && is_below(TMA_LIMIT);
        let steps = if self.element == Type::E4m3 { &FP8_STEPS[..] } else { &HOPPER_STEPS };
        let hopper = steps.iter().filter(move |&&(shape, cluster, _)| {
            let may_pair = self.m > shape.rows as usize
                && self.grouping.is_none()
                && !matches!(self.kernels, Kernels::ConvGradient(_));
            suits_hopper
                && self.has_hopper(shape)
                && cluster <= self.device.cluster_blocks
                && (cluster == 1 || may_pair)
        });
        let hopper = hopper.map(|&(shape, cluster, step)| (Tile::Hopper(shape, cluster), step));

        let portable = PORTABLE_STEPS.into_iter().filter(move |&(size, shape, _)| {
            !suits_hopper && size == self.element.size() && self.has_portable(shape)
        });
        let portable = portable.map(|(_, shape, step)| (Tile::Portable(shape), step));

        let suits_ragged = self.kernels == Kernels::All
            && self.grouping.is_none()
            && self.element.size() == 2
            && self.alignment.contains(&Alignment::Element)
            && !self.alignment.contains(&Alignment::Scattered);
        let ragged = RAGGED_STEPS.into_iter().filter(move |_| suits_ragged);
        let ragged = ragged.map(|(shape, step)| (Tile::Ragged(shape), step));

        let suits_skinny = self.element.size() <= 2
            && self.grouping.is_none()
            && !self.transposed[1]
            && is_below(TMA_LIMIT / 2)
            && self.k.is_multiple_of(8);
        let skinny = SKINNY_STEPS
            .into_iter()
            .filter(move |&(rows, ..)| suits_skinny && self.m.next_power_of_two().max(8) == rows as usize);
        let is_gated = self.kernels == Kernels::Gated;
        let skinny = skinny
            .flat_map(move |(rows, step)| {
                [false, true].map(|sums_in_order| (skinny::Shape { rows, sums_in_order, is_gated }, step))
            })
            .filter(|&(shape, _)| self.has_skinny(shape))
            .map(|(shape, step)| (Tile::Skinny(shape), step));

        hopper
            .chain(portable)
            .chain(ragged)
            .chain(skinny)
            .filter(|&(tile, _)| sums_in_order(tile) || !self.is_invariant)
    }

    /// Whether `tile` has a kernel that leaves the sums of a split.
    pub fn has_bare_sums(&self, tile: Tile) -> bool {
        match (tile, self.kernels) {
            (Tile::Skinny(_), _) => false,
            (_, Kernels::Conv { bare, .. }) => bare.has(tile),
            _ => true,
        }
    }

    fn has_hopper(&self, shape: hopper::Shape) -> bool {
        let tile = Tile::Hopper(shape, 1);
        match self.kernels {
            _ if self.grouping.is_some() => self.grouped_tiles.has(tile),
            Kernels::Gated => gated::HOPPER.variants().any(|&it| it == shape),
            Kernels::Conv { tiles, .. } | Kernels::ConvGradient(tiles) => tiles.has(tile),
            Kernels::All | Kernels::Usual => shape != hopper::Shape::TALL,
        }
    }

    fn has_portable(&self, shape: portable::Shape) -> bool {
        let tile = Tile::Portable(shape);
        match self.kernels {
            _ if self.grouping.is_some() => self.grouped_tiles.has(tile),
            Kernels::Gated => gated::PORTABLE.variants().any(|it| it.0 == shape),
            Kernels::Conv { tiles, .. } | Kernels::ConvGradient(tiles) => tiles.has(tile),
            Kernels::All | Kernels::Usual => true,
        }
    }

    /// What its `grouped_tiles` are to be.
    pub fn tiles_for_groups(&self) -> TileSet {
        let (is_gated, by_rows) = (self.kernels == Kernels::Gated, self.grouping == Some(Grouping::Rows));
        if !by_rows {
            let hopper = if self.finish == Finish::Direct {
                grouped::DIRECT_GRADIENT.variants()
            } else {
                grouped::STAGED_GRADIENT.variants()
            };
            return TileSet::of(hopper, [&grouped::GRADIENT_TILE]);
        }
        let portable = || grouped::PORTABLE.variants().map(|it| &it.0);
        match self.element {
            Type::E4m3 => TileSet::of(scaled::GROUPED.variants(), portable()),
            _ if is_gated => TileSet::of(
                grouped::HOPPER_GATED.variants(),
                grouped::PORTABLE_GATED.variants().map(|it| &it.0),
            ),
            _ => TileSet::of(grouped::HOPPER.variants(), portable()),
        }
    }
}

fn sums_in_order(tile: Tile) -> bool {
    match tile {
        Tile::Hopper(..) => true,
        Tile::Portable(shape) | Tile::Ragged(shape) => shape.sums_in_order(),
        Tile::Skinny(shape) => shape.sums_in_order,
    }
}
