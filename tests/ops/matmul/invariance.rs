//! Batch invariance, and the skinny kernels, which it shares with decoding.

use super::case::{Addend, Case};
use super::on_every_device;
use crate::support::{
    Array, Coverage, Families, Placement, bits, cover_on_each_device, family_of, for_each_float, is_quick,
};
use std::collections::BTreeSet;
use warpsmith::*;

pub const FAMILIES: &[&str] = &["matmul_skinny"];

fn random<T: Float>(stream: &Stream, shape: [usize; 2], seed: u64) -> Tensor<T> {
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
            &[[1100, 4104, 1032], [300, 72, 8200], [2000, 77, 333]][..]
        } else {
            &[[80, 40, 520]]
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
        }
    }
    on_every_device(|coverage| for_each_float!(check(coverage)));
}

#[test]
fn every_skinny_kernel_matches_the_reference() {
    fn check<T: Float>(coverage: &Coverage) {
        let (multiprocessors, mut seen) =
            (coverage.stream.device().multiprocessors() as usize, BTreeSet::new());
        let columns = [1, 2, 4].map(|waves| 16 * waves * multiprocessors - 5);
        let sizes =
            [3, 13].into_iter().flat_map(|m| columns.map(|n| [1000, 520, 264, 2568].map(|k| [m, n, k])));
        for size in sizes.flatten() {
            for batch_invariant in [false, true] {
                let case = Case { batch_invariant, ..Case::plain(size) };
                let is_new = |kernel| FAMILIES.contains(&family_of(kernel)) && seen.insert(kernel);
                if case.kernels::<T, T>(coverage.stream).into_iter().any(is_new) {
                    case.check::<T, T>(coverage);
                    Case { factors: Placement::Dense, addend: Addend::Output, ..case.fused() }
                        .check::<T, f32>(coverage);
                }
            }
        }
    }
    cover_on_each_device(&Families(FAMILIES), |coverage| {
        check::<f16>(coverage);
        check::<bf16>(coverage);
        Case { batches: [&[2, 3], &[1, 3]], ..Case::plain([2, 24, 304]) }.check::<f16, f16>(coverage);
    });
}
