//! Products of a few rows, and weights that are loaded while the previous kernel runs.

use super::case::{Addend, Case};
use super::invariance::random;
use super::on_every_device;
use crate::support::{Coverage, Families, Placement, bits, cover_on_each_device, family_of, seeded, streams};
use proptest::prelude::*;
use std::collections::BTreeSet;
use warpsmith::*;

pub const FAMILIES: &[&str] = &["matmul_skinny", "matmul_skinny_hopper"];

#[test]
fn every_kernel_matches_the_reference() {
    fn check<T: Float>(coverage: &Coverage) {
        let (multiprocessors, mut seen) =
            (coverage.stream.device().multiprocessors() as usize, BTreeSet::new());
        let columns = [1, 2, 4].map(|waves| 16 * waves * multiprocessors - 5);
        let sizes = [3, 13]
            .into_iter()
            .flat_map(|m| columns.map(|n| [1000, 520, 264, 2568, 576, 2560].map(|k| [m, n, k])));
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

#[test]
fn a_graph_s_products_see_the_weights_that_it_writes_and_those_from_before_it() -> Result<()> {
    let gated = GatedMatmul::new(Activation::Silu);
    for (stream, m) in streams().iter().flat_map(|stream| [(stream, 2), (stream, 40)]) {
        let shape = [32 * stream.device().multiprocessors() as usize, 512];
        let (x, mut source) = (random::<bf16>(stream, [m, 512], 1), stream.zeros(shape)?);
        let step = |source: &Tensor<bf16>| {
            let before =
                [matmul(stream, &x, source.t())?, gated.forward(stream, &x, source.t(), source.t())?];
            let plain = matmul(stream, &x, neg(stream, source)?.t())?;
            Ok([before, [plain, gated.forward(stream, &x, source.t(), abs(stream, source)?.t())?]])
        };
        let (graph, replayed) = stream.capture(|| step(&source))?;
        for seed in 2..4 {
            neg_into(stream, &random::<bf16>(stream, shape, seed), &mut source)?;
            graph.replay(stream)?;
            for (replayed, called) in replayed.as_flattened().iter().zip(step(&source)?.as_flattened()) {
                assert!(bits(stream, replayed) == bits(stream, called), "{m} rows on {}", stream.device());
            }
        }
    }
    Ok(())
}

proptest! {
    #![proptest_config(seeded(8))]

    #[test]
    fn any_few_rows_of_whole_slices(m in 1usize..=16, waves in 1.0..3.0, slices in 8usize..30, batch_invariant: bool) {
        on_every_device(|coverage| {
            let n = (waves * 16.0 * f64::from(coverage.stream.device().multiprocessors())) as usize;
            Case { batch_invariant, ..Case::plain([m, n, 64 * slices]).fused() }.check::<bf16, bf16>(coverage);
        });
    }
}
