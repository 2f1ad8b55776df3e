//! Moving whole rows out of a table and into it. Only bits move, so everything here counts bytes.

use super::sort::Sorted;
use super::{THREADS, thread_in_grid};
use warpsmith_blocks::chunk::InTransit;
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::ids::Ids;
use warpsmith_blocks::nest::Nest;
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::{Global, Plain};

/// Accesses that a thread has in flight.
pub const SLOTS: usize = 4;

/// The arguments of a move. Pairs give the source, then the destination.
#[repr(C)]
pub struct Args {
    /// Which row of the table each of the other operand's rows is.
    pub ids: Ids,
    /// The number of ids.
    pub len: usize,
    /// For a write, the ids in order. If it is absent they are few, and each is compared with those after it.
    pub sorted: Sorted,
    /// The operands.
    pub bases: [Global<u8>; 2],
    /// From one row to the next.
    pub strides: [usize; 2],
    /// Where a row's accesses are.
    pub row: Nest<2>,
    /// Their number.
    pub accesses: usize,
    /// The bytes that they move.
    pub row_bytes: usize,
    /// Threads that share a row.
    pub threads: Divisor,
}

/// How an access moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// So many aligned bytes.
    Bytes(usize),
    /// A chunk of the destination. A row is adjacent bytes, at any even address.
    Ragged,
}

pub(super) fn read(args: &Args, access: Access) {
    let (index, member) = args.threads.div_rem(thread_in_grid(THREADS));
    if index < args.len {
        move_row(args, access, member, args.ids.get(index, member == 0), index);
    }
}

pub(super) fn write(args: &Args, access: Access) {
    let (index, member) = args.threads.div_rem(thread_in_grid(THREADS));
    if index < args.len
        && let Some((from, id)) = last_of_its_id(args, index, member == 0)
    {
        move_row(args, access, member, Some(from), id);
    }
}

/// The position and the id of entry `index`, if the id is in range and does not come again.
fn last_of_its_id(args: &Args, index: usize, report: bool) -> Option<(usize, usize)> {
    if args.sorted.0.is_null() {
        let id = args.ids.get(index, report)?;
        let repeats = (index + 1..args.len).filter(|&later| args.ids.get(later, false) == Some(id));
        return (repeats.count() == 0).then_some((index, id));
    }
    let [id, position] = args.sorted.get(index);
    let is_last = index + 1 == args.len || args.sorted.get(index + 1)[0] != id;
    (is_last && id < args.ids.limit).then_some((position, id))
}

/// This thread's part of copying row `from`, or else zeros, to row `to`.
fn move_row(args: &Args, access: Access, member: usize, from: Option<usize>, to: usize) {
    let source = from.map(|from| args.bases[0].offset(from * args.strides[0]));
    let destination = args.bases[1].offset(to * args.strides[1]);
    // Words stay whole, where an array of bytes would be unpacked.
    match access {
        Access::Bytes(1) => move_values::<u8>(args, member, source, destination),
        Access::Bytes(2) => move_values::<u16>(args, member, source, destination),
        Access::Bytes(4) => move_values::<u32>(args, member, source, destination),
        Access::Bytes(8) => move_values::<[u32; 2]>(args, member, source, destination),
        Access::Bytes(_) => move_values::<[u32; 4]>(args, member, source, destination),
        Access::Ragged => {
            let load = |slot| {
                InTransit::load(source, destination, args.row_bytes, member + slot * args.threads.get())
            };
            let chunks: [_; SLOTS] = from_fn(load);
            (0..SLOTS).for_each(|slot| chunks[slot].store());
        }
    }
}

fn move_values<X: Plain>(args: &Args, member: usize, from: Option<Global<u8>>, destination: Global<u8>) {
    let source = from.unwrap_or(args.bases[0]);
    let access = |slot: usize| member + slot * args.threads.get();
    let offsets: [_; SLOTS] = from_fn(|slot| args.row.offsets(access(slot)));
    let values: [X; SLOTS] = from_fn(|slot| match from.is_some() & (access(slot) < args.accesses) {
        true => source.offset(offsets[slot][0]).cast().load(),
        false => X::ZEROED,
    });
    for slot in 0..SLOTS {
        // Ids repeat, so the L2 cache is better spent on the table.
        destination
            .offset(offsets[slot][1])
            .cast()
            .store_streaming_if(access(slot) < args.accesses, values[slot]);
    }
}
