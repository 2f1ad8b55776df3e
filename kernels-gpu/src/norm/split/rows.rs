//! The passes over a tensor whose channels are rows. A team takes one part of one.

use super::{Split, activated, before_activation};
use crate::norm::{Backward, BackwardArgs, ForwardArgs, Norm, standardised_again};
use warpsmith_blocks::real::Real;
use warpsmith_blocks::row::{
    Budget, Expression, Fragment, GradientRows, Part, Parts, Row, Rows, RowsMut, Share, Team,
};
use warpsmith_blocks::row_kernels;
use warpsmith_simt::compact::Each;

/// The arguments of these kernels.
pub type Args<Pass> = super::Args<Pass, Parts>;

/// A row's place in the tensor.
struct Channel {
    sample: usize,
    index: usize,
    group: usize,
}

impl Channel {
    fn of<S: Share>(split: &Split, row: Row<S>) -> Self {
        // A row past the last stands in for the first, and stores nothing.
        let (sample, index) = split.channels.div_rem(if row.exists() { row.index() } else { 0 });
        Self { sample, index, group: split.group_of(sample, index) }
    }
}

impl Norm {
    fn of_part<S: Share>(&self, Part { first, .. }: Part) -> Self {
        Self {
            weight: self.weight.skip::<S::Element>(first),
            bias: self.bias.skip::<S::Element>(first),
            ..*self
        }
    }
}

impl BackwardArgs {
    fn of_part<S: Share>(&self, part: Part) -> Self {
        let [x, dy, dx] = [self.x, self.dy, self.dx.rows].each(|rows| rows.skip::<S::Element>(part.first));
        let partials = self.partials.each(|rows| rows.skip::<S::Real>(part.first));
        Self {
            norm: self.norm.of_part::<S>(part),
            x,
            dy,
            dx: GradientRows { rows: dx, ..self.dx },
            partials,
            ..*self
        }
    }
}

fn moments<S: Share>(Args { pass, split, cut }: &Args<ForwardArgs>) {
    let (team, part) = Team::<S>::of_part(&pass.teams, cut);
    let row = team.row();
    let x = row.load(pass.x.skip::<S::Element>(part.first));
    let mean = if pass.norm.centred { row.sum(x) / S::Real::of(row.width() as f64) } else { S::Real::ZERO };
    let (spread, channel) = (row.dot(x - mean, x - mean), Channel::of(split, row));
    split.store_partials([channel.sample, part.index, channel.index], [mean, spread], row.is_leader());
}

/// With the weight and the bias, if they go by channel.
fn normalised<S: Share>(row: Row<S>, x: Rows, split: &Split) -> Fragment<S, impl Expression<S> + use<S>> {
    let (x, channel) = (row.load(x), Channel::of(split, row));
    let [scale, shift, factor] = split.merged::<S::Real, _>(channel.group);
    let [weight, bias] = split.affine::<S::Element>(channel.index);
    x.fma(scale, -shift).fma(factor * weight, bias)
}

fn forward<S: Share>(Args { pass, split, cut }: &Args<ForwardArgs>) {
    let (team, part) = Team::<S>::of_part_in_reverse(&pass.teams, cut);
    let (row, y) = (team.row(), RowsMut(pass.y.0.skip::<S::Element>(part.first)));
    pass.norm.of_part::<S>(part).store_affine(
        row,
        y,
        normalised(row, pass.x.skip::<S::Element>(part.first), split),
    );
}

fn sums<S: Share>(args: &Args<BackwardArgs>) {
    sums_of::<S, false>(args);
}

fn sums_silu<S: Share>(args: &Args<BackwardArgs>) {
    sums_of::<S, true>(args);
}

fn sums_of<S: Share, const FUSED: bool>(Args { pass, split, cut }: &Args<BackwardArgs>) {
    let (team, part) = Team::<S>::of_part(&pass.teams, cut);
    let (row, pass) = (team.row(), pass.of_part::<S>(part));
    let ((dy, standard), channel) =
        (gradient_and_standard::<S, FUSED>(row, &pass, split), Channel::of(split, row));
    let sums = row.dot_and_sum(row.hold(dy * pass.norm.weight.or(S::Real::ONE)), standard, || ());
    split.store_partials([channel.sample, part.index, channel.index], sums, row.is_leader());
}

fn backward_by_channel<S: Share>(args: &Args<BackwardArgs>) {
    input_gradient::<S, false>(args);
}

fn backward_silu<S: Share>(args: &Args<BackwardArgs>) {
    input_gradient::<S, true>(args);
}

fn input_gradient<S: Share, const FUSED: bool>(Args { pass, split, cut }: &Args<BackwardArgs>) {
    let (team, part) = Team::<S>::of_part_in_reverse(&pass.teams, cut);
    let (row, pass) = (team.row(), pass.of_part::<S>(part));
    let ((dy, standard), channel) =
        (gradient_and_standard::<S, FUSED>(row, &pass, split), Channel::of(split, row));
    let ([_, rstd], means) = (pass.norm.saved(channel.group), split.merged(channel.group));
    row.store(
        pass.dx,
        Norm::less_means((standard, rstd), dy * split.weight::<S::Element>(channel.index), means),
    );
}

fn forward_silu<S: Share>(Args { pass, split, cut }: &Args<ForwardArgs>) {
    let (team, part) = Team::<S>::of_part_in_reverse(&pass.teams, cut);
    let (row, y) = (team.row(), RowsMut(pass.y.0.skip::<S::Element>(part.first)));
    row.store(
        y,
        normalised(row, pass.x.skip::<S::Element>(part.first), split).map(activated::<S::Element, true>),
    );
}

/// `dy` ahead of a SiLU, if the kernel is `FUSED` with one, and the standardised `x`.
fn gradient_and_standard<S: Share, const FUSED: bool>(
    row: Row<S>,
    BackwardArgs { norm, x, dy, .. }: &BackwardArgs,
    split: &Split,
) -> (Fragment<S, impl Expression<S> + use<S, FUSED>>, Fragment<S, impl Expression<S> + use<S, FUSED>>) {
    let (x, dy, channel) = (row.load(*x), row.load(*dy), Channel::of(split, row));
    let ([mean, rstd], affine) = (
        norm.saved(channel.group),
        if FUSED { split.affine::<S::Element>(channel.index) } else { [S::Real::ZERO; 2] },
    );
    let standard = standardised_again(x, mean, rstd);
    (dy.zip(standard, move |dy, standard| before_activation::<_, FUSED>(dy, standard, affine)), standard)
}

fn backward_by_column<S: Share>(Args { pass, split, cut }: &Args<BackwardArgs>) {
    let (team, part) = Team::<S>::of_part(&pass.teams, cut);
    let (args, has_dx) = (pass.of_part::<S>(part), pass.dx.rows.is_present());
    let mut pass = Backward::new(&team, &args);
    team.for_each_row(|row| {
        let means = split.merged_at(row.index()).each(|at| at.load_if(has_dx & row.exists(), S::Real::ZERO));
        pass.inputs.prefetch(row);
        let (standard, gradient) = pass.add(row);
        if has_dx {
            row.store(args.dx, Norm::less_means(standard, gradient, means));
        }
    });
    pass.finish();
}

row_kernels! {
    #![list(FAMILIES)]

    /// Each part's mean, and the sum of its squared distances from that.
    MOMENTS = "split_norm_moments": moments(Args<ForwardArgs>) in block within Budget::ONE_ROW.without_prefetch(),
    /// `y`.
    FORWARD = "split_norm": forward(Args<ForwardArgs>) in block within Budget::ONE_ROW,
    /// Each part's sums of `dy * standard` and of `dy`, times a weight that goes by column.
    SUMS = "split_norm_sums": sums(Args<BackwardArgs>) in block within Budget::TWO_LONG_ROWS,
    /// `dx`, where the weight goes by channel.
    BACKWARD_BY_CHANNEL = "split_group_norm_backward": backward_by_channel(Args<BackwardArgs>) in block
        within Budget::TWO_LONG_ROWS,
    /// A GroupNorm's `y` with SiLU.
    FORWARD_SILU = "split_group_norm_silu": forward_silu(Args<ForwardArgs>) in block within Budget::ONE_ROW,
    /// Its sums.
    SUMS_SILU = "split_group_norm_silu_sums": sums_silu(Args<BackwardArgs>) in block within Budget::TWO_LONG_ROWS,
    /// Its `dx`.
    BACKWARD_SILU = "split_group_norm_silu_backward": backward_silu(Args<BackwardArgs>) in block
        within Budget::TWO_LONG_ROWS,
    /// `dx`, where it goes by column, and partial sums of its gradient and the bias's.
    BACKWARD_BY_COLUMN = "split_norm_backward": backward_by_column(Args<BackwardArgs>) in warps within Budget::COLUMN_SUMS,
}
