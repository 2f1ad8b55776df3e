use crate::support::{
    Array, CHANNELS_LAST, Coverage, Families, Placed, Placement, Tolerance, any_image_placement,
    assert_refused, cover_on_each_device, for_each_float, is_quick, seeded, streams, target,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use warpsmith::*;

pub const FAMILIES: &[&str] =
    &["batch_norm", "batch_norm_backward", "batch_norm_merge", "batch_norm_moments", "batch_norm_sums"];

const EPS: f64 = 1e-3;
const MOMENTUM: f64 = 0.25;

/// Both passes, with vectors of `W`. The second `adds` to its gradients, and reads `dy` in place. It returns all results.
fn check<T: Float, W: Float>(
    coverage: &Coverage,
    shape: &[usize],
    is_training: bool,
    placement: Placement,
    adds: bool,
) -> Vec<Vec<f64>> {
    let (stream, channels, places) = (coverage.stream, shape[1], shape[2..].iter().product::<usize>());
    let [x, dy] = [1, 2].map(|seed| Array::random::<T>(shape, seed).map(|value| value + 0.5).rounded::<T>());
    let [weight, bias, mean, variance] = [3, 4, 5, 6].map(|seed| Array::random::<T>(&[channels], seed));
    let (variance, vector) = (variance.map(|value| value.abs() + 0.5).rounded::<T>(), |array: &Array| {
        Placed::<W>::new(stream, array, placement)
    });
    let (placed_x, mut y, mut dx) = (
        Placed::<T>::new(stream, &x, placement),
        Placed::<T>::output(stream, shape, placement),
        Placed::<T>::new(stream, &dy, placement),
    );
    let (affine, [mut new_mean, mut new_variance, mut dweight, mut dbias]) =
        ([&weight, &bias].map(vector), [&mean, &variance, &weight, &bias].map(vector));
    let norm = match is_training {
        true => BatchNorm::training(EPS).running(MOMENTUM, new_mean.view_mut(), new_variance.view_mut()),
        false => BatchNorm::inference(EPS, new_mean.view(), new_variance.view()),
    };
    let mut norm = norm.weight(affine[0].view()).bias(affine[1].view());
    let mut statistics =
        NormStatistics::<T>::new(stream.empty([channels]).ok(), stream.empty([channels]).unwrap());
    coverage.run(|| {
        norm.forward_saving_into(stream, placed_x.view(), y.view_mut(), &mut statistics)?;
        let wanted = NormGradientsMut::new().dx(target(&mut dx, adds)).dweight(target(&mut dweight, adds));
        norm.backward_into(
            stream,
            InPlace,
            placed_x.view(),
            &statistics,
            wanted.dbias(target(&mut dbias, adds)),
        )
    });

    let old = |array: &Array| array.map(|old| if adds { old } else { 0.0 });
    let (mut want, len) = (
        [x.clone(), old(&dy), mean.clone(), variance.clone(), old(&weight), old(&bias)],
        (shape[0] * places) as f64,
    );
    for channel in 0..channels {
        let own = || {
            (0..shape[0]).flat_map(move |sample| {
                (0..places).map(move |place| (sample * channels + channel) * places + place)
            })
        };
        let sum = |term: &dyn Fn(usize) -> f64| own().map(term).sum::<f64>();
        let (mut mean, mut variance) = (mean.values[channel], variance.values[channel]);
        if is_training {
            let centre = sum(&|i| x.values[i]) / len;
            let spread = sum(&|i| (x.values[i] - centre).powi(2));
            want[2].values[channel] += MOMENTUM * (centre - mean);
            want[3].values[channel] += MOMENTUM * (spread / (len - 1.0) - variance);
            (mean, variance) = (centre, spread / len);
        }
        let (factor, standard) = (weight.values[channel] / (variance + EPS).sqrt(), |i: usize| {
            (x.values[i] - mean) / (variance + EPS).sqrt()
        });
        let (along, total) = (sum(&|i| dy.values[i] * standard(i)), sum(&|i| dy.values[i]));
        for i in own() {
            want[0].values[i] = standard(i) * weight.values[channel] + bias.values[channel];
            want[1].values[i] +=
                factor * (dy.values[i] - if is_training { (total + standard(i) * along) / len } else { 0.0 });
        }
        want[4].values[channel] += along;
        want[5].values[channel] += total;
    }
    let vectors = [new_mean, new_variance, dweight, dbias].map(|vector| vector.read(stream));
    let found = Vec::from_iter([y.read(stream), dx.read(stream)].into_iter().chain(vectors));
    for (index, name) in ["y", "dx", "the mean", "the variance", "dweight", "dbias"].into_iter().enumerate() {
        let tolerance = if index < 2 {
            Tolerance::of::<T>(4.0)
        } else {
            Tolerance::of::<W>(if index < 4 { 1.0 } else { len.sqrt() })
        };
        found[index].assert_close(
            &want[index],
            tolerance,
            &format!("{name} of {shape:?}, {placement:?}, {} on {}", T::DTYPE, stream.device()),
        );
    }
    found.into_iter().map(|array| array.values).collect()
}

#[test]
fn every_kernel_matches_the_reference_with_the_same_bits_in_each_layout() {
    fn both<T: Float>(coverage: &Coverage) {
        for (shape, is_training) in [([3, 16, 12, 10], true), ([7, 8, 7, 7], true), ([2, 8, 4, 4], false)] {
            let [last, dense, apart] = [CHANNELS_LAST, Placement::Dense, Placement::Interleaved]
                .map(|placement| check::<T, T::Accumulator>(coverage, &shape, is_training, placement, false));
            assert!(last == dense && last == apart, "{shape:?}");
        }
    }
    cover_on_each_device(&Families(FAMILIES), |coverage| for_each_float!(both(coverage)));
}

#[test]
fn parts_of_several_turns_and_more_parts_than_a_warp() {
    for stream in streams() {
        let shape = [if is_quick(&stream) { 80 } else { 2 }, 8, 201, 200];
        let [last, dense] = [CHANNELS_LAST, Placement::Dense]
            .map(|placement| check::<bf16, f32>(&Coverage::new(&stream), &shape, true, placement, false));
        assert!(last == dense);
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn any_batch_matches_the_reference(
        samples in 3..12usize,
        channels in select(&[1, 3, 8, 24, 72][..]),
        rest in vec(1..9usize, 0..4),
        placement in any_image_placement(),
        [is_training, adds] in any::<[bool; 2]>(),
    ) {
        for stream in streams() {
            check::<f16, f16>(&Coverage::new(&stream), &[&[samples, channels], &rest[..]].concat(), is_training, placement, adds);
        }
    }
}

#[test]
fn a_large_mean_or_a_first_outlier_costs_no_digits() -> Result<()> {
    for stream in streams() {
        let usual = Array::random::<f32>(&[4000, 1], 1).map(|x| (x * 8.0).round() / 8.0);
        let normed = |x: &Array| -> Result<Array> {
            let mut x = stream.upload(&x.elements::<f32>(), &x.shape)?;
            BatchNorm::training(0.0)
                .forward_into(&stream, InPlace, &mut x)
                .map(|()| Array::download(&stream, &x))
        };
        normed(&usual.map(|x| x + 1e6))?.assert_close(&normed(&usual)?, Tolerance::of::<f32>(1.0), "shifted");
        let mut outlier = usual.clone();
        outlier.values[0] = 1e4;
        let squares: f64 = normed(&outlier)?.values.iter().map(|y| y * y).sum();
        assert!((squares / 4000.0 - 1.0).abs() < 1e-5, "{squares}");
    }
    Ok(())
}

#[test]
fn an_empty_batch_leaves_the_running_statistics_and_gives_gradients_of_zero() -> Result<()> {
    for stream in streams() {
        let ones = || stream.upload(&[1.0f32; 2], [2]);
        let (x, weight, mut mean, mut variance) =
            (stream.zeros::<f32>([0, 2, 3])?, ones()?, ones()?, ones()?);
        let mut norm =
            BatchNorm::training(EPS).running(0.5, &mut mean, &mut variance).weight(&weight).bias(&weight);
        let (y, statistics) = norm.forward_saving(&stream, &x)?;
        let gradients = norm.backward(&stream, &y, &x, &statistics)?;
        let vectors = [gradients.dweight.unwrap(), gradients.dbias.unwrap(), mean, variance];
        assert_eq!(
            vectors.map(|vector| stream.download(&vector).unwrap()),
            [[0.0; 2], [0.0; 2], [1.0; 2], [1.0; 2]]
        );
    }
    Ok(())
}

#[test]
fn what_does_not_fit_is_refused() -> Result<()> {
    let (stream, op) = (Device::cpu().stream()?, "batch_norm");
    let zeros = |shape: &[usize]| stream.zeros::<f32>(shape).unwrap();
    let (x, [mut a, mut b], three) = (zeros(&[2, 2, 3]), [zeros(&[2]), zeros(&[2])], zeros(&[3]));
    assert_refused(BatchNorm::training(EPS).forward(&stream, &three), op, "x");
    assert_refused(BatchNorm::training(EPS).forward(&stream, &zeros(&[1, 2, 1])), op, "x");
    assert_refused(BatchNorm::training(-1.0).forward(&stream, &x), op, "eps");
    assert_refused(BatchNorm::training(EPS).weight(&three).forward(&stream, &x), op, "weight");
    assert_refused(BatchNorm::inference(EPS, &a, &three).forward(&stream, &x), op, "running_variance");
    assert_refused(
        BatchNorm::training(EPS).running(f64::NAN, &mut a, &mut b).forward(&stream, &x),
        op,
        "momentum",
    );
    assert_refused(
        BatchNorm::inference(EPS, &three, &three).running(0.1, &mut a, &mut b).forward(&stream, &x),
        op,
        "momentum",
    );
    Ok(())
}
