//! Many short rows. A warp copies its rows to shared memory, and each thread then reduces some of them alone.
//!
//! Rows of a multiple of four packs get one more there, so that at most two threads meet in a bank. Rows that are not
//! whole packs are dense in both places.

use super::Results;
use super::partial::{Kind, Running};
use warpsmith_blocks::chunk::{CHUNK_BYTES, Chunk};
use warpsmith_blocks::divisor::ShortDivisor;
use warpsmith_blocks::element::Float;
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Global, Plain, Shared, async_copy, thread};

/// The arguments of a launch, whose blocks are one warp each.
#[repr(C)]
pub struct Args {
    /// The first row, which is aligned.
    pub x: Global<u8>,
    /// Bytes from one row to the next.
    pub stride: usize,
    /// Rows in all.
    pub rows: usize,
    /// Where their results go.
    pub results: Results,
    /// Whole packs in a row.
    pub packs: ShortDivisor,
    /// Bytes in a row.
    pub row_bytes: u32,
    /// Rows for each block: the same number for each thread.
    pub rows_a_block: u32,
}

/// Bytes from one row to the next, in shared memory.
pub const fn pitch(row_bytes: u32) -> u32 {
    if row_bytes.is_multiple_of(4 * CHUNK_BYTES) { row_bytes + CHUNK_BYTES } else { row_bytes }
}

pub(super) fn reduce<T: Float, const V: usize, const PACKED: bool>(args: &Args, kind: Kind) {
    let first = thread::block_idx_x() as usize * args.rows_a_block as usize;
    let count = (args.rows - first).min(args.rows_a_block as usize) as u32;
    stage::<PACKED>(args, args.x.offset(first * args.stride), count);

    let (packs, left) = (args.row_bytes / CHUNK_BYTES, args.row_bytes % CHUNK_BYTES / size_of::<T>() as u32);
    let mut row = warp::lane_id_x();
    while row < count {
        let start = Shared::<u8>::base().offset(row * pitch(args.row_bytes)).cast::<T>();
        let element =
            |pack: u32, lane: usize| T::widen([start.offset(pack * V as u32 + lane as u32).load()])[0];
        let mut running = Running::<T::Real, V>::new(kind, args.results.sign);
        for pack in 0..packs {
            let values = match PACKED {
                true => T::widen(start.cast::<Chunk>().offset(pack).load().cast()),
                false => from_fn(|lane| element(pack, lane)),
            };
            running.add(pack * V as u32, values);
        }
        if !PACKED {
            let exists = |lane| lane + 1 < V && (lane as u32) < left;
            let values = from_fn(|lane| if exists(lane) { element(packs, lane) } else { running.neutral() });
            running.add(packs * V as u32, values);
        }
        let total = running.finish();
        args.results.store(kind, first + row as usize, [total.value], || [total.position.into()]);
        row += WARP_SIZE;
    }
}

/// Copies `count` rows from `start` on, and waits for them.
fn stage<const PACKED: bool>(args: &Args, start: Global<u8>, count: u32) {
    let (mut byte, end) = (warp::lane_id_x() * CHUNK_BYTES, count * args.row_bytes);
    while byte < end {
        let (to, from, valid) = if PACKED {
            let (row, pack) = args.packs.div_rem(byte / CHUNK_BYTES);
            let within = pack * CHUNK_BYTES;
            (row * pitch(args.row_bytes) + within, row as usize * args.stride + within as usize, CHUNK_BYTES)
        } else {
            (byte, byte as usize, (end - byte).min(CHUNK_BYTES))
        };
        async_copy::copy::<Chunk>(Shared::<u8>::base().offset(to).cast(), start.offset(from).cast(), valid);
        byte += WARP_SIZE * CHUNK_BYTES;
    }
    async_copy::commit();
    async_copy::wait::<0>();
    warp::sync_warp();
}
