//! The checks that ops make of their operands, with errors that name both.

use super::{Call, Operand};
use crate::{DType, Device, Error, Result};
use std::fmt::Display;

impl Call<'_> {
    /// A refusal of `operand`, in the form of every op's.
    pub fn invalid(&self, operand: &'static str, expected: impl Display, found: impl Display) -> Error {
        Error::invalid(self.op, operand, expected, found)
    }

    pub(crate) fn expect_device(&self, operand: &'static str, device: &Device) -> Result<()> {
        self.stream.expect_device(self.op, operand, device)
    }

    /// `operand` has `shape`.
    #[inline]
    pub fn expect_shape(&self, operand: &Operand, shape: &[usize]) -> Result<()> {
        if *operand.layout.shape == *shape {
            return Ok(());
        }
        Err(self.invalid(operand.name, format!("shape {shape:?}"), operand.shape()))
    }

    /// Each operand that is present has `shape`.
    pub fn expect_shapes<const N: usize>(
        &self,
        operands: [Option<&Operand>; N],
        shape: &[usize],
    ) -> Result<()> {
        operands.into_iter().flatten().try_for_each(|operand| self.expect_shape(operand, shape))
    }

    /// `operand` holds `dtype`.
    #[inline]
    pub fn expect_type(&self, operand: &Operand, dtype: DType) -> Result<()> {
        if operand.dtype == dtype { Ok(()) } else { Err(self.invalid(operand.name, dtype, operand.dtype)) }
    }

    /// `operand` has the activations' type, or is f32 beside 16-bit activations.
    pub fn expect_type_or_wider(&self, operand: &Operand, activations: DType) -> Result<()> {
        match activations.real() {
            wide if operand.dtype == activations || operand.dtype == wide => Ok(()),
            wide if wide == activations => Err(self.invalid(operand.name, activations, operand.dtype)),
            wide => Err(self.invalid(operand.name, format!("{activations} or {wide}"), operand.dtype)),
        }
    }

    /// `operand`, which holds floats, is not f64.
    pub fn expect_f32_or_narrower(&self, operand: &Operand) -> Result<()> {
        match operand.dtype {
            DType::F64 => Err(self.invalid(operand.name, "f16, bf16 or f32", DType::F64)),
            _ => Ok(()),
        }
    }

    /// A norm's `eps` is finite, and not negative.
    #[inline]
    pub fn expect_eps(&self, eps: f64) -> Result<()> {
        match eps >= 0.0 && eps.is_finite() {
            true => Ok(()),
            false => Err(self.invalid("eps", "a finite number that is not negative", eps)),
        }
    }

    /// Refuses a finite `factor` that arithmetic on `dtype` would take for infinite, and so turn a 0 into NaN.
    #[inline]
    pub fn expect_in_range(&self, name: &'static str, factor: f64, dtype: DType) -> Result<()> {
        if dtype.real() == DType::F32 && factor.is_finite() && (factor as f32).is_infinite() {
            return Err(self.invalid(name, "a number that is finite in f32", format!("{factor:e}")));
        }
        Ok(())
    }

    /// `operand`, repeated to fill `shape`.
    pub fn broadcast(&self, operand: &Operand, shape: &[usize]) -> Result<Operand> {
        let mut wide = *operand;
        self.broadcast_in_place(&mut wide, shape).map(|()| wide)
    }

    /// [`Call::broadcast`], with no copy of the operand.
    #[inline]
    pub fn broadcast_in_place(&self, operand: &mut Operand, shape: &[usize]) -> Result<()> {
        if *operand.layout.shape != *shape {
            operand.layout = operand.layout.broadcast(self.op, operand.name, shape)?;
        }
        Ok(())
    }
}
