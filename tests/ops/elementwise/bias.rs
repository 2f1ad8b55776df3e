use super::{assert_refused, broadcast};
use crate::support::{Array, Coverage, Placed, Placement, Tolerance, for_each_float, streams};
use warpsmith::*;

pub fn check<T: Float>(coverage: &Coverage, shape: &[usize], placement: Placement) {
    let (stream, tolerance) = (coverage.stream, Tolerance::of::<T>(0.0));
    let context = format!("{} {} {shape:?} {placement:?}", stream.device(), T::DTYPE);
    let (x, bias) = (Array::random::<T>(shape, 1), Array::random::<T>(&shape[shape.len() - 1..], 2));
    let sum = x.zip(&broadcast(&bias, shape), |x, bias| x + bias);
    let (mut x, bias) = (Placed::<T>::new(stream, &x, placement), Placed::new(stream, &bias, placement));

    let y = coverage.run(|| add_bias(stream, x.view(), bias.view()));
    Array::download(stream, &y).assert_close(&sum, tolerance, &format!("add_bias {context}"));

    coverage.run(|| tanh_bias_into(stream, InPlace, bias.view(), x.view_mut()));
    x.read(stream).assert_close(&sum.map(f64::tanh), tolerance, &format!("tanh_bias {context}"));
}

#[test]
fn any_rank_and_width() {
    for stream in streams() {
        for shape in [&[7][..], &[5, 1], &[5, 61], &[2, 3, 64], &[0, 8], &[8, 0]] {
            for_each_float!(check(&Coverage::new(&stream), shape, Placement::Dense));
        }
    }
}

#[test]
fn a_bias_must_lie_along_the_last_axis() -> Result<()> {
    for stream in streams() {
        let zeros = |shape: &[usize]| stream.zeros::<f32>(shape);
        for shape in [&[][..], &[1], &[2], &[1, 3], &[2, 3]] {
            let message = format!("add_bias: bias: expected shape [3], found shape {shape:?}");
            assert_refused(add_bias(&stream, &zeros(&[2, 3])?, &zeros(shape)?), &message);
        }
        let message = "tanh_bias: x: expected at least one axis, found shape []";
        assert_refused(tanh_bias_into(&stream, InPlace, &zeros(&[1])?, &mut zeros(&[])?), message);
    }
    Ok(())
}
