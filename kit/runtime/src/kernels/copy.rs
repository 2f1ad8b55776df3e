//! Copies and fills, which only move bits.

use warpsmith_blocks::chunk::InTransit;
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::element::Element;
use warpsmith_blocks::nest::Nest;
use warpsmith_blocks::walk::{BOUNDS, Walk, Width};
use warpsmith_blocks::{kernel, kernels};
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::{Arch, Bounds, Global, Plain, thread};

fn copy<T: Element, const V: usize>(walk: &Walk<1, 1>) {
    let share = walk.share::<V>();
    let packs = share.load::<T>(0);
    share.for_each(|slot| share.store_bits(0, slot, packs[slot]));
}

/// Threads in a block of [`RAGGED_COPY`].
pub const RAGGED_THREADS: u32 = 128;
/// The chunks that each has in flight.
pub const RAGGED_SLOTS: usize = 2;

/// The arguments of [`RAGGED_COPY`]. Pairs give the source, then the destination.
#[repr(C)]
pub struct RaggedArgs {
    /// The operands.
    pub bases: [Global<u8>; 2],
    /// The bytes before each row.
    pub rows: Nest<2>,
    /// Bytes in a row.
    pub row_bytes: usize,
    /// The most chunks of the destination that a row touches.
    pub row_chunks: Divisor,
    /// That, for all rows.
    pub chunks: usize,
}

fn ragged_copy(args: &RaggedArgs) {
    let first = thread::block_idx_x() as usize * RAGGED_SLOTS * RAGGED_THREADS as usize;
    let chunks: [_; RAGGED_SLOTS] = from_fn(|slot| {
        let chunk = first + slot * RAGGED_THREADS as usize + thread::thread_idx_x() as usize;
        let (row, index) = args.row_chunks.div_rem(chunk);
        let ([from, to], bytes) =
            (args.rows.offsets(row), if chunk < args.chunks { args.row_bytes } else { 0 });
        InTransit::load(Some(args.bases[0].offset(from)), args.bases[1].offset(to), bytes, index)
    });
    (0..RAGGED_SLOTS).for_each(|slot| chunks[slot].store());
}

kernel! {
    /// Copies rows of adjacent elements that start at any even addresses.
    RAGGED_COPY = "copy_u16_ragged": ragged_copy(RaggedArgs) within Bounds::new(Arch::Sm80, RAGGED_THREADS, 1),
}

/// The arguments of [`FILL`].
#[repr(C)]
pub struct FillArgs {
    /// The output.
    pub walk: Walk<0, 1>,
    /// The element, repeated to fill 8 bytes.
    pub bits: u64,
}

fn fill<T: Element, const V: usize, const IN_8_BYTES: usize>(args: &FillArgs) {
    let share = args.walk.share::<V>();
    let value = args.bits.cast::<[T; IN_8_BYTES]>()[0];
    share.for_each(|slot| share.store_bits(0, slot, [value; V]));
}

kernels! {
    /// Copies one view to another.
    COPY = "copy": Family<Walk<1, 1>, Width> {
        types: [u8, u16, u32, u64],
        variants: [packed = Width::Packed, single = Width::Single],
        bounds: BOUNDS,
        body: copy::<T, { VARIANT.lanes(T::TYPE) }>,
    }

    /// Sets every element of a view to one value.
    FILL = "fill": Family<FillArgs, Width> {
        types: [u8, u16, u32, u64],
        variants: [packed = Width::Packed, single = Width::Single],
        bounds: BOUNDS,
        body: fill::<T, { VARIANT.lanes(T::TYPE) }, { 8 / size_of::<T>() }>,
    }
}
