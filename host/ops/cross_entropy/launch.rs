//! Choosing a cross-entropy kernel by the width of the rows, and launching it.

use crate::call::{Call, Operand};
use crate::launch::rows::{RowGrid, RowShape};
use crate::{DType, Result};
use warpsmith_kernels::block::REDUCTION_BYTES;
use warpsmith_kernels::cross_entropy::targets::{COUNT_THREADS, CountArgs, Targets};
use warpsmith_kernels::cross_entropy::wide::{self, Packs};
use warpsmith_kernels::cross_entropy::{Args, COUNT, NARROW, Problem, WIDE};
use warpsmith_kernels::element::{PACK_BYTES, Type};
use warpsmith_simt::{Arch, Geometry, Global};

/// A row that is wider than this, once it is widened, goes to shared memory rather than to registers.
const MOST_HELD_BYTES: usize = 32 << 10;

/// A kernel for some rows, and its grid.
pub struct Launch {
    /// What the kernel needs of its rows.
    pub shape: RowShape,
    kernel: Kernel,
}

enum Kernel {
    Narrow(RowGrid<Args>),
    Wide(Geometry, Packs),
}

impl Launch {
    pub fn choose(call: &Call, logits: &Operand, has_gradient: bool) -> Result<Self> {
        let shape = RowShape::of(logits, 1);
        if shape.width * shape.dtype.real().size() <= MOST_HELD_BYTES {
            return Ok(Self { shape, kernel: Kernel::Narrow(shape.grid(call, &NARROW)?) });
        }
        let whole = i32::try_from(shape.width / shape.dtype.lanes())
            .map_err(|_| call.invalid(logits.name, "rows of less than 32 GiB", logits.shape()))?;
        // The least that any GPU of the kind lets a block have.
        let most_bytes = if call.arch() == Arch::Sm90 { 227 << 10 } else { 99 << 10 };
        // Small blocks hide each other's reductions, unless a row's cache leaves room for only one.
        let threads = if whole as usize * PACK_BYTES > 110 << 10 { wide::THREADS } else { wide::THREADS / 2 };
        let packs = Packs::new(whole as u32, threads, if has_gradient { most_bytes } else { 0 });
        let geometry = Geometry {
            shared_bytes: packs.shared_bytes(),
            ..Geometry::new(call.blocks(shape.rows)?, threads)
        };
        Ok(Self { shape: RowShape { packed: false, ..shape }, kernel: Kernel::Wide(geometry, packs) })
    }

    /// # Safety
    ///
    /// The logits and their gradient are operands of this call with the shape's rows, and the vectors have an element
    /// for each.
    pub unsafe fn run(self, call: &mut Call, problem: Problem) -> Result<()> {
        let RowShape { dtype, width, .. } = self.shape;
        // SAFETY: each row goes to one team or block, which keeps inside its width.
        unsafe {
            match self.kernel {
                Kernel::Narrow(grid @ RowGrid { teams, .. }) => grid.launch(call, &Args { teams, problem }),
                Kernel::Wide(geometry, packs) => call.launch(
                    WIDE.get(dtype.on_device(), ()),
                    geometry,
                    &wide::Args { problem, width, packs },
                ),
            }
        }
    }
}

/// Counts the `len` targets that are not ignored, into scratch.
pub fn count(call: &mut Call, targets: Targets, len: usize) -> Result<Global<u64>> {
    let count = call.scratch(DType::I64, &[])?.pointer();
    let geometry = Geometry { shared_bytes: REDUCTION_BYTES, ..Geometry::new(1, COUNT_THREADS) };
    // SAFETY: there are so many targets, and one thread writes the count.
    unsafe { call.launch(COUNT.get(Type::U64, ()), geometry, &CountArgs { targets, len, count })? };
    Ok(count)
}
