//! Moving rows out of a table and into it.

use super::sort::sort;
use super::{expect_rows, first_row};
use crate::{Result, Stream};
use warpsmith_blocks::chunk::InTransit;
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::element::{PACK_BYTES, Type};
use warpsmith_blocks::ids::Ids;
use warpsmith_blocks::kernel::Family;
use warpsmith_blocks::nest::Nest;
use warpsmith_kernels::embedding::rows::{Access, Args, SLOTS};
use warpsmith_kernels::embedding::sort::Sorted;
use warpsmith_kernels::embedding::{READ, THREADS, WRITE};
use warpsmith_runtime::kit::{Call, Operand, RawView, paired_axes};
use warpsmith_simt::{Geometry, Global};

/// Comparing this many ids with each other is quicker than the launches of a sort.
const MOST_UNSORTED: usize = 64;
/// A shorter row is mostly edges, which go one by one anyway.
const FEWEST_RAGGED_BYTES: usize = 4 * PACK_BYTES;

pub fn read(stream: &Stream, table: RawView, ids: RawView, y: RawView) -> Result<()> {
    stream.call("embedding", |call| {
        let (table, ids, y) = (call.input("table", table)?, call.input("ids", ids)?, call.output("y", y)?);
        expect_rows(call, &y, &table, &ids)?;
        let checked = call.ids(&ids, table.shape()[0])?;
        let to = Side::new(&y, ids.rank(), |y| call.staged(y, false))?;
        let from = Side::table(&table);
        Move { ids: checked, len: ids.len(), sorted: Sorted::ABSENT, from, to }.launch(call, &READ)
    })
}

pub fn write(stream: &Stream, rows: RawView, ids: RawView, table: RawView) -> Result<()> {
    stream.call("write_rows", |call| {
        let (rows, ids, table) =
            (call.input("rows", rows)?, call.input("ids", ids)?, call.output("table", table)?);
        expect_rows(call, &rows, &table, &ids)?;
        let (checked, len) = (call.ids(&ids, table.shape()[0])?, ids.len());
        let from = Side::new(&rows, ids.rank(), |rows| call.dense_copy(rows))?;
        let sorted =
            if len > MOST_UNSORTED { sort(call, checked, len, Global::NULL)? } else { Sorted::ABSENT };
        Move { ids: checked, len, sorted, from, to: Side::table(&table) }.launch(call, &WRITE)
    })
}

/// Evenly spaced rows.
struct Side {
    first: Operand,
    stride: usize,
}

impl Side {
    fn table(table: &Operand) -> Self {
        Self { first: first_row(table, 1), stride: table.layout.strides[0] }
    }

    /// The rows that the first `axes` of `operand` count, or if they are unevenly spaced, those of `dense`.
    fn new(operand: &Operand, axes: usize, dense: impl FnOnce(&Operand) -> Result<Operand>) -> Result<Self> {
        if let Some(stride) = operand.layout.merged_stride(0..axes) {
            // A lone row's stride must not narrow the accesses.
            let is_lone = operand.shape()[..axes].iter().all(|&size| size == 1);
            return Ok(Self { first: first_row(operand, axes), stride: if is_lone { 0 } else { stride } });
        }
        let first = first_row(&dense(operand)?, axes);
        Ok(Self { first, stride: first.len() })
    }
}

struct Move {
    ids: Ids,
    len: usize,
    sorted: Sorted,
    from: Side,
    to: Side,
}

impl Move {
    fn launch(self, call: &mut Call, family: &Family<Args, Access>) -> Result<()> {
        let Self { ids, len, sorted, from, to } = self;
        let size = to.first.dtype.size();
        let (bases, strides) =
            ([&from, &to].map(|side| side.first.pointer()), [from.stride * size, to.stride * size]);
        let mut axes =
            paired_axes(&from.first, &to.first).map(|(n, strides)| (n, strides.map(|s| s * size))).peekable();

        // Each access is as wide as the adjacent bytes, and all the steps between them, allow.
        let adjacent =
            axes.next_if(|(_, strides)| *strides == [size; 2]).map_or(size, |(count, _)| count * size);
        let steps = axes.clone().flat_map(|(_, strides)| strides).chain(strides);
        let addresses = [&from, &to].map(|side| side.first.address() as usize);
        let unit =
            1 << steps.chain(addresses).fold(adjacent | PACK_BYTES, |bits, n| bits | n).trailing_zeros();
        let row =
            Nest::new((adjacent > unit).then_some((adjacent / unit, [unit; 2])).into_iter().chain(axes));

        let row_bytes = to.first.len() * size;
        let (access, accesses) = match unit {
            2 | 4 if adjacent == row_bytes && row_bytes >= FEWEST_RAGGED_BYTES => {
                (Access::Ragged, InTransit::chunks(row_bytes, unit))
            }
            _ => (Access::Bytes(unit), row_bytes / unit),
        };
        // An empty row still has a thread, to check its id.
        let threads = accesses.max(1);
        let geometry =
            Geometry::new(call.blocks((len.div_ceil(SLOTS) * threads).div_ceil(THREADS as usize))?, THREADS);
        let args = Args { ids, len, sorted, bases, strides, row, row_bytes, threads: Divisor::new(threads) };
        // SAFETY: both sides have rows of one shape, the kernel checks each id against the table, and no two
        // rows that it writes are the same.
        unsafe { call.launch(family.get(Type::U8, access), geometry, &args) }
    }
}
