mod backward;
mod rows;

use crate::support::{
    Coverage, Families, Placement, any_placement, assert_out_of_range, assert_refused, for_each_float,
    for_each_size, huge, seeded, streams,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use warpsmith::*;

pub const FAMILIES: &[&str] = &["embedding", "write_rows", "sort_ids", "embedding_backward"];

/// A table's shape, ids into it, and how the operands lie.
#[derive(Clone, Debug)]
struct Case {
    table: Vec<usize>,
    ids_shape: Vec<usize>,
    ids: Vec<u32>,
    /// Those of the table, the ids and the rows.
    placements: [Placement; 3],
}

impl Case {
    fn new(table: &[usize], ids_shape: &[usize]) -> Self {
        let mut rng = SmallRng::seed_from_u64(1);
        let ids =
            (0..ids_shape.iter().product()).map(|_: usize| rng.random_range(0..table[0] as u32)).collect();
        Self { table: table.to_vec(), ids_shape: ids_shape.to_vec(), ids, placements: [Placement::Dense; 3] }
    }

    fn width(&self) -> usize {
        self.table[1..].iter().product()
    }

    fn rows_shape(&self) -> Vec<usize> {
        [&self.ids_shape, &self.table[1..]].concat()
    }

    /// For each element of the rows, its index in the table.
    fn sources(&self) -> impl Iterator<Item = usize> {
        self.ids.iter().flat_map(|&id| id as usize * self.width()..(id as usize + 1) * self.width())
    }

    fn context(&self, op: &str, dtype: DType) -> String {
        format!("{op} {dtype} table {:?} ids {:?} {:?}", self.table, self.ids_shape, self.placements)
    }
}

fn check<T: Float>(coverage: &Coverage, case: &Case) {
    rows::check::<T>(coverage, case);
    backward::check::<T, T>(coverage, case);
}

#[test]
fn every_kernel_matches_the_reference() {
    use rows::check as check_rows;
    for stream in streams() {
        let coverage = Coverage::new(&stream);
        for width in [1, 2, 7, 8, 67, 264] {
            let case = Case::new(&[11, width], &[3, 5]);
            for_each_size!(check_rows(&coverage, &case));
            for_each_float!(check(&coverage, &case));
        }
        coverage.assert_launched_all(&Families(FAMILIES));
    }
}

#[test]
fn any_number_of_ids_and_rows() {
    for stream in streams() {
        // Around a group, the ids that need no sort or level, a strip and a chunk of the sort, and each level.
        for len in [1, 32, 33, 64, 65, 128, 129, 256, 257, 2048, 2049, 4096, 4097] {
            check::<f32>(&Coverage::new(&stream), &Case::new(&[3, 4], &[len]));
        }
        // On a large GPU, more chunks than the sort reads the counts of at once.
        backward::check::<f32, f32>(&Coverage::new(&stream), &Case::new(&[300, 1], &[100_000]));
        // Around the digits of the sort.
        for rows in [1, 511, 512, 513, 262_143, 262_144] {
            let mut case = Case::new(&[rows, 1], &[1500]);
            case.ids[7] = rows as u32 - 1;
            check::<f32>(&Coverage::new(&stream), &case);
        }
    }
}

#[test]
fn every_placement_of_each_operand() {
    for stream in streams() {
        for (operand, placement) in
            (0..3).flat_map(|operand| Placement::ALL.map(|placement| (operand, placement)))
        {
            let mut case = Case::new(&[6, 2, 8], &[3, 4]);
            case.placements[operand] = placement;
            check::<bf16>(&Coverage::new(&stream), &case);
        }
    }
}

#[test]
fn no_ids_empty_rows_and_one_id() {
    for stream in streams() {
        for (table, ids) in
            [(&[4, 8][..], &[3, 0][..]), (&[0, 8], &[0]), (&[4, 0], &[70]), (&[4, 8], &[]), (&[4], &[5])]
        {
            check::<f16>(&Coverage::new(&stream), &Case::new(table, ids));
        }
    }
}

#[test]
fn an_id_out_of_range_touches_nothing_and_is_reported() {
    fn check_id<I: Id + From<u8> + Into<i64>>(stream: &Stream, bad: I, len: usize) {
        let mut ids = vec![I::from(2); len];
        ids[0] = bad;
        let ids = stream.upload(&ids, [len]).unwrap();
        let mut table = stream.upload(&[1.0f32, 2.0, 3.0], [3]).unwrap();

        let y = embedding(stream, &table, &ids).unwrap();
        assert_out_of_range(stream, ["embedding", "ids"], bad.into(), 3);
        assert_eq!(stream.download(y.slice(0, ..2).unwrap()).unwrap(), [0.0, 3.0]);

        let dy = stream.upload(&vec![5.0f32; len], [len]).unwrap();
        let dtable = embedding_backward(stream, &dy, &ids, 3).unwrap();
        assert_out_of_range(stream, ["embedding_backward", "ids"], bad.into(), 3);
        assert_eq!(stream.download(&dtable).unwrap(), [0.0, 0.0, 5.0 * (len - 1) as f32]);

        write_rows(stream, &dy, &ids, &mut table).unwrap();
        assert_out_of_range(stream, ["write_rows", "ids"], bad.into(), 3);
        assert_eq!(stream.download(&table).unwrap(), [1.0, 2.0, 5.0]);
    }
    for stream in streams() {
        for len in [2, 100] {
            [3, u32::MAX].into_iter().for_each(|bad| check_id(&stream, bad, len));
            [-1, i32::MIN].into_iter().for_each(|bad| check_id(&stream, bad, len));
            [1 << 32, i64::MIN].into_iter().for_each(|bad| check_id(&stream, bad, len));
        }
    }
}

#[test]
fn a_replay_reads_new_ids_and_reports_a_bad_one() {
    for stream in streams() {
        let table = stream.upload(&[1.0f32, 2.0, 3.0], [3, 1]).unwrap();
        let mut ids = stream.zeros::<u32>([2]).unwrap();
        let (graph, y) = stream.capture(|| embedding(&stream, &table, &ids)).unwrap();
        for (first, want) in [(1, 2.0), (7, 0.0), (0, 1.0)] {
            stream.upload_into(&[first, 2], &mut ids).unwrap();
            graph.replay(&stream).unwrap();
            if first == 7 {
                assert_out_of_range(&stream, ["embedding", "ids"], 7, 3);
            }
            assert_eq!(stream.download(&y).unwrap(), [want, 3.0]);
        }
    }
}

#[test]
fn a_refused_call_writes_nothing() {
    for stream in streams() {
        let zeros = |shape: &[usize]| stream.zeros::<f32>(shape).unwrap();
        let (ids, mut out) =
            (stream.zeros::<u32>([2]).unwrap(), stream.upload(&[7.0f32; 6], [2, 3]).unwrap());
        assert_refused(embedding(&stream, &zeros(&[]), &ids), "embedding", "table");
        assert_refused(embedding(&stream, &zeros(&[1; 8]), ids.reshape([1, 2]).unwrap()), "embedding", "ids");
        assert_refused(embedding_into(&stream, &zeros(&[0, 3]), &ids, &mut out), "embedding", "ids");
        assert_refused(embedding_into(&stream, &zeros(&[5, 4]), &ids, &mut out), "embedding", "y");
        assert_refused(write_rows(&stream, &zeros(&[3, 3]), &ids, &mut out), "write_rows", "rows");
        assert_refused(write_rows(&stream, &zeros(&[2]), &ids, &mut zeros(&[])), "write_rows", "table");

        let op = "embedding_backward";
        assert_refused(embedding_backward(&stream, &zeros(&[3, 3]), &ids, 5), op, "dy");
        assert_refused(embedding_backward(&stream, &zeros(&[2, 3]), &ids, 0), op, "ids");
        assert_refused(embedding_backward(&stream, &zeros(&[2, 3]), &ids, usize::MAX), op, "shape");
        assert_refused(embedding_backward_into(&stream, &zeros(&[2, 4]), &ids, &mut out), op, "dy");
        let doubles = stream.zeros::<f64>([2, 3]).unwrap();
        assert_refused(embedding_backward_into(&stream, &doubles, &ids, &mut out), op, "dtable");
        assert_eq!(stream.download(&out).unwrap(), [7.0; 6]);
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn any_table_and_any_ids(
        rows in select(&[1usize, 2, 9, 300][..]),
        row in vec(select(&[1usize, 2, 3, 8][..]), 0..4),
        ids in vec(1usize..7, 0..4),
        placements in proptest::array::uniform3(any_placement()),
        dtype in 0usize..4,
    ) {
        let case = Case { placements, ..Case::new(&[vec![rows], row].concat(), &ids) };
        for stream in streams() {
            [check::<f16>, check::<bf16>, check::<f32>, check::<f64>][dtype](&Coverage::new(&stream), &case);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn huge_tables_and_results_reach_their_last_rows() {
    huge(|stream| {
        let (rows, width) = ((1 << 20) + 65, 4096);
        let row: Vec<_> = (0..width).map(|i| f16::from_f32((i % 1000) as f32)).collect();
        let last_row = |tensor: &Tensor<f16>| stream.download(tensor.select(0, rows - 1).unwrap()).unwrap();
        let ids = stream.upload(&(0..rows as u32).collect::<Vec<_>>(), [rows]).unwrap();
        let mut table = stream.zeros::<f16>([rows, width]).unwrap();
        write_rows(
            stream,
            &stream.upload(&row, [width]).unwrap(),
            ids.select(0, rows - 1).unwrap(),
            &mut table,
        )
        .unwrap();
        assert_eq!(last_row(&table), row);

        let y = embedding(stream, &table, &ids).unwrap();
        assert_eq!(last_row(&y), row);
        embedding_backward_into(stream, &y, &ids, Accumulate(&mut table)).unwrap();
        assert_eq!(last_row(&table), row.iter().map(|&value| value + value).collect::<Vec<_>>());
        write_rows(stream, &y, &ids, &mut table).unwrap();
        assert_eq!(last_row(&table), row);
    });
}
