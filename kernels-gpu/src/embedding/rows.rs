//! Moving whole rows out of a table and into it. Only bits move, so everything here counts bytes.
//!
//! A thread makes the same access in a few neighbouring rows, so short rows keep as many bytes in flight as long ones.

use super::sort::Sorted;
use super::{THREADS, thread_in_grid};
use warpsmith_blocks::chunk::InTransit;
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::ids::Ids;
use warpsmith_blocks::nest::Nest;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::{Global, Plain};

/// Rows that a thread has in flight.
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
    /// The bytes that they move.
    pub row_bytes: usize,
    /// Threads that share a row: one for each access, and at least one.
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

/// A row to write, if there is one, and the row that it copies, if it is not zeros.
#[derive(Clone, Copy)]
struct Move {
    from: Option<usize>,
    to: Option<usize>,
}

pub(super) fn read(args: &Args, access: Access) {
    let Some((indices, member)) = share(args) else { return };
    let ids = read_ids(args, indices, member);
    let to = |index| (index < args.len).then_some(index);
    move_rows(args, access, member, from_fn(|slot| Move { from: ids[slot], to: to(indices[slot]) }));
}

pub(super) fn write(args: &Args, access: Access) {
    let Some((indices, member)) = share(args) else { return };
    let moves = match args.sorted.0.is_null() {
        true => last_of_few(args, indices, member),
        false => last_of_sorted(args, indices),
    };
    move_rows(args, access, member, moves);
}

/// The entries of this thread, if the first exists, and its rank among those who share them.
fn share(args: &Args) -> Option<([usize; SLOTS], usize)> {
    let (group, member) = args.threads.div_rem(thread_in_grid(THREADS));
    (group * SLOTS < args.len).then(|| (from_fn(|slot| group * SLOTS + slot), member))
}

/// The ids that are in range. Past the last, that one is repeated.
fn read_ids(args: &Args, indices: [usize; SLOTS], member: usize) -> [Option<usize>; SLOTS] {
    let ids = args.ids.read_all(indices.each(|index| index.min(args.len - 1)));
    ids.each(|id| args.ids.check(id, member == 0))
}

/// The moves of the ids that do not come again.
fn last_of_few(args: &Args, indices: [usize; SLOTS], member: usize) -> [Move; SLOTS] {
    let mut ids = read_ids(args, indices, member);
    for later in indices[0] + 1..args.len {
        let repeated = args.ids.read(later) as usize;
        ids = from_fn(|slot| ids[slot].filter(|&id| (later <= indices[slot]) | (id != repeated)));
    }
    from_fn(|slot| Move::of(indices[slot], ids[slot].filter(|_| indices[slot] < args.len)))
}

/// The same, where an id's entries are adjacent.
fn last_of_sorted(args: &Args, indices: [usize; SLOTS]) -> [Move; SLOTS] {
    let entries: [_; SLOTS + 1] =
        from_fn(|slot| args.sorted.get_if(indices[0] + slot < args.len, indices[0] + slot));
    from_fn(|slot| {
        let ([id, position], [next, _]) = (entries[slot], entries[slot + 1]);
        Move::of(position, ((id != next) & (id < args.ids.limit)).then_some(id))
    })
}

impl Move {
    fn of(from: usize, to: Option<usize>) -> Self {
        Self { from: to.map(|_| from), to }
    }

    /// Where its rows start. One that is absent stands as the first.
    fn rows(self, args: &Args) -> [Global<u8>; 2] {
        let rows = [self.from, self.to];
        from_fn(|side| args.bases[side].offset(rows[side].unwrap_or(0) * args.strides[side]))
    }
}

fn move_rows(args: &Args, access: Access, member: usize, moves: [Move; SLOTS]) {
    // Words stay whole, where an array of bytes would be unpacked.
    match access {
        _ if args.row_bytes == 0 => {}
        Access::Bytes(1) => move_values::<u8>(args, member, moves),
        Access::Bytes(2) => move_values::<u16>(args, member, moves),
        Access::Bytes(4) => move_values::<u32>(args, member, moves),
        Access::Bytes(8) => move_values::<[u32; 2]>(args, member, moves),
        Access::Bytes(_) => move_values::<[u32; 4]>(args, member, moves),
        Access::Ragged => {
            let chunks = moves.each(|it| {
                let ([from, to], bytes) = (it.rows(args), if it.to.is_some() { args.row_bytes } else { 0 });
                InTransit::load(it.from.map(|_| from), to, bytes, member)
            });
            (0..SLOTS).for_each(|slot| chunks[slot].store());
        }
    }
}

fn move_values<X: Plain>(args: &Args, member: usize, moves: [Move; SLOTS]) {
    let offsets = args.row.offsets(member);
    let at = |it: Move, side: usize| it.rows(args)[side].offset(offsets[side]).cast::<X>();
    let values = moves.each(|it| if it.from.is_some() { at(it, 0).load() } else { X::ZEROED });
    for slot in 0..SLOTS {
        // Ids repeat, so the L2 cache is better spent on the table.
        at(moves[slot], 1).store_streaming_if(moves[slot].to.is_some(), values[slot]);
    }
}
