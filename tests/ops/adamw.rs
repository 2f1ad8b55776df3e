use crate::support::{
    Array, Coverage, Families, Placed, Placement, Tolerance, any_placement, assert_refused, bits,
    cover_on_each_device, for_each_float, huge, seeded, streams,
};
use proptest::prelude::*;
use proptest::sample::select;
use warpsmith::*;

pub const FAMILIES: &[&str] = &["adamw", "adamw_many"];

const RATE: f64 = 0.25;
const DECAY: f64 = 0.125;
const EPS: f64 = 1e-3;

/// The new weights and moments.
fn reference(
    [weights, m, v]: &[Array; 3],
    gradient: &Array,
    [beta1, beta2]: [f64; 2],
    step: u64,
) -> [Array; 3] {
    let m = m.zip(gradient, |m, g| beta1 * m + (1.0 - beta1) * g);
    let v = v.zip(gradient, |v, g| beta2 * v + (1.0 - beta2) * g * g);
    let unbiased = |mean: f64, beta: f64| mean / -(beta.ln() * step as f64).exp_m1();
    let direction = m.zip(&v, |m, v| unbiased(m, beta1) / (unbiased(v, beta2).sqrt() + EPS));
    [weights.zip(&direction, |weight, direction| weight * (1.0 - RATE * DECAY) - RATE * direction), m, v]
}

fn random_state<R: Float>(shape: &[usize]) -> [Array; 3] {
    let [weights, m, v] = [1, 2, 3].map(|seed| Array::random::<R>(shape, seed));
    [weights, m, v.map(|v| v.abs() + 0.5).rounded::<R>()]
}

fn optimiser<'a>() -> AdamW<'a> {
    AdamW::new().rate(RATE).weight_decay(DECAY).eps(EPS)
}

fn check<G: Float>(
    coverage: &Coverage,
    shape: &[usize],
    placements: [Placement; 2],
    betas: [f64; 2],
    step: u64,
) {
    let stream = coverage.stream;
    let context = format!("{} {} {shape:?} {placements:?} {betas:?} {step}", stream.device(), G::DTYPE);
    let (state, gradient) = (random_state::<G::Accumulator>(shape), Array::random::<G>(shape, 4));
    let placed = Placed::<G>::new(stream, &gradient, placements[0]);
    let [mut weights, mut m, mut v] = state.each_ref().map(|array| Placed::new(stream, array, placements[1]));
    let adamw = optimiser().betas(betas[0], betas[1]).step(step);
    coverage.run(|| adamw.update(stream, placed.view(), weights.view_mut(), m.view_mut(), v.view_mut()));
    for (got, want) in [weights, m, v].iter().zip(reference(&state, &gradient, betas, step)) {
        got.read(stream).assert_close(&want, Tolerance::of::<G::Accumulator>(1.0), &context);
    }
}

#[test]
fn every_kernel_matches_the_reference() {
    cover_on_each_device(&Families(FAMILIES), |coverage| {
        // The longest is packed, with a tail.
        for shape in [&[][..], &[0, 3], &[5, 8], &[1079], &[66_003]] {
            for_each_float!(check(coverage, shape, [Placement::Dense; 2], [0.9, 0.95], 5));
        }
        let shapes: [&[usize]; 7] = [&[], &[0, 3], &[5, 8], &[1024], &[2051], &[3, 1000], &[1]];
        let tensors = Vec::from_iter(
            shapes.into_iter().flat_map(|shape| [Placement::Dense, Placement::Shifted].map(|it| (shape, it))),
        );
        for_each_float!(check_many(coverage, &tensors, 1));
    });
}

/// All `tensors` together take so many `launches`, and get the bits that each would alone.
fn check_many<G: Float>(coverage: &Coverage, tensors: &[(&[usize], Placement)], launches: usize) {
    let (stream, adamw) = (coverage.stream, optimiser().step(3));
    let gradients = Vec::from_iter(
        tensors
            .iter()
            .zip(4..)
            .map(|(&(shape, it), seed)| Placed::<G>::new(stream, &Array::random::<G>(shape, seed), it)),
    );
    let state = |&(shape, it): &(&[usize], _)| {
        random_state::<G::Accumulator>(shape).each_ref().map(|array| Placed::new(stream, array, it))
    };
    let [mut together, mut alone] = [(); 2].map(|()| Vec::from_iter(tensors.iter().map(state)));
    let mut update_all = || {
        let all = gradients.iter().zip(&mut together);
        let all = all.fold(AdamWTensors::new(), |all, (gradient, [weights, m, v])| {
            all.include(gradient.view(), weights.view_mut(), m.view_mut(), v.view_mut())
        });
        adamw.update_all(stream, all)
    };
    assert_eq!(stream.plan(&mut update_all).unwrap().kernels().count(), launches);
    coverage.run(update_all);
    for (gradient, [weights, m, v]) in gradients.iter().zip(&mut alone) {
        adamw.update(stream, gradient.view(), weights.view_mut(), m.view_mut(), v.view_mut()).unwrap();
    }
    for (together, alone) in together.as_flattened().iter().zip(alone.as_flattened()) {
        assert_eq!(together.read(stream).values, alone.read(stream).values);
    }
}

#[test]
fn many_tensors_take_a_launch_for_each_512_and_one_for_each_with_gaps() {
    for stream in streams() {
        let (coverage, shapes) = (Coverage::new(&stream), [[3], [8], [5]]);
        let tensors = Vec::from_iter((0..513).map(|i| (&shapes[i % 3][..], Placement::Dense)));
        check_many::<f32>(&coverage, &tensors, 2);
        check_many::<bf16>(
            &coverage,
            &[(&[5, 8], Placement::Transposed), (&[5, 8], Placement::Padded), (&[4], Placement::Dense)],
            2,
        );
        check_many::<f32>(&coverage, &[], 0);
    }
}

#[test]
fn many_tensors_may_differ_in_type_and_none_is_updated_if_one_is_refused() -> Result<()> {
    for stream in streams() {
        let state = || [(); 3].map(|()| stream.zeros::<f32>([1030]).unwrap());
        let ([mut w0, mut m0, mut v0], [mut w1, mut m1, mut v1]) = (state(), state());
        let (wide, narrow) =
            (stream.upload(&[1.0f32; 1030], [1030])?, stream.upload(&[-bf16::ONE; 1030], [1030])?);
        let (mut halves, mut brains) = (stream.zeros::<f16>([1030])?, stream.zeros::<bf16>([1030])?);
        for len in [1029, 1030] {
            let tensors =
                AdamWTensors::new().include_rounding(&narrow, &mut w0, &mut m0, &mut v0, &mut halves);
            let tensors =
                tensors.include_rounding(wide.slice(0, ..len)?, &mut w1, &mut m1, &mut v1, &mut brains);
            match AdamW::new().rate(0.5).update_all(&stream, tensors) {
                refused if len < 1030 => assert_refused(refused, "adamw", "gradient"),
                done => done?,
            }
        }
        assert_eq!(Array::download(&stream, &halves).values, [0.5; 1030]);
        assert_eq!(Array::download(&stream, &brains).values, [-0.5; 1030]);
    }
    Ok(())
}

proptest! {
    #![proptest_config(seeded(40))]
    #[test]
    fn any_view_and_step(
        shape in prop::collection::vec(select(&[1usize, 3, 4, 8][..]), 0..4),
        placements in prop::array::uniform(any_placement()),
        betas in prop::array::uniform(select(&[0.0, 0.5, 0.9, 0.999, 0.999_999][..])),
        step in select(&[1u64, 2, 1000, 1 << 40][..]),
    ) {
        for stream in streams() {
            for_each_float!(check(&Coverage::new(&stream), &shape, placements, betas, step));
        }
    }
}

#[test]
fn the_16_bit_copy_is_the_new_weights_rounded() {
    fn check<G: Float<Accumulator = f32>, T: Float>(stream: &Stream, placement: Placement) {
        let (shape, place) = ([5, 24], |array: &Array| Placed::new(stream, array, Placement::Dense));
        let (state, gradient) = (random_state::<f32>(&shape), Array::random::<G>(&shape, 4));
        let ([mut weights, mut m, mut v], placed) =
            (state.each_ref().map(place), Placed::<G>::new(stream, &gradient, placement));
        let mut rounded = Placed::<T>::output(stream, &shape, placement);
        optimiser()
            .update_rounding(
                stream,
                placed.view(),
                weights.view_mut(),
                m.view_mut(),
                v.view_mut(),
                rounded.view_mut(),
            )
            .unwrap();
        let [want, ..] = reference(&state, &gradient, [0.9, 0.999], 1);
        weights.read(stream).assert_close(&want, Tolerance::of::<f32>(1.0), "weights");
        assert_eq!(rounded.read(stream).values, weights.read(stream).rounded::<T>().values);
    }
    for stream in streams() {
        for placement in Placement::ALL {
            check::<f32, bf16>(&stream, placement);
            check::<bf16, bf16>(&stream, placement);
            check::<f16, f16>(&stream, placement);
        }
    }
}

#[test]
fn a_graph_clips_and_follows_the_rate_and_the_step() -> Result<()> {
    for stream in streams() {
        let (s, mut want) = (&stream, random_state::<f32>(&[100]));
        let upload =
            |state: &[Array; 3]| state.each_ref().map(|array| s.upload(&array.elements(), [100]).unwrap());
        let ([mut weights, mut m, mut v], mut direct) = (upload(&want), upload(&want));
        let (mut gradient, mut rate, mut step) =
            (s.zeros::<f16>([100])?, s.zeros::<f32>([1])?, s.zeros::<f32>([])?);
        let (graph, norm) = s.capture(|| {
            add_scalar_into(s, InPlace, 1.0, &mut step)?;
            let norm = GlobalNorm::from_iter([&gradient]).forward(s)?;
            let adamw = optimiser().rate_from(&rate).step_from(&step).gradient_scale(0.25).clip(&norm, 2.0);
            adamw.update(s, &gradient, &mut weights, &mut m, &mut v).map(|()| norm)
        })?;
        s.upload_into(&[RATE as f32], &mut rate)?;
        // The second gradient is short enough to be left as it is.
        for (number, size) in [(1, 8.0), (2, 0.25), (3, 64.0)] {
            let values = Array::random::<f16>(&[100], number).map(|g| g * size).rounded::<f16>();
            s.upload_into(&values.elements(), &mut gradient)?;
            graph.replay(s)?;
            let length = values.values.iter().map(|g| g * g).sum::<f64>().sqrt() / 4.0;
            want = reference(
                &want,
                &values.map(|g| g / 4.0 * (2.0 / (length + 1e-6)).min(1.0)),
                [0.9, 0.999],
                number,
            );
            let [w2, m2, v2] = &mut direct;
            optimiser()
                .step(number)
                .gradient_scale(0.25)
                .clip(&norm, 2.0)
                .update(s, &gradient, w2, m2, v2)?;
        }
        for ((got, want), direct) in [weights, m, v].iter().zip(want).zip(direct) {
            Array::download(s, got).assert_close(&want, Tolerance::of::<f32>(1.0), "three steps");
            assert!(bits(s, got) == bits(s, &direct), "settings on the host give other bits");
        }
    }
    Ok(())
}

#[test]
fn a_step_on_the_device_below_1_counts_as_1() -> Result<()> {
    for s in &streams() {
        let (gradient, step) = (s.upload(&[3.0f32, 0.0, f32::NAN], [3])?, s.zeros::<f32>([])?);
        let (mut weights, mut m, mut v) = (s.zeros([3])?, s.zeros([3])?, s.zeros([3])?);
        AdamW::new().rate(1.0).step_from(&step).update(s, &gradient, &mut weights, &mut m, &mut v)?;
        let want = Array::new(&[3], vec![-1.0, 0.0, f64::NAN]);
        Array::download(s, &weights).assert_close(&want, Tolerance::of::<f32>(0.0), "weights");
    }
    Ok(())
}

#[test]
fn the_global_norm_of_views_of_any_size() -> Result<()> {
    for s in &streams() {
        let arrays = [&[][..], &[3, 0], &[7, 9], &[40_001]].map(|shape| Array::random::<bf16>(shape, 1));
        let want = (2.0 * arrays.iter().flat_map(|array| &array.values).map(|x| x * x).sum::<f64>()).sqrt();
        let norms = Placement::ALL.map(|placement| {
            let narrow = arrays.each_ref().map(|array| Placed::<bf16>::new(s, array, placement));
            let wide = arrays.each_ref().map(|array| Placed::<f32>::new(s, array, placement));
            let norm = wide
                .iter()
                .map(Placed::view)
                .fold(narrow.iter().map(Placed::view).collect(), GlobalNorm::include);
            s.download(&norm.forward(s).unwrap()).unwrap()[0]
        });
        assert!(
            norms == [norms[0]; 5] && (f64::from(norms[0]) / want - 1.0).abs() < 1e-6,
            "{norms:?}, {want}"
        );

        assert_eq!(s.download(&GlobalNorm::<f32>::new().forward(s)?)?, [0.0]);
        // Each square overflows f16.
        let large = s.upload(&[f16::from_f32(300.0); 16], [16])?;
        assert!((s.download(&GlobalNorm::from_iter([&large]).forward(s)?)?[0] - 1200.0).abs() < 1e-3);
        assert_refused(
            GlobalNorm::from_iter([&large]).forward_into(s, &mut s.zeros([2])?),
            "global_norm",
            "norm",
        );
    }
    Ok(())
}

#[test]
fn a_refused_call_writes_nothing() -> Result<()> {
    for s in &streams() {
        let [gradient, mut weights, mut m, mut v, mut wide] =
            [(); 5].map(|()| s.upload(&[7.0f32; 2], [2]).unwrap());
        let (adamw, double) = (AdamW::new(), s.zeros::<f64>([])?);
        let refused = [
            (adamw.rate(-1.0), "rate"),
            (adamw.rate(1e39), "rate"),
            (adamw.rate_from(&gradient), "rate"),
            (adamw.step(0), "step"),
            (adamw.step_from(&double), "step"),
            (adamw.betas(1.0, 0.5), "beta1"),
            (adamw.betas(0.5, f64::NAN), "beta2"),
            (adamw.eps(-1e-8), "eps"),
            (adamw.weight_decay(f64::INFINITY), "weight_decay"),
            (adamw.gradient_scale(f64::NAN), "gradient_scale"),
            (adamw.clip(&gradient, 1.0), "norm"),
            (adamw.clip(gradient.select(0, 0)?, -1.0), "max_norm"),
        ];
        for (adamw, operand) in refused {
            assert_refused(adamw.update(s, &gradient, &mut weights, &mut m, &mut v), "adamw", operand);
        }
        assert_refused(
            adamw.update(s, gradient.slice(0, ..1)?, &mut weights, &mut m, &mut v),
            "adamw",
            "gradient",
        );
        assert_refused(adamw.update(s, &gradient, &mut weights, &mut m, &mut s.zeros([3])?), "adamw", "v");
        assert_refused(
            adamw.update_rounding(s, &gradient, &mut weights, &mut m, &mut v, &mut wide),
            "adamw",
            "rounded",
        );
        assert_eq!([weights, m, v, wide].map(|tensor| s.download(&tensor).unwrap()), [[7.0; 2]; 4]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn huge_tensors_are_updated_to_their_end() {
    huge(|s| {
        const LEN: usize = (1 << 31) + 5;
        let gradient = s.upload(&[f16::ONE], [1]).unwrap();
        let [mut weights, mut m, mut v] = [(); 3].map(|()| s.zeros::<f32>([LEN]).unwrap());
        AdamW::new()
            .rate(1.0)
            .update(s, gradient.broadcast([LEN]).unwrap(), &mut weights, &mut m, &mut v)
            .unwrap();
        let norm = s.download(&GlobalNorm::from_iter([&weights]).forward(s).unwrap()).unwrap()[0];
        assert!((norm / (LEN as f32).sqrt() - 1.0).abs() < 1e-5, "{norm}");
        let end = s.download(weights.slice(0, LEN - 9..).unwrap()).unwrap();
        assert!(end.iter().all(|weight| (weight + 1.0).abs() < 1e-5), "{end:?}");
    });
}
