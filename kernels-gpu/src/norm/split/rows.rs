//! The passes over a tensor whose channels are rows. A team takes one part of one.

use super::Split;
use crate::norm::{Backward, BackwardArgs, ForwardArgs, Norm, standardised_again};
use warpsmith_blocks::real::Real;
use warpsmith_blocks::row::{Budget, GradientRows, Part, Parts, Row, RowsMut, Share, Team};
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

fn forward<S: Share>(Args { pass, split, cut }: &Args<ForwardArgs>) {
    let (team, part) = Team::<S>::of_part_in_reverse(&pass.teams, cut);
    let row = team.row();
    let (x, channel) = (row.load(pass.x.skip::<S::Element>(part.first)), Channel::of(split, row));
    let [scale, shift, factor] = split.merged::<S::Real, _>(channel.group);
    let (weight, bias) = (split.weight::<S::Element>(channel.index), split.bias::<S::Element>(channel.index));
    let y = RowsMut(pass.y.0.skip::<S::Element>(part.first));
    pass.norm.of_part::<S>(part).store_affine(row, y, x.fma(scale, -shift).fma(factor * weight, bias));
}

fn sums<S: Share>(Args { pass, split, cut }: &Args<BackwardArgs>) {
    let (team, part) = Team::<S>::of_part(&pass.teams, cut);
    let (row, BackwardArgs { norm, x, dy, .. }) = (team.row(), pass.of_part::<S>(part));
    let (x, dy, channel) = (row.load(x), row.load(dy), Channel::of(split, row));
    let [mean, rstd] = norm.saved(channel.group);
    let gradient = row.hold(dy * norm.weight.or(S::Real::ONE));
    let sums = row.dot_and_sum(gradient, standardised_again(x, mean, rstd), || ());
    split.store_partials([channel.sample, part.index, channel.index], sums, row.is_leader());
}

fn backward_by_channel<S: Share>(Args { pass, split, cut }: &Args<BackwardArgs>) {
    let (team, part) = Team::<S>::of_part_in_reverse(&pass.teams, cut);
    let (row, BackwardArgs { norm, x, dy, dx, .. }) = (team.row(), pass.of_part::<S>(part));
    let (x, dy, channel) = (row.load(x), row.load(dy), Channel::of(split, row));
    let ([mean, rstd], means) = (norm.saved(channel.group), split.merged(channel.group));
    let gradient = dy * split.weight::<S::Element>(channel.index);
    row.store(dx, Norm::less_means((standardised_again(x, mean, rstd), rstd), gradient, means));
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
    /// `dx`, where it goes by column, and partial sums of its gradient and the bias's.
    BACKWARD_BY_COLUMN = "split_norm_backward": backward_by_column(Args<BackwardArgs>) in warps within Budget::COLUMN_SUMS,
}
