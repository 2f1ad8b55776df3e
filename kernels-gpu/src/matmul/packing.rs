//! What makes a quantised weight: rounding one to codes, and packing codes of any layout into cells.

use warpsmith_blocks::block::over_warp;
use warpsmith_blocks::divisor::{Divisor, ShortDivisor};
use warpsmith_blocks::element::{Float, Type};
use warpsmith_blocks::gemm::quantized::{CELL_DEPTH, CELL_LINES, Cells, Code};
use warpsmith_blocks::kernels;
use warpsmith_blocks::real::Real;
use warpsmith_simt::float::{Bf16, F16};
use warpsmith_simt::mma::Factor;
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Arch, Bounds, Global, thread};

/// The launch bounds.
pub const BOUNDS: Bounds = Bounds::new(Arch::Sm80, 256, 1);

/// A batch of matrices of codes, some of which may share a 32-bit word.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Codes {
    /// The first, or null if there are none.
    pub start: Global<u8>,
    /// Bytes between neighbouring words: along the batch, the lines and k.
    pub strides: [usize; 3],
    /// The log2 of the lines in a word, and of its elements of k. One is 0.
    pub packed_log2: [u32; 2],
    /// A hex digit for each of those, with its place in the word.
    pub places: u32,
    /// What is added to each, wrapping around.
    pub addend: u32,
}

impl Codes {
    fn get(&self, bits: u32, matrix: u32, line: u32, k: u32) -> u32 {
        let [of_lines, of_k] = self.packed_log2;
        let index = [matrix, line >> of_lines, k >> of_k];
        let word: usize = (0..3).map(|axis| index[axis] as usize * self.strides[axis]).sum();
        let in_word = line & ((1 << of_lines) - 1) | k & ((1 << of_k) - 1);
        let bit = (self.places >> (4 * in_word) & 0xf) * bits;
        ((u32::from(self.start.offset(word + bit as usize / 8).load()) >> (bit % 8)) + self.addend)
            & ((1 << bits) - 1)
    }
}

/// The arguments of the packing, in which a warp has a cell.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PackArgs {
    /// Where they go.
    pub cells: Cells,
    /// How many there are.
    pub count: usize,
    /// The weight's.
    pub codes: Codes,
    /// One for each line and group.
    pub zeros: Codes,
    /// One for each block of lines and group.
    pub scales: Global<u8>,
    /// Their type: f16, bf16 or f32.
    pub scale_type: Type,
    /// Elements between those of neighbouring matrices, blocks of lines, and groups.
    pub scale_strides: [usize; 3],
    /// The lines that share a scale, and the elements of k.
    pub block: [ShortDivisor; 2],
    /// The lines of a matrix, and its k.
    pub size: [u32; 2],
    /// Where each element of k is among the codes, unless this is null.
    pub order: Global<u32>,
}

fn warp_index() -> usize {
    thread::block_idx_x() as usize * (BOUNDS.threads / WARP_SIZE) as usize
        + (thread::thread_idx_x() / WARP_SIZE) as usize
}

fn pack<T: Factor + Float<Real = f32>>(args: &PackArgs) {
    let (Cells { format, down, along, .. }, index) = (args.cells, warp_index());
    if index >= args.count {
        return;
    }
    let (row, first_k) = (index as u32 / along.max(1), index as u32 % along.max(1) * CELL_DEPTH);
    let (matrix, first_line) = (row / down.max(1), row % down.max(1) * CELL_LINES);
    let inside = |line: u32, k: u32| {
        let place = [first_line + line, first_k + k];
        (place[0] < args.size[0] && place[1] < args.size[1]).then_some(place)
    };
    let code = |[line, k]: [u32; 2]| {
        let k = if args.order.is_null() { k } else { args.order.offset(k as usize).load() };
        args.codes.get(format.code.bits(), matrix, line, k)
    };
    let group = |[line, k]: [u32; 2]| {
        let index = [matrix, args.block[0].div_rem(line).0, args.block[1].div_rem(k).0];
        let at = (0..3).map(|axis| index[axis] as usize * args.scale_strides[axis]).sum();
        let scale = match args.scale_type {
            Type::F16 => F16::widen([args.scales.cast().offset(at).load()])[0],
            Type::Bf16 => Bf16::widen([args.scales.cast().offset(at).load()])[0],
            _ => args.scales.cast().offset(at).load(),
        };
        (scale, if format.has_zeros { args.zeros.get(format.code.bits(), matrix, line, index[2]) } else { 0 })
    };
    // Past k, a code that stands for 0 cannot overflow.
    let nothing = |line: u32| match (format.code, inside(line, 0)) {
        (Code::E4m3, _) | (_, None) => 0,
        (_, Some([line, _])) if format.has_zeros => group([line, args.size[1] - 1]).1,
        _ => format.code.middle(),
    };
    format.store::<T>(
        args.cells.start.offset(args.cells.offset(matrix, first_line / CELL_LINES, first_k / CELL_DEPTH)),
        |line, k| inside(line, k).map_or_else(|| nothing(line), code),
        |line, k| inside(line, k).map_or((0.0, 0), group),
    );
}

/// The arguments of the rounding, in which a warp has a group. All operands are dense.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct RoundArgs {
    /// Of the kernel's type.
    pub weight: Global<u8>,
    /// Receives a code for each element.
    pub codes: Global<u8>,
    /// Receives a scale for each group, which the kernel's type holds exactly.
    pub scales: Global<f32>,
    /// Receives their zero points, unless it is null.
    pub zeros: Global<u8>,
    /// All groups.
    pub count: usize,
    /// Those of a line.
    pub groups_a_line: Divisor,
    /// The elements of each, but for a line's last.
    pub group: usize,
    /// Those of a line.
    pub k: usize,
    /// What they become.
    pub code: Code,
}

fn round<T: Float<Real = f32>>(args: &RoundArgs) {
    let index = warp_index();
    if index >= args.count {
        return;
    }
    let (line, group) = args.groups_a_line.div_rem(index);
    let (first, len) = (line * args.k + group * args.group, (args.k - group * args.group).min(args.group));
    let for_own = |visit: &mut dyn FnMut(usize, f32)| {
        let mut at = first + warp::lane_id_x() as usize;
        while at < first + len {
            visit(at, T::widen([args.weight.cast().offset(at).load()])[0]);
            at += WARP_SIZE as usize;
        }
    };
    let (mut least, mut greatest) = (0.0, 0.0);
    for_own(&mut |_, value| (least, greatest) = (Real::min(least, value), Real::max(greatest, value)));
    let (least, greatest) = (over_warp(least, Real::min), over_warp(greatest, Real::max));

    let (steps, is_symmetric) = (((1 << args.code.bits()) - 1) as f32, args.zeros.is_null());
    let width = if is_symmetric { Real::max(greatest, -least) * 2.0 } else { greatest - least };
    let scale = T::widen(T::round([width / steps]))[0];
    let in_steps = |value: f32| if scale > 0.0 { Real::round_ties_even(value / scale) } else { 0.0 };
    let zero = if is_symmetric { args.code.middle() as f32 } else { Real::min(in_steps(-least), steps) };
    for_own(&mut |at, value| args.codes.offset(at).store(Real::min(in_steps(value) + zero, steps) as u8));
    if warp::lane_id_x() == 0 {
        args.scales.offset(index).store(scale);
        args.zeros.offset(index).store_if(!is_symmetric, zero as u8);
    }
}

/// The arguments of putting the columns of `A` in a weight's order, in which a thread has an element.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ReorderArgs {
    /// The rows as they are given.
    pub from: Global<u16>,
    /// Elements between those rows, and between their columns.
    pub strides: [usize; 2],
    /// Receives them.
    pub to: Global<u16>,
    /// Elements between its rows.
    pub pitch: usize,
    /// For each of its columns, the one that it is taken from.
    pub order: Global<u32>,
    /// The columns.
    pub k: Divisor,
    /// All elements.
    pub len: usize,
}

fn reorder(args: &ReorderArgs) {
    warpsmith_blocks::block::make_way();
    let index = thread::block_idx_x() as usize * BOUNDS.threads as usize + thread::thread_idx_x() as usize;
    if index < args.len {
        let (row, column) = args.k.div_rem(index);
        let from = row * args.strides[0] + args.order.offset(column).load() as usize * args.strides[1];
        args.to.offset(row * args.pitch + column).store(args.from.offset(from).load());
    }
}

kernels! {
    #![list(FAMILIES)]

    /// Codes to cells, for rows of the kernel's type.
    PACK = "matmul_pack": Family<PackArgs, ()> {
        types: [f16, bf16],
        variants: [cells = ()],
        bounds: BOUNDS,
        body: pack::<T>,
    }

    /// A weight to its nearest codes.
    ROUND = "matmul_round": Family<RoundArgs, ()> {
        types: [f16, bf16],
        variants: [groups = ()],
        bounds: BOUNDS,
        body: round::<T>,
    }

    /// For a weight whose groups are reordered.
    REORDER = "matmul_reorder": Family<ReorderArgs, ()> {
        types: [u16],
        variants: [columns = ()],
        bounds: BOUNDS,
        body: reorder,
    }
}
