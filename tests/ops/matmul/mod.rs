mod case;
pub mod dact;
pub mod gated;
pub mod grouped;
mod invariance;
mod layer;
pub mod quantized;
pub mod scaled;
pub mod skinny;

use crate::support::{
    Array, Coverage, Families, Placement, for_each_float, is_quick, is_unpooled, required_gpu, streams,
};
use case::{Addend, Case, LAYOUTS};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use std::collections::BTreeSet;
use warpsmith::kit::simt::Capabilities;
use warpsmith::*;

/// Hopper has better kernels than the first two, and launches all others.
pub const FAMILIES: &[&str] = &[
    "matmul",
    "matmul_double",
    "matmul_single",
    "matmul_ragged",
    "matmul_direct",
    "matmul_residual",
    "matmul_hopper",
    "matmul_tf32",
    "matmul_fold",
];

fn on_every_device(test: impl Fn(&Coverage)) {
    streams().iter().for_each(|stream| test(&Coverage::new(stream)));
}

/// Ragged sizes that reach every tile, from the least work up.
fn sizes_for_each_tile() -> Vec<[usize; 3]> {
    let sides = [24, 56, 120, 184, 248, 376, 504, 1016, 1528, 2040, 3064];
    let results = sides.iter().flat_map(|&n| sides.map(|m| (m, n)));
    let mut sizes: Vec<_> = results.flat_map(|(m, n)| [328, 1008].map(|k| [m, n, k])).collect();
    sizes.extend([
        [9, 56, 40],
        [9, 57, 71],
        [57, 75, 131],
        [121, 123, 63],
        [761, 763, 63],
        [9, 56, 6000],
        [40, 56, 6000],
        [248, 504, 2040],
    ]);
    sizes.sort_by_key(|[m, n, k]| m * n * k);
    sizes
}

/// Checks each kernel on the smallest size that this device gives it: in every layout, and with the whole epilogue.
fn check_each_kernel<T: Float>(coverage: &Coverage, tf32: bool) {
    let sizes = sizes_for_each_tile();
    let plain = LAYOUTS.map(|transposed| Case { transposed, tf32, ..Case::plain([0; 3]) });
    let mut seen = BTreeSet::new();
    let forms = plain.into_iter().chain([plain[1].fused(), plain[0].activated()]);
    // Hopper stages a result that is wider than its factors.
    let widened = (size_of::<T>() == 2).then_some((plain[1].fused(), true));
    for (form, is_wide) in forms.map(|form| (form, false)).chain(widened) {
        // Under a race checker, once for each kernel takes long enough.
        if !is_unpooled() {
            seen.clear();
        }
        for case in sizes.iter().map(|&size| Case { size, ..form }) {
            match is_wide {
                true => check_if_new::<T, T::Accumulator>(coverage, case, &mut seen),
                false => check_if_new::<T, T>(coverage, case, &mut seen),
            }
        }
    }
}

fn check_if_new<T: Float, O: Float>(coverage: &Coverage, case: Case, seen: &mut BTreeSet<&str>) {
    // The choice depends on the factors' strides.
    let case = Case { factors: Placement::Dense, ..case };
    if case.kernels::<T, O>(coverage.stream).into_iter().filter(|kernel| seen.insert(*kernel)).count() > 0 {
        case.check::<T, O>(coverage);
    }
}

#[test]
fn every_kernel_matches_the_reference() {
    for stream in streams() {
        // A large GPU that keeps to the portable kernels has no use for the tile of a small one.
        let is_portable = *stream.device() == stream.device().portable();
        let stream = if is_portable {
            stream.device().limited_to(Capabilities::PORTABLE).stream().unwrap()
        } else {
            stream
        };
        let coverage = Coverage::new(&stream);
        for_each_float!(check_each_kernel(&coverage, false));
        check_each_kernel::<f32>(&coverage, true);
        dact::check_each_kernel(&coverage);
        coverage.assert_launched_all(&Families(if is_portable { &FAMILIES[..2] } else { &FAMILIES[2..] }));
        coverage.assert_launched_all(&Families(dact::FAMILIES));
    }
}

#[test]
fn the_portable_tiles_take_more_stages_where_there_is_room() {
    on_every_device(|coverage| {
        let limits = Capabilities { shared_bytes: 163 << 10, ..Capabilities::PORTABLE };
        let stream = coverage.stream.device().limited_to(limits).stream().unwrap();
        let (coverage, mut seen) = (Coverage::new(&stream), BTreeSet::new());
        for size in sizes_for_each_tile() {
            check_if_new::<bf16, bf16>(&coverage, Case::plain(size), &mut seen);
        }
        assert!(seen.len() >= 4, "{seen:?}");
    });
}

/// Checks the least of some tall products, and of some wide ones, that the device does in two parts.
fn check_in_two_parts<T: Float>(coverage: &Coverage, form: Case) {
    let multiprocessors = coverage.stream.device().multiprocessors() as usize;
    let lengths = [1, 2, 3, 4].map(|half_waves| half_waves * multiprocessors * 64 + 40);
    let tall = [128, 192, 256].map(|n| [128, 256, 512, 1024, 2048].map(|k| lengths.map(|m| [m, n, k])));
    for is_wide in [false, true] {
        let sizes = tall.as_flattened().as_flattened().iter();
        let cases =
            sizes.map(|&[m, n, k]| Case { size: if is_wide { [n, m, k] } else { [m, n, k] }, ..form });
        let is_cut = |case: &Case| {
            case.kernels::<T, T>(coverage.stream).iter().filter(|kernel| !kernel.contains("fold")).count() > 1
        };
        let least = cases.filter(is_cut).min_by_key(|case| case.size.iter().product::<usize>());
        least.expect("some product is cut").check::<T, T>(coverage);
    }
}

#[test]
fn the_last_wave_as_a_product_of_its_own() {
    on_every_device(|coverage| {
        let plain = Case::plain([0; 3]);
        check_in_two_parts::<f32>(coverage, Case { transposed: [true; 2], ..plain.fused() });
        // The executor has too few multiprocessors for Hopper's tiles to gain.
        let device = coverage.stream.device();
        if device.is_gpu() || *device == device.portable() {
            check_in_two_parts::<bf16>(coverage, Case { bias: true, ..plain });
        }
    });
}

/// Blocks take several tiles each, clusters hang over the last row, and the last band is short.
#[test]
fn many_tiles() {
    on_every_device(|coverage| {
        let sizes: &[_] = match coverage.stream.device().is_gpu() {
            true => &[[2170, 3064, 1000], [2400, 3064, 72], [4470, 2040, 1000], [60, 30_000, 520]],
            false => &[[890, 248, 520], [2400, 120, 200], [630, 760, 72], [60, 1504, 520]],
        };
        for &size in sizes {
            Case::plain(size).check::<bf16, bf16>(coverage);
        }
        Case::plain(sizes[2]).activated().check::<f16, f16>(coverage);
        for size in [sizes[0], sizes[2]] {
            Case { addend: Addend::Output, ..Case::plain(size) }.check::<bf16, bf16>(coverage);
        }
        Case { transposed: [true; 2], ..Case::plain(sizes[1]).fused() }.check::<f16, f32>(coverage);
    });
}

#[test]
fn sizes_around_every_edge() {
    fn check<T: Float>(coverage: &Coverage) {
        let sizes =
            [[1, 1, 1], [1, 70, 3], [70, 1, 65], [16, 64, 64], [17, 65, 63], [65, 129, 17], [128, 128, 128]];
        let empty = [[0, 5, 8], [5, 0, 8], [5, 8, 0]];
        for (size, transposed) in sizes.into_iter().chain(empty).zip(LAYOUTS.into_iter().cycle()) {
            let case = Case {
                transposed,
                factors: Placement::Dense,
                results: Placement::Dense,
                ..Case::plain(size)
            };
            case.check::<T, T>(coverage);
            Case { factors: Placement::Padded, ..case.fused() }.check::<T, T>(coverage);
        }
    }
    on_every_device(|coverage| for_each_float!(check(coverage)));
}

/// The rows of these factors start anywhere, and the sizes end anywhere in a tile.
#[test]
fn seeded_odd_sizes() {
    on_every_device(|coverage| {
        let mut random = SmallRng::seed_from_u64(1);
        for transposed in LAYOUTS.into_iter().cycle().take(if is_quick(coverage.stream) { 200 } else { 12 }) {
            let size = [(); 3].map(|()| random.random_range(0.0..5.7f64).exp() as usize);
            let case = Case {
                transposed,
                factors: Placement::Dense,
                results: Placement::Dense,
                ..Case::plain(size)
            };
            case.check::<f32, f32>(coverage);
            case.check::<f64, f64>(coverage);
            case.check::<bf16, bf16>(coverage);
        }
    });
}

#[test]
fn any_view_gives_the_result_of_its_dense_copy() {
    fn check<T: Float>(coverage: &Coverage) {
        for (placement, transposed) in Placement::ALL.into_iter().zip(LAYOUTS.into_iter().cycle()) {
            let case = Case { batches: [&[2], &[2]], transposed, ..Case::plain([24, 40, 24]) };
            Case { factors: placement, ..case }.check::<T, T>(coverage);
            Case { results: placement, ..case.fused() }.check::<T, T>(coverage);
            Case { results: placement, batches: [&[], &[]], addend: Addend::Row, ..case }
                .check::<T, T>(coverage);
            Case { results: placement, ..case.activated() }.check::<T, T>(coverage);
            Case { results: placement, ..case }.check::<T, T>(coverage);
        }
    }
    on_every_device(|coverage| for_each_float!(check(coverage)));
}

#[test]
fn batch_axes_broadcast() {
    let batches: [[&[usize]; 2]; 7] = [
        [&[3], &[1]],
        [&[1], &[3]],
        [&[2, 1], &[1, 3]],
        [&[2, 3], &[2, 1]],
        [&[2, 1, 2], &[1, 2, 1]],
        [&[2, 1, 1, 1, 1, 2], &[2, 1, 1, 1, 1, 2]],
        [&[0], &[1]],
    ];
    on_every_device(|coverage| {
        for (batches, transposed) in batches.into_iter().zip(LAYOUTS.into_iter().cycle()) {
            let case = Case { batches, transposed, ..Case::plain([10, 16, 9]) };
            case.check::<f16, f16>(coverage);
            Case { factors: Placement::Dense, ..case.fused() }.check::<f32, f32>(coverage);
            Case { addend: Addend::Output, results: Placement::Transposed, ..case }
                .check::<bf16, f32>(coverage);
        }
    });
}

#[test]
fn each_part_of_the_epilogue_works_alone() {
    fn check<T: Float, O: Float>(coverage: &Coverage) {
        for plain in [[12, 72, 16], [12, 71, 16]].map(Case::plain) {
            let addends = [Addend::None, Addend::Whole, Addend::Row, Addend::Output]
                .map(|addend| Case { addend, ..plain });
            let activations = [Activation::Relu, Activation::Gelu, Activation::GeluTanh, Activation::Silu];
            let activated =
                activations.map(|activation| Case { activation: Some(activation), alpha: 1.0, ..plain });
            let others = [Case { bias: true, ..plain }, Case { saves: true, ..plain }];
            addends.iter().chain(&activated).chain(&others).for_each(|case| case.check::<T, O>(coverage));
        }
    }
    on_every_device(|coverage| {
        check::<bf16, bf16>(coverage);
        check::<f16, f32>(coverage);
        check::<f32, f32>(coverage);
        check::<f64, f64>(coverage);
    });
}

#[test]
fn a_split_product_has_the_whole_epilogue_and_the_same_bits_each_run() {
    on_every_device(|coverage| {
        let stream = coverage.stream;
        for n in [24, 23] {
            let case = Case { transposed: [false, true], ..Case::plain([5, n, 9000]).fused() };
            assert_eq!(case.kernels::<bf16, bf16>(stream).last(), Some(&"matmul_fold_bf16_splits"));
            case.check::<bf16, f32>(coverage);
            Case { batches: [&[2], &[2]], addend: Addend::Output, ..case }.check::<f16, f16>(coverage);
        }
        let x = stream.upload(&Array::random::<f32>(&[8, 3000], 1).elements::<f32>(), [8, 3000]).unwrap();
        let run = || stream.download(&matmul(stream, &x, x.t()).unwrap()).unwrap();
        assert_eq!(run(), run());
    });
}

#[test]
fn f32_is_cut_to_tf32_only_on_request() {
    for stream in streams() {
        let value = 1.0 + 2f32.powi(-12);
        let a = stream.upload(&[value; 16], [4, 4]).unwrap();
        let identity: Vec<_> = (0..16).map(|i| f32::from(i % 5 == 0)).collect();
        let identity = stream.upload(&identity, [4, 4]).unwrap();
        let product =
            |matmul: Matmul| stream.download(&matmul.forward(&stream, &a, &identity).unwrap()).unwrap();
        assert_eq!(product(Matmul::new()), [value; 16]);
        let has_tf32 = stream.device().kernels().any(|kernel| kernel.starts_with("matmul_tf32"));
        assert_eq!(product(Matmul::new().tf32(true)), [if has_tf32 { 1.0 } else { value }; 16]);
    }
}

#[test]
fn beta_zero_does_not_read_c_and_relu_keeps_nan() {
    fn check<T: Float>(stream: &Stream) {
        let filled = |value| stream.upload(&[T::from_f64(value); 64], [8, 8]).unwrap();
        let (ones, mut nans) = (filled(1.0), filled(f64::NAN));
        let values =
            |matmul: Matmul| Array::download(stream, &matmul.forward(stream, &ones, &ones).unwrap()).values;
        assert_eq!(values(Matmul::new().add(0.0, &nans)), [8.0; 64]);
        assert!(
            values(Matmul::new().add(1.0, &nans).activation(Activation::Relu)).iter().all(|x| x.is_nan())
        );
        Matmul::new().accumulate(0.0).forward_into(stream, &ones, &ones, &mut nans).unwrap();
        assert_eq!(Array::download(stream, &nans).values, [8.0; 64]);
    }
    streams().iter().for_each(|stream| for_each_float!(check(stream)));
}

#[test]
fn an_f32_bias_is_not_rounded_before_it_is_added() {
    for stream in streams() {
        let ones = stream.upload(&[bf16::ONE; 8 * 136], [136, 8]).unwrap();
        let steps = || (0..136u8).map(|i| f32::from(i) / 4096.0);
        let bias = stream.upload(&steps().map(|step| step - 8.0).collect::<Vec<_>>(), [136]).unwrap();
        let out = Matmul::new().bias(&bias).forward(&stream, &ones, ones.t()).unwrap();
        let row: Vec<_> = steps().map(bf16::from_f32).collect();
        assert_eq!(stream.download(&out).unwrap(), row.repeat(136));
    }
}

#[test]
fn sums_are_not_kept_in_16_bits() {
    for stream in streams() {
        let ones = stream.upload(&[bf16::ONE; 4096], [1, 4096]).unwrap();
        let (out, saved) = Matmul::new()
            .alpha(-1.0)
            .activation(Activation::Relu)
            .forward_saving(&stream, &ones, ones.t())
            .unwrap();
        assert_eq!([out, saved].map(|sum| stream.download(&sum).unwrap()[0].to_f32()), [0.0, -4096.0]);
    }
}

/// These are too large for the executor.
#[test]
#[ignore = "needs a GPU"]
fn batches_past_65535_and_offsets_past_32_bits() {
    for stream in &[required_gpu(), required_gpu().portable()].map(|gpu| gpu.stream().unwrap()) {
        let many = Case { batches: [&[70_000], &[70_000]], ..Case::plain([2, 8, 3]) };
        many.check::<f16, f16>(&Coverage::new(stream));

        let (rows, width) = ((1 << 26) + 3, 64);
        let mut a = stream.zeros::<f16>([rows, width]).unwrap();
        let last = Array::random::<f16>(&[width], 1).elements::<f16>();
        stream.upload_into(&last, a.view_mut().select(0, rows - 1).unwrap()).unwrap();
        let identity: Vec<_> =
            (0..width * width).map(|i| f16::from(u8::from(i % (width + 1) == 0))).collect();
        let identity = stream.upload(&identity, [width, width]).unwrap();
        let zeros = stream.zeros::<f16>([width]).unwrap();
        for matmul in [Matmul::new(), Matmul::new().bias(&zeros)] {
            let mut out = stream.zeros::<f16>([rows, width]).unwrap();
            matmul.forward_into(stream, &a, &identity, &mut out).unwrap();
            assert_eq!(stream.download(out.select(0, rows - 1).unwrap()).unwrap(), last);
        }
    }
}

#[test]
fn a_factor_may_repeat_its_rows_or_columns() {
    for stream in streams() {
        let ramp = stream.upload(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0].map(f16::from_f32), [8]).unwrap();
        let rows = ramp.broadcast([8, 8]).unwrap();
        let product = |a, b| Array::download::<f16>(&stream, &matmul::<f16>(&stream, a, b).unwrap()).values;
        assert_eq!(product(rows, rows.t()), [204.0; 64]);
        let outer: Vec<_> = (1..=8).flat_map(|i| (1..=8).map(move |j| f64::from(8 * i * j))).collect();
        assert_eq!(product(rows.t(), rows), outer);
    }
}

#[test]
fn aligned_factors_and_any_output_need_no_scratch() {
    for stream in streams() {
        let plan = stream.plan(|| {
            let (x, w) = (stream.zeros::<bf16>([8, 1024, 768])?, stream.zeros::<bf16>([50257, 768])?);
            matmul(&stream, &x, w.t())?;
            let qkv = stream.zeros::<bf16>([8, 1024, 3, 12, 64])?;
            let heads = |part| qkv.select(2, part)?.transpose(1, 2);
            matmul(&stream, heads(0)?, heads(1)?.t())
        });
        assert_eq!(plan.unwrap().scratch_bytes(), 0);
    }
}

#[test]
fn bad_calls_are_refused() {
    let stream = Device::cpu().stream().unwrap();
    let zeros = |shape: &[usize]| stream.zeros::<f32>(shape).unwrap();
    let (a, b, halves) = (zeros(&[2, 3]), zeros(&[3, 4]), stream.zeros::<f16>([4]).unwrap());
    let with = |matmul: Matmul| matmul.forward(&stream, &a, &b).map(drop);
    let refusals = [
        (matmul(&stream, &zeros(&[3]), &b).map(drop), "at least two axes"),
        (matmul(&stream, &a, &a).map(drop), "3 rows"),
        (matmul(&stream, &zeros(&[2, 2, 3]), &zeros(&[3, 3, 4])).map(drop), "broadcast with [2]"),
        (matmul_into(&stream, &a, &b, &mut zeros(&[4, 2])), "shape [2, 4]"),
        (matmul_into(&stream, &a, &b, &mut stream.zeros::<f64>([2, 4]).unwrap()), "f64"),
        (with(Matmul::new().add(0.0, &a)), "broadcasts to [2, 4]"),
        (with(Matmul::new().bias(&zeros(&[2]))), "shape [4]"),
        (with(Matmul::new().bias(&halves)), "f16"),
        (with(Matmul::new().activation_backward(Activation::Relu, &a)), "shape [2, 4]"),
        (with(Matmul::new().activation_backward(Activation::Relu, &halves)), "f16"),
        (with(Matmul::new().accumulate(1.0)), "forward_into"),
    ];
    for (result, reason) in refusals {
        let message = result.unwrap_err().to_string();
        assert!(message.contains("matmul") && message.contains(reason), "{message}");
    }
}
