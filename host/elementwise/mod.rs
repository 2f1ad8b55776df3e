//! Elementwise ops: what they all do with their operands, and the macro that declares them.

/// Declares ops that share a signature, each with its allocating form, its `_into` form and its example.
///
/// The heading gives the operands, with their types in the `_into` form, and the rule for their [`Shapes`]. An op
/// gives its two names, its f64 parameters, its [`Formula`], and an example with two elements in each operand.
macro_rules! elementwise_ops {
    ($inputs:tt -> $output:ident: $target:ident, $shapes:ident;
        $($(#[$doc:meta])* $name:ident, $into:ident $parameters:tt = $formula:expr,
            example $example:tt = $result:tt;)*
    ) => {$(
        elementwise_ops!(@op $(#[$doc])* $name, $into, $inputs, $parameters, $output: $target, $shapes, $formula,
            $example, $result);
    )*};
    (@op $(#[$doc:meta])* $name:ident, $into:ident, ($($input:ident: $source:ident),+), ($($parameter:ident),*),
        $output:ident: $target:ident, $shapes:ident, $formula:expr,
        ($($data:tt),+ $(; $($argument:expr),+)?), $result:tt
    ) => {
        $(#[$doc])*
        ///
        #[doc = elementwise_ops!(@doc $shapes)]
        /// f16 and bf16 are computed in f32 and rounded once. NaN and the infinities give PyTorch's results.
        ///
        /// ```
        /// # use warpsmith::*;
        /// let stream = Device::cpu().stream()?;
        $(#[doc = concat!(
            " let ", stringify!($input), " = stream.upload::<f32>(&", stringify!($data), ", [2])?;"
        )])+
        #[doc = concat!(
            " let result = stream.download(&", stringify!($name), "(&stream", $(", &", stringify!($input),)+
            $($(", ", stringify!($argument),)+)? ")?)?;"
        )]
        #[doc = concat!(" let expected = ", stringify!($result), ";")]
        /// assert!((0..2).all(|i| (result[i] - expected[i]).abs() < 1e-4));
        /// # Ok::<(), Error>(())
        /// ```
        pub fn $name<'a, T: Float>(
            stream: &Stream,
            $($input: impl Into<View<'a, T>>,)+
            $($parameter: f64,)*
        ) -> Result<Tensor<T>> {
            $(let $input: View<T> = $input.into();)+
            let shape = Shapes::$shapes.output(stringify!($name), &[$($input.shape()),+])?;
            allocating(stream, stringify!($name), &shape, |out| $into(stream, $($input,)+ $($parameter,)* out))
        }

        #[doc = concat!("Writes [`", stringify!($name), "`] into `", stringify!($output), "`, which has the result's shape.")]
        pub fn $into<'a, T: Float>(
            stream: &Stream,
            $($input: impl Into<$source<'a, T>>,)+
            $($parameter: f64,)*
            $output: impl Into<$target<'a, T>>,
        ) -> Result<()> {
            const I: usize = [$(stringify!($input)),+].len();
            // Without a type parameter, this is compiled once and here, not in each caller's crate.
            fn run(
                formula: Formula<I, 1>,
                stream: &Stream,
                inputs: &super::Inputs<I>,
                output: &super::Output,
            ) -> Result<()> {
                formula.run(stream, stringify!($name), Shapes::$shapes, inputs, output)
            }
            let inputs = [$((stringify!($input), $input.into().raw().into())),+];
            let output = (stringify!($output), $output.into().raw().into());
            run($formula, stream, &inputs, &output)
        }
    };
    (@doc Equal) => { " Every operand has the result's shape." };
    (@doc Broadcast) => { " The shapes broadcast against each other, as in NumPy." };
    (@doc Bias) => { " `bias` has one axis, as long as the last of `x`, and the same element type." };
}

mod activation;
mod arithmetic;
mod gated;
mod ids;

pub use activation::*;
pub use arithmetic::*;
pub use gated::*;
pub use ids::*;

use crate::{Error, Result, Stream};
use warpsmith_blocks::formula::SCALARS;
use warpsmith_blocks::formula::elementwise::Args;
use warpsmith_blocks::kernel::Family;
use warpsmith_blocks::walk::Width;
use warpsmith_runtime::kit::{Call, Dims, Operand, Operands, Order, RawGradient, RawView, broadcast_shapes};

/// How the shapes of an op's inputs must fit together.
#[derive(Clone, Copy)]
enum Shapes {
    Equal,
    /// `a` and `b` broadcast against each other.
    Broadcast,
    /// `bias` lies along the last axis of `x`.
    Bias,
}

impl Shapes {
    /// The shape of the result.
    fn output(self, op: &'static str, inputs: &[&[usize]]) -> Result<Dims> {
        match (self, inputs) {
            (Self::Broadcast, &[a, b]) => broadcast_shapes(a, b).ok_or_else(|| {
                Error::invalid(op, "b", format!("a shape that broadcasts with {a:?}"), Dims::from(b))
            }),
            (Self::Bias, &[[], _]) => Err(Error::invalid(op, "x", "at least one axis", Dims::default())),
            (Self::Bias, &[&[.., width], bias]) if bias != [width] => {
                Err(Error::invalid(op, "bias", format!("shape [{width}]"), Dims::from(bias)))
            }
            _ => Ok(inputs[0].into()),
        }
    }
}

/// Operands come with their names. An input without a view is the output.
type Inputs<'a, const I: usize> = [(&'static str, Option<RawView<'a>>); I];
type Output<'a> = (&'static str, RawGradient<'a>);

/// A kernel family with `I` inputs and `O` outputs, and the values of its parameters.
struct Formula<const I: usize, const O: usize> {
    family: &'static Family<Args<I, O>, Width>,
    scalars: [f64; SCALARS],
    /// The name of the first scalar, if the caller gave it and it multiplies.
    factor: Option<&'static str>,
}

impl<const I: usize, const O: usize> Formula<I, O> {
    fn of(family: &'static Family<Args<I, O>, Width>) -> Self {
        Self { family, scalars: [0.0; SCALARS], factor: None }
    }

    fn with_factor(self, name: &'static str, scalars: &[f64]) -> Self {
        Self { factor: Some(name), ..self.with(scalars) }
    }

    fn with(mut self, scalars: &[f64]) -> Self {
        self.scalars[..scalars.len()].copy_from_slice(scalars);
        self
    }

    /// The operands have one shape and type.
    fn launch(&self, call: &mut Call, inputs: [&Operand; I], outputs: [Option<&Operand>; O]) -> Result<()> {
        self.factor
            .iter()
            .try_for_each(|name| call.expect_in_range(name, self.scalars[0], inputs[0].dtype))?;
        let (operands, scalars) = (Operands { inputs, outputs, order: Order::Fastest }, self.scalars);
        // SAFETY: a formula's kernel takes every operand as its element type.
        unsafe {
            operands.launch(call, self.family, inputs[0].dtype.on_device(), |walk| Args { walk, scalars })
        }
    }
}

impl<const I: usize> Formula<I, 1> {
    fn run(
        &self,
        stream: &Stream,
        op: &'static str,
        shapes: Shapes,
        views: &Inputs<I>,
        output: &Output,
    ) -> Result<()> {
        debug_assert!(Args::<I, 1>::CAN_ACCUMULATE || !output.1.accumulate);
        stream.call(op, |call| {
            let output = call.gradient(output.0, output.1)?;
            let mut inputs = [output; I];
            for (input, &(name, view)) in inputs.iter_mut().zip(views) {
                *input = call.input_or(name, view, &output)?;
            }
            let shape = shapes.output(op, &inputs.each_ref().map(|input| &*input.layout.shape))?;
            call.expect_shape(&output, &shape)?;
            for input in &mut inputs {
                match shapes {
                    Shapes::Equal => call.expect_shape(input, &shape)?,
                    Shapes::Broadcast | Shapes::Bias => call.broadcast_in_place(input, &shape)?,
                }
            }
            self.launch(call, inputs.each_ref(), [Some(&output)])
        })
    }
}
