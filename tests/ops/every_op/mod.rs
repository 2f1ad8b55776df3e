//! What holds for all ops: the same bits in every run, on any stream and in a graph.

mod narrow;
mod table;
mod vision;

use crate::support::{family_of, is_quick, is_unpooled, streams};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use std::collections::BTreeSet;
use table::{Call, tables};
use warpsmith::*;

const SMALL: [usize; 2] = [12, 64];
/// Many blocks and partial sums, and as one row more than a cluster holds.
const LARGE: [usize; 2] = [520, 512];

fn result(call: &Call, stream: &Stream) -> Vec<u8> {
    (call.run)(stream).unwrap_or_else(|error| panic!("{}: {error}", call.name)).bits(stream)
}

#[test]
fn the_table_reaches_every_kernel_family() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let mut missed: BTreeSet<_> = stream.device().kernels().map(family_of).collect();
    let mut reach = |plan: Plan| plan.kernels().for_each(|kernel| _ = missed.remove(family_of(kernel)));
    let mut generator = Generator::new(&stream, 0)?;
    reach(stream.plan(|| generator.draw(&stream))?);
    for stream in [stream.device().portable().stream()?, stream] {
        for call in tables(&stream, [132, 128]).iter().flatten() {
            reach(stream.plan(|| (call.run)(&stream))?);
        }
    }
    assert!(missed.is_empty(), "no call in the table launches {missed:?}");
    Ok(())
}

#[test]
fn a_replay_gives_the_bits_of_the_call() -> Result<()> {
    for stream in streams() {
        let [_, calls, ..] = tables(&stream, if is_quick(&stream) { LARGE } else { SMALL });
        let (graph, outputs) =
            stream.capture(|| calls.iter().map(|call| (call.run)(&stream)).collect::<Result<Vec<_>>>())?;
        // The second replay finds the first one's leavings in its scratch.
        (0..2).try_for_each(|_| graph.replay(&stream))?;
        for (call, output) in calls.iter().zip(outputs) {
            assert!(output.bits(&stream) == result(call, &stream), "{}", call.name);
        }
    }
    Ok(())
}

#[test]
fn stress_every_op_gives_the_same_bits_in_each_run() {
    for stream in streams() {
        let (shape, runs) = if is_quick(&stream) { (LARGE, 100) } else { (SMALL, 3) };
        // A thread for each type, so that each kernel meets other work and its blocks run in other orders.
        std::thread::scope(|scope| {
            for calls in tables(&stream, shape) {
                let stream = stream.device().stream().unwrap();
                scope.spawn(move || {
                    for call in &calls {
                        let first = result(call, &stream);
                        (1..runs).for_each(|run| {
                            assert!(result(call, &stream) == first, "run {run}: {}", call.name)
                        });
                    }
                });
            }
        });
    }
}

#[test]
fn stress_eight_streams_that_share_inputs_agree_with_one() {
    const THREADS: usize = 8;
    for stream in streams() {
        let calls: Vec<_> = tables(&stream, SMALL).into_iter().flatten().collect();
        let expected: Vec<_> = calls.iter().map(|call| (call, result(call, &stream))).collect();
        let (total, batch) = if is_quick(&stream) { (100_000, 50) } else { (400, 10) };
        std::thread::scope(|scope| {
            for seed in 0..THREADS {
                let (stream, mut expected) = (stream.device().stream().unwrap(), Vec::from_iter(&expected));
                expected.shuffle(&mut SmallRng::seed_from_u64(seed as u64));
                scope.spawn(move || {
                    let mine: Vec<_> = expected.into_iter().cycle().take(total / THREADS).collect();
                    let usages: Vec<_> =
                        mine.chunks(batch).map(|batch| run_and_check(&stream, batch)).collect();
                    assert!(usages.iter().all(|usage| *usage == usages[0]) || is_unpooled(), "{usages:?}");
                    assert!(usages.iter().all(|usage| usage.used_bytes == 0), "{usages:?}");
                });
            }
        });
    }
}

/// Enqueues all of `batch` before it waits for any of it, and returns what the pool is left with.
fn run_and_check(stream: &Stream, batch: &[&(&Call, Vec<u8>)]) -> MemoryUsage {
    let outputs: Vec<_> = batch.iter().map(|(call, _)| (call.run)(stream).unwrap()).collect();
    for (output, (call, want)) in outputs.into_iter().zip(batch) {
        assert!(output.bits(stream) == *want, "{}", call.name);
    }
    stream.memory_usage()
}
