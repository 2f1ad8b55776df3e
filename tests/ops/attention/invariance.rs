//! Batch invariance: a query's bits depend on its own sequence alone.

use super::case::Case;
use super::planned::random;
use crate::support::{Array, bits, streams};
use warpsmith::*;

/// The results of the last `queries` of one sequence of 700 tokens, in this `form`, beside `others` of these lengths.
fn invariant_rows<T: Float>(
    stream: &Stream,
    like: &Case,
    (queries, keys): (usize, usize),
    others: &[(u32, i64)],
) -> Vec<f64> {
    let whole = Case { queries: 700, keys: 700, ..like.clone() };
    let lengths = [others, &[(queries as u32, keys as i64)]].concat();
    let (case, source) = (whole.clone().lengths(&lengths), whole.inputs::<T>());
    let (mut inputs, row) = (case.inputs::<T>(), case.width);
    for (to, from, first) in [
        (&mut inputs.q, &source.q, keys - queries),
        (&mut inputs.k, &source.k, 0),
        (&mut inputs.v, &source.v, 0),
    ] {
        let last = to.values.len() - from.values.len();
        for (to, from) in to.values[last..].chunks_mut(700 * row).zip(from.values.chunks(700 * row)) {
            to[..(keys - first) * row].copy_from_slice(&from[first * row..keys * row]);
        }
    }
    let sides = case.arrangements();
    let [q, k, v] = [(0, &inputs.q), (1, &inputs.k), (1, &inputs.v)].map(|(side, dense)| {
        let packed = sides[side].pack(dense, f64::NAN);
        stream.upload(&packed.elements::<T>(), &packed.shape).unwrap()
    });
    let y = case.with_op::<T, _>(stream, None, |op| op.forward(stream, &q, &k, &v)).unwrap();
    let y = sides[0].unpack(Array::download(stream, &y), inputs.q.map(|_| 0.0), 0.0);
    let heads = y.values[y.values.len() - source.q.values.len()..].chunks(700 * row);
    heads.flat_map(|head| &head[(queries - 1) * row..queries * row]).copied().collect()
}

#[test]
fn with_batch_invariance_a_query_has_the_same_bits_in_any_batch_chunk_and_form() {
    fn check<T: Float>(stream: &Stream, like: Case) {
        let like = Case { batch_invariant: true, ..like.causal() };
        let alone = invariant_rows::<T>(stream, &like, (1, 650), &[]);
        assert!(alone.iter().all(|value| value.is_finite() && *value != 0.0));
        let crowd = Vec::from_iter((0..100).map(|i| (1, 1 + i % 3)));
        for (case, queries, others) in [
            (like.clone().paged(16), 1, &[(1, 700), (40, 50)][..]),
            (like.clone().paged(48), 150, &[]),
            (like.clone().packed(), 7, &crowd),
            (like.clone(), 70, &[(3, 3)]),
        ] {
            assert_eq!(invariant_rows::<T>(stream, &case, (queries, 650), others), alone, "{case:?}");
        }
    }
    for stream in streams() {
        check::<bf16>(&stream, Case { group: 3, ..Case::new(0, 0, 16) });
        check::<f16>(&stream, Case { key_heads: 2, soft_cap: Some(5.0), ..Case::new(0, 0, 8).window(300) });
    }
}

#[test]
fn with_batch_invariance_a_query_has_the_same_bits_whatever_follows_it() -> Result<()> {
    fn check<T: Float>(stream: &Stream) -> Result<()> {
        let [q, k, v] = [1, 2, 3].map(|seed| random::<T>(stream, &[1, 1, 150, 64], seed));
        let op = Attention::new().causal(true).batch_invariant(true);
        let whole = op.forward(stream, &q, &k, &v)?;
        for token in (0..150).step_by(7) {
            let y =
                op.forward(stream, q.slice(2, token..=token)?, k.slice(2, ..=token)?, v.slice(2, ..=token)?)?;
            assert!(
                bits(stream, &y) == bits(stream, whole.slice(2, token..=token)?),
                "token {token} in {}",
                T::DTYPE
            );
        }
        Ok(())
    }
    streams().iter().try_for_each(|stream| check::<f16>(stream).and_then(|()| check::<bf16>(stream)))
}
