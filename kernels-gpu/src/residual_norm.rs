//! A norm of `dropout(x) + residual`, in one pass.

use crate::dropout::Rule;
use crate::norm;
use crate::row::{Budget, GradientRows, Rows, RowsMut, Share, Team};
use crate::row_kernels;

/// The arguments of a forward pass.
#[repr(C)]
pub struct ForwardArgs {
    /// The norm, `x` and `y`.
    pub norm: norm::ForwardArgs,
    /// Applied to `x`.
    pub dropout: Rule,
    /// Added to that.
    pub residual: Rows,
    /// Receives the sum, and may be absent.
    pub sum: RowsMut,
}

fn residual_norm<S: Share>(args: &ForwardArgs) {
    let norm::ForwardArgs { teams, norm, x, y } = &args.norm;
    let team = Team::<S>::new(teams);
    let row = team.row();
    let (x, residual) = (row.load(*x), row.load(args.residual));
    let sum = row.hold(args.dropout.on_row(row, x) + residual);
    row.store_both((*y, norm.affine(norm.standardise(row, sum))), (args.sum, sum));
}

/// The arguments of a backward pass.
#[repr(C)]
pub struct BackwardArgs {
    /// The norm, whose input is the saved sum, and the gradient of `x`.
    pub norm: norm::BackwardArgs,
    /// The forward pass's dropout.
    pub dropout: Rule,
    /// The gradient that reaches the sum from its other uses, which may be absent.
    pub dsum: Rows,
    /// The residual's gradient, which may be absent.
    pub dresidual: GradientRows,
}

fn residual_norm_backward<S: Share>(args: &BackwardArgs) {
    let team = Team::<S>::new(&args.norm.teams);
    let mut pass = norm::Backward::new(&team, &args.norm);
    team.for_each_row(|row| {
        let gradient = row.hold(pass.step(row) + row.load_optional(args.dsum));
        row.store_both((args.dresidual, gradient), (args.norm.dx, args.dropout.on_row(row, gradient)));
    });
    pass.finish();
}

row_kernels! {
    /// `sum = dropout(x) + residual` and `y = norm(sum)`.
    FORWARD = "residual_norm": residual_norm(ForwardArgs) within Budget::FUSED,
    /// The gradients of `x` and the residual, and partial sums of those of the weight and the bias.
    BACKWARD = "residual_norm_backward": residual_norm_backward(BackwardArgs) within Budget::COLUMN_SUMS,
}
