use crate::support::{
    Array, Coverage, Families, Placed, Placement, Tolerance, any_placement, assert_refused,
    cover_on_each_device, for_each_float, huge, is_quick, random_bits, seeded, streams,
};
use proptest::prelude::*;
use warpsmith::*;

pub const FAMILIES: &[&str] = &["cumsum"];

fn check<T: Float>(coverage: &Coverage, shape: &[usize], axis: usize, placement: Placement) {
    let (stream, x) = (coverage.stream, Array::random::<T>(shape, 1));
    let (input, mut y) =
        (Placed::<T>::new(stream, &x, placement), Placed::<T>::output(stream, shape, placement));
    coverage.run(|| cumsum_into(stream, input.view(), axis, y.view_mut()));
    let mut want = x.clone();
    for line in x.lines(axis) {
        line.windows(2).for_each(|pair| want.values[pair[1]] += want.values[pair[0]]);
    }
    let context = format!("axis {axis} of {shape:?}, {placement:?}, in {} on {}", T::DTYPE, stream.device());
    y.read(stream).assert_close(&want, Tolerance::of::<T>((shape[axis] as f64).sqrt()), &context);
}

fn check_integers<I: Id>(coverage: &Coverage, len: usize, add: fn(I, I) -> I) {
    let (stream, mut want) = (coverage.stream, random_bits::<I>(&[len], 2));
    let mut x = stream.upload(&want, [len]).unwrap();
    coverage.run(|| cumsum_into(stream, InPlace, 0, &mut x));
    (1..len).for_each(|i| want[i] = add(want[i - 1], want[i]));
    assert!(stream.download(&x).unwrap() == want, "{len} of {}", I::DTYPE);
}

#[test]
fn every_kernel_matches_the_reference() {
    fn each_shape<T: Float>(coverage: &Coverage) {
        let long = if is_quick(coverage.stream) { 3_000_001 } else { 9001 };
        for (shape, axis) in
            [(&[5, 24][..], 1), (&[3, 1032], 1), (&[long], 0), (&[2, 1500, 3], 1), (&[0, 4], 1), (&[4, 1], 1)]
        {
            check::<T>(coverage, shape, axis, Placement::Dense);
        }
    }
    cover_on_each_device(&Families(FAMILIES), |coverage| {
        for_each_float!(each_shape(coverage));
        for len in [7, 5000] {
            check_integers(coverage, len, u32::wrapping_add);
            check_integers(coverage, len, i32::wrapping_add);
            check_integers(coverage, len, i64::wrapping_add);
        }
    });
}

#[test]
fn a_sum_is_not_rounded_on_the_way_and_nan_spoils_only_what_follows() -> Result<()> {
    for stream in streams() {
        let mut x = vec![bf16::ONE; 1100];
        x[1024] = bf16::NAN;
        let y = stream.download(&cumsum(&stream, &stream.upload(&x, [1100])?, 0)?)?;
        assert!(y[1023] == bf16::from_f32(1024.0) && y[1024..].iter().all(|sum| sum.is_nan()));
    }
    Ok(())
}

#[test]
fn bad_arguments_are_refused() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let x = stream.zeros::<f32>([2, 5])?;
    assert_refused(cumsum(&stream, &x, 2), "cumsum", "axis");
    assert_refused(cumsum(&stream, &stream.zeros::<u8>([2])?, 0), "cumsum", "x");
    assert_refused(cumsum_into(&stream, &x, 0, &mut stream.zeros([5, 2])?), "cumsum", "y");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn huge_lines_pass_2_to_the_32_elements() {
    huge(|stream| {
        let (len, one) = ((1 << 32) + 8, 1u32);
        let mut x = stream.empty([len]).unwrap();
        fill(stream, one, &mut x).unwrap();
        cumsum_into(stream, InPlace, 0, &mut x).unwrap();
        assert_eq!(
            stream.download(x.slice(0, len - 10..).unwrap()).unwrap(),
            [u32::MAX, 0, 1, 2, 3, 4, 5, 6, 7, 8]
        );
    });
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn any_axis_of_any_layout(shape in (1usize..4, 1usize..400, 1usize..20), axis in 0usize..3, placement in any_placement()) {
        streams().iter().for_each(|stream| check::<f32>(&Coverage::new(stream), &[shape.0, shape.1, shape.2], axis, placement));
    }
}
