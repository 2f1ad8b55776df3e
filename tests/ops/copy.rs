use crate::support::{
    Coverage, Families, Placed, Placement, any_placement, assert_refused, assert_same_bits, for_each_size,
    huge, random_bits, seeded, streams,
};
use Placement::{Dense, Padded, Shifted, Transposed};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use warpsmith::*;

pub const FAMILIES: &[&str] = &["copy", "fill", "transpose"];

/// Checks a copy and a fill, and returns the name of the copy's first kernel.
fn check<T: Element>(coverage: &Coverage, shape: &[usize], from: Placement, to: Placement) -> &'static str {
    let (stream, values) = (coverage.stream, random_bits::<T>(shape, 1));
    let context = format!("{} {shape:?} from {from:?} to {to:?}", T::DTYPE);
    let (x, mut y) = (Placed::holding(stream, shape, &values, from), Placed::output(stream, shape, to));
    coverage.run(|| copy_into(stream, x.view(), y.view_mut()));
    assert_same_bits(&y.elements(stream), &values, &format!("copy {context}"));

    let value = random_bits::<T>(&[], 2)[0];
    coverage.run(|| fill(stream, value, y.view_mut()));
    assert_same_bits(&y.elements(stream), &vec![value; values.len()], &format!("fill {context}"));
    stream.plan(|| copy_into(stream, x.view(), y.view_mut())).unwrap().kernels().next().unwrap_or("nothing")
}

#[test]
fn every_kernel_moves_the_bits() {
    for stream in streams() {
        let coverage = Coverage::new(&stream);
        for (from, to) in Placement::ALL.into_iter().flat_map(|from| Placement::ALL.map(|to| (from, to))) {
            for_each_size!(check(&coverage, &[3, 13, 16], from, to));
        }
        // More than a tile each way, and not a whole number of them.
        for shape in [[136, 264], [67, 131], [3, 2100]] {
            for_each_size!(check(&coverage, &shape, Transposed, Padded));
            for_each_size!(check(&coverage, &shape, Dense, Transposed));
        }
        // Packed accesses, and then the rest.
        check::<f16>(&coverage, &[(1 << 16) + 5], Dense, Dense);
        coverage.assert_launched_all(&Families(FAMILIES));
    }
}

#[test]
fn tiles_are_used_where_they_pay() {
    for stream in streams() {
        for (shape, to, kernel) in [
            ([7, 73], Dense, "copy_u16_single"),
            ([7, 72], Shifted, "copy_u16_single"),
            ([73, 7], Transposed, "copy_u16_single"),
            ([16, 32], Dense, "transpose_u16_single"),
            ([56, 72], Dense, "transpose_u16_single"),
            ([2000, 7], Dense, "transpose_u16_single"),
            ([64, 64], Dense, "transpose_u16_packed"),
            ([64, 64], Shifted, "transpose_u16_ragged"),
            ([64, 68], Dense, "transpose_u16_ragged"),
            ([68, 64], Dense, "transpose_u16_ragged"),
            ([64, 64], Transposed, "copy_u16_packed"),
        ] {
            assert_eq!(
                check::<bf16>(&Coverage::new(&stream), &shape, Transposed, to),
                kernel,
                "{shape:?} {to:?}"
            );
        }
    }
}

#[test]
fn thin_matrices_and_those_aligned_on_one_side() {
    for stream in streams() {
        for shape in [[2, 2100], [3, 1500], [8, 2056], [9, 300], [24, 600], [403, 72], [400, 67]] {
            for_each_size!(check(&Coverage::new(&stream), &shape, Transposed, Dense));
            for_each_size!(check(&Coverage::new(&stream), &shape, Dense, Transposed));
        }
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn sixteen_bit_rows_start_and_end_anywhere(
        (batch, short, long) in (1usize..3, 4usize..40, 130usize..300),
        is_tall in any::<bool>(),
        (from, to) in (any_placement(), any_placement()),
    ) {
        let long = long.max(4096 / short);
        let shape = if is_tall { [batch, long, short] } else { [batch, short, long] };
        for stream in streams() {
            for (from, to) in [(from, to), (Transposed, Dense), (Dense, Transposed), (Shifted, Padded)] {
                check::<f16>(&Coverage::new(&stream), &shape, from, to);
            }
        }
    }
}

#[test]
fn permutes_and_broadcasts() {
    for stream in streams() {
        let (shape, strides) = ([2, 36, 3, 40], [4320, 120, 40, 1]);
        let x = stream.upload(&(0..8640).collect::<Vec<i32>>(), shape).unwrap();
        for axes in [[0, 3, 2, 1], [3, 0, 1, 2], [2, 3, 0, 1], [0, 2, 1, 3], [1, 2, 3, 0]] {
            let want = axes.iter().fold(vec![0], |starts, &axis| {
                starts
                    .iter()
                    .flat_map(|start| (0..shape[axis] as i32).map(move |i| start + i * strides[axis]))
                    .collect()
            });
            let view = x.permute(axes).unwrap();
            let mut y = Placed::output(&stream, &[&[2], view.shape()].concat(), Dense);
            copy_into(&stream, view, y.view_mut()).unwrap();
            assert_same_bits(&y.elements(&stream), &want.repeat(2), &format!("{axes:?}"));
        }
        let column = stream.upload(&[1u8, 2, 3], [3, 1]).unwrap();
        let wide = copy(&stream, column.broadcast([3, 32]).unwrap()).unwrap();
        assert_eq!(stream.download(&wide).unwrap(), [[1; 32], [2; 32], [3; 32]].concat());
    }
}

#[test]
fn empty_views_scalars_and_refusals() {
    for stream in streams() {
        assert_eq!(check::<f32>(&Coverage::new(&stream), &[40, 0, 40], Transposed, Dense), "nothing");
        for_each_size!(check(&Coverage::new(&stream), &[], Shifted, Dense));
        let (x, mut y) = (stream.zeros::<u32>([2, 3]).unwrap(), stream.upload(&[7; 6], [3, 2]).unwrap());
        assert_refused(copy_into(&stream, &x, &mut y), "copy", "x");
        assert_eq!(stream.download(&y).unwrap(), [7; 6]);
    }
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn any_view_to_any_view(
        mut shape in vec(1usize..3, 0..7),
        long in vec((select(&[1usize, 3, 8, 20, 33, 64][..]), any::<Index>()), 2),
        (from, to) in (any_placement(), any_placement()),
        size in 0usize..4,
    ) {
        long.into_iter().for_each(|(long, at)| shape.insert(at.index(shape.len() + 1), long));
        for stream in streams() {
            [check::<u8>, check::<f16>, check::<u32>, check::<f64>][size](&Coverage::new(&stream), &shape, from, to);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn huge_copies_reach_the_last_element() {
    huge(|stream| {
        // Packed and not.
        for side in [65_552, 65_553] {
            let mut x = stream.zeros::<u8>([side, side]).unwrap();
            fill(stream, 9, &mut x).unwrap();
            let line = random_bits::<u8>(&[side], 3);
            stream.upload_into(&line, x.view_mut().select(0, side - 1).unwrap()).unwrap();
            let same = copy(stream, &x).unwrap();
            assert_eq!(stream.download(same.select(0, side - 1).unwrap()).unwrap(), line);
            let transposed = copy(stream, x.t()).unwrap();
            assert_eq!(stream.download(transposed.select(1, side - 1).unwrap()).unwrap(), line);
            assert_eq!(stream.download(transposed.select(1, side - 2).unwrap()).unwrap(), vec![9; side]);
        }
    });
}
