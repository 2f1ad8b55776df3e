//! Reductions of `[outer, len, inner]` over its middle axis.
//!
//! A launch cuts that axis into parts and writes `[outer, parts, inner]`, which the next launch reduces in
//! turn, until one part is left. So no thread adds a long chain, and the order of a sum is fixed.

mod norm;
mod partial;
mod results;
pub mod short;

pub use partial::Kind;
pub use results::Results;

use partial::{Partial, Running};
use warpsmith_blocks::chunk::{self, Chunk};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::element::{Element, Float, Type};
use warpsmith_blocks::kernels;
use warpsmith_blocks::real::Real;
use warpsmith_simt::compact::{Each, from_fn, repeat};
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Arch, Bounds, Global, Plain, thread};

/// Threads in a block.
pub const THREADS: u32 = 256;
const BOUNDS: Bounds = Bounds::new(Arch::Sm80, THREADS, 4);

/// What a thread reads at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// An aligned pack.
    Packed,
    /// A pack of columns at any alignment. The last of a row may be partial.
    Ragged,
    /// One column.
    Single,
}

impl Access {
    /// Elements in one.
    pub const fn lanes(self, element: Type) -> usize {
        if matches!(self, Self::Single) { 1 } else { element.lanes() }
    }

    /// How many a thread has in flight.
    pub const fn slots(self, element: Type) -> usize {
        match self {
            Self::Packed | Self::Ragged => 4,
            Self::Single if element.size() == size_of::<f64>() => 8,
            Self::Single => 16,
        }
    }
}

/// How threads divide the work. An item is a row, or the columns of one access.
///
/// A team takes one part of a tile of neighbouring items. Its threads lie across the tile, and then down the axis.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Teams {
    /// Items in all.
    pub items: usize,
    /// Items for each outer index.
    pub inner_items: Divisor,
    /// Tiles in all.
    pub tiles: Divisor,
    /// Parts of the axis.
    pub parts: usize,
    /// Accesses in a part.
    pub part_len: usize,
    /// The log2 of the items in a tile, which are at most a warp.
    pub across_log2: u32,
    /// The log2 of the threads that share an item.
    pub down_log2: u32,
}

/// The arguments of a reduction. Strides count elements.
#[repr(C)]
pub struct Args {
    /// The division of the work.
    pub teams: Teams,
    /// The input, whose innermost axis has adjacent elements.
    pub x: Global<u8>,
    /// The stride of its outer axis.
    pub outer_stride: usize,
    /// The stride of the reduced axis.
    pub stride: usize,
    /// The size of the reduced axis.
    pub len: usize,
    /// The size of the innermost axis.
    pub inner: usize,
    /// Where the results go.
    pub results: Results,
    /// The index of each element of `x`, if an earlier launch chose them, and otherwise null.
    pub chosen: Global<u64>,
}

/// One thread's place in the work.
struct Worker<'a> {
    args: &'a Args,
    kind: Kind,
    outer: usize,
    inner_item: usize,
    part: usize,
    /// Its rank among the threads that share its item.
    member: u32,
    members: u32,
    /// Threads past the end of the work only keep the others company at barriers.
    exists: bool,
}

impl<'a> Worker<'a> {
    fn new(args: &'a Args, kind: Kind) -> Self {
        let Teams { items, inner_items, tiles, parts, across_log2, down_log2, .. } = args.teams;
        let id = thread::block_idx_x() as usize * THREADS as usize + thread::thread_idx_x() as usize;
        let (part, tile) = tiles.div_rem(id >> (across_log2 + down_log2));
        let item = (tile << across_log2) + (id & ((1 << across_log2) - 1));
        let ((outer, inner_item), members) = (inner_items.div_rem(item), 1 << down_log2);
        let member = (thread::thread_idx_x() >> across_log2) & (members - 1);
        Self { args, kind, outer, inner_item, part, member, members, exists: item < items && part < parts }
    }

    fn start<T: Plain>(&self) -> Global<T> {
        self.args.x.cast::<T>().offset(self.outer * self.args.outer_stride)
    }

    /// Shows `visit` this thread's packs in ascending order, each with its place in the part. The whole axis
    /// has `packs` of them, `stride` elements apart from `start` on. `load` reads one if it is wanted.
    fn read<T: Plain, X: Copy, const SLOTS: usize>(
        &self,
        (start, stride, packs): (Global<T>, usize, usize),
        load: impl Fn(u32, Global<T>, bool) -> X,
        mut visit: impl FnMut(u32, X),
    ) {
        let first = self.part * self.args.teams.part_len;
        let end =
            if self.exists { packs.saturating_sub(first).min(self.args.teams.part_len) as u32 } else { 0 };
        let place = |next: u32, slot: usize| next + slot as u32 * self.members;
        let load = |next: u32| -> [X; SLOTS] {
            let mut at = start.offset((first + next as usize) * stride);
            from_fn(|slot| {
                let pack = load(place(next, slot), at, place(next, slot) < end);
                at = at.offset(self.members as usize * stride);
                pack
            })
        };
        // With the loop's end between the loads and their uses, ptxas cannot wait for one before issuing the next.
        let (mut next, mut loaded) = (self.member, load(self.member));
        while next < end {
            for (slot, &pack) in loaded.iter().enumerate() {
                if place(next, slot) < end {
                    visit(place(next, slot), pack);
                }
            }
            next = place(next, SLOTS);
            loaded = load(next);
        }
    }

    /// Shows `visit` this thread's packs of a row, each with its position, which counts from the `origin` that is returned.
    ///
    /// The packs are the aligned ones that hold the row. What the first and the last have of other rows becomes `neutral`.
    fn read_row<T: Float, const V: usize, const SLOTS: usize>(
        &self,
        neutral: T::Real,
        mut visit: impl FnMut(u32, [T::Real; V]),
    ) -> isize {
        let (args, (chunks, shift)) = (self.args, chunk::locate(self.start::<T>().cast()));
        let before = shift as usize / size_of::<T>();
        let origin = (self.part * args.teams.part_len * V) as isize - before as isize;
        let [start, end] = [0, args.len].each(|column| (column as isize - origin).clamp(0, 1 << 24) as i32);
        let inside = |place: u32| [start, end].each(|position| position - (place * V as u32) as i32);
        let load = |place, at: Global<T>, wanted| {
            let [start, end] = inside(place).each(|lane| lane * size_of::<T>() as i32);
            at.cast::<Chunk>().load_part_if(wanted, start..end)
        };
        let packs = if args.len == 0 { 0 } else { (before + args.len).div_ceil(V) };
        self.read::<T, Chunk, SLOTS>((chunks.cast(), V, packs), load, |place, pack| {
            let (mut values, [start, end]) = (T::widen::<V>(pack.cast()), inside(place));
            if (start > 0) | (end < V as i32) {
                core::hint::cold_path();
                values = from_fn(
                    |lane| if (start..end).contains(&(lane as i32)) { values[lane] } else { neutral },
                );
            }
            visit(place * V as u32, values);
        });
        origin
    }

    /// The results of the team, which its first member gets.
    fn merge<R: Real, const V: usize>(&self, own: [Partial<R>; V]) -> [Partial<R>; V] {
        let across = 1 << self.args.teams.across_log2;
        self.kind.merge_team(own, across, across * self.members)
    }

    /// Writes the team's results from `column` on, if there is one. Their positions count from `origin`.
    fn finish<T: Float, const V: usize>(&self, totals: [Partial<T::Real>; V], origin: isize, column: usize) {
        let args = self.args;
        if !self.exists || self.member > 0 || column >= args.inner {
            return;
        }
        let dense = |len: usize, index: usize| (self.outer * len + index) * args.inner + column;
        let index = |lane: usize| match (origin + totals[lane].position as isize).max(0) as usize {
            index if args.chosen.is_null() => index as u64,
            index => args.chosen.offset(dense(args.len, index) + lane).load(),
        };
        let values = totals.each(|total| total.value);
        args.results.store(self.kind, dense(args.teams.parts, self.part), values, || from_fn(index));
    }
}

fn rows<T: Float, const V: usize, const SLOTS: usize>(args: &Args, kind: Kind) {
    let worker = Worker::new(args, kind);
    if kind == Kind::Norm {
        return norm::of_row::<T, V, SLOTS>(&worker);
    }
    let mut running = Running::new(kind, args.results.sign);
    let origin =
        worker.read_row::<T, V, SLOTS>(running.neutral(), |position, pack| running.add(position, pack));
    worker.finish::<T, 1>(worker.merge([running.finish()]), origin, 0);
}

fn columns<T: Float, const V: usize, const SLOTS: usize>(args: &Args, (kind, access): (Kind, Access)) {
    let worker = Worker::new(args, kind);
    let (column, mut totals) = (worker.inner_item * V, [kind.identity(); V]);
    let axis = (worker.start::<T>().offset(column), args.stride, args.len);
    let mut add = |position, pack: [T; V]| {
        let values = T::widen(pack).each(|value| kind.signed(value, args.results.sign));
        totals = from_fn(|lane| kind.append(totals[lane], Partial { value: values[lane], position }));
    };
    if access == Access::Ragged {
        let bytes = ((args.inner - column).min(V) * size_of::<T>()) as i32;
        let load = |_, at: Global<T>, wanted| {
            let at = chunk::locate(at.cast());
            (chunk::load_both(at, 0..if wanted { bytes } else { 0 }), at.1)
        };
        worker.read::<T, _, SLOTS>(axis, load, |place, (both, shift)| {
            add(place, chunk::cut(both, shift).cast())
        });
    } else {
        let load = |_, at: Global<T>, wanted| if wanted { at.cast().load() } else { Plain::ZEROED };
        worker.read::<T, _, SLOTS>(axis, load, add);
    }
    let (totals, origin) = (worker.merge(totals), (worker.part * args.teams.part_len) as isize);
    match access {
        Access::Ragged => repeat(V, |lane| worker.finish::<T, 1>([totals[lane]], origin, column + lane)),
        _ => worker.finish::<T, V>(totals, origin, column),
    }
}

kernels! {
    #![list(FAMILIES)]

    /// Reduces an axis whose elements are adjacent.
    ROWS = "reduce_rows": Family<Args, Kind> {
        types: [f16, bf16, f32, f64],
        variants: [sum = Kind::Sum, norm = Kind::Norm, max = Kind::Max, argmax = Kind::Argmax],
        bounds: BOUNDS,
        body: |args| rows::<T, { T::TYPE.lanes() }, { Access::Packed.slots(T::TYPE) }>(args, VARIANT),
    }

    /// The same, for many short rows. A variant says whether they are whole packs.
    SHORT_ROWS = "reduce_short_rows": Family<short::Args, (Kind, bool)> {
        types: [f16, bf16, f32, f64],
        variants: [
            sum_packed = (Kind::Sum, true),
            sum_single = (Kind::Sum, false),
            max_packed = (Kind::Max, true),
            max_single = (Kind::Max, false),
            argmax_packed = (Kind::Argmax, true),
            argmax_single = (Kind::Argmax, false),
        ],
        bounds: Bounds::new(Arch::Sm80, WARP_SIZE, 16),
        body: |args| short::reduce::<T, { T::TYPE.lanes() }, { VARIANT.1 }>(args, VARIANT.0),
    }

    /// Reduces an axis that has others inside it.
    COLUMNS = "reduce_columns": Family<Args, (Kind, Access)> {
        types: [f16, bf16, f32, f64],
        variants: [
            sum_packed = (Kind::Sum, Access::Packed),
            sum_ragged = (Kind::Sum, Access::Ragged),
            sum_single = (Kind::Sum, Access::Single),
            max_packed = (Kind::Max, Access::Packed),
            max_ragged = (Kind::Max, Access::Ragged),
            max_single = (Kind::Max, Access::Single),
            argmax_packed = (Kind::Argmax, Access::Packed),
            argmax_ragged = (Kind::Argmax, Access::Ragged),
            argmax_single = (Kind::Argmax, Access::Single),
        ],
        bounds: Bounds { blocks_per_sm: if matches!(VARIANT.1, Access::Ragged) { 3 } else { 4 }, ..BOUNDS },
        body: |args| columns::<T, { VARIANT.1.lanes(T::TYPE) }, { VARIANT.1.slots(T::TYPE) }>(args, VARIANT),
    }
}
