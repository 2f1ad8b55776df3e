//! The passes on Hopper, in a [warp-specialized block](warpsmith_blocks::tile::specialized).
//!
//! One ring has the tile that the block keeps, and another those that it sweeps over. The two consumers have 64 rows of
//! the tile each. They take turns to issue their products, so that the tensor cores work for one while the other
//! computes its weights. A kernel that `DROPS` weights works out a step's flags ahead of its turn.

pub(super) mod forward;
pub(super) mod keys;
pub mod planned;
pub(super) mod queries;

use super::Half;
use super::gradients::InColumns;
use super::order::{Order, Piece};
use warpsmith_blocks::tile::specialized::{self, Block, CONSUMER_WARPS};
use warpsmith_blocks::tile::strip::Strip;
use warpsmith_blocks::tile::{PATCH_COLUMNS, PATCH_ROWS, ROW_BYTES, Release, Ring, Stages};
use warpsmith_simt::thread;
use warpsmith_simt::tma::{self, TensorMap};

/// The rows of the tile that a block keeps, and of those that the forward pass sweeps over.
pub const ROWS: u32 = 128;
/// Each warp has room for two patches on their way out.
const SLOTS: u32 = 2;

/// The ring that keeps, and the one that sweeps.
type Rings = [Ring; 2];
type Consumer = specialized::Consumer<2>;

/// The patches across a backward pass's strip of scores, for a head of so many: what the registers have room for.
pub const fn backward_patches(head_patches: usize) -> usize {
    2 / head_patches
}

/// A pass's arguments, after the tensor maps that it uses.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Mapped<Args, const MAPS: usize> {
    pub maps: [TensorMap; MAPS],
    pub args: Args,
}

/// The size of a panel.
const fn panel_bytes(rows: u32, patches: usize) -> u32 {
    rows * patches as u32 * ROW_BYTES
}

/// What a pass loads.
#[derive(Clone, Copy)]
struct Loads {
    /// The patches across a head.
    patches: usize,
    /// The panels that are kept for a whole sweep.
    kept: u32,
    /// The size of each load of the sweep.
    stage_bytes: u32,
    has_statistics: bool,
}

impl Loads {
    /// For a forward pass, whose stages have a panel of so many `rows`.
    const fn forward(patches: usize, rows: u32) -> Self {
        Self { patches, kept: 1, stage_bytes: panel_bytes(rows, patches), has_statistics: false }
    }

    /// For a backward pass, whose stages have two panels, and perhaps their statistics.
    const fn backward(patches: usize, kept: u32, statistics: bool) -> Self {
        let rows = backward_patches(patches) as u32 * PATCH_COLUMNS;
        let stage_bytes =
            2 * panel_bytes(rows, patches) + if statistics { InColumns::bytes(rows) } else { 0 };
        Self { patches, kept, stage_bytes, has_statistics: statistics }
    }

    fn rings(self) -> [Stages; 2] {
        let ring =
            |bytes, most, release| Stages { bytes, most, producers: 1, readers: CONSUMER_WARPS, release };
        // A narrow head leaves room to keep the next tile too.
        let kept = ring(
            self.kept * panel_bytes(ROWS, self.patches),
            if self.patches == 1 { 2 } else { 1 },
            Release::ByWarp,
        );
        [
            kept,
            ring(
                self.stage_bytes,
                Ring::MOST_STAGES,
                if self.has_statistics { Release::ByLane } else { Release::ByWarp },
            ),
        ]
    }
}

/// A consumer warp's first row in the tile.
fn first_row(consumer: &Consumer) -> u32 {
    consumer.warp * PATCH_ROWS
}

/// Starts storing a warp's strip of a result, from these coordinates on.
///
/// It has a fence, which would wait for any ordinary stores just before it.
fn store<T: Half, const P: usize>(
    consumer: &mut Consumer,
    values: &Strip<P>,
    tensor: &TensorMap,
    [row, head, batch]: [u32; 3],
) {
    for (patch, values) in values.iter().enumerate() {
        consumer.outgoing.store::<T>(*values, tensor, [patch as u32 * PATCH_COLUMNS, row, head, batch]);
    }
}

/// Has each piece of the block's share `produce`d by one thread and `consume`d by eight warps.
fn run<const MAPS: usize>(
    maps: &[TensorMap; MAPS],
    order: &Order,
    loads: Loads,
    produce: impl Fn(&mut Rings, Piece),
    consume: impl Fn(&mut Consumer, Piece),
) {
    let share = || order.share(thread::block_idx_x(), thread::grid_dim_x());
    Block::new(loads.rings(), SLOTS).run(
        tma::in_arguments(maps),
        share,
        |_, rings, piece| produce(rings, piece),
        consume,
    );
}
