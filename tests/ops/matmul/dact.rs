//! `Matmul::activation_backward` has the bits of a product and an elementwise backward pass, each of which is
//! checked against f64 elsewhere.

use super::{on_every_device, sizes_for_each_tile};
use crate::support::{Array, Coverage, Families, Placed, Placement, family_of, for_each_float, is_unpooled};
use std::collections::BTreeSet;
use warpsmith::*;

pub const FAMILIES: &[&str] = &[
    "matmul_drelu",
    "matmul_dgelu",
    "matmul_dgelu_tanh",
    "matmul_dsilu",
    "matmul_drelu_fold",
    "matmul_dgelu_fold",
    "matmul_dgelu_tanh_fold",
    "matmul_dsilu_fold",
];
pub const PASSES: &[&str] = &["drelu", "dgelu", "dgelu_tanh", "dsilu"];

const ACTIVATIONS: [Activation; 4] =
    [Activation::Relu, Activation::Gelu, Activation::GeluTanh, Activation::Silu];

/// Ragged, and large enough that each of Hopper's consumers has several tiles.
fn large(stream: &Stream) -> [usize; 3] {
    if stream.device().is_gpu() { [4470, 2008, 200] } else { [1100, 200, 200] }
}

/// `batch` matrices of `size`, with `x` and the output placed so. It says whether one launch did it all.
fn check<T: Float>(
    coverage: &Coverage,
    matmul: Matmul,
    activation: Activation,
    (batch, [m, n, k]): (usize, [usize; 3]),
    [x_placement, out_placement]: [Placement; 2],
) -> bool {
    let (stream, shape) = (coverage.stream, [batch, m, n]);
    let random = |shape: &[usize], seed, placement| {
        Placed::<T>::new(stream, &Array::random::<T>(shape, seed), placement)
    };
    let (a, b) = (random(&[batch, m, k], 1, Placement::Dense), random(&[batch, n, k], 2, Placement::Dense));
    let (a, b, x) = (a.view(), b.view().t(), random(&shape, 3, x_placement));
    let mut out = Placed::<T>::output(stream, &shape, out_placement);
    let mut fused =
        || matmul.activation_backward(activation, x.view()).forward_into(stream, a, b, out.view_mut());
    let is_fused =
        stream.plan(&mut fused).unwrap().kernels().any(|kernel| FAMILIES.contains(&family_of(kernel)));
    coverage.run(fused);

    let dy = matmul.forward(stream, a, b).unwrap();
    let expected = match activation {
        Activation::Relu => relu_backward(stream, &dy, x.view()),
        Activation::Gelu => gelu_backward(stream, &dy, x.view()),
        Activation::GeluTanh => gelu_tanh_backward(stream, &dy, x.view()),
        _ => silu_backward(stream, &dy, x.view()),
    };
    let (found, expected) = (out.read(stream).values, Array::download(stream, &expected.unwrap()).values);
    let wrong = found.iter().zip(&expected).position(|(found, expected)| found != expected);
    assert_eq!(
        wrong,
        None,
        "{} {} {activation:?} {shape:?} {x_placement:?} {out_placement:?}",
        stream.device(),
        T::DTYPE
    );
    is_fused
}

pub fn check_each_kernel(coverage: &Coverage) {
    fn each_tile<T: Float>(coverage: &Coverage, activation: Activation) {
        let (stream, matmul, mut seen) = (coverage.stream, Matmul::new().alpha(0.3), BTreeSet::new());
        for size @ [m, n, k] in sizes_for_each_tile() {
            let plan = stream.plan(|| {
                let (a, b, x) =
                    (stream.empty::<T>([m, k])?, stream.empty([n, k])?, stream.empty::<T>([m, n])?);
                matmul.activation_backward(activation, &x).forward(stream, &a, b.t())
            });
            let last = plan.unwrap().kernels().last().unwrap();
            if FAMILIES.contains(&family_of(last)) && seen.insert(last) {
                assert!(check::<T>(
                    coverage,
                    matmul,
                    activation,
                    (1, size),
                    [Placement::Padded, Placement::Dense]
                ));
            }
        }
    }
    for activation in ACTIVATIONS {
        each_tile::<bf16>(coverage, activation);
        each_tile::<f16>(coverage, activation);
    }
    let (device, padded) = (coverage.stream.device(), [Placement::Padded; 2]);
    if *device != device.portable() && !is_unpooled() {
        // Long sums go to clusters, which here hang over the last row.
        let long = if device.is_gpu() { [2170, 3064, 1000] } else { [890, 248, 520] };
        assert!(check::<bf16>(coverage, Matmul::new(), Activation::GeluTanh, (1, long), padded));
        assert!(check::<f16>(coverage, Matmul::new(), Activation::Relu, (2, large(coverage.stream)), padded));
    }
}

#[test]
fn every_kernel_of_a_second_launch_matches_the_reference() {
    fn small<T: Float>(coverage: &Coverage) {
        for (placement, activation) in
            Placement::ALL.into_iter().flat_map(|at| ACTIVATIONS.map(|which| (at, which)))
        {
            for placements in [[placement; 2], [placement, Placement::Dense]] {
                assert!(!check::<T>(coverage, Matmul::new(), activation, (2, [9, 23, 16]), placements));
                let activated = Matmul::new().activation(Activation::Silu);
                assert!(!check::<T>(coverage, activated, activation, (2, [9, 24, 16]), placements));
            }
        }
    }
    on_every_device(|coverage| {
        for_each_float!(small(coverage));
        coverage.assert_launched_all(&Families(PASSES));
        let ([m, n, k], dense) = (large(coverage.stream), [Placement::Dense; 2]);
        let is_fused = |matmul, size, placements| {
            check::<bf16>(coverage, matmul, Activation::Gelu, (1, size), placements)
        };
        assert!(!is_fused(Matmul::new().activation(Activation::Relu), [m / 2, n, k], dense));
        assert!(!is_fused(Matmul::new(), [m / 2, n, k], [Placement::Transposed, Placement::Dense]));
        assert!(!is_fused(Matmul::new(), [5, 23, 9000], dense));
        assert!(!is_fused(Matmul::new(), [0, 24, 8], dense));
    });
}
