//! The command line.

use anyhow::{Context, Result, bail, ensure};
use std::num::NonZero;
use std::path::PathBuf;

pub const USAGE: &str = "\
Usage: bench [OPTIONS] [FILTER]...

Runs the cases that have any FILTER in their name, or all. The copy that sets the ceiling always runs.
A case's whole name may have other sizes than those listed: matmul_nt/bf16/4000x5000x768.
Fails if a case fails or gives a wrong result. A missed target is only reported.

  --random COUNT      Runs so many cases of random shapes instead, and lists the worst. A FILTER may also be a family:
                        matmul-aligned, matmul-unaligned, matmul-f32, matmul-fused, matmul-portable,
                        fp8-blocks, fp8-scaled, int4-weights, expert-groups, conv-forward, conv-gradients,
                        attention-hopper, attention-portable, rows-forward, rows-backward, rows-wide, data-movement
  --seed SEED         Which random shapes (default: 0)
  --list              Prints the names of the cases, such as layer_norm/bf16/32768x4096
  --device DEVICE     cuda (the default), cuda:N, or cpu to rehearse on tiny shapes
  --peers PEERS       none, eager, or all (the default on a GPU), which adds torch.compile
  --python PROGRAM    A Python that has PyTorch (default: python3)
  --json FILE         Writes every figure, for plot.py
  --markdown FILE     Writes the summary and the table
";

/// How much of PyTorch to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peers {
    None,
    Eager,
    All,
}

pub struct Options {
    pub filters: Vec<String>,
    /// How many random cases replace the listed ones.
    pub random: Option<usize>,
    pub seed: u64,
    /// `None` for the CPU executor.
    pub gpu: Option<usize>,
    pub peers: Peers,
    pub python: PathBuf,
    pub json: Option<PathBuf>,
    pub markdown: Option<PathBuf>,
    pub list: bool,
    pub help: bool,
    /// Be a worker.
    pub serve: bool,
}

impl Options {
    pub fn parse() -> Result<Self> {
        let mut arguments = pico_args::Arguments::from_env();
        let gpu = arguments.opt_value_from_fn("--device", parse_device)?.unwrap_or(Some(0));
        let usual_peers = if gpu.is_some() { Peers::All } else { Peers::None };
        let random = arguments.opt_value_from_str("--random").context("--random takes a count above 0")?;
        let seed = arguments.opt_value_from_str("--seed").context("--seed takes a whole number")?;
        ensure!(random.is_some() || seed.is_none(), "--seed needs --random");
        let options = Self {
            random: random.map(NonZero::get),
            seed: seed.unwrap_or(0),
            gpu,
            peers: arguments.opt_value_from_fn("--peers", parse_peers)?.unwrap_or(usual_peers),
            python: arguments.opt_value_from_str("--python")?.unwrap_or("python3".into()),
            json: arguments.opt_value_from_str("--json")?,
            markdown: arguments.opt_value_from_str("--markdown")?,
            list: arguments.contains("--list"),
            help: arguments.contains(["-h", "--help"]),
            serve: arguments.contains("--serve"),
            filters: arguments.finish().iter().map(|filter| filter.to_string_lossy().into_owned()).collect(),
        };
        for filter in &options.filters {
            ensure!(!filter.starts_with('-'), "`{filter}` is not an option: see --help");
        }
        Ok(options)
    }

    /// The device, as both warpsmith and PyTorch spell it.
    pub fn device(&self) -> String {
        self.gpu.map_or("cpu".to_owned(), |ordinal| format!("cuda:{ordinal}"))
    }
}

fn parse_device(name: &str) -> Result<Option<usize>> {
    match (name, name.strip_prefix("cuda:").map(str::parse)) {
        ("cpu", _) => Ok(None),
        ("cuda", _) => Ok(Some(0)),
        (_, Some(Ok(ordinal))) => Ok(Some(ordinal)),
        _ => bail!("--device takes cuda, cuda:N or cpu"),
    }
}

fn parse_peers(name: &str) -> Result<Peers> {
    match name {
        "none" => Ok(Peers::None),
        "eager" => Ok(Peers::Eager),
        "all" => Ok(Peers::All),
        _ => bail!("--peers takes none, eager or all"),
    }
}
