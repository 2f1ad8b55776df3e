//! Cross-entropy from logits. One kernel gives the loss, the gradient or both, from one read of each row.

use crate::element::Float;
use crate::ids::Ids;
use crate::real::{Real, Scalar};
use crate::row::{Budget, GradientRows, Rows, Share, Team, Teams};
use crate::row_kernels;
use core::array::from_fn;
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Arch, Bounds, Global, Plain, Shared, thread};

/// Threads in the one block of [`COUNT`].
pub const COUNT_THREADS: u32 = 1024;
/// Its shared memory.
pub const COUNT_SHARED_BYTES: u32 = WARP_SIZE * size_of::<u64>() as u32;

/// The class of each row.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Targets {
    /// The classes.
    pub ids: Ids,
    /// The id that marks a row as left out.
    pub ignored: i64,
    /// Whether there is such an id.
    pub ignores: bool,
}

impl Targets {
    fn counts(&self, id: i64) -> bool {
        !self.ignores | (id != self.ignored)
    }
}

/// The arguments of [`CROSS_ENTROPY`]. Vectors hold the type that the kernel computes in.
#[repr(C)]
pub struct Args {
    /// The rows.
    pub teams: Teams,
    /// The input.
    pub logits: Rows,
    /// What each row should predict.
    pub targets: Targets,
    /// Receives each row's loss, unless it is null.
    pub losses: Global<u8>,
    /// The input's gradient, which may be absent.
    pub dlogits: GradientRows,
    /// The gradient of each row's loss, or null for ones.
    pub dloss: Global<u8>,
    /// Elements from one of those to the next.
    pub dloss_stride: usize,
    /// What the gradient is multiplied by.
    pub scale: Scalar,
    /// How many rows a mean is over, which divides losses and gradients. Null for 1.
    pub count: Global<u64>,
}

fn cross_entropy<S: Share>(args: &Args) {
    let team = Team::<S>::new(&args.teams);
    let (row, zero, one) = (team.row(), S::Real::ZERO, S::Real::ONE);
    // A row past the last stands in for the first, and stores nothing.
    let index = if row.exists() { row.index() } else { 0 };
    let id = args.targets.ids.read(index);
    let dloss = args.dloss.cast().offset(index * args.dloss_stride);
    let dloss = dloss.load_constant_if(!args.dloss.is_null(), one);
    let count = args.count.load_constant_if(!args.count.is_null(), 1);
    let x = row.load(args.logits);

    let target = if args.targets.counts(id) { args.targets.ids.check(id, row.is_leader()) } else { None };
    // One thread deals with the target's column, so that the passes over the row need not look for it.
    let column = target.unwrap_or(0);
    let owns = row.exists() & row.owns(column);
    let (logit, dlogit) = (row.element(args.logits, column), row.element(args.dlogits.rows, column));
    let logit = logit.load_if(owns, Plain::ZEROED);
    let old = dlogit.load_if(owns & args.dlogits.accumulate, Plain::ZEROED);

    let max = row.max(x);
    let weights = row.hold((x - max).map(Real::exp_fast));
    let total = row.sum(weights);

    let [logit, old] = S::Element::widen([logit, old]);
    let share = S::Real::of(count as f64).recip();
    let loss = if target.is_some() { total.log() - (logit - max) } else { zero };
    args.losses.cast().offset(index).store_if(owns & !args.losses.is_null(), loss * share);
    if !args.dlogits.rows.is_present() {
        return;
    }
    if target.is_none() {
        return row.store(args.dlogits, zero);
    }
    let (scale, per_weight) = (dloss * args.scale.get() * share, total.recip());
    row.store(args.dlogits, weights * (scale * per_weight));
    let miss = (logit - max).exp_fast() * per_weight - one;
    dlogit.store_if(owns, S::Element::round([miss.fma(scale, old)])[0]);
}

/// The arguments of [`COUNT`].
#[repr(C)]
pub struct CountArgs {
    /// The targets.
    pub targets: Targets,
    /// How many there are.
    pub len: usize,
    /// Receives how many are not ignored.
    pub count: Global<u64>,
}

fn count(args: &CountArgs) {
    const LOADS_IN_FLIGHT: usize = 8;
    let warp_sum =
        |own: u64| (0..WARP_SIZE.ilog2()).fold(own, |sum, step| sum + warp::shuffle_xor(sum, 1 << step));
    let (thread, mut own) = (thread::thread_idx_x(), 0);
    let mut first = thread as usize;
    while first < args.len {
        let index = |slot: usize| first + slot * COUNT_THREADS as usize;
        let ids: [i64; LOADS_IN_FLIGHT] =
            args.targets.ids.read_all(from_fn(|slot| index(slot).min(args.len - 1)));
        for (slot, &id) in ids.iter().enumerate() {
            own += u64::from((index(slot) < args.len) & args.targets.counts(id));
        }
        first = index(LOADS_IN_FLIGHT);
    }
    let (sums, sum) = (Shared::<u64>::base(), warp_sum(own));
    if warp::lane_id() == 0 {
        sums.offset(thread / WARP_SIZE).store(sum);
    }
    thread::sync_threads();
    args.count.store_if(thread == 0, warp_sum(sums.offset(warp::lane_id()).load()));
}

row_kernels! {
    /// `loss = log(sum(exp(x))) - x[target]`, and `dx = (softmax(x) - one_hot(target)) * dloss`.
    CROSS_ENTROPY = "cross_entropy": cross_entropy(Args) within Budget::ONE_ROW;

    /// Counts the targets that are not ignored.
    COUNT = "count_targets": Family<CountArgs, ()> {
        types: [u64],
        variants: [block = ()],
        bounds: Bounds { arch: Arch::Sm80, threads: COUNT_THREADS, blocks_per_sm: 1 },
        body: count,
    }
}
