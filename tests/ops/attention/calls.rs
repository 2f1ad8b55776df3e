//! Views, plans, refusals, and tensors of more than 2^32 elements.

use crate::support::{Array, assert_out_of_range, assert_refused, bits, family_of, huge, streams};
use warpsmith::*;

fn random(stream: &Stream, shape: &[usize], seed: u64) -> Result<Tensor<bf16>> {
    stream.upload(&Array::random::<bf16>(shape, seed).elements(), shape)
}

/// `y`, `dq`, `dk` and `dv`, with `q` as `dy`.
fn both_passes(stream: &Stream, [q, k, v]: [View<bf16>; 3]) -> Result<[Tensor<bf16>; 4]> {
    let op = Attention::new().causal(true);
    let (y, lse) = op.forward_saving(stream, q, k, v)?;
    let AttentionGradients { dq, dk, dv, .. } = op.backward(stream, q, q, k, v, &y, &lse)?;
    Ok([y, dq, dk, dv])
}

#[test]
fn a_packed_tensor_is_read_and_written_where_it_lies() -> Result<()> {
    for stream in streams() {
        // Two query heads, one of keys and one of values.
        let packed = random(&stream, &[2, 40, 4, 32], 1)?;
        let (q, rest) = packed.transpose(1, 2)?.split_at(1, 2)?;
        let (k, v) = rest.split_at(1, 1)?;
        let (mut y, mut lse) = (stream.zeros([2, 40, 2, 32])?, stream.zeros([2, 2, 40])?);
        let mut gradients = stream.zeros(packed.shape())?;
        let mut run = || {
            let op = Attention::new().causal(true);
            op.forward_saving_into(&stream, q, k, v, y.view_mut().transpose(1, 2)?, &mut lse)?;
            let (dq, rest) = gradients.view_mut().transpose(1, 2)?.split_at(1, 2)?;
            let (dk, dv) = rest.split_at(1, 1)?;
            let targets = AttentionGradientsMut::new().dq(dq).dk(dk).dv(dv);
            op.backward_into(&stream, q, q, k, v, y.transpose(1, 2)?, &lse, targets)
        };
        let plan = stream.plan(&mut run)?;
        assert_eq!(
            plan.kernels().filter(|kernel| kernel.starts_with("attention")).count(),
            plan.kernels().count()
        );
        assert_eq!(plan.accumulator(), Some(DType::F32));
        run()?;

        let dense = [copy(&stream, q)?, copy(&stream, k)?, copy(&stream, v)?];
        let want = both_passes(&stream, dense.each_ref().map(Tensor::view))?;
        let part = |heads: std::ops::Range<usize>| gradients.transpose(1, 2)?.slice(1, heads);
        for (got, want) in [y.transpose(1, 2)?, part(0..2)?, part(2..3)?, part(3..4)?].into_iter().zip(&want)
        {
            assert!(bits(&stream, got) == bits(&stream, want));
        }
    }
    Ok(())
}

#[test]
fn keys_that_are_broadcast_give_the_bits_of_their_copy() -> Result<()> {
    for (stream, queries) in streams().iter().flat_map(|stream| [(stream, 2), (stream, 40)]) {
        let (q, shared) = (random(stream, &[2, 1, queries, 16], 1)?, random(stream, &[30, 16], 2)?);
        let k = shared.broadcast([2, 1, 30, 16])?;
        let dense = copy(stream, k)?;
        let got = both_passes(stream, [q.view(), k, k])?;
        let want = both_passes(stream, [q.view(), dense.view(), dense.view()])?;
        assert!(got.iter().zip(&want).all(|(got, want)| bits(stream, got) == bits(stream, want)));
    }
    Ok(())
}

#[test]
fn decoding_splits_its_keys_and_a_long_prompt_takes_no_scratch() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let plan = |queries: usize| {
        stream.plan(|| {
            let (q, cache) = (stream.zeros::<f16>([1, 8, queries, 128])?, stream.zeros([1, 2, 8192, 128])?);
            Attention::new().causal(true).forward(&stream, &q, &cache, &cache)
        })
    };
    let (decoding, prompt) = (plan(1)?, plan(8192)?);
    assert!(decoding.kernels().map(family_of).skip(2).eq(["attention", "attention_combine"]));
    assert!(prompt.kernels().map(family_of).skip(2).eq(["attention_hopper"]));
    assert_eq!(prompt.scratch_bytes(), 0);
    Ok(())
}

#[test]
fn a_length_out_of_range_is_reported_and_counts_as_zero() -> Result<()> {
    for (stream, positions) in streams().iter().flat_map(|stream| [(stream, 4), (stream, 40)]) {
        let x = random(stream, &[1, 1, positions, 8], 1)?;
        let (long, negative) = (stream.upload(&[41u32], [1])?, stream.upload(&[-1i32], [1])?);
        for (op, operand, id) in [
            (Attention::new().key_lengths(&long), "key_lengths", 41),
            (Attention::new().query_lengths(&negative), "query_lengths", -1),
        ] {
            let (y, lse) = op.forward_saving(stream, &x, &x, &x)?;
            assert_out_of_range(stream, ["attention", operand], id, positions + 1);
            let gradients = op.backward(stream, &x, &x, &x, &x, &y, &lse)?;
            assert_out_of_range(stream, ["attention_backward", operand], id, positions + 1);
            for result in [y, gradients.dq, gradients.dk, gradients.dv] {
                assert_eq!(stream.download(&result)?, vec![bf16::ZERO; x.len()]);
            }
        }
    }
    Ok(())
}

#[test]
fn bad_arguments_are_refused() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let zeros = |shape: &[usize]| stream.zeros::<f16>(shape).unwrap();
    let (op, q, k) = (Attention::new(), zeros(&[2, 4, 3, 32]), zeros(&[2, 2, 5, 32]));
    let refused = |op: Attention, q: &Tensor<f16>, k: &Tensor<f16>, v: &Tensor<f16>, operand| {
        assert_refused(op.forward_saving(&stream, q, k, v), "attention", operand);
    };
    for shape in [&[][..], &[4, 3, 32], &[2, 4, 3, 0], &[2, 4, 3, 12], &[2, 4, 3, 264]] {
        refused(op, &zeros(shape), &k, &k, "q");
    }
    for shape in
        [&[2, 5, 32][..], &[1, 2, 5, 32], &[2, 3, 5, 32], &[2, 8, 5, 32], &[2, 0, 5, 32], &[2, 2, 5, 64]]
    {
        refused(op, &q, &zeros(shape), &zeros(shape), "k");
    }
    refused(op, &q, &k, &zeros(&[2, 2, 4, 32]), "v");
    for scale in [f64::NAN, f64::INFINITY, 1e39] {
        refused(op.scale(scale), &q, &k, &k, "scale");
    }
    let lengths = stream.zeros::<u32>([3])?;
    refused(op.query_lengths(&lengths), &q, &k, &k, "query_lengths");
    refused(op.key_lengths(&lengths), &q, &k, &k, "key_lengths");
    let (wide, row) = (stream.zeros::<f32>([1, 1, 1, 32])?, zeros(&[32]));
    assert_refused(op.forward(&stream, &wide, &wide, &wide), "attention", "q");
    let endless = row.broadcast([2, 2, 1 << 31, 32])?;
    assert_refused(op.forward(&stream, &q, endless, endless), "attention", "k");

    let (mut y, mut lse) = op.forward_saving(&stream, &q, &k, &k)?;
    let (mut other, mut short) = (zeros(&[2, 4, 2, 32]), stream.zeros::<f32>([2, 4, 2])?);
    assert_refused(op.forward_saving_into(&stream, &q, &k, &k, &mut other, &mut lse), "attention", "y");
    assert_refused(op.forward_saving_into(&stream, &q, &k, &k, &mut y, &mut short), "attention", "lse");
    let name = "attention_backward";
    assert_refused(op.backward(&stream, &other, &q, &k, &k, &y, &lse), name, "dy");
    assert_refused(op.backward(&stream, &y, &q, &k, &k, &other, &lse), name, "y");
    assert_refused(op.backward(&stream, &y, &q, &k, &k, &y, &short), name, "lse");
    let mut dq = stream.upload(&vec![f16::ONE; q.len()], q.shape())?;
    let targets = AttentionGradientsMut::new().dq(&mut dq).dv(&mut other);
    assert_refused(op.backward_into(&stream, &y, &q, &k, &k, &y, &lse, targets), name, "dv");
    assert_eq!(stream.download(&dq)?, vec![f16::ONE; q.len()]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn huge_batches_end_in_the_result_of_their_last_sample() {
    huge(|stream| {
        // Past 2^32 elements and 65535 batches, on the kernels for few rows and for many.
        for sample in [[1, 8, 32, 128], [1, 2, 128, 128]] {
            let (batches, sample) = ((1 << 17) + 3, random(stream, &sample, 1).unwrap());
            let mut x = stream.zeros([&[batches], &sample.shape()[1..]].concat()).unwrap();
            copy_into(stream, &sample, x.view_mut().slice(0, batches - 1..).unwrap()).unwrap();
            let want = both_passes(stream, [sample.view(); 3]).unwrap();
            for (got, want) in both_passes(stream, [x.view(); 3]).unwrap().iter().zip(&want) {
                assert!(bits(stream, got.select(0, batches - 1).unwrap()) == bits(stream, want));
            }
        }
    });
}
