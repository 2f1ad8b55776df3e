//! What the planned kernels add: packed sequences, pages, windows, caps, biases and wide heads.

use super::case::Case;
use super::form::Form;
use super::{any_case, on_each_device};
use crate::support::{
    Array, Coverage, Families, bits, cover_on_each_device, family_of, huge, required_gpu, seeded, streams,
};
use proptest::prelude::*;
use proptest::sample::select;
use warpsmith::*;

pub const FAMILIES: &[&str] = &[
    "attention_plan",
    "attention_planned",
    "attention_planned_dq",
    "attention_planned_dkv",
    "attention_planned_hopper",
];

pub fn random<T: Float>(stream: &Stream, shape: &[usize], seed: u64) -> Tensor<T> {
    stream.upload(&Array::random::<T>(shape, seed).elements(), shape).unwrap()
}

/// `[values.len(), 1, 8]`, with each value all along its row.
fn rows_of(stream: &Stream, values: &[f32]) -> Tensor<bf16> {
    let rows: Vec<_> = values.iter().flat_map(|&value| [bf16::from_f32(value); 8]).collect();
    stream.upload(&rows, [values.len(), 1, 8]).unwrap()
}

fn first_column(stream: &Stream, rows: &Tensor<bf16>) -> Vec<f64> {
    Array::download(stream, rows.select(rows.shape().len() - 1, 0).unwrap()).values
}

#[test]
fn every_kernel_matches_the_reference() {
    cover_on_each_device(&Families(FAMILIES), |coverage| {
        for width in [40, 128, 200] {
            Case::new(140, 150, width).causal().window(70).check::<bf16>(coverage);
            Case::new(70, 140, width).lengths(&[(3, 131), (70, 66)]).packed().check::<f16>(coverage);
        }
        // So many sequences get a list.
        let lengths = Vec::from_iter((0..100).map(|i| (i % 3, i64::from(i % 5))));
        Case::new(2, 4, 8).causal().lengths(&lengths).packed().check::<f16>(coverage);
    });
}

#[test]
fn prompts_and_decoding_in_one_paged_call() {
    on_each_device(|coverage| {
        let lengths = [(1, 300), (140, 170), (0, 0), (33, 33), (2, 16), (32, 64), (0, 20)];
        for page_size in [16, 24, 20, 256] {
            let case =
                Case { group: 3, ..Case::new(140, 300, 16) }.causal().lengths(&lengths).paged(page_size);
            case.check::<bf16>(coverage);
            // The pages that the window has passed have the id -1.
            case.window(40).check::<f16>(coverage);
        }
        Case::new(40, 100, 256).causal().lengths(&[(40, 100), (1, 97)]).paged(16).check::<bf16>(coverage);
        Case { forms: [Form::Dense, Form::Paged(16)], ..Case::new(40, 90, 8) }.check::<f16>(coverage);
    });
}

#[test]
fn long_and_short_sequences_are_split_by_their_own_lengths() {
    on_each_device(|coverage| {
        let case = Case { group: 4, ..Case::new(3, 2500, 8) }.causal();
        case.lengths(&[(1, 2500), (1, 3), (3, 700), (1, 0)]).paged(16).check::<bf16>(coverage);
        Case { group: 7, ..Case::new(20, 1500, 8) }.window(1200).forward_only().check::<f16>(coverage);
        Case::new(1, 1300, 136).forward_only().check::<f16>(coverage);
        // With so many heads the keys stay whole, and a task looks up its pages several times.
        for width in [8, 72, 136] {
            let case = Case { key_heads: 17, batch_invariant: true, ..Case::new(1, 650, width) };
            case.paged(16).check::<bf16>(coverage);
        }
    });
}

#[test]
fn a_cap_and_a_bias() {
    on_each_device(|coverage| {
        let case = Case { group: 2, ..Case::new(70, 90, 16) }.lengths(&[(70, 81), (5, 90)]);
        Case { soft_cap: Some(1.5), ..case.clone() }.causal().check::<bf16>(coverage);
        Case { soft_cap: Some(1e6), ..case.clone() }.packed().check::<f16>(coverage);
        Case { bias: Some([true; 4]), soft_cap: Some(2.0), ..case.clone() }.check::<f16>(coverage);
        Case { bias: Some([false, true, false, true]), ..case.clone() }.packed().check::<bf16>(coverage);
        Case { bias: Some([true, false, true, true]), ..case }.paged(16).check::<bf16>(coverage);
    });
}

#[test]
fn a_bias_may_be_f32_and_may_hide_keys() -> Result<()> {
    for stream in streams() {
        let (q, v) = (rows_of(&stream, &[0.0; 3]), rows_of(&stream, &[2.0, 4.0, 9.0]));
        let [q, v] = [&q, &v].map(|rows| rows.reshape([1, 1, 3, 8]).unwrap());
        let hidden = f32::NEG_INFINITY;
        let bias = stream.upload([[0.0, 0.0, hidden], [hidden; 3], [f32::MIN; 3]].as_flattened(), [3, 3])?;
        let y = Attention::new().bias(&bias).forward(&stream, q, q, v)?;
        assert_eq!(first_column(&stream, &y), [3.0, 0.0, 5.0]);
    }
    Ok(())
}

#[test]
fn a_window_counts_the_query() -> Result<()> {
    for stream in streams() {
        let (q, v) = (rows_of(&stream, &[0.0; 4]), rows_of(&stream, &[0.0, 2.0, 4.0, 6.0]));
        let [q, v] = [&q, &v].map(|rows| rows.reshape([1, 1, 4, 8]).unwrap());
        let y = Attention::new().causal(true).window(2).forward(&stream, q, q, v)?;
        assert_eq!(first_column(&stream, &y), [0.0, 1.0, 3.0, 5.0]);
    }
    Ok(())
}

#[test]
fn an_empty_sequence_s_keys_get_no_gradient() -> Result<()> {
    for stream in streams() {
        let (q, k, v) =
            (rows_of(&stream, &[1.0]), rows_of(&stream, &[0.0; 3]), rows_of(&stream, &[1.0, 2.0, 9.0]));
        let (queries, keys) = (stream.upload(&[0u32, 0, 1], [3])?, stream.upload(&[0u32, 2, 3], [3])?);
        let op = Attention::new().query_offsets(&queries).key_offsets(&keys);
        let (y, lse) = op.forward_saving(&stream, &q, &k, &v)?;
        assert_eq!(first_column(&stream, &y), [9.0]);
        assert_eq!(
            first_column(&stream, &op.backward(&stream, &q, &q, &k, &v, &y, &lse)?.dv),
            [0.0, 0.0, 1.0]
        );
    }
    Ok(())
}

#[test]
fn empty_tensors() {
    on_each_device(|coverage| {
        Case::new(0, 40, 8).packed().check::<f16>(coverage);
        Case::new(40, 0, 8).packed().check::<f16>(coverage);
        Case::new(40, 0, 8).window(3).check::<f16>(coverage);
        Case { batches: 0, ..Case::new(40, 40, 8) }.packed().check::<f16>(coverage);
        Case { key_heads: 0, ..Case::new(40, 40, 8) }.packed().check::<f16>(coverage);
    });
}

#[test]
fn sequences_may_share_pages_and_one_graph_serves_any_lengths() -> Result<()> {
    for stream in streams() {
        let (q, cache) =
            (random::<bf16>(&stream, &[60, 2, 8], 1), random::<bf16>(&stream, &[5, 2, 16, 1, 8], 2));
        let (k, v) = (cache.select(1, 0)?, cache.select(1, 1)?);
        let table = stream.upload(&[3u32, 1, 0, 4, 3, 1, 2, 4], [2, 4])?;
        let (mut offsets, mut lengths) = (stream.zeros::<u32>([3])?, stream.zeros::<u32>([2])?);
        let attend = |offsets: &Tensor<u32>, lengths: &Tensor<u32>| {
            let op =
                Attention::new().causal(true).query_offsets(offsets).page_table(&table).key_lengths(lengths);
            op.forward(&stream, &q, k, v)
        };
        let (graph, y) = stream.capture(|| attend(&offsets, &lengths))?;
        for (new_offsets, new_lengths) in
            [([0, 50, 51], [64, 40]), ([0, 1, 2], [33, 50]), ([0, 1, 60], [1, 59])]
        {
            stream.upload_into(&new_offsets, &mut offsets)?;
            stream.upload_into(&new_lengths, &mut lengths)?;
            graph.replay(&stream)?;
            assert!(bits(&stream, &y) == bits(&stream, &attend(&offsets, &lengths)?));

            let (first, end) = (new_offsets[1] as usize, new_offsets[2] as usize);
            let [k, v] = [k, v].map(|pages| embedding(&stream, pages, table.select(0, 1).unwrap()).unwrap());
            let [k, v] =
                [&k, &v].map(|rows| rows.reshape([1, 1, 64, 8])?.slice(2, ..new_lengths[1] as usize));
            let own = q.slice(0, first..end)?.reshape([1, end - first, 2, 8])?.transpose(1, 2)?;
            let want = Attention::new().causal(true).forward(&stream, own, k?, v?)?;
            let want = Array::download(&stream, want.select(0, 0)?.transpose(0, 1)?);
            let tolerance = crate::support::Tolerance { relative: 0.01, absolute: 0.01 };
            Array::download(&stream, y.slice(0, first..end)?).assert_close(
                &want,
                tolerance,
                "the second sequence",
            );
        }
    }
    Ok(())
}

#[test]
fn a_graph_may_advance_its_own_lengths() -> Result<()> {
    for stream in streams() {
        let (q, cache) =
            (random::<f16>(&stream, &[1, 2, 1, 8], 1), random::<f16>(&stream, &[3, 16, 1, 8], 2));
        let (table, mut lengths) = (stream.upload(&[2, 0, 1], [1, 3])?, stream.upload(&[1], [1])?);
        let step = stream.upload(&[20], [1])?;
        let attend = |lengths: &Tensor<i32>| {
            Attention::new().page_table(&table).key_lengths(lengths).forward(&stream, &q, &cache, &cache)
        };
        let (graph, y) = stream.capture(|| {
            add_ids_into(&stream, InPlace, &step, &mut lengths).and_then(|()| attend(&lengths))
        })?;
        for length in [21, 41] {
            graph.replay(&stream)?;
            assert!(bits(&stream, &y) == bits(&stream, &attend(&stream.upload(&[length], [1])?)?));
        }
    }
    Ok(())
}

#[test]
fn decoding_a_few_sequences_takes_two_launches_and_copies_nothing() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let (q, cache) = (stream.zeros::<bf16>([4, 8, 64])?, stream.zeros::<bf16>([9, 2, 16, 2, 64])?);
    let (offsets, lengths, table) =
        (stream.zeros::<u32>([5])?, stream.zeros::<u32>([4])?, stream.zeros::<u32>([4, 99])?);
    let op = Attention::new().causal(true).query_offsets(&offsets).page_table(&table).key_lengths(&lengths);
    let plan = stream.plan(|| op.forward(&stream, &q, cache.select(1, 0)?, cache.select(1, 1)?))?;
    assert!(plan.kernels().map(family_of).eq(["attention_planned", "attention_combine"]));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn huge_caches_have_pages_past_2_to_the_32_elements() {
    huge(|stream| {
        let (shape, last) = ([(1 << 17) + 2, 32, 8, 128], (1 << 17) + 1);
        let mut cache = stream.empty::<bf16>(shape).unwrap();
        fill(stream, bf16::NAN, &mut cache).unwrap();
        let (slot, one) = (stream.upload(&[32 * last], [1]).unwrap(), stream.upload(&[1], [1]).unwrap());
        let sevens = stream.upload(&[bf16::from_f32(7.0); 1024], [1, 8, 128]).unwrap();
        let mut values = copy(stream, &cache).unwrap();
        CacheWrite::new(&slot).forward(stream, &sevens, &sevens, &sevens, (&mut cache, &mut values)).unwrap();
        let table = stream.upload(&[last], [1, 1]).unwrap();
        for queries in [1, 200] {
            let q = stream.zeros([1, 8, queries, 128]).unwrap();
            let y = Attention::new()
                .page_table(&table)
                .key_lengths(&one)
                .forward(stream, &q, &cache, &values)
                .unwrap();
            assert!(Array::download(stream, &y).values.iter().all(|&value| value == 7.0));
        }
    });
}

/// Sizes at which every multiprocessor of a GPU has several tasks.
#[test]
#[ignore = "needs a GPU"]
fn many_long_sequences_on_the_gpu() {
    let gpu = required_gpu();
    for device in [gpu.portable(), gpu] {
        let stream = device.stream().unwrap();
        let coverage = Coverage::new(&stream);
        let mixed = Vec::from_iter((0..150).map(|i| (if i % 50 == 7 { 300 } else { 1 }, 300 + i * i % 200)));
        Case { key_heads: 4, group: 4, ..Case::new(300, 500, 8) }
            .causal()
            .lengths(&mixed)
            .paged(16)
            .check::<bf16>(&coverage);
        Case { key_heads: 30, ..Case::new(400, 400, 8) }
            .causal()
            .lengths(&[(400, 400), (130, 390)])
            .packed()
            .check::<f16>(&coverage);
        Case::new(500, 500, 256).causal().check::<bf16>(&coverage);
        Case::new(400, 500, 128).causal().window(200).paged(16).check::<f16>(&coverage);
    }
}

fn any_planned_case() -> impl Strategy<Value = Case> {
    let forms = (
        select(&[Form::Dense, Form::Packed][..]),
        select(&[Form::Dense, Form::Packed, Form::Paged(16), Form::Paged(40)][..]),
    );
    let options = (
        1usize..220,
        proptest::option::of(0.5..8.0),
        proptest::option::weighted(0.3, any::<[bool; 4]>()),
        any::<bool>(),
    );
    (any_case(), forms, options).prop_map(
        |(case, (queries, keys), (window, soft_cap, bias, batch_invariant))| Case {
            forms: [queries, keys],
            window: Some(window),
            soft_cap,
            bias,
            batch_invariant,
            ..case
        },
    )
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn any_problem_in_any_form(case in any_planned_case()) {
        on_each_device(|coverage| case.check::<f16>(coverage));
    }
}
