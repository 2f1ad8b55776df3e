//! Softmax and log-softmax.

pub mod masked;
pub mod split;

use warpsmith_blocks::activation::{softmax_weight, weight_unit};
use warpsmith_blocks::real::{Real, Scalar};
use warpsmith_blocks::row::{Budget, Expression, Fragment, GradientRows, Rows, RowsMut, Share, Team, Teams};
use warpsmith_blocks::row_kernels;

/// The arguments of a forward pass.
#[repr(C)]
pub struct ForwardArgs {
    /// The rows.
    pub teams: Teams,
    /// The input.
    pub x: Rows,
    /// The output.
    pub y: RowsMut,
}

fn softmax<S: Share>(args: &ForwardArgs) {
    let team = Team::<S>::new(&args.teams);
    let row = team.row();
    let x = row.load(args.x);
    let weights = row.hold((x - row.max(x)).map(softmax_weight::<S::Element>));
    row.store(args.y, weights * row.sum(weights).recip());
}

fn log_softmax<S: Share>(args: &ForwardArgs) {
    let team = Team::<S>::new(&args.teams);
    let row = team.row();
    let x = row.load(args.x);
    // Subtracted on its own, a large maximum does not swallow the logarithm.
    let x = row.hold(x - row.max(x));
    row.store(args.y, x - row.sum(x.map(Real::exp_fast)).log());
}

/// The arguments of a backward pass.
#[repr(C)]
pub struct BackwardArgs {
    /// The rows.
    pub teams: Teams,
    /// The forward pass's output.
    pub y: Rows,
    /// Its gradient.
    pub dy: Rows,
    /// The input's gradient.
    pub dx: GradientRows,
    /// What the input was multiplied by before a softmax. Log-softmax has no scale.
    pub scale: Scalar,
}

fn softmax_backward<S: Share>(args: &BackwardArgs) {
    let team = Team::<S>::new(&args.teams);
    let row = team.row();
    let (y, dy) = (row.load(args.y), row.load(args.dy));
    row.store(args.dx, softmax_gradient(y, dy, row.dot(dy, y), args.scale.get()));
}

/// Given the row's sum of `dy * y`.
fn softmax_gradient<S: Share>(
    y: Fragment<S, impl Expression<S>>,
    dy: Fragment<S, impl Expression<S>>,
    sum: S::Real,
    scale: S::Real,
) -> impl Expression<S> {
    (dy - sum) * y * scale
}

fn log_softmax_backward<S: Share>(args: &BackwardArgs) {
    let team = Team::<S>::new(&args.teams);
    let row = team.row();
    let (y, dy) = (row.load(args.y), row.load(args.dy));
    row.store(args.dx, log_softmax_gradient(y, dy, row.sum(dy)));
}

/// Given the row's sum of `dy`.
fn log_softmax_gradient<S: Share>(
    y: Fragment<S, impl Expression<S>>,
    dy: Fragment<S, impl Expression<S>>,
    sum: S::Real,
) -> impl Expression<S> {
    y.map(softmax_weight::<S::Element>).fma(-sum * weight_unit::<S::Element>(), dy)
}

row_kernels! {
    #![list(FAMILIES)]

    /// `y = exp(x) / sum(exp(x))`.
    FORWARD = "softmax": softmax(ForwardArgs) in all_sizes within Budget::ONE_ROW,
    /// `y = x - log(sum(exp(x)))`.
    LOG_FORWARD = "log_softmax": log_softmax(ForwardArgs) in all_sizes within Budget::ONE_ROW,
    /// `dx = y * (dy - sum(dy * y))`.
    BACKWARD = "softmax_backward": softmax_backward(BackwardArgs) within Budget::TWO_ROWS,
    /// `dx = dy - exp(y) * sum(dy)`.
    LOG_BACKWARD = "log_softmax_backward": log_softmax_backward(BackwardArgs) within Budget::TWO_ROWS,
}
