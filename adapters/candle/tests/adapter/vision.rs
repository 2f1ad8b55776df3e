use crate::support::*;
use candle_core::{DType, Module, ModuleT, Result, Tensor};
use candle_nn::{
    BatchNormConfig, Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig, VarBuilder,
    VarMap,
};
use proptest::prelude::*;
use warpsmith_candle::{Conv1d, Conv2d, ConvTranspose2d, pool};

/// A convolution from elementwise ops, since candle's own gives wrong gradients for some shapes. `x` is the input, the weight and
/// any bias.
fn composed(x: &[Tensor], config: Conv2dConfig) -> Result<Tensor> {
    let (Conv2dConfig { padding, stride, dilation, groups, .. }, axes) = (config, x[0].rank() - 2);
    let (images, (outputs, channels, window)) = (x[0].dim(0)?, (x[1].dim(0)?, x[1].dim(1)?, x[1].dim(2)?));
    let padded = (2..2 + axes).try_fold(x[0].clone(), |x, axis| x.pad_with_zeros(axis, padding, padding))?;
    let side = (padded.dim(2)? - dilation * (window - 1) - 1) / stride + 1;
    let pixels =
        (0..window).flat_map(|tap| (0..side).map(move |place| (tap * dilation + place * stride) as u32));
    let pixels = Tensor::from_iter(pixels, padded.device())?;
    let taps = (2..2 + axes).try_fold(padded, |x, axis| x.contiguous()?.index_select(&pixels, axis))?;
    let [rows, places] = if axes == 2 { [window, side] } else { [1, 1] };
    let taps = taps.reshape(&[images, groups, 1, channels, rows, places, window, side][..])?;
    let weight = x[1].reshape(&[1, groups, outputs / groups, channels, rows, 1, window, 1][..])?;
    let y = taps.broadcast_mul(&weight)?.sum(6)?.sum(4)?.sum(3)?.reshape((images, outputs, ()))?;
    let y = x[2..].iter().try_fold(y, |y, bias| y.broadcast_add(&bias.unsqueeze(1)?))?;
    y.reshape(&[images, outputs, side, side][..2 + axes])
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn convolutions_of_any_layout_and_type(
        (channels, outputs, groups) in (1..5usize, 1..5usize, 1..3usize),
        (padding, stride, dilation) in (0..2usize, 1..3usize, 1..3usize),
        (dtype, has_bias) in (floats(), any::<bool>()),
        places in [(placements(), prop::bool::weighted(0.8)), (placements(), prop::bool::weighted(0.8))],
    ) {
        let operands = |x: &[usize], weight: &[usize]| {
            let factors = [Operand::new(x, dtype).placed(places[0]), Operand::new(weight, dtype).placed(places[1])];
            Vec::from_iter(factors.into_iter().chain(has_bias.then(|| Operand::new(&[outputs * groups], dtype))))
        };
        let (x, weight) = ([2, channels * groups, 7, 7], [outputs * groups, channels, 3, 3]);
        let config = Conv2dConfig { padding, stride, dilation, groups, ..Default::default() };
        let ours = |x: &[Tensor]| Conv2d::new(x[1].clone(), x.get(2).cloned(), config).forward(&x[0]);
        assert_matches_candle(&operands(&x, &weight), 10., ours, |x| composed(x, config));
        let along_one = Conv1dConfig { padding, stride, dilation, groups, ..Default::default() };
        let ours = |x: &[Tensor]| Conv1d::new(x[1].clone(), x.get(2).cloned(), along_one).forward(&x[0]);
        assert_matches_candle(&operands(&x[..3], &weight[..3]), 4., ours, |x| composed(x, config));

        // With a stride of 1, it is the convolution by the mirrored weight.
        let transposed = ConvTranspose2dConfig { padding, dilation, ..Default::default() };
        let ours = |x: &[Tensor]| ConvTranspose2d::new(x[1].clone(), x.get(2).cloned(), transposed).forward(&x[0]);
        let theirs = |x: &[Tensor]| {
            let weight = x[1].transpose(0, 1)?.contiguous()?.flip(&[2, 3])?;
            let config = Conv2dConfig { padding: 2 * dilation - padding, dilation, ..Default::default() };
            composed(&[&[x[0].clone(), weight], &x[2..]].concat(), config)
        };
        assert_matches_candle(&operands(&x, &[channels * groups, outputs * groups, 3, 3]), 10., ours, theirs);
    }

    #[test]
    fn batch_norm_in_training_and_inference(
        mut shape in prop::collection::vec(2..5usize, 2..5),
        (dtype, train) in (floats(), any::<bool>()),
    ) {
        shape[0] += 4;
        let (x, vector) = (Operand::new(&shape, dtype), Operand::new(&shape[1..2], dtype));
        macro_rules! normalised {
            ($library:ident) => {
                |x: &[Tensor]| {
                    let [mean, variance] = [0.25, 2.].map(|value| x[1].detach().affine(0., value));
                    $library::BatchNorm::new(shape[1], mean?, variance?, x[1].clone(), x[2].clone(), 1e-5)?.forward_t(&x[0], train)
                }
            };
        }
        assert_matches_candle(&[x, vector.clone(), vector], 4., normalised!(warpsmith_candle), normalised!(candle_nn));
    }
}

/// candle has no backward pass for it.
#[test]
fn a_transposed_convolution_along_one_axis() {
    on_each_device(|device| {
        let config = ConvTranspose1dConfig { stride: 2, padding: 1, output_padding: 1, ..Default::default() };
        let weight = candle_core::Var::new(&[[[1f32, 2., 3.]]], device)?;
        let layer = warpsmith_candle::ConvTranspose1d::new(weight.as_tensor().clone(), None, config);
        let y = layer.forward(&Tensor::new(&[[[1f32, 2.]]], device)?)?;
        assert_eq!(values(&y)?, [2., 5., 4., 6.]);
        assert_eq!(values(y.backward()?.get(&weight).unwrap())?, [2., 3., 3.]);
        Ok(())
    });
}

#[test]
fn pooling_and_its_gradients() {
    let x = [Operand::new(&[2, 3, 6, 8], DType::F32)];
    assert_matches_candle(&x, 1., |x| pool::avg_pool2d(&x[0], 2), |x| x[0].avg_pool2d(2));
    let largest = |x: &Tensor| x.reshape((2, 3, 3, 2, 2, 4))?.max(5)?.max(3);
    assert_matches_candle(&x, 1., |x| pool::max_pool2d(&x[0], (2, 4)), |x| largest(&x[0]));

    let x = [Operand::new(&[2, 3, 6, 8], DType::BF16).placed((Placement::Transposed { axis: 1 }, false))];
    assert_matches_candle(
        &x,
        1.,
        |x| pool::avg_pool2d_with_stride(&x[0], 3, 2),
        |x| x[0].avg_pool2d_with_stride(3, 2),
    );
    assert_matches_candle(
        &x,
        1.,
        |x| pool::max_pool2d_with_stride(&x[0], 3, 2),
        |x| x[0].max_pool2d_with_stride(3, 2),
    );
}

#[test]
fn training_moves_the_running_statistics_that_the_map_saves() {
    on_each_device(|device| {
        let ([ours, theirs], x) =
            ([VarMap::new(), VarMap::new()], random(&[4, 3, 5], DType::F32, 1, device)?);
        let builder = |map| VarBuilder::from_varmap(map, DType::F32, device);
        warpsmith_candle::batch_norm(3, 1e-5, builder(&ours))?.forward_train(&x)?;
        candle_nn::batch_norm(3, 1e-5, builder(&theirs))?.forward_train(&x)?;
        let saved = |map: &VarMap, name| map.data().lock().unwrap()[name].as_tensor().clone();
        ["running_mean", "running_var"]
            .into_iter()
            .try_for_each(|name| assert_close(name, &saved(&ours, name), &saved(&theirs, name), 1.))
    });
}

#[test]
fn what_has_no_answer_is_refused() -> Result<()> {
    let device = &candle_core::Device::Cpu;
    let (x, builder) =
        (Tensor::zeros((1, 4, 2, 2), DType::F32, device)?, VarBuilder::zeros(DType::F32, device));
    assert_refused(pool::max_pool2d(&x, 3), "max_pool");
    assert_refused(
        warpsmith_candle::conv2d(4, 4, 3, Default::default(), builder.clone())?.forward(&x),
        "conv",
    );
    let config = BatchNormConfig { remove_mean: false, ..Default::default() };
    assert_refused(warpsmith_candle::batch_norm(4, config, builder), "remove_mean");
    Ok(())
}
