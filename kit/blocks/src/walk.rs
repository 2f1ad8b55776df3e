//! Visiting the elements of strided views in step: the machinery of every elementwise kernel.
//!
//! The innermost axis is cut into segments, and a few neighbouring threads share each. So a thread works out
//! its coordinates once, for several accesses.

use crate::divisor::Divisor;
use crate::element::{Element, Float, Type};
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::{Arch, Bounds, Global, Plain, thread};

/// The most threads in a block, and the accesses that a block makes for each operand. Larger blocks are 3% slower.
pub const THREADS: u32 = 256;
/// The bounds of a kernel that walks.
pub const BOUNDS: Bounds = Bounds::new(Arch::Sm80, THREADS, 1);
/// Accesses that a thread has in flight for each operand.
pub const SLOTS: usize = 4;
/// Axes besides the innermost.
pub const OUTER_AXES: usize = 7;

/// How much one access moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// As `Packed`, in one long row whose elements are adjacent, for a kernel with no time to work out addresses.
    Dense,
    /// 16 bytes. Rows are aligned, and their elements adjacent or all the same.
    Packed,
    /// One element, at any stride.
    Single,
}

impl Width {
    /// Elements in one access.
    pub const fn lanes(self, element: Type) -> usize {
        match self {
            Self::Dense | Self::Packed => element.lanes(),
            Self::Single => 1,
        }
    }
}

/// One operand. Strides count elements, innermost first.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Strided {
    /// Null if the operand is absent.
    pub base: Global<u8>,
    /// The stride along a row.
    pub inner: usize,
    /// The strides of the other axes.
    pub outer: [usize; OUTER_AXES],
    /// Whether results are added to an output's contents.
    pub accumulate: bool,
}

/// `I` inputs and `O` outputs of one shape, and how threads divide it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Walk<const I: usize, const O: usize> {
    /// What is read.
    pub inputs: [Strided; I],
    /// What is written.
    pub outputs: [Strided; O],
    /// The sizes of the outer axes, innermost first.
    pub sizes: [Divisor; OUTER_AXES],
    /// Segments in a row.
    pub segments: Divisor,
    /// Segments in all.
    pub items: usize,
    /// Elements in a row.
    pub row_len: usize,
    /// The index of the first element, where this walk is the tail of another.
    pub first_index: usize,
    /// Outer axes in use.
    pub outer_rank: u32,
    /// The log2 of the threads that share a segment.
    pub threads_log2: u32,
    /// Accesses that each of them makes, at most [`SLOTS`].
    pub slots: u32,
}

impl<const I: usize, const O: usize> Walk<I, O> {
    /// This thread's elements, `V` to an access.
    pub fn share<const V: usize>(&self) -> Share<V, I, O> {
        let item = (thread::block_idx_x() as usize * thread::block_dim_x() as usize
            + thread::thread_idx_x() as usize)
            >> self.threads_log2;
        let lane = thread::thread_idx_x() & ((1 << self.threads_log2) - 1);
        let step = (V as u32) << self.threads_log2;
        let segment_len = self.slots * step;

        let (mut row, mut segment) = (0, item);
        let (mut input_rows, mut output_rows) = ([0; I], [0; O]);
        if self.outer_rank > 0 {
            (row, segment) = self.segments.div_rem(item);
            (input_rows, output_rows) = self.row_offsets(row);
        }
        let column = segment * segment_len as usize + (lane * V as u32) as usize;
        let left = if item < self.items { self.row_len.saturating_sub(column) } else { 0 };
        Share {
            inputs: from_fn(|i| Cursor::new(&self.inputs[i], input_rows[i])),
            outputs: from_fn(|o| Cursor::new(&self.outputs[o], output_rows[o])),
            column,
            index: self.first_index + row * self.row_len + column,
            step,
            reach: left.min(segment_len as usize) as u32,
        }
    }

    /// Whether a walk in packs suits [`Width::Dense`].
    pub fn is_dense(&self) -> bool {
        let whole_block = self.slots as usize == SLOTS && self.slots << self.threads_log2 == THREADS;
        whole_block
            && self.outer_rank == 0
            && self.first_index == 0
            && self.inputs.iter().all(|input| input.inner == 1)
    }

    /// [`share`](Self::share), at constant distances, for [`Width::Dense`].
    pub fn dense_share<const V: usize>(&self) -> Share<V, I, O> {
        let (step, segment_len) = ((V as u32) * THREADS / SLOTS as u32, V * THREADS as usize);
        let (first, own) = (thread::block_idx_x() as usize * segment_len, thread::thread_idx_x() * V as u32);
        let (column, cursor) =
            (first + own as usize, |operand| Cursor { inner: 1, ..Cursor::new(operand, 0) });
        Share {
            inputs: self.inputs.each_ref().each(cursor),
            outputs: self.outputs.each_ref().each(cursor),
            column,
            index: column,
            step,
            reach: ((self.row_len - first).min(segment_len) as u32).saturating_sub(own),
        }
    }

    /// Where `row` starts in each input and output.
    fn row_offsets(&self, row: usize) -> ([usize; I], [usize; O]) {
        let advance = |(inputs, outputs): ([usize; I], [usize; O]), axis: usize, coordinate: usize| {
            (
                from_fn(|i| inputs[i] + coordinate * self.inputs[i].outer[axis]),
                from_fn(|o| outputs[o] + coordinate * self.outputs[o].outer[axis]),
            )
        };
        let (mut offsets, mut rest) = (([0; I], [0; O]), row);
        if self.outer_rank == 1 {
            return advance(offsets, 0, row);
        }
        // Leaving early would keep the loop rolled, and copy the arguments to local memory.
        for axis in 0..OUTER_AXES {
            if (axis as u32) < self.outer_rank {
                let coordinate;
                (rest, coordinate) = self.sizes[axis].div_rem(rest);
                offsets = advance(offsets, axis, coordinate);
            }
        }
        offsets
    }
}

/// Where one operand has a thread's row.
#[derive(Clone, Copy)]
struct Cursor {
    base: Global<u8>,
    row_offset: usize,
    inner: usize,
    accumulate: bool,
}

impl Cursor {
    fn new(&Strided { base, inner, accumulate, .. }: &Strided, row_offset: usize) -> Self {
        Self { base, row_offset, inner, accumulate }
    }
}

/// One thread's part of a [`Walk`]: up to [`SLOTS`] packs of `V` elements.
pub struct Share<const V: usize, const I: usize, const O: usize> {
    inputs: [Cursor; I],
    outputs: [Cursor; O],
    column: usize,
    index: usize,
    step: u32,
    /// The slots that start less than this far along the row hold elements.
    reach: u32,
}

impl<const V: usize, const I: usize, const O: usize> Share<V, I, O> {
    /// With no walk: this thread's part of dense operands of `len` elements, where a block of `threads` starts at `first`.
    pub fn of_flat(
        inputs: [Global<u8>; I],
        outputs: [Global<u8>; O],
        len: usize,
        first: usize,
        threads: u32,
    ) -> Self {
        let (cursor, own) = (
            |base| Cursor { base, row_offset: 0, inner: 1, accumulate: false },
            thread::thread_idx_x() * V as u32,
        );
        let (column, step) = (first + own as usize, threads * V as u32);
        let reach = len.saturating_sub(column).min(SLOTS * step as usize) as u32;
        Self {
            inputs: inputs.each(cursor),
            outputs: outputs.each(cursor),
            column,
            index: column,
            step,
            reach,
        }
    }

    fn holds(&self, slot: usize) -> bool {
        slot as u32 * self.step < self.reach
    }

    /// Where an operand has a slot, unless it is broadcast along a row of packs.
    fn at<T: Plain>(&self, cursor: &Cursor, slot: usize) -> Global<T> {
        let inner = if V > 1 { 1 } else { cursor.inner };
        let first = cursor.base.cast::<T>().offset(cursor.row_offset + self.column * inner).settled();
        first.offset((slot as u32 * self.step) as usize * inner)
    }

    /// Runs `visit` on each slot that holds elements.
    pub fn for_each(&self, mut visit: impl FnMut(usize)) {
        for slot in 0..SLOTS {
            // Leaving at the first empty one lets each slot reuse what those before it worked out.
            if !self.holds(slot) {
                return;
            }
            visit(slot);
        }
    }

    /// The row-major index of a slot's first element, if the walk kept the axes in order.
    pub fn index(&self, slot: usize) -> usize {
        self.index + slot * self.step as usize
    }

    /// All slots of an input at once, so that the loads overlap.
    pub fn load<T: Element>(&self, input: usize) -> [[T; V]; SLOTS] {
        // Across a branch the compiler keeps each element of a pack in a register of its own, and waits for the
        // load in order to unpack it. Whole words stay as they are.
        if const { size_of::<[T; V]>() == 16 } {
            self.load_as::<T, [u32; 4]>(input)
        } else if const { size_of::<[T; V]>() == 8 } {
            self.load_as::<T, [u32; 2]>(input)
        } else if const { size_of::<[T; V]>() == 4 } {
            self.load_as::<T, u32>(input)
        } else {
            self.load_as::<T, [T; V]>(input)
        }
    }

    fn load_as<T: Element, Bits: Plain>(&self, input: usize) -> [[T; V]; SLOTS] {
        let cursor = &self.inputs[input];
        let slots: [Bits; SLOTS] = if V > 1 && cursor.inner == 0 {
            [[cursor.base.cast::<T>().offset(cursor.row_offset).load_if(self.holds(0), T::ZEROED); V].cast();
                SLOTS]
        } else {
            from_fn(|slot| self.at::<T>(cursor, slot).cast().load_if(self.holds(slot), Bits::ZEROED))
        };
        slots.each(Plain::cast)
    }

    /// Writes a slot of an output, if that is present.
    pub fn store_bits<T: Element>(&self, output: usize, slot: usize, pack: [T; V]) {
        let cursor = &self.outputs[output];
        self.at::<T>(cursor, slot).cast().store_if(!cursor.base.is_null(), pack);
    }

    /// Rounds `values` into a slot of an output, if that is present, or adds them to it.
    pub fn store<T: Float>(&self, output: usize, slot: usize, mut values: [T::Real; V]) {
        let cursor = &self.outputs[output];
        if cursor.accumulate {
            let old = T::widen::<V>(self.at::<T>(cursor, slot).cast().load());
            values = from_fn(|i| old[i] + values[i]);
        }
        self.store_bits(output, slot, T::round(values));
    }
}
