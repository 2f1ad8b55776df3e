//! Choosing each token's experts.

use crate::{Error, Float, Result, Stream, Tensor, View, ViewMut};
use warpsmith_kernels::experts::ROUTE;
use warpsmith_kernels::experts::route::{Args, BOUNDS};
use warpsmith_runtime::kit::{Call, Dims, Operand, allocating};
use warpsmith_simt::Geometry;
use warpsmith_simt::warp::WARP_SIZE;

const OP: &str = "router";
const BACKWARD: &str = "router_backward";
const MOST_EXPERTS: usize = 1 << 30;

/// Chooses each token's `k` experts by its logits, which are `[tokens, experts]` of f16, bf16 or f32.
///
/// They come greatest first, and the lower index wins a tie. They are distinct and in range whatever the logits: a NaN is the
/// greatest. A choice's weight is its share of the softmax over all experts.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let logits = stream.upload(&[0.0f32, 5.0, -1.0, 5.0], [1, 4])?;
/// let routing = Router::new(2).renormalize(true).forward(&stream, &logits)?;
/// assert_eq!(stream.download(&routing.experts)?, [1, 3]);
/// assert_eq!(stream.download(&routing.weights)?, [0.5, 0.5]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Router {
    k: usize,
    sigmoid: bool,
    renormalize: bool,
}

/// What a [`Router`] gives. Both are `[tokens, k]`.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Routing {
    pub experts: Tensor<u32>,
    pub weights: Tensor<f32>,
}

impl Router {
    /// For `k` choices, from 1 to 32.
    pub fn new(k: usize) -> Self {
        Self { k, sigmoid: false, renormalize: false }
    }

    /// Whether a weight is the sigmoid of its logit instead.
    pub fn sigmoid(self, sigmoid: bool) -> Self {
        Self { sigmoid, ..self }
    }

    /// Whether a token's weights are divided by their sum, plus 1e-20.
    pub fn renormalize(self, renormalize: bool) -> Self {
        Self { renormalize, ..self }
    }

    /// The choices and their weights, as new tensors.
    pub fn forward<'x, T: Float>(&self, stream: &Stream, logits: impl Into<View<'x, T>>) -> Result<Routing> {
        let logits = logits.into();
        let shape = self.shape(OP, logits.shape())?;
        let (mut experts, mut weights) = (stream.allocate(OP, &shape)?, stream.allocate(OP, &shape)?);
        self.forward_into(stream, logits, &mut experts, &mut weights)?;
        Ok(Routing { experts, weights })
    }

    /// Writes them into `experts` and `weights`.
    pub fn forward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        logits: impl Into<View<'x, T>>,
        experts: impl Into<ViewMut<'x, u32>>,
        weights: impl Into<ViewMut<'x, f32>>,
    ) -> Result<()> {
        stream.call(OP, |call| {
            let logits = call.input("logits", logits.into())?;
            let (experts, weights) =
                (call.output("experts", experts.into())?, call.output("weights", weights.into())?);
            call.expect_shapes([Some(&experts), Some(&weights)], &self.shape(OP, &logits.shape())?)?;
            self.launch(call, [logits, experts, weights], false)
        })
    }

    /// The gradient of the logits, given that of the weights.
    pub fn backward<'x, T: Float>(
        &self,
        stream: &Stream,
        dweights: impl Into<View<'x, f32>>,
        logits: impl Into<View<'x, T>>,
    ) -> Result<Tensor<T>> {
        let (dweights, logits) = (dweights.into(), logits.into());
        allocating(stream, BACKWARD, logits.shape(), |dlogits| {
            self.backward_into(stream, dweights, logits, dlogits)
        })
    }

    /// Writes it into `dlogits`.
    pub fn backward_into<'x, T: Float>(
        &self,
        stream: &Stream,
        dweights: impl Into<View<'x, f32>>,
        logits: impl Into<View<'x, T>>,
        dlogits: impl Into<ViewMut<'x, T>>,
    ) -> Result<()> {
        stream.call(BACKWARD, |call| {
            let (dweights, logits) =
                (call.input("dweights", dweights.into())?, call.input("logits", logits.into())?);
            let dlogits = call.output("dlogits", dlogits.into())?;
            call.expect_shape(&dweights, &self.shape(BACKWARD, &logits.shape())?)?;
            call.expect_shape(&dlogits, &logits.shape())?;
            self.launch(call, [logits, dlogits, dweights], true)
        })
    }

    /// That of the choices.
    fn shape(&self, op: &'static str, logits: &[usize]) -> Result<[usize; 2]> {
        let [tokens, experts @ ..=MOST_EXPERTS] = *logits else {
            return Err(Error::invalid(op, "logits", "a shape [tokens, experts]", Dims::from(logits)));
        };
        match (1..=experts.min(WARP_SIZE as usize)).contains(&self.k) {
            true => Ok([tokens, self.k]),
            false => Err(Error::invalid(
                op,
                "k",
                format!("from 1 to 32, and no more than the {experts} experts"),
                self.k,
            )),
        }
    }

    fn launch(&self, call: &mut Call, operands: [Operand; 3], is_backward: bool) -> Result<()> {
        call.expect_f32_or_narrower(&operands[0])?;
        let ([logits, out, weights], tokens) =
            (operands.each_ref().map(Operand::octets), operands[0].shape()[0]);
        let args =
            Args { logits, out, weights, tokens, is_sigmoid: self.sigmoid, renormalizes: self.renormalize };
        let blocks = call.blocks(tokens.div_ceil((BOUNDS.threads / WARP_SIZE) as usize))?;
        // SAFETY: the operands have these shapes and strides, each warp has its own token, and its choices are distinct.
        unsafe {
            call.launch(
                ROUTE.get(operands[0].dtype.on_device(), is_backward),
                Geometry::new(blocks, BOUNDS.threads),
                &args,
            )
        }
    }
}
