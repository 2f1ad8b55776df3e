//! Gated products.

use super::case::activate;
use super::on_every_device;
use crate::support::{
    Array, Coverage, Families, Placed, Placement, Tolerance, any_placement, assert_refused,
    cover_on_each_device, seeded,
};
use proptest::prelude::*;
use proptest::sample::select;
use std::collections::BTreeSet;
use warpsmith::*;

pub const FAMILIES: &[&str] =
    &["matmul_gated", "matmul_gated_hopper", "matmul_gated_skinny", "matmul_gated_skinny_hopper"];
pub const PASSES: &[&str] = &["times_gate"];

const ACTIVATIONS: [Activation; 4] =
    [Activation::Silu, Activation::GeluTanh, Activation::Gelu, Activation::Relu];
/// Rows and columns repeat with this period, so that the reference of a large product is cheap.
const PERIOD: usize = 37;

fn check<T: Float>(
    coverage: &Coverage,
    [m, n, k]: [usize; 3],
    (activation, is_invariant): (Activation, bool),
    by_k: bool,
    placement: Placement,
) {
    let stream = coverage.stream;
    let lines =
        [1, 2, 3].map(|seed| Array::random::<T>(&[PERIOD, k], seed).map(|value| value / 4.0).rounded::<T>());
    let [a, value, gate] = [(0, m, false), (1, n, by_k), (2, n, by_k)].map(|(factor, count, by_k)| {
        let at = |i: usize| if by_k { i % count % PERIOD * k + i / count } else { i % (PERIOD * k) };
        let values = (0..count * k).map(|i| lines[factor].values[at(i)]).collect();
        Placed::<T>::new(stream, &Array::new(&if by_k { [k, count] } else { [count, k] }, values), placement)
    });
    let [value, gate] = [&value, &gate].map(|weights| if by_k { weights.view() } else { weights.view().t() });
    let mut y = Placed::<T>::output(stream, &[m, n], placement);
    coverage.run(|| {
        GatedMatmul::new(activation).batch_invariant(is_invariant).forward_into(
            stream,
            a.view(),
            value,
            gate,
            y.view_mut(),
        )
    });

    let dot = |factor: usize, i: usize| {
        (0..k)
            .map(|step| lines[0].values[i / PERIOD * k + step] * lines[factor].values[i % PERIOD * k + step])
            .sum::<f64>()
    };
    let distinct =
        Vec::from_iter((0..PERIOD * PERIOD).map(|i| dot(1, i) * activate(Some(activation), dot(2, i))));
    let want =
        Array::new(&[m, n], (0..m * n).map(|i| distinct[i / n % PERIOD * PERIOD + i % n % PERIOD]).collect());
    let context =
        format!("{m} x {n} x {k}, {activation:?}, {placement:?}, in {} on {}", T::DTYPE, stream.device());
    y.read(stream).assert_close(&want, Tolerance::of::<T>(1.0 + k as f64 / 64.0), &context);
}

/// Checks each kernel on the least of some sizes that this device gives it.
fn check_each_kernel<T: Float>(coverage: &Coverage) {
    let sides = [5, 13, 27, 56, 120, 248, 504, 1016, 2040];
    let mut sizes = Vec::from_iter(
        sides.iter().flat_map(|&m| sides[3..].iter().flat_map(move |&n| [328, 1008, 576].map(|k| [m, n, k]))),
    );
    sizes.extend([5, 13].map(|m| [m, 8 * coverage.stream.device().multiprocessors() as usize - 8, 2048]));
    sizes.sort_by_key(|[m, n, k]| m * n * k);
    let (stream, mut activations) = (coverage.stream, ACTIVATIONS.into_iter().cycle());
    let mut seen = BTreeSet::new();
    for (by_k, is_invariant) in [(false, false), (false, true), (true, false)] {
        if by_k {
            seen.clear();
        }
        for &size @ [m, n, k] in &sizes {
            let plan = stream.plan(|| {
                let weights = stream.empty::<T>(if by_k { [k, n] } else { [n, k] })?;
                let weights = if by_k { weights.view() } else { weights.t() };
                let gated = GatedMatmul::new(Activation::Silu).batch_invariant(is_invariant);
                gated.forward(stream, &stream.empty([m, k])?, weights, weights)
            });
            if plan.unwrap().kernels().any(|kernel| kernel.starts_with("matmul") && seen.insert(kernel)) {
                check::<T>(
                    coverage,
                    size,
                    (activations.next().unwrap(), is_invariant),
                    by_k,
                    Placement::Dense,
                );
            }
        }
    }
}

#[test]
fn every_kernel_matches_the_reference() {
    cover_on_each_device(&Families(FAMILIES), |coverage| {
        check_each_kernel::<f16>(coverage);
        check_each_kernel::<bf16>(coverage);
    });
}

#[test]
fn wider_types_take_two_products() {
    on_every_device(|coverage| {
        for (size, placement) in [([9, 40, 33], Placement::Dense), ([70, 7, 300], Placement::Transposed)] {
            check::<f32>(coverage, size, (Activation::Silu, false), false, placement);
            check::<f64>(coverage, size, (Activation::Gelu, false), true, placement);
        }
    });
}

#[test]
fn a_product_may_pass_the_range_of_its_type() {
    on_every_device(|&Coverage { stream, .. }| {
        for m in [1, 70] {
            let [a, value, gate] = [256.0, 256.0, 1.0 / 65536.0]
                .map(|value| stream.upload(&[f16::from_f32(value); 8], [1, 8]).unwrap());
            let [value, gate] = [&value, &gate].map(|weights| weights.broadcast([8, 8]).unwrap().t());
            let y = GatedMatmul::new(Activation::Relu)
                .forward(stream, a.broadcast([2, m, 8]).unwrap(), value, gate)
                .unwrap();
            assert_eq!(Array::download(stream, &y).values, vec![16384.0; 2 * m * 8]);
        }
    });
}

#[test]
fn bad_arguments_are_refused() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let (op, zeros) =
        (GatedMatmul::new(Activation::Silu), |shape: &[usize]| stream.zeros::<f16>(shape).unwrap());
    for (a, value, gate, operand) in [
        (&[4][..], &[4, 5][..], &[4, 5][..], "a"),
        (&[3, 4], &[6, 5], &[6, 5], "value"),
        (&[3, 4], &[1, 4, 5], &[1, 4, 5], "value"),
        (&[3, 4], &[4, 5], &[4, 6], "gate"),
    ] {
        assert_refused(op.forward(&stream, &zeros(a), &zeros(value), &zeros(gate)), "gated_matmul", operand);
    }
    let weights = zeros(&[4, 5]);
    assert_refused(
        op.forward_into(&stream, &zeros(&[3, 4]), &weights, &weights, &mut zeros(&[3, 4])),
        "gated_matmul",
        "y",
    );
    Ok(())
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn any_size_in_any_layout(size in (0usize..9, 1usize..200, 0usize..300), activation in select(&ACTIVATIONS[..]), by_k: bool, placement in any_placement()) {
        on_every_device(|coverage| check::<bf16>(coverage, [size.0 * size.0, size.1, size.2], (activation, false), by_k, placement));
    }
}
