use crate::cross_entropy::{IGNORED, REDUCTIONS, smoothed_reference, targets};
use crate::support::{
    Array, Placed, Placement, Tolerance, any_placement, assert_out_of_range, assert_refused, bits,
    for_each_float, huge, seeded, streams, target,
};
use proptest::prelude::*;
use proptest::sample::select;
use warpsmith::*;

const OP: &str = "linear_cross_entropy";
const SCALE: f64 = 3.0;

#[derive(Clone, Debug)]
struct Case {
    rows: Vec<usize>,
    width: usize,
    classes: usize,
    chunk: usize,
    reduction: Reduction,
    smoothing: f64,
    placement: Placement,
    has_bias: bool,
    has_dloss: bool,
    adds: bool,
}

/// `sum(term(row, column, 0..len))`, and the size of its terms.
fn sums([rows, columns, len]: [usize; 3], term: impl Fn(usize, usize, usize) -> f64) -> [Array; 2] {
    [|term| term, f64::abs].map(|f: fn(f64) -> f64| {
        let sum = |at: usize| (0..len).map(|i| f(term(at / columns, at % columns, i))).sum();
        Array::new(&[rows, columns], (0..rows * columns).map(sum).collect())
    })
}

impl Case {
    /// The gradients of the weight and the bias are of `W`.
    fn check<T: Float, W: Float>(&self, stream: &Stream) {
        let &Self { width, classes, reduction, placement, adds, .. } = self;
        let (rows, context) =
            (self.rows.iter().product::<usize>(), format!("{self:?} in {} on {}", T::DTYPE, stream.device()));
        // Quarters, whose logits every type holds.
        let quarters = |shape: &[usize], seed| {
            Array::random::<T>(shape, seed).map(|value| (2.0 * value).round().clamp(-2.0, 2.0) / 4.0)
        };
        let inputs @ [x, weight, bias] = &[
            quarters(&[&self.rows[..], &[width]].concat(), 1),
            quarters(&[classes, width], 2),
            quarters(&[classes], 3),
        ];
        let [logits, _] = sums([rows, classes, width + 1], |row, class, i| match i < width {
            true => x.values[row * width + i] * weight.values[class * width + i],
            false => f64::from(self.has_bias) * bias.values[class],
        });
        let (logits, ids) =
            (Array::new(&[&self.rows[..], &[classes]].concat(), logits.values), targets(rows, classes));
        let loss_shape = if reduction == Reduction::None { &self.rows[..] } else { &[] };
        let dloss = Array::random::<T::Accumulator>(loss_shape, 4)
            .map(|value| if self.has_dloss { value } else { 1.0 });
        let (want_loss, dlogits) = smoothed_reference(&logits, &ids, reduction, &dloss, self.smoothing);

        let [placed_x, placed_weight, placed_bias] =
            inputs.each_ref().map(|input| Placed::<T>::new(stream, input, placement));
        let (targets, mut loss) = (
            Placed::holding(stream, &self.rows, &ids, placement),
            Placed::output(stream, loss_shape, placement),
        );
        let op = CrossEntropy::new()
            .ignore_index(IGNORED)
            .reduction(reduction)
            .label_smoothing(self.smoothing)
            .gradient_scale(SCALE);
        let op = self
            .has_bias
            .then(|| placed_bias.view())
            .into_iter()
            .fold(op.linear().chunk_rows(self.chunk), LinearCrossEntropy::bias);
        let (mut dx, [mut dweight, mut dbias]) = (
            Placed::<T>::new(stream, x, placement),
            [weight, bias].map(|old| Placed::<W>::new(stream, old, placement)),
        );
        let wanted = LinearGradientsMut::new()
            .dx(target(&mut dx, adds))
            .dweight(target(&mut dweight, adds))
            .dbias(target(&mut dbias, adds));
        let (x_view, weight_view) = (placed_x.view(), placed_weight.view());
        if self.has_dloss {
            op.forward_into(stream, x_view, weight_view, targets.view(), loss.view_mut()).unwrap();
            op.backward_into(
                stream,
                Placed::new(stream, &dloss, placement).view(),
                x_view,
                weight_view,
                targets.view(),
                wanted,
            )
            .unwrap();
        } else {
            op.forward_backward_into(stream, x_view, weight_view, targets.view(), loss.view_mut(), wanted)
                .unwrap();
        }
        loss.read(stream).assert_close(&want_loss, Tolerance::of::<T::Accumulator>(1.0), &context);

        let dlogit = |row: usize, class: usize| SCALE * dlogits.values[row * classes + class];
        let gradients = [
            (
                dx.read(stream),
                sums([rows, width, classes], |row, i, class| {
                    dlogit(row, class) * weight.values[class * width + i]
                }),
            ),
            (
                dweight.read(stream),
                sums([classes, width, rows], |class, i, row| dlogit(row, class) * x.values[row * width + i]),
            ),
            (dbias.read(stream), sums([1, classes, rows], |_, class, row| dlogit(row, class))),
        ];
        // Each term has one rounded factor, and the sum is rounded once.
        let factor = Tolerance::of::<T>(0.1);
        for (index, (got, [sum, size])) in gradients.iter().enumerate() {
            let last = if index == 0 { factor } else { Tolerance::of::<W>(0.1) };
            for (at, got) in got.values.iter().enumerate() {
                let want = sum.values[at] + f64::from(adds) * inputs[index].values[at];
                let bound = factor.relative * size.values[at]
                    + (rows + classes) as f64 * factor.absolute
                    + last.relative * want.abs();
                assert!(
                    (got - want).abs() <= bound,
                    "element {at} of gradient {index} is {got}, not {want} ± {bound}: {context}"
                );
            }
        }
    }
}

fn case(rows: &[usize], width: usize, classes: usize, chunk: usize) -> Case {
    let (reduction, placement) = (Reduction::Mean, Placement::Dense);
    Case {
        rows: rows.into(),
        width,
        classes,
        chunk,
        reduction,
        smoothing: 0.0,
        placement,
        has_bias: false,
        has_dloss: false,
        adds: false,
    }
}

proptest! {
    #![proptest_config(seeded(14))]

    #[test]
    fn any_layer_in_any_layout_and_chunks(
        (rows, width, classes, chunk) in (prop::collection::vec(1..7usize, 0..3), select(&[1, 8, 21][..]), select(&[1, 8, 43][..]), 5..30usize),
        (reduction, smoothing, placement) in (select(&REDUCTIONS[..]), select(&[0.0, 0.2][..]), any_placement()),
        [has_bias, has_dloss, adds] in any::<[bool; 3]>(),
    ) {
        fn check<T: Float>(case: &Case, stream: &Stream) {
            case.check::<T, T>(stream);
        }
        let case = Case { reduction, smoothing, placement, has_bias, has_dloss, adds, ..case(&rows, width, classes, chunk) };
        streams().iter().for_each(|stream| for_each_float!(check(&case, stream)));
    }
}

#[test]
fn whole_tiles_a_wide_vocabulary_and_empty_axes() {
    for stream in streams() {
        Case { has_bias: true, ..case(&[300], 32, 131, 128) }.check::<bf16, f32>(&stream);
        case(&[20], 8, 4099, 18).check::<f16, f16>(&stream);
        for (rows, width, classes) in [(0, 8, 5), (4, 0, 5), (0, 8, 0)] {
            Case { reduction: Reduction::Sum, ..case(&[rows], width, classes, 3) }
                .check::<bf16, bf16>(&stream);
        }
    }
}

/// In bf16, a sum of ones stops at 256.
#[test]
fn a_16_bit_gradient_of_many_chunks_is_rounded_once() -> Result<()> {
    let stream = streams().pop().unwrap();
    let (x, weight, targets) =
        (stream.upload(&[bf16::ONE; 300], [300, 1])?, stream.zeros([2, 1])?, stream.zeros::<u32>([300])?);
    let op = CrossEntropy::new().reduction(Reduction::Sum).gradient_scale(2.0).linear().chunk_rows(1);
    assert_eq!(
        Array::download(&stream, &op.forward_backward(&stream, &x, &weight, &targets)?.1.dweight).values,
        [-300.0, 300.0]
    );
    Ok(())
}

#[test]
fn small_gradients_of_f16_logits_do_not_underflow() -> Result<()> {
    for stream in streams() {
        let (x, weight, targets) =
            (stream.upload(&[f16::ONE], [1, 1])?, stream.zeros([4, 1])?, stream.zeros::<u32>([1])?);
        let (mut loss, mut dweight, scale) =
            (stream.zeros([])?, stream.zeros::<f32>([4, 1])?, 2f32.powi(-30));
        let wanted = LinearGradientsMut::new().dweight(&mut dweight);
        CrossEntropy::new()
            .gradient_scale(scale.into())
            .linear()
            .forward_backward_into(&stream, &x, &weight, &targets, &mut loss, wanted)?;
        assert_eq!(stream.download(&dweight)?, [-0.75, 0.25, 0.25, 0.25].map(|it| it * scale));
    }
    Ok(())
}

#[test]
fn the_scratch_is_within_a_gibibyte_and_far_from_all_the_logits() -> Result<()> {
    for stream in streams() {
        for [rows, width, classes] in
            [[16384, 4096, 128_256], [65536, 2304, 256_000], [16384, 768, 50257], [8192, 1024, 151_936]]
        {
            let plan = stream.plan(|| {
                let (x, weight) = (stream.empty::<bf16>([rows, width])?, stream.empty([classes, width])?);
                CrossEntropy::new().ignore_index(IGNORED).linear().forward_backward(
                    &stream,
                    &x,
                    &weight,
                    &stream.empty::<i64>([rows])?,
                )
            })?;
            assert!(
                plan.scratch_bytes() <= (1 << 30).min(rows * classes),
                "{rows} x {classes}: {}",
                plan.scratch_bytes()
            );
        }
    }
    Ok(())
}

#[test]
fn bad_operands_are_refused_and_a_bad_target_is_reported() -> Result<()> {
    for stream in streams() {
        let (zeros, op) =
            (|shape: &[usize]| stream.zeros::<f32>(shape).unwrap(), CrossEntropy::new().linear());
        let (x, weight, targets) = (zeros(&[2, 3]), zeros(&[5, 3]), stream.upload(&[1u32, 5], [2])?);
        assert_refused(op.forward(&stream, &zeros(&[]), &weight, &targets), OP, "x");
        assert_refused(op.forward(&stream, &x, weight.t(), &targets), OP, "weight");
        assert_refused(op.forward(&stream, &zeros(&[3, 3]), &weight, &targets), OP, "targets");
        assert_refused(op.bias(&zeros(&[3])).forward(&stream, &x, &weight, &targets), OP, "bias");
        assert_refused(
            op.bias(&stream.zeros::<f16>([5])?).forward(&stream, &x, &weight, &targets),
            OP,
            "bias",
        );
        assert_refused(op.chunk_rows(0).forward(&stream, &x, &weight, &targets), OP, "chunk_rows");
        let (mut loss, mut wrong) = (zeros(&[]), zeros(&[3, 5]));
        let wanted = LinearGradientsMut::new().dweight(&mut wrong);
        assert_refused(
            op.forward_backward_into(&stream, &x, &weight, &targets, &mut loss, wanted),
            OP,
            "dweight",
        );
        op.chunk_rows(1).forward(&stream, &x, &weight, &targets)?;
        assert_out_of_range(&stream, [OP, "targets"], 5, 5);
    }
    Ok(())
}

/// A Llama's head, whose weight's gradient is too large to sum in f32, beside the separate ops.
#[test]
#[ignore = "needs a GPU"]
fn huge_head_matches_the_separate_ops() {
    huge(|stream| {
        let ([rows, width, classes], loss) =
            ([3000, 1024, 128_256], CrossEntropy::new().reduction(Reduction::None).label_smoothing(0.1));
        let [x, weight] = [(rows, 1.0), (classes, 0.05)].map(|(len, deviation)| {
            let mut tensor = stream.empty::<bf16>([len, width]).unwrap();
            fill_normal(stream, 0.0, deviation, &Philox::new(1, len as u64), &mut tensor)
                .map(|()| tensor)
                .unwrap()
        });
        let (ids, loss) =
            (stream.upload(&targets(rows, classes), [rows]).unwrap(), loss.ignore_index(IGNORED));
        let (fused, gradients) = loss.linear().forward_backward(stream, &x, &weight, &ids).unwrap();
        let apart = loss.forward_backward(stream, &matmul(stream, &x, weight.t()).unwrap(), &ids).unwrap();
        assert!(bits(stream, &fused) == bits(stream, &apart.loss));
        let products = [
            matmul(stream, &apart.dlogits, &weight).unwrap(),
            matmul(stream, apart.dlogits.t(), &x).unwrap(),
        ];
        for (got, want) in [gradients.dx, gradients.dweight].iter().zip(&products) {
            let norm = |x: &Tensor<bf16>| {
                stream.download(&GlobalNorm::new().include(x).forward(stream).unwrap()).unwrap()[0]
            };
            assert!(norm(&sub(stream, got, want).unwrap()) < norm(want) / 128.0);
        }
    });
}
