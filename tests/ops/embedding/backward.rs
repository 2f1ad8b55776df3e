use super::Case;
use crate::support::{Array, Coverage, Placed, Placement, Tolerance, bits, streams};
use warpsmith::*;

/// Checks a gradient of type `G`, overwritten and accumulated.
pub fn check<T: Float, G: Float>(coverage: &Coverage, case: &Case) {
    let (stream, [of_table, of_ids, of_rows]) = (coverage.stream, case.placements);
    let (values, old) = (Array::random::<T>(&case.rows_shape(), 1), Array::random::<G>(&case.table, 2));
    let mut sums = old.map(|_| 0.0);
    case.sources().zip(&values.values).for_each(|(at, value)| sums.values[at] += value);
    let tolerance = Tolerance::of::<G>((1.0 + case.ids.len() as f64).sqrt());
    let (dy, ids) = (
        Placed::<T>::new(stream, &values, of_rows),
        Placed::holding(stream, &case.ids_shape, &case.ids, of_ids),
    );

    let mut dtable = Placed::<G>::output(stream, &case.table, of_table);
    coverage.run(|| embedding_backward_into(stream, dy.view(), ids.view(), dtable.view_mut()));
    dtable.read(stream).assert_close(&sums, tolerance, &case.context("overwritten", G::DTYPE));

    let mut dtable = Placed::<G>::new(stream, &old, of_table);
    coverage.run(|| embedding_backward_into(stream, dy.view(), ids.view(), Accumulate(dtable.view_mut())));
    let want = old.zip(&sums, |old, sum| old + sum);
    dtable.read(stream).assert_close(&want, tolerance, &case.context("accumulated", G::DTYPE));
}

#[test]
fn the_gradient_may_be_f32_beside_sixteen_bits() {
    for stream in streams() {
        for width in [5, 16] {
            check::<f16, f32>(&Coverage::new(&stream), &Case::new(&[4, width], &[200]));
            check::<bf16, f32>(&Coverage::new(&stream), &Case::new(&[4, width], &[200]));
        }
    }
}

#[test]
fn runs_of_any_length_start_and_end_anywhere() {
    let lengths = [32, 1, 31, 64, 896, 1024, 33, 1, 1100, 5, 2047, 31];
    let mut case = Case::new(&[lengths.len(), 8], &[lengths.iter().sum()]);
    case.ids = (0..).zip(lengths).flat_map(|(id, length)| vec![id; length]).collect();
    case.ids.reverse();
    for stream in streams() {
        check::<bf16, f32>(&Coverage::new(&stream), &case);
    }
}

#[test]
fn a_repeated_id_is_summed_in_f32_and_rounded_once() {
    for stream in streams() {
        let one = stream.upload(&[bf16::ONE], []).unwrap();
        let ids = stream.upload(&vec![1u32; 100_000], [100_000]).unwrap();
        let (dy, few) = (one.broadcast([1000, 1]).unwrap(), ids.slice(0, ..1000).unwrap());
        let dtable = embedding_backward(&stream, dy, few, 2).unwrap();
        assert_eq!(Array::download(&stream, &dtable).values, [0.0, 1000.0]);

        let mut wide = stream.zeros::<f32>([2, 1]).unwrap();
        embedding_backward_into(&stream, one.broadcast([100_000, 1]).unwrap(), &ids, &mut wide).unwrap();
        assert_eq!(stream.download(&wide).unwrap(), [0.0, 100_000.0]);
    }
}

#[test]
fn every_run_and_every_view_gives_the_same_bits() {
    let (case, dy) = (Case::new(&[7, 8], &[700]), Array::random::<f32>(&[700, 8], 3));
    for stream in streams() {
        let ids = stream.upload(&case.ids, [700]).unwrap();
        let run = |placement| {
            let dy = Placed::<f32>::new(&stream, &dy, placement);
            bits(&stream, &embedding_backward(&stream, dy.view(), &ids, 7).unwrap())
        };
        let first = run(Placement::Dense);
        Placement::ALL.into_iter().for_each(|placement| assert_eq!(run(placement), first, "{placement:?}"));
    }
}
