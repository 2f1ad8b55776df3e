use crate::support::{Array, Coverage, Placed, Placement, Tolerance, for_each_float, streams};
use warpsmith::*;

pub const FAMILIES: &[&str] = &["softmax", "softmax_backward", "log_softmax", "log_softmax_backward"];

fn log_softmax_reference(x: &Array, axis: usize) -> Array {
    let mut y = x.clone();
    for line in x.lines(axis) {
        let max = line.iter().map(|&i| x.values[i]).fold(f64::NEG_INFINITY, f64::max);
        let log_sum = line.iter().map(|&i| (x.values[i] - max).exp()).sum::<f64>().ln();
        line.into_iter().for_each(|i| y.values[i] = x.values[i] - max - log_sum);
    }
    y
}

/// Each element's line along `axis`, summed.
fn line_sums(values: &Array, axis: usize) -> Array {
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

#[test]
fn every_kernel_matches_the_reference() {
    for stream in streams() {
        let coverage = Coverage::new(&stream);
        for width in [1, 21, 128, 1001, 4096, 20001, 20008, 270_001, 270_008] {
            let rows = if width > 5000 { 1 } else { 5 };
            for_each_float!(check(&coverage, &[rows, width], 1, Placement::Dense));
        }
        coverage.assert_launched_all(FAMILIES);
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
