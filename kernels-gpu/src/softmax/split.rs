//! Softmaxes of rows that nothing on the chip can hold. A team takes one part of a row, and reads it twice:
//!
//! | launch | forward | backward |
//! |---|---|---|
//! | sums each part | its largest value, and its weights beside that | `dy * y`, or `dy` |
//! | merges the parts of each row | the same, of the row | likewise |
//! | goes over the elements | `y` | `dx` |

use super::{BackwardArgs, ForwardArgs, log_softmax_gradient, softmax_gradient};
use warpsmith_blocks::activation::{softmax_weight, weight_unit};
use warpsmith_blocks::element::Element;
use warpsmith_blocks::kernel::Listed;
use warpsmith_blocks::real::{Real, select};
use warpsmith_blocks::row::{
    Budget, GradientRows, Mapping, Part, Parts, Residence, Row, Rows, RowsMut, Share, ShareOf, Team, Teams,
};
use warpsmith_blocks::{kernels, row_kernels};
use warpsmith_simt::Global;
use warpsmith_simt::compact::Each;

/// This module's kernels.
pub static FAMILIES: &[&dyn Listed] = &[&SUMS, &FORWARD, &BACKWARD_SUMS, &BACKWARD, &MERGE];

/// That of [`MERGE`].
pub const MERGING: Mapping = Mapping::new(false, Residence::Streamed, Budget::TWO_ROWS);

/// What passes from launch to launch, in the type that the kernels compute in. Pairs give the largest values, which
/// a backward pass lacks, and the sums.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sums {
    /// `[rows, parts]`.
    pub of_parts: [Rows; 2],
    /// `[rows]`.
    pub of_rows: [Global<u8>; 2],
}

/// The arguments of a launch over the elements.
#[repr(C)]
pub struct Args<Pass> {
    /// Those of the forward or backward pass.
    pub pass: Pass,
    /// How rows are cut.
    pub parts: Parts,
    /// Their sums.
    pub sums: Sums,
    /// Whether it is a log-softmax.
    pub is_log: bool,
}

/// The arguments of [`MERGE`].
#[repr(C)]
pub struct MergeArgs {
    /// Rows of an element for each part.
    pub teams: Teams,
    /// The sums.
    pub sums: Sums,
}

impl Sums {
    fn store_part<S: Share>(&self, which: usize, (row, part): (Row<S>, Part), value: S::Real) {
        let Rows { base, stride } = self.of_parts[which];
        base.cast().offset(row.index() * stride + part.index).store_if(row.is_leader(), value);
    }
}

fn sums<S: Share>(Args { pass, parts, sums, .. }: &Args<ForwardArgs>) {
    let (team, part) = Team::<S>::of_part(&pass.teams, parts);
    let row = team.row();
    let x = row.load(pass.x.skip::<S::Element>(part.first));
    let largest = row.max(x);
    // A part of only -inf adds nothing to its row.
    let shift = select(largest == -S::Real::INFINITY, S::Real::ZERO, largest);
    let sum = row.sum((x - shift).map(softmax_weight::<S::Element>));
    sums.store_part(0, (row, part), largest);
    sums.store_part(1, (row, part), sum);
}

fn merge<S: Share<Element = <S as Share>::Real>>(MergeArgs { teams, sums }: &MergeArgs) {
    let team = Team::<S>::new(teams);
    let row = team.row();
    let (largest, own) = (row.load_optional(sums.of_parts[0]), row.load(sums.of_parts[1]));
    let of_row = row.max(largest);
    row.store_scalar(sums.of_rows[0].cast(), of_row);
    row.store_scalar(sums.of_rows[1].cast(), row.dot(own, (largest - of_row).map(Real::exp_fast)));
}

fn forward<S: Share>(Args { pass, parts, sums, is_log }: &Args<ForwardArgs>) {
    let (team, part) = Team::<S>::of_part_in_reverse(&pass.teams, parts);
    let (row, [x, y]) = (team.row(), [pass.x, pass.y.0].each(|rows| rows.skip::<S::Element>(part.first)));
    let (x, [largest, sum]) = (row.load(x), sums.of_rows.each(|vector| row.load_scalar(vector.cast())));
    match is_log {
        true => row.store(RowsMut(y), x - largest - (sum * weight_unit::<S::Element>()).log()),
        false => row.store(RowsMut(y), (x - largest).map(softmax_weight::<S::Element>) * sum.recip()),
    }
}

fn backward_sums<S: Share>(Args { pass, parts, sums, is_log }: &Args<BackwardArgs>) {
    let (team, part) = Team::<S>::of_part(&pass.teams, parts);
    let (row, [y, dy]) = (team.row(), [pass.y, pass.dy].each(|rows| rows.skip::<S::Element>(part.first)));
    let sum = if *is_log { row.sum(row.load(dy)) } else { row.dot(row.load(dy), row.load(y)) };
    sums.store_part(1, (row, part), sum);
}

fn backward<S: Share>(Args { pass, parts, sums, is_log }: &Args<BackwardArgs>) {
    let (team, part) = Team::<S>::of_part_in_reverse(&pass.teams, parts);
    let [y, dy, dx] = [pass.y, pass.dy, pass.dx.rows].each(|rows| rows.skip::<S::Element>(part.first));
    let (row, dx) = (team.row(), GradientRows { rows: dx, ..pass.dx });
    let (y, dy, sum) = (row.load(y), row.load(dy), row.load_scalar(sums.of_rows[1].cast()));
    match is_log {
        true => row.store(dx, log_softmax_gradient(y, dy, sum)),
        false => row.store(dx, softmax_gradient(y, dy, sum, pass.scale.get())),
    }
}

row_kernels! {
    /// Each part's largest value, and the sum of its weights.
    SUMS = "split_softmax_sums": sums(Args<ForwardArgs>) in block within Budget::ONE_ROW.without_prefetch(),
    /// `y`.
    FORWARD = "split_softmax": forward(Args<ForwardArgs>) in block within Budget::ONE_ROW,
    /// Each part's sum.
    BACKWARD_SUMS = "split_softmax_backward_sums": backward_sums(Args<BackwardArgs>) in block within Budget::TWO_LONG_ROWS,
    /// `dx`.
    BACKWARD = "split_softmax_backward": backward(Args<BackwardArgs>) in block within Budget::TWO_LONG_ROWS,
}

kernels! {
    /// From the sums of the parts to those of their rows.
    MERGE = "split_softmax_merge": Family<MergeArgs, ()> {
        types: [f32, f64],
        variants: [rows = ()],
        bounds: MERGING.bounds(),
        body: merge::<ShareOf<T, { T::TYPE.lanes() }, 0, false, false, false>>,
    }
}
