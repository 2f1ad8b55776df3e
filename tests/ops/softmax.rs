use crate::row_ops::table::log_softmax_of;
use crate::support::{
    Array, Coverage, Families, Placed, Placement, Tolerance, assert_ends_in, assert_refused, bits,
    boundary_widths, cover_on_each_device, few_rows, for_each_float, huge, huge_batch_ending_in, lone_sample,
    streams, widths_around_powers_of_two, widths_near_round_ones,
};
use warpsmith::*;

/// The forward passes are among the [`row_ops`](crate::row_ops).
pub const FAMILIES: &[&str] = &["softmax_backward", "log_softmax_backward"];
pub const SPLIT_FAMILIES: &[&str] = &[
    "split_softmax_sums",
    "split_softmax_merge",
    "split_softmax",
    "split_softmax_backward_sums",
    "split_softmax_backward",
];

/// A GPU without clusters splits rows from here on.
const SPLIT_FROM: usize = (1 << 16) + 1;

pub fn log_softmax_reference(x: &Array, axis: usize) -> Array {
    let mut y = x.clone();
    for line in x.lines(axis) {
        let logs = log_softmax_of(&line.iter().map(|&i| x.values[i]).collect::<Vec<_>>());
        line.into_iter().zip(logs).for_each(|(i, log)| y.values[i] = log);
    }
    y
}

/// Each element's line along `axis`, summed.
pub fn line_sums(values: &Array, axis: usize) -> Array {
    let mut sums = values.clone();
    for line in values.lines(axis) {
        let sum = line.iter().map(|&i| values.values[i]).sum();
        line.into_iter().for_each(|i| sums.values[i] = sum);
    }
    sums
}

fn check<T: Float>(coverage: &Coverage, shape: &[usize], axis: usize, placement: Placement) {
    let stream = coverage.stream;
    let context = format!("{} {} {shape:?} axis {axis} {placement:?}", stream.device(), T::DTYPE);
    let place = |array: &Array| Placed::<T>::new(stream, array, placement);
    let (x, dy) = (Array::random::<T>(shape, 1), Array::random::<T>(shape, 2));
    let (placed_x, placed_dy, mut out) = (place(&x), place(&dy), Placed::output(stream, shape, placement));
    let log_y = log_softmax_reference(&x, axis);

    coverage.run(|| softmax_into(stream, placed_x.view(), axis, out.view_mut()));
    let y = out.read(stream);
    y.assert_close(&log_y.map(f64::exp), Tolerance::of::<T>(0.0), &format!("softmax {context}"));

    let (placed_y, dot) = (place(&y), line_sums(&dy.zip(&y, |dy, y| dy * y), axis));
    coverage.run(|| softmax_backward_into(stream, placed_dy.view(), placed_y.view(), axis, out.view_mut()));
    let dx = dy.zip(&dot, |dy, dot| dy - dot).zip(&y, |centred, y| centred * y);
    let tolerance = Tolerance::of::<T>(1.0 / shape[axis] as f64);
    out.read(stream).assert_close(&dx, tolerance, &format!("softmax_backward {context}"));

    coverage.run(|| log_softmax_into(stream, placed_x.view(), axis, out.view_mut()));
    let y = out.read(stream);
    y.assert_close(&log_y, Tolerance::of::<T>(1.0), &format!("log_softmax {context}"));

    let placed_y = place(&y);
    coverage
        .run(|| log_softmax_backward_into(stream, placed_dy.view(), placed_y.view(), axis, out.view_mut()));
    let dx = dy.zip(&y.zip(&line_sums(&dy, axis), |y, sum| y.exp() * sum), |dy, pull| dy - pull);
    out.read(stream).assert_close(&dx, Tolerance::of::<T>(1.0), &format!("log_softmax_backward {context}"));
}

/// Both ops, forward and backward, along the last axis of a matrix.
fn all_four<T: Float>(stream: &Stream, x: View<T>, dy: View<T>) -> Result<[Tensor<T>; 4]> {
    let (y, log_y) = (softmax(stream, x, 1)?, log_softmax(stream, x, 1)?);
    Ok([softmax_backward(stream, dy, &y, 1)?, log_softmax_backward(stream, dy, &log_y, 1)?, y, log_y])
}

#[test]
fn both_sides_of_every_dispatch_boundary() {
    fn check_type<T: Float>(coverage: &Coverage) {
        let stream = coverage.stream;
        let calls = |width| {
            let y = stream.zeros::<T>([1, width])?;
            softmax_backward(stream, &y, &y, 1).and_then(|_| log_softmax_backward(stream, &y, &y, 1))
        };
        for width in boundary_widths::<T, _>(stream, calls) {
            check::<T>(coverage, &[few_rows(stream, width), width], 1, Placement::Dense);
        }
    }
    cover_on_each_device(&Families(FAMILIES), |coverage| for_each_float!(check_type(coverage)));
}

#[test]
fn every_kernel_for_split_rows_matches_the_reference() {
    cover_on_each_device(&Families(SPLIT_FAMILIES), |coverage| {
        if *coverage.stream.device() == coverage.stream.device().portable() {
            for_each_float!(check(coverage, &[1, SPLIT_FROM + 7], 1, Placement::Dense));
            for_each_float!(check(coverage, &[2, SPLIT_FROM], 1, Placement::Dense));
            check::<bf16>(coverage, &[2, SPLIT_FROM + 2], 1, Placement::Padded);
        }
    });
}

#[test]
fn widths_around_the_powers_of_two() {
    for stream in streams() {
        for width in widths_around_powers_of_two(&stream) {
            for_each_float!(check(
                &Coverage::new(&stream),
                &[few_rows(&stream, width), width],
                1,
                Placement::Dense
            ));
        }
    }
}

#[test]
fn rows_that_nearly_fill_a_team() {
    for stream in streams() {
        for width in widths_near_round_ones(&stream) {
            for_each_float!(check(&Coverage::new(&stream), &[3, width], 1, Placement::Shifted));
        }
    }
}

#[test]
fn any_axis_of_any_view() {
    for stream in streams() {
        for (axis, placement) in (0..3).flat_map(|axis| Placement::ALL.map(|placement| (axis, placement))) {
            for_each_float!(check(&Coverage::new(&stream), &[3, 5, 8], axis, placement));
        }
    }
}

#[test]
fn rank_8_and_empty_tensors() {
    for stream in streams() {
        for (shape, axis) in [(&[2, 1, 3, 1, 2, 2, 1, 2][..], 2), (&[3, 0, 8], 2), (&[3, 0, 8], 1)] {
            for_each_float!(check(&Coverage::new(&stream), shape, axis, Placement::Padded));
        }
    }
}

#[test]
fn in_place_and_accumulating() {
    fn check<T: Float>(stream: &Stream, shape: [usize; 2], placement: Placement) {
        let [x, dy] = [1, 2].map(|seed| Array::random::<T>(&shape, seed));
        let place = |array| Placed::<T>::new(stream, array, placement);
        let [dx, log_dx, y, log_y] = all_four(stream, place(&x).view(), place(&dy).view()).unwrap();
        let expect = |old, want: &Tensor<T>, added: bool, call: &dyn Fn(ViewMut<T>) -> Result<()>| {
            let (mut out, want) = (place(old), Array::download(stream, want));
            call(out.view_mut()).unwrap();
            // `want` has been rounded once before it is added here.
            let absolute = if added { Tolerance::of::<T>(0.0).relative * 8.0 } else { 0.0 };
            let want = if added { want.zip(old, |new, old| new + old) } else { want };
            out.read(stream).assert_close(
                &want,
                Tolerance { relative: 0.0, absolute },
                &format!("{placement:?}"),
            );
        };
        expect(&x, &y, false, &|y| softmax_into(stream, InPlace, 1, y));
        expect(&x, &log_y, false, &|y| log_softmax_into(stream, InPlace, 1, y));
        expect(&dy, &dx, false, &|dx| softmax_backward_into(stream, InPlace, &y, 1, dx));
        expect(&dy, &log_dx, false, &|dx| log_softmax_backward_into(stream, InPlace, &log_y, 1, dx));
        expect(&dy, &dx, true, &|dx| softmax_backward_into(stream, InPlace, &y, 1, Accumulate(dx)));
        expect(&x, &log_dx, true, &|dx| {
            log_softmax_backward_into(stream, place(&dy).view(), &log_y, 1, Accumulate(dx))
        });
    }
    for stream in streams() {
        Placement::ALL.into_iter().for_each(|placement| for_each_float!(check(&stream, [3, 40], placement)));
        check::<f32>(&stream, [1, SPLIT_FROM], Placement::Dense);
    }
}

#[test]
fn a_view_or_a_row_alone_gives_the_bits_of_the_dense_batch() {
    fn check<T: Float>(stream: &Stream, width: usize) {
        let arrays = [1, 2].map(|seed| Array::random::<T>(&[3, width], seed));
        let results = |placement, first: usize| {
            let placed = arrays.each_ref().map(|array| Placed::<T>::new(stream, array, placement));
            let [x, dy] = placed.each_ref().map(|placed| placed.view().slice(0, first..).unwrap());
            all_four(stream, x, dy).unwrap().map(|result| bits(stream, &result))
        };
        let (dense, alone) = (results(Placement::Dense, 0), results(Placement::Dense, 2));
        assert!(dense.iter().zip(&alone).all(|(dense, alone)| dense.ends_with(alone)), "width {width}");
        for placement in &Placement::ALL[1..] {
            assert!(results(*placement, 0) == dense, "width {width}, {placement:?}");
        }
    }
    for stream in streams() {
        let wide: &[usize] = if stream.device().is_gpu() { &[4096, 20_001, 40_000, 1_000_003] } else { &[] };
        [40, 203].iter().chain(wide).for_each(|&width| for_each_float!(check(&stream, width)));
    }
}

#[test]
fn large_offsets_infinities_and_nan() {
    fn check<T: Float>(stream: &Stream, x: &[f64], log_y: &[f64]) {
        let log_y = Array::new(&[1, x.len()], log_y.to_vec());
        let x = Placed::<T>::new(stream, &Array::new(&log_y.shape, x.to_vec()), Placement::Dense);
        let [.., y, log] = all_four(stream, x.view(), x.view()).unwrap();
        Array::download(stream, &y).assert_close(&log_y.map(f64::exp), Tolerance::of::<T>(0.0), "softmax");
        Array::download(stream, &log).assert_close(&log_y, Tolerance::of::<T>(0.0), "log_softmax");
    }
    let (inf, nan) = (f64::INFINITY, f64::NAN);
    for stream in streams() {
        check::<f32>(&stream, &[-1e7; 3], &[-1.098612; 3]);
        check::<f16>(&stream, &[0.0; 4096], &[-4096f64.ln(); 4096]);
        for x in [[-inf; 3], [1.0, nan, 2.0], [1.0, inf, 2.0]] {
            for_each_float!(check(&stream, &x, &[nan; 3]));
        }
        for (rest, mark) in [(-inf, -inf), (1.0, nan), (1.0, inf)] {
            let x = Vec::from_iter((0..SPLIT_FROM).map(|i| if i == 50_000 { mark } else { rest }));
            check::<bf16>(&stream, &x, &vec![nan; SPLIT_FROM]);
        }
        check::<f32>(&stream, &vec![-1e7; SPLIT_FROM], &vec![-(SPLIT_FROM as f64).ln(); SPLIT_FROM]);
        // Whole threads, warps, blocks and parts see nothing but -inf.
        for width in [3000, 20_001, SPLIT_FROM] {
            let one_hot =
                |value| (0..width).map(|i| if i == width - 7 { value } else { -inf }).collect::<Vec<_>>();
            check::<f32>(&stream, &one_hot(-5.0), &one_hot(0.0));
        }
    }
}

#[test]
fn more_rows_than_a_grid_axis_holds() {
    for stream in streams() {
        check::<f32>(&Coverage::new(&stream), &[70_000, 2], 1, Placement::Dense);
    }
}

#[test]
fn a_refused_call_writes_nothing() -> Result<()> {
    for stream in streams() {
        let (x, mut out) = (stream.zeros::<f32>([2, 3])?, stream.upload(&[7.0f32; 6], [2, 3])?);
        assert_refused(softmax_into(&stream, &x, 2, &mut out), "softmax", "axis");
        assert_refused(softmax(&stream, &stream.zeros::<f32>([])?, 0), "softmax", "axis");
        assert_refused(log_softmax_into(&stream, x.t(), 0, &mut out), "log_softmax", "y");
        assert_refused(softmax_backward_into(&stream, x.t(), &x, 0, &mut out), "softmax_backward", "dy");
        assert_refused(
            log_softmax_backward_into(&stream, x.t(), x.t(), 0, &mut out),
            "log_softmax_backward",
            "dx",
        );
        assert_eq!(stream.download(&out)?, [7.0; 6]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn huge_batch_gives_its_last_row_as_that_row_alone() {
    huge(|stream| {
        let row = lone_sample(stream, &[4096]);
        let [want_dx, _, want_y, _] = all_four(stream, row.view(), row.view()).unwrap();
        let mut x = huge_batch_ending_in(stream, &row);
        let y = softmax(stream, &x, 1).unwrap();
        softmax_backward_into(stream, InPlace, &y, 1, &mut x).unwrap();
        assert_ends_in(stream, &y, &want_y);
        assert_ends_in(stream, &x, &want_dx);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn huge_row_reaches_its_last_element() {
    huge(|stream| {
        let width = (1 << 32) + 8;
        let mut x = stream.zeros::<bf16>([width]).unwrap();
        fill(stream, bf16::from_f32(1000.0), x.view_mut().slice(0, width - 2..).unwrap()).unwrap();
        softmax_into(stream, InPlace, 0, &mut x).unwrap();
        assert_eq!(Array::download(stream, x.slice(0, width - 3..).unwrap()).values, [0.0, 0.5, 0.5]);
    });
}
