//! The greatest elements of each row: one launch gathers them, and a second puts each at its rank.

use super::row::{Indices, Row, Rows, counter, key};
use super::select::greatest;
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::element::Float;
use warpsmith_blocks::real::Real;
use warpsmith_simt::atomic::Ordering::Relaxed;
use warpsmith_simt::{Global, thread};

/// The arguments of both launches.
#[repr(C)]
pub struct Args {
    /// The input.
    pub x: Rows,
    /// How many each row gives.
    pub k: Divisor,
    /// How many all give.
    pub len: usize,
    /// Their keys and indices, in any order within a row.
    pub gathered: Global<[u64; 2]>,
    /// The results, which are dense.
    pub values: Global<u8>,
    /// Where they were.
    pub indices: Indices,
}

pub(super) fn gather<T: Float, const V: usize>(args: &Args) {
    let (index, k) = (thread::block_idx_x() as usize, args.k.get());
    let (row, mut own) = (Row::<T, V>::new(&args.x, index), -T::Real::INFINITY);
    row.for_each(|value, _| own = own.max(value));
    let kept = greatest(&row, k as u32, key::<T>(own), key::<T>);
    if thread::thread_idx_x() == 0 {
        counter(0).store(0);
    }
    thread::sync_threads();
    if key::<T>(own) >= kept.key {
        row.for_each(|value, place| {
            let key = key::<T>(value);
            if place < if key > kept.key { row.width } else { kept.end } && key >= kept.key {
                args.gathered
                    .offset(index * k + counter(0).fetch_add(1, Relaxed) as usize)
                    .store([key, place.into()]);
            }
        });
    }
}

pub(super) fn rank<T: Float>(args: &Args) {
    let id =
        thread::block_idx_x() as usize * thread::block_dim_x() as usize + thread::thread_idx_x() as usize;
    if id >= args.len {
        return;
    }
    let ((row, nth), [key, index]) = (args.k.div_rem(id), args.gathered.offset(id).load());
    let precedes = |other: usize| {
        let [other_key, other_index] = args.gathered.offset(id - nth + other).load();
        usize::from((other_key > key) | (other_key == key) & (other_index < index))
    };
    let place = id - nth + (0..args.k.get()).map(precedes).sum::<usize>();
    let value = args.x.start.cast::<T>().offset(row * args.x.stride + index as usize).load();
    args.values.cast().offset(place).store(value);
    args.indices.store(place, index as u32);
}
