//! Batch invariance.

use super::on_every_device;
use crate::support::{Array, Coverage, bits, for_each_float, is_quick};
use warpsmith::*;

pub(super) fn random<T: Float>(stream: &Stream, shape: [usize; 2], seed: u64) -> Tensor<T> {
    stream.upload(&Array::random::<T>(&shape, seed).map(|value| value / 4.0).elements(), shape).unwrap()
}

/// `product` gives the last rows of `a` the same bits, however many of them it gets.
fn assert_invariant<T: Float, O: Float>(
    coverage: &Coverage,
    a: View<T>,
    product: impl Fn(View<T>) -> Result<Tensor<O>>,
) {
    let (stream, m) = (coverage.stream, a.shape()[0]);
    let whole = product(a).unwrap();
    for rows in [1, 7, 16, 29, 33, 70, 260].into_iter().filter(|&rows| rows < m) {
        let part = coverage.run(|| product(a.slice(0, m - rows..)?));
        let context = format!(
            "{rows} of {:?} to {:?} in {} on {}",
            a.shape(),
            whole.shape(),
            T::DTYPE,
            stream.device()
        );
        assert!(bits(stream, &part) == bits(stream, whole.slice(0, m - rows..).unwrap()), "{context}");
    }
}

#[test]
fn a_row_has_the_same_bits_among_any_others() {
    fn check<T: Float>(coverage: &Coverage) {
        let (stream, matmul) = (coverage.stream, Matmul::new().batch_invariant(true));
        let sizes = if is_quick(stream) {
            &[[1100, 4104, 1032], [300, 4500, 1088], [300, 72, 8200], [2000, 77, 333]][..]
        } else {
            &[[80, 40, 520], [20, 120, 576]]
        };
        for &[m, n, k] in sizes {
            let (a, by_k) = (random::<T>(stream, [m, k], 1), random::<T>(stream, [k, m], 1));
            let (b, gate, bias) = (
                random::<T>(stream, [n, k], 2),
                random::<T>(stream, [k, n], 3),
                random::<T>(stream, [1, n], 4),
            );
            let fused = matmul.alpha(0.3).bias(bias.select(0, 0).unwrap()).activation(Activation::Gelu);
            let gated = GatedMatmul::new(Activation::Silu).batch_invariant(true);
            assert_invariant(coverage, a.view(), |a| {
                let mut y = stream.empty::<T::Accumulator>([a.shape()[0], n])?;
                matmul.forward_into(stream, a, b.t(), &mut y).map(|()| y)
            });
            assert_invariant(coverage, by_k.t(), |a| matmul.tf32(true).forward(stream, a, &gate));
            assert_invariant(coverage, a.view(), |a| fused.forward(stream, a, b.t()));
            assert_invariant(coverage, a.view(), |a| gated.forward(stream, a, b.t(), &gate));
            assert_invariant(coverage, a.view(), |a| gated.forward(stream, a, b.t(), b.t()));
        }
    }
    on_every_device(|coverage| for_each_float!(check(coverage)));
}
