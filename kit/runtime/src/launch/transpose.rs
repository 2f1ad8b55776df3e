//! Copies between views that are contiguous along different axes.

use crate::Result;
use crate::call::{Call, Operand};
use crate::kernels::transpose::{Args, RAGGED, RAGGED_TILING, THREADS, TRANSPOSE, Tiling};
use crate::launch::walk::paired_axes;
use warpsmith_blocks::kernel::Kernel;
use warpsmith_blocks::nest::Nest;
use warpsmith_blocks::walk::Width;
use warpsmith_simt::Geometry;

/// A smaller matrix leaves most of a tile empty, and spans so few cache lines that a plain copy does well.
const FEWEST_ELEMENTS: usize = 512;
/// The rows and columns from which a ragged matrix fills enough of its cells.
const FEWEST_RAGGED: [usize; 2] = [8, 4];

/// A copy, seen as the transposition of a batch of matrices.
pub struct Transposition {
    kernel: Kernel<Args>,
    args: Args,
    tiling: Tiling,
}

impl Transposition {
    /// The copy between operands of one shape and type, if it is worth tiling.
    pub fn of(from: &Operand, to: &Operand) -> Option<Self> {
        let adjacent =
            |operand: &Operand| operand.layout.axes().position(|(size, stride)| size > 1 && stride == 1);
        if adjacent(from)? == adjacent(to)? || to.is_empty() {
            return None;
        }
        let mut others = paired_axes(from, to);
        let (rows, [row_stride, _]) = others.next().filter(|(_, [from, to])| *from > 1 && *to == 1)?;
        let columns_at = others.clone().position(|(_, [from, _])| from == 1)?;
        let (columns, [_, column_stride]) = others.clone().nth(columns_at)?;
        let batch = others.enumerate().filter(|(at, _)| *at != columns_at).map(|(_, axis)| axis);
        if rows * columns < FEWEST_ELEMENTS {
            return None;
        }

        let element = to.dtype.on_device().bits();
        let packed = Tiling::new(element, Width::Packed);
        let firsts = [from, to].map(|operand| operand.address() as usize / element.size());
        let steps = batch.clone().flat_map(|(_, strides)| strides).chain([row_stride, column_stride]);
        let is_aligned = steps.chain(firsts).chain([rows, columns]).all(|n| n.is_multiple_of(packed.side));
        let fills_a_quarter = 4 * rows * columns >= packed.cells() * packed.side.pow(2);
        let is_ragged = !is_aligned
            && fills_a_quarter
            && element.size() == 2
            && rows >= FEWEST_RAGGED[0]
            && columns >= FEWEST_RAGGED[1];
        let width = if is_aligned && fills_a_quarter || is_ragged { Width::Packed } else { Width::Single };

        let tiling = Tiling::new(element, width);
        let cells = [rows, columns].map(|size| size.div_ceil(tiling.side));
        let steps = batch.clone().map(|(_, [_, to])| to);
        let writes_cells =
            steps.chain([firsts[1], column_stride, rows]).all(|n| n.is_multiple_of(tiling.side));
        let tile_log2 =
            if !writes_cells { ragged_tile_log2(cells) } else { tile_log2(cells, tiling.cells().ilog2()) };
        let [down, across] = [(1 << tile_log2[0]) - usize::from(!writes_cells), 1 << tile_log2[1]];
        let [tall, wide] = [down, across].map(|cells| cells * tiling.side);
        let mut tiles = [
            (rows.div_ceil(tall), [tall * row_stride, tall, down, 0]),
            (columns.div_ceil(wide), [wide, wide * column_stride, 0, across]),
        ];
        // Blocks that run together cover the short side whole, which leaves them long runs on both sides.
        tiles.sort_by_key(|(count, _)| *count);
        let args = Args {
            from: from.pointer(),
            to: to.pointer(),
            tiles: Nest::new(
                tiles.into_iter().chain(batch.map(|(size, [from, to])| (size, [from, to, 0, 0]))),
            ),
            cells: if is_ragged { [rows, columns] } else { cells },
            strides: [row_stride, column_stride],
            tile_log2,
            writes_cells,
        };
        Some(Self { kernel: if is_ragged { RAGGED } else { TRANSPOSE.get(element, width) }, args, tiling })
    }

    pub fn launch(self, call: &mut Call) -> Result<()> {
        let blocks = call.blocks(self.args.tiles.points())?;
        let geometry = Geometry::new(blocks, THREADS).with_shared_bytes(self.tiling.shared_bytes());
        // SAFETY: the tiles cover the operands once, and the packed kernel has only aligned cells.
        unsafe { call.launch(self.kernel, geometry, &self.args) }
    }
}

/// The shape of a tile: square, unless the matrix is too thin for that.
fn tile_log2(cells: [usize; 2], area_log2: u32) -> [u32; 2] {
    let [rows, columns] = cells.map(|cells| cells.next_power_of_two().ilog2());
    let down = rows.min((area_log2 / 2).max(area_log2.saturating_sub(columns)));
    [down, area_log2 - down]
}

/// The shape of the fewest tiles whose last rows of cells overlap the next, among those that read and write whole lines.
fn ragged_tile_log2([rows, columns]: [usize; 2]) -> [u32; 2] {
    let area_log2 = RAGGED_TILING.cells().ilog2();
    let least = [(rows + 1).min(16), columns.min(8)].map(|cells| cells.next_power_of_two().ilog2());
    let tiles = |down: &u32| rows.div_ceil((1 << down) - 1) * columns.div_ceil(1 << (area_log2 - down));
    let down = (least[0]..=area_log2 - least[1]).min_by_key(tiles).expect("a tile is larger than the least");
    [down, area_log2 - down]
}
