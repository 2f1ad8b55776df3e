//! Our worker: runs and times warpsmith's side of each case.

use crate::check::Checker;
use crate::data::Data;
use crate::host_time;
use crate::options::Options;
use crate::protocol::{Contender, Footprint, Problem, Reply, Request};
use crate::workloads::{self, Workload};
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::collections::{BTreeMap, HashSet};
use std::io;
use std::rc::Rc;
use std::time::Instant;
use warpsmith::{Device, Graph, Plan, Stream};

/// Filling this much keeps a GPU busy while the host enqueues the replays, so that they run back to back.
const BALLAST_WORDS: usize = 1 << 28;

pub fn serve(options: &Options) -> Result<()> {
    let mut server = match Server::new(options.gpu) {
        Ok(server) => server,
        Err(error) => return send(&Reply::Lost(format!("{error:#}"))),
    };
    for line in io::stdin().lines() {
        let answer = server.answer(serde_json::from_str(&line?)?);
        let waited = server.streams.iter().try_for_each(|stream| stream.synchronize());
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

/// A contender's operands, and the graph of its calls if it has one.
struct Entrant {
    stream: Rc<Stream>,
    workloads: Vec<Workload>,
    graph: Option<Graph>,
}

struct Server {
    gpu: Option<usize>,
    /// On the device, and on the same with only the portable kernels.
    streams: [Rc<Stream>; 2],
    entrants: BTreeMap<Contender, Entrant>,
    /// The kernels that first calls have compiled so far.
    compiled: HashSet<&'static str>,
}

fn workload(stream: &Stream, problem: &Problem) -> Result<Workload> {
    workloads::build(&mut Data::new(stream), problem)
}

/// The kernels that make a problem's operands.
fn plan_operands(stream: &Stream, problem: &Problem) -> Result<Plan> {
    let mut made = Ok(());
    let plan = stream.plan(|| {
        made = workload(stream, problem).map(drop);
        Ok(())
    })?;
    made.map(|()| plan)
}

impl Server {
    fn new(gpu: Option<usize>) -> Result<Self> {
        let device = gpu.map_or(Ok(Device::cpu()), Device::cuda)?;
        let streams = [device.stream()?, device.portable().stream()?].map(Rc::new);
        Ok(Self { gpu, streams, entrants: BTreeMap::new(), compiled: HashSet::new() })
    }

    fn stream(&self, problem: &Problem) -> Rc<Stream> {
        self.streams[usize::from(problem.op.ends_with("_sm80"))].clone()
    }

    fn answer(&mut self, request: Request) -> Result<Value> {
        Ok(match request {
            Request::Warm { problems } => {
                self.warm(&problems);
                json!(self.streams[0].device().name())
            }
            Request::Describe { problem } => json!(self.describe(&problem)?),
            Request::Capture { contender, problem, calls, copies } => {
                json!(self.capture(contender, &problem, calls, copies)?)
            }
            Request::Replay { contender, count } => json!(self.replay(contender, count)?),
            Request::FirstCall { problem } => json!(self.first_call(&problem)?),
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

    /// Compiles the kernels ahead. A problem that fails here fails again on its own row.
    fn warm(&self, problems: &[Problem]) {
        let compile = |device: &Device, problem: &Problem| -> Result<()> {
            let stream = device.stream()?;
            let plan =
                stream.plan(|| workload(&stream, problem).map_or(Ok(()), |mut work| work.call(&stream)))?;
            Ok(plan.preload()?)
        };
        problems.iter().for_each(|problem| _ = compile(self.stream(problem).device(), problem));
    }

    fn describe(&self, problem: &Problem) -> Result<Footprint> {
        let stream = self.stream(problem);
        let mut data = Data::new(&stream);
        let mut workload = workloads::build(&mut data, problem)?;
        let plan = stream.plan(|| workload.call(&stream))?;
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
        let stream = self.stream(problem);
        let mut workloads = (0..copies).map(|_| workload(&stream, problem)).collect::<Result<Vec<_>>>()?;
        let (graph, ()) =
            stream.capture(|| (0..calls).try_for_each(|turn| workloads[turn % copies].call(&stream)))?;
        self.entrants.insert(contender, Entrant { stream, workloads, graph: Some(graph) });
        Ok(())
    }

    fn replay(&self, contender: Contender, count: usize) -> Result<Vec<f64>> {
        let Some(Entrant { stream, graph: Some(graph), .. }) = self.entrants.get(&contender) else {
            anyhow::bail!("nothing was captured");
        };
        let _ballast = self.gpu.map(|_| stream.zeros::<f32>([BALLAST_WORDS])).transpose()?;
        let replay = |_| graph.replay(stream).and_then(|()| stream.record_event());
        let ends = (0..=count).map(replay).collect::<Result<Vec<_>, _>>()?;
        ends.windows(2).map(|ends| Ok(ends[1].elapsed_since(&ends[0])?.as_secs_f64())).collect()
    }

    /// A plan may itself compile kernels, so only afterwards can it tell whether the call was a first.
    fn first_call(&mut self, problem: &Problem) -> Result<Option<f64>> {
        let (seconds, plan) = self.time_alone(problem, |stream, workload| {
            let start = Instant::now();
            workload.call(stream)?;
            stream.synchronize()?;
            Ok((start.elapsed().as_secs_f64(), stream.plan(|| workload.call(stream))?))
        })?;
        // No process can time the fills that made the operands, which an op may use too.
        let preparing: HashSet<_> = plan_operands(&self.stream(problem), problem)?.kernels().collect();
        let own: HashSet<_> = plan.kernels().filter(|kernel| !preparing.contains(kernel)).collect();
        let is_first = !own.is_empty() && own.is_disjoint(&self.compiled);
        self.compiled.extend(own.union(&preparing));
        Ok(is_first.then_some(seconds))
    }

    /// Has `time` make the calls, outside any graph, and keeps the operands for the check.
    fn time_alone<R>(
        &mut self,
        problem: &Problem,
        time: impl FnOnce(&Stream, &mut Workload) -> Result<R>,
    ) -> Result<R> {
        let stream = self.stream(problem);
        let mut workload = workload(&stream, problem)?;
        stream.synchronize()?;
        let times = time(&stream, &mut workload)?;
        self.entrants.insert(Contender::Ours, Entrant { stream, workloads: vec![workload], graph: None });
        Ok(times)
    }

    fn check(&self) -> Result<f64> {
        let entrant = self.entrants.get(&Contender::Ours).context("nothing was timed")?;
        let mut checker = Checker::new(&entrant.stream);
        entrant.workloads.iter().try_for_each(|workload| workload.check(&mut checker))?;
        Ok(checker.worst())
    }
}
