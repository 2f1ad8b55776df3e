//! Making a quantised weight: from a 16-bit one, or from codes and scales in any layout.

use super::{QuantizedWeight, cell_counts, cells};
use crate::matmul::problem::as_batch;
use crate::{DType, Error, Float, Fp8View, Result, Stream, Tensor, View};
use std::marker::PhantomData;
use warpsmith_blocks::divisor::{Divisor, ShortDivisor};
use warpsmith_blocks::gemm::quantized::{CELL_DEPTH, Code, Format};
use warpsmith_kernels::matmul::packing::{BOUNDS, Codes, PACK, PackArgs, ROUND, RoundArgs};
use warpsmith_runtime::kit::{Call, Dims, Operand};
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Geometry, Global};

pub const OP: &str = "quantized_weight";
const MOST: usize = 1 << 30;

/// The integers of a [`QuantizedWeight`], and which of them share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct IntFormat {
    pub(super) code: Code,
    group: Option<usize>,
    has_zeros: bool,
}

impl IntFormat {
    /// Codes from 0 to 15, with a scale for each row, and 8 for 0.
    pub fn int4() -> Self {
        Self { code: Code::Int4, group: None, has_zeros: false }
    }

    /// Codes from 0 to 255, with a scale for each row, and 128 for 0.
    pub fn int8() -> Self {
        Self { code: Code::Int8, ..Self::int4() }
    }

    /// A scale for each `group` of a row: 32, 64 or a multiple of 128. The last may be shorter.
    pub fn group(self, group: usize) -> Self {
        Self { group: Some(group), ..self }
    }

    /// Whether each scale comes with the code that stands for 0.
    pub fn zero_points(self, has_zeros: bool) -> Self {
        Self { has_zeros, ..self }
    }

    /// The length of a group in rows of `k`.
    pub(super) fn group_in(self, k: usize) -> Result<usize> {
        match self.group.unwrap_or(k) {
            group if group >= k => Ok(k),
            group @ (32 | 64) => Ok(group),
            group if group > 0 && group.is_multiple_of(CELL_DEPTH as usize) => Ok(group),
            group => Err(Error::invalid(OP, "group", "32, 64 or a multiple of 128", group)),
        }
    }

    /// The tensor with this `name` is there if it has zero points, and only then.
    pub(super) fn expect_zeros(self, name: &'static str, is_there: bool) -> Result<()> {
        match (self.has_zeros, is_there) {
            (true, false) => Err(Error::invalid(OP, name, "some, since the format has zero points", "none")),
            (false, true) => {
                Err(Error::invalid(OP, name, "none, since the format has no zero points", "some"))
            }
            _ => Ok(()),
        }
    }
}

/// The checked operands of a weight.
pub struct Source {
    pub codes: Codes,
    pub zeros: Option<Codes>,
    /// By matrix, block of lines and group.
    pub scales: Operand,
}

/// A checked weight's sizes and code.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub shape: Dims,
    pub code: Code,
    /// The lines that share a scale, and the elements of k.
    pub block: [usize; 2],
}

impl Sizes {
    /// `[n, k]` of a weight with this `shape`, which the tensor with this `name` has given.
    pub fn sides(name: &'static str, shape: &[usize]) -> Result<[usize; 2]> {
        match *shape {
            [n, k] | [_, n, k] if shape.iter().all(|size| (1..=MOST).contains(size)) => Ok([n, k]),
            _ => Err(Error::invalid(
                OP,
                name,
                "a matrix or a batch of them, with sizes from 1 to 2^30",
                Dims::from(shape),
            )),
        }
    }

    pub fn of_integers(name: &'static str, shape: &[usize], format: IntFormat) -> Result<Self> {
        let [_, k] = Self::sides(name, shape)?;
        Ok(Self { shape: shape.into(), code: format.code, block: [1, format.group_in(k)?] })
    }

    /// The shape of the scales.
    pub fn groups(&self) -> Dims {
        let mut shape = self.shape;
        shape
            .iter_mut()
            .rev()
            .zip(self.block.iter().rev())
            .for_each(|(size, &side)| *size = size.div_ceil(side));
        shape
    }
}

/// An `operand` of `[..., n, k]` with a code in each element, or in its first bits.
pub fn unpacked(operand: &Operand) -> Codes {
    let strides = as_batch(*operand).layout.strides;
    let strides = [1, 2, 3].map(|axis| strides[axis] * operand.dtype.size());
    Codes { start: operand.pointer(), strides, packed_log2: [0; 2], places: 0, addend: 0 }
}

/// For so many `warps`.
fn geometry(call: &Call, warps: usize) -> Result<Geometry> {
    Ok(Geometry::new(call.blocks(warps.div_ceil((BOUNDS.threads / WARP_SIZE) as usize))?, BOUNDS.threads))
}

impl<T: Float> QuantizedWeight<T> {
    /// Rounds `weight` to the nearest codes.
    ///
    /// With zero points, a group's codes span its least and its greatest number, and 0. Without, its scale is twice its
    /// largest magnitude over the greatest code.
    pub fn quantize<'a>(stream: &Stream, weight: impl Into<View<'a, T>>, format: IntFormat) -> Result<Self> {
        let weight = weight.into();
        let sizes = Sizes::of_integers("weight", weight.shape(), format)?;
        Self::pack(stream, sizes, format.has_zeros, None, |call| {
            let (weight, groups) = (call.input("weight", weight)?, sizes.groups());
            let weight = if weight.is_dense() { weight } else { call.dense_copy(&weight)? };
            let (codes, scales) =
                (call.scratch(DType::U8, &sizes.shape)?, call.scratch(DType::F32, &groups)?);
            let zeros = format.has_zeros.then(|| call.scratch(DType::U8, &groups)).transpose()?;
            let args = RoundArgs {
                weight: weight.pointer(),
                codes: codes.pointer(),
                scales: scales.pointer(),
                zeros: zeros.map_or(Global::NULL, |zeros| zeros.pointer()),
                count: scales.len(),
                groups_a_line: Divisor::new(groups[groups.len() - 1]),
                group: sizes.block[1],
                k: sizes.shape[groups.len() - 1],
                code: format.code,
            };
            // SAFETY: all operands are dense and of these sizes, and each warp has a group of its own.
            unsafe {
                call.launch(ROUND.get(weight.dtype.on_device(), ()), geometry(call, args.count)?, &args)?
            };
            Ok(Source { codes: unpacked(&codes), zeros: zeros.as_ref().map(unpacked), scales })
        })
    }

    /// Packs `codes`, of which int4 takes the low four bits. `scales` and `zeros` have their shape, but for a last axis with
    /// one for each group.
    pub fn from_codes<'a, S: Float>(
        stream: &Stream,
        codes: impl Into<View<'a, u8>>,
        scales: impl Into<View<'a, S>>,
        zeros: Option<View<'a, u8>>,
        format: IntFormat,
    ) -> Result<Self> {
        let codes = codes.into();
        let sizes = Sizes::of_integers("codes", codes.shape(), format)?;
        format.expect_zeros("zeros", zeros.is_some())?;
        Self::pack(stream, sizes, zeros.is_some(), None, |call| {
            let (codes, scales) = (call.input("codes", codes)?, call.input("scales", scales.into())?);
            let zeros = call.optional_input("zeros", zeros.map(View::raw))?;
            call.expect_shapes([Some(&scales), zeros.as_ref()], &sizes.groups())?;
            Ok(Source { codes: unpacked(&codes), zeros: zeros.as_ref().map(unpacked), scales })
        })
    }

    /// Packs an FP8 `weight`, for a GPU with no FP8 tensor cores or for rows that stay in 16 bits. A NaN spoils its whole row.
    /// In f16, scales keep their precision from 2^-22 to 255.
    pub fn from_fp8<'a>(stream: &Stream, weight: impl Into<Fp8View<'a>>) -> Result<Self> {
        let weight = weight.into();
        let (sides, block) = (Sizes::sides("weight", weight.values.shape())?, weight.scaling.block());
        let block = [0, 1].map(|axis| block[axis].unwrap_or(sides[axis]).min(sides[axis]));
        let sizes = Sizes { shape: weight.values.shape().into(), code: Code::E4m3, block };
        Self::pack(stream, sizes, false, None, |call| {
            let weight = call.fp8_input(["weight", "weight_scales"], weight)?;
            Ok(Source { codes: unpacked(&weight.values), zeros: None, scales: weight.scales })
        })
    }

    /// Packs what `source` registers, with its columns in this `order`.
    pub(super) fn pack(
        stream: &Stream,
        Sizes { shape, code, block }: Sizes,
        has_zeros: bool,
        order: Option<Tensor<u32>>,
        source: impl FnOnce(&mut Call) -> Result<Source>,
    ) -> Result<Self> {
        if T::DTYPE.size() != 2 {
            return Err(Error::invalid(OP, "weight", "one for rows of f16 or bf16", T::DTYPE));
        }
        let (rank, [down, along]) = (shape.len(), cell_counts(&shape));
        let groups = if block[1] < shape[rank - 1] { (CELL_DEPTH as usize).div_ceil(block[1]) } else { 1 };
        let format = Format { code, groups_log2: groups.ilog2(), has_zeros };
        let count = (down * along).saturating_mul(shape[..rank - 2].iter().product());
        if count > u32::MAX as usize {
            return Err(Error::invalid(OP, "weight", "fewer than 2^43 elements", shape));
        }
        let mut bytes = stream.allocate(OP, &[count, format.bytes() as usize])?;
        stream.call(OP, |call| {
            let Source { codes, zeros, scales } = source(call)?;
            call.expect_f32_or_narrower(&scales)?;
            let strides = as_batch(scales).layout.strides;
            let args = PackArgs {
                cells: cells(&call.output("weight", &mut bytes)?, &shape, format),
                count,
                codes,
                zeros: zeros.unwrap_or(codes),
                scales: scales.pointer(),
                scale_type: scales.dtype.on_device(),
                scale_strides: [strides[1], strides[2], strides[3]],
                block: block.map(ShortDivisor::of),
                size: [shape[rank - 2] as u32, shape[rank - 1] as u32],
                order: order
                    .as_ref()
                    .map_or(Ok(Global::NULL), |order| call.input("g_idx", order).map(|it| it.pointer()))?,
            };
            // SAFETY: the source has been checked against these sizes, the order is a permutation, and each warp has a cell.
            unsafe { call.launch(PACK.get(T::DTYPE.on_device(), ()), geometry(call, count)?, &args) }
        })?;
        Ok(Self { cells: bytes, order, shape, format, rows: PhantomData })
    }
}
