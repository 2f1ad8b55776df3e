//! RMSNorm and LayerNorm, which differ only in whether rows are centred, and the steps that other norms
//! share with them.

use crate::real::{Real, Scalar};
use crate::row::{
    Budget, ColumnSums, Expression, Fragment, GradientRows, Parameter, Row, Rows, RowsMut, Share, Team, Teams,
};
use crate::row_kernels;
use warpsmith_simt::Global;

/// How rows are normalised, and where their statistics go or come from.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Norm {
    /// The scale.
    pub weight: Parameter,
    /// The shift.
    pub bias: Parameter,
    /// One for each row, or null.
    pub mean: Global<u8>,
    /// One for each row, or null.
    pub rstd: Global<u8>,
    /// Added to the variance.
    pub eps: Scalar,
    /// Whether the mean is subtracted.
    pub centred: bool,
}

impl Norm {
    /// `x` with mean 0 if centred, and mean square 1. Saves the statistics that are asked for.
    pub fn standardise<S: Share, E: Expression<S>>(
        &self,
        row: Row<S>,
        x: Fragment<S, E>,
    ) -> Fragment<S, impl Expression<S> + use<S, E>> {
        let mean = if self.centred { row.mean(x) } else { S::Real::ZERO };
        // Centring first keeps a large mean from cancelling the variance's digits.
        let x = row.hold(x - mean);
        let rstd = (row.per_column(row.sum(x * x)) + self.eps.get()).rsqrt();
        row.store_scalar(self.mean.cast(), mean);
        row.store_scalar(self.rstd.cast(), rstd);
        x * rstd
    }

    /// The norm of `x`, with a weight and a bias for each column.
    pub fn forward<S: Share, E: Expression<S>>(
        &self,
        row: Row<S>,
        x: Fragment<S, E>,
    ) -> Fragment<S, impl Expression<S> + use<S, E>> {
        self.standardise(row, x).fma(self.weight.or(S::Real::ONE), self.bias.or(-S::Real::ZERO))
    }

    /// The standardised `x` again, from the saved statistics, and its `rstd`.
    pub fn restore<S: Share, E: Expression<S>>(
        &self,
        row: Row<S>,
        x: Fragment<S, E>,
    ) -> (Fragment<S, impl Expression<S> + use<S, E>>, S::Real) {
        let (mean, rstd) = (row.load_scalar(self.mean.cast()), row.load_scalar(self.rstd.cast()));
        (row.hold((x - mean) * rstd), rstd)
    }

    /// The gradient of `x`, given that of the standardised `x`.
    pub fn input_gradient<S: Share, X: Expression<S>, G: Expression<S>>(
        &self,
        row: Row<S>,
        (standard, rstd): (Fragment<S, X>, S::Real),
        gradient: G,
    ) -> Fragment<S, impl Expression<S> + use<S, X, G>> {
        let gradient = row.hold(gradient);
        let [along, total] = row.sums(gradient * standard, gradient);
        let shift = if self.centred { row.per_column(total) } else { S::Real::ZERO };
        standard.fma(-row.per_column(along), gradient - shift) * rstd
    }
}

/// The arguments of a forward pass.
#[repr(C)]
pub struct ForwardArgs {
    /// The rows.
    pub teams: Teams,
    /// The norm.
    pub norm: Norm,
    /// The input.
    pub x: Rows,
    /// The output.
    pub y: RowsMut,
}

fn norm<S: Share>(args: &ForwardArgs) {
    let team = Team::<S>::new(&args.teams);
    let row = team.row();
    row.store(args.y, args.norm.forward(row, row.load(args.x)));
}

/// The arguments of a backward pass.
#[repr(C)]
pub struct BackwardArgs {
    /// The rows.
    pub teams: Teams,
    /// The norm, with its saved statistics.
    pub norm: Norm,
    /// The forward pass's input.
    pub x: Rows,
    /// The output's gradient.
    pub dy: Rows,
    /// The input's gradient, which may be absent.
    pub dx: GradientRows,
    /// Partial sums of the weight's gradient and of the bias's. Either may be null.
    pub partials: [Global<u8>; 2],
}

/// The sums that become the gradients of a weight and a bias with one element for each column.
pub struct AffineSums<'a, S: Share>([ColumnSums<'a, S>; 2]);

impl<'a, S: Share> AffineSums<'a, S> {
    /// Sums of no rows yet.
    pub fn new(team: &'a Team<S>, args: &BackwardArgs) -> Self {
        Self([ColumnSums::new(team, args.partials[0]), ColumnSums::new(team, args.partials[1])])
    }

    /// Adds a row, and returns the gradient of its `x`.
    pub fn backward(&mut self, row: Row<S>, args: &BackwardArgs) -> Fragment<S, impl Expression<S> + use<S>> {
        let (x, dy) = (row.load(args.x), row.load(args.dy));
        let (standard, rstd) = args.norm.restore(row, x);
        self.0[0].add(row, dy * standard);
        self.0[1].add(row, dy);
        args.norm.input_gradient(row, (standard, rstd), dy * args.norm.weight.or(S::Real::ONE))
    }

    /// Writes the partial sums.
    pub fn finish(self) {
        let [weight, bias] = self.0;
        weight.finish();
        bias.finish();
    }
}

fn norm_backward<S: Share>(args: &BackwardArgs) {
    let team = Team::<S>::new(&args.teams);
    let mut sums = AffineSums::new(&team, args);
    team.for_each_row(|row| row.store(args.dx, sums.backward(row, args)));
    sums.finish();
}

row_kernels! {
    /// `y = (x - mean) * rstd * weight + bias`.
    FORWARD = "norm": norm(ForwardArgs) within Budget::ONE_ROW,
    /// The gradient of `x`, and partial sums of those of the weight and the bias.
    BACKWARD = "norm_backward": norm_backward(BackwardArgs) within Budget::COLUMN_SUMS,
}
