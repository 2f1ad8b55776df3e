use crate::attention::composed_with;
use crate::support::{Operand, assert_matches_candle, floats, on_each_device, placements, seeded, values};
use candle_core::{DType, Device, ModuleT, Result, Tensor};
use proptest::prelude::*;
use std::sync::{Mutex, MutexGuard, PoisonError};
use warpsmith_candle::ops::dropout;
use warpsmith_candle::{Dropout, flash_attn_dropout, flash_attn_varlen_dropout, set_seed};

/// The sequence of masks is the process's, so a test that draws from it holds this.
pub fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn next_mask(device: &Device) -> Result<Vec<f64>> {
    values(&dropout(&Tensor::ones(128, DType::F32, device)?, 0.5)?)
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn both_passes_have_one_mask_for_every_device_layout_and_type(
        shape in prop::collection::vec(1..9usize, 1..4),
        (dtype, placement) in (floats(), placements()),
        (p, seed) in (0f32..0.8, any::<u64>()),
    ) {
        let _turn = turn();
        set_seed(seed);
        let kept = dropout(&Tensor::ones(&*shape, DType::F64, &Device::Cpu)?, p)?.ne(0.)?.to_dtype(DType::F64)?;
        let ours = |x: &[Tensor]| {
            set_seed(seed);
            let y = dropout(&x[0], p);
            // The backward pass must not take its mask from the sequence.
            set_seed(!seed);
            y
        };
        let theirs = |x: &[Tensor]| (&x[0] * kept.to_device(x[0].device())?)? / (1. - f64::from(p));
        assert_matches_candle(&[Operand::new(&shape, dtype).placed((placement, true))], 1., ours, theirs);
    }
}

#[test]
fn the_share_that_is_dropped_is_p() {
    let _turn = turn();
    on_each_device(|device| {
        const LEN: usize = 20_000;
        set_seed(1);
        for p in [0., 0.1, 0.75, 1.] {
            let y = values(&dropout(&Tensor::ones(LEN, DType::BF16, device)?, p)?)?;
            let share = y.iter().filter(|value| **value == 0.).count() as f32 / LEN as f32;
            assert!((share - p).abs() <= 4. * (p * (1. - p) / LEN as f32).sqrt(), "{share} for {p}");
        }
        Ok(())
    });
}

#[test]
fn each_call_has_a_new_mask_on_any_thread_and_a_seed_repeats_them() {
    let _turn = turn();
    on_each_device(|device| {
        let masks = |seed| {
            set_seed(seed);
            let elsewhere = || std::thread::scope(|scope| scope.spawn(|| next_mask(device)).join().unwrap());
            [next_mask(device), next_mask(device), elsewhere(), elsewhere()]
                .into_iter()
                .collect::<Result<Vec<_>>>()
        };
        let (first, other) = (masks(7)?, masks(8)?);
        assert_eq!(masks(7)?, first);
        let all = [first, other].concat();
        assert!(all.iter().enumerate().all(|(index, mask)| !all[..index].contains(mask)));
        Ok(())
    });
}

#[test]
fn the_layer_drops_only_in_training() {
    let _turn = turn();
    on_each_device(|device| {
        let (layer, x) = (Dropout::new(0.5), Tensor::ones(128, DType::F32, device)?);
        set_seed(3);
        let expected = next_mask(device)?;
        set_seed(3);
        assert_eq!(layer.forward_t(&x, false)?.id(), x.id());
        assert_eq!(values(&layer.forward_t(&x, true)?)?, expected);
        Ok(())
    });
}

#[test]
fn attention_drops_the_weights_that_the_op_would() {
    let (_turn, operand) = (turn(), Operand::new(&[1, 40, 2, 16], DType::F16));
    let theirs = |x: &[Tensor]| {
        set_seed(3);
        composed_with([&x[0], &x[1], &x[2]], 0.25, true, |weights| dropout(&weights, 0.4))
    };
    for is_packed in [false, true] {
        let ours = |x: &[Tensor]| {
            set_seed(3);
            if !is_packed {
                return flash_attn_dropout(&x[0], &x[1], &x[2], 0.25, true, 0.4);
            }
            let ([q, k, v], offsets) =
                ([0, 1, 2].map(|i| x[i].squeeze(0)), Tensor::new(&[0u32, 40], x[0].device())?);
            flash_attn_varlen_dropout(&q?, &k?, &v?, &offsets, &offsets, 0.25, true, 0.4)?.unsqueeze(0)
        };
        assert_matches_candle(&vec![operand.clone(); 3], 0.5, ours, theirs);
    }
}
