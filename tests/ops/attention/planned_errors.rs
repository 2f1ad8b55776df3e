//! Bad offsets, pages, lengths and settings of the planned kernels.

use super::planned::random;
use crate::support::{assert_out_of_range, assert_refused, streams};
use warpsmith::*;

#[test]
fn a_bad_offset_is_reported_and_gives_zeros() -> Result<()> {
    for (stream, tokens) in streams().iter().flat_map(|stream| [(stream, 7), (stream, 90)]) {
        let (x, end) = (random::<bf16>(stream, &[tokens, 1, 8], 1), tokens as i32);
        let good = stream.upload(&[0, 2, 5, end], [4])?;
        for (offsets, id, limit) in [
            ([0, 5, 2, end], 5, 3),
            ([0, 2, 5, end + 1], end + 1, tokens + 1),
            ([0, 0, -1, -1], -1, tokens + 1),
        ] {
            let bad = stream.upload(&offsets, [4])?;
            for (name, [queries, keys]) in [("query_offsets", [&bad, &good]), ("key_offsets", [&good, &bad])]
            {
                let op = Attention::new().query_offsets(queries).key_offsets(keys);
                let (y, lse) = op.forward_saving(stream, &x, &x, &x)?;
                assert_out_of_range(stream, ["attention", name], id.into(), limit);
                let gradients = op.backward(stream, &x, &x, &x, &x, &y, &lse)?;
                assert_out_of_range(stream, ["attention_backward", name], id.into(), limit);
                for result in [y, gradients.dq, gradients.dk, gradients.dv] {
                    assert_eq!(stream.download(&result)?, vec![bf16::ZERO; x.len()]);
                }
            }
        }
    }
    Ok(())
}

#[test]
fn a_bad_page_or_length_is_reported() -> Result<()> {
    for (stream, queries) in streams().iter().flat_map(|stream| [(stream, 1), (stream, 40)]) {
        let (q, cache) =
            (random::<f16>(stream, &[1, 1, queries, 8], 1), random::<f16>(stream, &[3, 16, 1, 8], 2));
        for (pages, length, operand, id, limit) in [
            ([0, 3, 1], 48, "page_table", 3, 3),
            ([0, 1, -1], 33, "page_table", -1, 3),
            ([0, 1, 2], 49, "key_lengths", 49, 49),
        ] {
            let (table, lengths) = (stream.upload(&pages, [1, 3])?, stream.upload(&[length], [1])?);
            Attention::new().page_table(&table).key_lengths(&lengths).forward(stream, &q, &cache, &cache)?;
            assert_out_of_range(stream, ["attention", operand], id, limit);
        }
        let (x, offsets) = (random::<f16>(stream, &[9, 1, 8], 1), stream.upload(&[0, 3, 9], [3])?);
        let (op, bias) =
            (Attention::new().query_offsets(&offsets).key_offsets(&offsets), stream.zeros::<f16>([9, 5])?);
        op.bias(&bias).forward(stream, &x, &x, &x)?;
        assert_out_of_range(stream, ["attention", "key_offsets"], 9, 9);
    }
    Ok(())
}

#[test]
fn bad_arguments_are_refused() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let (zeros, ids) = (
        |shape: &[usize]| stream.zeros::<f16>(shape).unwrap(),
        |shape: &[usize]| stream.zeros::<u32>(shape).unwrap(),
    );
    let (op, dense, packed, pages) =
        (Attention::new(), zeros(&[2, 2, 5, 8]), zeros(&[7, 2, 8]), zeros(&[3, 16, 2, 8]));
    let (offsets, lengths, table) = (ids(&[3]), ids(&[2]), ids(&[2, 4]));
    let (both, paged) =
        (op.query_offsets(&offsets).key_offsets(&offsets), op.page_table(&table).key_lengths(&lengths));
    let (none, tall, long, double) = (ids(&[0]), ids(&[3, 4]), zeros(&[6]), stream.zeros::<f64>([5])?);
    for (op, q, k, operand) in [
        (both, &dense, &packed, "q"),
        (both, &packed, &dense, "k"),
        (both.query_offsets(&none), &packed, &packed, "query_offsets"),
        (both.key_offsets(&lengths), &packed, &packed, "key_offsets"),
        (both.query_lengths(&lengths), &packed, &packed, "query_lengths"),
        (both.key_lengths(&lengths), &packed, &packed, "key_lengths"),
        (both.page_table(&table), &packed, &pages, "key_offsets"),
        (op.page_table(&table), &dense, &pages, "key_lengths"),
        (paged, &dense, &packed, "k"),
        (paged.page_table(&tall), &dense, &pages, "page_table"),
        (op.window(0), &dense, &dense, "window"),
        (op.soft_cap(0.0), &dense, &dense, "soft_cap"),
        (op.soft_cap(-1.0), &dense, &dense, "soft_cap"),
        (op.soft_cap(f64::INFINITY), &dense, &dense, "soft_cap"),
        (op.bias(&long), &dense, &dense, "bias"),
        (op.bias(&double), &dense, &dense, "bias"),
    ] {
        assert_refused(op.forward(&stream, q, k, k), "attention", operand);
    }
    let (y, lse) = paged.forward_saving(&stream, &dense, &pages, &pages)?;
    assert_refused(
        paged.backward(&stream, &y, &dense, &pages, &pages, &y, &lse),
        "attention_backward",
        "page_table",
    );
    Ok(())
}
