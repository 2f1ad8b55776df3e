//! `pow_scalar` on bases of every magnitude, with exponents on both sides of each choice of kernel.

use crate::support::{Array, Tolerance, streams};
use warpsmith::*;

#[rustfmt::skip]
const EXPONENTS: [f32; 14] = [
    1.5, -0.7, 0.01, 5.0, -3.0, 6.0, -15.9, 16.0, 16.1, -17.0, 1e-40, f32::INFINITY, f32::NEG_INFINITY, f32::NAN,
];

fn check<T: Float>(stream: &Stream, bases: &[T]) {
    let x = stream.upload(bases, [bases.len()]).unwrap();
    for exponent in EXPONENTS.map(f64::from) {
        let context = format!("x^{exponent} {} {}", stream.device(), T::DTYPE);
        let want = Array::download(stream, &x).map(|base| {
            let exact = base.powf(exponent);
            if T::from_f64(exact).to_f64().is_infinite() { exact * f64::INFINITY } else { exact }
        });
        let got = Array::download(stream, &pow_scalar(stream, &x, exponent).unwrap());
        got.assert_close(&want, Tolerance::of::<T>(0.0), &context);
        let has_sign = |(got, want): (&f64, &f64)| want.is_nan() || got.signum() == want.signum();
        assert!(got.values.iter().zip(&want.values).all(has_sign), "{context}");
    }
}

#[test]
fn every_16_bit_base_and_a_sweep_of_f32() {
    // The low bits are scrambled, and then clear, which gives the zeros, the ones and the infinities.
    let singles = (0..1u32 << 15).map(|i| i << 17 | i.wrapping_mul(0x9e37_79b9) >> 15);
    let singles: Vec<_> = singles.chain((0..512).map(|i| i << 23)).map(f32::from_bits).collect();
    for stream in streams() {
        check(&stream, &Vec::from_iter((0..=u16::MAX).map(f16::from_bits)));
        check(&stream, &Vec::from_iter((0..=u16::MAX).map(bf16::from_bits)));
        check(&stream, &singles);
    }
}

#[test]
fn the_exponent_is_rounded_before_its_parity_is_taken() -> Result<()> {
    for stream in streams() {
        let x = stream.upload(&[-2f32, 0.0], [2])?;
        let y = stream.download(&pow_scalar(&stream, &x, 5.0 + 1e-12)?)?;
        assert!((y[0] + 32.0).abs() < 1e-5 && y[1] == 0.0, "{y:?}");
        assert_eq!(stream.download(&pow_scalar(&stream, &x, 1e-60)?)?, [1.0, 1.0]);
    }
    Ok(())
}
