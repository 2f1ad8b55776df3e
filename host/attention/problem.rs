//! What both passes check.

use super::Attention;
use super::operands::Form;
use crate::{DType, Result};
use std::f64::consts::LOG2_E;
use warpsmith_blocks::divisor::ShortDivisor;
use warpsmith_blocks::dropout::Rule;
use warpsmith_blocks::gemm::epilogue::Matrix;
use warpsmith_blocks::ids::Ids;
use warpsmith_blocks::kernel::{Family, Kernel};
use warpsmith_blocks::tile::{e4m3, specialized};
use warpsmith_kernels::attention::{self as kernels, Order, Pages, Scoring, Side, patches, portable};
use warpsmith_runtime::kit::{Call, Operand, RawView};
use warpsmith_simt::Geometry;

const WIDEST_HEAD: usize = 256;
/// Wider heads have only planned kernels.
const WIDEST_REGULAR_HEAD: usize = 128;
const MOST: usize = kernels::Problem::MOST;
/// With no more rows than this, most of a tile of Hopper's would be padding.
pub const FEW_ROWS: usize = 32;
/// What the tiles that run together may sweep over, and still find it in the L2 cache.
const SECTION_BYTES: usize = 20 << 20;

/// The checked inputs of either pass.
pub struct Problem {
    /// `q`, `k` and `v`, as the caller gave them.
    pub given: [Operand; 3],
    /// The same, arranged.
    pub inputs: [Operand; 3],
    /// Of the queries, and of the keys.
    pub forms: [Form; 2],
    /// The sequences.
    pub batches: usize,
    pub heads: usize,
    pub key_heads: usize,
    /// Those that a sequence has room for or, if they are packed, those of all.
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
    pub causal: bool,
    /// Whether it needs the kernels whose tasks are planned on the device.
    pub is_planned: bool,
    /// What widened values of FP8 are multiplied by.
    pub value_scale: f32,
    pub on_device: kernels::Problem,
}

impl Problem {
    pub fn new(call: &mut Call, attention: &Attention, [q, k, v]: [RawView; 3]) -> Result<Self> {
        let given @ [q, k, v] = [call.input("q", q)?, call.input("k", k)?, call.input("v", v)?];
        if !matches!(q.dtype, DType::F16 | DType::Bf16) {
            return Err(call.invalid("q", "f16 or bf16", q.dtype));
        }
        let forms = attention.forms(call)?;
        let [query_batches, heads, queries, width] = forms[0].expect(call, &q)?;
        let [key_batches, key_heads, key_rows, key_width] = forms[1].expect(call, &k)?;
        if !(1..=WIDEST_HEAD).contains(&width) || !width.is_multiple_of(q.dtype.lanes()) {
            return Err(call.invalid("q", "a head size that is a multiple of 8, from 8 to 256", width));
        }
        if !width.is_multiple_of(k.dtype.lanes()) {
            return Err(call.invalid("q", "a head size that is a multiple of 16, for FP8", width));
        }
        let [key_scale, value_scale] = match attention.fp8_scales {
            Some(scales) => call.expect_cache_scales(scales)?.map(|scale| scale * e4m3::SHORTFALL),
            None => [1.0; 2],
        };
        let query_offsets = call.optional_input("query_offsets", attention.query_offsets)?;
        let batches = query_offsets.map_or(Ok(query_batches), |offsets| sequences(call, &offsets))?;
        if key_width != width || forms[1] == Form::Dense && key_batches != batches {
            let mut expected = k.shape();
            expected[k.rank() - 1] = width;
            expected[0] = if forms[1] == Form::Dense { batches } else { expected[0] };
            call.expect_shape(&k, &expected)?;
        }
        call.expect_shape(&v, &k.shape())?;
        if !heads.is_multiple_of(key_heads) || key_heads > heads {
            return Err(call.invalid("k", format!("a number of heads that divides q's {heads}"), key_heads));
        }
        // The rows of one key head's group are numbered together.
        if heads / key_heads.max(1) * queries > MOST {
            return Err(call.invalid("q", "at most 2^29 rows for each key head", q.shape()));
        }
        let pages = pages(call, attention.page_table, batches, [key_batches, key_rows])?;
        let keys =
            if forms[1] == Form::Paged { MOST.min(pages.row_len.saturating_mul(key_rows)) } else { key_rows };
        let (bias, longest) = bias(call, attention.bias, q.dtype, forms, [batches, heads, queries, keys])?;
        let key_offsets = call.optional_input("key_offsets", attention.key_offsets)?;
        let sides = [
            side(
                call,
                ("query_lengths", attention.query_lengths),
                query_offsets,
                batches,
                [queries, longest[0]],
            )?,
            side(call, ("key_lengths", attention.key_lengths), key_offsets, batches, [keys, longest[1]])?,
        ];

        let scale = attention.scale.unwrap_or((width as f64).sqrt().recip()) * f64::from(key_scale);
        let scoring = attention.scoring(call, scale, bias)?;
        if attention.window == Some(0) {
            return Err(call.invalid("window", "at least 1, since it counts the query's own key", 0));
        }
        let dropout = attention.dropout_rule(call, forms, [heads, queries, keys])?;
        let on_device = kernels::Problem {
            batches: batches as u32,
            heads: heads as u32,
            group: ShortDivisor::of(heads / key_heads.max(1)),
            width: width as u32,
            scale: scale as f32 * dropout.scale,
            binary_scale: if scoring.is_applied { 1.0 } else { scoring.factor },
            causal: attention.causal,
            window: attention.window.unwrap_or(MOST).min(MOST) as u32,
            queries: sides[0],
            keys: sides[1],
            pages,
            scoring,
            dropout,
        };
        let is_planned = forms != [Form::Dense; 2]
            || attention.window.is_some()
            || scoring.is_applied
            || attention.fp8_scales.is_some()
            || width > WIDEST_REGULAR_HEAD;
        let (inputs, causal) =
            ([forms[0].arrange(&q), forms[1].arrange(&k), forms[1].arrange(&v)], attention.causal);
        Ok(Self {
            given,
            inputs,
            forms,
            batches,
            heads,
            key_heads,
            queries,
            keys,
            width,
            causal,
            is_planned,
            value_scale,
            on_device,
        })
    }

    /// The shape of the log-sum-exp is that of `q`, without its last axis.
    pub fn expect_lse(&self, call: &Call, lse: Option<&Operand>) -> Result<()> {
        call.expect_shapes([lse], &self.given[0].shape()[..self.given[0].rank() - 1])
    }

    /// Whether weights are dropped.
    pub fn drops(&self) -> bool {
        self.on_device.dropout.is_applied
    }

    /// The bytes of an element of the keys and values.
    pub fn key_size(&self) -> usize {
        self.inputs[1].dtype.size()
    }

    /// The patches across a head, in the kernels.
    pub fn patches(&self) -> usize {
        patches(self.slices())
    }

    /// The fewest slices that hold a head, among those that the passes have kernels for.
    pub fn slices(&self) -> usize {
        let holds = |slices: &usize| 16 * slices >= self.width;
        let slices = match self.is_planned || self.drops() {
            true => kernels::PLANNED_FORWARD.variants().copied().find(holds),
            false => kernels::FORWARD.variants().map(|&(slices, _)| slices).find(holds),
        };
        slices.expect("the width has been checked")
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

impl Attention<'_> {
    fn forms(&self, call: &Call) -> Result<[Form; 2]> {
        let conflicts = [
            (
                "query_lengths",
                self.query_lengths.and(self.query_offsets),
                "none, since there are `query_offsets`",
            ),
            ("key_lengths", self.key_lengths.and(self.key_offsets), "none, since there are `key_offsets`"),
            ("key_offsets", self.key_offsets.and(self.page_table), "none, since there is a `page_table`"),
        ];
        if let Some((name, _, expected)) = conflicts.into_iter().find(|(_, both, _)| both.is_some()) {
            return Err(call.invalid(name, expected, "some"));
        }
        if self.page_table.is_some() && self.key_lengths.is_none() {
            return Err(call.invalid("key_lengths", "a length for each row of the `page_table`", "none"));
        }
        let form = |offsets: Option<RawView>| if offsets.is_some() { Form::Packed } else { Form::Dense };
        Ok([
            form(self.query_offsets),
            if self.page_table.is_some() { Form::Paged } else { form(self.key_offsets) },
        ])
    }

    fn dropout_rule(
        &self,
        call: &mut Call,
        forms: [Form; 2],
        [heads, queries, keys]: [usize; 3],
    ) -> Result<kernels::Dropout> {
        let rule = self.dropout.map_or(Ok(Rule::KEEP_ALL), |dropout| dropout.rule(call, 0))?;
        let (scale, is_applied, head) = (rule.scale.get::<f64>(), !rule.changes_nothing(), queries * keys);
        if is_applied && self.fp8_scales.is_some() {
            return Err(call.invalid("dropout", "none, since the keys are FP8", "some"));
        }
        // A packed sequence's origin is its first token.
        let origin = if forms[0] == Form::Packed { keys } else { head.wrapping_mul(heads) };
        let (strides, kept_share) = (
            [origin, head, keys, usize::from(forms[1] == Form::Packed)],
            if rule.drops_all { 0.0 } else { scale.recip() },
        );
        Ok(kernels::Dropout { rule, strides, scale: scale as f32, kept_share: kept_share as f32, is_applied })
    }

    fn scoring(&self, call: &Call, scale: f64, bias: Matrix) -> Result<Scoring> {
        let factor = (scale * LOG2_E) as f32;
        if !factor.is_finite() {
            return Err(call.invalid("scale", "a number that is finite in f32", scale));
        }
        let Some(soft_cap) = self.soft_cap else {
            // Folded into the softmax, a row's scaling would depend on its neighbours in rare cases.
            return Ok(Scoring {
                bias,
                factor,
                cap: 0.0,
                is_applied: bias.is_present() || self.batch_invariant,
            });
        };
        let (factor, cap) = ((scale / soft_cap) as f32, (soft_cap * LOG2_E) as f32);
        if !(cap.is_normal() && cap > 0.0 && (factor.is_normal() || scale == 0.0)) {
            return Err(call.invalid(
                "soft_cap",
                "a positive number that f32 holds, also over the scale",
                soft_cap,
            ));
        }
        Ok(Scoring { bias, factor, cap, is_applied: true })
    }
}

fn sequences(call: &Call, offsets: &Operand) -> Result<usize> {
    match *offsets.shape() {
        [len @ 1..=MOST] => Ok(len - 1),
        _ => Err(call.invalid(offsets.name, "a shape [batch + 1]", offsets.shape())),
    }
}

fn side(
    call: &mut Call,
    (name, lengths): (&'static str, Option<RawView>),
    offsets: Option<Operand>,
    batches: usize,
    [positions, longest]: [usize; 2],
) -> Result<Side> {
    call.expect_shapes([offsets.as_ref()], &[batches + 1])?;
    Ok(Side {
        positions: positions as u32,
        longest: longest as u32,
        lengths: call.lengths(name, lengths, batches, longest)?,
        offsets: offsets.map_or(Ok(Ids::ABSENT), |offsets| call.ids(&offsets, positions + 1))?,
    })
}

fn pages(
    call: &mut Call,
    table: Option<RawView>,
    batches: usize,
    [pages, size]: [usize; 2],
) -> Result<Pages> {
    let Some(table) = call.optional_input("page_table", table)? else {
        return Ok(Pages { table: Ids::ABSENT, row_len: 0, size: ShortDivisor::of(1) });
    };
    match *table.shape() {
        [rows, row_len] if rows == batches => {
            Ok(Pages { table: call.ids(&table, pages)?, row_len, size: ShortDivisor::of(size) })
        }
        _ => {
            Err(call.invalid(table.name, format!("a shape [{batches}, pages of a sequence]"), table.shape()))
        }
    }
}

/// The bias, and the most queries and keys that a sequence may have. Packed and paged ones end where the bias does.
fn bias(
    call: &mut Call,
    bias: Option<RawView>,
    dtype: DType,
    forms: [Form; 2],
    mut shape: [usize; 4],
) -> Result<(Matrix, [usize; 2])> {
    let Some(bias) = call.optional_input("bias", bias)? else {
        return Ok((Matrix::NONE, [shape[2], shape[3]]));
    };
    call.expect_type_or_wider(&bias, dtype)?;
    let room = [shape[2], shape[3]];
    for (side, &size) in (0..2).rev().zip(bias.shape().iter().rev()) {
        if forms[side] != Form::Dense && size != 1 {
            shape[2 + side] = size;
        }
    }
    Ok((call.broadcast(&bias, &shape)?.matrix(dtype), [0, 1].map(|side| room[side].min(shape[2 + side]))))
}

pub fn portable_geometry(blocks: u32, shared_bytes: u32) -> Geometry {
    Geometry::new(blocks, portable::THREADS).with_shared_bytes(shared_bytes)
}

pub fn hopper_geometry(call: &Call, turns: u32) -> Geometry {
    specialized::geometry(turns.min(call.multiprocessors()))
}
