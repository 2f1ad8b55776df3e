use crate::support::{
    Array, Coverage, Families, Placed, Placement, SCALINGS, Tolerance, any_placement, assert_refused,
    assert_same_bits, cover_on_each_device, scale_indices, seeded, streams,
};
use proptest::prelude::*;
use proptest::sample::select;
use warpsmith::*;

pub const FAMILIES: &[&str] = &["quantize_fp8"];

const EPS: f64 = 1e-3;

#[derive(Clone, Copy, Debug)]
enum Step {
    None,
    Norm,
    Gate,
}

fn check<T: Float>(coverage: &Coverage, shape: &[usize], scaling: Scaling, step: Step, placement: Placement) {
    let (stream, width) = (coverage.stream, shape[shape.len() - 1]);
    let (x, gate, weight) =
        (Array::random::<T>(shape, 1), Array::random::<T>(shape, 2), Array::random::<f32>(&[width], 3));
    let [placed_x, placed_gate] = [&x, &gate].map(|array| Placed::<T>::new(stream, array, placement));
    let placed_weight = Placed::<f32>::new(stream, &weight, placement);
    let normed = |row: &[f64]| {
        let rms = (row.iter().map(|x| x * x).sum::<f64>() / width as f64 + EPS).sqrt();
        Vec::from_iter(row.iter().zip(&weight.values).map(|(x, weight)| x / rms * weight))
    };
    let (op, exact) = match step {
        Step::None => (QuantizeFp8::new(), x.clone()),
        Step::Norm => (
            QuantizeFp8::rms_norm(EPS, placed_weight.view()),
            Array::new(shape, x.values.chunks(width.max(1)).flat_map(normed).collect()),
        ),
        Step::Gate => (
            QuantizeFp8::gated(Activation::Silu, placed_gate.view()),
            x.zip(&gate, |x, gate| x * gate / (1.0 + (-gate).exp())),
        ),
    };
    let of_scales = scaling.shape_of_scales(shape);
    let (mut values, mut scales) =
        (Placed::output(stream, shape, placement), Placed::output(stream, &of_scales, placement));
    coverage.run(|| {
        op.forward_into(
            stream,
            placed_x.view(),
            Fp8ViewMut { values: values.view_mut(), scales: scales.view_mut(), scaling },
        )
    });

    let mut want = Array::new(&of_scales, vec![f32::MIN_POSITIVE.into(); of_scales.iter().product()]);
    for (index, value) in scale_indices(shape, scaling).zip(&exact.values) {
        want.values[index] = want.values[index].max(value.abs() / 448.0);
    }
    let (scales, context) = (
        scales.read(stream),
        format!("{shape:?}, {scaling:?}, {step:?}, {placement:?} on {}", stream.device()),
    );
    scales.assert_close(&want, Tolerance { relative: 1e-5, absolute: 0.0 }, &context);
    for ((got, index), &exact) in
        values.elements(stream).into_iter().zip(scale_indices(shape, scaling)).zip(&exact.values)
    {
        // A step's own error may tip a tie.
        let errors: &[f32] = if matches!(step, Step::None) { &[0.0] } else { &[-1e-5, 1e-5] };
        let nearest =
            |error: &f32| F8E4M3::from_f32(exact as f32 * (1.0 + error) / scales.values[index] as f32);
        assert!(errors.iter().map(nearest).any(|want| want == got), "{context}: {exact} became {got:?}");
    }
}

#[test]
fn each_value_is_its_number_over_its_scale_in_rows_that_blocks_share() -> Result<()> {
    for (stream, shape) in
        streams().iter().flat_map(|stream| [[2, 2100], [140, 4200]].map(|shape| (stream, shape)))
    {
        // Sixteenths of the largest have ties, and the other rows reach both ends of the range.
        let magnitude = |index: usize| [1.0, 1e-30, 1e33, 1e-21][index / shape[1] % 4];
        let numbers = Array::random::<f32>(&shape, 1).values.into_iter().enumerate();
        let x = Vec::from_iter(numbers.map(|(index, x)| ((16.0 * x).round() * magnitude(index)) as f32));
        let y = quantize_fp8(stream, &stream.upload(&x, shape)?, Scaling::RowBlocks)?;
        let scales = stream.download(&y.scales)?;
        let want = scale_indices(&shape, Scaling::RowBlocks)
            .zip(&x)
            .map(|(index, x)| F8E4M3::from_f32(x / scales[index]));
        assert_same_bits(&stream.download(&y.values)?, &Vec::from_iter(want), "the values");
    }
    Ok(())
}

#[test]
fn every_kernel_matches_the_reference() {
    cover_on_each_device(&Families(FAMILIES), |coverage| {
        for step in [Step::None, Step::Norm, Step::Gate] {
            for scaling in SCALINGS {
                check::<bf16>(coverage, &[2, 130, 136], scaling, step, Placement::Padded);
                check::<f16>(coverage, &[2, 4301], scaling, step, Placement::Dense);
                check::<f32>(coverage, &[264], scaling, step, Placement::Dense);
            }
        }
    });
}

#[test]
fn zeros_stay_and_infinities_saturate_and_a_nan_spoils_only_itself() -> Result<()> {
    for (stream, scaling) in streams().iter().flat_map(|stream| SCALINGS.map(|scaling| (stream, scaling))) {
        for (x, values, scale) in [
            ([0.0, 0.0], [0.0, 0.0], f32::MIN_POSITIVE),
            ([f32::NEG_INFINITY, 1.0], [-448.0, 0.0], f32::MAX / 448.0),
            ([f32::NAN, 7.0], [f64::NAN, 448.0], 1.0 / 64.0),
            ([f32::MIN_POSITIVE, 0.0], [1.0, 0.0], f32::MIN_POSITIVE),
        ] {
            let y = quantize_fp8(stream, stream.upload(&x, [1, 2])?.broadcast([2, 2])?, scaling)?;
            let (got, exact) = (
                Array::download(stream, &cast::<_, f32>(stream, &y.values)?),
                Tolerance { relative: 0.0, absolute: 0.0 },
            );
            got.assert_close(&Array::new(&[2, 2], values.repeat(2)), exact, &format!("{x:?}, {scaling:?}"));
            assert!(stream.download(&y.scales)?.iter().all(|&got| got == scale), "{x:?}, {scaling:?}");
        }
    }
    Ok(())
}

#[test]
fn a_norm_s_squares_may_leave_the_range() -> Result<()> {
    for (stream, size) in streams().iter().flat_map(|stream| [(stream, 1e30), (stream, 1e-30)]) {
        let (x, ones) = (stream.upload(&[size, -size], [2])?, stream.upload(&[448.0f32; 2], [2])?);
        let y = QuantizeFp8::rms_norm(0.0, &ones).forward::<f32>(stream, &x, Scaling::Row)?;
        assert_eq!(stream.download(&y.values)?, [448.0, -448.0].map(F8E4M3::from_f32));
        assert!((stream.download(&y.scales)?[0] - 1.0).abs() < 1e-5);
    }
    Ok(())
}

#[test]
fn bad_arguments_are_refused() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let (x, weight) = (stream.zeros::<f16>([2, 200])?, stream.zeros::<f16>([200])?);
    let refuse = |op: QuantizeFp8, operand| {
        assert_refused(op.forward(&stream, &x, Scaling::Row), "quantize_fp8", operand)
    };
    refuse(QuantizeFp8::rms_norm(-1.0, &weight), "eps");
    refuse(QuantizeFp8::rms_norm(0.0, &x), "weight");
    refuse(QuantizeFp8::gated(Activation::Silu, &weight), "gate");
    refuse(QuantizeFp8::gated(Activation::Silu, &stream.zeros::<f32>([2, 200])?), "gate");
    assert_refused(quantize_fp8(&stream, &stream.zeros::<f64>([2])?, Scaling::Row), "quantize_fp8", "x");
    let mut y = Fp8Tensor { scaling: Scaling::RowBlocks, ..quantize_fp8(&stream, &x, Scaling::Row)? };
    assert_refused(quantize_fp8_into(&stream, &x, &mut y), "quantize_fp8", "y_scales");
    Ok(())
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn any_shape_in_any_layout(
        shape in (1usize..3, 1usize..3, 0usize..5, 0usize..300),
        scaling in select(&SCALINGS[..]),
        step in select(&[Step::None, Step::Norm, Step::Gate][..]),
        placement in any_placement(),
    ) {
        for stream in streams() {
            check::<bf16>(&Coverage::new(&stream), &<[usize; 4]>::from(shape), scaling, step, placement);
        }
    }
}
