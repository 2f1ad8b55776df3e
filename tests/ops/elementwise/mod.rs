mod bias;
mod gated;
pub mod ids;
mod layouts;
mod power;
mod table;

use crate::support::{Array, Coverage, Families, Placed, Placement, Tolerance, for_each_float, streams};
use table::Op;
use warpsmith::*;

#[rustfmt::skip]
pub const FAMILIES: &[&str] = &[
    "affine", "abs", "exp", "log", "sqrt", "rsqrt", "pow", "small_pow", "inverse_pow", "add", "mul", "div",
    "tanh_bias", "clamp", "leaky_relu", "sigmoid", "tanh", "gelu", "gelu_tanh", "silu", "clamp_backward",
    "relu_backward", "leaky_relu_backward", "sigmoid_backward", "tanh_backward", "gelu_backward",
    "gelu_tanh_backward", "silu_backward", "gated_gelu", "gated_gelu_tanh", "gated_silu", "gated_gelu_backward",
    "gated_gelu_tanh_backward", "gated_silu_backward", "short_pow",
];

#[rustfmt::skip]
const SPECIAL: [f64; 20] = [
    f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0, 1.0, -1.0, -0.5, 1.25, 2.1, 10.5, -10.5, 100.0, -100.0,
    1000.0, -1000.0, 6e4, -6e4, 1e-7, -1e-7,
];

/// `array`, repeated to fill `shape`.
fn broadcast(array: &Array, shape: &[usize]) -> Array {
    let source = |mut index: usize| {
        let (mut position, mut stride) = (0, 1);
        for (&size, &own) in shape.iter().rev().zip(array.shape.iter().rev()) {
            position += index % size % own * stride;
            (index, stride) = (index / size, stride * own);
        }
        array.values[position]
    };
    Array::new(shape, (0..shape.iter().product()).map(source).collect())
}

impl<T: Float> Op<T> {
    /// The exact result, but for what overflows `T`.
    fn expected(&self, inputs: &[Array], shape: &[usize]) -> Array {
        let inputs: Vec<_> = inputs.iter().map(|input| broadcast(input, shape)).collect();
        let element = |i: usize| {
            let exact = (self.reference)(&inputs.iter().map(|input| input.values[i]).collect::<Vec<_>>());
            Some(T::from_f64(exact).to_f64()).filter(|rounded| rounded.is_infinite()).unwrap_or(exact)
        };
        Array::new(shape, (0..shape.iter().product()).map(element).collect())
    }

    fn random_inputs(&self, shape: &[usize]) -> Vec<Array> {
        (0..self.inputs).map(|seed| Array::random::<T>(shape, seed as u64)).collect()
    }

    /// Checks every form of the op, for inputs whose result has `shape`.
    fn check(&self, coverage: &Coverage, inputs: &[Array], shape: &[usize], placement: Placement) {
        let (stream, want) = (coverage.stream, self.expected(inputs, shape));
        let context =
            |form| format!("{} {form} {} {} {shape:?} {placement:?}", self.name, stream.device(), T::DTYPE);
        let check =
            |got: Array, form| got.assert_close(&want, Tolerance::of::<T>(self.scale), &context(form));
        let place = |array| Placed::<T>::new(stream, array, placement);
        let placed: Vec<_> = inputs.iter().map(place).collect();
        let views: Vec<_> = placed.iter().map(Placed::view).collect();
        let sources: Vec<_> = views.iter().map(Input::from).collect();

        check(Array::download(stream, &(self.allocating)(stream, &views).unwrap()), "allocating");

        let mut output = Placed::output(stream, shape, placement);
        coverage.run(|| (self.writing)(stream, &sources, output.view_mut()));
        check(output.read(stream), "into");

        for index in (0..self.inputs).filter(|&index| inputs[index].shape == shape) {
            let (mut output, mut sources) = (place(&inputs[index]), sources.clone());
            sources[index] = InPlace.into();
            (self.writing)(stream, &sources, output.view_mut()).unwrap();
            check(output.read(stream), "in place");
        }

        if let Some(accumulating) = self.accumulating {
            let old = Array::random::<T>(shape, 9);
            let mut sum = Placed::new(stream, &old, placement);
            accumulating(stream, &sources, sum.view_mut()).unwrap();
            let want = want.zip(&old, |new, old| new + old);
            sum.read(stream).assert_close(&want, Tolerance::of::<T>(1.0), &context("accumulating"));
        }
    }
}

#[track_caller]
fn assert_refused<R>(result: Result<R>, message: &str) {
    assert_eq!(result.map(drop).expect_err(message).to_string(), message);
}

#[test]
fn every_kernel_matches_the_reference_in_every_placement() {
    fn check<T: Float>(coverage: &Coverage, placement: Placement) {
        let shape = [3, 40];
        table::all::<T>().for_each(|op| op.check(coverage, &op.random_inputs(&shape), &shape, placement));
        bias::check::<T>(coverage, &shape, placement);
        gated::check::<T>(coverage, &shape, placement);
    }
    for stream in streams() {
        let coverage = Coverage::new(&stream);
        Placement::ALL.into_iter().for_each(|placement| for_each_float!(check(&coverage, placement)));
        coverage.assert_launched_all(&Families(FAMILIES));
    }
}

#[test]
fn special_values_give_pytorch_s_results() {
    fn check<T: Float>(coverage: &Coverage) {
        let special = Array::new(&[SPECIAL.len()], SPECIAL.into()).rounded::<T>();
        // One operand at a time: an infinity times a factor that underflows in f32 is NaN in PyTorch too.
        for op in table::all::<T>() {
            for index in 0..op.inputs {
                let mut inputs = vec![special.map(|_| 0.75); op.inputs];
                inputs[index] = special.clone();
                op.check(coverage, &inputs, &special.shape, Placement::Dense);
            }
        }
        let pairs = [Array::new(&[SPECIAL.len(), 1], special.values.clone()), special];
        for op in table::binary::<T>() {
            op.check(coverage, &pairs, &[SPECIAL.len(); 2], Placement::Dense);
        }
    }
    streams().iter().for_each(|stream| for_each_float!(check(&Coverage::new(stream))));
}

#[test]
fn zeros_keep_their_signs() -> Result<()> {
    for stream in streams() {
        let zeros = stream.upload(&[0f32, -0.0], [2])?;
        let negative = |y: Tensor<f32>| stream.download(&y).unwrap().into_iter().map(f32::is_sign_negative);
        assert!(negative(neg(&stream, &zeros)?).eq([true, false]));
        assert!(negative(abs(&stream, &zeros)?).eq([false, false]));
        assert!(negative(mul_scalar(&stream, &zeros, 2.0)?).eq([false, true]));
        assert!(negative(pow_scalar(&stream, &zeros, 3.0)?).eq([false, true]));
        assert!(negative(add(&stream, &zeros, &zeros)?).eq([false, true]));
        assert!(negative(sub(&stream, &zeros, &zeros)?).eq([false, false]));
    }
    Ok(())
}

#[test]
fn faults_of_other_libraries_are_absent() -> Result<()> {
    for stream in streams() {
        // A tanh made of exponentials comes to inf / inf here.
        assert_eq!(stream.download(&gelu_tanh(&stream, &stream.upload(&[10.5f32], [])?)?)?, [10.5]);
        assert!(stream.download(&relu(&stream, &stream.upload(&[f16::NAN], [])?)?)?[0].is_nan());

        // Neither a kernel's constants nor its parameters pass through f32.
        let x = stream.upload(&[2.1f64], [])?;
        assert!((stream.download(&exp(&stream, &x)?)?[0] - 8.166169912567652).abs() < 2e-15);
        assert_eq!(stream.download(&add_scalar(&stream, &x, 0.1)?)?, [2.1 + 0.1]);

        // A product that overflows f16 is still a fine intermediate.
        let big = stream.upload(&[f16::from_f32(300.0)], [])?;
        let inverse_square = stream.download(&pow_scalar(&stream, &big, -2.0)?)?;
        assert_eq!(inverse_square, [f16::from_f32(1.0 / 90000.0)]);
    }
    Ok(())
}

#[test]
fn shapes_that_do_not_fit_are_refused_and_nothing_is_written() -> Result<()> {
    for stream in streams() {
        let (x, row) = (stream.zeros::<f32>([2, 3])?, stream.zeros([3])?);
        let mut y = stream.upload(&[7.0; 6], [2, 3])?;
        assert_refused(exp_into(&stream, &row, &mut y), "exp: y: expected shape [3], found shape [2, 3]");
        assert_refused(
            add_into(&stream, &row, &row, &mut y),
            "add: y: expected shape [3], found shape [2, 3]",
        );
        assert_refused(
            mul(&stream, &x, x.t()),
            "mul: b: expected a shape that broadcasts with [2, 3], found shape [3, 2]",
        );
        assert_refused(
            sub_into(&stream, InPlace, &x, y.view_mut().select(0, 0)?),
            "sub: y: expected shape [2, 3], found shape [3]",
        );
        assert_refused(
            gelu_backward_into(&stream, &x, &row, &mut y),
            "gelu_backward: x: expected shape [2, 3], found shape [3]",
        );
        assert_refused(
            gated_silu(&stream, &x, &row),
            "gated_silu: gate: expected shape [2, 3], found shape [3]",
        );
        assert_eq!(stream.download(&y)?, [7.0; 6]);

        let (tall, wide) =
            (row.slice(0, ..1)?.broadcast([1 << 40, 1])?, row.slice(0, ..1)?.broadcast([1 << 40])?);
        assert!(div(&stream, tall, wide).unwrap_err().to_string().contains("at most 2^56 elements"));
    }
    Ok(())
}

#[test]
fn a_second_stream_waits_for_the_producer() -> Result<()> {
    for stream in streams() {
        let mut x = stream.zeros::<f32>([1 << 12])?;
        (0..50).try_for_each(|_| add_scalar_into(&stream, InPlace, 1.0, &mut x))?;
        let other = stream.device().stream()?;
        assert_eq!(other.download(&neg(&other, &x)?)?, [-50.0; 1 << 12]);
    }
    Ok(())
}
