use crate::support::{
    Array, Coverage, Families, Placed, Placement, Tolerance, any_placement, assert_out_of_range,
    assert_refused, bits, cover_on_each_device, random_bits, seeded, streams,
};
use proptest::prelude::*;
use warpsmith::*;

pub const FAMILIES: &[&str] = &["route", "expert_groups", "combine_experts", "combine_experts_backward"];

/// The weights of the `chosen` experts.
fn weights_of(logits: &[f64], chosen: &[usize], [sigmoid, renormalize]: [bool; 2]) -> Vec<f64> {
    let score = |logit: &f64| if sigmoid { 1.0 / (1.0 + (-logit).exp()) } else { logit.exp() };
    let total = match (renormalize, sigmoid) {
        (true, _) => chosen.iter().map(|&expert| score(&logits[expert])).sum(),
        (false, true) => 1.0,
        (false, false) => logits.iter().map(score).sum(),
    };
    chosen.iter().map(|&expert| score(&logits[expert]) / total).collect()
}

fn check_router<T: Float>(
    coverage: &Coverage,
    [tokens, experts, k]: [usize; 3],
    options: [bool; 2],
    placement: Placement,
) {
    // Coarse logits have ties.
    let (stream, logits) =
        (coverage.stream, Array::random::<T>(&[tokens, experts], 1).map(|logit| (logit * 8.0).round() / 4.0));
    let (router, dweights) =
        (Router::new(k).sigmoid(options[0]).renormalize(options[1]), Array::random::<f32>(&[tokens, k], 2));
    let (placed, placed_dweights) =
        (Placed::<T>::new(stream, &logits, placement), Placed::new(stream, &dweights, placement));
    let (mut ids, mut weights) =
        (Placed::output(stream, &[tokens, k], placement), Placed::output(stream, &[tokens, k], placement));
    let mut dlogits = Placed::output(stream, &[tokens, experts], placement);
    coverage.run(|| router.forward_into(stream, placed.view(), ids.view_mut(), weights.view_mut()));
    coverage.run(|| router.backward_into(stream, placed_dweights.view(), placed.view(), dlogits.view_mut()));

    let (mut want_ids, mut want_weights, mut want_dlogits) = (Vec::new(), Vec::new(), Vec::new());
    for (logits, dweights) in logits.rows().zip(dweights.rows()) {
        let mut chosen = Vec::from_iter(0..experts);
        chosen.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).unwrap());
        want_ids.extend(chosen[..k].iter().map(|&expert| expert as u32));
        want_weights.extend(weights_of(logits, &chosen[..k], options));
        let loss = |expert: usize, step: f64| -> f64 {
            let mut moved = logits.to_vec();
            moved[expert] += step;
            weights_of(&moved, &chosen[..k], options)
                .iter()
                .zip(dweights)
                .map(|(weight, dweight)| weight * dweight)
                .sum()
        };
        want_dlogits.extend((0..experts).map(|expert| (loss(expert, 1e-5) - loss(expert, -1e-5)) / 2e-5));
    }
    let context = format!("{k} of {experts}, {options:?}, {placement:?} on {}", stream.device());
    assert_eq!(ids.elements(stream), want_ids, "{context}");
    weights.read(stream).assert_close(
        &Array::new(&[tokens, k], want_weights),
        Tolerance::of::<f32>(0.0),
        &context,
    );
    dlogits.read(stream).assert_close(
        &Array::new(&[tokens, experts], want_dlogits),
        Tolerance::of::<T>(1.0),
        &context,
    );
}

fn check_groups<T: Float>(
    coverage: &Coverage,
    [tokens, experts, k]: [usize; 3],
    width: usize,
    placement: Placement,
) {
    let (stream, len) = (coverage.stream, tokens * k);
    let choices =
        Vec::from_iter(random_bits::<u8>(&[len], 1).iter().map(|&id| i64::from(id).pow(2) % experts as i64));
    let placed = Placed::holding(stream, &[tokens, k], &choices, placement);
    let groups = coverage.run(|| ExpertGroups::new(stream, placed.view(), experts));
    let mut order = Vec::from_iter(0..len);
    order.sort_by_key(|&choice| choices[choice]);
    let offsets = (0..=experts as i64).map(|expert| choices.iter().filter(|&&id| id < expert).count() as u32);
    assert_eq!(stream.download(groups.offsets()).unwrap(), Vec::from_iter(offsets));
    assert_eq!(
        stream.download(groups.tokens()).unwrap(),
        Vec::from_iter(order.iter().map(|choice| (choice / k) as u32))
    );
    let rows = stream.download(groups.rows()).unwrap();
    assert!(order.iter().enumerate().all(|(row, &choice)| rows[choice] as usize == row));

    let (x, dy, weights) = (
        Array::random::<T>(&[len, width], 2),
        Array::random::<T>(&[tokens, width], 3),
        Array::random::<f32>(&[tokens, k], 4),
    );
    let [placed_x, placed_dy, mut sum] =
        [&x, &dy, &dy].map(|array| Placed::<T>::new(stream, array, placement));
    let (placed_weights, mut dweights) =
        (Placed::new(stream, &weights, placement), Placed::output(stream, &[tokens, k], placement));
    let mut dx = Placed::output(stream, &x.shape, placement);
    let (x_view, weights_view) = (placed_x.view(), placed_weights.view());
    let y = coverage.run(|| groups.combine(stream, x_view, weights_view));
    coverage.run(|| groups.combine_into(stream, x_view, weights_view, Accumulate(sum.view_mut())));
    coverage.run(|| {
        groups.combine_backward_into(
            stream,
            placed_dy.view(),
            x_view,
            weights_view,
            dx.view_mut(),
            dweights.view_mut(),
        )
    });

    let [mut want_y, mut want_dx, mut want_dweights] = [&dy, &x, &weights].map(|like| like.map(|_| 0.0));
    for (choice, column) in (0..len).flat_map(|choice| (0..width).map(move |column| (choice, column))) {
        let (of_row, of_token) = (rows[choice] as usize * width + column, choice / k * width + column);
        want_y.values[of_token] += weights.values[choice] * x.values[of_row];
        want_dx.values[of_row] = weights.values[choice] * dy.values[of_token];
        want_dweights.values[choice] += x.values[of_row] * dy.values[of_token];
    }
    let (tolerance, context) =
        (Tolerance::of::<T>(1.0), format!("{tokens} x {k} x {width}, {placement:?} on {}", stream.device()));
    Array::download(stream, &y).assert_close(&want_y, tolerance, &context);
    sum.read(stream).assert_close(&want_y.zip(&dy, |a, b| a + b), tolerance, &context);
    dx.read(stream).assert_close(&want_dx, tolerance, &context);
    dweights.read(stream).assert_close(&want_dweights, Tolerance::of::<f32>((width as f64).sqrt()), &context);
}

#[test]
fn every_kernel_matches_the_reference() {
    fn check<T: Float>(coverage: &Coverage) {
        for options in [[false, false], [false, true], [true, false], [true, true]] {
            check_router::<T>(coverage, [6, 130, 8], options, Placement::Dense);
        }
        check_router::<T>(coverage, [2, 32, 32], [false; 2], Placement::Dense);
        check_groups::<T>(coverage, [3, 7, 6], 2100, Placement::Padded);
    }
    cover_on_each_device(&Families(FAMILIES), |coverage| {
        [check::<f16>, check::<bf16>, check::<f32>].iter().for_each(|check| check(coverage));
        check_groups::<bf16>(coverage, [1100, 3, 5], 1, Placement::Dense);
    });
}

#[test]
fn any_logits_give_distinct_experts() -> Result<()> {
    let (nan, low) = (f32::NAN, f32::NEG_INFINITY);
    for stream in streams() {
        let logits = stream.upload(
            [[nan; 4], [0.0, low, low, low], [low; 4], [1.0, 2.0, -nan, 0.0]].as_flattened(),
            [4, 4],
        )?;
        let routing = Router::new(2).renormalize(true).forward(&stream, &logits)?;
        assert_eq!(stream.download(&routing.experts)?, [0, 1, 0, 1, 0, 1, 2, 1]);
        assert_eq!(stream.download(routing.weights.select(0, 1)?)?, [1.0, 0.0]);
    }
    Ok(())
}

#[test]
fn a_choice_that_is_out_of_range_is_reported_and_is_in_no_group() -> Result<()> {
    for stream in streams() {
        let groups = ExpertGroups::new(&stream, &stream.upload(&[1, -1, 0, 1], [2, 2])?, 2)?;
        assert_out_of_range(&stream, ["expert_groups", "choices"], -1, 2);
        assert_eq!(
            (stream.download(groups.offsets())?, stream.download(groups.rows())?),
            (vec![0, 1, 3], vec![1, 3, 0, 2])
        );
    }
    Ok(())
}

/// A layer of six experts in each kind of weight, in which each token takes two.
fn layers(
    stream: &Stream,
    x: View<bf16>,
    logits: View<f32>,
    weights: &Tensor<bf16>,
) -> Result<[Tensor<bf16>; 3]> {
    let routing = Router::new(2).renormalize(true).forward(stream, logits)?;
    let groups = ExpertGroups::new(stream, &routing.experts, 6)?;
    let (rows, op) =
        (embedding(stream, x, groups.tokens())?, GroupedMatmul::new(groups.offsets()).batch_invariant(true));
    let (in_fp8, in_int4) = (
        quantize_fp8(stream, weights, Scaling::Blocks)?,
        QuantizedWeight::quantize(stream, weights, IntFormat::int4())?,
    );
    let results = [
        op.gated(Activation::Silu).forward(stream, &rows, weights, weights.t())?,
        op.forward_fp8(stream, &quantize_fp8(stream, &rows, Scaling::RowBlocks)?, &in_fp8)?,
        op.forward_quantized(stream, &rows, &in_int4)?,
    ];
    let [plain, fp8, int4] = results.map(|rows| groups.combine(stream, &rows, &routing.weights));
    Ok([plain?, fp8?, int4?])
}

#[test]
fn one_graph_serves_any_routing_and_a_token_has_the_bits_that_it_has_alone() -> Result<()> {
    for stream in streams() {
        let random = |shape: &[usize], seed| {
            stream.upload(&Array::random::<bf16>(shape, seed).elements::<bf16>(), shape)
        };
        let (x, weights, mut logits) =
            (random(&[150, 144], 1)?, random(&[6, 144, 144], 2)?, stream.zeros([150, 6])?);
        let (graph, results) = stream.capture(|| layers(&stream, x.view(), logits.view(), &weights))?;
        for new in [Array::random::<f32>(&[150, 6], 3).elements(), [0.0, 0.0, 1.0, 0.0, 0.0, 2.0].repeat(150)]
        {
            stream.upload_into(&new, &mut logits)?;
            graph.replay(&stream)?;
            let alone = layers(&stream, x.slice(0, 140..141)?, logits.slice(0, 140..141)?, &weights)?;
            for (all, alone) in results.iter().zip(&alone) {
                assert!(bits(&stream, all.select(0, 140)?) == bits(&stream, alone));
                assert!(
                    Array::download(&stream, alone)
                        .values
                        .iter()
                        .all(|value| value.is_finite() && *value != 0.0)
                );
            }
        }
    }
    Ok(())
}

#[test]
fn bad_arguments_are_refused() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let (logits, choices) = (stream.zeros::<f32>([3, 40])?, stream.zeros::<u32>([3, 2])?);
    for (k, experts) in [(0, 40), (33, 40), (5, 4)] {
        assert_refused(Router::new(k).forward(&stream, logits.slice(1, ..experts)?), "router", "k");
    }
    assert_refused(Router::new(1).forward(&stream, logits.select(0, 0)?), "router", "logits");
    assert_refused(Router::new(1).forward(&stream, &stream.zeros::<f64>([3, 4])?), "router", "logits");
    assert_refused(Router::new(2).backward(&stream, &logits, &logits), "router_backward", "dweights");
    assert_refused(ExpertGroups::new(&stream, choices.select(0, 0)?, 4), "expert_groups", "choices");
    assert_refused(ExpertGroups::new(&stream, &choices, 0), "expert_groups", "experts");
    let groups = ExpertGroups::new(&stream, &choices, 4)?;
    assert_refused(groups.combine(&stream, &logits, logits.slice(1, ..2)?), "combine_experts", "x");
    assert_refused(groups.combine(&stream, logits.reshape([6, 20])?, &logits), "combine_experts", "weights");
    Ok(())
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn any_size_in_any_layout(
        (tokens, experts, k, width) in (0usize..20, 1usize..70, 1usize..10, 0usize..50),
        options: [bool; 2],
        placement in any_placement(),
    ) {
        for stream in streams() {
            check_router::<bf16>(&Coverage::new(&stream), [tokens, experts, k.min(experts)], options, placement);
            check_groups::<f16>(&Coverage::new(&stream), [tokens, experts, k], width, placement);
        }
    }
}
