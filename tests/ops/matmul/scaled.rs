//! Products of FP8 factors.

use super::layer::{Ending, Layer, Weight, sizes_for_each_tile};
use super::on_every_device;
use crate::support::{
    Array, Coverage, Families, PlacedFp8, Placement, SCALINGS, any_placement, assert_refused, bits,
    cover_on_each_device, required_gpu, seeded, streams,
};
use Scaling::{Blocks, Row, RowBlocks};
use proptest::prelude::*;
use proptest::sample::select;
use warpsmith::*;

pub const FAMILIES: &[&str] = &["matmul_fp8", "matmul_fp8_direct", "matmul_fp8_hopper", "matmul_fp8_skinny"];

#[test]
fn every_kernel_matches_the_reference() {
    cover_on_each_device(&Families(FAMILIES), |coverage| {
        let (sizes, [by_blocks, by_rows]) = (
            sizes_for_each_tile(),
            [[RowBlocks, Blocks], [Row, Row]].map(|scalings| Layer::new([0; 3], Weight::Fp8(scalings))),
        );
        by_blocks.check_each_kernel::<bf16>(coverage, &sizes);
        by_rows.check_each_kernel::<f16>(coverage, &sizes);
        Layer { ending: Ending::Fused, ..by_blocks }.check_each_kernel::<f16>(coverage, &sizes);
        Layer { ending: Ending::Fused, ..by_rows }.check_each_kernel::<bf16>(coverage, &sizes);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_last_wave_that_is_cut_off_keeps_its_scales() {
    // The executor has too few multiprocessors for a cut to gain.
    let stream = &required_gpu().stream().unwrap();
    let is_cut = |layer: &Layer| {
        layer.kernels::<bf16>(stream).iter().filter(|name| name.starts_with("matmul_fp8")).count() > 1
    };
    let layers = (4..16).flat_map(|m| {
        (7..24).map(move |n| Layer::new([m * 264, n * 200, 4096], Weight::Fp8([RowBlocks, Blocks])))
    });
    let cut = Vec::from_iter(layers.filter(is_cut).take(5));
    assert!(!cut.is_empty() || !stream.device().multiplies_fp8(), "no size is cut");
    cut.iter().step_by(4).for_each(|layer| _ = layer.check::<bf16>(&Coverage::new(stream)));
}

#[test]
fn each_factor_may_have_any_scaling() {
    on_every_device(|coverage| {
        for (of_a, of_b) in SCALINGS.into_iter().flat_map(|of_a| SCALINGS.map(|of_b| (of_a, of_b))) {
            for size in [[131, 136, 272], [5, 140, 1024]] {
                Layer::new(size, Weight::Fp8([of_a, of_b])).check::<bf16>(coverage);
            }
        }
    });
}

#[test]
fn a_block_of_zeros_adds_nothing() -> Result<()> {
    for stream in streams() {
        let a = stream.upload([[0.0f32; 128], [1.0; 128]].as_flattened(), [1, 256])?;
        let (a, ones) = (
            quantize_fp8(&stream, &a, RowBlocks)?,
            quantize_fp8(&stream, &stream.upload(&[1.0f32; 256], [1, 256])?, Blocks)?,
        );
        assert_eq!(
            stream.download(&Matmul::new().forward_fp8::<bf16>(&stream, &a, &ones)?)?,
            [bf16::from_f32(128.0)]
        );
    }
    Ok(())
}

#[test]
fn small_terms_count_beside_a_large_sum() -> Result<()> {
    for stream in streams() {
        let row =
            Vec::from_iter([256.0].into_iter().chain([0.0; 127]).chain([1.0; 8064]).map(F8E4M3::from_f32));
        let scales = stream.upload(&[1.0], [1, 1])?;
        for m in [1, 130] {
            let values = stream.upload(&row.repeat(m), [m, 8192])?;
            let factor = Fp8View { values: values.view(), scales: scales.view(), scaling: Scaling::Tensor };
            let y = Matmul::new().batch_invariant(m > 1).forward_fp8::<f32>(&stream, factor, factor)?;
            assert_eq!(stream.download(&y)?, vec![73600.0; m * m]);
        }
    }
    Ok(())
}

#[test]
fn leading_axes_accumulation_and_a_derivative() -> Result<()> {
    for stream in streams() {
        let a = PlacedFp8::random(&stream, &[6, 144], RowBlocks, Placement::Dense, 1);
        let weight = PlacedFp8::random(&stream, &[24, 144], Blocks, Placement::Dense, 2);
        let want =
            Array::download(&stream, &Matmul::new().forward_fp8::<f32>(&stream, a.view(), weight.view())?);
        let Fp8View { values, scales, scaling } = a.view();
        let [values_shape, scales_shape] = [144, 2].map(|last| [2, 3, last]);
        let a =
            Fp8View { values: values.reshape(values_shape)?, scales: scales.reshape(scales_shape)?, scaling };
        let x = Array::random::<f32>(&[2, 3, 24], 3);
        let (on_device, mut y) =
            (stream.upload(&x.elements::<f32>(), &x.shape)?, stream.upload(&[1.0f32; 144], [3, 2, 24])?);
        let op = Matmul::new().accumulate(1.0).activation_backward(Activation::Relu, &on_device);
        op.forward_fp8_into(&stream, a, weight.view(), y.view_mut().transpose(0, 1)?)?;
        let want = Array::new(&x.shape, want.values).zip(&x, |sum, x| if x > 0.0 { sum + 1.0 } else { 0.0 });
        assert_eq!(Array::download(&stream, y.transpose(0, 1)?).values, want.rounded::<f32>().values);
    }
    Ok(())
}

#[test]
fn with_batch_invariance_a_row_has_the_same_bits_among_any_others() -> Result<()> {
    for stream in streams() {
        let a = PlacedFp8::random(&stream, &[300, 1152], RowBlocks, Placement::Dense, 1);
        let weight = PlacedFp8::random(&stream, &[264, 1152], Blocks, Placement::Dense, 2);
        let last_row = |rows: usize| {
            let Fp8View { values, scales, scaling } = a.view();
            let a = Fp8View {
                values: values.slice(0, 300 - rows..)?,
                scales: scales.slice(0, 300 - rows..)?,
                scaling,
            };
            let y = Matmul::new().batch_invariant(true).forward_fp8::<f32>(&stream, a, weight.view())?;
            Ok::<_, Error>(bits(&stream, y.select(0, rows - 1)?))
        };
        for rows in [9, 70, 300] {
            assert!(last_row(rows)? == last_row(1)?, "{rows} rows on {}", stream.device());
        }
    }
    Ok(())
}

#[test]
fn bad_arguments_are_refused() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let blank = |shape: &[usize], scaling| stream.allocate_fp8("test", shape, scaling).unwrap();
    let refuse = |a: &Fp8Tensor, weight: &Fp8Tensor, operand| {
        assert_refused(Matmul::new().forward_fp8::<bf16>(&stream, a, weight), "matmul", operand);
    };
    let (a, weight) = (blank(&[3, 200], Row), blank(&[130, 200], Blocks));
    refuse(&blank(&[200], Row), &weight, "a");
    refuse(&blank(&[2, 3, 200], Blocks), &weight, "a");
    refuse(&a, &blank(&[200, 130], Blocks), "weight");
    refuse(&a, &blank(&[1, 130, 200], Blocks), "weight");
    refuse(&Fp8Tensor { scaling: RowBlocks, ..blank(&[3, 200], Row) }, &weight, "a_scales");
    refuse(&a, &Fp8Tensor { scales: stream.zeros([1, 2])?, ..blank(&[130, 200], Blocks) }, "weight_scales");
    assert_refused(Matmul::new().forward_fp8::<f64>(&stream, &a, &weight), "matmul", "y");
    assert_refused(
        Matmul::new().bias(&stream.zeros::<f16>([130])?).forward_fp8::<bf16>(&stream, &a, &weight),
        "matmul",
        "bias",
    );
    Ok(())
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn any_size_in_any_layout(
        (m, n, k) in (0usize..13, 0usize..200, 0usize..300),
        scalings in [select(&SCALINGS[..]), select(&SCALINGS[..])],
        ending in select(&[Ending::Plain, Ending::Fused][..]),
        placement in any_placement(),
    ) {
        let layer = Layer { ending, placement, ..Layer::new([m * m, n, k], Weight::Fp8(scalings)) };
        on_every_device(|coverage: &Coverage| _ = layer.check::<f16>(coverage));
    }
}
