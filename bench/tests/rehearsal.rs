//! Runs the benchmark as a user does, on the CPU executor.

use serde_json::Value;
use std::path::Path;
use std::process::{Command, Output};

fn bench(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_bench")).args(["--device", "cpu"]).args(arguments).output().unwrap()
}

fn text(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap()
}

#[test]
fn every_case_runs_and_passes_its_check() {
    let json = Path::new(env!("CARGO_TARGET_TMPDIR")).join("rehearsal.json");
    let run = bench(&["--json", json.to_str().unwrap()]);
    assert!(run.status.success(), "{}{}", text(&run.stdout), text(&run.stderr));

    let report: Value = serde_json::from_slice(&std::fs::read(json).unwrap()).unwrap();
    let rows = report["rows"].as_array().unwrap();
    let names: Vec<&str> = rows.iter().map(|row| row["name"].as_str().unwrap()).collect();
    assert_eq!(names, text(&bench(&["--list"]).stdout).lines().collect::<Vec<_>>());
    for row in rows {
        assert!(row["seconds"]["ours"].as_f64().unwrap() > 0.0, "{row}");
        assert!(row["error"].as_f64().unwrap() <= 1.0, "{row}");
    }
}

#[test]
fn without_the_peer_ours_still_run_and_the_run_fails() {
    let run = bench(&["--peers", "eager", "--python", "no-such-python", "softmax/f32/1024x65536"]);
    assert!(!run.status.success());
    assert!(text(&run.stderr).contains("cannot run no-such-python"), "{}", text(&run.stderr));
    assert_eq!(text(&run.stdout).lines().filter(|line| line.contains("GB/s  ")).count(), 3);
}

#[test]
fn a_case_takes_other_sizes() {
    let name = "matmul_nt/bf16/4000x5000x768";
    let run = bench(&[name]);
    assert!(run.status.success() && text(&run.stdout).contains(name), "{}", text(&run.stderr));
}

#[test]
fn bad_arguments_are_named() {
    for (arguments, message) in [
        (&["sofmax"][..], "no case has `sofmax`"),
        (&["softmax/bf16/7"], "no case has `softmax/bf16/7`"),
        (&["softmax/bf16/7x0"], "no case has `softmax/bf16/7x0`"),
        (&["--peers", "some"], "none, eager or all"),
        (&["--jsn"], "`--jsn` is not an option"),
        (&["--json", "/no/such/folder/out.json", "copy/"], "cannot write"),
    ] {
        let run = bench(arguments);
        assert!(!run.status.success() && text(&run.stderr).contains(message), "{}", text(&run.stderr));
    }
}
