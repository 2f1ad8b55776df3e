use crate::support::{
    Operand, assert_matches_candle, assert_refused, floats, on_each_device, placements, seeded, values,
};
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::Linear;
use proptest::prelude::*;
use warpsmith_candle::loss::{cross_entropy, linear_cross_entropy, smoothed_cross_entropy};

const ID_TYPES: &[(DType, i64)] = &[
    (DType::U8, u8::MAX as i64),
    (DType::U32, u32::MAX as i64),
    (DType::I32, i32::MAX as i64),
    (DType::I64, i64::MAX),
];

/// The second column of a matrix, so with a stride and an offset. A missing target becomes `largest`.
fn strided(targets: &[Option<usize>], (dtype, largest): (DType, i64), device: &Device) -> Result<Tensor> {
    let pairs = targets.iter().flat_map(|target| [0, target.map_or(largest, |class| class as i64)]);
    let matrix = Tensor::from_iter(pairs, &Device::Cpu)?.to_dtype(dtype)?.reshape(((), 2))?;
    matrix.to_device(device)?.get_on_dim(1, 1)
}

fn check(logits: Operand, targets: &[Option<usize>], id_type: (DType, i64)) {
    assert_matches_candle(
        &[logits],
        1. / targets.len() as f64,
        |x| cross_entropy(&x[0], &strided(targets, id_type, x[0].device())?),
        |x| {
            candle_nn::loss::cross_entropy(
                &x[0],
                &strided(targets, ID_TYPES[1], x[0].device())?.contiguous()?,
            )
        },
    );
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn any_shape_layout_and_type_with_ignored_rows(
        classes in 1..200usize,
        targets in prop::collection::vec(prop::option::weighted(0.8, 0..200usize), 1..7),
        (dtype, id_type) in (floats(), prop::sample::select(ID_TYPES)),
        place in (placements(), prop::bool::weighted(0.8)),
    ) {
        let targets: Vec<_> = targets.iter().map(|target| target.map(|class| class % classes)).collect();
        check(Operand::new(&[targets.len(), classes], dtype).placed(place), &targets, id_type);
    }
}

fn composed(logits: &Tensor, targets: &Tensor, smoothing: f64) -> Result<Tensor> {
    let spread = (candle_nn::ops::log_softmax(logits, 1)?.mean_all()? * -smoothing)?;
    (candle_nn::loss::cross_entropy(logits, targets)? * (1. - smoothing))? + spread
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn a_fused_head_and_label_smoothing(
        (rows, width, classes, has_bias) in (1..7usize, 1..9usize, 2..40usize, any::<bool>()),
        (dtype, smoothing) in (floats(), prop::sample::select(&[0., 0.2][..])),
        places in prop::array::uniform3((placements(), prop::bool::weighted(0.7))),
    ) {
        let targets = |x: &Tensor| Tensor::from_iter((0..rows).map(|row| (row * 7 % classes) as u32), x.device());
        let shapes: [&[usize]; 3] = [&[rows, width], &[classes, width], &[classes]];
        let operands = Vec::from_iter((0..2 + usize::from(has_bias)).map(|i| Operand::new(shapes[i], dtype).placed(places[i])));
        let head = |x: &[Tensor]| Linear::new(x[1].clone(), x.get(2).cloned());
        let dense = |x: &[Tensor]| x.iter().map(Tensor::contiguous).collect::<Result<Vec<_>>>();
        assert_matches_candle(
            &operands,
            1.,
            |x| linear_cross_entropy(&x[0], &head(x), &targets(&x[0])?, smoothing),
            |x| composed(&head(&dense(x)?).forward(&x[0].contiguous()?)?, &targets(&x[0])?, smoothing),
        );
        assert_matches_candle(
            &[Operand::new(&[rows, classes], dtype)],
            1. / rows as f64,
            |x| smoothed_cross_entropy(&x[0], &targets(&x[0])?, smoothing),
            |x| composed(&x[0], &targets(&x[0])?, smoothing),
        );
    }
}

#[test]
fn a_model_s_vocabulary() {
    check(Operand::new(&[2, 50257], DType::F32), &[Some(50256), Some(0)], ID_TYPES[1]);
}

#[test]
fn a_target_out_of_range_fails_that_call_and_no_other() {
    on_each_device(|device| {
        let logits = Tensor::zeros((2, 4), DType::F32, device)?;
        for wrong in [4i64, -100] {
            let outcome = cross_entropy(&logits, &Tensor::new(&[1, wrong], device)?);
            assert_refused(outcome, &format!("cross_entropy: id {wrong} is out of range: expected 0..4"));
            let loss = cross_entropy(&logits, &Tensor::new(&[1i64, 3], device)?)?;
            assert!((values(&loss)?[0] - 4f64.ln()).abs() < 1e-6);
        }
        Ok(())
    });
}

#[test]
fn an_f16_mean_survives_a_sum_that_f16_cannot_hold() {
    on_each_device(|device| {
        let logits = Tensor::new(&[0f32, 32768.], device)?.to_dtype(DType::F16)?.broadcast_as((4, 2))?;
        assert_eq!(values(&cross_entropy(&logits, &Tensor::new(&[0u32; 4], device)?)?)?, [32768.]);
        Ok(())
    });
}
