//! The tensors of GPTQ and AWQ checkpoints.

use super::pack::{OP, Sizes, Source, unpacked};
use super::{IntFormat, QuantizedWeight};
use crate::{Error, Float, Result, Stream, View};
use warpsmith_blocks::gemm::quantized::Code;
use warpsmith_kernels::matmul::packing::Codes;
use warpsmith_runtime::kit::{Dims, Operand};

/// For each of a word's codes, a hex digit with its place.
const IN_ORDER: u32 = 0x7654_3210;
const AWQ_ORDER: u32 = 0x7362_5140;

/// A linear layer's tensors, by their names in a checkpoint. Each word has `w` codes: eight of 4 bits, or four of 8.
///
/// For experts, each has a leading axis more.
#[derive(Clone, Copy, Debug)]
pub struct PackedWeight<'a, S> {
    /// `[k / w, n]` in GPTQ, and `[k, n / w]` in AWQ.
    pub qweight: View<'a, i32>,
    /// `[groups, n / w]`, if the format has zero points. GPTQ always stores them.
    pub qzeros: Option<View<'a, i32>>,
    /// `[groups, n]`.
    pub scales: View<'a, S>,
}

/// How a GPTQ checkpoint stores its zero points.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GptqZeros {
    /// Less 1, wrapping around: the `checkpoint_format` `gptq`.
    LessOne,
    /// As they are: `gptq_v2`.
    Exact,
}

/// How a checkpoint packs its words.
struct Convention {
    /// Whether a word of `qweight` runs along n (0) or k (1).
    axis: usize,
    places: u32,
    zero_addend: u32,
}

impl<T: Float> QuantizedWeight<T> {
    /// Imports a GPTQ layer.
    ///
    /// `g_idx` has the group of each of the k columns. If they are out of order, as with `desc_act`, each product first
    /// reorders its rows. Experts must have them in order.
    pub fn from_gptq<S: Float>(
        stream: &Stream,
        tensors: PackedWeight<S>,
        g_idx: Option<&[i32]>,
        format: IntFormat,
        zeros: GptqZeros,
    ) -> Result<Self> {
        let convention =
            Convention { axis: 1, places: IN_ORDER, zero_addend: (zeros == GptqZeros::LessOne).into() };
        Self::import(stream, tensors, g_idx, format, &convention)
    }

    /// Imports an AWQ layer of the version `gemm`, which has 4 bits.
    pub fn from_awq<S: Float>(stream: &Stream, tensors: PackedWeight<S>, format: IntFormat) -> Result<Self> {
        if format.code != Code::Int4 {
            return Err(Error::invalid(OP, "format", "int4, for AWQ", "int8"));
        }
        Self::import(
            stream,
            tensors,
            None,
            format,
            &Convention { axis: 0, places: AWQ_ORDER, zero_addend: 0 },
        )
    }

    fn import<S: Float>(
        stream: &Stream,
        PackedWeight { qweight, qzeros, scales }: PackedWeight<S>,
        g_idx: Option<&[i32]>,
        format: IntFormat,
        convention: &Convention,
    ) -> Result<Self> {
        Sizes::sides("qweight", qweight.shape())?;
        format.expect_zeros("qzeros", qzeros.is_some())?;
        let (in_a_word, mut shape) = (32 / format.code.bits() as usize, Dims::from(qweight.t().shape()));
        let rank = shape.len();
        shape[rank - 2 + convention.axis] *= in_a_word;
        let sizes = Sizes::of_integers("qweight", &shape, format)?;
        let order = g_idx.map(|g_idx| order(g_idx, &sizes)).transpose()?.flatten();
        let order = order.map(|order| stream.upload(&order, [order.len()])).transpose()?;
        Self::pack(stream, sizes, qzeros.is_some(), order, |call| {
            let (qweight, scales) = (call.input("qweight", qweight)?, call.input("scales", scales)?);
            let (qzeros, mut stored) =
                (call.optional_input("qzeros", qzeros.map(View::raw))?, sizes.groups());
            stored.swap(rank - 2, rank - 1);
            call.expect_shape(&scales, &stored)?;
            stored[rank - 1] = stored[rank - 1].div_ceil(in_a_word);
            call.expect_shapes([qzeros.as_ref()], &stored)?;
            let packed = |words: Operand, axis: usize, addend| {
                let mut packed_log2 = [0; 2];
                packed_log2[axis] = in_a_word.ilog2();
                Codes {
                    packed_log2,
                    places: convention.places,
                    addend,
                    ..unpacked(&words.with(words.layout.t()))
                }
            };
            Ok(Source {
                codes: packed(qweight, convention.axis, 0),
                zeros: qzeros.map(|qzeros| packed(qzeros, 0, convention.zero_addend)),
                scales: scales.with(scales.layout.t()),
            })
        })
    }
}

/// The columns in the order of their groups, unless they are so already.
fn order(g_idx: &[i32], sizes: &Sizes) -> Result<Option<Vec<u32>>> {
    let (k, group) = (sizes.shape[sizes.shape.len() - 1], sizes.block[1]);
    if g_idx.len() != k {
        return Err(Error::invalid(OP, "g_idx", format!("a group for each of {k} columns"), g_idx.len()));
    }
    let mut order = Vec::from_iter(0..k as u32);
    order.sort_by_key(|&column| g_idx[column as usize]);
    if let Some(place) = (0..k).find(|&place| g_idx[order[place] as usize] != (place / group) as i32) {
        let expected = format!(
            "each group from 0 to {} for {group} columns, but for a shorter last one",
            (k - 1) / group
        );
        let found = format!("{} as the least but {place}", g_idx[order[place] as usize]);
        return Err(Error::invalid(OP, "g_idx", expected, found));
    }
    match (order.is_sorted(), sizes.shape.len()) {
        (true, _) => Ok(None),
        (false, 2) => Ok(Some(order)),
        (false, _) => Err(Error::invalid(OP, "g_idx", "groups in order, for experts", "reordered ones")),
    }
}
