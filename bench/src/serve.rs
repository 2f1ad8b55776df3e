//! Our worker: runs and times warpsmith's side of each case.

use crate::check::Checker;
use crate::data::{Data, Noise};
use crate::host_time;
use crate::options::Options;
use crate::protocol::{Contender, Footprint, Problem, Reply, Request};
use crate::workloads::{self, Workload};
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::time::Instant;
use std::{io, thread};
use warpsmith::{Device, Graph, Plan, Stream, Tensor, fill};

/// Filling this much keeps a GPU busy while the host enqueues the replays, so that they run back to back.
const BALLAST_BYTES: usize = 1 << 30;

pub fn serve(options: &Options) -> Result<()> {
    let mut server = match Server::new(options.gpu) {
        Ok(server) => server,
        Err(error) => return send(&Reply::Lost(format!("{error:#}"))),
    };
    for line in io::stdin().lines() {
        let answer = server.answer(serde_json::from_str(&line?)?);
        let waited = server.stations.iter().try_for_each(|station| station.stream.synchronize());
        send(&match (answer, waited) {
            (_, Err(error)) => Reply::Lost(error.to_string()),
            (Err(error), _) => Reply::Failed(format!("{error:#}")),
            (Ok(answer), _) => Reply::Done(answer),
        })?;
    }
    Ok(())
}

fn send(reply: &Reply<Value>) -> Result<()> {
    println!("{}", serde_json::to_string(reply)?);
    Ok(())
}

struct Station {
    stream: Stream,
    noise: Noise,
}

impl Station {
    fn new(device: &Device) -> Result<Self> {
        let stream = device.stream()?;
        Ok(Self { noise: Noise::new(&stream)?, stream })
    }

    fn workload(&self, problem: &Problem) -> Result<Workload> {
        workloads::build(&mut Data::new(&self.stream, &self.noise), problem)
    }
}

/// A contender's operands, and the graph of its calls if it has one.
struct Entrant {
    station: usize,
    workloads: Vec<Workload>,
    graph: Option<Graph>,
}

struct Server {
    gpu: Option<usize>,
    /// The device, and the same with only the portable kernels.
    stations: [Station; 2],
    ballast: Tensor<u8>,
    entrants: BTreeMap<Contender, Entrant>,
}

fn station_of(problem: &Problem) -> usize {
    problem.op.ends_with("_sm80").into()
}

impl Server {
    fn new(gpu: Option<usize>) -> Result<Self> {
        let device = gpu.map_or(Ok(Device::cpu()), Device::cuda)?;
        let stations = [Station::new(&device)?, Station::new(&device.portable())?];
        let ballast = stations[0].stream.zeros([if device.is_gpu() { BALLAST_BYTES } else { 0 }])?;
        Ok(Self { gpu, stations, ballast, entrants: BTreeMap::new() })
    }

    fn answer(&mut self, request: Request) -> Result<Value> {
        Ok(match request {
            Request::Warm { problems } => {
                self.warm(&problems);
                json!(self.stations[0].stream.device().name())
            }
            Request::Describe { problem } => json!(self.describe(&problem)?),
            Request::Capture { contender, problem, calls, copies } => {
                json!(self.capture(contender, &problem, calls, copies)?)
            }
            Request::Replay { contender, count } => json!(self.replay(contender, count)?),
            Request::FirstCall { problem } => json!(self.time_alone(&problem, |stream, workload| {
                let start = Instant::now();
                workload.call(stream)?;
                stream.synchronize()?;
                Ok(start.elapsed().as_secs_f64())
            })?),
            Request::HostTime { problem, calls, batches } => {
                let gpu = self.gpu;
                json!(self.time_alone(&problem, |stream, workload| {
                    host_time::measure(stream, workload, gpu, calls, batches)
                })?)
            }
            Request::Check => json!(self.check()?),
            Request::Clear => json!(self.entrants.clear()),
        })
    }

    /// Compiles on every core. A problem that fails here fails again on its own row.
    fn warm(&self, problems: &[Problem]) {
        let stations = self.stations.each_ref().map(|station| (station.stream.device(), &station.noise));
        let compile = |problem: &Problem| -> Result<()> {
            let (device, noise) = stations[station_of(problem)];
            let stream = device.stream()?;
            let mut outcome = Ok(());
            let plan = stream.plan(|| {
                let workload = workloads::build(&mut Data::new(&stream, noise), problem);
                outcome = workload.and_then(|mut workload| Ok(workload.call(&stream)?));
                Ok(())
            })?;
            outcome.and_then(|()| Ok(plan.preload()?))
        };
        let cores = thread::available_parallelism().map_or(1, usize::from);
        thread::scope(|scope| {
            for share in problems.chunks(problems.len().div_ceil(cores).max(1)) {
                scope.spawn(|| share.iter().for_each(|problem| _ = compile(problem)));
            }
        });
    }

    fn describe(&self, problem: &Problem) -> Result<Footprint> {
        let Station { stream, noise } = &self.stations[station_of(problem)];
        let mut data = Data::new(stream, noise);
        let mut workload = workloads::build(&mut data, problem)?;
        let plan: Plan = stream.plan(|| workload.call(stream))?;
        Ok(Footprint {
            bytes_read: data.bytes_read,
            bytes_written: data.bytes_written,
            scratch_bytes: plan.scratch_bytes(),
            kernels: plan.kernels().map(String::from).collect(),
        })
    }

    fn capture(
        &mut self,
        contender: Contender,
        problem: &Problem,
        calls: usize,
        copies: usize,
    ) -> Result<()> {
        let station = &self.stations[station_of(problem)];
        let mut workloads = (0..copies).map(|_| station.workload(problem)).collect::<Result<Vec<_>>>()?;
        let stream = &station.stream;
        let (graph, ()) =
            stream.capture(|| (0..calls).try_for_each(|turn| workloads[turn % copies].call(stream)))?;
        self.entrants
            .insert(contender, Entrant { station: station_of(problem), workloads, graph: Some(graph) });
        Ok(())
    }

    fn replay(&mut self, contender: Contender, count: usize) -> Result<Vec<f64>> {
        let entrant = self.entrants.get(&contender).context("nothing was captured")?;
        let graph = entrant.graph.as_ref().context("nothing was captured")?;
        let (main, stream) = (&self.stations[0].stream, &self.stations[entrant.station].stream);
        if entrant.station == 0 {
            fill(main, 0, &mut self.ballast)?;
        }
        let replay = |_| graph.replay(stream).and_then(|()| stream.record());
        let ends = (0..=count).map(replay).collect::<Result<Vec<_>, _>>()?;
        ends.windows(2).map(|ends| Ok(ends[1].elapsed_since(&ends[0])?.as_secs_f64())).collect()
    }

    /// Has `time` make the calls, outside any graph, and keeps the operands for the check.
    fn time_alone<R>(
        &mut self,
        problem: &Problem,
        time: impl FnOnce(&Stream, &mut Workload) -> Result<R>,
    ) -> Result<R> {
        let station = &self.stations[station_of(problem)];
        let mut workload = station.workload(problem)?;
        station.stream.synchronize()?;
        let times = time(&station.stream, &mut workload)?;
        let entrant = Entrant { station: station_of(problem), workloads: vec![workload], graph: None };
        self.entrants.insert(Contender::Ours, entrant);
        Ok(times)
    }

    fn check(&self) -> Result<f64> {
        let entrant = self.entrants.get(&Contender::Ours).context("nothing was timed")?;
        let mut checker = Checker::new(&self.stations[entrant.station].stream);
        entrant.workloads.iter().try_for_each(|workload| workload.check(&mut checker))?;
        Ok(checker.worst())
    }
}
