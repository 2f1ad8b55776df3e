//! Several ranks: on the CPU executor, and sharing the GPU.

use super::files::{TINY, files};
use super::model::{Model, dot, random_tokens};
use super::{assert_close, field, lines, train};
use crate::support::{DEVICES, exits_with, fails_saying};
use serde_json::Value;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

const TRAINING: &str =
    "text.txt --model . --context 7 --dropout 0.3 --learning-rate 0.01 --warmup 1 --sample 0";

fn devices() -> impl Iterator<Item = &'static str> {
    DEVICES.iter().copied().filter(|device| !device.ends_with("sm80"))
}

/// A rank for each of the `flags`, in a world of this `size`.
fn commands(folder: &TempDir, device: &str, size: usize, flags: &[&str]) -> Vec<Command> {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let command = |(rank, flags): (usize, &&str)| {
        let mut train = train(folder, device, flags);
        train.envs(
            [("RANK", rank), ("WORLD_SIZE", size), ("MASTER_PORT", port.into())]
                .map(|(name, value)| (name, value.to_string())),
        );
        // NCCL lets ranks share a GPU only if it takes them for different hosts.
        train.envs([
            ("MASTER_ADDR", "127.0.0.1"),
            ("LOCAL_RANK", "0"),
            ("NCCL_SOCKET_IFNAME", "lo"),
            ("NCCL_IB_DISABLE", "1"),
        ]);
        train.env("NCCL_HOSTID", format!("host{rank}")).stdout(Stdio::piped()).stderr(Stdio::piped());
        train
    };
    flags.iter().enumerate().map(command).collect()
}

fn start(commands: &mut [Command]) -> Vec<Child> {
    commands.iter_mut().map(|command| command.spawn().unwrap()).collect()
}

/// The first rank's steps. The others succeed too, and print nothing.
fn steps(folder: &TempDir, device: &str, size: usize, flags: &str) -> Vec<Value> {
    let mut commands = commands(folder, device, size, &vec![flags; size]);
    let (others, (steps, _)) = (start(&mut commands[1..]), lines(&mut commands[0]));
    for output in others.into_iter().map(|other| other.wait_with_output().unwrap()) {
        assert!(
            output.status.success() && output.stdout.is_empty() && output.stderr.is_empty(),
            "{output:?}"
        );
    }
    steps
}

#[track_caller]
fn ends_saying(words: &str, rank: Child) {
    let output = rank.wait_with_output().unwrap();
    assert!(
        output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(words),
        "no `{words}` in {output:?}"
    );
}

#[track_caller]
fn assert_same_steps(found: &[Value], expected: &[Value]) {
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        assert_eq!((&found["step"], &found["starts"]), (&expected["step"], &expected["starts"]));
        assert_close(field(found, "loss"), field(expected, "loss"), 0.01, "the loss");
        assert_close(
            field::<f64>(found, "gradient_norm") / field::<f64>(expected, "gradient_norm"),
            1.0,
            0.01,
            "the norm",
        );
    }
}

#[test]
fn two_ranks_have_the_gradients_of_one_with_twice_the_batch_in_buckets_of_any_size() {
    let folder = Model::new().save(&random_tokens(100));
    for device in devices() {
        let run = |size: usize, bucket: &str| {
            let out = format!("{device}-{size}-{bucket}");
            let steps = steps(
                &folder,
                device,
                size,
                &format!("{TRAINING} --batch {} --bucket {bucket} --steps 1 --out {out}", 4 / size),
            );
            (steps, Model::read(&folder.path().join(out).join("checkpoint.safetensors"), "first_moment."))
        };
        let (expected, moments) = run(1, "25");
        for (found, theirs) in ["0", "25"].map(|bucket| run(2, bucket)) {
            assert_same_steps(&found, &expected);
            for (name, (_, moment)) in &moments.weights {
                let error = Vec::from_iter(moment.iter().zip(&theirs.weights[name].1).map(|(a, b)| a - b));
                assert!(dot(&error, &error) <= 1e-4 * dot(moment, moment), "{name} on {device}");
            }
        }
    }
}

#[test]
fn a_run_resumes_with_any_number_of_ranks() {
    let folder = Model::new().save(&random_tokens(100));
    for device in devices() {
        let expected = steps(&folder, device, 1, &format!("{TRAINING} --batch 3 --steps 4"));
        let mut found = steps(&folder, device, 3, &format!("{TRAINING} --batch 1 --steps 1 --out {device}"));
        // Two ranks get unequal slices, and one of four gets none.
        for (step, size) in [(2, 2), (3, 4), (4, 1)] {
            found.extend(steps(
                &folder,
                device,
                size,
                &format!("text.txt --resume {device} --steps {step} --sample 0"),
            ));
        }
        assert_same_steps(&found, &expected);
    }
}

/// Two ranks that save every step, once the first has begun its third.
fn running(folder: &TempDir, device: &str, timeout: u32) -> [Child; 2] {
    let flags =
        format!("{TINY} --steps 1000000 --save-every 1 --json --rank-timeout {timeout} --out {device}");
    let mut ranks = start(&mut commands(folder, device, 2, &[&flags, &flags]));
    assert_eq!(BufReader::new(ranks[0].stdout.as_mut().unwrap()).lines().take(2).count(), 2);
    ranks.try_into().unwrap()
}

#[test]
fn if_a_rank_dies_the_other_ends_and_the_checkpoint_stays_whole() {
    for (device, victim) in devices().flat_map(|device| [(device, 0), (device, 1)]) {
        let folder = TempDir::new().unwrap();
        let mut ranks = Vec::from(running(&folder, device, 60));
        let (mut dying, start) = (ranks.remove(victim), Instant::now());
        dying.kill().and_then(|()| dying.wait()).unwrap();
        ends_saying(&format!("rank {victim} has died"), ranks.remove(0));
        assert!(start.elapsed() < Duration::from_secs(15));
        exits_with(0, &mut train(&folder, device, &format!("--model {device} --steps 0 --sample 0")));
        fails_saying("past --steps 0", &mut train(&folder, device, &format!("--resume {device} --steps 0")));
    }
}

#[cfg(unix)]
#[test]
fn a_signal_to_one_rank_stops_all_and_a_frozen_one_is_given_up() {
    let signal = |name: &str, rank: &Child| {
        exits_with(0, Command::new("sh").args(["-c", &format!("kill -{name} {}", rank.id())]))
    };
    for device in devices() {
        let folder = TempDir::new().unwrap();
        let ranks = running(&folder, device, 60);
        signal("TERM", &ranks[1]);
        ranks.into_iter().for_each(|rank| ends_saying("interrupted after step", rank));

        let folder = TempDir::new().unwrap();
        let [first, mut frozen] = running(&folder, device, if device == "cpu" { 3 } else { 20 });
        signal("STOP", &frozen);
        ends_saying("rank 1 has been silent for", first);
        frozen.kill().and_then(|()| frozen.wait()).unwrap();
    }
}

#[test]
fn ranks_that_differ_fail_or_never_come_are_named_and_nothing_is_written() {
    let folder = TempDir::new().unwrap();
    let usual = format!("{TINY} --steps 1 --out run");
    for (other, words) in [
        (format!("{usual} --weight-decay 0.5"), "the ranks differ in `settings`"),
        (format!("{usual} missing.txt"), "missing.txt"),
    ] {
        start(&mut commands(&folder, "cpu", 2, &[&usual, &other]))
            .into_iter()
            .for_each(|rank| ends_saying(words, rank));
    }
    let alone = || commands(&folder, "cpu", 2, &[&format!("{usual} --rank-timeout 1")]).remove(0);
    fails_saying("rank 1 did not come within 1s", &mut alone());
    fails_saying("rank 0 did not answer at 127.0.0.1", alone().env("RANK", "1"));
    fails_saying("RANK: expected a number below the WORLD_SIZE of 2, found 2", alone().env("RANK", "2"));
    fails_saying("MASTER_PORT: expected a whole number", alone().env("MASTER_PORT", "70000"));
    fails_saying("MASTER_ADDR: expected the variable to be set", alone().env_remove("MASTER_ADDR"));
    assert!(files(&folder, ".").is_empty());
}
