use crate::softmax::log_softmax_reference;
use crate::support::{
    Array, Coverage, Families, HUGE_BATCH, Placed, Placement, Tolerance, any_placement, assert_ends_in,
    assert_out_of_range, assert_refused, bits, boundary_widths, cover_on_each_device, few_rows,
    for_each_float, huge, huge_batch_ending_in, lone_sample, seeded, streams, widths_near_round_ones,
};
use proptest::prelude::*;
use proptest::sample::select;
use warpsmith::*;

pub const FAMILIES: &[&str] = &["cross_entropy", "cross_entropy_loss", "count_targets", "total_loss"];

pub const IGNORED: i64 = -100;
pub const REDUCTIONS: [Reduction; 3] = [Reduction::None, Reduction::Sum, Reduction::Mean];

/// The loss, and the gradient for `dloss`.
fn reference(x: &Array, targets: &[i64], reduction: Reduction, dloss: &Array) -> (Array, Array) {
    smoothed_reference(x, targets, reduction, dloss, 0.0)
}

pub fn smoothed_reference(
    x: &Array,
    targets: &[i64],
    reduction: Reduction,
    dloss: &Array,
    smoothing: f64,
) -> (Array, Array) {
    let (axis, counted) = (x.shape.len() - 1, targets.iter().filter(|&&id| id != IGNORED).count());
    let divisor = if reduction == Reduction::Mean { counted as f64 } else { 1.0 };
    let (log_y, mut dx) = (log_softmax_reference(x, axis), x.map(|_| 0.0));
    let mut losses = vec![0.0; targets.len()];
    for (row, line) in x.lines(axis).enumerate().filter(|(row, _)| targets[*row] != IGNORED) {
        let (target, scale) = (line[targets[row] as usize], dloss.values[row % dloss.values.len()] / divisor);
        for &i in &line {
            let wanted = (1.0 - smoothing) * f64::from(i == target) + smoothing / line.len() as f64;
            losses[row] -= if wanted > 0.0 { wanted * log_y.values[i] } else { 0.0 };
            dx.values[i] = (log_y.values[i].exp() - wanted) * scale;
        }
    }
    match reduction {
        Reduction::None => (Array::new(&x.shape[..axis], losses), dx),
        _ => (Array::new(&[], vec![losses.iter().sum::<f64>() / divisor]), dx),
    }
}

/// The last class, the first, an ignored row, and then scattered classes.
pub fn targets(rows: usize, classes: usize) -> Vec<i64> {
    let class = |row: usize| if row < 2 { (classes - 1) * (1 - row) } else { row * row * 7919 % classes };
    (0..rows).map(|row| if row % 5 == 2 { IGNORED } else { class(row) as i64 }).collect()
}

/// Checks the fused pass in place, and with `all` the other passes.
fn check<T: Float>(
    coverage: &Coverage,
    shape: &[usize],
    reduction: Reduction,
    placement: Placement,
    all: bool,
) {
    check_smoothed::<T>(coverage, shape, reduction, placement, all, 0.0);
}

fn check_smoothed<T: Float>(
    coverage: &Coverage,
    shape: &[usize],
    reduction: Reduction,
    placement: Placement,
    all: bool,
    smoothing: f64,
) {
    let reference =
        |x: &Array, ids: &[i64], dloss: &Array| smoothed_reference(x, ids, reduction, dloss, smoothing);
    let (stream, (&classes, rows)) = (coverage.stream, shape.split_last().unwrap());
    let context = format!("{} {} {shape:?} {reduction:?} {placement:?}", stream.device(), T::DTYPE);
    let (x, ids) = (Array::random::<T>(shape, 1), targets(rows.iter().product(), classes));
    let (op, targets) = (
        CrossEntropy::new().ignore_index(IGNORED).reduction(reduction).label_smoothing(smoothing),
        Placed::holding(stream, rows, &ids, placement),
    );
    let (want_loss, want_dx) = reference(&x, &ids, &Array::new(&[], vec![1.0]));
    let new_loss = || Placed::<T::Accumulator>::output(stream, &want_loss.shape, placement);
    let tolerance = Tolerance::of::<T>(1.0 / classes as f64);

    let (mut loss, mut dx) = (new_loss(), Placed::<T>::new(stream, &x, placement));
    coverage
        .run(|| op.forward_backward_into(stream, InPlace, targets.view(), loss.view_mut(), dx.view_mut()));
    loss.read(stream).assert_close(
        &want_loss,
        Tolerance::of::<T::Accumulator>(1.0),
        &format!("loss {context}"),
    );
    dx.read(stream).assert_close(&want_dx, tolerance, &format!("fused {context}"));
    if !all {
        return;
    }
    let dense = op
        .forward_backward(stream, &stream.upload(&x.elements::<T>(), shape).unwrap(), targets.view())
        .unwrap();
    assert!(bits(stream, &dense.dlogits) == bits(stream, dx.view()), "dense {context}");
    let (logits, mut alone) = (Placed::<T>::new(stream, &x, placement), new_loss());
    coverage.run(|| op.forward_into(stream, logits.view(), targets.view(), alone.view_mut()));
    assert!(bits(stream, &dense.loss) == bits(stream, alone.view()), "forward {context}");

    let (dloss, old) = (Array::random::<T::Accumulator>(&want_loss.shape, 2), Array::random::<T>(shape, 3));
    let (placed, mut dx) =
        (Placed::new(stream, &dloss, placement), Placed::<T>::new(stream, &old, placement));
    op.gradient_scale(4.0)
        .backward_into(stream, placed.view(), logits.view(), targets.view(), Accumulate(dx.view_mut()))
        .unwrap();
    let want = reference(&x, &ids, &dloss).1.zip(&old, |new, old| 4.0 * new + old);
    dx.read(stream).assert_close(&want, Tolerance::of::<T>(4.0), &format!("backward {context}"));
}

#[test]
fn both_sides_of_every_dispatch_boundary() {
    fn check_type<T: Float>(coverage: &Coverage) {
        let (stream, op) = (coverage.stream, CrossEntropy::new());
        let calls = |width| op.forward(stream, &stream.zeros::<T>([1, width])?, &stream.zeros::<u32>([1])?);
        for width in boundary_widths::<T, _>(stream, calls) {
            let shape = [few_rows(stream, width), width];
            check::<T>(coverage, &shape, Reduction::Mean, Placement::Dense, width > 1000);
        }
        // A cluster's rows are wider than the executor's boundaries go.
        check::<T>(coverage, &[3, (112 << 10) / size_of::<T>() + 3], Reduction::Mean, Placement::Dense, true);
    }
    cover_on_each_device(&Families(FAMILIES), |coverage| for_each_float!(check_type(coverage)));
}

#[test]
fn wide_rows_at_every_alignment_and_past_shared_memory() {
    for stream in streams() {
        let coverage = Coverage::new(&stream);
        // The dense copy that each is compared with has other alignments.
        for placement in [Placement::Shifted, Placement::Padded] {
            for_each_float!(check(&coverage, &[9, 8193], Reduction::Sum, placement, true));
        }
        // Around the widest rows that Hopper and other GPUs cache whole, and between them.
        for width in [50_255, 50_256, 50_447, 50_448, 115_983, 115_984, 151_939, 940_001] {
            check::<bf16>(&coverage, &[2, width], Reduction::None, Placement::Shifted, true);
        }
        check::<f32>(&coverage, &[2, 70_001], Reduction::None, Placement::Padded, true);
    }
}

#[test]
fn label_smoothing_in_each_kernel() {
    for stream in streams() {
        let coverage = Coverage::new(&stream);
        for (classes, smoothing) in [(1, 0.1), (19, 1.0), (2048, 0.1), (8193, 0.3)] {
            for_each_float!(check_smoothed(
                &coverage,
                &[4, classes],
                Reduction::Mean,
                Placement::Shifted,
                true,
                smoothing
            ));
        }
        check_smoothed::<bf16>(&coverage, &[3, 128_259], Reduction::None, Placement::Padded, true, 0.1);
    }
}

#[test]
fn only_smoothing_minds_a_class_at_minus_infinity_and_neither_minds_an_offset() -> Result<()> {
    for (stream, classes) in streams().iter().flat_map(|stream| [2, 5000].map(|classes| (stream, classes))) {
        let targets = stream.zeros::<u32>([1])?;
        let loss = |first: f32, others: f32, smoothing| {
            let logits = stream.upload(&[vec![first], vec![others; classes - 1]].concat(), [1, classes])?;
            Ok(stream.download(
                &CrossEntropy::new().label_smoothing(smoothing).forward(stream, &logits, &targets)?,
            )?[0])
        };
        assert_eq!(
            [loss(0.0, f32::NEG_INFINITY, 0.0)?, loss(0.0, f32::NEG_INFINITY, 0.1)?],
            [0.0, f32::INFINITY]
        );
        assert_eq!(loss(1e6, 1e6 - 3.0, 0.1)?, loss(0.0, -3.0, 0.1)?);
        [-0.1, 1.1, f64::NAN]
            .into_iter()
            .for_each(|bad| assert_refused(loss(0.0, 0.0, bad), "cross_entropy", "label_smoothing"));
    }
    Ok(())
}

#[test]
fn more_losses_than_one_block_adds_up() {
    for stream in streams() {
        for (rows, reduction) in [(16_384, Reduction::Sum), (16_385, Reduction::Mean)] {
            check::<f32>(&Coverage::new(&stream), &[rows, 4], reduction, Placement::Dense, false);
        }
    }
}

#[test]
fn rows_that_nearly_fill_a_team() {
    for stream in streams() {
        for width in widths_near_round_ones(&stream) {
            for_each_float!(check(
                &Coverage::new(&stream),
                &[3, width],
                Reduction::Sum,
                Placement::Shifted,
                true
            ));
        }
    }
}

#[test]
fn a_padded_vocabulary_needs_no_copy() -> Result<()> {
    for stream in streams() {
        for placement in [Placement::Padded, Placement::Dense] {
            check::<bf16>(&Coverage::new(&stream), &[4, 50257], Reduction::None, placement, true);
        }
        let (mut logits, targets) = (stream.zeros::<bf16>([2, 3, 50304])?, stream.zeros::<u32>([2, 3])?);
        let (op, mut loss) = (CrossEntropy::new().reduction(Reduction::None), stream.zeros([2, 3])?);
        let logits = logits.view_mut().slice(2, ..50257)?;
        let plan = stream.plan(|| op.forward_backward_into(&stream, InPlace, &targets, &mut loss, logits))?;
        assert_eq!((plan.kernels().count(), plan.scratch_bytes()), (1, 0));
    }
    Ok(())
}

proptest! {
    #![proptest_config(seeded(40))]
    #[test]
    fn any_view_and_reduction(
        mut shape in prop::collection::vec(0usize..5, 0..4),
        classes in select(&[1usize, 2, 8, 19, 64, 130, 520][..]),
        reduction in select(&REDUCTIONS[..]),
        placement in any_placement(),
    ) {
        shape.push(classes);
        for stream in streams() {
            for_each_float!(check(&Coverage::new(&stream), &shape, reduction, placement, true));
        }
    }
}

#[test]
fn every_column_can_be_the_target() -> Result<()> {
    for (stream, classes) in
        streams().iter().flat_map(|stream| [13, 264, 301].map(|classes| (stream, classes)))
    {
        let (x, ids) = (Array::random::<f16>(&[classes, classes], 1), Vec::from_iter(0..classes as i64));
        let (logits, targets) =
            (stream.upload(&x.elements::<f16>(), &x.shape)?, stream.upload(&ids, [classes])?);
        let got =
            CrossEntropy::new().reduction(Reduction::None).forward_backward(stream, &logits, &targets)?;
        let (loss, dx) = reference(&x, &ids, Reduction::None, &Array::new(&[], vec![1.0]));
        Array::download(stream, &got.loss).assert_close(&loss, Tolerance::of::<f32>(1.0), "loss");
        Array::download(stream, &got.dlogits).assert_close(&dx, Tolerance::of::<f16>(0.0), "gradient");
    }
    Ok(())
}

#[test]
fn hard_rows() -> Result<()> {
    const LOW: f32 = f32::NEG_INFINITY;
    let rows = [
        [-1e7; 3],
        [LOW, 5.0, LOW],
        [1.0, LOW, LOW],
        [3e38, -3e38, 3e38],
        [f32::NAN; 3],
        [1.0, f32::NAN, 2.0],
    ];
    for stream in streams() {
        let logits = stream.upload(rows.as_flattened(), [6, 3])?;
        let targets = stream.upload(&[0u32, 1, 1, 2, u32::MAX, 0], [6])?;
        let op = CrossEntropy::new().ignore_index(u32::MAX.into()).reduction(Reduction::None);
        let got = op.forward_backward(&stream, &logits, &targets)?;
        let loss = Array::new(&[6], vec![3f64.ln(), 0.0, f64::INFINITY, 2f64.ln(), 0.0, f64::NAN]);
        Array::download(&stream, &got.loss).assert_close(&loss, Tolerance::of::<f32>(0.0), "loss");
        let thirds = [-2.0, 1.0, 1.0].map(|n| n / 3.0);
        let dx = [thirds, [0.0; 3], [1.0, -1.0, 0.0], [0.5, 0.0, -0.5], [0.0; 3], [f64::NAN; 3]].concat();
        Array::download(&stream, &got.dlogits).assert_close(
            &Array::new(&[6, 3], dx),
            Tolerance::of::<f32>(0.0),
            "dx",
        );

        // A wide row with one finite value, where most threads see only -inf.
        let mut wide = vec![LOW; 20_001];
        wide[17_000] = -3.0;
        let (logits, target) = (stream.upload(&wide, [20_001])?, stream.upload(&[17_000u32], [])?);
        let got = op.forward_backward(&stream, &logits, &target)?;
        assert_eq!(stream.download(&got.loss)?, [0.0]);
        assert!(stream.download(&got.dlogits)?.iter().all(|&dx| dx == 0.0));
        for spoiled in [LOW, f32::INFINITY, f32::NAN] {
            wide[17_000] = spoiled;
            let got = op.forward_backward(&stream, &stream.upload(&wide, [20_001])?, &target)?;
            let values = [stream.download(&got.loss)?, stream.download(&got.dlogits)?].concat();
            assert!(values.iter().all(|value| value.is_nan()), "{spoiled}");
        }
    }
    Ok(())
}

#[test]
fn a_mean_counts_the_rows_that_are_not_ignored() -> Result<()> {
    for stream in streams() {
        // More rows than a grid axis holds, and than the count takes in one trip.
        let (op, rows) = (CrossEntropy::new().ignore_index(1), 70_000);
        let targets = stream.upload(&Vec::from_iter((0..rows).map(|row| i32::from(row % 7 > 0))), [rows])?;
        let got = op.forward_backward(&stream, &stream.zeros::<f32>([rows, 2])?, &targets)?;
        assert!((stream.download(&got.loss)?[0] - 2f32.ln()).abs() < 1e-6);
        assert!((stream.download(&got.dlogits)?[2 * (rows - 7)] + 0.5e-4).abs() < 1e-10);

        let got = op.forward_backward(&stream, &stream.zeros::<f32>([3, 2])?, targets.slice(0, 1..4)?)?;
        assert!(stream.download(&got.loss)?[0].is_nan());
        assert_eq!(stream.download(&got.dlogits)?, [0.0; 6]);

        let got = CrossEntropy::new().forward_backward(
            &stream,
            &stream.zeros::<f64>([2, 2])?,
            targets.slice(0, ..2)?,
        )?;
        assert_eq!(stream.download(&got.dlogits)?, [-0.25, 0.25, 0.25, -0.25]);
    }
    Ok(())
}

#[test]
fn a_target_out_of_range_is_an_error_at_the_next_wait() -> Result<()> {
    for stream in streams() {
        let (logits, target) = (stream.zeros::<f16>([9000])?, stream.upload(&[9000u32], [])?);
        CrossEntropy::new().backward(&stream, &stream.zeros([])?, &logits, &target)?;
        assert_out_of_range(&stream, ["cross_entropy_backward", "targets"], 9000, 9000);
    }
    for (stream, id) in streams().iter().flat_map(|stream| [2i64, -1, 1 << 32].map(|id| (stream, id))) {
        let (logits, targets) = (stream.zeros::<f32>([2, 2])?, stream.upload(&[id, 1], [2])?);
        let got =
            CrossEntropy::new().reduction(Reduction::Sum).forward_backward(stream, &logits, &targets)?;
        assert_out_of_range(stream, ["cross_entropy", "targets"], id, 2);
        assert_eq!(stream.download(&got.dlogits)?, [0.0, 0.0, 0.5, -0.5]);
    }
    Ok(())
}

#[test]
fn a_refused_call_writes_nothing() -> Result<()> {
    for stream in streams() {
        let (s, op) = (&stream, CrossEntropy::new());
        let (mut x, ids) = (s.upload(&[7.0f32; 6], [2, 3])?, s.zeros::<u32>([2])?);
        let (mut one, mut two) = (s.upload(&[7.0], [])?, s.upload(&[7.0; 2], [2])?);
        let refused = |result, operand| assert_refused(result, "cross_entropy", operand);
        refused(op.forward_backward_into(s, InPlace, ids.slice(0, ..1)?, &mut one, &mut x), "targets");
        refused(op.forward_backward_into(s, InPlace, &ids, &mut two, &mut x), "loss");
        refused(op.forward_backward_into(s, &x, &ids, &mut one, &mut two), "dlogits");
        refused(
            op.gradient_scale(f64::NAN).forward_backward_into(s, InPlace, &ids, &mut one, &mut x),
            "gradient_scale",
        );
        refused(op.forward_into(s, two.select(0, 0)?, &ids, &mut one), "logits");
        refused(op.forward_into(s, x.slice(1, ..0)?, &ids, &mut one), "targets");
        assert_refused(op.backward_into(s, &two, InPlace, &ids, &mut x), "cross_entropy_backward", "dloss");
        assert_eq!([s.download(&x)?, s.download(&one)?, s.download(&two)?].concat(), [7.0; 9]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn huge_batches_reach_their_last_row() {
    huge(|stream| {
        let (op, sample) = (CrossEntropy::new().reduction(Reduction::Sum), lone_sample(stream, &[4096]));
        let (mut batch, targets) =
            (huge_batch_ending_in(stream, &sample), stream.zeros::<u32>([HUGE_BATCH]).unwrap());
        op.forward_backward_into(stream, InPlace, &targets, &mut stream.zeros([]).unwrap(), &mut batch)
            .unwrap();
        let alone = op.forward_backward(stream, &sample, targets.slice(0, ..1).unwrap()).unwrap();
        assert_ends_in(stream, &batch, &alone.dlogits);
    });
}
