//! Products whose epilogue is the caller's formula.

use super::problem::{Formula, Problem};
use super::{launch, result_shape};
use crate::{Float, Result, Stream, View};
use warpsmith_blocks::formula::{Kind, OfProduct};
use warpsmith_runtime::kit::{Arguments, Checked};

/// Writes `formula` of each sum of `a @ b` into `outputs`. See [`matmul_formulas!`](crate::kit::blocks::matmul_formulas).
///
/// The factors are those of [`matmul`](crate::matmul), and the result's shape and their type give those of every
/// other operand, by its [`Kind`]. Any strides will do. [`InPlace`](crate::InPlace) reads the first output.
///
/// With 16-bit factors the formula is part of the product's kernel. With f32 or f64 it is a second launch, and the sums
/// pass through scratch.
pub fn matmul_map<'a, T: Float, const I: usize, const O: usize>(
    stream: &Stream,
    formula: &OfProduct<I, O>,
    (a, b): (impl Into<View<'a, T>>, impl Into<View<'a, T>>),
    inputs: impl Arguments<'a, I>,
    scalars: impl AsRef<[f64]>,
    outputs: impl Arguments<'a, O>,
) -> Result<()> {
    let signature = formula.signature();
    stream.call(signature.name, |call| {
        let (a, b) = (call.input("a", a.into())?, call.input("b", b.into())?);
        let shape = result_shape(signature.name, &a.layout.shape, &b.layout.shape)?;
        let (inputs, outputs, rows) = (inputs.into_views(), outputs.into_views(), Some((a.dtype, shape)));
        let Checked { inputs, scalars, outputs } =
            Checked::new(call, signature, inputs, scalars.as_ref(), outputs, rows)?;
        if outputs[0].is_empty() {
            return Ok(());
        }
        let inputs = std::array::from_fn(|index| {
            let (mut input, (_, kind)) = (*inputs.get(index)?, signature.inputs[index]);
            if kind == Kind::PerRow {
                input.layout.shape = shape;
                input.layout.strides.push(0);
            }
            Some((kind, input))
        });
        let (out, saved, formula) = (outputs[0], outputs.get(1).copied(), Formula::Own(formula));
        let mut problem = Problem { saved, inputs, scalars, formula, ..Problem::new(a, b, out) };
        problem.simplify(call)?;
        launch::run(call, &problem, false)
    })
}
