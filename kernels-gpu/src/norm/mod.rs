//! RMSNorm and LayerNorm, which differ only in whether rows are centred, and the steps that other norms
//! share with them.

pub mod batch;
pub mod embedding;
pub mod fold;
pub mod group;
pub mod residual;
pub mod split;
mod standardise;

pub use standardise::{standardised_again, standardised_value};

use warpsmith_blocks::real::{Real, Scalar};
use warpsmith_blocks::row::{
    Budget, ColumnSums, Expression, Form, Fragment, GradientRows, Lookahead, Parameter, Row, Rows, RowsMut,
    Share, Team, Teams,
};
use warpsmith_blocks::{block, row_kernels};
use warpsmith_simt::Global;
use warpsmith_simt::compact::Each;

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
    /// Its square root, which f32 holds over twice the range.
    pub root_eps: Scalar,
    /// Whether the mean is subtracted.
    pub centred: bool,
}

impl Norm {
    /// `standard`, with a weight and a bias for each column.
    pub fn affine<S: Share, E: Expression<S>>(
        &self,
        standard: Fragment<S, E>,
    ) -> Fragment<S, impl Expression<S> + use<S, E>> {
        standard.fma(self.weight.or(S::Real::ONE), self.bias.or(-S::Real::ZERO))
    }

    /// Writes [`affine`](Self::affine) to `y`. The usual forms of weight and bias get a copy of that with no branches,
    /// in which their loads overlap.
    pub fn store_affine<S: Share>(&self, row: Row<S>, y: RowsMut, standard: Fragment<S, impl Expression<S>>) {
        let store_with = |bias| {
            let (weight, bias) =
                (Parameter { form: Form::Narrow, ..self.weight }, Parameter { form: bias, ..self.bias });
            row.loading_first().store(y, Self { weight, bias, ..*self }.affine(standard));
        };
        // Wider elements leave time for the branches, and a held row no registers for the copies.
        let has_copies = size_of::<S::Element>() == 2 || S::CACHED;
        match (self.weight.form, self.bias.form) {
            (Form::Narrow, Form::Narrow) if has_copies => store_with(Form::Narrow),
            (Form::Narrow, Form::Absent) if has_copies => store_with(Form::Absent),
            _ => row.store(y, self.affine(standard)),
        }
    }

    /// The gradient of `x`, given that of the standardised `x`, and its [`dot_and_sum`](Row::dot_and_sum) with that.
    pub fn input_gradient<S: Share, X: Expression<S>, G: Expression<S>>(
        &self,
        row: Row<S>,
        standard: (Fragment<S, X>, S::Real),
        (gradient, sums): (Fragment<S, G>, [S::Real; 2]),
    ) -> Fragment<S, impl Expression<S> + use<S, X, G>> {
        Self::less_means(standard, gradient, self.means(row, sums))
    }

    /// What those sums take from each element's gradient.
    fn means<S: Share>(&self, row: Row<S>, [along, total]: [S::Real; 2]) -> [S::Real; 2] {
        [row.per_column(along), if self.centred { row.per_column(total) } else { S::Real::ZERO }]
    }

    fn less_means<S: Share, X: Expression<S>, G: Expression<S>>(
        (standard, rstd): (Fragment<S, X>, S::Real),
        gradient: Fragment<S, G>,
        [along, shift]: [S::Real; 2],
    ) -> Fragment<S, impl Expression<S> + use<S, X, G>> {
        standard.fma(-along, gradient - shift) * rstd
    }

    /// The saved mean and `rstd` of the row with this `index`.
    fn saved<R: Real>(&self, index: usize) -> [R; 2] {
        [self.mean, self.rstd].each(|saved| saved.cast().offset(index).load_if(!saved.is_null(), R::ZERO))
    }
}

/// The arguments of a forward pass.
#[derive(Clone, Copy)]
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

impl ForwardArgs {
    /// A pass's first call. In decoding it is all latency, and the last products have pushed its weight out of L2.
    fn start<S: Share>(&self) {
        block::make_way();
        self.norm.weight.prefetch::<S::Element>(self.teams.width());
    }
}

fn norm<S: Share>(args: &ForwardArgs) {
    args.start::<S>();
    let team = Team::<S>::new(&args.teams);
    let row = team.row();
    let standard = args.norm.standardise(row, row.load(args.x));
    args.norm.store_affine(row, args.y, standard);
}

/// The arguments of a backward pass.
#[derive(Clone, Copy)]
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
    /// Partial sums of the weight's gradient and of the bias's. Either may be absent.
    pub partials: [Rows; 2],
}

/// The backward pass of a norm with a weight and a bias for each column, over the rows of a persistent team.
pub struct Backward<'a, S: Share> {
    norm: &'a Norm,
    inputs: Lookahead<S>,
    dweight: ColumnSums<'a, S>,
    dbias: ColumnSums<'a, S>,
}

impl<'a, S: Share> Backward<'a, S> {
    /// The pass, before its first row.
    pub fn new(team: &'a Team<S>, BackwardArgs { norm, x, dy, partials, .. }: &'a BackwardArgs) -> Self {
        let inputs = Lookahead::new(team, [*x, *dy], [norm.mean, norm.rstd]);
        inputs.keep(team, norm.weight.or(S::Real::ONE));
        Self {
            norm,
            inputs,
            dweight: ColumnSums::new(team, partials[0]),
            dbias: ColumnSums::new(team, partials[1]),
        }
    }

    /// Adds a row to the sums, and returns the gradient of its `x`.
    pub fn step(&mut self, row: Row<S>) -> Fragment<S, impl Expression<S> + use<S>> {
        let ((standard, gradient), row) = (self.add(row), self.inputs.unmasked(row));
        let sums = row.dot_and_sum(gradient, standard.0, || self.inputs.while_reducing(row));
        self.norm.input_gradient(row, standard, (gradient, sums))
    }

    /// Adds a row to the sums. It returns its standardised `x` with its `rstd`, and the gradient of the former.
    #[expect(clippy::type_complexity)]
    fn add(
        &mut self,
        row: Row<S>,
    ) -> ((Fragment<S, impl Expression<S> + use<S>>, S::Real), Fragment<S, impl Expression<S> + use<S>>) {
        let ([x, dy], [mean, rstd]) = self.inputs.take(row);
        let row = self.inputs.unmasked(row);
        let standard = row.hold(standardised_again(x, mean, rstd));
        self.dweight.add(row, dy, standard);
        self.dbias.add(row, dy, S::Real::ONE);
        ((standard, rstd), row.hold(dy * self.inputs.kept(self.norm.weight.or(S::Real::ONE))))
    }

    /// Writes the partial sums.
    pub fn finish(self) {
        self.inputs.finish();
        self.dweight.finish();
        self.dbias.finish();
    }
}

fn norm_backward<S: Share>(args: &BackwardArgs) {
    let team = Team::<S>::new(&args.teams);
    let mut pass = Backward::new(&team, args);
    team.for_each_row(|row| {
        pass.inputs.prefetch(row);
        let dx = pass.step(row);
        if args.dx.rows.is_present() {
            row.store(args.dx, dx);
        }
    });
    pass.finish();
}

row_kernels! {
    #![list(FAMILIES)]

    /// `y = (x - mean) * rstd * weight + bias`.
    FORWARD = "norm": norm(ForwardArgs) in all_sizes within Budget::ONE_ROW,
    /// The gradient of `x`, and partial sums of those of the weight and the bias.
    BACKWARD = "norm_backward": norm_backward(BackwardArgs) in registers or spread within Budget::COLUMN_SUMS,
}
