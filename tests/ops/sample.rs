use crate::support::{
    Array, Coverage, Families, Placed, Placement, any_placement, assert_refused, cover_on_each_device,
    for_each_float, is_quick, seeded, streams,
};
use proptest::prelude::*;
use warpsmith::*;

pub const FAMILIES: &[&str] = &["sample"];

#[derive(Clone, Copy, Debug)]
struct Settings {
    temperature: f64,
    top_k: usize,
    top_p: f64,
    min_p: f64,
}

const PLAIN: Settings = Settings { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0 };

impl Settings {
    fn on(self, sampler: Sampler) -> Sampler {
        sampler.temperature(self.temperature).top_k(self.top_k).top_p(self.top_p).min_p(self.min_p)
    }

    /// Each class's probability, by sorting.
    fn reference(&self, logits: &[f64]) -> Vec<f64> {
        let mut order = Vec::from_iter((0..logits.len()).filter(|&class| logits[class] > f64::NEG_INFINITY));
        order.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).unwrap());
        order.truncate(if self.top_k == 0 { usize::MAX } else { self.top_k });
        let weight = |class: usize| ((logits[class] - logits[order[0]]) / self.temperature).exp();
        let (total, mut before, mut kept) =
            (order.iter().map(|&class| weight(class)).sum::<f64>(), 0.0, vec![0.0; logits.len()]);
        for &class in &order {
            let is_kept = (before == 0.0 || before < self.top_p * total * (1.0 - 1e-6))
                && weight(class) >= self.min_p * (1.0 - 1e-6);
            (kept[class], before) = (if is_kept { weight(class) } else { 0.0 }, before + weight(class));
        }
        let total: f64 = kept.iter().sum();
        kept.iter().map(|weight| weight / total).collect()
    }
}

/// How often each class is drawn from one row, over so many steps.
fn counts<T: Float>(
    coverage: &Coverage,
    logits: &Array,
    settings: Settings,
    draws: usize,
    placement: Placement,
) -> Vec<usize> {
    let (stream, classes) = (coverage.stream, logits.values.len());
    let (placed, seed) = (Placed::<T>::new(stream, logits, placement), stream.upload(&[-7i64], []).unwrap());
    let steps = stream.upload(&Vec::from_iter(0..draws as u32), [draws]).unwrap();
    let rows = placed.view().broadcast([draws, classes]).unwrap();
    let drawn: Tensor<i64> = coverage.run(|| settings.on(Sampler::new(&seed, &steps)).forward(stream, rows));
    let mut counts = vec![0; classes];
    stream.download(&drawn).unwrap().into_iter().for_each(|class| counts[class as usize] += 1);
    counts
}

/// No class is drawn that should not be, and Pearson's statistic is within five standard deviations.
fn check<T: Float>(
    coverage: &Coverage,
    logits: &Array,
    settings: Settings,
    draws: usize,
    placement: Placement,
) {
    let logits = logits.rounded::<T>();
    let draws = if is_quick(coverage.stream) { 50 * draws } else { draws };
    let (want, got) =
        (settings.reference(&logits.values), counts::<T>(coverage, &logits, settings, draws, placement));
    let context =
        format!("{settings:?} of {} classes in {} on {}", want.len(), T::DTYPE, coverage.stream.device());
    assert_eq!((0..want.len()).find(|&class| want[class] == 0.0 && got[class] > 0), None, "{context}");
    // From the likeliest down, in bins that expect at least ten.
    let mut order = Vec::from_iter(0..want.len());
    order.sort_by(|&a, &b| want[b].total_cmp(&want[a]));
    let mut bins = vec![[0.0; 2]];
    let mut left = draws as f64;
    for class in order {
        if bins[bins.len() - 1][0] >= 10.0 && left >= 10.0 {
            bins.push([0.0; 2]);
        }
        let (expected, last) = (want[class] * draws as f64, bins.len() - 1);
        (bins[last], left) = ([bins[last][0] + expected, bins[last][1] + got[class] as f64], left - expected);
    }
    let statistic: f64 = bins.iter().map(|[expected, found]| (found - expected).powi(2) / expected).sum();
    let freedom = bins.len() as f64;
    assert!(
        statistic < freedom + 5.0 * (2.0 * freedom).sqrt() + 5.0,
        "{statistic} over {freedom} bins: {context}"
    );
}

fn logits_of(probabilities: &[f64]) -> Array {
    Array::new(&[probabilities.len()], probabilities.iter().map(|p| p.ln()).collect())
}

fn on_each_device(test: impl Fn(&Coverage)) {
    streams().iter().for_each(|stream| test(&Coverage::new(stream)));
}

#[test]
fn every_kernel_draws_from_the_filtered_softmax() {
    fn each_filter<T: Float>(coverage: &Coverage) {
        let logits = Array::random::<T>(&[77], 1).map(|logit| 2.0 * logit);
        for settings in [
            PLAIN,
            Settings { temperature: 0.7, top_p: 0.8, ..PLAIN },
            Settings { temperature: 3.0, top_k: 40, top_p: 0.3, ..PLAIN },
            Settings { temperature: 2.0, top_k: 12, min_p: 0.4, ..PLAIN },
        ] {
            check::<T>(coverage, &logits, settings, 300, Placement::Dense);
        }
    }
    cover_on_each_device(&Families(FAMILIES), |coverage| for_each_float!(each_filter(coverage)));
}

#[test]
fn a_vocabulary_of_many_warps() {
    on_each_device(|coverage| {
        let (classes, draws) = if is_quick(coverage.stream) { (128_256, 400) } else { (2001, 100) };
        let logits = Array::random::<f32>(&[classes], 2).map(|logit| 3.0 * logit);
        check::<f32>(coverage, &logits, Settings { top_p: 0.9, ..PLAIN }, draws, Placement::Dense);
        check::<bf16>(
            coverage,
            &logits,
            Settings { top_k: 50, top_p: 0.9, ..PLAIN },
            draws,
            Placement::Shifted,
        );
        check::<f32>(
            coverage,
            &logits,
            Settings { temperature: 9.0, top_k: 1500, ..PLAIN },
            draws,
            Placement::Shifted,
        );
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_row_with_more_classes_for_each_thread_than_there_are_threads() {
    let stream = crate::support::required_gpu().stream().unwrap();
    let logits = Array::random::<f32>(&[2_500_000], 3).map(|logit| 4.0 * logit);
    check::<f32>(&Coverage::new(&stream), &logits, Settings { top_p: 0.7, ..PLAIN }, 40, Placement::Dense);
}

#[test]
fn ties_and_exact_sums_at_the_cut_keep_two() {
    on_each_device(|coverage| {
        for settings in [Settings { top_k: 2, ..PLAIN }, Settings { top_p: 0.75, ..PLAIN }] {
            let logits = logits_of(&[0.5, 0.25, 0.25]);
            assert!((settings.reference(&logits.values)[1] - 1.0 / 3.0).abs() < 1e-12);
            check::<f32>(coverage, &logits, settings, 300, Placement::Dense);
        }
        check::<f16>(
            coverage,
            &logits_of(&[1.0; 300]),
            Settings { top_k: 45, ..PLAIN },
            300,
            Placement::Dense,
        );
    });
}

#[test]
fn rows_that_leave_one_choice() {
    on_each_device(|coverage| {
        let (hidden, cold) = (f64::NEG_INFINITY, Settings { temperature: 0.5, ..PLAIN });
        for (logits, settings, class) in [
            ([hidden, 0.0, hidden], PLAIN, 1),
            ([f64::NAN, -1e30, hidden], Settings { temperature: 1e38, top_k: 2, ..PLAIN }, 1),
            // The temperature comes before the filters.
            ([3.0, 2.0, 1.0], Settings { top_p: 0.8, ..cold }, 0),
            ([3.0, 2.0, 1.0], Settings { min_p: 0.2, ..cold }, 0),
            ([1.0, 2.0, 2.0], Settings { temperature: 0.0, ..PLAIN }, 1),
            ([1.0, 2.0, 2.0], Settings { top_p: 0.0, ..PLAIN }, 1),
            ([1.0, 2.0, 2.0], Settings { top_k: 1, ..PLAIN }, 1),
            ([1.0, 2.0, 2.1], Settings { temperature: 1e-44, ..PLAIN }, 2),
            ([1.0, 2.0, 2.1], Settings { min_p: 1.0, ..PLAIN }, 2),
            ([-3e38, 3e38, 0.0], PLAIN, 1),
            ([0.0, f64::INFINITY, f64::INFINITY], PLAIN, 1),
            ([hidden, f64::NAN, hidden], PLAIN, 0),
        ] {
            let counts =
                counts::<f32>(coverage, &Array::new(&[3], logits.into()), settings, 60, Placement::Dense);
            assert_eq!(counts[class], 60, "{logits:?} with {settings:?}");
        }
    });
}

#[test]
fn a_row_s_class_depends_on_its_own_seed_step_and_settings_alone() -> Result<()> {
    for stream in streams() {
        let (rows, logits) = (12, Array::random::<bf16>(&[12, 300], 4));
        let settings = |row: usize| Settings {
            temperature: [1.0, 0.0, 2.5][row % 3],
            top_k: [0, 9, 1000, 30][row % 4],
            top_p: [0.5, 1.0][row % 2],
            min_p: [0.0, 0.25][row / 6],
        };
        let each = |value: fn(Settings) -> f64| {
            stream.upload(&Vec::from_iter((0..rows).map(|row| value(settings(row)) as f32)), [rows])
        };
        let (temperatures, top_ps, min_ps) =
            (each(|it| it.temperature)?, each(|it| it.top_p)?, each(|it| it.min_p)?);
        let ids = |value: &dyn Fn(usize) -> usize| {
            stream.upload(&Vec::from_iter((0..rows).map(|row| value(row) as i32)), [rows])
        };
        let (top_ks, seeds, steps) =
            (ids(&|row| settings(row).top_k)?, ids(&|row| row % 5)?, ids(&|row| row * row)?);
        let sampler = Sampler::new(&seeds, &steps).temperature_from(&temperatures).top_k_from(&top_ks);
        let placed = Placed::<bf16>::new(&stream, &logits, Placement::Shifted);
        let together: Vec<u32> = stream
            .download(&sampler.top_p_from(&top_ps).min_p_from(&min_ps).forward(&stream, placed.view())?)?;
        let draw = |row, seed| {
            let sampler = settings(row).on(Sampler::new(seeds.select(0, seed)?, steps.select(0, row)?));
            Ok(stream.download(&sampler.forward(&stream, &copy(&stream, placed.view().select(0, row)?)?)?)?
                [0])
        };
        assert_eq!((0..rows).map(|row| draw(row, row)).collect::<Result<Vec<u32>>>()?, together);
        assert_ne!((0..rows).map(|row| draw(row, (row + 1) % rows)).collect::<Result<Vec<u32>>>()?, together);
    }
    Ok(())
}

#[test]
fn any_setting_on_the_device_gives_a_class() -> Result<()> {
    for stream in streams() {
        let odd = stream.upload(&[f32::NAN, -1.0, f32::INFINITY, 2.0], [4])?;
        let (logits, ks) = (
            stream.upload(&[f32::NEG_INFINITY, 1.0, 0.0], [3])?,
            stream.upload(&[-1, i32::MAX, i32::MIN, 3], [4])?,
        );
        let (sampler, rows) = (Sampler::new(&ks, &ks).top_k_from(&ks), logits.broadcast([4, 3])?);
        for sampler in [sampler.temperature_from(&odd), sampler.top_p_from(&odd), sampler.min_p_from(&odd)] {
            let classes: Vec<u32> = stream.download(&sampler.forward(&stream, rows)?)?;
            assert!(classes.iter().all(|class| (1..3).contains(class)), "{classes:?}");
        }
    }
    Ok(())
}

#[test]
fn bad_arguments_are_refused() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let (logits, two, three) =
        (stream.zeros::<f32>([2, 5])?, stream.zeros::<u32>([2])?, stream.zeros::<u32>([3])?);
    let (sampler, floats) = (Sampler::new(&two, &two), stream.zeros::<f32>([3])?);
    for (sampler, operand) in [
        (Sampler::new(&three, &two), "seeds"),
        (Sampler::new(&two, &three), "steps"),
        (sampler.temperature(-1.0), "temperature"),
        (sampler.temperature(f64::INFINITY), "temperature"),
        (sampler.temperature_from(&floats), "temperature"),
        (sampler.top_k_from(&three), "top_k"),
        (sampler.top_p(1.5), "top_p"),
        (sampler.min_p(f64::NAN), "min_p"),
    ] {
        assert_refused(sampler.forward::<f32, u32>(&stream, &logits), "sample", operand);
    }
    assert_refused(sampler.forward::<f32, u32>(&stream, logits.slice(1, ..0)?), "sample", "logits");
    assert_refused(
        sampler.forward_into(&stream, &logits, &mut stream.zeros::<u32>([3])?),
        "sample",
        "classes",
    );
    let none = two.slice(0, ..0)?;
    assert!(Sampler::new(none, none).forward::<f32, u32>(&stream, logits.slice(0, ..0)?)?.is_empty());
    Ok(())
}

proptest! {
    #![proptest_config(seeded(8))]

    #[test]
    fn any_settings(classes in 1usize..400, temperature in 0.2..4.0, top_k in 0usize..60, top_p in 0.05..1.2, min_p in -0.3..0.3, placement in any_placement()) {
        let settings = Settings { temperature, top_k, top_p: f64::min(top_p, 1.0), min_p: f64::max(min_p, 0.0) };
        on_each_device(|coverage| check::<f16>(coverage, &Array::random::<f16>(&[classes], 5), settings, 100, placement));
    }
}
