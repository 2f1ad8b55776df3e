//! The kernels' arguments, and a lane's accesses to its two rows of an operand.

use super::{Cut, Half, Order, Partials, Problem, Statistics};
use warpsmith_blocks::chunk::Chunk;
use warpsmith_blocks::tile::e4m3;
use warpsmith_blocks::tile::strip::{self, Packed, Strip};
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::integer::permute;
use warpsmith_simt::{Global, Plain};

/// The arguments of the forward pass.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Forward {
    pub problem: Problem,
    pub order: Order,
    /// In a planned kernel, it takes the place of `order`.
    pub cut: Cut,
    pub q: Heads,
    pub k: Heads,
    pub v: Heads,
    pub y: Heads,
    /// An f32 for each query, if it is wanted.
    pub lse: Heads,
    pub partials: Partials,
    /// Those of the planned portable kernel.
    pub stages: u32,
    /// Where that keeps its task: in the last bytes of its shared memory.
    pub task_room: u32,
    /// What values of FP8 are multiplied by, once they are widened.
    pub value_scale: f32,
}

impl Forward {
    /// Gives weighted `sums` the scale of dropout.
    pub(super) fn scale_kept(&self, sums: &mut [f32]) {
        sums.iter_mut().for_each(|sum| *sum *= self.problem.dropout.scale);
    }

    /// Makes weighted `sums` of values of `E` what those of 16 bits would be.
    pub(super) fn settle<E>(&self, sums: &mut [f32]) {
        if size_of::<E>() == 1 {
            e4m3::settle(sums, self.value_scale);
        }
    }

    /// Stores the log-sum-exp, if it is wanted.
    pub(super) fn store_lse(&self, rows: &Rows, lse: [f32; 2]) {
        for (row, &value) in lse.iter().enumerate() {
            let is_mine = self.lse.is_present() && rows.exist[row] && strip::first_column() == 0;
            self.lse.row(rows.at(row)).store_if(is_mine, value);
        }
    }
}

/// The arguments of both backward passes.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Backward {
    pub problem: Problem,
    pub order: Order,
    /// In a planned kernel, it takes the place of `order`.
    pub cut: Cut,
    pub q: Heads,
    pub k: Heads,
    pub v: Heads,
    pub y: Heads,
    pub dy: Heads,
    pub lse: Heads,
    pub statistics: Statistics,
    pub dq: Target,
    pub dk: Target,
    pub dv: Target,
}

/// A lane's two rows of a strip.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub batch: u32,
    pub heads: [u32; 2],
    pub positions: [u32; 2],
    /// Whether the tensor has the row.
    pub exist: [bool; 2],
    /// Whether it takes part. The result for any other row is 0, whatever its inputs hold.
    pub live: [bool; 2],
}

impl Rows {
    /// Of a strip from position `top` on, in a tensor of so many `positions`.
    pub fn new(batch: u32, head: u32, top: u32, positions: u32, is_live: impl Fn(u32) -> bool) -> Self {
        let rows = strip::rows(top);
        let (exist, live) = (rows.each(|row| row < positions), rows.each(is_live));
        Self { batch, heads: [head; 2], positions: rows, exist, live }
    }

    /// `[batch, head, position]` of row 0 or 1.
    pub fn at(&self, row: usize) -> [u32; 3] {
        [self.batch, self.heads[row], self.positions[row]]
    }
}

/// A `[batch, head, position, width]` tensor whose rows are contiguous and start at multiples of 16 bytes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Heads {
    /// Null if the operand is absent.
    pub start: Global<u8>,
    /// Elements between neighbours along the first three axes.
    pub strides: [usize; 3],
}

warpsmith_simt::host_only! {
    impl Heads {
        /// An operand that is absent.
        pub const ABSENT: Self = Self { start: Global::NULL, strides: [0; 3] };
    }
}

impl Heads {
    pub(super) fn is_present(&self) -> bool {
        !self.start.is_null()
    }

    pub(super) fn row<T: Plain>(&self, at: [u32; 3]) -> Global<T> {
        (0..3).fold(self.start.cast(), |row, axis| row.offset(at[axis] as usize * self.strides[axis]))
    }

    /// The first `16 S` columns of the `rows` that are `wanted`, and zeros for the others.
    pub(super) fn load<T: Half, const P: usize, const S: usize>(
        &self,
        rows: &Rows,
        wanted: [bool; 2],
        width: u32,
    ) -> Packed<P> {
        let (chunk, mut packed) = (self.chunks::<T>(rows, wanted, width), Packed::<P>::ZEROED);
        let loaded: [[_; 4]; P] = from_fn(|patch| {
            from_fn(|i| match (4 * patch + i < S.next_multiple_of(2), chunk(4 * patch + i)) {
                (true, (at, exists)) => at.load_if(exists, [0; 4]),
                (false, _) => [0; 4],
            })
        });
        for index in 0..S.next_multiple_of(2) {
            let words = strip::transpose_in_row(loaded.as_flattened()[index]);
            (0..4).for_each(|matrix| packed.as_flattened_mut()[word(index, matrix)] = words[matrix]);
        }
        packed
    }

    /// One [`slice`](strip::slice) of the `rows` that are live, for a head that is too wide to hold.
    pub(super) fn slice<T: Half>(&self, rows: &Rows, index: usize, width: u32) -> [u32; 4] {
        let starts =
            [0, 1].each(|row| self.row::<T>(rows.at(row)).offset(strip::first_column() as usize).settled());
        from_fn(|word| {
            let (row, column) = (word % 2, 16 * index + word / 2 * 8);
            starts[row].offset(column).cast().load_if(rows.live[row] && (column as u32) < width, 0)
        })
    }

    /// The same, with its columns in the order of keys of [`e4m3`].
    pub(super) fn slice_for_fp8<T: Half>(&self, rows: &Rows, index: usize, width: u32) -> [u32; 4] {
        let fours = [0, 1].each(|row| {
            let first = self.row::<T>(rows.at(row)).offset(2 * strip::first_column() as usize).settled();
            first.offset(16 * index).cast().load_if(rows.live[row] && 16 * (index as u32) < width, [0u32; 2])
        });
        from_fn(|word| {
            permute(fours[word % 2][0], fours[word % 2][1], if word < 2 { 0x5410 } else { 0x7632 })
        })
    }

    pub(super) fn store<T: Half, const P: usize, const S: usize>(
        &self,
        rows: &Rows,
        width: u32,
        values: &Strip<P>,
    ) {
        let (chunk, packed) = (self.chunks::<T>(rows, rows.exist, width), strip::pack::<T, P>(values));
        for index in 0..S.next_multiple_of(2) {
            let ((at, exists), words) =
                (chunk(index), from_fn(|matrix| packed.as_flattened()[word(index, matrix)]));
            at.store_if(exists, strip::transpose_in_row(words));
        }
    }

    /// For each 32 columns of each of the two rows: the address of this lane's chunk, and whether to access it.
    fn chunks<T: Half>(
        &self,
        rows: &Rows,
        wanted: [bool; 2],
        width: u32,
    ) -> impl Fn(usize) -> (Global<Chunk>, bool) {
        let first = 4 * strip::first_column();
        let starts = [0, 1].each(|row| self.row::<T>(rows.at(row)).offset(first as usize).settled());
        move |index| {
            let (row, column) = (index % 2, index as u32 / 2 * 32);
            (starts[row].offset(column as usize).cast(), wanted[row] && first + column < width)
        }
    }
}

/// Where a packed strip has the word of one `matrix` of the chunk with this `index`.
fn word(index: usize, matrix: usize) -> usize {
    index / 2 * 8 + 2 * matrix + index % 2
}

/// Where a gradient goes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Target {
    /// Absent if the gradient is not wanted.
    pub heads: Heads,
    /// Whether it is added to the contents.
    pub accumulate: bool,
}

impl Target {
    /// Turns `sums` into what is to be stored.
    pub(super) fn complete<T: Half, const P: usize, const S: usize>(
        &self,
        sums: &mut Strip<P>,
        scales: [f32; 2],
        rows: &Rows,
        width: u32,
    ) {
        strip::trim::<P, S>(sums);
        strip::update(sums, |sum, row, _| if rows.live[row] { sum * scales[row] } else { 0.0 });
        if self.accumulate {
            let old = strip::unpack::<T, P>(&self.heads.load::<T, P, S>(rows, rows.exist, width));
            *sums = from_fn(|patch| from_fn(|i| old[patch][i] + sums[patch][i]));
        }
    }
}
