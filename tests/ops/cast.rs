use crate::support::{Array, Coverage, Families, Placed, Placement, Tolerance, for_each_float, streams};
use warpsmith::*;

pub const FAMILIES: &[&str] = &["cast"];

const EXACT: Tolerance = Tolerance { relative: 0.0, absolute: 0.0 };

/// The nearest `T`, ties to even. `half` cannot be the reference, since it may round an f64 twice.
fn nearest<T: AnyFloat>(value: f64) -> f64 {
    let value = if T::DTYPE == DType::F8E4M3 { value.clamp(-448.0, 448.0) } else { value };
    let (fraction_bits, least_exponent, greatest_exponent) = match T::DTYPE {
        DType::F8E4M3 => (3, -6, 8),
        DType::F8E5M2 => (2, -14, 15),
        DType::F16 => (10, -14, 15),
        DType::Bf16 => (7, -126, 127),
        DType::F32 => (23, -126, 127),
        _ => return value,
    };
    let spacing = libm::exp2(f64::from(libm::ilogb(value).clamp(least_exponent, 200) - fraction_bits));
    let rounded = (value / spacing).round_ties_even() * spacing;
    if rounded.abs() >= libm::exp2(f64::from(greatest_exponent + 1)) {
        value * f64::INFINITY
    } else {
        rounded
    }
}

/// The number with these `bits`, by the definition of its format.
fn decoded<T: AnyFloat>(bits: u8) -> f64 {
    let (fraction_bits, bias) = if T::DTYPE == DType::F8E4M3 { (3, 7) } else { (2, 15) };
    let (exponent, fraction) =
        (i32::from(bits & 0x7f) >> fraction_bits, i32::from(bits) % (1 << fraction_bits));
    let significand = f64::from(fraction + if exponent > 0 { 1 << fraction_bits } else { 0 });
    let magnitude = match (T::DTYPE, bits & 0x7f) {
        (DType::F8E5M2, 0x7c) => f64::INFINITY,
        (DType::F8E5M2, 0x7d..) | (_, 0x7f) => f64::NAN,
        _ => libm::ldexp(significand, exponent.max(1) - bias - fraction_bits),
    };
    if bits < 0x80 { magnitude } else { -magnitude }
}

trait Number: AnyFloat {
    /// Of a `value` that it holds exactly.
    fn of(value: f64) -> Self;
    fn value(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty),*: $of:expr, $value:expr) => {$(
        impl Number for $type {
            fn of(value: f64) -> Self {
                $of(value)
            }

            fn value(self) -> f64 {
                $value(self)
            }
        }
    )*};
}
numbers!(f16, bf16, f32, f64: <Self as Float>::from_f64, Float::to_f64);
numbers!(F8E4M3, F8E5M2: |value| Self::from_f32(value as f32), |number: Self| decoded::<Self>(number.to_bits()));

fn check<From: Number, To: Number>(coverage: &Coverage, x: &Array, placement: Placement) {
    let (stream, x) = (coverage.stream, x.map(nearest::<From>));
    let context = format!("{} {} to {} {placement:?}", stream.device(), From::DTYPE, To::DTYPE);
    let placed =
        Placed::holding(stream, &x.shape, &Vec::from_iter(x.values.iter().map(|&x| From::of(x))), placement);
    let mut y = Placed::<To>::output(stream, &x.shape, placement);
    coverage.run(|| cast_into(stream, placed.view(), y.view_mut()));
    let got = Array::new(&x.shape, y.elements(stream).into_iter().map(To::value).collect());
    let want = x.map(nearest::<To>);
    got.assert_close(&want, EXACT, &context);
    let sign = |value: f64| if value.is_nan() { 0.0 } else { value.signum() };
    got.map(sign).assert_close(&want.map(sign), EXACT, &format!("signs of {context}"));
}

fn check_from<From: Number>(coverage: &Coverage, x: &Array, placement: Placement) {
    check::<From, f16>(coverage, x, placement);
    check::<From, bf16>(coverage, x, placement);
    check::<From, f32>(coverage, x, placement);
    check::<From, f64>(coverage, x, placement);
    check::<From, F8E4M3>(coverage, x, placement);
    check::<From, F8E5M2>(coverage, x, placement);
}

#[test]
fn every_pair_of_types_in_every_placement() {
    let mut x = Array::random::<f64>(&[3, 48], 1);
    let edges = [f64::NAN, f64::INFINITY, 0.0, 65519.9, 65520.0, 3.4e38, 1e300, 3e-8, 1e-40, 1e-46, 1e-310];
    x.values.iter_mut().zip(edges.iter().flat_map(|&edge| [edge, -edge])).for_each(|(x, edge)| *x = edge);
    for stream in streams() {
        let coverage = Coverage::new(&stream);
        for placement in Placement::ALL {
            for_each_float!(check_from(&coverage, &x, placement));
            check_from::<F8E4M3>(&coverage, &x, placement);
            check_from::<F8E5M2>(&coverage, &x, placement);
        }
        for_each_float!(check_from(&coverage, &Array::new(&[3, 0], Vec::new()), Placement::Dense));
        coverage.assert_launched_all(&Families(FAMILIES));
    }
}

fn from_bits<T: Float>(bits: u16) -> f64 {
    bytemuck::cast::<u16, T>(bits).to_f64()
}

#[test]
fn every_16_bit_number() {
    let all = |from_bits: fn(u16) -> f64| Array::new(&[1 << 16], (0..=u16::MAX).map(from_bits).collect());
    for stream in streams() {
        check::<f16, bf16>(&Coverage::new(&stream), &all(from_bits::<f16>), Placement::Dense);
        check::<bf16, f16>(&Coverage::new(&stream), &all(from_bits::<bf16>), Placement::Dense);
    }
}

#[test]
fn numbers_beside_a_tie_are_rounded_once() {
    fn check_ties<To: Float + Number>(coverage: &Coverage) {
        let ties =
            (0..u16::MAX).step_by(13).map(|bits| from_bits::<To>(bits).midpoint(from_bits::<To>(bits + 1)));
        let near = |tie: f64| [tie, tie.next_up(), tie.next_down(), tie * (1.0 + 1e-7), tie * (1.0 - 1e-7)];
        let values: Vec<_> = ties.flat_map(near).collect();
        let x = Array::new(&[values.len()], values);
        check::<f64, To>(coverage, &x, Placement::Dense);
        check::<f32, To>(coverage, &x, Placement::Dense);
    }
    assert_eq!([2049.0, 2049f64.next_up(), 2051.0].map(nearest::<f16>), [2048.0, 2050.0, 2052.0]);
    for stream in streams() {
        check_ties::<f16>(&Coverage::new(&stream));
        check_ties::<bf16>(&Coverage::new(&stream));
    }
}

#[test]
fn every_8_bit_number_and_all_beside_their_ties() {
    fn check_all<T: Number>(coverage: &Coverage) {
        let numbers = Vec::from_iter((0..=u8::MAX).map(decoded::<T>));
        check_from::<T>(coverage, &Array::new(&[256], numbers.clone()), Placement::Dense);
        let ties = numbers.windows(2).map(|pair| pair[0].midpoint(pair[1])).chain([464.0, 61440.0]);
        let near = |tie: f64| [tie, tie.next_up(), tie.next_down(), tie * (1.0 + 1e-7), tie * (1.0 - 1e-7)];
        let values: Vec<_> = ties.flat_map(near).collect();
        let x = Array::new(&[values.len()], values);
        check::<f64, T>(coverage, &x, Placement::Dense);
        check::<f32, T>(coverage, &x, Placement::Dense);
    }
    for stream in streams() {
        check_all::<F8E4M3>(&Coverage::new(&stream));
        check_all::<F8E5M2>(&Coverage::new(&stream));
    }
}

#[test]
fn e4m3_has_no_infinity() -> Result<()> {
    assert_eq!([F8E4M3::MAX.to_f32(), F8E5M2::MAX.to_f32()], [448.0, 57344.0]);
    for stream in streams() {
        let x = stream.upload(&[460.0f32, 480.0, 1000.0, f32::INFINITY], [4])?;
        assert_eq!(stream.download(&cast::<_, F8E4M3>(&stream, &x)?)?, [F8E4M3::MAX; 4]);
    }
    Ok(())
}

#[test]
fn a_long_cast_has_a_tail() {
    for stream in streams() {
        check::<f32, bf16>(&Coverage::new(&stream), &Array::random::<f32>(&[65539], 1), Placement::Dense);
    }
}

#[test]
fn another_shape_is_refused() -> Result<()> {
    for stream in streams() {
        let error =
            cast_into(&stream, &stream.zeros::<f32>([3])?, &mut stream.zeros::<f16>([2, 3])?).unwrap_err();
        assert_eq!(error.to_string(), "cast: y: expected shape [3], found shape [2, 3]");
    }
    Ok(())
}
