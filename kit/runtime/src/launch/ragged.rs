//! Copies between views whose rows are contiguous, but not made of aligned packs.

use crate::Result;
use crate::call::{Call, Operand};
use crate::kernels::copy::{RAGGED_COPY, RAGGED_SLOTS, RAGGED_THREADS, RaggedArgs};
use crate::launch::walk::paired_axes;
use warpsmith_blocks::chunk::InTransit;
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::element::PACK_BYTES;
use warpsmith_blocks::nest::Nest;
use warpsmith_simt::Geometry;

/// Shorter rows are mostly edges, which go one by one anyway.
const FEWEST_ROW_BYTES: usize = 2 * PACK_BYTES;

/// Such a copy.
pub struct RaggedCopy(RaggedArgs);

impl RaggedCopy {
    /// The copy between operands of one shape and type, if they are such views. Wider elements do well one by one.
    pub fn of(from: &Operand, to: &Operand) -> Option<Self> {
        let size = to.dtype.size();
        if size != 2 || to.is_empty() {
            return None;
        }
        let mut axes = paired_axes(from, to).map(|(len, strides)| (len, strides.map(|stride| stride * size)));
        let row_bytes = size * axes.next().filter(|(_, strides)| *strides == [size; 2])?.0;
        let alignment = |side: usize, operand: &Operand| {
            let bits =
                axes.clone().fold(operand.address() as usize, |bits, (_, strides)| bits | strides[side]);
            1usize << (bits | PACK_BYTES).trailing_zeros()
        };
        let (from_alignment, to_alignment) = (alignment(0, from), alignment(1, to));
        // A walk takes one long row in packs, and then its tail.
        let ends_well = row_bytes.is_multiple_of(PACK_BYTES) || axes.clone().next().is_none();
        if row_bytes < FEWEST_ROW_BYTES || from_alignment.min(to_alignment) == PACK_BYTES && ends_well {
            return None;
        }
        let (rows, row_chunks) = (Nest::new(axes), InTransit::chunks(row_bytes, to_alignment));
        let (bases, chunks) = ([from.pointer(), to.pointer()], rows.points() * row_chunks);
        Some(Self(RaggedArgs { bases, rows, row_bytes, row_chunks: Divisor::new(row_chunks), chunks }))
    }

    pub fn launch(self, call: &mut Call) -> Result<()> {
        let blocks = call.blocks(self.0.chunks.div_ceil(RAGGED_SLOTS * RAGGED_THREADS as usize))?;
        // SAFETY: the rows cover the operands once, and each thread writes only its chunk's bytes of its row.
        unsafe { call.launch(RAGGED_COPY, Geometry::new(blocks, RAGGED_THREADS), &self.0) }
    }
}
