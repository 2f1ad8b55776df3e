//! A stable sort of the choices by expert, in one launch: a block counts all that come before its own, and then places those.
//!
//! One block more has the ids that are out of range.

use warpsmith_blocks::block::{self, REDUCTION_BYTES, over_warp};
use warpsmith_blocks::divisor::ShortDivisor;
use warpsmith_blocks::ids::Ids;
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Arch, Bounds, Global, thread};

/// The launch bounds.
pub const BOUNDS: Bounds = Bounds::new(Arch::Sm80, 1024, 1);
/// A block's shared memory.
pub const SHARED_BYTES: u32 = 2 * REDUCTION_BYTES;
/// The ids that a thread loads at once.
pub const BATCH: usize = 4;

/// The kernel's arguments.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// The choices, token after token. Their limit is the number of experts.
    pub ids: Ids,
    /// How many there are: fewer than 2^31.
    pub len: u32,
    /// Those of one token.
    pub choices: ShortDivisor,
    /// Those of each warp.
    pub share: u32,
    /// Receives each expert's first row, and the end of the last.
    pub offsets: Global<u32>,
    /// Receives each row's token.
    pub tokens: Global<u32>,
    /// Receives each choice's row.
    pub rows: Global<u32>,
}

/// Has a warp `visit` each index of its share in order, with its group. Lanes past the end get a group after all others.
fn for_own(args: &Args, reports: bool, mut visit: impl FnMut(u32, u32)) {
    let mut first = thread::thread_idx_x() / WARP_SIZE * args.share;
    let end = args.len.min(first + args.share);
    while first < end {
        let indices: [_; BATCH] = from_fn(|i| first + i as u32 * WARP_SIZE + warp::lane_id_x());
        let ids = args.ids.read_all::<BATCH>(from_fn(|i| indices[i].min(end - 1) as usize));
        for (&index, &id) in indices.iter().zip(&ids) {
            let group = args.ids.check(id, reports && index < end).unwrap_or(args.ids.limit) as u32;
            visit(index, if index < end { group } else { u32::MAX });
        }
        first += BATCH as u32 * WARP_SIZE;
    }
}

pub(super) fn sort(args: &Args) {
    block::make_way();
    let (own, lane, mut earlier, mut mine) = (thread::block_idx_x(), warp::lane_id_x(), 0, 0);
    for_own(args, own as usize == args.ids.limit, |_, group| {
        earlier += u32::from(group < own);
        mine += u32::from(group == own);
    });
    let (start, mine) = (block::reduce(0, [earlier], 0, |a, b| a + b), over_warp(mine, |a, b| a + b));
    args.offsets.offset(own as usize).store_if(thread::thread_idx_x() == 0, start);
    let [in_earlier_warps, _] = block::scan(1, if lane == 0 { mine } else { 0 }, 0, |a, b| a + b);
    let mut next = start + warp::shuffle(in_earlier_warps, 0);
    if mine == 0 {
        return;
    }
    for_own(args, false, |index, group| {
        let lanes = warp::ballot(group == own);
        let row = next + (lanes & ((1 << lane) - 1)).count_ones();
        args.tokens.offset(row as usize).store_if(group == own, args.choices.div_rem(index).0);
        args.rows.offset(index as usize).store_if(group == own, row);
        next += lanes.count_ones();
    });
}
