//! Weights of 4 and 8 bits: their products, their rounding, and their import.

use super::layer::{Ending, Layer, Weight, int_format, sizes_for_each_tile};
use super::on_every_device;
use crate::support::{
    Array, Coverage, Families, SCALINGS, Tolerance, any_placement, assert_refused, bits,
    cover_on_each_device, random_bits, seeded, streams,
};
use proptest::prelude::*;
use proptest::sample::select;
use warpsmith::*;

pub const FAMILIES: &[&str] = &["matmul_quantized", "matmul_quantized_hopper", "matmul_quantized_skinny"];
pub const PACKING_FAMILIES: &[&str] = &["matmul_pack", "matmul_round", "matmul_reorder"];

const OP: &str = "quantized_weight";
pub const INT4: Weight = Weight::Int { bits: 4, group: Some(32), zeros: true };
const INT8: Weight = Weight::Int { bits: 8, group: Some(64), zeros: true };

pub fn any_weight() -> impl Strategy<Value = Weight> {
    let groups = select(&[None, Some(32), Some(64), Some(128), Some(256)][..]);
    let integers = (select(&[4, 8][..]), groups, any::<bool>())
        .prop_map(|(bits, group, zeros)| Weight::Int { bits, group, zeros });
    prop_oneof![3 => integers, 1 => select(&SCALINGS[..]).prop_map(Weight::OnlyFp8)]
}

/// What the tensor cores see of `weight`, as `[k, n]`.
fn unpacked<T: Float>(stream: &Stream, weight: &QuantizedWeight<T>) -> Result<Array> {
    let k = weight.shape()[1];
    let identity = Vec::from_iter((0..k * k).map(|i| T::from_f64(f64::from(i / k == i % k))));
    Ok(Array::download(
        stream,
        &Matmul::new().forward_quantized(stream, &stream.upload(&identity, [k, k])?, weight)?,
    ))
}

#[test]
fn every_kernel_matches_the_reference() {
    cover_on_each_device(&Families(FAMILIES), |coverage| {
        let sizes = sizes_for_each_tile();
        for weight in [INT4, INT8, Weight::OnlyFp8(Scaling::Blocks)] {
            Layer::new([0; 3], weight).check_each_kernel::<bf16>(coverage, &sizes);
            Layer { ending: Ending::Fused, ..Layer::new([0; 3], weight) }
                .check_each_kernel::<f16>(coverage, &sizes);
        }
    });
}

#[test]
fn a_few_rows_in_any_division_of_the_work() {
    on_every_device(|coverage| {
        let wide = 256 * coverage.stream.device().multiprocessors() as usize;
        for size in [
            [1, 40, 4200],
            [8, 40, 700],
            [20, 24, 1400],
            [2, wide / 4, 300],
            [3, wide + 8, 1400],
            [7, 24, 9000],
            // Tiles of two widths, and more strips than a wave of blocks takes.
            [1, wide / 8 + 24, 2100],
            [2, 2 * wide + 40, 130],
        ] {
            for ending in [Ending::Plain, Ending::Gated] {
                Layer { ending, ..Layer::new(size, INT4) }.check::<bf16>(coverage);
            }
        }
    });
}

#[test]
fn a_large_result_is_folded_some_rows_at_a_time() {
    on_every_device(|coverage| {
        let size = [126, 52 * coverage.stream.device().multiprocessors() as usize, 8192];
        let layer = Layer { ending: Ending::Fused, ..Layer::new(size, INT4) };
        assert!(layer.kernels::<bf16>(coverage.stream).contains(&"matmul_fold_bf16_splits"));
        layer.check::<bf16>(coverage);
    });
}

#[test]
fn every_kernel_that_packs_gives_the_nearest_code_and_gptq_may_reorder_groups() {
    fn check<T: Float>(coverage: &Coverage) {
        let (stream, [n, k], round) =
            (coverage.stream, [19, 200], |value: f32| T::from_f64(value.into()).to_f64() as f32);
        let mut weight = Array::random::<T>(&[n, k], 1);
        weight.values[..k].fill(0.0);
        weight.values[k..2 * k].iter_mut().for_each(|value| *value = value.abs());
        let on_device = stream.upload(&weight.elements::<T>(), [n, k]).unwrap();
        for (bits, group, zeros) in
            [(4, Some(32), true), (4, Some(128), false), (8, Some(64), true), (8, None, false)]
        {
            let quantized = coverage
                .run(|| QuantizedWeight::quantize(stream, &on_device, int_format(bits, group, zeros)));
            let steps = ((1 << bits) - 1) as f32;
            let nearest = |group: &[f64]| {
                let (least, greatest) =
                    group.iter().fold((0f32, 0f32), |(a, b), &x| (a.min(x as f32), b.max(x as f32)));
                let scale = round(if zeros { greatest - least } else { 2.0 * greatest.max(-least) } / steps);
                let in_steps =
                    move |value: f32| if scale > 0.0 { (value / scale).round_ties_even() } else { 0.0 };
                let zero = if zeros { in_steps(-least).min(steps) } else { (steps + 1.0) / 2.0 };
                Vec::from_iter(
                    group
                        .iter()
                        .map(|&x| round(((in_steps(x as f32) + zero).clamp(0.0, steps) - zero) * scale)),
                )
            };
            let want = Vec::from_iter(
                weight.rows().flat_map(|row| row.chunks(group.unwrap_or(k)).flat_map(nearest)),
            );
            let want = Vec::from_iter((0..n * k).map(|i| f64::from(want[i % n * k + i / n])));
            assert_eq!(unpacked(stream, &quantized).unwrap().values, want, "{bits} bits in {group:?}");
        }
        Checkpoint::new(4, true).check_gptq::<T>(coverage, GptqZeros::LessOne);
    }
    cover_on_each_device(&Families(PACKING_FAMILIES), |coverage| {
        check::<f16>(coverage);
        check::<bf16>(coverage);
    });
}

/// A layer of `[24, 160]`, in groups of 64. Its arrays have n last.
struct Checkpoint {
    bits: u32,
    codes: Vec<u8>,
    zeros: Vec<u8>,
    scales: Vec<f16>,
    g_idx: Vec<i32>,
}

impl Checkpoint {
    const N: usize = 24;
    const K: usize = 160;

    fn new(bits: u32, is_reordered: bool) -> Self {
        let codes = |rows, seed| {
            Vec::from_iter(random_bits::<u8>(&[rows, Self::N], seed).iter().map(|code| code >> (8 - bits)))
        };
        let (codes, mut zeros) = (codes(Self::K, 1), codes(3, 2));
        zeros[..2].fill(0);
        let scales = Vec::from_iter((0..3 * Self::N).map(|i| f16::from_f32((1 + i % 7) as f32 / 64.0)));
        let g_idx =
            Vec::from_iter((0..Self::K as i32).map(|k| (if is_reordered { k * 37 % 160 } else { k }) / 64));
        Self { bits, codes, zeros, scales, g_idx }
    }

    /// Words of `[rows, columns]`, with the codes that `code` gives for each one's row, column and place.
    fn words(
        &self,
        stream: &Stream,
        [rows, columns]: [usize; 2],
        code: impl Fn(usize, usize, usize) -> u8,
    ) -> Tensor<i32> {
        let (places, mask) = (0..32 / self.bits, (1 << self.bits) - 1);
        let word = |i: usize| {
            places.clone().fold(0, |word, place| {
                word | (i32::from(code(i / columns, i % columns, place as usize)) & mask)
                    << (place * self.bits)
            })
        };
        stream.upload(&Vec::from_iter((0..rows * columns).map(word)), [rows, columns]).unwrap()
    }

    fn check_gptq<T: Float>(&self, coverage: &Coverage, zeros: GptqZeros) {
        let (stream, each, less) =
            (coverage.stream, 32 / self.bits as usize, u8::from(zeros == GptqZeros::LessOne));
        let qweight = self.words(stream, [Self::K / each, Self::N], |row, n, place| {
            self.codes[(row * each + place) * Self::N + n]
        });
        let qzeros = self.words(stream, [3, Self::N / each], |group, column, place| {
            self.zeros[group * Self::N + column * each + place].wrapping_sub(less)
        });
        let scales = stream.upload(&self.scales, [3, Self::N]).unwrap();
        let tensors =
            PackedWeight { qweight: qweight.view(), qzeros: Some(qzeros.view()), scales: scales.view() };
        let format = int_format(self.bits, Some(64), true);
        self.assert_is::<T>(
            coverage,
            &QuantizedWeight::from_gptq(stream, tensors, Some(&self.g_idx), format, zeros).unwrap(),
        );
    }

    fn assert_is<T: Float>(&self, coverage: &Coverage, weight: &QuantizedWeight<T>) {
        let value = |(i, &code): (usize, &u8)| {
            let group = self.g_idx[i / Self::N] as usize * Self::N + i % Self::N;
            (f64::from(code) - f64::from(self.zeros[group])) * self.scales[group].to_f64()
        };
        let want = Array::new(&[Self::K, Self::N], self.codes.iter().enumerate().map(value).collect())
            .rounded::<T>();
        assert_eq!(unpacked(coverage.stream, weight).unwrap().values, want.values);
        let ones = coverage.stream.upload(&[T::from_f64(1.0); Self::K], [1, Self::K]).unwrap();
        let sums = coverage.run(|| Matmul::new().forward_quantized(coverage.stream, &ones, weight));
        let want = Array::new(
            &[1, Self::N],
            (0..Self::N).map(|n| want.values[n..].iter().step_by(Self::N).sum()).collect(),
        );
        Array::download(coverage.stream, &sums).assert_close(&want, Tolerance::of::<T>(100.0), "one row");
    }
}

#[test]
fn gptq_has_two_conventions_for_its_zero_points() {
    on_every_device(|coverage| {
        for (bits, zeros) in
            [(4, GptqZeros::Exact), (4, GptqZeros::LessOne), (8, GptqZeros::Exact), (8, GptqZeros::LessOne)]
        {
            Checkpoint::new(bits, bits == 8).check_gptq::<f16>(coverage, zeros);
        }
    });
}

#[test]
fn a_stored_zero_point_of_15_wraps_around_to_0() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let (qweight, qzeros) = (stream.upload(&[0x3333_3333; 8], [1, 8])?, stream.upload(&[-1], [1, 1])?);
    let scales = stream.upload(&[0.5f32; 8], [1, 8])?;
    let tensors =
        PackedWeight { qweight: qweight.view(), qzeros: Some(qzeros.view()), scales: scales.view() };
    for (zeros, want) in [(GptqZeros::LessOne, 1.5), (GptqZeros::Exact, -6.0)] {
        let weight =
            QuantizedWeight::<f16>::from_gptq(&stream, tensors, None, int_format(4, None, true), zeros)?;
        assert_eq!(unpacked(&stream, &weight)?.values, [want; 64]);
    }
    Ok(())
}

#[test]
fn awq_interleaves_its_columns() {
    on_every_device(|coverage| {
        let (stream, checkpoint) = (coverage.stream, Checkpoint::new(4, false));
        let [qweight, qzeros] = [&checkpoint.codes, &checkpoint.zeros].map(|codes| {
            let code = |row, word, place: usize| {
                codes[row * Checkpoint::N + 8 * word + [0, 2, 4, 6, 1, 3, 5, 7][place]]
            };
            checkpoint.words(stream, [codes.len() / Checkpoint::N, Checkpoint::N / 8], code)
        });
        let scales = stream.upload(&checkpoint.scales, [3, Checkpoint::N]).unwrap();
        let tensors =
            PackedWeight { qweight: qweight.view(), qzeros: Some(qzeros.view()), scales: scales.view() };
        checkpoint.assert_is::<bf16>(
            coverage,
            &QuantizedWeight::from_awq(stream, tensors, int_format(4, Some(64), true)).unwrap(),
        );
    });
}

#[test]
fn a_nan_among_fp8_weights_spoils_its_own_row() -> Result<()> {
    for stream in streams() {
        let weight =
            quantize_fp8(&stream, &stream.upload(&[1.0, f32::NAN, 2.0, 2.0], [2, 2])?, Scaling::Row)?;
        let weight = QuantizedWeight::from_fp8(&stream, &weight)?;
        let y = Matmul::new().forward_quantized(&stream, &stream.upload(&[f16::ONE; 2], [1, 2])?, &weight)?;
        Array::download(&stream, &y).assert_close(
            &Array::new(&[1, 2], vec![f64::NAN, 4.0]),
            Tolerance::of::<f16>(500.0),
            "NaN",
        );
    }
    Ok(())
}

#[test]
fn with_batch_invariance_a_row_has_the_same_bits_among_any_others() -> Result<()> {
    for stream in streams() {
        let random = |shape: [usize; 2], seed| {
            stream.upload(&Array::random::<bf16>(&shape, seed).elements::<bf16>(), shape)
        };
        let (a, weight) = (
            random([300, 1100], 1)?,
            QuantizedWeight::quantize(&stream, &random([72, 1100], 2)?, IntFormat::int4().group(64))?,
        );
        let last_rows = |rows: usize| {
            let (a, mut y) = (a.slice(0, 300 - rows..)?, stream.empty::<f32>([rows, 72])?);
            Matmul::new().batch_invariant(true).forward_quantized_into(&stream, a, &weight, &mut y)?;
            let gated = GatedMatmul::new(Activation::Silu)
                .batch_invariant(true)
                .forward_quantized(&stream, a, &weight, &weight)?;
            Ok::<_, Error>([bits(&stream, y.select(0, rows - 1)?), bits(&stream, gated.select(0, rows - 1)?)])
        };
        for rows in [9, 70, 300] {
            assert!(last_rows(rows)? == last_rows(1)?, "{rows} rows on {}", stream.device());
        }
    }
    Ok(())
}

#[test]
fn what_does_not_fit_is_refused_by_name() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let (weight, format) = (stream.zeros::<f16>([8, 128])?, IntFormat::int4().group(64));
    for group in [0, 16, 48, 96] {
        assert_refused(QuantizedWeight::quantize(&stream, &weight, format.group(group)), OP, "group");
    }
    for shape in [&[128][..], &[0, 128], &[1, 1, 8, 128]] {
        assert_refused(
            QuantizedWeight::quantize(&stream, &stream.zeros::<f16>(shape)?, format),
            OP,
            "weight",
        );
    }
    assert_refused(QuantizedWeight::quantize(&stream, &stream.zeros::<f32>([8, 128])?, format), OP, "weight");

    let (codes, scales) = (stream.zeros::<u8>([8, 128])?, stream.zeros::<f32>([8, 2])?);
    let from_codes =
        |zeros, format| QuantizedWeight::<f16>::from_codes(&stream, &codes, &scales, zeros, format);
    assert_refused(from_codes(None, format.group(32)), OP, "scales");
    assert_refused(from_codes(None, format.zero_points(true)), OP, "zeros");
    assert_refused(from_codes(Some(codes.view()), format.zero_points(true)), OP, "zeros");

    let (qweight, qzeros, format) = (stream.zeros([16, 8])?, stream.zeros([2, 1])?, format.zero_points(true));
    let tensors = PackedWeight { qweight: qweight.view(), qzeros: Some(qzeros.view()), scales: scales.t() };
    let gptq =
        |tensors, g_idx| QuantizedWeight::<f16>::from_gptq(&stream, tensors, g_idx, format, GptqZeros::Exact);
    assert_refused(gptq(PackedWeight { scales: scales.view(), ..tensors }, None), OP, "scales");
    assert_refused(gptq(PackedWeight { qzeros: Some(qzeros.t()), ..tensors }, None), OP, "qzeros");
    assert_refused(gptq(PackedWeight { qweight: qweight.select(0, 0)?, ..tensors }, None), OP, "qweight");
    for g_idx in [&[0; 127][..], &[0; 128], &[-1; 128]] {
        assert_refused(gptq(tensors, Some(g_idx)), OP, "g_idx");
    }
    assert_refused(QuantizedWeight::<f16>::from_awq(&stream, tensors, IntFormat::int8()), OP, "format");

    let quantized = gptq(tensors, None)?;
    assert_refused(Matmul::new().forward_quantized(&stream, weight.t(), &quantized), "matmul", "weight");
    let gate = QuantizedWeight::quantize(&stream, weight.slice(0, ..7)?, format)?;
    assert_refused(
        GatedMatmul::new(Activation::Silu).forward_quantized(&stream, &weight, &quantized, &gate),
        "gated_matmul",
        "gate",
    );
    Ok(())
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn any_size_format_and_layout(
        (m, n, k) in (0usize..11, 1usize..200, 1usize..600),
        weight in any_weight(),
        ending in select(&[Ending::Plain, Ending::Fused, Ending::Gated][..]),
        is_f16: bool,
        placement in any_placement(),
    ) {
        let layer = Layer { ending, placement, ..Layer::new([m * m, n, k], weight) };
        on_every_device(|coverage| _ = if is_f16 { layer.check::<f16>(coverage) } else { layer.check::<bf16>(coverage) });
    }
}
