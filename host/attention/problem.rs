//! What both passes check, and how they hand their operands to kernels.

use super::Attention;
use crate::{DType, Result};
use warpsmith_blocks::kernel::{Family, Kernel};
use warpsmith_blocks::tile::PATCH_COLUMNS;
use warpsmith_blocks::tile::specialized;
use warpsmith_kernels::attention::hopper::Mapped;
use warpsmith_kernels::attention::{self as kernels, Heads, Order, portable};
use warpsmith_runtime::kit::{Call, Operand, RawView};
use warpsmith_simt::Geometry;
use warpsmith_simt::tma::TensorMap;

const WIDEST_HEAD: usize = 128;
/// With no more rows than this, most of a tile of Hopper's would be padding.
pub const FEW_ROWS: usize = 32;
/// What the tiles that run together may sweep over, and still find it in the L2 cache.
const SECTION_BYTES: usize = 20 << 20;

/// The checked inputs of either pass.
pub struct Problem {
    /// `q`, `k` and `v`.
    pub inputs: [Operand; 3],
    pub batches: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
    pub causal: bool,
    pub on_device: kernels::Problem,
}

impl Problem {
    pub fn new(call: &mut Call, attention: &Attention, [q, k, v]: [RawView; 3]) -> Result<Self> {
        let inputs @ [q, k, v] = [call.input("q", q)?, call.input("k", k)?, call.input("v", v)?];
        if !matches!(q.dtype, DType::F16 | DType::Bf16) {
            return Err(call.invalid("q", "f16 or bf16", q.dtype));
        }
        let q_shape @ [batches, heads, queries, width] = sizes(call, &q)?;
        let k_shape @ [_, key_heads, keys, _] = sizes(call, &k)?;
        if !(1..=WIDEST_HEAD).contains(&width) || !width.is_multiple_of(q.dtype.lanes()) {
            return Err(call.invalid("q", "a head size that is a multiple of 8, from 8 to 128", width));
        }
        call.expect_shapes([Some(&k), Some(&v)], &[batches, key_heads, keys, width])?;
        if !heads.is_multiple_of(key_heads) || key_heads > heads {
            return Err(call.invalid("k", format!("a number of heads that divides q's {heads}"), key_heads));
        }
        // The rows of one key head's group are numbered together.
        if heads / key_heads.max(1) * queries > kernels::Problem::MOST {
            return Err(call.invalid("q", "at most 2^29 rows for each key head", q.shape()));
        }
        let scale = attention.scale.unwrap_or((width as f64).sqrt().recip());
        if !((scale * std::f64::consts::LOG2_E) as f32).is_finite() {
            return Err(call.invalid("scale", "a number that is finite in f32", scale));
        }
        let lengths = [
            call.lengths("query_lengths", attention.query_lengths, batches, queries)?,
            call.lengths("key_lengths", attention.key_lengths, batches, keys)?,
        ];
        let causal = attention.causal;
        let on_device = kernels::Problem::new(q_shape, k_shape, scale, causal, lengths);
        Ok(Self { inputs, batches, heads, key_heads, queries, keys, width, causal, on_device })
    }

    /// The patches across a head.
    pub fn patches(&self) -> usize {
        self.width.div_ceil(PATCH_COLUMNS as usize)
    }

    /// The fewest slices that hold a head, among those that the passes have kernels for.
    pub fn slices(&self) -> usize {
        let mut variants = kernels::FORWARD.variants().map(|&(slices, _)| slices);
        variants.find(|slices| 16 * slices >= self.width).expect("the width has been checked")
    }

    pub fn kernel<Args>(&self, family: &Family<Args, usize>) -> Kernel<Args> {
        family.get(self.inputs[0].dtype.on_device(), self.slices())
    }

    /// Whether Hopper's kernels can run, with these `others` beside the inputs. A tensor map cannot be empty.
    pub fn suits_hopper(&self, call: &Call, others: &[Option<Operand>]) -> bool {
        let mut operands = self.inputs.iter().chain(others.iter().flatten());
        call.capabilities().admit(specialized::BOUNDS, specialized::SHARED_BYTES)
            && operands.all(|operand| !operand.is_empty() && operand.fits_tensor_map())
    }

    /// The order of so many `tiles` of each of so many `heads`, all of which sweep over two tensors shaped as `swept`.
    pub fn order(&self, call: &Call, heads: usize, tiles: usize, swept: &Operand) -> Result<Order> {
        call.blocks((self.batches * heads).saturating_mul(tiles))?;
        let head_bytes = 2 * (swept.len() / (self.batches * heads).max(1)) * swept.dtype.size();
        let differ = self.causal && self.queries > portable::ROWS as usize;
        let section_heads = if differ { SECTION_BYTES / head_bytes.max(1) } else { 1 };
        Ok(Order::new([self.batches, heads, tiles], section_heads))
    }
}

fn sizes(call: &Call, operand: &Operand) -> Result<[usize; 4]> {
    match *operand.shape() {
        [a, b, c, d] if a.max(b).max(c) <= kernels::Problem::MOST => Ok([a, b, c, d]),
        [_, _, _, _] => Err(call.invalid(operand.name, "axes of at most 2^29", operand.shape())),
        _ => Err(call.invalid(operand.name, "a shape [batch, heads, positions, size]", operand.shape())),
    }
}

/// `operand` with no stride along its axes of size 1, if kernels can take it as it lies. TMA repeats no row.
fn direct(operand: &Operand, by_tma: bool) -> Option<Operand> {
    let mut layout = operand.layout;
    let mut usable = operand.is_aligned() && layout.strides[3] == 1;
    for axis in 0..3 {
        match (layout.shape[axis], layout.strides[axis]) {
            (1, _) => layout.strides[axis] = 0,
            (_, stride) => {
                usable &=
                    stride.is_multiple_of(operand.dtype.lanes()) && (!by_tma || stride >= layout.shape[3]);
            }
        }
    }
    (usable || operand.is_empty()).then(|| operand.with(layout))
}

/// `input`, or a copy that kernels can read.
pub fn readable(call: &mut Call, input: &Operand, by_tma: bool) -> Result<Operand> {
    direct(input, by_tma).map_or_else(|| call.dense_copy(input), Ok)
}

/// `output`, or scratch that kernels can write in its place.
pub fn writable(call: &mut Call, output: &Operand, on_hopper: bool) -> Result<Operand> {
    let output = direct(output, true).map_or_else(|| call.staged(output, false), Ok)?;
    if on_hopper && !output.accumulate {
        call.prefill_for_initcheck(&output)?;
    }
    Ok(output)
}

pub fn heads(operand: &Operand) -> Heads {
    let strides = operand.layout.strides;
    Heads { start: operand.pointer(), strides: [strides[0], strides[1], strides[2]] }
}

pub fn portable_geometry(order: &Order, shared_bytes: u32) -> Geometry {
    Geometry::new(order.turns(), portable::THREADS).with_shared_bytes(shared_bytes)
}

pub fn hopper_geometry(call: &Call, order: &Order) -> Geometry {
    let blocks = order.turns().min(call.multiprocessors());
    specialized::geometry(blocks)
}

/// `args`, after a map of each operand for tiles of so many rows.
pub fn mapped<Args, const N: usize>(
    call: &Call,
    tiles: [(&Operand, u32); N],
    args: Args,
) -> Result<Mapped<Args, N>> {
    let mut maps = [TensorMap([0; _]); N];
    for (map, (operand, rows)) in maps.iter_mut().zip(tiles) {
        *map = call.tensor_map(&operand.tensor_layout(rows))?;
    }
    Ok(Mapped { maps, args })
}
