use crate::support::on_each_device;
use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::Linear;
use warpsmith_candle::{GptqZeros, IntFormat, PackedTensors, QuantizedLinear};

fn wave(shape: &[usize], device: &Device) -> Result<Tensor> {
    Tensor::arange(0f32, shape.iter().product::<usize>() as f32, device)?.sqr()?.sin()?.reshape(shape)
}

fn norm(x: &Tensor) -> Result<f32> {
    x.sqr()?.sum_all()?.sqrt()?.to_scalar()
}

#[test]
fn each_format_is_as_near_to_the_plain_layer_as_its_bits_allow() {
    let check = |device: &Device, dtype| {
        let [weight, bias, x] =
            [&[24, 160][..], &[24], &[160, 2, 3]].map(|shape| wave(shape, device).unwrap());
        let (x, narrow) = (x.permute([1, 2, 0])?, |tensor: &Tensor| tensor.to_dtype(dtype).unwrap());
        let want = Linear::new(weight.clone(), Some(bias.clone())).forward(&x.contiguous()?)?;
        let (weight, bias) = (narrow(&weight), Some(narrow(&bias)));
        for (layer, errors) in [
            (
                QuantizedLinear::new(&weight, bias.clone(), IntFormat::int4().group(32).zero_points(true))?,
                0.015..0.08,
            ),
            (QuantizedLinear::new(&weight, bias.clone(), IntFormat::int8())?, 0.0005..0.008),
            (QuantizedLinear::fp8(&weight, bias)?, 0.005..0.04),
        ] {
            let x = narrow(&x);
            let y = std::thread::scope(|scope| {
                device.synchronize()?;
                scope
                    .spawn(|| layer.forward(&x).and_then(|y| device.synchronize().map(|()| y)))
                    .join()
                    .unwrap()
            })?;
            let error = norm(&(y.to_dtype(DType::F32)? - &want)?)? / norm(&want)?;
            assert!(errors.contains(&error), "{error} is not in {errors:?}");
        }
        Ok(())
    };
    on_each_device(|device| check(device, DType::F16).and_then(|()| check(device, DType::BF16)));
}

#[test]
fn checkpoints_are_imported() {
    on_each_device(|device| {
        let words = |rows: usize, columns: usize, word: i32| {
            Tensor::from_vec(vec![word; rows * columns], (rows, columns), device)
        };
        let (scales, format) =
            (Tensor::ones((1, 8), DType::F16, device)?, IntFormat::int4().zero_points(true));
        let (by_k, by_n, qzeros) = (words(1, 8, 0x7654_3210)?, words(8, 1, 0x7654_3210)?, words(1, 1, 0)?);
        let tensors = |qweight| PackedTensors { qweight, qzeros: Some(&qzeros), scales: &scales };
        let sums = |layer: QuantizedLinear| layer.forward(&scales)?.to_dtype(DType::F32)?.to_vec2::<f32>();
        let g_idx = words(1, 8, 0)?.flatten_all()?;
        assert_eq!(
            sums(QuantizedLinear::from_gptq(
                tensors(&by_k),
                Some(&g_idx),
                None,
                format,
                GptqZeros::LessOne
            )?)?,
            [[20.; 8]]
        );
        assert_eq!(
            sums(QuantizedLinear::from_awq(tensors(&by_n), None, format)?)?,
            [[0., 32., 8., 40., 16., 48., 24., 56.]]
        );
        Ok(())
    });
}

#[test]
fn what_does_not_fit_is_named_and_no_gradient_is_lost_in_silence() -> Result<()> {
    let zeros = |shape: &[usize], dtype| Tensor::zeros(shape, dtype, &Device::Cpu).unwrap();
    let says = |error: candle_core::Error, words: &str| assert!(error.to_string().contains(words), "{error}");
    let (weight, format) = (zeros(&[4, 64], DType::F16), IntFormat::int4());
    says(
        QuantizedLinear::new(&zeros(&[4, 64], DType::F32), None, format).unwrap_err(),
        "weight: expected f16 or bf16",
    );
    says(
        QuantizedLinear::new(&zeros(&[1, 4, 64], DType::F16), None, format).unwrap_err(),
        "weight: expected two axes",
    );
    says(QuantizedLinear::new(&weight, None, format.group(48)).unwrap_err(), "group");
    let layer = QuantizedLinear::new(&weight, None, format)?;
    says(layer.forward(&zeros(&[2, 63], DType::F16)).unwrap_err(), "x: expected a shape [.., rows, 64]");
    says(layer.forward(&zeros(&[2, 64], DType::BF16)).unwrap_err(), "x: expected f16");
    says(layer.forward(Var::from_tensor(&weight)?.as_tensor())?.backward().unwrap_err(), "for inference");
    Ok(())
}
