//! RMSNorm and LayerNorm.

pub mod case;
mod checker;
mod extremes;
mod hard_inputs;
pub mod reference;
mod refusals;
pub mod split;

use crate::support::{
    Array, Coverage, Families, Placement, boundary_widths, cover_on_each_device, few_rows, for_each_float,
    is_quick, streams, widths_around_powers_of_two, widths_near_round_ones,
};
use case::Case;
use reference::{Kind, LAYER, RMS};
use warpsmith::*;

pub const FAMILIES: &[&str] = &["norm", "norm_backward", "fold"];

#[test]
fn both_sides_of_every_dispatch_boundary() {
    fn check<T: Float>(coverage: &Coverage) {
        let stream = coverage.stream;
        let widths =
            boundary_widths::<T, _>(stream, |width| Case::new(LAYER, &[1, width]).calls::<T>(stream));
        // The two norms share their kernels, so the slow executor takes them in turn.
        for (turn, width) in widths.into_iter().enumerate() {
            let kinds = if is_quick(stream) { &[LAYER, RMS] } else { &[LAYER, RMS][turn % 2..][..1] };
            for &kind in kinds {
                Case::new(kind, &[few_rows(stream, width), width]).check::<T, T>(coverage);
            }
        }
    }
    cover_on_each_device(&Families(FAMILIES), |coverage| for_each_float!(check(coverage)));
}

/// Each row starts one element later in its pack than the last, and a shifted input's differently from its output's.
#[test]
fn wide_rows_start_anywhere_in_a_pack() {
    for stream in streams().iter().filter(|stream| *stream.device() != stream.device().portable()) {
        let (case, coverage) = (Case::new(LAYER, &[8, 12_297]), Coverage::new(stream));
        Case { in_place: true, ..case.clone() }.check::<bf16, f32>(&coverage);
        Case { accumulate: true, placement: Placement::Padded, ..case.clone() }.check::<f16, f16>(&coverage);
        Case { placement: Placement::Shifted, ..Case::new(LAYER, &[4, 12_297]) }.check::<f32, f32>(&coverage);

        let values = Array::random::<f16>(&[8 * 12_297 + 3], 1).elements::<f16>();
        let storage = stream.upload(&values, [values.len()]).unwrap();
        let x = storage.slice(0, 3..).unwrap().reshape(&case.shape).unwrap();
        let norm = LayerNorm::new(1e-5).weight(x.select(0, 0).unwrap()).bias(x.select(0, 7).unwrap());
        let [shifted, dense] = [x, copy(stream, x).unwrap().view()].map(|x| norm.forward(stream, x).unwrap());
        assert!(stream.download(&shifted).unwrap() == stream.download(&dense).unwrap());
    }
}

/// These widths are a few elements short of what a cluster has room for, so a shift carries their ends past it.
#[test]
fn wide_rows_that_fill_their_cache_stay_inside_it() {
    for stream in streams().iter().filter(|stream| *stream.device() != stream.device().portable()) {
        let coverage = Coverage::new(stream);
        Case::new(RMS, &[3, 16_383]).check::<f16, f16>(&coverage);
        Case::new(LAYER, &[3, 15_359]).check::<f32, f32>(&coverage);
        Case::new(RMS, &[3, 7_679]).check::<f64, f64>(&coverage);
    }
}

#[test]
fn rows_that_nearly_fill_a_team() {
    for stream in streams() {
        let coverage = Coverage::new(&stream);
        for width in widths_near_round_ones(&stream) {
            let case = Case { placement: Placement::Shifted, ..Case::new(LAYER, &[3, width]) };
            case.check::<bf16, bf16>(&coverage);
            case.check::<f32, f32>(&coverage);
        }
    }
}

/// Several such rows share a warp and its window, and the last warp has fewer.
#[test]
fn narrow_rows_of_every_width() {
    for stream in streams() {
        let coverage = Coverage::new(&stream);
        for width in (1..70).chain((70..800).step_by(if is_quick(&stream) { 1 } else { 41 })) {
            let case = Case::new([LAYER, RMS][width % 2], &[2000 / width + 3, width]);
            let placement = Placement::ALL[width / 2 % Placement::ALL.len()];
            Case { in_place: width % 3 == 0, ..case.clone() }.check::<bf16, bf16>(&coverage);
            Case { placement, accumulate: true, ..case }.check::<f16, f32>(&coverage);
        }
    }
}

#[test]
fn many_partial_sums_are_folded_in_two_steps() {
    for stream in streams() {
        let case = Case { accumulate: true, ..Case::new(Kind::Group { groups: 1 }, &[2500, 3, 2]) };
        let plan = stream.plan(|| case.calls::<bf16>(&stream)).unwrap();
        assert_eq!(plan.kernels().filter(|kernel| kernel.starts_with("fold")).count(), 2);
        case.check_both_widths::<bf16>(&Coverage::new(&stream));
    }
}

/// Neighbours in a warp are then in different teams.
#[test]
fn teams_that_end_inside_a_warp() {
    for stream in streams() {
        for threads in [17, 24, 40, 48, 80] {
            let case = |width| Case::new(LAYER, &[9, width]);
            case(32 * threads).check::<bf16, bf16>(&Coverage::new(&stream));
            case(16 * threads).check::<f64, f64>(&Coverage::new(&stream));
        }
    }
}

#[test]
fn widths_around_the_powers_of_two() {
    fn check<T: Float>(stream: &Stream) {
        for width in widths_around_powers_of_two(stream) {
            Case::new(LAYER, &[few_rows(stream, width), width])
                .check::<T, T::Accumulator>(&Coverage::new(stream));
        }
    }
    streams().iter().for_each(|stream| for_each_float!(check(stream)));
}

/// Checks each case on every device, with every type of activations and of parameters.
pub fn check_all(cases: &[Case]) {
    fn check<T: Float>(case: &Case, stream: &Stream) {
        case.check_both_widths::<T>(&Coverage::new(stream));
    }
    for stream in streams() {
        cases.iter().for_each(|case| for_each_float!(check(case, &stream)));
    }
}

#[test]
fn every_placement() {
    for (kind, shape) in [(RMS, &[3, 2, 16][..]), (LAYER, &[5, 21]), (Kind::Layer { axes: 2 }, &[3, 2, 8])] {
        check_all(&Placement::ALL.map(|placement| Case { placement, ..Case::new(kind, shape) }));
    }
}

#[test]
fn each_option_and_each_gradient_alone() {
    check_all(&Case::new(RMS, &[5, 24]).variations());
    check_all(&Case::new(LAYER, &[3, 13]).variations());
}

#[test]
fn any_number_of_axes_up_to_rank_8() {
    let shape = [2, 1, 2, 1, 1, 2, 1, 3];
    check_all(&[1, 3, 8].map(|axes| Case::new(Kind::Rms { axes }, &shape)));
    check_all(&[Case { placement: Placement::Transposed, ..Case::new(Kind::Layer { axes: 6 }, &shape) }]);
    check_all(&[Case::new(LAYER, &[7])]);
}

#[test]
fn no_rows_give_parameter_gradients_of_zero() {
    for accumulate in [false, true] {
        check_all(&[RMS, LAYER].map(|kind| Case { accumulate, ..Case::new(kind, &[3, 0, 40]) }));
    }
}

#[test]
fn persistent_blocks_take_many_rows() {
    for stream in streams() {
        // Several times what the device's registers hold at once.
        let elements = if is_quick(&stream) { 5 << 20 } else { 40 << 10 };
        let case = |kind, width: usize| Case::new(kind, &[(elements / width).max(9) | 1, width]);
        let coverage = Coverage::new(&stream);
        case(LAYER, 24).check::<f32, f32>(&coverage);
        case(RMS, 1001).check::<f16, f32>(&coverage);
        case(LAYER, 4096).check::<bf16, bf16>(&coverage);
        case(LAYER, 9000).check::<f64, f64>(&coverage);
    }
}

#[test]
fn a_view_or_a_row_alone_gives_the_bits_of_the_dense_batch() {
    fn check<T: Float>(stream: &Stream) {
        let wide: &[usize] = if stream.device().is_gpu() { &[4096, 20_001, 40_000] } else { &[] };
        for &width in [40, 203].iter().chain(wide) {
            [RMS, LAYER].iter().for_each(|&kind| Case::new(kind, &[3, width]).check_bits::<T>(stream));
        }
    }
    streams().iter().for_each(|stream| for_each_float!(check(stream)));
}
