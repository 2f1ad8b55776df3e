//! The passes on Hopper, in a [warp-specialized block](warpsmith_blocks::tile::specialized).
//!
//! One ring has the tile that the block keeps, and another those that it sweeps over. The two consumers have 64 rows of
//! the tile each. They take turns to issue their products, so that the tensor cores work for one while the other
//! computes its weights.
//!
//! With dropout, a third ring has the flags of each step. The warpgroup that loads works them out meanwhile.

pub(super) mod forward;
pub(super) mod keys;
pub mod planned;
pub(super) mod queries;

use super::gradients::InColumns;
use super::order::{Order, Piece};
use super::{Half, dropout};
use warpsmith_blocks::tile::specialized::{Block, CONSUMER_WARPS, Consumer, GROUP_WARPS};
use warpsmith_blocks::tile::strip::Strip;
use warpsmith_blocks::tile::{PATCH_COLUMNS, PATCH_ROWS, ROW_BYTES, Ring, Stages};
use warpsmith_simt::tma::{self, TensorMap};
use warpsmith_simt::{thread, warp};

/// The rows of the tile that a block keeps, and of those that the forward pass sweeps over.
pub const ROWS: u32 = 128;
/// Each warp has room for two patches on their way out.
const SLOTS: u32 = 2;

/// The rings of a pass: one that keeps, and one that sweeps.
pub const PLAIN: usize = 2;
/// With one for flags between those.
pub const DROPPING: usize = 3;
/// The steps by which flags may be ahead.
const FLAG_STAGES: u32 = 3;

/// The ring that keeps, that of any flags, and the one that sweeps.
fn each_ring(rings: &mut [Ring]) -> (&mut Ring, Option<&mut Ring>, &mut Ring) {
    let [kept, flags @ .., swept] = rings else { unreachable!() };
    (kept, flags.first_mut(), swept)
}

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
    /// The rows of each.
    swept_rows: u32,
}

impl Loads {
    const fn forward(patches: usize, keys: u32) -> Self {
        Self { patches, kept: 1, stage_bytes: panel_bytes(keys, patches), swept_rows: keys }
    }

    /// For a backward pass, whose stages have two panels, and perhaps their statistics.
    const fn backward(patches: usize, kept: u32, statistics: bool) -> Self {
        let rows = backward_patches(patches) as u32 * PATCH_COLUMNS;
        let stage_bytes =
            2 * panel_bytes(rows, patches) + if statistics { InColumns::bytes(rows) } else { 0 };
        Self { patches, kept, stage_bytes, swept_rows: rows }
    }

    fn rings<const R: usize>(self) -> [Stages; R] {
        let ring =
            |bytes, most| Stages { bytes, most, producers: 1, readers: CONSUMER_WARPS, multicast: false };
        // A narrow head leaves room to keep the next tile too.
        let kept = ring(self.kept * panel_bytes(ROWS, self.patches), if self.patches == 1 { 2 } else { 1 });
        let flags = Stages {
            producers: GROUP_WARPS,
            ..ring(dropout::Tile::bytes(ROWS, self.swept_rows), FLAG_STAGES)
        };
        let mut rings = [flags; R];
        (rings[0], rings[R - 1]) = (kept, ring(self.stage_bytes, Ring::MOST_STAGES));
        rings
    }
}

/// A consumer warp's first row in the tile.
fn first_row<const R: usize>(consumer: &Consumer<R>) -> u32 {
    consumer.warp * PATCH_ROWS
}

/// Starts storing a warp's strip of a result, from these coordinates on.
///
/// It has a fence, which would wait for any ordinary stores just before it.
fn store<T: Half, const P: usize, const R: usize>(
    consumer: &mut Consumer<R>,
    values: &Strip<P>,
    tensor: &TensorMap,
    [row, head, batch]: [u32; 3],
) {
    for (patch, values) in values.iter().enumerate() {
        consumer.outgoing.store::<T>(*values, tensor, [patch as u32 * PATCH_COLUMNS, row, head, batch]);
    }
}

/// Takes the next stage of `flags`, if there is such a ring, and gives what `read` has loaded from it.
fn take_flags<K>(
    flags: &mut Option<&mut Ring>,
    [queries, keys]: [u32; 2],
    read: impl FnOnce(dropout::Tile) -> K,
) -> Option<K> {
    let ring = flags.as_mut()?;
    let stage = ring.wait();
    let kept = read(dropout::Tile { start: stage.buffer().cast(), queries, keys });
    ring.release_by_lanes(stage);
    Some(kept)
}

/// Has the whole warpgroup `fill` the next stage of `flags`, if there is such a ring.
fn give_flags(flags: &mut Option<&mut Ring>, [queries, keys]: [u32; 2], fill: impl FnOnce(dropout::Tile)) {
    if let Some(ring) = flags {
        // The lane that loads has been away.
        warp::sync_warp();
        ring.fill_by_lanes(|start| fill(dropout::Tile { start: start.cast(), queries, keys }));
    }
}

/// Has each piece of the block's share `produce`d, and `consume`d by eight warps. Producer 0 loads. It is the only one, unless
/// there are flags.
fn run<const MAPS: usize, const R: usize>(
    maps: &[TensorMap; MAPS],
    order: &Order,
    loads: Loads,
    produce: impl Fn(u32, &mut [Ring; R], Piece),
    consume: impl Fn(&mut Consumer<R>, Piece),
) {
    let share = || order.share(thread::block_idx_x(), thread::grid_dim_x());
    let block = Block::new(loads.rings(), SLOTS).with_all_producing(R == DROPPING);
    block.with_producer_registers(if R == DROPPING { 40 } else { 24 }).run(
        tma::in_arguments(maps),
        share,
        produce,
        consume,
    );
}
