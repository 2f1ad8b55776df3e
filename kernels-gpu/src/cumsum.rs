//! Running sums along the middle axis of a dense `[outer, len, inner]`.
//!
//! A team of lanes goes along one segment of one line. Where lines have several, a first launch leaves each segment's
//! total, and the running sums of those start the segments off.

use warpsmith_blocks::block::scan_lanes;
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::element::{Element, Float, names};
use warpsmith_blocks::kernels;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::{Arch, Bounds, Global, Plain, thread};

/// Threads in a block.
pub const THREADS: u32 = 128;
/// The packs that a lane has in each step.
pub const PACKS: usize = 2;

/// The kernel's arguments.
#[repr(C)]
pub struct Args {
    /// The input.
    pub x: Global<u8>,
    /// The output, which may be the same. If it is null, the launch writes `totals`.
    pub y: Global<u8>,
    /// One for each team, in the type of the sums, or null if a line has one segment.
    pub totals: Global<u8>,
    /// Elements in a line.
    pub len: usize,
    /// The lines side by side.
    pub inner: Divisor,
    /// The segments of a line.
    pub segments: Divisor,
    /// The steps in a segment.
    pub steps: usize,
    /// One for each segment of each line.
    pub teams: usize,
    /// The log2 of a team's lanes.
    pub lanes_log2: u32,
    /// Whether the lines consist of aligned packs.
    pub packed: bool,
}

/// An element that is summed.
trait Term: Element {
    type Sum: Plain;
    /// It changes no sum, not even -0.
    const NOTHING: Self::Sum;

    fn widen<const N: usize>(terms: [Self; N]) -> [Self::Sum; N];
    fn round<const N: usize>(sums: [Self::Sum; N]) -> [Self; N];
    fn add(a: Self::Sum, b: Self::Sum) -> Self::Sum;
}

macro_rules! terms {
    ($($type:ident: $sum:ty = $nothing:expr, $widen:expr, $round:expr, $add:expr;)*) => {$(
        impl Term for names::$type {
            type Sum = $sum;
            const NOTHING: $sum = $nothing;

            fn widen<const N: usize>(terms: [Self; N]) -> [$sum; N] {
                $widen(terms)
            }

            fn round<const N: usize>(sums: [$sum; N]) -> [Self; N] {
                $round(sums)
            }

            fn add(a: $sum, b: $sum) -> $sum {
                $add(a, b)
            }
        }
    )*};
}
terms! {
    f16: f32 = -0.0, Float::widen, Float::round, core::ops::Add::add;
    bf16: f32 = -0.0, Float::widen, Float::round, core::ops::Add::add;
    f32: f32 = -0.0, Float::widen, Float::round, core::ops::Add::add;
    f64: f64 = -0.0, Float::widen, Float::round, core::ops::Add::add;
    u32: u32 = 0, core::convert::identity, core::convert::identity, u32::wrapping_add;
    u64: u64 = 0, core::convert::identity, core::convert::identity, u64::wrapping_add;
}

fn cumsum<T: Term, const V: usize>(args: &Args) {
    let id = thread::block_idx_x() as usize * THREADS as usize + thread::thread_idx_x() as usize;
    let (team, lanes, stride) = (id >> args.lanes_log2, 1 << args.lanes_log2, args.inner.get());
    let (rest, inner) = args.inner.div_rem(team);
    let ((outer, segment), exists) = (args.segments.div_rem(rest), team < args.teams);
    // Teams past the last stay for the shuffles.
    let (line, len) = (outer * args.len * stride + inner, if exists { args.len } else { 0 });
    let at = |operand: Global<u8>, index: usize| operand.cast::<T>().offset(line + index * stride);
    let (totals, [nothing]) = (args.totals.cast::<T::Sum>(), T::round([T::NOTHING]));
    let mut so_far = totals
        .offset(team.wrapping_sub(stride))
        .load_if(exists && segment > 0 && !args.y.is_null(), T::NOTHING);

    for step in segment * args.steps..(segment + 1) * args.steps {
        let starts: [_; PACKS] = from_fn(|pack| ((step * PACKS + pack) * lanes + id % lanes) * V);
        let packs: [[T; V]; PACKS] = match args.packed {
            true => starts.each(|start| at(args.x, start).cast().load_if(start < len, [nothing; V])),
            false => {
                starts.each(|start| from_fn(|i| at(args.x, start + i).load_if(start + i < len, nothing)))
            }
        };
        for (&start, &pack) in starts.iter().zip(&packs) {
            let mut sums = T::widen(pack);
            (1..V).for_each(|i| sums[i] = T::add(sums[i - 1], sums[i]));
            let [before, all] = scan_lanes(lanes as u32, sums[V - 1], T::NOTHING, T::add);
            let results = T::round(sums.each(|sum| T::add(T::add(so_far, before), sum)));
            so_far = T::add(so_far, all);
            match (args.y.is_null(), args.packed) {
                (true, _) => {}
                (false, true) => at(args.y, start).cast().store_if(start < len, results),
                (false, false) => {
                    (0..V).for_each(|i| at(args.y, start + i).store_if(start + i < len, results[i]))
                }
            }
        }
    }
    totals.offset(team).store_if(args.y.is_null() && exists && id.is_multiple_of(lanes), so_far);
}

kernels! {
    #![list(FAMILIES)]

    /// Signed integers wrap as the unsigned ones do.
    CUMSUM = "cumsum": Family<Args, ()> {
        types: [f16, bf16, f32, f64, u32, u64],
        variants: [segments = ()],
        bounds: Bounds::new(Arch::Sm80, THREADS, 4),
        body: cumsum::<T, { T::TYPE.lanes() }>,
    }
}
