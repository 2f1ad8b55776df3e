use crate::support::{
    Array, Coverage, Families, Placed, Placement, any_placement, assert_refused, assert_same_bits,
    cover_on_each_device, for_each_float, is_quick, random_bits, seeded, streams,
};
use proptest::prelude::*;
use warpsmith::*;

pub const FAMILIES: &[&str] = &["top_k", "top_k_rank"];

fn check<T: Float>(
    coverage: &Coverage,
    shape: &[usize],
    x: &[T],
    k: usize,
    axis: usize,
    placement: Placement,
) {
    let (stream, mut result) = (coverage.stream, shape.to_vec());
    result[axis] = k;
    let input = Placed::holding(stream, shape, x, placement);
    let (mut values, mut indices) =
        (Placed::<T>::output(stream, &result, placement), Placed::<i64>::output(stream, &result, placement));
    coverage.run(|| top_k_into(stream, input.view(), k, axis, values.view_mut(), indices.view_mut()));
    let (values, indices) = (values.elements(stream), indices.elements(stream));

    let lines = |shape: &[usize]| Array::new(shape, vec![0.0; shape.iter().product()]).lines(axis);
    let context = format!("{k} along axis {axis} of {shape:?} in {} on {}", T::DTYPE, stream.device());
    for (line, results) in lines(shape).zip(lines(&result)) {
        let (value, mut order) = (|index: usize| x[line[index]].to_f64(), Vec::from_iter(0..line.len()));
        order.sort_by(|&a, &b| {
            value(b).partial_cmp(&value(a)).unwrap_or(value(b).is_nan().cmp(&value(a).is_nan()))
        });
        assert_eq!(Vec::from_iter(results.iter().map(|&at| indices[at] as usize)), order[..k], "{context}");
        let want = Vec::from_iter(order[..k].iter().map(|&index| x[line[index]]));
        assert_same_bits(&Vec::from_iter(results.iter().map(|&at| values[at])), &want, &context);
    }
}

#[test]
fn every_kernel_matches_a_sort() {
    fn each_k<T: Float>(coverage: &Coverage) {
        let width = if is_quick(coverage.stream) { 50_257 } else { 1203 };
        for k in [1, 8, 64, 65, 1100] {
            check::<T>(
                coverage,
                &[2, width],
                &Array::random::<T>(&[2, width], 1).elements(),
                k,
                1,
                Placement::Dense,
            );
            // Among these are NaNs, infinities and subnormal numbers.
            check::<T>(coverage, &[width], &random_bits(&[width], 2), k, 0, Placement::Dense);
        }
    }
    cover_on_each_device(&Families(FAMILIES), |coverage| for_each_float!(each_k(coverage)));
}

#[test]
fn equal_elements_come_in_the_order_of_their_indices() {
    for stream in streams() {
        let (coverage, hidden) = (Coverage::new(&stream), f32::NEG_INFINITY);
        for pattern in
            [&[0.0, -0.0][..], &[hidden], &[f32::NAN], &[0.0, hidden, hidden, hidden], &[1.0, 2.0, 2.0]]
        {
            for (width, k) in [(4, 2), (4, 4), (700, 3), (700, 300), (701, 701)] {
                let x = Vec::from_iter(pattern.iter().copied().cycle().take(width));
                check::<f32>(&coverage, &[width], &x, k, 0, Placement::Dense);
            }
        }
    }
}

#[test]
fn bad_arguments_are_refused() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let x = stream.zeros::<f32>([2, 5])?;
    assert_refused(top_k::<f32, u32>(&stream, &x, 6, 1), "top_k", "k");
    assert_refused(top_k::<f32, u32>(&stream, &x, 1, 2), "top_k", "axis");
    let (mut values, mut indices) = top_k::<f32, u32>(&stream, &x, 0, 1)?;
    assert_eq!(values.shape(), [2, 0]);
    assert_refused(top_k_into(&stream, &x, 1, 1, &mut values, &mut indices), "top_k", "values");
    Ok(())
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn any_axis_of_any_layout(shape in (1usize..4, 1usize..150, 1usize..4), axis in 0usize..3, k in 0usize..150, placement in any_placement()) {
        let shape = [shape.0, shape.1, shape.2];
        // So coarse that many are equal.
        let x = Array::random::<bf16>(&shape, 3).map(|value| (4.0 * value).round()).elements::<bf16>();
        streams().iter().for_each(|stream| check(&Coverage::new(stream), &shape, &x, 1 + k % shape[axis], axis, placement));
    }
}
