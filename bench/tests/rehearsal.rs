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

/// Runs the `chosen` cases, and returns their names and what was printed.
fn rehearse(file: &str, chosen: &[&str]) -> (Vec<String>, String) {
    let json = Path::new(env!("CARGO_TARGET_TMPDIR")).join(file);
    let run = bench(&[&["--json", json.to_str().unwrap()], chosen].concat());
    assert!(run.status.success(), "{}{}", text(&run.stdout), text(&run.stderr));

    let report: Value = serde_json::from_slice(&std::fs::read(json).unwrap()).unwrap();
    let rows = report["rows"].as_array().unwrap();
    for row in rows {
        assert!(row["seconds"]["ours"].as_f64().unwrap() > 0.0, "{row}");
        assert!(row["error"].as_f64().unwrap() <= 1.0, "{row}");
    }
    (rows.iter().map(|row| row["name"].as_str().unwrap().into()).collect(), text(&run.stdout).into())
}

#[test]
fn every_case_runs_and_passes_its_check() {
    let (names, _) = rehearse("listed.json", &[]);
    assert_eq!(names, text(&bench(&["--list"]).stdout).lines().collect::<Vec<_>>());
}

#[test]
fn random_cases_pass_their_checks_and_the_worst_are_listed() {
    let (names, printed) = rehearse("random.json", &["--random", "187", "--seed", "5"]);
    let listed = bench(&["--random", "187", "--seed", "5", "--list"]).stdout;
    assert_eq!(names[1..], text(&listed).lines().collect::<Vec<_>>());
    let (_, worst) = printed.split_once("The worst of each family:\n").unwrap();
    // With no peer, five families have ratios.
    assert_eq!(worst.lines().take_while(|line| !line.is_empty()).count(), 25, "{worst}");
}

#[test]
fn without_the_peer_ours_still_run_and_the_run_fails() {
    let run = bench(&["--peers", "eager", "--python", "no-such-python", "softmax/f32/1024x65536"]);
    assert!(!run.status.success());
    assert!(text(&run.stderr).contains("cannot run no-such-python"), "{}", text(&run.stderr));
    assert_eq!(text(&run.stdout).lines().filter(|line| line.contains("GB/s  ")).count(), 3);
}

#[test]
#[cfg(unix)]
fn a_peer_that_dies_while_it_compiles_ahead_is_still_timed() {
    use std::os::unix::fs::PermissionsExt;
    const PEER: &str = r#"#!/bin/sh
while read -r request; do
    case $request in
        *'"problems":[]'*) echo '{"done":"a stand-in"}' ;;
        *'"warm"'*) exit 3 ;;
        *'"replay"'*) echo '{"done":[1.0]}' ;;
        *) echo '{"done":null}' ;;
    esac
done"#;
    let peer = Path::new(env!("CARGO_TARGET_TMPDIR")).join("dying-peer");
    std::fs::write(&peer, PEER).unwrap();
    std::fs::set_permissions(&peer, PermissionsExt::from_mode(0o755)).unwrap();
    let run = bench(&["--peers", "eager", "--python", peer.to_str().unwrap(), "matmul_int4/bf16/16x64x128"]);
    assert!(text(&run.stderr).contains("compiling ahead failed"), "{}", text(&run.stderr));
    assert!(run.status.success() && text(&run.stdout).contains("beside a stand-in"), "{}", text(&run.stdout));
}

#[test]
fn a_case_takes_other_sizes() {
    for name in ["matmul_nt/bf16/4000x5000x768", "matmul_tt/f32/3x5x7x9", "group_norm_nhwc/f16/2x64x5x7"] {
        let run = bench(&[name]);
        assert!(run.status.success() && text(&run.stdout).contains(name), "{}", text(&run.stderr));
    }
}

#[test]
fn bad_arguments_are_named() {
    for (arguments, message) in [
        (&["sofmax"][..], "no case has `sofmax`"),
        (&["softmax/bf16/7"], "no case has `softmax/bf16/7`"),
        (&["softmax/bf16/7x0"], "no case has `softmax/bf16/7x0`"),
        (&["--random", "0"], "--random takes a count above 0"),
        (&["--random", "9", "--seed", "x"], "--seed takes a whole number"),
        (&["--seed", "1"], "--seed needs --random"),
        (&["--random", "9", "matmul", "sofmax"], "`sofmax` is not a family"),
        (&["--peers", "some"], "none, eager or all"),
        (&["--jsn"], "`--jsn` is not an option"),
        (&["--json", "/no/such/folder/out.json", "copy/"], "cannot write"),
    ] {
        let run = bench(arguments);
        assert!(!run.status.success() && text(&run.stderr).contains(message), "{}", text(&run.stderr));
    }
}
