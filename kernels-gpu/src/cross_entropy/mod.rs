//! Cross-entropy from logits. Each kernel gives the loss, the gradient or both, from one read of each row.

mod packs;
pub mod targets;
pub mod total;
pub mod wide;

use targets::{CountArgs, Targets};
use warpsmith_blocks::activation::{softmax_weight, weight_unit};
use warpsmith_blocks::element::{Element, Float};
use warpsmith_blocks::kernels;
use warpsmith_blocks::real::{Real, Scalar, select};
use warpsmith_blocks::row::{Budget, GradientRows, Mapping, Residence, Rows, Share, ShareOf, Team, Teams};
use warpsmith_simt::{Arch, Bounds, Global, Plain};

/// The operands. Vectors hold the type that the kernel computes in.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Problem {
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
    /// The probabilities that each row should give.
    pub smoothing: Smoothing,
}

/// How label smoothing divides a row's probability.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Smoothing {
    /// What every class has.
    pub floor: Scalar,
    /// What the target has besides.
    pub peak: Scalar,
    /// If not, a class at -inf adds nothing to the loss.
    pub is_applied: bool,
}

/// What a row has besides its logits, as it was loaded.
#[derive(Clone, Copy)]
struct Label<R> {
    row: usize,
    id: i64,
    dloss: R,
    count: u64,
}

/// The target's column. One thread deals with it, so that the passes over the row need not look for it.
struct Column<T> {
    is_own: bool,
    logit: T,
    dlogit: Global<T>,
    /// What the gradient is added to.
    old: T,
}

/// A row's largest logit, and the sum of `exp(logit - max)`.
#[derive(Clone, Copy)]
struct Softmax<R> {
    max: R,
    total: R,
}

impl Problem {
    fn label<R: Real>(&self, row: usize) -> Label<R> {
        let dloss = self.dloss.cast().offset(row * self.dloss_stride);
        Label {
            row,
            id: self.targets.ids.read(row),
            dloss: dloss.load_if(!self.dloss.is_null(), R::ONE),
            count: self.count.load_if(!self.count.is_null(), 1),
        }
    }

    /// Reads the column, which must come before any thread stores the gradient there.
    fn column<T: Float>(&self, row: usize, column: usize, is_own: bool) -> Column<T> {
        let at = |rows: Rows| rows.base.cast::<T>().offset(row * rows.stride + column);
        let (logit, dlogit) = (at(self.logits).load_if(is_own, Plain::ZEROED), at(self.dlogits.rows));
        Column { is_own, logit, dlogit, old: dlogit.load_if(is_own & self.dlogits.accumulate, Plain::ZEROED) }
    }

    /// Writes the row's loss, which is 0 if it does not count. `spread` is the sum of `floor * (max - logit)`.
    fn write_loss<T: Float>(
        &self,
        label: Label<T::Real>,
        column: &Column<T>,
        softmax: Option<Softmax<T::Real>>,
        spread: T::Real,
    ) {
        let [logit] = T::widen([column.logit]);
        let loss = |Softmax { max, total }: Softmax<T::Real>| {
            (max - logit).fma(self.smoothing.peak.get(), total.log()) + spread
        };
        let loss = softmax.map_or(T::Real::ZERO, loss);
        let at = self.losses.cast().offset(label.row);
        at.store_if(column.is_own & !self.losses.is_null(), loss * label.share());
    }

    /// What the row's `softmax - one_hot` is multiplied by.
    fn gradient_scale<R: Real>(&self, label: Label<R>) -> R {
        label.dloss * self.scale.get() * label.share()
    }
}

impl<R: Real> Label<R> {
    /// The row's share of a mean that the device counts.
    fn share(self) -> R {
        R::of(self.count as f64).recip()
    }
}

impl<T: Float> Column<T> {
    fn gradient(&self, Softmax { max, total }: Softmax<T::Real>, scale: T::Real, smoothing: &Smoothing) -> T {
        let [logit, old] = T::widen([self.logit, self.old]);
        let miss = (logit - max).exp_fast() * total.recip() - smoothing.peak.get() - smoothing.floor.get();
        T::round([miss.fma(scale, old)])[0]
    }

    /// Replaces what the pass over the row has stored here.
    fn write_gradient(&self, gradient: T) {
        self.dlogit.store_if(self.is_own, gradient);
    }
}

/// The arguments of [`NARROW`].
#[repr(C)]
pub struct Args {
    /// The rows.
    pub teams: Teams,
    /// The operands.
    pub problem: Problem,
}

fn narrow<S: Share>(Args { teams, problem }: &Args) {
    let team = Team::<S>::new(teams);
    let row = team.row();
    // A row past the last stands in for the first, and stores nothing.
    let label = problem.label(if row.exists() { row.index() } else { 0 });
    let x = row.load(problem.logits);
    let target = problem.targets.class(label.id, row.is_leader());
    let class = target.unwrap_or(0);
    let column = problem.column::<S::Element>(label.row, class, row.exists() & row.owns(class as u32));

    let (max, floor) = (row.max(x), problem.smoothing.floor.get::<S::Real>());
    let spread = if problem.smoothing.is_applied { row.sum((x - max) * -floor) } else { S::Real::ZERO };
    let weights = row.hold((x - max).map(softmax_weight::<S::Element>));
    let total = row.sum(weights);
    let softmax = Softmax { max, total: total * weight_unit::<S::Element>() };
    let write_loss = || problem.write_loss(label, &column, target.and(Some(softmax)), spread);
    if !problem.dlogits.rows.is_present() {
        return write_loss();
    }
    let (scale, counts) = (problem.gradient_scale(label), target.is_some());
    let (factor, lowest) = (scale * total.recip(), -floor * scale);
    let gradient = weights.map(|weight| weight.fma(factor, lowest));
    row.store(problem.dlogits, gradient.map(|value| select(counts, value, S::Real::ZERO)));
    // By now the row has left its registers, which the logarithm needs.
    write_loss();
    if counts {
        column.write_gradient(column.gradient(softmax, scale, &problem.smoothing));
    }
}

const fn mapping(packed: bool, residence: Residence) -> Mapping {
    Mapping::new(packed, residence, Budget::ONE_ROW)
}

kernels! {
    #![list(FAMILIES)]

    /// `loss = log(sum(exp(x))) - x[target]` and `dx = (softmax(x) - one_hot(target)) * dloss`, for rows that fit a
    /// block's registers.
    NARROW = "cross_entropy": Family<Args, Mapping> {
        types: [f16, bf16, f32, f64],
        variants: [
            packed = mapping(true, Residence::Block),
            ragged = mapping(false, Residence::Block),
        ],
        bounds: VARIANT.bounds(),
        body: narrow::<ShareOf<T, { T::TYPE.lanes() }, { VARIANT.held_slots(T::TYPE) }, { VARIANT.packed }, { VARIANT.is_ragged() }, false>>,
    }

    /// The same for wider rows, at any alignment. The second variant gives each to a cluster.
    WIDE = "cross_entropy": Family<wide::Args, Arch> {
        types: [f16, bf16, f32, f64],
        variants: [wide = Arch::Sm80, wide_cluster = Arch::Sm90],
        bounds: Bounds::new(VARIANT, wide::THREADS, wide::blocks_per_sm(T::TYPE)),
        body: wide::run::<T, { T::TYPE.lanes() }, { matches!(VARIANT, Arch::Sm90) }, true>,
    }

    /// Their loss alone, to the same bits.
    WIDE_LOSS = "cross_entropy_loss": Family<wide::Args, Arch> {
        types: [f16, bf16, f32, f64],
        variants: [wide = Arch::Sm80, wide_cluster = Arch::Sm90],
        bounds: Bounds::new(VARIANT, wide::THREADS, wide::blocks_per_sm(T::TYPE)),
        body: wide::run::<T, { T::TYPE.lanes() }, { matches!(VARIANT, Arch::Sm90) }, false>,
    }

    /// Counts the targets that are not ignored.
    COUNT = "count_targets": Family<CountArgs, ()> {
        types: [u64],
        variants: [block = ()],
        bounds: Bounds::new(Arch::Sm80, targets::COUNT_THREADS, 1),
        body: targets::count,
    }

    /// Adds up the losses, a part for each block.
    TOTAL = "total_loss": Family<total::Args, ()> {
        types: [f32, f64],
        variants: [parts = ()],
        bounds: Bounds::new(Arch::Sm80, total::THREADS, 1),
        body: total::sum::<T>,
    }
}
