//! The tiles that have a kernel for a task, on its device.

use super::choice::{Finish, Kernels, Task, Tile};
use super::conv::conv_family;
use super::cost::{FP8_STEPS, HOPPER_STEPS, PORTABLE_STEPS, RAGGED_STEPS, SKINNY_STEPS};
use super::factor::Alignment;
use super::groups::Grouping;
use warpsmith_blocks::element::Type;
use warpsmith_blocks::gemm::{hopper, portable, skinny};
use warpsmith_blocks::kernel::Family;
use warpsmith_blocks::tile::specialized;
use warpsmith_kernels::matmul::{conv, gated, grouped, scaled};

/// Below it, no coordinate of a tile is too large for TMA.
pub const TMA_LIMIT: usize = (1 << 31) - 512;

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
                && self.kernels != Kernels::ConvGradient;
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
            (Tile::Hopper(shape, _), Kernels::Conv { .. }) => conv::STAGED.variants().any(|&it| it == shape),
            _ => true,
        }
    }

    fn has_hopper(&self, shape: hopper::Shape) -> bool {
        fn has<Args>(family: &Family<Args, hopper::Shape>, shape: hopper::Shape) -> bool {
            family.variants().any(|&it| it == shape)
        }
        match (self.grouping, self.kernels) {
            (None, Kernels::Gated) => has(&gated::HOPPER, shape),
            (None, Kernels::Conv { adds }) => has(conv_family(self.finish.is_direct(), adds), shape),
            (None, Kernels::ConvGradient) => has(&conv::HOPPER_GRADIENT, shape),
            (None, _) => shape != hopper::Shape::TALL,
            (Some(Grouping::Rows), _) if self.element == Type::E4m3 => has(&scaled::GROUPED, shape),
            (Some(Grouping::Rows), Kernels::Gated) => has(&grouped::HOPPER_GATED, shape),
            (Some(Grouping::Rows), _) => has(&grouped::HOPPER, shape),
            (Some(Grouping::Sums), _) if self.finish == Finish::Direct => {
                has(&grouped::DIRECT_GRADIENT, shape)
            }
            (Some(Grouping::Sums), _) => has(&grouped::STAGED_GRADIENT, shape),
        }
    }

    fn has_portable(&self, shape: portable::Shape) -> bool {
        fn has<Args>(family: &Family<Args, (portable::Shape, bool)>, shape: portable::Shape) -> bool {
            family.variants().any(|it| it.0 == shape)
        }
        match (self.grouping, self.kernels) {
            (None, Kernels::Gated) => has(&gated::PORTABLE, shape),
            (None, Kernels::Conv { .. } | Kernels::ConvGradient) => {
                conv::PORTABLE.variants().any(|&it| it == shape)
            }
            (None, _) => true,
            (Some(Grouping::Rows), Kernels::Gated) => has(&grouped::PORTABLE_GATED, shape),
            (Some(Grouping::Rows), _) => has(&grouped::PORTABLE, shape),
            (Some(Grouping::Sums), _) => shape == grouped::GRADIENT_TILE,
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
