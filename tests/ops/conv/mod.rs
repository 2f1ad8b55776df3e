mod case;

use crate::support::{
    Array, CHANNELS_LAST, Coverage, Families, Placement, any_image_placement, assert_ends_in, assert_refused,
    bits, cover_on_each_device, for_each_float, huge, huge_batch_ending_in, is_quick, seeded, streams,
};
use case::{Case, Ending};
use proptest::array::uniform;
use proptest::prelude::*;
use proptest::sample::select;
use std::collections::BTreeSet;
use warpsmith::*;

pub const FAMILIES: &[&str] = &[
    "conv",
    "conv_direct",
    "conv_residual",
    "conv_hopper",
    "conv_double",
    "conv_depthwise",
    "conv_rolling",
    "conv_gradient",
    "conv_gradient_hopper",
    "conv_gradient_double",
    "conv_gradient_depthwise",
    "conv_gradient_rolling",
];
const ENDINGS: [Ending; 3] = [Ending::Plain, Ending::Biased, Ending::Residual];

fn on_every_device(test: impl Fn(&Coverage)) {
    streams().iter().for_each(|stream| test(&Coverage::new(stream)));
}

fn depthwise(images: [usize; 4], kernel: [usize; 2]) -> Case {
    Case { groups: images[1], ..Case::new([images[0], 1, images[2], images[3]], 1, kernel) }
}

/// Those of the `cases` that launch a kernel which the ones with less work have not.
fn for_each_kernel(
    cases: impl Iterator<Item = Case>,
    kernels: impl Fn(&Case) -> Vec<&'static str>,
) -> Vec<Case> {
    let (mut cases, mut seen) = (Vec::from_iter(cases), BTreeSet::new());
    cases.sort_by_key(|case| {
        case.images.iter().product::<usize>() * case.outputs * case.kernel[0] * case.kernel[1]
    });
    cases.retain(|case| {
        kernels(case).into_iter().filter(|kernel| kernel.starts_with("conv") && seen.insert(*kernel)).count()
            > 0
    });
    cases
}

#[test]
fn every_kernel_matches_the_reference() {
    fn forward<T: Float, O: Float>(coverage: &Coverage, ending: Ending, tf32: bool) {
        let sizes = [1, 2, 4, 8, 15, 30, 60, 120, 250]
            .into_iter()
            .flat_map(|batch| [56, 120, 184, 248, 504].map(|outputs| (batch, outputs)));
        let cases = sizes.flat_map(|(batch, outputs)| {
            [[1, 2], [3, 3]].map(|kernel| Case {
                ending,
                tf32,
                ..Case::new([batch, 40, 7, 9], outputs, kernel)
            })
        });
        for case in for_each_kernel(cases, |case| case.kernels::<T, O>(coverage.stream, true)) {
            case.check_forward::<T, O>(coverage);
        }
    }
    fn check<T: Float>(coverage: &Coverage) {
        forward::<T, T>(coverage, Ending::Plain, false);
        forward::<T, T>(coverage, Ending::Residual, false);
        forward::<T, T::Accumulator>(coverage, Ending::Biased, true);
        let sizes = [40, 120, 248, 504, 1016]
            .into_iter()
            .flat_map(|channels| [56, 120, 248, 504, 1016].map(|outputs| (channels, outputs)));
        let shapes = [(2, [1, 2]), (2, [1, 3]), (2, [3, 3]), (16, [1, 2]), (16, [1, 3]), (16, [3, 3])];
        let cases = sizes.flat_map(|(channels, outputs)| {
            shapes.map(|(batch, kernel)| Case::new([batch, channels, 7, 9], outputs, kernel))
        });
        for case in for_each_kernel(cases, |case| case.kernels::<T, T>(coverage.stream, false)) {
            case.check_backward::<T, T>(coverage);
        }
        // A GPU takes its widest tile only for long sums.
        if coverage.stream.device().is_gpu() && T::DTYPE.size() == 2 {
            Case::new([1, 248, 7, 9], 504, [3, 3]).check_copies::<T>(coverage, 256);
        }
        for (stride, ending) in [1, 2, 3].into_iter().zip(ENDINGS) {
            Case { stride: [stride; 2], ending, ..depthwise([2, 24, 9, 29], [2, 3]) }.check::<T>(coverage);
        }
        for (taps, stride) in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)] {
            Case { stride: [stride; 2], ..depthwise([2, 12, 9, 14], [taps; 2]) }.check::<T>(coverage);
        }
    }
    cover_on_each_device(&Families(FAMILIES), |coverage| for_each_float!(check(coverage)));
}

#[test]
fn the_layers_of_real_networks() {
    let strided = |case: Case, stride| Case { stride: [stride; 2], ..case };
    let cases = [
        strided(Case::new([2, 3, 21, 18], 64, [7, 7]), 2),
        Case::new([1, 4, 9, 8], 40, [3, 3]),
        Case::new([3, 64, 7, 7], 72, [1, 1]),
        strided(Case::new([2, 128, 8, 7], 64, [1, 1]), 2),
        strided(Case::new([2, 128, 9, 8], 128, [3, 3]), 2),
        Case { padding: [0; 2], ..strided(Case::new([1, 3, 32, 16], 24, [16, 16]), 16) },
        Case { padding: [12; 2], dilation: [12; 2], ..Case::new([1, 64, 15, 14], 8, [3, 3]) },
        Case { padding: [0, 200], dilation: [1, 200], ..Case::new([1, 40, 1, 450], 8, [1, 3]) },
        Case { groups: 3, ..Case::new([2, 64, 6, 5], 64, [3, 3]) },
        Case { groups: 8, ..Case::new([2, 4, 6, 5], 4, [3, 3]) },
        Case { is_transposed: true, padding: [1; 2], ..strided(Case::new([2, 64, 10, 8], 72, [4, 4]), 2) },
        depthwise([2, 144, 9, 10], [7, 7]),
        strided(depthwise([1, 136, 11, 20], [5, 5]), 2),
    ];
    on_every_device(|coverage| {
        for (case, ending) in cases.into_iter().zip(ENDINGS.into_iter().cycle()) {
            Case { ending, ..case }.check::<bf16>(coverage);
        }
    });
}

#[test]
fn many_waves_and_long_sums() {
    for stream in streams().iter().filter(|stream| is_quick(stream)) {
        for case in [
            Case::new([20, 64, 56, 56], 16, [3, 3]),
            Case::new([1, 1280, 8, 8], 320, [3, 3]),
            depthwise([16, 96, 56, 56], [3, 3]),
        ] {
            case.check_forward::<bf16, bf16>(&Coverage::new(stream));
            case.check_backward::<bf16, f32>(&Coverage::new(stream));
        }
    }
}

fn any_case() -> impl Strategy<Value = Case> {
    let counts = || select(&[1, 1, 2, 3, 8, 12, 40, 64, 72][..]);
    let window = (
        uniform(1..5usize),
        uniform(select(&[1, 1, 2, 3, 9][..])),
        uniform(0..4usize),
        uniform(select(&[1, 1, 2, 3][..])),
    );
    let sizes = (1..3usize, counts(), uniform(1..11usize), counts(), select(&[1, 1, 1, 2, 5][..]));
    let options = (any::<[bool; 3]>(), select(&ENDINGS[..]), any_image_placement());
    (window, sizes, options)
        .prop_map(
            |(
                (kernel, stride, padding, dilation),
                (batch, channels, [height, width], outputs, groups),
                options,
            )| {
                let ([is_transposed, is_dense, is_small], ending, placement) = options;
                let [groups, channels, outputs] =
                    if is_dense || is_small { [groups, channels, outputs] } else { [channels, 1, 1] };
                let images = [batch, channels, height, width];
                Case {
                    images,
                    outputs,
                    groups,
                    kernel,
                    stride,
                    padding,
                    dilation,
                    is_transposed,
                    ending,
                    tf32: is_small,
                    placement,
                }
            },
        )
        .prop_filter("its window fits", |case| case.room(0).and(case.room(1)).is_some())
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn any_convolution_matches_the_reference(case in any_case(), dtype in 0..4) {
        on_every_device(|coverage| match dtype {
            0 => case.check::<f32>(coverage),
            1 => Case { tf32: false, ..case }.check::<f64>(coverage),
            2 => case.check::<bf16>(coverage),
            _ => {
                case.check_forward::<f16, f32>(coverage);
                case.check_backward::<f16, f32>(coverage);
            }
        });
    }
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn small_square_windows_of_one_channel_match_the_reference(
        (taps, stride) in select(&[(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)][..]),
        (batch, packs, [height, width]) in (1..4usize, select(&[1, 2, 3, 34][..]), uniform(1..20usize)),
        (padding, is_transposed) in (uniform(0..9usize), any::<bool>()),
        (ending, placement) in (select(&ENDINGS[..2]), any_image_placement()),
    ) {
        let case = depthwise([batch, 4 * packs, height, width], [taps; 2]);
        let case = Case { stride: [stride; 2], padding, is_transposed, ending, placement, ..case };
        prop_assume!(case.room(0).and(case.room(1)).is_some());
        on_every_device(|coverage| case.check::<bf16>(coverage));
    }
}

#[test]
fn ragged_channels_are_padded_where_many_tiles_load_them() {
    for stream in streams() {
        let batch = stream.device().multiprocessors() as usize;
        let ragged = Case::new([batch, 40, 14, 18], 24, [5, 5]);
        for case in [
            ragged,
            Case { is_transposed: true, ..ragged },
            Case { outputs: 72, stride: [2, 1], ..ragged },
            Case::new([batch, 24, 28, 30], 40, [3, 3]),
        ] {
            case.check::<bf16>(&Coverage::new(&stream));
        }
        let copies = |case: Case| {
            let kernels = case.kernels::<bf16, bf16>(&stream, true);
            kernels.iter().filter(|kernel| kernel.starts_with("fill")).count()
        };
        let is_mapped =
            ragged.kernels::<bf16, bf16>(&stream, true).iter().any(|it| it.starts_with("conv_direct"));
        assert_eq!(copies(ragged) > 0, is_mapped, "on {}", stream.device());
        assert_eq!(copies(Case::new([1, 40, 3, 4], 24, [3, 3])), 0);
    }
}

#[test]
fn a_strided_gradient_goes_straight_to_its_pixels() -> Result<()> {
    let strided = |images, kernel| Case { stride: [2; 2], ..Case::new(images, 64, kernel) };
    let cases =
        [strided([5, 72, 13, 10], [3, 3]), strided([40, 64, 2, 3], [2, 2]), strided([1, 136, 3, 90], [3, 3])];
    for case in cases.map(|case| Case { is_transposed: true, ending: Ending::Biased, ..case }) {
        on_every_device(|coverage| case.check::<bf16>(coverage));
        let kernels = case.kernels::<bf16, bf16>(&Device::cpu().stream()?, true);
        assert!(kernels.iter().all(|kernel| kernel.starts_with("conv_direct")), "{kernels:?}");
    }
    Ok(())
}

#[test]
fn every_layout_gives_the_same_bits() {
    let cases = [
        Case { stride: [2, 1], ending: Ending::Residual, ..Case::new([2, 72, 5, 6], 40, [3, 3]) },
        Case { ending: Ending::Biased, ..Case::new([2, 64, 5, 6], 24, [1, 1]) },
        Case { groups: 2, is_transposed: true, ..Case::new([1, 5, 5, 6], 3, [2, 3]) },
        Case { ending: Ending::Biased, ..depthwise([2, 16, 5, 6], [3, 3]) },
        Case { ending: Ending::Residual, ..depthwise([2, 16, 5, 6], [3, 3]) },
    ];
    on_every_device(|coverage| {
        for case in cases {
            let results = |placement| {
                let case = Case { placement, ..case };
                (
                    case.check_forward::<bf16, bf16>(coverage).values,
                    case.check_backward::<bf16, f32>(coverage).map(|it| it.values),
                )
            };
            let want = results(CHANNELS_LAST);
            Placement::ALL
                .into_iter()
                .for_each(|placement| assert!(results(placement) == want, "{placement:?}: {case:?}"));
        }
    });
}

#[test]
fn channels_last_needs_no_copy() -> Result<()> {
    let stream = Device::cpu().stream()?;
    for case in [Case::new([4, 64, 14, 14], 128, [3, 3]), Case::new([4, 64, 14, 14], 128, [1, 1])] {
        assert_eq!(Case { ending: Ending::Residual, ..case }.kernels::<bf16, bf16>(&stream, true).len(), 1);
    }
    Ok(())
}

#[test]
fn one_axis_is_an_image_one_pixel_high() -> Result<()> {
    for stream in streams() {
        let random = |shape: [usize; 3], seed| {
            stream.upload(&Array::random::<f32>(&shape, seed).elements::<f32>(), shape)
        };
        let (x, weight, bias) =
            (random([2, 6, 19], 1)?, random([4, 3, 3], 2)?, stream.upload(&[1.0f32; 4], [4])?);
        let line = Conv1d::new().stride([2]).padding([1]).dilation([3]).groups(2).bias(&bias);
        let plane = Conv2d::new().stride([1, 2]).padding([0, 1]).dilation([1, 3]).groups(2).bias(&bias);
        let (flat_x, flat_weight) = (x.reshape([2, 6, 1, 19])?, weight.reshape([4, 3, 1, 3])?);
        let (y, flat_y) = (line.forward(&stream, &x, &weight)?, plane.forward(&stream, flat_x, flat_weight)?);
        assert_eq!((y.shape(), bits(&stream, &y)), (&[2, 4, 8][..], bits(&stream, &flat_y)));
        let [found, want] = [
            line.backward(&stream, &y, &x, &weight)?,
            plane.backward(&stream, &flat_y, flat_x, flat_weight)?,
        ]
        .map(|all| [all.dx, all.dweight, all.dbias.unwrap()].map(|gradient| bits(&stream, &gradient)));
        assert_eq!(found, want);
    }
    Ok(())
}

#[test]
fn an_outputs_padding_may_exceed_the_stride_where_taps_are_apart() -> Result<()> {
    for stream in streams() {
        let (x, weight) =
            (stream.upload(&[1.0f32, 2.0], [1, 1, 2])?, stream.upload(&[1.0f32, 10.0], [1, 1, 2])?);
        let conv = Conv1d::new().dilation([3]).transposed([2]);
        let y = conv.forward(&stream, &x, &weight)?;
        assert_eq!(stream.download(&y)?, [1.0, 2.0, 0.0, 10.0, 20.0, 0.0, 0.0]);
        assert_eq!(stream.download(&conv.backward(&stream, &y, &x, &weight)?.dx)?, [101.0, 202.0]);
    }
    Ok(())
}

#[test]
fn a_nan_reaches_only_the_windows_and_the_group_that_have_it() -> Result<()> {
    for (stream, [groups, channels]) in
        streams().iter().flat_map(|stream| [[1, 3], [2, 4], [2, 64], [8, 1]].map(|sizes| (stream, sizes)))
    {
        let mut pixels = vec![bf16::ONE; groups * channels * 8];
        pixels[groups * channels * 8 - 3] = bf16::NAN;
        let (x, weight) = (
            stream.upload(&pixels, [1, groups * channels, 8])?,
            stream.zeros::<bf16>([groups, channels, 3])?,
        );
        let y = stream.download(&Conv1d::new().stride([2]).groups(groups).forward(stream, &x, &weight)?)?;
        assert_eq!(Vec::from_iter((0..y.len()).filter(|&index| y[index].is_nan())), [y.len() - 1]);
    }
    Ok(())
}

#[test]
fn nothing_to_sum_gives_the_bias_or_zeros() {
    on_every_device(|coverage| {
        for (images, outputs) in [([0, 8, 4, 4], 8), ([2, 0, 4, 4], 8), ([2, 8, 4, 4], 0)] {
            for (ending, is_transposed) in ENDINGS.into_iter().zip([false, true, false]) {
                Case { ending, is_transposed, ..Case::new(images, outputs, [3, 3]) }.check::<f32>(coverage);
            }
        }
    });
}

#[test]
fn what_does_not_fit_is_refused() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let zeros = |shape: &[usize]| stream.zeros::<f32>(shape).unwrap();
    let (x, weight, conv, narrow) =
        (zeros(&[1, 4, 5, 5]), zeros(&[6, 4, 3, 3]), Conv2d::new(), stream.zeros::<f16>([6])?);
    let refuses = |conv: Conv2d, weight: &[usize], operand| {
        assert_refused(conv.forward(&stream, &x, &zeros(weight)), "conv", operand)
    };
    refuses(conv.groups(3), &[6, 1, 3, 3], "groups");
    refuses(conv.groups(0), &[6, 4, 3, 3], "groups");
    refuses(conv.groups(4), &[6, 1, 3, 3], "groups");
    refuses(conv, &[6, 2, 3, 3], "weight");
    refuses(conv, &[6, 4, 3], "weight");
    refuses(conv, &[6, 4, 3, 6], "window");
    refuses(conv.dilation([3, 1]), &[6, 4, 3, 3], "window");
    refuses(conv, &[6, 4, 0, 3], "kernel");
    refuses(conv.stride([0, 1]), &[6, 4, 3, 3], "stride");
    refuses(conv.padding([1 << 40, 0]), &[6, 4, 3, 3], "image");
    refuses(conv.bias(&zeros(&[4])), &[6, 4, 3, 3], "bias");
    refuses(conv.bias(&narrow), &[6, 4, 3, 3], "bias");
    refuses(conv.residual(&x), &[6, 4, 3, 3], "residual");
    refuses(conv.transposed([0, 0]), &[6, 4, 3, 3], "weight");
    refuses(conv.transposed([0, 1]), &[4, 6, 3, 3], "output_padding");
    refuses(conv.transposed([0, 0]).padding([4, 0]), &[4, 6, 3, 3], "padding");
    refuses(conv.transposed([0, 0]).stride([usize::MAX, 1]), &[4, 6, 3, 3], "image");
    assert_refused(Conv1d::new().forward(&stream, &x, &weight), "conv", "x");
    assert_refused(conv.forward_into(&stream, &x, &weight, &mut zeros(&[1, 6, 5, 5])), "conv", "y");
    assert_refused(conv.backward(&stream, &x, &x, &weight), "conv_backward", "dy");
    let dy = zeros(&conv.output_shape(x.shape(), weight.shape())?);
    assert_refused(
        conv.activation(Activation::Relu).backward(&stream, &dy, &x, &weight),
        "conv_backward",
        "activation",
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn huge_batch_gives_its_last_image_as_that_image_alone() {
    huge(|stream| {
        let portable = &stream.device().portable().stream().unwrap();
        for (groups, stream) in [(1, stream), (1, portable), (64, stream)] {
            // Small integers have the same sums in any order.
            let whole = |shape: &[usize]| {
                stream
                    .upload(&Array::random::<f16>(shape, 1).map(f64::round).elements::<f16>(), shape)
                    .unwrap()
            };
            let (sample, second) = (whole(&[1, 8, 8, 64]), [0, 3, 1, 2]);
            let x = huge_batch_ending_in(stream, &sample);
            let weight = whole(&[64, 64 / groups, 3, 3]);
            let [y, want] = [&x, &sample].map(|x| {
                let mut y = stream.empty::<f16>(x.shape()).unwrap();
                let conv = Conv2d::new().padding([1, 1]).groups(groups);
                conv.forward_into(
                    stream,
                    x.permute(second).unwrap(),
                    &weight,
                    y.view_mut().permute(second).unwrap(),
                )
                .map(|()| y)
                .unwrap()
            });
            assert_ends_in(stream, &y, &want);
        }
    });
}
