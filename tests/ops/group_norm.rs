use crate::norm::case::Case;
use crate::norm::check_all;
use crate::norm::reference::Kind;
use crate::support::{
    Array, Coverage, Families, Placement, assert_ends_in, boundary_widths, cover_on_each_device,
    for_each_float, huge, huge_batch_ending_in, is_quick, lone_sample, streams, widths_around_powers_of_two,
};
use warpsmith::*;

pub const FAMILIES: &[&str] = &["group_norm", "group_norm_backward"];

fn case(groups: usize, shape: &[usize]) -> Case {
    Case::new(Kind::Group { groups }, shape)
}

#[test]
fn both_sides_of_every_dispatch_boundary() {
    fn check<T: Float>(coverage: &Coverage) {
        let stream = coverage.stream;
        // Groups of one channel, so that a group and a channel cross each boundary together.
        let widths = boundary_widths::<T, _>(stream, |width| case(1, &[1, 1, width]).calls::<T>(stream));
        for width in widths.into_iter().chain([64]) {
            let channels = if width < if is_quick(stream) { 1 << 19 } else { 1000 } { 3 } else { 1 };
            // The gradients of longer channels' parameters are beyond the range of f16.
            let check = if width < 1 << 19 { Case::check::<T, T> } else { Case::check::<T, T::Accumulator> };
            let case = case(channels, &[1, channels, width]);
            check(&case, coverage);
            // With `dx`, the sums of packed channels come from its kernel.
            if width.is_multiple_of(16 / size_of::<T>()) {
                check(&Case { gradients: [false, true, true], ..case }, coverage);
            }
        }
    }
    cover_on_each_device(&Families(FAMILIES), |coverage| for_each_float!(check(coverage)));
}

#[test]
fn channels_of_any_length_share_a_group() {
    for stream in streams() {
        let coverage = Coverage::new(&stream);
        for len in widths_around_powers_of_two(&stream) {
            case(2, &[if len < 300 { 3 } else { 1 }, 6, len]).check::<bf16, f32>(&coverage);
        }
        for shape in [[1, 700, 48], [1, 1500, 23]] {
            case(1, &shape).check::<f32, f32>(&coverage);
        }
    }
}

#[test]
fn channels_start_and_end_anywhere_in_a_warp() {
    for stream in streams() {
        let coverage = Coverage::new(&stream);
        for (channels, packs) in [(3, 1), (5, 3), (6, 15), (5, 17), (7, 31), (5, 33), (3, 65), (40, 21)] {
            case(2, &[2, 2 * channels, 8 * packs]).check::<bf16, f32>(&coverage);
        }
    }
}

#[test]
fn every_placement() {
    for shape in [&[2, 6, 2, 4][..], &[3, 4, 5], &[2, 16]] {
        check_all(&Placement::ALL.map(|placement| Case { placement, ..case(2, shape) }));
    }
}

#[test]
fn each_option_and_each_gradient_alone() {
    check_all(&case(3, &[2, 6, 8]).variations());
}

#[test]
fn rank_8_and_no_samples() {
    check_all(&[case(2, &[2, 4, 1, 2, 1, 3, 1, 2]), case(2, &[0, 4, 3])]);
}

#[test]
fn empty_channels_give_parameter_gradients_of_zero() -> Result<()> {
    for stream in streams() {
        for shape in [[2, 4, 0], [2, 0, 3]] {
            let (x, weight) = (stream.zeros::<f32>(shape)?, stream.zeros::<f32>([shape[1]])?);
            let norm = GroupNorm::new(1, 1e-5).weight(&weight).bias(&weight);
            let (y, statistics) = norm.forward_saving(&stream, &x)?;
            let gradients = norm.backward(&stream, &y, &x, &statistics)?;
            for gradient in [gradients.dweight, gradients.dbias] {
                assert_eq!(stream.download(&gradient.unwrap())?, vec![0.0; shape[1]]);
            }
        }
    }
    Ok(())
}

#[test]
fn more_groups_or_samples_than_a_grid_axis_holds() {
    for stream in streams() {
        let coverage = Coverage::new(&stream);
        case(1, &[70_000, 1, 4]).check::<f32, f32>(&coverage);
        if stream.device().is_gpu() {
            case(70_000, &[1, 70_000, 4]).check::<f32, f32>(&coverage);
        }
    }
}

#[test]
fn a_view_or_a_sample_alone_gives_the_bits_of_the_dense_batch() {
    fn check<T: Float>(stream: &Stream) {
        [[3, 4, 24], [2, 6, 51]].iter().for_each(|shape| case(2, shape).check_bits::<T>(stream));
    }
    streams().iter().for_each(|stream| for_each_float!(check(stream)));
}

#[test]
#[ignore = "needs a GPU"]
fn huge_batch_gives_its_last_sample_as_that_sample_alone() {
    huge(|stream| {
        let sample = lone_sample(stream, &[8, 512]);
        let weight = stream.upload(&Array::random::<f16>(&[8], 2).elements::<f16>(), [8]).unwrap();
        let x = huge_batch_ending_in(stream, &sample);

        let norm = GroupNorm::new(2, 1e-5).weight(&weight);
        let (want_y, want_statistics) = norm.forward_saving(stream, &sample).unwrap();
        let want = norm.backward(stream, &want_y, &sample, &want_statistics).unwrap();
        let (mut y, statistics) = norm.forward_saving(stream, &x).unwrap();
        assert_ends_in(stream, &y, &want_y);

        let mut dweight = stream.zeros::<f16>([8]).unwrap();
        let gradients = NormGradientsMut::new().dx(&mut y).dweight(&mut dweight);
        norm.backward_into(stream, InPlace, &x, &statistics, gradients).unwrap();
        assert_ends_in(stream, &y, &want.dx);
        assert_eq!(stream.download(&dweight).unwrap(), stream.download(&want.dweight.unwrap()).unwrap());
    });
}
