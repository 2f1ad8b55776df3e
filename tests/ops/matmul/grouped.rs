//! Products whose rows are in groups.

use super::layer::{Ending, Layer, Weight, sizes_for_each_tile};
use super::on_every_device;
use super::quantized::{INT4, any_weight};
use crate::support::{
    Array, Coverage, Families, Placed, Placement, Tolerance, any_placement, assert_out_of_range,
    assert_refused, cover_on_each_device, seeded, streams,
};
use proptest::prelude::*;
use proptest::sample::select;
use std::collections::BTreeSet;
use warpsmith::*;

pub const FAMILIES: &[&str] = &[
    "matmul_groups",
    "matmul_grouped",
    "matmul_grouped_hopper",
    "matmul_grouped_gated",
    "matmul_grouped_gated_hopper",
    "matmul_fp8_grouped",
];
pub const GRADIENT_FAMILIES: &[&str] =
    &["matmul_grouped_gradient", "matmul_grouped_gradient_direct", "matmul_grouped_gradient_hopper"];

const OP: &str = "grouped_matmul";
const BACKWARD: &str = "grouped_matmul_backward";
const UNEVEN: &[usize] = &[2, 70, 70, 97];
/// Those, all rows in one group, none in any, and many groups.
const GROUPS: &[&[usize]] =
    &[UNEVEN, &[0, 100], &[0, 0, 100, 100], &[40, 40, 40], &[0, 1, 2, 3, 30, 31, 31, 60, 75, 99, 100]];
const FP8: Weight = Weight::Fp8([Scaling::RowBlocks, Scaling::Blocks]);

#[test]
fn every_kernel_matches_the_reference() {
    cover_on_each_device(&Families(FAMILIES), |coverage| {
        let sizes = sizes_for_each_tile();
        let plain = [false, true].map(|by_k| Weight::Plain { by_k });
        let forms = plain.into_iter().flat_map(|weight| [(weight, Ending::Plain), (weight, Ending::Gated)]);
        for (weight, ending) in forms.chain([(FP8, Ending::Plain)]) {
            let layer = Layer { ending, groups: Some(UNEVEN), ..Layer::new([0; 3], weight) };
            layer.check_each_kernel::<f16>(coverage, &sizes);
            layer.check_each_kernel::<bf16>(coverage, &sizes);
        }
        Layer { groups: Some(UNEVEN), ..Layer::new([0; 3], INT4) }
            .check_each_kernel::<bf16>(coverage, &sizes);
    });
}

#[test]
fn a_group_may_have_several_bands_of_tiles_and_groups_may_outnumber_a_block() {
    static MANY: [usize; 301] = {
        let (mut offsets, mut group) = ([0; _], 0);
        while group < offsets.len() {
            offsets[group] = group / 3;
            group += 1;
        }
        offsets
    };
    on_every_device(|coverage| {
        for (size, groups) in [([3300, 264, 16], UNEVEN), ([200, 8, 16], &MANY)] {
            Layer { groups: Some(groups), ..Layer::new(size, Weight::Plain { by_k: false }) }
                .check::<bf16>(coverage);
        }
    });
}

/// Checks the gradient of a weight of `[groups, k, n]`, in `G`.
fn check_gradient<T: Float, G: Float>(coverage: &Coverage, layer: Layer, accumulates: bool) {
    let (stream, [m, n, k], offsets) = (coverage.stream, layer.size, layer.offsets().unwrap());
    let [a, dy] = [(k, 1), (n, 2)].map(|(width, seed)| Array::random::<T>(&[m, width], seed));
    let (old, on_device) = (
        Array::random::<G>(&[offsets.len() - 1, k, n], 3),
        stream.upload(&offsets, [offsets.len()]).unwrap(),
    );
    // Rows outside all groups must not be multiplied, even by 0.
    let [placed_a, placed_dy] = [&a, &dy].map(|array| {
        let (mut array, width) = (array.clone(), array.shape[1]);
        array.values[..offsets[0] as usize * width].fill(f64::NAN);
        array.values[offsets[offsets.len() - 1] as usize * width..].fill(f64::NAN);
        Placed::<T>::new(stream, &array, layer.placement)
    });
    let mut db = Placed::<G>::new(
        stream,
        &if accumulates { old.clone() } else { old.map(|_| f64::NAN) },
        layer.placement,
    );
    let b = stream.zeros::<T>(&*old.shape).unwrap();
    coverage.run(|| {
        let db = if accumulates { Gradient::from(Accumulate(db.view_mut())) } else { db.view_mut().into() };
        let (op, gradients) = (GroupedMatmul::new(&on_device), LinearGradientsMut::new().dweight(db));
        op.backward_into(stream, placed_dy.view(), placed_a.view(), &b, gradients)
    });
    let mut want = old.map(|old| if accumulates { old } else { 0.0 });
    for (group, span) in offsets.windows(2).enumerate() {
        for (row, i) in (span[0] as usize..span[1] as usize).flat_map(|row| (0..k).map(move |i| (row, i))) {
            let sums = want.values[(group * k + i) * n..].iter_mut();
            sums.zip(&dy.values[row * n..][..n]).for_each(|(sum, dy)| *sum += a.values[row * k + i] * dy);
        }
    }
    let context = format!("{layer:?} in {} on {}", G::DTYPE, stream.device());
    db.read(stream).assert_close(&want, Tolerance::of::<G>(1.0 + m as f64 / 8.0), &context);
}

#[test]
fn every_kernel_of_the_gradient_matches_the_reference() {
    fn each_kernel<T: Float>(coverage: &Coverage) {
        let (stream, mut seen) = (coverage.stream, BTreeSet::new());
        let layer = |size| Layer { groups: Some(UNEVEN), ..Layer::new(size, Weight::Plain { by_k: true }) };
        for size @ [m, n, k] in sizes_for_each_tile().into_iter().filter(|size| size[0] > 100) {
            let plan = stream.plan(|| {
                let (offsets, mut db) =
                    (stream.empty::<u32>([UNEVEN.len()])?, stream.empty::<T>([UNEVEN.len() - 1, k, n])?);
                GroupedMatmul::new(&offsets).backward_into(
                    stream,
                    &stream.empty::<T>([m, n])?,
                    &stream.empty([m, k])?,
                    &stream.empty(db.shape())?,
                    LinearGradientsMut::new().dweight(&mut db),
                )
            });
            if plan.unwrap().kernels().filter(|kernel| seen.insert(*kernel)).count() > 0 {
                check_gradient::<T, T>(coverage, layer(size), false);
            }
        }
        check_gradient::<T, f32>(coverage, layer([150, 136, 72]), true);
    }
    cover_on_each_device(&Families(GRADIENT_FAMILIES), |coverage| {
        each_kernel::<f16>(coverage);
        each_kernel::<bf16>(coverage);
    });
}

#[test]
fn an_expert_with_no_tokens_gets_a_gradient_of_0() -> Result<()> {
    for stream in streams() {
        let (offsets, ones) =
            (stream.upload(&[0i64, 2, 2, 3], [4])?, stream.upload(&[bf16::ONE; 3], [3, 1])?);
        let b = stream.upload(&[2.0, 3.0, 4.0].map(bf16::from_f32), [3, 1, 1])?;
        let op = GroupedMatmul::new(&offsets);
        let LinearGradients { mut dx, mut dweight, .. } = op.backward(&stream, &ones, &ones, &b)?;
        let values = |gradient: &Tensor<bf16>| Array::download(&stream, gradient).values;
        assert_eq!([&dx, &dweight].map(values), [[2.0, 2.0, 4.0], [2.0, 0.0, 1.0]]);

        let again = LinearGradientsMut::new().dx(Accumulate(&mut dx)).dweight(Accumulate(&mut dweight));
        op.backward_into(&stream, &ones, &ones, &b, again)?;
        assert_eq!([&dx, &dweight].map(values), [[4.0, 4.0, 8.0], [4.0, 0.0, 2.0]]);
    }
    Ok(())
}

#[test]
fn bad_offsets_are_reported_and_touch_nothing_stray() -> Result<()> {
    for stream in streams() {
        let (a, b) = (stream.upload(&[f16::ONE; 80], [10, 8])?, stream.upload(&[f16::ONE; 128], [2, 8, 8])?);
        for (offsets, id, limit) in
            [([0, 4, 11], 11, 11), ([0, -1, 10], -1, 11), ([0, 7, 3], 7, 4), ([12, 0, 10], 12, 11)]
        {
            let (offsets, mut y) =
                (stream.upload(&offsets, [3])?, Placed::<f16>::output(&stream, &[10, 8], Placement::Padded));
            GroupedMatmul::new(&offsets).forward_into(&stream, &a, &b, y.view_mut())?;
            assert_out_of_range(&stream, [OP, "offsets"], id, limit);
            assert!(y.read(&stream).values.iter().all(|value| [0.0, 8.0].contains(value)));
        }
    }
    Ok(())
}

#[test]
fn bad_arguments_are_refused() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let (offsets, zeros) = (stream.zeros::<u32>([3])?, |shape: &[usize]| stream.zeros::<f16>(shape).unwrap());
    let op = GroupedMatmul::new(&offsets);
    for (a, b, operand) in [
        (&[1, 5, 4][..], &[2, 4, 6][..], "a"),
        (&[5, 4], &[4, 6], "b"),
        (&[5, 4], &[3, 4, 6], "b"),
        (&[5, 4], &[2, 6, 4], "b"),
    ] {
        assert_refused(op.forward(&stream, &zeros(a), &zeros(b)), OP, operand);
    }
    let (a, b) = (zeros(&[5, 4]), zeros(&[2, 4, 6]));
    assert_refused(GroupedMatmul::new(offsets.slice(0, ..1)?).forward(&stream, &a, &b), OP, "offsets");
    assert_refused(op.forward_into(&stream, &a, &b, &mut zeros(&[5, 4])), OP, "y");
    assert_refused(op.forward(&stream, &stream.zeros::<f32>([5, 4])?, &stream.zeros([2, 4, 6])?), OP, "a");
    assert_refused(op.backward(&stream, &a, &a, &b), BACKWARD, "dy");
    let (dy, mut wrong) = (zeros(&[5, 6]), zeros(&[6]));
    assert_refused(
        op.backward_into(&stream, &dy, &a, &b, LinearGradientsMut::new().dx(&mut wrong)),
        BACKWARD,
        "dx",
    );
    assert_refused(
        op.backward_into(&stream, &dy, &a, &b, LinearGradientsMut::new().dweight(&mut wrong)),
        BACKWARD,
        "dweight",
    );
    assert_refused(
        op.backward_into(&stream, &dy, &a, &b, LinearGradientsMut::new().dbias(&mut wrong)),
        BACKWARD,
        "dbias",
    );
    Ok(())
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn any_size_groups_weight_and_layout(
        (m, n, k) in (0usize..15, 1usize..150, 1usize..300),
        groups in select(GROUPS),
        weight in prop_oneof![any::<bool>().prop_map(|by_k| Weight::Plain { by_k }), Just(FP8), any_weight()],
        (is_gated, is_aligned, is_invariant) in any::<(bool, bool, bool)>(),
        placement in any_placement(),
    ) {
        let ending = if is_gated && !matches!(weight, Weight::Fp8(_)) { Ending::Gated } else { Ending::Plain };
        let size = [m * m, if is_aligned { n.next_multiple_of(8) } else { n }, k];
        let layer = Layer { size, weight, ending, groups: Some(groups), is_invariant, placement };
        on_every_device(|coverage| _ = layer.check::<bf16>(coverage));
    }

    #[test]
    fn the_gradient_for_any_size_groups_and_layout(
        (m, n, k) in (0usize..200, 0usize..20, 0usize..150),
        groups in select(GROUPS),
        (accumulates, is_aligned) in any::<(bool, bool)>(),
        placement in any_placement(),
    ) {
        let size = [m, if is_aligned { 8 * n } else { n }, k];
        let layer = Layer { groups: Some(groups), placement, ..Layer::new(size, Weight::Plain { by_k: true }) };
        on_every_device(|coverage| check_gradient::<f16, f16>(coverage, layer, accumulates));
    }
}
