//! GroupNorm. A row is one sample's group, and the weight and bias change from channel to channel along it.

use super::{BackwardArgs, ForwardArgs, standardised_again};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::real::Real;
use warpsmith_blocks::row::{Budget, Expression, Fragment, Parameter, Row, Share, Team};
use warpsmith_blocks::row_kernels;
use warpsmith_simt::compact::Each;

/// A norm's arguments, and how its rows divide into channels.
#[repr(C)]
pub struct Args<Norm> {
    /// The rows and their operands.
    pub rows: Norm,
    /// Groups in a sample.
    pub groups: Divisor,
    /// Channels in a group.
    pub channels: Divisor,
    /// Elements in a channel: whole packs, if rows are packed.
    pub channel_len: Divisor,
}

impl<Norm> Args<Norm> {
    /// Each column's element of `parameter`, or `absent`.
    fn by_channel<S: Share>(
        &self,
        row: Row<S>,
        parameter: Parameter,
        absent: S::Real,
    ) -> Fragment<S, impl Expression<S>> {
        let parameter =
            parameter.skip::<S::Element>(self.groups.div_rem(row.index()).1 * self.channels.get());
        row.by_pack(move |column, inside| {
            let channel = match S::HELD || S::CACHED {
                true => self.channel_len.div_rem_short(column as u32).0 as usize,
                false => self.channel_len.div_rem(column).0,
            };
            parameter.get::<S::Element>(channel, inside, absent)
        })
    }
}

fn group_norm<S: Share>(args: &Args<ForwardArgs>) {
    let ForwardArgs { teams, norm, x, y } = &args.rows;
    let team = Team::<S>::new(teams);
    let row = team.row();
    let standard = norm.standardise(row, row.load(*x));
    let (weight, bias) =
        (args.by_channel(row, norm.weight, S::Real::ONE), args.by_channel(row, norm.bias, S::Real::ZERO));
    // A spread row has no registers to spare.
    let row = if S::PACKED { row.loading_first() } else { row };
    row.store(*y, standard.fma(weight, bias));
}

fn group_norm_backward<S: Share>(args: &Args<BackwardArgs>) {
    let BackwardArgs { teams, norm, x, dy, dx, partials } = &args.rows;
    let team = Team::<S>::new(teams);
    let row = team.row();
    let (x, dy) = (row.load(*x), row.load(*dy));
    let weight = row.hold(args.by_channel(row, norm.weight, S::Real::ONE));
    let (mean, rstd) = (row.load_scalar(norm.mean.cast()), row.load_scalar(norm.rstd.cast()));
    let standard = row.hold(standardised_again(x, mean, rstd));
    let sums = if S::PACKED && S::HELD {
        // Each piece of a sample's channels is a row of partial sums.
        let ((sample, group), channels) = (args.groups.div_rem(row.index()), args.channels.get());
        let first =
            (sample * teams.pieces(args.channel_len.get() / S::LANES) * args.groups.get() + group) * channels;
        let starts = partials.each(|sums| sums.base.cast().offset(first).settled());
        let write = |channel: u32, piece: u32, sums: [S::Real; 2], wanted: bool| {
            let at = piece as usize * (args.groups.get() * channels) + channel as usize;
            (0..2).for_each(|i| starts[i].offset(at).store_if(wanted & partials[i].is_present(), sums[i]));
        };
        let write = partials.iter().any(|sums| sums.is_present()).then_some(write);
        row.dot_and_sum_by_segment((dy, weight), standard, args.channel_len, write)
    } else {
        row.dot_and_sum(dy * weight, standard, || ())
    };
    row.store(*dx, norm.input_gradient(row, (standard, rstd), (dy * weight, sums)));
}

row_kernels! {
    #![list(FAMILIES)]

    /// `y = (x - mean) * rstd * weight[channel] + bias[channel]`.
    FORWARD = "group_norm": group_norm(Args<ForwardArgs>) within Budget::ONE_ROW,
    /// The gradient of `x` and, where its mapping sums segments, partial sums of the others.
    BACKWARD = "group_norm_backward": group_norm_backward(Args<BackwardArgs>) in registers within Budget::TWO_LONG_ROWS,
}
