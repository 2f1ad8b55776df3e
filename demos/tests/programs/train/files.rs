//! Saving, resuming, and input that is refused.

use super::model::{Model, WORDS, config, random_tokens};
use super::{field, lines, train};
use crate::support::{DEVICES, exits_with, fails_saying};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use tempfile::TempDir;
use warpsmith_demos::TensorFile;

pub const TINY: &str =
    "--layers 1 --width 32 --context 5 --batch 3 --dropout 0.25 --seed 9 --warmup 2 --decay-until 13";

pub fn files(folder: &TempDir, name: &str) -> BTreeMap<OsString, Vec<u8>> {
    let entries = fs::read_dir(folder.path().join(name)).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name(), fs::read(entry.path()).unwrap())).collect()
}

fn losses(steps: &[Value]) -> Vec<f64> {
    steps.iter().map(|step| field(step, "loss")).collect()
}

#[test]
fn a_resumed_run_has_the_bits_of_an_unbroken_one() {
    for device in *DEVICES {
        let folder = TempDir::new().unwrap();
        let run = |flags: &str| lines(&mut train(&folder, device, &format!("{flags} --sample 2")));
        let (whole, sample) = run(&format!("{TINY} --steps 4 --save-every 3 --out whole"));
        let (first, _) = run(&format!("{TINY} --steps 1 --out parts"));
        let (second, _) = run("--resume parts --steps 2");
        let halfway = files(&folder, "parts");
        let (third, resumed_sample) = run("--resume parts --steps 4 --out rest");

        assert_eq!((losses(&[first, second, third].concat()), resumed_sample), (losses(&whole), sample));
        assert!(files(&folder, "whole") == files(&folder, "rest") && files(&folder, "parts") == halfway);
        assert!(halfway.keys().eq([
            "checkpoint.safetensors",
            "config.json",
            "model.safetensors",
            "tokenizer.json"
        ]));
    }
}

#[test]
#[cfg(unix)]
fn an_interrupted_run_saves_its_last_step_and_keeps_other_runs_out_until_then() {
    let folder = TempDir::new().unwrap();
    let command = |flags: &str| train(&folder, DEVICES[0], flags);
    let mut endless = command(&format!("{TINY} --steps 1000000 --out run --json"));
    let mut child = endless.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut printed = BufReader::new(child.stdout.take().unwrap()).lines();
    printed.next().unwrap().unwrap();
    let rival = command("--steps 0 --out run").output().unwrap();
    exits_with(0, Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]));
    let steps = 1 + printed.count();
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert!(String::from_utf8(rival.stderr).unwrap().contains("another run is saving there"));

    let (resumed, _) = lines(&mut command(&format!("--resume run --steps {} --sample 0", steps + 1)));
    assert!(resumed.len() == 1 && resumed[0]["step"] == steps + 1, "{resumed:?} after {steps}");
}

#[test]
fn a_run_that_diverges_keeps_its_last_checkpoint() {
    let folder = TempDir::new().unwrap();
    let command = |flags: &str| train(&folder, DEVICES[0], flags);
    exits_with(0, &mut command(&format!("{TINY} --learning-rate 1e38 --steps 0 --sample 0 --out run")));
    let before = files(&folder, "run");
    assert!(exits_with(1, &mut command("--resume run --steps 9")).stderr.contains("has diverged"));
    assert!(files(&folder, "run") == before);
}

#[test]
fn a_saved_model_has_the_names_of_transformers_and_loads_again() {
    let model = Model::new();
    let folder = model.save(&random_tokens(20));
    for flags in ["--model . --out first", "--model first --out second"] {
        exits_with(
            0,
            &mut train(&folder, DEVICES[0], &format!("text.txt --steps 0 --sample 0 --dropout 0.5 {flags}")),
        );
    }
    assert!(
        Model::read(&folder.path().join("second/model.safetensors"), "transformer.").weights == model.weights
    );
    let saved: Value =
        serde_json::from_slice(&fs::read(folder.path().join("second/config.json")).unwrap()).unwrap();
    assert!(config().as_object().unwrap().iter().all(|(key, value)| saved[key] == *value), "{saved}");
    assert_eq!([&saved["resid_pdrop"], &saved["attn_pdrop"], &saved["embd_pdrop"]], [0.5, 0.0, 0.0]);
}

#[test]
fn a_checkpoint_has_the_documented_header_and_another_is_refused() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("text.txt"), "foobar").unwrap();
    let command = |flags: &str| train(&folder, "cpu", flags);
    exits_with(0, &mut command(&format!("text.txt {TINY} --steps 1 --sample 0 --out run")));
    let path = folder.path().join("run/checkpoint.safetensors");
    let mut file = TensorFile::read(&path).unwrap();
    let header = json!({
        "version": 1, "step": 1, "steps": 1, "text_fingerprint": "85944171f73967e8",
        "settings": {
            "batch": 3, "context": 5, "learning_rate": 0.0078125, "warmup": 2, "decay_until": 13,
            "weight_decay": 0.1, "dropout": 0.25, "seed": 9,
        },
    });
    let mut found: Value = serde_json::from_str(&file.metadata["warpsmith_train"]).unwrap();
    let [sizes, words, checksum] = ["model", "vocabulary_fingerprint", "checksum"]
        .map(|key| found.as_object_mut().unwrap().remove(key).unwrap());
    assert_eq!(found, header);
    let expected = json!({
        "n_layer": 1, "n_embd": 32, "n_head": 1, "n_inner": 128, "n_positions": 5, "vocab_size": 256,
        "layer_norm_epsilon": 1e-5,
    });
    assert_eq!(sizes, expected);
    assert_eq!([words, checksum].map(|digits| digits.as_str().unwrap().len()), [8, 8]);

    fails_saying("had another text", &mut command("--resume run"));
    fails_saying("is at step 1, past --steps 0", &mut command("text.txt --resume run --steps 0"));
    exits_with(2, &mut command("text.txt --resume run --seed 1"));
    for (place, value, words) in [("/version", 2, "it has version 2"), ("/settings/batch", 0, "--batch")] {
        let mut header = header.clone();
        *header.pointer_mut(place).unwrap() = value.into();
        file.metadata.insert("warpsmith_train".into(), header.to_string());
        file.write(&path).unwrap();
        fails_saying(words, &mut command("text.txt --resume run"));
    }
    fs::write(&path, &fs::read(&path).unwrap()[..9000]).unwrap();
    fails_saying("not a valid safetensors file", &mut command("text.txt --resume run"));
}

#[test]
fn bad_input_is_refused_and_nothing_is_written() {
    let folder = Model::new().save(&random_tokens(12));
    for (name, text) in
        [("empty", &b""[..]), ("binary", b"1 \xff"), ("unknown", WORDS.to_string().as_bytes())]
    {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let before = files(&folder, ".");
    for (flags, words) in [
        ("missing --out new", "missing: No such file"),
        ("empty --out new", "empty: it has no tokens"),
        ("binary --model .", "not UTF-8"),
        ("unknown --model .", "the token 11, but the vocab_size is 11"),
        ("text.txt --model . --out new", "the text has 12 tokens, and a --context of 12 needs more"),
        ("text.txt --model . --context 13", "the model's 12 positions"),
        ("text.txt --model . --context 4 --out .", "it has a tokenizer.json already"),
        ("--out text.txt", "cannot save in text.txt"),
        ("--model ./missing", "neither a folder nor"),
        ("--tokenizer nobody/nothing", "HF_HUB_OFFLINE"),
        ("--resume .", "checkpoint.safetensors"),
        ("--width 96 --heads 2", "32, 64 or 128"),
        ("--heads 0", "32, 64 or 128"),
        ("--layers 0", "layers, found 0"),
        ("--width 18446744073709551615", "channels"),
        ("--batch 0", "--batch"),
        ("--batch 18446744073709551615", "shape"),
        ("--dropout 1", "--dropout"),
        ("--decay-until 10", "--warmup"),
        ("--prompt=", "the prompt: it has no tokens"),
    ] {
        fails_saying(words, &mut train(&folder, "cpu", flags));
    }
    for flags in
        ["--learning-rate nan", "--temperature=-1", "--save-every 0", "--model . --layers 1", "--logits"]
    {
        exits_with(2, &mut train(&folder, "cpu", flags));
    }
    assert!(files(&folder, ".") == before);
}
