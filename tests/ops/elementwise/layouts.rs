//! Shapes, strides and sizes, which every elementwise op handles with the same code.

use super::table::{self, Op};
use crate::support::{Array, Coverage, Placed, Placement, Tolerance, for_each_float, required_gpu, streams};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use warpsmith::*;

/// It shows swapped operands.
fn subtraction<T: Float>() -> Op<T> {
    table::binary().swap_remove(0)
}

#[test]
fn either_operand_broadcasts() {
    fn check<T: Float>(coverage: &Coverage, [a, b, shape]: [&[usize]; 3], placement: Placement) {
        let (a, b) = (Array::random::<T>(a, 1), Array::random::<T>(b, 2));
        subtraction::<T>().check(coverage, &[a.clone(), b.clone()], shape, placement);
        subtraction::<T>().check(coverage, &[b, a], shape, placement);
    }
    let cases: [[&[usize]; 3]; _] = [
        [&[], &[], &[]],
        [&[], &[3, 16], &[3, 16]],
        [&[16], &[3, 16], &[3, 16]],
        [&[3, 1], &[2, 3, 16], &[2, 3, 16]],
        [&[5, 1], &[1, 7], &[5, 7]],
        [&[2, 1, 2, 1, 2, 1, 2, 1], &[3, 1, 3, 1, 2, 1, 8], &[2, 3, 2, 3, 2, 2, 2, 8]],
        [&[1, 40], &[3, 0, 40], &[3, 0, 40]],
    ];
    for stream in streams() {
        for (case, placement) in
            cases.iter().flat_map(|&case| Placement::ALL.map(|placement| (case, placement)))
        {
            for_each_float!(check(&Coverage::new(&stream), case, placement));
        }
    }
}

/// Checks one subtraction, and returns how each of its launches accesses memory.
fn widths<T: Float>(stream: &Stream, shape: &[usize], placement: Placement) -> Vec<&'static str> {
    let (a, b) = (Array::random::<T>(shape, 1), Array::random::<T>(shape, 2));
    let want = a.zip(&b, |a, b| a - b);
    let (mut a, b) = (Placed::<T>::new(stream, &a, placement), Placed::new(stream, &b, placement));
    let mut subtract = || sub_into(stream, InPlace, b.view(), a.view_mut());
    let plan = stream.plan(&mut subtract).unwrap();
    subtract().unwrap();
    a.read(stream).assert_close(&want, Tolerance::of::<T>(0.0), &format!("{shape:?} {placement:?}"));
    plan.kernels().filter_map(|kernel| kernel.rsplit('_').next()).collect()
}

#[test]
fn both_sides_of_each_change_of_kernel() {
    for stream in streams() {
        for (len, expected) in [
            (0, &[][..]),
            (7, &["single"]),
            (8, &["packed"]),
            (9, &["single"]),
            (2048, &["packed"]),
            (2056, &["packed"]),
            (65535, &["single"]),
            (65537, &["packed", "single"]),
        ] {
            assert_eq!(widths::<bf16>(&stream, &[len], Placement::Dense), expected, "{len}");
        }
        assert_eq!(widths::<f64>(&stream, &[65537], Placement::Dense), ["packed", "single"]);
        assert_eq!(widths::<f32>(&stream, &[64], Placement::Shifted), ["single"]);
        assert_eq!(widths::<f32>(&stream, &[3, 36], Placement::Padded), ["packed"]);
        assert_eq!(widths::<f32>(&stream, &[3, 37], Placement::Padded), ["single"]);
    }
}

#[test]
fn threads_that_make_several_accesses() {
    for stream in streams() {
        // Enough accesses to give every thread of the device four, and a last segment that is not full.
        let rows = if stream.device().is_gpu() { 2200 } else { 70 };
        assert_eq!(widths::<f64>(&stream, &[rows, 502], Placement::Dense), ["packed"]);
        assert_eq!(widths::<f64>(&stream, &[rows, 502], Placement::Padded), ["packed"]);
        assert_eq!(widths::<f16>(&stream, &[rows, 251], Placement::Padded), ["single"]);
    }
}

/// Checks that some `samples` of the rows of a chain of ops equal those rows computed alone.
fn check_rows_alone(stream: &Stream, [rows, width]: [usize; 2], samples: &[usize]) -> Result<()> {
    let bias = stream.upload(&Array::random::<f16>(&[width], 1).elements::<f16>(), [width])?;
    let chain = |first: usize, rows: usize| {
        let mut x = stream.zeros::<f16>([rows, width])?;
        fill_normal(stream, 0.0, 1.0, &Philox::new(1, 2).offset((first * width) as u64), &mut x)?;
        add_bias_into(stream, InPlace, &bias, &mut x)?;
        gelu_into(stream, InPlace, &mut x)?;
        cast::<f16, bf16>(stream, &x)
    };
    let whole = chain(0, rows)?;
    for &row in samples {
        assert_eq!(stream.download(whole.select(0, row)?)?, stream.download(&chain(row, 1)?)?, "row {row}");
    }
    Ok(())
}

#[test]
fn more_rows_than_a_grid_axis_holds() -> Result<()> {
    streams().iter().try_for_each(|stream| check_rows_alone(stream, [70000, 8], &[0, 65535, 65536, 69999]))
}

#[test]
#[ignore = "needs a GPU"]
fn huge_tensors_are_indexed_in_64_bits() -> Result<()> {
    check_rows_alone(
        &required_gpu().stream()?,
        [1_048_641, 4096],
        &[0, 1 << 19, (1 << 20) - 1, 1 << 20, 1_048_640],
    )
}

/// An input's strides and offset. Its elements may coincide.
type Strides = (Vec<usize>, usize);

fn check_strided<T: Float>(
    stream: &Stream,
    op: Index,
    shape: &[usize],
    layouts: &[Strides],
    placement: Placement,
) {
    let ops: Vec<_> = table::all::<T>().collect();
    let op = op.get(&ops);
    let storage = Array::random::<T>(&[2048], 1);
    let tensor = stream.upload(&storage.elements::<T>(), &storage.shape).unwrap();
    let (mut inputs, mut arrays) = (Vec::new(), Vec::new());
    for (strides, offset) in &layouts[..op.inputs] {
        let strides = &strides[strides.len() - shape.len()..];
        let element = |index: usize| {
            let step =
                |(rest, at), (size, stride): (&usize, &usize)| (rest / size, at + rest % size * stride);
            storage.values[shape.iter().zip(strides).rfold((index, *offset), step).1]
        };
        arrays.push(Array::new(shape, (0..shape.iter().product()).map(element).collect()));
        inputs.push(tensor.strided(shape, strides, *offset).unwrap().into());
    }
    let mut output = Placed::output(stream, shape, placement);
    (op.writing)(stream, &inputs, output.view_mut()).unwrap();
    output.read(stream).assert_close(&op.expected(&arrays, shape), Tolerance::of::<T>(op.scale), op.name);
}

fn strides() -> impl Strategy<Value = Strides> {
    let outer = vec(select(&[0, 1, 3, 8, 16, 32, 48][..]), MAX_RANK - 1);
    (outer, select(&[0, 1, 1, 1, 1, 2][..]), select(&[0, 0, 8, 16, 1, 2][..]))
        .prop_map(|(outer, inner, offset)| ([outer, vec![inner]].concat(), offset))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_op_on_any_views(
        op: Index,
        outer in vec(1usize..4, 0..MAX_RANK),
        inner in select(&[1usize, 2, 5, 8, 16, 24, 33][..]),
        layouts in vec(strides(), 2),
        placement in select(&Placement::ALL[..]),
        dtype in 0usize..4,
    ) {
        let checks = [check_strided::<f16>, check_strided::<bf16>, check_strided::<f32>, check_strided::<f64>];
        let shape = [outer, vec![inner]].concat();
        streams().iter().for_each(|stream| checks[dtype](stream, op, &shape, &layouts, placement));
    }
}
