//! The gradient of an embedding's table.

use super::expect_rows;
use super::sort::sort;
use crate::{DType, Error, Result, Stream};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::output::Output;
use warpsmith_blocks::row::Rows;
use warpsmith_kernels::embedding::BACKWARD;
use warpsmith_kernels::embedding::backward::{Args, LEAD, SLOTS, THREADS, blocks_per_sm, items};
use warpsmith_runtime::kit::{Dims, Operand, RawGradient, RawView};
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Geometry, Global};

pub const OP: &str = "embedding_backward";
/// One thread may have to add up the whole top level.
const MOST_ITEMS_AT_THE_TOP: usize = 128;
/// With more rows than this for each id, zeroing the whole table first wastes little.
const MOST_ROWS_AN_ID: usize = 8;

pub fn table_shape(dy: &[usize], ids: &[usize], rows: usize) -> Result<Vec<usize>> {
    let refusal = || Error::invalid(OP, "dy", format!("a shape that starts with {ids:?}"), Dims::from(dy));
    Ok([&[rows], dy.strip_prefix(ids).ok_or_else(refusal)?].concat())
}

pub fn run(stream: &Stream, dy: RawView, ids: RawView, dtable: RawGradient) -> Result<()> {
    stream.call(OP, |call| {
        let (dy, ids, dtable) =
            (call.input("dy", dy)?, call.input("ids", ids)?, call.gradient("dtable", dtable)?);
        expect_rows(call, &dy, &dtable, &ids)?;
        call.expect_type_or_wider(&dtable, dy.dtype)?;
        let (len, limit) = (ids.len(), dtable.shape()[0]);
        let checked = call.ids(&ids, limit)?;
        if len == 0 {
            return if dtable.accumulate { Ok(()) } else { call.fill(0u8, &dtable) };
        }

        let width = dy.len() / len;
        let (dy, dy_stride) = match row_stride(&dy, ids.rank()) {
            Some(stride) => (dy, stride),
            None => (call.dense_copy(&dy)?, width),
        };
        let (dtable, dtable_stride) = match row_stride(&dtable, 1) {
            Some(stride) => (dtable, stride),
            None => (call.staged(&dtable, false)?, width),
        };
        let top = (1..).take_while(|level| items(len, level - 1) > MOST_ITEMS_AT_THE_TOP).count() as u32;
        let first_row = |level: u32| (1..level).map(|below| items(len, below)).sum::<usize>();
        let (element, lanes) = (dy.dtype.on_device(), dy.dtype.lanes());
        let skew =
            [dtable.address() as usize / dtable.dtype.size(), dtable_stride].map(|n| (n % lanes) as u32);
        let is_ragged = skew != [0; 2] || !dy.is_aligned() || !(width | dy_stride).is_multiple_of(lanes);
        let accesses = if skew == [0; 2] || width == 0 { width } else { width + lanes - 1 }.div_ceil(lanes);
        let levels = call.scratch(dy.dtype.real(), &[first_row(top + 1), accesses * lanes])?;
        let by_row = !dtable.accumulate && limit <= len * MOST_ROWS_AN_ID;
        let starts = if by_row { call.scratch(DType::I64, &[limit])?.pointer() } else { Global::NULL };
        let sorted = sort(call, checked, len, starts)?;
        if !dtable.accumulate && !by_row {
            call.fill(0u8, &dtable)?;
        }

        let resident = (call.multiprocessors() * blocks_per_sm(is_ragged) * THREADS) as usize;
        for making in (1..=top).chain([0]) {
            let made = levels.pointer().offset(first_row(making) * accesses * lanes * levels.dtype.size());
            let (output, output_stride) = match making {
                0 => (dtable.as_output(), dtable_stride),
                _ => (Output { base: made, ..levels.as_output() }, accesses * lanes),
            };
            let count = if making == 0 && by_row { limit } else { items(len, making) };
            // A level's items are slow where they have work. Unless runs are long most have none, so they get one wave.
            let is_spread = count * accesses <= resident || len >= LEAD * limit;
            let threads = if making > 0 && is_spread { accesses } else { team(accesses) };
            let args = Args {
                sorted,
                len,
                starts,
                limit,
                dy: Rows { base: dy.pointer(), stride: dy_stride },
                width,
                skew,
                accesses,
                threads: Divisor::new(threads),
                levels: levels.pointer(),
                first_row: first_row(making.saturating_sub(1)),
                top,
                making,
                output,
                output_stride,
                ahead: call.prefetch_bytes() / (width * element.size()).max(1),
            };
            let blocks = call.blocks((count * threads).div_ceil(THREADS as usize))?;
            // SAFETY: the rows have these strides and alignment, each level is made before it is read, and each
            // row of the table has at most one item.
            unsafe { call.launch(BACKWARD.get(element, is_ragged), Geometry::new(blocks, THREADS), &args)? };
        }
        Ok(())
    })
}

/// Threads for a row of `accesses`: whole warps or an even share of one, so that a warp's runs are few.
fn team(accesses: usize) -> usize {
    match accesses.div_ceil(SLOTS) {
        0 => 0,
        threads => threads.next_multiple_of(threads.next_power_of_two().min(WARP_SIZE as usize)),
    }
}

/// The stride of the rows that the first `axes` count, if they are evenly spaced and each is dense.
fn row_stride(operand: &Operand, axes: usize) -> Option<usize> {
    let layout = &operand.layout;
    layout.merged_stride(0..axes).filter(|_| layout.merged_stride(axes..layout.rank()) == Some(1))
}
