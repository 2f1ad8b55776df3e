//! Copies and fills inside a call.

use super::{Call, Operand};
use crate::kernels::copy::{COPY, FILL, FillArgs};
use crate::launch::ragged::RaggedCopy;
use crate::launch::transpose::Transposition;
use crate::launch::walk::{Operands, Order};
use crate::memory::{Access, UNPOOLED};
use crate::tensor::Layout;
use crate::{DType, Element, Result, bf16, f16};

impl Call<'_> {
    /// Copies between operands of one shape and type.
    pub fn copy(&mut self, from: &Operand, to: &Operand) -> Result<()> {
        self.expect_own(from, Access::Read)?;
        self.expect_own(to, Access::Write)?;
        self.expect_shape(to, &from.layout.shape)?;
        self.expect_type(to, from.dtype)?;
        if let Some(transposition) = Transposition::of(from, to) {
            return transposition.launch(self);
        }
        if let Some(copy) = RaggedCopy::of(from, to) {
            return copy.launch(self);
        }
        let operands = Operands { inputs: [from], outputs: [Some(to)], order: Order::Fastest };
        // SAFETY: the kernel moves elements of the operands' size.
        unsafe { operands.launch(self, &COPY, to.dtype.on_device().bits(), |walk| walk) }
    }

    /// Sets every element of `y` to the bits of `value`, which is no wider than one, and is repeated to fill it.
    /// So `0u8` gives zeros in any type, and `u8::MAX` NaN in any float.
    pub fn fill<T: Element>(&mut self, value: T, y: &Operand) -> Result<()> {
        self.fill_bytes(bytemuck::bytes_of(&value), y)
    }

    /// Ones of a float type in scratch, whose product with a matrix is the sum of its rows.
    pub fn ones(&mut self, dtype: DType, shape: &[usize]) -> Result<Operand> {
        let ones = self.scratch(dtype, shape)?;
        match dtype {
            DType::F16 => self.fill(f16::ONE, &ones),
            DType::Bf16 => self.fill(bf16::ONE, &ones),
            DType::F32 => self.fill(1f32, &ones),
            _ => self.fill(1f64, &ones),
        }
        .map(|()| ones)
    }

    fn fill_bytes(&mut self, value: &[u8], y: &Operand) -> Result<()> {
        self.expect_own(y, Access::Write)?;
        if value.len() > y.dtype.size() {
            return Err(self.invalid(y.name, format!("elements of at least {} bytes", value.len()), y.dtype));
        }
        let bits = u64::from_le_bytes(std::array::from_fn(|byte| value[byte % value.len()]));
        let operands = Operands { inputs: [], outputs: [Some(y)], order: Order::Fastest };
        // SAFETY: the kernel writes elements of the operand's size.
        unsafe { operands.launch(self, &FILL, y.dtype.on_device().bits(), |walk| FillArgs { walk, bits }) }
    }

    /// A dense copy of `input` in scratch, for a layout that no kernel reads.
    pub fn dense_copy(&mut self, input: &Operand) -> Result<Operand> {
        let dense = Operand { name: input.name, ..self.scratch(input.dtype, &input.shape())? };
        self.copy(input, &dense)?;
        Ok(dense)
    }

    /// Dense scratch that is copied to `output` as the call ends, for a layout that no kernel writes. It
    /// starts with the output's contents if they are accumulated into, or if `keep` asks for them.
    pub fn staged(&mut self, output: &Operand, keep: bool) -> Result<Operand> {
        let dense = match keep || output.accumulate {
            true => self.dense_copy(output)?,
            false => self.scratch(output.dtype, &output.shape())?,
        };
        self.write_backs.push((dense, Operand { accumulate: false, ..*output }));
        Ok(Operand { name: output.name, accumulate: output.accumulate, ..dense })
    }

    /// In a run that is set up for compute-sanitizer, fills `output` with NaN. Its initcheck does not see TMA's
    /// stores, and takes a `cp.async` of part of a pack for a read of all of it.
    #[inline]
    pub fn prefill_for_initcheck(&mut self, output: &Operand) -> Result<()> {
        let is_plan = self.recording.as_ref().is_some_and(|recording| recording.memory.is_none());
        if *UNPOOLED && !is_plan { self.fill(u8::MAX, output) } else { Ok(()) }
    }

    /// Safe code can keep an operand past its call, and change its layout. So what launches safely checks it first.
    fn expect_own(&self, operand: &Operand, access: Access) -> Result<()> {
        let Layout { shape, strides, offset } = &operand.layout;
        if operand.call != self.id || operand.access < access {
            let expected =
                if access == Access::Write { "an output of this call" } else { "an operand of this call" };
            return Err(self.invalid(operand.name, expected, "another"));
        }
        let is_inside =
            Layout::strided(shape, strides, *offset, operand.storage_bytes / operand.dtype.size()).is_ok();
        if !is_inside || !operand.base.is_multiple_of(operand.dtype.size() as u64) {
            return Err(self.invalid(
                operand.name,
                "a layout inside its tensor",
                format!("{:?}", operand.layout),
            ));
        }
        Ok(())
    }
}
