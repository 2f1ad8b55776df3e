//! Products on the skeleton: formulas with inputs of every kind, and a schedule that reads its sizes on the device.

use warpsmith::kit::blocks::divisor::ShortDivisor;
use warpsmith::kit::blocks::element::Float;
use warpsmith::kit::blocks::formula::Kind;
use warpsmith::kit::blocks::gemm::epilogue::{self, Epilogue, Lane};
use warpsmith::kit::blocks::gemm::hopper::{self, Direct, Shape};
use warpsmith::kit::blocks::gemm::portable;
use warpsmith::kit::blocks::gemm::{Origin, Schedule, Work};
use warpsmith::kit::blocks::tile::specialized;
use warpsmith::kit::blocks::{kernel, matmul_formulas};
use warpsmith::kit::simt::float::F16;
use warpsmith::kit::simt::{Arch, Global};

matmul_formulas! {
    /// Its inputs are vectors.
    AFFINE = "affine": |sum, by_row: PerRow, by_column: Columns, shift: Columns; step| [sum * by_row * by_column + shift, sum * step];
    /// It has more matrices than wait in shared memory.
    LAYERED = "layered": |sum, shift: Columns, c: Rows, by_row: PerRow, d: Rows; step| [sum * by_row + c * d + shift, sum * step - d];
}

/// The rows and the columns of a tile, on either kind of GPU.
pub const SIDE: u32 = 128;

/// Each tile of rows is multiplied by one expert's matrix.
#[repr(C)]
pub struct Experts {
    /// How many tiles of rows are in use, and then the expert of each.
    pub routing: Global<u32>,
    pub across: ShortDivisor,
    pub steps: u32,
}

impl Schedule for Experts {
    fn reads_memory(&self) -> bool {
        true
    }

    fn count(&self) -> u32 {
        self.routing.load() * self.across.divisor
    }

    fn work(&self, index: u32, [rows, columns]: [u32; 2]) -> Work {
        let (down, across) = self.across.div_rem(index);
        let (corner, expert) = (
            [down * rows, across * columns].map(|line| line as usize),
            self.routing.offset(1 + down as usize).load(),
        );
        let origins =
            [Origin { batch: [0, 0], line: corner[0] }, Origin { batch: [0, expert], line: corner[1] }];
        Work { origins, result: [0, 0], corner, rows_end: usize::MAX, first_step: 0, steps: self.steps }
    }
}

struct Sums;

impl Epilogue for Sums {
    const INPUTS: &[Kind] = &[];

    fn apply<T: Float, const N: usize>(_: &epilogue::Args, lane: &mut impl Lane<T::Real, N>) -> [T::Real; N] {
        lane.sums(|_, sum| sum)
    }
}

pub type HopperArgs = hopper::Args<hopper::Dense, hopper::Dense, Experts>;
pub type PortableArgs = portable::Args<portable::Dense, portable::Dense, Experts>;
pub const PORTABLE_TILE: portable::Shape = portable::Shape::SQUARE;

fn on_hopper(args: &HopperArgs) {
    hopper::product::<F16, Direct<Sums>>(args, Shape::SQUARE);
}

fn portably(args: &PortableArgs) {
    portable::product::<F16, Sums, { PORTABLE_TILE.patches::<F16>() }, false, false>(args, PORTABLE_TILE);
}

kernel! {
    EXPERTS_ON_HOPPER = "experts_hopper": on_hopper(HopperArgs) within specialized::BOUNDS,
    EXPERTS = "experts": portably(PortableArgs) within PORTABLE_TILE.bounds::<F16>(Arch::Sm80),
}
