use crate::support::{
    Operand, Placement, assert_matches_candle, assert_refused, on_each_device, placements, seeded,
};
use candle_core::{D, DType, Result, Tensor};
use proptest::prelude::*;
use warpsmith_candle::{flash_attn, flash_attn_varlen};

fn composed(q: &Tensor, k: &Tensor, v: &Tensor, scale: f32, causal: bool) -> Result<Tensor> {
    composed_with([q, k, v], scale, causal, Ok)
}

/// What `candle-flash-attn` computes, from candle's plain ops, with one more `step` on the weights.
pub fn composed_with(
    [q, k, v]: [&Tensor; 3],
    scale: f32,
    causal: bool,
    step: impl Fn(Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let ((batch, queries, heads, size), (_, keys, key_heads, _)) = (q.dims4()?, k.dims4()?);
    let for_each_head = |x: &Tensor| {
        let groups = x.transpose(1, 2)?.unsqueeze(2)?.broadcast_as((
            batch,
            key_heads,
            heads / key_heads,
            keys,
            size,
        ))?;
        groups.contiguous()?.reshape((batch, heads, keys, size))
    };
    let sees = |query, key| f64::from(u8::from(!causal || key + queries <= query + keys));
    let seen = (0..queries).flat_map(|query| (0..keys).map(move |key| sees(query, key)));
    let seen = Tensor::from_iter(seen, q.device())?.reshape((queries, keys))?;

    let scores = q.transpose(1, 2)?.contiguous()?.matmul(&for_each_head(k)?.t()?.contiguous()?)?;
    let scores = (scores * f64::from(scale))?.broadcast_add(&seen.affine(1e3, -1e3)?)?;
    // The second mask is for a query that sees no key.
    let weights = candle_nn::ops::softmax(&scores, D::Minus1)?.broadcast_mul(&seen)?;
    step(weights)?.matmul(&for_each_head(v)?)?.transpose(1, 2)?.contiguous()
}

fn check(operands: &[Operand], scale: f32, causal: bool, split: impl Fn(&[Tensor]) -> Result<Vec<Tensor>>) {
    let run = |attention: fn(&Tensor, &Tensor, &Tensor, f32, bool) -> Result<Tensor>, inputs: &[Tensor]| {
        let qkv = split(inputs)?;
        attention(&qkv[0], &qkv[1], &qkv[2], scale, causal)
    };
    assert_matches_candle(operands, 0.5, |x| run(flash_attn, x), |x| run(composed, x));
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn any_lengths_groups_layouts_and_type(
        (batch, key_heads, group) in (1..3usize, 1..3usize, 1..3usize),
        (queries, keys) in (1..12usize, 1..12usize),
        size in prop::sample::select(&[8, 24, 64][..]),
        dtype in prop::sample::select(&[DType::F16, DType::BF16][..]),
        (scale, causal) in (0.1f32..0.6, any::<bool>()),
        places in prop::array::uniform3((placements(), prop::bool::weighted(0.6))),
    ) {
        let q = Operand::new(&[batch, queries, key_heads * group, size], dtype).placed(places[0]);
        let [k, v] = [1, 2].map(|index| Operand::new(&[batch, keys, key_heads, size], dtype).placed(places[index]));
        check(&[q, k, v], scale, causal, |x| Ok(x.into()));
    }
}

/// Long enough for Hopper's own kernels.
#[test]
fn the_parts_of_a_packed_tensor() {
    check(&[Operand::new(&[1, 70, 3, 64], DType::BF16)], 0.125, true, |x| x[0].chunk(3, 2));
}

#[test]
fn one_query_over_a_cache_with_no_gradients() {
    let cache = Operand::new(&[2, 150, 1, 128], DType::F16)
        .placed((Placement::Narrowed { axis: 1, before: 0 }, false));
    let q = Operand::new(&[2, 1, 4, 128], DType::F16).placed((Placement::Dense, false));
    check(&[q, cache.clone(), cache], 0.5, true, |x| Ok(x.into()));
}

#[test]
fn one_tensor_as_queries_keys_and_values() {
    check(&[Operand::new(&[1, 5, 2, 16], DType::F16)], 0.25, false, |x| Ok(vec![x[0].clone(); 3]));
}

#[test]
fn packed_sequences_are_attended_one_by_one() {
    let (queries, keys) = ([0, 3, 4, 44], [0, 5, 14, 54]);
    let [q, k] = [[44, 4, 16], [54, 2, 16]].map(|shape| Operand::new(&shape, DType::F16));
    let ours = |x: &[Tensor]| {
        let [queries, keys] =
            [queries, keys].map(|offsets| Tensor::from_iter(offsets.map(|it| it as u32), x[0].device()));
        flash_attn_varlen(&x[0], &x[1], &x[2], &queries?, &keys?, 40, 40, 0.3, true)
    };
    let theirs = |x: &[Tensor]| {
        let sequence = |i: usize| {
            let part = |x: &Tensor, offsets: [usize; 4]| {
                x.narrow(0, offsets[i], offsets[i + 1] - offsets[i])?.unsqueeze(0)
            };
            composed(&part(&x[0], queries)?, &part(&x[1], keys)?, &part(&x[2], keys)?, 0.3, true)?.squeeze(0)
        };
        Tensor::cat(&[sequence(0)?, sequence(1)?, sequence(2)?], 0)
    };
    assert_matches_candle(&[q, k.clone(), k], 0.5, ours, theirs);
}

#[test]
fn an_offset_out_of_range_fails_every_call_that_has_it() {
    on_each_device(|device| {
        let (x, offsets) = (Tensor::zeros((4, 1, 8), DType::F16, device)?, Tensor::new(&[0u32, 4], device)?);
        let attend = |x: &Tensor| flash_attn_varlen(x, x, x, &offsets, &offsets, 4, 4, 1., false);
        attend(&x)?;
        (0..2).try_for_each(|_| {
            x.narrow(0, 0, 3).map(|fewer| assert_refused(attend(&fewer), "id 4 is out of range"))
        })
    });
}
