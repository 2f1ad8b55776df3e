//! Tokens to the rows of their experts, and back.

use crate::{DType, Error, Float, Gradient, Id, Result, Stream, Tensor, View, ViewMut};
use warpsmith_blocks::block::REDUCTION_BYTES;
use warpsmith_blocks::divisor::ShortDivisor;
use warpsmith_kernels::experts::{COMBINE, COMBINE_BACKWARD, GROUP, combine, group};
use warpsmith_runtime::kit::{Call, Dims, Operand, RawView, allocating};
use warpsmith_simt::Geometry;
use warpsmith_simt::warp::WARP_SIZE;

const OP: &str = "expert_groups";
const FORWARD: &str = "combine_experts";
const BACKWARD: &str = "combine_experts_backward";
const MOST: usize = 1 << 30;

/// A row for each choice of each token, sorted by expert and then by token. Nothing here waits for the device.
///
/// ```
/// # use warpsmith::*;
/// # let stream = Device::cpu().stream()?;
/// # let (x, gate) = (stream.zeros::<bf16>([5, 16])?, stream.zeros([4, 16])?);
/// # let (up, down) = (stream.zeros([4, 64, 16])?, stream.zeros([4, 16, 32])?);
/// let routing = Router::new(2).renormalize(true).forward(&stream, &matmul(&stream, &x, gate.t())?)?;
/// let groups = ExpertGroups::new(&stream, &routing.experts, 4)?;
/// let (rows, experts) = (embedding(&stream, &x, groups.tokens())?, GroupedMatmul::new(groups.offsets()));
/// let (values, gates) = up.t().split_at(2, 32)?;
/// let hidden = experts.gated(Activation::Silu).forward(&stream, &rows, values, gates)?;
/// let y = groups.combine(&stream, &experts.forward(&stream, &hidden, down.t())?, &routing.weights)?;
/// assert_eq!(y.shape(), x.shape());
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct ExpertGroups {
    offsets: Tensor<u32>,
    tokens: Tensor<u32>,
    rows: Tensor<u32>,
}

impl ExpertGroups {
    /// Sorts the `choices`, which are `[tokens, k]`, among so many `experts`.
    ///
    /// One that is out of range gets a row after all groups, and is an error at the next wait.
    pub fn new<'a, I: Id>(stream: &Stream, choices: impl Into<View<'a, I>>, experts: usize) -> Result<Self> {
        Self::sort(stream, choices.into().raw(), experts)
    }

    fn sort(stream: &Stream, choices: RawView, experts: usize) -> Result<Self> {
        let (shape, len) = (choices.layout().shape, choices.layout().len());
        let ([_, k @ ..=MOST], ..=MOST) = (&*shape, len) else {
            return Err(Error::invalid(
                OP,
                "choices",
                "a shape [tokens, k], with at most 2^30 in all",
                shape,
            ));
        };
        if !(1..=MOST).contains(&experts) {
            return Err(Error::invalid(OP, "experts", "from 1 to 2^30", experts));
        }
        let (offsets, tokens) = (stream.allocate(OP, &[experts + 1])?, stream.allocate(OP, &[len])?);
        let mut groups = Self { offsets, tokens, rows: stream.allocate(OP, &shape)? };
        stream.call(OP, |call| {
            let (choices, batch) = (call.input("choices", choices)?, group::BATCH * WARP_SIZE as usize);
            let warps = len.div_ceil(batch).clamp(1, (group::BOUNDS.threads / WARP_SIZE) as usize);
            let args = group::Args {
                ids: call.ids(&choices, experts)?,
                len: len as u32,
                choices: ShortDivisor::of(*k),
                share: len.div_ceil(warps).next_multiple_of(WARP_SIZE as usize) as u32,
                offsets: call.output("offsets", &mut groups.offsets)?.pointer(),
                tokens: call.output("tokens", &mut groups.tokens)?.pointer(),
                rows: call.output("rows", &mut groups.rows)?.pointer(),
            };
            let geometry = Geometry::new(experts as u32 + 1, warps as u32 * WARP_SIZE)
                .with_shared_bytes(group::SHARED_BYTES);
            // SAFETY: each choice is in one block's group, and the blocks' counts give each a row of its own.
            unsafe { call.launch(GROUP.get(DType::U32.on_device(), ()), geometry, &args) }
        })?;
        Ok(groups)
    }

    /// Each expert's first row, and the end of the last: what [`GroupedMatmul`](crate::GroupedMatmul) takes.
    pub fn offsets(&self) -> View<'_, u32> {
        self.offsets.view()
    }

    /// The token of each row. With them [`embedding`](crate::embedding) gathers the experts' inputs, and
    /// [`embedding_backward`](crate::embedding_backward) adds up their gradients.
    pub fn tokens(&self) -> View<'_, u32> {
        self.tokens.view()
    }

    /// The row of each choice, as `[tokens, k]`.
    pub fn rows(&self) -> View<'_, u32> {
        self.rows.view()
    }

    /// Each token's sum of its rows of `x`, times their `weights` of `[tokens, k]`, in the order of its choices. `x` is
    /// `[tokens * k, width]` of f16, bf16 or f32. The sum is of f32, and is rounded once.
    pub fn combine<'x, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<View<'x, T>>,
        weights: impl Into<View<'x, f32>>,
    ) -> Result<Tensor<T>> {
        let (x, weights) = (x.into(), weights.into());
        allocating(stream, FORWARD, &self.shape(FORWARD, x.shape())?, |y| {
            self.combine_into(stream, x, weights, y)
        })
    }

    /// Writes that into `y`, or adds it to a residual that is given as [`Accumulate`](crate::Accumulate).
    pub fn combine_into<'x, T: Float>(
        &self,
        stream: &Stream,
        x: impl Into<View<'x, T>>,
        weights: impl Into<View<'x, f32>>,
        y: impl Into<Gradient<'x, T>>,
    ) -> Result<()> {
        stream.call(FORWARD, |call| {
            let y = call.gradient("y", y.into().raw())?;
            let args = self.args(call, x.into().raw(), weights.into().raw(), &y)?;
            let geometry = Geometry::new(call.blocks(y.shape()[0])?, args.y.threads(combine::BOUNDS.threads));
            // SAFETY: the operands have these shapes and strides, the rows are checked, and each block has its own token.
            unsafe { call.launch(COMBINE.get(y.dtype.on_device(), ()), geometry, &args) }
        })
    }

    /// The gradients of `x` and of the `weights`.
    pub fn combine_backward<'x, T: Float>(
        &self,
        stream: &Stream,
        dy: impl Into<View<'x, T>>,
        x: impl Into<View<'x, T>>,
        weights: impl Into<View<'x, f32>>,
    ) -> Result<(Tensor<T>, Tensor<f32>)> {
        let (dy, x, weights) = (dy.into(), x.into(), weights.into());
        let (mut dx, mut dweights) =
            (stream.allocate(BACKWARD, x.shape())?, stream.allocate(BACKWARD, weights.shape())?);
        self.combine_backward_into(stream, dy, x, weights, &mut dx, &mut dweights)?;
        Ok((dx, dweights))
    }

    /// Writes them into `dx` and `dweights`.
    pub fn combine_backward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        dy: impl Into<View<'x, T>>,
        x: impl Into<View<'x, T>>,
        weights: impl Into<View<'x, f32>>,
        dx: impl Into<ViewMut<'x, T>>,
        dweights: impl Into<ViewMut<'x, f32>>,
    ) -> Result<()> {
        stream.call(BACKWARD, |call| {
            let (dx, dweights) = (call.output("dx", dx.into())?, call.output("dweights", dweights.into())?);
            let (dy, tokens, x) =
                (call.input("dy", dy.into())?, call.input("groups", &self.tokens)?, x.into());
            let forward = self.args(call, x.raw(), weights.into().raw(), &dy)?;
            call.expect_shape(&dx, x.shape())?;
            call.expect_shape(&dweights, self.rows.shape())?;
            let (tokens, dx, dweights) = (call.ids(&tokens, dy.shape()[0])?, dx.octets(), dweights.octets());
            let geometry = Geometry::new(self.tokens.len() as u32, dx.threads(combine::BOUNDS.threads))
                .with_shared_bytes(REDUCTION_BYTES);
            let args = combine::BackwardArgs { forward, tokens, dx, dweights };
            // SAFETY: the operands have these shapes and strides. A block writes its row, and the choice that names that row.
            unsafe { call.launch(COMBINE_BACKWARD.get(dy.dtype.on_device(), ()), geometry, &args) }
        })
    }

    /// That of the sums of `x`.
    fn shape(&self, op: &'static str, x: &[usize]) -> Result<[usize; 2]> {
        match *x {
            [rows, width] if rows == self.tokens.len() => Ok([self.rows.shape()[0], width]),
            _ => {
                Err(Error::invalid(op, "x", format!("a shape [{}, width]", self.tokens.len()), Dims::from(x)))
            }
        }
    }

    fn args(&self, call: &mut Call, x: RawView, weights: RawView, y: &Operand) -> Result<combine::Args> {
        let (x, weights, rows) =
            (call.input("x", x)?, call.input("weights", weights)?, call.input("groups", &self.rows)?);
        call.expect_f32_or_narrower(&x)?;
        call.expect_shape(y, &self.shape(call.op(), &x.shape())?)?;
        call.expect_shape(&weights, self.rows.shape())?;
        let (rows, accumulates) = (call.ids(&rows, rows.len())?, y.accumulate);
        Ok(combine::Args { x: x.octets(), rows, weights: weights.octets(), y: y.octets(), accumulates })
    }
}
