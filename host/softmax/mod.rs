//! Softmax and log-softmax.

mod masked;
mod split;

pub use masked::*;

use crate::{Float, Gradient, Input, Result, Stream, Tensor, View, ViewMut};
use warpsmith_blocks::kernel::Family;
use warpsmith_blocks::real::Scalar;
use warpsmith_blocks::row::{Mapping, Teams};
use warpsmith_kernels::softmax::{BACKWARD, BackwardArgs, FORWARD, ForwardArgs, LOG_BACKWARD, LOG_FORWARD};
use warpsmith_runtime::kit::{Call, Operand, RawGradient, RawView, RowShape, allocating};

/// A cluster that caches a larger row has a multiprocessor for each block, which idles while it loads.
const MOST_CACHED_BYTES: [usize; 2] = [1450 << 10, 1750 << 10];

/// A pass's family, and whether it is log-softmax's. Each op names its own, so that a program links no other.
type Kernels<Args> = (&'static Family<Args, Mapping>, bool);

/// Declares both forms of a forward pass, and of its backward pass.
macro_rules! passes {
    (
        is_log = $is_log:literal, $forward_family:ident, $backward_family:ident;
        $(#[$doc:meta])* $name:ident, $into:ident;
        $(#[$backward_doc:meta])* $backward:ident, $backward_into:ident;
    ) => {
        $(#[$doc])*
        pub fn $name<'a, T: Float>(stream: &Stream, x: impl Into<View<'a, T>>, axis: usize) -> Result<Tensor<T>> {
            let x = x.into();
            allocating(stream, stringify!($name), x.shape(), |y| $into(stream, x, axis, y))
        }

        #[doc = concat!("Writes [`", stringify!($name), "`] into `y`.")]
        pub fn $into<'a, T: Float>(
            stream: &Stream,
            x: impl Into<Input<'a, T>>,
            axis: usize,
            y: impl Into<ViewMut<'a, T>>,
        ) -> Result<()> {
            forward(stream, stringify!($name), (&$forward_family, $is_log), x.into().raw(), axis, y.into().raw())
        }

        $(#[$backward_doc])*
        pub fn $backward<'a, T: Float>(
            stream: &Stream,
            dy: impl Into<View<'a, T>>,
            y: impl Into<View<'a, T>>,
            axis: usize,
        ) -> Result<Tensor<T>> {
            let (dy, y) = (dy.into(), y.into());
            allocating(stream, stringify!($backward), y.shape(), |dx| $backward_into(stream, dy, y, axis, dx))
        }

        #[doc = concat!("Writes [`", stringify!($backward), "`] into `dx`.")]
        pub fn $backward_into<'a, T: Float>(
            stream: &Stream,
            dy: impl Into<Input<'a, T>>,
            y: impl Into<View<'a, T>>,
            axis: usize,
            dx: impl Into<Gradient<'a, T>>,
        ) -> Result<()> {
            let backward = Backward { op: stringify!($backward), kernels: (&$backward_family, $is_log), scale: 1.0 };
            backward.run(stream, dy.into().raw(), y.into().raw(), axis, dx.into().raw())
        }
    };
}

passes! {
    is_log = false, FORWARD, BACKWARD;

    /// `exp(x) / sum(exp(x))` along `axis`. A row of only -inf gives NaN, as in PyTorch.
    ///
    /// ```
    /// # use warpsmith::*;
    /// let stream = Device::cpu().stream()?;
    /// let x = stream.upload(&[1000.0f32, 1000.0, 3.0, f32::NEG_INFINITY], [2, 2])?;
    /// assert_eq!(stream.download(&softmax(&stream, &x, 1)?)?, [0.5, 0.5, 1.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    softmax, softmax_into;

    /// The gradient of [`softmax`]'s input, from its output `y`: `y * (dy - sum(dy * y))`.
    ///
    /// ```
    /// # use warpsmith::*;
    /// let stream = Device::cpu().stream()?;
    /// let (y, dy) = (stream.upload(&[0.5f32, 0.5], [2])?, stream.upload(&[4.0, 0.0], [2])?);
    /// assert_eq!(stream.download(&softmax_backward(&stream, &dy, &y, 0)?)?, [1.0, -1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    softmax_backward, softmax_backward_into;
}

passes! {
    is_log = true, LOG_FORWARD, LOG_BACKWARD;

    /// `x - log(sum(exp(x)))` along `axis`.
    ///
    /// ```
    /// # use warpsmith::*;
    /// let stream = Device::cpu().stream()?;
    /// let x = stream.upload(&[-1e7f32; 2], [2])?;
    /// let y = stream.download(&log_softmax(&stream, &x, 0)?)?;
    /// assert!((y[0] - 0.5f32.ln()).abs() < 1e-6);
    /// # Ok::<(), Error>(())
    /// ```
    log_softmax, log_softmax_into;

    /// The gradient of [`log_softmax`]'s input, from its output `y`: `dy - exp(y) * sum(dy)`.
    ///
    /// ```
    /// # use warpsmith::*;
    /// let stream = Device::cpu().stream()?;
    /// let (y, dy) = (stream.upload(&[0.0, f32::NEG_INFINITY], [2])?, stream.upload(&[1.0, 2.0], [2])?);
    /// assert_eq!(stream.download(&log_softmax_backward(&stream, &dy, &y, 0)?)?, [-2.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    log_softmax_backward, log_softmax_backward_into;
}

/// The operands, which must have the first one's shape, with `axis` last.
fn along<const N: usize>(call: &Call, axis: usize, operands: [Operand; N]) -> Result<[Operand; N]> {
    let layout = operands[0].layout;
    layout.expect_axis(call.op(), axis)?;
    call.expect_shapes(operands.each_ref().map(Some), &layout.shape)?;
    Ok(operands.map(|operand| operand.with(operand.layout.with_last(axis))))
}

fn forward(
    stream: &Stream,
    op: &'static str,
    kernels: Kernels<ForwardArgs>,
    x: Option<RawView>,
    axis: usize,
    y: RawView,
) -> Result<()> {
    stream.call(op, |call| {
        let y = call.output("y", y)?;
        let x = call.input_or("x", x, &y)?;
        let [x, y] = along(call, axis, [x, y])?;
        if x.is_empty() {
            return Ok(());
        }
        let shape = RowShape::of(&x, 1);
        let (x, y) = (shape.input(call, &x)?, shape.output(call, &y)?);
        // SAFETY: both operands have the shape's rows.
        unsafe { launch(call, shape, kernels, |teams| ForwardArgs { teams, x, y }) }
    })
}

/// # Safety
///
/// `pass` has operands of this call with the shape's rows, which are not empty.
unsafe fn launch<P: split::Pass>(
    call: &mut Call,
    shape: RowShape,
    (family, is_log): Kernels<P>,
    pass: impl Fn(Teams) -> P,
) -> Result<()> {
    if shape.is_better_split(call, family, MOST_CACHED_BYTES) {
        // SAFETY: the caller vouches for it.
        return unsafe { split::launch(call, shape, is_log, pass) };
    }
    let grid = shape.grid(call, family)?;
    let args = pass(grid.teams);
    // SAFETY: likewise.
    unsafe { grid.launch(call, &args) }
}

struct Backward {
    pub op: &'static str,
    pub kernels: Kernels<BackwardArgs>,
    pub scale: f64,
}

impl Backward {
    pub fn run(
        &self,
        stream: &Stream,
        dy: Option<RawView>,
        y: RawView,
        axis: usize,
        dx: RawGradient,
    ) -> Result<()> {
        stream.call(self.op, |call| {
            let dx = call.gradient("dx", dx)?;
            let (dy, y) = (call.input_or("dy", dy, &dx)?, call.input("y", y)?);
            call.expect_in_range("scale", self.scale, y.dtype)?;
            let [y, dy, dx] = along(call, axis, [y, dy, dx])?;
            if y.is_empty() {
                return Ok(());
            }
            let shape = RowShape::of(&y, 1);
            let (y, dy, dx) =
                (shape.input(call, &y)?, shape.input(call, &dy)?, shape.gradient(call, Some(&dx))?);
            let scale = Scalar::new(self.scale);
            // SAFETY: all three operands have the shape's rows.
            unsafe { launch(call, shape, self.kernels, |teams| BackwardArgs { teams, y, dy, dx, scale }) }
        })
    }
}
