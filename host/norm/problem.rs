//! Checking a norm's operands, and launching its kernels.

use super::fold::PartialSums;
use super::results::{RawGradients, RawStatistics};
use super::split::Launcher;
use crate::{Error, Result, Stream};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::real::Scalar;
use warpsmith_blocks::row::Teams;
use warpsmith_kernels::norm::group;
use warpsmith_kernels::norm::{self, BackwardArgs, ForwardArgs, Norm};
use warpsmith_runtime::kit::{Call, Dims, Operand, RawView, RowShape};
use warpsmith_simt::Global;

/// A cluster that caches a larger row leaves its multiprocessors too few warps to wait for the weights: of a spread
/// row, and of a packed one.
const MOST_CACHED_BYTES: [usize; 2] = [900 << 10, 1050 << 10];
/// The same for a GroupNorm, which has fewer weights.
const MOST_CACHED_GROUP_BYTES: [usize; 2] = [800 << 10, 1750 << 10];

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Rms { axes: usize },
    Layer { axes: usize },
    Group { groups: usize, channels_last: bool },
}

/// How a shape divides into rows.
pub struct Sizes {
    /// The shape that has an element for each row.
    pub statistics: Dims,
    /// The shape of a weight.
    pub parameter: Dims,
    width: usize,
    /// Elements in a row that share an element of the weight.
    pub channel_len: usize,
}

impl Kind {
    pub fn op(self) -> &'static str {
        match self {
            Self::Rms { .. } => "rms_norm",
            Self::Layer { .. } => "layer_norm",
            Self::Group { .. } => "group_norm",
        }
    }

    pub fn backward_op(self) -> &'static str {
        match self {
            Self::Rms { .. } => "rms_norm_backward",
            Self::Layer { .. } => "layer_norm_backward",
            Self::Group { .. } => "group_norm_backward",
        }
    }

    pub fn is_centred(self) -> bool {
        !matches!(self, Self::Rms { .. })
    }

    pub fn sizes(self, op: &'static str, shape: &[usize]) -> Result<Sizes> {
        match (self, shape) {
            (Self::Rms { axes } | Self::Layer { axes }, _) => {
                if !(1..=shape.len()).contains(&axes) {
                    return Err(Error::invalid(
                        op,
                        "axes",
                        format!("at least 1, and no more than shape {shape:?} has"),
                        axes,
                    ));
                }
                let (outer, inner) = shape.split_at(shape.len() - axes);
                let width = inner.iter().product();
                Ok(Sizes { statistics: outer.into(), parameter: inner.into(), width, channel_len: 1 })
            }
            (Self::Group { groups, channels_last: false }, &[samples, channels, ref rest @ ..])
            | (Self::Group { groups, channels_last: true }, &[samples, ref rest @ .., channels]) => {
                if groups == 0 || groups > channels.max(1) || !channels.is_multiple_of(groups) {
                    return Err(Error::invalid(
                        op,
                        "groups",
                        format!("a divisor of the {channels} channels"),
                        groups,
                    ));
                }
                let channel_len = rest.iter().product();
                let (statistics, parameter) = ([samples, groups][..].into(), [channels][..].into());
                Ok(Sizes { statistics, parameter, width: channels / groups * channel_len, channel_len })
            }
            (Self::Group { channels_last, .. }, _) => {
                let expected = if channels_last { "a shape [N, ..., C]" } else { "a shape [N, C, ...]" };
                Err(Error::invalid(op, "x", expected, Dims::from(shape)))
            }
        }
    }
}

/// What a builder holds.
#[derive(Clone, Copy, Debug)]
pub struct Spec<'a> {
    pub kind: Kind,
    pub eps: f64,
    pub weight: Option<RawView<'a>>,
    pub bias: Option<RawView<'a>>,
    /// Only a GroupNorm can have it.
    pub has_silu: bool,
}

/// A norm that has been checked against its input.
pub struct Problem {
    pub shape: RowShape,
    pub norm: Norm,
    pub kind: Kind,
    pub sizes: Sizes,
    pub has_silu: bool,
}

impl Spec<'_> {
    pub fn new(kind: Kind, eps: f64) -> Self {
        Self { kind, eps, weight: None, bias: None, has_silu: false }
    }

    pub fn check(&self, call: &mut Call, x: &Operand) -> Result<Problem> {
        call.expect_eps(self.eps)?;
        let sizes = self.kind.sizes(call.op(), &x.shape())?;
        let mut shape = RowShape::new(x.dtype, sizes.statistics.product(), sizes.width);
        if matches!(self.kind, Kind::Group { .. }) {
            shape.packed = sizes.channel_len.is_multiple_of(x.dtype.lanes());
        }
        let mut parameter = |name, view| {
            let operand = call.optional_input(name, view)?;
            operand.iter().try_for_each(|operand| sizes.expect_parameter(call, operand, &shape))?;
            shape.parameter(call, operand.as_ref())
        };
        let (weight, bias) = (parameter("weight", self.weight)?, parameter("bias", self.bias)?);
        let norm = Norm {
            weight,
            bias,
            mean: Global::NULL,
            rstd: Global::NULL,
            eps: Scalar::new(self.eps),
            root_eps: Scalar::new(self.eps.sqrt()),
            centred: self.kind.is_centred(),
        };
        Ok(Problem { shape, norm, kind: self.kind, sizes, has_silu: self.has_silu })
    }

    pub fn forward(
        &self,
        stream: &Stream,
        x: Option<RawView>,
        y: RawView,
        statistics: Option<RawStatistics>,
    ) -> Result<()> {
        stream.call(self.kind.op(), |call| {
            let y = call.output("y", y)?;
            let x = call.input_or("x", x, &y)?;
            call.expect_shape(&y, &x.shape())?;
            let mut problem = self.check(call, &x)?;
            problem.save(call, statistics)?;
            let (x, y, shape) = (problem.as_read(&x)?, problem.as_read(&y)?, problem.shape);
            let is_too_wide = match self.kind {
                Kind::Group { .. } => shape.is_better_split(call, &group::FORWARD, MOST_CACHED_GROUP_BYTES),
                _ => shape.is_better_split(call, &norm::FORWARD, MOST_CACHED_BYTES),
            };
            if !x.is_empty() && (is_too_wide || self.has_silu || problem.has_channels_in_packs()) {
                return Launcher::new(&problem).forward(call, &x, &y);
            }
            if let Kind::Group { .. } = self.kind {
                let grid = problem.shape.grid(call, &group::FORWARD)?;
                let args = problem.by_channel(problem.forward_args(call, grid.teams, &x, &y)?);
                // SAFETY: every operand has been checked against the shape.
                return unsafe { grid.launch(call, &args) };
            }
            let grid = problem.shape.grid(call, &norm::FORWARD)?;
            let args = problem.forward_args(call, grid.teams, &x, &y)?;
            // SAFETY: every operand has been checked against the shape.
            unsafe { grid.launch(call, &args) }
        })
    }

    pub fn backward(
        &self,
        stream: &Stream,
        dy: Option<RawView>,
        x: RawView,
        statistics: RawStatistics,
        gradients: RawGradients,
    ) -> Result<()> {
        stream.call(self.kind.backward_op(), |call| {
            if gradients.dresidual.is_some() {
                return Err(call.invalid("dresidual", "none, since this norm adds no residual", "one"));
            }
            let x = call.input("x", x)?;
            let backward = Backward::check(call, self, dy, x, statistics, &gradients)?;
            if backward.x.is_empty() {
                let Problem { shape, ref sizes, .. } = backward.problem;
                return PartialSums::new(
                    call,
                    shape.dtype,
                    0,
                    sizes.parameter.product(),
                    backward.parameters,
                )?
                .fold(call);
            }
            if let Kind::Group { .. } = self.kind {
                return backward.by_channel(call);
            }
            if !backward.problem.shape.is_resident(call, &norm::BACKWARD) {
                return Launcher::new(&backward.problem).backward_by_column(call, &backward);
            }
            let grid = backward.problem.shape.grid(call, &norm::BACKWARD)?;
            let (args, sums) = backward.args(call, grid.teams, grid.groups)?;
            // SAFETY: every operand has been checked against the shape, and each group has a row of partial sums.
            unsafe { grid.launch(call, &args)? };
            sums.fold(call)
        })
    }
}

impl Sizes {
    fn expect_parameter(&self, call: &Call, parameter: &Operand, shape: &RowShape) -> Result<()> {
        call.expect_type_or_wider(parameter, shape.dtype)?;
        if *parameter.shape() == [self.parameter.product()] {
            Ok(())
        } else {
            call.expect_shape(parameter, &self.parameter)
        }
    }
}

impl Problem {
    /// Whether the kernels for channels last can take it.
    pub fn has_channels_in_packs(&self) -> bool {
        matches!(self.kind, Kind::Group { channels_last: true, .. })
            && self.sizes.parameter[0].is_multiple_of(self.shape.dtype.lanes())
            && self.sizes.channel_len > 1
    }

    /// `operand`, with its channels second if they are last and those kernels cannot take it.
    fn as_read(&self, operand: &Operand) -> Result<Operand> {
        if !matches!(self.kind, Kind::Group { channels_last: true, .. }) || self.has_channels_in_packs() {
            return Ok(*operand);
        }
        let last = operand.rank() - 1;
        Ok(operand.with(operand.layout.permute(&Dims::from_iter([0, last].into_iter().chain(1..last)))?))
    }

    /// Adds statistics, if there are any, as outputs. No kernel runs on rows of nothing, whose statistics are NaN.
    pub fn save(&mut self, call: &mut Call, statistics: Option<RawStatistics>) -> Result<()> {
        let is_empty = self.shape.width == 0;
        self.attach(call, statistics, |call, name, view| {
            let operand = call.output(name, view)?;
            if is_empty { call.fill(u8::MAX, &operand) } else { Ok(()) }.map(|()| operand)
        })
    }

    /// Adds statistics, if there are any, as inputs or as outputs.
    fn attach<'c>(
        &mut self,
        call: &mut Call<'c>,
        statistics: Option<RawStatistics>,
        register: impl Fn(&mut Call<'c>, &'static str, RawView) -> Result<Operand>,
    ) -> Result<()> {
        let Some(RawStatistics { mean, rstd }) = statistics else { return Ok(()) };
        match (self.norm.centred, mean) {
            (true, None) => return Err(call.invalid("mean", "one for each row", "none")),
            (false, Some(_)) => return Err(call.invalid("mean", "none, since RMSNorm has no mean", "one")),
            _ => {}
        }
        let mut pointer = |name, view| {
            // A tensor is dense.
            let operand = register(call, name, view)?;
            call.expect_shape(&operand, &self.sizes.statistics).map(|()| operand.pointer())
        };
        self.norm.rstd = pointer("rstd", rstd)?;
        self.norm.mean = mean.map_or(Ok(Global::NULL), |mean| pointer("mean", mean))?;
        Ok(())
    }

    pub fn forward_args(
        &self,
        call: &mut Call,
        teams: Teams,
        x: &Operand,
        y: &Operand,
    ) -> Result<ForwardArgs> {
        Ok(ForwardArgs {
            teams,
            norm: self.norm,
            x: self.shape.input(call, x)?,
            y: self.shape.output(call, y)?,
        })
    }

    fn by_channel<Rows>(&self, rows: Rows) -> group::Args<Rows> {
        let Kind::Group { groups, .. } = self.kind else { unreachable!("only GroupNorm has channels") };
        let [groups, channels, channel_len] =
            [groups, self.sizes.parameter[0] / groups, self.sizes.channel_len].map(Divisor::new);
        group::Args { rows, groups, channels, channel_len }
    }
}

/// A backward pass whose operands have been checked.
pub struct Backward {
    pub problem: Problem,
    pub x: Operand,
    pub dy: Operand,
    pub dx: Option<Operand>,
    pub parameters: [Option<Operand>; 2],
}

impl Backward {
    pub fn check(
        call: &mut Call,
        spec: &Spec,
        dy: Option<RawView>,
        x: Operand,
        statistics: RawStatistics,
        gradients: &RawGradients,
    ) -> Result<Self> {
        let dx = call.optional_gradient("dx", gradients.dx)?;
        let dy = call.input_or_optional("dy", dy, "dx", dx.as_ref())?;
        call.expect_shapes([Some(&dy), dx.as_ref()], &x.shape())?;
        let mut problem = spec.check(call, &x)?;
        problem.attach(call, Some(statistics), |call, name, view| call.input(name, view))?;
        let parameters = [
            call.optional_gradient("dweight", gradients.dweight)?,
            call.optional_gradient("dbias", gradients.dbias)?,
        ];
        parameters
            .iter()
            .flatten()
            .try_for_each(|gradient| problem.sizes.expect_parameter(call, gradient, &problem.shape))?;
        let (x, dy, dx) =
            (problem.as_read(&x)?, problem.as_read(&dy)?, dx.map(|dx| problem.as_read(&dx)).transpose()?);
        Ok(Self { problem, x, dy, dx, parameters })
    }

    /// The arguments of a kernel that leaves `partial_rows` rows of partial sums, and those sums.
    pub fn args(
        &self,
        call: &mut Call,
        teams: Teams,
        partial_rows: usize,
    ) -> Result<(BackwardArgs, PartialSums)> {
        let Problem { shape, norm, ref sizes, .. } = self.problem;
        let sums =
            PartialSums::new(call, shape.dtype, partial_rows, sizes.parameter.product(), self.parameters)?;
        let (x, dy) = (shape.input(call, &self.x)?, shape.input(call, &self.dy)?);
        let dx = shape.gradient(call, self.dx.as_ref())?;
        Ok((BackwardArgs { teams, norm, x, dy, dx, partials: sums.rows() }, sums))
    }

    fn by_channel(mut self, call: &mut Call) -> Result<()> {
        let (shape, launcher) = (self.problem.shape, Launcher::new(&self.problem));
        if self.dx.is_none()
            || self.problem.has_silu
            || self.problem.has_channels_in_packs()
            || !shape.is_resident(call, &group::BACKWARD)
        {
            return launcher.backward_by_channel(call, &self, true);
        }
        let grid = shape.grid(call, &group::BACKWARD)?;
        // The sums come first, since `dx` may overwrite `dy`.
        if !grid.mapping.sums_segments(shape.dtype.on_device()) && self.parameters.iter().any(Option::is_some)
        {
            launcher.backward_by_channel(call, &self, false)?;
            self.parameters = [None; 2];
        }
        let Sizes { statistics, channel_len, .. } = self.problem.sizes;
        let pieces = grid.teams.pieces(channel_len.div_ceil(shape.dtype.lanes()));
        let (args, sums) = self.args(call, grid.teams, statistics[0] * pieces)?;
        // SAFETY: every operand has been checked against the shape, and each piece has a row of partial sums.
        unsafe { grid.launch(call, &self.problem.by_channel(args))? };
        sums.fold(call)
    }
}
