//! Products of matrices: the builder, which checks a call and hands it to the other modules in turn.

mod candidates;
mod choice;
mod conv;
mod cost;
mod factor;
mod fold;
mod formula;
mod gated;
mod gradients;
mod grouped;
mod groups;
mod kernels;
mod launch;
mod problem;
mod quantized;
mod scaled;
mod shapes;
mod skinny;
mod tiles;

pub use conv::{Conv, Conv1d, Conv2d};
pub use formula::matmul_map;
pub use gated::GatedMatmul;
pub use gradients::{LinearGradients, LinearGradientsMut};
pub use grouped::GroupedMatmul;
pub use quantized::{GptqZeros, IntFormat, PackedWeight, QuantizedWeight};

use crate::{Activation, DType, Error, Float, Result, Stream, Tensor, View, ViewMut};
use problem::Problem;
use shapes::result_shape;
use warpsmith_blocks::activation;
use warpsmith_blocks::formula::Kind;
use warpsmith_kernels::matmul::linear::{ADDEND, BIAS};
use warpsmith_runtime::kit::{Call, Dims, Operand, RawView, allocating};

const OP: &str = "matmul";
/// The place among the inputs of where a derivative is taken, while it is rearranged with the others.
const X: usize = 2;

/// The product of an `[..., m, k]` and a `[..., k, n]`, whose leading axes broadcast. See [`Matmul`] for more.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let x = stream.upload(&[1.0f32, 2.0], [1, 2])?;
/// let w = stream.upload(&[10.0f32, 1.0, 20.0, 3.0], [2, 2])?;
/// assert_eq!(stream.download(&matmul(&stream, &x, w.t())?)?, [12.0, 26.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn matmul<'a, T: Float>(
    stream: &Stream,
    a: impl Into<View<'a, T>>,
    b: impl Into<View<'a, T>>,
) -> Result<Tensor<T>> {
    Matmul::new().forward(stream, a, b)
}

/// Writes [`matmul`] into `y`, which has the factors' type or, if that is 16 bits wide, f32.
pub fn matmul_into<'a, T: Float, O: Float>(
    stream: &Stream,
    a: impl Into<View<'a, T>>,
    b: impl Into<View<'a, T>>,
    y: impl Into<ViewMut<'a, O>>,
) -> Result<()> {
    Matmul::new().forward_into(stream, a, b, y)
}

/// `y = activation(alpha * a @ b + beta * c + bias)`, for an `a` of `[..., m, k]` and a `b` of `[..., k, n]`,
/// whose leading axes broadcast.
///
/// Sums are kept in f32, or f64 for f64, and rounded once. Beside 16-bit factors, every other operand may be f32.
///
/// A factor is read where it lies if its rows or its columns are contiguous, unless a copy with aligned rows saves more
/// time than it takes. Any other is first copied to scratch, and so is an operand whose leading axes do not merge into two.
/// An `a` of up to 16 rows may be copied unless it is contiguous along k.
///
/// ```
/// # use warpsmith::*;
/// let stream = Device::cpu().stream()?;
/// let x = stream.upload(&[1.0f32, 2.0], [1, 2])?;
/// let w = stream.upload(&[10.0f32, 1.0, -20.0, 3.0], [2, 2])?;
/// let bias = stream.upload(&[0.5f32, 0.5], [2])?;
/// let y = Matmul::new().bias(&bias).activation(Activation::Relu).forward(&stream, &x, w.t())?;
/// assert_eq!(stream.download(&y)?, [12.5, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Matmul<'a> {
    alpha: f64,
    beta: f64,
    /// `None` for the output's own contents.
    c: Option<RawView<'a>>,
    bias: Option<RawView<'a>>,
    activation: activation::Activation,
    /// For [`Self::activation_backward`].
    dact: Option<(Activation, RawView<'a>)>,
    tf32: bool,
    batch_invariant: bool,
}

impl Default for Matmul<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a> Matmul<'a> {
    /// The plain product.
    pub fn new() -> Self {
        Self {
            alpha: 1.0,
            beta: 0.0,
            c: None,
            bias: None,
            activation: activation::Activation::Identity,
            dact: None,
            tf32: false,
            batch_invariant: false,
        }
    }

    /// Scales the product.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Adds `beta * c`, where `c` broadcasts to the result's shape. If `beta` is 0, `c` is not read.
    pub fn add<C: Float>(self, beta: f64, c: impl Into<View<'a, C>>) -> Self {
        Self { beta, c: Some(c.into().raw()), ..self }
    }

    /// In place of [`add`](Self::add): adds `beta` times what the output holds. For the `_into` forms.
    pub fn accumulate(self, beta: f64) -> Self {
        Self { beta, c: None, ..self }
    }

    /// Adds `bias`, of shape `[n]`, to every row.
    pub fn bias<B: Float>(self, bias: impl Into<View<'a, B>>) -> Self {
        Self { bias: Some(bias.into().raw()), ..self }
    }

    /// Applies `activation` last.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation: activation.on_device(), ..self }
    }

    /// Takes the rounded result as the gradient of `activation(x)`, and gives that of `x`, which has the result's
    /// shape and type. That is [`gelu_backward`](crate::gelu_backward) of the result, say, but Hopper needs no second
    /// launch for a large 16-bit product with no other option.
    ///
    /// ```
    /// # use warpsmith::*;
    /// let stream = Device::cpu().stream()?;
    /// // The backward pass of `relu(x) @ w`.
    /// let x = stream.upload(&[-1.0f32, 1.0], [1, 2])?;
    /// let (w, dy) = (stream.upload(&[3.0f32, 4.0], [2, 1])?, stream.upload(&[10.0f32], [1, 1])?);
    /// let dx = Matmul::new().activation_backward(Activation::Relu, &x).forward(&stream, &dy, w.t())?;
    /// assert_eq!(stream.download(&dx)?, [0.0, 40.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn activation_backward<X: Float>(self, activation: Activation, x: impl Into<View<'a, X>>) -> Self {
        Self { dact: Some((activation, x.into().raw())), ..self }
    }

    /// Whether f32 factors may be cut to TF32's 10 bits of fraction, which lets Hopper's tensor cores multiply
    /// them. A factor that is not contiguous along k is then copied first. Other types and GPUs ignore it.
    pub fn tf32(self, allow: bool) -> Self {
        Self { tf32: allow, ..self }
    }

    /// Whether the bits of a row of the result depend on nothing but that row of each operand, and `b`: not on how many
    /// rows there are. k is then never split, which slows a small result of long sums.
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }

    /// The result, as a new tensor.
    pub fn forward<'x, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'x, T>>,
        b: impl Into<View<'x, T>>,
    ) -> Result<Tensor<T>> {
        let (a, b) = (a.into(), b.into());
        allocating(stream, OP, &self.new_shape(a.raw(), b.raw())?, |y| self.forward_into(stream, a, b, y))
    }

    /// Writes the result into `y`.
    pub fn forward_into<'x, T: Float, O: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'x, T>>,
        b: impl Into<View<'x, T>>,
        y: impl Into<ViewMut<'x, O>>,
    ) -> Result<()> {
        self.run(stream, &a.into().raw(), &b.into().raw(), &y.into().raw(), None)
    }

    /// The result, and the activation's input, which its backward pass takes.
    pub fn forward_saving<'x, T: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'x, T>>,
        b: impl Into<View<'x, T>>,
    ) -> Result<(Tensor<T>, Tensor<T>)> {
        let (a, b) = (a.into(), b.into());
        let shape = self.new_shape(a.raw(), b.raw())?;
        let mut saved = stream.allocate(OP, &shape)?;
        let y = allocating(stream, OP, &shape, |y| self.forward_saving_into(stream, a, b, y, &mut saved))?;
        Ok((y, saved))
    }

    /// Writes the result into `y`, and the activation's input into `pre_activation`.
    pub fn forward_saving_into<'x, T: Float, O: Float, P: Float>(
        &self,
        stream: &Stream,
        a: impl Into<View<'x, T>>,
        b: impl Into<View<'x, T>>,
        y: impl Into<ViewMut<'x, O>>,
        pre_activation: impl Into<ViewMut<'x, P>>,
    ) -> Result<()> {
        self.run(
            stream,
            &a.into().raw(),
            &b.into().raw(),
            &y.into().raw(),
            Some(&pre_activation.into().raw()),
        )
    }

    /// The shape of an output that is yet to be allocated.
    fn new_shape(&self, a: RawView, b: RawView) -> Result<Dims> {
        self.expect_no_accumulation()?;
        result_shape(OP, &a.layout().shape, &b.layout().shape)
    }

    fn expect_no_accumulation(&self) -> Result<()> {
        if self.c.is_none() && self.beta != 0.0 {
            return Err(Error::invalid(OP, "y", "a tensor to accumulate into (use `forward_into`)", "none"));
        }
        Ok(())
    }

    fn run(
        &self,
        stream: &Stream,
        a: &RawView,
        b: &RawView,
        y: &RawView,
        saved: Option<&RawView>,
    ) -> Result<()> {
        stream.call(OP, |call| {
            let (a, b, out) = (call.input("a", *a)?, call.input("b", *b)?, call.output("y", *y)?);
            let shape = result_shape(OP, &a.layout.shape, &b.layout.shape)?;
            let Some(mut problem) = self.checked(call, Problem::new(a, b, out), saved.copied(), &shape)?
            else {
                return Ok(());
            };
            problem.simplify(call)?;
            match self.dact.zip(problem.inputs[X].take()) {
                Some(((activation, _), (_, x))) => {
                    launch::run_dact(call, &problem, self.tf32, activation, &x)
                }
                None => launch::run(call, &problem, self.tf32),
            }
        })
    }

    /// `out = alpha * a @ b + bias + addend`, for another op, which has checked the matrices.
    pub(crate) fn multiply(
        &self,
        call: &mut Call,
        [a, b]: [Operand; 2],
        bias: Option<Operand>,
        addend: Option<Operand>,
        mut out: Operand,
    ) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        out.accumulate = false;
        let mut problem = Problem::new(a, b, out);
        problem.inputs[BIAS] = bias.map(|bias| (Kind::Columns, bias));
        problem.inputs[ADDEND] = addend.map(|addend| (Kind::Rows, addend));
        problem.scalars[0] = self.alpha;
        problem.simplify(call)?;
        launch::run(call, &problem, self.tf32)
    }

    /// The `plain` product with this epilogue, unless its result, which is to have this `shape`, is empty.
    fn checked<'p>(
        &self,
        call: &mut Call,
        plain: Problem<'p>,
        saved: Option<RawView>,
        shape: &[usize],
    ) -> Result<Option<Problem<'p>>> {
        let (out, mut addend) = (plain.out, call.optional_input("c", self.c)?);
        let bias = call.optional_input("bias", self.bias)?;
        let saved = call.optional_output("pre_activation", saved)?;
        let x = call.optional_input("x", self.dact.as_ref().map(|(_, x)| *x))?;

        if let Some(x) = x.as_ref().filter(|x| x.dtype != out.dtype) {
            return Err(call.invalid("x", out.dtype, x.dtype));
        }
        let results = || [&out].into_iter().chain([&addend, &bias, &saved].into_iter().flatten());
        let element = match plain.scales {
            Some(_) => results().map(|it| it.dtype).find(|it| it.size() == 2).unwrap_or(DType::Bf16),
            None => plain.element,
        };
        call.expect_in_range("alpha", self.alpha, element)?;
        call.expect_in_range("beta", self.beta, element)?;
        results().try_for_each(|operand| call.expect_type_or_wider(operand, element))?;
        call.expect_shapes([Some(&out), saved.as_ref(), x.as_ref()], shape)?;
        call.expect_shapes([bias.as_ref()], &shape[shape.len() - 1..])?;
        if let Some(addend) = &mut addend {
            call.broadcast_in_place(addend, shape)?;
        }
        if self.beta == 0.0 {
            addend = None;
        } else if addend.is_none() {
            addend = Some(call.input_or("c", None, &out)?);
        }

        let (mut inputs, mut scalars) = ([None; _], [0.0; _]);
        inputs[BIAS] = bias.map(|bias| (Kind::Columns, bias));
        inputs[ADDEND] = addend.map(|addend| (Kind::Rows, addend));
        inputs[X] = x.map(|x| (Kind::Rows, x));
        scalars[..2].copy_from_slice(&[self.alpha, self.beta]);
        let (activation, is_invariant) = (self.activation, self.batch_invariant);
        let problem = Problem { saved, inputs, scalars, activation, is_invariant, element, ..plain };
        Ok((!out.is_empty()).then_some(problem))
    }

    /// Has `multiply` compute the `plain` product of a linear layer with this epilogue, as one matrix.
    fn run_flat(
        &self,
        call: &mut Call,
        plain: Problem,
        shape: &[usize],
        multiply: impl FnOnce(&mut Call, &Problem) -> Result<()>,
    ) -> Result<()> {
        let Some(mut problem) = self.checked(call, plain, None, shape)? else { return Ok(()) };
        problem.flatten(call)?;
        let dact = self.dact.zip(problem.inputs[X].take());
        multiply(call, &problem)?;
        dact.map_or(Ok(()), |((activation, _), (_, x))| {
            launch::times_derivative(call, activation, &problem.out, &x)
        })
    }
}
