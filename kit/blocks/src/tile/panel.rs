//! Whole rows of a 16-bit matrix in shared memory, and a [`strip`]'s products with them either way round.

use super::e4m3;
use super::patch::PATCH_COLUMNS;
use super::product::load_square;
use super::strip::{self, Packed, Slices, Strip};
use super::swizzle::{ROW_BYTES, Tile};
use core::marker::PhantomData;
use core::ops::Range;
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::mbarrier::Mbarrier;
use warpsmith_simt::mma::{self, Factor};
use warpsmith_simt::tma::TensorMap;
use warpsmith_simt::wgmma::{self, Descriptor};
use warpsmith_simt::{Global, Plain, Shared, async_copy};

/// The columns that one tensor-core instruction sums over, and how many such slices a patch has.
const SLICE: u32 = 16;
const SLICES: usize = (PATCH_COLUMNS / SLICE) as usize;

/// Some rows of `64 P` columns, as a [`Tile`] for each 64 columns. Products take only the first `16 S` of those.
///
/// It holds `E`, which is `T` or [`e4m3`]. One of e4m3 has an even `S`, and a tile for each 128 columns. It is filled by
/// [`gather`](Self::gather), and only a warp multiplies by it, with each slice's columns in the order that `e4m3` gives.
#[derive(Clone, Copy)]
pub struct Panel<T, const P: usize, const S: usize, E = T> {
    start: Shared<T>,
    rows: u32,
    holds: PhantomData<E>,
}

impl<T: Factor, const P: usize, const S: usize, E: Plain> Panel<T, P, S, E> {
    /// Whether it holds e4m3.
    pub(crate) const IS_FP8: bool = size_of::<E>() == 1;
    const TILES: usize = if Self::IS_FP8 { P.div_ceil(2) } else { P };

    /// The panel at `start`, which is aligned as a tile's.
    pub fn new(start: Shared<u8>, rows: u32) -> Self {
        Self { start: start.cast(), rows, holds: PhantomData }
    }

    /// `N` panels, one after another.
    pub fn several<const N: usize>(start: Shared<u8>, rows: u32) -> [Self; N] {
        from_fn(|i| Self::new(start.offset(i as u32 * Self::TILES as u32 * rows * ROW_BYTES), rows))
    }

    /// The memory that follows it.
    pub fn end<U: Plain>(self) -> Shared<U> {
        self.panel(Self::TILES).cast()
    }

    /// Starts filling it by TMA, from `[row, matrix, batch]` on, of a tensor whose tile has as many rows.
    pub fn load(self, tensor: &TensorMap, [row, matrix, batch]: [u32; 3], barrier: Mbarrier) {
        for panel in 0..P {
            tensor.load([panel as u32 * PATCH_COLUMNS, row, matrix, batch], self.panel(panel), barrier, None);
        }
    }

    /// Starts filling it by `cp.async`, from row `first` on, of a `matrix` of `[rows, columns]`. All the block's
    /// `threads` call it, each with its index. What lies outside the matrix becomes 0.
    pub fn copy(
        self,
        matrix: Global<T>,
        stride: usize,
        [rows, columns]: [u32; 2],
        first: i32,
        [thread, threads]: [u32; 2],
    ) {
        let first = first + (thread / 8) as i32;
        let mut next = matrix.offset((first as usize).wrapping_mul(stride));
        self.gather(columns, [thread, threads], |pass| {
            let row = next;
            next = next.offset((threads / 8) as usize * stride);
            (row, ((first + (pass * (threads / 8)) as i32) as u32) < rows)
        });
    }

    /// The same, from rows that lie anywhere. Eight threads share a row, so a thread has the row `thread / 8` of each
    /// pass over `threads / 8` rows. For each pass in turn, `row` says where that starts and whether it exists.
    pub fn gather(
        self,
        columns: u32,
        [thread, threads]: [u32; 2],
        mut row: impl FnMut(u32) -> (Global<T>, bool),
    ) {
        let (lane, columns) =
            ([thread / 8, thread % 8 * 8], if Self::IS_FP8 { columns / 2 } else { columns });
        for pass in 0..self.rows / (threads / 8) {
            let (start, exists) = row(pass);
            let from = start.offset(lane[1] as usize);
            for panel in 0..Self::TILES {
                let left = panel as u32 * PATCH_COLUMNS;
                let (to, from) =
                    (self.tile(panel).at(lane, [pass * (threads / 8), 0]), from.offset(left as usize));
                let exists = exists & (left + lane[1] < columns);
                async_copy::copy_or_zero_if::<[u32; 4]>(true, to, from.cast(), exists, 16);
            }
        }
    }

    /// The 16 rows from `top` on.
    pub fn strip(self, top: u32) -> Packed<P> {
        let slice = |index| if index < S { self.slice(top, index) } else { [0; 4] };
        from_fn(|panel| from_fn::<_, SLICES, _>(|i| slice(SLICES * panel + i)).cast())
    }

    /// One [`slice`](strip::slice) of that strip.
    pub fn slice(self, top: u32, index: usize) -> [u32; 4] {
        let (tile, k) = self.columns(index);
        load_square(tile.skip(top), [0, k], |n| [n % 2, n / 2])
    }

    /// `A B^T` for a panel `B` of 64 rows, given each slice of `A`. One warp computes it, for `M` strips that share
    /// the loads of `B`.
    pub fn dot<const M: usize>(self, a: impl Fn(usize) -> [[u32; 4]; M]) -> [Strip<1>; M] {
        let mut sums = [[[0.0; _]]; M];
        if Self::IS_FP8 {
            for pair in 0..S / 2 {
                let ((tile, k), a) = (self.columns(pair), [a(2 * pair), a(2 * pair + 1)]);
                for slice in 0..SLICES {
                    let b = e4m3::slices::<T, false>(load_slice(tile, slice as u32 * SLICE, k));
                    (0..2).for_each(|half| multiply_strips::<T, 1, M>(&mut sums, slice, a[half], b[half]));
                }
            }
            return sums;
        }
        for index in 0..S {
            let (tile, k) = self.columns(index);
            accumulate(&mut sums, 0..SLICES, a(index), tile, k);
        }
        sums
    }

    /// `sums += W B` for a panel `B` of 64 rows, likewise.
    pub fn weigh<const M: usize>(self, sums: &mut [Strip<P>; M], weights: &[Packed<1>; M]) {
        for index in 0..SLICES {
            let a = from_fn(|strip| strip::slice(&weights[strip], index));
            for pair in 0..if Self::IS_FP8 { S / 2 } else { 0 } {
                let tile = Tile::<T, true>::new(self.panel(pair / SLICES));
                let b = e4m3::slices::<T, true>(load_slice(
                    tile,
                    (pair % SLICES) as u32 * SLICE,
                    index as u32 * SLICE,
                ));
                (0..2).for_each(|half| multiply_strips::<T, P, M>(sums, 2 * pair + half, a, b[half]));
            }
            for panel in 0..if Self::IS_FP8 { 0 } else { P } {
                let (tile, slices) =
                    (Tile::<T, true>::new(self.panel(panel)), panel * SLICES..S.min((panel + 1) * SLICES));
                accumulate(sums, slices, a, tile, index as u32 * SLICE);
            }
        }
    }

    /// The slice of [`dot`](Self::dot) with this `index`, bit for bit.
    pub fn dot_slice(self, index: u32, a: &Packed<P>) -> Slices<1> {
        let squares: [_; S] = from_fn(|depth| {
            let (tile, k) = self.columns(depth);
            if Self::IS_FP8 && depth >= S / 2 { [0; 4] } else { load_slice(tile.skip(index * SLICE), 0, k) }
        });
        let lines = |depth: usize| match Self::IS_FP8 {
            true => e4m3::slices::<T, false>(squares[depth / 2])[depth % 2],
            false => squares[depth],
        };
        let mut sums = [[0.0; _]];
        (0..S).for_each(|depth| multiply_slice::<T>(&mut sums[0], strip::slice(a, depth), lines(depth)));
        sums
    }

    /// The `N` slices of [`weigh`](Self::weigh) from the `first` on, likewise. `first` is a multiple of `N`, which is 1, 2 or 4.
    pub fn weigh_slices<const N: usize>(self, first: u32, sums: &mut Slices<N>, weights: &Packed<1>) {
        let square = if Self::IS_FP8 { first / 2 } else { first };
        let tile = Tile::<T, true>::new(self.panel(square as usize / SLICES));
        let load = |index: usize, depth: usize| {
            load_slice(tile.skip((square % SLICES as u32 + index as u32) * SLICE), 0, depth as u32 * SLICE)
        };
        let lines: [[_; N]; SLICES] = from_fn(|depth| {
            if !Self::IS_FP8 {
                return from_fn(|index| load(index, depth));
            }
            let squares: [_; N] = from_fn(|index| if 2 * index < N { load(index, depth) } else { [0; 4] });
            from_fn(|index| {
                let square @ [_, _, c, d] = squares[index / 2];
                e4m3::slices::<T, true>(if N == 1 && first % 2 == 1 { [c, d, c, d] } else { square })
                    [index % 2]
            })
        });
        for (depth, lines) in lines.iter().enumerate() {
            (0..N).for_each(|index| {
                multiply_slice::<T>(&mut sums[index], strip::slice(weights, depth), lines[index])
            });
        }
    }

    /// The memory of the 16 rows from `top` on, in the first patch.
    pub fn rows_from<U: Plain>(self, top: u32) -> Shared<U> {
        self.start.offset(top * PATCH_COLUMNS).cast()
    }

    /// Starts `A B^T` for a panel of `64 N` rows, as one group of [`wgmma`]s.
    pub fn start_dot<const N: usize>(self, a: &Packed<P>) -> Strip<N> {
        Self::start_group(|sums, index| {
            wgmma::multiply_held::<T, false>(sums, strip::slice(a, index), self.descriptor(index), index > 0)
        })
    }

    /// As [`start_dot`](Self::start_dot), where `A` is the first 64 rows of another panel.
    pub fn start_dot_with<const N: usize>(self, a: Self) -> Strip<N> {
        Self::start_group(|sums, index| {
            wgmma::multiply::<T, false, false>(sums, a.descriptor(index), self.descriptor(index), index > 0)
        })
    }

    /// Starts `sums += W B` for a panel of `64 N` rows, as one group of [`wgmma`]s.
    pub fn start_weighing<const N: usize>(self, sums: &mut Strip<P>, weights: &Packed<N>) {
        let transposed = Descriptor::new(self.start, self.rows * ROW_BYTES);
        wgmma::begin();
        for index in 0..SLICES * N {
            let rows = transposed.offset(index as u32 * SLICE * ROW_BYTES);
            wgmma::multiply_held::<T, true>(
                strip::leading::<P, S>(sums),
                strip::slice(weights, index),
                rows,
                true,
            );
        }
        wgmma::commit();
    }

    fn start_group<const N: usize>(multiply: impl Fn(&mut [f32], usize)) -> Strip<N> {
        let mut sums = [[0.0; _]; N];
        wgmma::begin();
        (0..S).for_each(|index| multiply(sums.as_flattened_mut(), index));
        wgmma::commit();
        sums
    }

    fn panel(self, index: usize) -> Shared<T> {
        self.start.offset(index as u32 * self.rows * PATCH_COLUMNS)
    }

    fn tile(self, panel: usize) -> Tile<T, false> {
        Tile::new(self.panel(panel))
    }

    /// The tile that has the slice with this `index`, and where in it the slice starts.
    fn columns(self, index: usize) -> (Tile<T, false>, u32) {
        (self.tile(index / SLICES), (index % SLICES) as u32 * SLICE)
    }

    fn descriptor(self, index: usize) -> Descriptor {
        // The panels follow one another, so all are offsets from one descriptor.
        let (panel, k) = ((index / SLICES) as u32, (index % SLICES) as u32 * SLICE);
        self.tile(0).descriptor([panel * self.rows, k])
    }
}

/// Adds the product of each slice in `a` and the lines of `b`, from `k` on, to some `slices` of its strip.
fn accumulate<T: Factor, const TRANSPOSED: bool, const P: usize, const M: usize>(
    sums: &mut [Strip<P>; M],
    slices: Range<usize>,
    a: [[u32; 4]; M],
    b: Tile<T, TRANSPOSED>,
    k: u32,
) {
    for slice in slices {
        multiply_strips::<T, P, M>(sums, slice, a, load_slice(b, (slice % SLICES) as u32 * SLICE, k));
    }
}

fn multiply_strips<T: Factor, const P: usize, const M: usize>(
    sums: &mut [Strip<P>; M],
    slice: usize,
    a: [[u32; 4]; M],
    b: [u32; 4],
) {
    for strip in 0..M {
        multiply_slice::<T>(&mut sums[strip].as_flattened_mut().as_chunks_mut().0[slice], a[strip], b);
    }
}

/// 16 lines by 16 k, as two right factors.
fn load_slice<T: Factor, const TRANSPOSED: bool>(tile: Tile<T, TRANSPOSED>, line: u32, k: u32) -> [u32; 4] {
    load_square(tile, [line, k], |n| [n / 2, n % 2])
}

fn multiply_slice<T: Factor>(sums: &mut [f32; 8], a: [u32; 4], b: [u32; 4]) {
    let sums = sums.as_chunks_mut::<4>().0;
    mma::multiply::<T>(&mut sums[0], a, [b[0], b[1]]);
    mma::multiply::<T>(&mut sums[1], a, [b[2], b[3]]);
}
