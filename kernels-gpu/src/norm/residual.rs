//! A norm of `dropout(x) + residual`, in one pass.

use warpsmith_blocks::dropout::{OnRows, Rule};
use warpsmith_blocks::row::{Budget, GradientRows, Rows, RowsMut, Share, Team};
use warpsmith_blocks::row_kernels;

/// The arguments of a forward pass.
#[repr(C)]
pub struct ForwardArgs {
    /// The norm, `x` and `y`.
    pub norm: super::ForwardArgs,
    /// Applied to `x`.
    pub dropout: Rule,
    /// Added to that.
    pub residual: Rows,
    /// Receives the sum, and may be absent.
    pub sum: RowsMut,
}

fn residual_norm<S: Share>(args: &ForwardArgs) {
    forward::<S, false>(args);
}

fn residual_dropout_norm<S: Share>(args: &ForwardArgs) {
    forward::<S, true>(args);
}

fn forward<S: Share, const DROPS: bool>(args: &ForwardArgs) {
    args.norm.start::<S>();
    let super::ForwardArgs { teams, norm, x, y } = &args.norm;
    let team = Team::<S>::new(teams);
    let (row, dropout) = (team.row(), OnRows::<DROPS>::new(&args.dropout));
    let (x, residual) = (row.load(*x), row.load(args.residual));
    let sum = row.hold(dropout.mask(row).apply(x) + residual);
    if !S::HELD {
        // Each pass reads the inputs again, so only the last may overwrite them.
        return row.store_both((*y, norm.affine(norm.standardise(row, sum))), (args.sum, sum));
    }
    if args.sum.0.is_present() {
        row.store(args.sum, sum);
    }
    let standard = norm.standardise(row, sum);
    norm.store_affine(row, *y, standard);
}

/// The arguments of a backward pass.
#[repr(C)]
pub struct BackwardArgs {
    /// The norm, whose input is the saved sum, and the gradient of `x`.
    pub norm: super::BackwardArgs,
    /// The forward pass's dropout.
    pub dropout: Rule,
    /// The gradient that reaches the sum from its other uses, which may be absent.
    pub dsum: Rows,
    /// The residual's gradient, which may be absent.
    pub dresidual: GradientRows,
}

fn residual_norm_backward<S: Share>(args: &BackwardArgs) {
    backward::<S, false>(args);
}

fn residual_dropout_norm_backward<S: Share>(args: &BackwardArgs) {
    backward::<S, true>(args);
}

fn backward<S: Share, const DROPS: bool>(args: &BackwardArgs) {
    let team = Team::<S>::new(&args.norm.teams);
    let (dropout, mut pass) = (OnRows::<DROPS>::new(&args.dropout), super::Backward::new(&team, &args.norm));
    team.for_each_row(|row| {
        // With dropout there are two gradients to write, and five streams crowd the L2 cache.
        let outer = if DROPS { row.streaming() } else { row };
        // Any later, this load would queue behind those of the next row.
        let dsum = outer.load_optional(args.dsum);
        let mask = dropout.mask(row);
        let gradient = row.hold(pass.step(row) + dsum);
        outer.store_both((args.dresidual, gradient), (args.norm.dx, mask.apply(gradient)));
    });
    pass.finish();
}

row_kernels! {
    #![list(FAMILIES)]

    /// `sum = x + residual` and `y = norm(sum)`.
    FORWARD = "residual_norm": residual_norm(ForwardArgs) within Budget::FUSED,
    /// The gradients of `x` and the residual, and partial sums of those of the weight and the bias.
    BACKWARD = "residual_norm_backward": residual_norm_backward(BackwardArgs) or spread within Budget::COLUMN_SUMS,
    /// `sum = dropout(x) + residual` and `y = norm(sum)`.
    DROPOUT_FORWARD = "residual_dropout_norm": residual_dropout_norm(ForwardArgs) within Budget::SUM_OF_ROWS,
    /// Its backward pass.
    DROPOUT_BACKWARD = "residual_dropout_norm_backward": residual_dropout_norm_backward(BackwardArgs) or spread within Budget::COLUMN_SUMS,
}
