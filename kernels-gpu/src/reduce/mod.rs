//! Reductions of `[outer, len, inner]` over its middle axis.
//!
//! A launch cuts that axis into parts and writes `[outer, parts, inner]`, which the next launch reduces in
//! turn, until one part is left. So no thread adds a long chain, and the order of a sum is fixed.

mod norm;
mod partial;

pub use partial::Kind;

use partial::Partial;
use warpsmith_blocks::chunk::{self, Chunk};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::element::{Element, Float, Type};
use warpsmith_blocks::kernels;
use warpsmith_blocks::output::{Output, store_pack};
use warpsmith_blocks::real::Real;
use warpsmith_blocks::walk::Width;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::{Arch, Bounds, Global, Plain, thread};

/// Threads in a block.
pub const THREADS: u32 = 256;
const BOUNDS: Bounds = Bounds::new(Arch::Sm80, THREADS, 4);

/// Accesses that a thread has in flight.
pub const fn slots(width: Width, element: Type) -> usize {
    match width {
        Width::Dense | Width::Packed => 4,
        Width::Single if element.size() == size_of::<f64>() => 8,
        Width::Single => 16,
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
    /// What the inputs of a maximum are multiplied by.
    pub sign: f64,
    /// What the results are divided by.
    pub divisor: f64,
    /// Dense results. Its base is null if they are not wanted.
    pub values: Output,
    /// Where argmax writes its dense indices.
    pub indices: Global<u8>,
    /// Whether those have 64 bits rather than 32.
    pub wide_indices: bool,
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

    fn partial<R: Real>(&self, value: R, position: u32) -> Partial<R> {
        let value = match self.kind {
            Kind::Sum | Kind::Norm => value,
            Kind::Max | Kind::Argmax => value * R::of(self.args.sign),
        };
        Partial { value, position }
    }

    /// Shows `visit` this thread's packs in ascending order, each with its place in the part. The whole axis
    /// has `packs` of them, `stride` elements apart from `start` on. `load` reads one if it is wanted.
    fn read<T: Plain, X: Plain, const SLOTS: usize>(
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

    /// Folds this thread's packs of a row, each with its position, which counts from the `origin` that is returned.
    ///
    /// The packs are the aligned ones that hold the row. What the first and the last have of other rows becomes `neutral`.
    fn fold_row<T: Float, const V: usize, const SLOTS: usize, Total: Copy>(
        &self,
        (mut total, neutral): (Total, T::Real),
        fold: impl Fn(Total, u32, [T::Real; V]) -> Total,
    ) -> (Total, isize) {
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
            total = fold(total, place * V as u32, values);
        });
        (total, origin)
    }

    /// The results of the team, which its first member gets.
    fn merge<R: Real, const V: usize>(&self, own: [Partial<R>; V]) -> [Partial<R>; V] {
        let across = 1 << self.args.teams.across_log2;
        self.kind.merge_team(own, across, across * self.members)
    }

    /// Writes the team's results. Their positions count from `origin`.
    fn finish<T: Float, const V: usize>(&self, totals: [Partial<T::Real>; V], origin: isize) {
        let args = self.args;
        if !self.exists || self.member > 0 {
            return;
        }
        let dense = |len: usize, index: usize| {
            ((self.outer * len + index) * args.teams.inner_items.get() + self.inner_item) * V
        };
        let at = dense(args.teams.parts, self.part);
        if !args.values.base.is_null() {
            args.values.store(at, totals.each(|total| total.value / T::Real::of(args.divisor)));
        }
        if self.kind == Kind::Argmax {
            let indices: [u64; V] =
                from_fn(|lane| match (origin + totals[lane].position as isize).max(0) as usize {
                    index if args.chosen.is_null() => index as u64,
                    index => args.chosen.offset(dense(args.len, index) + lane).load(),
                });
            match args.wide_indices {
                true => store_pack(args.indices.cast().offset(at), indices),
                false => store_pack(args.indices.cast().offset(at), indices.each(|index| index as u32)),
            }
        }
    }
}

fn rows<T: Float, const V: usize, const SLOTS: usize>(args: &Args, kind: Kind) {
    let worker = Worker::new(args, kind);
    if kind == Kind::Norm {
        return norm::of_row::<T, V, SLOTS>(&worker);
    }
    let (total, origin) = worker.fold_row::<T, V, SLOTS, _>(
        (kind.identity(), worker.partial(kind.identity().value, 0).value),
        |total, position, pack| {
            let element = |lane: usize| worker.partial(pack[lane], lane as u32);
            let best = (1..V).fold(element(0), |best, lane| kind.append(best, element(lane)));
            kind.append(total, Partial { position: best.position + position, ..best })
        },
    );
    worker.finish::<T, 1>(worker.merge([total]), origin);
}

fn columns<T: Float, const V: usize, const SLOTS: usize>(args: &Args, kind: Kind) {
    let worker = Worker::new(args, kind);
    let top = worker.start::<T>().offset(worker.inner_item * V);
    let mut totals = [kind.identity(); V];
    let load = |_, at: Global<T>, wanted| if wanted { at.cast().load() } else { Plain::ZEROED };
    worker.read::<T, [T; V], SLOTS>((top, args.stride, args.len), load, |place, pack| {
        let pack = T::widen(pack);
        totals = from_fn(|lane| kind.append(totals[lane], worker.partial(pack[lane], place)));
    });
    worker.finish::<T, V>(worker.merge(totals), (worker.part * args.teams.part_len) as isize);
}

kernels! {
    #![list(FAMILIES)]

    /// Reduces an axis whose elements are adjacent.
    ROWS = "reduce_rows": Family<Args, Kind> {
        types: [f16, bf16, f32, f64],
        variants: [sum = Kind::Sum, norm = Kind::Norm, max = Kind::Max, argmax = Kind::Argmax],
        bounds: BOUNDS,
        body: |args| rows::<T, { T::TYPE.lanes() }, { slots(Width::Packed, T::TYPE) }>(args, VARIANT),
    }

    /// Reduces an axis that has others inside it.
    COLUMNS = "reduce_columns": Family<Args, (Kind, Width)> {
        types: [f16, bf16, f32, f64],
        variants: [
            sum_packed = (Kind::Sum, Width::Packed),
            sum_single = (Kind::Sum, Width::Single),
            max_packed = (Kind::Max, Width::Packed),
            max_single = (Kind::Max, Width::Single),
            argmax_packed = (Kind::Argmax, Width::Packed),
            argmax_single = (Kind::Argmax, Width::Single),
        ],
        bounds: BOUNDS,
        body: |args| columns::<T, { VARIANT.1.lanes(T::TYPE) }, { slots(VARIANT.1, T::TYPE) }>(args, VARIANT.0),
    }
}
