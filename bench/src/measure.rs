//! The method: who runs a case, how often, and in what order.

use crate::cases::{Case, Method};
use crate::options::{Options, Peers};
use crate::protocol::{Contender, Footprint, Problem, Request};
use crate::targets::Baseline;
use crate::worker::Worker;
use anyhow::{Context, Result};
use serde::Serialize;
use std::collections::{BTreeMap, HashMap};
use std::thread;

const MIB: usize = 1 << 20;
/// Inputs below this size would partly stay in L2 from one call to the next.
const ROTATE_BELOW: usize = 200 * MIB;
/// An op that has cost this many workers is not tried again.
const MOST_LOSSES: usize = 2;
/// Timing several first calls at once can only make them look slower.
const FIRST_CALLS_AT_ONCE: usize = 4;

struct Effort {
    calls: usize,
    replays: usize,
    /// Few enough that the driver's queue never fills, and makes the host wait.
    host_calls: usize,
    host_batches: usize,
}

const FULL: Effort = Effort { calls: 10, replays: 9, host_calls: 200, host_batches: 31 };
const REHEARSAL: Effort = Effort { calls: 2, replays: 1, host_calls: 2, host_batches: 1 };

/// What a run ran on.
#[derive(Serialize)]
pub struct Setting {
    pub device: String,
    pub peer: Option<String>,
    /// Why there is no peer, though one was asked for.
    pub peer_failure: Option<String>,
}

#[derive(Default, Serialize)]
pub struct Measurement {
    /// The median for one call.
    pub seconds: BTreeMap<Contender, f64>,
    #[serde(flatten)]
    pub footprint: Footprint,
    /// The largest error that the check found, as a share of the tolerance.
    pub error: Option<f64>,
    pub failures: Vec<String>,
}

impl Measurement {
    fn attempt<T>(&mut self, contender: Contender, outcome: Result<T>) -> Option<T> {
        let describe = |error| format!("{}: {error:#}", format!("{contender:?}").to_lowercase());
        outcome.map_err(|error| self.failures.push(describe(error))).ok()
    }

    fn record(&mut self, samples: BTreeMap<Contender, Vec<f64>>) {
        for (contender, mut seconds) in samples {
            seconds.sort_by(f64::total_cmp);
            self.seconds.extend(seconds.get(seconds.len() / 2).map(|median| (contender, *median)));
        }
    }

    fn check(&mut self, ours: &mut Worker) {
        if self.seconds.contains_key(&Contender::Ours) {
            self.error = self.attempt(Contender::Ours, ours.ask(&Request::Check));
        }
    }
}

pub struct Bench {
    ours: Worker,
    peer: Worker,
    peers: Peers,
    effort: Effort,
    losses_by_op: HashMap<String, usize>,
}

impl Bench {
    /// Starts both workers, which compile side by side.
    pub fn start(options: &Options, cases: &[Case]) -> Result<(Self, Setting)> {
        let warm = |is_wanted: &dyn Fn(&Case) -> bool| Request::Warm {
            problems: cases.iter().filter(|case| is_wanted(case)).map(|case| case.problem.clone()).collect(),
        };
        let (mut ours, mut peer) = (Worker::ours(options)?, Worker::peer(options)?);
        // Fails early, before the peer is at work, if there is no such device.
        let device = ours.ask(&warm(&|_| false))?;
        let (warmed, peer_name) = thread::scope(|scope| {
            let warmed = scope.spawn(|| ours.ask::<String>(&warm(&|case| case.method != Method::FirstCall)));
            let to_compile = warm(&|case| {
                case.peers.min(options.peers) == Peers::All || case.problem.has_compiling_peer()
            });
            let peer_name = (options.peers > Peers::None).then(|| peer.ask::<String>(&warm(&|_| false)));
            let peer_warmed = matches!(peer_name, Some(Ok(_))).then(|| peer.ask::<String>(&to_compile));
            ([Some(warmed.join().expect("asking does not panic")), peer_warmed], peer_name.transpose())
        });
        for error in warmed.into_iter().flatten().filter_map(Result::err) {
            eprintln!("Each kernel will be compiled at its first use, as compiling ahead failed: {error:#}");
        }
        let peer_failure = peer_name.as_ref().err().map(|error| format!("{error:#}"));
        let peers = if peer_failure.is_some() { Peers::None } else { options.peers };
        let effort = if options.gpu.is_some() { FULL } else { REHEARSAL };
        let setting = Setting { device, peer: peer_name.unwrap_or_default(), peer_failure };
        Ok((Self { ours, peer, peers, effort, losses_by_op: HashMap::new() }, setting))
    }

    pub fn measure(&mut self, case: &Case) -> Measurement {
        let (mut found, earlier_losses) = (Measurement::default(), self.ours.losses);
        if self.losses_by_op.get(&case.problem.op).is_some_and(|losses| *losses >= MOST_LOSSES) {
            found.failures.push("ours: not run, since this op keeps faulting or hanging".into());
            return found;
        }
        let footprint = self.ours.ask(&Request::Describe { problem: case.problem.clone() });
        if let Some(footprint) = found.attempt(Contender::Ours, footprint) {
            found.footprint = footprint;
            match case.method {
                Method::HostTime => self.time_host(case, &mut found),
                _ => self.time_graphs(case, &mut found),
            }
            found.check(&mut self.ours);
        }
        for (contender, worker) in [(Contender::Ours, &mut self.ours), (Contender::Eager, &mut self.peer)] {
            if worker.is_running() {
                found.attempt(contender, worker.ask::<()>(&Request::Clear));
            }
        }
        *self.losses_by_op.entry(case.problem.op.clone()).or_default() += self.ours.losses - earlier_losses;
        found
    }

    fn time_host(&mut self, case: &Case, found: &mut Measurement) {
        let Effort { host_calls: calls, host_batches: batches, .. } = self.effort;
        let samples = self.ours.ask(&Request::HostTime { problem: case.problem.clone(), calls, batches });
        let samples = found.attempt(Contender::Ours, samples).unwrap_or_default();
        found.record(samples);
    }

    fn time_graphs(&mut self, case: &Case, found: &mut Measurement) {
        let Effort { calls, replays, .. } = self.effort;
        // Narrow weights would stay in L2, as those of a model never do.
        let rotates = case.method == Method::Bandwidth || case.problem.is_narrow();
        let copies = if rotates { copies(found.footprint.bytes_read, calls) } else { 1 };
        let mut samples = BTreeMap::new();
        for (contender, problem) in self.contenders(case) {
            let captured = self.worker(contender).ask::<Option<String>>(&Request::Capture {
                contender,
                problem,
                calls,
                copies,
            });
            match found.attempt(contender, captured) {
                Some(None) => _ = samples.insert(contender, Vec::new()),
                Some(Some(library)) => eprintln!("{} has no peer: {library} is not installed", case.name),
                None => {}
            }
        }
        // Arithmetic heats the card, which lowers its clocks, so the contenders take turns.
        let (rounds, count) = if case.method == Method::Arithmetic { (replays, 1) } else { (1, replays) };
        for _ in 0..rounds {
            samples.retain(|&contender, seconds| {
                let replays = self.worker(contender).ask::<Vec<f64>>(&Request::Replay { contender, count });
                let replays = found.attempt(contender, replays);
                seconds.extend(replays.iter().flatten().map(|replay| replay / calls as f64));
                replays.is_some()
            });
        }
        found.record(samples);
    }

    fn contenders(&self, case: &Case) -> Vec<(Contender, Problem)> {
        let peers = case.peers.min(self.peers);
        let mut contenders = vec![(Contender::Ours, case.problem.clone())];
        if case.targets.iter().any(|target| target.baseline == Baseline::Plain) {
            let op =
                case.problem.op.strip_suffix("_fp8").unwrap_or(&case.problem.op[.."matmul_nt".len()]).into();
            contenders.push((Contender::Plain, Problem { op, ..case.problem.clone() }));
        }
        for (contender, least) in [(Contender::Eager, Peers::Eager), (Contender::Compiled, Peers::All)] {
            contenders.extend((peers >= least).then(|| (contender, case.problem.clone())));
        }
        contenders
    }

    fn worker(&mut self, contender: Contender) -> &mut Worker {
        match contender {
            Contender::Eager | Contender::Compiled => &mut self.peer,
            _ => &mut self.ours,
        }
    }
}

/// How many sets of operands take turns. It divides `calls`, so that the turns go on evenly from replay to replay.
fn copies(bytes_read: usize, calls: usize) -> usize {
    (1..calls)
        .find(|&copies| calls.is_multiple_of(copies) && copies * bytes_read >= ROTATE_BELOW)
        .unwrap_or(calls)
}

/// Times each case's first call, in a process that has compiled none of its kernels.
pub fn first_calls(options: &Options, cases: &[&Case]) -> Result<Vec<Measurement>> {
    let measure = |worker: &mut Worker, case: &Case| {
        let (mut found, request) =
            (Measurement::default(), Request::FirstCall { problem: case.problem.clone() });
        let seconds = worker.ask::<Option<f64>>(&request).transpose().unwrap_or_else(|| {
            worker.stop();
            worker
                .ask::<Option<f64>>(&request)?
                .context("making the operands compiles all of the op's kernels")
        });
        let seconds = found.attempt(Contender::Ours, seconds);
        found.seconds.extend(seconds.map(|seconds| (Contender::Ours, seconds)));
        found.check(worker);
        found
    };
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for share in cases.chunks(cases.len().div_ceil(FIRST_CALLS_AT_ONCE).max(1)) {
            let mut worker = Worker::ours(options)?.without_driver_cache();
            threads.push(
                scope.spawn(move || share.iter().map(|case| measure(&mut worker, case)).collect::<Vec<_>>()),
            );
        }
        Ok(threads.into_iter().flat_map(|thread| thread.join().expect("asking does not panic")).collect())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_inputs_that_l2_could_hold_rotate() {
        assert_eq!([256, 200, 192, 80, 49, 1].map(|mib| copies(mib * MIB, 10)), [1, 1, 2, 5, 5, 10]);
    }
}
