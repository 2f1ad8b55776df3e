use super::Case;
use crate::support::{Array, Coverage, Placed, Placement, Tolerance, bits, streams};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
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

/// Runs of `lengths`, in a table of `rows`, with an unused row after each and their ids scattered.
fn case_with_runs(lengths: &[usize], rows: usize, width: usize) -> Case {
    let mut case = Case::new(&[rows, width], &[lengths.iter().sum()]);
    case.ids = (0..).zip(lengths).flat_map(|(run, &length)| vec![2 * run; length]).collect();
    case.ids.shuffle(&mut SmallRng::seed_from_u64(2));
    case
}

#[test]
fn a_run_uses_a_level_only_after_its_lead() {
    // Each run starts 11 to 13 entries before a group of level 1 or 2, and ends at it, just in it, or well past it.
    for stream in streams() {
        for (boundary, len) in [(32, 200), (1024, 4100)] {
            for (lead, beyond) in [11, 12, 13].into_iter().flat_map(|lead| [0, 1, 33].map(|n| (lead, n))) {
                let lengths = [boundary - lead, lead + beyond, len - boundary - beyond];
                check::<f32, f32>(&Coverage::new(&stream), &case_with_runs(&lengths, 6, 1));
            }
        }
    }
}

#[test]
fn a_table_is_overwritten_by_row_or_by_entry() {
    // The first form serves up to 8 rows for each id.
    for stream in streams() {
        for rows in [1600, 1601] {
            check::<bf16, bf16>(&Coverage::new(&stream), &case_with_runs(&[1, 2, 3, 44, 150], rows, 8));
        }
    }
}

#[test]
fn a_thread_takes_any_share_of_a_row() {
    // Around each size of team, and up to rows whose level has too many accesses for a thread each.
    for stream in streams() {
        for width in [3, 6, 7, 13, 49, 95, 4 * 96, 97, 193, 2001] {
            check::<f32, f32>(&Coverage::new(&stream), &case_with_runs(&[3, 125, 2], 6, width));
        }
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
