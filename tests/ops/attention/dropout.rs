//! Dropout of the weights, in Hopper's kernels and in the planned ones.

use super::case::Case;
use super::form::Form;
use super::{any_case, on_each_device};
use crate::dropout::reference::Sequence;
use crate::support::{
    Array, Families, assert_refused, bits, cover_on_each_device, is_quick, seeded, streams,
};
use proptest::prelude::*;
use proptest::sample::select;
use warpsmith::*;

pub const FAMILIES: &[&str] = &["attention_dropout", "attention_dropout_dq", "attention_dropout_dkv"];

impl Case {
    fn dropping(self, p: f64, offset: u64) -> Self {
        Self { dropout: Some((p, Sequence { seed: 7, subsequence: 3, offset })), ..self }
    }
}

#[test]
fn every_kernel_matches_the_reference() {
    cover_on_each_device(&Families(FAMILIES), |coverage| {
        for width in [24, 72] {
            Case { group: 2, ..Case::new(150, 160, width) }
                .causal()
                .dropping(0.3, 32)
                .check::<bf16>(coverage);
            // The counter's low word carries within a row.
            Case::new(70, 141, width).dropping(0.1, (1 << 34) - 1003).check::<f16>(coverage);
        }
    });
}

#[test]
fn many_steps_and_lengths_that_end_within_a_run() {
    on_each_device(|coverage| {
        let heads = if is_quick(coverage.stream) { 70 } else { 1 };
        Case { key_heads: heads, ..Case::new(260, 390, 8) }
            .lengths(&[(258, 389)])
            .dropping(0.5, 0)
            .check::<f16>(coverage);
    });
}

#[test]
fn with_every_form_and_score() {
    on_each_device(|coverage| {
        let case = Case { group: 2, ..Case::new(70, 90, 16) }
            .lengths(&[(70, 81), (5, 90)])
            .dropping(0.25, u64::MAX - 4000);
        case.clone().packed().causal().check::<f16>(coverage);
        case.clone().paged(16).check::<bf16>(coverage);
        Case { bias: Some([true; 4]), soft_cap: Some(2.0), ..case.clone() }.window(40).check::<f16>(coverage);
        Case { forms: [Form::Dense, Form::Packed], ..case }.check::<f16>(coverage);
        Case::new(40, 70, 136).dropping(0.25, 1).check::<bf16>(coverage);
        Case { group: 3, ..Case::new(1, 700, 8) }.dropping(0.25, 0).check::<f16>(coverage);
    });
}

#[test]
fn a_probability_of_one_leaves_zeros() {
    on_each_device(|coverage| Case::new(40, 50, 8).dropping(1.0, 0).check::<bf16>(coverage));
}

proptest! {
    #![proptest_config(seeded(5))]

    #[test]
    fn any_problem_in_any_layout(case in any_case(), p in select(&[0.05, 0.5][..]), offset in 0..40u64) {
        on_each_device(|coverage| case.clone().dropping(p, offset).check::<f16>(coverage));
    }
}

/// With equal scores, and the identity for values, the result is the weights.
#[test]
fn each_replay_drops_what_the_op_dropout_does() -> Result<()> {
    for stream in streams() {
        let (shape, mut generator) = ([2, 3, 40, 64], Generator::new(&stream, 5)?);
        let identity = Array::new(&[64, 64], Vec::from_iter((0..64 * 64).map(|i| f64::from(i % 65 == 0))));
        let (q, v) = (stream.zeros::<bf16>(shape)?, stream.upload(&identity.elements::<bf16>(), [64, 64])?);
        let (v, even) = (v.broadcast([2, 3, 64, 64])?, add_scalar(&stream, &q, 1.0 / 64.0)?);
        let (graph, [fused, alone]) = stream.capture(|| {
            let dropout = Dropout::new(0.5, generator.draw(&stream)?.offset(9));
            Ok([
                Attention::new().dropout(&dropout).forward(&stream, &q, v, v)?,
                dropout.forward(&stream, &even)?,
            ])
        })?;
        let [first, second] = [(); 2].map(|()| {
            graph.replay(&stream).unwrap();
            assert!(bits(&stream, &fused) == bits(&stream, &alone));
            bits(&stream, &fused)
        });
        assert!(first != second);
    }
    Ok(())
}

#[test]
fn no_mask_is_stored_and_bad_settings_are_refused() -> Result<()> {
    for stream in streams() {
        let dropout = |p| Dropout::new(p, Philox::new(1, 0));
        let plan = |p| {
            stream.plan(|| {
                let (x, dropout) = (stream.empty::<bf16>([4, 16, 8192, 64])?, dropout(p));
                let op = Attention::new().dropout(&dropout);
                let (y, lse) = op.forward_saving(&stream, &x, &x, &x)?;
                op.backward(&stream, &x, &x, &x, &x, &y, &lse)
            })
        };
        assert!(plan(0.1)?.scratch_bytes() < 4 * 16 * 8192 * 8192 / 8 / 4);
        assert!(plan(0.0)?.kernels().all(|name| !name.contains("dropout") && !name.contains("planned")));
        assert_refused(plan(1.5), "attention", "p");
        let (q, k) = (stream.zeros::<bf16>([1, 1, 1, 16])?, stream.zeros([1, 1, 1, 16])?);
        assert_refused(
            Attention::new().dropout(&dropout(0.1)).forward_fp8(&stream, &q, &k, &k, [1.0; 2]),
            "attention",
            "dropout",
        );
    }
    Ok(())
}
