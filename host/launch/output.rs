//! Outputs whose type kernels learn at run time.

use crate::call::Operand;
use warpsmith_kernels::output::Output;

/// An operand of floats, from its first element on.
pub fn output(operand: &Operand) -> Output {
    Output { base: operand.pointer(), element: operand.dtype.on_device(), accumulate: operand.accumulate }
}
