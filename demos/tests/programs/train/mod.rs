mod files;
mod loading;
mod model;
mod ranks;
mod saving;

use crate::support::{DEVICES, exits_with, program};
use model::{LAYERS, Model, POSITIONS, WIDTH, dot, random_tokens, softmax, spell};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::process::Command;
use tempfile::TempDir;
use warpsmith::{Device, Dropout, Philox};

const BATCH: usize = 2;
const CONTEXT: usize = 7;

/// The program, in `folder`. `flags` are separated by spaces.
fn train(folder: &TempDir, device: &str, flags: &str) -> Command {
    let mut train = program("train");
    train
        .current_dir(folder)
        .env("HF_HUB_OFFLINE", "1")
        .args(["--device", device])
        .args(flags.split_whitespace());
    train
}

/// The lines of the steps, and that of the sample.
fn lines(train: &mut Command) -> (Vec<Value>, Value) {
    let printed = exits_with(0, train.arg("--json")).stdout;
    let mut lines: Vec<Value> = printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let sample = lines.pop().unwrap();
    (lines, sample)
}

fn field<T: DeserializeOwned>(line: &Value, name: &str) -> T {
    serde_json::from_value(line[name].clone()).unwrap()
}

#[track_caller]
fn assert_close(found: f64, expected: f64, tolerance: f64, what: &str) {
    assert!((found - expected).abs() <= tolerance, "{what}: {found} is not within {tolerance} of {expected}");
}

/// The loss of the step in this `line`, for any weights, with the masks that the docs name.
fn loss_of(line: &Value, tokens: &[usize], p: f64, seed: u64) -> impl Fn(&Model) -> f64 {
    let (stream, len) = (Device::cpu().stream().unwrap(), 2 * LAYERS * BATCH * CONTEXT * WIDTH);
    let (dropout, ones) =
        (Dropout::new(p, Philox::new(seed, field::<u64>(line, "step") - 1)), vec![1.0; len]);
    let masks =
        stream.download(&dropout.forward(&stream, &stream.upload(&ones, [len]).unwrap()).unwrap()).unwrap();
    let starts: Vec<usize> = field(line, "starts");
    move |model| {
        let sequence = |(i, &start): (usize, &usize)| {
            let mask = |branch, element| masks[(branch * BATCH + i) * CONTEXT * WIDTH + element];
            let logits = model.logits(&tokens[start..][..CONTEXT], mask);
            logits
                .iter()
                .zip(&tokens[start + 1..])
                .map(|(row, &target)| -softmax(row)[target].ln())
                .sum::<f64>()
        };
        starts.iter().enumerate().map(sequence).sum::<f64>() / (BATCH * CONTEXT) as f64
    }
}

#[test]
fn each_replay_has_the_loss_of_its_own_batch_and_masks() {
    let (model, tokens) = (Model::new(), random_tokens(100));
    let folder = model.save(&tokens);
    for device in *DEVICES {
        let flags = format!("text.txt --model . --batch {BATCH} --context {CONTEXT} --dropout 0.3 --seed 5");
        let (steps, _) =
            lines(&mut train(&folder, device, &format!("{flags} --steps 3 --learning-rate 0 --sample 0")));
        assert!(steps.len() == 3 && steps[0]["starts"] != steps[1]["starts"], "{steps:?}");
        for step in &steps {
            assert_close(field(step, "loss"), loss_of(step, &tokens, 0.3, 5)(&model), 0.02, device);
        }
    }
}

/// The first moment after one step is a tenth of the clipped gradient. Along each parameter's, and along another
/// direction, the loss must have the slope that it predicts.
#[test]
fn a_step_follows_the_gradient_of_every_parameter() {
    let (model, tokens) = (Model::new(), random_tokens(100));
    let folder = model.save(&tokens);
    for device in *DEVICES {
        let flags =
            format!("text.txt --model . --batch {BATCH} --context {CONTEXT} --dropout 0.2 --sample 0");
        let flags =
            format!("{flags} --steps 1 --learning-rate 0.04 --warmup 4 --weight-decay 3 --out {device}");
        let step = &lines(&mut train(&folder, device, &flags)).0[0];
        let (loss, out) = (loss_of(step, &tokens, 0.2, 0), folder.path().join(device));
        let moments = Model::read(&out.join("checkpoint.safetensors"), "first_moment.");
        let updated = Model::read(&out.join("model.safetensors"), "transformer.");
        let (unmoved, scale) = (loss(&model), 10.0 * field::<f64>(step, "gradient_norm").max(1.0));

        for (name, (shape, before)) in &model.weights {
            let gradient: Vec<f64> = moments.weights[name].1.iter().map(|moment| moment * scale).collect();
            for direction in [&gradient, before] {
                let (length, mut moved) = (dot(direction, direction).sqrt(), model.clone());
                let values = &mut moved.weights.get_mut(name).unwrap().1;
                values.iter_mut().zip(direction).for_each(|(value, along)| *value += 1e-6 * along / length);
                let (slope, tolerance) =
                    ((loss(&moved) - unmoved) / 1e-6, 0.03 * dot(&gradient, &gradient).sqrt());
                assert_close(
                    dot(&gradient, direction) / length,
                    slope,
                    tolerance,
                    &format!("{device} {name}"),
                );
            }
            let kept = if shape.len() == 2 { 1.0 - 0.01 * 3.0 } else { 1.0 };
            for ((before, after), moment) in
                before.iter().zip(&updated.weights[name].1).zip(&moments.weights[name].1)
            {
                assert_close(*after, before * kept - 0.01 * moment / (moment.abs() + 1e-9), 1e-6, name);
            }
        }
    }
}

#[test]
fn sampling_with_the_cache_gives_the_logits_of_the_whole_text() {
    let (model, prompt) = (Model::new(), random_tokens(POSITIONS - 3));
    let folder = model.save(&prompt);
    for device in *DEVICES {
        let mut train = train(&folder, device, "--model . --steps 0 --sample 5 --temperature 0 --logits");
        let (_, sample) = lines(train.args(["--prompt", &spell(&prompt)]));
        let (tokens, found): (Vec<usize>, Vec<Vec<f64>>) =
            (field(&sample, "tokens"), field(&sample, "logits"));
        assert!(tokens.starts_with(&prompt) && sample["text"] == spell(&tokens), "{sample}");
        assert_eq!([tokens.len(), found.len()], [prompt.len() + 5; 2]);

        // A full cache starts again with the last half of its positions.
        let mut expected = model.logits(&tokens[..POSITIONS], |_, _| 1.0);
        expected.extend(model.logits(&tokens[POSITIONS / 2 + 1..], |_, _| 1.0).split_off(POSITIONS / 2 - 1));
        for (found, expected) in found.concat().into_iter().zip(expected.concat()) {
            assert_close(found, expected, 0.08, device);
        }
        for (row, &next) in found.iter().zip(&tokens[1..]).skip(prompt.len() - 1) {
            assert!(row.iter().all(|&logit| logit <= row[next]), "{next} is not the likeliest of {row:?}");
        }
    }
}

#[test]
fn a_prompt_may_be_longer_than_the_positions() {
    let (model, prompt) = (Model::new(), random_tokens(2 * POSITIONS + 3));
    let folder = model.save(&prompt);
    let run = |flags: &str| {
        let mut train =
            train(&folder, DEVICES[0], &format!("--model . --steps 0 --sample 1 --temperature 0 {flags}"));
        lines(train.args(["--prompt", &spell(&prompt)])).1
    };
    let (sample, restarts) = (run("--logits"), [0, 7, 14, 21]);
    let (tokens, found): (Vec<usize>, Vec<Vec<f64>>) = (field(&sample, "tokens"), field(&sample, "logits"));
    assert_eq!((found.len(), &run("")["tokens"]), (prompt.len() + 1, &sample["tokens"]));
    for (last, row) in found.iter().enumerate() {
        let first = restarts.into_iter().find(|first| last < first + POSITIONS).unwrap();
        let expected = model.logits(&tokens[first..=last], |_, _| 1.0).pop().unwrap();
        row.iter()
            .zip(expected)
            .for_each(|(found, expected)| assert_close(*found, expected, 0.08, "a logit"));
    }
}

#[test]
fn the_rate_rises_and_falls() {
    let folder = TempDir::new().unwrap();
    let flags = "--layers 1 --width 32 --context 2 --batch 1 --sample 0 --learning-rate 0.01";
    let (steps, _) =
        lines(&mut train(&folder, DEVICES[0], &format!("{flags} --warmup 2 --decay-until 4 --steps 5")));
    assert_eq!(steps.len(), 5);
    for (step, expected) in steps.iter().zip([0.005, 0.01, 0.0055, 0.001, 0.001]) {
        assert_close(field(step, "learning_rate"), expected, 1e-12, "the rate");
    }
}

#[test]
fn a_new_model_learns_a_text_and_writes_it() {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("text.txt"), "héro ".repeat(9)).unwrap();
    let flags = "text.txt --layers 1 --width 32 --context 8 --batch 2 --warmup 5 --steps 30 --sample 9 --temperature 0.1";
    let printed = exits_with(0, &mut train(&folder, DEVICES[0], flags));
    assert_eq!(printed.stdout, "héro héro héro h\n");
    assert!(
        printed.stderr.contains("step 30/30  loss 0.") && printed.stderr.contains("tokens/s"),
        "{}",
        printed.stderr
    );
}

/// Of more bytes than the tokenizer is given at once.
#[test]
fn a_long_text_keeps_all_its_tokens() {
    let (model, tokens) = (Model::new(), random_tokens(40_000));
    let flags = format!(
        "text.txt --model . --batch {BATCH} --context {CONTEXT} --steps 3 --learning-rate 0 --sample 0"
    );
    let (steps, _) = lines(&mut train(&model.save(&tokens), DEVICES[0], &flags));
    assert!(steps.iter().flat_map(|step| field::<Vec<usize>>(step, "starts")).any(|start| start > 20_000));
    for step in &steps {
        assert_close(field(step, "loss"), loss_of(step, &tokens, 0.0, 0)(&model), 0.02, "the loss");
    }
}
