use crate::support::{
    Array, Coverage, Families, Placed, Placement, Tolerance, any_placement, for_each_float, huge, seeded,
    streams,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use warpsmith::*;

pub const FAMILIES: &[&str] = &["reduce_rows", "reduce_short_rows", "reduce_columns"];

const NAN: f64 = f64::NAN;
const EXACT: Tolerance = Tolerance { relative: 0.0, absolute: 0.0 };

fn reference(x: &Array, axis: Option<usize>, reduce: impl Fn(&[f64]) -> f64) -> Array {
    let Some(axis) = axis else { return Array::new(&[], vec![reduce(&x.values)]) };
    let results = x.lines(axis).map(|line| reduce(&line.iter().map(|&i| x.values[i]).collect::<Vec<_>>()));
    Array::new(&[&x.shape[..axis], &x.shape[axis + 1..]].concat(), results.collect())
}

/// The first NaN, or else the first of the values that nothing `beats`.
fn winner(line: &[f64], beats: fn(&f64, &f64) -> bool) -> usize {
    let best = (0..line.len()).fold(0, |best, i| if beats(&line[i], &line[best]) { i } else { best });
    line.iter().position(|value| value.is_nan()).unwrap_or(best)
}

fn pairwise_sum(line: &[f64]) -> f64 {
    let (left, right) = line.split_at(line.len() / 2);
    if left.is_empty() { right.iter().sum() } else { pairwise_sum(left) + pairwise_sum(right) }
}

/// Checks each reduction of `x`, which holds `values`, and returns the sums.
fn check_view<T: Float>(
    coverage: &Coverage,
    (values, x): (&Array, View<T>),
    axis: Option<usize>,
    placement: Placement,
) -> Array {
    let stream = coverage.stream;
    let context = |op: &str| format!("{op} over {axis:?} of {x:?} into {placement:?}");
    let sums = reference(values, axis, pairwise_sum);
    let count = axis.map_or(values.values.len(), |axis| values.shape[axis]) as f64;
    let run = |op: &dyn Fn(ViewMut<T>) -> Result<()>| {
        let mut y = Placed::<T>::output(stream, &sums.shape, placement);
        coverage.run(|| op(y.view_mut()));
        y.read(stream)
    };

    let got_sums = run(&|y| sum_into(stream, x, axis, y));
    got_sums.assert_close(&sums, Tolerance::of::<T>(count.sqrt()), &context("sum"));
    let (means, tolerance) = (sums.map(|sum| sum / count), Tolerance::of::<T>(1.0 / count.sqrt()));
    run(&|y| mean_into(stream, x, axis, y)).assert_close(&means, tolerance, &context("mean"));
    let maxima = reference(values, axis, |line| line[winner(line, f64::gt)]);
    run(&|y| max_into(stream, x, axis, y)).assert_close(&maxima, EXACT, &context("max"));
    let minima = reference(values, axis, |line| line[winner(line, f64::lt)]);
    run(&|y| min_into(stream, x, axis, y)).assert_close(&minima, EXACT, &context("min"));
    let indices: Tensor<u32> = coverage.run(|| argmax(stream, x, axis));
    let indices = stream.download(&indices).unwrap().into_iter().map(f64::from).collect();
    let firsts = reference(values, axis, |line| winner(line, f64::gt) as f64);
    Array::new(&sums.shape, indices).assert_close(&firsts, EXACT, &context("argmax"));
    got_sums
}

fn check_values<T: Float>(
    coverage: &Coverage,
    x: &Array,
    axis: Option<usize>,
    placement: Placement,
) -> Array {
    check_view(coverage, (x, Placed::<T>::new(coverage.stream, x, placement).view()), axis, placement)
}

fn check<T: Float>(coverage: &Coverage, shape: &[usize], axis: Option<usize>) {
    check_values::<T>(coverage, &Array::random::<T>(shape, 1), axis, Placement::Dense);
}

fn check_norm<T: Float>(coverage: &Coverage) {
    let (stream, x) = (coverage.stream, Array::random::<T>(&[1003], 1));
    let placed = Placed::<T>::new(stream, &x, Placement::Dense);
    let norm = coverage.run(|| GlobalNorm::from_iter([placed.view()]).forward(stream));
    let want = reference(&x.map(|x| x * x), None, pairwise_sum).map(f64::sqrt);
    Array::download(stream, &norm).assert_close(&want, Tolerance::of::<T::Accumulator>(0.0), "global norm");
}

/// Just enough rows that short ones go to a thread each. The last block has few.
fn many_rows(stream: &Stream) -> usize {
    256 * stream.device().multiprocessors() as usize + 3
}

#[test]
fn every_kernel_matches_the_reference() {
    for stream in streams() {
        let coverage = Coverage::new(&stream);
        // Teams of a thread, part of a warp, some warps and a block; aligned rows and ragged ones.
        for width in [1, 3, 8, 17, 128, 1001, 4096] {
            for_each_float!(check(&coverage, &[9, width], Some(1)));
        }
        for shape in [[1, 1, 8], [2, 3, 264], [3, 70, 8], [1, 300, 3], [2, 40, 33], [5, 17, 24]] {
            for_each_float!(check(&coverage, &shape, Some(1)));
        }
        for width in [11, 16] {
            for_each_float!(check(&coverage, &[many_rows(&stream), width], Some(1)));
        }
        for_each_float!(check(&coverage, &[], None));
        for_each_float!(check_norm(&coverage));
        coverage.assert_launched_all(&Families(FAMILIES));
    }
}

#[test]
fn short_rows_of_any_length_and_several_for_each_thread() {
    for stream in streams() {
        let (coverage, rows) = (Coverage::new(&stream), many_rows(&stream));
        for shape in [[3 * rows, 1], [2 * rows, 7], [3 * rows, 8], [rows, 24], [rows, 67]] {
            check::<bf16>(&coverage, &shape, Some(1));
        }
        // The longest, and the next.
        for width in [127, 128, 129] {
            check::<f64>(&coverage, &[rows, width], Some(1));
        }
    }
}

#[test]
fn a_tall_matrix_of_unaligned_rows() {
    for stream in streams() {
        let (coverage, rows) = (Coverage::new(&stream), stream.device().multiprocessors() as usize * 12_000);
        check::<bf16>(&coverage, &[rows, 11], Some(0));
        let x = Array::random::<f32>(&[rows + 3, 11], 2);
        let [dense, padded] = [Placement::Dense, Placement::Padded]
            .map(|placement| check_values::<f32>(&coverage, &x, Some(0), placement));
        padded.assert_close(&dense, EXACT, "a view and its dense copy");
    }
}

#[test]
fn long_axes_take_a_second_launch() {
    for stream in streams() {
        let coverage = Coverage::new(&stream);
        let cases = [
            ([1, 16384, 1], 1),
            ([1, 16388, 1], 2),
            ([3, 20001, 1], 2),
            ([1, 512, 32], 1),
            ([2, 513, 32], 2),
            ([2, 4099, 3], 2),
        ];
        for (shape, launches) in cases {
            let x = stream.zeros::<f32>(shape).unwrap();
            assert_eq!(stream.plan(|| sum(&stream, &x, 1)).unwrap().kernels().count(), launches, "{shape:?}");
            check::<f32>(&coverage, &shape, Some(1));
        }
        check::<bf16>(&coverage, &[3, 11111], None);
        check::<f16>(&coverage, &[1100, 28], Some(0));
        check::<bf16>(&coverage, &[2, 4100, 11], Some(1));
        check::<f64>(&coverage, &[2, 1100, 8], Some(1));
    }
}

#[test]
fn threads_of_a_large_problem_make_several_trips() {
    for stream in streams() {
        let coverage = Coverage::new(&stream);
        check::<f64>(&coverage, &[67, 4099], Some(1));
        check::<f64>(&coverage, &[1030, 258], Some(0));
    }
}

#[test]
fn a_view_gives_the_bits_of_its_dense_copy() {
    fn check_placements<T: Float>(coverage: &Coverage, shape: &[usize], axis: Option<usize>) {
        let x = Array::random::<T>(shape, 2);
        let [dense, others @ ..] =
            Placement::ALL.map(|placement| check_values::<T>(coverage, &x, axis, placement));
        others.iter().for_each(|sums| sums.assert_close(&dense, EXACT, &format!("{shape:?} {axis:?}")));
    }
    for stream in streams() {
        for axis in [None, Some(0), Some(1), Some(2)] {
            check_placements::<f32>(&Coverage::new(&stream), &[3, 5, 37], axis);
            check_placements::<bf16>(&Coverage::new(&stream), &[2, 3, 40], axis);
        }
        for width in [6, 12] {
            check_placements::<f32>(&Coverage::new(&stream), &[many_rows(&stream), width], Some(1));
        }
    }
}

#[test]
fn nan_wins_and_argmax_takes_the_first_of_ties() {
    let low = f64::NEG_INFINITY;
    for stream in streams() {
        let coverage = Coverage::new(&stream);
        let x = stream.upload(&[3.0, f32::NAN, 1.0, 5.0], [4]).unwrap();
        assert!(stream.download(&max(&stream, &x, None).unwrap()).unwrap()[0].is_nan());
        assert_eq!(stream.download::<i32>(&argmax(&stream, &x, None).unwrap()).unwrap(), [1]);

        // Each line has two marks: in one pack, in different threads, and in different parts.
        for (len, first, second) in [(7, 2, 3), (12, 5, 11), (900, 301, 899), (17001, 9000, 16900)] {
            let lines = [(0.0, NAN), (-1.0, 2.0), (low, low), (low, -3.0), (-0.0, 0.0)];
            let line =
                |(rest, mark)| (0..len).map(move |i| if i == first || i == second { mark } else { rest });
            let rows = Array::new(&[lines.len(), len], lines.into_iter().flat_map(line).collect());
            check_values::<f32>(&coverage, &rows, Some(1), Placement::Dense);
            if len < 20 {
                let many = Array::new(&[many_rows(&stream) * 5, len], rows.values.repeat(many_rows(&stream)));
                check_values::<f32>(&coverage, &many, Some(1), Placement::Dense);
            }
            let columns = rows.lines(0).flatten().map(|i| rows.values[i]).collect();
            check_values::<f64>(
                &coverage,
                &Array::new(&[len, lines.len()], columns),
                Some(0),
                Placement::Dense,
            );
        }
    }
}

#[test]
fn argmax_writes_any_id_type_into_a_view() {
    fn check_id<I: Id + From<u8>>(stream: &Stream) {
        let values: Vec<_> = (0..24).map(|i| f16::from_f32(f32::from(i / 8 == i % 8 % 3))).collect();
        let x = stream.upload(&values, [3, 8]).unwrap();
        let want = [0, 1, 2, 0, 1, 2, 0, 1].map(I::from);
        assert_eq!(stream.download::<I>(&argmax(stream, &x, 0).unwrap()).unwrap(), want);
        let mut y = stream.upload(&[I::from(9); 16], [8, 2]).unwrap();
        argmax_into(stream, &x, 0, y.view_mut().select(1, 1).unwrap()).unwrap();
        assert_eq!(stream.download(&y).unwrap(), want.map(|index| [I::from(9), index]).concat());
    }
    for stream in streams() {
        check_id::<u32>(&stream);
        check_id::<i32>(&stream);
        check_id::<i64>(&stream);
    }
}

#[test]
fn sixteen_bit_sums_are_taken_in_f32() {
    for stream in streams() {
        let x = stream.upload(&vec![f16::from_f32(300.0); 1001 * 8], [1001, 8]).unwrap();
        let mut y = stream.zeros::<f32>([8]).unwrap();
        sum_into(&stream, &x, 0, &mut y).unwrap();
        assert_eq!(stream.download(&y).unwrap(), [300_300.0; 8]);
        assert_eq!(stream.download(&mean(&stream, &x, None).unwrap()).unwrap(), [f16::from_f32(300.0)]);
    }
}

#[test]
fn a_bias_gradient_accumulates_into_f32() {
    for stream in streams() {
        let dy = stream.upload(&vec![bf16::ONE; 1025 * 8], [1025, 8]).unwrap();
        for placement in Placement::ALL {
            let mut dbias = Placed::holding(&stream, &[8], &[0.5f32; 8], placement);
            sum_into(&stream, &dy, 0, Accumulate(dbias.view_mut())).unwrap();
            mean_into(&stream, &dy, 0, Accumulate(dbias.view_mut())).unwrap();
            assert_eq!(dbias.elements(&stream), [1026.5; 8]);
        }
    }
}

#[test]
fn reductions_of_nothing() {
    for stream in streams() {
        let x = stream.zeros::<bf16>([3, 0, 8]).unwrap();
        for (axis, results) in [(None, 1), (Some(1), 24), (Some(0), 0), (Some(2), 0)] {
            assert_eq!(Array::download(&stream, &sum(&stream, &x, axis).unwrap()).values, vec![0.0; results]);
            let means = Array::download(&stream, &mean(&stream, &x, axis).unwrap()).values;
            assert!(means.len() == results && means.iter().all(|mean| mean.is_nan()));
            assert_eq!(max(&stream, &x, axis).is_ok(), results == 0);
            assert_eq!(min(&stream, &x, axis).is_ok(), results == 0);
            assert_eq!(argmax::<_, u32>(&stream, &x, axis).is_ok(), results == 0);
        }
    }
}

#[test]
fn a_refused_call_writes_nothing() {
    for stream in streams() {
        let x = stream.zeros::<f32>([2, 3]).unwrap();
        let mut y = stream.upload(&[7.0f32; 2], [2]).unwrap();
        let refusal = |result: Result<()>| result.unwrap_err().to_string();
        assert_eq!(
            refusal(sum_into(&stream, &x, 2, &mut y)),
            "sum: axis: expected an axis of shape [2, 3], found 2"
        );
        assert_eq!(refusal(min_into(&stream, &x, 0, &mut y)), "min: y: expected shape [3], found shape [2]");
        let doubles = stream.zeros::<f64>([2, 3]).unwrap();
        assert_eq!(refusal(mean_into(&stream, &doubles, 1, &mut y)), "mean: y: expected f64, found f32");
        assert_eq!(stream.download(&y).unwrap(), [7.0; 2]);

        let one = stream.zeros::<f16>([1]).unwrap();
        let long = |len: usize| one.broadcast([len]).unwrap();
        stream.plan(|| argmax::<_, i32>(&stream, long(1 << 31), 0)).unwrap();
        stream.plan(|| argmax::<_, u32>(&stream, long(1 << 32), 0)).unwrap();
        assert!(argmax::<_, u32>(&stream, long((1 << 32) + 1), None).is_err());
        assert_eq!(
            refusal(argmax::<_, i32>(&stream, long((1 << 31) + 1), 0).map(drop)),
            "argmax: y: expected a type that holds index 2147483648, found i32"
        );
    }
}

#[test]
fn broadcast_views() {
    for stream in streams() {
        let line = Array::random::<f32>(&[1, 12], 3);
        let placed = Placed::<f32>::new(&stream, &line, Placement::Dense);
        let (x, values) =
            (placed.view().broadcast([5, 12]).unwrap(), Array::new(&[5, 12], line.values.repeat(5)));
        for axis in [None, Some(0), Some(1)] {
            check_view(&Coverage::new(&stream), (&values, x), axis, Placement::Dense);
        }
    }
}

#[test]
fn more_results_than_a_grid_axis_holds() {
    for stream in streams() {
        let x = Array::random::<f32>(&[70_000, 2], 4);
        let sums = sum(&stream, Placed::<f32>::new(&stream, &x, Placement::Dense).view(), 1).unwrap();
        let want = reference(&x, Some(1), pairwise_sum).rounded::<f32>();
        Array::download(&stream, &sums).assert_close(&want, EXACT, "pairs");
    }
}

proptest! {
    #![proptest_config(seeded(80))]

    #[test]
    fn any_axis_of_any_view(
        mut shape in vec(1usize..4, 0..8),
        (long, at) in (select(&[1usize, 7, 8, 16, 45, 130][..]), any::<Index>()),
        axis in any::<Option<Index>>(),
        placement in any_placement(),
        dtype in 0usize..4,
    ) {
        shape.insert(at.index(shape.len() + 1), long);
        let (x, axis) = (Array::random::<bf16>(&shape, 5).rounded::<f16>(), axis.map(|axis| axis.index(shape.len())));
        let check = [check_values::<f16>, check_values::<bf16>, check_values::<f32>, check_values::<f64>][dtype];
        for stream in streams() {
            let [view, dense] = [placement, Placement::Dense].map(|p| check(&Coverage::new(&stream), &x, axis, p));
            view.assert_close(&dense, EXACT, "a view and its dense copy");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn huge_reductions_stay_accurate_and_reach_the_last_element() {
    huge(|stream| {
        let (rows, width) = ((1 << 20) + 65, 4096);
        let (len, term) = (rows * width, f16::from_f32(0.1));
        let mut x = stream.zeros::<f16>([rows, width]).unwrap();
        fill(stream, term, &mut x).unwrap();
        let mut total = stream.zeros::<f32>([]).unwrap();
        sum_into(stream, &x, None, &mut total).unwrap();
        assert!(
            (f64::from(stream.download(&total).unwrap()[0]) / (len as f64 * term.to_f64()) - 1.0).abs()
                < 1e-6
        );
        assert_eq!(stream.download(&mean(stream, &x, 0).unwrap()).unwrap(), vec![term; width]);

        fill(stream, f16::ONE, x.view_mut().select(0, rows - 1).unwrap().slice(0, width - 2..).unwrap())
            .unwrap();
        assert_eq!(stream.download::<i64>(&argmax(stream, &x, None).unwrap()).unwrap(), [len as i64 - 2]);
        let (down, along): (Tensor<u32>, Tensor<u32>) =
            (argmax(stream, &x, 0).unwrap(), argmax(stream, &x, 1).unwrap());
        assert_eq!(
            stream.download(down.slice(0, width - 3..).unwrap()).unwrap(),
            [0, rows as u32 - 1, rows as u32 - 1]
        );
        assert_eq!(stream.download(along.slice(0, rows - 2..).unwrap()).unwrap(), [0, width as u32 - 2]);
    });
}
