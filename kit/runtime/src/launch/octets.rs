//! Operands for kernels that take rows [eight elements at a time](warpsmith_blocks::octets).

use crate::Result;
use crate::call::{Call, Operand};
use warpsmith_blocks::element::PACK_BYTES;
use warpsmith_blocks::octets::{OCTET, Octets};

impl Operand {
    /// The stride from one matrix to the next, if the leading axes merge.
    fn batch_stride(&self) -> Option<usize> {
        let axes = 0..self.rank().saturating_sub(2);
        let is_one_matrix = self.layout.shape[axes.clone()].iter().all(|&size| size == 1);
        if is_one_matrix { Some(0) } else { self.layout.merged_stride(axes) }
    }

    /// As a batch of matrices.
    ///
    /// # Panics
    ///
    /// If the axes ahead of its last two do not merge.
    pub fn octets(&self) -> Octets {
        let mut axes =
            self.layout.axes().rev().map(|(size, stride)| (size, if size > 1 { stride } else { 0 }));
        let [(width, column), (_, row)] = [(); 2].map(|()| axes.next().unwrap_or((1, 0)));
        let (matrix, size) = (self.batch_stride().expect("the leading axes merge"), self.dtype.size());
        let offsets = self.address() as usize | ((matrix | row) * size);
        let is_packed = column == 1
            && width.is_multiple_of(OCTET)
            && offsets.is_multiple_of(PACK_BYTES.min(OCTET * size));
        Octets { start: self.pointer(), strides: [matrix, row, column], width, is_packed }
    }
}

impl Call<'_> {
    /// [`Operand::octets`] of `input`, or of a copy if its leading axes do not merge.
    pub fn octets_to_read(&mut self, input: &Operand) -> Result<Octets> {
        Ok(if input.batch_stride().is_some() { *input } else { self.dense_copy(input)? }.octets())
    }

    /// The same for an `output`, with scratch in its place.
    pub fn octets_to_write(&mut self, output: &Operand) -> Result<Octets> {
        Ok(if output.batch_stride().is_some() { *output } else { self.staged(output, false)? }.octets())
    }
}

#[cfg(test)]
mod tests {
    use crate::{Device, Result, f16};

    #[test]
    fn aligned_rows_of_whole_octets_are_packed() -> Result<()> {
        let stream = Device::cpu().stream()?;
        let x = stream.zeros::<f16>([2, 3, 24])?;
        let (matrix, narrow, shifted) = (x.select(0, 1)?, x.slice(2, ..12)?, x.slice(2, 4..12)?);
        let views = [x.view(), matrix, matrix.select(0, 2)?, narrow, shifted, x.t()];
        let is_packed =
            |view| stream.call("test", |call| Ok(call.input("x", view)?.octets().is_packed)).unwrap();
        assert_eq!(views.map(is_packed), [true, true, true, false, false, false]);
        Ok(())
    }
}
