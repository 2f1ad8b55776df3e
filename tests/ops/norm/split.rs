//! The norms that read their input twice: wide rows and groups, and images with their channels last.

use super::case::Case;
use super::reference::{EPS, Kind, LAYER, RMS, Reference};
use crate::support::{
    Array, Coverage, Families, Placed, Placement, Tolerance, assert_refused, bits, cover_on_each_device,
    for_each_float, is_quick, streams,
};
use warpsmith::*;

pub const FAMILIES: &[&str] = &[
    "split_norm_moments",
    "split_norm_merge",
    "split_norm",
    "split_norm_sums",
    "split_norm_backward_merge",
    "split_norm_backward",
    "split_group_norm_backward",
    "split_group_norm_silu",
    "split_group_norm_silu_sums",
    "split_group_norm_silu_backward",
    "channels_last_moments",
    "channels_last_norm",
    "channels_last_sums",
    "channels_last_norm_backward",
];

/// A GPU without clusters splits rows from here on.
const SPLIT_FROM: usize = (1 << 16) + 1;

fn has_no_clusters(stream: &&Stream) -> bool {
    *stream.device() == stream.device().portable()
}

/// `[N, L, C]` of an `[N, C, L]`.
fn channels_last(array: &Array) -> Array {
    let &[samples, channels, len] = &array.shape[..] else { panic!("three axes") };
    let value =
        |i: usize| array.values[(i / (len * channels) * channels + i % channels) * len + i / channels % len];
    Array::new(&[samples, len, channels], (0..array.values.len()).map(value).collect())
}

/// Both passes on `[N, C, L]` in so many `groups`, given as `[N, L, C]`. `dx` is added to `dy`, in its place.
fn check_channels_last<T: Float>(
    coverage: &Coverage,
    groups: usize,
    shape: [usize; 3],
    placement: Placement,
) {
    let (stream, channels) = (coverage.stream, [shape[1]]);
    let context = format!("{} {} {shape:?} in {groups} {placement:?}", stream.device(), T::DTYPE);
    let [x, dy] = [1, 2].map(|seed| Array::random::<T>(&shape, seed).map(|value| value + 0.5).rounded::<T>());
    let [weight, bias] = [3, 4].map(|seed| Array::random::<T>(&channels, seed));
    let place = |array: &Array| Placed::<T>::new(stream, array, placement);
    let (placed_x, mut dx, parameters) =
        (place(&channels_last(&x)), place(&channels_last(&dy)), [&weight, &bias].map(place));
    let norm =
        GroupNorm::new(groups, EPS).channels_last().weight(parameters[0].view()).bias(parameters[1].view());
    let reference = Reference::new(Kind::Group { groups }, &x);

    let (y, statistics) = coverage.run(|| norm.forward_saving(stream, placed_x.view()));
    let want = channels_last(&reference.y(Some(&weight), Some(&bias)));
    Array::download(stream, &y).assert_close(&want, Tolerance::of::<T>(1.0), &context);
    let fine = Tolerance::of::<T::Accumulator>;
    Array::download(stream, &statistics.rstd).assert_close(&reference.rstd, fine(1.0), &context);

    let [mut dweight, mut dbias] =
        [(); 2].map(|()| Placed::<T::Accumulator>::output(stream, &channels, placement));
    coverage.run(|| {
        let wanted = NormGradientsMut::new().dx(Accumulate(dx.view_mut()));
        norm.backward_into(
            stream,
            InPlace,
            placed_x.view(),
            &statistics,
            wanted.dweight(dweight.view_mut()).dbias(dbias.view_mut()),
        )
    });
    let want = channels_last(&reference.dx(&dy, Some(&weight)).zip(&dy, |new, old| new + old));
    dx.read(stream).assert_close(&want, Tolerance::of::<T>(2.0), &context);
    let scale = ((shape[0] * shape[2]) as f64).sqrt();
    dweight.read(stream).assert_close(&reference.dweight(&dy), fine(scale), &context);
    dbias.read(stream).assert_close(&reference.dbias(&dy), fine(scale), &context);
}

/// Both passes of a GroupNorm with SiLU on `[N, C, L]`, with its channels second and then last.
fn check_silu<T: Float>(coverage: &Coverage, groups: usize, shape: [usize; 3]) {
    let (stream, context) =
        (coverage.stream, format!("{} {} {shape:?} with SiLU", coverage.stream.device(), T::DTYPE));
    let ([x, dy], [weight, bias]) = (
        [1, 2].map(|seed| Array::random::<T>(&shape, seed)),
        [3, 4].map(|seed| Array::random::<T>(&shape[1..2], seed)),
    );
    let (reference, sigmoid) =
        (Reference::new(Kind::Group { groups }, &x), |y: f64| 1.0 / (1.0 + (-y).exp()));
    let plain = reference.y(Some(&weight), Some(&bias));
    let inner = dy.zip(&plain, |dy, y| dy * sigmoid(y) * (1.0 + y * (1.0 - sigmoid(y))));
    let upload = |array: &Array| stream.upload(&array.elements::<T>(), &array.shape).unwrap();
    let (parameters, second) = ([&weight, &bias].map(upload), Array::clone as fn(&Array) -> Array);
    let norm = GroupNorm::new(groups, EPS).weight(&parameters[0]).bias(&parameters[1]).silu();
    for (norm, arranged) in [(norm, second), (norm.channels_last(), channels_last)] {
        let [x, dy] = [&x, &dy].map(|array| upload(&arranged(array)));
        let (y, statistics) = coverage.run(|| norm.forward_saving(stream, &x));
        let gradients = coverage.run(|| norm.backward(stream, &dy, &x, &statistics));
        let results = [
            (y, arranged(&plain.map(|y| y * sigmoid(y))), 1.0),
            (gradients.dx, arranged(&reference.dx(&inner, Some(&weight))), 2.0),
            (gradients.dweight.unwrap(), reference.dweight(&inner), ((shape[0] * shape[2]) as f64).sqrt()),
            (gradients.dbias.unwrap(), reference.dbias(&inner), ((shape[0] * shape[2]) as f64).sqrt()),
        ];
        for (found, want, scale) in results {
            Array::download(stream, &found).assert_close(&want, Tolerance::of::<T>(scale), &context);
        }
    }
}

#[test]
fn every_kernel_matches_the_reference() {
    fn check<T: Float>(coverage: &Coverage) {
        check_silu::<T>(coverage, 2, [2, 8, 72]);
        check_silu::<T>(coverage, 3, [3, 6, 5]);
        check_channels_last::<T>(coverage, 4, [2, 24, 700], Placement::Dense);
        if has_no_clusters(&coverage.stream) {
            for (kind, width) in [(LAYER, SPLIT_FROM), (RMS, SPLIT_FROM + 7)] {
                Case::new(kind, &[1, width]).check::<T, T>(coverage);
            }
            for len in [6001, 6008] {
                Case::new(Kind::Group { groups: 1 }, &[1, 3, len]).check::<T, T>(coverage);
            }
        }
    }
    cover_on_each_device(&Families(FAMILIES), |coverage| for_each_float!(check(coverage)));
}

#[test]
fn wide_rows_and_groups_take_every_option() {
    for stream in streams().iter().filter(has_no_clusters) {
        let coverage = Coverage::new(stream);
        for case in Case::new(LAYER, &[3, 8203]).variations() {
            case.check::<bf16, f32>(&coverage);
        }
        for case in Case::new(Kind::Group { groups: 1 }, &[1, 2, 8200]).variations() {
            case.check::<f16, f16>(&coverage);
        }
        for shape in [[2, 4, 32_776], [1, 3000, 49]] {
            let case = Case {
                placement: Placement::Padded,
                in_place: true,
                ..Case::new(Kind::Group { groups: 2 }, &shape)
            };
            case.check::<bf16, f32>(&coverage);
        }
    }
}

#[test]
fn rows_beyond_a_cluster_give_the_same_bits_in_any_view_or_batch() {
    for stream in streams().iter().filter(|stream| is_quick(stream)) {
        for case in
            [Case::new(LAYER, &[3, 2_000_003]), Case::new(Kind::Group { groups: 2 }, &[2, 8, 500_000])]
        {
            case.check::<bf16, bf16>(&Coverage::new(stream));
            case.check_bits::<f16>(stream);
        }
    }
}

#[test]
fn channels_last_of_any_count_and_length() {
    for stream in streams() {
        let shapes = [
            (1, [1, 8, 2]),
            (32, [3, 64, 49]),
            (5, [2, 40, 1100]),
            (2, [5, 6, 9]),
            (8, [4, 16, 1]),
            (1, [2, 520, 33]),
        ];
        for ((groups, shape), placement) in
            shapes.into_iter().flat_map(|case| Placement::ALL.map(|at| (case, at)))
        {
            check_channels_last::<bf16>(&Coverage::new(&stream), groups, shape, placement);
        }
    }
}

#[test]
fn a_group_whose_plain_sums_fail_is_measured_again() -> Result<()> {
    for stream in streams() {
        let usual = Array::random::<f32>(&[1, 4, 50], 1).map(|x| (x * 16.0).round() / 16.0);
        let samples =
            [usual.clone(), usual.map(|x| x * 2f64.powi(120)), usual.map(|x| x + 4096.0), usual.map(|_| 2.1)];
        let x = channels_last(&Array::new(
            &[4, 4, 50],
            samples.iter().flat_map(|sample| sample.values.clone()).collect(),
        ));
        let (x, norm) =
            (stream.upload(&x.elements::<f32>(), &x.shape)?, GroupNorm::new(2, 1e-12).channels_last());
        let y = norm.forward(&stream, &x)?;
        let of_sample = |index| Array::download(&stream, y.select(0, index).unwrap());
        of_sample(1).assert_close(&of_sample(0), Tolerance::of::<f32>(1.0), "vast");
        // A mean of 4096 is itself rounded to 2^-12.
        of_sample(2).assert_close(&of_sample(0), Tolerance { relative: 0.0, absolute: 5e-4 }, "shifted");
        assert!(of_sample(3).values.iter().all(|&y| y == 0.0));
        assert!(bits(&stream, y.slice(0, ..1)?) == bits(&stream, &norm.forward(&stream, x.slice(0, ..1)?)?));
    }
    Ok(())
}

#[test]
fn channels_last_may_be_empty_and_names_its_axes() -> Result<()> {
    let (stream, norm) = (Device::cpu().stream()?, GroupNorm::new(2, EPS).channels_last());
    for shape in [[0, 3, 8], [2, 0, 8]] {
        let (x, weight) = (stream.zeros::<f32>(shape)?, stream.upload(&[1.0f32; 8], [8])?);
        let (y, statistics) = norm.forward_saving(&stream, &x)?;
        assert_eq!(statistics.rstd.shape(), [shape[0], 2]);
        let dweight = norm.weight(&weight).backward(&stream, &y, &x, &statistics)?.dweight.unwrap();
        assert_eq!(stream.download(&dweight)?, [0.0; 8]);
    }
    assert_refused(norm.forward(&stream, &stream.zeros::<f32>([2, 4, 3])?), "group_norm", "groups");
    assert!(
        norm.forward(&stream, &stream.zeros::<f32>([8])?).unwrap_err().to_string().contains("[N, ..., C]")
    );
    Ok(())
}
