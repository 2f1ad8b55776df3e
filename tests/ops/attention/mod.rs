mod calls;
mod case;
pub mod dropout;
mod extremes;
mod form;
pub mod fp8;
mod invariance;
pub mod planned;
mod planned_errors;
mod reference;

use crate::support::{Array, Coverage, Families, any_placement, cover_on_each_device, seeded, streams};
use case::Case;
use proptest::prelude::*;
use proptest::sample::select;
use warpsmith::*;

pub const FAMILIES: &[&str] = &[
    "attention",
    "attention_combine",
    "attention_dq",
    "attention_dkv",
    "attention_hopper",
    "attention_hopper_dq",
    "attention_hopper_dkv",
];

fn on_each_device(test: impl Fn(&Coverage)) {
    streams().iter().for_each(|stream| test(&Coverage::new(stream)));
}

#[test]
fn every_kernel_matches_the_reference() {
    cover_on_each_device(&Families(FAMILIES), |coverage| {
        for width in [32, 40, 64, 72, 96, 128] {
            Case::new(150, 150, width).causal().check::<bf16>(coverage);
            Case::new(70, 140, width).check::<f16>(coverage);
        }
        for width in [72, 96, 128] {
            let grouped = Case { group: 2, ..Case::new(61, 140, width) };
            grouped.check_repeated::<bf16>(coverage, 2);
            grouped.lengths(&[(50, 131)]).check_repeated::<f16>(coverage, 2);
        }
        Case::new(110, 400, 72).causal().check_repeated::<bf16>(coverage, 8);
        let decoding = Case { group: 3, ..Case::new(1, 520, 32) }.forward_only();
        decoding.check::<f16>(coverage);
        decoding.check::<bf16>(coverage);
    });
}

#[test]
fn both_sides_of_each_tile_and_of_each_choice_of_kernel() {
    on_each_device(|coverage| {
        for positions in [1, 32, 33, 64, 65, 128, 129] {
            Case::new(positions, positions, 8).causal().check::<f16>(coverage);
        }
        for (queries, keys) in [(32, 511), (32, 512), (33, 40), (3, 33), (130, 2)] {
            Case::new(queries, keys, 8).causal().check::<f16>(coverage);
        }
        for width in [32, 56, 72, 120] {
            Case::new(35, 20, width).check::<bf16>(coverage);
        }
    });
}

/// Blocks that stay go round their rings of buffers, take tiles in pairs, and meet tiles with nothing to do.
#[test]
fn many_tiles_with_lengths_and_grouped_heads() {
    on_each_device(|coverage| {
        let lengths = [(260, 290), (0, 100), (200, 40)];
        Case { group: 2, ..Case::new(260, 300, 16) }.causal().lengths(&lengths).check::<f16>(coverage);
        Case { key_heads: 2, ..Case::new(130, 200, 72) }
            .lengths(&[(129, 199), (9, 0), (7, 1)])
            .check::<bf16>(coverage);
    });
}

#[test]
fn decoding_from_a_cache_that_is_partly_filled() {
    on_each_device(|coverage| {
        let lengths = [(2, 1100), (1, 700), (2, 1), (0, 30), (1, 0)];
        let cache = Case { group: 4, ..Case::new(2, 1100, 24) }.forward_only();
        cache.causal().lengths(&lengths).check::<bf16>(coverage);
        // More splits than a warp has lanes, and a group that does not divide a tile.
        Case::new(1, 9000, 8).forward_only().check::<f16>(coverage);
        Case { group: 7, ..Case::new(10, 600, 8) }.causal().forward_only().check::<f16>(coverage);
    });
}

#[test]
fn a_query_that_sees_no_key_gives_zeros_and_finite_gradients() {
    on_each_device(|coverage| {
        Case::new(5, 5, 32).lengths(&[(5, 0), (5, 3)]).causal().check::<bf16>(coverage);
        Case::new(40, 40, 32).lengths(&[(40, 0), (40, 3)]).causal().check::<f16>(coverage);
    });
}

#[test]
fn empty_tensors() {
    on_each_device(|coverage| {
        Case::new(0, 40, 32).check::<f16>(coverage);
        Case::new(40, 0, 32).check::<f16>(coverage);
        Case { batches: 0, ..Case::new(40, 40, 32) }.check::<f16>(coverage);
        Case { key_heads: 0, ..Case::new(40, 40, 32) }.check::<f16>(coverage);
    });
}

#[test]
fn each_gradient_is_optional_and_can_be_added_to() {
    on_each_device(|coverage| {
        for (index, accumulate) in [(0, true), (1, false), (2, true)] {
            let wanted = [0, 1, 2].map(|i| i == index);
            Case { wanted, accumulate, ..Case::new(40, 36, 16) }.lengths(&[(38, 33)]).check::<f16>(coverage);
        }
    });
}

#[test]
fn a_scale_may_be_zero_or_negative() {
    on_each_device(|coverage| {
        for scale in [0.0, -0.5] {
            Case { scale: Some(scale), ..Case::new(40, 50, 16) }.causal().check::<f16>(coverage);
        }
    });
}

#[test]
fn scores_far_from_zero_neither_overflow_nor_cancel() {
    on_each_device(|coverage| {
        // One column adds the same to every score.
        for offset in [-20.0, 20.0] {
            let case = Case { scale: Some(0.5), ..Case::new(40, 140, 8) };
            let mut inputs = case.inputs::<f16>();
            inputs.q.values.iter_mut().step_by(8).for_each(|value| *value = offset);
            inputs.k.values.iter_mut().step_by(8).for_each(|value| *value = 30.0);
            case.check_with::<f16>(coverage, &inputs);
        }
        // Scores near 10^10 pick one value each.
        let stream = coverage.stream;
        let inputs = Case::new(40, 140, 8).inputs::<f16>();
        let [q, k] = [&inputs.q, &inputs.k].map(|input| input.map(|value| 8192.0 * value));
        let best_value = |q: &[f64]| {
            let score = |key: usize| q.iter().zip(&k.values[8 * key..]).map(|(q, k)| q * k).sum::<f64>();
            let key = (0..140).max_by(|&a, &b| score(a).total_cmp(&score(b))).unwrap();
            inputs.v.values[8 * key..][..8].to_vec()
        };
        let want: Vec<_> = q.values.chunks(8).flat_map(best_value).collect();
        let [q, k, v] =
            [&q, &k, &inputs.v].map(|it| stream.upload(&it.elements::<f16>(), &it.shape).unwrap());
        let y = Attention::new().scale(30.0).forward(stream, &q, &k, &v).unwrap();
        assert_eq!(Array::download(stream, &y).values, want);
    });
}

#[test]
fn tiles_of_only_minus_infinity_leave_the_one_finite_score() {
    for stream in streams() {
        for (queries, keys, finite) in [(40, 300, 0), (40, 300, 299), (1, 1100, 500)] {
            let k: Vec<_> =
                (0..keys).map(|key| [if key == finite { f16::ONE } else { f16::NEG_INFINITY }; 8]).collect();
            let v: Vec<_> = (0..keys).map(|key| [f16::from_f32(key as f32 + 1.0); 8]).collect();
            let [k, v] = [k, v].map(|rows| stream.upload(rows.as_flattened(), [1, 1, keys, 8]).unwrap());
            let q = stream.upload(&vec![f16::ONE; queries * 8], [1, 1, queries, 8]).unwrap();
            let y = Attention::new().forward(&stream, &q, &k, &v).unwrap();
            assert_eq!(Array::download(&stream, &y).values, vec![finite as f64 + 1.0; queries * 8]);
        }
    }
}

#[test]
fn a_nan_that_is_seen_reaches_its_own_queries_alone() {
    for (stream, positions) in streams().iter().flat_map(|stream| [(stream, 20), (stream, 140)]) {
        let mut inputs = Case::new(positions, positions, 8).inputs::<bf16>();
        inputs.k.values[8 * 10] = f64::NAN;
        let [q, k, v] = [&inputs.q, &inputs.k, &inputs.v]
            .map(|it| stream.upload(&it.elements::<bf16>(), &it.shape).unwrap());
        let y = Array::download(stream, &Attention::new().causal(true).forward(stream, &q, &k, &v).unwrap());
        assert!(y.values.iter().enumerate().all(|(at, value)| value.is_nan() == (at / 8 >= 10)));
    }
}

/// Sizes at which every multiprocessor of a GPU has several tiles.
#[test]
#[ignore = "needs a GPU"]
fn long_sequences_on_the_gpu() {
    let gpu = crate::support::required_gpu();
    for device in [gpu.portable(), gpu] {
        let stream = device.stream().unwrap();
        let coverage = Coverage::new(&stream);
        Case { batches: 2, key_heads: 30, ..Case::new(520, 520, 8) }.causal().check::<bf16>(&coverage);
        Case { key_heads: 50, group: 2, ..Case::new(140, 140, 72) }.check::<f16>(&coverage);
        Case::new(700, 1500, 64).causal().check::<f16>(&coverage);
        Case::new(600, 600, 128).causal().check::<bf16>(&coverage);
    }
}

fn any_case() -> impl Strategy<Value = Case> {
    let sizes = (1usize..3, 1usize..3, 1usize..4, 1usize..140, 1usize..200, select(&[8, 32, 64, 80][..]));
    let options = (any::<[bool; 4]>(), any::<[[u8; 2]; 2]>(), any_placement());
    (sizes, options).prop_map(
        |((batches, key_heads, group, queries, keys, width), (flags, parts, placement))| {
            let [causal, accumulate, has_query_lengths, has_key_lengths] = flags;
            let lengths = |side: usize, all: usize| {
                parts[side].map(|part| all * usize::from(part) / 255).into_iter().take(batches)
            };
            Case {
                batches,
                key_heads,
                group,
                causal,
                query_lengths: has_query_lengths.then(|| lengths(0, queries).map(|n| n as u32).collect()),
                key_lengths: has_key_lengths.then(|| lengths(1, keys).map(|n| n as i64).collect()),
                placement,
                accumulate,
                ..Case::new(queries, keys, width)
            }
        },
    )
}

proptest! {
    #![proptest_config(seeded(8))]

    #[test]
    fn any_problem_in_any_layout(case in any_case()) {
        on_each_device(|coverage| case.check::<f16>(coverage));
    }
}
